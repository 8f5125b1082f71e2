"""The fields that are read of each kind of file, and the parsing of JSON and MATLAB files into them."""

import contextlib
import gc
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Struct

from gpueval.datasets.typed_json import convert, decode, read_json
from gpueval.errors import DataError
from gpueval.files import read_bytes

Whole = Annotated[int, msgspec.Meta(gt=-(2**63), lt=2**63 - 1)]
Numbers = tuple[float, ...]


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
    x1: Numbers = ()
    y1: Numbers = ()
    x2: Numbers = ()
    y2: Numbers = ()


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
    file_name: str = ""
    is_labeled: bool | None = None
    ignore_regions_x: tuple[Numbers, ...] = ()
    ignore_regions_y: tuple[Numbers, ...] = ()


class Annotation(Struct, gc=False):
    image_id: int | str
    keypoints: Numbers
    scores: Numbers = ()
    track_id: Whole | None = None
    bbox_head: Numbers = ()
    bbox: Numbers = ()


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
        return convert(_matlab_tree(read_bytes(path), path), kind, str(path), wanted)
    return decode(read_json(path), kind, path, wanted)


def _matlab_tree(data: bytes, path: Path) -> dict[str, object]:
    from scipy.io import loadmat

    try:
        variables = loadmat(io.BytesIO(data), variable_names=["annolist"])
    except Exception as error:  # a damaged file fails in the parser with any kind of exception
        raise DataError(f"{path} is not a readable MATLAB file ({error}). Save it again with -v7.") from None
    return {"annolist": _plain(variables["annolist"])} if "annolist" in variables else {}


def _plain(array: Any) -> Any:
    """MATLAB's arrays as the JSON form has them: a struct array or a number is a list."""
    if array.dtype.names:
        return [dict(zip(array.dtype.names, map(_plain, record), strict=True)) for record in array.ravel().tolist()]
    if array.dtype.kind == "U":
        return "".join(array.ravel())
    if array.dtype.kind == "O":  # a cell array, or a struct without fields
        return [item for cell in array.ravel() if cell is not None for item in _plain(cell)]
    return array.ravel().tolist()
