"""Stepping several runs of a tracker together, with VOT's restarts.

A run takes one step for each of its frames, whether it is tracking or waiting for a restart. Which frame a slot
needs at which step is therefore known in advance, and a DataLoader can fetch ahead.
"""

import contextlib
import inspect
import time
from bisect import bisect_right
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpueval.datasets.predictions import send
from gpueval.datasets.tracking.regions import decode_masks, mask_codes
from gpueval.engine.finite import FiniteCheck
from gpueval.engine.session import Session
from gpueval.engine.work import Piece
from gpueval.errors import GpuevalError
from gpueval.ops.pixel_iou import box_corners, pixel_overlap
from gpueval.structures.scores import Array
from gpueval.structures.tracks import BOX, FAILED, FIRST_POINT, MASK, POLYGON, SKIPPED, STARTED, Tracks
from gpueval.tasks.tracking.adapters.outputs import NO_CONFIDENCE, Wanted, packed, read_step
from gpueval.tasks.tracking.adapters.siamrpn import SiamRpnTracker
from gpueval.tasks.tracking.adapters.single import SingleTracker
from gpueval.tasks.tracking.protocols.vot_eao import RESTART_DELAY
from gpueval.tasks.tracking.schedule import ReadAhead, Schedule


@dataclass(frozen=True)
class Run:
    name: str
    repetition: int
    first_frame: int  # among all frames of the data set
    paths: Sequence[Path]
    start_boxes: NDArray[np.float64]  # for the first frame, and with `truth` for every other
    truth: NDArray[np.float64] | None = None  # polygons: a tracker that misses one is restarted
    step: int = 1  # -1 for a run that goes backward
    start_mask: Callable[[int, int], Array] | None = None  # from the frame's width and height

    def __len__(self) -> int:
        return len(self.paths)


Begin = Callable[[Run], None]
Laps = dict[int, NDArray[np.int64]]  # by run, [rows, 2]: the stopwatch's lap, and how many runs shared it


def empty_tracks(device: torch.device, wanted: Wanted) -> Tracks:
    whole = torch.zeros(0, dtype=torch.int64, device=device)
    columns = whole, whole.to(torch.int8), whole.double().view(0, POLYGON), whole, whole.double()
    return Tracks(*columns, confidence=whole.double() if wanted.confidence else None)


class _Progress:
    """What is known of one run so far. Its regions stay on the device."""

    def __init__(self, run: Run, device: torch.device) -> None:
        self.run, self.next_start = run, 0
        self.kind, self.seconds = np.full(len(run), SKIPPED, np.int8), np.full(len(run), np.nan)
        self.laps = np.zeros((len(run), 2), np.int64)
        self.region = torch.full((len(run), POLYGON), torch.nan, dtype=torch.float64, device=device)
        self.confidence = self.region[:, 0].clone()
        self.points: list[Array] = []  # of its masks, on the host
        self.point_count = 0


@dataclass(frozen=True)
class _Seat:
    """One slot at one step."""

    slot: int
    unit: int
    progress: _Progress
    row: int


class Lockstep:
    def __init__(
        self,
        session: Session,
        tracker: Any,
        runs: Sequence[Run],
        share: list[int],
        begin: Begin,
        laps: Laps,
        wanted: Wanted,
    ) -> None:
        """Each run that ends is added to `laps`."""
        self.session, self.tracker, self.runs, self.begin, self.laps = session, tracker, runs, begin, laps
        self.wanted = wanted
        self.timed = contextlib.nullcontext if isinstance(tracker, SiamRpnTracker) else session.running_model
        self.single = isinstance(tracker, SingleTracker)
        self.device = torch.device("cpu") if self.single else session.device
        self.slots = 1 if self.single else min(session.batch_size, len(share))
        self.backend = session.backend if self.device == session.device else "torch"
        prepare = tracker.prepare if self.single else torch.from_numpy
        self.schedule = Schedule([run.paths for run in runs], share, self.slots, prepare)
        self.frames = sum(len(runs[unit]) for unit in share)
        self.first_rows = list(accumulate(map(len, runs), initial=0))
        self.restarts = runs[0].truth is not None
        self.open: dict[int, _Progress] = {}
        self.unjudged: list[tuple[list[_Seat], Tensor, list[tuple[int, int]]]] = []
        self.finite = FiniteCheck(self._name_of)
        self.lost_at_once = torch.zeros(1, dtype=torch.bool, device=self.device)  # after the latest start

    def pieces(self) -> Generator[Piece[Tracks], None, None]:
        """Each run's rows as it ends. Their `frame` is the row's place among those of all runs."""
        steps = range(self.schedule.steps)
        # On the CPU there are no loader workers unless asked for, but a tracker of one target leaves cores idle.
        thread, by_default = (
            ThreadPoolExecutor(1),
            self.session.num_workers is None and self.session.device.type == "cpu",
        )
        source = ReadAhead(self.schedule, thread) if self.single and by_default else self.schedule
        loading = replace(self.session, batch_size=1, progress=False).batches(source, steps)
        # A failure matters only when its restart is due, so the device is asked just once in that many steps.
        patience = 1 if self.single else RESTART_DELAY
        ended: list[int] = []
        with thread, contextlib.closing(loading), self.session.progress_bar(self.frames) as bar:
            clock = time.perf_counter()
            self.session.stopwatch.end_lap()
            for [step], [images] in loading:
                seats = [self._seat(*place) for place in self.schedule.at(step)]
                if self.single:
                    clock = time.perf_counter()
                busy = self._step(seats, images)
                # Device work is queued, so for a batch only the time from step to step is true.
                previous, clock = clock, time.perf_counter()
                if judging := (step + 1) % patience == 0 or step == steps[-1]:
                    self._judge()
                lap = self.session.stopwatch.end_lap()
                for seat in busy:
                    seat.progress.seconds[seat.row] = (clock - previous) / len(busy)
                    seat.progress.laps[seat.row] = lap, len(busy)
                ended += [seat.unit for seat in seats if seat.row == len(seat.progress.run) - 1]
                if judging:
                    yield from map(self._piece, ended)
                    ended.clear()
                bar.update(len(seats))
        self.finite.finish()

    def _seat(self, slot: int, unit: int, row: int) -> _Seat:
        if row == 0:
            self.open[unit] = _Progress(self.runs[unit], self.device)
            self.begin(self.runs[unit])
        return _Seat(slot, unit, self.open[unit], row)

    def _step(self, seats: list[_Seat], images: dict[str, Any]) -> list[_Seat]:
        def frames_of(group: list[_Seat]) -> list[Any]:
            return [images[str(seat.progress.run.paths[seat.row])] for seat in group]

        starting = [seat for seat in seats if seat.row == seat.progress.next_start]
        # A batch keeps its failed slots until they restart, so what it is asked does not depend on when that was seen.
        moving = [s for s in seats if s.row != s.progress.next_start]
        moving = [s for s in moving if s.row > s.progress.next_start or not self.single]
        if starting:
            boxes = self._to_device(np.stack([seat.progress.run.start_boxes[seat.row] for seat in starting]))
            self._record(starting, boxes, STARTED if self.wanted.polygons else BOX)
            more = self._start_masks(starting, frames := frames_of(starting))
            with _naming(starting), self.timed():
                self.tracker.start([seat.slot for seat in starting], frames, boxes, **more)
        if moving:
            sizes = list(map(_size, frames := frames_of(moving)))
            with _naming(moving):
                with self.timed():
                    output = self.tracker.step([seat.slot for seat in moving], frames)
                regions, scores, masks = read_step(output, sizes, self.wanted, self.device)
            if masks is None:
                self._record(moving, regions, regions.shape[1])
            else:
                self._record_masks(moving, masks)
            self._expect_finite(moving, regions)
            if self.wanted.confidence:
                scores = torch.full_like(regions[:, 0], NO_CONFIDENCE) if scores is None else scores
                torch._foreach_copy_([seat.progress.confidence[seat.row] for seat in moving], scores.unbind())
            if self.restarts:
                self.unjudged.append((moving, box_corners(regions) if regions.shape[1] == BOX else regions, sizes))
        return starting + moving

    def _start_masks(self, seats: list[_Seat], frames: list[Any]) -> dict[str, object]:
        """For a tracker whose `start` takes them. None where the ground truth is no mask."""
        if not self.wanted.masks or "masks" not in inspect.signature(self.tracker.start).parameters:
            return {}
        pairs = zip((seat.progress.run.start_mask for seat in seats), frames, strict=True)
        return {"masks": [None if draw is None else self._to_device(draw(*_size(frame))) for draw, frame in pairs]}

    def _record_masks(self, seats: list[_Seat], masks: list[Tensor]) -> None:
        with self.session.stopwatch.on_device("postprocessing"):
            found = decode_masks(mask_codes(masks, self.backend), lambda row: _where(seats[row : row + 1]))
        assert found.points is not None
        parts = np.split(found.points, found.region[1:, FIRST_POINT].astype(int))
        for region, points, progress in zip(found.region, parts, (seat.progress for seat in seats), strict=True):
            region[FIRST_POINT] = progress.point_count
            progress.points.append(points)
            progress.point_count += len(points)
        self._record(seats, self._to_device(found.region), MASK)

    def _expect_finite(self, seats: list[_Seat], regions: Tensor) -> None:
        """A tracker may mean NaN for a lost target, but not right after each of two starts. A network never does."""
        if self.single and self.tracker.reports_loss:
            return
        if isinstance(self.tracker, SiamRpnTracker):
            broken = ~regions.sum(1).isfinite()
        elif fresh := [row for row, seat in enumerate(seats) if seat.row == seat.progress.next_start + 1]:
            seats, lost = [seats[row] for row in fresh], ~regions[self._to_device(np.array(fresh))].sum(1).isfinite()
            broken, self.lost_at_once = lost & torch.cat([self.lost_at_once, lost[:-1]]), lost[-1:]
        else:
            self.finite.advance()
            return
        self.finite.add(self._to_device(np.array([self.first_rows[seat.unit] + seat.row for seat in seats])), broken)

    def _name_of(self, row: int) -> str:
        unit = bisect_right(self.first_rows, row) - 1
        return f"{self.runs[unit].paths[row - self.first_rows[unit]].name} of {self.runs[unit].name}"

    def _record(self, seats: list[_Seat], regions: Tensor, kind: int) -> None:
        places = [seat.progress.region[seat.row, : regions.shape[1]] for seat in seats]
        torch._foreach_copy_(places, regions.unbind())  # one launch for all slots
        for seat in seats:
            seat.progress.kind[seat.row] = kind

    def _judge(self) -> None:
        """Test the steps since the last call for failures, with one host read."""
        if not self.unjudged:
            return
        seats = [seat for group, _, _ in self.unjudged for seat in group]
        with self.session.stopwatch.on_device("postprocessing"):
            truth = np.array([own[seat.row] for seat in seats if (own := seat.progress.run.truth) is not None])
            sizes = np.array([size for _, _, own in self.unjudged for size in own])
            found = torch.cat([polygons for _, polygons, _ in self.unjudged])
            hits = (pixel_overlap(found, self._to_device(truth), self._to_device(sizes), self.backend) > 0).tolist()
        for seat, hit in zip(seats, hits, strict=True):
            progress = seat.progress
            if seat.row < progress.next_start:
                progress.kind[seat.row] = SKIPPED
            elif not hit:
                progress.kind[seat.row], progress.next_start = FAILED, seat.row + RESTART_DELAY
        self.unjudged.clear()

    def _piece(self, unit: int) -> Piece[Tracks]:
        progress = self.open.pop(unit)
        progress.seconds[progress.kind == SKIPPED], self.laps[unit] = np.nan, progress.laps
        rows = torch.arange(self.first_rows[unit], self.first_rows[unit + 1], device=self.device)
        kind, seconds = self._to_device(progress.kind), self._to_device(progress.seconds)
        region = progress.region.masked_fill_((kind < BOX)[:, None], torch.nan)
        confidence = progress.confidence if self.wanted.confidence else None
        tracks = Tracks(rows, kind, region, torch.full_like(rows, unit), seconds, confidence=confidence)
        return Piece([unit], packed(tracks, progress.points).to(self.session.device))

    def _to_device(self, values: Array) -> Tensor:
        return send(torch.from_numpy(values), self.device)


def _size(frame: Any) -> tuple[int, int]:
    return (frame.shape[1], frame.shape[0]) if hasattr(frame, "shape") else (frame.width, frame.height)


def _where(seats: list[_Seat]) -> str:
    places = [f"{seat.progress.run.name}, {seat.progress.run.paths[seat.row].name}" for seat in seats]
    return places[0] + (f" and {len(places) - 1} more" if len(places) > 1 else "")


@contextlib.contextmanager
def _naming(seats: list[_Seat]) -> Iterator[None]:
    """Say at which frame a tracker failed."""
    try:
        yield
    except GpuevalError as error:
        raise type(error)(f"{_where(seats)}: {error}") from error.__cause__
    except Exception as error:
        error.__notes__ = [*getattr(error, "__notes__", []), f"The tracker was at {_where(seats)}."]
        raise
