"""The fields that are read of each kind of file, and the parsing of JSON and MATLAB files into them."""

import contextlib
import gc
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Struct

from gpueval.datasets import matlab
from gpueval.datasets.typed_json import convert, read_json

Whole = Annotated[int, msgspec.Meta(gt=-(2**63), lt=2**63 - 1)]
Numbers = tuple[float, ...]
Unused = tuple[float | str | None, ...] | float | str | None  # in predictions, so anything goes


# No struct is tracked by the garbage collector, which would spend longer on them than the parser does.
class Point(Struct, gc=False):
    x: tuple[float]
    y: tuple[float]
    id: tuple[Whole, ...] | None = None
    score: Numbers = ()


class Points(Struct, gc=False):
    point: list[Point] | None = None


class Rect(Struct, gc=False):
    annopoints: tuple[Points, ...] = ()
    track_id: tuple[Whole, ...] = ()
    x1: Unused = ()
    y1: Unused = ()
    x2: Unused = ()
    y2: Unused = ()


class Named(Struct, gc=False):
    name: str


class Entry(Struct, gc=False):
    """A frame of 2017."""

    image: tuple[Named, ...] = ()
    annorect: tuple[Rect, ...] = ()
    is_labeled: tuple[bool | float, ...] = ()
    ignore_regions: tuple[Points, ...] = ()


class Image(Struct, gc=False):
    """A frame of 2018 and 2021."""

    id: int | str
    file_name: str | float | None = ""
    is_labeled: bool | None = None
    ignore_regions_x: tuple[Numbers, ...] = ()
    ignore_regions_y: tuple[Numbers, ...] = ()


class Annotation(Struct, gc=False):
    image_id: int | str
    keypoints: Numbers
    scores: Numbers = ()
    track_id: Whole | None = None
    bbox_head: Unused = ()
    bbox: Unused = ()


class Category(Struct, gc=False):
    keypoints: tuple[str, ...] = ()


class Document(Struct, gc=False):
    annolist: list[Entry] | None = None
    images: list[Image] | None = None
    annotations: list[Annotation] | None = None
    categories: tuple[Category, ...] = ()
    generator: Any = None  # "gpueval" in the files that it wrote


class Box(Struct, gc=False):
    """A row of a COCO detection result list."""

    image_id: int | str
    bbox: tuple[float, float, float, float]
    score: float = 1.0
    category_id: int = 1


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """The 2017 format gives a tuple for every number, which sets off collections that can free nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def parse_file(path: Path, kind: object, wanted: str) -> Any:
    if path.suffix.lower() == ".mat":
        return convert(read_matlab(path), kind, str(path), wanted)
    return read_json(path, kind, wanted)


def read_matlab(path: Path) -> dict[str, Any]:
    """What the JSON form of a 2017 file holds."""
    annolist = matlab.read_variable(path, "annolist")
    return {} if annolist is None else {"annolist": _plain(annolist)}


def _plain(array: Any) -> Any:
    """MATLAB's arrays as the JSON form has them: a struct array or a number is a list."""
    if array.dtype.names:
        return [dict(zip(array.dtype.names, map(_plain, record), strict=True)) for record in array.ravel().tolist()]
    if array.dtype.kind == "U":
        return "".join(array.ravel())
    if array.dtype.kind == "O":  # a cell array, or a struct without fields
        return [item for cell in array.ravel() if cell is not None for item in _plain(cell)]
    return array.ravel().tolist()
