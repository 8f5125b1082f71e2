import hashlib
import json
import shutil
import tarfile
import urllib.request

import numpy as np
import pytest

import gpueval
from gpueval import GpuevalError
from tests.tasks.detection.voc import data, reference

CATS = "comp4_det_test_cat.txt"


@pytest.mark.parametrize(
    "pattern",
    ["comp3_det_test_{}.txt", "comp4-2714_det_test_{}.txt", "det_test_{}.txt", "det_{}.txt", "{}.txt", "{}.TXT"],
)
@pytest.mark.parametrize("below", ["", "results/VOC2007/Main"])
def test_every_naming_of_class_files(scene, tmp_path, pattern, below):
    data.write_results(tmp_path / "other" / below, scene.detections, pattern)
    assert scene.score(tmp_path / "other").metrics["mAP"] == scene.expected


def test_two_sets_of_files_are_an_error_that_a_pattern_settles(scene):
    data.write_results(scene.results, [], "comp3_det_test_{}.txt")
    with pytest.raises(GpuevalError, match="several result files for cat"):
        scene.score()
    assert scene.score(scene.results / "comp4_det_test_{}.txt").metrics["mAP"] == scene.expected


def test_the_named_folder_wins_and_stale_files_do_not(scene):
    data.write_results(scene.results / "results", [])
    data.write_results(scene.results, [], "comp4_det_val_{}.txt")
    assert scene.score().metrics["mAP"] == scene.expected
    data.write_results(scene.results, [], "{}.txt")
    with pytest.raises(GpuevalError, match="several result files"):
        scene.score()


def test_frames_with_neither_objects_nor_detections_get_no_warning(scene):
    data.write_data_set(scene.root, scene.objects, 20)
    assert scene.score().warnings == []


def test_one_file_for_each_image(scene, tmp_path):
    for frame in range(scene.frames):
        rows = [(data.NAMES[label].title(), score, *box) for f, label, score, box in scene.detections if f == frame]
        (tmp_path / f"{data.frame_id(frame)}.txt").write_text("\n".join(" ".join(map(str, row)) for row in rows))
    shutil.rmtree(scene.results)
    assert scene.score(tmp_path).metrics["mAP"] == scene.expected


def test_predictions_in_memory(scene):
    all_boxes = [[[] for _ in range(scene.frames)] for _ in range(4)]
    for frame, label, score, box in scene.detections:
        all_boxes[label + 1][frame] = np.array([*all_boxes[label + 1][frame], [*np.subtract(box, 1), score]])
    by_id = {data.frame_id(frame): output for frame, output in reversed(list(enumerate(scene.dicts())))}
    for predictions in (all_boxes, scene.dicts(), by_id):
        assert scene.score(predictions).metrics["mAP"] == scene.expected


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text,
        lambda text: "\n" + text.replace("\n", " \n\n"),
        lambda text: text.replace(">cat<", "> Cat <").replace("<difficult>0</difficult>", "").rstrip(),
        lambda text: text if "<" in text else text.replace(" ", "\t"),
        lambda text: text.replace("<name>", "<part><name>dog</name><bndbox><xmin>0</xmin></bndbox></part><name>"),
        lambda text: text.replace("</annotation>", "<!-- <object><name>cat</name></object> --></annotation>"),
    ],
    ids=["crlf", "bom", "blank lines", "case", "tabs", "parts", "comment"],
)
def test_files_as_people_save_them(scene, tmp_path, resave):
    for path in [*tmp_path.rglob("*.txt"), *tmp_path.rglob("*.xml")]:
        path.write_bytes(resave(path.read_text()).encode())
    assert scene.score().metrics["mAP"] == scene.expected


def test_the_root_at_every_level_and_from_the_environment(scene, monkeypatch):
    monkeypatch.setenv("GPUEVAL_DATA", str(scene.root.parents[1]))
    for root in (scene.root, scene.root.parent, str(scene.root.parents[1]), None):
        assert scene.score(root=root).metrics["mAP"] == scene.expected
    with pytest.raises(GpuevalError, match=r"Tried: .*results"):
        scene.score(root=scene.results)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("000001 nan 1 1 5 5", "line 2: score is nan"),
        ("000001 0.5 1 inf 5 5", "line 2: ymin is inf"),
        ("1 0.5 1 1 5 5", "line 2: image id '1' is not in the image list"),
        ("000001 0.5 1 1 5", "line 2: expected 'id score xmin ymin xmax ymax'"),
        ("000001 0,5 1 1 5 5", "line 2: expected .* decimal points"),
    ],
)
def test_a_bad_line_is_named(scene, line, message):
    (scene.results / CATS).write_text(f"000001 0.5 1 1 5 5\n{line}\n")
    with pytest.raises(GpuevalError, match=f"{CATS}, {message}"):
        scene.score()


def test_an_empty_class_file_scores_zero_and_a_missing_one_is_an_error(scene):
    (scene.results / CATS).write_text("")
    assert scene.score().metrics["AP/cat"] == 0
    (scene.results / CATS).unlink()
    with pytest.raises(GpuevalError, match="no result file for cat"):
        scene.score()


def test_no_detections_at_all(scene):
    result = scene.score(data.write_results(scene.results, []))
    assert set(result.metrics.values()) == {0} and "no detections" in result.warnings[0]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:-30], "not valid XML"),
        (lambda text: "", "not valid XML"),
        (lambda text: text.replace("xmin>", "left>"), "object 1: <bndbox> needs a number"),
        (lambda text: text.replace("<difficult>", "<difficult>x"), "object 1: <difficult> must be 0 or 1"),
    ],
)
def test_a_damaged_annotation_is_named(scene, damage, message):
    path = scene.root / "Annotations" / f"{data.frame_id(scene.objects[-1][0])}.xml"
    path.write_text(damage(path.read_text()))
    with pytest.raises(GpuevalError, match=f"{path.name}.*{message}"):
        scene.score()


def test_a_subset_is_scored_and_marked(scene):
    result = scene.score(limit=3)
    assert result.frames == 3 and not result.comparable and "3 of 7 frames" in result.warnings[0]
    assert result.metrics == scene.evaluate(limit=3).metrics != scene.score().metrics


def test_download_goes_through_torchvision_once(scene, tmp_path, monkeypatch):
    from torchvision.datasets import voc

    archive = tmp_path / "voc.tar"
    with tarfile.open(archive, "w") as tar:
        tar.add(scene.root, "VOCdevkit/VOC2007")
    source = {"url": archive.as_uri(), "filename": "voc.tar", "md5": hashlib.md5(archive.read_bytes()).hexdigest()}
    monkeypatch.setitem(voc.DATASET_YEAR_DICT, "2007-test", voc.DATASET_YEAR_DICT["2007-test"] | source)
    monkeypatch.setattr("torchvision.datasets.utils._get_redirect_url", lambda url, **_: url)
    monkeypatch.setattr("torchvision.datasets.utils._urlretrieve", urllib.request.urlretrieve)  # takes file URLs
    assert scene.score(root=tmp_path / "fresh", download=True).metrics["mAP"] == scene.expected
    archive.unlink()
    (tmp_path / "fresh" / "voc.tar").unlink()
    assert scene.score(root=tmp_path / "fresh", download=True).metrics["mAP"] == scene.expected
    with pytest.raises(GpuevalError, match="Cannot download"):
        scene.score(root=tmp_path / "later", download=True)


def test_voc_eval_has_the_signature_and_rules_of_py_faster_rcnn(scene):
    paths = (scene.results / "comp4_det_test_{:s}.txt", scene.root / "Annotations/{:s}.xml")
    listed = scene.root / "ImageSets/Main/test.txt"
    own = ([(frame, *rest) for frame, label, *rest in rows if label == 1] for rows in (scene.detections, scene.objects))
    curve = reference.class_curve(*own, "py-faster-rcnn", 0.25)
    for eleven_point in (True, False):
        *got, ap = gpueval.compat.voc_eval(*map(str, paths), listed, "dog", "cache", 0.25, use_07_metric=eleven_point)
        np.testing.assert_array_equal(got, curve)
        assert ap == pytest.approx(reference.average_precision(*curve, eleven_point), abs=1e-14)


def test_conformance_cases(cases, target):
    for path in sorted(cases("voc").glob("*/case.json" if target != ("cpu", "triton") else "*edge/case.json")):
        case = json.loads(path.read_text())
        settings = case["options"] | target._asdict() | {"root": path.parent / case["root"]}
        metrics = gpueval.score(path.parent / case["results"], case["benchmark"], **settings).metrics
        assert {name: metrics[name] for name in case["expected"]} == pytest.approx(
            case["expected"], abs=case["tolerance"]
        )
