"""COCO's protocol, for boxes, masks and keypoints."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from gpueval.datasets.coco.outputs import Outputs
from gpueval.datasets.coco.records import Numbering, show
from gpueval.datasets.coco.results import unknown_categories
from gpueval.datasets.predictions import Batch, require_finite, send
from gpueval.errors import OptionError, listing
from gpueval.limits import require_frame_sizes
from gpueval.ops.masks import paired_iou
from gpueval.structures.coco import BOXES, CocoResults, CocoTruth, Id, from_corners, scored_boxes, to_corners
from gpueval.structures.evidence import Columns, Evidence
from gpueval.structures.scores import Departure, Noted, Scores
from gpueval.structures.tables import AnyTable, Objects, Table
from gpueval.tasks.detection.checks import check_coco
from gpueval.tasks.detection.protocols import DetectionProtocol
from gpueval.tasks.detection.protocols.coco.matching import ListedOverlaps, Overlaps
from gpueval.tasks.detection.protocols.coco.scoring import CocoScorer
from gpueval.tasks.detection.protocols.coco.summary import CocoSettings, summary_text
from gpueval.tasks.detection.protocols.coco.targets import assemble_batches, tabulate_batch
from gpueval.tasks.detection.rules import CocoRules
from gpueval.tasks.labels import Classes, LabelMap

_ROUNDING = 1e-9  # more than the scorer lowers a threshold of 1 by


class CocoProtocol(DetectionProtocol[CocoRules]):
    convention, headline, labels_are_ids = "pycocotools", "AP", True
    title, flags = "COCO", ("iscrowd", "ignore", "difficult")

    def __init__(self, options: CocoRules) -> None:
        super().__init__(options)
        self.settings = CocoSettings.of(options)

    def needs(self) -> dict[str, object]:
        return {"kind": self.settings.kind, "joints": len(self.settings.sigmas)}

    def judge(self, truth: CocoTruth) -> list[str]:
        usual = self.settings == CocoSettings.of(type(self.options)(kind=self.options.kind))
        return [] if len(self._chosen(truth)) == len(truth.categories) and usual else [Departure()]

    def reader(
        self, truth: CocoTruth, device: torch.device, backend: str = "auto"
    ) -> Callable[[Sequence[Any], Sequence[int]], Table] | None:
        return None if self.settings.kind == BOXES else self._outputs(truth, device, backend).tabulate

    def from_model(
        self, truth: CocoTruth, rows: Any, classes: Classes | None, any_label: bool = False
    ) -> Noted[CocoResults]:
        if self.settings.kind == BOXES:
            require_finite(rows, truth.ids)
            rows = scored_boxes(rows.frame, rows.label, rows.score, from_corners(rows.box))
        if classes is not None:
            ids, labelled = list(truth.category_ids), LabelMap(classes, _plain_names(truth)).relabel(rows, truth.ids)
        elif any_label:
            numbers = Numbering(truth.category_ids)
            labelled = Noted(replace(rows, label=numbers.of_numbers(rows.label.double())))
            ids = list(numbers)
        else:
            ids = _with_gaps(truth.category_ids)
            labelled = LabelMap({int(name): show(name) for name in ids}, list(map(show, ids))).relabel(rows, truth.ids)
        found, masks = self._outputs(truth, rows.device).assemble(labelled.value)
        require_finite(found, truth.ids)
        results = CocoResults(found, ids, masks, gave_corners=True)
        return labelled.map(lambda _: results).adding(*unknown_categories(results, len(truth.categories)))

    def tabulate(self, batch: Batch) -> tuple[Table, ...]:
        return tabulate_batch(batch, self.settings)

    def assemble(
        self, tables: Sequence[Table], ids: Sequence[object], classes: Classes | None
    ) -> tuple[CocoTruth, Noted[CocoResults]]:
        return assemble_batches(tables, ids, classes, self.options.categories)

    def score(self, truth: CocoTruth, predictions: CocoResults, backend: str) -> Scores:
        rows, objects, chosen = predictions.rows, truth.rows, self._chosen(truth)
        require_frame_sizes(rows.frame, objects.frame, truth.ids)
        detections = of_chosen(rows, chosen, len(predictions.category_ids))
        targets = of_chosen(objects, chosen, len(truth.categories))
        labelled: dict[str, Table | Columns] = {"objects": targets}
        predicted: dict[str, Table | Columns] = {"detections": detections}
        masks: Overlaps | None = None
        if (listed := predictions.mask_overlaps) is not None:
            masks, predicted["mask_overlaps"] = ListedOverlaps(**listed).lookup(), listed
        elif predictions.masks is not None and truth.masks is not None:
            crowd = objects.crowd.new_zeros(len(truth.masks)).index_copy_(0, objects.shape, objects.crowd)
            sides = predictions.masks.to(rows.device), truth.masks.to(rows.device)
            least = self.settings.iou_thresholds[0] - _ROUNDING
            masks = partial(paired_iou, *sides, crowd, least=least, backend=backend)
            labelled["masks"], predicted["masks"] = truth.masks.saved(), predictions.masks.saved()
        names = [truth.categories[label] for label in chosen]
        scorer = CocoScorer(self.settings, names, len(truth.ids), masks)
        scores = scorer.score(detections, targets, backend)
        details = self.settings.details() | {"categories": names}
        settings = details | {"kind": self.settings.kind}
        return replace(
            scores,
            details=details | {"detections": len(rows), "summary": summary_text(self.settings, scores.metrics)},
            evidence=Evidence.of("coco", labelled, predicted, settings, ids=truth.ids, **truth.facts),
        )

    def objects(self, truth: CocoTruth) -> Objects:
        rows, unchosen = truth.rows, torch.ones(len(truth.categories), dtype=torch.bool, device="cpu")
        unchosen[self._chosen(truth)] = False
        return Objects(rows.frame, rows.label, to_corners(rows.box), rows.ignored | unchosen[rows.label])

    def check(self, truth: CocoTruth, predictions: CocoResults) -> list[str]:
        def ap(results: CocoResults) -> float:
            return self.score(truth, results, "torch").metrics["AP"]

        return check_coco(
            truth, self.objects(truth), predictions, self.settings.kind, self.settings.max_detections[-1], ap
        )

    def _outputs(self, truth: CocoTruth, device: torch.device, backend: str = "auto") -> Outputs:
        return Outputs(truth, self.settings.kind, len(self.settings.sigmas), device, backend)

    def _chosen(self, truth: CocoTruth) -> list[int]:
        if self.options.categories is None:
            return list(range(len(truth.categories)))
        labels = {name.casefold(): label for label, name in enumerate(truth.categories)}
        if unknown := [name for name in self.options.categories if name.casefold() not in labels]:
            raise OptionError(f"Unknown categories {listing(unknown)}. Choose from: {listing(truth.categories, 100)}.")
        return sorted(labels[name.casefold()] for name in self.options.categories)


def _plain_names(truth: CocoTruth) -> list[str]:
    """Without the id that follows a name which several classes share."""
    pairs = zip(truth.categories, truth.category_ids, strict=True)
    return [name.removesuffix(f" ({show(own)})") for name, own in pairs]


def _with_gaps(ids: Sequence[Id]) -> list[Id]:
    """torchvision's models have outputs for the gaps between COCO's ids too, and now and then use them."""
    if any(isinstance(name, str) or name % 1 for name in ids):
        raise OptionError("The category ids are no whole numbers, as labels are. Pass classes=[names by label].")
    return [*ids, *(gap for gap in range(1, min(int(ids[-1]), 2 * len(ids) + 100)) if gap not in ids)]


def of_chosen(table: AnyTable, chosen: list[int], labels: int) -> AnyTable:
    if len(chosen) == labels:
        return table
    places = torch.full((labels,), -1, device="cpu")
    places[chosen] = torch.arange(len(chosen), device="cpu")
    label = send(places, table.device)[table.columns()["label"]]
    return type(table)(**table.columns() | {"label": label}).where(label >= 0)
