"""Which run has which slot at which step, and reading the frames of a step."""

import heapq
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from gpueval.datasets.images import Image, read_rgb

_AHEAD = 4  # steps


class Schedule(Dataset[Any]):
    """Gives each run the slot that is free first. An item is one step's images, each read once."""

    def __init__(
        self, paths: Sequence[Sequence[Path]], share: Sequence[int], slots: int, prepare: Callable[[Image], object]
    ) -> None:
        self.paths, self.prepare = paths, prepare
        self.queues: list[list[tuple[int, int]]] = [[] for _ in range(slots)]  # each slot's first steps and runs
        free = [(0, slot) for slot in range(slots)]
        for unit in share:
            step, slot = free[0]
            self.queues[slot].append((step, unit))
            heapq.heapreplace(free, (step + len(paths[unit]), slot))
        self.steps = max(free)[0]

    def at(self, step: int) -> Iterator[tuple[int, int, int]]:
        """The busy slots, each with its run and its row in that run."""
        for slot, queue in enumerate(self.queues):
            first, unit = queue[bisect_right(queue, (step, len(self.paths))) - 1]
            if step - first < len(self.paths[unit]):
                yield slot, unit, step - first

    def __getitem__(self, step: int) -> dict[str, object]:
        paths = {self.paths[unit][row] for _, unit, row in self.at(step)}
        return {str(path): self.prepare(read_rgb(path)) for path in paths}


class ReadAhead(Dataset[Any]):
    """For steps that are asked for in order, without loader workers. OpenCV lets the tracker run while it decodes."""

    def __init__(self, schedule: Schedule, thread: Executor) -> None:
        self.schedule, self.thread = schedule, thread
        self.pending: dict[int, Future[dict[str, object]]] = {}

    def __getitem__(self, step: int) -> dict[str, object]:
        for later in range(step, min(step + 1 + _AHEAD, self.schedule.steps)):
            if later not in self.pending:
                self.pending[later] = self.thread.submit(self.schedule.__getitem__, later)
        return self.pending.pop(step).result()
