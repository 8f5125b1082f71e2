"""Predictions and targets that are already in memory, as flat tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpueval.errors import DataError, counted, listing
from gpueval.structures.tables import Detections

TARGETS = " (targets)"  # follows a frame's name in messages about its ground truth


@dataclass(frozen=True)
class Field:
    """A key of a torchvision-style dict, whose value has one row for each object."""

    key: str
    shape: tuple[int, ...] = ()  # of a row
    default: float | None = None  # None: the key is required


BOXES, SCORES, LABELS = Field("boxes", (4,)), Field("scores"), Field("labels")


def from_dicts(
    outputs: Sequence[object], frames: Sequence[int], names: Sequence[object], device: torch.device
) -> Detections:
    """One {boxes, scores, labels} for each of `frames`, with no host read. `names[frame]` is for messages.

    Labels stay as given, in float64, so that a fractional one can be reported later and not truncated now.
    """
    if not outputs:
        return Detections.empty(device)
    places = [f"Frame {names[frame]}" for frame in frames]
    frame, boxes, scores, labels = dict_columns(outputs, (BOXES, SCORES, LABELS), frames, places, device)
    return Detections(frame, labels, scores, boxes)


def dict_columns(
    dicts: Sequence[object], fields: Sequence[Field], frames: Sequence[int], places: Sequence[str], device: torch.device
) -> list[Tensor]:
    """Each row's frame, then a float64 copy of each field, with no host read. Messages start with the dict's place.

    The first field must be a required one.
    """
    rows = [_columns(one, fields, place) for one, place in zip(dicts, places, strict=True)]
    frame = torch.from_numpy(np.repeat(np.array(frames, np.int64), [row[0].shape[0] for row in rows]))
    if not rows:
        return [frame.to(device), *(frame.double().view(0, *field.shape).to(device) for field in fields)]
    return [send(frame, device), *(_joined(column, device) for column in zip(*rows, strict=True))]


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor without making the host wait for the GPU's queue."""
    if device.type == "cuda" and tensor.device.type == "cpu":
        return torch.empty_like(tensor, pin_memory=True).copy_(tensor).to(device, non_blocking=True)
    return tensor.to(device)


def as_tensor(value: object, what: str) -> Tensor:
    if isinstance(value, Tensor):
        return value if type(value) is Tensor and not value.requires_grad else value.detach().as_subclass(Tensor)
    try:
        return torch.from_numpy(np.array(value, np.float64, order="C"))
    except (TypeError, ValueError) as error:
        raise DataError(f"{what} must be numbers in a tensor, array or list ({error}).") from None


def from_all_boxes(all_boxes: Sequence[Any], classes: int, names: Sequence[str], device: torch.device) -> Detections:
    """all_boxes[class][image] rows of x1, y1, x2, y2, score, after an optional background class."""
    if len(all_boxes) not in (classes, classes + 1):
        raise DataError(
            f"all_boxes needs {classes + 1} entries, the background and each class, but has {len(all_boxes)}. "
            "It is indexed [class][image]."
        )
    cells, counts = [np.empty((0, 5))], []
    for label in range(len(all_boxes) - classes, len(all_boxes)):
        if len(all_boxes[label]) != len(names):
            raise DataError(f"all_boxes[{label}] has {len(all_boxes[label])} images, but the split has {len(names)}.")
        for frame, cell in enumerate(all_boxes[label]):
            counts.append(0 if cell is None else len(cell))
            if counts[-1]:
                what = f"all_boxes[{label}][{frame}] (frame {names[frame]})"
                cells.append(as_tensor(cell, what).double().cpu().numpy())
                if (shape := list(cells[-1].shape))[1:] != [5]:
                    raise DataError(f"{what} must have rows of x1, y1, x2, y2, score, but has the shape {shape}.")
    cell_of_row = torch.from_numpy(np.repeat(np.arange(len(counts)), counts)).to(device)
    rows = torch.from_numpy(np.concatenate(cells)).to(device)
    return Detections(cell_of_row % len(names), cell_of_row // len(names), rows[:, 4], rows[:, :4])


def require_finite(detections: Detections, names: Sequence[object], source: str = "") -> None:
    if (detections.score.sum() + detections.box.sum()).isfinite():  # ten times quicker than testing each
        return
    broken = ~(detections.score.isfinite() & detections.box.isfinite().all(1))
    if broken.any():
        first = detections.where(broken)
        score, box = first.score[0].item(), first.box[0].tolist()
        field = "boxes" if np.isfinite(score) else "scores"
        raise DataError(
            f"{source}Frame {names[int(first.frame[0])]}: {field} hold NaN or infinity (score {score}, box {box}). "
            "Check the weights, and try without autocast or half precision."
        )


def _columns(one: object, fields: Sequence[Field], place: str) -> list[Tensor]:
    if not isinstance(one, Mapping):
        raise _lacking(fields, place, f"a {type(one).__name__}")
    # torchvision's BoundingBoxes say which form they have.
    if (form := getattr(getattr(one.get("boxes"), "format", None), "name", "XYXY")) != "XYXY":
        raise DataError(f"{place}: boxes are {form}, but must be XYXY. Convert them with ConvertBoundingBoxFormat.")
    columns: list[Tensor] = []
    for field in fields:
        if (value := one.get(field.key)) is not None:
            columns.append(as_tensor(value, f"{place}: {field.key}"))
        elif field.default is not None:
            columns.append(columns[0].new_full(columns[0].shape[:1] + field.shape, field.default, dtype=torch.float32))
        else:
            raise _lacking(fields, place, f"the keys {listing(one)}")
    rows = columns[0].shape[:1]
    if rows and [column.shape for column in columns] == [(*rows, *field.shape) for field in fields]:
        return columns
    given = {f: column for f, column in zip(fields, columns, strict=True) if one.get(f.key) is not None}
    if not any(column.numel() for column in given.values()):
        return [column.new_empty(0, *field.shape) for field, column in zip(fields, columns, strict=True)]
    wanted = _and([f"[{listing(['N', *field.shape])}]" for field in given])
    shapes = listing(list(column.shape) for column in given.values())
    raise DataError(f"{place}: {_and([field.key for field in given])} must have the shapes {wanted}, not {shapes}.")


def _lacking(fields: Sequence[Field], place: str, found: str) -> DataError:
    required = _and([field.key for field in fields if field.default is None])
    return DataError(f"{place}: expected a dict with {required}, but got {found}.")


def _joined(parts: Sequence[Tensor], device: torch.device) -> Tensor:
    if len({(part.device, part.dtype) for part in parts}) > 1:  # cat would round integers to the floats' precision
        parts = [send(part, device).double() for part in parts]
    return send(torch.cat(list(parts)), device).double()


def _and(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


@dataclass(frozen=True)
class Batch:
    """The dicts of one `update`."""

    predictions: Sequence[Any]
    targets: Sequence[Any]
    frames: range  # this rank's running numbers for the images
    device: torch.device

    def predicted(self, *fields: Field) -> list[Tensor]:
        """Each row's frame, then each field in float64."""
        return self._columns(self.predictions, "predictions", fields)

    def annotated(self, *fields: Field) -> list[Tensor]:
        return self._columns(self.targets, "targets", fields)

    def _columns(self, dicts: Sequence[object], name: str, fields: Sequence[Field]) -> list[Tensor]:
        return dict_columns(dicts, fields, self.frames, [f"{name}[{i}]" for i in range(len(dicts))], self.device)


def require_finite_targets(frame: Tensor, names: Sequence[object], **columns: Tensor) -> None:
    for key, column in columns.items():
        broken = ~column.isfinite()
        if broken.any():
            row = int(broken.nonzero()[0, 0])
            raise DataError(
                f"Frame {names[int(frame[row])]}{TARGETS}: {key} hold NaN or infinity ({column[row].tolist()}). "
                "Check the data set and its transforms."
            )


def unread_flag(flag: str, count: int, rules: str, own: str) -> list[str]:
    marked = f"{rules}'s rules do not read `{flag}`, which marks {counted(count, 'objects')} here."
    return [f"{marked} To have an object ignored, set `{own}`."] * bool(count)
