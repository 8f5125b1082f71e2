"""Single-object tracking: a start box and a video's frames go in, and a region for each frame comes out."""

from functools import partial
from typing import Any

import torch

from gpueval.datasets.split import pair_frames
from gpueval.datasets.tracking.split import VideoSplit
from gpueval.engine.session import Session
from gpueval.structures.notes import Noted
from gpueval.structures.tracks import Tracks
from gpueval.tasks.base import Task
from gpueval.tasks.labels import Classes, refuse_classes
from gpueval.tasks.tracking.options import Tracking
from gpueval.tasks.tracking.protocols import TrackingProtocol
from gpueval.tasks.tracking.running import run_tracker


class TrackingTask(Task[Tracking, TrackingProtocol[Any]]):
    def read(self, split: VideoSplit, given: Any, classes: Classes | None, device: torch.device) -> Noted[Tracks]:
        refuse_classes(classes, "single-object trackers", "sequences")
        if split.is_own_form(given):
            return split.read(given)
        return pair_frames(split, given).then(lambda runs: split.read(list(runs.values())))

    def run(self, split: VideoSplit, model: Any, classes: Classes | None, session: Session) -> Noted[Tracks]:
        refuse_classes(classes, "single-object trackers", "sequences")
        found = self.protocol.runs(split, model).then(partial(run_tracker, session, model, self.options))
        timed = found.value.seconds[~found.value.seconds.isnan()].cpu().numpy()
        return found.adding(frames_per_second=len(timed) / float(timed.sum()))
