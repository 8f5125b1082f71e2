"""Rows of boxes, polygons and markers, from text or from memory, and back."""

import contextlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from gpueval.errors import DataError
from gpueval.files import read_text
from gpueval.structures.tracks import BOX, FAILED, FIRST_POINT, MASK, POLYGON, SKIPPED, STARTED

BOXES, SHAPES, SHAPES_OR_MARKERS = (BOX,), (BOX, POLYGON), (1, BOX, POLYGON)

_FORMS = {1: "a marker (0, 1 or 2)", BOX: "x,y,w,h", POLYGON: "the 8 numbers of a polygon"}
_TO_COMMAS = bytes.maketrans(b" \t", b",,")
_DECIMAL_COMMAS = re.compile(r"^[ \t]*(?:-?\d+(?:,\d+)?[ \t]+){3}-?\d+(?:,\d+)?[ \t]*$", re.MULTILINE)


@dataclass(frozen=True)
class Rows:
    """One sequence's or run's part of the tracking tables."""

    kind: NDArray[np.int8]
    region: NDArray[np.float64]
    confidence: NDArray[np.float64] | None = None
    points: NDArray[np.int32] | None = None

    def __len__(self) -> int:
        return len(self.kind)

    def __getitem__(self, part: slice | NDArray[np.int64]) -> "Rows":
        confidence = None if self.confidence is None else self.confidence[part]
        return Rows(self.kind[part], self.region[part], confidence, self.points)

    @classmethod
    def of_boxes(cls, boxes: NDArray[np.float64]) -> "Rows":
        region = np.full((len(boxes), POLYGON), np.nan)
        region[:, :BOX] = boxes
        return cls(np.full(len(boxes), BOX, np.int8), region)

    @classmethod
    def cat(cls, parts: Sequence["Rows"]) -> "Rows":
        kind, region = np.concatenate([own.kind for own in parts]), np.concatenate([own.region for own in parts])
        confidences = [own.confidence for own in parts if own.confidence is not None]
        if pools := [own.points for own in parts if own.points is not None]:
            counts = np.array([0 if own.points is None else len(own.points) for own in parts])
            region[:, FIRST_POINT] += np.repeat(counts.cumsum() - counts, list(map(len, parts))) * (kind >= MASK)
        confidence, points = (
            np.concatenate(confidences) if confidences else None,
            np.concatenate(pools) if pools else None,
        )
        return cls(kind, region, confidence, points)

    def text(self) -> str:
        """With every digit, so that the file scores exactly as these rows do."""
        rows = zip(self.kind.tolist(), self.region.tolist(), strict=True)
        return "".join(f"{kind if kind < BOX else ','.join(map(repr, region[:kind]))}\n" for kind, region in rows)


def read_rows(path: Path, widths: Sequence[int]) -> Rows:
    """The non-blank lines of a file, each of one of `widths` numbers between commas, semicolons, tabs or spaces."""
    return parse_rows(read_plain(path), widths, path)


def read_plain(path: Path) -> str:
    """With Unix line ends."""
    text = read_text(path)
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def parse_rows(text: str, widths: Sequence[int], path: object) -> Rows:
    def place(row: int) -> str:
        return f"{path}, line {[n for n, line in enumerate(text.split(chr(10)), 1) if line.strip()][row]}"

    text = text.replace('"', "")
    if ";" in text:
        # Between semicolons a comma is a decimal one, as spreadsheets save in much of Europe.
        text = re.sub(r"(?m)^.*;[ \t]*[^\s;].*$", lambda line: line[0].replace(",", "."), text).replace(";", " ")
    if POLYGON in widths and "." not in text and re.search(r"\d[ \t]+-?\d", text):
        for found in _DECIMAL_COMMAS.finditer(text):
            if found[0].count(",") == BOX:
                raise DataError(
                    f"{path}: {found[0]!r} may be a polygon, or a box with decimal commas. "
                    "Use decimal points, and one kind of separator."
                )
    with contextlib.suppress(msgspec.DecodeError):
        if (quick := _from_numbers(*_plain_numbers(text), widths)) is not None:
            return quick
    # Word by word is slower, but takes any spacing and spelling, and finds the line at fault.
    rows = [words for words in map(str.split, text.replace(",", " ").split("\n")) if words]
    return _tabulate(rows, widths, place)


def _plain_numbers(text: str) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
    """All numbers and each line's count, if single separators stand between numbers that are spelled as in JSON."""
    data = text.strip().encode().translate(_TO_COMMAS) + b"\n"
    numbers = msgspec.json.decode(b"[" + data[:-1].replace(b"\n", b",") + b"]", type=list[float])
    codes = np.frombuffer(data, np.uint8)
    line_ends = np.flatnonzero(codes[np.flatnonzero((codes == ord(",")) | (codes == ord("\n")))] == ord("\n"))
    return np.fromiter(numbers, np.float64, len(numbers)), np.diff(line_ends, prepend=-1)


def read_numbers(path: Path, blank: float | None = None) -> NDArray[np.float64]:
    """A number for each frame, on lines or between commas. With `blank`, an empty line stands for that."""
    text = read_plain(path).replace('"', "")
    codes = np.frombuffer(text.rstrip().encode(), np.uint8)
    if blank is None and (codes[::2] - ord("0") < 10).all() and any((codes[1::2] == gap).all() for gap in b",\n"):
        return codes[::2].astype(np.float64) - ord("0")  # single digits, of which LaSOT has over a million
    words = re.sub("[,;]", " ", text).split() if blank is None else text.removesuffix("\n").split("\n")
    try:
        return np.array([word.strip() or blank for word in words], np.float64)
    except ValueError as error:
        raise DataError(f"{path} must hold one number for each frame, with decimal points: {error!s:.100}.") from None


def read_flags(path: Path, count: int, unit: str = "frames", spare: int = 1) -> NDArray[np.bool_]:
    """Whether each of `count` numbers is above 0. One of TNL2K's files has a number to spare."""
    numbers = read_numbers(path)
    if not count <= len(numbers) <= count + spare:
        raise DataError(f"{path} has {len(numbers)} values for {count} {unit}. Copy it again.")
    return numbers[:count] > 0


def rows_from(values: Any, widths: Sequence[int], owner: str) -> Rows:
    """An array, or a list whose rows may differ in length. A marker may be a bare number."""
    try:
        values = values.tolist() if isinstance(values, np.ndarray | torch.Tensor) else values
        rows = [
            row if type(row) is list else np.ravel(row.tolist() if torch.is_tensor(row) else row).tolist()
            for row in values
        ]
    except (TypeError, ValueError):
        raise DataError(f"{owner} must be rows of numbers, not {values!r:.80}.") from None
    return _tabulate(rows, widths, lambda row: f"{owner}, row {row + 1}")


def _tabulate(rows: list[list[Any]], widths: Sequence[int], place: Callable[[int], str]) -> Rows:
    if (parsed := _from_lists(rows, widths)) is not None:
        return parsed
    row = next(number for number, own in enumerate(rows) if _from_lists([own], widths) is None)
    forms, found = " or ".join(_FORMS[width] for width in widths), " ".join(map(str, rows[row]))
    raise DataError(
        f"{place(row)}: expected {forms}, with decimal points and between commas, tabs or spaces, "
        f"but found {found[:100]!r}."
    )


def _from_lists(rows: list[list[Any]], widths: Sequence[int]) -> Rows | None:
    try:
        numbers = np.fromiter(map(float, chain.from_iterable(rows)), np.float64)
    except (TypeError, ValueError, OverflowError):
        return None
    return _from_numbers(numbers, np.fromiter(map(len, rows), np.int64), widths)


def _from_numbers(numbers: NDArray[np.float64], counts: NDArray[np.int64], widths: Sequence[int]) -> Rows | None:
    """None if a row is of none of the forms."""
    present = np.flatnonzero(np.bincount(counts)).tolist()
    if not set(present) <= set(widths) or counts.sum() != len(numbers):
        return None
    kind, region = counts.astype(np.int8), np.full((len(counts), POLYGON), np.nan)
    if len(present) == 1:
        region[:, : present[0]] = numbers.reshape(len(counts), -1)
    else:
        region[np.arange(POLYGON) < counts[:, None]] = numbers
    if 1 in present:
        markers = counts == 1
        if not set(region[markers, 0].tolist()) <= {SKIPPED, STARTED, FAILED}:
            return None
        kind[markers], region[markers] = region[markers, 0], np.nan
    return Rows(kind, region)
