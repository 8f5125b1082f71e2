"""Top-down models on coco-keypoints."""

import json

import cv2
import numpy as np
import pytest
import torch

import gpueval
from gpueval.cli.commands import main
from tests.proofs import work_done
from tests.tasks.pose.conftest import same, warned
from tests.tasks.pose.test_evaluate import heatmap_network

SWAPPED = [0, *(slot + 1 if slot % 2 else slot - 1 for slot in range(1, 17))]
BOXES = [(1, [20, 10, 60, 80]), (1, [110, 30, 45, 60]), (3, [50, 20, 72, 96]), (4, [10, 10, 60, 80])]


class Photos:
    """Four images. Each person's box is black but for a white dot, on which all of their joints lie."""

    def __init__(self, folder, joints=17):
        self.folder, images = folder, np.zeros((5, 120, 160), np.uint8)
        self.people = []
        for number, (image, bbox) in enumerate(BOXES):
            x, y = bbox[0] + bbox[2] // 4 + number, bbox[1] + bbox[3] // 3
            cv2.circle(images[image], (x, y), 4, 255, -1)
            labels = {"keypoints": [x, y, 2] * joints, "area": bbox[2] * bbox[3], "num_keypoints": joints}
            self.people.append({"image_id": image, "category_id": 1, "bbox": bbox} | labels)
        for image in range(1, 5):
            cv2.imwrite(str(folder / f"{image}.png"), cv2.GaussianBlur(images[image], (0, 0), 3))
        self.boxes = [box(image, own, 0.9 - 0.1 * number) for number, (image, own) in enumerate(BOXES)]

    def settings(self):
        images = [{"id": n, "file_name": f"{n}.png", "width": 160, "height": 120} for n in range(1, 5)]
        content = {"images": images, "categories": [{"id": 1, "name": "person"}], "annotations": self.people}
        for name, own in (("labels", content), ("boxes", self.boxes)):
            (self.folder / f"{name}.json").write_text(json.dumps(own))
        return {"root": self.folder / "labels.json", "images": self.folder, "person_boxes": self.folder / "boxes.json"}

    def evaluate(self, model, **options):
        settings = self.settings() | {"crop_size": (48, 64), "progress": False}
        return gpueval.evaluate(model, "coco-keypoints", **settings | options)

    def poses(self, model, **options):
        self.evaluate(model, save=self.folder / "saved", **options)
        return json.loads((self.folder / "saved/keypoints_results.json").read_text())


def box(image, bbox, score, category=1):
    return {"image_id": image, "category_id": category, "bbox": bbox, "score": score}


def heatmaps(crops, joints=17):
    return crops[:, :1].expand(-1, joints, -1, -1) + 2


def simcc(crops):
    maps = heatmaps(crops)
    return maps.amax(2).repeat_interleave(2, 2), maps.amax(3).repeat_interleave(2, 2)


@pytest.fixture
def photos(tmp_path):
    return Photos(tmp_path)


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize("model", [heatmaps, simcc])
def test_a_network_that_finds_the_dots_scores_one_and_so_do_its_files(photos, target, model, flip):
    (photos.folder / "2.png").write_bytes((photos.folder / "1.png").read_bytes()[:60])  # no box, so never decoded
    result = photos.evaluate(model, flip_test=flip, save=photos.folder / "saved", **target._asdict())
    assert result.metrics["AP"] == pytest.approx(1) and not warned(result, "ground truth's")
    assert result.details["adapter"] == "top-down" and result.details["oks_threshold"] == 0.9
    assert result.details["heatmap_decoding"] == ("quarter" if model is heatmaps else None)
    assert same(gpueval.score(photos.folder / "saved", "coco-keypoints", root=photos.settings()["root"]), result)


def test_simcc_takes_the_lower_maximum_and_mirrors_only_x(photos):
    photos.boxes = [box(1, [24, 16, 38.4, 51.2], 0.5)]  # its window is 48 by 64, from (19.2, 9.6)
    generator = torch.Generator().manual_seed(0)
    x, y, flipped_x, flipped_y = (torch.rand(1, 17, bins, generator=generator) for bins in (96, 128, 96, 128))
    y[0, 3] = flipped_y[0, 4] = -1
    outputs = [(x, y), (flipped_x, flipped_y)]
    (pose,) = photos.poses(lambda _: outputs.pop(0), flip_test=True)
    across, down = (x + flipped_x[:, SWAPPED].flip(2))[0].numpy() / 2, (y + flipped_y[:, SWAPPED])[0].numpy() / 2
    expected = np.c_[19.2 + across.argmax(1) / 2, 9.6 + down.argmax(1) / 2, np.minimum(across.max(1), down.max(1))]
    expected[3, :2] = 19.2 - 0.5, 9.6 - 0.5
    np.testing.assert_allclose(np.reshape(pose["keypoints"], (17, 3)), expected, atol=1e-5)
    assert pose["score"] == pytest.approx(0.5 * np.delete(expected[:, 2], 3).mean())


def test_poses_do_not_depend_on_how_people_fall_into_batches(photos):
    generator = np.random.default_rng(0)
    places = ((image, generator.uniform(5, 70, 4).tolist()) for image in generator.choice([1, 3, 4], 45).tolist())
    photos.boxes = [box(image, own, generator.random()) for image, own in places] + [box(2, [5, 5, 0, 0], 1)]
    first, *others = (photos.poses(heatmaps, batch_size=size, oks_threshold=1) for size in (1, 2, 8))
    assert len(first) == 46 and others == [first, first]


def test_nms_measures_by_the_cropped_window_and_other_classes_are_left_out(photos):
    def still(crops):
        return torch.nn.functional.pad(crops.new_ones(len(crops), 17, 1, 1), (5, 5, 5, 5))

    def count(**options):
        return len(photos.poses(still, **options))

    # The poses lie 4 pixels apart. Their OKS is 0.93 by the windows' areas, and 0.57 by the boxes'.
    photos.boxes = [box(1, [40, 10, 10, 100], 0.9), box(1, [44, 10, 10, 100], 0.8), box(3, [0, 0, 9, 9], 0.1)]
    photos.boxes.append(box(4, [0, 0, 9, 9], 0.9, category=18))
    assert [count(), count(oks_threshold=0.95), count(soft_nms=True), count(box_threshold=0.5)] == [2, 3, 3, 1]
    assert count(box_threshold=1) == 0


def test_boxes_come_from_a_detector_or_from_the_ground_truth(photos):
    def detector(images):
        found = [[own for own in photos.boxes if own["image_id"] == image] for image in range(1, len(images) + 1)]
        corners = [[[x, y, x + w, y + h] for x, y, w, h in (own["bbox"] for own in rows)] for rows in found]
        return [
            {
                "boxes": [*own, [0, 0, 9, 9]],
                "scores": [row["score"] for row in rows] + [1],
                "labels": [1] * len(own) + [0],
            }
            for own, rows in zip(corners, found, strict=True)
        ]

    expected = photos.poses(heatmaps)
    detected = photos.poses(heatmaps, person_boxes=None, detector=detector, classes=["dog", "person"])
    assert [pose["keypoints"] for pose in detected] == [pose["keypoints"] for pose in expected]
    photos.people += [photos.people[0] | {"iscrowd": 1}, photos.people[0] | {"num_keypoints": 0}]
    result = photos.evaluate(heatmaps, person_boxes="ground-truth", oks_threshold=1)
    assert result.details["detections"] == 4 and result.metrics["AP"] == pytest.approx(1)
    assert warned(result, "ground truth's")
    assert photos.evaluate(heatmaps, limit=2).details["detections"] == 2


def test_another_skeleton_runs_but_has_no_flip_test(tmp_path):
    photos, options = Photos(tmp_path, joints=3), {"sigmas": [0.1] * 3}
    assert photos.evaluate(lambda crops: heatmaps(crops, 3), **options).metrics["AP"] == pytest.approx(1)
    with pytest.raises(gpueval.GpuevalError, match="swaps left and right"):
        photos.evaluate(lambda crops: heatmaps(crops, 3), flip_test=True, **options)


def test_a_run_that_was_stopped_resumes(photos, monkeypatch):
    monkeypatch.setattr("gpueval.engine.journal.Journal.is_due", lambda self: True)
    calls = []

    def model(crops):
        calls.append(len(crops))
        if len(calls) == 3:
            raise KeyboardInterrupt
        return heatmaps(crops)

    with pytest.raises(KeyboardInterrupt):
        photos.poses(model, batch_size=1)
    resumed = photos.poses(model, batch_size=1, resume=True)
    assert calls == [2, 1, 1, 1, 1] and resumed == photos.poses(heatmaps)


def test_a_batch_makes_no_host_read(photos):
    def reads(size):
        return work_done(lambda: photos.evaluate(simcc, batch_size=size, flip_test=True))["host reads"]

    assert reads(1) == reads(8)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda crops: heatmaps(crops) * torch.nan, {}, "Frame 1.*NaN"),
        (lambda crops: [own * torch.nan for own in simcc(crops)], {}, "Frame 1.*NaN"),
        (lambda crops: heatmaps(crops, 16), {}, r"\[4, 17, H, W\].*\[4, 16, 64, 48\].*sigmas="),
        (lambda crops: simcc(crops)[::-1], {}, "for x comes first"),
        (simcc, {"heatmap_decoding": "dark"}, "SimCC"),
        (heatmaps, {"classes": ["person"]}, "labels of detector="),
        (heatmaps, {"detector": heatmaps}, "not both"),
        (heatmaps, {"processor": object()}, "ViTPose's"),
        (heatmaps, {"preprocess": "ssd"}, "a function"),
        (heatmaps, {"person_boxes": None}, "crop_size.*needs boxes"),
        (heatmaps, {"person_boxes": None, "crop_size": None, "oks_threshold": 0.5}, "oks_threshold.*needs boxes"),
        (heatmaps, {"person_boxes": "groundtruth"}, "Cannot read groundtruth"),
        ({}, {}, "not a dict"),
    ],
)
def test_bad_models_and_options_are_named(photos, model, options, message):
    with pytest.raises(gpueval.GpuevalError, match=message):
        photos.evaluate(model, **options)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (box(9, [0, 0, 9, 9], 1), "unknown image ids"),
        (box(1, [0, 0, 9, 9], 1, category=0), "no box of the annotations' category_id 1"),
        (box(1, [9, 9, -5, 9], 1), "image 1 has a negative size"),
        (box(1, [0, 0, float("nan"), 9], 1), "NaN"),
    ],
)
def test_bad_boxes_are_named(photos, row, message):
    photos.boxes = [row]
    with pytest.raises(gpueval.GpuevalError, match=f"boxes.json.*{message}"):
        photos.evaluate(heatmaps)


def test_the_command_line(photos, tmp_path):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in photos.settings().items()]
    flags += ["--model", "tests.tasks.pose.test_evaluate:heatmap_network", "--json", str(tmp_path / "r.json")]
    assert main(["run", "coco-keypoints", *flags, "--crop-size", "48x64", "--flip-test", "--no-progress"]) == 0
    result = gpueval.load_result(tmp_path / "r.json")
    assert same(result, photos.evaluate(heatmap_network(), flip_test=True)) and result.details["flip_test"] is True
