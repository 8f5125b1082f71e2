"""Pose estimation and tracking: a video's frames go in, and each person's joints and track come out."""

from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from gpueval.datasets.images import require_images
from gpueval.datasets.posetrack.documents import Listing
from gpueval.datasets.posetrack.outputs import Candidates, box_around, from_pose_dicts
from gpueval.datasets.posetrack.results import read_boxes, require_distinct_tracks
from gpueval.datasets.posetrack.split import PoseTrackSplit
from gpueval.datasets.split import pair_frames
from gpueval.engine.session import Session
from gpueval.structures.joints import Skeleton
from gpueval.structures.poses import People, Poses
from gpueval.structures.scores import Noted
from gpueval.structures.tables import Detections
from gpueval.tasks.base import Task
from gpueval.tasks.detection.adapters.base import Detector
from gpueval.tasks.labels import Classes, refuse_classes
from gpueval.tasks.pose.adapters import find_adapter, refuse_top_down
from gpueval.tasks.pose.options import Pose
from gpueval.tasks.pose.people import GROUND_TRUTH, TopDownRun, detect_people, require_detector_for
from gpueval.tasks.pose.protocols.posetrack.protocol import PoseTrackProtocol
from gpueval.tasks.pose.running import PoseRun


class PoseTask(Task[Pose, PoseTrackProtocol]):
    def read(self, split: PoseTrackSplit, given: Any, classes: Classes | None, device: torch.device) -> Noted[Poses]:
        refuse_classes(classes, "poses", "joints")
        if split.is_own_form(given):
            return split.read(given)

        def convert(outputs: dict[int, object]) -> Noted[Poses]:
            names = split.data.truth.names
            people = from_pose_dicts(list(outputs.values()), list(outputs), names, _skeleton(split), device)
            people.require_finite(names)
            return _scored(split, "The predictions", people)

        return pair_frames(split, given).then(convert)

    def run(self, split: PoseTrackSplit, model: Any, classes: Classes | None, session: Session) -> Noted[Poses]:
        own, data, pairing = self.options, split.data, split.pairing()
        require_detector_for(classes, own)
        sequences = [[frame for frame in data.frames_of(one) if frame < split.scored] for one in pairing.needed]
        frames, boxes, uses_truth = list(chain(*sequences)), None, own.person_boxes == GROUND_TRUTH
        if (path := own.person_boxes) is not None:
            boxes = _true_boxes(data.truth.people) if uses_truth else read_boxes(Path(path).expanduser(), pairing)
            boxes = boxes.where(torch.isin(boxes.frame, boxes.frame.new_tensor(frames)))
            frames = boxes.frame.unique().tolist()
            # Boxes of the labelled frames alone: the gaps between those frames must not end every track.
            if pairing.scored[frames].all():
                sequences = [[frame for frame in one if pairing.scored[frame]] for one in sequences]
        paths = split.input_files()["images"]
        require_images([paths[f] for f in frames], "Running a model needs the folder `images` beside `posetrack_data`.")
        run = PoseRun(session, own, paths, data.truth.names, sequences)
        if not own.is_top_down:
            refuse_top_down(model, own)
            people = run.whole_frames(Detector(model, own), _skeleton(split))
            return _scored(split, "The model's output", people).adding(*pairing.warnings(), adapter="whole-frame")
        kind = find_adapter(model, own)
        named = None if split.skeleton else kind.own_joints(model)
        adapter = kind(model, _skeleton(split, named), own, session.backend)
        if boxes is None:
            boxes = detect_people(session, own, [paths[f] for f in frames], [run.names[f] for f in frames], classes)
            boxes = replace(boxes, frame=boxes.frame.new_tensor(frames)[boxes.frame])
        top_down = TopDownRun(session, adapter, paths, run.names, boxes)
        poses = _scored(split, "The model's output", run.top_down(top_down), named)
        return poses.adding(*pairing.warnings()).then(top_down.noted)


def _skeleton(split: PoseTrackSplit, named: Skeleton | None = None) -> Skeleton:
    """What `joints` says, or else the names that the model carries, or else COCO's."""
    return split.skeleton or Skeleton.named("coco" if named is None else named.names)


def _scored(split: PoseTrackSplit, source: str, people: Candidates, named: Skeleton | None = None) -> Noted[Poses]:
    poses = people.scored(skeleton := _skeleton(split, named))
    require_distinct_tracks(poses, Listing(source, list(split.data.truth.names), split.data.ids))
    return Noted(poses, [] if split.skeleton or named else skeleton.doubts(people.points))


def _true_boxes(people: People) -> Detections:
    """Each person's `bbox`, or else the rectangle around their joints."""
    people = people.where(~people.points[..., 0].isnan().all(1))
    sized = (people.box[:, 2:] > people.box[:, :2]).all(1, keepdim=True)
    boxes = torch.where(sized, people.box, box_around(people.points))
    return Detections(people.frame, torch.zeros_like(people.frame), boxes.new_ones(len(boxes)), boxes)
