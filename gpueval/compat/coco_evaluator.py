"""The `CocoEvaluator` of torchvision's and DETR's training scripts."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpueval.compat.cocoeval import COCOeval, StandIn, open_split, sigmas_of, usual_rules, warn
from gpueval.datasets.coco.records import show
from gpueval.datasets.coco.split import CocoSplit
from gpueval.datasets.predictions import from_dicts, send
from gpueval.datasets.split import id_advice
from gpueval.default_device import shielded
from gpueval.engine.ranks import Ranks
from gpueval.errors import DataError, OptionError, listing
from gpueval.structures.coco import CocoResults, CocoTruth, from_corners, to_corners
from gpueval.structures.tables import Table
from gpueval.tasks.detection.protocols.coco.protocol import CocoProtocol

_NOTHING = dict.fromkeys(("boxes", "masks", "keypoints", "scores", "labels"), ())


class CocoEvaluator(StandIn):
    """Collects a validation loop's predictions, on any number of ranks, and scores them once at its end.

    >>> evaluator = CocoEvaluator(dataset.coco, ["bbox"])
    >>> for images, targets in loader:
    ...     evaluator.update({target["image_id"]: output for target, output in zip(targets, model(images))})
    >>> evaluator.synchronize_between_processes(); evaluator.accumulate(); evaluator.summarize()
    >>> evaluator.coco_eval["bbox"].stats
    """

    _LACKING = (
        "eval_imgs",
        "prepare",
        *(f"prepare_for_coco_{own}" for own in ("detection", "segmentation", "keypoint")),
    )
    _REASON = "its CocoEvaluator keeps predictions as tensors, and matches all images at once"

    def __init__(self, coco_gt: Any, iou_types: Sequence[str], useCats: bool = True) -> None:
        if not isinstance(iou_types, list | tuple):
            raise OptionError(f"iou_types must be a list or tuple, such as ['bbox'], not {iou_types!r:.100}.")
        if not hasattr(coco_gt, "imgToAnns"):
            raise OptionError(f"coco_gt must be a pycocotools COCO object, not a {type(coco_gt).__name__}.")
        self.coco_gt, self.iou_types = coco_gt, iou_types
        self.coco_eval = {kind: _Collected(coco_gt, None, kind) for kind in iou_types}
        for evaluation in self.coco_eval.values():
            evaluation.params.useCats = int(useCats)
        self.img_ids: list[Any] = []
        self._seen: set[Any] = set()
        self._device = torch.device("cpu")
        self._synchronized = False

    @shielded()
    def update(self, predictions: Mapping[Any, Mapping[str, Any]]) -> None:
        """Add a batch: each image's `scores` and `labels`, and its `boxes`, `masks` or `keypoints`, by its id."""
        if not isinstance(predictions, Mapping) or not all(isinstance(one, Mapping) for one in predictions.values()):
            raise DataError("update takes a mapping from each image's id to its dict of scores, labels and boxes.")
        if self._synchronized:
            raise OptionError("This CocoEvaluator is synchronized already. Make a new one for each validation.")
        ids = [name.item() if isinstance(name, Tensor | np.generic) else name for name in predictions]
        if unknown := [name for name in ids if name not in self.coco_gt.imgs]:
            advice = id_advice(unknown, list(self.coco_gt.imgs))
            raise DataError(f"The annotations have no images with the ids {listing(map(show, unknown), 5)}. {advice}")
        new = {
            name: one or _NOTHING for name, one in zip(ids, predictions.values(), strict=True) if name not in self._seen
        }
        scores = (one.get("scores") for one in new.values())
        device = next((own.device for own in scores if isinstance(own, Tensor) and own.is_cuda), self._device)
        tables = [own.tabulate(new, device) for own in self.coco_eval.values()]
        # Only now, so that a refused batch leaves no trace.
        for own, table in zip(self.coco_eval.values(), tables, strict=True):
            own.batches.append(table)
        self.img_ids += sorted(ids)
        self._seen.update(ids)
        self._device = device

    @shielded()
    def synchronize_between_processes(self) -> None:
        """Give every rank all predictions. An image that came more than once keeps the lowest rank's first copy."""
        if self._synchronized:
            return
        # As in the scripts, only a process group that exists is used.
        distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        ranks = Ranks.join(self._device) if distributed else Ranks()
        with ranks.together():
            ranks.require_equal({"iou_types": str(list(self.coco_eval))})
            seen = ranks.exchange(self._seen)
            if not any(seen):
                raise DataError("There is nothing to score. Call update() first.")
            for own in self.coco_eval.values():
                own.gather(ranks, self._seen.difference(*seen[: ranks.rank]), self._device)
                own.params.imgIds = list(set().union(*seen))
        self._synchronized = True

    def accumulate(self) -> None:
        """Score all predictions so far, and fill each `coco_eval[iou_type].eval`."""
        for own in self.coco_eval.values():
            own.accumulate()

    def summarize(self) -> None:
        """Print pycocotools' lines, and put their numbers into each `coco_eval[iou_type].stats`."""
        for kind, own in self.coco_eval.items():
            print(f"IoU metric: {kind}")
            own.summarize()


class _Collected(COCOeval):
    """A `COCOeval` whose detections come as batches of tensors."""

    def __init__(self, cocoGt: Any, cocoDt: None, iouType: str) -> None:
        super().__init__(cocoGt, cocoDt, iouType)
        self.batches: list[Table] = []
        self._results: CocoResults | None = None

    def tabulate(self, outputs: Mapping[Any, Mapping[str, Any]], device: torch.device) -> Table:
        frames, dicts = [self._frames[name] for name in outputs], list(outputs.values())
        if reader := self._protocol.reader(self._split.truth, device):
            return reader(dicts, frames)
        return from_dicts(list(map(_as_scripts_round, dicts)), frames, self._split.ids, device)

    def gather(self, ranks: Ranks, images: set[Any], device: torch.device) -> None:
        """All ranks' rows, with this one's of those `images`."""
        parts = [own.to(device) for own in self.batches if len(own)] or [self.tabulate({}, device)]
        rows, wanted = parts[0].cat(parts), torch.tensor([name in images for name in self._split.ids])
        rows = ranks.gather(rows.where(send(wanted, device)[rows.frame])).by_frame()
        found = self._protocol.from_model(self._split.truth, rows, None, any_label=True)
        warn(found.warnings if ranks.rank == 0 else ())
        self._results, self.batches = found.value, []

    def accumulate(self, p: Any = None) -> None:
        """Scripts call no `evaluate`, since theirs ran in each `update`."""
        if self._evaluated is None:
            self.evaluate()
        super().accumulate(p)

    def _tables(self) -> tuple[CocoTruth, CocoResults]:
        if self._results is None:
            raise OptionError("Call synchronize_between_processes() first, also in a single process.")
        if self.cocoDt is not None or (self.params.iouType, len(sigmas_of(self.params))) != (
            self._split.kind,
            self._split.joints,
        ):
            raise OptionError("A CocoEvaluator's cocoDt, iouType and number of keypoints cannot change after update().")
        return self._split.truth, self._results

    # Both wait for the first batch, since a script sets `kpt_oks_sigmas` after the constructor.
    @cached_property
    def _split(self) -> CocoSplit:
        return open_split(self.cocoGt, self.params)

    @cached_property
    def _protocol(self) -> CocoProtocol:
        return CocoProtocol(usual_rules(self.params.iouType).given({"sigmas": sigmas_of(self.params)}))

    @cached_property
    def _frames(self) -> dict[Any, int]:
        return {name: frame for frame, name in enumerate(self._split.ids)}


def _as_scripts_round(one: Mapping[str, Any]) -> Mapping[str, Any]:
    """They take widths and heights in the boxes' own precision, which can move an overlap across a threshold."""
    boxes = one.get("boxes")
    if type(boxes) is not Tensor or boxes.shape[1:] != (4,):
        return one
    return {**one, "boxes": to_corners(from_corners(boxes.detach()).double())}
