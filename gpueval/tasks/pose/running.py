"""Running a pose model over sequences of frames."""

import contextlib
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gpueval.datasets.images import ImageFiles
from gpueval.datasets.posetrack.outputs import Candidates, from_pose_dicts, mark_broken
from gpueval.engine.finite import FiniteCheck
from gpueval.engine.session import Session
from gpueval.engine.work import Piece, share_work
from gpueval.errors import ModelError
from gpueval.limits import require_at_most
from gpueval.ops.groups import group_offsets
from gpueval.ops.oks import oks_nms, pose_scores
from gpueval.structures.joints import SIGMAS, Skeleton
from gpueval.structures.poses import NO_TRACK
from gpueval.structures.tables import Detections
from gpueval.tasks.detection.adapters.base import Detector, Sample, describe, keep_pixels
from gpueval.tasks.pose.adapters.top_down import TopDown
from gpueval.tasks.pose.linking import box_areas, link
from gpueval.tasks.pose.options import Pose

_CROPS_PER_FRAME = 8  # a top-down forward pass takes up to this many times the batch size
_MOST_LINKED = 1000  # poses in a frame, each of which is compared with all of the frame before
_FEWER_POSES = "Pass box_threshold= (--box-threshold)."
_NEEDS_BOXES = "A heatmap network needs boxes: pass detector= (--detector) or person_boxes= (--person-boxes)."

# Takes frames of one sequence, in order, and their pixels.
Step = Callable[[list[int], list[Sample]], Candidates]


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
                        f"{describe(dicts)}. Pass decode= to convert the model's output. {_NEEDS_BOXES}"
                    )
                return from_pose_dicts(dicts, frames, self.names, skeleton, session.device)

        return self._run(step, self.sequences)

    def top_down(self, network: TopDown, boxes: Detections) -> Candidates:
        """For a heatmap network. `boxes` are sorted by frame; a frame without any is not read."""
        session, timed = self.session, self.session.stopwatch.on_device
        offsets: list[int] = group_offsets(boxes.frame, len(self.paths)).tolist()
        windows = network.windows(boxes.box)

        def points_of(rows: range, frames: list[int], samples: list[Sample]) -> Tensor:
            with timed("preprocessing"):
                counts = [len(range(max(offsets[f], rows.start), min(offsets[f + 1], rows.stop))) for f in frames]
                crops = network.crop([pixels for pixels, _ in samples], counts, windows[rows.start : rows.stop])
                inputs = network.prepare(crops)
            with session.running_model():
                heatmaps = network.forward(inputs, len(rows))
            with timed("postprocessing"):
                return network.skeleton.known(mark_broken(network.locate(heatmaps, windows[rows.start : rows.stop])))

        def step(frames: list[int], samples: list[Sample]) -> Candidates:
            rows, size = range(offsets[frames[0]], offsets[frames[-1] + 1]), session.batch_size * _CROPS_PER_FRAME
            points = [points_of(rows[first : first + size], frames, samples) for first in range(0, len(rows), size)]
            own = boxes.map(lambda column: column[rows.start : rows.stop])
            return Candidates(own.frame, torch.full_like(own.frame, NO_TRACK), torch.cat(points), own.score, own.box)

        return self._run(step, [[f for f in frames if offsets[f] < offsets[f + 1]] for frames in self.sequences])

    def _run(self, step: Step, shown: Sequence[list[int]]) -> Candidates:
        session = self.session
        sequence_of = np.zeros(len(self.paths), np.int64)
        for sequence, frames in enumerate(shown):
            sequence_of[frames] = sequence

        ready: dict[int, Candidates] = {}  # by the last frame of each part
        seen: set[int] = set()
        finite = FiniteCheck(self.names.__getitem__)

        def by_sequence(frames: list[int], samples: list[Sample]) -> None:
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
            batches = session.map_batches(ImageFiles(self.paths, keep_pixels), order, by_sequence)
            with contextlib.closing(batches):
                for last in (last for _ in batches for last in list(ready)):
                    waiting.append(ready.pop(last))
                    if last == shown[sequence := int(sequence_of[last])][-1]:
                        yield Piece([sequence], self._finished(Candidates.cat(waiting), sequence))
                        waiting = []

        return share_work(session, [len(frames) for frames in shown], Candidates.empty(session.device), work)

    def _finished(self, people: Candidates, sequence: int) -> Candidates:
        """Thresholds, suppression and linking, once the model has seen all of a sequence's frames."""
        own, backend = self.options, self.session.backend
        with self.session.stopwatch.on_device("postprocessing"):
            people.require_finite(self.names)
            if len(inverted := people.frame[(people.box[:, 2:] < people.box[:, :2]).any(1)]):
                name = self.names[int(inverted[0])]
                raise ModelError(f"Frame {name}: a box ends before it starts. Boxes are x1, y1, x2, y2, not xywh.")
            if own.box_threshold is not None:
                people = people.where(people.score >= own.box_threshold)
            if (limit := own.oks_threshold) is not None:
                poses = people.points[..., :2], box_areas(people.box), pose_scores(people.points[..., 2], people.score)
                kept = oks_nms(*poses, people.frame, limit, sigmas=SIGMAS, soft=own.soft_nms, backend=backend)
                people = people.take(kept.sort()[0])
            if len(people) and (people.track == NO_TRACK).all():
                require_at_most(_MOST_LINKED, people.frame, self.names, "poses to link into tracks", _FEWER_POSES)
                people = replace(people, track=link(people, self.sequences[sequence], own, backend))
            return people


def _forward(adapter: Detector, inputs: object) -> object:
    try:
        return adapter.forward(inputs)
    except (TypeError, AttributeError) as error:  # how code that wants a tensor fails on a list
        if adapter.custom_preprocess is None:
            error.__notes__ = [f"gpueval passed a list of RGB float CHW tensors in 0..1. {_NEEDS_BOXES}"]
        raise
