"""Pascal VOC 2007 and 2012."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from gpueval.datasets.predictions import by_own_ids, from_all_boxes, from_dicts, require_finite
from gpueval.datasets.voc import annotations as voc
from gpueval.datasets.voc import results as voc_results
from gpueval.engine.session import Session
from gpueval.errors import DataError, OptionError, listing
from gpueval.files import PathLike
from gpueval.limits import require_frame_sizes
from gpueval.protocols.voc_checks import find_slips
from gpueval.structures.evidence import Evidence
from gpueval.structures.scores import Scores
from gpueval.structures.tables import Detections
from gpueval.suites.base import Suite
from gpueval.tasks.detection.protocols.voc.scoring import VocScorer
from gpueval.tasks.detection.running import DetectionRun
from gpueval.tasks.labels import Classes, LabelMap

_EDITIONS = {"voc07": ("2007", "test"), "voc12": ("2012", "val")}  # year, default split
_USUAL_COVERAGE = 0.7  # a detector leaves few frames without even a weak detection


class VocSuite(Suite[Detections]):
    def __init__(
        self,
        name: str,
        session: Session,
        root: PathLike | None,
        split: str | None,
        limit: int | None,
        convention: str = "devkit",
        iou_threshold: float = 0.5,
        categories: Sequence[str] | None = None,
        download: bool = False,
    ) -> None:
        super().__init__(session)
        self.year, usual_split = _EDITIONS[name]
        self.split, self.convention = split or usual_split, convention
        self.categories = list(voc.CLASSES) if categories is None else category_names(categories)
        self.protocol = VocScorer(self.categories, name == "voc07", convention, iou_threshold)
        if download:
            session.ranks.on_first(lambda: voc.download_voc(root, self.year, self.split), of_each_node=True)
        self.root = voc.find_voc(root, self.year)
        self.listed = voc.read_split(self.root, self.split)
        self.ids = self.listed[:limit]
        self.frames = len(self.ids)
        objects, others = voc.read_objects(voc.annotation_paths(self.root, self.ids), self.categories)
        if others:
            names = listing(f"{other} ({count})" for other, count in others.most_common())
            if not len(objects) and categories is None:
                raise DataError(f"{self.root} has no VOC classes, only {names}. Pass categories= (--categories).")
            self.warnings.append(f"Objects outside the categories were left out: {names}. categories= adds them.")
        self.objects = objects.to(session.device)
        self.details |= {"iou_threshold": float(iou_threshold), "categories": self.categories}
        self._judge_comparability()

    def _judge_comparability(self) -> None:
        standard = sorted(name.casefold() for name in self.categories) == list(voc.CLASSES)
        self.comparable = standard and self.protocol.iou_threshold == 0.5
        size = voc.OFFICIAL_FRAMES[self.year].get(self.split)
        if self.frames < len(self.listed):
            self.not_comparable(f"Scored a subset, {self.frames:,} of {len(self.listed):,} frames")
        elif standard and self.frames != size:
            fact = f"VOC{self.year} {self.split} has {size:,}" if size else f"{self.split!r} is no official split"
            self.not_comparable(f"Scored a subset or another list of {self.frames:,} frames, where {fact}")

    def read(self, predictions: Any, classes: Classes | None) -> Detections:
        device = self.session.device
        if isinstance(predictions := by_own_ids(predictions), Mapping):
            predictions = self._in_list_order(predictions)
        if not isinstance(predictions, str | os.PathLike | Sequence | np.ndarray):
            raise DataError(
                f"Cannot score a {type(predictions).__name__}. Pass a folder of result files, "
                "one {boxes, scores, labels} for each image, or all_boxes[class][image]."
            )
        if isinstance(predictions, str | os.PathLike):
            _refuse_classes(classes, "result files")
            path = Path(predictions).expanduser()
            detections = voc_results.read_results(
                path, self.listed, self.categories, self.year, self.split, self.frames
            )
            self._check_coverage(detections)
        elif len(predictions) and isinstance(predictions[-1], list | tuple | np.ndarray):
            _refuse_classes(classes, "all_boxes")
            names = self._covered(len(predictions[-1]), " all_boxes is indexed [class][image].")
            detections = from_all_boxes(list(predictions), len(self.categories), names, device)
            require_finite(detections, names)
            # Every tool that builds all_boxes adds 1 to all four coordinates when it writes them.
            detections = replace(detections, box=detections.box + 1)
        else:
            names = self._covered(len(predictions))
            detections = from_dicts(list(predictions), range(len(names)), names, device)
            require_finite(detections, names)
            labels = LabelMap(classes, self.categories)
            detections = self._from_model(labels.apply(detections, names), labels)
        if self.frames < len(self.listed):
            detections = detections.where(detections.frame < self.frames)
        return detections.to(device)

    def run(self, model: Any, classes: Classes | None, **options: Any) -> Detections:
        run = DetectionRun(self.session, voc.image_paths(self.root, self.ids), self.ids, self.categories, classes)
        return self._from_model(*run.detect(model, **options))

    def score(self, predictions: Detections) -> Scores:
        require_frame_sizes(predictions.frame, self.objects.frame, self.ids)
        scores = self.protocol.score(predictions, self.objects, self.session.backend)
        self.details["detections"] = len(predictions)
        self.warnings += find_slips(self.protocol, scores, predictions, self.objects, self.session.backend)
        return scores

    def input_files(self) -> dict[str, list[Path]]:
        return {"images": [voc.image_path(self.root, name) for name in self.ids]}

    def evidence(self, predictions: Detections) -> Evidence:
        return self.protocol.evidence(predictions, self.objects, self.ids, str(self.root))

    def write(self, predictions: Detections, folder: Path) -> None:
        voc_results.write_class_files(folder, predictions, self.ids, self.categories, self.split)

    def _from_model(self, detections: Detections, labels: LabelMap) -> Detections:
        self.warnings += labels.warnings()
        self.details["dropped_classes"] = labels.dropped
        return replace(detections, box=self.protocol.from_continuous(detections.box))

    def _check_coverage(self, detections: Detections) -> None:
        covered = int((detections.frame.unique() < self.frames).sum())
        if 0 < covered < self.frames * _USUAL_COVERAGE and self.frames >= 10:
            self.warnings.append(
                f"Only {covered:,} of the {self.frames:,} frames have any detection. "
                "The result files may be those of another split, or of a run with a limit."
            )

    def _covered(self, count: int, hint: str = "") -> list[str]:
        if count not in (self.frames, len(self.listed)):
            raise DataError(
                f"The predictions cover {count} images, but the split has {self.frames}. "
                f"Give one entry for each image, in the order of the image list.{hint}"
            )
        return self.listed[:count]

    def _in_list_order(self, by_id: Mapping[Any, Any]) -> list[Any]:
        if unknown := by_id.keys() - set(self.listed):
            names = listing(sorted(map(repr, unknown)), 5)
            raise DataError(f"Unknown image ids: {names}. The split's ids are strings such as {self.ids[0]!r}.")
        if missing := [name for name in self.ids if name not in by_id]:
            raise DataError(f"No predictions for {listing(missing, 5)}. An image without any needs empty lists.")
        return [by_id[name] for name in self.ids]


def category_names(categories: Sequence[str]) -> list[str]:
    names = [] if isinstance(categories, str | set) or not hasattr(categories, "__iter__") else list(categories)
    if not names or not all(isinstance(name, str) and name.strip() for name in names):
        raise OptionError(f"categories must be a list of class names, not {categories!r:.100}.")
    names = [str(name).strip() for name in names]
    if len({name.casefold() for name in names}) < len(names):
        raise OptionError(f"categories names a class twice, ignoring case: {listing(names)}.")
    if names[0].strip("_").casefold() == "background":
        raise OptionError(f"categories starts with {names[0]!r}, which would be scored as a class. Leave it out.")
    return names


def _refuse_classes(classes: Classes | None, form: str) -> None:
    if classes is not None:
        raise OptionError(f"classes names a model's labels, which {form} do not have. Did you mean categories?")
