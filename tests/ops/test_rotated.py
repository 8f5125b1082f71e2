import json
import math
import random

import numpy as np
import pytest
import torch

from gpueval import GpuevalError, ops
from gpueval.ops import groups
from tests.tasks.detection3d import reference


def hard_pairs(count, seed=0):
    """Mostly near-identical, nested and touching rectangles, some of them slivers or far from the origin."""
    rng, pairs = random.Random(seed), []
    for _ in range(count):
        reach, w, h = rng.choice([1, 50, 1e5]), rng.uniform(0.3, 9), rng.uniform(0.3, 3) * rng.choice([1, 1, 1e-4])
        x, y = rng.uniform(-reach, reach), rng.uniform(-reach, reach)
        turn = rng.choice([0, math.pi / 2, math.pi / 4, rng.uniform(-7, 7), rng.uniform(-7, 7)])
        along, across = rng.choice([0, w / 4, w / 2, w]), rng.choice([0, 0, h])
        cos, sin = math.cos(turn), math.sin(turn)
        other = rng.choice(
            [
                [x, y, w, h, turn + rng.choice([0, math.pi, math.pi / 2])],
                [x, y, h, w, turn + math.pi / 2],
                [x + along * cos - across * sin, y + along * sin + across * cos, rng.choice([w, w / 2]), h, turn],
                [x + rng.gauss(0, 1), y + rng.gauss(0, 1), rng.uniform(0, 5), rng.uniform(0, 5), rng.uniform(-7, 7)],
            ]
        )
        noise = rng.choice([0, 10 ** rng.uniform(-15, -2)])
        pairs.append([[x, y, w, h, turn], [v + noise * rng.uniform(0, 1) * rng.randrange(2) for v in other]])
    return torch.tensor(pairs, dtype=torch.float64).unbind(1)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-5)])
def test_hard_pairs_agree_with_exact_clipping(target, dtype, tolerance):
    a, b = (boxes.to(target.device, dtype) for boxes in hard_pairs(1500))
    expected = list(map(reference.rotated_iou, a.tolist(), b.tolist()))
    for got in (ops.rotated_iou(*pair, aligned=True, backend=target.backend) for pair in ((a, b), (b, a))):
        assert got.dtype == dtype and got.min() == 0 and got.max() == 1
        np.testing.assert_allclose(got.cpu(), expected, rtol=0, atol=tolerance)


def test_pairwise_and_3d_agree_with_exact_clipping(target, monkeypatch):
    monkeypatch.setattr(groups, "_CPU_PAIRS", 50)
    monkeypatch.setattr("gpueval.ops.iou.PAIRS_PER_CHUNK", 1000)
    boxes = torch.rand(36, 7, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).mul(4).to(target.device)
    a, b = boxes[:17], boxes[15:]
    for own, exact, columns in (
        (ops.iou_3d, reference.iou_3d, list(range(7))),
        (ops.rotated_iou, reference.rotated_iou, [0, 1, 3, 4, 6]),
    ):
        expected = [[exact(one, other) for other in b[:, columns].tolist()] for one in a[:, columns].tolist()]
        got = own(a[:, columns], b[:, columns], backend=target.backend)
        np.testing.assert_allclose(got.cpu(), expected, rtol=0, atol=1e-12)
        assert torch.equal(own(a[:, columns], b[:17, columns], aligned=True, backend=target.backend), got.diag())


def test_a_box_gives_exactly_1_against_itself(target):
    boxes = torch.rand(500, 7, dtype=torch.float64, generator=torch.Generator().manual_seed(1)).mul(90) + 1e-3
    boxes = boxes.to(target.device)
    assert (ops.iou_3d(boxes, boxes, aligned=True, backend=target.backend) == 1).all()


def test_the_angle_is_counter_clockwise():
    diagonal, up_right = torch.tensor([[0, 0, 9, 1, math.pi / 4]]), torch.tensor([[2.0, 2, 1, 1, 0], [2, -2, 1, 1, 0]])
    assert (ops.rotated_iou(diagonal, up_right) > 0).tolist() == [[True, False]]


def test_empty_negative_and_broken_boxes_give_0(target):
    rows = [[0, 0, 0, 2, 1], [0, 0, 0, 0, 0], [0, 0, -1, -1, 0], [math.nan, 0, 1, 1, 0], [0, 0, math.inf, 1, 0]]
    boxes = torch.tensor([*rows, [0, 0, 3, 3, 0.5]], device=target.device)
    assert ops.rotated_iou(boxes, boxes, backend=target.backend).flatten().tolist() == [0] * 35 + [1]
    assert ops.rotated_iou(boxes[:0], boxes, backend=target.backend).shape == (0, 6)
    assert ops.rotated_iou(boxes, boxes[:0], backend=target.backend).shape == (6, 0)


def test_the_pairs_that_broke_other_tools(cases, target):
    pairs = json.loads((cases("kitti") / "kitti-rotated-iou-pairs.json").read_text())["pairs"]
    # Their angles run clockwise.
    a, b = (torch.tensor([[*p[key][:4], -p[key][4]] for p in pairs], dtype=torch.float64) for key in "ab")
    got = ops.rotated_iou(a.to(target.device), b.to(target.device), aligned=True, backend=target.backend)
    np.testing.assert_allclose(got.cpu(), [pair["iou"] for pair in pairs], rtol=0, atol=1e-9)


@pytest.mark.parametrize("threshold", [0, 0.3])
def test_nms_agrees_with_the_greedy_loop(target, threshold):
    generator = torch.Generator().manual_seed(2)
    boxes = torch.rand(70, 5, generator=generator) * torch.tensor([9, 9, 5, 2, 7])
    scores, groups = (
        torch.randint(0, 9, (70,), generator=generator),
        torch.randint(0, 9, (70,), generator=generator) // 7,
    )
    rows, kept = boxes.tolist(), []
    for row in sorted(range(70), key=lambda row: -scores[row]):
        if all(groups[row] != groups[k] or reference.rotated_iou(rows[k], rows[row]) <= threshold for k in kept):
            kept.append(row)
    arguments = (tensor.to(target.device) for tensor in (boxes, scores, groups))
    assert ops.rotated_nms(*arguments, threshold, backend=target.backend).tolist() == kept
    assert 5 < len(kept) < 65


def test_wrong_shapes_are_named():
    with pytest.raises(GpuevalError, match=r"boxes1 must be a tensor of shape \[N, 5\]"):
        ops.rotated_iou(torch.zeros(2, 7), torch.zeros(2, 7))
    with pytest.raises(GpuevalError, match=r"boxes2 must be a tensor of shape \[2, 7\]"):
        ops.iou_3d(torch.zeros(2, 7), torch.zeros(3, 7), aligned=True)
