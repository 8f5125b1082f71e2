"""Time spent in each stage, without making the host wait for the GPU."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._started = time.perf_counter()
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._events: list[tuple[str, Any, Any]] = []

    @contextlib.contextmanager
    def on_host(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._seconds[stage] += time.perf_counter() - start

    @contextlib.contextmanager
    def on_device(self, stage: str) -> Iterator[None]:
        """On CUDA, mark the stream with events, which `totals` reads after the run."""
        if self._device.type != "cuda":
            with self.on_host(stage):
                yield
            return
        start = self._mark()
        yield
        self._events.append((stage, start, self._mark()))

    def totals(self) -> dict[str, float]:
        seconds = self._seconds.copy()
        for stage, start, end in self._events:
            end.synchronize()
            seconds[stage] += start.elapsed_time(end) / 1000
        return {**seconds, "total": time.perf_counter() - self._started}

    def _mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event
