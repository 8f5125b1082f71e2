"""LVIS's rules as plain loops. It shares no code with gpueval, and takes only overlaps and areas from pycocotools."""

from collections import Counter

import numpy as np
from pycocotools import mask as masks

from tests.tasks.detection.coco.data import load

SIZES = {"": (0, 1e10), "s": (0, 1024), "m": (1024, 9216), "l": (9216, 1e10)}
THRESHOLDS = np.linspace(0.5, 0.95, 10).tolist()


def capped(results, key, cap):
    places, kept = Counter(), []
    for own in sorted(results, key=lambda own: -own["score"]):
        places[own[key]] += 1
        kept += [own] * (places[own[key]] <= cap)
    return kept


def _judge(detections, objects, size, threshold, exhaustive):
    """For one image and class: the score of each detection that counts, and whether it is a hit."""
    free = [(not own.get("ignore") and size[0] <= own["area"] <= size[1], row) for row, own in enumerate(objects)]
    for own in detections:
        options = [(counts, own["overlaps"][row], row) for counts, row in free if own["overlaps"][row] >= threshold]
        if options:
            counts, _, row = max(options)
            free.remove((counts, row))
            yield from [(own["score"], True)] * counts
        elif exhaustive and size[0] <= own["area"] <= size[1]:
            yield own["score"], False


def _measure(groups, size, threshold):
    """A class's AP and recall."""
    total = sum(
        not own.get("ignore") and size[0] <= own["area"] <= size[1] for _, objects, _ in groups for own in objects
    )
    if not total:
        return np.nan, np.nan
    judged = [
        one for found, objects, exhaustive in groups for one in _judge(found, objects, size, threshold, exhaustive)
    ]
    hits, curve = 0, []
    for rank, (_, hit) in enumerate(sorted(judged, key=lambda one: -one[0]), 1):
        hits += hit
        curve += [(hits / total, hits / rank)] * hit
    return sum(max((p for r, p in curve if r >= k * 0.01), default=0) for k in range(101)) / 101, hits / total


def _mean(values):
    defined = [value for value in np.ravel(values) if not np.isnan(value)]
    return sum(defined) / len(defined) if defined else np.nan


def evaluate(benchmark, truth, results, convention="lvis-api", max_detections=None):
    fixed, index = convention == "fixed", load(truth)[0]
    shape = index.annToRLE if benchmark == "lvis-segm" else lambda own: own["bbox"]
    by_box = benchmark == "lvis" or ("bbox" in results[0] and not fixed)
    results = capped(results, "category_id" if fixed else "image_id", max_detections or (10_000 if fixed else 300))
    results = [own | {"area": np.prod(own["bbox"][2:]) if by_box else masks.area(shape(own))} for own in results]

    categories, tables = sorted(truth["categories"], key=lambda own: own["id"]), {size: [] for size in SIZES}
    for category in (own["id"] for own in categories):
        groups = []
        for image in sorted(truth["images"], key=lambda own: own["id"]):
            found, objects = (
                [
                    own
                    for own in side
                    if (own["image_id"], own["category_id"]) == (image["id"], category) and own["area"] > 0
                ]
                for side in (results, truth["annotations"])
            )
            for own in found:
                own["overlaps"] = [masks.iou([shape(own)], [shape(other)], [0])[0, 0] for other in objects]
            if objects or category in image["neg_category_ids"]:
                groups.append((found, objects, category not in image["not_exhaustive_category_ids"]))
        for size, bounds in SIZES.items():
            tables[size].append([_measure(groups, bounds, threshold) for threshold in THRESHOLDS])

    ap, ar = ({size: np.array(table)[..., part] for size, table in tables.items()} for part in (0, 1))
    metrics = {"AP": ap[""], "AP50": ap[""][:, 0], "AP75": ap[""][:, 5]} | {f"AP{size}": ap[size] for size in "sml"}
    metrics |= {f"AP{own}": ap[""][[one["frequency"] == own for one in categories]] for own in "rcf"}
    metrics |= {f"AR{size}": ar[size] for size in SIZES}
    metrics |= {f"AP/{own['name']}": ap[""][label] for label, own in enumerate(categories)}
    metrics |= {f"AP50/{own['name']}": ap[""][label, 0] for label, own in enumerate(categories)}
    return {name: _mean(values) for name, values in metrics.items()}
