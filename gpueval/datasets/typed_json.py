"""JSON, from a file or from Python objects, checked against the types that a reader expects."""

import codecs
import re
from pathlib import Path
from typing import Any

import msgspec

from gpueval.errors import DataError
from gpueval.files import read_bytes


def read_json(path: Path) -> bytes:
    return read_bytes(path).removeprefix(codecs.BOM_UTF8)


def decode(text: bytes, shape: object, path: Path, wanted: str) -> Any:
    try:
        return msgspec.json.decode(text, type=shape, strict=False)
    except msgspec.ValidationError as error:
        raise DataError(f"{path}: {error}. Expected {wanted}.") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        fault = re.search(r"\(byte (\d+)\)", str(error))
        end = int(fault[1]) if fault else len(text)
        line, near = text.count(b"\n", 0, end) + 1, text[max(end - 30, 0) : end + 20].decode(errors="replace")
        place = f"{path}, line {line}, near {near!r}" if fault else path
        raise DataError(f"{place}: {error}. It must be whole UTF-8 JSON, with no NaN or Infinity.") from None


def convert(content: object, shape: object, source: str, wanted: str) -> Any:
    """As `decode`, for objects that may hold arrays and tensors."""
    try:
        try:
            return msgspec.convert(content, shape, strict=False)
        except msgspec.ValidationError:
            plain = msgspec.to_builtins(content, builtin_types=(bytes,), enc_hook=_plain)
            return msgspec.convert(plain, shape, strict=False)
    except (msgspec.ValidationError, TypeError) as error:
        raise DataError(f"{source}: {error}. Expected {wanted}.") from None


def _plain(value: object) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)
