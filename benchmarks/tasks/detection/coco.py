"""Synthetic results in the proportions of COCO val2017 (`benchmarks/peers/coco_data.py`): 500,000 boxes of 80
categories on 5,000 images, 100,000 poses with every digit of float32 on 5,000, and 100,000 masks on 1,000. Loading
reads both files into each tool's own form in memory. Scoring starts from that form, which for gpueval is tables on the
device, and ends with AP; gpueval draws the annotations' polygons while loading. On a CPU the races with the Rust
evaluators run in a process that is held to one core or two. The slow peers run once, on boxes, and their time from
files is the sum of loading and scoring. A training loop gives the same boxes as dicts of tensors, in batches of 8;
torchmetrics has the faster of its backends, faster-coco-eval. At ten times the size the table leaves the CPU's cache;
the row for a single sort shows what that would cost. It is scored in runs of categories instead.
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
from benchmarks.peers.coco_race import peer_load, peer_score, race
from gpueval.datasets.coco.annotations import read_truth
from gpueval.datasets.coco.results import ResultReader
from gpueval.ops.groups import by_falling_score
from gpueval.structures.coco import to_corners
from gpueval.tasks.detection.protocols.coco.scoring import CocoScorer
from gpueval.tasks.detection.protocols.coco.summary import CocoSettings
from gpueval.tasks.detection.rules import CocoRules

_IMAGES, _MASKED_IMAGES = 5000, 1000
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


def _beside_rust(bench: Bench, kind: str, truth: Any, results: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        files = Path(folder, "annotations.json"), Path(folder, "results.json")
        for path, content in zip(files, (truth, results), strict=True):
            path.write_bytes(msgspec.json.encode(content))
        race(bench, kind, *files)


def rust_boxes(bench: Bench) -> None:
    truth, rows = _scene(_IMAGES)
    _beside_rust(bench, "bbox", truth, coco_data.as_records(rows))


def rust_keypoints(bench: Bench) -> None:
    _beside_rust(bench, "keypoints", *coco_data.posed_scene(_IMAGES))


def rust_masks(bench: Bench) -> None:
    _beside_rust(bench, "segm", *coco_data.masked_scene(_MASKED_IMAGES))


def _beside_slow(bench: Bench, name: str, index: Any, evaluator: Any, aim: float | None = None) -> None:
    """The aim is a speed-up of scoring."""
    with _files(_IMAGES) as files:
        loaded: dict[str, Any] = {}
        each = 1.5  # the peer runs once, so many rounds of ours would add nothing
        loading = bench.time(
            {
                "gpueval": lambda: loaded.update(ours=_load(*files, bench.device)),
                name: lambda: loaded.update(theirs=peer_load(index, *files)),
            },
            each=each,
        )
        works = {"gpueval": partial(_score, *loaded["ours"]), name: partial(peer_score, evaluator, loaded["theirs"])}
        scoring = bench.time(works, 1e-12, each)
        del works
        loaded.clear()
        ours = partial(gpueval.score, files[1], "coco", root=files[0], device=bench.device)
        whole = bench.time({"gpueval": ours}, each=each)["gpueval"]
    bench.speedup("COCO loading", loading["gpueval"], name, loading[name])
    bench.speedup("COCO scoring", scoring["gpueval"], name, scoring[name], aim)
    bench.speedup("COCO from files", whole, name, Timing(loading[name].seconds + scoring[name].seconds, []))


def faster_coco_eval(bench: Bench) -> None:
    if peer := bench.peer("faster_coco_eval"):
        _beside_slow(bench, "faster-coco-eval", peer.COCO, peer.COCOeval_faster)


def pycocotools(bench: Bench) -> None:
    _beside_slow(bench, "pycocotools", COCO, COCOeval, aim=40)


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


MEASUREMENTS = (
    rust_boxes,
    rust_keypoints,
    rust_masks,
    faster_coco_eval,
    pycocotools,
    training_loop,
    checks,
    from_files,
    scaling,
    crowded,
)
