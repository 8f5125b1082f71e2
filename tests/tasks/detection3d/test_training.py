import math

import pytest
import torch

import gpueval
from gpueval import GpuevalError
from gpueval.datasets.kitti.sensors import read_calibration
from tests.proofs import work_done
from tests.tasks.detection3d import data, reference

FLAGS = {"truncated": "truncated", "occluded": "occluded"}


def compute(predictions, targets, **options):
    evaluator = gpueval.Evaluator("kitti", **options)
    for first in range(0, len(targets), 2):
        assert (
            work_done(lambda at=first: evaluator.update(predictions[at : at + 2], targets[at : at + 2]))["host reads"]
            == 0
        )
    return evaluator.compute()


def test_2d_boxes_by_default(street):
    predictions = [data.as_dict(found, boxes="box", scores="score") for _, found in street.scene]
    result = compute(predictions, [data.as_dict(labels, boxes="box") for labels, _ in street.scene])
    assert result.metrics == street.only("bbox") and any("lack truncated" in text for text in result.warnings)


def test_camera_boxes_with_float32_flags_agree_with_the_plain_loops():
    scene, keys = data.crowded_scene(0, 12), {"boxes": "box", "camera_boxes": "3d", "alpha": "alpha"}
    targets = [data.as_dict(labels, **keys, **FLAGS) for labels, _ in scene]
    targets = [target | {"truncated": target["truncated"].float()} for target in targets]
    result = compute(
        [data.as_dict(found, **keys, scores="score") for _, found in scene], targets, categories=["car", "Van"]
    )
    assert result.metrics == pytest.approx(reference.metrics(scene, ["Car", "Van"]), abs=1e-10)
    truth, found = data.annos(scene)
    scored = gpueval.score(found, "kitti", ground_truth=truth, categories=["Car", "Van"])
    assert result.diagnose().tables["errors"] == scored.diagnose().tables["errors"]


def test_lidar_boxes_go_through_the_targets_calibration(street):
    predictions = street.model([torch.full((1, 4), frame) for frame in range(5)])
    targets = [
        data.as_dict(own, boxes="box", **FLAGS) | {"lidar_boxes": data.lidar_boxes(own)} for own, _ in street.scene
    ]
    with pytest.raises(GpuevalError, match=r"targets\[0\] has no P2"):
        compute(predictions, targets)
    camera = {"calib": read_calibration(street.part / "calib/000000.txt"), "image_shape": (370, 1224, 3)}
    assert compute(predictions, [target | camera for target in targets]).metrics == street.expected


def test_3d_predictions_against_2d_targets_and_broken_targets(street):
    predictions = [data.as_dict(found, boxes="box", camera_boxes="3d", scores="score") for _, found in street.scene]
    targets = [data.as_dict(labels, boxes="box", **FLAGS) for labels, _ in street.scene]
    result = compute(predictions, targets)
    assert result.metrics == street.only("bbox") and any("ground truth has no 3D" in text for text in result.warnings)
    xywh = [
        target | {"boxes": target["boxes"] - target["boxes"].roll(2, 1) * torch.tensor([0, 0, 1, 1])}
        for target in targets
    ]
    assert any("may be xywh" in text for text in compute(predictions, xywh).warnings)
    with pytest.raises(GpuevalError, match=r"Frame 0 \(targets\): camera_boxes hold NaN"):
        compute(predictions, [target | {"camera_boxes": torch.full((9, 7), math.nan)} for target in targets])
