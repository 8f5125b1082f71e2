"""The options of a pose model's run, and where a top-down network gets its boxes."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from gpueval.datasets.posetrack.annotations import image_paths, require_images
from gpueval.datasets.posetrack.outputs import Candidates, box_around
from gpueval.datasets.posetrack.pairing import Pairing
from gpueval.datasets.posetrack.results import read_boxes
from gpueval.engine.building import load_model
from gpueval.engine.models import borrowed, unwrap
from gpueval.engine.session import Session
from gpueval.errors import OptionError, require_choice
from gpueval.files import PathLike
from gpueval.ops.heatmaps import METHODS
from gpueval.structures.joints import Skeleton
from gpueval.structures.poses import People
from gpueval.structures.tables import Detections
from gpueval.tasks.detection.adapters.base import Detector
from gpueval.tasks.detection.running import DetectionRun
from gpueval.tasks.labels import Classes
from gpueval.tasks.pose.adapters.top_down import TopDown
from gpueval.tasks.pose.linking import Linker
from gpueval.tasks.pose.protocols.posetrack.scoring import require_number
from gpueval.tasks.pose.running import Finish, PoseRun

_TRUTH = "ground-truth"
_TOP_DOWN_DEFAULTS = {"crop_size": (192, 256), "flip_test": False, "heatmap_decoding": "quarter"}
_USUAL_OKS = 0.9


@dataclass(frozen=True)
class PoseSettings:
    preprocess: Any = None
    decode: Any = None
    detector: Any = None
    person_boxes: PathLike | None = None
    box_threshold: float | None = None
    crop_size: Sequence[int] = (192, 256)
    flip_test: bool = False
    heatmap_decoding: str = "quarter"
    oks_threshold: float | None = None
    soft_nms: bool = False
    link_similarity: str = "iou"
    link_matching: str = "hungarian"
    link_threshold: float = 0.0

    def __post_init__(self) -> None:
        if not all(function is None or callable(function) for function in (self.preprocess, self.decode)):
            raise OptionError("preprocess and decode must be functions.")
        if self.detector is not None and self.person_boxes is not None:
            raise OptionError("Pass detector or person_boxes, not both.")
        if not (self.detector is None or isinstance(self.detector, str) or callable(self.detector)):
            raise OptionError(f"detector must be a model or its name, not {self.detector!r:.100}.")
        if not isinstance(self.person_boxes, str | os.PathLike | None):
            raise OptionError(f"person_boxes must be a file or {_TRUTH!r}, not {self.person_boxes!r:.100}.")
        sides = self.crop_size if isinstance(self.crop_size, list | tuple) else ()
        if len(sides) != 2 or not all(isinstance(side, int) and side > 1 for side in sides):
            raise OptionError(f"crop_size must be a width and a height, such as (192, 256), not {self.crop_size!r}.")
        require_choice("heatmap_decoding", self.heatmap_decoding, METHODS)
        for option in ("box_threshold", "oks_threshold"):
            if getattr(self, option) is not None:
                require_number(option, getattr(self, option))
        if self.oks_threshold is not None and not 0 < self.oks_threshold <= 1:
            raise OptionError(f"oks_threshold must be above 0 and at most 1, not {self.oks_threshold}.")
        if not self.is_top_down and self._top_down_details() != _TOP_DOWN_DEFAULTS:
            raise OptionError(
                "crop_size, flip_test and heatmap_decoding are for a heatmap network, which needs boxes: "
                "pass detector= (--detector) or person_boxes= (--person-boxes)."
            )

    @property
    def is_top_down(self) -> bool:
        return self.detector is not None or self.person_boxes is not None

    @property
    def uses_truth(self) -> bool:
        return self.person_boxes == _TRUTH

    def details(self) -> dict[str, Any]:
        finish = self._finish()
        numbers = {name: getattr(finish, name) for name in ("box_threshold", "oks_threshold")}
        numbers["link_threshold"] = self.link_threshold
        details: dict[str, Any] = {name: None if value is None else float(value) for name, value in numbers.items()}
        details |= {"soft_nms": finish.soft, "link_similarity": self.link_similarity}
        details |= {"link_matching": self.link_matching}
        if self.is_top_down:
            details |= self._top_down_details() | {"crop_size": list(self.crop_size)}
            details["person_boxes"] = str(self.person_boxes or "detector")
        return details

    def run(
        self, model: Any, skeleton: Skeleton, classes: Classes | None, session: Session, pairing: Pairing
    ) -> Candidates:
        if classes is not None and self.detector is None:
            raise OptionError("classes names the labels of detector=, and there is none. Did you mean joints?")
        split, finish = pairing.split, self._finish()
        sequences = [[frame for frame in split.frames_of(own) if frame < pairing.end] for own in pairing.needed]
        frames = [frame for own in sequences for frame in own]

        boxes = None
        if self.person_boxes is not None:
            path = Path(self.person_boxes).expanduser()
            boxes = _true_boxes(split.truth.people) if self.uses_truth else read_boxes(path, pairing)
            boxes = boxes.where(torch.isin(boxes.frame, boxes.frame.new_tensor(frames)))
            frames = boxes.frame.unique().tolist()
            # Boxes of the labelled frames alone: the gaps between those frames must not end every track.
            if pairing.scored[frames].all():
                sequences = [[frame for frame in own if pairing.scored[frame]] for own in sequences]
        paths = image_paths(split.folder, split.names)
        require_images([paths[frame] for frame in frames])
        run = PoseRun(session, paths, split.truth.names, sequences, finish)
        if not self.is_top_down:
            return run.whole_frames(Detector(model, self.preprocess, self.decode), skeleton)

        boxes = self._detect(run, frames, classes) if boxes is None else boxes.to(session.device)
        if self.box_threshold is not None:
            boxes = boxes.where(boxes.score >= self.box_threshold)
        settings = self.crop_size, self.heatmap_decoding, bool(self.flip_test), self.preprocess, self.decode
        return run.top_down(TopDown(model, skeleton, *settings, session.backend), boxes)

    def _top_down_details(self) -> dict[str, Any]:
        values = tuple(self.crop_size), bool(self.flip_test), self.heatmap_decoding
        return dict(zip(_TOP_DOWN_DEFAULTS, values, strict=True))

    def _finish(self) -> Finish:
        # A model that finds people itself has done its own suppression.
        oks_threshold = self.oks_threshold or (_USUAL_OKS if self.is_top_down or self.soft_nms else None)
        linker = Linker(self.link_similarity, self.link_matching, self.link_threshold)
        return Finish(self.box_threshold, oks_threshold, bool(self.soft_nms), linker)

    def _detect(self, run: PoseRun, frames: list[int], classes: Classes | None) -> Detections:
        detector = unwrap(load_model(self.detector) if isinstance(self.detector, str) else self.detector)
        paths, names = [run.paths[frame] for frame in frames], [run.names[frame] for frame in frames]
        # Weights that are moved in inference mode could not be trained again.
        with torch.inference_mode(False), borrowed(detector, run.session.device):
            boxes, _ = DetectionRun(run.session, paths, names, ["person"], classes).detect(detector)
        return replace(boxes, frame=boxes.frame.new_tensor(frames)[boxes.frame])


def _true_boxes(people: People) -> Detections:
    """Each person's `bbox`, or else the rectangle around their joints."""
    people = people.where(~people.points[..., 0].isnan().all(1))
    sized = (people.box[:, 2:] > people.box[:, :2]).all(1, keepdim=True)
    boxes = torch.where(sized, people.box, box_around(people.points))
    return Detections(people.frame, torch.zeros_like(people.frame), boxes.new_ones(len(boxes)), boxes)
