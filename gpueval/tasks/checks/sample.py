"""A few hundred objects with the best predictions of their frames, on which a reading is quick to try."""

from functools import cached_property

import numpy as np

from gpueval.structures.scores import Array
from gpueval.tasks.checks.inputs import Inputs, spread
from gpueval.tasks.checks.readings import Reading

_MOST_PREDICTIONS, _MOST_PAIRS = 400, 50_000  # of a frame, and of each 500 objects
_LEAST_IOU = 0.4


class Sample:
    """Pairs of an object and a prediction of its frame, in the order of the objects and then of falling score."""

    def __init__(self, inputs: Inputs, objects: int = 500, frames: Array | None = None) -> None:
        """`frames` gives each prediction's frame anew."""
        self.inputs, per_frame, all_frames = inputs, inputs.objects_per_frame, inputs.objects.frame.numpy()
        filled, wanted = np.flatnonzero(per_frame), inputs.wanted
        chosen = np.zeros(len(per_frame) + 1, bool)
        chosen[filled[spread(len(filled), max(objects * len(filled) // len(wanted), 10))]] = True
        own = wanted[chosen[all_frames[wanted]]]
        room = np.minimum(2 * per_frame + 4, _MOST_PREDICTIONS)
        own = own[spread(len(own), int(len(own) * _MOST_PAIRS * objects / 500 / room[all_frames[own]].sum()) + 1)]
        self.objects, self.frame, self.label = own, all_frames[own], inputs.objects.label.numpy()[own]
        self.truth = inputs.objects.box.numpy()[own].reshape(-1, 2, 2)

        given = inputs.found.frame.numpy()
        rows = np.flatnonzero((chosen if frames is None else chosen[frames]).take(given))
        frame = given[rows] if frames is None else frames[given[rows]]
        order = np.lexsort((-inputs.found.score.numpy()[rows], frame))
        first, last = (np.searchsorted(frame[order], self.frame, side) for side in ("left", "right"))
        counts = np.minimum(last - first, room[self.frame])
        self.owner = np.repeat(np.arange(len(own)), counts)
        self.rows = rows[order[np.arange(len(self.owner)) + (first - counts.cumsum() + counts)[self.owner]]]
        self.given_label = inputs.found.label.numpy()[self.rows]
        self.alike = self._alike(self.given_label)

    def fit(self, reading: Reading) -> Array:
        """From 0 to 1 for each object: how well the best prediction of its class overlaps it."""
        owner, points = self.alike if reading.labels is None else self._alike(reading.labels[self.given_label])
        overlap = _iou(reading.move(points, self.frame[owner]), self.truth.take(owner, 0))
        best = np.zeros(len(self.frame))
        np.fmax.at(best, owner, (overlap - _LEAST_IOU) / (1 - _LEAST_IOU))
        return best

    @cached_property
    def matches(self) -> tuple[Array, Array]:
        """The rows of the prediction and of the object, for each object that one of any class lies on."""
        hits = np.flatnonzero(_iou(self.inputs.corners(self.rows), self.truth.take(self.owner, 0)) >= 0.5)
        hits = hits[np.diff(self.owner[hits], prepend=-1) > 0]
        return self.rows[hits], self.objects[self.owner[hits]]

    def confusions(self) -> tuple[Array, Array]:
        """The given and the true label of each match."""
        found, objects = self.matches
        return self.inputs.found.label.numpy()[found], self.inputs.objects.label.numpy()[objects]

    def _alike(self, label: Array) -> tuple[Array, Array]:
        pairs = np.flatnonzero(label == self.label[self.owner])
        return self.owner[pairs], self.inputs.corners(self.rows[pairs])


def _iou(first: Array, second: Array) -> Array:
    (ax1, ay1, ax2, ay2), (bx1, by1, bx2, by2) = first.reshape(-1, 4).T, second.reshape(-1, 4).T
    width, height = np.minimum(ax2, bx2) - np.maximum(ax1, bx1), np.minimum(ay2, by2) - np.maximum(ay1, by1)
    shared = np.maximum(width, 0) * np.maximum(height, 0)
    return np.asarray(shared / ((ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - shared))
