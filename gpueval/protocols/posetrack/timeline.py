"""A view of the scene on the host, and the one-to-one matching of joints that CLEAR and HOTA share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np

from gpueval.protocols.posetrack.joints import COUNT
from gpueval.protocols.posetrack.scene import Array, Scene, View, to_host
from gpueval.protocols.posetrack.tables import NO_TRACK

_TIE = 1e-9  # costs this close could swap places in the solver's sums, so the solver decides
_LARGEST_FULL_MATRIX = 1 << 16

Filler = Callable[[Array, int], float]


@dataclass(frozen=True)
class Side:
    sequence: Array  # of each frame
    frame: Array
    track: Array
    people: Array  # bool [N]
    joints: Array  # bool [N, 15]
    per_frame: Array  # how many people

    @cached_property
    def identity(self) -> Array:
        """Numbers from 0 for the tracks of all sequences."""
        ids, number = np.unique(self.track, return_inverse=True)
        return np.unique(self.sequence[self.frame] * len(ids) + number, return_inverse=True)[1]

    @cached_property
    def offsets(self) -> Array:
        return np.searchsorted(self.frame, np.arange(len(self.sequence) + 1))

    @cached_property
    def joints_per_frame(self) -> Array:
        return self.count_joints(self.frame, len(self.sequence))

    @property
    def untracked(self) -> Array:
        """The frame of each person who has a joint and no id."""
        return np.asarray(self.frame[(self.track == NO_TRACK) & self.joints.any(1)])

    def count_joints(self, keys: Array, count: int) -> Array:
        """[count, 15]: how many rows of each key have each joint."""
        return np.stack([np.bincount(keys[has], minlength=count) for has in self.joints.T], 1)


@dataclass(frozen=True)
class Timeline:
    sequence: Array  # of each frame
    scored: Array  # bool, of each frame
    truth: Side
    poses: Side
    # The near pairs of joints.
    person: Array
    pose: Array
    joint: Array
    distance: Array

    @classmethod
    def of_views(cls, scene: Scene, views: Sequence[View]) -> list["Timeline"]:
        """One timeline for each view, for one host read."""
        tensors = [scene.truth.frames.sequence, scene.person, scene.pose, scene.joint, scene.distance]
        for view in views:
            tensors += [view.headless, view.frames, view.near]
            for rows, kept in ((scene.people, view.truth), (scene.poses, view.poses)):
                tensors += [rows.frame, rows.track, kept.people, kept.joints, kept.per_frame]
        arrays = iter(to_host(*tensors))
        sequence, *pairs = islice(arrays, 5)
        timelines = []
        for _ in views:
            headless, scored, near = islice(arrays, 3)
            scene.require_heads(headless)
            truth, poses = Side(sequence, *islice(arrays, 5)), Side(sequence, *islice(arrays, 5))
            timelines.append(cls(sequence, scored, truth, poses, *(column[near] for column in pairs)))
        return timelines

    def match(self, pairs: Array, costs: Array, filler: Filler, whole_people: bool) -> Array:
        """The cheapest one-to-one choice among `pairs`, for each frame and joint.

        Where everyone on one side has a clear favourite and nobody shares it, that is the answer. The few other
        problems go to scipy, as the matrix that the reference would build, since its layout breaks ties: a line for
        everyone who has the joint, or with `whole_people` for everyone, and `filler(costs, lines)` in other cells.
        """
        chosen = []
        for ends, other_ends in ((self.person, self.pose), (self.pose, self.person)):
            joint, problem = self.joint[pairs], self._problem(pairs)
            picks, clashes = _favourites(ends[pairs] * COUNT + joint, other_ends[pairs] * COUNT + joint, costs)
            unsettled = np.isin(problem, problem[clashes])
            chosen.append(pairs[picks[~unsettled[picks]]])
            pairs, costs = pairs[unsettled], costs[unsettled]
        if len(pairs):
            problem = self._problem(pairs)
            order = problem.argsort(kind="stable")
            for own in np.split(order, np.flatnonzero(np.diff(problem[order])) + 1):
                chosen.append(self._solve(pairs[own], costs[own], filler, whole_people))
        return np.concatenate(chosen)

    def _problem(self, pairs: Array) -> Array:
        return np.asarray(self.truth.frame[self.person[pairs]] * COUNT + self.joint[pairs])

    def _solve(self, pairs: Array, costs: Array, filler: Filler, whole_people: bool) -> Array:
        from scipy.optimize import linear_sum_assignment

        ends = self.person[pairs], self.pose[pairs]
        frame, joint = self.truth.frame[ends[0][0]], self.joint[pairs[0]]
        lines = []
        for side in (self.truth, self.poses):
            start, end = side.offsets[frame : frame + 2]
            lines.append(
                start + np.flatnonzero(side.people[start:end] if whole_people else side.joints[start:end, joint])
            )
        if len(lines[0]) * len(lines[1]) > _LARGEST_FULL_MATRIX:
            lines = [np.unique(end) for end in ends]
        row, column = (line.searchsorted(end) for line, end in zip(lines, ends, strict=True))
        matrix = np.full([len(line) for line in lines], filler(costs, min(map(len, lines))))
        matrix[row, column] = costs
        partners = np.full(len(matrix), -1)
        rows, columns = linear_sum_assignment(matrix)
        partners[rows] = columns
        return np.asarray(pairs[partners[row] == column])


def _favourites(choosers: Array, options: Array, costs: Array) -> tuple[Array, Array]:
    """Each chooser's cheapest pair, and the pairs that tie with a favourite or share its option."""
    order = choosers.argsort(kind="stable")
    choosers, costs = choosers[order], costs[order]
    firsts = np.flatnonzero(np.diff(choosers, prepend=-1))
    least = np.repeat(np.minimum.reduceat(costs, firsts), np.diff(firsts, append=len(order)))
    best = costs <= least + _TIE
    picks, pickers = order[best], choosers[best]
    by_option = picks[options[picks].argsort(kind="stable")]
    return picks, np.concatenate([picks[1:][np.diff(pickers) == 0], by_option[1:][np.diff(options[by_option]) == 0]])
