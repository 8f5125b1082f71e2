"""The records of COCO's JSON, and their fields as columns."""

import struct
from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpueval.errors import DataError

Box = tuple[float, float, float, float]


class Record(msgspec.Struct, gc=False):
    """Holds no cycle, so millions of them need not slow the garbage collector."""


class RunLengths(Record):
    size: tuple[int, int]  # height, width
    counts: Any


Segmentation = list[list[float]] | RunLengths


class Numbering(dict[Any, int]):
    """Positions by id. An id that is not there yet gets the next position."""

    def __init__(self, ids: Iterable[object]) -> None:
        super().__init__((name, position) for position, name in enumerate(ids))

    def __missing__(self, name: object) -> int:
        self[name] = position = len(self)
        return position

    def of_records(self, records: Sequence[object], field: str) -> Tensor:
        return _filled(map(self.__getitem__, map(attrgetter(field), records)), np.int64, len(records))

    def of_numbers(self, ids: Tensor) -> Tensor:
        if self and self.fits_floats():
            known, positions = ids.new_tensor(list(self)).sort()
            slots = torch.searchsorted(known, ids).clamp_(max=len(known) - 1)
            if known.index_select(0, slots).equal(ids):
                return positions.index_select(0, slots)
        distinct, slots = ids.unique(return_inverse=True)
        return torch.tensor([self[name] for name in distinct.tolist()], dtype=torch.int64, device=ids.device)[slots]

    def fits_floats(self) -> bool:
        return not any(isinstance(name, str) or abs(name) >= 2**53 for name in self)


class PlainBox(Record):
    """The usual result, in floats alone."""

    image_id: float
    bbox: Box
    score: float
    category_id: float


def plain_columns(pieces: Iterable[Sequence[PlainBox]], most: int) -> list[NDArray[np.float64]]:
    """A column for each field, of at most `most` records. Room that stays unused is never touched, so costs nothing.

    In MessagePack all these records have one layout, so NumPy can pick out the numbers with no Python loop.
    """
    marks = [n + 0.1 for n in range(7)]
    sample = msgspec.msgpack.encode(PlainBox(marks[0], (marks[1], marks[2], marks[3], marks[4]), *marks[5:]))
    starts = [sample.index(struct.pack(">d", mark)) for mark in marks]
    image, box, score, category = columns = [np.empty(shape) for shape in (most, (most, 4), most, most)]
    done = 0
    for records in filter(None, pieces):
        packed, count = msgspec.msgpack.encode(records), len(records)
        first = len(packed) - count * len(sample)
        for column, start in zip((image, *box.T, score, category), starts, strict=True):
            column[done : done + count] = np.ndarray(count, ">f8", packed, first + start, len(sample))
        done += count
    return [column[:done] for column in columns]


def floats(records: Sequence[object], field: str, width: int = 0) -> Tensor:
    """[N] from a field of numbers, or [N, width] from one whose lists all have that length."""
    values = map(attrgetter(field), records)
    if not width:
        return _filled(values, np.float64, len(records))
    return _filled(chain.from_iterable(values), np.float64, len(records) * width).view(-1, width)


def keypoints(records: Sequence[Any], joints: int, place: Callable[[int], str]) -> Tensor:
    for index, record in enumerate(records):
        if len(record.keypoints) != 3 * joints:
            raise DataError(
                f"{place(index)} has {len(record.keypoints)} numbers in keypoints, not x, y, v for each of {joints} "
                "points. For another skeleton pass sigmas= (--sigmas), one for each point."
            )
    return floats(records, "keypoints", 3 * joints).view(-1, joints, 3)


def _filled(values: Iterable[Any], kind: Any, count: int) -> Tensor:
    return torch.from_numpy(np.fromiter(values, kind, count))


def show(name: object) -> str:
    """An id as its file has it."""
    return repr(int(name) if isinstance(name, float) and name.is_integer() else name)
