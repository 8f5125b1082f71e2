"""VOT2020's overlap and the long-term sums, against plain loops."""

import numpy as np
import torch

from gpueval.datasets.tracking.regions import regions_from
from gpueval.ops.region_iou import region_overlap
from gpueval.ops.thresholds import sums_above
from gpueval.structures.tracks import Regions
from tests.tasks.tracking.layouts import overlap_of, random_region


def table(regions, device):
    rows = regions_from(regions, "regions")
    kind, region, points = map(torch.from_numpy, (rows.kind, rows.region, rows.points))
    return Regions(torch.arange(len(rows)), kind, region, points=points).to(device)


def test_masks_rectangles_and_polygons_overlap_as_their_pixels_do(target, monkeypatch):
    monkeypatch.setattr("gpueval.ops.masks._CPU_CHARACTERS", 3000)
    rng, count = np.random.default_rng(0), 800 if target.backend == "torch" else 60
    a, b = ([random_region(rng) for _ in range(count)] for _ in range(2))
    sizes = torch.tensor([[12, 10]], device=target.device).expand(count, 2)
    found = region_overlap(table(a, target.device), table(b, target.device), sizes, target.backend).tolist()
    assert found == [overlap_of(*pair, (12, 10)) for pair in zip(a, b, strict=True)]
    assert sum(0 < value < 1 for value in found) > count / 10


def test_each_run_sums_what_reaches_each_threshold(target):
    rng, offsets = np.random.default_rng(0), [0, 0, 45, 46, 90]
    confidence = rng.choice([np.nan, -np.inf, -1, 0, 0.25, 0.5, 1], 90)
    values, thresholds = rng.integers(0, 1 << 40, 90), np.array([np.inf, 0.5, 0.5, -np.inf, 5e-324, 0])
    arguments = (torch.tensor(own, device=target.device) for own in (confidence, values, offsets, thresholds))
    counts, sums = sums_above(*arguments, backend=target.backend)
    for run in range(4):
        kept = [[values[i] for i in range(*offsets[run : run + 2]) if confidence[i] >= least] for least in thresholds]
        assert (counts[run].tolist(), sums[run].tolist()) == (list(map(len, kept)), list(map(sum, kept)))
