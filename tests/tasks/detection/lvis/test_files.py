import json
import shutil

import numpy as np
import pytest

import gpueval
from gpueval import GpuevalError
from gpueval.cli import main
from tests.tasks.detection.coco import data as coco
from tests.tasks.detection.lvis import data, reference

TRUTH, RESULTS = data.random_scene("lvis", 1, odd=False)


def evaluate(root, benchmark="lvis", truth=TRUTH, results=RESULTS, **options):
    return gpueval.evaluate(coco.Model(coco.as_dicts(truth, results)), benchmark, root=root, progress=False, **options)


@pytest.mark.parametrize(
    ("files", "split", "chosen", "name"),
    [
        (["lvis_v1_train.json", "lvis_v1_val.json", "lvis_v0.5_val.json"], None, 1, "val"),
        (["annotations/lvis_v1_minival_inserted_image_name.json"], None, 0, "minival"),
        (["lvis/lvis_v1_minival.json", "lvis/lvis_v1_val.json"], "minival", 0, "minival"),
        (["lvis/annotations/lvis_v0.5_val.json"], None, 0, "val"),
        (["lvis_v1_val.json", "lvis_v0.5_val.json"], "v0.5_val", 1, "val"),
    ],
)
def test_the_file_is_found(tmp_path, files, split, chosen, name):
    for number, file in enumerate(files):
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_text(json.dumps(TRUTH) if number == chosen else "not this one")
    assert gpueval.score(RESULTS, "lvis", root=tmp_path, split=split).split == name
    with pytest.raises(GpuevalError, match=f"lvis_v1_test.json.*Splits there: .*{name}"):
        gpueval.score(RESULTS, "lvis", root=tmp_path, split="test")


@pytest.mark.parametrize(
    ("part", "field"),
    [("images", "neg_category_ids"), ("images", "not_exhaustive_category_ids"), ("categories", "frequency")],
)
def test_a_missing_field_is_explained(part, field):
    *others, last = TRUTH[part]
    truth = TRUTH | {part: [*others, {key: value for key, value in last.items() if key != field}]}
    with pytest.raises(GpuevalError, match=f"{last['id']} has no {field}, .*the benchmark is coco"):
        gpueval.score(RESULTS, "lvis", root=truth)


def test_listed_ids_that_are_no_categorys_get_a_warning():
    images = [own | {"neg_category_ids": list(map(str, own["neg_category_ids"]))} for own in TRUTH["images"]]
    assert "neg_category_ids" not in " ".join(gpueval.score(RESULTS, "lvis", root=TRUTH).warnings)
    said = " ".join(gpueval.score(RESULTS, "lvis", root=TRUTH | {"images": images}).warnings)
    assert "neg_category_ids" in said and "no string" in said


def test_ignore_stays_with_its_annotation_when_others_are_left_out():
    truth, results = data.random_scene("lvis", 3)
    stray = truth["annotations"][0] | {"image_id": 999}
    result = gpueval.score(results, "lvis", root=truth | {"annotations": [stray, *truth["annotations"]]})
    assert any(own.get("ignore") for own in truth["annotations"]) and "`ignore`, which" not in " ".join(result.warnings)
    assert result.metrics["AP"] == pytest.approx(reference.evaluate("lvis", truth, results)["AP"], abs=1e-12)


def test_results_of_another_version_name_their_images():
    with pytest.raises(GpuevalError, match="unknown image ids, such as 4242"):
        gpueval.score([*RESULTS, RESULTS[0] | {"image_id": 4242}], "lvis", root=TRUTH)


def test_images_are_found_by_their_url_in_both_of_cocos_folders(tmp_path):
    truth = TRUTH | {"images": [own | {"file_name": "COCO_val2014_0.jpg"} for own in TRUTH["images"]]}
    images, expected = data.write_data_set(tmp_path / "coco", truth), gpueval.score(RESULTS, "lvis", root=TRUTH).metrics
    (images / "annotations").rename(tmp_path / "lvis")  # as detectron2 lays them out
    np.testing.assert_equal(evaluate(tmp_path).metrics, expected)
    np.testing.assert_equal(evaluate(truth, images=images / "val2017").metrics, expected)
    with pytest.raises(GpuevalError, match="Pass images="):
        evaluate(truth)
    shutil.rmtree(images / "train2017")
    with pytest.raises(GpuevalError, match=r"Cannot find the image train2017/.*needs COCO's train2017"):
        evaluate(tmp_path)


@pytest.mark.parametrize("benchmark", ["lvis", "lvis-segm"])
@pytest.mark.parametrize(("convention", "key"), [("lvis-api", "image_id"), ("fixed", "category_id")])
def test_what_the_cap_keeps_is_saved(tmp_path, benchmark, convention, key):
    truth, results = data.random_scene(benchmark, 2, odd=False)
    results.sort(key=lambda own: own["image_id"])  # as a run gives them
    root, options = data.write_data_set(tmp_path / "data", truth), {"convention": convention, "max_detections": 4}
    result = evaluate(root, benchmark, truth, results, save=tmp_path, **options)
    assert result.metrics["AP"] == pytest.approx(reference.evaluate(benchmark, truth, results, **options)["AP"])
    (file,) = tmp_path.glob("*_results.json")
    saved, kept = (
        sorted((own["image_id"], own["category_id"], own["score"]) for own in side)
        for side in (json.loads(file.read_text()), reference.capped(results, key, 4))
    )
    assert saved == kept and len(kept) < len(results)


def test_a_test_split_only_writes_the_file(tmp_path):
    images = [{key: value for key, value in own.items() if not key.endswith("_ids")} for own in TRUTH["images"]]
    content = {"images": images, "categories": TRUTH["categories"]}
    root = data.write_data_set(tmp_path / "data", content, "lvis_v1_image_info_test_dev.json")
    result = evaluate(root, split="test-dev", save=tmp_path, max_detections=2)
    assert np.isnan(result.metrics["AP"])
    assert len(json.loads((tmp_path / "bbox_results.json").read_text())) == len(
        reference.capped(RESULTS, "image_id", 2)
    )


def test_the_command(tmp_path, capsys):
    (tmp_path / "results.json").write_text(json.dumps(RESULTS))
    where = [f"--root={data.write_data_set(tmp_path, TRUTH)}", f"--results={tmp_path / 'results.json'}"]
    assert main(["score", "lvis", *where, "--convention=fixed", "--max-detections=7"]) == 0
    assert "best 7 of each class" in capsys.readouterr().out
