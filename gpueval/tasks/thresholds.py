"""Precision and recall at one score threshold, and whether the scores are probabilities."""

from collections.abc import Sequence
from dataclasses import dataclass
from decimal import ROUND_FLOOR, Context, Decimal
from functools import cached_property

import numpy as np

from gpueval.report.content import Chart, Plot, Section, Series, Sheet
from gpueval.structures.scores import Array, ratio

_BINS = 10
_NOTABLE_GAP, _ENOUGH = 0.15, 50  # between a bin's score and its precision, and its predictions


@dataclass(frozen=True)
class OperatingPoints:
    """Of the predictions that are true or false. A threshold keeps the scores from it up."""

    label: Array
    score: Array
    hit: Array  # bool
    positives: Array  # how many each label has to find
    names: Sequence[str]
    heading: str = "class"

    @cached_property
    def best(self) -> float:
        """The highest threshold with the best F1 over all labels together. Without any hit, one that keeps all."""
        if not self.hit.any():
            return float(self.score.min()) if len(self.score) else 0.0
        rising, hits = np.sort(self.score), np.sort(self.score[self.hit])
        kept, found = (len(own) - np.searchsorted(own, hits[::-1]) for own in (rising, hits))
        return float(hits[::-1][np.argmax(found / (kept + self.positives.sum()))])

    @cached_property
    def best_text(self) -> str:
        """`best` in the fewest digits, from three on, that keep the same predictions."""
        below, exact = self.score[self.score < self.best].max(initial=-np.inf), Decimal(repr(self.best))
        shorter = (float(Context(digits, ROUND_FLOOR).plus(exact)) for digits in range(3, 17))
        return repr(next((own for own in shorter if self.compared(own) > below), self.best))

    def compared(self, threshold: float | None) -> float:
        """What the scores are compared with. One of 0.9 in float32 lies below 0.9, but is meant to reach it."""
        if threshold is None:
            return self.best
        rounded = float(np.float32(np.clip(threshold, -1e38, 1e38)))
        return rounded if rounded < threshold and (self.score == rounded).any() else threshold

    def at(self, threshold: float | None) -> Sheet:
        kept, threshold = self.score >= self.compared(threshold), self.best if threshold is None else threshold
        counts = [np.bincount(self.label[kept & own], minlength=len(self.names)) for own in (self.hit, ~self.hit)]
        tp, fp, wanted = (np.append(own, own.sum()) for own in (*counts, self.positives))
        rates = {"precision": ratio(tp, tp + fp), "recall": ratio(tp, wanted), "f1": ratio(2 * tp, tp + fp + wanted)}
        tallies = {"tp": tp, "fp": fp, "fn": wanted - tp, "score": np.full(len(tp), threshold)}
        return Sheet.of("operating point", {self.heading: [*self.names, "all"], **rates, **tallies})

    def section(self, matched_at: str, *more: Sheet) -> Section:
        sheet = self.at(None)
        precision, recall, f1 = sheet.rows[-1][1:4]
        finding = (
            f"The best score threshold is {self.best_text}: F1 is {f1:.2f} there, with precision {precision:.2f} and "
            f"recall {recall:.2f}, {matched_at}."
        )
        return Section("Best score thresholds", [finding] * bool(self.hit.any()), [sheet, *more])

    def calibration(self) -> Section:
        """The expected calibration error is the gap between score and precision, averaged over the predictions."""
        title = "Calibration"
        if not len(self.score) or self.score.min() < 0 or self.score.max() > 1:
            return Section(title)
        edges = np.arange(_BINS + 1) / _BINS
        bins = np.searchsorted(edges[1:-1], self.score, "right")
        count, scores, hits = (np.bincount(bins, own, _BINS) for own in (None, self.score, self.hit))
        error, used = float(np.abs(scores - hits).sum() / len(bins)), np.flatnonzero(count)
        count, mean, precision = count[used], scores[used] / count[used], hits[used] / count[used]
        names = [f"{edges[place]:.1f} to {edges[place + 1]:.1f}" for place in used]
        columns = {"predictions": count, "mean score": mean, "precision": precision}
        gaps = np.abs(mean - precision) * (count >= _ENOUGH)
        worst = int(gaps.argmax())
        finding = (
            f"The scores are too {'high' if mean[worst] > precision[worst] else 'low'} to be read as probabilities: "
            f"of those from {names[worst]}, {precision[worst]:.0%} are right."
        )
        chart = Chart(f"calibration error {error:.3f}", [Series("", mean, precision)], diagonal=True)
        return Section(
            title,
            [finding] * bool(gaps[worst] >= _NOTABLE_GAP),
            [
                Sheet.of("reliability", {"score": names, **columns}),
                Sheet("calibration", ["measure", "value"], [("expected calibration error", error)]),
            ],
            [Plot("Reliability", "mean score", "precision", [chart], (0, 1), (0, 1))],
        )
