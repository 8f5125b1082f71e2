"""Predictions in other pixels than the image's, such as those of the network's input. The size is fitted."""

from collections.abc import Callable, Iterator

import numpy as np

from gpueval.structures.scores import Array
from gpueval.tasks.checks.readings import Reading
from gpueval.tasks.checks.sample import Sample

_FIX = "Scale them back to each image's own pixels"
_LEAST_CHANGE = 0.04

# From images' sizes [N, 1, 2]: the length that became the input's side, and the margin before the image.
_Resizing = Callable[[Array], tuple[Array, Array | float]]
_RESIZINGS: dict[str, _Resizing] = {
    "resized to {:.0f} x {:.0f}": lambda size: (size, 0.0),
    "resized to a longer side of {:.0f}": lambda size: (size.max(2, keepdims=True), 0.0),
    "resized to a shorter side of {:.0f}": lambda size: (size.min(2, keepdims=True), 0.0),
    "letterboxed to {:.0f} x {:.0f}": lambda size: (side := size.max(2, keepdims=True), (side - size) / 2),
}


def is_resizing(sample: Sample, reading: Reading) -> bool:
    """A fitted scale near 1 only follows the model's own errors."""
    far = sample.truth[:, 1:]
    return bool((np.abs(reading.move(far, sample.frame) / far - 1) > _LEAST_CHANGE).any(2).mean() > 0.25)


def one_scale(sample: Sample) -> Iterator[Reading]:
    if len(factors := _factors(sample, sample.truth)[1]):
        across, down = factor = np.median(factors, 0)
        cause = f"The coordinates look scaled by {across:.2f} in x and {down:.2f} in y, as on a resized image"
        yield Reading(cause, _FIX, lambda points, _: points / factor, is_fitted=True)


def input_sizes(sample: Sample) -> Iterator[Reading]:
    sizes = sample.inputs.sizes(sample.frame)[:, None]
    for name, resizing in _RESIZINGS.items():
        length, margin = resizing(sizes)
        if len(factors := _factors(sample, (sample.truth + margin) / length)[1]):
            side = np.median(factors, 0)
            cause = f"The coordinates look to be in the pixels of the network's input, {name.format(*side)} or so"
            yield Reading(cause, _FIX, _undoing(sample, sizes, resizing, side), is_fitted=True)


def _undoing(sample: Sample, sizes: Array, resizing: _Resizing, side: Array) -> Callable[[Array, Array], Array]:
    known = np.full((len(sample.inputs.ids), 1, 2), np.nan)
    known[sample.frame] = sizes

    def move(points: Array, frame: Array) -> Array:
        unread = frame[np.isnan(known[frame, 0, 0])]
        known[unread, 0] = sample.inputs.sizes(unread)
        length, margin = resizing(known.take(frame, 0))
        return np.where(np.isnan(length), points, points / side * length - margin)

    return move


def frame_scales(sample: Sample) -> tuple[Reading, Array]:
    """For images of unknown size: a scale for each, from one of its objects. Also gives those, which prove nothing."""
    objects, factors = _factors(sample, sample.truth)
    frames, firsts = np.unique(sample.frame[objects], return_index=True)
    scales = np.ones((len(sample.inputs.ids), 1, 2))
    scales[frames, 0] = factors[firsts]
    cause = "The coordinates look scaled by another factor in each image, as in the pixels of a resized input"
    return Reading(cause, _FIX, lambda points, frame: points / scales[frame], is_fitted=True), objects[firsts]


def _factors(sample: Sample, truth: Array) -> tuple[Array, Array]:
    """The objects that some prediction fits when scaled, the best first, and those scales [N, 2].

    Scaling leaves the ratio of a box's near and far sides as it was, so that pairs them.
    """
    owner, points = sample.alike
    # Coordinates first, since NumPy is slow along an axis of two.
    (near, far), (true_near, true_far) = (np.moveaxis(own, 0, 2).copy() for own in (points, truth.take(owner, 0)))
    ratio = true_near / true_far
    misfit = (np.abs(near / far - ratio) / (1 - ratio)).sum(0)
    factors = (near + far) / (true_near + true_far)
    pairs = np.flatnonzero((misfit >= 0) & (misfit < 0.4) & (factors > 0).all(0))
    pairs = pairs[np.argsort(misfit[pairs], kind="stable")]
    pairs = pairs[np.sort(np.unique(owner[pairs], return_index=True)[1])]
    return owner[pairs], factors[:, pairs].T
