"""PointPillars' 37,192 real detections on the 3,769 frames of KITTI val. The peer is the numba evaluator in mmdet3d's
wheel, already compiled, which reads no files: it starts from annotation lists in both rows. There are 108 metrics.
Without a GPU its rotated overlaps cannot run, so there it borrows `gpueval.ops.rotated_iou`. `rotated_iou` takes seeded
float32 boxes of a car's size, strewn over KITTI's range or packed into a ninth of it.
"""

import math
from dataclasses import replace
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
import torchvision

import gpueval
from benchmarks.cases import case_folder
from benchmarks.harness import Bench
from benchmarks.peers.kitti_tools import pasted_evaluator, shapely_iou
from gpueval import ops
from gpueval.compat import get_label_annos
from gpueval.datasets.kitti.annos import LABEL_KEYS, from_annos
from gpueval.tasks.detection3d.protocols.kitti.protocol import measure
from gpueval.tasks.detection3d.protocols.kitti.rules import DIFFICULTIES, MIN_OVERLAPS, USUAL_CATEGORIES, thresholds_of

_FRAMES = 3769
_SHARED = list(product(USUAL_CATEGORIES, {"bbox": "2D", "bev": "BEV", "3d": "3D"}.items(), DIFFICULTIES))


def _case() -> Path:
    return case_folder("kitti") / "kitti-val-pointpillars"


@cache
def _annos() -> tuple[Any, Any]:
    return get_label_annos(_case() / "data/training/label_2"), get_label_annos(_case() / "results")


def _from_lists(bench: Bench) -> list[float]:
    truth, found = _annos()
    return _shared(gpueval.score(found, "kitti", ground_truth=truth, device=bench.device).metrics)


def _from_files(bench: Bench) -> list[float]:
    return _shared(gpueval.score(_case() / "results", "kitti", root=_case() / "data", device=bench.device).metrics)


def _shared(metrics: dict[str, float]) -> list[float]:
    return [metrics[f"{name}/{kind}@{MIN_OVERLAPS[name][0]:.2f}/{level}/R40"] for name, (kind, _), level in _SHARED]


def scoring(bench: Bench) -> None:
    kitti_eval, (truth, found) = pasted_evaluator(bench.on_gpu), _annos()

    def theirs(frames: int = _FRAMES) -> list[float]:
        values = kitti_eval(truth[:frames], found[:frames], list(USUAL_CATEGORIES), ["bbox", "bev", "3d"])[1]
        return [values[f"KITTI/{name}_{kind}_AP40_{level}_strict"] / 100 for name, (_, kind), level in _SHARED]

    theirs(frames=200)  # compiles it
    agree, aim = (1e-3, 200) if bench.on_gpu else (1e-9, 20)  # its own overlaps are float32
    works = {"in memory": partial(_from_lists, bench), "from files": partial(_from_files, bench), "theirs": theirs}
    *ours, peer = bench.time(works, agree).items()
    for place, (form, timing) in enumerate(ours):
        bench.speedup(f"KITTI val {form}", timing, "mmdet3d's evaluator", peer[1], None if place else aim)


def bootstrap(bench: Bench) -> None:
    score = partial(gpueval.score, _case() / "results", "kitti", root=_case() / "data", device=bench.device)
    result = score()
    compare = partial(gpueval.compare, result, result, device=bench.device, progress=False)
    from_files, comparing = bench.time({"files": score, "compare": compare}).values()
    bench.cost("`compare`, two results, 1,000 replicates", comparing, "one scoring from files", from_files, aim=30)


def checks(bench: Bench) -> None:
    score = partial(gpueval.score, _case() / "results", "kitti", root=_case() / "data", device=bench.device)
    bench.checks("KITTI val", score)


def scaling(bench: Bench) -> None:
    truth, found = (from_annos(annos, "", LABEL_KEYS) for annos in _annos())
    usual = found.as_detections().to(bench.device), truth.as_labels().to(bench.device)
    large = [own.cat([replace(own, frame=own.frame + _FRAMES * copy) for copy in range(10)]) for own in usual]
    bench.memory("KITTI val in memory", partial(_from_lists, bench), aim_gb=1)
    thresholds = thresholds_of(USUAL_CATEGORIES, None)
    works = (partial(measure, *tables, thresholds, range(10 * _FRAMES), "auto") for tables in (usual, large))
    bench.scaling("KITTI val from tables", *works)


def rotated(bench: Bench) -> None:
    count, shapely = 4096 if bench.on_gpu else 1024, bench.peer("shapely")
    for layout, side in (("strewn", 75.0), ("packed", 25.0)):
        draws = torch.rand(2, count, 5, generator=torch.Generator().manual_seed(0))
        boxes = draws * torch.tensor([side, side, 1.5, 0.4, math.pi]) + torch.tensor([0, 0, 3.2, 1.4, 0])
        a, b = boxes.to(bench.device)
        peers = {}
        if hasattr(torch.ops.torchvision, "box_iou_rotated"):
            clockwise_degrees = boxes.mul(torch.tensor([1, 1, 1, 1, -180 / math.pi])).to(bench.device)
            peers["torchvision"] = partial(torchvision.ops.box_iou, *clockwise_degrees, fmt="cxcywhr")
        else:
            bench.skipped.append(f"torchvision, {layout}: {torchvision.__version__} has no rotated box_iou")
        aim = 2 if peers else None
        if shapely is not None and layout == "strewn":
            peers["shapely"] = partial(shapely_iou, shapely, *boxes.numpy())
        work = f"`rotated_iou`, {count:,} x {count:,}, {layout}"
        bench.race(work, partial(ops.rotated_iou, a, b), peers, agree=1e-3, aim=aim)


MEASUREMENTS = (scoring, bootstrap, checks, scaling, rotated)
