"""The saved format: `result.json` and `evidence.npz`. Every key is spelled out here, apart from the classes in memory.

Neither file is ever unpickled. `structures.evidence.SAVED_COLUMNS` names the archive's columns.
"""

import hashlib
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import msgspec
import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from gpueval.errors import DataError, printable
from gpueval.files import read_bytes, read_lines
from gpueval.structures.evidence import Columns, Evidence

VERSION = 1


class _Version(msgspec.Struct):
    format_version: int


class SavedLayout(msgspec.Struct):
    corner: str
    columns: list[str]
    rows: Sequence[tuple[str, Sequence[str | None]]]
    decimals: int = 2
    percent: bool = True


class SavedResult(_Version):
    """null stands for NaN."""

    benchmark: str
    metrics: dict[str, float | None]
    warnings: list[str]
    timings: dict[str, float]
    split: str
    convention: str
    frames: int
    comparable: bool
    details: dict[str, Any]
    device: str
    backend: str
    versions: dict[str, str]
    name: str
    layouts: list[SavedLayout]
    steps: dict[str, dict[str, float]]
    evidence: str | None  # the archive's SHA-256
    curves: dict[str, dict[str, list[float | None]]]  # last, as the bulk of the file


def to_json(content: object) -> bytes:
    try:
        return msgspec.json.encode(content, enc_hook=lambda array: array.tolist())
    except UnicodeEncodeError:  # a path whose bytes are not UTF-8
        plain = msgspec.to_builtins(content, enc_hook=lambda array: array.tolist())
        return msgspec.json.encode(tree_map_only(str, printable, plain))


def read_result(path: Path) -> SavedResult:
    text = "\n".join(read_lines(path))
    try:
        if (version := msgspec.json.decode(text, type=_Version).format_version) != VERSION:
            raise DataError(f"{path} has format version {version}, not {VERSION}. Upgrade gpueval to read it.")
        saved = msgspec.json.decode(text, type=SavedResult)
    except msgspec.DecodeError as error:
        raise DataError(f"{path} is not a whole gpueval result: {error}.") from None
    rows = [(layout, names) for layout in saved.layouts for _, names in layout.rows]
    fits = all(0 <= own.decimals <= 17 and len(names) == len(own.columns) for own, names in rows)
    named = {name for _, names in rows for name in names}
    if "total" not in saved.timings or not fits or named - {None, *saved.metrics}:
        raise DataError(f"{path} is not a whole gpueval result: its tables name numbers that it lacks.")
    return saved


def pack(evidence: Evidence) -> bytes:
    arrays = {
        f"{side}.{table}.{name}": column.numpy()
        for side, tables in (("truth", evidence.truth), ("predicted", evidence.predicted))
        for table, columns in tables.items()
        for name, column in columns.items()
    }
    about = to_json({"family": evidence.family, "settings": evidence.settings, "facts": evidence.facts})
    buffer = io.BytesIO()
    np.savez(buffer, about=np.frombuffer(about, np.uint8), **cast(Any, arrays))
    return buffer.getvalue()


def read_evidence(path: Path, digest: str | None) -> Evidence | None:
    """None unless the archive is the one that was saved with the result. The numbers stand without it."""
    if digest is None or not path.is_file() or hashlib.sha256(archive := read_bytes(path)).hexdigest() != digest:
        return None
    arrays = dict(np.load(io.BytesIO(archive), allow_pickle=False))
    about = msgspec.json.decode(arrays.pop("about").tobytes())
    sides: dict[str, dict[str, Columns]] = {"truth": {}, "predicted": {}}
    for key, array in arrays.items():
        side, table, name = key.split(".", 2)
        sides[side].setdefault(table, {})[name] = torch.from_numpy(array)
    return Evidence(about["family"], sides["truth"], sides["predicted"], about["settings"], about["facts"])
