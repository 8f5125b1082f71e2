"""Rows, operating points, subsets, pictures and papers' tables."""

import math
import re
import warnings

import cv2
import numpy as np
import pytest
import torch

import gpueval
from gpueval import GpuevalError, GpuevalWarning
from gpueval.cli.commands import main
from tests.report.scenes import perfect_detections, score, spaced_objects
from tests.report.test_comparison import HOSTILE
from tests.scenes import make_scene
from tests.tasks.detection.voc import data, reference


def test_rows_name_each_outcome(tmp_path):
    box, loose, far = [11, 11, 50, 50], [11, 11, 50, 22], [101, 101, 140, 140]
    objects = [(0, 0, False, box), (0, 1, False, far), (1, 0, True, box), (1, 1, False, far), (2, 2, False, box)]
    detections = [(0, 0, 0.75, box), (0, 0, 0.5, box), (1, 0, 0.5, box), (1, 0, 0.25, far), (2, 2, 0.25, loose)]
    result = score(tmp_path, detections, objects, 4)
    found, wanted = (result.to_pandas(by).fillna({"error": ""}) for by in ("detection", "object"))
    assert found.values.tolist() == [
        ["000000", "cat", 0.75, 1, 10, 10, 50, 50, "tp", ""],
        ["000000", "cat", 0.5, 1, 10, 10, 50, 50, "fp", "duplicate"],
        ["000001", "cat", 0.5, 0, 10, 10, 50, 50, "ignored", ""],
        ["000001", "cat", 0.25, 0, 100, 100, 140, 140, "fp", "wrong class"],
        ["000002", "traffic light", 0.25, 0.3, 10, 10, 50, 22, "fp", "poor localisation"],
    ]
    assert list(found) == ["frame", "class", "score", "iou", "x1", "y1", "x2", "y2", "outcome", "error"]
    assert (wanted.outcome + " " + wanted.error).tolist() == [
        *("tp ", "fn missed", "fn wrong class", "ignored ", "fn poor localisation")
    ]
    assert result.to_pandas("frame").values[:, 1:].tolist() == [[1, 1, 1, 0], [0, 1, 1, 1], [0, 1, 1, 0], [0, 0, 0, 0]]
    assert result.to_pandas("frame", score=0.8).values[0, 1:].tolist() == [0, 0, 2, 0]
    assert result.to_pandas("object", score=0.8).error[0] == "low score"


@pytest.mark.parametrize("seed", range(4))
def test_an_operating_point_equals_scoring_what_it_keeps(tmp_path, seed):
    objects, detections = data.random_scene(seed)
    detections.sort(key=lambda row: row[0])
    result, f1 = score(tmp_path, detections, objects, 6), {}
    for threshold in {row[2] for row in detections}:
        table, totals = result.at(score=threshold), np.zeros(2)
        for label, name in enumerate(data.NAMES):
            own, truth = ([(f, *rest) for f, of, *rest in rows if of == label] for rows in (detections, objects))
            recall, precision = reference.class_curve([row for row in own if row[1] >= threshold], truth)
            wanted = sum(not row[1] for row in truth)
            assert table.tp[name] == round((recall or [0])[-1] * wanted) == wanted - table.fn[name]
            assert table.precision[name] == pytest.approx((precision or [math.nan])[-1], nan_ok=True)
            totals += 2 * table.tp[name], table.tp[name] + table.fp[name] + wanted
        f1[threshold] = totals[0] / totals[1]
        assert table.f1["all"] == f1[threshold]
    best = result.at().loc["all"]
    assert best.score == max(f1, key=lambda threshold: (f1[threshold], threshold)) and best.f1 == max(f1.values())


def test_a_hit_below_the_threshold_hides_no_miss(tmp_path):
    rows = [(f, label, 0.01 if f == 7 else s, box) for f, label, s, box in perfect_detections()]
    noise = [(f, 0, 0.02, [300, 400, 350, 450]) for f in range(12)]
    diagnosis = score(tmp_path, rows + noise).diagnose()
    assert "000007: 0 false, 3 not found" in diagnosis._repr_html_()
    assert diagnosis._repr_html_().count("Only scores from 0.79 up") == 2


@pytest.mark.parametrize(("claimed", "error"), [(0.5, 0), (0.875, 0.375)])
def test_the_calibration_error_is_the_gap_to_the_share_of_hits(tmp_path, claimed, error):
    hits = [(f, label, claimed, box) for f, label, _, box in perfect_detections()]
    diagnosis = score(tmp_path, hits + [(*row[:3], [300, 400, 350, 450]) for row in hits]).diagnose()
    assert diagnosis.tables["calibration"][0]["value"] == error and "Reliability" in diagnosis.plot()
    assert any("too high" in finding for finding in diagnosis.findings) == bool(error)


def test_a_subset_is_the_data_set_of_those_frames(tmp_path):
    objects, detections = data.random_scene(1)
    part = score(tmp_path / "whole", detections, objects, 6).subset([torch.tensor(4), np.int64(1), 1.0, "3"])
    places = {1: 0, 3: 1, 4: 2}
    kept = [[(places[f], *rest) for f, *rest in rows if f in places] for rows in (detections, objects)]
    assert part.metrics == score(tmp_path / "part", *kept, 3).metrics
    assert part.to_pandas("frame").frame.tolist() == ["000001", "000003", "000004"]


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda result: result.subset(["000001", "nope"]), "no 'nope' among its frames, which are 000000,"),
        (lambda result: result.subset([True, False]), "no True, False among"),
        (lambda result: result.subset([]), "at least one"),
        (lambda result: result.show(99), "no 99 among"),
        (lambda result: result.show(1, "notes.txt"), "Unknown kind of image file '.txt'"),
        (lambda result: result.show(1, 0.5), "save must be a path"),
        (lambda result: result.at("high"), "score must be a number"),
        (lambda result: result.at(math.nan), "score must be a number"),
        (lambda result: result.to_pandas("class", score=0.5), r"call at\(score=0.5\)"),
        (lambda result: result.to_pandas("image"), "Choose from: class, detection, object, frame"),
    ],
)
def test_a_bad_question_is_named(tmp_path, ask, message):
    with pytest.raises(GpuevalError, match=message):
        ask(score(tmp_path, perfect_detections()))


def test_show_draws_each_outcome_in_its_place(tmp_path):
    objects = [(0, 0, False, [11, 21, 110, 120]), (0, 1, False, [201, 21, 300, 120])]
    result = score(tmp_path, [(0, 0, 0.9, objects[0][3]), (0, 0, 0.4, [401, 221, 500, 320])], objects, 1)
    cv2.imwrite(str(tmp_path / "JPEGImages/000000.jpg"), np.zeros((480, 640, 3), np.uint8))
    loose, best = result.show("000000", score=0.3), result.show(0)
    assert [loose.getpixel(at) for at in ((60, 120), (250, 20), (450, 320))] == [
        *((0x35, 0xD0, 0xFF), (0xFF, 0xD2, 0x3F), (0xFF, 0x54, 0x70))
    ]
    assert best.getpixel((450, 320)) == (0, 0, 0)


def test_a_video_replaces_nothing_and_needs_no_images(tmp_path, monkeypatch):
    scene = make_scene("otb100", tmp_path / "data")
    result = scene.score(scene.outputs)
    monkeypatch.chdir(tmp_path)
    first = result.show("Bolt")
    for image in tmp_path.glob("data/*/img/*"):
        image.unlink()
    assert [first.name, result.show("bolt").name, result.show("Bolt").name] == ["Bolt.mp4", "bolt.mp4", "Bolt-2.mp4"]
    assert cv2.VideoCapture("Bolt-2.mp4").get(cv2.CAP_PROP_FRAME_COUNT) == 12
    for ask, message in ((result.at, "no score threshold"), (lambda: result.show(("Bolt", 13)), "from 1 to 12")):
        with pytest.raises(GpuevalError, match=message):
            ask()


def test_a_papers_table_has_the_best_in_bold_and_plain_names(tmp_path):
    rows = perfect_detections()
    one, other = (score(tmp_path, [r for r in rows if r[1] != gone], names=HOSTILE) for gone in (0, 1))
    assert one.to_markdown(other, names=["a|b", "c"]).splitlines()[2:] == [
        r"| a\|b | **66.67** | 0.00 | **100.00** | **100.00** |",
        "| c | **66.67** | **100.00** | 0.00 | **100.00** |",
    ]
    assert r"a\_b & \textbf{66.67} & 0.00" in one.to_latex(other, names=["a_b", "c"])
    assert "textbf" not in one.to_latex() and r"Model & mAP & \textless{}script" in one.to_latex()
    with pytest.raises(GpuevalError, match="cannot share a table"):
        one.to_latex(score(tmp_path, rows, spaced_objects(), benchmark="voc12"))


def test_fewer_failures_are_better(tmp_path):
    scene = make_scene("vot2018", tmp_path)
    failing = {name: [*rows[:-1], [2]] for name, rows in scene.outputs.items()}
    table = scene.score(scene.outputs).to_markdown(scene.score(failing)).splitlines()
    assert table[2].endswith("| **0.000** | **0.000** |") and table[3].endswith(" 6.000 |")


def test_the_printed_threshold_keeps_what_the_best_one_does(tmp_path):
    hits = [(f, label, 0.99999 - f / 1e5, box) for f, label, _, box in perfect_detections()]
    result = score(tmp_path, [*hits, (0, 0, 0.99986, [300, 400, 350, 450])])
    printed = re.search(r"threshold is ([\d.]+):", " ".join(result.diagnose().findings))[1]
    assert len(printed) == 7 and result.at(float(printed)).f1["all"] == 1


def test_a_float32_score_reaches_the_threshold_that_it_prints_as(tmp_path):
    result = score(tmp_path, [(f, label, 0.9, box) for f, label, _, box in perfect_detections()])
    assert result.at(0.9).tp["all"] == len(result.to_pandas("detection", score=0.9)) == 36
    assert result.at(0.9001).tp["all"] == 0


def test_a_subset_keeps_the_warnings_and_compares_with_a_fresh_one(tmp_path):
    scene = make_scene("lvis", tmp_path)
    ids = (whole := scene.score(scene.nothing)).to_pandas("frame").frame
    assert sum("at all" in text for text in whole.subset(ids[:4]).subset(ids[:3]).warnings) == 1
    assert gpueval.compare(whole.subset(ids[:3]), scene.score(scene.outputs, limit=3), replicates=2).findings
    with pytest.raises(GpuevalError, match="different ground truth"):
        gpueval.compare(whole.subset(ids[:3]), whole.subset(ids[1:4]))


def test_a_table_of_unlike_results_is_warned_of(tmp_path):
    usual, strict = (score(tmp_path, perfect_detections(), iou_threshold=own) for own in (0.5, 0.7))
    for other, cause in ((strict, "different settings"), (usual.subset(1), "different ground truth")):
        with pytest.warns(GpuevalWarning, match=cause):
            usual.to_latex(other)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        usual.to_latex(usual, names=np.array(["a", "b"]))


def test_without_any_object_a_result_is_still_saved_and_compared(tmp_path):
    evaluator, nothing = gpueval.Evaluator("coco"), {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0).long()}
    evaluator.update([nothing | {"scores": torch.zeros(0)}], [nothing])
    result = evaluator.compute()
    assert "has no AP" in gpueval.compare(result, result.save(tmp_path), replicates=2).findings[0]


def test_saving_loses_neither_evidence_nor_a_users_file(tmp_path):
    root = data.write_data_set(tmp_path / "data", spaced_objects(), 12)
    results, out = data.write_results(tmp_path / "results", perfect_detections()), tmp_path / "out"
    flags = [f"--root={root}", f"--results={results}", f"--categories={','.join(data.NAMES)}", f"--save={out}"]
    assert main(["score", "voc07", *flags, f"--json={out / 'result.json'}"]) == 0
    comparison = gpueval.compare(out, out, replicates=2)
    (tmp_path / "result.json").write_bytes((out / "result.json").read_bytes())
    with pytest.raises(GpuevalError, match="holds this result whole"):
        gpueval.load_result(tmp_path).save(out)
    (tmp_path / "evidence.npz").write_bytes((out / "evidence.npz").read_bytes()[:99])
    with pytest.warns(GpuevalWarning, match="is damaged"):
        gpueval.load_result(tmp_path)

    for name in ("objects.csv", "comparison.html"):
        (mine := tmp_path / name).write_text("mine")
        with pytest.raises(GpuevalError, match="which gpueval did not write"):
            comparison.save(tmp_path)
        assert mine.read_text() == "mine" and not (tmp_path / "ranking.md").exists()
        mine.unlink()
    comparison.save(tmp_path)
    comparison.save(tmp_path)


def test_a_training_loops_ids_stay_numbers():
    evaluator, target = gpueval.Evaluator("voc07"), {"boxes": [[0, 0, 9, 9]], "labels": [1], "image_id": 7}
    evaluator.update([target | {"scores": [0.5]}], [target])
    assert evaluator.compute().to_pandas("detection").frame.tolist() == [7]
