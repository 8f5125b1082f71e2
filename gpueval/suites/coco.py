"""COCO's boxes, masks and keypoints, and any data set in its format."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from gpueval.datasets.coco import annotations as coco
from gpueval.datasets.coco.masks import mask_iou, pack
from gpueval.datasets.coco.outputs import Outputs
from gpueval.datasets.coco.records import Numbering, show
from gpueval.datasets.coco.results import ResultReader, Results, unknown_images, write_results
from gpueval.datasets.predictions import by_own_ids, require_finite
from gpueval.datasets.roots import data_folders
from gpueval.engine.coco import find_shapes
from gpueval.engine.session import Session
from gpueval.errors import DataError, OptionError, listing
from gpueval.files import PathLike
from gpueval.limits import require_frame_sizes
from gpueval.structures.coco import BOXES, KEYPOINTS, MASKS, from_corners, scored_boxes
from gpueval.structures.evidence import Evidence
from gpueval.structures.scores import Scores
from gpueval.structures.tables import AnyTable
from gpueval.suites.base import Suite
from gpueval.suites.voc import category_names
from gpueval.tasks.detection.adapters.huggingface import own_classes
from gpueval.tasks.detection.checks import find_slips, sparse_coverage, unknown_categories
from gpueval.tasks.detection.protocols.coco.scoring import CocoScorer
from gpueval.tasks.detection.protocols.coco.settings import CocoSettings
from gpueval.tasks.detection.protocols.coco.summary import summary_text
from gpueval.tasks.detection.running import DetectionRun
from gpueval.tasks.labels import Classes, LabelMap

_OFFICIAL_FRAMES = {"val2017": 5000, "val2014": 40504, "train2017": 118287, "train2014": 82783}
_OFFICIAL_IDS = sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83})


class CocoSuite(Suite[Results]):
    convention = "pycocotools"

    def __init__(
        self,
        name: str,
        session: Session,
        root: Any,
        split: str | None,
        limit: int | None,
        categories: Sequence[str] | None = None,
        **settings: Any,
    ) -> None:
        super().__init__(session)
        self.settings = CocoSettings.of(name, **settings)
        source: Path | Mapping[str, Any] | None = coco.in_memory(root)
        path, self.split = None, split or "annotations"
        if source is None:
            path, self.split = coco.find_annotations(root, split, self.settings.kind)
            source = path
        self.folders = coco.image_folders(path, self.split)
        self.truth = coco.read_truth(source, self.settings)
        self.index, self.warnings = self.truth.index, self.truth.warnings
        self.frames = len(self.index.images[:limit])
        self.outputs = Outputs(self.index, self.settings, session.device)
        self.names = distinct_names(self.index.names, self.index.category_ids)
        self.chosen = self._choose(categories)
        self.gave_corners, self.objects = False, self.truth.objects.to(session.device)
        self.details |= self.settings.details() | {"categories": [self.names[label] for label in self.chosen]}
        self._judge_comparability(usual=self.settings == CocoSettings.of(name) and len(self.chosen) == len(self.names))

    def _choose(self, categories: Sequence[str] | None) -> list[int]:
        if categories is None:
            return list(range(len(self.names)))
        labels = {name.casefold(): label for label, name in enumerate(self.names)}
        wanted = category_names(categories)
        if unknown := [name for name in wanted if name.casefold() not in labels]:
            raise OptionError(f"Unknown categories {listing(unknown)}. Choose from: {listing(self.names, 100)}.")
        return sorted(labels[name.casefold()] for name in wanted)

    def _judge_comparability(self, usual: bool) -> None:
        official = self.index.category_ids == _OFFICIAL_IDS or (
            self.settings.kind == KEYPOINTS and self.index.names == ["person"]
        )
        self.comparable = official and usual
        if official and self.truth.areas_guessed:
            self.not_comparable("Some annotations have no area, by which COCO sorts objects into sizes")
        if self.frames < len(self.index.images):
            self.not_comparable(f"Scored a subset, {self.frames:,} of {len(self.index.images):,} frames")
        elif official and self.frames not in _OFFICIAL_FRAMES.values():
            split = self.split if self.split in _OFFICIAL_FRAMES else coco.USUAL_SPLIT
            size = _OFFICIAL_FRAMES[split]
            self.not_comparable(f"Scored a subset or another set of {self.frames:,} frames, where {split} has {size:,}")

    def read(self, predictions: Any, classes: Classes | None) -> Results:
        if (by_frame := self._model_dicts(by_own_ids(predictions))) is not None:
            table = self.outputs.tabulate(list(by_frame.values()), list(by_frame))
            if classes is not None:
                return self._from_model(table, LabelMap(classes, self.index.names))
            labels = Numbering(self.index.category_ids)
            return self._assembled(replace(table, label=labels.of_numbers(table.label)), list(labels))
        if classes is not None:
            raise OptionError(
                "classes names a model's labels, but COCO results have category ids. "
                "Put the annotations' ids in the results. To score only some classes, pass categories=."
            )
        results = ResultReader(self.index, self.settings).read(predictions)
        self.warnings += sparse_coverage(results.rows, self.truth.objects, len(self.index.images), self.frames)
        return self._finite(replace(results, rows=results.rows.to(self.session.device)))

    def _model_dicts(self, given: Any) -> dict[int, Any] | None:
        """By frame, if the predictions are one torchvision-style dict for each image."""
        ids = self.index.image_ids
        if isinstance(given, Mapping) and given and all(isinstance(one, Mapping) for one in given.values()):
            frames = {name: frame for frame, name in enumerate(ids)}
            if unknown := [name for name in given if name not in frames]:
                raise unknown_images("The predictions", unknown, self.index)
            if missing := [show(name) for name in ids[: self.frames] if name not in given]:
                raise DataError(f"No predictions for the images {listing(missing, 5)}. Give those empty lists.")
            return {frame: given[name] for frame, name in enumerate(ids[: self.frames])}
        if not (isinstance(given, list | tuple) and given and isinstance(given[0], Mapping) and "scores" in given[0]):
            return None
        if len(given) not in (self.frames, len(ids)):
            raise DataError(
                f"The predictions cover {len(given)} images, but the split has {self.frames}. "
                "Give one dict for each image by rising id, or a mapping from image id to dict."
            )
        return dict(enumerate(given[: self.frames]))

    def run(self, model: Any, classes: Classes | None, images: PathLike | None = None, **options: Any) -> Results:
        self.folders = self.folders if images is None else data_folders(images)
        paths = coco.image_paths(self.index, self.frames, self.folders)
        self.warnings += coco.resized_images(self.index, paths)
        ids, categories = self.index.category_ids, self.index.names
        classes = own_classes(model) if classes is None else classes
        if classes is None:
            ids, classes = self._labels_as_ids()
            categories = list(classes.values())
        table: Any
        if self.settings.kind == BOXES:
            run = DetectionRun(self.session, paths, self.index.image_ids, categories, classes)
            found, labels = run.detect(model, **options)
            table = scored_boxes(found.frame, found.label, found.score, from_corners(found.box))
            self._note(labels)
            return self._assembled(table, ids)
        labels = LabelMap(classes, categories)
        check = partial(labels.apply, frame_names=self.index.image_ids)
        return self._from_model(find_shapes(self.session, paths, self.outputs, check, model, **options), labels, ids)

    def _labels_as_ids(self) -> tuple[list[Any], dict[int, str]]:
        """For a model without names: the ids that it may give, and a name for each that matches only itself."""
        ids: list[Any] = self.index.category_ids
        if any(isinstance(name, str) or name % 1 for name in ids):
            raise OptionError("The category ids are no whole numbers, as labels are. Pass classes=[names by label].")
        # torchvision's models have outputs for the gaps between COCO's ids too, and now and then use them.
        gaps = sorted(set(range(1, int(min(ids[-1], 2 * len(ids) + 100)))) - set(ids))
        return ids + gaps, {int(name): show(name) for name in ids + gaps}

    def _from_model(self, table: Any, labels: LabelMap, ids: list[Any] | None = None) -> Results:
        self._note(labels)
        return self._assembled(labels.apply(table, self.index.image_ids), ids or self.index.category_ids)

    def _note(self, labels: LabelMap) -> None:
        self.warnings += labels.warnings()
        self.details["dropped_classes"] = labels.dropped

    def _assembled(self, table: Any, ids: list[Any]) -> Results:
        self.gave_corners = True
        rows, masks = self.outputs.assemble(table)
        return self._finite(Results(rows, ids, masks))

    def _finite(self, results: Results) -> Results:
        require_finite(results.rows, self.index.image_ids)
        return results

    def score(self, predictions: Results) -> Scores:
        rows, ids, known = predictions.rows, predictions.category_ids, len(self.names)
        objects, backend = self.objects, self.session.backend
        if self.frames < len(self.index.images):
            rows, objects = rows.where(rows.frame < self.frames), objects.where(objects.frame < self.frames)
        require_frame_sizes(rows.frame, objects.frame, self.index.image_ids)
        masks = None
        if self.settings.kind == MASKS:
            masks = partial(mask_iou, predictions.masks, self.truth.masks, self.truth.objects.crowd)
        protocol = CocoScorer(self.settings, self.details["categories"], self.frames, masks)
        ids = [int(name) if isinstance(name, float) and name.is_integer() else name for name in ids]
        if len(ids) > known:
            self.warnings += unknown_categories(rows.label.bincount(minlength=len(ids)).tolist(), ids, known)
        scored = self._of_chosen(rows, len(ids)), self._of_chosen(objects, known)
        self._scored, scores = (protocol, *scored), protocol.score(*scored, backend)
        self.details |= {"detections": len(rows), "summary": summary_text(self.settings, scores.metrics)}
        whole = replace(protocol, categories=self.names)
        self.warnings += find_slips(whole, scores.metrics["AP"], rows, objects, ids, self.gave_corners, backend)
        return scores

    def input_files(self) -> dict[str, list[Path]]:
        return {"images": coco.image_paths(self.index, self.frames, self.folders)}

    def evidence(self, predictions: Results) -> Evidence:
        protocol, detections, objects = self._scored
        truth: dict[str, Any] = {"objects": objects}
        predicted: dict[str, Any] = {"detections": detections}
        if self.settings.kind == MASKS:
            truth["masks"], predicted["masks"] = pack(self.truth.masks), pack(predictions.masks)
        images = self.index.images[: self.frames]
        ids, files = [image.id for image in images], [image.file_name for image in images]
        return protocol.evidence(truth, predicted, ids=ids, files=files, folders=list(map(str, self.folders)))

    def _of_chosen(self, table: AnyTable, labels: int) -> AnyTable:
        if len(self.chosen) == labels:
            return table
        places = torch.full((labels,), -1, device=table.device)
        places[self.chosen] = torch.arange(len(self.chosen), device=table.device)
        label = places[table.columns()["label"]]
        return type(table)(**table.columns() | {"label": label}).where(label >= 0)

    def write(self, predictions: Results, folder: Path) -> None:
        write_results(folder, predictions, self.index, self.settings.kind)


def distinct_names(names: Sequence[str], ids: Sequence[Any]) -> list[str]:
    """Each class needs metrics of its own, so a name that several share is followed by the id."""
    uses = Counter(names)
    return [name if uses[name] == 1 else f"{name} ({show(own)})" for name, own in zip(names, ids, strict=True)]
