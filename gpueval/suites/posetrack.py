"""PoseTrack 2017, 2018 and 2021."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gpueval.datasets.posetrack import results
from gpueval.datasets.posetrack.annotations import (
    choose_sequences,
    find_annotations,
    image_paths,
    read_split,
    sequence_files,
)
from gpueval.datasets.posetrack.documents import Listing, as_pose_file, repeated_track
from gpueval.datasets.posetrack.outputs import Candidates, from_pose_dicts
from gpueval.datasets.posetrack.pairing import Pairing
from gpueval.engine.session import Session
from gpueval.errors import DataError, OptionError
from gpueval.files import PathLike, naming_failures
from gpueval.limits import require_frame_sizes
from gpueval.structures.evidence import Evidence
from gpueval.structures.joints import Skeleton
from gpueval.structures.poses import NO_SCORE, Poses
from gpueval.structures.scores import Scores
from gpueval.suites.base import Suite
from gpueval.suites.posetrack_models import PoseSettings
from gpueval.tasks.labels import Classes
from gpueval.tasks.pose.protocols.posetrack.scoring import PoseTrackScorer

# PoseTrack18's labels v0.2 have 74 sequences in val, and v0.45 has 170.
_OFFICIAL_SEQUENCES: dict[str, dict[str, tuple[int, ...]]] = {
    "17": {"train": (250,), "val": (50,), "test": (214,)},
    "18": {"train": (593,), "val": (74, 170), "test": (375,)},
    "21": {"train": (593,), "val": (170,)},
}
_POSEVAL_TRACKS = 10_000


class PoseTrackSuite(Suite[Poses]):
    def __init__(
        self,
        name: str,
        session: Session,
        root: PathLike | None,
        split: str | None,
        limit: int | None,
        convention: str = "official",
        sequences: Sequence[str] | None = None,
        joints: str | Sequence[str] | None = None,
        joint_threshold: float | None = None,
    ) -> None:
        super().__init__(session)
        self.year, self.convention = name[-2:], convention
        self.protocol = PoseTrackScorer(self.year == "21", convention, joint_threshold)
        self.skeleton = None if joints is None else Skeleton.named(joints)
        folder, self.split = find_annotations(root, self.year, split)
        files = sequence_files(folder)
        self.data = read_split(folder, choose_sequences(files, sequences))

        truth = self.data.truth
        scored = self.protocol.scored_frames(truth.frames).nonzero()[:, 0].tolist()
        if not scored:
            raise DataError(f"{folder} has no labelled frame. A test split is scored only by the benchmark's server.")
        self.frames = len(scored[:limit])
        end = scored[self.frames - 1] + 1 if self.frames < len(scored) else len(truth.frames)
        truth = truth.only(truth.frames.frame < end)
        self.data = replace(self.data, truth=truth)
        self.pairing = Pairing(self.data, end, by_flag=self.protocol.kit)
        self.truth = truth.to(session.device)

        self.details["sequences"] = len(self.pairing.needed)
        self.details["joint_threshold"] = None if joint_threshold is None else float(joint_threshold)
        self._judge_comparability(len(files), len(scored))
        if repeated := repeated_track(truth.people.frame.numpy(), truth.people.track.numpy()):
            self.warnings.append(
                f"The ground truth has track_id {repeated[1]} twice in frame {truth.names[repeated[0]]}, "
                "which poseval does not check. Both people count as that track."
            )

    def _judge_comparability(self, on_disk: int, labelled: int) -> None:
        official = _OFFICIAL_SEQUENCES[self.year].get(self.split, ())
        self.comparable = self.convention == "official"
        if self.frames < labelled:
            self.not_comparable(f"Scored a subset, {self.frames:,} of {labelled:,} labelled frames")
        elif len(self.data.sequences) < on_disk:
            self.not_comparable(f"Scored a subset, {len(self.data.sequences)} of {on_disk} sequences")
        elif on_disk not in official:
            sizes = " or ".join(map(str, official))
            fact = (
                f"PoseTrack{self.year} {self.split} has {sizes}" if official else f"{self.split!r} is no official split"
            )
            self.not_comparable(f"Scored a subset or another list of {on_disk} sequences, where {fact}")

    def read(self, predictions: Any, classes: Classes | None) -> Poses:
        if classes is not None:
            raise OptionError("classes names a detector's labels, which poses do not have. Did you mean joints?")
        if isinstance(predictions, str | os.PathLike):
            poses, notes = results.read_results(Path(predictions).expanduser(), self.pairing, self.skeleton)
        elif _is_file_content(predictions):
            poses, notes = results.place_files([(as_pose_file(predictions, self.skeleton), None)], self.pairing)
        else:
            poses, notes = self._from_frames(predictions), []
        self.warnings += notes + self.pairing.warnings()
        return poses.to(self.session.device)

    def run(self, model: Any, classes: Classes | None, **options: Any) -> Poses:
        settings = PoseSettings(**options)
        people = settings.run(model, self._model_skeleton(), classes, self.session, self.pairing)
        self.details |= settings.details()
        self.warnings += self.pairing.warnings()
        if settings.uses_truth:
            self.not_comparable("The person boxes are the ground truth's")
        return self._scored(people, "The model's output")

    def score(self, predictions: Poses) -> Scores:
        require_frame_sizes(predictions.frame, self.truth.people.frame, self.truth.names)
        scores = self.protocol.score(predictions, self.truth, self.session.backend)
        self.details["poses"] = len(predictions)
        self.warnings += _find_slips(predictions)
        count = self.details["sequences"]
        # The title has the frames; the table's corner adds the sequences, which tell the versions of the labels apart.
        scores.layouts[0] = replace(scores.layouts[0], corner=f"{count} sequence{'s' * (count != 1)}")
        return scores

    def input_files(self) -> dict[str, list[Path]]:
        return {"images": image_paths(self.data.folder, self.data.names[: self.pairing.end])}

    def evidence(self, predictions: Poses) -> Evidence:
        truth = self.data.truth
        polygons = {"offsets": truth.polygon_offsets, "corners": truth.corners}
        return Evidence.of(
            "posetrack",
            {"frames": truth.frames, "people": truth.people, "polygons": polygons},
            {"poses": predictions},
            {"kit": self.protocol.kit, "convention": self.convention},
            # The threshold is tuned for each model and leaves mAP alone, so results that differ in it can be compared.
            joint_threshold=self.details["joint_threshold"],
            sequences=self.data.sequences[: len(self.pairing.needed)],
            names=truth.names,
            folder=str(self.data.folder),
        )

    def check_destination(self, folder: Path) -> None:
        if (labels := self.data.folder).resolve() in (folder.resolve(), (folder / "tracking").resolve()):
            raise OptionError(f"The results would overwrite the ground truth in {labels}. Save them elsewhere.")
        for path in self._files_in(folder) + self._files_in(folder / "tracking"):
            if not results.is_ours(path):
                raise DataError(f"Saving would replace {path}, which gpueval did not write. Save elsewhere.")

    def retire_files(self, predictions: Poses, folder: Path) -> None:
        if self.protocol.joint_threshold is None and (old := self._files_in(folder / "tracking")):
            with naming_failures("rename files in", old[0].parent):
                for path in old:
                    path.replace(path.with_suffix(".old"))
            self.warnings.append(f"An earlier run's files in {old[0].parent} now end in .old.")

    def _files_in(self, folder: Path) -> list[Path]:
        return [path for name in self.data.sequences if (path := folder / f"{name}.json").is_file()]

    def write(self, predictions: Poses, folder: Path) -> None:
        settings = self.data, self.pairing.needed, self.year == "17"
        results.write_results(folder, predictions, *settings)
        if (least := self.protocol.joint_threshold) is not None:
            results.write_results(folder / "tracking", results.without_weak_joints(predictions, least), *settings)
        if (predictions.track >= _POSEVAL_TRACKS).any():
            self.warnings.append(f"poseval will refuse the saved files: it takes track ids below {_POSEVAL_TRACKS:,}.")

    def _model_skeleton(self) -> Skeleton:
        return self.skeleton or Skeleton.named("coco")

    def _from_frames(self, outputs: Any) -> Poses:
        """One dict for each frame, in the order of the split or by image name or id."""
        names = self.truth.names
        if isinstance(outputs, Mapping):
            keys = [str(key) for key in outputs]
            given, places = Listing.of_keys("The predictions", keys)
            if len(given.names) < len(keys):
                raise DataError("The predictions have one image id twice, as a number and as text. Merge them.")
            frames, outputs = self.pairing.frames(given)[places].tolist(), list(outputs.values())
        elif isinstance(outputs, list | tuple):
            scored = np.flatnonzero(self.pairing.scored).tolist()
            frames = scored if len(outputs) == len(scored) else list(range(len(outputs)))
            if len(outputs) not in (len(scored), self.pairing.end, len(names)):
                raise DataError(
                    f"The predictions cover {len(outputs):,} frames, but the split has {self.pairing.end:,}, of which "
                    f"{len(scored):,} are labelled. Give one entry for each, or a mapping by image name or id."
                )
        else:
            raise DataError(
                f"Cannot score a {type(outputs).__name__}. Pass a folder or file of results, the content of such a "
                "file, or one {keypoints, ...} for each frame."
            )
        pairs = sorted((frame, place) for place, frame in enumerate(frames) if frame >= 0)
        frames, outputs = [frame for frame, _ in pairs], [outputs[place] for _, place in pairs]
        people = from_pose_dicts(outputs, frames, names, self._model_skeleton(), self.session.device)
        people.require_finite(names)
        return self._scored(people, "The predictions")

    def _scored(self, people: Candidates, source: str) -> Poses:
        skeleton, names = self._model_skeleton(), list(self.truth.names)
        if self.skeleton is None:
            self.warnings += skeleton.doubts(people.points)
        poses = people.scored(skeleton)
        results.require_distinct_tracks(poses, Listing(source, names, self.data.ids))
        return poses


def _is_file_content(predictions: Any) -> bool:
    if isinstance(predictions, Mapping):
        return "annolist" in predictions or "annotations" in predictions
    first = predictions[0] if isinstance(predictions, list | tuple) and predictions else None
    if not isinstance(first, Mapping) or "image_id" not in first:
        return False
    keypoints = first.get("keypoints", ())
    # A COCO result has one person's flat numbers; a frame's dict, which may have an image_id too, has rows of them.
    if hasattr(keypoints, "ndim"):
        return bool(keypoints.ndim == 1)
    return isinstance(keypoints, list | tuple) and any(isinstance(value, Real) for value in keypoints)


def _find_slips(poses: Poses) -> list[str]:
    x, y, score = poses.points.unbind(2)
    flags = ~x.isnan(), score == NO_SCORE, (x.abs() <= 1.5) & (y.abs() <= 1.5)
    joints, unscored, tiny = torch.stack([flag.sum() for flag in flags]).tolist()
    if not joints:
        return ["There are no predicted joints at all."]
    notes = []
    if unscored:
        notes.append(f"{unscored:,} of {joints:,} predicted joints have no score of their own, and rank last.")
    if tiny > 0.9 * joints:
        notes.append("The joints look normalised to 0..1, but must be in pixels: multiply by each image's size.")
    return notes
