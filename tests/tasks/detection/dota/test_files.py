"""DOTA's folders and files, as they come and when they are broken."""

import math
import shutil
import zipfile

import cv2
import pytest

import gpueval
from gpueval import GpuevalError
from gpueval.datasets.dota.labels import CLASSES, OFFICIAL_FRAMES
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
        f"{SQUARE} 0",
        "0,0,9,0,9,9,0,9,plane,0",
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
    append(tmp_path / "val/labelTxt/P0001.txt", "acquisition dates:None")
    assert score(categories=None).comparable and not score(categories=None, iou_threshold=0.6).comparable
    append(tmp_path / "val/labelTxt/P0001.txt", "0 0 9 9 plane")
    assert not score(categories=None).comparable


@pytest.mark.parametrize("version", ["1.0", "1.5"])
def test_labels_of_another_version_are_not_comparable(tmp_path, score, version):
    for name in CLASSES[version]:
        (tmp_path / f"results/Task1_{name}.txt").touch()
    for own, inner in (("1.0", "labelTxt"), ("1.5", "DOTA-v1.5_val")):
        folder = data.write_labels(tmp_path / f"DOTA-v2.0/val/labelTxt-v{own}" / inner, OBJECTS, 458)
        result = score(root=folder.parent, version=version, categories=None)
        assert result.comparable == (own == version) == (f"labels of v{own}" not in str(result.warnings))


def test_a_folder_inside_one_of_upright_boxes_is_refused(tmp_path, score):
    for labels in ("val/labelTxt_hbb/labelTxt", "Val_Task2_gt/valset"):
        with pytest.raises(GpuevalError, match="upright boxes"):
            score(root=data.write_labels(tmp_path / labels, OBJECTS, 3))
    assert not score(root=data.write_labels(tmp_path / "hbb_or_obb/val/labelTxt", OBJECTS, 3)).warnings


def test_classes_may_be_numbers(tmp_path):
    (tmp_path / "P0.txt").write_text(f"{SQUARE} 0\n{SQUARE} 1\n")
    outputs = data.as_dicts([(0, 0, 1, SQUARE.split())], 1)
    assert gpueval.score(outputs, "dota", root=tmp_path, categories=["0"]).metrics["mAP"] == 1


@pytest.mark.parametrize("empty_labels", [False, True])
def test_a_test_split_that_is_already_cut_is_merged_for_the_server(tmp_path, device, empty_labels):
    data.write_data_set(tmp_path, OBJECTS, [(160, 160)] * 3)
    for folder in ("images", "annfiles"):
        (tmp_path / "test" / folder).mkdir(parents=True)
    for image in (tmp_path / "val/images").iterdir():
        for left, top in ((0, 0), (0, 40), (40, 0), (40, 40)):
            name, pixels = f"{image.stem}__120__{left}___{top}", cv2.imread(str(image))
            cv2.imwrite(str(tmp_path / f"test/images/{name}.png"), pixels[top : top + 120, left : left + 120])
            if empty_labels:
                (tmp_path / f"test/annfiles/{name}.txt").touch()
    usual, model = {"root": tmp_path, "categories": NAMES, "device": device}, data.Planted(DETECTIONS, 3)
    result = gpueval.evaluate(model, "dota", split="test", save=tmp_path / "out", **usual)
    assert math.isnan(result.metrics["mAP"]) and result.details["detections_on_tiles"] > len(DETECTIONS)
    assert len(model.seen) == 12 and "server needs" not in str(result.warnings)
    with zipfile.ZipFile(tmp_path / "out/Task1.zip") as archive:
        archive.extractall(tmp_path / "sent")
    sent = gpueval.score(tmp_path / "sent", "dota", **usual)
    assert sent.metrics == gpueval.score(data.as_dicts(DETECTIONS, 3), "dota", **usual).metrics
    assert "detections_on_tiles" not in sent.details and sent.details["detections"] == len(DETECTIONS)
    assert gpueval.evaluate(model, "dota", split="test", limit=1, **usual).frames == 1 and len(model.seen) == 16


def test_a_test_split_with_labels_is_scored(tmp_path, score):
    expected = score()
    (tmp_path / "val").rename(tmp_path / "test")
    assert score(split="test").metrics == expected.metrics


def test_a_zip_that_lacks_images_is_told(tmp_path, monkeypatch):
    monkeypatch.setitem(OFFICIAL_FRAMES["1.0"], "test", 3)
    for count in (2, 3):
        data.write_images(tmp_path / "test/images", [(160, 160)] * count)
        model = data.Planted(DETECTIONS, 3)
        result = gpueval.evaluate(model, "dota", root=tmp_path, split="test", save=tmp_path / "out", tile=160)
        assert ("the server needs all 3" in str(result.warnings)) == (count == 2)


@pytest.mark.parametrize("file", ["val/labelTxt/P0001.txt", "results/Task1_ship.txt"])
def test_damaged_files_give_a_result_or_our_error(tmp_path, score, file):
    fuzz(tmp_path / file, score, rounds=40)
