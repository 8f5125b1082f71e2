"""Which metrics a set of results supports, and what KITTI's scoring itself shows to be amiss."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gpueval.errors import listing
from gpueval.structures import kitti as tables
from gpueval.structures.kitti import KittiDetections, KittiLabels, has_axes, has_ground
from gpueval.tasks.detection3d.protocols.kitti.counting import Slots, average_precision
from gpueval.tasks.detection3d.protocols.kitti.rules import DIFFICULTIES, SLOTS, STRICT, TESTS

_LARGEST_ANGLE = 4 * np.pi  # toolkits leave angles unwrapped, by up to a turn


@dataclass(frozen=True)
class Survey:
    """Counts of detections, leaving out DontCare lines, which labels copied as results bring along."""

    labels_lack_3d: bool
    labels_lack_alpha: bool
    by_type: dict[str, int]
    total: int
    with_ground: int
    with_volume: int
    with_alpha: int
    misshapen: int
    misshapen_people: int  # a car's height and width are too alike to show that they are swapped
    in_degrees: int
    inverted: int
    without_image_box: int
    below_every_height: int
    like_the_first: int  # in their 2D box

    @property
    def reported(self) -> list[str]:
        """As in the devkit, aos needs an alpha in every detection. With no detection at all, everything is 0."""
        able = {
            "bbox": True,
            "bev": (self.with_ground or not self.total) and not self.labels_lack_3d,
            "3d": (self.with_volume or not self.total) and not self.labels_lack_3d,
            "aos": self.with_alpha == self.total and not self.labels_lack_alpha,
        }
        return [name for name, can in able.items() if can]

    def warnings(self, categories: Sequence[str]) -> list[str]:
        if not self.total:
            return [
                "There are no detections at all. 3D boxes that the camera does not see do not count as any, "
                "so check that lidar and camera coordinates are not mixed up."
            ]
        notes = []
        if absent := [name for name in categories if not self.by_type[name]]:
            notes.append(f"No detections of {listing(absent)}, so their AP is 0. categories= picks the classes.")
        if 0 < self.with_alpha < self.total:
            notes.append(f"aos is left out, as in the devkit: {self.total - self.with_alpha:,} alphas are -10.")
        if self.with_ground and self.labels_lack_3d:
            notes.append("bev and 3d are left out, because the ground truth has no 3D boxes.")
        if self.in_degrees > self.with_volume / 2:
            notes.append("The headings look like degrees, but must be radians.")
        if self.inverted > self.total / 2:
            notes.append("Most 2D boxes end before they start. They must be x1, y1, x2, y2, not xywh.")
        if self.misshapen > self.with_volume / 2 or self.misshapen_people > self.by_type["Pedestrian"] / 2:
            notes.append(
                f"{self.misshapen / self.with_volume:.0%} of the 3D sizes do not fit their class. Result files need "
                "h, w, l, and these look like l, h, w or another order; annotations and camera boxes in memory need "
                "l, h, w, and lidar boxes l, w, h. If the order is right, check classes=."
            )
        if self.without_image_box > self.total / 2:
            notes.append(
                "The 3D results have no 2D boxes. KITTI ignores a detection under 25 px high in bev and 3d too, so "
                "they count for nothing. With the data set's calib folder, gpueval.score projects them."
            )
        elif self.below_every_height == self.total:
            notes.append("Every 2D box is under 25 px high and is ignored. Boxes must be x1, y1, x2, y2 in pixels.")
        elif self.like_the_first == self.total > 9:
            notes.append("Every detection has the same 2D box, so bbox and aos mean nothing, and none is too small.")
        return notes


def lacks_image_box(detections: KittiDetections) -> Tensor:
    """3D detections whose 2D box is a placeholder, such as all 0 or all -1."""
    return has_ground(detections.box_3d) & _is_placeholder(detections.box)


def _is_placeholder(box: Tensor) -> Tensor:
    return (box == box[:, :1].clamp(max=0)).all(1)


def survey(detections: KittiDetections, labels: KittiLabels, small: Tensor, types: Sequence[str]) -> Survey:
    """`small` says for which difficulties each detection is too small."""
    box, box_3d, axes = detections.box, detections.box_3d, has_axes(detections.box_3d)
    ground, volume, sizes = axes[:, ::2].all(1), axes.all(1), box_3d[:, 3:6].T
    # A vehicle is longest in its length, and a person in their height.
    shapes = torch.maximum(sizes[:2].flip(0), sizes[2]) > 1.3 * sizes[:2]
    flags = [
        torch.ones_like(ground),
        ground,
        volume,
        detections.alpha != tables.NO_ANGLE,
        *(shapes & volume),
        volume & (box_3d[:, 6].abs() > _LARGEST_ANGLE),
        (box[:, 2:] < box[:, :2]).any(1),
        ground & _is_placeholder(box),
        small.all(1),
        (box == box[:1]).all(1),
    ]
    of_labels = [torch.ones_like(labels.label), has_ground(labels.box_3d), labels.alpha != tables.NO_ANGLE]
    sides = (flags, detections.label), (of_labels, labels.label)
    counts = detections.label.new_zeros(len(flags) + len(of_labels), len(types))
    for part, (own, label) in zip(counts.split(len(flags)), sides, strict=True):
        part.scatter_add_(1, label.expand(len(own), -1), torch.stack(own).long())
    by_type = counts.cpu().numpy()
    people = int(by_type[5, tables.PEDESTRIAN])
    misshapen = int(by_type[4, [tables.CAR, tables.VAN, tables.CYCLIST]].sum()) + people
    *totals, label_count, with_3d, with_alpha = map(int, np.delete(by_type, tables.DONT_CARE, 1).sum(1))
    totals[4:6] = misshapen, people
    lacking = [label_count > 0 and not count for count in (with_3d, with_alpha)]
    return Survey(lacking[0], lacking[1], dict(zip(types, by_type[0].tolist(), strict=True)), *totals)


def slot_warnings(slots: Slots, categories: Sequence[str], reported: Sequence[str]) -> list[str]:
    notes, levels = [], list(DIFFICULTIES)
    if few := [f"{categories[c]} {levels[d]} ({slots.labels[c, d]})" for c, d in np.argwhere(slots.labels < SLOTS)]:
        notes.append(
            f"Fewer than {SLOTS} valid labels for {listing(few)}. KITTI fills at most one of its {SLOTS} precision "
            "slots for each label, so even perfect results score below 1 there."
        )
    if undefined := [name for name, own in zip(categories, slots.precision, strict=True) if np.isnan(own).any()]:
        notes.append(
            f"At some score threshold no detection of {listing(undefined)} counts as true or false. "
            "As in the official evaluators, that precision is NaN and reaches the AP."
        )
    ap = average_precision(slots.precision)["R11"][:, :, -1]
    ground, volume = (ap[:, TESTS.index((name, STRICT))] for name in ("bev", "3d"))
    if "3d" in reported and ground.max() > 0.1 and volume.max() < ground.max() / 20:
        notes.append(
            "bev finds objects that 3d almost never does. Check the heights, and that a camera box's y is its "
            "bottom face and a lidar box's z its centre."
        )
    return notes
