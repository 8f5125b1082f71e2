"""The top-down run that all pose benchmarks share: from people's boxes to their poses, and which of those to keep."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from gpueval.datasets.images import ImageFiles
from gpueval.datasets.posetrack.outputs import Candidates
from gpueval.engine.building import load_model
from gpueval.engine.models import borrowed, modules_in, require_unsharded, unwrap
from gpueval.engine.session import Session
from gpueval.errors import ModelError, OptionError
from gpueval.ops.groups import group_offsets
from gpueval.ops.oks import oks_nms, pose_scores
from gpueval.structures.scores import Departure, Noted, Value
from gpueval.structures.tables import Detections
from gpueval.tasks.detection.adapters.base import keep_pixels
from gpueval.tasks.detection.options import Detection
from gpueval.tasks.detection.running import DetectionRun
from gpueval.tasks.labels import Classes
from gpueval.tasks.pose.adapters.base import PoseAdapter
from gpueval.tasks.pose.linking import box_areas
from gpueval.tasks.pose.options import PoseModel

_CROPS_PER_FRAME = 8  # a forward pass takes up to this many times the batch size
GROUND_TRUTH = "ground-truth"


@dataclass(frozen=True)
class Posed(Detections):
    """People's boxes, with their joints in the model's order."""

    points: Tensor  # float64 [N, K, 3]: x, y, score


class _Cuts(Dataset[Any]):
    """What an adapter makes of each frame and its boxes."""

    def __init__(self, images: ImageFiles, adapter: PoseAdapter, boxes: Tensor, offsets: list[int]) -> None:
        # A box without extent has no warp.
        margins = (1 - (boxes[:, 2:] - boxes[:, :2])).clamp(min=0) / 2
        self.boxes = (boxes + torch.cat([-margins, margins], 1)).cpu().numpy()
        self.images, self.cut, self.offsets = images, adapter.cut, offsets

    def __getitem__(self, frame: int) -> object:
        sample: Any = self.images[frame]
        return self.cut(sample[0].numpy(), self.boxes[self.offsets[frame] : self.offsets[frame + 1]])


class TopDownRun:
    def __init__(
        self, session: Session, adapter: PoseAdapter, paths: Sequence[Path], names: Sequence[object], boxes: Detections
    ) -> None:
        """`boxes` are corners, sorted by frame."""
        require_corners(boxes.frame, boxes.box, names)
        boxes, least = boxes.to(session.device), adapter.options.box_threshold
        self.session, self.adapter = session, adapter
        self.boxes = boxes if least is None else boxes.where(boxes.score >= least)
        self.offsets: list[int] = group_offsets(self.boxes.frame, len(paths)).tolist()
        images = ImageFiles(paths, keep_pixels, getattr(adapter.options, "exif", False))
        self.inputs = _Cuts(images, adapter, self.boxes.box, self.offsets)

    def people_in(self, frame: int) -> int:
        return self.offsets[frame + 1] - self.offsets[frame]

    def empty(self) -> Posed:
        none = Detections.empty(self.session.device)
        return Posed(**none.columns(), points=none.score.view(0, len(self.adapter.skeleton.names), 3))

    def step(self, frames: list[int], samples: list[Any]) -> Posed:
        """For frames that have people, and their `inputs`."""
        session, adapter, timed = self.session, self.adapter, self.session.stopwatch.on_device
        rows = [slice(self.offsets[frame], self.offsets[frame + 1]) for frame in frames]
        people = self.boxes.map(lambda column: torch.cat([column[own] for own in rows]))
        starts, size = [0, *accumulate(map(self.people_in, frames))], session.batch_size * _CROPS_PER_FRAME
        points = []
        for first in range(0, len(people), size):
            boxes = people.box[first : first + size]
            among = [
                place for place in range(len(frames)) if first < starts[place + 1] and starts[place] < first + size
            ]
            spans = [slice(max(first - starts[p], 0), min(first + size, starts[p + 1]) - starts[p]) for p in among]
            with timed("preprocessing"):
                inputs = adapter.preprocess([samples[place] for place in among], spans, boxes)
            with session.running_model():
                output = adapter.forward(inputs, len(boxes))
            with timed("postprocessing"):
                points.append(adapter.decode(output, boxes))
        return Posed(**people.columns(), points=torch.cat(points))

    def noted(self, value: Value) -> Noted[Value]:
        """With what ran, and how."""
        source = str(self.adapter.options.person_boxes or "detector")
        notes = [Departure.because("The person boxes are the ground truth's")] * (source == GROUND_TRUTH)
        settings = self.adapter.settings | {"crop_size": list(self.adapter.settings["crop_size"])}
        return Noted(value).adding(*notes, adapter=self.adapter.name, person_boxes=source, **settings)


def detect_people(
    session: Session,
    options: PoseModel,
    paths: Sequence[Path],
    names: Sequence[object],
    classes: Classes | None,
    categories: Sequence[str] = ("person",),
) -> Detections:
    """The boxes of `detector`. It gets the options of 2D detection, except those that are the pose model's."""
    detector = unwrap(load_model(options.detector) if isinstance(options.detector, str) else options.detector)
    require_unsharded(modules_in(detector))
    own = Detection().given(vars(options) | dict.fromkeys(PoseModel.declared()))
    with borrowed(detector, session.device) as ready:
        alone = replace(session)  # the detector's batch size is not the pose model's
        return DetectionRun(alone, own, paths, names).boxes(ready, classes, categories).value


def require_detector_for(classes: Classes | None, options: PoseModel) -> None:
    if classes is not None and options.detector is None:
        raise OptionError("classes names the labels of detector=, and there is none. Did you mean joints?")


def require_corners(frame: Tensor, boxes: Tensor, names: Sequence[object]) -> None:
    if len(inverted := frame[(boxes[:, 2:] < boxes[:, :2]).any(1)]):
        name = names[int(inverted[0])]
        raise ModelError(f"Frame {name}: a box ends before it starts. Boxes are x1, y1, x2, y2, not xywh.")


def suppress(
    people: Posed | Candidates, options: PoseModel, adapter: PoseAdapter | None, sigmas: tuple[float, ...], backend: str
) -> tuple[Tensor, Tensor]:
    """The rows that OKS NMS keeps, in their order, and every pose's score.

    As in HRNet's code and mmpose, the area of a top-down pose is that of the window that was cropped for it.
    """
    scores = (pose_scores if adapter is None else adapter.scores)(people.points[..., 2], people.score)
    assert options.oks_threshold is not None
    areas = box_areas(people.box) if adapter is None else adapter.windows(people.box)[:, 2:].prod(1)
    poses = people.points[..., :2], areas, scores, people.frame
    kept = oks_nms(*poses, options.oks_threshold, sigmas=sigmas, soft=bool(options.soft_nms), backend=backend)
    return kept.sort()[0], scores
