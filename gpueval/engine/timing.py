"""Time spent in each stage, without making the host wait for the GPU."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._started = time.perf_counter()
        self._seconds: defaultdict[str, list[float]] = defaultdict(list)
        self._events: list[tuple[str, int, Any, Any]] = []
        self._laps: defaultdict[str, list[int]] = defaultdict(list)  # the lap of each of `_seconds`
        self._lap = 0

    @contextlib.contextmanager
    def on_host(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._add(stage, self._lap, time.perf_counter() - start)

    @contextlib.contextmanager
    def on_device(self, stage: str) -> Iterator[None]:
        """On CUDA, mark the stream with events, which `totals` reads after the run."""
        if self.device.type != "cuda":
            with self.on_host(stage):
                yield
            return
        start = self._mark()
        yield
        self._events.append((stage, self._lap, start, self._mark()))

    def end_lap(self) -> int:
        """Gives the number of the lap that ends, which is its row in `laps`."""
        self._lap += 1
        return self._lap - 1

    def laps(self, stages: Sequence[str]) -> NDArray[np.float64]:
        """[lap, stage]: the seconds of the laps that have ended."""
        seconds = self._read()
        sums = [np.bincount(np.array(self._laps[own], int), seconds.get(own, []), self._lap + 1) for own in stages]
        return np.stack(sums, 1)[:-1].astype(np.float64)

    def totals(self) -> dict[str, float]:
        seconds = {stage: sum(steps) for stage, steps in self._read().items()}
        return seconds | {"total": time.perf_counter() - self._started}

    def steps(self) -> dict[str, dict[str, float]]:
        """How long a single step of each stage took, in seconds."""
        return {
            stage: {"count": len(own), "mean": fmean(own), "p95": float(np.quantile(own, 0.95)), "max": max(own)}
            for stage, own in self._read().items()
        }

    def _read(self) -> dict[str, list[float]]:
        for stage, lap, start, end in self._events:
            end.synchronize()
            self._add(stage, lap, start.elapsed_time(end) / 1000)
        self._events.clear()
        return self._seconds

    def _add(self, stage: str, lap: int, seconds: float) -> None:
        self._seconds[stage].append(seconds)
        self._laps[stage].append(lap)

    def _mark(self) -> object:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.device))
        return event
