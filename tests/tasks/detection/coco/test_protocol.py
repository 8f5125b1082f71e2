"""The rules, against pycocotools."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import gpueval
from gpueval.catalog import find_benchmark
from gpueval.datasets.coco.annotations import read_truth
from gpueval.datasets.coco.results import ResultReader
from gpueval.ops import groups, iou
from gpueval.tasks.detection.protocols.coco.scoring import CocoScorer
from gpueval.tasks.detection.protocols.coco.summary import CocoSettings
from gpueval.tasks.detection.rules import CocoKeypointRules
from tests.proofs import work_done
from tests.tasks.detection.coco import data

each_benchmark = pytest.mark.parametrize("benchmark", data.KINDS)
on_device = pytest.mark.parametrize("benchmark", ["coco", "coco-keypoints"])


def tables(benchmark, truth, results):
    settings = CocoSettings.of(find_benchmark(benchmark).protocol)
    read = read_truth(truth, settings.kind, len(settings.sigmas))
    protocol = CocoScorer(settings, read.index.names, len(read.index.images))
    return protocol, ResultReader(read.index, settings.kind, len(settings.sigmas)).read(results).rows, read.objects


def assert_same_curves(result, evaluation):
    for label, (_, name) in enumerate(sorted(data.CATEGORIES.items())):
        precision = evaluation.eval["precision"][:, :, label, 0, -1]
        if precision.max() < 0:
            assert np.isnan(result.metrics[f"AP/{name}"]) and f"PR/{name}" not in result.curves
            continue
        recall, _, *each = result.curves[f"PR/{name}"].values()
        np.testing.assert_array_equal(recall, evaluation.params.recThrs)
        np.testing.assert_allclose(each, precision, rtol=0, atol=1e-12)
        assert result.metrics[f"AP/{name}"] == pytest.approx(precision.mean(), abs=1e-12)


@each_benchmark
def test_random_scenes_agree_with_pycocotools(benchmark, target, monkeypatch):
    interpreted = target == ("cpu", "triton")
    if interpreted:  # the trials for a low score would take most of the time
        monkeypatch.setattr("gpueval.tasks.detection.protocols.coco.protocol.check_coco", lambda *_: [])
    for seed in range(2 if interpreted else 40):
        truth, results = data.random_scene(benchmark, seed, frames=1 + (seed + 2) % 5, each=1 + (seed + 1) % 3 * 5)
        result = gpueval.score(results, benchmark, root=truth, **target._asdict())
        evaluation = data.reference(benchmark, truth, results)
        data.assert_agrees(result.metrics, evaluation)
        assert_same_curves(result, evaluation)


@each_benchmark
def test_the_scenes_hold_overlaps_on_a_threshold_and_equal_overlaps(benchmark):
    evaluation = data.reference(benchmark, *data.random_scene(benchmark, 0, frames=4, each=11))
    rows = [row[row >= 0.5] for matrix in evaluation.ious.values() for row in matrix]
    assert np.isin(np.concatenate(rows), evaluation.params.iouThrs).any()
    assert any(len(set(row)) < len(row) for row in rows)


@on_device
def test_every_match_is_the_one_that_pycocotools_makes(benchmark):
    truth, results = data.random_scene(benchmark, 5, frames=2, each=25)
    protocol, detections, objects = tables(benchmark, truth, results)
    (matches,), evaluation = protocol.match(detections, objects, "torch"), data.reference(benchmark, truth, results)
    rank = matches.candidates.ranking.argsort()
    for group in filter(None, evaluation.evalImgs):
        size = [[0, 1e10], [0, 1024], [1024, 9216], [9216, 1e10]].index(group["aRng"])
        ranks = rank[torch.tensor(group["dtIds"], dtype=torch.int64) - 1]
        for threshold, (partners, ignored) in enumerate(zip(group["dtMatches"], group["dtIgnore"], strict=True)):
            outcomes, found = matches.outcomes(size, threshold)
            assert (found[ranks] + 1).tolist() == partners.tolist()
            assert outcomes[ranks].tolist() == np.where(ignored, -1, partners > 0).tolist()


@each_benchmark
def test_the_summary_is_the_text_that_pycocotools_prints(benchmark):
    truth, results = data.random_scene(benchmark, 1, frames=1, each=1)
    text = data.reference(benchmark, truth, results).text
    assert "-1.000" in text and gpueval.score(results, benchmark, root=truth).details["summary"] == text


@pytest.mark.parametrize(("given", "caps"), [(300, [1, 10, 300]), (5, [1, 5]), ([7, 2, 3], [2, 3, 7]), (1, [1])])
def test_other_caps_still_give_an_ap(given, caps):
    truth, results = data.random_scene("coco", 0, frames=1, each=80)
    metrics = gpueval.score(results, "coco", root=truth, max_detections=given).metrics
    expected = data.reference("coco", truth, results, maxDets=caps).eval
    assert metrics["AP"] == pytest.approx(expected["precision"][..., 0, -1].mean(), abs=1e-12)
    recalls = expected["recall"][:, :, 0].mean((0, 1))
    assert [metrics[f"AR{cap}"] for cap in caps] == pytest.approx(recalls, abs=1e-12)


@each_benchmark
def test_a_group_beyond_the_cap(benchmark):
    truth, results = data.random_scene(benchmark, 0, frames=1, each=80)
    assert sum(result["category_id"] == 1 for result in results) > 100
    data.assert_agrees(gpueval.score(results, benchmark, root=truth).metrics, data.reference(benchmark, truth, results))


@pytest.mark.parametrize("thresholds", [[0.3], [0.75, 1.0], np.linspace(0.05, 0.95, 19)])
def test_other_thresholds(thresholds):
    truth, results = data.random_scene("coco", 2)
    result = gpueval.score(results, "coco", root=truth, iou_thresholds=thresholds)
    evaluation = data.reference("coco", truth, results, iouThrs=np.array(thresholds))
    assert_same_curves(result, evaluation)
    assert result.metrics["AP"] == pytest.approx(evaluation.stats[0], abs=1e-12)
    assert np.isnan(result.metrics["AP50"]) == (len(thresholds) < 3)


def test_another_skeleton():
    truth, results = data.random_scene("coco-keypoints", 3)
    for record in truth["annotations"] + results:
        record["keypoints"] = record["keypoints"][:15]
    sigmas = np.array([0.02, 0.1, 0.05, 0.2, 0.03])
    metrics = gpueval.score(results, "coco-keypoints", root=truth, sigmas=sigmas).metrics
    data.assert_agrees(metrics, data.reference("coco-keypoints", truth, results, kpt_oks_sigmas=sigmas))


def test_the_usual_sigmas_are_those_of_pycocotools():
    evaluation = data.reference("coco-keypoints", *data.random_scene("coco-keypoints", 0))
    assert CocoSettings.of(CocoKeypointRules()).sigmas == tuple(evaluation.params.kpt_oks_sigmas)


def test_some_of_the_categories_and_frames():
    truth, results = data.random_scene("coco-segm", 4, frames=6)
    result = gpueval.score(results, "coco-segm", root=truth, categories=["Traffic Light", "dog"], limit=4)
    first = sorted(image["id"] for image in truth["images"])[:4]
    data.assert_agrees(result.metrics, data.reference("coco-segm", truth, results, catIds=[3, 7], imgIds=first))
    assert not result.comparable and "4 of 7 frames" in result.warnings[0]


def test_scores_that_float32_would_merge_keep_their_order():
    truth, results = data.random_scene("coco", 6)
    results = [result | {"score": 0.5 + n * 1e-13} for n, result in enumerate(results)]
    data.assert_agrees(gpueval.score(results, "coco", root=truth).metrics, data.reference("coco", truth, results))


@each_benchmark
def test_chunking_the_pairs_changes_nothing(benchmark, monkeypatch):
    truth, results = data.random_scene(benchmark, 7, each=12)
    monkeypatch.setattr(groups, "PAIRS_PER_CHUNK", 37)
    monkeypatch.setattr(iou, "CACHED_BOX_PAIRS", 16)
    data.assert_agrees(gpueval.score(results, benchmark, root=truth).metrics, data.reference(benchmark, truth, results))


@pytest.mark.parametrize("bound", [254, 255, 256, 257, 32767, 32768, 32769, 2**31, 2**31 + 1])
def test_narrowing_keeps_the_largest_key(bound):
    assert groups.narrowed(torch.tensor([0, bound - 1]), bound).tolist() == [0, bound - 1]


@on_device
def test_no_tensor_is_made_without_a_device(benchmark):
    protocol, *scene = tables(benchmark, *data.random_scene(benchmark, 3))
    expected = protocol.score(*scene, "torch").metrics
    with torch.device("meta"):
        np.testing.assert_equal(protocol.score(*scene, "torch").metrics, expected)


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.triton_on_cpu)])
@on_device
def test_ten_times_the_frames_take_the_same_operations_and_host_reads(benchmark, backend):
    protocol, *scene = tables(benchmark, *data.random_scene(benchmark, 0, each=2))
    protocol = replace(protocol, settings=replace(protocol.settings, iou_thresholds=(0.5,)))

    def work(copies):
        tiled = [table.cat([replace(table, frame=table.frame + 5 * n) for n in range(copies)]) for table in scene]
        return work_done(lambda: replace(protocol, frames=5 * copies).score(*tiled, backend))

    usual = work(1)
    assert usual == work(10)
    assert 0 < usual["host reads"] <= 10


def test_the_conformance_cases(cases):
    files = sorted(cases("coco").glob("*/case.json"))
    assert files
    for path in files:
        case = json.loads(path.read_text())
        metrics = gpueval.score(path.parent / case["results"], case["benchmark"], root=path.parent).metrics
        assert {name: metrics[name] for name in case["expected"]} == pytest.approx(case["expected"], abs=1e-12)


@pytest.mark.parametrize("labelled", [True, False])
def test_a_pose_that_is_only_just_near_enough_matches(labelled):
    """All of its points lie where a lone hip, the most lenient joint, has an OKS a hair above or below 0.5."""
    truth = {"info": {}, "images": [], "categories": [{"id": 1, "name": "person"}], "annotations": []}
    results, reach = [], (2 * np.log(2) * 0.214**2 * 2500) ** 0.5
    for image, turn in enumerate(np.linspace(0, 2 * np.pi, 16, endpoint=False), 1):
        person = {"image_id": image, "category_id": 1, "bbox": [100, 100, 0, 0], "area": 2500, "iscrowd": 0}
        hip = [0] * 33 + [100, 100, 2 * labelled] + [0] * 15
        truth["images"].append({"id": image})
        truth["annotations"].append(person | {"id": image, "keypoints": hip, "num_keypoints": 1})
        distance = reach * (1 + 1e-6 * (-1) ** image) * (1 if labelled else 0.3)
        point = [100 + distance * np.cos(turn), 100 + distance * np.sin(turn), 1]
        results.append({"image_id": image, "category_id": 1, "keypoints": list(map(float, point)) * 17, "score": 0.5})
    metrics = gpueval.score(results, "coco-keypoints", root=truth).metrics
    data.assert_agrees(metrics, data.reference("coco-keypoints", truth, results))
    assert metrics["AR50"] == (0.5 if labelled else 1)
