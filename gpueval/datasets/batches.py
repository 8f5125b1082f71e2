"""The dicts of a training loop, and checks of their targets."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gpueval.datasets.predictions import Field, dict_columns
from gpueval.errors import DataError

TARGETS = " (targets)"  # follows a frame's name in messages about its ground truth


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

    def _columns(self, dicts: Sequence[Any], name: str, fields: Sequence[Field]) -> list[Tensor]:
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


def inverted_targets(sizes: Tensor) -> list[str]:
    """The warning about target boxes whose widths and heights [N, 2] are negative."""
    if not (count := int((sizes < 0).any(1).sum())):
        return []
    return [
        f"{count:,} of {len(sizes):,} target boxes end before they start. "
        "They must be corners (x1, y1, x2, y2), not xywh (x, y, width, height)."
    ]
