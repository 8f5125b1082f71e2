import pickle

import numpy as np
import pytest
import torch
from pycocotools.cocoeval import COCOeval as Original

from gpueval import GpuevalError, GpuevalWarning
from gpueval.compat import CocoEvaluator
from tests.compat.ranks_job import IMAGES, validate
from tests.compat.test_cocoeval import run
from tests.processes import torchrun
from tests.proofs import work_done
from tests.tasks.detection.coco import data


def assert_same(arrays, theirs):
    for key in ("precision", "recall", "scores"):
        np.testing.assert_allclose(arrays[key], theirs.eval[key], rtol=0, atol=1e-12, err_msg=key, strict=True)


def outputs_of(truth, results, device="cpu"):
    dicts = data.as_dicts(truth, results)
    return [(image, {key: value.to(device) for key, value in one.items()}) for image, one in dicts.items()]


@pytest.mark.parametrize(("benchmark", "kind"), data.KINDS.items())
def test_only_the_images_seen_count_and_each_of_them_once(benchmark, kind, device, capsys):
    truth, results = data.random_scene(benchmark, 1, frames=7)
    _, (blank, _), *outputs = outputs_of(truth, results, device)
    repeats = [(torch.tensor(image), one | {"scores": -one["scores"]}) for image, one in outputs[:2]]
    evaluator = CocoEvaluator(data.load(truth)[0], (kind,))
    ours = validate(evaluator, [*outputs[::-1], (np.int64(blank), {}), *repeats])[kind]
    assert capsys.readouterr().out.startswith(f"IoU metric: {kind}\n Average Precision")
    results = [own for own in results if own["image_id"] != blank]
    theirs = run(Original, truth, results, kind, imgIds=[blank, *dict(outputs)])
    assert_same(ours.eval, theirs)
    np.testing.assert_allclose(ours.stats, theirs.stats, rtol=0, atol=1e-12)
    assert ours.params.imgIds == theirs.params.imgIds == sorted(set(evaluator.img_ids))


def test_boxes_and_masks_at_once():
    truth, results = data.random_scene("coco-segm", 0)
    boxed = [
        {"bbox": own["bbox"].tolist()} | one
        for own, one in zip(data.load(truth, results)[1].anns.values(), results, strict=True)
    ]
    ours = validate(CocoEvaluator(data.load(truth)[0], ["bbox", "segm"]), outputs_of(truth, boxed))
    assert_same(ours["bbox"].eval, run(Original, truth, boxed, "bbox"))
    assert_same(ours["segm"].eval, run(Original, truth, results, "segm"))


@pytest.mark.parametrize("parameters", [{"catIds": [3]}, {"iouThrs": np.array([0, 0.1, 0.5, 0.75])}, {"useCats": 0}])
def test_a_script_may_set_the_parameters(parameters):
    truth, results = data.random_scene("coco", 0)
    evaluator = CocoEvaluator(data.load(truth)[0], ["bbox"], useCats="useCats" not in parameters)
    vars(evaluator.coco_eval["bbox"].params).update({} if "useCats" in parameters else parameters)
    assert_same(
        validate(evaluator, outputs_of(truth, results))["bbox"].eval, run(Original, truth, results, **parameters)
    )


def test_another_skeleton():
    truth, results = data.random_scene("coco-keypoints", 0)
    outputs = [(image, one | {"keypoints": one["keypoints"][:, :5]}) for image, one in outputs_of(truth, results)]
    for own in (*truth["annotations"], *results):
        own["keypoints"] = own["keypoints"][:15]
    evaluator, sigmas = CocoEvaluator(data.load(truth)[0], ["keypoints"]), np.full(5, 0.05)
    evaluator.coco_eval["keypoints"].params.kpt_oks_sigmas = sigmas
    theirs = run(Original, truth, results, "keypoints", kpt_oks_sigmas=sigmas)
    assert_same(validate(evaluator, outputs)["keypoints"].eval, theirs)


def test_a_width_is_rounded_as_the_scripts_round_it():
    """In float32 this box is exactly half as wide as its object, and in float64 a little less."""
    corners = torch.tensor([[0.1, 0, 50.1, 10]])
    assert (corners[0, 2] - corners[0, 0]).item() == 50 > (corners[0, 2].double() - corners[0, 0].double()).item()
    truth = {"images": [{"id": 1}], "categories": [{"id": 1}]}
    truth["annotations"] = [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [0, 0, 100, 10], "area": 1000}]
    outputs = [(1, {"boxes": corners, "scores": torch.ones(1), "labels": torch.ones(1).long()})]
    assert validate(CocoEvaluator(data.load(truth)[0], ["bbox"]), outputs)["bbox"].stats[1] == 1


def test_update_reads_nothing_back():
    truth, results = data.random_scene("coco", 0)
    evaluator, (first, *others) = CocoEvaluator(data.load(truth)[0], ["bbox"]), outputs_of(truth, results)
    evaluator.update(dict([first]))
    assert work_done(lambda: evaluator.update(dict(others)))["host reads"] == 0


@pytest.mark.filterwarnings("error::gpueval.GpuevalWarning")
def test_labels_that_are_no_category_ids_get_a_warning():
    truth, results = data.random_scene("coco", 0)
    validate(CocoEvaluator(data.load(truth)[0], ["bbox"]), outputs := outputs_of(truth, results))
    with pytest.warns(GpuevalWarning, match="unknown category ids: 0, 2, 6"):
        validate(
            CocoEvaluator(data.load(truth)[0], ["bbox"]), [(n, o | {"labels": o["labels"] - 1}) for n, o in outputs]
        )


def test_misuse_is_refused_and_leaves_no_trace():
    truth, results = data.random_scene("coco", 0)
    evaluator, outputs = CocoEvaluator(data.load(truth)[0], ["bbox"]), outputs_of(truth, results)
    for misuse, words in (
        (lambda: evaluator.update(dict(outputs) | {999: {}}), "no images with the ids 999"),
        (lambda: evaluator.update([one for _, one in outputs]), "mapping from each image's id"),
        (lambda: evaluator.update({outputs[0][0]: {"scores": []}}), "expected a dict with boxes"),
        (evaluator.synchronize_between_processes, "nothing to score"),
        (evaluator.accumulate, "synchronize_between_processes"),
        (lambda: evaluator.eval_imgs, "has no eval_imgs"),
        (lambda: type("Own", (CocoEvaluator,), {"prepare": print}), "has no prepare"),
        (lambda: CocoEvaluator(evaluator.coco_gt, "bbox"), "list or tuple"),
    ):
        with pytest.raises(GpuevalError, match=words):
            misuse()
    assert_same(validate(evaluator, outputs)["bbox"].eval, run(Original, truth, results))
    with pytest.raises(GpuevalError, match="Make a new one"):
        evaluator.update(dict(outputs))


def test_every_rank_gets_the_arrays_of_one_process(tmp_path):
    torchrun(2, "-m", "tests.compat.ranks_job", tmp_path)
    for benchmark, kind in data.KINDS.items():
        theirs = run(Original, *data.random_scene(benchmark, 0, IMAGES - 1), kind)
        for report in (pickle.loads((tmp_path / f"{rank}.pickle").read_bytes()) for rank in range(2)):
            for sharding in ("padded", "empty"):
                assert_same(report[benchmark, sharding], theirs)
