"""The rules as plain loops over the values of `data`, with py-motmetrics for CLEAR and exact polygon tests."""

import math
from collections import Counter
from fractions import Fraction

import motmetrics
import numpy as np
from scipy.optimize import linear_sum_assignment

JOINTS = range(15)


def inside(x, y, corners):
    odd = False
    for (ax, ay), (bx, by) in zip(corners, corners[1:] + corners[:1], strict=True):
        if (bx - ax) * (y - ay) == (by - ay) * (x - ax) and min(ax, bx) <= x <= max(ax, bx):
            if min(ay, by) <= y <= max(ay, by):
                return False
        elif (ay > y) != (by > y) and x < ax + Fraction(y - ay) * (bx - ax) / (by - ay):
            odd = not odd
    return odd


def clean(sequence, kit):
    """(truth, poses) for each frame that is kept. A person is (track, {joint: (x, y, score)}, head size)."""

    def people(persons, regions):
        for person in persons:
            if person["points"] is None:
                continue
            points = [p for p in person["points"] if not any(inside(p[1], p[2], region) for region in regions)]
            if regions and not any(not kit or x > 0 or y > 0 for _, x, y, _ in points):
                continue
            joints = {j: (x, y, s) for j, x, y, s in reversed(points) if j in JOINTS and (not kit or min(x, y) > 0)}
            x1, y1, x2, y2 = person["head"] or [0] * 4
            yield person["track"], joints, 0.6 * math.sqrt((x2 - x1) ** 2 + (y2 - y1) ** 2)

    kept = (frame for frame in sequence if (frame["labelled"] if kit else frame["truth"]))
    return [[list(people(frame[side], frame["regions"])) for side in ("truth", "poses")] for frame in kept]


def distance(person, pose, joint):
    if joint not in person[1] or joint not in pose[1] or person[2] == 0:
        return math.inf
    (x, y, _), (u, v, _) = person[1][joint], pose[1][joint]
    return math.sqrt((x - u) ** 2 + (y - v) ** 2) / person[2]


def average_precision(sequences, kit):
    """AP, precision and recall of each joint."""
    entries, positives = [[] for _ in JOINTS], Counter()
    for truth, poses in (frame for sequence in sequences for frame in clean(sequence, kit)):
        best = {}
        for place, pose in enumerate(poses if truth else ()):
            pck = [sum(distance(person, pose, j) <= 0.5 for j in JOINTS) / max(len(person[1]), 1) for person in truth]
            choice = pck.index(max(pck))
            if pck[choice] > best.get(choice, (0,))[0]:
                best[choice] = pck[choice], place
        partner = {place: truth[choice] for choice, (_, place) in best.items()}
        positives.update(joint for person in truth for joint in person[1])
        for place, pose in enumerate(poses):
            for joint, (_, _, score) in pose[1].items():
                entries[joint].append((score, place in partner and distance(partner[place], pose, joint) <= 0.5))

    def one_joint(joint):
        hits = [hit for _, hit in sorted(entries[joint], key=lambda entry: entry[0])][::-1]
        if not hits or not positives[joint]:
            undefined = math.nan if hits and not kit else 0
            return undefined, 0, undefined
        precision = [sum(hits[: rank + 1]) / (rank + 1) for rank in range(len(hits))]
        area = sum(max(precision[rank:]) for rank, hit in enumerate(hits) if hit)
        return area / positives[joint], precision[-1], sum(hits) / positives[joint]

    return dict(zip(["AP", "pose_precision", "pose_recall"], zip(*map(one_joint, JOINTS), strict=True), strict=True))


def clear(sequences, official):
    cleaned = [clean(sequence, False)[: -1 if official else None] for sequence in sequences]

    def one_joint(joint):
        events, total = Counter(), 0
        for frames in cleaned:
            tracker = motmetrics.MOTAccumulator(auto_id=True)
            for truth, poses in frames:
                if official and not (truth and poses):
                    tracker.update([0], [0], [[math.nan]])
                    continue
                truth, poses = ([person for person in side if joint in person[1]] for side in (truth, poses))
                costs = np.array([[distance(person, pose, joint) for pose in poses] for person in truth])
                tracker.update([p[0] for p in truth], [p[0] for p in poses], np.where(costs <= 0.5, costs, math.nan))
            # Its public table of events takes pandas longer to build than all the rest.
            for kind, cost in zip(tracker._events["Type"], tracker._events["D"], strict=True):
                events[kind] += 1
                total += cost if kind in ("MATCH", "SWITCH") else 0
        pairs = events["MATCH"] + events["SWITCH"]
        objects, found = pairs + events["MISS"] or math.nan, pairs + events["FP"] or math.nan
        motp = 1 - total / pairs if pairs else 0 if any(cleaned) else math.nan
        return 1 - (events["MISS"] + events["FP"] + events["SWITCH"]) / objects, motp, pairs / found, pairs / objects

    return dict(zip(["MOTA", "MOTP", "precision", "recall"], zip(*map(one_joint, JOINTS), strict=True), strict=True))


def hota(sequences, official):
    alphas = np.arange(0.05, 0.99, 0.05)
    true, false, weighted = np.zeros((3, len(alphas)))
    for frames in (clean(sequence, True) for sequence in sequences):
        own_true, association = np.zeros((2, len(alphas)))
        for joint in JOINTS:
            seen = [Counter(p[0] for frame in frames for p in frame[side] if joint in p[1]) for side in (0, 1)]
            shared = [Counter() for _ in alphas]
            for truth, poses in frames:
                if official and truth and not poses and any(frame[1] for frame in frames):
                    false += seen[0].total()
                    continue
                scores = [[max(0, distance(a, b, joint) * (-1 / 0.5001) + 1) for b in poses] for a in truth]
                pairs = list(zip(*linear_sum_assignment(-np.reshape(scores, (len(truth), len(poses)))), strict=True))
                for level, alpha in enumerate(alphas):
                    hits = [(truth[a][0], poses[b][0]) for a, b in pairs if scores[a][b] >= alpha - 2.0**-52]
                    shared[level].update(hits)
                    false[level] += sum(joint in person[1] for person in truth + poses) - 2 * len(hits)
            for level, counts in enumerate(shared):
                own_true[level] += counts.total()
                overlap = sum(m * m / (seen[0][a] + seen[1][b] - m) for (a, b), m in counts.items())
                association[level] += overlap / max(counts.total(), 1) / 15
        true += own_true
        weighted += association * own_true
    detection, association = true / np.maximum(true + false, 1), weighted / np.maximum(true, 1)
    return {"HOTA": np.sqrt(detection * association).mean(), "DetA": detection.mean(), "AssA": association.mean()}
