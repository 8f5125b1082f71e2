"""What gpueval raises and warns, and the wording that its messages share."""

import re
from collections.abc import Iterable

# Control characters as they are, or as `repr` spells them, with all up to the last one nearby.
_CONTROL = r"(?:[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\ufffd]|\\x[0189][0-9a-f])"
_BINARY = re.compile(rf"{_CONTROL}(?:.{{0,40}}?{_CONTROL})*")


class GpuevalError(Exception):
    """Base of every error that bad input causes. Its message names the cause and the likely fix."""

    def __init__(self, message: str = "") -> None:
        super().__init__(printable(_BINARY.sub("<binary data>", str(message))))


class OptionError(GpuevalError, ValueError):
    """An argument is unknown, or has a value that it cannot take."""


class DataError(GpuevalError, ValueError):
    """A file or a prediction is missing or malformed."""


class ModelError(GpuevalError):
    """A model cannot be loaded, or its output cannot be understood."""


class BackendError(GpuevalError):
    """The requested device or backend cannot run here."""


class RankError(GpuevalError):
    """Another process of the same job failed or died."""


class GpuevalWarning(UserWarning):
    """The number was computed, but may not mean what its reader expects."""


def printable(text: str) -> str:
    """A path's bytes that are not UTF-8 become escapes."""
    return text.encode(errors="backslashreplace").decode()


def listing(items: Iterable[object], most: int = 20) -> str:
    """Join items with commas, counting those past `most` instead of naming them."""
    names = [str(item) for item in items]
    shown = ", ".join(names[:most])
    return f"{shown} and {len(names) - most} more" if len(names) > most else shown


def counted(count: int, plural: str) -> str:
    return f"{count:,} {plural.removesuffix('s') if count == 1 else plural}"


def require_choice(option: str, value: object, choices: Iterable[str]) -> None:
    valid = list(choices)
    if value not in valid:
        raise OptionError(f"Unknown {option} {value!r}. Choose from: {listing(valid, most=100)}.")


def require_count(option: str, value: object, least: int) -> None:
    """Accept None, which stands for the default, or a whole number from `least` up."""
    if value is not None and (isinstance(value, bool) or not hasattr(value, "__index__") or value.__index__() < least):
        raise OptionError(f"{option} must be a whole number, {least} or more, not {value!r}.")
