"""JSON, and the archive that holds a result's evidence. Neither is ever unpickled."""

import io
from typing import Any

import msgspec
import numpy as np
import torch

from gpueval.structures.evidence import Columns, Evidence


def to_json(content: Any) -> bytes:
    """Strict JSON, in which null stands for NaN."""
    return msgspec.json.encode(content, enc_hook=lambda array: array.tolist())


def pack(evidence: Evidence) -> bytes:
    arrays: dict[str, Any] = {
        f"{side}.{table}.{name}": column.numpy()
        for side, tables in (("truth", evidence.truth), ("predicted", evidence.predicted))
        for table, columns in tables.items()
        for name, column in columns.items()
    }
    about = to_json({"family": evidence.family, "settings": evidence.settings, "facts": evidence.facts})
    buffer = io.BytesIO()
    np.savez(buffer, about=np.frombuffer(about, np.uint8), **arrays)
    return buffer.getvalue()


def unpack(data: bytes) -> Evidence:
    arrays = dict(np.load(io.BytesIO(data), allow_pickle=False))
    about = msgspec.json.decode(arrays.pop("about").tobytes())
    sides: dict[str, dict[str, Columns]] = {"truth": {}, "predicted": {}}
    for key, array in arrays.items():
        side, table, name = key.split(".", 2)
        sides[side].setdefault(table, {})[name] = torch.from_numpy(array)
    return Evidence(truth=sides["truth"], predicted=sides["predicted"], **about)
