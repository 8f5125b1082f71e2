"""KITTI's rules as plain loops, and overlaps by exact polygon clipping. An object is a dict."""

import math
from fractions import Fraction
from functools import cache

import numpy as np

LIMITS = {"easy": (40, 0, 0.15), "moderate": (25, 1, 0.3), "hard": (25, 2, 0.5)}


def outline(x, y, w, h, angle):
    x, y, w, h, cos, sin = map(Fraction, (x, y, w / 2, h / 2, math.cos(angle), math.sin(angle)))
    signs = ((1, 1), (-1, 1), (-1, -1), (1, -1))
    return [(x + a * w * cos - b * h * sin, y + a * w * sin + b * h * cos) for a, b in signs]


def sides(polygon):
    return zip(polygon, polygon[1:] + polygon[:1], strict=True)


def area(polygon):
    return sum(p[0] * q[1] - p[1] * q[0] for p, q in sides(polygon)) / 2


@cache
def areas(a, b):
    """Of two rectangles and their intersection, by Sutherland-Hodgman in rationals."""
    polygon, window = outline(*a), outline(*b)
    for (x0, y0), (x1, y1) in sides(window):
        kept = []
        for p, q in sides(polygon):
            here, there = ((x1 - x0) * (y - y0) - (y1 - y0) * (x - x0) for x, y in (p, q))
            if here >= 0:
                kept.append(p)
            if here * there < 0:
                kept.append(tuple(s + (t - s) * here / (here - there) for s, t in zip(p, q, strict=True)))
        polygon = kept
    own, other = area(outline(*a)), area(window)
    return float(own), float(other), float(area(polygon)) if own and other else 0.0


def ratio(a, b, shared):
    return shared / (a + b - shared) if shared > 0 else 0.0


def rotated_iou(a, b):
    return ratio(*areas(tuple(a), tuple(b)))


def iou_3d(a, b):
    own, other, shared = areas(*((box[0], box[1], box[3], box[4], box[6]) for box in (a, b)))
    height = min(a[2] + a[5] / 2, b[2] + b[5] / 2) - max(a[2] - a[5] / 2, b[2] - b[5] / 2)
    return ratio(own * a[5], other * b[5], shared * max(height, 0))


def image_areas(a, b):
    width, height = (max(0, min(a[i + 2], b[i + 2]) - max(a[i], b[i])) for i in (0, 1))
    return (a[2] - a[0]) * (a[3] - a[1]), (b[2] - b[0]) * (b[3] - b[1]), width * height


def overlap(kind, label, detection):
    if kind == "bbox":
        return ratio(*image_areas(label["box"], detection["box"]))
    a, b = ((x, z, y - h / 2, length, w, h, -ry) for x, y, z, length, h, w, ry in (label["3d"], detection["3d"]))
    return iou_3d(a, b) if kind == "3d" else rotated_iou(*((c[0], c[1], c[3], c[4], c[6]) for c in (a, b)))


def kept_places(recorded, total):
    places, target = [], 0.0
    for i in range(recorded):
        if not (i < recorded - 1 and (i + 2) / total - target < target - (i + 1) / total):
            places.append(i)
            target += 1 / 40
    return places


def roles(labels, detections, name, difficulty):
    """Those that take part, each with whether it is valid."""
    height, occluded, truncated = LIMITS[difficulty]
    neighbour = {"Car": "Van", "Pedestrian": "Person_sitting"}.get(name)

    def easy_enough(one):
        return one["box"][3] - one["box"][1] > height and one["occluded"] <= occluded and one["truncated"] <= truncated

    def small(one):
        return abs(one["box"][3] - one["box"][1]) < height

    return (
        [(one, one["type"] == name and easy_enough(one)) for one in labels if one["type"] in (name, neighbour)],
        [(one, not small(one)) for one in detections if small(one) or one["type"] == name],
    )


def assign(labels, detections, kind, least, by_score):
    """The label and detection of each true positive, and the valid detections left alone."""
    free, hits = list(range(len(detections))), []
    for label, valid in labels:
        near = {i: value for i in free if (value := overlap(kind, label, detections[i][0])) > least}
        if near:
            if by_score:
                pick = max(near, key=lambda i: detections[i][0]["score"])
            else:
                pick = max(near, key=lambda i, near=near: near[i] if detections[i][1] else -1)
            free.remove(pick)
            if valid and detections[pick][1]:
                hits.append((label, detections[pick][0]))
    return hits, [detections[i][0] for i in free if detections[i][1]]


def counts(frames, name, kind, least, difficulty, score):
    """True positives, false positives and summed orientation similarity, from this score up."""
    true = false = alike = 0
    for everything, found in frames:
        labels, detections = roles(everything, [one for one in found if one["score"] >= score], name, difficulty)
        hits, alone = assign(labels, detections, kind, least, False)
        regions = [one["box"] for one in everything if one["type"] == "DontCare" and kind == "bbox"]
        for one in alone:
            covers = (image_areas(region, one["box"]) for region in regions)
            false += not any(shared > 0 and shared / own > least for _, own, shared in covers)
        true += len(hits)
        alike += sum((1 + math.cos(a["alpha"] - b["alpha"])) / 2 for a, b in hits)
    return true, false, alike


def slots(frames, name, kind, least, difficulty):
    """The 41 precisions and orientation similarities. `frames` holds each frame's labels and detections."""
    parts = [roles(*frame, name, difficulty) for frame in frames]
    scores = sorted((d["score"] for part in parts for _, d in assign(*part, kind, least, True)[0]), reverse=True)
    values = np.zeros((2, 41))
    for slot, place in enumerate(kept_places(len(scores), sum(valid for own, _ in parts for _, valid in own))):
        true, false, alike = counts(frames, name, kind, least, difficulty, scores[place])
        values[:, slot] = np.divide([true, alike], true + false) if true + false else math.nan
    return np.array([values[:, slot:].max(1) for slot in range(41)]).T


def metrics(frames, categories, overlaps=()):
    found = {}
    for name in categories:
        strict, loose = dict(overlaps).get(name, (0.7, 0.5) if name in ("Car", "Van") else (0.5, 0.25))
        for kind, least in (("bbox", strict), ("bev", strict), ("3d", strict), ("bev", loose), ("3d", loose)):
            for difficulty in LIMITS:
                precision, orientation = slots(frames, name, kind, least, difficulty)
                for key, values in ({kind: precision} | ({"aos": orientation} if kind == "bbox" else {})).items():
                    found[f"{name}/{key}@{least:.2f}/{difficulty}/R11"] = sum(values[::4]) / 11
                    found[f"{name}/{key}@{least:.2f}/{difficulty}/R40"] = sum(values[1:]) / 40
    return found
