import contextlib
import io
import pickle

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval as Original

from gpueval import GpuevalError, GpuevalWarning
from gpueval.compat import COCOeval
from tests.tasks.detection.coco import data

RANGES = [[0, 1e10], [0, 640], [640, 1024], [1024, 1024], [3000, np.inf], [0, 9216]]
CHANGES = {
    "nothing": {},
    "imgIds": {"imgIds": [9, 3, 4, 3, 5, 6, 1, 777]},
    "catIds": {"catIds": [7, 1, 55]},
    "one catId": {"catIds": 1},
    "iouThrs": {"iouThrs": np.array([0.75, 0, 0.5, 1, 0.5, 0.3])},
    "many iouThrs": {"iouThrs": np.arange(1, 20) / 20},
    "recThrs": {"recThrs": np.array([0.25, 1 / 3, 0.5, 0.5, 1])},
    "areaRng": {"areaRng": RANGES, "areaRngLbl": ["all", "small", "medium", "one", "large", "most"]},
    "one areaRng": {"areaRng": [[500, 4000]], "areaRngLbl": ["all"]},
    "maxDets": {"maxDets": [20, 2, 100, 3]},
    "proposals": {"useCats": 0, "maxDets": [20, 100, 300, 1000]},
    "useCats": {"useCats": 0, "catIds": [3, 1]},
    "kpt_oks_sigmas": {"kpt_oks_sigmas": np.linspace(0.01, 0.2, 17)},
}


def finish(evaluation, summarize=True):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        evaluation.accumulate()
        if summarize:
            evaluation.summarize()
    evaluation.lines = [line for line in printed.getvalue().splitlines() if "Average" in line]
    return evaluation


def run(evaluator, truth, results, kind="bbox", summarize=True, **parameters):
    annotations, found = data.load(truth, results)
    evaluation = evaluator(annotations, found or COCO(), kind)
    vars(evaluation.params).update(parameters)
    with contextlib.redirect_stdout(io.StringIO()):
        evaluation.evaluate()
    return finish(evaluation, summarize)


def assert_same(ours, theirs):
    assert ours.eval.keys() == theirs.eval.keys() and ours.eval["counts"] == theirs.eval["counts"]
    for key in ("precision", "recall", "scores"):
        np.testing.assert_allclose(ours.eval[key], theirs.eval[key], rtol=0, atol=1e-12, err_msg=key, strict=True)
    np.testing.assert_allclose(ours.stats, theirs.stats, rtol=0, atol=1e-12)
    np.testing.assert_equal(vars(ours.params), vars(theirs.params))
    # A value that lies on the rounding's edge may fall either way.
    assert [line[:-3] for line in ours.lines] == [line[:-3] for line in theirs.lines]


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize(("benchmark", "kind"), data.KINDS.items())
def test_the_arrays_are_pycocotools(benchmark, kind, change):
    if kind == "keypoints" and "useCats" in CHANGES[change]:
        with pytest.raises(GpuevalError, match="useCats"):
            run(COCOeval, *data.random_scene(benchmark, 0), kind, **CHANGES[change])
        return
    for seed in range(4):
        scene = data.random_scene(benchmark, seed, frames=4, each=2 + seed)
        assert_same(*(run(own, *scene, kind, **CHANGES[change]) for own in (COCOeval, Original)))


def test_on_every_backend(target, monkeypatch):
    monkeypatch.setattr("gpueval.compat.cocoeval.scoring_device", lambda *_: (torch.device(target.device), []))
    monkeypatch.setattr("gpueval.compat.cocoeval.scoring_backend", lambda *_: target.backend)
    for benchmark, kind in list(data.KINDS.items())[: 3 if target.backend == "torch" else 1]:  # compiling is slow
        scene, parameters = data.random_scene(benchmark, 0), CHANGES["iouThrs"] | CHANGES["recThrs"]
        with torch.device("meta"):
            ours = run(COCOeval, *scene, kind, **parameters)
        assert_same(ours, run(Original, *scene, kind, **parameters))


@pytest.mark.parametrize(("benchmark", "kind"), [("coco-segm", "bbox"), ("coco", "segm"), ("coco-keypoints", "bbox")])
def test_what_loadres_filled_in_is_scored_with_its_area(benchmark, kind):
    truth, results = data.random_scene("coco-segm" if kind == "segm" else benchmark, 1)
    if benchmark == "coco":
        results = data.random_scene("coco", 1)[1]
    assert_same(*(run(own, truth, results, kind) for own in (COCOeval, Original)))


@pytest.mark.parametrize(("benchmark", "kind"), data.KINDS.items())
def test_no_detections_or_no_objects(benchmark, kind):
    truth, results = data.random_scene(benchmark, 0)
    for scene in ((truth, None), (truth | {"annotations": []}, results)):
        assert_same(*(run(own, *scene, kind) for own in (COCOeval, Original)))


def test_a_loop_over_classes_and_a_pickled_eval():
    scene = data.random_scene("coco", 2)
    evaluation, whole = run(COCOeval, *scene), run(Original, *scene).eval["precision"]
    for place, category in enumerate(sorted(data.CATEGORIES)):
        evaluation.params.catIds = [category]
        evaluation.evaluate()
        saved = pickle.loads(pickle.dumps(finish(evaluation).eval))
        np.testing.assert_allclose(saved["precision"][:, :, 0], whole[:, :, place], rtol=0, atol=1e-12)
        assert saved["params"].catIds == [category]


@pytest.mark.parametrize("caps", [[1, 10, 300], [3]])
def test_without_the_cap_100_the_first_number_is_that_of_the_others_cap(caps):
    scene = data.random_scene("coco", 2)
    precision = run(Original, *scene, summarize=False, maxDets=caps).eval["precision"][..., 0, -1]
    ours = run(COCOeval, *scene, maxDets=caps)
    assert ours.stats[0] == pytest.approx(precision[precision >= 0].mean()) and f"{caps[-1]} ]" in ours.lines[0]
    assert len(ours.stats) == 12


def test_thresholds_may_be_a_list():
    scene = data.random_scene("coco", 2)
    ours, theirs = run(COCOeval, *scene, iouThrs=[0, 0.5]), run(Original, *scene, iouThrs=np.array([0, 0.5]))
    assert_same(ours, theirs)


@pytest.mark.parametrize(
    "parameters",
    [
        {"max_dets": 300},
        {"iouType": "boundary"},
        {"iouThrs": 0.5},
        {"iouThrs": [50, 75]},
        {"recThrs": [1, 0.5]},
        {"maxDets": 100},
        {"maxDets": [0]},
        {"areaRng": [0, 1e10]},
        {"catIds": []},
    ],
    ids=str,
)
def test_a_parameter_that_cannot_be_followed_is_named(parameters):
    with pytest.raises(GpuevalError, match=next(iter(parameters))):
        run(COCOeval, *data.random_scene("coco", 0), **parameters)


def test_steps_out_of_order_are_refused():
    evaluation = COCOeval(*data.load(*data.random_scene("coco", 0)), "bbox")
    for step in (evaluation.accumulate, evaluation.summarize):
        with pytest.raises(GpuevalError, match="Call evaluate"):
            step()
    evaluation.evaluate()
    evaluation.params.catIds = [1]
    with pytest.raises(GpuevalError, match="other catIds"):
        evaluation.accumulate()
    with pytest.raises(GpuevalError, match="as loadRes returns one, not a list"):
        COCOeval(evaluation.cocoGt, [], "bbox").evaluate()


def test_the_steps_for_each_image_cannot_be_used_or_replaced():
    evaluation = run(COCOeval, *data.random_scene("coco", 0))
    for misuse in (
        lambda: evaluation.evalImgs,
        lambda: setattr(evaluation, "computeIoU", print),
        lambda: type("Rotated", (COCOeval,), {"computeIoU": print}),
    ):
        with pytest.raises(GpuevalError, match=r"has no (evalImgs|computeIoU)"):
            misuse()


def test_a_subclass_may_bring_its_own_summary():
    scene, own = data.random_scene("coco", 0), type("OwnSummary", (COCOeval,), {"summarize": Original.summarize})
    assert_same(run(own, *scene), run(Original, *scene))


@pytest.mark.filterwarnings("error::gpueval.GpuevalWarning")
def test_only_faulty_annotations_get_a_warning():
    truth, results = data.random_scene("coco", 0)
    run(COCOeval, truth, results)
    with pytest.warns(GpuevalWarning, match="do not read `ignore`"):
        run(COCOeval, truth | {"annotations": [own | {"ignore": 1} for own in truth["annotations"]]}, results)
