"""Synthetic oriented boxes at the size of DOTA val: 458 images, 29,000 objects and 300,000 detections. A few images
hold over a thousand objects of one class, and half the detections lie on an object. The loop is written from the rules
in the manner of the devkit, on shapely's overlap (`benchmarks/peers/dota_loop.py`). hotcoco reads the same label files,
and the detections from a JSON file of rectangles; it is given one threshold, one size range and no cap. Its rules are
COCO's, so the two must agree only to 0.03. The large image is a PNG of noise, and its model gives a box on each tile.
"""

import json
import subprocess
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

import cv2
import numpy as np
import torch

import gpueval
from benchmarks.harness import Bench
from benchmarks.peers import dota_loop
from gpueval.datasets.dota.labels import CLASSES
from gpueval.ops.polygons import rectangle_corners, upright_bounds

_IMAGES, _OBJECTS, _DETECTIONS, _NAMES = 458, 29_000, 300_000, CLASSES["1.0"]
_WORK = f"DOTA, {_DETECTIONS:,} detections"
_LARGE_RUN = """
import sys, gpueval
found = {"boxes": [[500, 500, 40, 20, 1]], "scores": [1], "labels": [1]}
gpueval.evaluate(lambda images: [found] * len(images), "dota", root=sys.argv[1], device="cpu", progress=False)
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


@cache
def _written(times: int) -> tempfile.TemporaryDirectory[str]:
    folder, rng, images = tempfile.TemporaryDirectory(), np.random.default_rng(0), _IMAGES * times
    root, weights = Path(folder.name), np.tile(rng.lognormal(0, 1.5, _IMAGES), times)
    usual = rng.integers(len(_NAMES), size=images)

    def scatter(count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        frame = rng.choice(images, count, p=weights / weights.sum())
        label = np.where(rng.random(count) < 0.8, usual[frame], rng.integers(len(_NAMES), size=count))
        size = rng.lognormal(3.5, 0.5, (count, 1)) * [1, 0.45]
        return frame, label, np.hstack([rng.uniform(0, 2500, (count, 2)), size, rng.uniform(-1.6, 1.6, (count, 1))])

    objects, (frame, label, box) = scatter(_OBJECTS * times), scatter(count := _DETECTIONS * times)
    near, spread = rng.integers(len(objects[0]), size=count // 2), rng.uniform(0.02, 0.3, (count // 2, 1))
    frame[::2], label[::2], box[::2] = (column[near] for column in objects)
    box[::2] += rng.uniform(-1, 1, (len(near), 5)) * spread * np.column_stack([box[::2, [2, 3, 2, 3]], near * 0 + 2])
    score = rng.uniform(0.001, 0.5, count)
    score[::2] += 0.5 - spread[:, 0]
    truth, found = (rectangle_corners(torch.from_numpy(own)).numpy().round(1) for own in (objects[2], box))

    for name in ("labelTxt", "results", "tiles"):
        (root / name).mkdir()
    for image in range(images):
        rows = np.flatnonzero(objects[0] == image)
        lines = (f"{' '.join(map(str, truth[row]))} {_NAMES[objects[1][row]]} 0\n" for row in rows)
        (root / "labelTxt" / f"P{image:04}.txt").write_text("gsd:0.1\n" + "".join(lines))
    origin = np.clip(box[:, :2] // 824, 0, 2) * 824
    order = np.argsort(frame, kind="stable")
    for own, name in enumerate(_NAMES):
        rows, numbers = order[label[order] == own], " %.8f" + " %.1f" * 8
        np.savetxt(root / f"results/Task1_{name}.txt", np.c_[frame, score, found][rows], "P%04d" + numbers)
        if times == 1:
            moved = np.c_[frame, origin, score, found - np.tile(origin, 4)]
            np.savetxt(root / f"tiles/Task1_{name}.txt", moved[rows], "P%04d__1__%d___%d" + numbers)
    if times == 1:
        bounds = upright_bounds(torch.from_numpy(found)).numpy()
        columns = (
            frame + 1,
            label + 1,
            score.round(8),
            box.round(2),
            np.c_[bounds[:, :2], bounds[:, 2:] - bounds[:, :2]].round(1),
        )
        keys, rows = (
            ("image_id", "category_id", "score", "obb", "bbox"),
            zip(*(own[order].tolist() for own in columns), strict=True),
        )
        (root / "results.json").write_text(json.dumps([dict(zip(keys, row, strict=True)) for row in rows]))
    return folder


def _ours(bench: Bench, results: str = "results", times: int = 1) -> float:
    root = Path(_written(times).name)
    return gpueval.score(root / results, "dota", root=root, device=bench.device).metrics["mAP"]


def hotcoco(bench: Bench) -> None:
    if not (peer := bench.peer("hotcoco")):
        return
    root = Path(_written(1).name)

    def theirs() -> float:
        truth = peer.COCO.from_dota(str(root / "labelTxt"), categories=list(_NAMES))
        run = peer.COCOeval(truth, truth.load_res(str(root / "results.json")), "obb")
        run.params.iou_thrs, run.params.max_dets = [0.5], [_DETECTIONS]
        run.params.area_rng, run.params.area_rng_lbl = [[0, 1e10]], ["all"]
        run.evaluate()
        run.accumulate()
        return float(np.mean(run.eval["precision"]))

    timings = bench.time({"gpueval": partial(_ours, bench), "hotcoco": theirs}, 0.03, each=8)
    bench.speedup(f"{_WORK}, from files", timings["gpueval"], "hotcoco", timings["hotcoco"], aim=1)


def _beside_the_loop(bench: Bench, results: str, work: str, aim: float | None) -> None:
    root = Path(_written(1).name)
    loop = partial(dota_loop.mean_ap, root / "labelTxt", root / results, _NAMES, results == "tiles")
    bench.race(f"{_WORK}, {work}", partial(_ours, bench, results), {"the devkit's loop": loop}, 1e-9, aim)


def loop(bench: Bench) -> None:
    _beside_the_loop(bench, "results", "from files", 30)


def tiles(bench: Bench) -> None:
    _beside_the_loop(bench, "tiles", "from files on tiles", None)


def scaling(bench: Bench) -> None:
    _written(1), _written(10)
    bench.scaling(f"{_WORK}, from files", partial(_ours, bench), partial(_ours, bench, times=10))


def large_image(bench: Bench) -> None:
    with tempfile.TemporaryDirectory() as root:
        for name in ("images", "labelTxt"):
            Path(root, name).mkdir()
        Path(root, "labelTxt/P0000.txt").write_text("0 0 9 0 9 9 0 9 plane 0\n")
        pixels = np.random.default_rng(0).integers(0, 256, (20_000, 20_000, 3), np.uint8)
        cv2.imwrite(f"{root}/images/P0000.png", pixels, [cv2.IMWRITE_PNG_COMPRESSION, 0])
        del pixels
        run = subprocess.run([sys.executable, "-W", "ignore", "-c", _LARGE_RUN, root], check=True, capture_output=True)
    bench.add("One 20,000 x 20,000 image on tiles", "", "", "", int(run.stdout) * 1024 / 1e9, "GB in all", 3)


MEASUREMENTS = (hotcoco, loop, tiles, scaling, large_image)
