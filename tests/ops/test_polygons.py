"""Quadrilaterals against shapely, exact fractions and the devkit's polyiou."""

import json

import numpy as np
import pytest
import shapely
import torch

from gpueval import GpuevalError
from gpueval.ops import polygon_iou, rotated_iou
from gpueval.ops.polygons import best_polygon, polygon_nms, rectangle_corners

KINDS = ("any", "near-identical", "touching", "sliver", "concave")
SQUARE = np.array([[-1.0, -1], [1, -1], [1, 1], [-1, 1]])


def shapely_iou(a, b):
    """About a's first corner, where shapely keeps more digits. The shift is exact for corners that lie close."""
    a, b = shapely.polygons(a - a[..., :1, :]), shapely.polygons(b - a[..., :1, :])
    shared = shapely.area(shapely.intersection(a, b))
    return shared / (shapely.area(a) + shapely.area(b) - shared)


def random_pairs(kind, count, seed=0):
    rng = np.random.default_rng([seed, KINDS.index(kind)])
    a, b = SQUARE + rng.uniform(-0.45, 0.45, (2, count, 4, 2))
    if kind == "concave":
        a[:, 0], b[::2, 2] = rng.uniform(0.1, 0.4, (count, 1)), rng.uniform(-0.4, -0.1, (count // 2, 1))
    if kind == "near-identical":
        b = a + rng.normal(size=a.shape) * 10.0 ** rng.uniform(-14, -2, (count, 1, 1))
    elif kind == "touching":  # along an edge: from outside, or from inside
        b = np.stack([a[:, 1], b[:, 1] + [2, 0], b[:, 2] + [2, 0], a[:, 2]], 1)
        b[::2, 1:3] = a[::2, 1:3] - [0.4, 0]
    else:
        b += rng.uniform(-1.5, 1.5, (count, 1, 2))
    size = 10.0 ** rng.uniform(0.5, 3, (count, 1, 2))
    if kind == "sliver":
        size[..., 1] = size[..., 0] * 10.0 ** rng.uniform(-5, -2, (count, 1))
    angle = np.where(rng.random(count) < 0.3, rng.integers(0, 4, count) * np.pi / 2, rng.uniform(0, 7, count))
    turn = np.stack([np.cos(angle), np.sin(angle), -np.sin(angle), np.cos(angle)], 1).reshape(-1, 2, 2)
    place = rng.uniform(0, 30_000, (count, 1, 2))
    a, b = (np.roll(own * size @ turn + place, rng.integers(4), 1) for own in (a, b))
    a[::3], b[::5] = a[::3, ::-1].copy(), b[::5, ::-1].copy()
    simple = shapely.is_valid(shapely.polygons(a)) & shapely.is_valid(shapely.polygons(b))
    assert simple.mean() > 0.9
    return a[simple], b[simple]


def aligned(a, b, target=("cpu", "torch")):
    a, b = (torch.tensor(np.array(own, np.float64).reshape(-1, 4, 2), device=target[0]) for own in (a, b))
    return polygon_iou(a, b, aligned=True, backend=target[1]).cpu().numpy()


@pytest.mark.parametrize("kind", KINDS)
def test_overlaps_equal_shapelys(kind, target):
    a, b = random_pairs(kind, 300 if target == ("cpu", "triton") else 4000)
    found = aligned(a, b, target)
    np.testing.assert_allclose(found, shapely_iou(a, b), rtol=0, atol=1e-9)
    np.testing.assert_allclose(found, aligned(b, a), rtol=0, atol=1e-9)
    assert found.min() >= 0 and found.max() <= 1 and (found > 0.01).mean() > 0.3


def test_overlaps_equal_the_devkits_crossed_shapes_included(cases):
    listed = json.loads((cases("more/dota") / "dota-iou-pairs.json").read_text())
    for pairs in (own for own in listed.values() if isinstance(own, list)):
        a, b, expected = ([pair[key] for pair in pairs] for key in ("a", "b", "iou"))
        np.testing.assert_allclose(aligned(a, b), expected, rtol=0, atol=1e-8)


def test_upright_boxes_of_whole_pixels_are_exact_and_shapes_apart_give_0():
    rng = np.random.default_rng(0)
    outer = SQUARE * rng.integers(1, 200, (500, 1, 2)) * 2
    place = rng.integers(0, 30_000, (500, 1, 2))
    assert (aligned(outer + place, outer * [1, 0.5] + place) == 0.5).all()
    diamond = np.array([[0, -1.1], [1.3, 0], [0, 1.7], [-1.9, 0]]) + rng.random((500, 1, 2))
    assert (aligned(diamond, diamond + 1.8) == 0).all()


def test_the_matrix_equals_that_of_rotated_rectangles(target):
    boxes = torch.rand(40, 5, generator=torch.Generator().manual_seed(0), dtype=torch.float64).to(target.device) * 9
    corners = rectangle_corners(boxes).view(-1, 4, 2)
    found = polygon_iou(corners[:17], corners, backend=target.backend)
    torch.testing.assert_close(found, rotated_iou(boxes[:17], boxes, backend="torch"), rtol=0, atol=1e-12)
    assert polygon_iou(corners.half(), corners[:0].half(), backend=target.backend).dtype == torch.float32


def test_shapes_without_area_or_with_nan_give_0(target):
    odd = [SQUARE * 0, SQUARE * [1, 0], SQUARE[:, :1] * [1, 1], SQUARE * [np.nan, 1], SQUARE * [1, np.inf]]
    assert aligned(odd * 2, odd + [SQUARE] * 5, target).tolist() == [0] * 10
    with pytest.raises(GpuevalError, match=r"polygons1 must be a tensor of shape \[N, 4, 2\], not \[3, 8\]"):
        polygon_iou(torch.zeros(3, 8), torch.zeros(3, 4, 2))


def test_nms_and_best_overlaps_equal_plain_loops(target, monkeypatch):
    monkeypatch.setattr("gpueval.ops.polygons._SWEPT_PAIRS", 500)
    rng = np.random.default_rng(1)
    shapes = (SQUARE + rng.uniform(-0.4, 0.4, (150, 4, 2))) * rng.uniform(2, 9, (150, 1, 2))
    shapes += rng.uniform(-25, 25, (150, 1, 2))
    shapes[100:110], groups, scores = shapes[110:120], rng.integers(0, 2, 150), rng.integers(0, 30, 150) / 30
    overlaps = shapely_iou(*np.broadcast_arrays(shapes[:, None], shapes[None])) * (groups[:, None] == groups)
    kept = []
    for row in np.argsort(-scores, kind="stable"):
        kept += [row] * (not (overlaps[row, kept] > 0.1).any())
    corners, scores, groups = (
        torch.tensor(own, device=target.device) for own in (shapes.reshape(-1, 8), scores, groups)
    )
    assert polygon_nms(corners, scores, groups, 0.1, backend=target.backend).tolist() == kept

    best, choice = best_polygon(corners[:90], groups[:90], corners[90:], groups[90:], target.backend)
    among = overlaps[:90, 90:]
    np.testing.assert_allclose(best.cpu(), among.max(1), rtol=0, atol=1e-12)
    assert choice.tolist() == np.where(among.max(1) > 0, among.argmax(1), -1).tolist()
