"""Result files: reading predicted poses and person boxes, and writing the official files."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import torch

from gpueval.datasets import matlab
from gpueval.datasets.posetrack import schema
from gpueval.datasets.posetrack.annotations import Sequences, sequence_files
from gpueval.datasets.posetrack.documents import Listing, PoseFile, join, read_pose_file, repeated_track
from gpueval.datasets.posetrack.pairing import Pairing
from gpueval.errors import DataError
from gpueval.files import write_file
from gpueval.structures.coco import to_corners
from gpueval.structures.joints import JOINTS, ORDERS, Skeleton
from gpueval.structures.poses import NO_TRACK, Poses
from gpueval.structures.scores import Array
from gpueval.structures.tables import Detections

Json = dict[str, object]

_MARK = {"generator": "gpueval"}


@matlab.one_reader()
def read_results(path: Path, pairing: Pairing, skeleton: Skeleton | None) -> tuple[Poses, list[str]]:
    """From a folder with a file for each sequence, or one file for all. Also gives notes on how they were read."""
    if not path.is_dir():
        return place_files([(read_pose_file(path, skeleton), None)], pairing)
    files, names = sequence_files(path), pairing.split.sequences
    if len(files) == 1 < len(pairing.needed) and not files.keys() & set(names):  # a merged file
        return read_results(next(iter(files.values())), pairing, skeleton)
    pairing.require_sequences(str(path), [sequence for sequence in pairing.needed if names[sequence] not in files])
    return place_files(((read_pose_file(files[names[own]], skeleton), own) for own in pairing.needed), pairing)


def place_files(files: Iterable[tuple[PoseFile, int | None]], pairing: Pairing) -> tuple[Poses, list[str]]:
    """Each file comes with its sequence, or None if it is of them all."""
    parts, notes = [], []
    for file, sequence in files:
        people, given = file.people, file.listing
        require_distinct_tracks(people, given)
        frame = torch.from_numpy(pairing.frames(given, sequence))[people.frame]
        parts.append(Poses(frame, people.track, people.points, people.spare))
        notes += file.notes
    poses = join(parts)
    return poses.where(poses.frame >= 0), list(dict.fromkeys(notes))


def require_distinct_tracks(poses: Poses, given: Listing) -> None:
    if repeated := repeated_track(poses.frame.cpu().numpy(), poses.track.cpu().numpy()):
        raise DataError(
            f"{given.source}, frame {given.label(repeated[0])}: track_id {repeated[1]} occurs twice. "
            "Give each person of a frame their own id, or leave track_id out to get AP alone."
        )


def read_boxes(path: Path, pairing: Pairing) -> Detections:
    """The people of a COCO detection result list, sorted by frame."""
    rows: list[schema.Box] = schema.parse_file(path, list[schema.Box], "a list of {image_id, bbox, score}")
    given, places = Listing.of_keys(str(path), [row.image_id for row in rows])
    frame = torch.from_numpy(pairing.frames(given)[np.array(places, np.int64)])
    values = torch.from_numpy(np.array([(*row.bbox, row.score, row.category_id == 1) for row in rows]).reshape(-1, 6))
    if len(broken := (~values.isfinite().all(1) | (values[:, 2:4] < 0).any(1)).nonzero()):
        raise DataError(f"{path}, entry {int(broken[0]) + 1}: bbox must be a finite x, y, width, height.")
    corners = to_corners(values[:, :4])
    boxes = Detections(frame, torch.zeros_like(frame), values[:, 4], corners).where((frame >= 0) & (values[:, 5] == 1))
    if not len(boxes):
        raise DataError(f"{path} has no box of category_id 1, which is COCO's person.")
    return boxes.by_frame()


def without_weak_joints(poses: Poses, least_score: float) -> Poses:
    return replace(poses, points=poses.points.masked_fill(poses.points[..., 2:] < least_score, torch.nan))


def write_results(folder: Path, poses: Poses, split: Sequences, sequences: Iterable[int], as_annolist: bool) -> None:
    """A file for each sequence, which lists every frame and keeps every digit."""
    poses = poses.to("cpu")
    frame, track, points = poses.frame.numpy(), poses.track.numpy(), poses.points.numpy()
    for sequence in sequences:
        frames = split.frames_of(sequence)
        rows = slice(*np.searchsorted(frame, [frames.start, frames.stop]))
        tracks = [None if own == NO_TRACK else own for own in track[rows].tolist()]
        people = frame[rows].tolist(), tracks, points[rows]
        content = (_annolist if as_annolist else _annotations)(split, frames, *people)
        write_file(folder / f"{split.sequences[sequence]}.json", msgspec.json.encode(_MARK | content))


def annorect(pose: list[list[float]], track: int | None) -> Json:
    """One person in the form of 2017, from their 15 rows of x, y and score."""
    joints = [{"id": [j], "x": [x], "y": [y], "score": [score]} for j, (x, y, score) in enumerate(pose) if x == x]
    return {"annopoints": [{"point": joints}]} | ({} if track is None else {"track_id": [track]})


def _annolist(split: Sequences, frames: range, frame: list[int], tracks: list[int | None], points: Array) -> Json:
    rects: dict[int, list[object]] = {own: [] for own in frames}
    for own, track, pose in zip(frame, tracks, points.tolist(), strict=True):
        rects[own].append(annorect(pose, track))
    return {"annolist": [{"image": [{"name": split.names[own]}], "annorect": rects[own]} for own in frames]}


def _annotations(split: Sequences, frames: range, frame: list[int], tracks: list[int | None], points: Array) -> Json:
    ids = {own: own if split.ids[own] is None else split.ids[own] for own in frames}
    slots = np.zeros((len(points), 17, 4))  # x, y, flag, score
    for slot, name in enumerate(Skeleton.named("posetrack18").names):
        if name in JOINTS:
            x, y, score = points[:, JOINTS.index(name)].T
            slots[:, slot] = np.nan_to_num(np.stack([x, y, ~np.isnan(x), score], 1))
    columns = slots[..., :3].reshape(-1, 51).tolist(), slots[..., 3].tolist()
    return {
        "images": [{"id": ids[own], "file_name": split.names[own]} for own in frames],
        "annotations": [
            {"image_id": ids[own], "category_id": 1, "keypoints": keypoints, "scores": scores}
            | ({} if track is None else {"track_id": track})
            for own, track, keypoints, scores in zip(frame, tracks, *columns, strict=True)
        ],
        "categories": [{"id": 1, "name": "person", "keypoints": ORDERS["posetrack18"]}],
    }
