"""Results as `save_txt` and `save_json` write them, and back to text."""

import math
import os
from collections.abc import Sequence
from itertools import pairwise
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpueval.datasets import typed_json
from gpueval.datasets.coco.records import Box, Numbering, Record, floats
from gpueval.datasets.coco.split import OFFICIAL_IDS
from gpueval.datasets.yolo.names import ImageNames
from gpueval.errors import DataError, listing
from gpueval.files import naming_failures, read_text, write_file
from gpueval.structures.coco import CocoResults, Id, scored_boxes
from gpueval.structures.scores import Floats, Noted
from gpueval.structures.yolo import YoloResults, to_pixels

_FIELDS = "class cx cy w h score"
_WANTED = "one list of results, each with image_id, category_id, score and bbox"
_JSON = "predictions.json"
_LINES_AT_ONCE = 1 << 15
_LARGEST_FRACTION = 2  # a box may overhang its image


class _Result(Record):
    image_id: Id
    category_id: int
    bbox: Box
    score: float
    file_name: str | None = None


def find_results(path: Path) -> Path:
    """A folder of text files or a JSON file, which may be in the folder of one of Ultralytics' runs."""
    if not path.is_dir():
        if path.suffix.lower() == ".txt":
            raise DataError(f"{path} would be one image's results. Pass the folder of the text files, or {_JSON}.")
        return path
    for folder in (path, path / "labels"):
        if text_files(folder):
            return folder
    if (path / _JSON).is_file():
        return path / _JSON
    if (others := sorted(own.name for own in path.glob("[!.]*"))) and not (path / "labels").is_dir():
        raise DataError(f"{path} has no .txt files and no {_JSON}, only {listing(others, 5)}. Pass the results.")
    return path


def text_files(folder: Path) -> list[str]:
    with naming_failures("list", folder):
        names = [path.name for path in folder.iterdir()] if folder.is_dir() else []
    return sorted(name for name in names if name.lower().endswith(".txt") and name[0] != ".")


def read_text_files(folder: Path, names: ImageNames, sizes: Tensor, classes: int) -> Noted[CocoResults]:
    # Labelling tools leave their list of classes in any folder that they open.
    files = [name for name in text_files(folder) if name != "classes.txt" or "classes" in names.ids]
    by_frame = sorted(zip(names.of_text_files([name[:-4] for name in files], folder), files, strict=True))
    table, counts = _read_rows([f"{folder}{os.sep}{name}" for _, name in by_frame])
    frame = torch.from_numpy(np.repeat(np.array([frame for frame, _ in by_frame], np.int64), counts))
    label, fractions, score = (torch.from_numpy(table[:, own].copy()) for own in (0, slice(1, 5), 5))
    labels = Numbering(range(classes))
    rows = scored_boxes(frame, labels.of_numbers(label), score, to_pixels(fractions, sizes.index_select(0, frame)))
    note = f"The boxes in {folder} look to be in pixels. They must be normalised, as fractions of the image's sides."
    in_pixels = (table[:, 1:3] > _LARGEST_FRACTION).sum() > len(table)
    return Noted(YoloResults(rows, list(labels), fractions=fractions), [note] if in_pixels else [])


def _read_rows(paths: Sequence[str]) -> tuple[Floats, list[int]]:
    """All files' lines, and how many each has. Many files are parsed in one call."""
    parts, counts, lines, first = [np.empty((0, 6))], [], list[str](), 0
    for end, path in enumerate(paths, 1):
        lines += (own := list(filter(str.strip, read_text(path).splitlines())))
        counts.append(len(own))
        if len(lines) >= _LINES_AT_ONCE or (lines and end == len(paths)):
            table = _parse(lines)
            parts.append(np.concatenate(list(map(_parse_slowly, paths[first:end]))) if table is None else table)
            lines, first = [], end
    return np.concatenate(parts), counts


def _parse(lines: Sequence[str]) -> Floats | None:
    try:
        table = np.loadtxt(lines, comments=None, ndmin=2)
    except ValueError:
        return None
    return table if table.shape[1] == 6 and np.isfinite(table).all() and _is_class(table[:, 0]).all() else None


def _is_class(number: Any) -> Any:
    return (number >= 0) & (number % 1 == 0)


def _parse_slowly(path: str) -> Floats:
    """Finds the line at fault."""
    rows = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        try:
            row = list(map(float, line.split()))
        except ValueError:
            fault = "The fields must be numbers, separated by spaces or tabs and with decimal points"
        else:
            if not row:
                continue
            if not (fault := _fault(row)):
                rows.append(row)
                continue
        raise DataError(f"{path}, line {number}: expected '{_FIELDS}', but found {line.strip()[:100]!r}. {fault}.")
    return np.array(rows).reshape(-1, 6)


def _fault(row: Sequence[float]) -> str:
    if len(row) == 5:
        return "Five fields have no score, which AP needs: write the results with save_conf=True beside save_txt=True"
    if len(row) != 6:
        return f"That is {len(row)} fields. For masks, keypoints or tracks, pass the {_JSON} of save_json=True"
    if not all(map(math.isfinite, row)):
        return "NaN and infinity cannot be scored: check the model"
    return "" if _is_class(row[0]) else "The class must be a whole number from 0"


def read_records(given: object, names: ImageNames, classes: int, numbering: int | str | None) -> Noted[CocoResults]:
    """From the JSON file or its list."""
    if isinstance(given, Path):
        source, records = str(given), typed_json.read_json(given, list[_Result], _WANTED)
    else:
        source, records = "The results", typed_json.convert(given, list[_Result], "The results", _WANTED)
    images, ids = Numbering(()), Numbering(())
    image = np.fromiter(map(images.__getitem__, map(attrgetter("image_id", "file_name"), records)), np.int64)
    frame = torch.tensor(names.of_records(list(images), source), dtype=torch.int64)[torch.from_numpy(image)]
    category = ids.of_records(records, "category_id")
    meant, labels = _classes_of(list(ids), classes, numbering), Numbering(range(classes))
    label = torch.tensor([labels[own] for own in meant.value], dtype=torch.int64)[category]
    rows = scored_boxes(frame, label, floats(records, "score"), floats(records, "bbox", 4))
    return meant.map(lambda _: CocoResults(rows, list(labels)))


def _classes_of(ids: list[int], classes: int, numbering: int | str | None) -> Noted[list[Id]]:
    """The class that each category_id stands for. Only the ids decide, and never the data set's name."""
    notes = []
    if numbering is None:
        is_coco = classes == len(OFFICIAL_IDS) and max(ids, default=0) > classes
        numbering = 0 if 0 in ids else "coco" if is_coco else 1
        if numbering == 1 and ids and classes not in ids:
            notes.append(
                f"Neither 0 nor {classes} occurs as a category_id, so the ids were taken to count from 1, as "
                "Ultralytics now writes them. Its older releases and YOLOv5 count from 0, which would shift every "
                "class. Pass category_ids=0, 1 or 'coco' (--category-ids) to say which."
            )
    if isinstance(numbering, int):
        return Noted([own - numbering for own in ids], notes, {"category_ids": numbering})
    if classes != len(OFFICIAL_IDS):
        raise DataError(f"category_ids='coco' needs COCO's 80 classes, but the data set has {classes}.")
    meant: list[Id] = [OFFICIAL_IDS.index(own) if own in OFFICIAL_IDS else f"COCO's {own}" for own in ids]
    return Noted(meant, notes, {"category_ids": numbering})


def write_text_files(folder: Path, results: YoloResults, ids: Sequence[str]) -> None:
    """With every digit. An image without detections gets an empty file, which shows that it was run."""
    assert results.fractions is not None
    rows = results.rows.to("cpu").by_frame()
    numbers = torch.cat([results.fractions.cpu()[rows.shape], rows.score[:, None]], 1)
    bounds = torch.searchsorted(rows.frame, torch.arange(len(ids) + 1)).tolist()
    for name, (start, end) in zip(ids, pairwise(bounds), strict=True):
        own = zip(rows.label[start:end].tolist(), numbers[start:end].tolist(), strict=True)
        write_file(folder / f"{name}.txt", "".join(f"{label} {' '.join(map(repr, row))}\n" for label, row in own))
