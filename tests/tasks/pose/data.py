"""Random sequences as plain Python values, and their files in each year's format.

A sequence is a list of frames {truth, poses, regions, labelled}. A person is {track, points, head}, where points is
a list of (id, x, y, score), or None for a person without `annopoints`.
"""

import json
import random

import cv2
import numpy as np
import scipy.io

SLOT_IDS = [13, 12, 14, None, None, 9, 8, 10, 7, 11, 6, 3, 2, 4, 1, 5, 0]
SLOT_NAMES = ["nose", "head_bottom", "head_top"] + [
    f"{side}_{part}"
    for part in ["ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle"]
    for side in ["left", "right"]
]
# An upright figure around its hips, by joint id.
FIGURE = [(-6, 36), (-6, 18), (-6, 0), (6, 0), (6, 18), (6, 36), (-18, 0), (-15, -12), (-9, -24), (9, -24), (15, -12)]
FIGURE += [(18, 0), (0, -24), (0, -32), (0, -40)]


def figure(track, x, y, score=1.0):
    points = [(joint, x + dx, y + dy, score) for joint, (dx, dy) in enumerate(FIGURE)]
    return {"track": track, "points": points, "head": [x - 6, y - 40, x + 6, y - 24]}


def frame(truth, poses, regions=(), labelled=True):
    return {"truth": truth, "poses": poses, "regions": list(regions), "labelled": labelled}


def walkers(frames=(5, 3, 4)):
    """Two upright people in each sequence, predicted with small errors and one change of ids."""
    rng = random.Random(0)

    def moment(time):
        places = [(30 + 2 * time, 50), (110 - 2 * time, 60)]
        poses = [
            figure(track + 2 * (time > 1), x + rng.uniform(-6, 6), y + rng.uniform(-3, 3), rng.random())
            for track, (x, y) in enumerate(places)
        ]
        return frame([figure(track, x, y) for track, (x, y) in enumerate(places)], poses)

    return [[moment(time) for time in range(count)] for count in frames]


def crowd(seed, sequences=2, frames=6, odd_points=False):
    """People so close on so coarse a grid that distances tie, hit the threshold and compete."""
    rng = random.Random(seed)

    def person(track, truth):
        ids = [joint for joint in range(15) if rng.random() < 0.7] if rng.random() < 0.9 else []
        if odd_points:
            ids += rng.choices(range(-1, 17), k=rng.choice([0, 0, 1, 3]))
        x, y = rng.randint(0, 4), rng.randint(0, 4)
        points = [(joint, x + rng.randint(-1, 3), y + rng.randint(-1, 3), rng.randint(0, 5) / 5) for joint in ids]
        head = [1, 2, *rng.choice([(7, 10), (7, 10), (4, 6), (3, 9), (1, 2)])] if truth else None
        return {"track": track, "points": None if odd_points and rng.random() < 0.1 else points, "head": head}

    def moment():
        truth = [person(track, True) for track in rng.sample(range(4), rng.choice([0, 1, 2, 3, 4]))]
        poses = [person(track, False) for track in rng.sample([0, 1, 2, 3, 10**12], rng.choice([0, 2, 3, 4, 5]))]
        if len(poses) > 1 and rng.random() < 0.3:
            poses[1]["points"] = poses[0]["points"]
        polygons = rng.choice([0, 0, 1, 2])
        regions = [
            [(rng.randint(-3, 9), rng.randint(-3, 9)) for _ in range(rng.randint(3, 6))] for _ in range(polygons)
        ]
        return frame(truth, poses, regions, labelled=rng.random() < 0.8)

    made = [[moment() for _ in range(rng.randint(max(frames - 3, 1), frames))] for _ in range(sequences)]
    made[0][0] = frame([figure(0, 50, 50)], [figure(0, 51, 50)])  # so that something is labelled
    return made


def image_name(sequence, time):
    return f"images/val/{sequence:06}_test/{time:06}.jpg"


def image_id(sequence, time):
    return 10**10 + sequence * 10**4 + time


def as_2017(frames, sequence, side):
    def rect(person):
        content = {"track_id": [person["track"]]}
        if person["points"] is not None:
            points = [{"id": [j], "x": [x], "y": [y], "score": [score]} for j, x, y, score in person["points"]]
            content["annopoints"] = [{"point": points}]
        if side == "truth":
            content |= {key: [value] for key, value in zip(["x1", "y1", "x2", "y2"], person["head"], strict=True)}
        return content

    return {
        "annolist": [
            {
                "image": [{"name": image_name(sequence, time)}],
                "annorect": [rect(person) for person in own[side]],
                "is_labeled": [int(own["labelled"])],
                "ignore_regions": [{"point": [{"x": [x], "y": [y]} for x, y in region]} for region in own["regions"]],
            }
            for time, own in enumerate(frames)
        ]
    }


def slots(person):
    """17 rows of x, y, flag, score."""
    points = {joint: (x, y, 1, score) for joint, x, y, score in person["points"]}
    return [points.get(joint, (0, 0, 0, 0)) for joint in SLOT_IDS]


def as_2018(frames, sequence, side):
    def annotation(person, time):
        content = {"image_id": image_id(sequence, time), "track_id": person["track"]}
        content["keypoints"] = [value for slot in slots(person) for value in slot[:3]]
        if side == "poses":
            return content | {"scores": [slot[3] for slot in slots(person)]}
        x1, y1, x2, y2 = person["head"]
        return content | {"scores": [], "bbox_head": [x1, y1, x2 - x1, y2 - y1]}

    return {
        "images": [
            {
                "id": image_id(sequence, time),
                "file_name": image_name(sequence, time),
                "is_labeled": own["labelled"],
                "ignore_regions_x": [[x for x, _ in region] for region in own["regions"]],
                "ignore_regions_y": [[y for _, y in region] for region in own["regions"]],
            }
            for time, own in enumerate(frames)
        ],
        "annotations": [annotation(person, time) for time, own in enumerate(frames) for person in own[side]],
        "categories": [{"name": "person", "keypoints": list(SLOT_NAMES)}],
    }


def documents(sequences, side, year=18):
    return [(as_2017 if year == 17 else as_2018)(frames, number, side) for number, frames in enumerate(sequences)]


def write_folder(folder, contents):
    folder.mkdir(parents=True, exist_ok=True)
    for number, content in enumerate(contents):
        (folder / f"{number:06}_test.json").write_text(json.dumps(content))
    return folder


def write_matlab(path, document):
    def matlab(value):
        if not (isinstance(value, list) and value and isinstance(value[0], dict)):
            return value if isinstance(value, str) else np.array(value, float)
        fields = sorted({key for item in value for key in item})
        rows = [tuple(matlab(item.get(key, [])) for key in fields) for item in value]
        return np.array(rows, [(field, object) for field in fields])

    scipy.io.savemat(path, {"annolist": matlab(document["annolist"])}, do_compression=True)  # as MATLAB does


def write_data_set(folder, sequences, year=18, images=False):
    """Each image's top left pixel holds its sequence and time, so that a stand-in model can tell them apart."""
    write_folder(folder / "posetrack_data" / "annotations" / "val", documents(sequences, "truth", year))
    for number, frames in enumerate(sequences if images else ()):
        for time in range(len(frames)):
            path = folder / image_name(number, time)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(cv2.imencode(".png", np.full((120, 160, 3), (0, time, number), np.uint8))[1])
    return folder


class Replay:
    """A model that answers each image with its frame's poses."""

    def __init__(self, sequences, with_ids=False):
        self.sequences, self.with_ids, self.seen = sequences, with_ids, []

    def reset(self):
        self.seen.append("reset")

    def __call__(self, images):
        frames = [tuple(round(float(value) * 255) for value in image[:2, 0, 0]) for image in images]
        self.seen += frames
        return [self.answer(self.sequences[sequence][time]["poses"]) for sequence, time in frames]

    def answer(self, poses):
        rows = np.array([slots(person) for person in poses], float).reshape(-1, 17, 4)
        ids = {"track_ids": [person["track"] for person in poses]} if self.with_ids else {}
        return {"keypoints": rows[..., :3], "keypoints_scores": rows[..., 3]} | ids
