"""The checks of oriented boxes: VOC's on their upright bounds, and then their angles and the order of their corners."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from gpueval.ops.polygons import are_crossed, upright_bounds
from gpueval.structures.scores import Array
from gpueval.structures.tables import Detections, GroundTruth, Objects
from gpueval.tasks.checks.inputs import Inputs, is_sure
from gpueval.tasks.checks.readings import Reading, y_first
from gpueval.tasks.checks.sample import Sample
from gpueval.tasks.detection.checks import check_boxes

_ALIGNED = np.cos(np.radians(2 * 15))  # of doubled angles, since a box is the same after half a turn
_LEAST_PAIRS, _CHANCE = 12, 0.4  # a random angle is aligned one time in six


def check_oriented(truth: GroundTruth[Objects], found: Detections, score: Callable[[Detections], float]) -> list[str]:
    objects = truth.rows
    bounds = replace(found, box=upright_bounds(found.box)), replace(objects, box=upright_bounds(objects.box))
    inputs = Inputs(*bounds, truth.ids, truth.categories)
    crossed = _crossed(objects, "ground-truth objects", truth.ids) + _crossed(found, "detections", truth.ids)
    given, true = _directions(inputs, found, objects)
    turned = list(_turned(given, true))
    notes = crossed + check_boxes(inputs, lambda own: score(own.apply(found)), [y_first()], lambda *_: turned)
    if not turned and len(true) >= _LEAST_PAIRS and (share := _are_aligned(given, true).mean()) < _CHANCE:
        notes.append(
            f"Of the detections with an oblique object's centre and size, only {share:.0%} point its way. The angles "
            "look like degrees that were read as radians, or the reverse."
        )
    return notes


def _crossed(rows: Detections | Objects, role: str, ids: Sequence[object]) -> list[str]:
    frames = rows.frame[are_crossed(rows.box)]
    return [
        f"{len(frames):,} of {len(rows):,} {role} have an outline that crosses itself, the first in frame "
        f"{ids[first]}, and their overlaps mean nothing. List the corners round the outline, and not in Z order."
        for first in frames[:1].tolist()
    ]


def _axes(corners: Array) -> tuple[Array, Array, Array]:
    """As complex numbers: the centre, the longer side and the shorter one."""
    a, b, c, d = (corners[:, 0::2] + 1j * corners[:, 1::2]).T
    one, other = (b - a + c - d) / 2, (d - a + c - b) / 2
    is_longer = abs(one) > abs(other)
    return (a + b + c + d) / 4, np.where(is_longer, one, other), np.where(is_longer, other, one)


def _directions(inputs: Inputs, found: Detections, objects: Objects) -> tuple[Array, Array]:
    """Unit complex numbers at twice the angle: of detections with a long, oblique object's centre and size, and its."""
    if not len(found) or not len(inputs.wanted):
        return np.zeros(0), np.zeros(0)
    sample = Sample(inputs)
    true_centre, true_long, true_short = _axes(objects.box.numpy()[sample.objects])
    true, reach = (true_long / abs(true_long)) ** 2, abs(true_short) / 2
    tells = (abs(true.imag) > 0.5) & (abs(true_long) > 3 * reach)
    pairs = np.flatnonzero(tells[sample.owner] & (sample.given_label == sample.label[sample.owner]))
    owner, (centre, long, short) = sample.owner[pairs], _axes(found.box.numpy()[sample.rows[pairs]])
    fits = (abs(centre - true_centre[owner]) < reach[owner]) & (abs(abs(long / true_long[owner]) - 1) < 0.3)
    best = np.flatnonzero(fits & (abs(abs(short / true_short[owner]) - 1) < 0.4))
    best = best[np.diff(owner[best], prepend=-1) > 0]
    return (long[best] / abs(long[best])) ** 2, true[owner[best]]


def _are_aligned(given: Array, true: Array) -> Array:
    return np.asarray((given * true.conj()).real > _ALIGNED)


def _turned(given: Array, true: Array) -> Iterator[Reading]:
    """Those of the usual other conventions under which most detections point their object's way."""
    form = "side w points along (cos, sin) in the image's axes, which is clockwise as it is shown"
    others = [
        ("The angles look to have the other sign", given.conj(), [[1, 0], [0, -1]]),
        ("The angles look a quarter turn off, as when w and h are swapped", -given, [[0, 1], [-1, 0]]),
        ("The angles look to have the other sign and to start from the y axis", -given.conj(), [[0, 1], [1, 0]]),
    ]
    for cause, directions, matrix in others:
        aligned = _are_aligned(directions, true)
        if is_sure(aligned * 1.0 - _are_aligned(given, true)) and aligned.mean() > 0.6:
            yield Reading(cause, f"Convert them so that {form}", _about_centres(np.array(matrix)))


def _about_centres(matrix: Array) -> Callable[[Array, Array], Array]:
    return lambda points, _: (points - (centre := points.mean(1, keepdims=True))) @ matrix + centre
