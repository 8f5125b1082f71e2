"""The checks for YOLO data, whose files have other forms of box and other class numbers than COCO's."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from gpueval.structures.coco import CocoResults, CocoTruth, Id, box_area
from gpueval.structures.scores import Array
from gpueval.structures.tables import Objects
from gpueval.structures.yolo import YoloResults, YoloTruth
from gpueval.tasks.checks import readings
from gpueval.tasks.checks.coverage import check_coverage, cut_scores, missing_classes
from gpueval.tasks.checks.inputs import Inputs
from gpueval.tasks.checks.readings import Reading
from gpueval.tasks.checks.rereading import Rereading
from gpueval.tasks.checks.truth import check_truth

_HIGHEST_CUT = 0.2
_CENTRES = "Convert them to cx, cy, w, h"


def check_yolo(
    truth: CocoTruth, objects: Objects, results: CocoResults, cap: int | None, score: Callable[[CocoResults], float]
) -> list[str]:
    rows = results.rows
    inputs = Inputs(rows, objects, truth.ids, truth.categories, truth.size_of, xywh=True)

    def rescore(reading: Reading) -> float:
        own = reading.apply(rows, xywh=True)
        return score(replace(results, rows=replace(own, area=box_area(own.box))))

    if isinstance(results, YoloResults) and not results.gave_corners:
        others = list(_text_forms())
    else:
        others = [own for own in readings.box_forms(xywh=not results.gave_corners) if own.gives_number]
    others += _label_forms() if isinstance(truth, YoloTruth) else ()
    others += _shifted_classes(results.category_ids, len(truth.categories))
    misread = Rereading(inputs, "AP", rescore, others, partial(readings.other_frames, truth.ids)).warnings()
    return check_truth(inputs) + (misread or missing_classes(inputs)) + _coverage(inputs, cap)


def _coverage(inputs: Inputs, cap: int | None) -> list[str]:
    """`predict` keeps scores from 0.25 up, and its files look just like those of `val`."""
    notes = check_coverage(inputs, cap)
    if not len(inputs.found) or (lowest := float(inputs.found.score.min())) < _HIGHEST_CUT:
        return notes
    usual = cut_scores(inputs)
    return [
        f"No score is below {_HIGHEST_CUT:g} (the lowest is {lowest:.3f}), so the results look cut at a confidence "
        "threshold. That cuts the curve short, which lowers AP, or under ultralytics-8.3 inflates it. Keep the "
        "detections down to conf=0.001.",
        *(text for text in notes if text not in usual),
    ]


def _pair(first: Array, second: Array) -> Array:
    return np.concatenate([first, second], 1)


def _text_forms() -> Iterator[Reading]:
    """Of lines that were read as a centre and a size."""

    def given(points: Array) -> tuple[Array, Array]:
        return points.mean(1, keepdims=True), points[:, 1:] - points[:, :1]

    yield readings.y_first()
    yield Reading("The boxes look like corners (x1, y1, x2, y2)", _CENTRES, lambda points, _: _pair(*given(points)))
    cause = "The boxes look like xywh from their top left corner"
    yield Reading(cause, _CENTRES, lambda points, _: _pair(*given(points)).cumsum(1))


def _label_forms() -> Iterator[Reading]:
    """The predictions, misread as such labels were."""
    sizes: dict[str, Callable[[Array], Array]] = {
        "corners (x1, y1, x2, y2)": lambda points: points[:, 1:],
        "xywh from the top left corner": lambda points: points[:, 1:] - points[:, :1],
    }

    def misread(size: Callable[[Array], Array], points: Array, _: Array) -> Array:
        return _pair(points[:, :1] - size(points) / 2, points[:, :1] + size(points) / 2)

    for form, size in sizes.items():
        yield Reading(f"The label files look to hold {form}", _CENTRES, partial(misread, size), gives_number=False)


def _shifted_classes(ids: Sequence[Id], known: int) -> Iterator[Reading]:
    """`ids` are the class numbers by label, of which the first so many are the data set's."""
    label_of = {name: label for label, name in enumerate(ids[:known])}
    fix = "Classes count from 0. For predictions.json pass category_ids=0 or 1, and for a model classes="
    for word, step in (("high", 1), ("low", -1)):
        meant = (None if isinstance(name, str) else name - step for name in ids)
        labels = np.array([label if name is None else label_of.get(name, label) for label, name in enumerate(meant)])
        yield Reading(f"The classes look shifted by one (too {word}) from the ground truth's", fix, labels=labels)
