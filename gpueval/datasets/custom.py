"""A plug-in's data set, as a split of the format whose protocol it uses."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gpueval.datasets.coco.split import CocoSplit
from gpueval.datasets.options import CocoFormat, CustomFormat
from gpueval.datasets.predictions import BOXES, LABELS, Field, dict_columns, unread_flag
from gpueval.datasets.split import find_root, judge_size, require_distinct
from gpueval.datasets.voc.split import VocSplit
from gpueval.errors import DataError
from gpueval.options import Settings
from gpueval.structures.coco import from_corners
from gpueval.structures.tables import GroundTruth, Objects

_NUMBERED = "The class names are numbers, but a model's labels count from 1 through them unless classes= maps them."
_FLAGS = (Field("difficult", default=0), Field("iscrowd", default=0), Field("area", default=math.nan))


def open_custom(options: CustomFormat, settings: Settings, **needs: Any) -> VocSplit | CocoSplit:
    name = settings.split or "val"
    root = find_root(settings.root, [], Path.exists, "the data set")
    source = f"{getattr(options.read, '__name__', 'read')}({str(root)!r}, {name!r})"
    try:
        records = list(options.read(root, name) or ())
    except (OSError, UnicodeDecodeError) as error:
        raise DataError(f"{source} cannot read its files: {error}.") from error
    ids, names, frame, box, label, difficult, crowd, area = _tabulate(records, source)
    numbers = [int(own) for own in names] if all(map(str.isdecimal, names)) else list(range(1, len(names) + 1))
    files = [str(root / record["image"]) if record.get("image") else None for record in records]
    if "categories" in needs:
        objects = Objects(frame, label, box + box.new_tensor([1, 1, 0, 0]), difficult != 0)
        voc = _CustomVocSplit(name, GroundTruth(objects, ids, names), files[: settings.limit], needs["categories"])
        voc.warnings += unread_flag("iscrowd", int(crowd.count_nonzero()), "VOC", "difficult")
        voc.warnings += [_NUMBERED] * (numbers != list(range(1, len(names) + 1)))
        return voc
    columns = zip(*(column.tolist() for column in (frame, label, from_corners(box), crowd, area)), strict=True)
    content = {
        "images": [{"id": own, "file_name": file} for own, file in zip(ids, files, strict=True)],
        "categories": [{"id": number, "name": own} for number, own in zip(numbers, names, strict=True)],
        "annotations": [
            {"image_id": ids[f], "category_id": numbers[c], "bbox": b, "iscrowd": bool(many), "area": size}
            for f, c, b, many, size in columns
        ],
    }
    coco = CocoSplit(CocoFormat(images=root), replace(settings, root=content, split=name), **needs)
    coco.warnings += unread_flag("difficult", int(difficult.count_nonzero()), "COCO", "iscrowd")
    return coco


def _tabulate(records: Sequence[Mapping[str, Any]], source: str) -> tuple[Any, ...]:
    """The ids and the sorted class names, and then the columns of the objects."""
    for index, record in enumerate(records):
        if not isinstance(record, Mapping) or not {"image_id", "boxes", "labels"} <= record.keys():
            raise DataError(f"{source}[{index}] must be a dict with image_id, boxes and labels, not {record!r:.100}.")
    ids = [np.asarray(record["image_id"]).item() for record in records]
    require_distinct(list(map(str, ids)), source)
    labels = [[_class_name(own, source) for own in np.ravel(np.asarray(r["labels"], object))] for r in records]
    spellings = {name.casefold(): name for name in sorted(set(chain(*labels)))}
    names = sorted(spellings.values(), key=lambda name: (int(name) if name.isdecimal() else math.inf, name))
    numbers = {name.casefold(): number for number, name in enumerate(names)}
    numbered = [{**r, "labels": [numbers[n.casefold()] for n in own]} for r, own in zip(records, labels, strict=True)]
    places, fields = [f"{source}, image {name!r}" for name in ids], (BOXES, LABELS, *_FLAGS)
    frame, box, label, *flags = dict_columns(numbered, fields, range(len(ids)), places, torch.device("cpu"))
    if not names:
        raise DataError(f"{source} gives no boxes. Check root and split.")
    if len(odd := frame[~(box.isfinite().all(1) & (box[:, 2:] >= box[:, :2]).all(1))]):
        raise DataError(f"{places[odd[0]]}: boxes must be finite corners x1, y1, x2, y2 that end after they start.")
    return ids, names, frame, box, label.long(), *flags


def _class_name(label: object, source: str) -> str:
    if not isinstance(label, str | Integral) or label == "":
        raise DataError(f"{source} gives the label {label!r}. Each must be a class name or a whole number.")
    return str(label)


class _CustomVocSplit(VocSplit):
    year = ""

    def __init__(self, name: str, whole: GroundTruth[Objects], files: list[str | None], wanted: Sequence[str]) -> None:
        self.name, self.ids, self.files = name, list(map(str, whole.ids)), files
        self.scored = self.frames = len(files)
        objects, names, categories = whole.rows, whole.categories, wanted or whole.categories
        chosen = {own.casefold(): label for label, own in enumerate(categories)}
        label = objects.label.new_tensor([chosen.get(own.casefold(), -1) for own in names])[objects.label]
        objects = replace(objects, label=label).where((label >= 0) & (objects.frame < self.scored))
        self.truth = GroundTruth(objects, self.ids[: self.scored], categories, {"root": None, "files": self.files})
        self.warnings = judge_size(self.scored, len(self.ids), None, name)

    def key(self, name: Hashable) -> Hashable:
        return str(name)

    def input_files(self) -> dict[str, list[Path]]:
        if None in self.files:
            raise DataError(f"Image {self.ids[self.files.index(None)]} has no path. Give each dict its `image`.")
        return {"images": [Path(str(file)) for file in self.files]}
