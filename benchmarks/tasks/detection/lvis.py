"""Synthetic boxes in the proportions of LVIS val (`benchmarks/peers/lvis_data.py`): 1,203 categories, and for each
image 12 objects with polygons and 300 detections with every digit of float32. There are 1,000 images, or with
`GPUEVAL_FULL_SIZE=1` val's 19,809, whose time and memory are also under [report](#report). Scoring starts from each
tool's own form in memory and ends with its summary. The `lvis` package runs once, and its time from files is that of
loading and scoring together.
"""

import contextlib
import io
import os
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import gpueval
from benchmarks.cases import scoring
from benchmarks.harness import Bench, Timing
from benchmarks.peers import lvis_data

_FULL_SIZE = os.environ.get("GPUEVAL_FULL_SIZE") == "1"
_IMAGES = 19_809 if _FULL_SIZE else 1000
_WORK = f"LVIS, {_IMAGES:,} images"


@cache
def _written() -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory()
    lvis_data.write_scene(Path(folder.name, "lvis_v1_val.json"), Path(folder.name, "results.json"), _IMAGES)
    return folder


def _files() -> tuple[Path, Path]:
    return Path(_written().name, "lvis_v1_val.json"), Path(_written().name, "results.json")


def _from_files(bench: Bench) -> gpueval.Result:
    annotations, results = _files()
    return gpueval.score(results, "lvis", root=annotations, device=bench.device)


def _beside(bench: Bench, name: str, load: Callable[[str, str], Any], evaluator: Any, slow: bool = False) -> None:
    def their_score(loaded: Any) -> float:
        evaluation = evaluator(*loaded, "bbox")
        evaluation.run()
        precision = np.asarray(evaluation.eval["precision"])[:, :, :, 0]
        return float(precision[precision >= 0].mean())

    files, loaded, our_score = list(map(str, _files())), [], scoring("lvis", *_files(), bench.device)[2]
    with contextlib.redirect_stdout(io.StringIO()):
        loading = bench.time({name: lambda: loaded.append(load(*files))}, each=0)[name]
        works = {"gpueval": lambda: our_score().metrics["AP"], name: lambda: their_score(loaded[0])}
        in_memory = bench.time(works, 1e-12)
        loaded.clear()
        works = {"gpueval": lambda: _from_files(bench).metrics["AP"]}
        if not slow:
            works[name] = lambda: their_score(load(*files))
        whole = {name: Timing(loading.seconds + in_memory[name].seconds, [])} | bench.time(works, 1e-12, each=4)
    bench.speedup(f"{_WORK}, scoring", in_memory["gpueval"], name, in_memory[name])
    bench.speedup(f"{_WORK}, from files", whole["gpueval"], name, whole[name], 20 if slow else None)


def _as_lvis(peer: Any, annotations: str, results: str) -> tuple[Any, Any]:
    truth = peer.LVIS(annotations)
    return truth, peer.LVISResults(truth, results)


def lvis_package(bench: Bench) -> None:
    if peer := bench.peer("lvis"):
        with mock.patch.object(np, "float", float, create=True):  # which 0.5.3 still uses
            _beside(bench, "lvis", partial(_as_lvis, peer), peer.LVISEval, slow=True)


def hotcoco(bench: Bench) -> None:
    if peer := bench.peer("hotcoco"):
        _beside(bench, "hotcoco", partial(_as_lvis, peer), peer.LVISEval)


def ultrafast_pycocotools(bench: Bench) -> None:
    def load(annotations: str, results: str) -> tuple[Any, Any]:
        truth = peer.COCO(annotations)
        return truth, truth.loadRes(results)

    if peer := bench.peer("ultrafast_pycocotools"):
        _beside(bench, "ultrafast-pycocotools", load, partial(peer.COCOeval, lvis_style=True))


def memory(bench: Bench) -> None:
    _files()
    bench.memory(f"{_WORK}, from files", partial(_from_files, bench), 3 if _FULL_SIZE else None)


MEASUREMENTS = (memory, hotcoco, ultrafast_pycocotools, lvis_package)
