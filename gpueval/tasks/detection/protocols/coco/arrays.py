"""The whole arrays that pycocotools accumulates: for any size ranges and recall levels, and at every cap."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from gpueval.ops.arguments import upload
from gpueval.ops.curves import precision_at_recall, sampled_precision
from gpueval.ops.groups import places_in_runs
from gpueval.ops.matching import MOST_THRESHOLDS, SIZES, unpack_settings
from gpueval.structures.coco import CocoDetections, CocoObjects
from gpueval.structures.scores import Array
from gpueval.tasks.detection.protocols.coco.matching import Matches, find_candidates, match
from gpueval.tasks.detection.protocols.coco.scoring import HIGHEST_THRESHOLD, CocoScorer


class Arrays(NamedTuple):
    """-1 where a category has nothing to find."""

    precision: Array  # [thresholds, levels, categories, sizes, caps]
    recall: Array  # [thresholds, categories, sizes, caps]
    scores: Array  # as `precision`: that of the detection which reaches the level, or 0


def accumulate(
    scorer: CocoScorer, detections: CocoDetections, objects: CocoObjects, sizes: Array, levels: Array, backend: str
) -> Arrays:
    """`sizes` is [N, 2] of areas, and `levels` rise."""
    own, categories = scorer.settings, len(scorer.categories)
    lowered, overlaps = np.minimum(own.iou_thresholds, HIGHEST_THRESHOLD), scorer.overlaps(detections, objects, backend)
    # The matcher takes so many size ranges at once, and the curves need a level that every recall reaches.
    filled = np.resize(sizes, (-(-len(sizes) // SIZES) * SIZES, 2))
    thresholds, ranges, steps = upload(objects.device, lowered, filled, np.r_[0, levels])
    blocks = []
    for some in ranges.split(SIZES):
        counts = scorer.frames, categories, own.max_detections[-1]
        pairs = find_candidates(detections, objects, *counts, float(lowered[0]), some, overlaps)
        groups, order = (detections.frame * categories + detections.label)[pairs.ranking].sort(stable=True)
        places = torch.empty_like(order).scatter_(0, order, places_in_runs(groups))
        positives = order.new_zeros(SIZES, categories)
        positives.T.index_add_(0, objects.label, pairs.counted.long())
        columns = places, detections.score[pairs.ranking], positives, steps
        parts = (match(pairs, objects.crowd, part, backend) for part in thresholds.split(MOST_THRESHOLDS))
        blocks.append(
            torch.cat([torch.stack([*_at_caps(one, own.max_detections, *columns, backend)]) for one in parts], 2)
        )
    whole = torch.cat(blocks, 1)[:, : len(sizes)].cpu().numpy().transpose(2, 4, 3, 1, 0)
    recall, precision, scores = np.split(whole, [1, 1 + len(levels)], 1)
    return Arrays(*map(np.ascontiguousarray, (precision, recall[:, 0], scores)))


def _at_caps(
    matches: Matches,
    caps: tuple[int, ...],
    places: Tensor,
    score: Tensor,
    positives: Tensor,
    levels: Tensor,
    backend: str,
) -> Iterator[Tensor]:
    """[SIZES, thresholds, categories, ...]: the recall, the precision at each level but the first, and the scores."""
    pairs, thresholds = matches.candidates, len(matches.thresholds)
    totals = positives[:, None].expand(-1, thresholds, -1)
    best = pad(score, (0, 1))[pairs.offsets[:-1]] * (pairs.offsets.diff() > 0)
    for cap in caps:
        within = places < cap  # matching goes down the scores, so a lower cap only cuts off later matches
        hits = matches.hits * within
        ranks = matches.matched * within, hits, pairs.judged & within, places, pairs.offsets
        precision, found = sampled_precision(*ranks, positives, levels, levels[:0], thresholds, backend=backend)

        # Each curve's hits, end to end. Their scores are read at each level as a precision would be.
        rows = hits.nonzero().squeeze(1)
        rows = rows[unpack_settings(hits[rows], thresholds).nonzero()[:, 2]]
        curve, offsets = torch.repeat_interleave(found.flatten()), pad(found.flatten().cumsum(0), (1, 0))
        scores = precision_at_recall(places_in_runs(curve) + 1, score[rows], offsets, totals.flatten(), levels)
        scores = torch.where(levels > 0, scores.view_as(precision), best[:, None])  # the first rank reaches 0
        values = torch.cat([(found.double() / totals)[..., None], precision[..., 1:], scores[..., 1:]], 3)
        yield values.masked_fill_(totals[..., None] == 0, -1)
