"""Single-object tracking: a start box and a video's frames go in, and a region for each frame comes out."""

import contextlib
import ctypes
import inspect
import os
import random
import zlib
from collections import ChainMap
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from gpueval.datasets.split import pair_frames
from gpueval.datasets.tracking.split import VideoSplit
from gpueval.default_device import unshielded
from gpueval.engine.models import borrowed
from gpueval.engine.session import Session
from gpueval.engine.work import Piece, share_work
from gpueval.errors import ModelError, OptionError
from gpueval.networks.pysot_config import config_of, read_config
from gpueval.structures.scores import Noted
from gpueval.structures.tracks import STAGES, TimedTracks, Tracks
from gpueval.tasks.base import Task
from gpueval.tasks.labels import Classes, refuse_classes
from gpueval.tasks.tracking.adapters.outputs import Wanted, unpacked, with_confidences
from gpueval.tasks.tracking.adapters.siamrpn import SiamRpnTracker
from gpueval.tasks.tracking.adapters.single import SingleTracker, factory_of, family_of, has_methods
from gpueval.tasks.tracking.lockstep import Laps, Lockstep, Run, empty_tracks
from gpueval.tasks.tracking.options import Tracking
from gpueval.tasks.tracking.protocols import TrackingProtocol

_ACCEPTED = (
    "Pass a tracker of pysot (init, track), got10k or OpenCV (init, update) or pytracking (initialize, track), "
    "a batched one (start, step), a SiamRPN network (template, track), or a function without arguments that makes one."
)

Plan = Callable[[object], Noted[list[Run]]]


class TrackingTask(Task[Tracking, TrackingProtocol[Any]]):
    def read(self, split: VideoSplit, given: Any, classes: Classes | None, device: torch.device) -> Noted[Tracks]:
        refuse_classes(classes, "single-object trackers", "sequences")
        if split.is_own_form(given):
            return split.read(given)
        return pair_frames(split, given).then(lambda runs: split.read(list(runs.values())))

    def run(self, split: VideoSplit, model: Any, classes: Classes | None, session: Session) -> Noted[Tracks]:
        refuse_classes(classes, "single-object trackers", "sequences")
        found = run_tracker(session, model, self.options, partial(self.protocol.runs, split), self.protocol.wanted)
        timed = found.value.seconds[~found.value.seconds.isnan()].cpu().numpy()
        return found.adding(frames_per_second=len(timed) / float(timed.sum()))


def run_tracker(session: Session, model: Any, options: Tracking, plan: Plan, wanted: Wanted) -> Noted[Tracks]:
    """All ranks' rows, in the order of the runs that `plan` gives for the tracker."""
    seed, image_type, laps = options.seed, options.image_type, Laps()
    with _random_state_kept(session.device), contextlib.ExitStack() as stack:
        _seed_all(session.device, seed)
        factory = None if _is_tracker(model) else factory_of(model)
        if factory is not None:
            stack.enter_context(torch.inference_mode(False))
            with unshielded():
                model = _made_by(factory)
            stack.enter_context(borrowed(model, session.device))
        tracker = _batched(session, model, options.tracker_config, options.crops, wanted)
        if (family := family_of(model)) is not None:
            tracker = family(model, factory, wanted, session.device, image_type)
        elif image_type is not None:
            raise OptionError("image_type is for a tracker of one target. A batched one always gets RGB tensors.")
        runs = (planned := plan(tracker)).value
        for text in planned.warnings:
            session.warn(text, text)

        def begin(run: Run) -> None:
            # A run's random numbers depend neither on its rank nor on the runs before it.
            if isinstance(tracker, SingleTracker):
                _seed_all(session.device, seed, run.name, run.repetition)
                tracker.renew()

        def work(share: list[int]) -> Generator[Piece[Tracks], None, None]:
            while share:
                lockstep = Lockstep(session, tracker, runs, share, begin, laps, wanted)
                try:
                    with contextlib.closing(lockstep.pieces()) as pieces:
                        for piece in pieces:
                            share = [unit for unit in share if unit not in piece.units]
                            yield piece
                except torch.OutOfMemoryError:  # the unfinished runs start over in fewer slots
                    if not session.halve_batch(lockstep.slots):
                        raise

        _seed_all(session.device, seed, session.ranks.rank)
        rows = with_confidences(share_work(session, list(map(len, runs)), empty_tracks(session.device, wanted), work))
    frames = np.concatenate([run.first_frame + run.step * np.arange(len(run)) for run in runs])
    name = tracker.name if isinstance(tracker, SingleTracker | SiamRpnTracker) else "batched"
    rows = replace(unpacked(rows) if wanted.masks else rows, frame=torch.from_numpy(frames).to(session.device))
    stages = _stage_seconds(session, runs, laps).masked_fill_(rows.seconds.isnan()[:, None], torch.nan)
    facts: dict[str, object] = {"anchors": tracker.grid} if isinstance(tracker, SiamRpnTracker) else {}
    tracks = TimedTracks(**vars(rows), stages=stages, facts=facts)
    return Noted(tracks, details=planned.details | {"adapter": name})


def _stage_seconds(session: Session, runs: Sequence[Run], laps: Laps) -> torch.Tensor:
    """Each row's share of its step. NaN for the runs that an earlier job finished."""
    seconds = session.stopwatch.laps(STAGES)
    own = {unit: seconds[rows[:, 0]] / rows[:, 1:].clip(min=1) for unit, rows in laps.items()}
    known = ChainMap(*session.ranks.exchange(own))
    parts = [known.get(unit, np.full((len(run), len(STAGES)), np.nan)) for unit, run in enumerate(runs)]
    return torch.from_numpy(np.concatenate(parts)).to(session.device, torch.float32)


def _stage(session: Session, name: str) -> contextlib.AbstractContextManager[None]:
    return session.running_model() if name == "model" else session.stopwatch.on_device(name)


def _is_tracker(model: object) -> bool:
    return bool(family_of(model)) or has_methods(model, "start", "step") or has_methods(model, "template", "track")


def _made_by(factory: Any) -> object:
    refusal = ModelError(f"Cannot track with {factory!r:.100}. {_ACCEPTED}")
    if isinstance(factory, torch.nn.Module):
        raise refusal
    try:
        with contextlib.suppress(ValueError):  # OpenCV's functions have no signature
            inspect.signature(factory).bind()
    except TypeError:
        raise refusal from None
    if not _is_tracker(tracker := factory()):
        raise ModelError(f"The function made {tracker!r:.100}, which is no tracker. {_ACCEPTED}")
    return tracker


def _batched(session: Session, model: Any, config: Any, crops: str | None, wanted: Wanted) -> object:
    """A tracker around a SiamRPN network. A whole tracker stays as it is."""
    if family_of(model) is None and not has_methods(model, "start", "step"):
        settings = config_of(model) if config is None else read_config(config)
        if settings is None:
            raise ModelError("A SiamRPN network needs its anchors and settings. Pass tracker_config='config.yaml'.")
        return SiamRpnTracker(
            model,
            settings,
            crops or "device",
            session.device,
            session.backend,
            partial(_stage, session),
            wanted.confidence,
        )
    if config is not None or crops is not None:
        raise OptionError("tracker_config and crops are for a SiamRPN network, but this is a whole tracker.")
    return model


@contextlib.contextmanager
def _random_state_kept(device: torch.device) -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _seed_all(device: torch.device, *identity: object) -> None:
    import cv2

    seed = zlib.crc32(" ".join(map(str, identity)).encode()) >> 1
    random.seed(seed)
    np.random.seed(seed)
    cv2.setRNGSeed(seed)
    if os.name == "posix":
        ctypes.CDLL(None).srand(seed)  # OpenCV's MIL tracker draws from the C library
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
