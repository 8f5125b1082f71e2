"""What became of each joint in the matching behind PoseTrack's AP, and what each kind of error costs."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from gpueval.errors import listing
from gpueval.ops.groups import by_falling_score
from gpueval.ops.pose_matching import lengths
from gpueval.ops.resampling import RankedLists, resampled_counts
from gpueval.report.content import Cell, HeatMap, Section, Sheet
from gpueval.structures.joints import COUNT, JOINTS, Skeleton
from gpueval.structures.scores import FALSE_POSITIVE, IGNORED, TRUE_POSITIVE
from gpueval.tasks.pose.protocols.posetrack.precision import match_poses, rank_joints
from gpueval.tasks.pose.protocols.posetrack.scene import CLOSE, Scene, View
from gpueval.tasks.thresholds import OperatingPoints

_NOTABLE_SHIFT, _LEAST_SAMPLES, _MAP_REACH = 0.15, 10, 1.0  # the first and the last in head sizes
_ADVICE = {
    "swapped": "left and right are confused, so check the order of the joints and the flip test",
    "misplaced": "people are found, but joints lie over half a head size from their place",
    "unlabelled": "joints are predicted that the ground truth lacks, so hidden ones should score lower",
    "duplicate": "people get more than one pose, so check NMS or lower oks_threshold",
    "stray": "poses fit nobody who is labelled",
    "joint missed": "people are found without some of their joints, so keep weak joints for AP",
    "person missed": "people get no pose at all, so check the detector and box_threshold",
}


class JointMatches:
    """Masks are [poses, 15] or [people, 15]."""

    def __init__(self, scene: Scene, view: View, ap_without_truth: float) -> None:
        self.scene, self.view, self.ap_without_truth = scene, view, ap_without_truth
        self.outcomes, winners = match_poses(scene, view, "torch")
        self.assigned = winners >= 0
        self.person = self.assigned.nonzero()[:, 0]
        self.pose = winners[self.person]
        self.found = self.of_people(self.outcomes == TRUE_POSITIVE)

    def resampled_map(self, copies: Tensor) -> Tensor:
        """[R]: the mAP of data sets that hold each sequence `copies[r, s]` times, one whole copy after another."""
        outcomes, joint, sequence, score = self._ranked(self.outcomes)
        positives = resampled_counts(*self._labelled(self.view.truth.joints), COUNT, copies)
        ap = RankedLists(outcomes, joint, sequence, score).ap(positives, None, copies)
        return self._by_the_rules(ap, positives, resampled_counts(joint, sequence, COUNT, copies)).nanmean(1)

    def map_by_sequence(self, count: int) -> tuple[Tensor, Tensor]:
        """The official mAP, which counts a joint that never occurs as 0, and the mean over the labelled joints."""
        ap, positives, predicted = self._ap(self.outcomes, self.view.truth.joints, count)
        official = self._by_the_rules(ap, positives, predicted)
        return official.nanmean(1), ap.masked_fill(positives == 0, np.nan).nanmean(1)

    def error_section(self) -> Section:
        false, missed = self.kinds
        labelled = self.view.truth.joints
        # A joint that lies in the wrong place is put right where the person has it. Other false ones are dropped.
        has_place = self._of_poses(labelled)
        repaired = torch.full_like(self.outcomes, IGNORED).masked_fill_(has_place, TRUE_POSITIVE)
        before = self._ap(self.outcomes, labelled)
        official, is_labelled = self._by_the_rules(*before), before[1] > 0
        baseline = float(official.nanmean())

        def gain(outcomes: Tensor, labelled: Tensor) -> float:
            ap, positives, predicted = self._ap(outcomes, labelled)
            # A joint that was only ever missed has no fault left.
            ap = ap.masked_fill(positives + predicted == 0, 1)
            return float(torch.where(is_labelled, ap, official).nanmean()) - baseline

        gains = {kind: gain(torch.where(mask, repaired, self.outcomes), labelled) for kind, mask in false.items()}
        gains |= {kind: gain(self.outcomes, labelled & ~mask) for kind, mask in missed.items()}
        counts = {kind: mask.sum(0).tolist() for kind, mask in (false | missed).items()}
        ranked = sorted(gains, key=lambda kind: (-np.nan_to_num(gains[kind]), -sum(counts[kind])))

        findings = []
        if gains[worst := ranked[0]] > 0:
            findings = [
                f"The costliest error is '{worst}': {_ADVICE[worst]}. It is commonest at "
                f"{JOINTS[np.argmax(counts[worst])]}, and fixing it alone would raise mAP from {baseline:.3f} to "
                f"{baseline + gains[worst]:.3f}."
            ]
        elif sum(counts[worst]):
            findings = [f"No kind of error alone costs any AP. The commonest is '{worst}': {_ADVICE[worst]}."]
        rows = [(kind, sum(counts[kind]), gains[kind]) for kind in ranked]
        sheet = Sheet("errors", ["kind", "joints", "mAP regained"], rows, "the gain in mAP as a fraction")
        return Section("Errors by kind", findings, [sheet, Sheet.of("errors by joint", {"joint": JOINTS, **counts})])

    def shift_section(self) -> Section:
        """How far each joint of an assigned pose lies from its place. Swapped joints are left out."""
        usable = (self.view.poses.joints & ~self.kinds[0]["swapped"])[self.pose] & self.view.truth.joints[self.person]
        offsets, shown = self._offsets(list(range(COUNT))).cpu().numpy(), usable.cpu().numpy()
        rows: list[list[Cell]] = []
        shifts = []
        for joint in np.flatnonzero(shown.any(0)):
            own = offsets[shown[:, joint], joint]
            x, y = np.median(own, 0).tolist()
            rows.append([JOINTS[joint], x, y, float(np.median(np.hypot(*own.T)))])
            for value, (low, high) in ((x, ("left", "right")), (y, ("up", "down"))):
                if abs(value) >= _NOTABLE_SHIFT and len(own) >= _LEAST_SAMPLES:
                    shifts.append((abs(value), f"{JOINTS[joint]} {high if value > 0 else low} by {abs(value):.2f}"))
        if not rows:
            return Section("Place of the joints", ["No pose fits a labelled person."])
        named = listing((text for _, text in sorted(shifts, reverse=True)), 4)
        findings = [f"Joints are shifted, at the median and in head sizes: {named}."] * bool(shifts)
        reach = (-_MAP_REACH, _MAP_REACH)
        right, down = offsets[shown].T
        counts = np.histogram2d(down, right, bins=41, range=[reach, reach])[0]
        plot = HeatMap("Joint error", "right / head size", "down / head size", counts, x_range=reach, y_range=reach)
        sheet = Sheet("shifts", ["joint", "median right", "median down", "median distance"], rows, "in head sizes")
        return Section("Place of the joints", findings, [sheet], [plot])

    @cached_property
    def points(self) -> OperatingPoints:
        outcomes, joint, _, score = (column.cpu().numpy() for column in self._ranked(self.outcomes))
        labelled = self.view.truth.joints.sum(0).cpu().numpy()
        return OperatingPoints(joint, score, outcomes == TRUE_POSITIVE, labelled, JOINTS, "joint")

    def at(self, score: float | None) -> tuple[Tensor, Tensor]:
        """Masks of the predicted joints that a threshold or the best keeps, and of the labelled ones found."""
        kept = self.scene.poses.points[..., 2] >= self.points.compared(score)
        return kept, self.found & self.of_people(kept)

    def distances(self) -> Tensor:
        """Of each predicted joint from that of its pose's person, in head sizes, or NaN."""
        own = lengths(self._offsets(list(range(COUNT))))
        return torch.full_like(self.scene.poses.points[..., 0], torch.nan).index_copy_(0, self.pose, own)

    @cached_property
    def best_threshold(self) -> float:
        """The least score of the joints whose hits outnumber their false positives the most. -inf keeps all."""
        outcomes, _, _, score = self._ranked(self.outcomes)
        order = by_falling_score(score)
        score, lead = score[order], (2 * outcomes[order].long() - 1).cumsum(0)
        lead[:-1] *= score.diff() != 0  # no threshold parts equal scores
        return float(score[lead.argmax()]) if len(lead) and lead.max() > lead[-1].clamp(min=0) else -np.inf

    @cached_property
    def kinds(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The false positives by kind, and the labelled joints that nothing aims at."""
        scene, labelled, predicted = self.scene, self.view.truth.joints, self.view.poses.joints
        false, mirrored = self.outcomes == FALSE_POSITIVE, Skeleton(JOINTS).mirrored
        on_other_side = torch.zeros_like(false)
        on_other_side[self.pose] = (lengths(self._offsets(mirrored)) <= CLOSE) & labelled[self.person][:, mirrored]
        has_place, assigned = self._of_poses(labelled), self._of_poses(torch.ones_like(labelled))
        close, on_someone = self.view.near & (scene.distance <= CLOSE), torch.zeros_like(false)
        on_someone[scene.pose[close], scene.joint[close]] = True
        repeats = (2 * on_someone.sum(1) >= predicted.sum(1))[:, None]
        return {
            "swapped": false & on_other_side,
            "misplaced": false & ~on_other_side & has_place,
            "unlabelled": false & ~on_other_side & ~has_place & assigned,
            "duplicate": false & ~assigned & repeats,
            "stray": false & ~assigned & ~repeats,
        }, {
            "joint missed": labelled & self.of_people(~predicted),
            "person missed": labelled & ~self.assigned[:, None],
        }

    def _offsets(self, joints: list[int]) -> Tensor:
        """[assigned, 15, 2]: from these joints of each person to the joints of their pose, in head sizes."""
        true = self.scene.people.points[self.person][:, joints, :2]
        return (self.scene.poses.points[self.pose, :, :2] - true) / self.scene.head_sizes[self.person, None, None]

    def of_people(self, of_poses: Tensor, blank: float = 0) -> Tensor:
        return of_poses.new_full(self.view.truth.joints.shape, blank).index_copy_(0, self.person, of_poses[self.pose])

    def _of_poses(self, of_people: Tensor) -> Tensor:
        return torch.zeros_like(self.view.poses.joints).index_copy_(0, self.pose, of_people[self.person])

    @cached_property
    def _ranking(self) -> Tensor:
        return rank_joints(self.scene.poses)

    def _ranked(self, outcomes: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The outcome, joint, sequence and score of the joints that count, by joint and then rank."""
        joint, rank = (outcomes.T.gather(1, self._ranking) != IGNORED).nonzero(as_tuple=True)
        pose, poses = self._ranking[joint, rank], self.scene.poses
        sequence = self.scene.truth.frames.sequence[poses.frame[pose]]
        return outcomes[pose, joint], joint, sequence, poses.points[pose, joint, 2]

    def _labelled(self, mask: Tensor) -> tuple[Tensor, Tensor]:
        person, joint = mask.nonzero(as_tuple=True)
        return joint, self.scene.truth.frames.sequence[self.scene.people.frame[person]]

    def _ap(self, outcomes: Tensor, labelled: Tensor, sequences: int | None = None) -> list[Tensor]:
        """AP, labelled joints and predicted joints, [sequences, 15] each, or [1, 15] for all together."""
        ranked, joint, sequence, _ = self._ranked(outcomes)
        true_joint, true_sequence = self._labelled(labelled)
        stride, size = (0, COUNT) if sequences is None else (COUNT, sequences * COUNT)
        lists, order = (sequence * stride + joint).sort(stable=True)
        positives = (true_sequence * stride + true_joint).bincount(minlength=size)
        ap = RankedLists(ranked[order], lists).ap(positives[None], None)
        return [values.view(-1, COUNT) for values in (ap, positives, lists.bincount(minlength=size))]

    def _by_the_rules(self, ap: Tensor, positives: Tensor, predicted: Tensor) -> Tensor:
        return ap.masked_fill((positives == 0) & (predicted > 0), self.ap_without_truth)
