"""From a 3D detector's labels to KITTI's types."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

import torch

from gpueval.datasets.predictions import require_finite
from gpueval.errors import OptionError, listing
from gpueval.structures.kitti import PEDESTRIAN, TYPES, KittiDetections
from gpueval.structures.scores import Noted
from gpueval.structures.tables import AnyTable
from gpueval.tasks.detection3d.adapters.outputs import FORMS, ModelRows
from gpueval.tasks.labels import Classes, LabelMap, names_by_label

# In metres. They tell the three usual classes apart, whatever their labels.
_USUAL_LENGTHS = {"Car": 3.9, "Pedestrian": 0.8, "Cyclist": 1.76}


def relabel(
    rows: ModelRows, classes: Classes | None, names: Sequence[object], types: Sequence[str]
) -> Noted[KittiDetections]:
    """Checked detections with KITTI's types."""
    rows = rows.where(rows.kept)
    in_3d = rows.box_3d.isfinite().all(1) & rows.alpha.isfinite()
    require_finite(replace(rows, box=rows.box.masked_fill(~in_3d[:, None], torch.nan)), names)
    form = form_of(rows)
    if form == "annotation" or (classes is None and not len(rows)):
        labels = LabelMap(types, known_names(types))
    else:
        labels = label_map(classes, rows, form, types)
    detections = KittiDetections(rows.frame, rows.label, rows.score, rows.box, rows.alpha, rows.box_3d)
    found = labels.relabel(detections, names).map(lambda own: as_types(own, types))
    notes = _judge_order(found.value, form) if classes is None and form not in ("plain", "annotation") else []
    return replace(found, warnings=dropped_types(labels.dropped) + notes)


def known_names(types: Sequence[str]) -> list[str]:
    """The names that a model's classes may have. `person` is COCO's word for a pedestrian."""
    return [*types, *["person"] * ("person" not in map(str.casefold, types))]


def label_map(classes: Classes | None, rows: ModelRows, form: str, types: Sequence[str]) -> LabelMap:
    if classes is None and (own := types[len(TYPES) :]):
        raise OptionError(f"No label stands for {listing(own)}, which KITTI lacks. Pass classes=[names by label].")
    return LabelMap(FORMS[form].classes if classes is None else _as_counted(classes, rows, types), known_names(types))


def _judge_order(found: KittiDetections, form: str) -> list[str]:
    """A toolkit's labels follow its config. Where nobody has named them, the boxes' lengths can show a wrong order."""
    names, usual = list(_USUAL_LENGTHS), found.score.new_tensor(list(_USUAL_LENGTHS.values()))
    own = found.where(found.label < len(names))
    nearest = (own.box_3d[:, 3:4] / usual).log().abs().argmin(1)
    counts = (own.label * len(names) + nearest).bincount(minlength=len(names) ** 2).view(len(names), -1).cpu()
    clear = (counts > 0.9 * counts.sum(1, keepdim=True)) & (counts >= 5)
    read = f"Nothing names the labels, so they were read as {listing(names_by_label(FORMS[form].classes).values(), 3)}"
    fix = "Pass classes=[names by label], in the order of the model's config."
    if swapped := [f"{names[a]} boxes have a {names[b]}'s length" for a, b in clear.nonzero().tolist() if a != b]:
        if form == "second":
            raise OptionError(f"{read}, but then {listing(swapped)}. {fix}")
        return [f"{read}, but then {listing(swapped)}. {fix}"]
    return [f"{read}, though second.pytorch's configs differ in that. {fix}"] * (form == "second")


def dropped_types(dropped: object) -> list[str]:
    """A model need not have all of KITTI's types, so only the reverse is worth a warning."""
    return [f"Dropped the model's classes that KITTI lacks: {listing(cast(list[str], dropped), 100)}."] * bool(dropped)


def _as_counted(classes: Classes, rows: ModelRows, types: Sequence[str]) -> Classes:
    """OpenPCDet's CLASS_NAMES start at label 1. Any other list starts at 0."""
    names = names_by_label(classes)
    listed = not isinstance(classes, Mapping) and names[0].casefold() in map(str.casefold, types)
    return dict(enumerate(names.values(), 1)) if listed and form_of(rows) == "openpcdet" else classes


def form_of(rows: ModelRows) -> str:
    return list(FORMS)[int(rows.form[0])] if len(rows) else "plain"


def as_types(table: AnyTable, types: Sequence[str]) -> AnyTable:
    """From positions in `known_names` to positions in `types`."""
    label = table.columns()["label"]
    return type(table)(**table.columns() | {"label": label.masked_fill(label == len(types), PEDESTRIAN)})
