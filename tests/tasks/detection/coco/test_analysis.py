"""Plots, diagnosis and the bootstrap."""

import json
import math
import sys
from unittest import mock

import numpy as np
import pytest
import torch

import gpueval
from gpueval import GpuevalError
from tests.tasks.detection.coco import data

each_benchmark = pytest.mark.parametrize("benchmark", data.KINDS)


def spaced_truth(benchmark):
    """Six images with one object of each class, far apart."""
    truth, _ = data.random_scene(benchmark, 0, frames=5)
    truth["annotations"] = [
        record(benchmark, image["id"], category, [50 * place, 10, 32, 40]) | {"area": 400, "iscrowd": 0}
        for image in truth["images"]
        for place, category in enumerate((1, 3, 7))
    ]
    return truth


def record(benchmark, image_id, category_id, box):
    x, y, w, h = box
    own = {"image_id": image_id, "category_id": category_id, "bbox": box, "score": 0.9 - image_id / 100}
    if benchmark == "coco-segm":
        own["segmentation"] = data.encode(box, image_id)
    if benchmark == "coco-keypoints":
        own["keypoints"] = [v for j in range(17) for v in (x + w * (j % 4) / 4, y + h * (j // 4) / 4, 2)]
    return own


def moved(benchmark, truth, right=0, down=0):
    boxes = ((own, np.add(own["bbox"], [right, down, 0, 0]).tolist()) for own in truth["annotations"])
    return [record(benchmark, own["image_id"], own["category_id"], box) for own, box in boxes]


def errors(diagnosis):
    return {row["kind"]: (row["count"], row["AP regained"]) for row in diagnosis.tables["errors"] if row["count"]}


@each_benchmark
def test_planted_faults_are_named(benchmark):
    truth = spaced_truth(benchmark)
    perfect = moved(benchmark, truth)

    def diagnose(results):
        return gpueval.score(results, benchmark, root=truth).diagnose()

    assert errors(diagnose(perfect)) == {}
    assert errors(diagnose([])) == {"missed": (18, 1)}

    shifted = diagnose(moved(benchmark, truth, *((3, 4) if benchmark == "coco-keypoints" else (8, 8))))
    assert errors(shifted) == {"poor localisation": (18, 1)}
    assert benchmark == "coco-keypoints" or "shifted down by 20% and right by 25%" in shifted.findings[1]

    swapped = diagnose([own | {"category_id": {1: 3, 3: 1, 7: 7}[own["category_id"]]} for own in perfect])
    assert errors(swapped) == {"wrong class": (12, pytest.approx(2 / 3))}
    assert any("cat and dog look swapped" in finding for finding in swapped.findings)

    for kind, down in (("duplicate", 1), ("background", 100)):
        extras = [own | {"score": own["score"] - 0.001} for own in moved(benchmark, truth, 0, down)]
        result = gpueval.score(perfect + extras, benchmark, root=truth)
        assert errors(result.diagnose()) == {kind: (18, pytest.approx(1 - result.metrics["AP50"]))}


@each_benchmark
def test_a_replicate_equals_pycocotools_on_the_resampled_set(benchmark, device):
    truth, results = data.random_scene(benchmark, 2)
    copies = torch.randint(0, 4, (5, 5), generator=torch.Generator().manual_seed(1))
    got = gpueval.score(results, benchmark, root=truth)._analysis(torch.device(device)).resample(copies.to(device))
    for value, counts in zip(got.tolist(), copies.tolist(), strict=True):
        times = dict(zip(sorted(image["id"] for image in truth["images"]), counts, strict=True))

        def drawn(records, key, times=times):
            return [own | {key: own[key] * 10 + copy} for own in records for copy in range(times[own[key]])]

        objects = [own | {"id": n} for n, own in enumerate(drawn(truth["annotations"], "image_id"), 1)]
        resampled = truth | {"images": drawn(truth["images"], "id"), "annotations": objects}
        expected = data.reference(benchmark, resampled, drawn(results, "image_id")).stats[0]
        assert value == pytest.approx(expected, abs=1e-12)


@each_benchmark
def test_a_saved_result_and_the_evaluators_diagnose_alike(benchmark, tmp_path):
    truth, results = data.random_scene(benchmark, 0)
    result = gpueval.score(results, benchmark, root=truth)
    evaluator = gpueval.Evaluator(benchmark, classes=data.CATEGORIES)
    evaluator.update(*(list(data.as_dicts(truth, rows).values()) for rows in (results, truth["annotations"])))
    assert f"from {result.metrics['AP50']:.3f}" in result.diagnose().findings[0]
    for own in (result, evaluator.compute()):
        loaded = gpueval.load_result(own.save(tmp_path))
        assert repr(loaded.diagnose()) == repr(own.diagnose())
        assert errors(loaded.diagnose()) == errors(result.diagnose())
        assert loaded.diagnose().findings[:2] == result.diagnose().findings[:2]
        assert list(gpueval.compare(own, loaded, replicates=20).tables["ranking"][1].values())[2:] == [0, 0, 0]
    with pytest.raises(GpuevalError, match="different settings: max_detections"):
        gpueval.compare(result, gpueval.score(results, benchmark, root=truth, max_detections=3))


@each_benchmark
def test_one_frame_and_no_ground_truth(benchmark, tmp_path):
    truth = spaced_truth(benchmark)
    results = moved(benchmark, truth, 0, 100)
    assert errors(gpueval.score(results, benchmark, root=truth, limit=1).diagnose())["background"][0] == 3
    bare = gpueval.score(results, benchmark, root=truth | {"annotations": []}, save=tmp_path)
    assert errors(bare.diagnose())["background"][0] == 18
    assert math.isnan(gpueval.compare(bare, bare, replicates=2).tables["ranking"][1]["95 % low"])


@each_benchmark
def test_the_worst_frame_is_drawn_on_its_image_and_names_stay_text(benchmark, tmp_path):
    truth = spaced_truth(benchmark)
    truth["categories"][0]["name"], truth["categories"][1]["name"] = "<script>", "../x"
    worst = truth["images"][2]["id"]
    results = [own for own in moved(benchmark, truth) if own["image_id"] != worst]
    data.write_data_set(tmp_path / "data", benchmark, truth)
    gpueval.score(results, benchmark, root=tmp_path / "data", save=tmp_path / "deep" / "out")
    html = (tmp_path / "deep" / "out" / "report.html").read_text(encoding="utf-8")
    assert f"Image {worst}: 0 false, 3 not found" in html and "image/jpeg" in html
    assert "<script>" not in html and "&lt;script&gt;" in html
    assert [path.name for path in (tmp_path / "deep").iterdir()] == ["out"]


def test_plots_and_tables():
    truth, results = data.random_scene("coco", 0)
    result = gpueval.score(results, "coco", root=truth)
    figures = result.plot(gpueval.score(results[::2], "coco", root=truth))
    assert list(figures) == ["PR curves", "PR curves by class"]
    line = next(axes for axes in figures["PR curves"].axes if axes.get_title() == "IoU 0.50").lines
    assert result.metrics["AP50"] in [pytest.approx(np.mean(own.get_ydata())) for own in line]
    assert result._analysis().breakdowns()[1].rows[0] == ("small", result.metrics["APs"], result.metrics["ARs"])


def test_error_kinds_agree_with_tidecv(cases, monkeypatch):
    monkeypatch.setitem(sys.modules, "tidecv.plotting", mock.Mock())  # it wants seaborn, and is not used here
    tidecv = pytest.importorskip("tidecv")
    folder = cases("coco") / "coco-val2017-detr"
    truth = json.loads((folder / "annotations" / "instances_val2017.json").read_text())
    # Without what the two treat differently on purpose: crowds, classes with no objects, and equal scores.
    truth["annotations"] = [own for own in truth["annotations"] if not own["iscrowd"]]
    present = {own["category_id"] for own in truth["annotations"]}
    results = [
        own | {"score": own["score"] - n * 1e-12}
        for n, own in enumerate(json.loads((folder / "results.json").read_text()))
        if own["category_id"] in present
    ]
    objects, detections = tidecv.Data("truth"), tidecv.Data("results")
    for image in truth["images"]:
        objects.add_image(image["id"], "")
    for own in truth["annotations"]:
        objects.add_ground_truth(own["image_id"], own["category_id"], own["bbox"])
    for own in results:
        detections.add_detection(own["image_id"], own["category_id"], own["score"], own["bbox"])
    run = tidecv.TIDE().evaluate(objects, detections, mode="bbox")
    theirs = {kind.short_name: (len(run.error_dict[kind]), gain / 100) for kind, gain in run.fix_main_errors().items()}
    # A class whose objects are all forgiven misses has AP 1 here, and 0 or none there.
    forgiven = run.fix_errors(lambda error: error.short_name == "Miss").objs
    each = [forgiven[own].get_ap() if forgiven[own].num_gt_positives else 100 for own in present]
    theirs["Miss"] = theirs["Miss"][0], (np.mean(each) - run.ap) / 100
    names = {"Loc": "poor localisation", "Cls": "wrong class", "Dupe": "duplicate", "Bkg": "background"}
    names |= {"Both": "wrong class and place", "Miss": "missed"}

    monkeypatch.setattr("gpueval.tasks.detection.diagnosis.coco.RECALL_LEVELS", np.arange(101) / 100)  # tidecv's
    ours = errors(gpueval.score(results, "coco", root=truth).diagnose())
    assert ours == {names[kind]: (count, pytest.approx(gain, abs=1e-12)) for kind, (count, gain) in theirs.items()}


@each_benchmark
def test_the_rows_are_pycocotools_matches(benchmark):
    truth, results = data.random_scene(benchmark, 3)
    result, evaluation = gpueval.score(results, benchmark, root=truth), data.reference(benchmark, truth, results)
    names, found, objects = {own["id"]: own["name"] for own in truth["categories"]}, [], []
    for image in (own for own in evaluation.evalImgs if own and own["aRng"] == [0, 1e10]):
        place = image["image_id"], names[image["category_id"]]
        for score, match, ignored in zip(image["dtScores"], image["dtMatches"][0], image["dtIgnore"][0], strict=True):
            found.append((*place, score, "ignored" if ignored else "tp" if match else "fp"))
        for match, ignored in zip(image["gtMatches"][0], image["gtIgnore"], strict=True):
            objects.append((*place, "ignored" if ignored else "tp" if match else "fn"))
    rows = result.to_pandas("detection")
    beyond = rows.groupby(["frame", "class"]).cumcount() >= evaluation.params.maxDets[-1]  # which it does not list
    assert (rows.outcome[beyond] == "ignored").all()
    rows = rows[~beyond]
    assert sorted(map(tuple, rows[["frame", "class", "score", "outcome"]].values)) == sorted(found)
    assert sorted(map(tuple, result.to_pandas("object")[["frame", "class", "outcome"]].values)) == sorted(objects)
    assert (rows.iou[rows.outcome == "tp"] >= 0.5).all() and {"tp", "fp", "ignored"} == set(rows.outcome)


@each_benchmark
def test_a_subset_is_pycocotools_on_those_images(benchmark):
    truth, results = data.random_scene(benchmark, 4, frames=6)
    ids = [image["id"] for image in truth["images"][::2]]
    part = gpueval.score(results, benchmark, root=truth).subset(map(str, ids))
    evaluation = data.reference(benchmark, truth, results, imgIds=ids)
    data.assert_agrees(part.metrics, evaluation)
    assert part.details["summary"] in evaluation.text
