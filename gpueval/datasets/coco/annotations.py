"""COCO's annotations: finding them, and reading them into a table."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from gpueval.datasets import typed_json
from gpueval.datasets.coco import masks as coco_masks
from gpueval.datasets.coco import records as coco_json
from gpueval.datasets.coco.records import Box, Numbering, Record, Segmentation, floats, show
from gpueval.datasets.images import read_rgb
from gpueval.datasets.split import data_folders
from gpueval.errors import DataError, OptionError, counted, listing
from gpueval.files import PathLike
from gpueval.structures.coco import BOXES, KEYPOINTS, MASKS, CocoObjects, Id, Mask, box_area, numbered

USUAL_SPLIT = "val2017"
_SHORT_NAMES = {"val": USUAL_SPLIT, "train": "train2017", "test-dev": "test-dev2017", "test": "test2017"}
_MOST_OVERHANGING = 0.25
_WANTED = "COCO annotations: an object with images, categories and annotations"


class Image(Record):
    id: Id
    file_name: str | None = None
    height: float | None = None
    width: float | None = None


class _Category(Record):
    id: Id
    name: Id | None = None


class _Annotation(Record, kw_only=True):
    image_id: Id
    category_id: Id
    area: float | None = None
    iscrowd: int | bool | None = None


class _Boxed(_Annotation):
    bbox: Box


class _Masked(_Annotation, kw_only=True):
    segmentation: Segmentation | None = None


class _Posed(_Boxed):
    keypoints: list[float]
    num_keypoints: int | None = None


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

    def size(self, frame: int) -> coco_masks.Size:
        height, width = self.images[frame].height or 0, self.images[frame].width or 0
        if not (height >= 1 and width >= 1 and height * width < 2**32):
            raise DataError(f"{self.source}: image {show(self.image_ids[frame])} needs its height and width for masks.")
        return int(height), int(width)

    def sizes(self, frames: Tensor) -> list[coco_masks.Size]:
        return list(map(cache(self.size), frames.tolist()))


@dataclass
class Truth:
    index: Index
    objects: CocoObjects
    masks: list[Mask]
    warnings: list[str]
    areas_guessed: bool
    labelled: bool


def find_annotations(root: PathLike | None, split: str | None, kind: str) -> tuple[Path, str]:
    """The annotation file and its split, from the file itself or a folder above it."""
    stem = "person_keypoints" if kind == KEYPOINTS else "instances"
    places = data_folders(root)
    if root is not None and places and places[0].is_file():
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
        "Pass root= (--root), which may be the annotation file, or set GPUEVAL_DATA."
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
    names = [(image.file_name or "").replace("\\", "/") for image in index.images[:frames]]
    if not all(names):
        image = show(index.image_ids[names.index("")])
        raise DataError(f"{index.source}: image {image} has no file_name, which a plug-in gives as `image`.")
    if not folders:
        raise OptionError("Annotations in memory do not say where their images are. Pass images=FOLDER.")
    folder = next((folder for folder in folders if (folder / names[0]).is_file()), None)
    if folder is None:
        raise DataError(f"Cannot find the image {names[0]}. Tried: {listing(folders)}. Pass images= (--images).")
    return [folder / name for name in names]


def resized_images(index: Index, paths: Sequence[Path]) -> list[str]:
    """The warning about files of another size than the annotations give, from a sample of them."""
    step = len(paths) // 8 + 1
    for image, path in zip(index.images[::step], paths[::step], strict=False):
        height, width, _ = read_rgb(path).shape
        if image.width and image.height and (image.width, image.height) != (width, height):
            return [
                f"{path} is {width} x {height} pixels, but annotated as {image.width:g} x {image.height:g}. "
                "Predictions are in the file's pixels, so a resized or rotated copy scores too low."
            ]
    return []


def in_memory(root: object) -> Mapping[str, Any] | None:
    """The content of a `COCO` object or of an annotation dict, or None for a path."""
    if root is None or isinstance(root, str | os.PathLike):
        return None
    if not isinstance(content := getattr(root, "dataset", root), Mapping):
        raise OptionError(f"root must be a path, a pycocotools COCO object or its dict, not a {type(root).__name__}.")
    return content


def read_truth(source: Path | Mapping[str, Any], kind: str, joints: int) -> Truth:
    schema = _SHAPES[kind]
    wanted = _WANTED + ", as in person_keypoints_val2017.json" * (kind == KEYPOINTS)
    if isinstance(source, Path):
        name, content = str(source), typed_json.decode(typed_json.read_json(source), schema, source, wanted)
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
    notes = []
    if not listed.all():
        stray = records[int((~listed).nonzero()[0])]
        notes.append(
            f"Left out {int((~listed).sum()):,} annotations whose image or category is not listed, "
            f"such as image_id {show(stray.image_id)} with category_id {show(stray.category_id)}."
        )
        rows = listed.nonzero().squeeze(1).tolist()
        records, frame, label = [records[row] for row in rows], frame[listed], label[listed]

    def place(row: int) -> str:
        return f"{index.source}: annotations[{rows[row]}] (image {show(records[row].image_id)})"

    masks, shape, area = [], numbered(frame), floats(records, "area")  # NaN where it is missing
    crowd = ignored = floats(records, "iscrowd").nan_to_num_() != 0
    if kind == MASKS:
        masks = coco_masks.to_masks([record.segmentation or [] for record in records], index.sizes(frame), place)
        box, own_area = coco_masks.measure(masks)
        if bare := sum(not record.segmentation for record in records):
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
    if (broken := ~(box.isfinite().all(1) & shape.unsqueeze(1).flatten(1).isfinite().all(1))).any():
        raise DataError(f"{place(int(broken.nonzero()[0]))} holds NaN or infinity. Correct or remove it.")
    if len(area) and not area.any():
        notes.append("Every annotation has the area 0, so sizes and OKS mean nothing. Correct the field, or remove it.")
    objects = CocoObjects(frame, label, box, torch.where(area.isnan(), own_area, area), shape, crowd, ignored)
    return Truth(index, objects, masks, notes + _overhanging(index, objects), bool(area.isnan().any()), labelled)


def _by_id(records: Sequence[Any]) -> list[Any]:
    distinct = {record.id: record for record in records}
    return [distinct[name] for name in sorted(distinct, key=lambda name: (isinstance(name, str), name))]


def _overhanging(index: Index, objects: CocoObjects) -> list[str]:
    sizes = torch.stack([floats(index.images, side) for side in ("width", "height")], 1)[objects.frame]
    past = ((objects.box[:, :2] + objects.box[:, 2:] > sizes * 1.05) & (sizes > 0)).any(1)
    if (count := int(past.sum())) <= _MOST_OVERHANGING * len(past):
        return []
    return [
        f"{count:,} of {len(past):,} annotated boxes reach past their image. They may be corners (x1, y1, x2, y2), "
        "where COCO has x, y, width, height."
    ]
