"""Ultralytics' conventions in plain loops, and COCO's rules by pycocotools."""

import contextlib
import io
from statistics import fmean

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.tasks.detection.yolo.data import NAMES, as_records

THRESHOLDS = np.linspace(0.5, 0.95, 10)
STEPS = np.linspace(0, 1, 1000)


def iou(a, b):
    width, height = (max(0, min(a[n] + a[n + 2], b[n] + b[n + 2]) - max(a[n], b[n])) for n in (0, 1))
    return width * height / (a[2] * a[3] + b[2] * b[3] - width * height)


def hits(ranked, objects, threshold, greedy):
    claimed = set()
    for frame, _, _, box in ranked:
        options = [n for n, own in enumerate(objects) if own[0] == frame and not (greedy and n in claimed)]
        best = max(options, key=lambda n: iou(box, objects[n][2]), default=None)
        is_hit = best is not None and best not in claimed and iou(box, objects[best][2]) >= threshold
        claimed |= {best} if is_hit else set()
        yield is_hit


def average_precision(recall, precision, sloped):
    points = [(0, 1), *zip(recall, precision, strict=True), *[(recall[-1], 0)] * (not sloped), (1, 0)]
    envelope = [max(own for _, own in points[n:]) for n in range(len(points))]
    read = np.interp(np.arange(101) * 0.01, [own for own, _ in points], envelope)
    return (read.sum() - (read[0] + read[-1]) / 2) / 100


def ultralytics(world, convention):
    ap, by_score = {}, []
    for label, name in enumerate(NAMES):
        if not (objects := [own for own in world.objects if own[1] == label]):
            continue
        ranked = sorted((own for own in world.detections if own[1] == label), key=lambda own: (-own[2], own[0]))
        if not ranked:
            ap[name] = [0] * 10
            by_score.append(np.zeros((2, len(STEPS))))
            continue
        found = [np.cumsum(list(hits(ranked, objects, own, convention == "ultralytics"))) for own in THRESHOLDS]
        curves = [(own / len(objects), own / np.arange(1, len(own) + 1)) for own in found]
        ap[name] = [average_precision(*curve, convention.endswith("8.3")) for curve in curves]
        falling = [-own[2] for own in ranked]
        by_score.append(
            [np.interp(-STEPS, falling, own, left=left) for own, left in zip(curves[0], (0, 1), strict=True)]
        )
    recall, precision = np.swapaxes(by_score, 0, 1)
    f1 = (2 * precision * recall / (precision + recall + 1e-16)).mean(0).tolist()
    padded = f1[:1] * 50 + f1 + f1[-1:] * 50
    best = max(range(len(STEPS)), key=lambda step: fmean(padded[step : step + 101]))
    table = np.array(list(ap.values()))
    metrics = {"AP": table.mean(), "AP50": table[:, 0].mean(), "AP75": table[:, 5].mean()}
    metrics |= {"precision": precision[:, best].mean(), "recall": recall[:, best].mean()}
    metrics |= {f"AP/{name}": np.mean(ap.get(name, np.nan)) for name in NAMES}
    return metrics | {f"AP50/{name}": ap.get(name, [np.nan])[0] for name in NAMES}


def coco(world):
    annotations = [
        {"id": n, "image_id": frame, "category_id": label + 1, "bbox": [*box], "area": box[2] * box[3], "iscrowd": 0}
        for n, (frame, label, box) in enumerate(world.objects, 1)
    ]
    truth = COCO()
    truth.dataset = {
        "info": {},
        "images": [{"id": frame} for frame in range(len(world.sizes))],
        "categories": [{"id": label + 1} for label in range(len(NAMES))],
        "annotations": annotations,
    }
    with contextlib.redirect_stdout(io.StringIO()):
        truth.createIndex()
        evaluation = COCOeval(truth, truth.loadRes(as_records(world)), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    names = ["AP", "AP50", "AP75", "APs", "APm", "APl", "AR1", "AR10", "AR100", "ARs", "ARm", "ARl"]
    return dict(zip(names, np.where(evaluation.stats < 0, np.nan, evaluation.stats), strict=True))


def evaluate(world, convention):
    return coco(world) if convention == "coco" else ultralytics(world, convention)
