"""DOTA's folders and files, as they come and when they are broken."""

import shutil

import pytest

import gpueval
from gpueval import GpuevalError
from gpueval.datasets.dota.labels import CLASSES
from tests.fuzzing import fuzz
from tests.tasks.detection.dota import data
from tests.tasks.detection.dota.data import NAMES

OBJECTS, DETECTIONS = data.planted(0, [(160, 160)] * 3)
SQUARE = "0 0 9 0 9 9 0 9"


@pytest.fixture
def score(tmp_path):
    data.write_labels(tmp_path / "val" / "labelTxt", OBJECTS, 3)
    data.write_results(tmp_path / "results", data.with_corners(DETECTIONS))
    usual = {"root": tmp_path, "categories": NAMES}
    return lambda **options: gpueval.score(tmp_path / "results", "dota", **usual | options)


def append(path, line):
    path.write_text(f"{path.read_text()}{line}\n")
    return len(path.read_text().splitlines())


@pytest.mark.parametrize(
    ("labels", "version"),
    [("labelTxt-v1.0/labelTxt", "1.0"), ("labelTxt-v1.5/DOTA-v1.5_val", "1.5"), ("annfiles", "1.0")],
)
def test_root_may_be_any_folder_on_the_way_to_the_labels(tmp_path, score, labels, version):
    expected, split = score(version=version), tmp_path / "val"
    shutil.rmtree(split / "labelTxt")
    folder = data.write_labels(split / labels, OBJECTS, 3)
    for upright in ("labelTxt-v1.0/Val_Task2_gt", "labelTxt-v1.5/DOTA-v1.5_hbb"):
        data.write_labels(split / upright, [], 3)
    for root in (tmp_path, split, folder.parent, folder):
        assert score(root=root, version=version).metrics == expected.metrics
    with pytest.raises(GpuevalError, match="upright boxes"):
        score(root=split / upright)
    with pytest.raises(GpuevalError, match="split is 'train', but root leads to"):
        score(root=folder, split="train")
    with pytest.raises(GpuevalError, match="Cannot find DOTA's train split"):
        score(split="train")


@pytest.mark.parametrize(
    "line",
    [
        f"{SQUARE} plane hard",
        f"{SQUARE} plane 0 1",
        "0 0 9 0 9 9 0 plane 0",
        "0,5 0 9 0 9 9 0 9 plane 0",
        "nan 0 9 0 9 9 0 9 plane",
    ],
)
def test_a_malformed_label_is_named(tmp_path, score, line):
    number = append(tmp_path / "val/labelTxt/P0001.txt", line)
    with pytest.raises(GpuevalError, match=rf"P0001.txt, line {number}: expected 'x1 y1"):
        score()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("P0001 0.5 0 0 9 9", "expected 'image score x1"),
        (f"P0001 nan {SQUARE}", "score is nan"),
        (f"P0001 0.5 {SQUARE} 3", "'P0001 0.5' is no image"),
        (f"P0009 0.5 {SQUARE}", "'P0009' is no image"),
        (f"P0009__1__0___0 0.5 {SQUARE}", "'P0009__1__0___0' is no image"),
        (f"P0001__0.0__0___0 0.5 {SQUARE}", "'P0001__0.0__0___0' is no image"),
    ],
)
def test_a_malformed_result_is_named(tmp_path, score, line, cause):
    number = append(tmp_path / "results/Task1_ship.txt", line)
    with pytest.raises(GpuevalError, match=f"Task1_ship.txt, line {number}: {cause}"):
        score()


def test_short_lines_and_other_classes_are_left_out_with_a_warning(tmp_path, score):
    expected = score()
    assert not expected.warnings and not expected.comparable
    number = append(path := tmp_path / "val/labelTxt/P0001.txt", SQUARE)
    append(path, f"{SQUARE} oil rig 0")
    path.write_text(path.read_text().replace("small-vehicle", "Small Vehicle").replace("plane 0", "plane"))
    result = score()
    assert result.metrics == expected.metrics
    assert f"P0001.txt, line {number}" in result.warnings[0] and "oil-rig (1)" in result.warnings[1]


def test_a_missing_class_file_is_an_error_and_an_empty_one_scores_0(tmp_path, score):
    (tmp_path / "results/Task1_ship.txt").write_text("")
    assert score().metrics["AP/ship"] == 0
    with pytest.raises(GpuevalError, match=r"lacks Task1_baseball-diamond\.txt"):
        score(categories=None)


def test_labels_of_other_kinds_are_explained(tmp_path, score):
    for line, cause in ((f"{SQUARE} tank 0", "only tank .3.. Pass categories="), ("3" + " 0.5" * 8, "Ultralytics")):
        for path in (tmp_path / "val/labelTxt").iterdir():
            path.write_text(line)
        with pytest.raises(GpuevalError, match=cause):
            score(categories=None)


def test_labels_of_tiles_are_scored_as_they_are(tmp_path, score):
    detections = data.with_corners(DETECTIONS + DETECTIONS[:3])
    data.write_results(tmp_path / "results", detections)
    expected = score()
    for path in list((tmp_path / "val/labelTxt").iterdir()):
        path.rename(path.with_stem(f"{path.stem}__1024__0___824"))
    data.write_results(tmp_path / "results", [(f"P000{row[0]}__1024__0___824", *row[1:]) for row in detections])
    result = score()
    assert result.metrics == expected.metrics and result.details["detections"] == len(detections)
    assert "those of tiles" in result.warnings[0] and not result.comparable


def test_only_the_whole_split_under_the_official_rules_is_comparable(tmp_path, score):
    for name in CLASSES["1.0"]:
        (tmp_path / f"results/Task1_{name}.txt").touch()
    assert not score(categories=None).comparable
    data.write_labels(tmp_path / "val/labelTxt", OBJECTS, 458)
    assert score(categories=None).comparable and not score(categories=None, iou_threshold=0.6).comparable


@pytest.mark.parametrize("file", ["val/labelTxt/P0001.txt", "results/Task1_ship.txt"])
def test_damaged_files_give_a_result_or_our_error(tmp_path, score, file):
    fuzz(tmp_path / file, score, rounds=40)
