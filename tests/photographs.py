"""Real photographs of several shapes as a small data set in COCO's format, and detections to compare on them."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import pytest
from pycocotools import mask as coco_mask
from scipy.optimize import linear_sum_assignment

import gpueval

NAMES = ["person", "dog", "traffic light"]
_KINDS = {"coco": "bbox", "coco-segm": "segm", "coco-keypoints": "keypoints"}


@dataclass(frozen=True)
class Photographs:
    folder: Path
    paths: list[Path]

    @classmethod
    def lay_out(cls, cases, folder, count=6):
        """Three share a shape, so that a batch holds both like and unlike ones. The objects are made up."""
        by_shape = {}
        for path in sorted((cases("voc") / "voc07-images").rglob("*.jpg")):
            by_shape.setdefault(cv2.imread(str(path)).shape[:2], []).append(path)
        common, *others = sorted(by_shape, key=lambda shape: -len(by_shape[shape]))
        chosen = [(common, path) for path in by_shape[common][:3]] + [(own, by_shape[own][0]) for own in others]
        (folder / "images").mkdir(parents=True)
        images, objects, paths = [], [], []
        for number, ((height, width), path) in enumerate(chosen[:count], 1):
            paths.append(Path(shutil.copyfile(path, folder / "images" / f"{number}.jpg")))
            images.append({"id": number, "file_name": paths[-1].name, "height": height, "width": width})
            shapes = {"segmentation": [[9, 9, 209, 9, 209, 159, 9, 159]], "keypoints": [50, 50, 2] * 17}
            own = {"id": number, "image_id": number, "category_id": 1 + number % 3, "iscrowd": 0, "num_keypoints": 17}
            objects.append(own | shapes | {"bbox": [9, 9, 200, 150], "area": 30_000})
        categories = [{"id": number, "name": name} for number, name in enumerate(NAMES, 1)]
        content = {"images": images, "annotations": objects, "categories": categories}
        (folder / "truth.json").write_text(json.dumps(content))
        return cls(folder, paths)

    def pictures(self):
        return [cv2.imread(str(path))[..., ::-1].copy() for path in self.paths]

    def evaluate(self, model, benchmark="coco", **options):
        places = {"root": self.folder / "truth.json", "images": self.folder / "images"}
        return gpueval.evaluate(model, benchmark, progress=False, **places, **{"device": "cpu"} | options)

    def detections(self, model, benchmark="coco", **options):
        """What gpueval saves as the model's results."""
        shutil.rmtree(saved := self.folder / "saved", ignore_errors=True)
        self.evaluate(model, benchmark, save=saved, **options)
        return json.loads((saved / f"{_KINDS[benchmark]}_results.json").read_text())


def as_records(outputs, first_label=0):
    """COCO's results from one dict of tensors for each image."""
    records = []
    for number, one in enumerate(outputs, 1):
        for row, (score, label) in enumerate(zip(one["scores"], one["labels"], strict=True)):
            records.append({"image_id": number, "category_id": int(label) + 1 - first_label, "score": float(score)})
            if "boxes" in one:
                x1, y1, x2, y2 = one["boxes"][row].tolist()
                records[-1]["bbox"] = [x1, y1, x2 - x1, y2 - y1]
            if "keypoints" in one:
                records[-1]["keypoints"] = one["keypoints"][row].flatten().tolist()
            if "masks" in one:
                records[-1]["segmentation"] = coco_mask.encode(np.asfortranarray(one["masks"][row], np.uint8))
    return records


def assert_same(ours, theirs, key="bbox", pixels=0.01, least=60):
    """One to one in any order: scores within 1e-5 and coordinates within `pixels`, or masks of IoU 0.999."""
    assert len(ours) == len(theirs) >= least
    for group in {(one["image_id"], one["category_id"]) for one in ours + theirs}:
        own, other = (
            [one for one in side if (one["image_id"], one["category_id"]) == group] for side in (ours, theirs)
        )
        assert len(own) == len(other)
        first, second = ([one[key] for one in side] for side in (own, other))
        if key == "segmentation":
            both_empty = np.add.outer(*([coco_mask.area(one) for one in side] for side in (first, second))) == 0
            apart = (1 - coco_mask.iou(first, second, [0] * len(second))) * ~both_empty / 1e-3
        else:
            apart = np.abs(np.array(first)[:, None] - np.array(second)).max(2) / pixels
        scores = np.subtract.outer(*([one["score"] for one in side] for side in (own, other)))
        apart = np.maximum(apart, np.abs(scores) / 1e-5)
        assert apart[linear_sum_assignment(apart.clip(max=2))].max() == pytest.approx(0, abs=1)
