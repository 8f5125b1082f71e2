"""Small VOC-layout data sets, and a detector whose answer depends on its image alone."""

import random

import cv2
import numpy as np
import torch

NAMES = ["cat", "dog", "traffic light"]


def random_box(rng):
    """On a coarse grid, so that equal overlaps and overlaps of exactly one half are common."""
    x, y = rng.randrange(1, 13, 4), rng.randrange(1, 13, 4)
    return [x, y, x + rng.choice([3, 7, 8, 15]), y + rng.choice([3, 7, 8])]


def random_scene(seed, frames=6, most=8):
    """Objects as (frame, label, difficult, box) and detections as (frame, label, score, box), in shuffled order."""
    rng = random.Random(seed)
    objects = [
        (frame, rng.randrange(3), rng.random() < 0.25, random_box(rng))
        for frame in range(frames)
        for _ in range(rng.randrange(most))
    ]
    near = [(frame, label, [side + rng.choice([0, 0, 0, -1, 0.5]) for side in box]) for frame, label, _, box in objects]
    anywhere = [(rng.randrange(frames), rng.randrange(3), random_box(rng)) for _ in range(rng.randrange(frames * most))]
    picked = rng.choices(near + anywhere, k=len(near + anywhere))
    return objects, [(frame, label, rng.randrange(-2, 8) / 8, box) for frame, label, box in picked]


def frame_id(frame):
    return f"{frame:06d}"


def write_data_set(root, objects, frames, names=NAMES):
    """Frame n's picture is 40 + n pixels wide, which is how `FrameDetector` tells it."""
    for folder in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    for frame in range(frames):
        entries = "".join(
            f"<object>\n<name>{names[label]}</name><difficult>{int(difficult)}</difficult>\n<bndbox><xmin>{x1}</xmin>"
            f"<ymin>{y1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox>\n</object>\n"
            for home, label, difficult, (x1, y1, x2, y2) in objects
            if home == frame
        )
        (root / "Annotations" / f"{frame_id(frame)}.xml").write_text(f"<annotation>\n{entries}</annotation>\n")
        cv2.imwrite(
            str(root / "JPEGImages" / f"{frame_id(frame)}.jpg"), np.full((32, 40 + frame, 3), (0, 0, 255), "u1")
        )
    for split in ("test", "val"):
        (root / "ImageSets" / "Main" / f"{split}.txt").write_text("".join(f"{frame_id(f)}\n" for f in range(frames)))
    return root


def write_results(folder, detections, pattern="comp4_det_test_{}.txt", names=NAMES):
    folder.mkdir(parents=True, exist_ok=True)
    for label, name in enumerate(names):
        lines = [
            f"{frame_id(f)} {score} {' '.join(map(str, box))}\n" for f, own, score, box in detections if own == label
        ]
        (folder / pattern.format(name)).write_text("".join(lines))
    return folder


def as_dicts(detections, frames):
    """As a model gives them: continuous 0-based boxes, and labels from 1."""
    own = [[row for row in detections if row[0] == frame] for frame in range(frames)]
    return [
        {
            "boxes": torch.tensor([box for *_, box in rows]).reshape(-1, 4) - torch.tensor([1.0, 1, 0, 0]),
            "scores": torch.tensor([score for _, _, score, _ in rows]),
            "labels": torch.tensor([label + 1 for _, label, _, _ in rows], dtype=torch.int64),
        }
        for rows in own
    ]


class FrameDetector(torch.nn.Module):
    def __init__(self, detections, frames):
        super().__init__()
        self.outputs = as_dicts(detections, frames)
        self.gain = torch.nn.Parameter(torch.ones(()))
        self.register_buffer("synchronised_by_ddp", torch.zeros(1))

    def forward(self, images):
        outputs = [{k: v.to(image.device) for k, v in self.outputs[image.shape[2] - 40].items()} for image in images]
        return [output | {"scores": output["scores"] * self.gain} for output in outputs]
