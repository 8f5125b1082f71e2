"""Both of KITTI's matching passes, for all frames, classes, overlaps, difficulties and score thresholds at once."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gpueval.errors import DataError
from gpueval.limits import require_frame_sizes
from gpueval.ops.groups import by_falling_score, chunked_pairs, narrowed, rank_within
from gpueval.ops.kitti import NEVER, image_overlaps, take_turns
from gpueval.ops.rotated import as_solids, paired_solid_iou
from gpueval.protocols.kitti.geometry import upright
from gpueval.protocols.kitti.rules import MIN_OVERLAPS, NEIGHBOURS, OVERLAPS, TESTS, too_small, within_difficulty
from gpueval.protocols.kitti.tables import DONT_CARE, TYPES, KittiDetections, KittiLabels

# Such a pair takes up to 2 kB while it is matched. Real frames have tens of them.
_OVERLAPS_PER_FRAME = 500_000

# The work on this many labels stays in a CPU's cache.
_CPU_LABELS = 1 << 15
_PAIR_COLUMNS = ("contest", "label", "rank", "valid", "recorded", "since", "until")


@dataclass(frozen=True)
class Matches:
    """What became of each pair that overlaps enough. A contest is one class under one of `TESTS`.

    Pairs are ordered by contest and then by the detection's rank. Columns marked [., 3] go by difficulty.
    """

    kinds: Tensor  # [classes] the type of each class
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
    detections: KittiDetections, labels: KittiLabels, categories: Sequence[str], ids: Sequence[object], backend: str
) -> Matches:
    """`ids[frame]` is for messages."""
    require_frame_sizes(detections.frame, labels.frame, ids)
    ranking = by_falling_score(detections.score)
    ranks = torch.empty_like(ranking).scatter_(0, ranking, torch.arange(len(ranking), device=ranking.device))
    if labels.device.type != "cpu" or len(labels) <= _CPU_LABELS:
        return _match(detections, labels, ranking, ranks, categories, ids, backend)

    parts, forgiven = [], torch.zeros_like(ranks, dtype=torch.bool)
    for rows, own in _runs_of_frames(detections.frame, labels.frame):
        part = _match(detections.take(rows), labels.take(own), ranking, ranks[rows], categories, ids, backend)
        forgiven[rows] = part.forgiven
        parts.append(replace(part, label=own[part.label]))
    columns = {name: torch.cat([getattr(part, name) for part in parts]) for name in _PAIR_COLUMNS}
    order = narrowed(columns["contest"] * len(ranks) + columns["rank"], len(categories) * len(TESTS) * len(ranks))
    order = order.argsort(stable=True)
    return Matches(parts[0].kinds, ranking, forgiven, *(column.index_select(0, order) for column in columns.values()))


def _runs_of_frames(predicted: Tensor, labelled: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The rows of detections and of labels in runs of whole frames, of about `_CPU_LABELS` labels each."""
    sides = [frames.sort(stable=True) for frames in (predicted, labelled)]
    cuts = sides[1].values[_CPU_LABELS::_CPU_LABELS].contiguous()
    return zip(*(order.tensor_split(torch.searchsorted(frames, cuts)) for frames, order in sides), strict=True)


def _match(
    detections: KittiDetections,
    labels: KittiLabels,
    ranking: Tensor,
    ranks: Tensor,
    categories: Sequence[str],
    ids: Sequence[object],
    backend: str,
) -> Matches:
    """`ranking` is that of the whole data set, and `ranks` are these detections' places in it."""
    types = [TYPES.index(name) for name in categories]
    kinds, neighbours = labels.label.new_tensor([types, [NEIGHBOURS.get(kind, kind) for kind in types]])
    limits = labels.box.new_tensor([[MIN_OVERLAPS[name][level] for _, level in TESTS] for name in categories])
    small = too_small(detections)

    frames, order = labels.frame.sort(stable=True)
    labels = labels.take(order)
    label, detection, overlaps, cover = _candidates(detections, labels, ids, backend)
    overlaps = torch.stack([overlaps[OVERLAPS.index(name)] for name, _ in TESTS])
    label_type, detection_type = labels.label[label], detections.label[detection]
    eligible = (label_type == kinds[:, None]) | (label_type == neighbours[:, None])
    eligible &= (detection_type == kinds[:, None]) | small.any(1)[detection]
    contest, pair = ((overlaps > limits[:, :, None]) & eligible[:, None]).flatten(0, 1).nonzero().T
    label, detection, overlap = label[pair], detection[pair], overlaps[contest % len(TESTS), pair]

    # Each contest has its own copy of the frames, labels and detections.
    chooser, rank = contest * len(labels) + label, ranks[detection]
    groups = contest * len(labels) + torch.searchsorted(frames, frames)[label]
    keys, by_rank = (contest * len(ranking) + rank).sort(stable=True)
    # A detection's copy goes by the number of its first pair, whose row of `arrivals` is then the copy's too.
    firsts = (torch.arange(len(keys), device=keys.device) * (keys != keys.roll(1))).cummax(0).values
    copy = torch.empty_like(keys).scatter_(0, by_rank, by_rank.index_select(0, firsts))

    def play(preference: Tensor, arrivals: Tensor) -> list[Tensor]:
        spans = take_turns(groups, chooser, copy.index_select(0, preference), arrivals, backend=backend)
        place = torch.empty_like(preference).scatter_(0, preference, torch.arange(len(pair), device=pair.device))
        return [span.index_select(0, place.index_select(0, by_rank)) for span in spans]

    kind, small = kinds[contest // len(TESTS)], small.index_select(0, detection)
    counts = (detections.label[detection] == kind)[:, None] & ~small
    valid = (labels.label[label] == kind)[:, None] & within_difficulty(labels).index_select(0, label)
    start, end = play(by_rank[chooser[by_rank].argsort(stable=True)], torch.where(counts | small, 0, NEVER))
    # The second pass falls back on ignored detections only to spare a label from being missed, which no metric reads.
    since, until = play(rank_within(chooser, overlap), torch.where(counts, rank[:, None], NEVER))

    own_limit = labels.box.new_tensor([MIN_OVERLAPS.get(name, (1.0,))[0] for name in TYPES])[detections.label]
    return Matches(
        kinds=kinds,
        ranking=ranking,
        forgiven=cover > own_limit,
        contest=contest[by_rank],
        label=order[label[by_rank]],
        rank=rank[by_rank],
        valid=valid.index_select(0, by_rank),
        recorded=(start < end) & (valid & counts).index_select(0, by_rank),
        since=since,
        until=until,
    )


def _candidates(
    detections: KittiDetections, labels: KittiLabels, ids: Sequence[object], backend: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The label, detection and overlaps [3, pairs] of pairs that some test could match, in row order.

    Last comes each detection's largest share in one DontCare region.
    """
    cover, found = torch.zeros_like(detections.score), []
    strict, loose = labels.box.new_tensor([MIN_OVERLAPS.get(name, (1.0, 1.0)) for name in TYPES])[labels.label].T
    for label, detection, region, image, ground, volume in _overlaps(detections, labels, backend):
        cover.scatter_reduce_(0, detection, image * region, "amax")
        # The volumes' overlap never exceeds the grounds', and a class shares its limits with its neighbour.
        enough = (image > strict.index_select(0, label)) | (ground > loose.index_select(0, label))
        kept = enough.nonzero().squeeze(1)
        found.append((label[kept], detection[kept], torch.stack([image[kept], ground[kept], volume[kept]])))
        if sum(len(rows) for rows, _, _ in found) > _OVERLAPS_PER_FRAME:
            _require_no_pile(labels.frame[torch.cat([rows for rows, _, _ in found])], ids)
    label, detection, overlaps = (torch.cat(column, -1) for column in zip(*found, strict=True))
    return label, detection, overlaps, cover


def _overlaps(detections: KittiDetections, labels: KittiLabels, backend: str) -> Iterator[tuple[Tensor, ...]]:
    """Every pair within a frame, in chunks: its label and detection, whether that is a region, and three overlaps."""
    frames, order = detections.frame.sort(stable=True)
    starts, ends = (torch.searchsorted(frames, labels.frame, right=right) for right in (False, True))
    is_region, boxes = labels.label == DONT_CARE, (labels.box, detections.box)
    solids = [as_solids(upright(table.box_3d)) for table in (labels, detections)]
    for label, place in chunked_pairs(starts, ends - starts):
        detection = order.index_select(0, place)
        image = image_overlaps(*boxes, label, detection, is_region, backend=backend)
        in_space = paired_solid_iou(*solids, label, detection, backend=backend)
        yield label, detection, is_region.index_select(0, label), image, *in_space


def _require_no_pile(frames: Tensor, ids: Sequence[object]) -> None:
    """`frames` rises, and has an entry for each pair that overlaps."""
    later = frames[_OVERLAPS_PER_FRAME:]
    if len(piled := later[later == frames[: len(later)]]):
        raise DataError(
            f"Frame {ids[int(piled[0])]} has over {_OVERLAPS_PER_FRAME:,} pairs of a label and a detection that "
            "overlap, which is the limit. Apply NMS or a score threshold first."
        )
