"""Seeded data sets with a model's results, of varied size and quality, and a door for each benchmark."""

import json
from dataclasses import dataclass, replace

import numpy as np

import gpueval
from tests.tasks.detection3d import data as kitti
from tests.tasks.pose import data as pose

JOINTS = np.random.default_rng(0).random((17, 2))  # within a box
COCO_MIRROR = [0, 2, 1, 4, 3, 6, 5, 8, 7, 10, 9, 12, 11, 14, 13, 16, 15]
POSETRACK_MIRROR = [5, 4, 3, 2, 1, 0, 11, 10, 9, 8, 7, 6, 12, 13, 14]


@dataclass(frozen=True)
class Rows:
    frame: np.ndarray
    label: np.ndarray
    box: np.ndarray  # corners
    score: np.ndarray

    def __getitem__(self, rows):
        return Rows(*(column[rows] for column in vars(self).values()))

    def __add__(self, other):
        return Rows(*map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True)))

    def of(self, frame):
        return self[self.frame == frame]


@dataclass(frozen=True)
class World:
    sizes: np.ndarray
    classes: int
    truth: Rows
    found: Rows
    mirrored: bool = False  # the found joints have left and right swapped

    def finding(self, **columns):
        return replace(self, found=replace(self.found, **columns))


def _boxes(rng, sizes):
    extent = rng.uniform(0.1, 0.35, sizes.shape) * sizes
    corner = rng.random(sizes.shape) * (sizes - extent)
    return np.hstack([corner, corner + extent])


def images(seed, weakest=0.4, classes=None):
    rng = np.random.default_rng(seed)
    frames, classes = rng.integers(50, 300), classes or rng.integers(2, 9)
    sizes = np.array([(640, 480), (1280, 720), (500, 375), (1024, 768), (600, 900)])[rng.integers(0, 5, frames)]
    frame = np.repeat(np.arange(frames), rng.poisson(rng.uniform(1.5, 5), frames))
    truth = Rows(frame, rng.integers(0, classes, len(frame)), _boxes(rng, sizes[frame]), np.ones(len(frame)))
    hits = truth[rng.random(len(frame)) < rng.uniform(weakest, 0.97)]
    noise = rng.normal(0, rng.uniform(0.02, 0.09), hits.box.shape) * np.tile(hits.box[:, 2:] - hits.box[:, :2], 2)
    confused = rng.random(len(noise)) < rng.uniform(0, 0.15)
    label = np.where(confused, rng.integers(0, classes, len(noise)), hits.label)
    hits = Rows(hits.frame, label, hits.box + noise, rng.beta(3, 2, len(noise)))
    frame = np.repeat(np.arange(frames), rng.poisson(rng.choice([0.3, 2, 10]), frames))
    strays = Rows(frame, rng.integers(0, classes, len(frame)), _boxes(rng, sizes[frame]), rng.beta(1, 6, len(frame)))
    found = hits + strays
    return World(sizes, int(classes), truth, found[found.score > rng.choice([0, 0.01, 0.05])])


def video(seed, weakest=0.4, people=1):
    """Four sequences of one length. A tracker may trail its target, and may lose it."""
    rng = np.random.default_rng(seed)
    length, truths, founds = rng.integers(20, 120) // people, [], []
    noise, lag = rng.uniform(0.01, 0.07), rng.choice([0, 0, 0.3, 0.5])
    for sequence, person in np.ndindex(4, people):
        extent, phase = rng.uniform(50, 110, 2), rng.uniform(0, 7, 2)
        corner = [400, 170] + np.sin(np.arange(length)[:, None] * rng.uniform(0.05, 0.12, 2) + phase) * [280, 140]
        box = np.hstack([corner, corner + extent])
        guess = (
            box * (1 - lag)
            + np.vstack([box[:1], box[:-1]]) * lag
            + rng.normal(0, noise, box.shape) * np.tile(extent, 2)
        )
        lost = min(int(length * rng.uniform(weakest, 1.6)), length - 1)
        guess[lost:], guess[0] = guess[lost], box[0]
        columns = sequence * length + np.arange(length), np.full(length, person)
        truths.append(Rows(*columns, box, np.ones(length)))
        founds.append(Rows(*columns, guess, rng.random(length)))
    return World(np.tile([854, 480], (4 * length, 1)), people, sum(truths[1:], truths[0]), sum(founds[1:], founds[0]))


def _xywh(box):
    return np.hstack([box[:, :2], box[:, 2:] - box[:, :2]])


def _points(box, joints=JOINTS):
    return box[:, None, :2] + joints * (box[:, None, 2:] - box[:, None, :2])


def _dicts(rows, frames):
    return [{"boxes": own.box, "labels": own.label + 1, "scores": own.score} for own in map(rows.of, range(frames))]


def _annotations(world):
    images = [{"id": n, "width": int(w), "height": int(h)} for n, (w, h) in enumerate(world.sizes)]
    categories = [{"id": n + 1, "name": f"class {n}"} for n in range(world.classes)]
    return {"images": images, "categories": categories, "annotations": _records(world.truth)}


def _records(rows):
    columns = zip(
        *(column.tolist() for column in (rows.frame, rows.label + 1, _xywh(rows.box), rows.score)), strict=True
    )
    return [
        {"image_id": frame, "category_id": label, "bbox": box, "score": score} for frame, label, box, score in columns
    ]


def coco(world, folder, change):
    return gpueval.score(_records(change(world).found), "coco", root=_annotations(change(world)))


def lvis(world, folder, change):
    """Every class is frequent, and a third of them are looked for where they are absent."""
    truth = _annotations(changed := change(world))
    for image in truth["images"]:
        absent = set(range(world.classes)) - set(changed.truth.of(image["id"]).label.tolist())
        image["neg_category_ids"] = [label + 1 for label in absent if not (label + image["id"]) % 3]
        image["not_exhaustive_category_ids"] = []
    truth["categories"] = [own | {"frequency": "f"} for own in truth["categories"]]
    return gpueval.score(_records(changed.found), "lvis", root=truth)


def _posed(records, points):
    flat = np.dstack([points, np.full(points.shape[:2], 2)]).reshape(len(points), -1).tolist()
    return [own | {"keypoints": numbers} for own, numbers in zip(records, flat, strict=True)]


def _moved(world, changed, joints, mirror):
    """The found points. Exchanged axes are exchanged within each pose too."""
    swapped = np.array_equal(changed.found.box, world.found.box[:, [1, 0, 3, 2]])
    return _points(changed.found.box, joints[:, ::-1] if swapped else joints[mirror] if changed.mirrored else joints)


def keypoints(world, folder, change):
    changed = change(world)
    truth = _annotations(changed)
    records = [own | {"area": abs(own["bbox"][2] * own["bbox"][3])} for own in truth["annotations"]]
    truth["annotations"] = _posed(records, _points(changed.truth.box))
    return gpueval.score(
        _posed(_records(changed.found), _moved(world, changed, JOINTS, COCO_MIRROR)), "coco-keypoints", root=truth
    )


def voc_evaluator(world, folder, change):
    world = change(world)
    evaluator = gpueval.Evaluator("voc12", categories=[f"class {n}" for n in range(world.classes)])
    evaluator.update(*(_dicts(rows, len(world.sizes)) for rows in (world.found, world.truth)))
    return evaluator.compute()


def kitti_annos(world, folder, change):
    def annos(rows):
        names = np.array(list(kitti.SIZES))[rows.label]
        own = [rows.frame == frame for frame in range(len(world.sizes))]
        columns = {
            "name": names,
            "bbox": rows.box,
            "score": rows.score,
            "truncated": rows.frame * 0,
            "occluded": rows.frame * 0,
        }
        return [{key: column[mask] for key, column in columns.items()} for mask in own]

    return gpueval.score(annos(change(world).found), "kitti", ground_truth=annos(change(world).truth))


def _tracking(benchmark, world, folder, markers):
    truth, found = (np.split(_xywh(rows.box), 4) for rows in (world.truth, world.found))
    content = {f"video{n}": {"gt_rect": own.tolist(), "width": 854, "height": 480} for n, own in enumerate(truth)}
    (folder / "truth.json").write_text(json.dumps(content))
    runs = {f"video{n}": [*markers, *own[len(markers) :].tolist()] for n, own in enumerate(found)}
    return gpueval.score(runs, benchmark, root=folder / "truth.json")


def otb(world, folder, change):
    return _tracking("otb100", change(world), folder, [])


def vot(world, folder, change):
    return _tracking("vot2018", change(world), folder, [1])


def posetrack(world, folder, change):
    changed, length, sides = change(world), len(world.sizes) // 4, []
    for rows, points in (
        (changed.truth, _points(changed.truth.box, JOINTS[:15])),
        (changed.found, _moved(world, changed, JOINTS[:15], POSETRACK_MIRROR)),
    ):
        sides.append([[] for _ in world.sizes])
        for row, (frame, track, score) in enumerate(
            zip(rows.frame, rows.label.tolist(), rows.score.tolist(), strict=True)
        ):
            joints = [(joint, x, y, score) for joint, (x, y) in enumerate(points[row].tolist())]
            sides[-1][frame].append({"track": track, "points": joints, "head": [0, 0, 20, 25]})
    frames = [pose.frame(*people) for people in zip(*sides, strict=True)]
    sequences = [frames[first : first + length] for first in range(0, len(frames), length)]
    results = pose.write_folder(folder / "results", pose.documents(sequences, "poses"))
    return gpueval.score(results, "posetrack18", root=pose.write_data_set(folder, sequences))
