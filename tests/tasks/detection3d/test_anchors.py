import math

import numpy as np
import pytest
import torch

from gpueval import GpuevalError, ops
from gpueval.datasets.predictions import LABELS, SCORES
from gpueval.tasks.detection3d.adapters.heads import AnchorHead
from gpueval.tasks.detection3d.adapters.outputs import LIDAR
from tests.proofs import work_done
from tests.tasks.detection3d import data, reference

BINS = {"openpcdet": (0.78539, 0), "mmdet3d": (-math.pi / 2, 0), "second": (0, 1)}


def decoded(delta, anchor, direction, convention, linear=False):
    bottom = convention in ("mmdet3d", "sa-ssd")
    sizes = [size * (1 + t if linear else math.exp(t)) for size, t in zip(anchor[3:6], delta[3:6], strict=True)]
    x, y = (anchor[axis] + delta[axis] * math.hypot(anchor[3], anchor[4]) for axis in (0, 1))
    z = anchor[2] + bottom * anchor[5] / 2 + delta[2] * anchor[5] - bottom * sizes[2] / 2
    angle, side = anchor[6] + delta[6], int(direction[1] > direction[0])
    if convention == "sa-ssd":
        return [x, y, z, *sizes, angle + math.pi * ((angle > 0) != side)]
    offset, limit = BINS[convention]
    return [x, y, z, *sizes, angle + (side - math.floor((angle - offset) / math.pi + limit)) * math.pi]


def test_openpcdets_own_anchors_and_boxes(cases, target):
    golden = {k: torch.from_numpy(v).to(target.device) for k, v in np.load(cases("models") / "anchors3d.npz").items()}
    anchors = ops.anchors_3d(device=target.device)
    assert len(anchors) == golden["num_anchors"]
    anchors = anchors[golden["index"].long()]
    for name, got in {
        "anchors": anchors,
        "decoded": ops.decode_3d(golden["deltas"], anchors, backend=target.backend),
        "boxes": ops.decode_3d(golden["deltas"], anchors, golden["dir_logits"], backend=target.backend),
        "decoded_sincos": ops.decode_3d(golden["deltas_sincos"], anchors, backend=target.backend),
    }.items():
        torch.testing.assert_close(got, golden[name], rtol=0, atol=1e-4)


@pytest.mark.parametrize("linear", [False, True])
@pytest.mark.parametrize("convention", [*BINS, "sa-ssd"])
def test_decoding_agrees_with_the_plain_formula(target, convention, linear):
    anchors = ops.anchors_3d((2, 2)).double()
    values = torch.randn(2, 24, 9, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    expected = [
        [decoded(v, a, v[7:], convention, linear) for v, a in zip(own, anchors.tolist(), strict=True)]
        for own in values.tolist()
    ]
    arguments = (tensor.to(target.device) for tensor in (values[..., :7], anchors, values[..., 7:]))
    got = ops.decode_3d(*arguments, convention=convention, linear_sizes=linear, backend=target.backend)
    np.testing.assert_allclose(got.cpu(), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("like", [*BINS, "sa-ssd"])
def test_a_head_agrees_with_the_toolkits_steps_one_by_one(target, like):
    anchors = ops.anchors_3d((2, 3), x_range=(5, 9), y_range=(-1, 1))
    generator = torch.Generator().manual_seed(0)
    maps = [torch.randn(2, 6 * width, 2, 3, generator=generator) * scale for width, scale in ((3, 2), (7, 0.3), (2, 1))]
    settings = {"like": like, "score_threshold": 0.6, "before_nms": 25, "iou_threshold": 0.1, "after_nms": 9}
    head = AnchorHead(settings, anchors, torch.device(target.device), target.backend)
    position, columns, real = head.detect([own.to(target.device) for own in maps], 2)
    got = torch.cat([position[:, None], columns[SCORES][:, None], columns[LABELS][:, None], columns[LIDAR]], 1)[real]

    expected = []
    for image in range(2):
        logits, deltas, directions = (own[image].permute(1, 2, 0).reshape(36, -1).tolist() for own in maps)
        candidates, kept = [], []
        for row in sorted(range(36), key=lambda row: -max(logits[row]))[:25]:
            x, y, z, dx, dy, dz, angle = decoded(deltas[row], anchors[row].tolist(), directions[row], like)
            if like in ("second", "sa-ssd"):
                dx, dy, angle = dy, dx, -angle - math.pi / 2
            box = [x, y, z + dz / 2 * (like in ("mmdet3d", "sa-ssd")), dx, dy, dz, angle]
            for label in range(3) if like == "mmdet3d" else [int(np.argmax(logits[row]))]:
                candidates.append([image, 1 / (1 + math.exp(-logits[row][label])), label + (like == "openpcdet"), *box])
        for one in sorted(candidates, key=lambda one: -one[1]):
            rivals = [other for other in kept if like != "mmdet3d" or other[2] == one[2]]
            ious = (reference.rotated_iou(*([b[i] for i in (3, 4, 6, 7, 9)] for b in (one, o))) for o in rivals)
            if one[1] > 0.6 and max(ious, default=0) <= 0.1:
                kept.append(one)
        expected += kept[:9]
    np.testing.assert_allclose(got.cpu(), expected, rtol=0, atol=1e-5)


@pytest.mark.triton_on_cpu
def test_a_head_reads_nothing_back_to_the_host():
    head = AnchorHead("openpcdet", ops.anchors_3d((1, 2)), torch.device("cpu"), "triton")
    assert work_done(lambda: head.detect([torch.zeros(2, 12, n) for n in (3, 7, 2)], 2))["host reads"] == 0


def test_raw_outputs_that_encode_the_detections_score_as_they_do(street):
    anchors = torch.tensor([[0, 0, 0, 0.6, 0.8, 1, 0]]).repeat(9, 1)

    def model(points):
        logits, deltas, directions = (
            torch.full((len(points), 9, 3), -30.0),
            *(torch.zeros(len(points), 9, n) for n in (7, 2)),
        )
        for image, found in enumerate(data.LidarDetector(street.scene)(points)):
            if len(boxes := found["lidar_boxes"].float()):
                logits[image, range(9), found["labels"] - 1] = found["scores"].float()
                deltas[image] = torch.cat([boxes[:, :3], (boxes[:, 3:6] / anchors[:, 3:6]).log(), boxes[:, 6:]], 1)
                directions[image, :, 1] = (boxes[:, 6] - 0.78539) % math.tau - math.pi
        return logits, deltas, directions

    result = street.evaluate(
        model, head={"like": "openpcdet", "iou_threshold": 0.9}, anchors=anchors, projection="exact"
    )
    assert result.metrics == pytest.approx(street.metrics, abs=1e-6)
    for options, message in (
        ({}, "Pass head="),
        ({"head": "openpcdet"}, "321,408 anchors"),
        ({"head": "second"}, "needs anchors="),
        ({"head": {"like": "openpcdet", "top_k": 3}}, "before_nms"),
        ({"anchors": anchors}, "needs head="),
    ):
        with pytest.raises(GpuevalError, match=message):
            street.evaluate(model, **options)
    with pytest.raises(GpuevalError, match="NaN"):
        street.evaluate(lambda points: [part * math.nan for part in model(points)], head="openpcdet", anchors=anchors)
