"""The usual other ways to read predictions: other boxes, other labels or other frames."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from gpueval.datasets.split import file_stem
from gpueval.structures.coco import from_corners, to_corners
from gpueval.structures.scores import Array
from gpueval.structures.tables import AnyTable
from gpueval.tasks.checks.inputs import is_sure

Move = Callable[[Array, Array], Array]  # points [N, K, 2], of which a box has two, and their frames

_CORNERS, _XYWH = "corners (x1, y1, x2, y2)", "xywh (x, y, width, height)"


@dataclass(frozen=True)
class Reading:
    cause: str = ""
    fix: str = ""
    move: Move = lambda points, _: points
    labels: Array | None = None  # the right one for each label
    frames: Array | None = None  # the right one for each frame, or -1
    joints: Sequence[int] | None = None  # the slot that holds each slot's joint
    is_fitted: bool = False  # so that its number is only near the right one
    gives_number: bool = True  # False where the predictions are bent to fit a faulty ground truth

    def apply(self, table: AnyTable, xywh: bool = False, points: str = "") -> AnyTable:
        """The rows as they should have been. `points` names a column [N, K, 2 or more] of them."""
        columns, frame = table.columns(), table.frame.numpy()
        if "box" in columns:
            box = to_corners(columns["box"]) if xywh else columns["box"]
            box = torch.from_numpy(self.move(box.unflatten(1, (-1, 2)).numpy(), frame).reshape(box.shape).copy())
            columns["box"] = from_corners(box) if xywh else box
        if points:
            moved = torch.from_numpy(self.move(columns[points][..., :2].numpy(), frame).copy())
            columns[points] = torch.cat([moved, columns[points][..., 2:]], 2)
        if self.joints is not None:
            columns[points] = columns[points][:, list(self.joints)]
        if self.labels is not None:
            columns["label"] = torch.from_numpy(self.labels)[columns["label"]]
        if self.frames is None:
            return type(table)(**columns)
        moved_table = type(table)(**columns | {"frame": torch.from_numpy(self.frames[frame])})
        return moved_table.where(moved_table.frame >= 0).by_frame()


def y_first() -> Reading:
    return Reading("The coordinates look to have y before x", "Swap them", lambda points, _: points[..., ::-1])


def box_forms(xywh: bool) -> Iterator[Reading]:
    """Of boxes that should have been xywh, or else corners."""
    wanted, other = (_XYWH, _CORNERS) if xywh else (_CORNERS, _XYWH)

    def as_given(points: Array) -> tuple[Array, Array]:
        return points[:, :1], points[:, 1:] - points[:, :1] * xywh

    def other_form(points: Array, _: Array) -> Array:
        first, second = as_given(points)
        return np.concatenate([first, second if xywh else first + second], 1)

    def centred(points: Array, _: Array) -> Array:
        centre, size = as_given(points)
        return np.concatenate([centre - size / 2, centre + size / 2], 1)

    def as_centred(points: Array, _: Array) -> Array:
        return np.asarray(points + (points[:, 1:] - points[:, :1]) / 2)

    fix = f"Convert them to {wanted}"
    yield y_first()
    for form, move in ((other, other_form), ("cxcywh (a centre and a size)", centred)):
        yield Reading(f"The boxes look like {form}", fix, move)
        yield Reading(f"The boxes look like {form} with y before x", fix, _swapped(move))
    if xywh:
        cause = f"The ground truth looks like {_CORNERS}"
        yield Reading(cause, f"Convert it to {_XYWH}", lambda points, _: points.cumsum(1), gives_number=False)
        cause = "The ground truth looks like cxcywh (a centre and a size)"
        yield Reading(cause, f"Convert it to {_XYWH}", as_centred, gives_number=False)
    else:
        yield Reading("The boxes look like x1, x2, y1, y2", fix, lambda points, _: points.swapaxes(1, 2))


def _swapped(move: Move) -> Move:
    return lambda points, frame: move(points, frame)[..., ::-1]


def mirrored(found: Array, truth: Array, order: Sequence[int]) -> Iterator[Reading]:
    """Left for right, if that brings matched poses [N, K, 2] closer. Absent joints are NaN."""
    given, other = (np.hypot(*(own - truth).T) for own in (found, found[:, order]))
    if is_sure(np.sign(np.nansum(given - other, 0))):
        yield Reading("The joints look to have left and right swapped", "Check the joint order", joints=order)


def shifted_labels(classes: int) -> Iterator[Reading]:
    for word, step in (("high", -1), ("low", 1)) if classes > 1 else ():
        cause, fix = f"The labels look shifted by one (too {word})", "Check the class order, or pass classes="
        yield Reading(cause, fix, labels=(np.arange(classes) + step) % classes)


def shifted_frames(frames: int) -> Iterator[Reading]:
    for word, step in (("next", 1), ("previous", -1)):
        moved = np.arange(frames) + step
        cause = f"Each frame's predictions fit the {word} frame, so they look shifted by one"
        yield Reading(cause, "Check whether frames count from 0 or 1", frames=np.where(moved < frames, moved, -1))


def other_frames(ids: Sequence[object], files: Sequence[str | None] = ()) -> Iterator[Reading]:
    """Of images, which may have `files` that are not named after their ids."""
    yield from shifted_frames(len(ids))
    names = [file or "" for file in files] or list(map(str, ids))
    cause = "The predictions look to be in the order of the sorted file names, and not of the split"
    yield Reading(cause, "Give each its image's id", frames=np.argsort(names, kind="stable"))
    if files:
        places = {file_stem(name): frame for frame, name in enumerate(names)}
        numbered = np.array([places.get(file_stem(str(name)), -1) for name in ids])
        cause = "The image ids look like the numbers in the file names, which the annotations number otherwise"
        yield Reading(cause, "Look up each file's id in the annotations", frames=numbered)
