"""The toolkits' output forms, as one table of KITTI detections."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gpueval.datasets.kitti.annos import from_annos, is_anno
from gpueval.datasets.predictions import BOXES, LABELS, SCORES, Field, as_tensor, dict_columns, send
from gpueval.errors import DataError, ModelError, listing
from gpueval.structures import cameras as geometry
from gpueval.structures.cameras import PROJECTIONS, Cameras, Projection
from gpueval.structures.kitti import NO_ANGLE, TYPES, KittiDetections, no_box_3d
from gpueval.tasks.detection3d.protocols.kitti.rules import USUAL_CATEGORIES
from gpueval.tasks.labels import Classes

LIDAR, CAMERA, ALPHA = Field("lidar_boxes", (7,)), Field("camera_boxes", (7,)), Field("alpha")


@dataclass(frozen=True)
class Form:
    """A toolkit's output for one frame."""

    keys: tuple[str, ...]  # its names for our scores, labels, 3D boxes, and perhaps 2D boxes and alpha
    classes: Classes  # unless the model or the user says otherwise
    projection: str


_FROM_ONE, _FROM_ZERO = dict(enumerate(TYPES, 1)), list(USUAL_CATEGORIES)
FORMS = {
    "plain": Form((), _FROM_ONE, "exact"),
    "annotation": Form((), TYPES, "exact"),
    "openpcdet": Form(("pred_scores", "pred_labels", "pred_boxes"), _FROM_ONE, "openpcdet"),
    "mmdet3d": Form((), ["Pedestrian", "Cyclist", "Car"], "mmdet3d"),
    "second": Form(("scores", "label_preds", "box3d_lidar"), _FROM_ZERO, "second"),
    "sa-ssd": Form(("scores", "label_preds", "box3d_camera", "bbox", "alphas"), _FROM_ZERO, "sa-ssd"),
}


@dataclass(frozen=True)
class ModelRows(KittiDetections):
    """Detections whose float64 labels are still the model's own."""

    form: Tensor  # int64 position in FORMS
    kept: Tensor  # false for padding, and for boxes that the projection drops


def tabulate(
    outputs: Sequence[object],
    frames: Sequence[int],
    places: Sequence[str],
    device: torch.device,
    cameras: Callable[[], Cameras],
    projection: Projection | None,
    types: Sequence[str] = TYPES,
) -> ModelRows:
    """One output for each of `frames`, with no host read. `cameras` gives a row for each, if they are needed."""
    read = [_plain(output, place, types) for output, place in zip(outputs, places, strict=True)]
    filled = [index for index, (_, own) in enumerate(read) if any(map(_filled, own.values()))]
    form, first = read[filled[0]] if filled else ("plain", {})
    given = {key for index in filled for key, value in read[index][1].items() if value is not None}
    fields = [field for field in (LIDAR, CAMERA, BOXES, ALPHA) if field.key in given]
    if filled and fields in ([], [ALPHA]):
        raise ModelError(f"{places[filled[0]]}: the output has no boxes, lidar_boxes or camera_boxes.")
    if getattr(first.get(BOXES.key), "shape", ())[1:] == (7,):
        raise ModelError(f"{places[filled[0]]}: boxes is for 2D boxes. Name 3D ones lidar_boxes or camera_boxes.")
    fields = [SCORES, LABELS, *fields]
    position, *columns = dict_columns([read[i][1] for i in filled], fields, filled, [places[i] for i in filled], device)
    return finish(form, position, dict(zip(fields, columns, strict=True)), frames, cameras, projection)


def finish(
    form: str,
    position: Tensor,
    columns: Mapping[Field, Tensor],
    frames: Sequence[int],
    cameras: Callable[[], Cameras],
    projection: Projection | None,
) -> ModelRows:
    """Derive what the float64 `columns` lack. `position` is each row's place among `frames`."""
    rules, score = projection or PROJECTIONS[FORMS[form].projection], columns[SCORES]
    box_3d, alpha, box = no_box_3d(score), torch.full_like(score, NO_ANGLE), columns.get(BOXES)
    dropped = torch.zeros_like(score, dtype=torch.bool)
    if CAMERA in columns:
        box_3d, alpha = columns[CAMERA], geometry.observation_angle(columns[CAMERA])
    elif LIDAR in columns:
        box_3d, alpha, dropped = geometry.lidar_to_camera(columns[LIDAR], cameras().take(position), rules)
    if box is None:
        box = score.new_zeros(len(score), 4)
        if len(score):
            box, unseen = geometry.image_boxes(box_3d, cameras().take(position), rules)
            dropped = dropped | unseen
    frame = send(torch.tensor(frames, dtype=torch.int64, device="cpu"), score.device)[position]
    kept = ~dropped | ~(box_3d.isfinite().all(1) & score.isfinite())  # NaN must come to light
    kind = torch.full_like(frame, list(FORMS).index(form))
    return ModelRows(frame, columns[LABELS], score, box, columns.get(ALPHA, alpha), box_3d, kind, kept)


def no_rows(device: torch.device) -> ModelRows:
    own = KittiDetections.empty(device)
    return ModelRows(**own.columns() | {"label": own.score, "form": own.frame, "kept": own.frame.bool()})


def _filled(value: object) -> bool:
    return 0 not in value.shape if hasattr(value, "shape") else value not in ([], (), None)


def _plain(output: object, place: str, types: Sequence[str]) -> tuple[str, dict[str, Any]]:
    """The output's form, and its values under our names."""
    instances = getattr(output, "pred_instances_3d", None)
    if instances is not None:
        boxes = instances.bboxes_3d
        own = {"scores": instances.scores_3d, "labels": instances.labels_3d}
        if type(boxes).__name__.startswith("Camera"):
            return "mmdet3d", own | {CAMERA.key: boxes.tensor[:, :7]}
        return "mmdet3d", own | {LIDAR.key: geometry.as_lidar(boxes.tensor[:, :7].double(), True, False)}
    if is_anno(output):
        rows = from_annos([output], f"{place}: output", ("bbox", "score")).as_detections(types)
        own = {"scores": rows.score, "labels": rows.label, "boxes": rows.box, "alpha": rows.alpha}
        return "annotation", own | {CAMERA.key: rows.box_3d}
    if isinstance(output, Mapping):
        if "scores" in output and "labels" in output:
            return "plain", {own.key: output.get(own.key) for own in (SCORES, LABELS, BOXES, LIDAR, CAMERA, ALPHA)}
        for name, form in FORMS.items():
            if form.keys and set(form.keys) <= output.keys():
                return name, _renamed(output, name, place)
        if "bbox" in output and output["bbox"] is None:  # SA-SSD found nothing
            return "sa-ssd", {}
    found = f"the keys {listing(output)}" if isinstance(output, Mapping) else f"a {type(output).__name__}"
    raise ModelError(
        f"{place}: expected a dict with scores, labels and lidar_boxes or camera_boxes, or the output of OpenPCDet, "
        f"mmdet3d, SECOND or SA-SSD, but got {found}. Pass decode= to convert it."
    )


def _renamed(output: Mapping[str, object], form: str, place: str) -> dict[str, object]:
    fields = SCORES, LABELS, CAMERA if form == "sa-ssd" else LIDAR, BOXES, ALPHA
    own = {ours.key: output[theirs] for theirs, ours in zip(FORMS[form].keys, fields, strict=False)}
    if own.get(LIDAR.key) is not None and _filled(boxes := as_tensor(own[LIDAR.key], f"{place}: the boxes")):
        if boxes.ndim != 2 or boxes.shape[1] < 7:
            raise DataError(f"{place}: the 3D boxes must have the shape [N, 7], not {list(boxes.shape)}.")
        own[LIDAR.key] = geometry.as_lidar(boxes[:, :7].double(), False, old_style=form == "second")
    return own
