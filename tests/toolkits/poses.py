"""Real frames with a real detector's boxes, as PoseTrack18 and as a COCO keypoints set, for top-down pose models."""

import json

import cv2
import numpy as np
import pytest
import torch
from torch import nn

import gpueval
from gpueval.structures.joints import ORDERS

BOXES_PER_FRAME = 5


class People:
    def __init__(self, root, folder):
        self.root, self.folder = root, folder
        documents = [json.loads(path.read_text()) for path in sorted(root.glob("posetrack_data/annotations/val/*"))]
        self.images = sorted((image for own in documents for image in own["images"]), key=lambda image: image["id"])
        self.labels = [row for own in documents for row in own["annotations"]]
        found, self.boxes = json.loads((root / "val_person_detections.json").read_text()), []
        for image in self.images:
            best = [box for box in found if box["image_id"] == image["id"]][:BOXES_PER_FRAME]
            self.boxes += [*best, best[0] | {"score": 0.25}]  # a repeat, which NMS must drop
        self.box_file = self.write("boxes.json", self.boxes)
        self.annotations = self.write_labels(self.labels)

    def write(self, name, content):
        (self.folder / name).write_text(json.dumps(content))
        return self.folder / name

    def write_labels(self, rows):
        rows = [row | {"id": n, "area": row["bbox"][2] * row["bbox"][3], "iscrowd": 0} for n, row in enumerate(rows, 1)]
        content = {"info": {}, "images": self.images, "categories": [{"id": 1, "name": "person"}]}
        return self.write("person_keypoints_val.json", content | {"annotations": rows})

    def label_near(self, results):
        """Seeded weights find no real joint, so the labels become every other one of their poses, with noise."""
        generator, rows = np.random.default_rng(0), []
        for result in results[::2]:
            points = np.reshape(result["keypoints"], (-1, 3)).copy()
            points[:, :2] += generator.normal(0, generator.uniform(2, 12), (len(points), 2))
            points[:, 2] = 2
            labelled = {"keypoints": points.ravel().tolist(), "num_keypoints": len(points), "bbox": [0, 0, 90, 200]}
            rows.append(result | labelled)
        self.write_labels(rows)

    def path(self, image):
        return self.root / image["file_name"]

    def on_coco(self, model, **options):
        """The result, and the poses that it scored."""
        settings = {"root": self.annotations, "images": self.root, "person_boxes": self.box_file, "progress": False}
        result = gpueval.evaluate(model, "coco-keypoints", **settings | {"save": self.folder / "coco"} | options)
        return result, json.loads((self.folder / "coco/keypoints_results.json").read_text())

    def on_posetrack(self, model, **options):
        """The result, and its poses in the form of COCO's results."""
        settings = {"root": self.root, "person_boxes": self.box_file, "progress": False}
        result = gpueval.evaluate(model, "posetrack18", save=self.folder / "posetrack", **settings | options)
        files = (self.folder / "posetrack").glob("*_test.json")
        rows = [row for path in files for row in json.loads(path.read_text())["annotations"]]
        for row in rows:
            row["keypoints"][2::3] = row["scores"]
        return result, rows


@pytest.fixture
def people(cases, tmp_path):
    """The last bits of OpenCV's warp depend on its threads, which loader workers lack, mmpose's too."""
    threads = cv2.getNumThreads()
    cv2.setNumThreads(0)
    yield People(cases("posetrack") / "posetrack-frames", tmp_path)
    cv2.setNumThreads(threads)


def assert_same_poses(found, expected, pixels=0, names=ORDERS["coco"]):
    """In the joints that are named, and in the poses' scores where both have them."""

    def table(rows):
        points = np.reshape([row["keypoints"] for row in rows], (len(rows), -1, 3))[:, slots]
        frames, scores = np.array([[row["image_id"], row.get("score", np.nan)] for row in rows]).T
        order = np.lexsort((points[:, -1, 2], frames))
        return frames[order], points[order], scores[order]

    slots = [ORDERS["coco"].index(name) for name in names]
    (frames, points, scores), (own_frames, own_points, own_scores) = table(found), table(expected)
    np.testing.assert_array_equal(frames, own_frames)
    np.testing.assert_allclose(points[..., :2], own_points[..., :2], rtol=0, atol=pixels)
    np.testing.assert_array_equal(points[..., 2], own_points[..., 2])
    if "score" in found[0]:
        np.testing.assert_allclose(scores, own_scores, rtol=1e-6)  # the toolkits' means are float32


# What PoseTrack's files keep of COCO's joints. Both have these in the same slots.
SHARED = ("nose", *ORDERS["coco"][5:])


def seeded(model):
    """Weights that keep the signal's size, so that outputs depend on the crop and peak above 0.2.

    Their layers take one crop at a time. The last bits of torch's products depend on the batch, and on maps as rough
    as these DARK's Newton step makes pixels of them, in the toolkit's own runs too.
    """
    generator = torch.Generator().manual_seed(0)
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
            nn.init.normal_(layer.weight, 0, (1.5 / layer.weight[0].numel()) ** 0.5, generator)
            layer.forward = lambda batch, forward=layer.forward: torch.cat([forward(one) for one in batch.split(1)])
    return model.eval()
