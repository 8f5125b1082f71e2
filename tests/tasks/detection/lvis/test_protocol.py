import numpy as np
import pytest
import torch

import gpueval
from benchmarks.cases import scoring
from gpueval import GpuevalError
from tests.proofs import work_done
from tests.tasks.detection.coco import data as coco
from tests.tasks.detection.lvis import data, reference

BOX = [0, 0, 40, 40]


def assert_agrees(metrics, expected):
    assert list(metrics) == list(expected)
    np.testing.assert_allclose(list(metrics.values()), list(expected.values()), rtol=0, atol=1e-12)


@pytest.mark.parametrize("convention", ["lvis-api", "fixed"])
@pytest.mark.parametrize("benchmark", ["lvis", "lvis-segm"])
def test_random_scenes_agree_with_the_plain_loops(target, benchmark, convention):
    for seed in range(12 if target.backend == "torch" else 1):
        truth, results = data.random_scene(benchmark, seed, frames=2 + seed % 4)
        options = {"convention": convention, "max_detections": (5, None, 2)[seed % 3]}
        result = gpueval.score(results, benchmark, root=truth, **options, **target._asdict())
        assert_agrees(result.metrics, reference.evaluate(benchmark, truth, results, **options))


def one_image(objects, negative=(), not_exhaustive=(), classes=3):
    image = {"id": 1, "neg_category_ids": negative, "not_exhaustive_category_ids": not_exhaustive}
    return {
        "images": [image],
        "categories": [{"id": n, "name": f"c{n}", "frequency": "rcf"[n % 3]} for n in range(1, classes + 1)],
        "annotations": [{"image_id": 1, "category_id": n, "bbox": box, "area": 1600} for n, box in objects],
    }


def found(*rows):
    return [{"image_id": 1, "category_id": n, "bbox": box, "score": score} for n, box, score in rows]


def test_the_cap_is_300_for_an_image_and_unscored_classes_use_it_up():
    boxes = [[50 * n, 0, 40, 40] for n in range(130)]
    truth, hits = one_image([(1, box) for box in boxes]), [(1, box, 0.5) for box in boxes]
    for others, recall in ((170, 1), (235, 0.5)):
        results = found(*hits, *[(2, BOX, 0.9)] * others)
        assert gpueval.score(results, "lvis", root=truth).metrics["AR"] == recall
        assert gpueval.score(results, "lvis", root=truth, convention="fixed").metrics["AR"] == 1


def test_categories_choose_among_what_the_cap_kept():
    truth, results = data.random_scene("lvis", 4)
    whole, part = (
        gpueval.score(results, "lvis", root=truth, max_detections=4, categories=names).metrics
        for names in (None, ["Dog", "cat"])
    )
    assert part["AP"] == pytest.approx((whole["APf"] + whole["APc"]) / 2, abs=1e-15) and part["AP"] > 0
    assert np.isnan(part["APr"]) and not np.isnan(whole["APr"])


def test_no_results_score_0():
    metrics = gpueval.score([], "lvis", root=one_image([(1, BOX)])).metrics
    assert metrics["AP"] == metrics["APc"] == 0 and np.isnan(metrics["APr"])


@pytest.mark.parametrize(
    ("frames", "options", "comparable"),
    [
        (4809, {}, True),
        (4809, {"convention": "fixed"}, True),
        (4809, {"max_detections": 100}, False),
        (4809, {"convention": "fixed", "max_detections": 300}, False),
        (4809, {"iou_thresholds": 0.5}, False),
        (4809, {"categories": ["c1"]}, False),
        (4800, {}, False),
    ],
)
def test_only_an_official_split_at_the_official_settings_is_comparable(frames, options, comparable):
    truth = one_image([(1, BOX)], classes=1203)
    truth["images"] = [truth["images"][0] | {"id": n} for n in range(frames)]
    assert gpueval.score(found((1, BOX, 1)), "lvis", root=truth, **options).comparable == comparable


def test_the_table_shows_the_convention_and_the_cap():
    truth, results = one_image([(1, BOX)]), found((1, BOX, 1))
    text = repr(gpueval.score(results, "lvis", root=truth))
    assert "lvis-api rules" in text and "best 300 of each image" in text and "APr" in text
    text = repr(gpueval.score(results, "lvis", root=truth, convention="fixed"))
    assert "fixed rules" in text and "best 10,000 of each class" in text


@pytest.mark.parametrize(("count", "warns"), [(300, True), (301, False)])
def test_fixed_ap_warns_of_results_that_were_cut_for_each_image(count, warns):
    results = found(*((1, [n, 0, 40, 40], 1 / (n + 1)) for n in range(count)))
    for convention in ("fixed", "lvis-api"):
        said = " ".join(gpueval.score(results, "lvis", root=one_image([(1, BOX)]), convention=convention).warnings)
        assert ("understates fixed AP" in said) == (warns and convention == "fixed")


@pytest.mark.parametrize(("frequency", "warns"), [("r", False), ("c", False), ("f", True)])
def test_only_a_frequent_class_without_detections_is_suspect(frequency, warns):
    objects = [(1 + n % 2, [50 * n, 0, 40, 40]) for n in range(40)]
    truth = one_image(objects)
    truth["categories"][1]["frequency"] = frequency
    result = gpueval.score(found(*((n, box, 0.5) for n, box in objects[::2])), "lvis", root=truth)
    assert result.metrics["AP/c2"] == 0 and ("no detections of c2" in " ".join(result.warnings)) == warns


@pytest.mark.parametrize(
    ("objects", "given", "words"), [(320, 300, ""), (400, 300, "200 of 800 objects"), (320, 100, "model's own cap")]
)
def test_a_few_objects_beyond_the_cap_are_usual(objects, given, words):
    boxes = [[50 * n, 0, 40, 40] for n in range(objects)]
    truth, results = one_image([(1, box) for box in boxes]), found(*((1, box, 0.5) for box in boxes[:given]))
    truth["images"] += [own | {"id": 2} for own in truth["images"]]
    for rows in (truth["annotations"], results):
        rows += [own | {"image_id": 2} for own in rows]
    said = " ".join(gpueval.score(results, "lvis", root=truth).warnings)
    assert words in said if words else not said


def test_the_diagnosis_starts_from_the_federated_score():
    truth, results = data.random_scene("lvis", 2, frames=12)
    result = gpueval.score(results, "lvis", root=truth, max_detections=6)
    findings, kept = repr(result.diagnose()), len(reference.capped(results, "image_id", 6))
    assert f"from {result.metrics['AP50']:.3f} to" in findings and f"{len(results) - kept} lie beyond" in findings
    analysis = result._analysis()
    assert analysis.resample(torch.ones(1, 13, dtype=torch.int64)).item() == pytest.approx(result.metrics["AP"])
    table = result.to_pandas("frequency")
    assert table["AP"].tolist() == [result.metrics[name] for name in ("APr", "APc", "APf")]
    assert table["classes"].tolist() == [1, 1, 1] and result.to_pandas().loc["dog", "frequency"] == "c"


def test_results_under_other_rules_or_labels_are_not_compared():
    truth, results = one_image([(1, BOX)]), found((1, BOX, 1))
    usual = gpueval.score(results, "lvis", root=truth)
    with pytest.raises(GpuevalError, match="different settings: convention"):
        gpueval.compare(usual, gpueval.score(results, "lvis", root=truth, convention="fixed", max_detections=300))
    with pytest.raises(GpuevalError, match="different ground truth"):
        gpueval.compare(usual, gpueval.score(results, "lvis", root=one_image([(1, BOX)], negative=[2])))


@pytest.mark.parametrize("convention", ["lvis-api", "fixed"])
def test_ten_times_the_frames_take_the_same_host_reads_and_every_tensor_has_a_device(convention):
    def work(frames):
        truth, results = data.random_scene("lvis", 0, frames)
        score = scoring("lvis", truth, results, torch.device("cpu"), "torch", convention=convention, max_detections=3)[
            2
        ]
        expected = score().metrics
        with torch.device("meta"):
            np.testing.assert_equal(score().metrics, expected)
        return work_done(score)["host reads"]

    assert work(8) == work(80)


def test_coco_names_the_right_benchmark():
    for benchmark in ("lvis", "lvis-segm"):
        truth, results = data.random_scene(benchmark, 0, odd=False)
        (note,) = (
            text
            for text in gpueval.score(results, benchmark.replace("lvis", "coco"), root=truth).warnings
            if "LVIS" in text
        )
        assert note.endswith(f"the benchmark is {benchmark}.")
        assert "LVIS" not in " ".join(gpueval.score(results, benchmark, root=truth).warnings)
    truth, results = coco.random_scene("coco", 0)
    assert "LVIS" not in " ".join(gpueval.score(results, "coco", root=truth).warnings)


def test_evaluator_refuses():
    with pytest.raises(GpuevalError, match=r"no rules for .*score"):
        gpueval.Evaluator("lvis")


def test_a_subset_of_fixed_ap_says_that_the_cap_was_the_wholes():
    truth, results = data.random_scene("lvis", 2, frames=12)
    for cap, is_cut in ((3, True), (10_000, False)):
        result = gpueval.score(results, "lvis", root=truth, convention="fixed", max_detections=cap)
        part = result.subset(result.to_pandas("frame").frame[:5])
        assert ("over the whole split" in " ".join(part.warnings)) == is_cut and "beyond" not in repr(part.diagnose())
