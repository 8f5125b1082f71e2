"""A split in Ultralytics' layout, as the tables that COCO's rules take."""

import os
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gpueval.datasets.coco.records import show
from gpueval.datasets.coco.split import distinct_names
from gpueval.datasets.images import read_image_shape
from gpueval.datasets.options import YoloFormat
from gpueval.datasets.predictions import require_finite
from gpueval.datasets.split import Split, judge_size
from gpueval.datasets.yolo import results
from gpueval.datasets.yolo.labels import read_labels
from gpueval.datasets.yolo.layout import Description, label_path
from gpueval.datasets.yolo.names import ImageNames
from gpueval.errors import DataError, counted, listing
from gpueval.options import Settings
from gpueval.structures.coco import CocoObjects, CocoResults, box_area
from gpueval.structures.scores import Floats, Noted
from gpueval.structures.yolo import YoloResults, YoloTruth, to_pixels

_MOST_EXPLAINED, _MOST_NAMED = 3, 50


class YoloSplit(Split[CocoResults]):
    """The images that are left out follow the others in `ids`, so that their results are known and dropped."""

    ids: list[str]
    truth: YoloTruth

    def __init__(self, options: YoloFormat, settings: Settings) -> None:
        description, self.name = Description.find(settings.root), str(settings.split or "val")
        names, listed = description.class_names(), description.images(self.name)
        self._numbering, images = options.category_ids, listed.value
        self._label_files = list(map(label_path, images))
        labels = read_labels(self._label_files, len(names), bool(description.content.get("kpt_shape")))
        sizes, faults = _read_sizes(images, options.exif)
        faults |= labels.faults
        self.warnings = listed.warnings + _left_out(faults, images)
        if labels.missing == len(images):
            self.warnings.append(
                f"No image has a label file, so there are no objects. That of {images[0]} would be "
                f"{self._label_files[0]}."
            )

        order = np.argsort(np.isin(np.arange(len(images)), list(faults)), kind="stable")
        self._kept, self._in_path_order = len(images) - len(faults), np.argsort(order)
        self._paths, self._sizes = [images[own] for own in order.tolist()], torch.from_numpy(sizes[order])
        self._names = ImageNames(self._paths, self._kept)
        self.ids = self._names.ids
        self.scored = self.frames = min(self._kept, settings.limit or self._kept)
        self.warnings += judge_size(self.scored, self._kept, None, self.name)

        place = self._in_path_order[labels.file]
        frame, rows = (torch.from_numpy(column[place < self.scored]) for column in (place, labels.rows))
        box, never = to_pixels(rows[:, 1:], self._sizes[frame]), torch.zeros_like(frame, dtype=torch.bool)
        sides = self._sizes.tolist()
        self.truth = YoloTruth(
            CocoObjects(frame, rows[:, 0].long(), box, box_area(box), torch.zeros_like(frame), never, never),
            self.ids[: self.scored],
            distinct_names(names, range(len(names))),
            {"files": self._names.files[: self.scored], "folders": [self._names.folder]},
            list(range(len(names))),
            size_of=lambda frame: (sides[frame][0], sides[frame][1]),
            sizes=self._sizes,
            named=description.is_named,
        )

    def key(self, name: Hashable) -> Hashable:
        return self._names.id_of(name)

    def orders(self) -> list[Sequence[int]]:
        return [range(self.scored), range(self._kept), self._in_path_order.tolist()]

    def is_own_form(self, given: object) -> bool:
        if isinstance(given, list | tuple):
            return not given or (isinstance(given[0], Mapping) and "bbox" in given[0])
        return super().is_own_form(given)

    def read(self, given: Any) -> Noted[CocoResults]:
        classes, source = len(self.truth.categories), ""
        if isinstance(given, str | os.PathLike):
            given = results.find_results(Path(given).expanduser())
            source = f"{given}: "
        if isinstance(given, Path) and given.is_dir():
            found = results.read_text_files(given, self._names, self._sizes, classes)
        else:
            found = results.read_records(given, self._names, classes, self._numbering)
        found = found.map(lambda own: replace(own, rows=own.rows.before(self.scored, len(self.ids))))
        require_finite(found.value.rows, self.ids, source)
        return found.adding(*_unknown_classes(found.value, classes))

    def write(self, folder: Path, predictions: CocoResults) -> list[str]:
        assert isinstance(predictions, YoloResults)
        results.write_text_files(folder, predictions, self.ids[: self.scored])
        return []

    def result_files(self, folder: Path) -> list[Path]:
        if folder.resolve() in {Path(own).resolve() for own in set(map(os.path.dirname, self._label_files))}:
            raise DataError(f"{folder} is where the labels are, and results there would become labels. Save elsewhere.")
        return [folder / name for name in results.text_files(folder)]

    def input_files(self) -> dict[str, list[Path]]:
        return {"images": list(map(Path, self._paths[: self.scored]))}

    def file_names(self) -> Sequence[str | None]:
        return self._names.files


def _read_sizes(images: Sequence[str], exif: bool) -> tuple[Floats, dict[int, str]]:
    """Each image's width and height, and why some cannot be read."""
    sizes, faults = [], {}
    for place, path in enumerate(images):
        try:
            sizes.append(read_image_shape(path, exif)[::-1])
        except DataError as error:
            sizes.append((0, 0))
            faults[place] = str(error)
    return np.array(sizes, np.float64), faults


def _left_out(faults: Mapping[int, str], images: Sequence[str]) -> list[str]:
    if not faults:
        return []
    places = sorted(faults)
    reasons = " ".join(faults[place] for place in places[:_MOST_EXPLAINED])
    if len(faults) == len(images):
        raise DataError(f"Every image is left out for a fault in it or its labels, so nothing can be scored. {reasons}")
    others = listing((Path(images[place]).name for place in places[_MOST_EXPLAINED:]), _MOST_NAMED)
    return [
        f"Left out {counted(len(faults), 'images')} of {len(images):,} as corrupt, with any results, as Ultralytics "
        f"does. {reasons}{f' The others: {others}.' if others else ''}"
    ]


def _unknown_classes(found: CocoResults, classes: int) -> list[str]:
    counts = found.rows.label.bincount(minlength=len(found.category_ids)).tolist()[classes:]
    unknown = (show(name) for name, count in zip(found.category_ids[classes:], counts, strict=True) if count)
    if not sum(counts):
        return []
    return [
        f"Dropped {counted(sum(counts), 'detections')} of unknown classes: {listing(unknown)}. The data set has the "
        f"classes 0 to {classes - 1}. Check that the model was trained on them, and for predictions.json category_ids=."
    ]
