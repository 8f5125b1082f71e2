"""Digests that tell one data set or setting from another across processes."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from dataclasses import is_dataclass
from pathlib import Path

from torch import Tensor

from gpueval.errors import DataError
from gpueval.files import read_bytes
from gpueval.structures.tables import GroundTruth, Movable


def fingerprint(truth: GroundTruth[Movable]) -> str:
    """Covers the frames' ids in their order, the class names and the labels."""
    digest = hashlib.sha256(ascii([list(truth.ids), list(truth.categories)]).encode())
    for column in _columns(truth.rows):
        digest.update(column.numpy().tobytes())
    return digest.hexdigest()[:16]


def _columns(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif is_dataclass(value):
        for member in vars(value).values():
            yield from _columns(member)


def describe_setting(value: object) -> str:
    """A plain value stands for itself, and a file's name for its content. Any other shows in the model's output."""
    if isinstance(value, str | os.PathLike):
        with contextlib.suppress(DataError):
            return hashlib.sha256(read_bytes(Path(value).expanduser())).hexdigest()
    return str(value) if isinstance(value, str | int | float | list | tuple | dict | os.PathLike) else "an object"
