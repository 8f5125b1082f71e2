"""Timing two things in turn, so that both meet the same machine."""

import contextlib
import ctypes
import gc
import importlib
import io
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

from benchmarks.cases import Absent

Work = Callable[[], Any]

_MOST_ROUNDS = 9
_SECONDS_FOR_EACH = 3.0  # a slow peer gets fewer rounds, down to its cold run alone


@dataclass(frozen=True)
class Timing:
    cold: float
    warm: list[float]

    @property
    def seconds(self) -> float:
        return median(self.warm or [self.cold])

    def __str__(self) -> str:
        if not self.warm:
            return f"{_duration(self.cold)} (one run)"
        low, high = np.quantile(self.warm, [0.25, 0.75])
        return f"{_duration(self.seconds)} ±{(high - low) / 2 / self.seconds:.0%} (cold {_duration(self.cold)})"


@dataclass(frozen=True)
class Row:
    work: str
    ours: str
    against: str
    theirs: str
    value: float
    unit: str
    aim: float | None
    met: bool | None


@dataclass
class Bench:
    """What a family's module measures with. `aim` is left out where the project has none on this device."""

    device: torch.device
    rows: list[Row] = field(default_factory=list)
    tables: list[list[list[str]]] = field(default_factory=list)  # of other kinds, each with its heading first
    skipped: list[str] = field(default_factory=list)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def time(
        self, works: Mapping[str, Work], agree: float | None = None, each: float = _SECONDS_FOR_EACH
    ) -> dict[str, Timing]:
        """Time the works in turn. With `agree`, each must first return the first one's numbers within it."""
        cold = {name: self._once(work) for name, work in works.items()}
        if agree is not None:
            first, *others = (output for _, output in cold.values())
            for name, output in zip(list(works)[1:], others, strict=True):
                np.testing.assert_allclose(_numbers(output), _numbers(first), rtol=0, atol=agree, err_msg=name)
        timings = {name: Timing(seconds, []) for name, (seconds, _) in cold.items()}
        del cold
        for _ in range(_MOST_ROUNDS):
            for name, timing in timings.items():
                if sum(timing.warm) + min([timing.cold, *timing.warm]) <= each:
                    timing.warm.append(self._once(works[name])[0])
        return timings

    def speedup(self, work: str, ours: Timing, against: str, theirs: Timing, aim: float | None = None) -> None:
        self.add(work, str(ours), against, str(theirs), theirs.seconds / ours.seconds, "times as fast", aim, least=True)

    def cost(self, work: str, ours: Timing, against: str, theirs: Timing, aim: float | None = None) -> None:
        self.add(work, str(ours), against, str(theirs), ours.seconds / theirs.seconds, "times the time", aim)

    def race(
        self, work: str, ours: Work, peers: Mapping[str, Work], agree: float | None, aim: float | None = None
    ) -> None:
        """One speed-up row for each peer. The aim is against the first."""
        timings = self.time({"gpueval": ours, **peers}, agree)
        for place, name in enumerate(peers):
            self.speedup(work, timings["gpueval"], name, timings[name], None if place else aim)

    def scaling(self, work: str, usual: Work, tenfold: Work) -> None:
        small, large = self.time({"usual": usual, "tenfold": tenfold}, each=6).values()
        self.cost(f"{work}, ten times the size", large, "the usual size", small, aim=12)
        less, more = self.peak_bytes(usual), self.peak_bytes(tenfold)
        sizes = [f"{peak / 1e6:,.0f} MB" for peak in (more, less)]
        self.add(
            f"{work}, ten times the size", sizes[0], "the usual size", sizes[1], more / less, "times the memory", 12
        )

    def checks(self, work: str, score: Work) -> None:
        """The checks against the rest of the same calls, since two sets of calls differ by more than that."""
        spent = []
        for _ in range(_MOST_ROUNDS + 1):
            seconds, result = self._once(score)
            spent.append((result.timings["checking"], seconds - result.timings["checking"]))
        ours, rest = (Timing(cold, warm) for cold, *warm in zip(*spent, strict=True))
        share = 100 * ours.seconds / rest.seconds
        self.add(f"The checks for mistakes, {work}", str(ours), "the rest, from files", str(rest), share, "% added", 5)

    def memory(self, work: str, ours: Work, aim_gb: float | None = None) -> None:
        self.add(work, "", "", "", self.peak_bytes(ours) / 1e9, "GB added", aim_gb)

    def add(
        self,
        work: str,
        ours: str,
        against: str,
        theirs: str,
        value: float,
        unit: str,
        aim: float | None = None,
        least: bool = False,
    ) -> None:
        met = None if aim is None else bool(value >= aim if least else value <= aim)
        self.rows.append(Row(work, ours, against, theirs, value, unit, aim, met))

    def peer(self, module: str, checkout: str = "") -> Any:
        """An optional peer's module, or None after noting its absence. A `checkout` lies in $GPUEVAL_TOOLKITS."""
        if checkout and (folder := os.environ.get("GPUEVAL_TOOLKITS")):
            sys.path.append(str(Path(folder, checkout)))
        try:
            return importlib.import_module(module)
        except ImportError as error:
            self.skipped.append(f"{module}: {error}")
            return None

    def peak_bytes(self, work: Work) -> int:
        """The most memory that the work adds on the device."""
        gc.collect()
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats(self.device)
            before = torch.cuda.memory_allocated(self.device)
            work()
            return torch.cuda.max_memory_allocated(self.device) - before
        reset = Path("/proc/self/clear_refs")
        if not reset.exists():
            raise Absent("measuring memory on a CPU needs Linux")
        ctypes.CDLL(None).malloc_trim(0)  # or freed memory would be reused without showing
        reset.write_text("5")
        before = _resident_peak()
        work()
        return max(_resident_peak() - before, 1)

    def _once(self, work: Work) -> tuple[float, Any]:
        self._settle()
        start = time.perf_counter()
        output = work()
        self._settle()
        return time.perf_counter() - start, output

    def _settle(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize(self.device)


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """In which what a peer prints is dropped."""
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        yield Path(folder)


def _resident_peak() -> int:
    return int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * 1024


def _numbers(output: Any) -> Any:
    return output.cpu().numpy() if isinstance(output, torch.Tensor) else np.asarray(output)


def _duration(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"
