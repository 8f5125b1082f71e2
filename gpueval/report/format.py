"""The saved format: `result.json` and `evidence.npz`. Every key is spelled out here, apart from the classes in memory.

Neither file is ever unpickled. `structures.evidence.SAVED_COLUMNS` names the archive's columns. Version 1 has the
curves in the JSON file, as `--json` still does. Version 2 has them in the archive, end to end in one array.
"""

import hashlib
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import msgspec
import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from gpueval.errors import DataError, GpuevalWarning, printable
from gpueval.files import naming_failures, read_lines
from gpueval.structures.evidence import Columns, Evidence
from gpueval.structures.scores import Curve

VERSION, STANDS_ALONE = 2, 1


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
    curves: dict[str, dict[str, list[float | None]]]  # empty in version 2


def to_json(content: object) -> bytes:
    try:
        return msgspec.json.encode(content, enc_hook=lambda array: array.tolist())
    except UnicodeEncodeError:  # a path whose bytes are not UTF-8
        plain = msgspec.to_builtins(content, enc_hook=lambda array: array.tolist())
        return msgspec.json.encode(tree_map_only(str, printable, plain))


def read_result(path: Path) -> SavedResult:
    text = "\n".join(read_lines(path))
    try:
        if (version := msgspec.json.decode(text, type=_Version).format_version) not in (STANDS_ALONE, VERSION):
            raise DataError(f"{path} has format version {version}, not 1 or {VERSION}. Upgrade gpueval to read it.")
        saved = msgspec.json.decode(text, type=SavedResult)
    except msgspec.DecodeError as error:
        raise DataError(f"{path} is not a whole gpueval result: {error}.") from None
    rows = [(layout, names) for layout in saved.layouts for _, names in layout.rows]
    fits = all(0 <= own.decimals <= 17 and len(names) == len(own.columns) for own, names in rows)
    named = {name for _, names in rows for name in names}
    if "total" not in saved.timings or not fits or named - {None, *saved.metrics}:
        raise DataError(f"{path} is not a whole gpueval result: its tables name numbers that it lacks.")
    return saved


def write_archive(path: Path, evidence: Evidence | None, curves: Mapping[str, Curve]) -> str:
    """Gives its digest."""
    sides = (("truth", evidence.truth), ("predicted", evidence.predicted)) if evidence else ()
    arrays = {
        f"{side}.{table}.{name}": column.numpy()
        for side, tables in sides
        for table, columns in tables.items()
        for name, column in columns.items()
    }
    about = {"family": evidence.family, "settings": evidence.settings, "facts": evidence.facts} if evidence else {}
    lengths = {name: {axis: len(values) for axis, values in own.items()} for name, own in curves.items()}
    arrays["curves"] = np.concatenate([np.zeros(0), *(values for own in curves.values() for values in own.values())])
    with naming_failures("write", path):
        np.savez(path, about=np.frombuffer(to_json(about | {"curves": lengths}), np.uint8), **cast(Any, arrays))
    return _digest(path)


def read_archive(path: Path, digest: str | None) -> tuple[Evidence | None, dict[str, Curve]]:
    """Nothing, unless the archive is the one that was saved with the result. The numbers stand without it."""
    if digest is None or not path.is_file():
        return None, {}
    if _digest(path) != digest:
        text = f"{path} is damaged or is another result's, so only the numbers were loaded. Copy it again."
        warnings.warn(text, GpuevalWarning, stacklevel=4)
        return None, {}
    with naming_failures("read", path), np.load(path, allow_pickle=False) as archive:
        arrays = dict(archive)
    about, points = msgspec.json.decode(arrays.pop("about").tobytes()), arrays.pop("curves", np.zeros(0))
    lengths = about.get("curves", {})
    parts = iter(np.split(points, np.cumsum([count for own in lengths.values() for count in own.values()], dtype=int)))
    curves = {name: {axis: next(parts) for axis in own} for name, own in lengths.items()}
    if "family" not in about:
        return None, curves
    sides: dict[str, dict[str, Columns]] = {"truth": {}, "predicted": {}}
    for key, array in arrays.items():
        side, table, name = key.split(".", 2)
        sides[side].setdefault(table, {})[name] = torch.from_numpy(array)
    return Evidence(about["family"], sides["truth"], sides["predicted"], about["settings"], about["facts"]), curves


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with naming_failures("read", path), path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
