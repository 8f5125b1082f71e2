"""Poses in single images, in COCO's format: top-down models run here, and all others as detectors do."""

from collections.abc import Generator
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import torch

from gpueval.datasets.coco.records import show
from gpueval.datasets.coco.results import ResultReader
from gpueval.datasets.coco.split import CocoSplit
from gpueval.datasets.images import require_images
from gpueval.datasets.predictions import require_finite
from gpueval.datasets.split import Split
from gpueval.engine.finite import FiniteCheck
from gpueval.engine.session import Session
from gpueval.engine.work import Piece, share_work
from gpueval.errors import DataError, ModelError, listing
from gpueval.structures.coco import BOXES, CocoResults, CocoTruth, scored_poses, to_corners
from gpueval.structures.joints import COCO_SIGMAS, ORDERS, Skeleton
from gpueval.structures.scores import Noted
from gpueval.structures.tables import Detections
from gpueval.tasks.detection.adapters.base import OWN_STEPS
from gpueval.tasks.detection.protocols.coco.protocol import CocoProtocol
from gpueval.tasks.detection.task import DetectionTask
from gpueval.tasks.labels import Classes
from gpueval.tasks.pose.adapters import find_adapter, refuse_top_down
from gpueval.tasks.pose.options import NEEDS_BOXES, Keypoints
from gpueval.tasks.pose.people import GROUND_TRUTH, Posed, TopDownRun, detect_people, require_detector_for, suppress


class KeypointTask(DetectionTask):
    options: Keypoints

    @property
    def finds_objects(self) -> bool:
        return not self.options.is_top_down

    def run(self, split: Split[Any], model: Any, classes: Classes | None, session: Session) -> Noted[Any]:
        if self.options.is_top_down:
            return self._top_down(cast(CocoSplit, split), model, classes, session)
        refuse_top_down(model, self.options)
        try:
            return super().run(split, model, classes, session)
        except ModelError as error:
            if OWN_STEPS not in str(error):
                raise
            raise ModelError(f"{NEEDS_BOXES} If this model finds the people itself: {error}") from error

    def _top_down(self, split: CocoSplit, model: Any, classes: Classes | None, session: Session) -> Noted[CocoResults]:
        own, truth, sigmas = self.options, split.truth, tuple(cast(CocoProtocol, self.protocol).settings.sigmas)
        require_detector_for(classes, own)
        kind = find_adapter(model, own)
        joints = _joints(kind.own_joints(model), sigmas)
        skeleton, slots = joints.value
        adapter = kind(model, skeleton, own, session.backend)
        require_images(paths := split.input_files()["images"])
        if own.person_boxes is None:
            boxes = Noted(detect_people(session, own, paths, split.ids, classes, truth.categories))
        else:
            boxes = Noted(_true_boxes(truth)) if own.person_boxes == GROUND_TRUTH else _read_boxes(split, own)
        run = TopDownRun(session, adapter, paths, split.ids, boxes.value)
        people = _run_frames(run, split)
        with session.stopwatch.on_device("postprocessing"):
            require_finite(replace(people, score=people.points.sum((1, 2))), split.ids)
            people = replace(people, points=people.points[:, slots])
            kept, scores = suppress(people, adapter.options, adapter, sigmas, session.backend)
            rows = scored_poses(people.frame, people.label, scores, people.points).take(kept)
        return run.noted(CocoResults(rows, truth.category_ids)).adding(*joints.warnings, *boxes.warnings)


def _run_frames(run: TopDownRun, split: CocoSplit) -> Posed:
    """A frame without boxes is not read."""
    counts = [run.people_in(frame) for frame in range(split.scored)]
    shown, finite = [frame for frame, count in enumerate(counts) if count], FiniteCheck(split.ids.__getitem__)
    unit_of = {frame: unit for unit, frame in enumerate(shown)}

    def step(frames: list[int], samples: list[Any]) -> Piece[Posed]:
        people = run.step(frames, samples)
        finite.add(people.frame, people.broken())
        return Piece([unit_of[frame] for frame in frames], people)

    def work(share: list[int]) -> Generator[Piece[Posed], None, None]:
        # In the frames' order, or the first batches would hold all the crowds.
        return run.session.map_batches(run.inputs, [shown[unit] for unit in sorted(share)], step)

    return share_work(run.session, [counts[frame] for frame in shown], run.empty(), work)


def _joints(named: Skeleton | None, sigmas: tuple[float, ...]) -> Noted[tuple[Skeleton, list[int]]]:
    """The model's joints, and the slots of those that are scored. Other sigmas than COCO's mean another skeleton."""
    coco, slots = ORDERS["coco"], list(range(len(sigmas)))
    is_coco = tuple(round(sigma, 6) for sigma in sigmas) == COCO_SIGMAS
    if named is not None and is_coco and set(coco) <= set(named.names):
        return Noted((named, [named.names.index(name) for name in coco]))
    if named is None or len(named.names) != len(sigmas):
        return Noted((Skeleton(coco if is_coco else tuple(map(str, slots))), slots))
    others = listing(name for name in named.names if name not in coco)
    note = f"The model's joints are scored as COCO's, in their order, though it has {others}. For others pass sigmas=."
    return Noted((named, slots), [note] * is_coco)


def _true_boxes(truth: CocoTruth) -> Detections:
    """As HRNet's code and mmpose take them: of the people who have keypoints, cut to the image."""
    people = truth.rows.where(~truth.rows.ignored).by_frame()
    sizes = [truth.size_of(frame) if truth.size_of else (torch.nan,) * 2 for frame in people.frame.tolist()]
    box = to_corners(people.box).clamp(min=0).fmin(people.box.new_tensor(sizes).view(-1, 2).repeat(1, 2) - 1)
    if not len(people):
        raise DataError("person_boxes is 'ground-truth', but nobody has keypoints there. Pass a file of detections.")
    return Detections(people.frame, people.label, box.new_ones(len(box)), box).where((box[:, 2:] > box[:, :2]).all(1))


def _read_boxes(split: CocoSplit, options: Keypoints) -> Noted[Detections]:
    """Those of the data set's categories, so that the file may hold a detector's other classes too."""
    reader, ids = ResultReader(split.index, BOXES, split.joints), split.truth.category_ids
    rows = reader.read(Path(str(options.person_boxes))).rows
    require_finite(rows, split.ids, f"{reader.source}: ")
    if len(inverted := rows.frame[(rows.box[:, 2:] < 0).any(1)]):
        raise DataError(f"{reader.source}: a bbox of image {show(split.ids[int(inverted[0])])} has a negative size.")
    if not len(rows := rows.where(rows.label < len(ids))):
        raise DataError(f"{reader.source} has no box of the annotations' category_id {listing(map(show, ids))}.")
    rows = rows.before(split.scored, len(split.ids)).by_frame()
    return Noted(Detections(rows.frame, rows.label, rows.score, to_corners(rows.box)), reader.warnings)
