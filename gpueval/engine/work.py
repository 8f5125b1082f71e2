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
    recent = _Collector(empty)
    left = [unit for unit in range(len(costs)) if unit not in done]
    with contextlib.closing(work(_split(left, costs, ranks.count)[ranks.rank])) as pieces:
        for piece in pieces:
            recent.add(piece)
            if journal and journal.is_due():
                tables.append(recent.table())
                journal.write(recent.units, tables[-1])
                recent = _Collector(empty)
            ranks.check()
    tables.append(recent.table())
    if journal and recent.units:
        journal.write(recent.units, tables[-1])
    with session.stopwatch.on_host("gathering"):
        rows = ranks.gather(empty.cat(tables))
        return rows.take(rows.frame.argsort(stable=True))


def _split(units: Sequence[int], costs: Sequence[int], ranks: int) -> list[list[int]]:
    """Give each unit to the rank with the least work so far. Nothing is padded or repeated."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for unit in sorted(units, key=lambda unit: -costs[unit]):
        load, rank = loads[0]
        shares[rank].append(unit)
        heapq.heapreplace(loads, (load + costs[unit], rank))
    return shares


class _Collector(Generic[AnyTable]):
    """Pieces, kept on the device."""

    def __init__(self, empty: AnyTable) -> None:
        self.units: list[int] = []
        self._parts = [empty]
        self._padded: list[tuple[AnyTable, Tensor]] = []

    def add(self, piece: Piece[AnyTable]) -> None:
        self.units += piece.units
        if piece.real is None:
            self._parts.append(piece.rows)
            return
        self._padded.append((piece.rows, piece.real))
        if len(self._padded) * len(piece.rows) > _PADDED_ROWS:
            self._drop_padding()

    def table(self) -> AnyTable:
        self._drop_padding()
        return self._parts[0].cat(self._parts)

    def _drop_padding(self) -> None:
        if self._padded:
            tables, masks = zip(*self._padded, strict=True)
            self._parts.append(tables[0].cat(tables).where(torch.cat(masks)))
            self._padded.clear()
