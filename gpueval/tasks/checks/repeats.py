"""Frames or classes of which every row is there twice. A few equal rows are only a model without NMS."""

import numpy as np
import torch

from gpueval.structures.scores import Array
from gpueval.structures.tables import Detections
from gpueval.tasks.checks.inputs import Inputs

_LEAST_COPIES = 4
_CLOSE = 1e-3  # of a score and of a box's size: two runs of a model on a GPU differ in their last digits
_MIX = np.sqrt([2.0, 3.0, 5.0, 7.0])  # so that only equal boxes have equal sums


def repeated_predictions(inputs: Inputs) -> list[str]:
    if not len(frames := _copies(inputs)):
        return []
    return [
        f"{len(frames):,} of {len(inputs.found):,} predictions repeat another, from frame "
        f"{inputs.ids[frames.min()]} on, and each copy counts as false. Write results once: "
        "do not append to old files, and drop the frames that several ranks ran."
    ]


def repeated_objects(inputs: Inputs) -> list[str]:
    objects = inputs.objects
    key = torch.from_numpy(np.einsum("ij,j->i", objects.box.numpy(), _MIX))  # stands for a score
    if not len(frames := _copies(Inputs(Detections(objects.frame, objects.label, key, objects.box), objects, ()))):
        return []
    return [
        f"{len(frames):,} of {len(objects):,} ground-truth objects repeat another, from frame "
        f"{inputs.ids[frames.min()]} on, and each copy counts as missed. An export may have been merged in twice."
    ]


def _copies(inputs: Inputs) -> Array:
    """The frame of each copy."""
    found = inputs.found
    frame, label, score = (own.numpy() for own in (found.frame, found.label, found.score))
    suspects = [_with_a_copy(inputs, group) for group in (frame, label)]
    if not any(own.any() for own in suspects):
        return frame[:0]
    rows = np.flatnonzero(suspects[0][frame] | suspects[1][label])
    rows = rows[np.lexsort((inputs.corners(rows).reshape(-1, 4) @ _MIX + score[rows], label[rows], frame[rows]))]
    equal = _are_copies(inputs, rows[:-1], rows[1:])
    copies, twins = rows[1:][equal], np.union1d(rows[1:][equal], rows[:-1][equal])
    whole = np.zeros(len(copies), bool)
    for group in (frame, label):
        sizes = np.bincount(group)
        whole |= (np.bincount(group[twins], minlength=len(sizes)) >= 0.9 * sizes)[group[copies]]
    return frame[copies[whole]] if whole.sum() >= _LEAST_COPIES else frame[:0]


def _with_a_copy(inputs: Inputs, group: Array) -> Array:
    """For each group, whether one chosen row of it has a copy. That spares sorting all rows."""
    score = inputs.found.score.numpy()
    chosen = np.zeros(group.max(initial=-1) + 1, np.int64)
    chosen[group] = np.arange(len(group))
    usual, margin = score[chosen], _CLOSE * np.abs(score[chosen])
    rows = np.flatnonzero((score >= (usual - margin).take(group)) & (score <= (usual + margin).take(group)))
    return np.bincount(group[rows[_are_copies(inputs, rows, chosen[group[rows]])]], minlength=len(chosen)) > 0


def _are_copies(inputs: Inputs, rows: Array, others: Array) -> Array:
    """Empty boxes are padding, and no copies."""
    found, score = inputs.found, inputs.found.score.numpy()
    equal = (rows != others) & (np.abs(score[rows] - score[others]) <= _CLOSE * np.abs(score[rows]))
    for column in (found.frame.numpy(), found.label.numpy()):
        equal &= column[rows] == column[others]
    one, other = inputs.corners(rows[equal]), inputs.corners(others[equal])
    equal[equal] = np.abs(one - other).max((1, 2), initial=0) < _CLOSE * np.ptp(one, axis=1).max(1, initial=0)
    return np.asarray(equal)
