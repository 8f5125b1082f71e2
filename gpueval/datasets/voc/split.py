"""A split in the VOC layout."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gpueval.datasets.options import VocFormat
from gpueval.datasets.predictions import from_all_boxes, require_finite
from gpueval.datasets.split import Split, judge_size
from gpueval.datasets.voc import annotations, results
from gpueval.errors import DataError, listing
from gpueval.options import Settings
from gpueval.structures.scores import Noted
from gpueval.structures.tables import Detections, GroundTruth, Objects

_USUAL_SPLITS = {"2007": "test", "2012": "val"}


class VocSplit(Split[Detections]):
    ids: list[str]
    truth: GroundTruth[Objects]
    advice = ""  # follows an error in the results

    def __init__(self, options: VocFormat, settings: Settings, categories: Sequence[str] | None) -> None:
        self.year, top = options.year, annotations.find_voc(settings.root, options.year)
        self.root, self.name, self.ids = annotations.open_split(top, settings.split, _USUAL_SPLITS[self.year])
        self.scored = self.frames = len(scored := self.ids[: settings.limit])
        names, paths = list(categories or annotations.CLASSES), annotations.annotation_paths(self.root, scored)
        # VOC2012's test archive has annotations for a few images, which are those of its other challenges.
        self.labelled = (self.year, self.name) != ("2012", "test") or sum(map(os.path.isfile, paths)) > len(paths) / 2
        objects, others = annotations.read_objects(paths if self.labelled else [], names)
        size_of = (lambda frame: annotations.read_size(paths[frame])) if self.labelled else None
        self.truth = GroundTruth(objects, scored, names, {"root": str(self.root)}, size_of=size_of)
        self.warnings = annotations.unannotated(self.root, self.ids)
        if others:
            counts = listing(f"{other} ({count})" for other, count in others.most_common())
            if not len(objects) and categories is None:
                raise DataError(f"{self.root} has no VOC classes, only {counts}. Pass categories= (--categories).")
            if categories is None:
                self.advice = f" The annotations also have {counts}: for your own classes pass categories=."
            self.warnings.append(f"Objects outside the categories were left out: {counts}. categories= adds them.")
        sizes = [size for name, size in annotations.OFFICIAL_FRAMES[self.year].items() if name == self.name]
        standard = sorted(name.casefold() for name in names) == list(annotations.CLASSES)
        title = f"VOC{self.year} {self.name}"
        self.warnings += judge_size(self.scored, len(self.ids), sizes if standard else None, title)

    @staticmethod
    def fetch(options: VocFormat, settings: Settings) -> None:
        if options.download:
            annotations.download_voc(settings.root, options.year, settings.split or _USUAL_SPLITS[options.year])

    def is_own_form(self, given: Any) -> bool:
        listed = isinstance(given, list | tuple | np.ndarray) and len(given) > 0
        return super().is_own_form(given) or (listed and isinstance(given[-1], list | tuple | np.ndarray))

    def read(self, given: Any) -> Noted[Detections]:
        if not isinstance(given, str | os.PathLike):
            names = self.ids if len(given[-1]) == len(self.ids) else self.ids[: self.scored]
            found = from_all_boxes(list(given), len(self.truth.categories), names, torch.device("cpu"))
            require_finite(found, names)
            # Every tool that builds all_boxes adds 1 to all four coordinates when it writes them.
            return Noted(replace(found, box=found.box + 1).before(self.scored, len(self.ids)))
        path = Path(given).expanduser()
        try:
            found = results.read_results(path, self.ids, self.truth.categories, self.year, self.name, self.scored)
        except DataError as error:
            raise DataError(f"{error}{self.advice}") from None
        return Noted(found.before(self.scored, len(self.ids)))

    def write(self, folder: Path, predictions: Detections) -> list[str]:
        results.write_class_files(folder, predictions, self.ids, self.truth.categories, self.name)
        return []

    def result_files(self, folder: Path) -> list[Path]:
        return [folder / results.file_name(category, self.name) for category in self.truth.categories]

    def input_files(self) -> dict[str, list[Path]]:
        return {"images": [annotations.image_path(self.root, name) for name in self.ids[: self.scored]]}
