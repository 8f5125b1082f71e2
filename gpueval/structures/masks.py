"""Masks as run lengths. These go down an image's columns, from the left, and start with a run outside the mask."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

Size = tuple[int, int]  # height, width


class Runs(NamedTuple):
    """What the operations work on. Each mask has an even number of runs, at least two, so its last may be 0."""

    lengths: Tensor  # int64
    offsets: Tensor  # [N + 1]: mask i lies from the i-th up to the next


class Strings(NamedTuple):
    """COCO's `counts` strings, end to end. At about one byte for each run, this is how masks are kept."""

    text: Tensor  # uint8
    offsets: Tensor  # [N + 1]

    @classmethod
    def of(cls, counts: Sequence[bytes]) -> "Strings":
        lengths = torch.from_numpy(np.fromiter(map(len, counts), np.int64, len(counts)))
        return cls.in_buffer(bytearray().join(counts), lengths)

    @classmethod
    def in_buffer(cls, text: bytearray, lengths: Tensor) -> "Strings":
        return cls(torch.from_numpy(np.frombuffer(text, np.uint8)), offsets_of(lengths))

    def split(self) -> list[bytes]:
        text = self.text.cpu().numpy().tobytes()
        return [text[start:end] for start, end in pairwise(self.offsets.tolist())]


@dataclass(frozen=True)
class Masks:
    """A table of masks, each with what its runs say of it."""

    strings: Strings
    size: Tensor  # int64 [N, 2]: the image's height and width
    box: Tensor  # float64 [N, 4]: x, y, width, height, or zeros for an empty mask
    area: Tensor  # float64 pixels

    def __len__(self) -> int:
        return len(self.size)

    def to(self, device: torch.device | str) -> "Masks":
        strings = Strings(*(column.to(device) for column in self.strings))
        return Masks(strings, *(column.to(device) for column in (self.size, self.box, self.area)))

    def saved(self) -> dict[str, Tensor]:
        """As a result's evidence has them."""
        text, offsets = self.strings
        return {"counts": text, "height_width_bytes": torch.cat([self.size, offsets.diff()[:, None]], 1)}


def from_saved(columns: Mapping[str, Tensor]) -> tuple[Strings, Tensor]:
    """The strings and the sizes."""
    sizes = columns["height_width_bytes"]
    return Strings(columns["counts"], offsets_of(sizes[:, 2])), sizes[:, :2]


def offsets_of(counts: Tensor) -> Tensor:
    return pad(counts, (1, 0)).long().cumsum_(0)
