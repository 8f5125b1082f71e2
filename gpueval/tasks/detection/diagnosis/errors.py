"""Sorts a detector's errors into kinds, each with the AP gained by fixing it alone.

The kinds and their repairs are those of TIDE (Bolya et al., ECCV 2020).
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpueval.ops.groups import by_falling_score, chunked_pairs, find_groups, narrowed
from gpueval.ops.resampling import RankedLists
from gpueval.structures.scores import FALSE_POSITIVE, IGNORED, TRUE_POSITIVE

LOCALISATION, WRONG_CLASS, DUPLICATE, BACKGROUND, BOTH, MISSED = KINDS = (
    "poor localisation",
    "wrong class",
    "duplicate",
    "background",
    "wrong class and place",
    "missed",
)
NEAR = 0.1  # at or below this overlap a detection lies on the background
_CPU_PAIRS = 1 << 18


@dataclass(frozen=True)
class Matches:
    """A benchmark's own matching at one threshold. Row order breaks ties between equal scores."""

    frame: Tensor  # of each detection
    label: Tensor
    score: Tensor
    outcome: Tensor
    truth_frame: Tensor  # of each object that counts: leave out the difficult, crowd and ignored ones
    truth_label: Tensor
    finder: Tensor  # the detection that made it a true positive, or their count
    overlap: Callable[[Tensor, Tensor], Tensor]  # of detection rows with object rows, pair by pair
    threshold: Tensor  # float64, for each class
    levels: Tensor | None  # the recalls at which AP is read, or None for the area
    ap_of: Callable[..., Tensor] = field(default=RankedLists.ap, kw_only=True)  # or another reading of the curve
    # In chunks, the rows of all detections and objects that may overlap. By default all those of one frame.
    pairs: Callable[[], Iterable[tuple[Tensor, Tensor]]] | None = field(default=None, kw_only=True)

    @cached_property
    def found(self) -> Tensor:
        return self.finder < len(self.frame)

    @cached_property
    def ranking(self) -> Tensor:
        """The detections' rows, best first."""
        return by_falling_score(self.score)

    @cached_property
    def by_class(self) -> Tensor:
        return self.ranking[narrowed(self.label[self.ranking], len(self.threshold)).argsort(stable=True)]

    def iou(self, rows: Tensor, objects: Tensor) -> Tensor:
        """As the benchmark measures it, where `overlap` is adjusted to tell the kinds of error apart."""
        return self.overlap(rows, objects)

    def average_precision(self, label: Tensor, outcome: Tensor, positives: Tensor) -> Tensor:
        """Each class's AP, if the detections had these labels and outcomes."""
        same = torch.equal(label, self.label)
        order = self.by_class if same else self.ranking[label[self.ranking].argsort(stable=True)]
        return self.ap_of(RankedLists(outcome[order], label[order]), positives[None], self.levels)[0]


def finders(outcome: Tensor, partner: Tensor, objects: int) -> Tensor:
    """`Matches.finder`, from the object that each detection matched."""
    hits = (outcome == TRUE_POSITIVE).nonzero().squeeze(1)
    return hits.new_full((objects,), len(outcome)).index_copy_(0, partner[hits], hits)


@dataclass(frozen=True)
class Nearest:
    overlap: Tensor
    row: Tensor  # -1 where the detection touches no such object


class DetectionErrors:
    def __init__(self, matches: Matches) -> None:
        self.matches = matches
        self.positives = matches.truth_label.bincount(minlength=len(matches.threshold))
        self.own_class, self.other_class = self._nearest()
        self.kind = self._classify()
        aimed = torch.where(self.is_kind(WRONG_CLASS), self.other_class.row, self.own_class.row)
        self.aimed_at = torch.where(self.is_kind(WRONG_CLASS) | self.is_kind(LOCALISATION), aimed, -1)
        # An object that a repairable detection aims at is that detection's error, and not a miss as well.
        explained = pad(matches.found, (0, 1)).index_fill(0, self.aimed_at % (len(matches.found) + 1), True)
        self.missed = ~explained[:-1]

    def is_kind(self, kind: str) -> Tensor:
        return self.kind == KINDS.index(kind)

    def count(self, kind: str) -> int:
        return int((self.missed if kind == MISSED else self.is_kind(kind)).sum())

    @cached_property
    def baseline(self) -> float:
        """The mean AP over the classes that have objects."""
        return float(self._ap(self.matches.label, self.matches.outcome, self.positives)[self.positives > 0].mean())

    def gain(self, kind: str) -> float:
        return float(self.repaired(kind)[self.positives > 0].mean()) - self.baseline

    def repaired(self, kind: str) -> Tensor:
        """Each class's AP without this kind of error."""
        m = self.matches
        if kind == MISSED:
            fewer = self.positives - m.truth_label[self.missed].bincount(minlength=len(self.positives))
            return self._ap(m.label, m.outcome, fewer)
        rescued = self.is_kind(kind) & self._rescuers
        outcome = m.outcome.masked_fill(self.is_kind(kind), IGNORED).masked_fill_(rescued, TRUE_POSITIVE)
        label = torch.where(rescued, pad(m.truth_label, (0, 1))[self.aimed_at], m.label)
        return self._ap(label, outcome, self.positives)

    @cached_property
    def _rescuers(self) -> Tensor:
        """For each object that nothing found, the best-scoring detection aimed at it."""
        m = self.matches
        ranks = torch.empty_like(m.ranking).scatter_(
            0, m.ranking, torch.arange(len(m.ranking), device=m.ranking.device)
        )
        slots = self.aimed_at + 1
        best = ranks.new_full((len(m.found) + 1,), len(ranks)).scatter_reduce_(0, slots, ranks, "amin")
        return (best[slots] == ranks) & pad(~m.found, (1, 0))[slots]

    def _ap(self, label: Tensor, outcome: Tensor, positives: Tensor) -> Tensor:
        ap = self.matches.average_precision(label, outcome, positives)
        return ap.masked_fill_(positives == 0, 1)  # with every miss forgiven, nothing is left to find

    def _nearest(self) -> tuple[Nearest, Nearest]:
        m = self.matches
        frames, order = m.truth_frame.sort(stable=True)
        best = m.score.new_zeros(2 * len(m.frame), dtype=torch.float64)
        choice = torch.full_like(best, len(order), dtype=torch.int64)
        of_frames = chunked_pairs(*find_groups(frames, m.frame), _CPU_PAIRS)
        for rows, objects in m.pairs() if m.pairs else ((rows, order[places]) for rows, places in of_frames):
            near = (overlap := m.overlap(rows, objects)).nonzero().squeeze(1)
            rows, objects, overlap = rows[near], objects[near], overlap[near].double()
            slots = 2 * rows + (m.label[rows] != m.truth_label[objects])
            best.scatter_reduce_(0, slots, overlap, "amax")
            choice.scatter_reduce_(0, slots, torch.where(overlap == best[slots], objects, len(order)), "amin")
        choice = torch.where(best > 0, choice, -1)
        return Nearest(best[0::2], choice[0::2]), Nearest(best[1::2], choice[1::2])

    def _classify(self) -> Tensor:
        """Each detection's place in KINDS, or -1 if it is no false positive. The first test that holds decides."""
        m, own, other = self.matches, self.own_class.overlap, self.other_class.overlap
        needed = m.threshold[m.label]
        tests = [
            (own >= NEAR) & (own <= needed),
            other >= needed,
            own >= needed,
            torch.maximum(own, other) <= NEAR,
            torch.ones_like(own, dtype=torch.bool),
        ]
        return torch.where(m.outcome == FALSE_POSITIVE, torch.stack(tests).to(torch.uint8).argmax(0), -1)
