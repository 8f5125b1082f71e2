"""Splitting units of work, such as frames or sequences, across ranks, and collecting what every rank makes of them."""

import contextlib
import heapq
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Generic

import torch
from torch import Tensor

from gpueval.engine.agreement import reproduces
from gpueval.engine.journal import Part
from gpueval.engine.session import Session
from gpueval.errors import RankError
from gpueval.structures.tables import AnyTable

# Dropping padding needs a host read, so it waits until this many rows (about 60 MB) have piled up.
_PADDED_ROWS = 1 << 20
_MOST_TRIES = 4  # to find frames on which the model gives anything to compare


@dataclass(frozen=True)
class Piece(Generic[AnyTable]):
    """All the rows of some finished units."""

    units: Sequence[int]
    rows: AnyTable
    real: Tensor | None = None  # a mask, if some rows are padding


def share_work(
    session: Session,
    costs: Sequence[int],
    empty: AnyTable,
    work: Callable[[list[int]], Generator[Piece[AnyTable], None, None]],
) -> AnyTable:
    """Every rank's rows in `frame` order, from running `work` on this rank's units, the costliest first.

    No two units may give rows of the same frame, so that the order does not depend on who did what.
    `empty` has the columns' types and row shapes, which must be the same on every rank.
    """
    journal, ranks = session.journal, session.ranks
    done, parts = journal.recover(empty) if journal else (set(), [])
    left, recent = [unit for unit in range(len(costs)) if unit not in done], list[Piece[AnyTable]]()
    tables, run = [part.rows for part in parts], partial(_run_once, session, empty, work)
    if journal and parts:
        part = min(parts, key=lambda part: (not len(part.rows), sum(costs[unit] for unit in part.units)))
        # A model that pads a batch to one size gives its old output only in its old batches.
        runs = [partial(run, part.units, size) for size in dict.fromkeys([session.batch_size, part.batch_size])]
        if not any(reproduces(part.rows, again(), again, part.rounded or session.rounds) for again in runs):
            raise journal.refusal(["model, or other steps around it"])
    if ranks.count > 1:
        recent, left = _compare_ranks(session, left, costs, run)

    def settle() -> None:
        piece = _joined(empty, recent)
        tables.append(piece.rows)
        recent.clear()
        if journal and piece.units:
            journal.write(Part(list(piece.units), piece.rows, session.batch_size, session.rounds))

    if recent:
        settle()
    with contextlib.closing(work(_split(left, costs, ranks.count)[ranks.rank])) as pieces:
        for piece in pieces:
            recent.append(piece)
            piled_up = piece.real is not None and len(recent) * len(piece.rows) > _PADDED_ROWS
            if piled_up or (journal and journal.is_due()):
                settle()
            ranks.check()
    settle()
    with session.stopwatch.on_host("gathering"):
        return ranks.gather(empty.cat(tables)).by_frame()


def _run_once(
    session: Session,
    empty: AnyTable,
    work: Callable[[list[int]], Generator[Piece[AnyTable], None, None]],
    units: list[int],
    batch_size: int,
) -> AnyTable:
    """A few units, which are not worth starting loader workers for."""
    usual = session.num_workers, session.progress, session.batch_size
    session.num_workers, session.progress, session.batch_size = 0, False, batch_size
    try:
        with contextlib.closing(work(units)) as pieces:
            return _joined(empty, list(pieces)).rows
    finally:
        session.num_workers, session.progress, session.batch_size = usual


def _compare_ranks(
    session: Session, units: list[int], costs: Sequence[int], run: Callable[[list[int], int], AnyTable]
) -> tuple[list[Piece[AnyTable]], list[int]]:
    """Every rank runs the same few units, and must get rank 0's output. Gives that output, and the other units."""
    ranks, left, pieces = session.ranks, sorted(units, key=costs.__getitem__), []
    batch_sizes, rounds = zip(*ranks.exchange((session.batch_size, session.rounds)), strict=True)
    budget = min(*batch_sizes, sum(costs[unit] for unit in units) // (8 * ranks.count))
    for _ in range(_MOST_TRIES):
        count = max(1, sum(total <= budget for total in accumulate(costs[unit] for unit in left)))
        if not (chosen := left[:count]):
            break
        again = partial(run, chosen, min(batch_sizes))
        rows, left = again(), left[count:]
        first = ranks.gather(rows if ranks.rank == 0 else rows.take(rows.frame[:0]))
        verdicts = ranks.exchange(ranks.rank == 0 or reproduces(first, rows, again, any(rounds)))
        if not all(verdicts):
            raise RankError(
                f"The ranks run different models: on the same frames, rank {verdicts.index(False)} gives other outputs "
                "than rank 0. Load the same weights on every rank, or pass distributed=False to score each apart."
            )
        pieces += [Piece(chosen, rows)] * (ranks.rank == 0)
        if len(first):
            break
    return pieces, sorted(left)


def _split(units: Sequence[int], costs: Sequence[int], ranks: int) -> list[list[int]]:
    """Give each unit to the rank with the least work so far. Nothing is padded or repeated."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for unit in sorted(units, key=lambda unit: -costs[unit]):
        load, rank = loads[0]
        shares[rank].append(unit)
        heapq.heapreplace(loads, (load + costs[unit], rank))
    return shares


def _joined(empty: AnyTable, pieces: Sequence[Piece[AnyTable]]) -> Piece[AnyTable]:
    """As one piece without padding, for at most one host read."""
    rows = empty.cat([empty, *(piece.rows for piece in pieces)])
    if any(piece.real is not None for piece in pieces):
        real = (torch.ones_like(p.rows.frame, dtype=torch.bool) if p.real is None else p.real for p in pieces)
        rows = rows.where(torch.cat(list(real)))
    return Piece([unit for piece in pieces for unit in piece.units], rows)
