"""Digests that tell one model or data set from another across processes."""

import contextlib
import hashlib
import os
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gpueval.errors import DataError
from gpueval.files import read_bytes

_DEPTH = 4  # of attributes and closures, which can lead anywhere


def fingerprint(value: object) -> str:
    """Covers weights, arrays, numbers, class names and functions' code.

    Strings are left out, because those that an object holds are mostly paths and devices.
    """
    digest = hashlib.sha256()
    for part in _parts(value, _DEPTH, {}):
        digest.update(part)
    return digest.hexdigest()[:16]


def describe_setting(value: object) -> str:
    """A plain value stands for itself, and a file's name for its content."""
    if isinstance(value, str | os.PathLike):
        with contextlib.suppress(DataError):
            return hashlib.sha256(read_bytes(Path(value).expanduser())).hexdigest()
    plain = isinstance(value, str | int | float | list | tuple | dict | os.PathLike)
    return str(value) if plain else fingerprint(value)


def modules_in(value: object, depth: int = 2) -> Iterator[nn.Module]:
    """The modules that a model is or holds, as a function holds one in its closure."""
    if isinstance(value, nn.Module):
        yield value
    elif depth > 0 and not isinstance(value, str | ModuleType | type):
        members = _members(value)
        for member in [*members, *(one for own in members if isinstance(own, list | tuple) for one in own)]:
            yield from modules_in(member, depth - 1) if callable(member) else ()


def _parts(value: object, depth: int, seen: dict[int, Any]) -> Iterator[bytes]:
    if isinstance(value, int | float | np.number):
        yield f"{value},".encode()
    elif isinstance(value, Tensor):
        if value.layout == torch.strided and not value.is_meta and not value.is_quantized:
            flat = value.detach().cpu().flatten()
            yield flat.new_empty(len(flat)).copy_(flat).view(torch.uint8).numpy().tobytes()
    elif isinstance(value, np.ndarray):
        yield b"" if value.dtype.hasobject else value.tobytes()
    elif depth > 0 and id(value) not in seen and not isinstance(value, str | ModuleType | type):
        seen[id(value)] = value  # kept alive, so that its id is not used again
        yield value.co_code if isinstance(value, CodeType) else type(value).__qualname__.encode()
        for member in _members(value):
            yield from _parts(member, depth - (not isinstance(value, Mapping | list | tuple)), seen)


def _members(value: object) -> list[object]:
    if isinstance(value, nn.Module):
        return [*value.state_dict().values(), *(_public(part) for part in value.modules())]
    if isinstance(value, FunctionType):
        used = (value.__globals__.get(name) for name in value.__code__.co_names)
        cells = [cell.cell_contents for cell in value.__closure__ or () if "empty" not in repr(cell)]
        return [value.__code__, value.__defaults__, cells, [one for one in used if isinstance(one, nn.Module | Tensor)]]
    if isinstance(value, CodeType):
        return list(value.co_consts)
    if isinstance(value, MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, Mapping | list | tuple):
        return list(value.values() if isinstance(value, Mapping) else value)
    return _public(value)


def _public(value: object) -> list[object]:
    attributes = getattr(value, "__dict__", {})
    return [member for name, member in attributes.items() if not name.startswith("_") and name != "training"]
