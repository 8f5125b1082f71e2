"""COCO's rules for boxes, masks and keypoints: from matches to the summary numbers."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpueval.ops.arguments import upload
from gpueval.ops.curves import sampled_precision
from gpueval.ops.groups import group_offsets, narrowed
from gpueval.ops.iou import crowd_iou
from gpueval.ops.matching import MOST_THRESHOLDS, SIZES
from gpueval.ops.oks import AREA_EPSILON, keypoint_bounds, keypoint_similarity
from gpueval.ops.threads import in_threads, thread_count, threads_taken
from gpueval.structures.coco import KEYPOINTS, CocoDetections, CocoObjects
from gpueval.structures.scores import Array, Scores
from gpueval.tasks.detection.protocols.coco.matching import SIZE_RANGES, Matches, Overlaps, find_candidates, match
from gpueval.tasks.detection.protocols.coco.summary import RECALL_LEVELS, CocoSettings, summarize

_CPU_ROWS = 1 << 17
_MOST_ROUNDS = 16  # of blocks for each thread; picking a block's rows takes a pass over all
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
        is_shared = thread_count(detections.device, backend) > 1 and len(detections) > _CPU_ROWS // 16
        with threads_taken() if is_shared else contextlib.nullcontext():
            blocks = self._in_blocks(detections, objects, backend)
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

    def _in_blocks(self, detections: CocoDetections, objects: CocoObjects, backend: str) -> list[list[Array]]:
        """`_measure` of the whole or, for a CPU's cache and its threads, of each run of categories."""
        threads = thread_count(detections.device, backend)
        is_small = len(detections) <= (_CPU_ROWS // 2 if threads > 1 else 4 * _CPU_ROWS)
        if detections.device.type != "cpu" or is_small or len(self.categories) == 1:
            return [self._measure(detections, objects, backend)]
        counts = detections.label.bincount(minlength=len(self.categories))
        rounds = min(math.ceil(len(detections) / (threads * _CPU_ROWS)), _MOST_ROUNDS)
        size = len(detections) // (threads * rounds) + 1
        middles = (counts.cumsum(0) - counts // 2 - 1).clamp_(min=0)
        block_of = (middles // size).unique_consecutive(return_inverse=True)[1]
        firsts = group_offsets(block_of, blocks := int(block_of[-1]) + 1).tolist()

        keys, target_keys = (
            narrowed(block_of, blocks).index_select(0, own.label).numpy() for own in (detections, objects)
        )

        def measured(block: int) -> list[Array]:
            low, high = firsts[block : block + 2]
            found = detections.take(torch.from_numpy(np.flatnonzero(keys == block)))
            truth = objects.take(torch.from_numpy(np.flatnonzero(target_keys == block)))
            found.label.sub_(low)
            truth.label.sub_(low)
            return replace(self, categories=self.categories[low:high])._measure(found, truth, backend)

        return in_threads(measured, range(blocks), threads)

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
        if self.settings.kind == KEYPOINTS and objects.device.type == "cpu":  # a GPU would wait to know the near pairs
            overlaps = _if_near(overlaps, detections, objects, (2 * max(self.settings.sigmas)) ** 2, least)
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


def _if_near(oks: Overlaps, poses: CocoDetections, people: CocoObjects, variance: float, least: float) -> Overlaps:
    """0 for a pair whose boxes are so far apart that no point, even of the widest `variance`, is `least` alike."""
    reach = (people.area + AREA_EPSILON).mul_(variance * (0.01 - 2 * math.log(max(least, 1e-300))))  # squared
    reach.masked_fill_(people.area < 0, torch.inf)
    corner, size = poses.box.T.contiguous().split(2)
    far = corner.add(size, alpha=1 + 1e-9)  # a width may have been rounded down
    axes = list(zip(corner, far, *keypoint_bounds(people.shape, people.box), strict=True))

    def overlaps(rows: Tensor, targets: Tensor) -> Tensor:
        left = reach.index_select(0, targets)
        for first, last, low, high in axes:
            before = low.index_select(0, targets).sub_(last.index_select(0, rows))
            after = first.index_select(0, rows).sub_(high.index_select(0, targets))
            left -= before.clamp_(min=after).clamp_(min=0).square_()
        near = torch.from_numpy(np.flatnonzero(~(left.numpy() < 0)))
        return left.zero_().index_copy_(0, near, oks(rows.index_select(0, near), targets.index_select(0, near)))

    return overlaps
