import pytest
import torch

from gpueval import GpuevalError, ops
from tests.tasks.detection.voc.reference import overlap


def random_boxes(count, seed):
    generator = torch.Generator().manual_seed(seed)
    corners = torch.randint(-6, 6, (count, 2), generator=generator)
    return torch.cat([corners, corners + torch.randint(-2, 9, (count, 2), generator=generator)], 1).double() / 3


@pytest.mark.parametrize("inclusive", [False, True])
@pytest.mark.parametrize(("rows", "columns"), [(0, 3), (3, 0), (1, 1), (33, 67)])
def test_iou_equals_the_plain_formula_exactly(target, inclusive, rows, columns):
    a, b = random_boxes(rows, 1).to(target.device), random_boxes(columns, 2).to(target.device)
    expected = [[overlap(p, q, int(inclusive)) for q in b.tolist()] for p in a.tolist()]
    settings = {"inclusive": inclusive, "backend": target.backend}
    assert ops.box_iou(a, b, **settings).tolist() == expected
    both = min(rows, columns)
    assert ops.box_iou(a[:both], b[:both], aligned=True, **settings).tolist() == [expected[i][i] for i in range(both)]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int64])
def test_half_precision_is_computed_in_float32(target, dtype):
    boxes = torch.tensor([[0, 0, 1024, 1024], [0, 0, 1024, 512]], dtype=dtype, device=target.device)
    overlaps = ops.box_iou(boxes, boxes, backend=target.backend)
    assert overlaps.dtype == torch.float32 and overlaps.tolist() == [[1, 0.5], [0.5, 1]]
    assert ops.batched_nms(boxes, boxes[:, 3], boxes[:, 0].long(), 0.4, backend=target.backend).tolist() == [0]


def test_a_wrong_shape_is_named():
    with pytest.raises(GpuevalError, match=r"boxes2 must be a tensor of shape \[M, 4\], not \[2, 5\]"):
        ops.box_iou(torch.zeros(1, 4), torch.zeros(2, 5))


def test_a_subnormal_area_is_not_flushed_to_zero(target):
    tiny = torch.tensor([[0, 0, 1e-20, 1e-20]], device=target.device)
    assert ops.box_iou(tiny, tiny, backend=target.backend).item() == 1
