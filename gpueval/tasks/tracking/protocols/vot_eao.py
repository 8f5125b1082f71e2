"""VOT's expected overlap for every run length, from running sums and not from a matrix of padded fragments."""

import numpy as np
from numpy.typing import NDArray

from gpueval.structures.scores import Floats

RESTART_DELAY = 5  # a tracker that fails at frame f starts again at f + 5


class Fragments:
    """Runs cut at their restarts. A closed fragment ends at a cut, and counts as zeros from there to `longest`."""

    def __init__(self, overlap: Floats, failed: NDArray[np.bool_], run: NDArray[np.int64], longest: int) -> None:
        self.longest = longest
        run_ends = np.cumsum(np.bincount(run))
        failures = np.flatnonzero(failed)
        # Each cut closes the fragment that holds the row before it. One at a run's very end opens no other.
        cuts = failures[failures + RESTART_DELAY <= run_ends[run[failures]]] + RESTART_DELAY
        opens = np.diff(run, prepend=-1) > 0
        opens[cuts[cuts < len(run)]] = True
        self.starts, self.fragment = np.flatnonzero(opens), np.cumsum(opens) - 1
        self.position = np.arange(len(run)) - self.starts[self.fragment]
        self.closed = np.zeros(len(self.starts), bool)
        self.closed[self.fragment[cuts - 1]] = True
        self.lengths = np.bincount(self.fragment) + self.closed
        self.shared = cuts[cuts < run_ends[run[cuts - 1]]]  # rows that also end the fragment before their own

        self.value = np.nan_to_num(overlap)
        # pysot turns NaN into 0 only in runs that have a failure.
        self.undefined = np.isnan(overlap) & (np.bincount(run, failed) == 0)[run] & (self.position > 0)
        self.in_closed = np.flatnonzero(self.closed[self.fragment] & (self.position > 0))
        self.in_open = np.flatnonzero(~self.closed[self.fragment] & ~self.undefined)
        spoiled = self._sums_after_start(self.undefined.astype(np.float64)) > 0
        self.open_sums = np.where(spoiled, np.nan, self._sums_after_start(self.value))[self.in_open]

    def expected_overlap(self, row_weight: Floats) -> Floats:
        """For the lengths 1 to `longest`."""
        sums, weights = self.totals(row_weight)
        with np.errstate(invalid="ignore"):
            expected = sums / weights
        if row_weight.any():
            if not self.closed.any():  # pysot has 0 where no fragment is left
                expected[self._by_position(self.in_open, np.ones(len(self.in_open))) == 0] = 0
            expected[0] = 1
        return expected

    def totals(self, row_weight: Floats) -> tuple[Floats, Floats]:
        """By length, the fragments' weighted mean overlaps and weights, summed. One weighs the mean of its rows."""
        weight, earlier = np.bincount(self.fragment, row_weight).astype(np.float64), self.fragment[self.shared] - 1
        weight[earlier] += row_weight[self.shared]
        weight /= self.lengths
        by_row = weight[self.fragment]

        gains = self._by_position(self.in_closed, (by_row * self.value)[self.in_closed])
        gains += np.bincount(self.lengths[earlier] - 1, weight[earlier] * self.value[self.shared], self.longest)
        sums = gains.cumsum() + self._by_position(self.in_open, by_row[self.in_open] * self.open_sums)
        weights = weight[self.closed].sum() + self._by_position(self.in_open, by_row[self.in_open])
        return sums / np.arange(self.longest).clip(min=1), weights

    def undefined_rows(self, longest_counted: int) -> NDArray[np.int64]:
        """The rows whose NaN reaches a length that counts."""
        return np.flatnonzero(self.undefined & (self.position < longest_counted))

    def _by_position(self, rows: NDArray[np.int64], values: Floats) -> Floats:
        return np.bincount(self.position[rows], values, self.longest).astype(np.float64)

    def _sums_after_start(self, values: Floats) -> Floats:
        running = values.cumsum()
        return np.asarray(running - running[self.starts][self.fragment])
