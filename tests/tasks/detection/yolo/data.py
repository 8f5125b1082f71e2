"""Small data sets in Ultralytics' layout, and a detector whose answer depends on its image alone."""

import json
import random
from dataclasses import dataclass

import torch
from PIL import Image

NAMES = ["cat", "dog", "traffic light", "kite"]
CONVENTIONS = ["coco", "ultralytics", "ultralytics-8.4.37", "ultralytics-8.3"]
SIDES = [(width, height) for width in (256, 128, 64) for height in (256, 128, 64)]  # in which fractions are exact


@dataclass
class World:
    """Boxes are x, y, width, height in pixels."""

    sizes: list
    objects: list  # (frame, label, box)
    detections: list  # (frame, label, score, box), in no order

    def line(self, frame, label, box, *score):
        (x, y, w, h), (width, height) = box, self.sizes[frame]
        return " ".join(map(str, [label, (x + w / 2) / width, (y + h / 2) / height, w / width, h / height, *score]))


def random_world(seed, frames=5, most=9):
    """On a coarse grid, so that equal overlaps, overlaps on a threshold and equal scores are common."""
    rng, sizes = random.Random(seed), [SIDES[frame % len(SIDES)] for frame in range(frames)]

    def box(frame):
        cell = [side // 16 for side in sizes[frame]] * 2
        cells = [rng.choice([0, 1, 2, 8]), rng.choice([0, 0, 1]), rng.choice([4, 6, 8]), rng.choice([4, 8, 8])]
        return tuple(count * side for count, side in zip(cells, cell, strict=True))

    drawn = [
        (frame, rng.choice([0, 0, 1, 2]), box(frame)) for frame in range(frames) for _ in range(rng.randrange(most))
    ]
    objects = list(dict.fromkeys(drawn))
    near = [(frame, label, tuple(side + rng.choice([0, 0, 0, 1, -0.5]) for side in own)) for frame, label, own in drawn]
    anywhere = [(frame := rng.randrange(frames), rng.randrange(4), box(frame)) for _ in range(frames * most // 2)]
    picked = rng.choices(near + anywhere, k=rng.randrange(len(near), 2 * len(near + anywhere) + 1))
    steps, silent = rng.choice([8, 999, 10**6]), rng.randrange(8)
    scored = [(frame, label, rng.randrange(steps + 1) / steps, own) for frame, label, own in picked if label != silent]
    return World(sizes, objects, scored)


def stem(frame):
    return f"{frame:06}"


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, newline="")
    return path


def write_image(path, size=(64, 32), shade=0, orientation=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    exif[0x0112] = orientation or 1
    Image.new("RGB", size, (shade,) * 3).save(path, **{"exif": exif} if orientation else {})


def write_data_set(folder, world, names=NAMES):
    """Frame n's picture has the shade n, which is how `Model` tells it."""
    for frame, size in enumerate(world.sizes):
        write_image(folder / "images" / "val" / f"{stem(frame)}.png", size, frame % 256)
        lines = [world.line(*own) + "\n" for own in world.objects if own[0] == frame]
        write(folder / "labels" / "val" / f"{stem(frame)}.txt", "".join(lines))
    return write(folder / "data.yaml", f"train: images/val\nval: images/val\nnames: {json.dumps(names)}\n")


def write_results(folder, world):
    folder.mkdir(parents=True, exist_ok=True)
    for frame in {own[0] for own in world.detections}:
        lines = [world.line(f, label, box, score) + "\n" for f, label, score, box in world.detections if f == frame]
        write(folder / f"{stem(frame)}.txt", "".join(lines))
    return folder


def as_records(world, first=1):
    return [
        {"image_id": frame, "category_id": label + first, "bbox": list(box), "score": score}
        for frame, label, score, box in world.detections
    ]


def as_dicts(rows, frames):
    """Of objects or of detections."""
    own = [[row for row in rows if row[0] == frame] for frame in range(frames)]
    return [
        {
            "boxes": torch.tensor([[x, y, x + w, y + h] for *_, (x, y, w, h) in rows]).reshape(-1, 4).double(),
            "scores": torch.tensor([row[2] if len(row) == 4 else 1 for row in rows], dtype=torch.float64),
            "labels": torch.tensor([row[1] for row in rows], dtype=torch.int64),
        }
        for rows in own
    ]


class Model(torch.nn.Module):
    def __init__(self, world):
        super().__init__()
        self.outputs = as_dicts(world.detections, len(world.sizes))

    def forward(self, images):
        answers = (self.outputs[round(float(image[0, 0, 0]) * 255)] for image in images)
        return [{key: value.to(images[0].device) for key, value in one.items()} for one in answers]
