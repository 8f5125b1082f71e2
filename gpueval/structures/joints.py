"""PoseTrack's joints, and the other orders in which files and models give them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gpueval.errors import OptionError, listing, require_choice

COCO_SIGMAS = tuple(n / 1000 for n in (26, 25, 25, 35, 35, 79, 79, 72, 72, 62, 62, 107, 107, 87, 87, 89, 89))

JOINTS = (
    *("right_ankle", "right_knee", "right_hip", "left_hip", "left_knee", "left_ankle"),
    *("right_wrist", "right_elbow", "right_shoulder", "left_shoulder", "left_elbow", "left_wrist"),
    *("neck", "nose", "head_top"),
)
COUNT = len(JOINTS)
NECK, NOSE, HEAD_TOP = 12, 13, 14
SHOULDERS = slice(8, 10)
GROUPS = {
    "Head": [HEAD_TOP, NECK, NOSE],
    "Shou": [8, 9],
    "Elb": [7, 10],
    "Wri": [6, 11],
    "Hip": [2, 3],
    "Knee": [1, 4],
    "Ankl": [0, 5],
}

_PAIRED = ("ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
_BELOW_EYES = tuple(f"{side}_{part}" for part in _PAIRED for side in ("left", "right"))
ORDERS = {
    "coco": ("nose", "left_eye", "right_eye", *_BELOW_EYES),
    "posetrack17": JOINTS,
    "posetrack18": ("nose", "head_bottom", "head_top", *_BELOW_EYES),
}

# The scored joints, and then those that count only in the similarity of two predictions.
KNOWN = (*JOINTS, "left_eye", "right_eye", "left_ear", "right_ear")
_SYNONYMS = {"head_bottom": "neck", "upper_neck": "neck"}
# The neck and the head's top take the sigma of the eyes, whose slots they hold.
SIGMAS = tuple(dict(zip(ORDERS["coco"], COCO_SIGMAS, strict=True)).get(name, COCO_SIGMAS[1]) for name in KNOWN)


@dataclass(frozen=True)
class Skeleton:
    """What each slot of a pose holds."""

    names: tuple[str, ...]

    @classmethod
    def named(cls, joints: str | Sequence[str]) -> "Skeleton":
        """From one of `ORDERS`, or a list of joint names."""
        if not isinstance(joints, str | list | tuple) or not all(isinstance(name, str) for name in joints):
            raise OptionError(f"joints must be {listing(ORDERS)} or a list of joint names, not {joints!r:.100}.")
        if isinstance(joints, str) or len(joints) == 1:
            order = joints if isinstance(joints, str) else joints[0]
            require_choice("joints", order, ORDERS)
            joints = ORDERS[order]
        spelled = (re.sub(r"[\s-]", "_", name.strip().casefold()) for name in joints)
        names = tuple(_SYNONYMS.get(name, name) for name in spelled)
        if lacking := [name for name in JOINTS if name not in names and name not in ("neck", "head_top")]:
            raise OptionError(f"The joint names lack {listing(lacking)}. They are: {listing(joints)}.")
        if repeated := [name for name in KNOWN if names.count(name) > 1]:
            raise OptionError(f"The joint names have {listing(repeated)} twice.")
        return cls(names)

    @property
    def inferred(self) -> list[int]:
        """The scored joints that are worked out from others."""
        return [joint for joint in (NECK, HEAD_TOP) if JOINTS[joint] not in self.names]

    @property
    def mirrored(self) -> list[int]:
        """The slot that holds each slot's joint in a mirror."""
        swap = {"left": "right", "right": "left"}
        others = (re.sub("left|right", lambda side: swap[side[0]], name) for name in self.names)
        return [self.names.index(other) if other in self.names else slot for slot, other in enumerate(others)]

    def known(self, points: Tensor) -> Tensor:
        """[N, slots, 3] rows of x, y, score in the order of `KNOWN`, with NaN for the joints that have no slot."""
        absent = points.new_full((len(points), 3), torch.nan)
        return torch.stack([points[:, self.names.index(name)] if name in self.names else absent for name in KNOWN], 1)

    def scored(self, known: Tensor) -> Tensor:
        """The 15 scored joints. As in DetectAndTrack, a lacking neck and head top follow from shoulders and nose."""
        points = known[:, :COUNT].clone()
        middle = known[:, SHOULDERS].mean(1)
        if NECK in self.inferred:
            points[:, NECK] = middle
        if HEAD_TOP in self.inferred:
            points[:, HEAD_TOP] = torch.cat([2 * points[:, NOSE, :2] - points[:, NECK, :2], middle[:, 2:]], 1)
        return points.masked_fill_(points.isnan().any(2, keepdim=True), torch.nan)

    def doubts(self, known: Tensor) -> list[str]:
        """A warning if an order of 17 slots that was assumed looks wrong: a neck is below the nose, an eye above."""
        is_coco = "left_eye" in self.names
        middle = known[:, SHOULDERS, :2].mean(1)
        second, nose = ((known[:, j, :2] - middle).norm(dim=1) for j in (KNOWN.index(self.names[1]), NOSE))
        above, below = torch.stack([second > nose, second < nose]).sum(1).tolist()
        against, agreeing = (below, above) if is_coco else (above, below)
        if against < 10 or against < 4 * agreeing:
            return []
        taken, likely = ("coco", "posetrack18") if is_coco else ("posetrack18", "coco")
        return [f"The 17 joints were read in the {taken} order, but slot 1 suggests joints={likely!r} (--joints)."]
