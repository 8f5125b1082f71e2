"""The records of COCO's JSON, and their fields as columns."""

import contextlib
import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpueval.datasets.coco.pieces import POSE_BUFFERS, Form, Packed, field_ends, plain_fields
from gpueval.errors import DataError

Box = tuple[float, float, float, float]

_FLOAT_BYTES = 9  # in MessagePack
_LONGEST_TABLE = 1 << 22
_CACHED_IDS = 1 << 15


class Record(msgspec.Struct, gc=False):
    """Holds no cycle, so millions of them need not slow the garbage collector."""


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For records with lists. Those hold no cycle either, but the collector would walk them, and then all of torch."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class RunLengths(Record):
    size: tuple[int, int]  # height, width
    counts: Any


Segmentation = list[list[float]] | RunLengths


class Numbering(dict[Any, int]):
    """Positions by id. An id that is not there yet gets the next position."""

    def __init__(self, ids: Iterable[object]) -> None:
        super().__init__(zip(ids, count()))

    def __missing__(self, name: object) -> int:
        self[name] = position = len(self)
        return position

    def of_records(self, records: Sequence[object], field: str) -> Tensor:
        return _filled(map(self.__getitem__, map(attrgetter(field), records)), np.int64, len(records))

    def of_numbers(self, ids: Tensor) -> Tensor:
        if self and self.fits_floats():
            known, given = np.fromiter(self, np.float64, len(self)), ids.cpu().numpy()
            parts = [slice(first, first + _CACHED_IDS) for first in range(0, len(given), _CACHED_IDS)]
            if known.min() >= 0 and known.max() < _LONGEST_TABLE:
                table = np.zeros(int(known.max()) + 1, np.int64)
                table[known.astype(np.int64)] = np.arange(len(known))
                positions = np.empty(len(given), np.int64)
                with np.errstate(invalid="ignore"):
                    for part in parts:
                        table.take(given[part].astype(np.int64), mode="clip", out=positions[part])
            else:
                order = known.argsort()
                positions = order.take(np.searchsorted(known, given, sorter=order), mode="clip")
            if all(np.array_equal(known.take(positions[part]), given[part]) for part in parts):
                return torch.from_numpy(positions).to(ids.device)
        distinct, slots = ids.unique(return_inverse=True)
        return torch.tensor([self[name] for name in distinct.tolist()], dtype=torch.int64, device=ids.device)[slots]

    def fits_floats(self) -> bool:
        return str not in set(map(type, self)) and max(map(abs, self), default=0) < 2**53


def plain_columns(parts: Iterable[Packed], form: Form, most: int) -> tuple[list[Tensor], bytearray]:
    """A column for each field of at most `most` results, and their strings. Untouched room costs nothing."""
    ends, done, text = field_ends(form), 0, bytearray()
    columns = [np.empty((most, width)) for width in plain_fields(form).values()]
    for packed, strings in parts:
        rows = len(packed) // ends[-1]
        for column, end in zip(columns, ends, strict=True):
            column[done : done + rows] = _picked(packed, rows, ends[-1], end, column.shape[1], form[0] == POSE_BUFFERS)
        done += rows
        text += strings
    return [torch.from_numpy(column[:done]).squeeze(1) for column in columns], text


def _picked(
    packed: bytes | bytearray, rows: int, each: int, end: int, width: int, bare: bool = False
) -> NDArray[np.float64]:
    """From a list of items of `each` bytes, the `width` floats that lie before byte `end` of an item."""
    kind, step = ("=f8", 8) if bare else (">f8", _FLOAT_BYTES)
    first = len(packed) - rows * each + end - (width - 1) * step - 8 if rows else 0
    return np.ndarray((rows, width), kind, packed, first, (each, step))


def floats(records: Sequence[object], field: str, width: int = 0) -> Tensor:
    """[N] from a field of numbers, or [N, width] from one whose lists all have that length."""
    values = map(attrgetter(field), records)
    if not width or not records:
        return _filled(values, np.float64, len(records)).view(len(records), *[width] * bool(width))
    each = len(msgspec.msgpack.encode([0.0] * width))
    return torch.from_numpy(
        _picked(msgspec.msgpack.encode(list(values)), len(records), each, each, width).astype(float)
    )


def keypoints(records: Sequence[Any], joints: int, place: Callable[[int], str]) -> Tensor:
    if odd := [row for row, record in enumerate(records) if len(record.keypoints) != 3 * joints]:
        raise DataError(
            f"{place(odd[0])} has {len(records[odd[0]].keypoints)} numbers in keypoints, not x, y, v for each of "
            f"{joints} points. For another skeleton pass sigmas= (--sigmas), one for each point."
        )
    return floats(records, "keypoints", 3 * joints).view(-1, joints, 3)


def _filled(values: Iterable[Any], kind: Any, length: int) -> Tensor:
    return torch.from_numpy(np.fromiter(values, kind, length))


def show(name: object) -> str:
    """An id as its file has it."""
    return repr(int(name) if isinstance(name, float) and name.is_integer() else name)
