"""Seeded COCO scenes, pycocotools' answers for them, and the same scenes as a model and a loader give them."""

import contextlib
import copy
import io
import json
import random
import warnings

import cv2
import numpy as np
import torch
from pycocotools import mask as masks
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

KINDS = {"coco": "bbox", "coco-segm": "segm", "coco-keypoints": "keypoints"}
CATEGORIES = {7: "traffic light", 1: "cat", 3: "dog"}
HEIGHT = 160


def width_of(image_id):
    """Each image has a width of its own, which is how `Model` tells it."""
    return 160 + image_id


def encode(box, image_id):
    x, y, w, h = (max(int(side), 0) for side in box)
    pixels = np.zeros((HEIGHT, width_of(image_id)), np.uint8, order="F")
    pixels[y : y + h, x : x + w] = 1
    mask = masks.encode(pixels)
    return mask | {"counts": mask["counts"].decode()}


def _decode(mask):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # pycocotools' own, under NumPy 2
        return masks.decode(mask)


def _box(rng):
    """On a grid, so that equal overlaps, overlaps on a threshold and areas on a range's end are common."""
    return [
        rng.choice([0, 8, 16]),
        rng.choice([0, 8]),
        rng.choice([16, 32, 40, 96, 100]),
        rng.choice([20, 32, 96, 100]),
    ]


def _object(rng, benchmark, image_id):
    x, y, w, h = box = _box(rng)
    own = {"image_id": image_id, "category_id": rng.choice([1, 1, 1, 3, 7]), "bbox": box}
    own |= {"area": rng.choice([w * h, w * h, 1024, 9216, 0.75 * w * h]), "iscrowd": int(rng.random() < 0.15)}
    if benchmark == "coco-segm":
        outline = [[x, y, x + w, y, x + w, y + h, x, y + h], [x, y, x + w + 9.5, y + 3, x, y + h]]
        runs = {
            "size": [HEIGHT, width_of(image_id)],
            "counts": [x * HEIGHT, w * HEIGHT, (width_of(image_id) - x - w) * HEIGHT],
        }
        own["segmentation"] = rng.choice([outline[:1], outline[:1], outline, encode(box, image_id), runs])
    if benchmark == "coco-keypoints":
        seen = rng.choice([0, 2, 4, 10, 17])
        own["keypoints"] = [v for j in range(17) for v in (x + w * (j % 4) / 4, y + h * (j // 4) / 4, 2 * (j < seen))]
        own["num_keypoints"] = seen
    return own


def _result(rng, benchmark, near):
    x, y, w, h = near["bbox"]
    box = rng.choice(
        [[x, y, w, h], [x, y, w, h * rng.randrange(9, 20) / 20], [x + 4, y, w, h], _box(rng), [x, y, 0, h]]
    )
    own = {"image_id": near["image_id"], "category_id": rng.choice([near["category_id"]] * 5 + [1, 3])}
    own["score"] = rng.randrange(-2, 8) / 8
    if benchmark == "coco":
        return own | {"bbox": box}
    if benchmark == "coco-segm":
        return own | {"segmentation": encode(box, near["image_id"])}
    # A point 4,096 pixels away adds exactly 0, which gives similarities such as 1/2 and 3/4.
    points, noise = np.reshape(near["keypoints"], (17, 3)), rng.choice([0, 0, 1, 4])
    points[:, 0] += [rng.randrange(-4, 5) * noise / 2 for _ in range(17)]
    points[: rng.choice([0, 0, 1, 2]), 1] += 4096
    return own | {"keypoints": points.ravel().tolist()}


def random_scene(benchmark, seed, frames=4, each=5):
    """The annotations and a list of results, both in no order. The last image has no objects."""
    rng = random.Random(seed)
    ids = rng.sample(range(1, 3 * frames + 3), frames + 1)
    objects = [_object(rng, benchmark, rng.choice(ids[:-1])) for _ in range(frames * each)]
    sources = [*objects, _object(rng, benchmark, ids[-1])]
    truth = {
        "info": {},
        "images": [{"id": n, "height": HEIGHT, "width": width_of(n), "file_name": f"{n}.png"} for n in ids],
        "categories": [{"id": n, "name": name} for n, name in CATEGORIES.items()],
        "annotations": [own | {"id": n} for n, own in enumerate(objects, 1)],
    }
    return truth, [_result(rng, benchmark, rng.choice(sources)) for _ in range(3 * len(objects))]


def load(truth, results=None):
    """pycocotools' own objects."""
    with contextlib.redirect_stdout(io.StringIO()):
        annotations = COCO()
        annotations.dataset = copy.deepcopy(truth)
        annotations.createIndex()
        return annotations, results and annotations.loadRes(copy.deepcopy(results))


def reference(benchmark, truth, results, **parameters):
    """pycocotools' evaluation, with what it printed last as `text`."""
    evaluation = COCOeval(*load(truth, results), KINDS[benchmark])
    vars(evaluation.params).update(parameters)
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        evaluation.evaluate()
        evaluation.accumulate()
        if "maxDets" not in parameters:
            evaluation.summarize()
    evaluation.text = "\n".join(line for line in printed.getvalue().splitlines() if "Average" in line)
    return evaluation


def assert_agrees(metrics, evaluation):
    expected = np.where(evaluation.stats < 0, np.nan, evaluation.stats)
    np.testing.assert_allclose(list(metrics.values())[: len(expected)], expected, rtol=0, atol=1e-12)


def write_data_set(root, benchmark, truth):
    stem = "person_keypoints" if benchmark == "coco-keypoints" else "instances"
    for folder in ("annotations", "val2017"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    for image in truth["images"]:
        cv2.imwrite(str(root / "val2017" / image["file_name"]), np.zeros((HEIGHT, image["width"], 3), "u1"))
    path = root / "annotations" / f"{stem}_val2017.json"
    path.write_text(json.dumps(truth))
    return path


def as_dicts(truth, records):
    """torchvision's dict of each image, by rising id, from results or from annotations."""
    annotations, dicts = load(truth)[0], {}
    for image in sorted(annotations.imgs):
        own = [record for record in records if record["image_id"] == image]

        def column(key, *shape, own=own):
            return torch.tensor([record[key] for record in own], dtype=torch.float64).view(-1, *shape)

        one = dicts[image] = {"labels": column("category_id").long()}
        if "score" in records[0]:
            one["scores"] = column("score")
        else:
            one |= {"image_id": torch.tensor(image), "area": column("area"), "iscrowd": column("iscrowd").long()}
        if "bbox" in records[0]:
            one["boxes"] = column("bbox", 4) + column("bbox", 4).roll(2, 1) * torch.tensor([0, 0, 1, 1])
        if "keypoints" in records[0]:
            one["keypoints"] = column("keypoints", 17, 3)
        if "segmentation" in records[0]:
            pixels = torch.tensor(np.array([_decode(annotations.annToRLE(r)) for r in own])).reshape(
                -1, HEIGHT, width_of(image)
            )
            one["masks"] = pixels[:, None] * 0.25 + 0.5 if "scores" in one else pixels
    return dicts


class Model(torch.nn.Module):
    def __init__(self, dicts):
        super().__init__()
        self.by_width = {width_of(image): one for image, one in dicts.items()}

    def forward(self, images):
        return [{k: v.to(image.device) for k, v in self.by_width[image.shape[2]].items()} for image in images]
