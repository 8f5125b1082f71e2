"""Running a pose model over sequences of frames."""

import contextlib
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from gpueval.datasets.images import ImageFiles
from gpueval.datasets.posetrack.outputs import Candidates, from_pose_dicts, mark_broken
from gpueval.engine.finite import FiniteCheck
from gpueval.engine.session import Session
from gpueval.engine.work import Piece, share_work
from gpueval.errors import ModelError
from gpueval.limits import require_at_most
from gpueval.structures.joints import SIGMAS, Skeleton
from gpueval.structures.poses import NO_TRACK
from gpueval.tasks.detection.adapters.base import Detector, Sample, describe, keep_pixels
from gpueval.tasks.pose.adapters.base import PoseAdapter
from gpueval.tasks.pose.linking import link
from gpueval.tasks.pose.options import NEEDS_BOXES, Pose
from gpueval.tasks.pose.people import TopDownRun, require_corners, suppress

_MOST_LINKED = 1000  # poses in a frame, each of which is compared with all of the frame before
_FEWER_POSES = "Pass box_threshold= (--box-threshold)."

# Takes frames of one sequence, in order, and what was loaded of each.
Step = Callable[[list[int], list[Any]], Candidates]


@dataclass(frozen=True)
class PoseRun:
    session: Session
    options: Pose
    paths: Sequence[Path]
    names: Sequence[str]
    sequences: Sequence[list[int]]  # the frames to run of each; none is empty

    def whole_frames(self, adapter: Detector, skeleton: Skeleton) -> Candidates:
        """For a model that finds the people itself. If it has a `reset` method, that starts each sequence."""
        session, timed = self.session, self.session.stopwatch.on_device
        reset, firsts = getattr(adapter.model, "reset", None), {frames[0] for frames in self.sequences}

        def step(frames: list[int], samples: list[Sample]) -> Candidates:
            if frames[0] in firsts and callable(reset):
                reset()
            with timed("preprocessing"):
                inputs = adapter.preprocess([pixels for pixels, _ in samples])
            with session.running_model():
                output = _forward(adapter, inputs)
            with timed("postprocessing"):
                dicts = (adapter.custom_decode or adapter.decode)(output, [size for _, size in samples])
                if not isinstance(dicts, list | tuple) or len(dicts) != len(frames):
                    raise ModelError(
                        f"Expected a list with one {{keypoints, ...}} for each of {len(frames)} images, but got "
                        f"{describe(dicts)}. Pass decode= to convert the model's output. {NEEDS_BOXES}"
                    )
                return from_pose_dicts(dicts, frames, self.names, skeleton, session.device)

        return self._run(ImageFiles(self.paths, keep_pixels), step, self.sequences)

    def top_down(self, run: TopDownRun) -> Candidates:
        """A frame without boxes is not read."""

        def step(frames: list[int], samples: list[Any]) -> Candidates:
            own = run.step(frames, samples)
            points = run.adapter.skeleton.known(mark_broken(own.points))
            return Candidates(own.frame, torch.full_like(own.frame, NO_TRACK), points, own.score, own.box)

        shown = [[frame for frame in frames if run.people_in(frame)] for frames in self.sequences]
        return self._run(run.inputs, step, shown, run.adapter)

    def _run(
        self, inputs: Dataset[Any], step: Step, shown: Sequence[list[int]], adapter: PoseAdapter | None = None
    ) -> Candidates:
        session = self.session
        sequence_of = np.zeros(len(self.paths), np.int64)
        for sequence, frames in enumerate(shown):
            sequence_of[frames] = sequence

        ready: dict[int, Candidates] = {}  # by the last frame of each part
        seen: set[int] = set()
        finite = FiniteCheck(self.names.__getitem__)

        def by_sequence(frames: list[int], samples: list[Any]) -> None:
            """One loader serves all sequences, so a batch is cut where one ends.

            A batch is tried again when memory runs out, and a model that tracks must not see a frame twice then.
            """
            fresh = [row for row, frame in enumerate(frames) if frame not in seen]
            for part in (list(rows) for _, rows in groupby(fresh, lambda row: sequence_of[frames[row]])):
                own = [frames[row] for row in part]
                ready[own[-1]] = people = step(own, [samples[row] for row in part])
                seen.update(own)
                finite.add(people.frame, people.broken())

        def work(share: list[int]) -> Generator[Piece[Candidates], None, None]:
            seen.clear()
            if idle := [sequence for sequence in share if not shown[sequence]]:
                yield Piece(idle, Candidates.empty(session.device))
            order, waiting = [frame for sequence in share for frame in shown[sequence]], []
            batches = session.map_batches(inputs, order, by_sequence)
            with contextlib.closing(batches):
                for last in (last for _ in batches for last in list(ready)):
                    waiting.append(ready.pop(last))
                    if last == shown[sequence := int(sequence_of[last])][-1]:
                        yield Piece([sequence], self._finished(Candidates.cat(waiting), sequence, adapter))
                        waiting = []

        return share_work(session, [len(frames) for frames in shown], Candidates.empty(session.device), work)

    def _finished(self, people: Candidates, sequence: int, adapter: PoseAdapter | None) -> Candidates:
        """Thresholds, suppression and linking, once the model has seen all of a sequence's frames."""
        own, backend = self.options if adapter is None else adapter.options, self.session.backend
        with self.session.stopwatch.on_device("postprocessing"):
            people.require_finite(self.names)
            require_corners(people.frame, people.box, self.names)
            if own.box_threshold is not None:
                people = people.where(people.score >= own.box_threshold)
            if own.oks_threshold is not None:
                people = people.take(suppress(people, own, adapter, SIGMAS, backend)[0])
            if len(people) and (people.track == NO_TRACK).all():
                require_at_most(_MOST_LINKED, people.frame, self.names, "poses to link into tracks", _FEWER_POSES)
                people = replace(people, track=link(people, self.sequences[sequence], self.options, backend))
            return people


def _forward(adapter: Detector, inputs: object) -> object:
    try:
        return adapter.forward(inputs)
    except (TypeError, AttributeError) as error:  # how code that wants a tensor fails on a list
        if adapter.custom_preprocess is None:
            error.__notes__ = [f"gpueval passed a list of RGB float CHW tensors in 0..1. {NEEDS_BOXES}"]
        raise
