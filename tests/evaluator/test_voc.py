"""`Evaluator` itself, under VOC's rules."""

import weakref

import numpy as np
import pytest
import torch
from torchvision import tv_tensors

import gpueval
from gpueval import GpuevalError
from tests.proofs import work_done
from tests.tasks.detection.voc import data
from tests.tasks.detection.voc.conftest import Scene


def voc_dicts(objects, detections, frames):
    targets = data.as_dicts(objects, frames)  # the flag lands where a detection has its score
    for frame, target in enumerate(targets):
        target |= {"difficult": target.pop("scores"), "image_id": torch.tensor([frame])}
    return data.as_dicts(detections, frames), targets


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    return Scene(tmp_path_factory.mktemp("scene"))


@pytest.fixture
def dicts(scene):
    return voc_dicts(scene.objects, scene.detections, scene.frames)


@pytest.fixture
def evaluator():
    return gpueval.Evaluator("voc07", categories=data.NAMES)


@pytest.mark.parametrize("convention", ["devkit", "ssd.pytorch"])
def test_shuffled_batches_give_the_number_from_files(scene, dicts, target, convention):
    evaluator = gpueval.Evaluator("voc07", categories=data.NAMES, convention=convention, **target._asdict())
    for batch in ([5, 0, 3], [], [6], [1, 4, 2]):
        evaluator.update(*([column[frame] for frame in batch] for column in dicts))
    result = evaluator.compute()
    assert result.metrics == scene.score(scene.dicts(), convention=convention).metrics
    assert (result.frames, result.backend, result.warnings) == (7, target.backend, [])


@pytest.mark.parametrize("name", [lambda n: None, data.frame_id, np.int32, lambda n: n + 2**60, lambda n: [n]])
def test_the_forms_of_an_image_id(scene, dicts, evaluator, name):
    evaluator.update(dicts[0], [target | {"image_id": name(n)} for n, target in enumerate(dicts[1])])
    assert evaluator.compute().metrics["mAP"] == scene.expected


def test_compute_keeps_the_images_and_reset_forgets_them(scene, dicts, evaluator):
    evaluator.update(*(column[:2] for column in dicts))
    assert evaluator.compute().metrics == scene.score(limit=2).metrics
    evaluator.update(*(column[2:] for column in dicts))
    assert evaluator.compute().metrics["mAP"] == scene.expected
    evaluator.reset()
    with pytest.raises(GpuevalError, match="nothing to score"):
        evaluator.compute()


def test_a_forgotten_reset_is_named(dicts, evaluator):
    evaluator.update(*dicts)
    evaluator.update(*dicts)
    with pytest.warns(gpueval.GpuevalWarning, match=r"Dropped 7 of 14 .* reset\(\)"):
        evaluator.compute()


def test_update_reads_nothing_back(dicts, evaluator):
    assert work_done(lambda: evaluator.update(*dicts))["host reads"] == 0


def test_no_graph_and_no_buffer_of_the_caller_is_kept(scene, dicts, evaluator):
    gain = torch.ones((), requires_grad=True)
    alive = weakref.ref(gain)
    for prediction, target in zip(*dicts, strict=True):
        evaluator.update([prediction | {"scores": prediction["scores"].double() * gain}], [target])
        for tensor in (*prediction.values(), *target.values()):
            tensor.zero_()
    del gain
    assert alive() is None
    assert evaluator.compute().metrics["mAP"] == scene.expected


XYWH = tv_tensors.BoundingBoxes([[1, 1, 2, 2]], format="XYWH", canvas_size=(9, 9))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p, t: (p[0], t[0]), "list with one dict for each image"),
        (lambda p, t: (p, t[1:]), "7 images, but targets for 6"),
        (lambda p, t: (t, p), r"predictions\[0\]: expected a dict with boxes, scores and labels"),
        (lambda p, t: (p[:1], [t[0] | {"difficult": [0] * 50}]), r"targets\[0\]: .* shapes"),
        (lambda p, t: (p[:1], [t[0] | {"image_id": 0.5}]), "image_id must be one integer"),
        (lambda p, t: (p[:1], [{"boxes": XYWH, "labels": [1]}]), "XYWH, but must be XYXY"),
    ],
)
def test_a_refused_batch_leaves_no_trace(scene, dicts, evaluator, change, message):
    with pytest.raises(GpuevalError, match=message):
        evaluator.update(*change(*dicts))
    evaluator.update(*dicts)
    assert evaluator.compute().metrics["mAP"] == scene.expected


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ({"boxes": [[0, 0, 1, 1]], "labels": [0], "image_id": 70}, r"Frame 70 \(targets\): label 0 .* shifted"),
        ({"boxes": [[0, 0, 1, np.nan]], "labels": [1], "image_id": 70}, r"Frame 70 \(targets\): boxes hold NaN"),
        ({"boxes": [], "labels": []}, "in every target"),
    ],
)
def test_bad_values_are_named_by_compute(dicts, evaluator, target, message):
    evaluator.update(*dicts)
    evaluator.update(dicts[0][:1], [target])
    with pytest.raises(GpuevalError, match=message):
        evaluator.compute()


def test_an_option_that_needs_files_is_refused():
    with pytest.raises(GpuevalError, match=r"Unknown option 'download' .* iou_threshold"):
        gpueval.Evaluator("voc07", download=True)


def test_the_result_explains_itself_as_one_from_files_does(scene, dicts, evaluator, tmp_path):
    evaluator.update(*dicts)
    loaded = gpueval.load_result(evaluator.compute().save(tmp_path))
    expected = scene.score().diagnose().tables
    np.testing.assert_equal(loaded.diagnose().tables | {"time": expected["time"]}, expected)


@pytest.mark.parametrize(("benchmark", "expected"), [("voc07", 4 / 11), ("voc12", 1 / 3)])
def test_each_edition_has_its_own_average(benchmark, expected):
    """One of three objects is found: precision 1 up to a recall of a third, which 4 of the 11 points lie below."""
    boxes, evaluator = [[0, 0, 9, 9], [20, 0, 29, 9], [40, 0, 49, 9]], gpueval.Evaluator(benchmark, categories=["cat"])
    evaluator.update([{"boxes": boxes[:1], "scores": [1], "labels": [1]}], [{"boxes": boxes, "labels": [1] * 3}])
    assert evaluator.compute().metrics["mAP"] == pytest.approx(expected)


def test_cocos_categories_still_name_the_labels_and_point_to_classes():
    one = {"boxes": [[0, 0, 9, 9]], "scores": [1], "labels": [2]}
    for options, warns in (({"categories": ["cat", "dog"]}, True), ({"classes": {2: "dog"}}, False)):
        evaluator = gpueval.Evaluator("coco", **options)
        evaluator.update([one], [one])
        result = evaluator.compute()
        assert result.metrics["AP/dog"] == 1 and any("Pass classes=" in text for text in result.warnings) == warns
