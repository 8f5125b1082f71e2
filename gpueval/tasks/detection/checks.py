"""The checks under VOC's and COCO's rules."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
import torch

from gpueval.datasets.coco.results import CLASS_INDICES, MAP_THEM
from gpueval.ops.masks import measure, take
from gpueval.structures.coco import BOXES, KEYPOINTS, MASKS, CocoResults, CocoTruth, Id, box_area
from gpueval.structures.joints import Skeleton
from gpueval.structures.scores import Array
from gpueval.structures.tables import Detections, GroundTruth, Objects
from gpueval.tasks.checks import readings
from gpueval.tasks.checks.coverage import check_coverage, missing_classes
from gpueval.tasks.checks.inputs import Inputs, is_sure
from gpueval.tasks.checks.readings import Reading
from gpueval.tasks.checks.rereading import NO_FIT, Rereading
from gpueval.tasks.checks.sample import Sample
from gpueval.tasks.checks.truth import are_normalised, check_areas, check_crowds, check_truth

_MIRRORED = Skeleton.named("coco").mirrored
_MASKED_OBJECTS = 100


def check_voc(truth: GroundTruth[Objects], found: Detections, score: Callable[[Detections], float]) -> list[str]:
    inputs = Inputs(found, truth.rows, truth.ids, truth.categories, truth.size_of)
    return check_boxes(inputs, lambda own: score(own.apply(found)), readings.box_forms(xywh=False))


def check_boxes(
    inputs: Inputs,
    measure: Callable[[Reading], float],
    forms: Iterable[Reading],
    of_matches: Callable[[Array, Array], Iterable[Reading]] | None = None,
) -> list[str]:
    """Under VOC's matching. `measure` gives the mean AP of the classes that have objects."""
    others = [*forms, *readings.shifted_labels(len(inputs.categories))]
    frames = partial(readings.other_frames, inputs.ids)
    is_whole = np.bincount(inputs.objects.label.numpy()[inputs.wanted], minlength=len(inputs.categories)).all()
    metric = "mAP" if is_whole else "the mAP of the classes with objects"
    misread = Rereading(inputs, metric, measure, others, frames, of_matches=of_matches).warnings()
    return check_truth(inputs) + (misread or missing_classes(inputs)) + check_coverage(inputs)


def check_coco(
    truth: CocoTruth,
    objects: Objects,
    results: CocoResults,
    kind: str,
    cap: int,
    score: Callable[[CocoResults], float],
) -> list[str]:
    rows = results.rows
    inputs = Inputs(rows, objects, truth.ids, truth.categories, truth.size_of, xywh=True)
    notes = check_truth(inputs, may_be_empty=kind != BOXES) + check_crowds(truth.rows.crowd.numpy())
    notes += check_areas(truth.rows.area.numpy(), truth.rows.box.numpy())
    in_pixels = kind == KEYPOINTS and not are_normalised(objects.box.numpy())
    if in_pixels and are_normalised(truth.rows.shape[..., :2].flatten(1).numpy()):
        notes.append("The ground truth's keypoints look normalised to 0..1. Multiply them by each image's size.")
    if kind == MASKS and len(rows) and not rows.area.any():
        return [*notes, "The masks are empty. A pixel must be above 0.5 to count."]

    def rescore(reading: Reading) -> float:
        own = reading.apply(rows, xywh=True, points="shape" if kind == KEYPOINTS else "")
        return score(replace(results, rows=replace(own, area=box_area(own.box)) if kind == BOXES else own))

    def frames() -> Iterator[Reading]:
        if results.mask_overlaps is None:
            yield from readings.other_frames(truth.ids, cast(list[str], truth.facts.get("files", ())))

    def sides(found: Array, labelled: Array) -> Iterator[Reading]:
        points = truth.rows.shape.numpy()[labelled]
        seen = np.where(points[..., 2:] > 0, points[..., :2], np.nan)
        return readings.mirrored(rows.shape.numpy()[found, :, :2], seen, _MIRRORED)

    shapes = {BOXES: readings.box_forms(xywh=not results.gave_corners), KEYPOINTS: [readings.y_first()], MASKS: []}
    others = [*shapes[kind], *_other_ids(results.category_ids, len(truth.categories))]
    joints = sides if kind == KEYPOINTS and rows.shape.shape[1] == len(_MIRRORED) else None
    misread = Rereading(inputs, "AP", rescore, others, frames, kind != MASKS, joints).warnings()
    if kind == MASKS and not misread:
        misread = _row_major(inputs, results)
    return notes + (misread or missing_classes(inputs)) + check_coverage(inputs, cap)


def _row_major(inputs: Inputs, results: CocoResults) -> list[str]:
    """Run lengths along the rows are those of the transposed mask, so its box shows them without decoding."""
    if not results.masks or not len(inputs.wanted):
        return []
    sample, rows = Sample(inputs, _MASKED_OBJECTS), results.rows
    if (before := sample.fit(Reading())).mean() > NO_FIT:
        return []
    chosen, box = torch.from_numpy(sample.rows).unique(), rows.box.clone()
    masks, numbers = results.masks.to("cpu"), rows.shape[chosen]
    box[chosen] = measure(take(masks.strings, numbers), masks.size[numbers].flip(1), "torch").box[:, [1, 0, 3, 2]]
    after = Sample(replace(inputs, found=replace(rows, box=box)), _MASKED_OBJECTS).fit(Reading())
    if not is_sure(after - before):
        return []
    return [
        "The masks look to have y before x: they fit their objects when the run lengths are read along the rows. "
        "COCO's go down the columns, so encode each mask as [height, width] in Fortran order."
    ]


def _other_ids(ids: Sequence[Id], known: int) -> Iterator[Reading]:
    """`ids` are the category ids by label, of which the first so many are the annotations'."""
    label_of = {name: label for label, name in enumerate(ids[:known])}
    meanings: dict[str, dict[Id, int]] = {
        CLASS_INDICES.format(first): {first + label: label for label in range(known)} for first in (0, 1)
    }
    for word, step in (("high", 1), ("low", -1)):
        shifted: dict[Id, int] = {name + step: label for name, label in label_of.items() if not isinstance(name, str)}
        meanings[f"The labels look shifted by one (too {word}) from the ground truth's"] = shifted
    tried = [list(range(len(ids)))]
    for cause, meaning in meanings.items():
        if (labels := [meaning.get(name, label) for label, name in enumerate(ids)]) not in tried:
            tried.append(labels)
            yield Reading(cause, MAP_THEM, labels=np.array(labels))
