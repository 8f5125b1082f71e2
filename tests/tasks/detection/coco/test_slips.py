"""Mistakes that would give a plausible wrong number, or lose a file."""

import json

import numpy as np
import pytest
import torch

import gpueval
from gpueval import GpuevalError
from gpueval.cli.commands import main
from gpueval.datasets.coco.split import OFFICIAL_IDS
from tests.tasks.detection.coco import data
from tests.tasks.detection.coco.test_evaluate import loader_dicts, scene_on_disk
from tests.tasks.detection.coco.test_inputs import changed


def tidy_scene(frames=12):
    """One object in each image, in its lower right quarter, and a perfect result for it."""
    images = [{"id": n, "width": 100, "height": 100} for n in range(frames)]
    rows = [{"image_id": n, "category_id": 1, "bbox": [50 + n, 50, 30, 30]} for n in range(frames)]
    truth = {"images": images, "categories": [{"id": 1, "name": "cat"}], "annotations": rows}
    return truth, [row | {"score": 0.9} for row in rows]


def warned(results, truth):
    return " ".join(gpueval.score(results, "coco", root=truth).warnings)


def test_slips_in_files_are_named():
    truth, results = tidy_scene()
    assert warned(results, truth) == ""
    assert "6 of the 12 frames with objects have no detection" in warned(results[:6], truth)
    assert "cxcywh" in warned(changed(results, bbox=lambda b: [b[0] + 15, b[1] + 15, *b[2:]]), truth)
    assert "is a string" in warned(changed(results, category_id=str), truth)
    corners = changed(results, bbox=lambda b: [*b[:2], b[0] + b[2], b[1] + b[3]])
    assert "12 of 12 annotated boxes reach past" in warned(corners, truth | {"annotations": corners})
    assert "the area 0" in warned(results, truth | {"annotations": [row | {"area": 0} for row in results]})


def test_the_official_set_without_areas_is_not_comparable():
    truth, results = tidy_scene()
    truth["images"] += [{"id": n} for n in range(12, 5000)]
    truth["categories"] = [{"id": n, "name": str(n)} for n in OFFICIAL_IDS]
    assert not gpueval.score(results, "coco", root=truth).comparable
    truth["annotations"] = [row | {"area": 500} for row in results]
    assert gpueval.score(results, "coco", root=truth).comparable
    assert "Options: iou_thresholds=0.5\n" in repr(gpueval.score(results, "coco", root=truth, iou_thresholds=0.5))


def test_resized_images_are_named(tmp_path):
    truth, _, dicts = scene_on_disk("coco", tmp_path)
    options = {"images": tmp_path / "val2017", "progress": False}
    assert "annotated as" not in " ".join(gpueval.evaluate(data.Model(dicts), "coco", root=truth, **options).warnings)
    truth["images"] = changed(truth["images"], height=lambda height: 2 * height)
    result = gpueval.evaluate(data.Model(dicts), "coco", root=truth, **options)
    assert f" x {data.HEIGHT} pixels, but annotated as" in " ".join(result.warnings)


def test_the_ids_in_predictions_count():
    truth, results = data.random_scene("coco", 0)
    dicts = [one | {"image_id": torch.tensor(image)} for image, one in data.as_dicts(truth, results).items()]
    data.assert_agrees(gpueval.score(dicts[::-1], "coco", root=truth).metrics, data.reference("coco", truth, results))
    evaluator = gpueval.Evaluator("coco")
    evaluator.update(dicts[::-1], loader_dicts("coco")[0][1])
    with pytest.raises(GpuevalError, match="came with the target of"):
        evaluator.compute()


def test_evaluators_fed_in_another_order_can_be_compared():
    dicts, evaluators = loader_dicts("coco")[0], [gpueval.Evaluator("coco", name=name) for name in "ab"]
    evaluators[0].update(*dicts)
    evaluators[1].update(*(column[::-1] for column in dicts))
    ranking = gpueval.compare(*(one.compute() for one in evaluators), replicates=5).tables["ranking"]
    assert [(row["result"], row["95 % low"]) for row in ranking] == [("a", 0), ("b", 0)]


@pytest.mark.parametrize(
    ("benchmark", "options", "box", "message"),
    [
        ("coco", {}, [50, 50, 30, 30], "1 of 1 ground-truth boxes end before they start"),
        ("voc07", {}, [50, 50, 30, 30], "1 of 1 ground-truth boxes end before they start"),
        ("coco", {"classes": ["cat", "dog"]}, [50, 50, 80, 80], "no name for the labels 2"),
    ],
)
def test_slips_in_targets_are_named(benchmark, options, box, message):
    evaluator = gpueval.Evaluator(benchmark, **options)
    evaluator.update([{"boxes": [[50, 50, 80, 80]], "scores": [1], "labels": [2]}], [{"boxes": [box], "labels": [2]}])
    assert message in " ".join(evaluator.compute().warnings)


def test_nan_masks_are_named():
    evaluator, mask = gpueval.Evaluator("coco-segm"), np.ones((1, 9, 9))
    evaluator.update([{"masks": mask * np.nan, "scores": [1], "labels": [1]}], [{"masks": mask, "labels": [1]}])
    with pytest.raises(GpuevalError, match=r"Frame 0: .* NaN"):
        evaluator.compute()


def test_loose_hits_are_diagnosed_at_a_threshold_that_was_scored():
    truth, results = tidy_scene()
    loose = changed(results, bbox=lambda box: [box[0] + 5, *box[1:]])  # IoU 25 / 35
    assert "thresholds take 0.500 off AP" in " ".join(gpueval.score(loose, "coco", root=truth).diagnose().findings)
    strict = gpueval.score(loose, "coco", root=truth, iou_thresholds=0.75).diagnose().findings[0]
    assert "poor localisation" in strict and "IoU 0.75" in strict


def test_no_output_replaces_an_input(tmp_path, capsys):
    truth, results = tidy_scene()
    (tmp_path / "truth.json").write_text(json.dumps(truth))
    (path := tmp_path / "result.json").write_text(json.dumps(results))
    with pytest.raises(GpuevalError, match="which gpueval did not write"):
        gpueval.score(path, "coco", root=truth, save=tmp_path)
    with pytest.raises(GpuevalError, match="which gpueval did not write"):
        gpueval.score(path, "coco", root=truth).save(tmp_path)
    assert main(["score", "coco", f"--root={tmp_path}/truth.json", f"--results={path}", f"--json={path}"]) == 2
    assert "would replace the input" in capsys.readouterr().err and json.loads(path.read_text()) == results


def test_too_few_frames_get_no_verdict():
    truth, results = tidy_scene(4)
    comparison = gpueval.compare(*(gpueval.score(own, "coco", root=truth) for own in (results, [])))
    assert comparison.findings[0].startswith("There are too few frames")
