"""The KITTI evaluator that OpenPCDet and SA-SSD carry."""

import contextlib
import os
import re
import warnings
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gpueval.datasets.kitti.annos import LABEL_KEYS, as_annos, from_annos, pairing_warnings, stated_ids
from gpueval.datasets.kitti.layout import file_names, frame_files, frame_id, read_ids
from gpueval.datasets.kitti.text import read_objects
from gpueval.default_device import shielded
from gpueval.engine.devices import scoring_device
from gpueval.errors import DataError, GpuevalWarning, OptionError, require_choice
from gpueval.files import PathLike
from gpueval.ops.backend import scoring_backend
from gpueval.structures.kitti import NO_ANGLE, types_with
from gpueval.structures.scores import Array, Floats
from gpueval.tasks.detection3d.options import KittiRules
from gpueval.tasks.detection3d.protocols.kitti.counting import Slots, average_precision
from gpueval.tasks.detection3d.protocols.kitti.protocol import measure
from gpueval.tasks.detection3d.protocols.kitti.rules import (
    DIFFICULTIES,
    LOOSE,
    MIN_OVERLAPS,
    OVERLAPS,
    STRICT,
    TESTS,
    thresholds_of,
)
from gpueval.tasks.detection3d.protocols.kitti.survey import slot_warnings

_Curves = dict[str, NDArray[np.float64]]  # [class, difficulty, level, slot]

_MORE_OVERLAPS = {"tractor": (0.7, 0.5), "trailer": (0.7, 0.5)}  # SA-SSD's classes 6 and 7
_BY_LEVEL = [[TESTS.index((key, STRICT if key == "bbox" else level)) for key in OVERLAPS] for level in (STRICT, LOOSE)]


@shielded()
def get_official_eval_result(
    gt_annos: Sequence[Any],
    dt_annos: Sequence[Any],
    current_classes: str | int | Sequence[str | int],
    PR_detail_dict: MutableMapping[str, Any] | None = None,
    *,
    style: str = "openpcdet",
    difficultys: Sequence[int] = (0, 1, 2),
    min_overlaps: Any = None,
    device: torch.device | str | int | None = None,
    backend: str = "auto",
) -> Any:
    """OpenPCDet's `(text, dict)` in percent, or with `style="sa-ssd"` that project's R11 text alone.

    The two lists hold one dict of arrays for each frame, and pair by position. Classes are names, or
    0 for Car, 1 for Pedestrian, 2 for Cyclist, 3 for Van, 4 for Person_sitting, 5 for Truck, 6 for tractor and
    7 for trailer. Any other name needs `min_overlaps`: a mapping as `gpueval.score` takes, or the scripts' array
    [level, bbox or bev or 3d, class] for `current_classes`. Without it the levels are the strict and the loose one.
    `PR_detail_dict` receives the precision arrays [class, difficulty, level, 41] of bbox, bev, 3d and aos.
    """
    require_choice("style", style, ("openpcdet", "sa-ssd"))
    if PR_detail_dict is not None and not isinstance(PR_detail_dict, MutableMapping):
        raise OptionError("The fourth argument is PR_detail_dict, a dict. Pass difficultys= by name.")
    if not isinstance(difficultys, list | tuple | range) or any(level not in (0, 1, 2) for level in difficultys):
        raise OptionError(f"difficultys must be a list from 0, 1 and 2, not {difficultys!r:.100}.")
    given: Any = current_classes if isinstance(current_classes, list | tuple | np.ndarray) else [current_classes]
    by_index = dict(enumerate([*MIN_OVERLAPS, *_MORE_OVERLAPS]))
    names = [by_index.get(int(c), str(c)) if isinstance(c, int | np.integer) else c for c in given]
    categories, levels = _levels(names, min_overlaps)
    types = types_with(categories)

    truth, found = from_annos(gt_annos, "gt_annos", LABEL_KEYS), from_annos(dt_annos, "dt_annos", ())
    if len(truth.counts) != len(found.counts):
        raise DataError(f"gt_annos has {len(gt_annos)} frames and dt_annos {len(dt_annos)}. They pair by position.")
    labels, detections = truth.as_labels(types), found.as_detections(types)
    device, notes = scoring_device(device, len(detections))
    backend = scoring_backend(backend, device, len(detections))
    tables, scored = (detections.to(device), labels.to(device)), []
    for by_test, tests in _passes(levels):
        thresholds = dict(zip(categories, by_test.T.tolist(), strict=True))
        slots, survey = measure(*tables, thresholds, range(len(gt_annos)), backend)
        scored += [(slots, own) for own in tests]
    notes += found.warnings(as_results=True, types=types) + survey.warnings(categories)
    notes += pairing_warnings(stated_ids(gt_annos), stated_ids(dt_annos), "gt_annos")
    if len(labels) and ((labels.truncated == -1) | (labels.occluded == -1)).all():
        notes.append("gt_annos has no truncation or occlusion, as results have none. Check the order of the lists.")
    for note in notes + slot_warnings(scored[0][0], categories, survey.reported):
        warnings.warn(note, GpuevalWarning, stacklevel=3)

    curves = _curves(scored, list(difficultys), len(detections) > 0 and float(detections.alpha[0]) != NO_ANGLE)
    if PR_detail_dict is not None:
        PR_detail_dict.update(curves)
    if style == "sa-ssd":
        return _text(curves, categories, levels, {"R11": "AP"}, decimals=2)
    text = _text(curves, categories, levels, {"R11": "AP", "R40": "AP_R40"}, decimals=4)
    return text, {
        f"{category}_{key.replace('bbox', 'image')}/{list(DIFFICULTIES)[level]}_R40": float(value) * 100
        for index, category in enumerate(categories)
        for key in reversed(curves)
        for level, value in zip(difficultys, average_precision(curves[key][index, :, STRICT])["R40"], strict=True)
    }


@shielded()
def get_label_annos(
    label_folder: PathLike, image_ids: int | PathLike | Iterable[int | str] | None = None
) -> list[dict[str, Array]]:
    """A folder's label or result files as annotation dicts, whose `dimensions` are l, h, w, with SA-SSD's `image_idx`.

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
    return as_annos(read_objects(frame_files(folder, ids, ".txt", "An empty file means no objects.")), ids)


def _levels(names: list[Any], given: object) -> tuple[list[str], Floats]:
    """The classes as KITTI spells them, and their thresholds [level, bbox or bev or 3d, class]."""
    if given is None or isinstance(given, Mapping):
        spelled = [str(name).casefold() for name in names]
        extra = {name: own for name, own in _MORE_OVERLAPS.items() if name in spelled}
        rules = KittiRules(categories=names, min_overlaps=extra | dict(given or {}))
        tests = np.transpose(list(thresholds_of(rules.categories, rules.min_overlaps).values()))
        levels, own = tests[_BY_LEVEL], [str(name).casefold() for name in given or ()]
        for index, name in enumerate(map(str.casefold, rules.categories)):
            if name in ("truck", *_MORE_OVERLAPS) and name not in own:  # the scripts loosen bbox too for these
                levels[LOOSE, 0, index] = levels[LOOSE, 1, index]
        return rules.categories, levels
    categories = KittiRules(categories=names, min_overlaps=dict.fromkeys(names, (0.5, 0.5))).categories
    with contextlib.suppress(TypeError, ValueError):
        levels = np.array(given, np.float64)
        if levels.size and levels.shape[1:] == (3, len(categories)) and ((levels >= 0) & (levels < 1)).all():
            return categories, levels
    raise OptionError(
        f"min_overlaps must be a mapping by class, or an array [levels, 3, {len(categories)}] from 0 up to 1: "
        f"bbox, bev and 3d for each of current_classes. It is {given!r:.100}."
    )


def _passes(levels: Floats) -> list[tuple[Floats, list[list[int]]]]:
    """Each scoring's thresholds [test, class], and the tests that give its levels. One does for the usual two."""
    if len(levels) == 2 and (levels[STRICT, 0] == levels[LOOSE, 0]).all():
        return [(np.concatenate([levels[STRICT], levels[LOOSE, 1:]]), _BY_LEVEL)]
    return [(np.concatenate([level, level[1:]]), _BY_LEVEL[:1]) for level in levels]


def _curves(scored: Sequence[tuple[Slots, list[int]]], difficulties: list[int], with_aos: bool) -> _Curves:
    """From each level's slots, and its tests of bbox, bev and 3d among them."""
    curves = {key: [own.precision[:, tests[at]] for own, tests in scored] for at, key in enumerate(OVERLAPS)}
    if with_aos:
        curves["aos"] = [own.orientation[:, tests[0]] for own, tests in scored]
    return {key: np.stack(parts, 2)[:, difficulties] for key, parts in curves.items()}


def _text(curves: _Curves, categories: Sequence[str], levels: Floats, titles: dict[str, str], decimals: int) -> str:
    lines = []
    for index, category in enumerate(categories):
        for level, thresholds in enumerate(levels):
            limits = ", ".join(f"{own:.2f}" for own in thresholds[:, index])
            for points, title in titles.items():
                lines.append(f"{category} {title}@{limits}:\n")
                for key, values in curves.items():
                    percents = average_precision(values[index, :, level])[points] * 100
                    numbers = ", ".join(f"{value:.{2 if key == 'aos' else decimals}f}" for value in percents)
                    lines.append(f"{key:4} AP:{numbers}\n")
    return "".join(lines)
