"""Running models, and `Evaluator` under COCO's rules."""

import json

import numpy as np
import pytest
import torch
from torchvision.models import detection

import gpueval
from gpueval import GpuevalError
from gpueval.datasets.coco import outputs as coco_outputs
from gpueval.structures.coco import CocoTruth
from tests.proofs import work_done
from tests.tasks.detection.coco import data

each_benchmark = pytest.mark.parametrize("benchmark", data.KINDS)


def scene_on_disk(benchmark, root):
    truth, results = data.random_scene(benchmark, 0)
    data.write_data_set(root, benchmark, truth)
    return truth, results, data.as_dicts(truth, results)


@each_benchmark
def test_a_model_gets_the_reference_number_and_pycocotools_loads_its_file(benchmark, device, tmp_path, monkeypatch):
    monkeypatch.setattr(coco_outputs, "_LINE", 16)
    truth, results, dicts = scene_on_disk(benchmark, tmp_path)
    options = {"root": tmp_path, "device": device, "batch_size": 2, "progress": False, "save": tmp_path / "out"}
    result = gpueval.evaluate(data.Model(dicts), benchmark, **options)
    data.assert_agrees(result.metrics, data.reference(benchmark, truth, results))
    saved = json.loads((tmp_path / "out" / f"{data.KINDS[benchmark]}_results.json").read_text())
    data.assert_agrees(result.metrics, data.reference(benchmark, truth, saved))
    np.testing.assert_equal(gpueval.score(tmp_path / "out", benchmark, root=tmp_path).metrics, result.metrics)
    assert repr(gpueval.load_result(tmp_path / "out")) == repr(result)


@each_benchmark
def test_contiguous_labels_need_their_names(benchmark, tmp_path):
    truth, results, dicts = scene_on_disk(benchmark, tmp_path)
    for one in dicts.values():
        one["labels"] = torch.searchsorted(torch.tensor([1, 3, 7]), one["labels"])
    options = {"root": data.load(truth)[0], "images": tmp_path / "val2017", "progress": False}
    with pytest.raises(GpuevalError, match=r"label 0 is outside .* classes="):
        gpueval.evaluate(data.Model(dicts), benchmark, **options)
    result = gpueval.evaluate(data.Model(dicts), benchmark, classes=["Cat", "dog", "traffic_light"], **options)
    data.assert_agrees(result.metrics, data.reference(benchmark, truth, results))


def test_a_label_in_a_gap_between_the_ids_is_dropped(tmp_path):
    truth, results, _ = scene_on_disk("coco", tmp_path)
    results[0]["category_id"] = 5
    result = gpueval.evaluate(data.Model(data.as_dicts(truth, results)), "coco", root=tmp_path, progress=False)
    data.assert_agrees(result.metrics, data.reference("coco", truth, results))
    assert "unknown category ids: 5." in result.warnings[0]


@pytest.mark.parametrize("benchmark", ["coco", "coco-keypoints"])
def test_more_batches_need_no_more_host_reads(benchmark, tmp_path):
    model = data.Model(scene_on_disk(benchmark, tmp_path)[2])

    def reads(size):
        options = {"root": tmp_path, "device": "cpu", "batch_size": size, "progress": False}
        return work_done(lambda: gpueval.evaluate(model, benchmark, **options))["host reads"]

    assert reads(1) == reads(5)


def test_more_images_in_a_batch_of_masks_need_no_more_host_reads(target):
    truth, results = data.random_scene("coco-segm", 0, each=1)
    dicts, images = list(data.as_dicts(truth, results).values()), sorted(own["id"] for own in truth["images"])
    sizes = CocoTruth(None, images, mask_size=lambda frame: (data.HEIGHT, data.width_of(images[frame])))
    outputs, tables = coco_outputs.Outputs(sizes, "segm", 0, torch.device(target.device), target.backend), []
    one, five = (work_done(lambda n=n: tables.append(outputs.tabulate(dicts[:n], range(n)))) for n in (1, 5))
    assert one["host reads"] == five["host reads"] <= 3
    expected = [own["segmentation"]["counts"].encode() for own in sorted(results, key=lambda own: own["image_id"])]
    assert outputs.assemble(tables[1])[1].strings.split() == expected


def test_resized_masks_and_missing_images_are_named(tmp_path):
    *_, dicts = scene_on_disk("coco-segm", tmp_path)
    model = data.Model({image: one | {"masks": one["masks"][..., :9]} for image, one in dicts.items()})
    with pytest.raises(GpuevalError, match=r"Frame \d+: the masks are \[160, 9\]"):
        gpueval.evaluate(model, "coco-segm", root=tmp_path, progress=False)
    (tmp_path / "val2017" / f"{max(dicts)}.png").unlink()
    with pytest.raises(GpuevalError, match=f"lacks {max(dicts)}.png"):
        gpueval.evaluate(model, "coco-segm", root=tmp_path, progress=False)


@pytest.mark.parametrize(
    ("benchmark", "build"), [("coco-segm", detection.MaskRCNN), ("coco-keypoints", detection.KeypointRCNN)]
)
def test_the_output_of_torchvisions_own_heads(benchmark, build, tmp_path):
    scene_on_disk(benchmark, tmp_path)
    backbone = torch.nn.Conv2d(3, 4, 16, 16)
    backbone.out_channels = 4
    anchors = detection.rpn.AnchorGenerator(((32,),), ((1.0,),))
    model = build(backbone, 2, min_size=64, rpn_anchor_generator=anchors, box_detections_per_img=1, box_score_thresh=0)
    assert gpueval.evaluate(model, benchmark, root=tmp_path, limit=2, progress=False).details["detections"] == 2


def loader_dicts(benchmark, seed=0, frames=4):
    truth, results = data.random_scene(benchmark, seed, frames)
    dicts = [list(data.as_dicts(truth, records).values()) for records in (results, truth["annotations"])]
    return dicts, data.reference(benchmark, truth, results)


@each_benchmark
def test_the_evaluator_agrees_with_pycocotools_in_any_order(benchmark, device):
    evaluator = gpueval.Evaluator(benchmark, classes=data.CATEGORIES, device=device)
    for seed in range(5):
        dicts, evaluation = loader_dicts(benchmark, seed)
        evaluator.reset()
        for batch in ([4, 1], [0], [3, 2]):
            with torch.autocast(device, torch.bfloat16):
                evaluator.update(*([column[frame] for frame in batch] for column in dicts))
        result = evaluator.compute()
        data.assert_agrees(result.metrics, evaluation)
        assert result.details["summary"] == evaluation.text and "AP50/cat" in result.metrics


@each_benchmark
def test_update_reads_nothing_back_and_names_its_device(benchmark):
    (dicts, evaluation), evaluator = loader_dicts(benchmark), gpueval.Evaluator(benchmark, device="cpu")
    with torch.device("meta"):
        assert work_done(lambda: evaluator.update(*dicts))["host reads"] == 0
        data.assert_agrees(evaluator.compute().metrics, evaluation)


def test_categories_count_from_1_and_area_is_optional():
    targets = [{"boxes": [[0, 0, 32, 32], [0, 0, 100, 100]], "labels": [1, 2]}]
    evaluator = gpueval.Evaluator("coco", categories=["cat", "dog", "cow"])
    evaluator.update([{"boxes": [[0, 0, 32, 32]], "labels": [1], "scores": [0.5]}], targets)
    metrics = evaluator.compute().metrics
    names = ["AP", "APs", "APm", "APl", "AP/cat", "AP/dog", "AP/cow"]
    np.testing.assert_equal([metrics[name] for name in names], [0.5, 1, 1, 0, 1, 0, np.nan])


def test_shifted_and_fractional_labels_are_named():
    (_, targets), _ = loader_dicts("coco")
    evaluator = gpueval.Evaluator("coco")
    evaluator.update([one | {"labels": one["labels"] - 1, "scores": one["area"]} for one in targets], targets)
    assert "shifted by one (too low)" in evaluator.compute().warnings[0]
    evaluator.update([{"boxes": [[0, 0, 1, 1]], "labels": [0.9], "scores": [1]}], [targets[0] | {"image_id": 99}])
    with pytest.raises(GpuevalError, match=r"Frame 99: label 0\.9 is no whole number"):
        evaluator.compute()
