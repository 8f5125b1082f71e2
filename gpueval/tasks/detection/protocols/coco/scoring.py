"""COCO's rules for boxes, masks and keypoints: from matches to the summary numbers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpueval.ops.arguments import upload
from gpueval.ops.curves import sampled_precision
from gpueval.ops.groups import group_offsets, narrowed
from gpueval.ops.iou import crowd_iou
from gpueval.ops.matching import MOST_THRESHOLDS, SIZES
from gpueval.ops.oks import AREA_EPSILON, keypoint_similarity
from gpueval.structures.coco import KEYPOINTS, CocoDetections, CocoObjects
from gpueval.structures.scores import Array, Scores
from gpueval.structures.tables import AnyTable
from gpueval.tasks.detection.protocols.coco.matching import SIZE_RANGES, Matches, Overlaps, find_candidates, match
from gpueval.tasks.detection.protocols.coco.summary import RECALL_LEVELS, CocoSettings, summarize

_CPU_ROWS = 1 << 18
HIGHEST_THRESHOLD = 1 - 1e-10  # so that rounding cannot fail a perfect overlap


class _Constants(NamedTuple):
    """The rules' numbers, on the device."""

    thresholds: Tensor
    sizes: Tensor
    variances: Tensor
    levels: Tensor
    caps: Tensor  # all but the highest


@dataclass(frozen=True)
class CocoScorer:
    settings: CocoSettings
    categories: Sequence[str]
    frames: int
    mask_overlaps: Overlaps | None = None  # takes the `shape` numbers of detections and of objects

    def match(self, detections: CocoDetections, objects: CocoObjects, backend: str) -> Iterator[Matches]:
        """The matches at each `MOST_THRESHOLDS` of the thresholds, so usually only one."""
        return self._match(detections, objects, self._constants(objects.device), backend)

    def score(self, detections: CocoDetections, objects: CocoObjects, backend: str) -> Scores:
        blocks = [own._measure(*tables, backend) for own, *tables in self._blocks(detections, objects)]
        precision, recall = (np.concatenate(column, 2) for column in zip(*blocks, strict=True))
        return summarize(self.settings, self.categories, precision, recall)

    def overlaps(
        self, detections: CocoDetections, objects: CocoObjects, backend: str, constants: _Constants | None = None
    ) -> Overlaps:
        if (masks := self.mask_overlaps) is not None:
            return lambda rows, targets: masks(detections.shape[rows], objects.shape[targets])
        if self.settings.kind != KEYPOINTS:
            return partial(crowd_iou, detections.box, objects.box, objects.crowd, backend=backend)
        variances = (constants or self._constants(objects.device)).variances
        poses = (detections.shape, objects.shape, objects.box, objects.area + AREA_EPSILON, variances)
        return partial(keypoint_similarity, *poses, backend=backend)

    def _blocks(self, detections: CocoDetections, objects: CocoObjects) -> Iterator[tuple[Any, ...]]:
        """The task as it is or, if it would overflow a CPU's cache, as one for each run of categories."""
        if detections.device.type != "cpu" or len(detections) <= 2 * _CPU_ROWS:
            yield self, detections, objects
            return
        counts = detections.label.bincount(minlength=len(self.categories))
        block_of = ((counts.cumsum(0) - counts) // _CPU_ROWS).unique_consecutive(return_inverse=True)[1]
        firsts = group_offsets(block_of, blocks := int(block_of[-1]) + 1).tolist()

        def split(table: AnyTable) -> Iterator[AnyTable]:
            keys = narrowed(block_of, blocks).index_select(0, table.columns()["label"])
            parts = keys.argsort(stable=True).split(keys.bincount(minlength=blocks).tolist())
            for first, own in zip(firsts, map(table.take, parts), strict=False):
                own.columns()["label"].sub_(first)
                yield own

        for (low, high), *tables in zip(pairwise(firsts), split(detections), split(objects), strict=True):
            yield replace(self, categories=self.categories[low:high]), *tables

    def _constants(self, device: torch.device) -> _Constants:
        own = self.settings
        thresholds, variances = np.minimum(own.iou_thresholds, HIGHEST_THRESHOLD), np.square(np.array(own.sigmas) * 2)
        tables = thresholds, list(SIZE_RANGES.values()), variances, RECALL_LEVELS, own.max_detections[:-1]
        return _Constants(*upload(device, *tables))

    def _match(
        self, detections: CocoDetections, objects: CocoObjects, constants: _Constants, backend: str
    ) -> Iterator[Matches]:
        cap, least = self.settings.max_detections[-1], min(self.settings.iou_thresholds[0], HIGHEST_THRESHOLD)
        overlaps, counts = self.overlaps(detections, objects, backend, constants), (self.frames, len(self.categories))
        pairs = find_candidates(detections, objects, *counts, cap, least, constants.sizes, overlaps)
        return (match(pairs, objects.crowd, own, backend) for own in constants.thresholds.split(MOST_THRESHOLDS))

    def _measure(self, detections: CocoDetections, objects: CocoObjects, backend: str) -> list[Array]:
        """Precision and recall as `summarize` takes them."""
        constants, parts = self._constants(objects.device), []
        for matches in self._match(detections, objects, constants, backend):
            pairs = matches.candidates
            positives = pairs.offsets.new_zeros(SIZES, len(self.categories))
            positives.T.index_add_(0, objects.label, pairs.counted.long())
            places = torch.empty_like(pairs.ranking).scatter_(0, pairs.rank, pairs.place)  # of matched ranks alone
            ranks = matches.matched, matches.hits, pairs.judged, places
            settings = constants.levels, constants.caps, len(matches.thresholds)
            precision, found = sampled_precision(*ranks, pairs.offsets, positives, *settings, backend=backend)
            totals = torch.cat([positives, positives[:1].expand(len(constants.caps), -1)])[:, None]
            parts.append((precision.cpu().numpy(), (found.double() / totals).cpu().numpy()))
        return [np.concatenate(column, 1) for column in zip(*parts, strict=True)]
