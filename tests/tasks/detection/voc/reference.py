"""VOC's rules as plain loops over Python floats. It shares no code with gpueval."""

import math


def overlap(a, b, pad):
    width = min(a[2], b[2]) - max(a[0], b[0]) + pad
    height = min(a[3], b[3]) - max(a[1], b[1]) + pad
    if width <= 0 or height <= 0:
        return 0.0
    shared = width * height
    return shared / ((a[2] - a[0] + pad) * (a[3] - a[1] + pad) + (b[2] - b[0] + pad) * (b[3] - b[1] + pad) - shared)


def class_curve(detections, objects, convention="devkit", threshold=0.5):
    """Recall and precision for one class, from (frame, score, box) and (frame, difficult, box)."""
    pad, shift = (0, 1) if convention == "ssd.pytorch" else (1, 0)
    wanted = sum(not difficult for _, difficult, _ in objects)
    claimed, hits, misses, recall, precision = set(), 0, 0, [], []
    for frame, _, box in sorted(detections, key=lambda detection: -detection[1]):
        best, choice = 0.0, None
        for index, (home, _, truth) in enumerate(objects):
            if home == frame and (value := overlap(box, [side - shift for side in truth], pad)) > best:
                best, choice = value, index
        if best < threshold or (best == threshold and convention != "devkit"):
            misses += 1
        elif not objects[choice][1]:
            hits, misses = hits + (choice not in claimed), misses + (choice in claimed)
            claimed.add(choice)
        recall.append(hits / wanted if wanted else math.nan)
        precision.append(hits / (hits + misses) if hits + misses else math.nan if convention == "devkit" else 0.0)
    return recall, precision


def average_precision(recall, precision, eleven_point, convention="devkit"):
    if not recall:
        return -1.0 if convention == "ssd.pytorch" else 0.0
    if eleven_point:
        total = 0.0
        for step in range(11):
            reached = [p for r, p in zip(recall, precision, strict=True) if r >= step * 0.1]
            total += max((p for p in reached if not math.isnan(p)), default=math.nan if reached else 0.0)
        return total / 11
    area = before = 0.0
    for rank, value in enumerate(recall):
        if value != before:
            area += (value - before) * max((p for p in precision[rank:] if not math.isnan(p)), default=0.0)
        before = value
    return area
