"""A split in LVIS's format, which is COCO's with federated labels."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import msgspec
import numpy as np
import torch
from torch import Tensor

from gpueval.datasets import typed_json
from gpueval.datasets.coco.annotations import Truth
from gpueval.datasets.coco.records import Numbering, Record, collector_paused, show
from gpueval.datasets.coco.split import CocoSplit
from gpueval.datasets.options import LvisFormat
from gpueval.datasets.predictions import unread_flag
from gpueval.datasets.split import data_folders, id_advice, judge_size
from gpueval.errors import DataError, listing
from gpueval.files import PathLike
from gpueval.options import Settings
from gpueval.structures.coco import MASKS, Id
from gpueval.structures.lvis import LvisTruth

# The number of images in each split, by the number of categories: v1, and v0.5.
_OFFICIAL_FRAMES = {1203: {"val": 19809, "minival": 4809, "train": 100170}, 1230: {"val": 5000, "train": 57263}}
_FILE_NAME = re.compile(r"lvis_v[\d.]+_(?:image_info_)?(.+?)(?:_inserted_image_name)?")
_WANTED = "LVIS annotations: an object with images, categories and annotations"
_MEANINGS = {
    "neg_category_ids": "the classes that are verified to be absent from it",
    "not_exhaustive_category_ids": "the classes of which not every instance in it is annotated",
    "frequency": "r, c or f for rare, common or frequent",
}


class _Image(Record):
    id: Id
    coco_url: Any = None
    neg_category_ids: list[Id] | None = None
    not_exhaustive_category_ids: list[Id] | None = None


class _Category(Record):
    id: Id
    frequency: Literal["r", "c", "f"] | None = None


class _Annotation(Record):
    image_id: Id
    category_id: Id
    ignore: Any = None


class _File(Record):
    """What COCO's reader passes over."""

    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation] | None = None


class LvisSplit(CocoSplit):
    def __init__(self, options: LvisFormat, settings: Settings, kind: str, joints: int) -> None:
        super().__init__(options, settings, kind, joints)
        self.truth = LvisTruth(
            **vars(self.truth),
            frequencies=[own.frequency or "" for own in self._categories],
            negative=self._pairs("neg_category_ids"),
            not_exhaustive=self._pairs("not_exhaustive_category_ids"),
        )

    def find_annotations(self, root: PathLike | None, split: str | None) -> tuple[Path, str]:
        places = data_folders(root)
        if root is not None and places and places[0].is_file():
            return places[0], split or _split_of(places[0])
        folders = [place / step for place in places for step in ("annotations", "lvis/annotations", "lvis", "")]
        there = [path for folder in folders for path in sorted(folder.glob("lvis_*.json"))]
        there.sort(key=lambda path: path.name.startswith("lvis_v0"))
        wanted = (split or "val").replace("-", "_")
        exact = [path for path in there if wanted in (_split_of(path), path.stem.removeprefix("lvis_"))]
        if found := exact or (there if split is None and len(set(map(_split_of, there))) == 1 else []):
            return found[0], _split_of(found[0])
        others = f" Splits there: {listing(dict.fromkeys(map(_split_of, there)))}." if there else ""
        raise DataError(
            f"Cannot find lvis_v1_{wanted}.json. Tried: {listing(folders)}.{others} "
            "Pass root= (--root), which may be the annotation file, or set GPUEVAL_DATA."
        )

    def image_folders(self, annotation_file: Path | None, given: PathLike | None) -> list[Path]:
        """Those that may hold train2017 and val2017."""
        if given:
            return [own for folder in data_folders(given) for own in (folder, folder.parent)]
        bases = annotation_file.parents[:3] if annotation_file else ()
        return [base / step for base in bases for step in ("", "images", "coco", "coco/images")]

    @collector_paused()
    def read_truth(self, source: Path | Mapping[str, Any]) -> Truth:
        if isinstance(source, Path):
            content = typed_json.read_json(source, _File, _WANTED)
        else:
            content = typed_json.convert(source, _File, "The annotations", _WANTED)
        read = super().read_truth(source)
        index, objects = read.index, read.objects
        images, categories = ({own.id: own for own in part} for part in (content.images, content.categories))
        self._images: list[_Image] = [images[own] for own in index.image_ids]
        self._categories: list[_Category] = [categories[own] for own in index.category_ids]
        if read.labelled:
            self._require(index.source, "image", self._images, "neg_category_ids", "not_exhaustive_category_ids")
            self._require(index.source, "category", self._categories, "frequency")

        # `ignore` counts and `iscrowd` does not, the reverse of COCO.
        ignored, records = torch.zeros_like(objects.ignored), content.annotations or ()
        if any(own.ignore for own in records):
            listed = (own for own in records if own.image_id in images and own.category_id in categories)
            ignored = torch.tensor([bool(own.ignore) for own in listed], dtype=torch.bool)
        notes = [text for text in read.warnings if "COCO's rules" not in text]
        notes += unread_flag("iscrowd", int((objects.crowd & ~ignored).sum()), "LVIS", "ignore")
        # v1 has no file_name, and v0.5 has those of COCO's release of 2014.
        located = [
            msgspec.structs.replace(image, file_name="/".join(own.coco_url.split("/")[-2:]))
            if isinstance(own.coco_url, str) and own.coco_url
            else image
            for image, own in zip(index.images, self._images, strict=True)
        ]
        objects = replace(objects, crowd=torch.zeros_like(ignored), ignored=ignored)
        return replace(read, index=replace(index, images=located), objects=objects, warnings=notes)

    def judge(self) -> tuple[bool, list[str]]:
        ids = self.index.category_ids
        sizes = _OFFICIAL_FRAMES.get(len(ids), {}) if ids == list(range(1, len(ids) + 1)) else {}
        usual = self.name if self.name in sizes else "val"
        official = [self.scored if self.scored in sizes.values() else sizes[usual]] if sizes else None
        return bool(sizes), judge_size(self.scored, len(self.ids), official, f"LVIS {usual}")

    def input_files(self) -> dict[str, list[Path]]:
        """LVIS's val draws on COCO's train2017 too, which people often lack."""
        firsts = {name.rpartition("/")[0]: name for name in self.index.file_names[: self.scored] if name}
        whole = [folder for folder in self.folders if all((folder / name).is_file() for name in firsts.values())]
        if self.folders and not whole:
            best = max(self.folders, key=lambda folder: sum((folder / name).is_file() for name in firsts.values()))
            absent = next(name for name in firsts.values() if not (best / name).is_file())
            raise DataError(
                f"Cannot find the image {absent}. Tried: {listing(self.folders)}. LVIS's val needs COCO's train2017 "
                "as well as val2017, and minival only val2017. Pass the folder that holds them as images= (--images)."
            )
        self.folders = whole
        return super().input_files()

    def _pairs(self, field: str) -> Tensor:
        """The frame and label of each id in that list of the images."""
        lists, known = [getattr(own, field) or () for own in self._images[: self.scored]], self.index.category_ids
        frame, labels = np.repeat(np.arange(len(lists)), list(map(len, lists))), Numbering(known)
        label = np.array([labels[own] for own in chain.from_iterable(lists)], np.int64)
        if unknown := list(labels)[len(known) :]:
            note = f"Left out the ids in {field} that are no category's: {listing(map(show, unknown), 5)}."
            self.warnings.append(f"{note} {id_advice(unknown, known)}")
        return torch.from_numpy(np.column_stack([frame, label])[label < len(known)])

    def _require(self, source: str, kind: str, records: Sequence[Any], *fields: str) -> None:
        for field in fields:
            if lacking := [own.id for own in records if getattr(own, field) is None]:
                raise DataError(
                    f"{source}: {kind} {show(lacking[0])} has no {field}, {_MEANINGS[field]}, which LVIS's rules need. "
                    f"For plain COCO annotations the benchmark is coco{'-segm' * (self.kind == MASKS)}."
                )


def _split_of(path: Path) -> str:
    return found[1] if (found := _FILE_NAME.fullmatch(path.stem)) else path.stem
