"""What the compiled kernels execute, counted by ptxrun on the CPU for sm_61 with the installed Triton. None of this
is a time. An instruction counts once for each warp; the serial path is the most that one warp executes in a launch.
The NMS frame is one of the PointPillars batch above, whose boxes lie at random. COCO's are the synthetic ones.
"""

import json
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import gpueval
from benchmarks.batches import anchor_outputs
from benchmarks.cases import case_folder, install_ptxrun
from benchmarks.harness import Bench
from benchmarks.peers.coco_data import scene
from gpueval.tasks.detection3d.adapters.heads import AnchorHead

_CPU = torch.device("cpu")
_UNITS = {"float64": "float64 instructions", "float64_divisions": "divisions", "longest": "on the serial path"}


class Budget(NamedTuple):
    work: Callable[[str], Any]  # takes a backend
    kernels: tuple[str, ...]
    most: dict[str, int]


def _anchor_head(backend: str) -> Any:
    head = AnchorHead("openpcdet", None, _CPU, backend)
    return head.detect([part[:1] for part in anchor_outputs(len(head.anchors), _CPU)], 1)[2].tolist()


def _one_group(backend: str) -> Any:
    corner, size, score = torch.rand(3, 2000, 2, generator=torch.Generator().manual_seed(0))
    boxes = torch.cat([corner * 1000, corner * 1000 + 20 + size * 80], 1)
    return gpueval.ops.batched_nms(boxes, score[:, 0], torch.zeros(2000).long(), 0.5, backend=backend).tolist()


def _coco(backend: str) -> Any:
    truth, rows = scene(5000)
    return gpueval.score(rows, "coco", root=truth, device=_CPU, backend=backend).metrics


def _vot(backend: str) -> Any:
    case = case_folder("tracking") / "vot2018-siamrpnpp"
    results, root = (case / json.loads((case / "case.json").read_bytes())[key] for key in ("results", "root"))
    return gpueval.score(results, "vot2018", root=root, device=_CPU, backend=backend).metrics


_NMS = ("_mark_pairs", "_confirm_pairs", "_settle_groups")
BUDGETS = {
    "Rotated NMS, one frame": Budget(_anchor_head, _NMS, {"float64": 250_000, "longest": 50_000}),
    "NMS, 2,000 boxes in one group": Budget(_one_group, _NMS, {"longest": 80_000}),
    "COCO's precision at val2017's size": Budget(
        _coco, ("_sampled_precision",), {"float64": 3_000_000, "longest": 35_000}
    ),
    "VOT's pixel counts, `vot2018-siamrpnpp`": Budget(_vot, ("_count_pixels",), {"float64_divisions": 400_000}),
}


def spent(driver: Any, budget: Budget) -> dict[str, int]:
    """What the budget's kernels executed since the driver's counts were cleared."""
    return {
        kind: (max if kind == "longest" else sum)(getattr(driver.counts[name], kind) for name in budget.kernels)
        for kind in budget.most
    }


def instructions(bench: Bench) -> None:
    driver = install_ptxrun(61)
    os.environ["GPUEVAL_TRITON_ON_CPU"] = "1"
    for name, budget in BUDGETS.items():
        driver.counts.clear()
        budget.work("triton")
        for kind, count in spent(driver, budget).items():
            bench.add(name, "", "", "", count, _UNITS[kind], budget.most[kind])


MEASUREMENTS = (instructions,)
