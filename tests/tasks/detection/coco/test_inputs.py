"""The forms of annotations and results, and what happens to bad ones."""

import json
import math

import numpy as np
import pytest
import torch
from pycocotools import mask as masks

import gpueval
from gpueval import GpuevalError
from gpueval.cli.commands import main
from gpueval.datasets.coco import pieces
from gpueval.datasets.coco import results as coco_results
from tests.tasks.detection.coco import data

each_benchmark = pytest.mark.parametrize("benchmark", data.KINDS)


def changed(records, **fields):
    """Copies in which each field is a function of its old value, or is left out if None."""
    return [
        {key: fields[key](old) if key in fields else old for key, old in record.items() if fields.get(key, True)}
        for record in records
    ]


@each_benchmark
def test_every_form_gives_the_number_of_pycocotools(benchmark, tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 500)
    monkeypatch.setattr(coco_results, "_PIECE_RECORDS", 7)
    truth, results = data.random_scene(benchmark, 0)
    evaluation, path = (
        data.reference(benchmark, truth, results),
        data.write_data_set(tmp_path / "coco", benchmark, truth),
    )
    for root in (path, str(path.parent), tmp_path / "coco", tmp_path, evaluation.cocoGt):
        data.assert_agrees(gpueval.score(results, benchmark, root=root).metrics, evaluation)

    texts = [
        json.dumps(results),
        "\ufeff" + json.dumps(results, indent=2).replace("\n", "\r\n"),
        json.dumps({"images": [], "annotations": results}),
        json.dumps([result | {"parts": [{}, {}], "note": "},{"} for result in results]),
        json.dumps(changed(results, image_id=float, category_id=float)),
    ]
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.json").write_bytes(text.encode())
    dicts = data.as_dicts(truth, results)
    arrays = changed(results, image_id=np.int64, score=torch.tensor, bbox=np.array, keypoints=np.array)
    for form in (*tmp_path.glob("?.json"), evaluation.cocoDt, arrays, dicts, list(dicts.values())):
        data.assert_agrees(gpueval.score(form, benchmark, root=path).metrics, evaluation)


@pytest.mark.parametrize("wrap", [np.array, lambda rows: torch.tensor(rows, dtype=torch.float64)])
def test_rows_of_seven(wrap):
    truth, results = data.random_scene("coco", 0)
    rows = wrap([[r["image_id"], *r["bbox"], r["score"], r["category_id"]] for r in results])
    data.assert_agrees(gpueval.score(rows, "coco", root=truth).metrics, data.reference("coco", truth, results))


@pytest.mark.parametrize("benchmark", ["coco-segm", "coco-keypoints"])
@pytest.mark.parametrize("first", [[0, 0, 50, 50], []])
def test_a_box_in_the_first_result_decides_the_areas(benchmark, first):
    truth, results = data.random_scene(benchmark, 0)
    results = [result | {"bbox": [0, 0, 50, 50] if n else first} for n, result in enumerate(results)]
    data.assert_agrees(gpueval.score(results, benchmark, root=truth).metrics, data.reference(benchmark, truth, results))


@pytest.mark.parametrize("benchmark", ["coco-segm", "coco-keypoints"])
@pytest.mark.parametrize("bare", [0, 5])
def test_a_box_in_only_some_results(benchmark, bare):
    truth, results = data.random_scene(benchmark, 0)
    results = [result if n == bare else result | {"bbox": [0, 0, 50, 50]} for n, result in enumerate(results)]
    if bare:
        with pytest.raises(GpuevalError, match=r"result 5 .* no bbox of four numbers, but the first has"):
            gpueval.score(results, benchmark, root=truth)
        return
    data.assert_agrees(gpueval.score(results, benchmark, root=truth).metrics, data.reference(benchmark, truth, results))


@pytest.mark.parametrize(
    "damage", [lambda text: text[:-1], lambda text: text + "V", lambda text: "é" + text, "{}1O".format]
)
def test_a_corrupt_string_is_named_by_its_row(damage, tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 500)
    monkeypatch.setattr("gpueval.ops.masks._CPU_CHARACTERS", 500)
    truth, results = data.random_scene("coco-segm", 0)
    mask, image = results[41]["segmentation"], results[41]["image_id"]
    mask["counts"] = damage(mask["counts"])
    (tmp_path / "bad.json").write_text(json.dumps(results))
    with pytest.raises(GpuevalError, match=rf"bad\.json: result 41 \(image {image}\) has a bad segmentation"):
        gpueval.score(tmp_path / "bad.json", "coco-segm", root=truth)
    truth["annotations"][7] |= {"segmentation": mask, "image_id": image}
    with pytest.raises(GpuevalError, match=rf"annotations\[7\] \(image {image}\) has a bad segmentation"):
        gpueval.score([], "coco-segm", root=truth)


@pytest.mark.parametrize(
    "rename", [lambda n: n - 1, lambda n: n + 2**53, lambda n: n - 50, lambda n: n / 8, lambda n: f"{n:04}"]
)
def test_ids_do_not_affect_scores(rename, tmp_path):
    truth, results = data.random_scene("coco", 0)
    evaluation, ids = data.reference("coco", truth, results), dict.fromkeys(("id", "image_id", "category_id"), rename)
    renamed = {part: changed(truth[part], **ids) for part in ("images", "categories", "annotations")}
    (tmp_path / "results.json").write_text(json.dumps(changed(results, **ids)))
    data.assert_agrees(gpueval.score(tmp_path / "results.json", "coco", root=renamed).metrics, evaluation)


@each_benchmark
def test_optional_fields_may_be_missing(benchmark):
    truth, results = data.random_scene(benchmark, 0)
    annotations = data.load(truth)[0]
    for own in truth["annotations"]:
        area = masks.area(annotations.annToRLE(own)) if "segmentation" in own else own["bbox"][2] * own["bbox"][3]
        own |= {"iscrowd": 0, "area": area}
    bare = changed(truth["annotations"], **dict.fromkeys(("id", "area", "iscrowd", "num_keypoints")))
    result = gpueval.score(results, benchmark, root=truth | {"annotations": bare})
    data.assert_agrees(result.metrics, data.reference(benchmark, truth, results))


@each_benchmark
def test_no_results_score_0_and_no_annotations_nan(benchmark, target):
    truth, results = data.random_scene(benchmark, 0)
    options = {"iou_thresholds": 0.5, **target._asdict()}
    result = gpueval.score([], benchmark, root=truth, **options)
    assert (result.metrics["AP"], result.warnings) == (0, ["There are no detections at all."])
    result = gpueval.score(results, benchmark, root=truth | {"annotations": []}, **options)
    assert math.isnan(result.metrics["AP"]) and "no ground truth" in result.warnings[0]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, None),
        ({"category_id": [1, 3, 7].index}, "unknown category ids: .* contiguous class indices from 0"),
        ({"category_id": {1: 1, 3: 2, 7: 3}.get}, "contiguous class indices from 1"),
        ({"category_id": lambda n: n + 1}, r"shifted by one \(too high\)"),
        ({"category_id": {1: 1, 3: 3, 7: 99}.get}, r"detections of unknown category ids: 99\.$"),
        ({"bbox": lambda b: [b[0], b[1], b[0] + b[2], b[1] + b[3]]}, "look like corners"),
        ({"bbox": lambda b: [side / 200 for side in b]}, "normalised"),
    ],
)
def test_a_slip_is_named(fields, message):
    truth, _ = data.random_scene("coco", 0)
    results = changed([own | {"score": 0.5} for own in truth["annotations"]], **fields)
    if message is None:
        assert gpueval.score(results, "coco", root=truth).warnings == []
        return
    with pytest.warns(gpueval.GpuevalWarning, match=message):
        gpueval.score(results, "coco", root=truth)


@pytest.mark.parametrize(
    ("benchmark", "fields", "message"),
    [
        ("coco", {"image_id": lambda n: 999}, "unknown image ids, such as 999"),
        ("coco", {"image_id": str}, r"such as '\d+'.* have ids such as \d"),
        ("coco", {"score": None}, r"missing required field `score` - at `\$\[3\]`"),
        ("coco", {"bbox": lambda b: b[:3]}, r"length 4.*\$\[3\].bbox"),
        ("coco", {"score": lambda s: math.nan}, r"Frame \d+: scores hold NaN"),
        ("coco-keypoints", {"keypoints": lambda k: k[:34]}, "result 3 .* 34 numbers .* sigmas="),
        ("coco-segm", {"segmentation": lambda m: m | {"size": [5, 5]}}, r"result 3 .*\[5, 5\], but the image's"),
        ("coco-segm", {"segmentation": lambda m: m | {"counts": m["counts"][:-1]}}, "result 3 .* do not add up"),
        ("coco-segm", {"segmentation": lambda m: m | {"counts": f"b'{m['counts']}'"}}, "result 3 .* ASCII"),
        ("coco-segm", {"segmentation": lambda m: m | {"counts": [5, -1]}}, "result 3 .* bad segmentation"),
        ("coco-segm", {"segmentation": lambda m: m | {"counts": None}}, "result 3 .* bad segmentation"),
        ("coco-segm", {"segmentation": lambda m: [[0, 0, 1e12, 0, 5, 5]]}, "far outside"),
    ],
)
def test_a_bad_result_is_named(benchmark, fields, message, tmp_path):
    truth, results = data.random_scene(benchmark, 0)
    results[3:4] = changed(results[3:4], **fields)
    (tmp_path / "bad.json").write_text("[\n" + ",\n".join(map(json.dumps, results)) + "]")
    with pytest.raises(GpuevalError, match=rf"bad\.json.*{message}"):
        gpueval.score(tmp_path / "bad.json", benchmark, root=truth)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda t, r: {"predictions": changed(r, score=lambda s: math.inf)}, r"Frame \d+: scores hold NaN or inf"),
        (lambda t, r: {"predictions": np.zeros((2, 6))}, r"shape \[2, 6\]"),
        (lambda t, r: {"predictions": 5}, "one list of results"),
        (lambda t, r: {"predictions": {}}, "one list of results"),
        (lambda t, r: {"predictions": [{"scores": []}]}, "cover 1 images"),
        (lambda t, r: {"predictions": t["annotations"]}, "missing required field `score`"),
        (lambda t, r: {"root": r}, "root must be a path"),
        (lambda t, r: {"root": t | {"categories": []}}, "no categories"),
        (lambda t, r: {"benchmark": "coco-segm"}, "no annotation has a segmentation"),
        (lambda t, r: {"iou_thresholds": [50, 75]}, "at most 1"),
        (lambda t, r: {"max_detections": 0.5}, "whole number"),
        (lambda t, r: {"categories": ["cow"]}, "Choose from: cat, dog"),
        (lambda t, r: {"classes": ["cat"]}, "Did you mean categories"),
    ],
)
def test_a_bad_argument_says_what_is_valid(arguments, message):
    truth, results = data.random_scene("coco", 0)
    with pytest.raises(GpuevalError, match=message):
        gpueval.score(**{"predictions": results, "benchmark": "coco", "root": truth} | arguments(truth, results))


def test_stray_annotations_and_shared_names():
    truth, results = data.random_scene("coco", 0)
    truth["annotations"][0]["image_id"] = 999
    truth["categories"][0]["name"] = "cat"
    result = gpueval.score(results, "coco", root=truth)
    data.assert_agrees(result.metrics, data.reference("coco", truth, results))
    assert "image_id 999" in result.warnings[0] and {"AP/cat (1)", "AP/cat (7)"} <= result.metrics.keys()


def test_the_command(tmp_path, capsys):
    truth, results = data.random_scene("coco", 0)
    data.write_data_set(tmp_path, "coco", truth)
    (tmp_path / "r.json").write_text(json.dumps(results))
    command = ["score", "coco", "--root", str(tmp_path), "--results", str(tmp_path / "r.json")]
    assert main([*command, "--max-detections", "300", "--iou-thresholds", "0.5,0.75"]) == 0
    assert "AR300" in capsys.readouterr().out
    assert main([*command, "--split", "train"]) == 2
    assert "Splits there: val2017" in capsys.readouterr().err
