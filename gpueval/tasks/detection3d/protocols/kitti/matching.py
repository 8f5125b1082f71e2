"""Both of KITTI's matching passes, for all frames, classes, overlaps, difficulties and score thresholds at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gpueval.limits import require_at_most, require_frame_sizes
from gpueval.ops.groups import by_falling_score, chunked_pairs, columns_at, joined, narrowed, rank_within
from gpueval.ops.iou import image_overlaps
from gpueval.ops.matching import NEVER, match_by_label
from gpueval.ops.rotated import as_cuboids, paired_rotated_iou
from gpueval.structures.cameras import upright
from gpueval.structures.kitti import DONT_CARE, KittiDetections, KittiLabels
from gpueval.tasks.detection3d.protocols.kitti.rules import OVERLAPS, TESTS, Limits, Thresholds

# Such a pair takes up to 2 kB while it is matched. Real frames have tens of them.
_OVERLAPS_PER_FRAME = 500_000

# The work on this many labels stays in a CPU's cache.
_CPU_LABELS = 1 << 15


@dataclass(frozen=True)
class Matches:
    """What became of each pair that overlaps enough. A contest is one class under one of `TESTS`.

    Pairs are ordered by contest and then by the detection's rank. Columns marked [., 3] go by difficulty.
    """

    limits: Limits
    within: Tensor  # [labels, 3] meets the difficulty
    small: Tensor  # [detections, 3] is too small for it
    ranking: Tensor  # [detections] row numbers by falling score; a rank is a position in it
    forgiven: Tensor  # [detections] lies in a DontCare region, which counts for bbox and aos only
    contest: Tensor  # class * len(TESTS) + test
    label: Tensor  # row number
    rank: Tensor  # the detection's
    valid: Tensor  # [pairs, 3] the label counts
    recorded: Tensor  # [pairs, 3] a true positive of the first pass, whose score may become a threshold
    # [pairs, 3] In the second pass the pair is a match while the last rank in play is from `since` up to `until`.
    since: Tensor
    until: Tensor


def match(
    detections: KittiDetections, labels: KittiLabels, thresholds: Thresholds, ids: Sequence[object], backend: str
) -> Matches:
    """`ids[frame]` is for messages."""
    require_frame_sizes(detections.frame, labels.frame, ids)
    ranking = by_falling_score(detections.score)
    ranks = torch.empty_like(ranking).scatter_(0, ranking, torch.arange(len(ranking), device=ranking.device))
    limits = Limits.of(thresholds, labels.device)
    within, small, rules = limits.within_difficulty(labels), limits.too_small(detections), (limits, ids, backend)
    if labels.device.type != "cpu" or len(labels) <= _CPU_LABELS:
        return Matches(limits, within, small, ranking, *_match(detections, labels, within, small, ranks, *rules))

    parts, forgiven = [], torch.zeros_like(ranks, dtype=torch.bool)
    for rows, own in _runs_of_frames(detections.frame, labels.frame):
        part = detections.take(rows), labels.take(own), within[own], small[rows], ranks[rows]
        forgiven[rows], contest, label, *others = _match(*part, *rules)
        parts.append((contest, own[label], *others))
    contest, _, rank, *_ = columns = [torch.cat(column) for column in zip(*parts, strict=True)]
    order = narrowed(contest * len(ranks) + rank, len(thresholds) * len(TESTS) * len(ranks)).argsort(stable=True)
    return Matches(limits, within, small, ranking, forgiven, *(column.index_select(0, order) for column in columns))


def _runs_of_frames(predicted: Tensor, labelled: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The rows of detections and of labels in runs of whole frames, of about `_CPU_LABELS` labels each."""
    sides = [frames.sort(stable=True) for frames in (predicted, labelled)]
    cuts = sides[1].values[_CPU_LABELS::_CPU_LABELS].contiguous()
    return zip(*(order.tensor_split(torch.searchsorted(frames, cuts)) for frames, order in sides), strict=True)


def _match(
    detections: KittiDetections,
    labels: KittiLabels,
    within: Tensor,
    small: Tensor,
    ranks: Tensor,
    limits: Limits,
    ids: Sequence[object],
    backend: str,
) -> list[Tensor]:
    """The columns of `Matches` from `forgiven` on. `ranks` are these detections' places in the whole data set."""
    label, detection, overlaps, cover = _candidates(detections, labels, limits, ids, backend)
    overlaps = torch.stack([overlaps[OVERLAPS.index(name)] for name, _ in TESTS])
    label_type, small = labels.label[label], small.index_select(0, detection)
    own_label, own_detection = label_type == limits.kinds[:, None], detections.label[detection] == limits.kinds[:, None]
    eligible = (own_label | (label_type == limits.neighbours[:, None])) & (own_detection | small.any(1))
    kind, test, pair = ((overlaps > limits.by_test[:, :, None]) & eligible[:, None]).nonzero().T
    contest, overlap, small = test.add(kind, alpha=len(TESTS)), overlaps[test, pair], small.index_select(0, pair)
    label, rank = label[pair], ranks[detection][pair]
    counts = own_detection[kind, pair][:, None] & ~small
    valid = own_label[kind, pair][:, None] & within.index_select(0, label)

    # Each contest has its own copy of the frames, labels and detections.
    groups, key = labels.frame[label].add_(contest, alpha=len(ids)), rank.add(contest, alpha=NEVER)
    chooser = label.add(groups, alpha=len(labels))
    keys, by_rank = key.sort(stable=True)
    # A detection's copy goes by the number of its first pair, whose row of `arrivals` is then the copy's too.
    choices = groups, chooser, by_rank[torch.searchsorted(keys, key)]
    by_score = by_rank[chooser[by_rank].argsort(stable=True)]
    start, end = match_by_label(*choices, by_score, ~(counts | small) * NEVER, backend=backend)
    # The second pass falls back on ignored detections only to spare a label from being missed, which no metric reads.
    arrivals = rank[:, None].masked_fill(~counts, NEVER)
    since, until = match_by_label(*choices, rank_within(chooser, overlap), arrivals, backend=backend)

    columns = contest, label, rank, valid, (start < end) & valid & counts, since, until
    return [cover > limits.cover[detections.label], *(column.index_select(0, by_rank) for column in columns)]


def _candidates(
    detections: KittiDetections, labels: KittiLabels, limits: Limits, ids: Sequence[object], backend: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The label, detection and overlaps [3, pairs] of pairs that some test could match, in row order.

    Last comes each detection's largest share in one DontCare region.
    """
    cover, found = torch.zeros_like(detections.score), []
    frames, order = detections.frame.sort(stable=True)
    starts, ends = (torch.searchsorted(frames, labels.frame, right=right) for right in (False, True))
    is_region, needed = labels.label == DONT_CARE, limits.least.index_select(1, labels.label)
    cuboids = as_cuboids(upright(torch.cat([labels.box_3d, detections.box_3d])), backend=backend)
    for label, place in chunked_pairs(starts, ends - starts):
        detection = order.index_select(0, place)
        image = image_overlaps(labels.box, detections.box, label, detection, is_region, backend=backend)
        in_space = paired_rotated_iou(cuboids[: len(labels)], cuboids[len(labels) :], label, detection, backend=backend)
        cover.scatter_reduce_(0, detection, image * is_region.index_select(0, label), "amax")
        # The volumes' overlap never exceeds the grounds'.
        in_image, on_ground = columns_at(needed, label)
        kept = ((image > in_image) | (in_space[0] > on_ground)).nonzero().squeeze(1)
        found.append((label[kept], detection[kept], torch.cat([image[None, kept], columns_at(in_space, kept)])))
        if sum(len(rows) for rows, _, _ in found) > _OVERLAPS_PER_FRAME:
            frames = labels.frame[torch.cat([rows for rows, _, _ in found])].sort().values
            require_at_most(_OVERLAPS_PER_FRAME, frames, ids, "pairs of a label and a detection that overlap")
    label, detection, overlaps = joined(found)
    return label, detection, overlaps, cover
