"""Loads the KITTI evaluator from an installed mmdet3d, and measures rotated overlaps with shapely."""

import importlib.util
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.cases import Absent
from gpueval import ops


def pasted_evaluator(on_gpu: bool) -> Any:
    """mmdet3d's `kitti_eval`. Its folder is imported alone, since the package would need a compiled mmcv."""
    package = importlib.util.find_spec("mmdet3d")
    if package is None or importlib.util.find_spec("numba") is None:
        raise Absent("mmdet3d and numba are needed: pip install numba && pip install --no-deps mmdet3d")
    # The same number of threads for both. numba's own pool would otherwise resize the one that torch uses.
    os.environ.setdefault("NUMBA_NUM_THREADS", str(torch.get_num_threads()))
    os.environ.setdefault("NUMBA_THREADING_LAYER", "workqueue")
    path = Path(package.origin).parent / "evaluation" / "functional" / "kitti_utils" / "__init__.py"
    spec = importlib.util.spec_from_file_location("mmdet3d_kitti_utils", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if not on_gpu:
        sys.modules[f"{spec.name}.rotate_iou"] = SimpleNamespace(rotate_iou_gpu_eval=_lent_overlaps)
    return module.kitti_eval


def _lent_overlaps(boxes1: NDArray[Any], boxes2: NDArray[Any], criterion: int) -> NDArray[Any]:
    """In place of its CUDA kernel, whose angles run clockwise: the IoU, or with criterion 2 the shared area."""
    iou = ops.rotated_iou(*(torch.from_numpy(boxes * [1, 1, 1, 1, -1]) for boxes in (boxes1, boxes2))).numpy()
    if criterion != 2:
        return iou
    return np.add.outer(boxes1[:, 2] * boxes1[:, 3], boxes2[:, 2] * boxes2[:, 3]) * iou / (1 + iou)


def shapely_iou(shapely: Any, boxes1: NDArray[Any], boxes2: NDArray[Any]) -> NDArray[np.float64]:
    """Vectorised, and only on the pairs whose bounds meet in an R-tree."""

    def polygons(boxes: NDArray[Any]) -> Any:
        x, y, width, height, angle = boxes.astype(np.float64).T[:, :, None]
        corners = x + 1j * y + (width * [1, -1, -1, 1] + 1j * height * [1, 1, -1, -1]) / 2 * np.exp(1j * angle)
        return shapely.polygons(np.stack([corners.real, corners.imag], 2))

    a, b = polygons(boxes1), polygons(boxes2)
    rows, columns = shapely.STRtree(b).query(a)
    shared = shapely.area(shapely.intersection(a[rows], b[columns]))
    ious = np.zeros((len(a), len(b)))
    ious[rows, columns] = shared / (shapely.area(a)[rows] + shapely.area(b)[columns] - shared)
    return ious
