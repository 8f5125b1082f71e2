"""Mistakes in ids, flags, photographs and targets, and their sound neighbours."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import gpueval
from gpueval import GpuevalError
from tests.mistakes import worlds
from tests.scenes import make_scene
from tests.tasks.detection3d import data as kitti


def scene(frames=12, each=1):
    images = [{"id": n, "width": 2000, "height": 100, "file_name": f"dock_{n}.jpg"} for n in range(frames)]
    rows = [{"image_id": n, "category_id": 1, "bbox": [10 * k + n, 50, 8 + n, 30]} for n, k in np.ndindex(frames, each)]
    truth = {"images": images, "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}], "annotations": rows}
    return truth, [row | {"score": 0.9} for row in rows]


def said(results, truth, **options):
    try:
        return " ".join(gpueval.score(results, "coco", root=truth, **options).warnings)
    except GpuevalError as error:
        return str(error)


@pytest.mark.parametrize(
    ("part", "change", "cause"),
    [
        ("images", lambda own: own | {"neg_category_ids": []}, "LVIS"),
        ("images", lambda own: own | {"id": own["id"] // 2 * 2 if own["id"] > 9 else own["id"]}, "unknown image ids"),
        ("annotations", lambda own: own | {"image_id": str(own["image_id"])}, "a number is no string"),
        ("annotations", lambda own: own | {"ignore": 1}, "do not read `ignore`"),
        ("annotations", lambda own: own | {"iscrowd": 1}, "12 of 12 annotations have iscrowd"),
        ("annotations", lambda own: own | {"area": 100}, "Every annotation has the area 100"),
        ("annotations", lambda own: own | {"area": own["bbox"][2] / 1000}, "an area of at most 1"),
        ("annotations", lambda own: own | {"category_id": -1}, "padding"),
    ],
)
def test_faults_of_the_annotations_are_named(part, change, cause):
    truth, results = scene()
    assert said(results, truth) == ""
    assert cause in said(results, truth | {part: list(map(change, truth[part]))})


def test_an_id_may_repeat_only_for_the_same_file():
    truth, results = scene()
    assert said(results, truth | {"images": truth["images"] * 2}) == ""
    other = [*truth["images"], truth["images"][0] | {"file_name": "yard.jpg"}]
    assert "1 image ids more than once, as 0 for dock_0.jpg and yard.jpg" in said(results, truth | {"images": other})


@pytest.mark.parametrize(
    ("spell", "cause"), [("dock_{}".format, "images' file names"), (str, "no string"), (lambda n: n + 1, "off by one")]
)
def test_unknown_ids_are_explained_in_results_and_in_dicts(spell, cause):
    truth, results = scene()
    assert cause in said([own | {"image_id": spell(own["image_id"])} for own in results], truth)
    assert cause in said({spell(n): {"boxes": [], "scores": [], "labels": []} for n in range(12)}, truth)


def test_results_that_number_their_own_images_or_classes_otherwise():
    truth, results = scene()
    whole = truth | {"annotations": results}
    assert said(whole, truth) == ""
    images = [own | {"id": 11 - own["id"]} for own in truth["images"]]
    assert "dock_0.jpg is 11 there and 0 here" in said(whole | {"images": images}, truth)
    assert "dog is 1 there and 2 here" in said(whole | {"categories": [{"id": 1, "name": "dog"}]}, truth)


def test_file_numbers_as_ids():
    world = worlds.images(2)
    truth, numbers = worlds._annotations(world), sorted(range(len(world.sizes)), key=str)
    truth["images"] = [
        own | {"file_name": f"{number}.jpg"} for own, number in zip(truth["images"], numbers, strict=True)
    ]
    results = worlds._records(replace(world.found, frame=np.array(numbers)[world.found.frame]))
    assert "numbers in the file names" in said(results, truth)


def test_caps_of_the_rules_and_of_the_model():
    truth, results = scene(3, 150)
    assert "up to 150 objects of one class" in said(results, truth) and said(results, truth, max_detections=300) == ""
    cut = [own for row, own in enumerate(results) if row % 150 < 100]
    assert "No frame has more than 100 detections" in said(cut, truth, max_detections=300)


def test_frames_that_ranks_padded_with_are_named():
    truth, results = scene(40, 3)
    assert "6 of 126 predictions repeat" in said(results + results[:6], truth)
    assert said(results + results[::3][:5], truth) == ""  # a model without NMS


@pytest.mark.parametrize("benchmark", ["voc07", "coco", "kitti"])
@pytest.mark.parametrize("filler", [0, -1])
def test_padding_rows_are_dropped_in_a_training_loop(benchmark, filler):
    def compute(extra):
        evaluator = gpueval.Evaluator(benchmark)
        boxes, labels = [[5, 5, 60, 70], [80, 5, 160, 70]] + [[filler] * 4] * extra, [1, 1] + [filler] * extra
        found = {"boxes": boxes, "labels": labels, "scores": [0.9, 0.8] + [filler] * extra}
        evaluator.update([found] * 3, [{"boxes": boxes, "labels": labels}] * 3)
        return evaluator.compute()

    np.testing.assert_equal((padded := compute(2)).metrics, compute(0).metrics)
    assert sum(text.startswith("Dropped 6 rows") for text in padded.warnings) == 2


@pytest.mark.parametrize(
    ("benchmark", "read", "unread"), [("coco", "iscrowd", "difficult"), ("voc07", "difficult", "iscrowd")]
)
def test_a_flag_that_the_rules_do_not_read_is_named_in_a_training_loop(benchmark, read, unread):
    def warned(**flags):
        evaluator, one = gpueval.Evaluator(benchmark), {"boxes": [[5, 5, 60, 70]] * 3, "labels": [1] * 3}
        evaluator.update([one | {"scores": [3, 2, 1]}], [one | flags])
        return f"do not read `{unread}`" in " ".join(evaluator.compute().warnings)

    assert warned(**{unread: [0, 1, 0]})
    assert not warned(**{unread: [0, 0, 0]}) and not warned(**{unread: [0, 1, 0], read: [0, 1, 0]})


def test_update_without_targets_says_what_is_missing():
    with pytest.raises(GpuevalError, match=r"needs the targets.*gpueval\.score"):
        gpueval.Evaluator("coco").update([{"boxes": [], "scores": [], "labels": []}])


@pytest.mark.parametrize("benchmark", ["voc07", "coco"])
@pytest.mark.parametrize(
    ("size", "exif", "cause"), [((64, 48), 6, ""), ((48, 64), 6, "EXIF"), ((128, 96), 1, "resized")]
)
def test_one_photograph_of_many_that_differs_from_its_annotation_is_named(benchmark, size, exif, cause, tmp_path):
    sizes = [size if n == 13 else (64, 48) for n in range(30)]
    for n, (width, height) in enumerate(sizes):
        tags = Image.Exif()
        tags[0x0112] = exif if n == 13 else 1
        Image.new("RGB", (64, 48)).save(tmp_path / f"{n}.jpg", exif=tags)
        (tmp_path / f"{n}.xml").write_text(
            f"<annotation><size><width>{width}</width><height>{height}</height></size></annotation>"
        )
    images = [{"id": n, "file_name": f"{n}.jpg", "width": w, "height": h} for n, (w, h) in enumerate(sizes)]
    (tmp_path / "instances.json").write_text(
        json.dumps({"images": images, "categories": [{"id": 1}], "annotations": []})
    )

    def model(images):
        return [{"boxes": [], "scores": [], "labels": []}] * len(images)

    named = [
        text for text in gpueval.evaluate(model, benchmark, root=tmp_path, progress=False).warnings if "13.jpg" in text
    ]
    assert len(named) == bool(cause) and all(cause in text for text in named)


@pytest.mark.parametrize("benchmark", ["kitti", "otb100", "posetrack18"])
def test_shrunken_frames_are_named_where_no_size_is_stated(benchmark, tmp_path):
    own = make_scene(benchmark, tmp_path)
    assert "differ from their annotations" not in " ".join(own.evaluate().warnings)
    for path in (path for path in tmp_path.rglob("*") if path.suffix in (".png", ".jpg")):
        with Image.open(path) as image:
            small = image.resize((image.width // 3, image.height // 3))
        small.save(path, "PNG")
    whole = {"full_cloud": True} if benchmark == "kitti" else {}  # the model reads a point that is now out of view
    assert "differ from their annotations" in " ".join(own.evaluate(**whole).warnings)


def test_lidar_coordinates_in_kitti_results_are_named_with_their_number():
    truth, found = kitti.annos(street := kitti.street_scene(frames=15))
    right = gpueval.score(found, "kitti", ground_truth=truth, categories=["Car"])
    lidar = (kitti.lidar_boxes(own).numpy() for _, own in street)
    moved = [own | {"location": box[:, :3], "rotation_y": box[:, 6]} for own, box in zip(found, lidar, strict=True)]
    text = " ".join(gpueval.score(moved, "kitti", ground_truth=truth, categories=["Car"]).warnings)
    assert "lidar" not in " ".join(right.warnings)
    assert re.search(f"lidar's frame.* about {right.metrics['Car/3d@0.70/moderate/R40']:.2f}", text)


@pytest.mark.parametrize(("turn", "cause"), [(np.pi / 2, "like the lidar's headings"), (0, "the other sign")])
def test_other_headings_in_kitti_results_are_named(turn, cause):
    truth, found = kitti.annos(kitti.street_scene(frames=15))
    right = gpueval.score(found, "kitti", ground_truth=truth, categories=["Car"])
    turned = [own | {"rotation_y": -own["rotation_y"] - turn} for own in found]
    text = " ".join(gpueval.score(turned, "kitti", ground_truth=truth, categories=["Car"]).warnings)
    assert "angles" not in " ".join(right.warnings)
    assert f"{cause}: read so, the mean 3d AP is {right.metrics['Car/3d@0.70/moderate/R40']:.3f}" in text


def test_a_tracker_that_drifts_into_another_reading_is_not_accused(tmp_path):
    def shifted(first):
        def change(world):
            box, later = world.truth.box, np.arange(len(world.sizes)) % (len(world.sizes) // 4) >= first
            return world.finding(box=box + np.tile(box[:, 2:] - box[:, :2], 2) / 2 * later[:, None])

        return " ".join(worlds.otb(worlds.video(0), tmp_path, change).warnings)

    assert "cxcywh" in shifted(1) and "cxcywh" not in shifted(6)


def test_keypoints_alone_that_are_normalised_and_infinite_masks(tmp_path):
    truth, results = scene()
    posed = [own | {"keypoints": [0.3, 0.6, 2] * 17, "area": 240} for own in truth["annotations"]]
    found = [own | {"keypoints": [own["image_id"] + 4, 60, 1] * 17} for own in results]
    result = gpueval.score(found, "coco-keypoints", root=truth | {"annotations": posed})
    assert "keypoints look normalised" in " ".join(result.warnings)
    masks = make_scene("coco-segm", tmp_path)
    with masks.changing(lambda values: values + np.inf), pytest.raises(GpuevalError, match="NaN or infinity"):
        masks.evaluate()


@pytest.mark.parametrize(("order", "is_named"), [("F", False), ("C", True)])
def test_run_lengths_along_the_rows_are_named(order, is_named):
    def masked(row, order):
        (x, y, width, height), pixels = row["bbox"], np.zeros((100, 2000), np.int8)
        pixels[y : y + height, x : x + width] = 1
        edges = np.flatnonzero(np.diff(pixels.ravel(order), prepend=0, append=1))
        mask = {"size": [100, 2000], "counts": np.diff(edges, prepend=0).tolist()}
        return {key: row[key] for key in row if key != "bbox" or "score" not in row} | {"segmentation": mask}

    truth, results = scene(frames=30)
    truth["annotations"] = [masked(row, "F") for row in truth["annotations"]]
    result = gpueval.score([masked(row, order) for row in results], "coco-segm", root=truth)
    assert result.metrics["AP"] == (not is_named) and ("along the rows" in " ".join(result.warnings)) == is_named
