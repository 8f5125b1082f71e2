"""Synthetic boxes in the proportions of COCO val2017 (`benchmarks/peers/coco_data.py`): 5,000 images, 80 categories
and 500,000 detections. Loading reads the annotation and result files into each tool's own form. Scoring starts from
that form, for gpueval tables on the device, and ends with AP. The slow peers run once, and the time from files
of pycocotools and faster-coco-eval is the sum of the two. A training loop gives the same boxes as dicts of tensors,
in batches of 8; torchmetrics has the faster of its backends, faster-coco-eval. At ten times the size the table
leaves the CPU's cache; the row for a single sort shows what that would cost. It is scored in runs of categories
instead, at the usual cost for each row, but splitting the rows into those runs adds about a quarter.
"""

import contextlib
import io
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import gpueval
from benchmarks.harness import Bench, Timing
from benchmarks.peers import coco_data
from gpueval.datasets.coco.annotations import read_truth
from gpueval.datasets.coco.results import ResultReader
from gpueval.ops.groups import by_falling_score
from gpueval.structures.coco import to_corners
from gpueval.tasks.detection.protocols.coco.scoring import CocoScorer
from gpueval.tasks.detection.protocols.coco.summary import CocoSettings
from gpueval.tasks.detection.rules import CocoRules

_IMAGES = 5000
_SETTINGS = CocoSettings.of(CocoRules(kind="bbox"))
_scene = cache(coco_data.scene)


@cache
def _written(images: int) -> tempfile.TemporaryDirectory[str]:
    truth, rows = _scene(images)
    folder = tempfile.TemporaryDirectory()
    Path(folder.name, "instances.json").write_bytes(msgspec.json.encode(truth))
    pieces = (msgspec.json.encode(coco_data.as_records(part))[1:-1] for part in np.array_split(rows, images // 10))
    Path(folder.name, "results.json").write_bytes(b"[%b]" % b",".join(pieces))
    return folder


@contextlib.contextmanager
def _files(images: int) -> Iterator[tuple[Path, Path]]:
    folder = Path(_written(images).name)
    with contextlib.redirect_stdout(io.StringIO()):
        yield folder / "instances.json", folder / "results.json"


def _load(annotations: Any, results: Any, device: torch.device) -> tuple[Any, ...]:
    truth = read_truth(annotations, "bbox", 0)
    protocol = CocoScorer(_SETTINGS, truth.index.names, len(truth.index.images))
    return protocol, ResultReader(truth.index, "bbox", 0).read(results).rows.to(device), truth.objects.to(device)


def _score(protocol: CocoScorer, *tables: Any) -> float:
    return protocol.score(*tables, "auto").metrics["AP"]


def _peer_load(index: Any, annotations: Path, results: Path) -> tuple[Any, Any]:
    truth = index(str(annotations))
    return truth, truth.loadRes(str(results))


def _peer_score(evaluator: Any, loaded: tuple[Any, Any]) -> float:
    evaluation = evaluator(*loaded, "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    precision = np.asarray(evaluation.eval["precision"])[..., 0, -1]
    return float(precision[precision >= 0].mean())


def _beside(bench: Bench, name: str, index: Any, evaluator: Any, slow: bool, **aims: float | None) -> None:
    """The aims are speed-ups, for `scoring` and from `files`."""
    with _files(_IMAGES) as files:
        loaded: dict[str, Any] = {}
        each = 1.5 if slow else 4  # a slow peer runs once, so many rounds of ours would add nothing
        loading = bench.time(
            {
                "gpueval": lambda: loaded.update(ours=_load(*files, bench.device)),
                name: lambda: loaded.update(theirs=_peer_load(index, *files)),
            },
            each=each,
        )
        works = {"gpueval": partial(_score, *loaded["ours"]), name: partial(_peer_score, evaluator, loaded["theirs"])}
        scoring = bench.time(works, 1e-12, each)
        del works
        loaded.clear()
        works = {"gpueval": lambda: gpueval.score(files[1], "coco", root=files[0], device=bench.device).metrics["AP"]}
        if not slow:
            works[name] = lambda: _peer_score(evaluator, _peer_load(index, *files))
        whole = {name: Timing(loading[name].seconds + scoring[name].seconds, [])} | bench.time(works, 1e-12, each)
    bench.speedup("COCO loading", loading["gpueval"], name, loading[name])
    bench.speedup("COCO scoring", scoring["gpueval"], name, scoring[name], aims.get("scoring"))
    bench.speedup("COCO from files", whole["gpueval"], name, whole[name], aims.get("files"))


def hotcoco(bench: Bench) -> None:
    if peer := bench.peer("hotcoco"):
        aims = {"scoring": 10} if bench.on_gpu else {"scoring": 1 / 2.5, "files": 1 / 2.5}
        _beside(bench, "hotcoco", peer.COCO, peer.COCOeval, slow=False, **aims)


def faster_coco_eval(bench: Bench) -> None:
    if peer := bench.peer("faster_coco_eval"):
        _beside(bench, "faster-coco-eval", peer.COCO, peer.COCOeval_faster, slow=True)


def pycocotools(bench: Bench) -> None:
    _beside(bench, "pycocotools", COCO, COCOeval, slow=True, scoring=40)


def training_loop(bench: Bench) -> None:
    if not (peer := bench.peer("torchmetrics.detection")) or not bench.peer("faster_coco_eval"):
        return
    _, detections, objects = _load(*_scene(_IMAGES), bench.device)

    def dicts(table: Any, **columns: torch.Tensor) -> list[dict[str, torch.Tensor]]:
        boxes = to_corners(table.box).float()
        columns |= {"boxes": boxes, "labels": table.label}
        counts = table.frame.bincount(minlength=_IMAGES).tolist()
        return [
            dict(zip(columns, own, strict=True))
            for own in zip(*(c.split(counts) for c in columns.values()), strict=True)
        ]

    predictions = dicts(detections, scores=detections.score.float())
    targets = dicts(objects, area=objects.area.float(), iscrowd=objects.crowd.long())

    def validate(metric: Any) -> Any:
        for first in range(0, _IMAGES, 8):
            metric.update(predictions[first : first + 8], targets[first : first + 8])
        return metric.compute()

    bench.race(
        "COCO in a training loop",
        lambda: validate(gpueval.Evaluator("coco")).metrics["AP"],
        {
            "torchmetrics": lambda: float(
                validate(peer.MeanAveragePrecision(backend="faster_coco_eval").to(bench.device))["map"]
            )
        },
        agree=1e-3,  # torchmetrics builds its thresholds and recall levels in float32
    )


def from_files(bench: Bench) -> None:
    works = []
    for images, size, aim in ((_IMAGES, "500,000", 1), (10 * _IMAGES, "5 million", 4)):
        with _files(images) as (annotations, results):
            works.append(partial(gpueval.score, results, "coco", root=annotations, device=bench.device))
        bench.memory(f"COCO from files, {size} detections", works[-1], aim)
    usual, large = bench.time({"usual": works[0], "tenfold": works[1]}, each=20).values()
    bench.cost("COCO from files, ten times the size", large, "the usual size", usual, aim=12)


def checks(bench: Bench) -> None:
    with _files(_IMAGES) as (annotations, results):
        bench.checks("COCO", partial(gpueval.score, results, "coco", root=annotations, device=bench.device))


def scaling(bench: Bench) -> None:
    usual, large = (_load(*_scene(images), bench.device) for images in (_IMAGES, 10 * _IMAGES))
    bench.scaling("COCO scoring", partial(_score, *usual), partial(_score, *large))
    sorts = bench.time({str(len(own)): partial(by_falling_score, own.score) for own in (large[1], usual[1])})
    large_sort, usual_sort = sorts.values()
    bench.cost("One torch sort of those scores, ten times the size", large_sort, "the usual size", usual_sort)


def crowded(bench: Bench) -> None:
    protocol, *tables = _load(*_scene(_IMAGES), bench.device)
    piled = []
    for table, rows in zip(tables, (20_000, 2_000), strict=True):
        pile = torch.arange(len(table), device=bench.device) < rows
        piled.append(replace(table, frame=table.frame * ~pile, label=table.label * ~pile))
    bench.memory(
        "COCO scoring, one frame with 20,000 detections and 2,000 objects", partial(_score, protocol, *piled), 1
    )


MEASUREMENTS = (hotcoco, faster_coco_eval, pycocotools, training_loop, checks, from_files, scaling, crowded)
