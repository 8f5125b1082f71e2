"""COCO's annotations: finding them, and reading them into a table."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from gpueval.datasets import typed_json
from gpueval.datasets.coco import masks as coco_masks
from gpueval.datasets.coco import records as coco_json
from gpueval.datasets.coco.records import Box, Numbering, Record, Segmentation, floats, show
from gpueval.datasets.predictions import unread_flag
from gpueval.datasets.split import data_folders, id_advice, yolo_advice
from gpueval.errors import DataError, OptionError, counted, listing
from gpueval.files import PathLike
from gpueval.ops.run_lengths import MOST_PIXELS
from gpueval.structures.coco import BOXES, KEYPOINTS, MASKS, CocoObjects, Id, box_area, numbered
from gpueval.structures.masks import Masks, Size, Strings
from gpueval.structures.scores import Departure

USUAL_SPLIT = "val2017"
_SHORT_NAMES = {"val": USUAL_SPLIT, "train": "train2017", "test-dev": "test-dev2017", "test": "test2017"}
_MOST_OVERHANGING = 0.25
_WANTED = "COCO annotations: an object with images, categories and annotations"


class Image(Record):
    id: Id
    # Scoring boxes reads none of these, so they may hold anything.
    file_name: Any = None
    height: Any = None
    width: Any = None
    neg_category_ids: Any = None

    def size(self) -> tuple[float, float]:
        return typed_json.number_or_nan(self.width), typed_json.number_or_nan(self.height)


class _Category(Record):
    id: Id
    name: Any = None


class _Annotation(Record, kw_only=True):
    image_id: Id
    category_id: Id
    area: float | None = None
    iscrowd: float | bool | None = None
    ignore: Any = None
    difficult: Any = None


class _Boxed(_Annotation):
    bbox: Box


class _Masked(_Annotation, kw_only=True):
    segmentation: Segmentation | None = None


class _Posed(_Boxed):
    keypoints: list[float]
    num_keypoints: float | None = None


_Row = TypeVar("_Row")


class _File(Record, Generic[_Row]):
    images: list[Image]
    categories: list[_Category]
    annotations: list[_Row] | None = None  # the test splits have none


_SHAPES = {BOXES: _File[_Boxed], MASKS: _File[_Masked], KEYPOINTS: _File[_Posed]}


@dataclass
class Index:
    """A data set's images and categories, by rising id. Positions in them are frames and labels."""

    source: str
    images: list[Image]
    category_ids: list[Id]
    names: list[str]

    @cached_property
    def image_ids(self) -> list[Id]:
        return [image.id for image in self.images]

    @cached_property
    def file_names(self) -> list[str | None]:
        return [image.file_name if isinstance(image.file_name, str) else None for image in self.images]

    @cached_property
    def extents(self) -> Tensor:
        """[frames, 2]: each image's width and height, or NaN."""
        try:
            return torch.stack([floats(self.images, "width"), floats(self.images, "height")], 1)
        except (TypeError, ValueError, OverflowError):
            return torch.from_numpy(np.array([image.size() for image in self.images]))

    def size(self, frame: int) -> Size:
        """Its height and width, for masks."""
        if (size := self._mask_sizes[frame]) is None:
            raise DataError(f"{self.source}: image {show(self.image_ids[frame])} needs its height and width for masks.")
        return size

    def sizes(self, frames: Tensor) -> list[Size]:
        sizes: list[Any] = list(map(self._mask_sizes.__getitem__, own := frames.tolist()))
        return sizes if all(sizes) else list(map(self.size, own))

    def size_column(self, frames: Tensor) -> Tensor:
        """`sizes` as [N, 2]."""
        return self.extents.flip(1).long().index_select(0, frames)

    def has_sizes(self, frames: Tensor, sizes: Tensor) -> bool:
        """Whether `sizes` [N, 2] are those of the frames."""
        return all(self._mask_sizes) and torch.equal(self.size_column(frames).double(), sizes)

    @cached_property
    def _mask_sizes(self) -> list[Size | None]:
        extents = self.extents.tolist()
        return [(int(h), int(w)) if h >= 1 and w >= 1 and h * w <= MOST_PIXELS else None for w, h in extents]


@dataclass
class Truth:
    index: Index
    objects: CocoObjects
    masks: Masks | None
    warnings: list[str]
    areas_guessed: bool
    labelled: bool


def find_annotations(root: PathLike | None, split: str | None, kind: str) -> tuple[Path, str]:
    """The annotation file and its split, from the file itself or a folder above it."""
    stem = "person_keypoints" if kind == KEYPOINTS else "instances"
    places = data_folders(root)
    if root is not None and places and places[0].is_file() and not yolo_advice(root):
        return places[0], split or _split_of(places[0], stem)
    folders = [place / step for place in places for step in ("annotations", "coco/annotations", "coco", "")]
    wanted = _SHORT_NAMES.get(split or "val", split)
    # The last is how Roboflow exports a split.
    names = [f"{stem}_{split or wanted}.json", f"{stem}_{wanted}.json", f"{split or 'valid'}/_annotations.coco.json"]
    names.append(f"image_info_{wanted}.json")
    exact = [path for folder in folders for name in names if (path := folder / name).is_file()]
    patterns = (f"{stem}*.json", "_annotations.coco.json")
    others = [path for folder in folders for pattern in patterns for path in sorted(folder.glob(pattern))]
    if found := exact or (others if split is None and len(others) == 1 else []):
        return found[0], _split_of(found[0], stem)
    others += [path for place in places for path in sorted(place.glob("*/_annotations.coco.json"))]
    there = f" Splits there: {listing(_split_of(path, stem) for path in others)}." if others else ""
    raise DataError(
        f"Cannot find {names[0]}. Tried: {listing(folders)}.{there} "
        f"Pass root= (--root), which may be the annotation file, or set GPUEVAL_DATA.{yolo_advice(root)}"
    )


def _split_of(path: Path, stem: str) -> str:
    by_folder = path.name == "_annotations.coco.json"
    return path.parent.name if by_folder else re.sub(f"^({stem}|image_info)_", "", path.stem)


def image_folders(annotations: Path | None, split: str) -> list[Path]:
    """Where the images may be, in order."""
    bases = () if annotations is None else (annotations.parent.parent, annotations.parent)
    split = split.replace("test-dev", "test")  # a part of those images
    return [base / step for step in (split, f"images/{split}", "images", "") for base in bases]


def image_paths(index: Index, frames: int, folders: Sequence[Path]) -> list[Path]:
    names = [(name or "").replace("\\", "/") for name in index.file_names[:frames]]
    if not all(names):
        image = show(index.image_ids[names.index("")])
        raise DataError(f"{index.source}: image {image} has no file_name, which a plug-in gives as `image`.")
    if not folders:
        raise OptionError("Annotations in memory do not say where their images are. Pass images=FOLDER.")
    folder = next((folder for folder in folders if (folder / names[0]).is_file()), None)
    if folder is None:
        raise DataError(f"Cannot find the image {names[0]}. Tried: {listing(folders)}. Pass images= (--images).")
    return [folder / name for name in names]


def in_memory(root: object) -> Mapping[str, Any] | None:
    """The content of a `COCO` object or of an annotation dict, or None for a path."""
    if root is None or isinstance(root, str | os.PathLike):
        return None
    if not isinstance(content := getattr(root, "dataset", root), Mapping):
        raise OptionError(f"root must be a path, a pycocotools COCO object or its dict, not a {type(root).__name__}.")
    return content


@coco_json.collector_paused()
def read_truth(source: Path | Mapping[str, Any], kind: str, joints: int) -> Truth:
    schema = _SHAPES[kind]
    wanted = _WANTED + ", as in person_keypoints_val2017.json" * (kind == KEYPOINTS)
    if isinstance(source, Path):
        name, content = str(source), typed_json.read_json(source, schema, wanted)
    else:
        name, content = "The annotations", typed_json.convert(source, schema, "The annotations", wanted)
    images, categories = _by_id(content.images), _by_id(content.categories)
    if not images or not categories:
        raise DataError(f"{name}: no {'categories' if images else 'images'} are listed. Expected {_WANTED}.")
    names = [show(category.id) if category.name is None else str(category.name) for category in categories]
    index = Index(name, images, [category.id for category in categories], names)

    records, labelled = content.annotations or [], content.annotations is not None
    frame = Numbering(index.image_ids).of_records(records, "image_id")
    label = Numbering(index.category_ids).of_records(records, "category_id")
    listed = (frame < len(images)) & (label < len(categories))
    rows: Sequence[int] = range(len(records))
    notes = _shared_ids(content.images, images, "image", "file_name")
    notes += _shared_ids(content.categories, categories, "category", "name")
    if not listed.all():
        notes.append(_unlisted([records[row] for row in (~listed).nonzero().squeeze(1).tolist()], index))
        rows = listed.nonzero().squeeze(1).tolist()
        records, frame, label = [records[row] for row in rows], frame[listed], label[listed]

    def place(row: int) -> str:
        return f"{index.source}: annotations[{rows[row]}] (image {show(records[row].image_id)})"

    masks, shape, area = None, numbered(frame), floats(records, "area")  # NaN where it is missing
    crowd = ignored = floats(records, "iscrowd").nan_to_num_() != 0
    if kind == MASKS:
        shapes = [record.segmentation or [] for record in records]
        text, lengths = coco_masks.to_text(shapes, index.sizes(frame), place)
        masks = coco_masks.to_masks(
            Strings.in_buffer(bytearray(text), torch.from_numpy(lengths)), index.size_column(frame), place
        )
        box, own_area = masks.box, masks.area
        if bare := shapes.count([]):
            if bare == len(records):
                raise DataError(f"{index.source}: no annotation has a segmentation. For boxes the benchmark is coco.")
            notes.append(f"No mask can find the {counted(bare, 'annotations')} with no segmentation.")
    else:
        box = floats(records, "bbox", 4)
        own_area = box_area(box)
    if kind == KEYPOINTS:
        shape = coco_json.keypoints(records, joints, place)
        stated = floats(records, "num_keypoints")
        ignored = crowd | torch.where(stated.isnan(), ~(shape[:, :, 2] > 0).any(1), stated == 0)
        if area.isnan().any():
            notes.append("Some annotations have no area, so OKS uses their boxes', which is larger and more lenient.")
    if len(broken := np.flatnonzero(~np.isfinite(np.hstack([box, shape.unsqueeze(1).flatten(1)])).all(1))):
        raise DataError(f"{place(int(broken[0]))} holds NaN or infinity. Correct or remove it.")
    for flag in ("ignore", "difficult"):
        if any(values := list(map(attrgetter(flag), records))):
            unread = torch.tensor([value in (1, "1") for value in values]) & ~ignored
            notes += unread_flag(flag, int(unread.sum()), "COCO", "iscrowd")
    objects = CocoObjects(frame, label, box, torch.where(area.isnan(), own_area, area), shape, crowd, ignored)
    return Truth(index, objects, masks, notes + _overhanging(index, objects), bool(area.isnan().any()), labelled)


def _by_id(records: Sequence[Any]) -> list[Any]:
    distinct = {record.id: record for record in records}
    texts = [name for name in distinct if isinstance(name, str)]
    return [distinct[name] for name in sorted(distinct.keys() - texts) + sorted(texts)]


def _shared_ids(records: Sequence[Any], distinct: Sequence[Any], kind: str, field: str) -> list[str]:
    """As in pycocotools, the last record with an id stands."""
    if len(distinct) == len(records):
        return []
    kept = {own.id: getattr(own, field) for own in distinct}
    if not (lost := [own for own in records if getattr(own, field) != kept[own.id]]):
        return []
    return [
        Departure(
            f"The annotations use {len({own.id for own in lost}):,} {kind} ids more than once, as {show(lost[0].id)} "
            f"for {getattr(lost[0], field)} and {kept[lost[0].id]}, so those count as one {kind}. "
            "Give each a unique id, as merging two exports requires."
        )
    ]


def _unlisted(strays: Sequence[Any], index: Index) -> str:
    images, first = {own.image_id for own in strays} - set(index.image_ids), strays[0]
    if images:
        advice = id_advice(images, index.image_ids, index.file_names)
    elif first.category_id == -1:
        advice = "They may be padding: remove them."
    else:
        advice = id_advice({own.category_id for own in strays}, index.category_ids)
    return (
        f"Left out {len(strays):,} annotations whose image or category is not listed, "
        f"such as image_id {show(first.image_id)} with category_id {show(first.category_id)}. {advice}"
    )


def _overhanging(index: Index, objects: CocoObjects) -> list[str]:
    sizes = index.extents[objects.frame]
    past = ((objects.box[:, :2] + objects.box[:, 2:] > sizes * 1.05) & (sizes > 0)).any(1)
    if (count := int(past.sum())) <= _MOST_OVERHANGING * len(past):
        return []
    return [
        f"{count:,} of {len(past):,} annotated boxes reach past their image. They may be corners (x1, y1, x2, y2), "
        "where COCO has x, y, width, height."
    ]
