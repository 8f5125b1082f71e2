"""Options from Python and from the command line, and plug-ins."""

import json
import re
import shutil
import subprocess
import sys

import pytest

import gpueval
from gpueval import GpuevalError
from gpueval.cli import main
from tests.processes import python, torchrun
from tests.scenes import EXAMPLE, make_scene, read_csv
from tests.tasks.detection.voc import data


@pytest.fixture(autouse=True)
def _registered_for_one_test(monkeypatch):
    monkeypatch.setattr("gpueval.catalog._BENCHMARKS", dict(gpueval.catalog._BENCHMARKS))


def flags_shown(capsys, *words):
    with pytest.raises(SystemExit):
        main([*words, "--help"])
    return set(re.findall(r"^  (--[\w-]+)", capsys.readouterr().out, re.MULTILINE))


def test_help_on_a_benchmark_shows_the_common_flags_and_its_own(capsys):
    own, every = flags_shown(capsys, "run", "voc07"), flags_shown(capsys, "run")
    assert {"--root", "--batch-size", "--iou-threshold", "--download", "--decode"} < own < every
    assert own.isdisjoint({"--flip-test", "--sigmas", "--seed", "--voxelize"}) and len(own) < len(every) / 2


@pytest.mark.parametrize(
    ("benchmark", "name", "text", "value"),
    [
        ("voc07", "iou_threshold", "2", 2),
        ("voc07", "iou_threshold", "half", "half"),
        ("voc07", "convention", "matlab", "matlab"),
        ("voc07", "batch_size", "0", 0),
        ("voc07", "limit", "2.5", 2.5),
        ("voc07", "autocast", "int8", "int8"),
        ("coco", "max_detections", "1,0.5", [1, 0.5]),
        ("kitti", "head", "yolo", "yolo"),
        ("posetrack18", "crop_size", "1x5", [1, 5]),
        ("vot2018", "eao_interval", "9,2", [9, 2]),
        ("otb100", "crops", "gpu", "gpu"),
    ],
)
def test_a_wrong_value_is_refused_first_and_in_the_same_words(capsys, benchmark, name, text, value):
    """Neither the model nor the data set exists."""
    with pytest.raises(GpuevalError, match=name) as refusal:
        gpueval.evaluate("absent:model", benchmark, root="absent", **{name: value})
    assert main(["run", benchmark, "--model=absent:model", "--root=absent", f"--{name.replace('_', '-')}={text}"]) == 2
    assert capsys.readouterr().err == f"gpueval: {refusal.value}\n"


def test_a_plug_in_gives_the_numbers_of_the_same_boxes_in_the_protocols_own_format(tmp_path):
    scene, objects = make_scene("csv-voc", tmp_path / "csv"), data.random_scene(3, 7)[0]
    root = data.write_data_set(tmp_path / "voc", [(frame, label, False, box) for frame, label, _, box in objects], 7)
    assert scene.evaluate().metrics == gpueval.evaluate(scene.model, "voc12", root=root, categories=data.NAMES).metrics

    evaluator, targets = gpueval.Evaluator("coco"), read_csv(scene.root, "val")
    numbered = [one | {"labels": [data.NAMES.index(name) + 1 for name in one["labels"]]} for one in targets]
    evaluator.update(list(scene.outputs.values()), numbered)
    assert make_scene("csv-boxes", tmp_path / "csv").evaluate().metrics["AP"] == evaluator.compute().metrics["AP"]


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([{"boxes": []}], "must be a dict with image_id"),
        ([{"image_id": 1, "boxes": [[0, 0, 1, 1]], "labels": ["a"]}] * 2, "more than once"),
        ([{"image_id": 1, "boxes": [[5, 5, 1, 1]], "labels": ["a"]}], "image 1: boxes must be finite corners"),
        ([{"image_id": 1, "boxes": [[0, 0, 1, 1]], "labels": ["a", "b"]}], "must have the shapes"),
    ],
)
def test_a_plug_ins_bad_records_are_named(tmp_path, records, message):
    gpueval.register("odd", lambda root, split: records, protocol="voc07")
    with pytest.raises(GpuevalError, match=message):
        gpueval.score([], "odd", root=tmp_path)


def test_a_built_in_name_cannot_be_taken():
    with pytest.raises(GpuevalError, match="Cannot register 'COCO'"):
        gpueval.register("COCO", read_csv, protocol="coco")


@pytest.mark.install
def test_the_example_installs_and_runs_everywhere(tmp_path):
    source, packages, scene = (
        shutil.copytree(EXAMPLE, tmp_path / "source"),
        tmp_path / "packages",
        make_scene("csv-boxes", tmp_path / "data"),
    )
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", f"--target={packages}", source], check=True)
    (packages / "stand_in.py").write_text(
        "from tests.tasks.detection.voc import data\nmake = lambda: data.FrameDetector(data.random_scene(3, 7)[1], 7)\n"
    )
    path = {"PYTHONPATH": f"{packages}:{EXAMPLE.parents[1]}"}
    assert len((EXAMPLE / "csv_boxes.py").read_text().splitlines()) < 60
    assert "Boxes from a CSV file" in python("-m", "gpueval", "list", **path).stdout
    where, run, again = ["csv-boxes", f"--root={scene.root}"], tmp_path / "run", tmp_path / "again"
    torchrun(2, "-m", "gpueval", "run", *where, "--model=stand_in:make", f"--save={run}", **path)
    python("-m", "gpueval", "score", *where, f"--results={run}", f"--save={again}", **path)
    assert "cannot be told apart" in python("-m", "gpueval", "compare", run, again).stdout  # without the plug-in
    assert json.loads((again / "result.json").read_text())["metrics"]["AP"] == scene.evaluate().metrics["AP"]
    assert "<image" in (run / "report.html").read_text()


def score_registered(records, protocol, labels, tmp_path, **options):
    gpueval.register("own", lambda root, split: records, protocol=protocol)
    found = [{"boxes": [[1, 1, 50, 50]], "scores": [0.9], "labels": [label]} for label in labels]
    return gpueval.score(found, "own", root=tmp_path, **options)


def one_box_each(labels, **more):
    return [{"image_id": n, "boxes": [[1, 1, 50, 50]], "labels": [own], **more} for n, own in enumerate(labels)]


@pytest.mark.parametrize("protocol", ["voc12", "coco"])
def test_a_plug_ins_classes_may_be_numbers_and_ignore_case(protocol, tmp_path):
    for names, labels in ((range(1, 13), range(1, 13)), (["Dog", "dog", "cat"], [2, 2, 1])):
        result = score_registered(one_box_each(names), protocol, labels, tmp_path)
        assert next(iter(result.metrics.values())) == 1 and not result.warnings


def test_numbered_classes_with_gaps_are_cocos_ids_and_get_a_warning_under_voc(tmp_path):
    records = one_box_each(["0", "7"])
    assert score_registered(records, "coco", [0, 7], tmp_path).metrics["AP"] == 1
    result = score_registered(records, "voc12", [0, 7], tmp_path, classes={0: "0", 7: "7"})
    assert result.metrics["mAP"] == 1 and "classes=" in result.warnings[0]


@pytest.mark.parametrize(("protocol", "key"), [("voc12", "iscrowd"), ("coco", "difficult")])
def test_the_other_protocols_flag_gets_a_warning(protocol, key, tmp_path):
    assert key in score_registered(one_box_each(["dog"], **{key: [1]}), protocol, [1], tmp_path).warnings[0]


def test_a_plug_ins_faults_are_named(tmp_path):
    with pytest.raises(GpuevalError, match="gives the label nan"):
        score_registered(one_box_each(["dog", float("nan")]), "coco", [1, 1], tmp_path)
    with pytest.raises(GpuevalError, match="lists no images"):
        score_registered(None, "coco", [], tmp_path)
    with pytest.raises(GpuevalError, match=r"nope\.csv"):
        gpueval.score([], "csv-boxes", root=tmp_path, split="nope")


@pytest.mark.parametrize("separator", ",;\t")
def test_the_example_reads_csv_as_spreadsheets_save_it(separator, tmp_path):
    text = "\ufeffImage, Label,X1,Y1,X2,Y2\r\na.jpg,dog,1,2,3.5,4,\r\n,,,,,\r\nb.jpg,,,,,\r\n"
    (tmp_path / "val.csv").write_text(text.replace(",", separator), newline="")
    assert [(one["image_id"], one["boxes"]) for one in read_csv(tmp_path, "val")] == [
        ("a.jpg", [[1, 2, 3.5, 4]]),
        ("b.jpg", []),
    ]
    (tmp_path / "val.csv").write_text("image,label,x1,y1,x2,y2\nTotal,,1,2,3,4\n")
    with pytest.raises(GpuevalError, match="line 2: the box has no label"):
        read_csv(tmp_path, "val")
