"""Detections that are already in memory, as flat tables."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpueval.errors import DataError, listing
from gpueval.tables import Detections

_FIELDS = ("boxes", "scores", "labels")


def from_dicts(
    outputs: Sequence[Any], frames: Sequence[int], names: Sequence[object], device: torch.device
) -> Detections:
    """One {boxes, scores, labels} for each of `frames`, with no host read. `names[frame]` is for messages.

    Labels stay as given, in float64, so that a fractional one can be reported later and not truncated now.
    """
    if not outputs:
        return Detections.empty(device)
    rows = [_columns(output, f"Frame {names[frame]}", device) for output, frame in zip(outputs, frames, strict=True)]
    boxes, scores, labels = (torch.cat(column).double() for column in zip(*rows, strict=True))
    frame = torch.from_numpy(np.repeat(np.array(frames, np.int64), [len(row[0]) for row in rows]))
    if device.type == "cuda":
        frame = frame.pin_memory()
    return Detections(frame.to(device, non_blocking=True), labels, scores, boxes)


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
            counts.append(len(cell))
            if counts[-1]:
                cells.append(_five_columns(cell, f"all_boxes[{label}][{frame}] (frame {names[frame]})"))
    cell_of_row = torch.from_numpy(np.repeat(np.arange(len(counts)), counts)).to(device)
    rows = torch.from_numpy(np.concatenate(cells)).to(device)
    return Detections(cell_of_row % len(names), cell_of_row // len(names), rows[:, 4], rows[:, :4])


def require_finite(detections: Detections, names: Sequence[object]) -> None:
    broken = ~(detections.score.isfinite() & detections.box.isfinite().all(1))
    if broken.any():
        first = detections.where(broken)
        score, box = first.score[0].item(), first.box[0].tolist()
        field = "boxes" if np.isfinite(score) else "scores"
        raise DataError(
            f"Frame {names[int(first.frame[0])]}: {field} hold NaN or infinity (score {score}, box {box}). "
            "Check the weights, and try without autocast or half precision."
        )


def _columns(output: Any, place: str, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    if not isinstance(output, Mapping) or any(field not in output for field in _FIELDS):
        found = f"the keys {listing(output)}" if isinstance(output, Mapping) else f"a {type(output).__name__}"
        raise DataError(f"{place}: expected a dict with boxes, scores and labels, but got {found}.")
    boxes, scores, labels = (_tensor(output[field], f"{place}: {field}").to(device) for field in _FIELDS)
    if boxes.numel() == scores.numel() == labels.numel() == 0:
        return boxes.reshape(0, 4), scores.flatten(), labels.flatten()
    if boxes.shape[1:] != (4,) or not scores.shape == labels.shape == boxes.shape[:1]:
        shapes = listing(list(column.shape) for column in (boxes, scores, labels))
        raise DataError(f"{place}: boxes, scores and labels must have the shapes [N, 4], [N] and [N], not {shapes}.")
    return boxes, scores, labels


def _tensor(value: Any, what: str) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach().as_subclass(Tensor)
    try:
        return torch.from_numpy(np.array(value, np.float64, order="C"))
    except (TypeError, ValueError) as error:
        raise DataError(f"{what} must be numbers in a tensor, array or list ({error}).") from None


def _five_columns(cell: Any, what: str) -> Any:
    rows = _tensor(cell, what).double().cpu().numpy()
    if rows.shape[1:] != (5,):
        raise DataError(f"{what} must have rows of x1, y1, x2, y2, score, but has the shape {list(rows.shape)}.")
    return rows
