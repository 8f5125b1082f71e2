"""KITTI's tables from the dicts of a training loop."""

from collections.abc import Mapping, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from gpueval.datasets.kitti.sensors import NEEDED_MATRICES, as_cameras
from gpueval.datasets.predictions import (
    BOXES,
    LABELS,
    TARGETS,
    Batch,
    Field,
    as_tensor,
    require_finite_targets,
    send,
)
from gpueval.errors import DataError, listing
from gpueval.structures import cameras as geometry
from gpueval.structures.kitti import NO_ANGLE, KittiDetections, KittiLabels, no_box_3d
from gpueval.structures.scores import Noted
from gpueval.structures.tables import GroundTruth
from gpueval.tasks.checks.truth import without_padded_predictions, without_padding
from gpueval.tasks.detection3d.adapters import outputs
from gpueval.tasks.detection3d.adapters.labels import as_types, label_map, relabel
from gpueval.tasks.detection3d.adapters.outputs import ALPHA, CAMERA, LIDAR, ModelRows
from gpueval.tasks.labels import Classes

_UNKNOWN = -1  # as in KITTI's files; it passes every difficulty
_FLAGS = (Field("truncated", default=_UNKNOWN), Field("occluded", default=_UNKNOWN))


def tabulate_batch(
    batch: Batch, projection: geometry.Projection | None, types: Sequence[str]
) -> tuple[ModelRows, KittiLabels]:
    frame, box, label, truncated, occluded = batch.annotated(BOXES, LABELS, *_FLAGS)
    cameras = cache(partial(_cameras, batch))
    box_3d, alpha = no_box_3d(label), torch.full_like(label, NO_ANGLE)
    if _carry(batch, CAMERA):
        box_3d = batch.annotated(BOXES, CAMERA)[2]
    elif _carry(batch, LIDAR):
        own = cameras().take(frame - batch.frames[0])
        box_3d = geometry.lidar_to_camera(batch.annotated(BOXES, LIDAR)[2], own, geometry.Projection())[0]
    if _carry(batch, ALPHA):
        alpha = batch.annotated(BOXES, ALPHA)[2]
    elif _carry(batch, CAMERA) or _carry(batch, LIDAR):
        alpha = geometry.observation_angle(box_3d)
    # Targets are usually float32, in which 0.15 and 0.3 exceed their limits.
    labels = KittiLabels(frame, label, truncated.round(decimals=6), occluded, alpha, box, box_3d)
    places = [f"predictions[{index}]" for index in range(len(batch.frames))]
    return outputs.tabulate(batch.predictions, batch.frames, places, batch.device, cameras, projection, types), labels


def assemble_batches(
    rows: ModelRows, labels: KittiLabels, ids: Sequence[object], classes: Classes | None, types: Sequence[str]
) -> tuple[GroundTruth[KittiLabels], Noted[KittiDetections]]:
    columns = {"boxes": labels.box, "camera_boxes": labels.box_3d, "alpha": labels.alpha}
    require_finite_targets(labels.frame, ids, **columns, truncated=labels.truncated, occluded=labels.occluded)
    targets = without_padding(labels, "targets", (labels.box_3d[:, 3:6] <= 0).all(1))
    found = without_padded_predictions(rows).then(lambda own: relabel(own, classes, ids, types))
    labels = as_types(label_map(classes, rows, "plain", types).apply(targets.value, ids, TARGETS), types)
    notes = list(targets.warnings)
    if len(labels) and ((labels.truncated == _UNKNOWN).all() | (labels.occluded == _UNKNOWN).all()):
        notes.append("The targets lack truncated or occluded, so the difficulties take in more than KITTI's do.")
    return GroundTruth(labels, ids, facts={"root": None}), found.adding(*notes)


def _carry(batch: Batch, field: Field) -> bool:
    return any(target.get(field.key) is not None for target in batch.targets)


def _cameras(batch: Batch) -> geometry.Cameras:
    def matrix(source: object, key: str, shape: tuple[int, ...], index: int) -> Tensor:
        if not isinstance(source, Mapping) or source.get(key) is None:
            raise DataError(
                f"targets[{index}] has no {key}. Lidar boxes, and 3D boxes without 2D ones, need each target's "
                f"image_shape (height, width) and calib, a dict with {listing(NEEDED_MATRICES)}."
            )
        value = as_tensor(source[key], f"targets[{index}]: {key}")
        # Toolkits pad the matrices to 4 x 4, and add the channels to the image's shape.
        if value.ndim != len(shape) or any(has < needs for has, needs in zip(value.shape, shape, strict=True)):
            raise DataError(f"targets[{index}]: {key} must have the shape {list(shape)}, not {list(value.shape)}.")
        return send(value[tuple(map(slice, shape))].double(), batch.device)

    calibrations = [
        {key: matrix(target.get("calib"), key, shape, index) for key, shape in NEEDED_MATRICES.items()}
        for index, target in enumerate(batch.targets)
    ]
    shapes = [matrix(target, "image_shape", (2,), index) for index, target in enumerate(batch.targets)]
    return as_cameras(calibrations, torch.stack(shapes))
