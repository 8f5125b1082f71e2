"""CLEAR MOT for each joint of each sequence, as poseval runs it through py-motmetrics."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from gpueval.structures.joints import COUNT
from gpueval.structures.scores import Array, ratio
from gpueval.tasks.pose.protocols.posetrack.scene import CLOSE
from gpueval.tasks.pose.protocols.posetrack.timeline import Timeline, run_heads


@dataclass(frozen=True)
class ClearCounts:
    """[frames, 15] each, or sums of those over frames."""

    objects: Array
    predictions: Array
    pairs: Array
    switches: Array
    distance: Array

    @property
    def misses(self) -> Array:
        return np.asarray(self.objects - self.pairs)

    @property
    def false_positives(self) -> Array:
        return np.asarray(self.predictions - self.pairs)

    def map(self, change: Callable[[Array], Array]) -> "ClearCounts":
        return ClearCounts(*map(change, vars(self).values()))

    def counting(self, frames: Array, dummies: Array) -> "ClearCounts":
        """From two masks of frames. A dummy is one missed object and one false positive of every joint."""
        real = self.map(lambda count: count * (frames & ~dummies)[:, None])
        return replace(real, objects=real.objects + dummies[:, None], predictions=real.predictions + dummies[:, None])

    def total(self) -> "ClearCounts":
        return self.map(lambda count: count.sum(0))

    def metrics(self) -> dict[str, Array]:
        return {
            "MOTA": 1 - ratio(self.misses + self.false_positives + self.switches, self.objects),
            "MOTP": np.where(self.pairs > 0, 1 - ratio(self.distance, self.pairs), 0.0),
            "precision": ratio(self.pairs, self.predictions),
            "recall": ratio(self.pairs, self.objects),
        }


def match_tracks(timeline: Timeline) -> tuple[Array, Array]:
    """The matched pairs of the timeline, by ground-truth track, joint and time, and which of them are switches.

    One step settles the n-th frame of every sequence, for all joints.
    """
    slots = timeline.truth.identity[timeline.person] * COUNT + timeline.joint
    tracks = timeline.poses.identity[timeline.pose]
    truth_ends, pose_ends = timeline.ends
    truth_taken, pose_taken = (np.zeros(side.joints.size, bool) for side in (timeline.truth, timeline.poses))
    partners = np.full(timeline.truth.joints.size, -1)

    matched = [np.zeros(0, np.int64)]
    for pairs in _steps(timeline):
        lasting = pairs[partners[slots[pairs]] == tracks[pairs]]
        # A pose's pairs are in ground-truth order, so of two people who last had it the first keeps it.
        lasting = lasting[pose_ends[lasting].argsort(kind="stable")]
        lasting = lasting[run_heads(pose_ends[lasting])]
        truth_taken[truth_ends[lasting]] = pose_taken[pose_ends[lasting]] = True
        matched.append(lasting)
        free = pairs[~(truth_taken[truth_ends[pairs]] | pose_taken[pose_ends[pairs]])]
        if len(free):
            fresh = timeline.match(free, timeline.distance[free], _prohibitive, whole_people=False)
            fresh = fresh[truth_ends[fresh].argsort()]  # matters only where the ground truth repeats an id
            partners[slots[fresh]] = tracks[fresh]
            matched.append(fresh)

    history = np.concatenate(matched)
    history = history[_order(slots[history])]
    return history, ~run_heads(slots[history]) & run_heads(tracks[history])


def count_clear(timeline: Timeline, matched: Array, switched: Array) -> ClearCounts:
    cells = timeline.problem[matched]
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
    return np.split(close[_order(steps)], np.bincount(steps).cumsum()[:-1])


def _order(keys: Array) -> Array:
    """A stable sort. NumPy has a radix sort for 16 bits and fewer."""
    return keys.astype(np.min_scalar_type(keys.max(initial=0))).argsort(kind="stable")


def _prohibitive(costs: Array, lines: int) -> float:
    """Dearer than all real pairs together, so that as many of those are made as can be."""
    return float(2 * lines * (costs.max() + 1) + 1)
