"""The KITTI evaluator that OpenPCDet and SA-SSD carry."""

import os
import re
import warnings
from collections.abc import Iterable, MutableMapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gpueval.datasets.kitti.annos import LABEL_KEYS, as_annos, from_annos
from gpueval.datasets.kitti.layout import file_names, frame_files, frame_id, read_ids
from gpueval.datasets.kitti.text import read_objects
from gpueval.default_device import shielded
from gpueval.engine.devices import scoring_device
from gpueval.errors import DataError, GpuevalWarning, OptionError, require_choice
from gpueval.files import PathLike
from gpueval.ops.backend import scoring_backend
from gpueval.structures.kitti import NO_ANGLE
from gpueval.structures.scores import Array
from gpueval.tasks.detection3d.options import KittiRules
from gpueval.tasks.detection3d.protocols.kitti.counting import Slots, average_precision
from gpueval.tasks.detection3d.protocols.kitti.protocol import KittiProtocol
from gpueval.tasks.detection3d.protocols.kitti.rules import DIFFICULTIES, LOOSE, MIN_OVERLAPS, STRICT, TESTS
from gpueval.tasks.detection3d.protocols.kitti.survey import slot_warnings

_Curves = dict[str, NDArray[np.float64]]  # [class, difficulty, strict or loose, slot]


@shielded()
def get_official_eval_result(
    gt_annos: Sequence[Any],
    dt_annos: Sequence[Any],
    current_classes: str | int | Sequence[str | int],
    PR_detail_dict: MutableMapping[str, Any] | None = None,
    *,
    style: str = "openpcdet",
    difficultys: Sequence[int] = (0, 1, 2),
    device: torch.device | str | int | None = None,
    backend: str = "auto",
) -> Any:
    """OpenPCDet's `(text, dict)` in percent, or with `style="sa-ssd"` that project's R11 text alone.

    The two lists hold one dict of arrays for each frame, and pair by position. Classes are names, or
    0 for Car, 1 for Pedestrian, 2 for Cyclist, 3 for Van, 4 for Person_sitting and 5 for Truck. `PR_detail_dict`
    receives the precision arrays [class, difficulty, strict or loose, 41] of bbox, bev, 3d and aos.
    """
    require_choice("style", style, ("openpcdet", "sa-ssd"))
    if PR_detail_dict is not None and not isinstance(PR_detail_dict, MutableMapping):
        raise OptionError("The fourth argument is PR_detail_dict, a dict. Pass difficultys= by name.")
    if not isinstance(difficultys, list | tuple | range) or any(level not in (0, 1, 2) for level in difficultys):
        raise OptionError(f"difficultys must be a list from 0, 1 and 2, not {difficultys!r:.100}.")
    given: Any = current_classes if isinstance(current_classes, list | tuple | np.ndarray) else [current_classes]
    by_index = dict(enumerate(MIN_OVERLAPS))
    names = [by_index.get(int(c), str(c)) if isinstance(c, int | np.integer) else c for c in given]
    protocol = KittiProtocol(KittiRules(categories=names))

    truth, found = from_annos(gt_annos, "gt_annos", LABEL_KEYS), from_annos(dt_annos, "dt_annos", ())
    if len(truth.counts) != len(found.counts):
        raise DataError(f"gt_annos has {len(gt_annos)} frames and dt_annos {len(dt_annos)}. They pair by position.")
    labels, detections = truth.as_labels(), found.as_detections()
    device, notes = scoring_device(device, len(detections))
    backend = scoring_backend(backend, device, len(detections))
    slots, survey = protocol.measure(detections.to(device), labels.to(device), range(len(gt_annos)), backend)
    notes += found.warnings(as_results=True) + survey.warnings(protocol.categories)
    if len(labels) and ((labels.truncated == -1) | (labels.occluded == -1)).all():
        notes.append("gt_annos has no truncation or occlusion, as results have none. Check the order of the lists.")
    for note in notes + slot_warnings(slots, protocol.categories, survey.reported):
        warnings.warn(note, GpuevalWarning, stacklevel=3)

    curves = _curves(slots, list(difficultys), len(detections) > 0 and float(detections.alpha[0]) != NO_ANGLE)
    if PR_detail_dict is not None:
        PR_detail_dict.update(curves)
    if style == "sa-ssd":
        return _text(curves, protocol.categories, {"R11": "AP"}, decimals=2)
    text = _text(curves, protocol.categories, {"R11": "AP", "R40": "AP_R40"}, decimals=4)
    return text, {
        f"{category}_{key.replace('bbox', 'image')}/{list(DIFFICULTIES)[level]}_R40": float(value) * 100
        for index, category in enumerate(protocol.categories)
        for key in reversed(curves)
        for level, value in zip(difficultys, average_precision(curves[key][index, :, STRICT])["R40"], strict=True)
    }


@shielded()
def get_label_annos(
    label_folder: PathLike, image_ids: int | PathLike | Iterable[int | str] | None = None
) -> list[dict[str, Array]]:
    """A folder's label or result files as annotation dicts, whose `dimensions` are l, h, w.

    `image_ids` lists the frames, counts them from 0, or is the path of a split's list. By default every file is
    read, in the order of the ids.
    """
    folder = Path(label_folder).expanduser()
    if image_ids is None:
        image_ids = sorted(name[:-4] for name in file_names(folder) if re.fullmatch(r"\d{6}\.txt", name))
        if not image_ids:
            raise DataError(f"{folder} holds no file such as 000000.txt. Saved results are in its folder `data`.")
    elif isinstance(image_ids, str | os.PathLike):
        image_ids = read_ids(Path(image_ids).expanduser())
    ids = list(map(frame_id, image_ids if isinstance(image_ids, Iterable) else range(image_ids)))
    return as_annos(read_objects(frame_files(folder, ids, ".txt", "An empty file means no objects.")))


def _curves(slots: Slots, levels: list[int], with_aos: bool) -> _Curves:
    def both(values: NDArray[np.float64], overlap: str) -> NDArray[np.float64]:
        tests = [TESTS.index((overlap, STRICT if overlap == "bbox" else level)) for level in (STRICT, LOOSE)]
        return values[:, tests][:, :, levels].swapaxes(1, 2).copy()

    curves = {overlap: both(slots.precision, overlap) for overlap in ("bbox", "bev", "3d")}
    return curves | ({"aos": both(slots.orientation, "bbox")} if with_aos else {})


def _text(curves: _Curves, categories: Sequence[str], titles: dict[str, str], decimals: int) -> str:
    lines = []
    for index, category in enumerate(categories):
        for level in (STRICT, LOOSE):
            limits = ", ".join(f"{MIN_OVERLAPS[category][own]:.2f}" for own in (STRICT, level, level))
            for points, title in titles.items():
                lines.append(f"{category} {title}@{limits}:\n")
                for key, values in curves.items():
                    percents = average_precision(values[index, :, level])[points] * 100
                    numbers = ", ".join(f"{value:.{2 if key == 'aos' else decimals}f}" for value in percents)
                    lines.append(f"{key:4} AP:{numbers}\n")
    return "".join(lines)
