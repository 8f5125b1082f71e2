"""Results of DOTA's task 1: a file for each class, on whole images or on tiles."""

import io
import re
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from gpueval.datasets.dota.labels import class_key
from gpueval.datasets.split import without_ending
from gpueval.datasets.text_rows import line_of_row, read_named_rows
from gpueval.datasets.voc.results import class_texts, in_file_name, look_up, table_of
from gpueval.errors import DataError, listing
from gpueval.files import write_file
from gpueval.structures.oriented import Unmerged
from gpueval.structures.tables import Detections

SUBMISSION = "Task1.zip"
TILE = re.compile(r"(.+)__(?![0.]+_)(\d*\.?\d+)__(\d+)___(\d+)")
_LINE = "image score x1 y1 x2 y2 x3 y3 x4 y4"
_LEAST_SIZE = 32  # below this, the first number in a tile's name is the rate by which its image was resized

Place = tuple[int, float, float, float, bool]  # a frame, left, top, the rate, and whether this is a tile


def file_name(category: str) -> str:
    return f"Task1_{in_file_name(category)}.txt"


def place_of(name: str, frames: Mapping[str, int]) -> Place | None:
    """Of an image, or of a tile named <image>__<rate or size>__<left>___<top>."""
    name = name if name in frames else without_ending(name)
    if name in frames:
        return frames[name], 0, 0, 1, False
    if (tile := TILE.fullmatch(name)) is None or tile[1] not in frames:
        return None
    return frames[tile[1]], float(tile[3]), float(tile[4]), float(tile[2]) if float(tile[2]) < _LEAST_SIZE else 1, True


def on_images(rows: Detections, places: Sequence[Place]) -> Detections:
    """From rows whose `frame` is a position in `places`."""
    own = rows.box.new_tensor(places).view(-1, 5)
    frame = own[:, 0].long().index_select(0, rows.frame)
    if not any(place[4] for place in places):
        return replace(rows, frame=frame)
    own = own.index_select(0, rows.frame)
    box = (rows.box.view(-1, 4, 2) + own[:, None, 1:3]).div_(own[:, 3, None, None]).view(-1, 8)
    return Unmerged(frame, rows.label, rows.score, box, own[:, 4] != 0)


def find_files(path: Path, categories: Sequence[str]) -> tuple[list[Path], list[str]]:
    """One for each class, and the names of other classes' files."""
    if not path.is_dir():
        problem = "is a file" if path.exists() else "does not exist"
        raise DataError(
            f"{path} {problem}. Results are a folder of files such as {file_name(categories[0])}, unzipped."
        )
    files = {class_key(file.name): file for file in sorted(path.glob("[tT][aA][sS][kK]1_*.[tT][xX][tT]"))}
    names = list(map(file_name, categories))
    if missing := [name for name in names if class_key(name) not in files]:
        raise DataError(
            f"{path} lacks {listing(missing, 5)}. Each class needs a file of oriented boxes, where an empty one means "
            "no detections. To score only some classes, pass categories=."
        )
    own = [files.pop(class_key(name)) for name in names]
    return own, [file.name for file in files.values()]


def read_results(files: Sequence[Path], ids: Sequence[str]) -> Detections:
    frames, numbers, places, parts = {name: n for n, name in enumerate(ids)}, dict[str, int](), list[Place](), []
    for label, file in enumerate(files):
        names, values = read_named_rows(file, _LINE)
        for name in (name for name in dict.fromkeys(names) if name not in numbers):
            if (place := place_of(name, frames)) is None:
                raise DataError(
                    f"{file}, line {line_of_row(file, names.index(name))}: {name[:120]!r} is no image of the split, "
                    f"such as {ids[0]!r}, nor a tile of one. Check the split, and that each line is '{_LINE}'."
                )
            numbers[name] = len(places)
            places.append(place)
        parts.append(table_of(look_up(names, numbers, file, "image", ""), label, values))
    return on_images(Detections.cat(parts), places)


def write_results(folder: Path, rows: Detections, ids: Sequence[str], categories: Sequence[str], zipped: bool) -> None:
    """The server takes a zip with no folder in it."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, text in zip(map(file_name, categories), class_texts(rows, ids, len(categories)), strict=True):
            write_file(folder / name, text)
            if zipped:
                archive.writestr(zipfile.ZipInfo(name), text, zipfile.ZIP_DEFLATED)  # undated, so runs compare equal
    if zipped:
        write_file(folder / SUBMISSION, content.getvalue())
