"""Per-joint average precision."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gpueval.ops.curves import precision_scan
from gpueval.ops.groups import by_falling_score
from gpueval.ops.pose_matching import assign_poses
from gpueval.structures.joints import COUNT, JOINTS
from gpueval.structures.poses import Poses
from gpueval.structures.scores import IGNORED, TRUE_POSITIVE, Array, Curve, ratio
from gpueval.tasks.pose.protocols.posetrack.scene import CLOSE, Scene, View, to_host


@dataclass(frozen=True)
class Precision:
    """One value for each joint."""

    ap: Array
    precision: Array
    recall: Array
    positives: Array
    curves: dict[str, Curve]


def match_poses(scene: Scene, view: View, backend: str) -> tuple[Tensor, Tensor]:
    """The int8 outcome of every predicted joint, [N, 15], and the pose that each person gets, or -1.

    A joint that is absent or cleaned away is `IGNORED`.
    """
    close = view.near & (scene.distance <= CLOSE)
    joints = view.truth.joints.sum(1).clamp_(min=1)
    frames = scene.poses.frame, scene.people.frame
    winners = assign_poses(scene.pose, scene.person, close, joints, *frames, backend=backend)
    hits = close & (winners.index_select(0, scene.person) == scene.pose)
    outcomes = hits.new_zeros(len(scene.poses) * COUNT, dtype=torch.int32)
    outcomes.index_add_(0, scene.pose * COUNT + scene.joint, hits.int())
    return outcomes.view(-1, COUNT).to(torch.int8).masked_fill_(~view.poses.joints, IGNORED), winners


def rank_joints(poses: Poses) -> Tensor:
    """[15, N]: the rows by each joint's falling score. Among equal scores the later one ranks first."""
    return len(poses) - 1 - by_falling_score(poses.points[..., 2].T.flip(1).contiguous())


def average_precision(scene: Scene, view: View, outcomes: Tensor, without_truth: float, backend: str) -> Precision:
    """`without_truth` is the AP of a joint that has predictions and no ground truth."""
    scores, ranking = scene.poses.points[..., 2].T, rank_joints(scene.poses)
    ranked = outcomes.T.gather(1, ranking)
    offsets = torch.arange(COUNT + 1, device=ranked.device) * len(outcomes)
    scans = (scan.view(ranked.shape) for scan in precision_scan(ranked.flatten(), offsets, backend=backend))
    columns = to_host(view.headless, view.truth.joints.sum(0), ranked, scores.gather(1, ranking), *scans)
    headless, positives, outcome, score, hits, precision, envelope = columns
    scene.require_heads(headless)

    judged, found = outcome != IGNORED, outcome == TRUE_POSITIVE
    predicted, true = judged.sum(1), found.sum(1)
    area = np.array([envelope[joint, found[joint]].sum() for joint in range(COUNT)])
    ap, recall = (np.where(positives > 0, ratio(top, positives), without_truth) for top in (area, true))
    curves = {
        f"PR/{name}": {
            "recall": ratio(hits[joint, judged[joint]], positives[joint]),
            "precision": precision[joint, judged[joint]],
            "score": score[joint, judged[joint]],
        }
        for joint, name in enumerate(JOINTS)
    }
    ap, last, recall = (np.where(predicted > 0, value, 0.0) for value in (ap, ratio(true, predicted), recall))
    return Precision(ap, last, recall, positives, curves)
