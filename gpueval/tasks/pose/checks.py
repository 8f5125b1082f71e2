"""The checks under PoseTrack's rules."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from gpueval.structures.joints import Skeleton
from gpueval.structures.poses import NO_SCORE, NO_TRACK, Poses, Truth
from gpueval.structures.scores import Array
from gpueval.structures.tables import Detections, Objects
from gpueval.tasks.checks import coverage, readings
from gpueval.tasks.checks.inputs import Inputs
from gpueval.tasks.checks.repeats import repeated_predictions
from gpueval.tasks.checks.rereading import Rereading
from gpueval.tasks.checks.truth import check_truth

_SHORTEST_RUN = 0.1  # of all frames; in a video, a detector may lose everyone for a while


def around(poses: Poses) -> Tensor:
    """The corners of each pose's box, NaN where it has no joint. `ops.pose_matching.bounds` is slower on the host."""
    x, y = np.ascontiguousarray(poses.points.numpy()[..., :2].T)
    return torch.from_numpy(np.stack([np.fmin.reduce(x), np.fmin.reduce(y), np.fmax.reduce(x), np.fmax.reduce(y)], 1))


def check_poses(truth: Truth, objects: Objects, poses: Poses, mean_ap: Callable[[Poses], float]) -> list[str]:
    scores = poses.points.numpy()[..., 2]
    if not (joints := int((~np.isnan(poses.points.numpy()[..., 0])).sum())):
        return ["There are no predicted joints at all."]
    found = Detections(
        poses.frame, torch.zeros_like(poses.frame), torch.from_numpy(np.nansum(scores, 1)), around(poses)
    )
    inputs = Inputs(found, objects, truth.names)
    notes = check_truth(inputs, may_be_empty=True)
    if unscored := int((scores == NO_SCORE).sum()):
        notes.append(f"{unscored:,} of {joints:,} predicted joints have no score of their own, and rank last.")
    others = [readings.y_first(), *readings.shifted_frames(len(truth.names))]

    def sides(rows: Array, people: Array) -> Iterator[readings.Reading]:
        points = poses.points.numpy()[rows, :, :2], truth.people.points.numpy()[people, :, :2]
        return readings.mirrored(*points, Skeleton.named("posetrack17").mirrored)

    rereading = Rereading(
        inputs, "mAP", lambda own: mean_ap(own.apply(poses, points="points")), others, of_matches=sides
    )
    notes += rereading.warnings() + coverage.missing_frames(inputs, _SHORTEST_RUN)
    return notes + repeated_predictions(inputs) + (_untracked(truth, poses) or _numbered_anew(truth, poses, inputs))


def _untracked(truth: Truth, poses: Poses) -> list[str]:
    found, labelled = (_track_lengths(truth, own) for own in (poses, truth.people))
    if found.sum() < 10 or (once := int((found == 1).sum())) < 0.9 * found.sum() or labelled.sum() < 2 * len(labelled):
        return []
    return [
        f"{once:,} of {found.sum():,} poses have a track_id that occurs only once, so every match is an identity "
        "switch and MOTA says nothing of the model. Link the poses into tracks, or leave track_id out to get AP alone."
    ]


def _numbered_anew(truth: Truth, poses: Poses, inputs: Inputs) -> list[str]:
    """Ids that are only places in each frame's list never reach its length, and jump from person to person."""
    frame, track = poses.frame.numpy(), poses.track.numpy()
    if (track == NO_TRACK).any() or (track - track.min() >= inputs.found_per_frame[frame]).any():
        return []
    found, labelled = _jumps(truth, poses, inputs.found.box), _jumps(truth, truth.people, inputs.objects.box)
    if found.sum() < 10 or found.mean() < max(0.2, 4 * labelled.sum() / max(len(labelled), 1)):
        return []
    return [
        f"Each track_id is only the pose's place in its frame, and {found.mean():.0%} of the time it jumps to another "
        "person, so MOTA says little of the model. Link the poses into tracks, or leave track_id out to get AP alone."
    ]


def _jumps(truth: Truth, poses: Poses, box: Tensor) -> Array:
    """For each pose but a track's first, whether its box misses the one before."""
    frame, track = poses.frame.numpy(), poses.track.numpy()
    order = np.lexsort((frame, track))
    corners, sequence = box.numpy()[order], truth.frames.sequence.numpy()[frame[order]]
    apart = ((corners[1:, :2] > corners[:-1, 2:]) | (corners[:-1, :2] > corners[1:, 2:])).any(1)
    return np.extract((np.diff(track[order]) == 0) & (np.diff(sequence) == 0), apart)


def _track_lengths(truth: Truth, poses: Poses) -> Array:
    track, sequence = poses.track.numpy(), truth.frames.sequence.numpy()[poses.frame.numpy()]
    keys = track * len(truth.names) + sequence
    return np.unique(keys[track != NO_TRACK], return_counts=True)[1]
