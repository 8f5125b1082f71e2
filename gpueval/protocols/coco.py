"""COCO's rules for boxes, masks and keypoints: from matches to the summary numbers."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import pad

from gpueval.ops.coco_matching import MOST_THRESHOLDS, SIZES, pack_settings, sampled_precision, unpack_settings
from gpueval.ops.coco_overlaps import AREA_EPSILON, crowd_iou, keypoint_similarity
from gpueval.ops.groups import group_offsets, narrowed
from gpueval.protocols.coco_matching import Matches, Overlaps, find_candidates, match
from gpueval.protocols.coco_settings import KEYPOINTS, CocoSettings
from gpueval.protocols.coco_summary import RECALL_LEVELS, summarize
from gpueval.protocols.coco_tables import CocoDetections, CocoObjects
from gpueval.protocols.evidence import Evidence
from gpueval.protocols.scores import Scores
from gpueval.tables import AnyTable

_CPU_ROWS = 1 << 18
_HIGHEST_THRESHOLD = 1 - 1e-10  # so that rounding cannot fail a perfect overlap


@dataclass(frozen=True)
class CocoProtocol:
    settings: CocoSettings
    categories: Sequence[str]
    frames: int
    mask_overlaps: Overlaps | None = None  # takes the `shape` numbers of detections and of objects

    def match(self, detections: CocoDetections, objects: CocoObjects, backend: str) -> Iterator[Matches]:
        """The matches at each `MOST_THRESHOLDS` of the thresholds, so usually only one."""
        thresholds = [min(threshold, _HIGHEST_THRESHOLD) for threshold in self.settings.iou_thresholds]
        overlaps, cap = self.overlaps(detections, objects, backend), self.settings.max_detections[-1]
        pairs = find_candidates(detections, objects, self.frames, len(self.categories), cap, thresholds[0], overlaps)
        for first in range(0, len(thresholds), MOST_THRESHOLDS):
            yield match(pairs, objects.crowd, thresholds[first : first + MOST_THRESHOLDS], backend)

    def score(self, detections: CocoDetections, objects: CocoObjects, backend: str) -> Scores:
        blocks = [own._measure(*tables, backend) for own, *tables in self._blocks(detections, objects)]
        precision, recall = (np.concatenate(column, 2) for column in zip(*blocks, strict=True))
        return summarize(self.settings, self.categories, precision, recall)

    def evidence(self, truth: Mapping[str, Any], predicted: Mapping[str, Any], **facts: Any) -> Evidence:
        """The tables are `objects` and `detections`, and for masks either side's `masks` or else `mask_overlaps`."""
        settings = {"kind": self.settings.kind, "categories": list(self.categories)} | self.settings.details()
        return Evidence.of("coco", truth, predicted, settings, **facts)

    def overlaps(self, detections: CocoDetections, objects: CocoObjects, backend: str) -> Overlaps:
        if (masks := self.mask_overlaps) is not None:
            return lambda rows, targets: masks(detections.shape[rows], objects.shape[targets])
        if self.settings.kind != KEYPOINTS:
            return partial(crowd_iou, detections.box, objects.box, objects.crowd, backend=backend)
        variances = (objects.area.new_tensor(self.settings.sigmas) * 2).square()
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

    def _measure(self, detections: CocoDetections, objects: CocoObjects, backend: str) -> list[NDArray[Any]]:
        parts = [self._accumulate(matches, objects, backend) for matches in self.match(detections, objects, backend)]
        return [np.concatenate(column, 1) for column in zip(*parts, strict=True)]

    def _accumulate(self, matches: Matches, objects: CocoObjects, backend: str) -> tuple[NDArray[Any], NDArray[Any]]:
        """Precision and recall as `summarize` takes them."""
        pairs, thresholds = matches.candidates, len(matches.thresholds)
        positives = pairs.offsets.new_zeros(len(self.categories), SIZES)
        positives = positives.index_add_(0, objects.label, pairs.counted.long()).T

        # Precision peaks only at hits, so the detections that never match are needed only as a count.
        ranks = matches.matched.nonzero().squeeze(1)
        offsets = torch.searchsorted(ranks, pairs.offsets)
        starts = pairs.offsets[:-1].repeat_interleave(offsets.diff(), output_size=len(ranks))
        running = pad(pairs.judged, (1, 0)).flatten().cumsum(0, dtype=torch.int32).view(SIZES, -1)
        judged = running.index_select(1, ranks + 1) - running.index_select(1, starts)
        spared = matches.matched.index_select(0, ranks) & pack_settings(pairs.judged.index_select(1, ranks).T * -1)
        hits, levels = matches.hits.index_select(0, ranks), objects.area.new_tensor(RECALL_LEVELS)
        precision, found = sampled_precision(
            hits, spared, judged, offsets, positives, levels, thresholds, backend=backend
        )

        # Matching goes down the scores, so a lower cap only cuts off later matches.
        place = torch.empty_like(pairs.ranking).scatter_(0, pairs.rank, pairs.place).index_select(0, ranks)
        capped = place < place.new_tensor(self.settings.max_detections[:-1])[:, None, None]
        running = pad(unpack_settings(hits, thresholds, sizes=1) * capped, (1, 0)).cumsum(2, dtype=torch.int32)
        found = torch.cat([found, running.index_select(2, offsets).diff(dim=2)])
        totals = torch.cat([positives, positives[:1].expand(len(capped), -1)])[:, None]
        return precision.cpu().numpy(), (found.double() / totals).cpu().numpy()
