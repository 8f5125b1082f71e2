"""Splitting units of work, such as frames or sequences, across ranks, and collecting what every rank makes of them."""

import contextlib
import heapq
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Generic

import torch
from torch import Tensor

from gpueval.engine.session import Session
from gpueval.structures.tables import AnyTable

# Dropping padding needs a host read, so it waits until this many rows (about 60 MB) have piled up.
_PADDED_ROWS = 1 << 20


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
    done, tables = journal.recover(empty) if journal else (set(), [])
    left, recent = [unit for unit in range(len(costs)) if unit not in done], list[Piece[AnyTable]]()

    def settle() -> None:
        piece = _joined(empty, recent)
        tables.append(piece.rows)
        recent.clear()
        if journal and piece.units:
            journal.write(piece.units, piece.rows)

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
