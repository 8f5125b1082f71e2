"""KITTI's matching as one outcome for each detection, and its AP from such outcomes.

KITTI matches afresh at every score threshold, so no detection is right or wrong for good. But admitting one more
detection adds a true positive, a false positive or neither, and these steps sum to KITTI's counts at any threshold.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpueval.ops.curves import kept_places
from gpueval.ops.groups import ordered_bits
from gpueval.ops.iou import image_overlaps
from gpueval.ops.rotated import as_cuboids, paired_rotated_iou
from gpueval.structures.cameras import upright
from gpueval.structures.kitti import KittiDetections, KittiLabels
from gpueval.structures.scores import FALSE_POSITIVE, IGNORED, TRUE_POSITIVE
from gpueval.tasks.detection.diagnosis.errors import Matches
from gpueval.tasks.detection3d.protocols.kitti.matching import match
from gpueval.tasks.detection3d.protocols.kitti.rules import MODERATE, RECALL_TARGETS, STRICT, TESTS, Thresholds

_CELLS_AT_ONCE = 1 << 22
_SAME_IN_THE_IMAGE = 0.5


@dataclass(frozen=True)
class KittiMatches(Matches):
    """At the strict overlap and the moderate difficulty. Detections are in order of falling score."""

    detections: KittiDetections
    labels: KittiLabels  # the valid ones
    others: KittiLabels  # the rest
    recorded: Tensor  # the detection's score may become a threshold
    unadjusted: Callable[[Tensor, Tensor], Tensor]  # `overlap`, as KITTI measures it

    def iou(self, rows: Tensor, objects: Tensor) -> Tensor:
        return self.unadjusted(rows, objects)

    def average_precision(self, label: Tensor, outcome: Tensor, positives: Tensor) -> Tensor:
        recorded = torch.where(outcome == self.outcome, self.recorded, outcome == TRUE_POSITIVE)
        # Row c of the weights leaves only class c.
        weights = label == torch.arange(len(positives), device=label.device)[:, None]
        return _r40(self.score, outcome, recorded, weights.long(), positives)

    def resample(self, copies: Tensor) -> Tensor:
        """The first class's AP in each data set, which holds frame f `copies[r, f]` times."""
        own = (self.label == 0) & ((self.outcome != IGNORED) | self.recorded)
        frame, score, outcome, recorded = (c[own] for c in (self.frame, self.score, self.outcome, self.recorded))
        labels = self.truth_frame[self.truth_label == 0].bincount(minlength=copies.shape[1])
        parts = copies.split(max(1, _CELLS_AT_ONCE // (len(frame) + 1)))
        return torch.cat([_r40(score, outcome, recorded, part[:, frame], (part * labels).sum(1)) for part in parts])


def find_outcomes(
    detections: KittiDetections, labels: KittiLabels, thresholds: Thresholds, ids: Sequence[str], overlap: str
) -> KittiMatches:
    pairs = match(detections, labels, thresholds, ids, "torch")
    ranked, count = detections.take(pairs.ranking), len(detections)
    since, until, valid = (column[:, MODERATE] for column in (pairs.since, pairs.until, pairs.valid))
    in_test = pairs.contest % len(TESTS) == TESTS.index((overlap, STRICT))
    matched = in_test & (since < until)

    def steps(flags: Tensor) -> Tensor:
        begins, ends = (rank[matched & flags].clamp(max=count).bincount(minlength=count + 1) for rank in (since, until))
        return (begins - ends)[:count]

    liable = ~pairs.small[pairs.ranking, MODERATE] & ~(pairs.forgiven[pairs.ranking] & (overlap == "bbox"))
    outcome = torch.where(liable.long() > steps(liable[pairs.rank]), FALSE_POSITIVE, IGNORED)
    outcome.masked_fill_(steps(valid) > 0, TRUE_POSITIVE)
    recorded = torch.zeros_like(liable).index_fill_(0, pairs.rank[in_test & pairs.recorded[:, MODERATE]], True)
    hits = matched & valid
    finder = torch.full_like(labels.label, count).scatter_reduce_(0, pairs.label[hits], since[hits], "amin")

    scored = torch.isin(ranked.label, pairs.limits.kinds)
    counting = torch.isin(labels.label, pairs.limits.kinds) & pairs.within[:, MODERATE]
    ranked, truth = ranked.where(scored), labels.where(counting)
    finder = pad(scored.cumsum(0), (1, 0))[finder[counting]]
    cuboids = [as_cuboids(upright(table.box_3d), backend="torch") for table in (truth, ranked)]

    def in_image(rows: Tensor, objects: Tensor) -> Tensor:
        return image_overlaps(truth.box, ranked.box, objects, rows, truth.label < 0, backend="torch")

    def in_space(rows: Tensor, objects: Tensor) -> Tensor:
        return paired_rotated_iou(*cuboids, objects, rows, backend="torch")[int(overlap == "3d")]

    def adjusted(rows: Tensor, objects: Tensor) -> Tensor:
        """At the wrong depth a box may not touch its object at all. It is then misplaced, and not on the background."""
        image = in_image(rows, objects)
        return torch.maximum(in_space(rows, objects), image * (image > _SAME_IN_THE_IMAGE) / 4)

    def classes(types: Tensor) -> Tensor:
        return (types[:, None] == pairs.limits.kinds).to(torch.uint8).argmax(1)

    return KittiMatches(
        *(ranked.frame, classes(ranked.label), ranked.score, outcome[scored]),
        *(truth.frame, classes(truth.label), finder),
        overlap=in_image if overlap == "bbox" else adjusted,
        threshold=pairs.limits.by_test[:, TESTS.index((overlap, STRICT))],
        levels=torch.arange(1, 41, dtype=torch.float64, device=ranked.device) / 40,
        detections=ranked,
        labels=truth,
        others=labels.where(~counting),
        recorded=recorded[scored],
        unadjusted=in_image if overlap == "bbox" else in_space,
    )


def _r40(score: Tensor, outcome: Tensor, recorded: Tensor, weights: Tensor, positives: Tensor) -> Tensor:
    """[R]: KITTI's AP, where detection i occurs `weights[r, i]` times. Scores fall."""
    keys = ~ordered_bits(score)
    admitted = pad(torch.searchsorted(keys, keys, right=True), (1, 1))  # a threshold admits its ties
    candidates, hits, judged = (
        pad(weights * flags, (1, 0)).cumsum_(1) for flags in (recorded, outcome == TRUE_POSITIVE, outcome != IGNORED)
    )
    places, used = kept_places(candidates[:, -1], positives, score.new_tensor(RECALL_TARGETS))
    cuts = admitted[torch.searchsorted(candidates, places + 1)]
    precision = torch.where(used, hits.gather(1, cuts).double() / judged.gather(1, cuts), 0.0)
    return precision.flip(1).cummax(1).values[:, :-1].mean(1)
