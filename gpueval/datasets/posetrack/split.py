"""A split of PoseTrack."""

import os
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from gpueval.datasets.options import PoseTrackFormat
from gpueval.datasets.posetrack import annotations, results
from gpueval.datasets.posetrack.documents import Listing, as_pose_file, repeated_track
from gpueval.datasets.posetrack.pairing import Pairing
from gpueval.datasets.split import Split, choose_sequences, judge_size
from gpueval.errors import DataError
from gpueval.options import Settings
from gpueval.structures.joints import Skeleton
from gpueval.structures.poses import Poses, Truth
from gpueval.structures.scores import Noted
from gpueval.structures.tables import GroundTruth

# PoseTrack18's labels v0.2 have 74 sequences in val, and v0.45 has 170.
_OFFICIAL_SEQUENCES: dict[str, dict[str, tuple[int, ...]]] = {
    "17": {"train": (250,), "val": (50,), "test": (214,)},
    "18": {"train": (593,), "val": (74, 170), "test": (375,)},
    "21": {"train": (593,), "val": (170,)},
}
_POSEVAL_TRACKS = 10_000


class PoseTrackSplit(Split[Poses]):
    truth: GroundTruth[Truth]
    unit, missing_is_empty = "frames", True

    def __init__(self, options: PoseTrackFormat, settings: Settings, by_flag: bool, least_score: float | None) -> None:
        """With `by_flag`, `is_labeled` says which frames are scored. A second set of files gets `least_score`."""
        self.year, self.by_flag, self.least_score = options.year, by_flag, least_score
        self.skeleton = None if options.joints is None else Skeleton.named(options.joints)
        folder, self.name = annotations.find_annotations(settings.root, self.year, settings.split)
        files = annotations.sequence_files(folder)
        wanted = options.sequences and [re.sub(r"\.(json|mat)$", "", name) for name in options.sequences]
        data = annotations.read_split(folder, {name: files[name] for name in choose_sequences(files, wanted)})
        frames, people = data.truth.frames, data.truth.people
        self.labelled = self.name != "test" or bool(len(people) and not people.points.isnan().all())
        counted = frames.where(frames.labelled if by_flag else frames.peopled) if self.labelled else frames
        if not len(counted):
            raise DataError(f"{folder} has no labelled frame. If it is a test split, pass split='test'.")
        self.frames, self.ids = len(counted.frame[: settings.limit]), data.truth.names
        self.scored = int(counted.frame[self.frames - 1]) + 1 if self.frames < len(counted) else len(frames)
        self.data = replace(data, truth=data.truth.only(frames.frame < self.scored))
        facts: dict[str, object] = {"sequences": data.sequences[: len(self.pairing().needed)], "folder": str(folder)}
        self.truth = GroundTruth(self.data.truth, self.ids, facts=facts)

        official, title = _OFFICIAL_SEQUENCES[self.year].get(self.name, ()), f"PoseTrack{self.year} {self.name}"
        self.warnings = judge_size(self.frames, len(counted), [len(counted)], title, "labelled frames")
        self.warnings = self.warnings or judge_size(len(data.sequences), len(files), official, title, "sequences")
        if repeated := repeated_track(self.truth.rows.people.frame.numpy(), self.truth.rows.people.track.numpy()):
            self.warnings.append(
                f"The ground truth has track_id {repeated[1]} twice in frame {self.ids[repeated[0]]}, "
                "which poseval does not check. Both people count as that track."
            )

    def pairing(self) -> Pairing:
        return Pairing(self.data, self.scored, self.by_flag)

    def key(self, name: Hashable) -> Hashable:
        return str(name)

    def locate(self, names: Sequence[Hashable]) -> Noted[list[int]]:
        pairing, (given, places) = self.pairing(), Listing.of_keys("The predictions", list(map(str, names)))
        return Noted(pairing.frames(given)[places].tolist(), pairing.warnings())

    def needed(self) -> Sequence[int]:
        return list(map(int, np.flatnonzero(self.pairing().scored)))

    def orders(self) -> list[Sequence[int]]:
        return [self.needed(), *super().orders()]

    def is_own_form(self, given: object) -> bool:
        if isinstance(given, Mapping):
            return "annolist" in given or "annotations" in given
        first = given[0] if isinstance(given, list | tuple) and given else None
        if not isinstance(first, Mapping) or "image_id" not in first:
            return super().is_own_form(given)
        keypoints = first.get("keypoints", ())
        # A COCO result has one person's flat numbers; a frame's dict, which may have an image_id too, has rows of them.
        if hasattr(keypoints, "ndim"):
            return bool(keypoints.ndim == 1)
        return isinstance(keypoints, list | tuple) and any(isinstance(value, Real) for value in keypoints)

    def read(self, given: Any) -> Noted[Poses]:
        pairing = self.pairing()
        if isinstance(given, str | os.PathLike):
            poses, notes = results.read_results(Path(given).expanduser(), pairing, self.skeleton)
        else:
            poses, notes = results.place_files([(as_pose_file(given, self.skeleton), None)], pairing)
        return Noted(poses, notes + pairing.warnings())

    def write(self, folder: Path, predictions: Poses) -> list[str]:
        settings = self.data, self.pairing().needed, self.year == "17"
        results.write_results(folder, predictions, *settings)
        if self.least_score is not None:
            strong = results.without_weak_joints(predictions, self.least_score)
            results.write_results(folder / "tracking", strong, *settings)
        large = bool((predictions.track >= _POSEVAL_TRACKS).any())
        return [f"poseval will refuse the saved files: it takes track ids below {_POSEVAL_TRACKS:,}."] * large

    def result_files(self, folder: Path) -> list[Path]:
        return [folder / below / f"{name}.json" for below in ("", "tracking") for name in self.data.sequences]

    def input_files(self) -> dict[str, list[Path]]:
        return {"images": annotations.image_paths(self.data.folder, self.data.names[: self.scored])}
