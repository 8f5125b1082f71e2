"""CLEAR MOT for each joint of each sequence, as poseval runs it through py-motmetrics."""

from dataclasses import dataclass

import numpy as np

from gpueval.protocols.posetrack.joints import COUNT
from gpueval.protocols.posetrack.scene import CLOSE, Array, ratio
from gpueval.protocols.posetrack.timeline import Timeline


@dataclass(frozen=True)
class ClearCounts:
    """[frames, 15] each."""

    objects: Array
    predictions: Array
    pairs: Array
    switches: Array
    distance: Array

    def metrics(self, counted: Array, dummies: int = 0) -> dict[str, Array]:
        """Over a mask of frames. A dummy is one missed object and one false positive of every joint."""
        objects, predictions, pairs, switches, distance = (count[counted].sum(0) for count in vars(self).values())
        objects, predictions = objects + dummies, predictions + dummies
        return {
            "MOTA": 1 - ratio(objects + predictions - 2 * pairs + switches, objects),
            "MOTP": np.where(pairs > 0, 1 - ratio(distance, pairs), 0.0),
            "precision": ratio(pairs, predictions),
            "recall": ratio(pairs, objects),
        }


def match_tracks(timeline: Timeline) -> tuple[Array, Array]:
    """The matched pairs of the timeline, and which of them are switches.

    One step settles the n-th frame of every sequence, for all joints.
    """
    slots = timeline.truth.identity[timeline.person] * COUNT + timeline.joint
    tracks = timeline.poses.identity[timeline.pose]
    # A person's or a pose's joint, as one number.
    truth_ends, pose_ends = (rows * COUNT + timeline.joint for rows in (timeline.person, timeline.pose))
    truth_taken, pose_taken = (np.zeros(side.joints.size, bool) for side in (timeline.truth, timeline.poses))
    partners = np.full(timeline.truth.joints.size, -1)

    matched = [np.zeros(0, np.int64)]
    for pairs in _steps(timeline):
        lasting = pairs[partners[slots[pairs]] == tracks[pairs]]
        # A pose's pairs are in ground-truth order, so of two people who last had it the first keeps it.
        lasting = lasting[np.unique(pose_ends[lasting], return_index=True)[1]]
        truth_taken[truth_ends[lasting]] = pose_taken[pose_ends[lasting]] = True
        matched.append(lasting)
        free = pairs[~(truth_taken[truth_ends[pairs]] | pose_taken[pose_ends[pairs]])]
        if len(free):
            fresh = timeline.match(free, timeline.distance[free], _prohibitive, whole_people=False)
            fresh = fresh[truth_ends[fresh].argsort()]  # matters only where the ground truth repeats an id
            partners[slots[fresh]] = tracks[fresh]
            matched.append(fresh)

    history = np.concatenate(matched)
    history = history[slots[history].argsort(kind="stable")]
    return history, (np.diff(slots[history], prepend=-1) == 0) & (np.diff(tracks[history], prepend=-1) != 0)


def count_clear(timeline: Timeline) -> ClearCounts:
    matched, switched = match_tracks(timeline)
    cells = timeline.truth.frame[timeline.person[matched]] * COUNT + timeline.joint[matched]
    sums = (
        np.bincount(cells, weights, len(timeline.scored) * COUNT).reshape(-1, COUNT)
        for weights in (None, switched, timeline.distance[matched])
    )
    return ClearCounts(timeline.truth.joints_per_frame, timeline.poses.joints_per_frame, *sums)


def last_frames(timeline: Timeline) -> Array:
    """A mask of each sequence's last scored frame."""
    frames, last = np.flatnonzero(timeline.scored), np.zeros_like(timeline.scored)
    last[frames[np.diff(timeline.sequence[frames], append=-1) != 0]] = True
    return last


def _steps(timeline: Timeline) -> list[Array]:
    earlier = timeline.scored.cumsum() - timeline.scored
    step_of_frame = earlier - earlier[np.searchsorted(timeline.sequence, timeline.sequence)]
    close = np.flatnonzero(timeline.distance <= CLOSE)
    steps = step_of_frame[timeline.truth.frame[timeline.person[close]]]
    return np.split(close[steps.argsort(kind="stable")], np.bincount(steps).cumsum()[:-1])


def _prohibitive(costs: Array, lines: int) -> float:
    """Dearer than all real pairs together, so that as many of those are made as can be."""
    return float(2 * lines * (costs.max() + 1) + 1)
