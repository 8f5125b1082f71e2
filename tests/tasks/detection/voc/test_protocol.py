import math

import numpy as np
import pytest
import torch

from gpueval.ops import groups
from gpueval.structures.tables import Detections, Objects
from gpueval.tasks.detection.protocols.voc import CONVENTIONS, VocScorer
from tests.proofs import work_done
from tests.tasks.detection.voc import reference
from tests.tasks.detection.voc.data import NAMES, random_scene

BOX = [1, 1, 10, 10]


def tables(objects, detections, device="cpu"):
    def columns(rows, third):
        kinds = (torch.int64, torch.int64, third, torch.float64)
        frame, label, value, box = (torch.tensor([row[i] for row in rows], dtype=kind) for i, kind in enumerate(kinds))
        return frame, label, value, box.view(-1, 4)

    frame, label, difficult, box = columns(objects, torch.bool)
    return Detections(*columns(detections, torch.float64)).to(device), Objects(frame, label, box, difficult).to(device)


def score(objects, detections, target, eleven_point=True, **options):
    return VocScorer(NAMES, eleven_point, **options).score(*tables(objects, detections, target.device), target.backend)


@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize("eleven_point", [True, False])
def test_random_scenes_agree_with_the_plain_loops(target, convention, eleven_point):
    for seed in range(60 if target.backend == "torch" else 8):
        objects, detections = random_scene(seed, frames=1 + seed % 5)
        threshold = (0.5, 0.5, 0.25, 1.0)[seed % 4]
        scores = score(objects, detections, target, eleven_point, convention=convention, iou_threshold=threshold)
        expected = []
        for label, name in enumerate(NAMES):
            own = ([(frame, *rest) for frame, of, *rest in rows if of == label] for rows in (detections, objects))
            recall, precision = reference.class_curve(*own, convention, threshold)
            np.testing.assert_array_equal(scores.curves[f"PR/{name}"]["recall"], recall)
            np.testing.assert_array_equal(scores.curves[f"PR/{name}"]["precision"], precision)
            expected.append(reference.average_precision(recall, precision, eleven_point, convention))
        np.testing.assert_allclose(list(scores.metrics.values()), [sum(expected) / 3, *expected], rtol=0, atol=1e-14)


@pytest.mark.parametrize(("convention", "ap"), [("devkit", 1), ("py-faster-rcnn", 0)])
def test_an_overlap_of_exactly_one_half(target, convention, ap):
    scores = score([(0, 0, False, BOX)], [(0, 0, 0.9, [1, 1, 10, 5])], target, convention=convention)
    assert scores.metrics["AP/cat"] == ap


def test_a_detection_never_falls_back_to_its_second_choice(target):
    scores = score([(0, 0, False, BOX), (0, 0, False, [1, 1, 10, 9])], [(0, 0, 0.9, BOX), (0, 0, 0.8, BOX)], target)
    assert scores.curves["PR/cat"]["precision"].tolist() == [1, 0.5]


def test_a_recall_of_three_tenths_misses_its_point(target):
    scores = score([(f, 0, False, BOX) for f in range(10)], [(f, 0, 0.9, BOX) for f in range(3)], target)
    assert scores.metrics["AP/cat"] == pytest.approx(3 / 11, abs=1e-15)


def test_scores_that_float32_would_merge_keep_their_order(target):
    scores = score([(0, 0, False, BOX)], [(1, 0, 0.5, BOX), (0, 0, 0.5 + 1e-12, BOX)], target)
    assert scores.metrics["AP/cat"] == 1


def test_the_references_odd_values_come_with_a_warning(target):
    objects = [(0, 0, False, BOX), (1, 0, True, BOX), (0, 1, False, BOX)]
    scores = score(objects, [(1, 0, 0.9, BOX)], target)
    assert math.isnan(scores.metrics["AP/cat"])
    assert "ground truth for traffic light" in scores.warnings[0] and "Every detection of cat" in scores.warnings[1]
    assert "-1" in score(objects, [], target, convention="ssd.pytorch").warnings[-1]


def test_chunking_the_pairs_changes_nothing(monkeypatch):
    scene, protocol = tables(*random_scene(1, most=30)), VocScorer(NAMES, False)
    whole = protocol.score(*scene, "torch").metrics
    monkeypatch.setattr(groups, "PAIRS_PER_CHUNK", 7)
    assert protocol.score(*scene, "torch").metrics == whole


@pytest.mark.parametrize("eleven_point", [True, False])
def test_no_tensor_is_made_without_a_device(eleven_point):
    scene, protocol = tables(*random_scene(3)), VocScorer(NAMES, eleven_point)
    expected = protocol.score(*scene, "torch").metrics
    with torch.device("meta"):
        assert protocol.score(*scene, "torch").metrics == expected


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.triton_on_cpu)])
@pytest.mark.parametrize("eleven_point", [True, False])
def test_ten_times_the_frames_take_the_same_operations_and_host_reads(backend, eleven_point):
    def work(frames):
        scene = tables(*random_scene(0, frames))
        return work_done(lambda: VocScorer(NAMES, eleven_point).score(*scene, backend))

    assert work(8) == work(80)
    assert 0 < work(8)["host reads"] <= 10
