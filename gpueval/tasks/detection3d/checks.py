"""The checks under KITTI's rules."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from gpueval.structures.kitti import NO_PLACE, KittiDetections, KittiLabels
from gpueval.structures.tables import GroundTruth, Objects
from gpueval.tasks.checks import coverage, readings
from gpueval.tasks.checks.inputs import Inputs, is_sure, spread
from gpueval.tasks.checks.repeats import repeated_objects, repeated_predictions
from gpueval.tasks.checks.rereading import Rereading
from gpueval.tasks.checks.sample import Sample
from gpueval.tasks.checks.truth import check_truth

_USUAL_THRESHOLD = 0.3  # SECOND's and SA-SSD's
_LIDAR_OFFSET = (0.0, -0.08, -0.27)  # metres, in the camera's frame, on KITTI's car

Measure = Callable[[KittiDetections, str], float]  # the classes' mean moderate AP, for an overlap


def check_kitti(
    truth: GroundTruth[KittiLabels], objects: Objects, found: KittiDetections, types: Sequence[str], ap: Measure
) -> list[str]:
    inputs = Inputs(found, objects, truth.ids, types)
    notes = check_truth(inputs, may_be_empty=True)
    if not len(found):
        return notes
    others, frames = readings.box_forms(xywh=False), partial(readings.other_frames, truth.ids)
    notes += Rereading(inputs, "the mean bbox AP", lambda own: ap(own.apply(found), "bbox"), others, frames).warnings()
    notes += _lidar_frame(truth.rows, found, ap) or _headings(inputs, truth.rows, found, ap)
    missing = coverage.missing_frames(inputs) + coverage.cut_scores(inputs, _USUAL_THRESHOLD)
    return notes + missing + repeated_predictions(inputs) + (repeated_objects(inputs) or coverage.capped(inputs))


def _lidar_frame(labels: KittiLabels, found: KittiDetections, ap: Measure) -> list[str]:
    """In the camera's frame z is the distance ahead. In the lidar's it is the height, and x is ahead."""
    of_labels, of_found = _in_lidar_frame(labels.box_3d), _in_lidar_frame(found.box_3d)
    fix = "KITTI needs the camera's frame, with x right, y down and z ahead"
    if of_labels:
        return [f"The labels' 3D boxes look to be in the lidar's frame, with x ahead and z up. {fix}."]
    if not of_found:
        return []
    before, after = ap(found, "3d"), max(ap(own, "3d") for own in _from_lidar(found))
    number = f": read so, the mean 3d AP is about {after:.2f} and not {before:.2f}" * (after > before + 0.02)
    return [f"The 3D boxes look to be in the lidar's frame, with x ahead and z up{number}. {fix}: pass lidar_boxes."]


def _headings(inputs: Inputs, labels: KittiLabels, found: KittiDetections, ap: Measure) -> list[str]:
    """On the boxes that match in the image. Half a turn changes no overlap."""
    if not len(inputs.wanted):
        return []
    rows, objects = Sample(inputs).matches
    given, right = found.box_3d.numpy()[rows, 6], labels.box_3d.numpy()[objects, 6]
    for cause, turn in (("like the lidar's headings", math.pi / 2), ("to have the other sign", 0.0)):
        if not is_sure(np.sign(np.abs(np.sin(given - right)) - np.abs(np.sin(-given - turn - right)))):
            continue
        turned = torch.cat([found.box_3d[:, :6], -found.box_3d[:, 6:] - turn], 1)
        if (after := ap(replace(found, box_3d=turned), "3d")) > (before := ap(found, "3d")) + 0.02:
            return [
                f"The angles look {cause}: read so, the mean 3d AP is {after:.3f} and not "
                f"{before:.3f}. KITTI needs rotation_y, which is -heading - pi / 2."
            ]
    return []


def _in_lidar_frame(box_3d: torch.Tensor) -> bool:
    places = box_3d.numpy()[spread(len(box_3d), 1000), :3]
    x, _, z = places[places[:, 2] != NO_PLACE].T
    return len(z) >= 5 and bool(((np.abs(z) < 3) & (x > 3)).mean() > 0.7)


def _from_lidar(found: KittiDetections) -> Iterator[KittiDetections]:
    """Without the calibration, and for each meaning that z and the heading may have."""
    x, y, z, length, height, width, heading = found.box_3d.unbind(1)
    for offset in (_LIDAR_OFFSET, (0.0, 0.0, 0.0)):
        for bottom in (z - height / 2, z):
            place = torch.stack([-y, -bottom, x], 1) + x.new_tensor(offset)
            for turn in (-heading - math.pi / 2, heading):
                yield replace(found, box_3d=torch.cat([place, torch.stack([length, height, width, turn], 1)], 1))
