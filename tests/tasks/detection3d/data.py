"""Made-up KITTI scenes, in memory and on disk. A scene is a list of (labels, detections), one for each frame."""

import math
import random

import cv2
import numpy as np
import torch

from gpueval.datasets.kitti.annos import LABEL_KEYS, from_annos

SIZES = {"Car": (3.9, 1.5, 1.6), "Pedestrian": (0.8, 1.7, 0.6), "Cyclist": (1.8, 1.7, 0.6)}  # l, h, w
NO_3D = (-1000, -1000, -1000, -1, -1, -1, -10)
CALIBRATION = """P2: 700 0 600 0 0 700 180 0 0 0 1 0
R0_rect: 1 0 0 0 1 0 0 0 1
Tr_velo_to_cam: 0 -1 0 0 0 0 -1 0 1 0 0 0
"""


def thing(kind="Car", box=(0, 0, 100, 50), solid=None, score=1.0, **others):
    solid = solid or (0, 1.5, 20, *SIZES.get(kind, SIZES["Car"]), 0.3)
    return {"type": kind, "box": box, "3d": solid, "score": score, "alpha": 0, "occluded": 0, "truncated": 0} | others


def crowded_scene(seed, frames=4):
    """Few places, sizes and scores, so that labels compete and every limit and tie is met."""
    rng = random.Random(seed)

    def one(kinds):
        left, height = rng.choice([0, 0, 10, 20, 30]), rng.choice([24, 25, 30, 39, 40, 45, 50, 50, 50])
        kind = rng.choice(kinds)
        solid = (rng.choice([0, 0.31, 0.73]), rng.choice([1.5, 1.67]), 20, 3.9, 1.5, 1.6, rng.choice([0.1, 0.23]))
        return thing(
            kind,
            (left, 0, left + 100, height),
            NO_3D if kind == "DontCare" else solid,
            rng.randrange(-2, 9) / 4,
            alpha=rng.uniform(-4, 4),
            occluded=rng.choice([0, 0, 0, 1, 2, 3]),
            truncated=rng.choice([0, 0, 0, 0.15, 0.3, 0.5, 0.6]),
        )

    found = ["Car"] * 4 + ["Pedestrian"] * 2 + ["Van"]
    labelled = [*found, "Person_sitting", "Truck", "DontCare"]
    return [tuple([one(kinds) for _ in range(rng.randrange(9))] for kinds in (labelled, found)) for _ in range(frames)]


def image_box(solid):
    x, y, z, length, height, width, ry = solid
    corners = [
        (x + a * math.cos(ry) + b * math.sin(ry), y - up, z - a * math.sin(ry) + b * math.cos(ry))
        for a in (-length / 2, length / 2)
        for b in (-width / 2, width / 2)
        for up in (0, height)
    ]
    us, vs = zip(*((600 + 700 * x / z, 180 + 700 * y / z) for x, y, z in corners), strict=True)
    return min(us), min(vs), max(us), max(vs)


def placed(kind, solid, score=1.0):
    return thing(kind, image_box(solid), solid, score, alpha=solid[6] - math.atan2(solid[0], solid[2]))


def street_scene(seed=0, frames=5, noise=0.12, depths=(14, 25)):
    """Three objects of each class in every frame, well inside CALIBRATION's image, and noisy detections of them."""
    rng, scene = random.Random(seed), []
    for _ in range(frames):
        labels = []
        for place, kind in enumerate(list(SIZES) * 3):
            z = rng.uniform(*depths)
            labels.append(placed(kind, ((place - 4) * z / 7, 1.5, z, *SIZES[kind], rng.uniform(-2.4, 2.4))))
        moved = [[value + rng.gauss(0, noise) * (i in (0, 2, 6)) for i, value in enumerate(o["3d"])] for o in labels]
        scene.append((labels, [placed(o["type"], tuple(s), rng.random()) for o, s in zip(labels, moved, strict=True)]))
    return scene


def anno(objects):
    def column(key, *shape):
        return np.array([one[key] for one in objects], np.float64).reshape(-1, *shape)

    solids = column("3d", 7)
    return {key: column(key) for key in ("truncated", "occluded", "alpha", "score")} | {
        "name": np.array([one["type"] for one in objects]),
        "bbox": column("box", 4),
        "location": solids[:, :3],
        "dimensions": solids[:, 3:6],
        "rotation_y": solids[:, 6],
    }


def annos(scene):
    """The ground truth and the detections."""
    return [[anno(frame[side]) for frame in scene] for side in (0, 1)]


def tables(scene, device="cpu"):
    truth, found = (from_annos(own, "", LABEL_KEYS) for own in annos(scene))
    return found.as_detections().to(device), truth.as_labels().to(device)


def as_dict(objects, **keys):
    """torchvision's form, with the 2D `boxes` or other keys such as `camera_boxes="3d"`."""
    numbers = {"Car": 1, "Pedestrian": 2, "Cyclist": 3, "Van": 4, "Person_sitting": 5, "Truck": 6, "DontCare": 9}
    columns = {key: torch.tensor([one[own] for one in objects], dtype=torch.float64) for key, own in keys.items()}
    return columns | {"labels": torch.tensor([numbers[one["type"]] for one in objects], dtype=torch.int64)}


def lidar_boxes(objects):
    rows = [(z, -x, h / 2 - y, dx, w, h, -ry - math.pi / 2) for x, y, z, dx, h, w, ry in (o["3d"] for o in objects)]
    return torch.tensor(rows, dtype=torch.float64).view(-1, 7)


def line(one, scored):
    x, y, z, length, height, width, ry = one["3d"]
    numbers = [one["truncated"], one["occluded"], one["alpha"], *one["box"], height, width, length, x, y, z, ry]
    return " ".join(map(str, [one["type"], *numbers, *[one["score"]] * scored])) + "\n"


def write_objects(folder, frames, scored=True):
    folder.mkdir(parents=True, exist_ok=True)
    for frame, objects in enumerate(frames):
        (folder / f"{frame:06}.txt").write_text("".join(line(one, scored) for one in objects))
    return folder


def write_data_set(root, scene):
    """Each cloud's reflectance and each image's colour is the frame's number. One point is behind the camera."""
    part = root / "training"
    write_objects(part / "label_2", [labels for labels, _ in scene], scored=False)
    for folder in (root / "ImageSets", part / "calib", part / "image_2", part / "velodyne"):
        folder.mkdir(exist_ok=True)
    (root / "ImageSets" / "val.txt").write_text("\n".join(f"{frame:06}" for frame in range(len(scene))))
    for frame in range(len(scene)):
        (part / "calib" / f"{frame:06}.txt").write_text(CALIBRATION)
        cv2.imwrite(str(part / "image_2" / f"{frame:06}.png"), np.full((370, 1224, 3), frame, np.uint8))
        cloud = np.array([[10, 0, 0, frame], [-10, 0, 0, frame], [10, 1, 0, frame], [1, 9, 0, frame]], np.float32)
        cloud.tofile(part / "velodyne" / f"{frame:06}.bin")
    return root


class LidarDetector:
    """Gives the scene's detections for the frames whose clouds it is shown."""

    def __init__(self, scene):
        self.scene = scene

    def __call__(self, points):
        found = [self.scene[int(cloud[0, 3])][1] for cloud in points]
        return [as_dict(own, scores="score") | {"lidar_boxes": lidar_boxes(own)} for own in found]
