"""Made-up videos of a bright square that drifts and sometimes jumps, and trackers for them."""

import json
import random

import cv2
import numpy as np
import torch

LENGTHS = {"alpha": 31, "beta": 24, "gamma": 22, "delta": 9, "epsilon": 1}

# A stride of 1 and a single 1x1 anchor, scaled to about the square's size in a crop.
TINY_CONFIG = {
    "TRACK": {"EXEMPLAR_SIZE": 15, "INSTANCE_SIZE": 31, "BASE_SIZE": 0, "WINDOW_INFLUENCE": 0.05},
    "ANCHOR": {"STRIDE": 1, "RATIOS": [1], "SCALES": [7]},
}


def write_rows(path, rows, separator=","):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(separator.join(map(str, row)) + "\n" for row in rows))


def file_rows(path):
    return [[float(word) for word in line.split(",")] for line in path.read_text().splitlines()]


def saved_runs(folder):
    """Every result under a folder, without the times."""
    runs = {path.stem: file_rows(path) for path in folder.rglob("*.txt") if not path.stem.endswith("_time")}
    listed = (path for path in folder.glob("*.json") if path.stem not in ("result", "report"))
    return runs | {path.stem: [run["res"] for run in json.loads(path.read_text())] for path in listed}


def film(name):
    """BGR frames, whose blue is 10 and whose red is 40 outside the square, and the square's boxes."""
    rng, frames, boxes = np.random.default_rng(LENGTHS[name]), [], []
    x, y = 8, 20
    for number in range(LENGTHS[name]):
        x, y = (x + 40) % 80 if number in (3, 10, 19) else x + rng.integers(0, 2), y + rng.integers(-1, 2)
        frame = np.full((48 + len(name), 100, 3), (10, 20, 40), np.uint8)
        frame[y : y + 10, x : x + 10] = rng.integers(180, 256, (10, 10, 3))
        frames.append(frame)
        boxes.append([int(x), int(y), 10, 10])
    return frames, boxes


def vot_truth(name):
    boxes = film(name)[1]
    return (
        boxes if name == "beta" else [[x + 2, y, x + w, y + 2, x + w - 2, y + h, x, y + h - 2] for x, y, w, h in boxes]
    )


def write_films(root):
    """The same videos as root/OTB100 and root/VOT2018."""
    for name in LENGTHS:
        frames, boxes = film(name)
        write_rows(root / "OTB100" / name / "groundtruth_rect.txt", boxes)
        write_rows(root / "VOT2018" / name / "groundtruth.txt", vot_truth(name))
        for folder in (root / "OTB100" / name / "img", root / "VOT2018" / name / "color"):
            folder.mkdir()
            for number, frame in enumerate(frames, 1):
                cv2.imwrite(str(folder / f"{number:04}.png"), frame)
    return root


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


class Static:
    """pysot's interface."""

    def init(self, image, box):
        self.box = box

    def track(self, image):
        return {"bbox": self.box, "best_score": 1.0}


class Jittery(Static):
    def track(self, image):
        return {"bbox": np.add(self.box, [random.random(), np.random.rand(), torch.rand(()).item(), 0])}


class Matcher(torch.nn.Module):
    """A SiamRPN-style network in whole numbers, so that its outputs do not depend on batching."""

    def template(self, crops):
        self.templates = crops.double().sum(1, keepdim=True)

    def track(self, crops):
        patches = torch.nn.functional.unfold(crops.double().sum(1, keepdim=True), 15)
        difference = (patches - self.templates.flatten(1)[..., None]).abs().sum(1).view(-1, 1, 17, 17)
        cls = torch.cat([difference, torch.zeros_like(difference)], 1) / 2**14
        return {"cls": cls, "loc": (difference % 8 / 64).expand(-1, 4, -1, -1)}
