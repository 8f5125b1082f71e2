"""What makes a pose score suspect."""

import torch

from gpueval.structures.poses import NO_SCORE, Poses


def check_poses(poses: Poses) -> list[str]:
    x, y, score = poses.points.unbind(2)
    flags = ~x.isnan(), score == NO_SCORE, (x.abs() <= 1.5) & (y.abs() <= 1.5)
    joints, unscored, tiny = torch.stack([flag.sum() for flag in flags]).tolist()
    if not joints:
        return ["There are no predicted joints at all."]
    notes = []
    if unscored:
        notes.append(f"{unscored:,} of {joints:,} predicted joints have no score of their own, and rank last.")
    if tiny > 0.9 * joints:
        notes.append("The joints look normalised to 0..1, but must be in pixels: multiply by each image's size.")
    return notes
