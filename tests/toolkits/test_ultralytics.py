"""Ultralytics' models give the detections of its own `val`, and so do their raw heads."""

import copy
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
import yaml

import gpueval
from gpueval.cli.commands import main
from gpueval.tasks.labels import LabelMap
from tests.photographs import NAMES, assert_same

pytestmark = pytest.mark.toolkit
SIDE = 160


@pytest.fixture(scope="module")
def ultralytics(package, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("YOLO_OFFLINE", "true")
        patch.setenv("YOLO_AUTOINSTALL", "false")
        patch.setenv("YOLO_CONFIG_DIR", str(tmp_path_factory.mktemp("settings")))
        module = package("ultralytics")
        patch.setattr("ultralytics.data.utils.check_font", lambda *_: None)  # a download
        patch.setattr("ultralytics.models.yolo.segment.val.check_requirements", lambda *_: None)
        yield module


@pytest.fixture(scope="module")
def trained(ultralytics, photographs, tmp_path_factory):
    """`trained("yolo11n")` is a file as training leaves it, with seeded weights whose outputs depend on the image."""
    folder = tmp_path_factory.mktemp("weights")

    def file(name):
        if not (path := folder / f"{name}.pt").exists():
            torch.manual_seed(0)
            family = (ultralytics.RTDETR if "detr" in name else ultralytics.YOLO)(f"{name}.yaml")
            network = type(family.model)(f"{name}.yaml", nc=len(NAMES), verbose=False)
            for layer in network.modules():
                if isinstance(layer, torch.nn.BatchNorm2d):
                    layer.momentum = 1
                    torch.nn.init.constant_(layer.weight, 0.3)
            with torch.no_grad():
                pixels = [torch.from_numpy(own[:320:2, :320:2]) for own in photographs.pictures()]
                network.train()(torch.stack(pixels).permute(0, 3, 1, 2) / 255)
            network.names, network.task = dict(enumerate(NAMES)), family.task
            torch.save({"model": network.eval(), "train_args": {"imgsz": SIDE, "task": family.task}}, path)
        return path

    return file


def validated(model, photographs, tmp_path, channels=3, **settings):
    """The results that `val` writes."""
    (tmp_path / "images").symlink_to(photographs.folder / "images")
    (tmp_path / "labels").mkdir()
    shapes = {
        "detect": "0.5 0.5 0.2 0.2",
        "segment": "0.1 0.1 0.9 0.1 0.9 0.9",
        "obb": "0.1 0.1 0.9 0.1 0.9 0.9 0.1 0.9",
        "pose": "0.5 0.5 0.2 0.2" + " .5 .5 2" * 17,
    }
    for path in photographs.paths:
        (tmp_path / "labels" / f"{path.stem}.txt").write_text(f"0 {shapes[model.task]}\n")
    (tmp_path / "list.txt").write_text("".join(f"./images/{path.name}\n" for path in photographs.paths))
    data = {"path": str(tmp_path), "train": "list.txt", "val": "list.txt", "names": NAMES, "kpt_shape": [17, 3]}
    (tmp_path / "data.yaml").write_text(json.dumps(data | {"channels": channels}))
    own = {"batch": 1, "save_json": True, "plots": False, "verbose": False, "project": tmp_path, "device": "cpu"}
    model.val(data=tmp_path / "data.yaml", **own, **settings)
    return json.loads((tmp_path / "val" / "predictions.json").read_text())


@pytest.mark.parametrize(
    ("name", "benchmark", "key"),
    [
        ("yolo11n", "coco", "bbox"),
        ("yolo26n", "coco", "bbox"),
        ("yolov10n", "coco", "bbox"),
        ("rtdetr-l", "coco", "bbox"),
        ("yolo11n-seg", "coco-segm", "segmentation"),
        ("yolo11n-seg", "coco", "bbox"),
        ("yolo11n-pose", "coco-keypoints", "keypoints"),
        ("yolo11n-pose", "coco", "bbox"),
    ],
)
def test_the_detections_are_those_of_val(ultralytics, trained, photographs, tmp_path, name, benchmark, key):
    most = 30 if "seg" in name else None
    theirs = validated(ultralytics.YOLO(trained(name)), photographs, tmp_path, max_det=most or 300)
    for batch_size in (1, 4):
        model = ultralytics.YOLO(trained(name))
        assert_same(photographs.detections(model, benchmark, batch_size=batch_size, max_per_image=most), theirs, key)


@pytest.mark.parametrize(("name", "other"), [("yolo11n-seg", "coco-segm"), ("yolo11n-pose", "coco-keypoints")])
def test_one_run_gives_both_results(ultralytics, trained, photographs, tmp_path, name, other):
    model = ultralytics.YOLO(trained(name))
    photographs.evaluate(model, ["coco", other], max_per_image=30, save=tmp_path)
    for benchmark in ("coco", other):
        (path,) = (tmp_path / benchmark).glob("*_results.json")
        assert json.loads(path.read_text()) == photographs.detections(model, benchmark, max_per_image=30)


def test_weights_in_half_precision_run_as_in_val(ultralytics, trained, photographs, tmp_path):
    theirs = validated(ultralytics.YOLO(trained("yolo11n")).half(), photographs, tmp_path)
    assert_same(photographs.detections(ultralytics.YOLO(trained("yolo11n")).half()), theirs)


def test_a_model_of_one_channel(ultralytics, trained, photographs, tmp_path):
    grey = replace(photographs, folder=shutil.copytree(photographs.folder, tmp_path / "grey"))
    for path in (grey.folder / "images").iterdir():
        cv2.imwrite(str(path), cv2.imread(str(path), cv2.IMREAD_GRAYSCALE))
    saved = torch.load(trained("yolo11n"), weights_only=False)
    first, saved["model"].yaml["channels"] = saved["model"].model[0].conv, 1
    first.weight.data, first.in_channels = first.weight.data.sum(1, keepdim=True), 1
    torch.save(saved, path := tmp_path / "grey.pt")
    theirs = validated(ultralytics.YOLO(path), grey, tmp_path, channels=1)
    assert_same(grey.detections(ultralytics.YOLO(path)), theirs)


def test_its_names_for_lvis_find_their_classes(ultralytics, cases):
    names = yaml.safe_load(Path(ultralytics.__file__).with_name("cfg").joinpath("datasets/lvis.yaml").read_text())
    categories = json.loads((cases("more/lvis") / "lvis-val100/lvis_v0.5_val.json").read_text())["categories"]
    found = [own for own in LabelMap(names["names"], [own["name"] for own in categories]).targets if own >= 0]
    assert len(set(found)) == len(found) > 1100  # of v1's 1,203, which v0.5 mostly has too


def as_dota(photographs, folder):
    shutil.copytree(photographs.folder / "images", folder / "images")
    (folder / "labelTxt").mkdir()
    for path in photographs.paths:
        (folder / "labelTxt" / f"{path.stem}.txt").write_text(f"0 0 90 0 90 90 0 90 {NAMES[0]} 0")
    return {"root": folder, "categories": NAMES, "progress": False, "device": "cpu"}


def oriented_rows(folder, image):
    """Of class, score and corners."""
    files = [(folder / f"Task1_{name}.txt").read_text().splitlines() for name in NAMES]
    lines = ((label, *line.split()) for label, file in enumerate(files) for line in file)
    return np.array([[label, *map(float, numbers)] for label, name, *numbers in lines if name == image])


@pytest.mark.parametrize("name", ["yolo11n-obb", "yolo26n-obb"])
def test_the_oriented_boxes_are_those_of_val(ultralytics, trained, photographs, tmp_path, name):
    theirs = validated(ultralytics.YOLO(trained(name)), photographs, tmp_path, conf=0.001)  # seeded scores are low
    usual = as_dota(photographs, tmp_path / "dota") | {"score_threshold": 0.001}
    gpueval.evaluate(ultralytics.YOLO(trained(name)), "dota", tile=0, save=tmp_path / "ours", **usual)
    for path in photographs.paths:
        own = (one for one in theirs if one["file_name"] == path.name)
        expected = np.array([[one["category_id"] - 1, one["score"], *one["poly"]] for one in own])
        found = oriented_rows(tmp_path / "ours", path.stem)
        assert len(found) == len(expected) > 0
        for rows in (found, expected):  # the same corners, from another first one
            rows[:, 2:] = np.sort(rows[:, 2:].reshape(-1, 4, 2), 1).reshape(-1, 8)
        assert (np.abs(expected[:, None] - found) / ([1e-9, 1e-4] + [0.01] * 8)).max(2).min(1).max() < 1


def test_an_oriented_model_runs_on_tiles_as_on_their_files(ultralytics, trained, photographs, tmp_path):
    model, usual = ultralytics.YOLO(trained("yolo11n-obb")), as_dota(photographs, tmp_path / "whole") | {"limit": 1}
    first, usual["score_threshold"] = min(photographs.paths), 0.001
    cv2.imwrite(str(tmp_path / "whole/images" / first.name), cv2.imread(str(first))[:SIDE, : SIDE + 100])
    pixels, images = cv2.imread(str(tmp_path / "whole/images" / first.name)), tmp_path / "cut/test/images"
    images.mkdir(parents=True)
    for left in (0, 100):
        cv2.imwrite(str(images / f"{first.stem}__1__{left}___0.png"), pixels[:, left : left + SIDE])
    of_tiles = usual | {"root": images.parent, "limit": None, "merge_threshold": 0.7}
    cut = gpueval.evaluate(model, "dota", **of_tiles, save=tmp_path / "tiles")
    from_files = gpueval.score(tmp_path / "tiles", "dota", root=usual["root"], categories=NAMES, limit=1)
    streamed = gpueval.evaluate(model, "dota", tile=SIDE, merge_threshold=0.7, **usual)
    assert cut.details["detections_on_tiles"] > streamed.details["detections"] > 20
    ours, theirs = (own._evidence.predicted["detections"]["box"].sort(0).values for own in (streamed, from_files))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0.01)
    theirs = ultralytics.models.yolo.obb.OBBValidator(save_dir=tmp_path, args={"task": "obb"}).args.conf
    assert gpueval.evaluate(model, "dota", **usual | {"score_threshold": None}).details["score_threshold"] == theirs
    with pytest.raises(gpueval.GpuevalError, match="gives no oriented boxes"):
        gpueval.evaluate(ultralytics.YOLO(trained("yolo11n")), "dota", **usual)


def test_the_seeded_weights_show_a_wrong_input(ultralytics, trained, photographs, tmp_path, monkeypatch):
    theirs = validated(ultralytics.YOLO(trained("yolo11n")), photographs, tmp_path)
    monkeypatch.setattr("cv2.cvtColor", lambda image, _: image)  # leaves it in BGR
    with pytest.raises(AssertionError):
        assert_same(photographs.detections(ultralytics.YOLO(trained("yolo11n"))), theirs)


def test_a_2d_detector_runs_on_kitti(ultralytics, trained, cases):
    root = cases("kitti") / "kitti-frames/data"
    result = gpueval.evaluate(ultralytics.YOLO(trained("yolo11n")), "kitti", root=root, progress=False)
    assert result.details["adapter"] == "ultralytics" and result.details["dropped_classes"] == NAMES[1:]


def test_other_settings_are_vals_too(ultralytics, trained, photographs, tmp_path):
    model = ultralytics.YOLO(trained("yolo11n"))
    theirs = validated(copy.deepcopy(model), photographs, tmp_path, imgsz=224, conf=0.0012, iou=0.5)
    settings = {"image_size": 224, "score_threshold": 0.0012, "nms_threshold": 0.5}
    assert_same(photographs.detections(model.model, **settings), theirs)


def test_the_model_is_left_as_it_was(ultralytics, trained, photographs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = ultralytics.YOLO(trained("yolo11n"))
    model.model.train()
    before = copy.deepcopy(model.state_dict())
    details = photographs.evaluate(model).details
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model.model.training and "training" not in vars(model) and not list(tmp_path.iterdir())
    assert [details[key] for key in ("adapter", "image_size", "score_threshold")] == ["ultralytics", SIDE, 0.001]


def test_mistakes_are_named(ultralytics, trained, photographs):
    model = ultralytics.YOLO(trained("yolo11n"))
    with pytest.raises(gpueval.GpuevalError, match="gives no masks"):
        photographs.evaluate(model, "coco-segm")
    with pytest.raises(gpueval.GpuevalError, match="Ultralytics cannot load"):
        gpueval.load_model(f"ultralytics:{photographs.folder / 'truth.json'}.pt")
    with pytest.raises(gpueval.GpuevalError, match="ultralytics:FILE"):
        gpueval.load_model(trained("yolo11n"))
    next(model.parameters()).data[0] = torch.nan
    with pytest.raises(gpueval.GpuevalError, match="NaN"):
        photographs.evaluate(model)


def test_the_command_runs_a_file(ultralytics, trained, photographs, tmp_path):
    places = [f"--root={photographs.folder / 'truth.json'}", f"--images={photographs.folder / 'images'}"]
    assert main(["run", "coco", f"--model=ultralytics:{trained('yolo11n')}", *places, f"--save={tmp_path}"]) == 0
    saved = json.loads((tmp_path / "bbox_results.json").read_text())
    assert_same(saved, photographs.detections(ultralytics.YOLO(trained("yolo11n"))))


@pytest.mark.parametrize(
    ("name", "form", "settings"),
    [
        ("yolo11n", "onnx", {"simplify": False}),
        ("yolo11n", "torchscript", {}),
        ("yolo26n", "torchscript", {"nms": False}),
    ],
)
def test_an_exported_file_runs_with_and_without_the_toolkit(
    ultralytics, trained, photographs, tmp_path, name, form, settings
):
    path = ultralytics.YOLO(trained(name)).export(format=form, device="cpu", **settings)
    theirs = validated(ultralytics.YOLO(path), photographs, tmp_path)
    for batch_size in (1, 4):
        assert_same(photographs.detections(path, batch_size=batch_size), theirs)
        assert_same(photographs.detections(ultralytics.YOLO(path), batch_size=batch_size), theirs)


def test_the_toolkits_are_imported_only_for_their_models(ultralytics, tmp_path):
    kits = {"ultralytics", "transformers", "onnxruntime", "mmengine", "mmpose", "mmdet3d"}
    script = f"import sys, gpueval.cli as c; c.main(['demo', '--save', 'out']); assert not {kits} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True)
