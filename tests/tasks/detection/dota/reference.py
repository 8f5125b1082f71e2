"""The rules in plain loops, on shapely's overlaps."""

import numpy as np
import shapely


def overlap(a, b):
    a, b = (shapely.Polygon(np.reshape(own, (4, 2))) for own in (a, b))
    shared = a.intersection(b).area
    return shared / (a.area + b.area - shared)


def merged(detections, threshold):
    kept = []
    for row in sorted(range(len(detections)), key=lambda row: -detections[row][2]):
        rivals = (detections[own][3] for own in kept if detections[own][:2] == detections[row][:2])
        if all(overlap(box, detections[row][3]) <= threshold for box in rivals):
            kept.append(row)
    return [detections[row] for row in sorted(kept)]


def average_precision(objects, detections, label, threshold=0.5):
    objects = [own for own in objects if own[1] == label]
    claimed, judged, points = set(), 0, []
    for frame, _, _, box in sorted((own for own in detections if own[1] == label), key=lambda own: -own[2]):
        overlaps = [overlap(box, own[3]) if own[0] == frame else 0 for own in objects]
        best = int(np.argmax(overlaps)) if max(overlaps, default=0) > threshold + 1e-10 else None
        if best is not None and objects[best][2]:
            continue
        judged += 1
        claimed |= {best} - {None}
        points.append((len(claimed) / max(sum(not own[2] for own in objects), 1), len(claimed) / judged))
    return np.mean([max([p for recall, p in points if recall >= k * 0.1], default=0) for k in range(11)])
