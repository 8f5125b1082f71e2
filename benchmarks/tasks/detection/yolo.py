"""The synthetic boxes of the COCO rows in Ultralytics' layout: 5,000 blank JPEGs, a label file for each, and 100
detections for each as `save_txt` writes them. Ultralytics cannot score files, so its side is its own check of each
image and label file, on as many threads as it would use, `numpy.loadtxt`, its validator's matching and `ap_per_class`.
It works in float32 and sorts unstably, so the two must agree only to 1e-4.
"""

import io
import os
import tempfile
from functools import cache
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from PIL import Image

import gpueval
from benchmarks.cases import scoring
from benchmarks.harness import Bench
from benchmarks.peers import coco_data

_IMAGES, _CLASSES, _SIZE = 5000, 80, (640, 480)
_WORK = f"YOLO data, {_IMAGES:,} images"


@cache
def _written() -> tempfile.TemporaryDirectory[str]:
    folder, (truth, found), blank = tempfile.TemporaryDirectory(), coco_data.scene(_IMAGES), io.BytesIO()
    root = Path(folder.name)
    objects = np.array([[own["image_id"], *own["bbox"], 0, own["category_id"]] for own in truth["annotations"]])
    for name, rows, width in (("labels", objects, 5), ("results", found, 6)):
        (root / name).mkdir()
        centre, size = (rows[:, 1:3] + rows[:, 3:5] / 2) / _SIZE, rows[:, 3:5] / _SIZE
        lines = np.column_stack([rows[:, 6] - 1, centre, size, rows[:, 5]])[:, :width]
        ids, starts = np.unique(rows[:, 0], return_index=True)
        for image, own in zip(ids, np.split(lines, starts[1:]), strict=True):
            np.savetxt(root / name / f"{int(image):06}.txt", own, "%g")
    Image.new("RGB", _SIZE).save(blank, "JPEG")
    (root / "images").mkdir()
    for image in truth["images"]:
        (root / "images" / f"{image['id']:06}.jpg").write_bytes(blank.getvalue())
    (root / "data.yaml").write_text(f"val: images\nnc: {_CLASSES}\n")
    return folder


def _their_load(peer: Any, root: Path) -> list[list[dict[str, torch.Tensor]]]:
    checks, images = peer.data.utils, sorted(map(str, (root / "images").iterdir()))
    files = zip(images, checks.img2label_paths(images), strict=True)
    with ThreadPool(peer.utils.NUM_THREADS) as pool:
        checked = pool.map(checks.verify_image_label, [(*own, "", False, _CLASSES, 0, 0, False) for own in files])

    def table(rows: Any, height: int, width: int) -> dict[str, torch.Tensor]:
        rows = torch.from_numpy(rows)
        boxes = peer.utils.ops.xywhn2xyxy(rows[:, 1:5], width, height)
        return {"cls": rows[:, 0], "bboxes": boxes, "conf": rows[:, -1]}

    def results(image: str) -> Any:
        return np.loadtxt(root / "results" / f"{Path(image).stem}.txt", np.float32, ndmin=2)

    return [[table(rows, *shape) for rows in (results(image), labels)] for image, labels, shape, *_ in checked]


def _their_score(peer: Any, validator: Any, images: list[list[dict[str, torch.Tensor]]]) -> float:
    hits = np.concatenate([validator._process_batch(found, labels)["tp"] for found, labels in images])
    columns = (torch.cat([own[side][key] for own in images]) for side, key in ((0, "conf"), (0, "cls"), (1, "cls")))
    return float(peer.utils.metrics.ap_per_class(hits, *(own.numpy() for own in columns))[5].mean())


def ultralytics(bench: Bench) -> None:
    root, options = Path(_written().name), {"convention": "ultralytics"}
    with mock.patch.dict(os.environ, YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=str(root)):
        if not (detect := bench.peer("ultralytics.models.yolo.detect")):
            return
    peer, validator = bench.peer("ultralytics"), detect.DetectionValidator(save_dir=root / "run")
    loaded, our_score = _their_load(peer, root), scoring("yolo", root, root / "results", bench.device, **options)[2]
    theirs = {"ultralytics": lambda: _their_score(peer, validator, loaded)}
    bench.race(f"{_WORK}, scoring", lambda: our_score().metrics["AP"], theirs, 1e-4)
    works = {
        "gpueval": lambda: gpueval.score(root / "results", "yolo", root=root, device=bench.device, **options).metrics[
            "AP"
        ],
        "ultralytics": lambda: _their_score(peer, validator, _their_load(peer, root)),
    }
    timings = bench.time(works, 1e-4, each=12)
    bench.speedup(f"{_WORK}, from files", timings["gpueval"], "ultralytics", timings["ultralytics"])


MEASUREMENTS = (ultralytics,)
