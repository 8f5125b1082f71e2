"""Mistakes in a model's output are errors, or warnings that name them."""

import random

import pytest
import torch

import gpueval
from gpueval import GpuevalError, GpuevalWarning
from tests.tasks.detection.voc import data

FRAMES = 12


@pytest.fixture
def perfect(tmp_path):
    """Scores a perfect detector after `change` has been applied to one of its fields."""
    rng = random.Random(0)
    corners = [(rng.randrange(150, 300), rng.randrange(150, 300)) for _ in range(FRAMES * 3)]
    objects = [(n // 3, n % 3, False, [x, y, x + 40, y + 60]) for n, (x, y) in enumerate(corners)]
    root = data.write_data_set(tmp_path, objects, FRAMES)

    def score(field, change, **options):
        outputs = data.as_dicts([(frame, label, 0.9, box) for frame, label, _, box in objects], FRAMES)
        outputs = [output | {field: change(output[field])} for output in outputs]
        return gpueval.score(outputs, "voc07", root=root, categories=data.NAMES, **options)

    return score


@pytest.mark.parametrize(
    ("field", "change", "cause"),
    [
        ("boxes", lambda b: b / 400, "normalised"),
        ("boxes", lambda b: torch.cat([b[:, :2], b[:, 2:] - b[:, :2]], 1), "like xywh"),
        ("boxes", lambda b: torch.cat([(b[:, :2] + b[:, 2:]) / 2, b[:, 2:] - b[:, :2]], 1), "like cxcywh"),
        ("labels", lambda labels: labels % 3 + 1, r"shifted by one \(too high"),
        ("labels", lambda labels: (labels + 1) % 3 + 1, r"shifted by one \(too low"),
    ],
)
def test_a_slip_is_named(perfect, field, change, cause):
    with pytest.warns(GpuevalWarning, match=cause):
        assert len(perfect(field, change).warnings) == 1


@pytest.mark.parametrize(("shift", "expected"), [(0, 1), (500, 0)])
def test_a_good_or_a_plainly_bad_detector_gets_no_warning(perfect, shift, expected):
    result = perfect("boxes", lambda boxes: boxes + shift)
    assert (result.metrics["mAP"], result.warnings) == (expected, [])


@pytest.mark.parametrize(
    ("field", "change", "message"),
    [
        ("scores", lambda scores: scores * torch.nan, "scores hold NaN"),
        ("boxes", lambda boxes: boxes * torch.inf, "boxes hold NaN or infinity"),
        ("labels", lambda labels: labels - 1, "label 0 is outside .* shifted by one"),
        ("labels", lambda labels: labels + 50, "label 51 is outside"),
        ("labels", lambda labels: labels + 0.5, "label 1.5 is outside"),
        ("labels", lambda labels: labels[:1], "must have the shapes"),
        ("labels", lambda labels: ["cat"] * 3, "labels must be numbers"),
    ],
)
def test_bad_output_is_an_error_that_names_the_frame(perfect, field, change, message):
    with pytest.raises(GpuevalError, match=f"Frame 000000: .*{message}"):
        perfect(field, change)


@pytest.mark.parametrize("classes", [["Cat", "dog", "traffic_light"], {"2": "traffic light", 0: "cat", 1: "dog"}])
def test_classes_names_the_labels(perfect, classes):
    assert perfect("labels", lambda labels: labels - 1, classes=classes).metrics["mAP"] == 1
