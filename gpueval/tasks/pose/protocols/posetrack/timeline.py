"""A view of the scene on the host, and the one-to-one matching of joints that CLEAR and HOTA share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np

from gpueval.structures.joints import COUNT
from gpueval.structures.poses import NO_TRACK
from gpueval.structures.scores import Array
from gpueval.tasks.pose.protocols.posetrack.scene import Scene, View, to_host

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
        cells = keys[:, None] * COUNT + np.arange(COUNT)
        return np.bincount(cells[self.joints], minlength=count * COUNT).reshape(count, COUNT)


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
            timelines.append(cls(sequence, scored, truth, poses, *(column.compress(near) for column in pairs)))
        return timelines

    @cached_property
    def ends(self) -> tuple[Array, Array]:
        """Each pair's joint of a person and of a pose, as one number each."""
        return self.person * COUNT + self.joint, self.pose * COUNT + self.joint

    @cached_property
    def problem(self) -> Array:
        """Each pair's frame and joint as one number."""
        return np.asarray(self.truth.frame[self.person] * COUNT + self.joint)

    def match(self, pairs: Array, costs: Array, filler: Filler, whole_people: bool) -> Array:
        """The cheapest one-to-one choice among `pairs`, for each frame and joint.

        Where everyone on one side has a clear favourite and nobody shares it, that is the answer. The few other
        problems go to scipy, as the matrix that the reference would build, since its layout breaks ties: a line for
        everyone who has the joint, or with `whole_people` for everyone, and `filler(costs, lines)` in other cells.
        """
        chosen = [pairs[:0]]
        for choosers, options in (self.ends, self.ends[::-1]):
            if len(pairs):
                picks, clashes = _favourites(choosers[pairs], options[pairs], costs)
                if not len(clashes):
                    return np.concatenate([*chosen, pairs[picks]])
                problem = self.problem[pairs]
                unsettled = _among(problem, problem[clashes])
                chosen.append(pairs[picks[~unsettled[picks]]])
                pairs, costs = pairs[unsettled], costs[unsettled]
        for own in _groups(self.problem[pairs]):
            chosen.append(self._solve(pairs[own], costs[own], filler, whole_people))
        return np.concatenate(chosen)

    def _solve(self, pairs: Array, costs: Array, filler: Filler, whole_people: bool) -> Array:
        frame, joint = divmod(self.problem[pairs[0]], COUNT)
        lines = []
        for side in (self.truth, self.poses):
            start, end = side.offsets[frame : frame + 2]
            present = side.people[start:end] if whole_people else side.joints[start:end, joint]
            lines.append(start + np.flatnonzero(present))
        ends = self.person[pairs], self.pose[pairs]
        if len(lines[0]) * len(lines[1]) <= _LARGEST_FULL_MATRIX:
            return np.asarray(pairs[_assign(lines, ends, costs, filler)])
        # In a crowd, each cluster of joints that compete gets a matrix of its own.
        chosen = []
        for own in _groups(_clusters(ends[0] - lines[0][0], ends[1] - lines[1][0])):
            some = [end[own] for end in ends]
            chosen.append(pairs[own][_assign([np.unique(end) for end in some], some, costs[own], filler)])
        return np.concatenate(chosen)


def _assign(lines: Sequence[Array], ends: Sequence[Array], costs: Array, filler: Filler) -> Array:
    """A mask of the chosen pairs. `lines` are the matrix's sorted rows and columns, and `ends` each pair's."""
    from scipy.optimize import linear_sum_assignment

    row, column = (line.searchsorted(end) for line, end in zip(lines, ends, strict=True))
    matrix = np.full([len(line) for line in lines], filler(costs, min(map(len, lines))))
    matrix[row, column] = costs
    partners = np.full(len(matrix), -1)
    rows, columns = linear_sum_assignment(matrix)
    partners[rows] = columns
    return np.asarray(partners[row] == column)


def _clusters(rows: Array, columns: Array) -> Array:
    """The connected component of each pair."""
    from scipy.sparse import coo_array, csgraph

    columns = columns + rows.max() + 1
    graph = coo_array((np.ones(len(rows), bool), (rows, columns)), shape=(columns.max() + 1,) * 2)
    return np.asarray(csgraph.connected_components(graph, directed=False)[1][rows])


def _groups(keys: Array) -> list[Array]:
    order = keys.argsort(kind="stable")
    return np.split(order, np.flatnonzero(run_heads(keys[order]))[1:]) if len(keys) else []


def _among(values: Array, few: Array) -> Array:
    few = np.sort(few)
    return np.asarray(few.take(few.searchsorted(values), mode="clip") == values)


def run_heads(keys: Array) -> Array:
    """A mask of the first of each run of equal keys. `np.diff` takes longer to set up than this takes."""
    heads = np.ones(len(keys), bool)
    np.not_equal(keys[1:], keys[:-1], out=heads[1:])
    return heads


def _favourites(choosers: Array, options: Array, costs: Array) -> tuple[Array, Array]:
    """Each chooser's cheapest pair, and the pairs that tie with a favourite or share its option."""
    order = choosers.argsort(kind="stable")
    choosers, costs = choosers[order], costs[order]
    heads = run_heads(choosers)
    best = costs <= np.minimum.reduceat(costs, heads.nonzero()[0])[heads.cumsum() - 1] + _TIE
    picks = order[best]
    by_option = picks[options[picks].argsort(kind="stable")]
    return picks, np.concatenate([picks[~run_heads(choosers[best])], by_option[~run_heads(options[by_option])]])
