"""Keypoint HOTA as the PoseTrack21 kit has it: frames are matched by similarity alone, with no global alignment."""

from dataclasses import dataclass

import numpy as np

from gpueval.structures.joints import COUNT
from gpueval.structures.scores import Array
from gpueval.tasks.pose.protocols.posetrack.scene import REACH
from gpueval.tasks.pose.protocols.posetrack.timeline import Timeline

ALPHAS = np.arange(0.05, 0.99, 0.05)


@dataclass(frozen=True)
class HotaCounts:
    objects: Array  # [sequences, 15]
    predictions: Array  # [sequences, 15]
    hits: Array  # [sequences, 15, alphas]
    association: Array  # [sequences, 15, alphas]: AssA times the hits

    def of_sequence(self, sequence: int) -> "HotaCounts":
        return HotaCounts(*(count[sequence, None] for count in vars(self).values()))

    def by_alpha(self) -> dict[str, Array]:
        """[16, alphas] for the joints and then the total."""
        union = (self.objects + self.predictions).sum(0)[:, None] - self.hits.sum(0)
        # The total weighs each sequence's plain mean over the joints by all of its hits.
        pooled = ((self.association / np.maximum(self.hits, 1)).mean(1) * self.hits.sum(1)).sum(0)
        hits, union = (np.vstack([count, count.sum(0)]) for count in (self.hits.sum(0), union))
        detection = hits / np.maximum(union, 1)
        association = np.vstack([self.association.sum(0), pooled]) / np.maximum(hits, 1)
        return {"HOTA": np.sqrt(detection * association), "DetA": detection, "AssA": association}


def match_frames(timeline: Timeline) -> tuple[Array, Array]:
    """The matched pairs of the timeline, and how many of the alphas each reaches."""
    similarity = np.maximum(timeline.distance * (-1 / REACH) + 1, 0)
    matched = timeline.match(np.arange(len(similarity)), -similarity, lambda *_: 0.0, whole_people=True)
    return matched, np.searchsorted(ALPHAS - np.finfo(float).eps, similarity[matched], side="right")


def count_hota(timeline: Timeline) -> HotaCounts:
    matched, reached = match_frames(timeline)
    truth, poses, sequences = timeline.truth, timeline.poses, int(timeline.sequence[-1]) + 1
    person, pose, joint = timeline.person[matched], timeline.pose[matched], timeline.joint[matched]
    keys = (truth.identity[person] * len(poses.frame) + poses.identity[pose]) * COUNT + joint
    _, firsts, link = np.unique(keys, return_index=True, return_inverse=True)

    # From here on a row is a pair of ids and a joint.
    person, pose, joint = person[firsts], pose[firsts], joint[firsts]
    appearances = sum(
        side.count_joints(side.identity, int(side.identity.max(initial=0)) + 1)[side.identity[rows], joint]
        for side, rows in ((truth, person), (poses, pose))
    )
    cells = timeline.sequence[truth.frame[person]] * COUNT + joint
    hits, association = np.zeros((2, sequences * COUNT, len(ALPHAS)))
    for alpha in range(len(ALPHAS)):
        shared = np.bincount(link, reached > alpha, len(firsts))
        hits[:, alpha] = np.bincount(cells, shared, len(hits))
        association[:, alpha] = np.bincount(cells, shared * shared / (appearances - shared), len(hits))
    objects, predictions = (side.count_joints(timeline.sequence[side.frame], sequences) for side in (truth, poses))
    return HotaCounts(objects, predictions, *(count.reshape(sequences, COUNT, -1) for count in (hits, association)))
