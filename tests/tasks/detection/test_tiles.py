"""Running a model on tiles, under DOTA's, VOC's and COCO's rules."""

import math
import zipfile
from unittest import mock

import cv2
import numpy as np
import pytest
import torch

import gpueval
from gpueval import GpuevalError
from gpueval.datasets.images import read_image_shape
from gpueval.ops.polygons import upright_bounds
from gpueval.tasks.detection.tiles import Tiling
from tests.scenes import make_scene
from tests.tasks.detection.dota import data
from tests.tasks.detection.dota.data import NAMES, TILES

SIZES = [(200, 250), (80, 85), (96, 210), (160, 120)]
OBJECTS, DETECTIONS = data.planted(0, SIZES)


@pytest.fixture
def root(tmp_path):
    return data.write_data_set(tmp_path / "data", OBJECTS, SIZES)


def evaluate(root, model=None, **options):
    model, usual = model or data.Planted(DETECTIONS, 4), {"root": root, "categories": NAMES, "progress": False}
    return gpueval.evaluate(model, "dota", **usual | options)


@pytest.mark.parametrize(
    ("length", "starts"),
    [(300, [0]), (1024, [0]), (1025, [0, 1]), (1848, [0, 824]), (1849, [0, 824, 825]), (3000, [0, 824, 1648, 1976])],
)
def test_tiles_start_where_the_devkits_do(length, starts):
    assert Tiling(1024, 200, 0.1).starts(length) == starts


@pytest.mark.parametrize(("batch_size", "workers"), [(1, 0), (5, 1), (64, 0)])
def test_planted_boxes_score_the_same_tiled_and_whole(root, device, batch_size, workers):
    whole, model = evaluate(root, tile=0), data.Planted(DETECTIONS, 4)
    tiled = evaluate(root, model, device=device, batch_size=batch_size, num_workers=workers, **TILES)
    assert tiled.metrics == whole.metrics and whole.metrics["mAP"] > 0.3 and not tiled.warnings
    assert tiled.details["detections_on_tiles"] > tiled.details["detections"] == len(DETECTIONS)
    assert len(set(model.seen)) == len(model.seen) == tiled.details["tiles"] == 3 * 4 + 1 + 4 + 3 * 2
    assert {own[3:] for own in model.seen} == {(96, 96)}


def test_by_default_a_small_image_is_padded_to_1024(root):
    shown = []
    nothing = {"boxes": [], "scores": [], "labels": []}
    result = evaluate(root, lambda images: shown.extend(images) or [nothing] * len(images), limit=1)
    ((image),) = shown
    assert image.shape == (3, 1024, 1024) and image[2, :200, :250].all() and image[2].count_nonzero() == 200 * 250
    assert result.details["tile_overlap"] == 200


def as_ssd(model):
    """Detect's [images, classes, 200, 5], of which most rows are padding."""

    def detect(images):
        rows = torch.zeros(len(images), 4, 200, 5, device=images[0].device)
        for own, image, one in zip(rows, images, model(images), strict=True):
            boxes = one["boxes"] / one["boxes"].new_tensor(image.shape[:0:-1] * 2)
            own[one["labels"], torch.arange(len(boxes))] = torch.cat([one["scores"][:, None], boxes], 1).float()
        return rows

    return detect


@pytest.mark.parametrize(("protocol", "wrap"), [("voc07", as_ssd), ("coco", lambda model: model)])
def test_upright_boxes_score_the_same_tiled_and_whole(root, monkeypatch, target, protocol, wrap):
    def upright(rows):
        return [(*row[:3], upright_bounds(torch.tensor(row[3])[None])[0].tolist()) for row in rows]

    def read(root, split):
        for frame, one in enumerate(data.as_dicts(upright(OBJECTS), 4)):
            image, labels = root / "val/images" / f"P000{frame}.png", [NAMES[own - 1] for own in one["labels"]]
            yield {"image_id": frame, "image": image, "boxes": one["boxes"], "labels": labels}

    monkeypatch.setattr("gpueval.catalog._BENCHMARKS", dict(gpueval.catalog._BENCHMARKS))
    gpueval.register("large", read, protocol=protocol)
    model = wrap(data.Planted(upright(data.with_corners(DETECTIONS)), 4))
    whole, tiled = (
        gpueval.evaluate(model, "large", root=root, classes=[None, *NAMES], progress=False, **target._asdict(), **own)
        for own in ({}, TILES)
    )
    np.testing.assert_equal(tiled.metrics, whole.metrics)
    assert next(iter(whole.metrics.values())) > 0.2 and tiled.details["detections_on_tiles"] > len(DETECTIONS)


def test_a_run_killed_inside_an_image_resumes_with_that_image(root, tmp_path, monkeypatch):
    monkeypatch.setattr("gpueval.engine.journal.Journal.is_due", lambda self: True)
    model, real = data.Planted(DETECTIONS, 4), data.Planted._find

    def find(self, image):
        if len(self.seen) == 15:
            raise KeyboardInterrupt
        return real(self, image)

    with mock.patch.object(data.Planted, "_find", find), pytest.raises(KeyboardInterrupt):
        evaluate(root, model, batch_size=5, save=tmp_path / "saved", **TILES)
    resumed = evaluate(root, batch_size=5, save=tmp_path / "saved", resume=True, **TILES)
    straight = evaluate(root, **TILES)
    assert resumed.metrics == straight.metrics
    assert resumed.details["detections_on_tiles"] == straight.details["detections_on_tiles"]


def test_the_test_split_writes_a_flat_zip_of_merged_results(root, tmp_path):
    expected = evaluate(root, **TILES)
    data.write_images(root / "test" / "images", SIZES)
    result = evaluate(root, split="test", save=tmp_path / "test", **TILES)
    assert math.isnan(result.metrics["mAP"]) and "files to submit" in repr(result)
    with zipfile.ZipFile(tmp_path / "test" / "Task1.zip") as archive:
        assert archive.namelist() == [f"Task1_{name}.txt" for name in NAMES]
        archive.extractall(tmp_path / "sent")
    sent = gpueval.score(tmp_path / "sent", "dota", root=root, categories=NAMES)
    assert sent.metrics == expected.metrics and "detections_on_tiles" not in sent.details

    degrees = data.Planted([(*row[:3], row[3] * [1, 1, 1, 1, 57]) for row in DETECTIONS], 4)
    assert "look like degrees" in evaluate(root, degrees, split="test", **TILES).warnings[0]


def test_mistakes_are_named(root, tmp_path):
    with pytest.raises(GpuevalError, match=r"Frame P0000, tile at 0, 0: boxes have the shape \[1, 4\]"):
        evaluate(root, lambda images: [{"boxes": [[0, 0, 9, 9]], "scores": [1], "labels": [1]}] * len(images), **TILES)
    for options, cause in (({"tile": 5}, "from 32"), ({"tile": 64, "tile_overlap": 64}, "needs a larger tile")):
        with pytest.raises(GpuevalError, match=cause):
            evaluate(root, **options)
    with pytest.raises(GpuevalError, match="Unknown option 'tile' for coco-segm"):
        gpueval.evaluate(print, "coco-segm", tile=64)
    with pytest.raises(GpuevalError, match="Only boxes are merged across tiles"):
        gpueval.evaluate(print, ["coco", "coco-segm"], root=make_scene("coco-segm", tmp_path / "coco").root, tile=64)


@pytest.mark.parametrize("ending", [".png", ".jpg"])
def test_an_image_that_is_cut_short_is_refused(root, ending):
    (path := root / "val/images/P0000.png").unlink()
    content = cv2.imencode(ending, np.random.default_rng(0).integers(0, 256, (99, 99, 3), np.uint8))[1]
    content[: len(content) // 2].tofile(path.with_suffix(ending))
    with pytest.raises(GpuevalError, match=f"P0000{ending} is not a readable image"):
        evaluate(root, **TILES)


@pytest.mark.filterwarnings("error")
def test_the_size_of_an_image_beyond_pillows_limit_is_read(tmp_path, monkeypatch):
    from PIL import Image

    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    cv2.imwrite(str(tmp_path / "a.png"), np.zeros((30, 40), np.uint8))
    assert read_image_shape(tmp_path / "a.png") == (30, 40) and Image.MAX_IMAGE_PIXELS == 10
