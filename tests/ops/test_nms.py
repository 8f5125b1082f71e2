import pytest
import torch
import torchvision

from gpueval import ops
from tests.ops.test_iou import random_boxes
from tests.proofs import work_done
from tests.tasks.detection.voc.reference import overlap


def plain_nms(boxes, scores, groups, threshold):
    kept = []
    for row in sorted(range(len(boxes)), key=lambda row: -scores[row]):
        if not any(groups[k] == groups[row] and overlap(boxes[k], boxes[row], 0) > threshold for k in kept):
            kept.append(row)
    return kept


@pytest.mark.parametrize(("count", "group_count"), [(0, 1), (1, 1), (33, 1), (150, 1), (150, 7)])
@pytest.mark.parametrize("threshold", [0.0, 0.5])
def test_nms_equals_the_plain_loop_with_ties_and_negative_coordinates(target, count, group_count, threshold):
    generator = torch.Generator().manual_seed(count)
    scores = torch.randint(-3, 4, (count,), generator=generator) / 4
    groups = torch.randint(group_count, (count,), generator=generator) * 2**40 - 5
    columns = [column.to(target.device) for column in (random_boxes(count, 3), scores, groups)]
    kept = ops.batched_nms(*columns, threshold, backend=target.backend)
    assert kept.tolist() == plain_nms(*(column.tolist() for column in columns), threshold)


def test_a_long_chain_keeps_every_other_box(target):
    left = torch.arange(70.0, device=target.device)
    boxes = torch.stack([left, left * 0, left + 4, left * 0 + 1], 1)
    assert ops.batched_nms(boxes, -left, left.long() * 0, 0.5, backend=target.backend).tolist() == list(range(0, 70, 2))


def test_a_large_group_is_not_capped_and_equals_torchvision(device):
    generator = torch.Generator().manual_seed(0)
    corners, scores = torch.rand(5000, 2, generator=generator) * 300, torch.randperm(5000, generator=generator).float()
    boxes = torch.cat([corners, corners + 5 + torch.rand(5000, 2, generator=generator) * 40], 1)
    kept = ops.batched_nms(boxes.to(device), scores.to(device), torch.zeros(5000, dtype=int, device=device), 0.3)
    assert kept.tolist() == torchvision.ops.nms(boxes, scores, 0.3).tolist()


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.triton_on_cpu)])
def test_ten_times_the_groups_take_the_same_launches(backend):
    def work(groups):
        columns = random_boxes(20, 0).repeat(groups, 1), torch.ones(20 * groups), torch.arange(20 * groups) // 20
        return work_done(lambda: ops.batched_nms(*columns, 0.5, backend=backend))

    assert work(2) == work(20)


@pytest.mark.parametrize("nms", [ops.batched_nms, ops.rotated_nms])
def test_bands_of_ranks_change_nothing(target, nms, monkeypatch):
    generator = torch.Generator().manual_seed(0)
    boxes = torch.rand(700, 5, generator=generator) * torch.tensor([60, 60, 9, 9, 3])
    boxes = boxes if nms is ops.rotated_nms else torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:4]], 1)
    columns = boxes, torch.rand(700, generator=generator), torch.arange(700) // 600
    expected = nms(*columns, 0.1, backend="torch").tolist()
    assert 200 < len(expected) < 600
    for words in (700 * 3, 1 << 20):
        monkeypatch.setattr("gpueval.kernels.nms._MOST_WORDS", words)
        assert nms(*(column.to(target.device) for column in columns), 0.1, backend=target.backend).tolist() == expected
