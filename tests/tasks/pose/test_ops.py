import math

import numpy as np
import pytest
import shapely
import torch

from gpueval.ops.heatmaps import decode_heatmaps, heatmap_peaks
from gpueval.ops.oks import oks_nms, oks_shapes, paired_oks, pose_scores
from gpueval.ops.pose_matching import inside_polygons
from gpueval.structures.joints import COCO_SIGMAS


@pytest.fixture
def golden(cases, target):
    with np.load(cases("models") / "heatmaps.npz") as arrays:
        return {name: torch.from_numpy(arrays[name]).to(target.device) for name in arrays if name != "names"}


def test_heatmaps_decode_as_in_mmpose_without_its_two_udp_faults(golden, target):
    golden["udp"][15] = golden["udp"][14]  # mmpose gives NaN for the map of zeros
    golden["argmax"] *= 4
    for method in ("argmax", "quarter", "dark", "udp"):
        points, scores = decode_heatmaps(golden["heatmaps"][None], (192, 256), method, backend=target.backend)
        torch.testing.assert_close(points[0], golden[method].float(), rtol=0, atol=1e-3 * (method in ("dark", "udp")))
        assert scores[0].equal(golden["scores"])


def test_oks_and_its_suppression_equal_mmpose(golden, target):
    places, rows = golden["poses"][..., :2], torch.arange(30, device=target.device)
    scores = pose_scores(golden["poses"][..., 2], golden["box_scores"])
    torch.testing.assert_close(scores, golden["pose_scores"], rtol=0, atol=1e-6)
    shapes = oks_shapes(places, golden["areas"], COCO_SIGMAS)
    oks = paired_oks(shapes, *torch.cartesian_prod(rows, rows).T, backend=target.backend)
    torch.testing.assert_close(oks.view(30, 30).float(), golden["oks"], rtol=0, atol=1e-6)
    for name, threshold, soft in (("keep_090", 0.9, False), ("keep_050", 0.5, False), ("keep_soft_090", 0.9, True)):
        kept = oks_nms(places, golden["areas"], scores, rows * 0, threshold, soft=soft, backend=target.backend)
        assert kept.tolist() == golden[name].tolist()


@pytest.mark.parametrize("soft", [False, True])
def test_oks_nms_of_many_frames_equals_a_plain_loop(target, soft):
    rng, sigmas = np.random.default_rng(0), (0.03, 0.1)
    places, areas, scores = rng.uniform(0, 6, (70, 2, 2)), rng.uniform(200, 900, 70), rng.random(70)
    frames = rng.choice([-3, 0, 9], 70, p=[0.6, 0.35, 0.05])

    def oks(a, b):
        squares = ((places[a] - places[b]) ** 2).sum(1)
        return np.exp(-squares / (2 * (2 * np.array(sigmas)) ** 2 * (areas[a] + areas[b]) / 2)).mean()

    expected = []
    for frame in set(frames):
        left, kept = {row: scores[row] for row in np.flatnonzero(frames == frame)}, []
        while left and not (soft and len(kept) == 20):
            kept.append(best := max(left, key=left.get))
            del left[best]
            if soft:
                left = {row: score * math.exp(-(oks(best, row) ** 2) / 0.5) for row, score in left.items()}
            else:
                left = {row: score for row, score in left.items() if oks(best, row) <= 0.5}
        expected += kept
    columns = (torch.from_numpy(column).to(target.device) for column in (places, areas, scores, frames))
    got = oks_nms(*columns, 0.5, sigmas=sigmas, soft=soft, backend=target.backend).tolist()
    assert sorted(got) == sorted(expected) and len(expected) < 70


def test_peaks_equal_a_plain_loop(target):
    maps = np.random.default_rng(0).integers(-12, 9, (40, 5, 7)).astype(np.float32)
    maps[0] = 0
    points, scores = heatmap_peaks(torch.from_numpy(maps).to(target.device), True, backend=target.backend)
    for own, point, score in zip(maps, points.tolist(), scores.tolist(), strict=True):
        y, x = divmod(own.argmax(), 7)
        dx = np.sign(own[y, x + 1] - own[y, x - 1]) / 4 if 1 < x < 6 and y > 0 else 0
        dy = np.sign(own[y + 1, x] - own[y - 1, x]) / 4 if 1 < y < 4 and x > 0 else 0
        assert (point, score) == ([x + dx, y + dy] if own.max() > 0 else [-1, -1], own.max())


@pytest.mark.parametrize(("method", "cells"), [("dark", (24, 32)), ("udp", (23, 31))])
def test_the_newton_steps_find_the_centre_of_a_gaussian(method, cells):
    x, y = torch.arange(24) - 11.3, torch.arange(32)[:, None] - 17.8
    points, _ = decode_heatmaps((-(x**2 + y**2) / 8).exp()[None, None], cells, method)
    assert points[0, 0].tolist() == pytest.approx([11.3, 17.8], abs=0.01)


def test_polygons_agree_with_shapely_on_edges_and_corners_too(target):
    rng = np.random.default_rng(0)
    grid = np.stack(np.meshgrid(np.arange(9.0), np.arange(9.0)), 2).reshape(-1, 2)
    polygons = [shapely.Polygon(rng.integers(0, 9, (rng.integers(3, 7), 2))) for _ in range(40)]
    polygons = [polygon for polygon in polygons if polygon.is_valid]
    corners = [np.array(polygon.exterior.coords)[:-1] for polygon in polygons]
    count, offsets = len(polygons), np.cumsum([0, *map(len, corners)])
    arguments = np.tile(grid, (count, 1, 1)), np.arange(count), np.ones(count, int), offsets, np.concatenate(corners)
    got = inside_polygons(*(torch.from_numpy(a).to(target.device) for a in arguments), backend=target.backend)
    assert got.tolist() == [shapely.contains_xy(polygon, *grid.T).tolist() for polygon in polygons] and got.any()
