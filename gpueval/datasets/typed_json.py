"""JSON, from a file or from Python objects, checked against the types that a reader expects."""

import json
import math
from pathlib import Path
from typing import Any

import msgspec

from gpueval.errors import DataError
from gpueval.files import naming_failures, read_bytes


def read_json(path: Path, shape: object, wanted: str) -> Any:
    data = read_bytes(path)
    try:
        return msgspec.json.decode(data, type=shape, strict=False)
    except msgspec.ValidationError as error:
        raise DataError(f"{path}: {error}. Expected {wanted}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        # Python writes NaN, which JSON lacks. Its own parser is slower, but reads what the official tools read.
        return convert(_as_python_reads(data, path), shape, str(path), wanted)


def _as_python_reads(data: bytes, path: Path) -> object:
    with naming_failures("read", path):
        try:
            return json.loads(data)
        except json.JSONDecodeError as error:
            near = error.doc[max(error.pos - 30, 0) : error.pos + 20]
            fault = f"{path}, line {error.lineno}, near {near!r}: {error.msg}"
        except UnicodeDecodeError:
            raise
        except (RecursionError, ValueError) as error:
            fault = f"{path}: {error}"
    raise DataError(f"{fault}. It must be whole JSON, and may be cut short or another kind of file.")


def convert(content: object, shape: object, source: str, wanted: str) -> Any:
    """As `read_json`, for objects that may hold arrays and tensors."""
    try:
        try:
            return msgspec.convert(content, shape, strict=False)
        except msgspec.ValidationError:
            plain = msgspec.to_builtins(content, builtin_types=(bytes,), enc_hook=_plain)
            return msgspec.convert(plain, shape, strict=False)
    except (msgspec.ValidationError, TypeError, UnicodeEncodeError) as error:
        raise DataError(f"{source}: {error}. Expected {wanted}.") from None


def _plain(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def number_or_nan(value: Any) -> float:
    """For a field that scoring can do without, and that may therefore hold anything."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan
