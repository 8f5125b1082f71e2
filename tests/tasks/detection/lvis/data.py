"""COCO's seeded scenes, with federated labels."""

import json
import random

import cv2
import numpy as np

from tests.tasks.detection.coco import data as coco

NAMES = {1: "cat", 3: "dog", 7: "traffic light", 8: "bow_(weapon)"}
FREQUENCIES = {1: "f", 3: "c", 7: "r", 8: "r"}


def random_scene(benchmark, seed, frames=5, each=3, odd=True):
    """With `odd`, also ignored objects, crowds, objects without area and detections of an unknown class."""
    truth, results = coco.random_scene(benchmark.replace("lvis", "coco"), seed, frames, each)
    rng = random.Random(seed)
    truth["categories"] = [{"id": n, "name": name, "frequency": FREQUENCIES[n]} for n, name in NAMES.items()]
    for number, image in enumerate(truth["images"]):
        present = sorted({own["category_id"] for own in truth["annotations"] if own["image_id"] == image["id"]})
        image["coco_url"] = f"http://images.invalid/{('train2017', 'val2017')[number % 2]}/{image.pop('file_name')}"
        image["neg_category_ids"] = [n for n in NAMES if n not in present and rng.random() < 0.5]
        image["not_exhaustive_category_ids"] = [n for n in present if rng.random() < 0.3]
    for own in truth["annotations"]:
        del own["iscrowd"]
        own |= rng.choice([{}] * 7 + [{"ignore": 1}, {"iscrowd": 1}, {"area": 0}]) if odd else {}
    for own in results:
        own["category_id"] = rng.choice([own["category_id"]] * 6 + [7, 8, 99 if odd else 8])
        if odd and seed % 2 and "segmentation" in own:
            own["bbox"] = [0, 0, rng.choice([0, 20, 50, 120]), 90]
    return truth, results


def write_data_set(root, truth, name="lvis_v1_val.json"):
    for image in truth["images"]:
        path = root.joinpath(*image["coco_url"].split("/")[-2:])
        path.parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(path), np.zeros((image["height"], image["width"], 3), "u1"))
    (root / "annotations").mkdir(exist_ok=True)
    (root / "annotations" / name).write_text(json.dumps(truth))
    return root
