"""One kind of COCO's results beside both Rust evaluators, in a process that has only so many cores."""

import contextlib
import io
import multiprocessing
import os
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

import gpueval
from benchmarks.cases import Absent, scoring
from benchmarks.harness import Bench, Work
from gpueval.pipeline import Pipeline

# The benchmark, its name in a row, and the aim from files on a CPU, as a multiple of the faster peer's time.
_KINDS = {
    "bbox": ("coco", "boxes", 0.8),
    "keypoints": ("coco-keypoints", "keypoints", 1.25),
    "segm": ("coco-segm", "masks", 1.5),
}
_STEPS = ["gpueval's steps, ms", "Reading the annotations", "Reading the results", "Scoring", "The checks"]
_AIM_ON_GPU = 0.1  # for scoring alone


def peer_load(index: Any, annotations: Path, results: Path) -> tuple[Any, Any]:
    truth = index(str(annotations))
    return truth, truth.loadRes(str(results))


def peer_score(evaluator: Any, loaded: tuple[Any, Any], kind: str = "bbox") -> float:
    evaluation = evaluator(*loaded, kind)
    evaluation.evaluate()
    evaluation.accumulate()
    precision = np.asarray(evaluation.eval["precision"])[..., 0, -1]
    return float(precision[precision >= 0].mean())


def race(bench: Bench, kind: str, annotations: Path, results: Path) -> None:
    if bench.on_gpu:
        _race(bench, kind, annotations, results, None)
        return
    if not hasattr(os, "sched_setaffinity"):
        raise Absent("choosing cores needs Linux")
    usual = os.sched_getaffinity(0)
    for cores in range(1, min(len(usual), 2) + 1):
        os.sched_setaffinity(0, sorted(usual)[-cores:])  # the new process, and so every pool of threads, inherits it
        try:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                own = process.submit(_race, Bench(bench.device), kind, annotations, results, cores).result()
        finally:
            os.sched_setaffinity(0, usual)
        bench.rows += own.rows
        bench.tables[:] = bench.tables or [[_STEPS]]
        bench.tables[0] += [row for table in own.tables for row in table]
        bench.skipped += [reason for reason in own.skipped if reason not in bench.skipped]


def _steps(score: Work) -> list[str]:
    """The medians of the stages that a result records, with the opening of the ground truth apart."""
    opening, real = [], Pipeline.open

    def timed(*arguments: Any) -> Any:
        start, split = time.perf_counter(), real(*arguments)
        opening.append(time.perf_counter() - start)
        return split

    with mock.patch.object(Pipeline, "open", timed):
        runs = [score().timings for _ in range(7)]
    steps = [
        (own, run["reading"] - own, run["scoring"], run["checking"]) for own, run in zip(opening, runs, strict=True)
    ]
    return [f"{seconds * 1000:.0f}" for seconds in np.median(steps, 0)]


def _race(bench: Bench, kind: str, annotations: Path, results: Path, cores: int | None) -> Bench:
    warnings.simplefilter("ignore", gpueval.GpuevalWarning)
    torch.set_num_threads(cores or torch.get_num_threads())
    (benchmark, title, aim), where = _KINDS[kind], {None: "", 1: ", one core", 2: ", two cores"}[cores]
    modules = {name: bench.peer(name.replace("-", "_")) for name in ("hotcoco", "ultrafast-pycocotools")}
    if not (peers := {name: module for name, module in modules.items() if module}):
        return bench

    def from_files(peer: Any) -> float:
        return peer_score(peer.COCOeval, peer_load(peer.COCO, annotations, results), kind)

    def in_memory(peer: Any) -> Work:
        return partial(peer_score, peer.COCOeval, peer_load(peer.COCO, annotations, results), kind)

    def add(work: str, ours: Work, theirs: dict[str, Work], aim: float | None) -> None:
        timings = bench.time({"gpueval": lambda: ours().metrics["AP"], **theirs}, 1e-12, each=5)
        for place, name in enumerate(sorted(theirs, key=lambda name: timings[name].seconds)):
            bench.cost(f"COCO {title}, {work}{where}", timings["gpueval"], name, timings[name], None if place else aim)

    with contextlib.redirect_stdout(io.StringIO()):
        ours = partial(gpueval.score, results, benchmark, root=annotations, device=bench.device)
        add("from files", ours, {name: partial(from_files, own) for name, own in peers.items()}, cores and aim)
        if cores:
            bench.tables.append([[f"COCO {title}{where}", *_steps(ours)]])
        ours = scoring(benchmark, annotations, results, bench.device)[2]
        add("scoring", ours, {name: in_memory(own) for name, own in peers.items()}, None if cores else _AIM_ON_GPU)
    return bench
