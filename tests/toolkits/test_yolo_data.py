"""`yolo` reads a data set and the files of Ultralytics' own `val` as it does, and gives the numbers that it prints."""

import random
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import gpueval
from gpueval.cli.commands import main
from tests.photographs import NAMES
from tests.tasks.detection.yolo.data import write
from tests.toolkits.test_ultralytics import SIDE, trained, ultralytics  # noqa: F401  (fixtures)

pytestmark = pytest.mark.toolkit
METRICS = {"AP": "map", "AP50": "map50", "AP75": "map75", "precision": "mp", "recall": "mr"}


@pytest.fixture(scope="module")
def weights(trained, tmp_path_factory):  # noqa: F811
    """With small boxes, and scores from all of the range."""
    saved = torch.load(trained("yolo11n"), weights_only=False)
    head = saved["model"].model[-1]
    for boxes, classes, bias in zip(head.cv2, head.cv3, (-3, -4, -9), strict=True):
        boxes[-1].bias.data = -0.6 * torch.arange(16.0).repeat(4)
        classes[-1].weight.data *= 12
        classes[-1].bias.data.fill_(bias)
    torch.save(saved, path := tmp_path_factory.mktemp("weights") / "small boxes.pt")
    return path


@pytest.fixture(scope="module")
def validated(ultralytics, weights, photographs, tmp_path_factory):  # noqa: F811
    """The data set, the folder of a run of `val`, and its numbers.

    The objects are near some detections and away from the edges, since `val` clips boxes only after scoring them.
    One photograph is turned, one has polygons, one a repeated line, one no label file and one a corrupt one.
    """
    folder, rng, model = tmp_path_factory.mktemp("data"), random.Random(0), ultralytics.YOLO(weights)
    names = ["a/1.jpg", "b/1.png", "b/000042.jpg", "b/turned.jpg", "b/empty.jpg", "c/corrupt.jpg"]
    for name, pixels in zip(names, photographs.pictures(), strict=True):
        (path := folder / "valid" / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        exif = Image.Exif()
        exif[0x0112] = 6 if "turned" in name else 1
        Image.fromarray(pixels).save(path, exif=exif)
    root = write(folder / "data.yaml", f"train: ../valid/images\nval: ../valid/images\nnames: {NAMES}")
    gpueval.evaluate(model, "yolo", root=root, max_per_image=100, save=folder / "found", progress=False)
    for name in names:
        lines = []
        for label, *box, _ in np.loadtxt((folder / "found" / name.replace("/", "_")).with_suffix(".txt")).tolist():
            x, y, w, h = (own + rng.gauss(0, 0.07) * box[2 + n % 2] for n, own in enumerate(box))
            if rng.random() < 0.6 and max(abs(x - 0.5) + w, abs(y - 0.5) + h) < 0.45:
                diamond = [x - w / 2, y, x, y - h / 2, x + w / 2, y, x, y + h / 2]
                lines.append(" ".join(map(str, [label, *(diamond if "42" in name else [x, y, w, h])])))
        lines += lines[:1] + ["0 320 240 50 50"] * ("corrupt" in name)
        if "empty" not in name:
            write((folder / "valid" / "labels" / name).with_suffix(".txt"), "\n".join(lines))
    files = {"save_txt": True, "save_conf": True, "save_json": True, "project": tmp_path_factory.mktemp("runs")}
    box = ultralytics.YOLO(weights).val(data=root, batch=1, plots=False, verbose=False, device="cpu", **files).box
    theirs = {ours: getattr(box, own) for ours, own in METRICS.items()}
    assert 0.05 < theirs["AP"] < theirs["AP50"] < 0.9
    by_class = {f"AP/{NAMES[label]}": ap for label, ap in zip(box.ap_class_index, box.ap, strict=True)}
    return root, files["project"] / "val", theirs | by_class


def assert_near(result, theirs, tolerance):
    assert {name: result.metrics[name] for name in theirs} == pytest.approx(theirs, rel=0, abs=tolerance)
    assert result.frames == 5 and "corrupt.txt" in " ".join(result.warnings)


def test_evaluate_gives_the_numbers_of_val(ultralytics, weights, validated, tmp_path):  # noqa: F811
    root, _, theirs = validated
    options = {"root": root, "convention": "ultralytics"}
    result = gpueval.evaluate(ultralytics.YOLO(weights), "yolo", save=tmp_path, batch_size=1, progress=False, **options)
    assert_near(result, theirs, 1e-6)
    assert gpueval.score(tmp_path, "yolo", **options).metrics == result.metrics


@pytest.mark.parametrize("name", ["yolo11n", "rtdetr-l", "torchscript"])
def test_boxes_that_overhang_are_scored_whole_as_val_does(ultralytics, trained, photographs, tmp_path, name):  # noqa: F811
    path = ultralytics.YOLO(trained("yolo11n")).export(device="cpu") if name == "torchscript" else trained(name)
    (images := tmp_path / "images").mkdir()
    root = write(tmp_path / "data.yaml", f"train: images\nval: images\nnames: {NAMES}")
    for own in photographs.paths:
        shutil.copy(own, images)
    model, options = path if name == "torchscript" else ultralytics.YOLO(path), {"root": root, "progress": False}
    gpueval.evaluate(model, "yolo", save=tmp_path / "found", **options)
    for own in photographs.paths:  # the objects are the best detections, clipped
        rows = np.loadtxt(tmp_path / "found" / f"{own.stem}.txt")[:40, :5]
        write(
            tmp_path / "labels" / f"{own.stem}.txt",
            "\n".join(" ".join(map(str, row)) for row in rows if min(row[3:]) > 0.02),
        )
    theirs = ultralytics.YOLO(path).val(data=root, batch=1, plots=False, device="cpu", project=tmp_path).box.map
    ours = gpueval.evaluate(model, "yolo", convention="ultralytics", **options).metrics["AP"]
    clipped = gpueval.score(tmp_path / "found", "yolo", root=root, convention="ultralytics").metrics["AP"]
    assert ours == pytest.approx(theirs, abs=1e-6) and (clipped > theirs + 0.01 or name == "rtdetr-l")


@pytest.mark.parametrize("results", ["", "labels", "predictions.json"])
def test_the_files_of_val_give_its_numbers(validated, results):
    root, run, theirs = validated
    assert_near(gpueval.score(run / results, "yolo", root=root, convention="ultralytics"), theirs, 1e-4)  # rounded


def test_the_command_runs_a_file(weights, validated, capsys):
    root, _, theirs = validated
    assert main(["run", "yolo", f"--model=ultralytics:{weights}", f"--root={root}", "--convention=ultralytics"]) == 0
    assert f"{theirs['AP'] * 100:.1f}" in capsys.readouterr().out
