"""Files as other tools write them give the clean files' result, and damaged ones a plain message."""

import io
import json
import math
import random
import re
import shutil

import numpy as np
import pytest
from scipy.io import savemat

import gpueval
from gpueval import GpuevalError
from tests.scenes import make_scene
from tests.tasks.detection3d import data as kitti
from tests.tasks.detection3d import reference


def rewrite(folder, pattern, change):
    paths = list(folder.rglob(pattern))
    assert paths
    for path in paths:
        text = change(path.read_text())
        path.write_bytes(text if isinstance(text, bytes) else text.encode())


def with_fields(**lists):
    def change(text):
        content = json.loads(text)
        if isinstance(content, list):
            return json.dumps([own | lists["annotations"] for own in content])
        return json.dumps(
            content | {key: [own | lists[key] for own in content[key]] for key in lists if key in content}
        )

    return change


def declared(encoding):
    head = f'<?xml version="1.0" encoding="{encoding}"?><annotation><folder>倉庫</folder>'
    return lambda text: text.replace("<annotation>", head).encode(encoding)


ODD_IMAGE = {"width": "", "height": None, "file_name": math.nan, "license": math.nan}


@pytest.mark.parametrize(
    ("benchmark", "side", "pattern", "change"),
    [
        *(("voc07", "data", "*.xml", declared(name)) for name in ("GBK", "Shift_JIS", "Big5", "UTF-16")),
        ("voc07", "data", "*.xml", lambda text: text.replace("difficult>", "Difficult>").replace("xmin>", "XMin>")),
        ("voc07", "data", "test.txt", lambda text: text.replace("\n", ".jpg\n")),
        ("voc07", "data", "test.txt", lambda text: re.sub(r"(\d+)", r"data\\JPEGImages\\\1.JPG", text)),
        ("voc07", "saved", "comp4*", lambda text: re.sub(r"(?m)^(\d+)", r"\1.jpg", text)),
        ("coco", "data", "*.json", with_fields(images=ODD_IMAGE, annotations={"depth": math.inf})),
        ("coco", "saved", "bbox*", with_fields(annotations={"depth": math.nan})),
        ("coco-keypoints", "saved", "keypoints*", with_fields(annotations={"depth": math.nan})),
        ("coco-segm", "saved", "segm*", with_fields(annotations={"depth": math.nan})),
        ("posetrack18", "saved", "0*.json", with_fields(annotations={"score": math.nan, "bbox": [math.nan, None] * 2})),
        ("posetrack21", "data", "0*.json", with_fields(images={"nframes": math.nan})),
        ("kitti", "saved", "0*.txt", lambda text: text.replace(" -1 -1 ", " nan None ")),
        ("kitti", "data", "val.txt", lambda text: re.sub(r"(\d+)", r"\1.png", text)),
        ("otb100", "saved", "[A-Z]*[a-z][a-z][lrtg].txt", lambda text: text.replace(",", ";")),
        ("otb100", "saved", "Bolt.txt", lambda text: text.replace(",", ";").replace(".", ",")),
        ("vot2018", "data", "groundtruth.txt", lambda text: text.replace(",", "; ")),
    ],
)
def test_other_spellings_give_the_same_result(benchmark, side, pattern, change, tmp_path):
    scene = make_scene(benchmark, tmp_path / "data")
    expected = scene.evaluate(save=tmp_path / "saved").metrics
    rewrite(tmp_path / side, pattern, change)
    np.testing.assert_equal(scene.score(tmp_path / "saved").metrics, expected)


@pytest.mark.parametrize(
    ("benchmark", "below"), [("voc07", "test"), ("voc12", "valid"), ("voc07", "valid"), ("voc12", "")]
)
def test_voc_with_each_xml_beside_its_photograph(benchmark, below, tmp_path):
    scene = make_scene(benchmark, tmp_path / "devkit")
    expected, scene.root = scene.evaluate().metrics, tmp_path / "export"
    for name in ("Annotations", "JPEGImages"):
        shutil.copytree(tmp_path / "devkit" / name, scene.root / below, dirs_exist_ok=True)
    result = scene.evaluate(save=tmp_path / "saved")
    assert result.metrics == expected == scene.score(tmp_path / "saved").metrics and result.split == (below or "export")
    with pytest.raises(GpuevalError, match="no split 'train'"):
        scene.evaluate(split="train")


def test_an_export_keeps_files_with_other_endings_and_names_images_without_xml(tmp_path):
    scene = make_scene("voc07", tmp_path / "devkit")
    expected, scene.root = scene.evaluate().metrics, tmp_path / "export"
    for name in ("Annotations", "JPEGImages"):
        shutil.copytree(tmp_path / "devkit" / name, scene.root, dirs_exist_ok=True)
    (scene.root / "000001.xml").rename(scene.root / "000001.XML")
    shutil.copy((scene.root / "000002.jpg").rename(scene.root / "000002.webp"), scene.root / "sky.jpg")
    result = scene.evaluate()
    assert result.metrics == expected and "1 image without an XML file, such as sky" in " ".join(result.warnings)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("result.json", '{"format_version": "2.0"}'),
        ("report.json", '{"sections": []}'),
        ("report.html", "<h1>gpueval against pycocotools</h1>"),
    ],
)
def test_a_users_file_that_resembles_a_results_survives(name, content, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(GpuevalError, match="gpueval did not write"):
        make_scene("voc07", tmp_path / "data").evaluate(save=tmp_path)
    assert (tmp_path / name).read_text() == content


def test_a_limit_does_not_replace_a_run_of_chosen_sequences(tmp_path):
    scene, options = make_scene("otb100", tmp_path / "data"), {"sequences": ["Bolt", "Deer"], "save": tmp_path / "out"}
    scene.evaluate(**options)
    with pytest.raises(GpuevalError, match="a subset chosen by limit"):
        scene.evaluate(**options, limit=1)


def test_own_classes_that_include_one_of_vocs_point_to_categories(tmp_path):
    scene = make_scene("voc07", tmp_path / "data")
    scene.evaluate(save=tmp_path / "saved")
    with pytest.raises(GpuevalError, match=r"aeroplane.*also have traffic light.*categories="):
        scene.score(tmp_path / "saved", categories=None)


def test_kitti_with_named_frames_a_type_of_two_words_and_trucks(tmp_path):
    street = kitti.street_scene()
    expected = reference.metrics(street, ["Car"])
    root, results = kitti.write_data_set(tmp_path / "data", street), tmp_path / "results"
    kitti.write_objects(results, [found for _, found in street])
    for path in [*results.iterdir(), *(root / "training" / "label_2").iterdir()]:
        text = path.read_text().replace("Car", "Truck").replace("Cyclist", "traffic cone")
        path.rename(path.with_stem(f"dock_{path.stem}")).write_text(text)
    result = gpueval.score(results, "kitti", root=root, split="trainval", categories=["Truck"])
    assert result.metrics == pytest.approx({name.replace("Car", "Truck"): own for name, own in expected.items()})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda cloud: cloud[:0], "is empty"),
        (lambda cloud: np.vstack([cloud, [10, 0, 0, np.nan]]), "holds NaN or infinity in 1 of 5 points"),
        (lambda cloud: cloud[:, [1, 2, 0, 3]], "is not in the lidar's frame"),
        (lambda cloud: cloud[:, [1, 0, 2, 3]] * [0, 1, 1, 1], "is not in the lidar's frame: the camera sees"),
        (lambda cloud: cloud * [100, 100, 100, 1], "is not in the lidar's frame"),
        (lambda cloud: cloud.T.ravel()[::-1][[0, 1, 2, 14]], "does not look like rows of four"),
    ],
)
def test_a_faulty_point_cloud_is_named(change, cause, tmp_path):
    scene, path = make_scene("kitti", tmp_path), tmp_path / "training" / "velodyne" / "000002.bin"

    def model(points):
        assert not any(cloud.isnan().any() for cloud in points)
        return [scene.nothing["000000"]] * len(points)

    scene.model = model
    assert "point cloud" not in " ".join(scene.evaluate().warnings)
    change(np.fromfile(path, np.float32).reshape(-1, 4)).astype(np.float32).tofile(path)
    assert f"000002.bin {cause}" in " ".join(scene.evaluate(num_workers=1).warnings)


def test_a_mat_file_that_crashes_scipy_is_an_error(tmp_path):
    scene = make_scene("otb100", tmp_path / "data")
    savemat(clean := io.BytesIO(), {"results": np.array([{"res": np.ones((9, 4)), "type": "rect"}], object)})
    data, rng, path, faults = clean.getvalue(), random.Random(0), tmp_path / "Bolt_one.mat", []
    # The tag of the boxes' numbers, with types that MATLAB lacks. SciPy looks them up past the end of a table.
    tag = data.index(np.array([9, 9 * 4 * 8], "<u4").tobytes())
    for kind in (8, rng.randrange(50, 250)):
        path.write_bytes(data[:tag] + bytes([kind]) + data[tag + 1 :])
        with pytest.raises(GpuevalError, match=r"one\.mat is not a readable MATLAB file") as caught:
            scene.score(tmp_path, sequences=["Bolt"])
        faults.append(str(caught.value))
    assert any("crashed" in text for text in faults)
