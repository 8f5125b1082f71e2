"""Faults of the ground truth."""

import numpy as np
from torch import Tensor

from gpueval.errors import counted
from gpueval.structures.scores import Array, Noted
from gpueval.structures.tables import AnyTable
from gpueval.tasks.checks.inputs import Inputs, spread

_SAMPLE = 2000


def check_truth(inputs: Inputs, may_be_empty: bool = False) -> list[str]:
    """`may_be_empty` where a box of zeros is the format's word for none."""
    x1, y1, x2, y2 = inputs.objects.box.numpy().T
    frame, total, notes = inputs.objects.frame.numpy(), len(inputs.objects), []
    if are_normalised(inputs.objects.box.numpy()):
        notes.append(
            "The ground truth looks normalised to 0..1, but must be in pixels. "
            "Multiply it by each image's width and height."
        )
    # A pixel's allowance, since under VOC's rules a box that is one pixel wide ends where it starts.
    elif len(backwards := np.flatnonzero((x2 < x1 - 1) | (y2 < y1 - 1))):
        mend = "They may be xywh where corners are needed" if len(backwards) > total / 2 else "Swap their corners"
        notes.append(
            f"{len(backwards):,} of {total:,} ground-truth boxes end before they start, the first in frame "
            f"{inputs.ids[frame[backwards[0]]]}, and nothing can match them. {mend}: each needs x1 <= x2 and y1 <= y2."
        )
    if not may_be_empty and len(empty := np.flatnonzero((x2 <= 0) & (x1 == y1) & (x2 == y2))):
        notes.append(
            f"{len(empty):,} of {total:,} ground-truth boxes are all 0 or -1, the first in frame "
            f"{inputs.ids[frame[empty[0]]]}, and count as missed. They look like padding: remove them."
        )
    return notes


def are_normalised(boxes: Array) -> bool:
    """Up to 2, since VOC's rules add 1 to a model's boxes and a size may have been added to a corner."""
    largest = np.abs(boxes[spread(len(boxes), _SAMPLE)].T, order="C").max(0)
    largest = largest[(largest > 0) & (largest != 1)]  # neither padding nor NaN
    return bool((largest <= 2.2).sum() > 0.9 * len(largest) > 0)


def check_areas(area: Array, box: Array) -> list[str]:
    """COCO's `area` beside its xywh boxes. A mask's may be a small part of its box's."""
    rows = spread(len(area), _SAMPLE)
    area, of_box = area[rows], box[rows, 2] * box[rows, 3]
    area, of_box = area[of_box > 16], of_box[of_box > 16]
    if len(area) and (area == area[0]).all() and (area[0] <= 1 or of_box.max() > 2 * of_box.min()):
        evidence = f"Every annotation has the area {area[0]:g}"
    elif (odd := (area <= 1) | (area > 2 * of_box)).sum() > len(area) / 4:
        evidence = f"{odd.mean():.0%} of the annotations have an area of at most 1, or of over twice their box's"
    else:
        return []
    return [f"{evidence}, so size ranges and OKS mean nothing. Give each its area in pixels, or remove the field."]


def check_crowds(crowd: Array) -> list[str]:
    if (count := int(crowd.sum())) <= len(crowd) / 2:
        return []
    return [
        f"{count:,} of {len(crowd):,} annotations have iscrowd 1, and crowds are not objects to find. "
        "Some tools set it on every run-length mask: set it to 0 for single objects."
    ]


def is_padding(box: Tensor) -> Tensor:
    """All 0 or all -1, as corners or as xywh."""
    return (box <= 0).all(1) & (box[:, 0] == box[:, 1]) & (box[:, 2] == box[:, 3])


def without_padded_predictions(rows: AnyTable, of_masks: bool = False) -> Noted[AnyTable]:
    """Only rows that nothing else explains: a model may give an empty box or mask, which counts as false."""
    label, score = rows.columns()["label"], rows.columns()["score"]
    return without_padding(rows, "predictions", (score <= 0) & (label < 0 if of_masks else label <= 0))


def without_padding(table: AnyTable, role: str, among: Tensor | bool = True) -> Noted[AnyTable]:
    """For a training loop, whose collate function or model may fill every image up to one number of rows."""
    kept = table.where(~(is_padding(table.columns()["box"]) & among))
    if len(kept) == len(table):
        return Noted(table)
    rows = counted(len(table) - len(kept), "rows")
    return Noted(kept, [f"Dropped {rows} of the {role} as padding, with boxes all 0 or -1. Remove them before update."])
