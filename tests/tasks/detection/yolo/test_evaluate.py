import numpy as np
import pytest
import torch

import gpueval
from gpueval import GpuevalError
from tests.tasks.detection.yolo import data
from tests.tasks.detection.yolo.test_files import LINE, lay_out, said


def upper_left(images, label=0):
    boxes = (torch.tensor([[0.0, 0, image.shape[2] / 2, image.shape[1] / 4]]) for image in images)
    return [{"boxes": box, "scores": torch.tensor([0.1]), "labels": torch.tensor([label])} for box in boxes]


def evaluate(model, root, **options):
    return gpueval.evaluate(model, "yolo", root=root, progress=False, **options)


@pytest.mark.parametrize("exif", [None, False])
def test_the_model_sees_photographs_upright(exif, tmp_path):
    root, seen = lay_out(tmp_path, {"a.jpg": "0 0.25 0.125 0.5 0.25"}), []
    data.write_image(tmp_path / "images" / "a.jpg", orientation=6)
    result = evaluate(lambda images: seen.append(images[0].shape[1:]) or upper_left(images), root, exif=exif)
    assert set(seen) == {(32, 64) if exif is False else (64, 32)}
    assert result.metrics["AP"] == 1 and not result.warnings


@pytest.mark.parametrize(
    ("names", "classes", "label"),
    [
        ("names: [cat, dog]", None, 1),
        ("names: [cat, dog]", ["person", "cat", "Dog"], 2),
        ("names: [cat, dog]", ["dog", "cat"], 0),
        ("names: [dog, dog, dog]", ["dog"] * 3, 1),
        ("nc: 2", ["cat", "dog"], 1),
        ("nc: 2", ["class_1", "class_0"], 0),
    ],
)
def test_the_models_classes_are_matched_by_name(names, classes, label, tmp_path):
    root = lay_out(tmp_path, {"a.jpg": "1 0.25 0.125 0.5 0.25"}, f"val: images\n{names}")
    assert evaluate(lambda images: upper_left(images, label), root, classes=classes).metrics["AP"] == 1


def test_other_classes_are_refused(tmp_path):
    root = lay_out(tmp_path, {"a.jpg": LINE})
    with pytest.raises(GpuevalError, match="None of the model's classes"):
        evaluate(upper_left, root, classes=["car", "bus"])
    with pytest.raises(GpuevalError, match=r"label 2 is outside the class list \(0\.\.1\)"):
        evaluate(lambda images: upper_left(images, 2), root)


@pytest.mark.parametrize("convention", ["coco", "ultralytics"])
def test_saved_files_give_the_same_rows_to_the_last_bit(convention, tmp_path):
    """Whole pixels in images of odd sizes, whose overlaps lie on thresholds but for the rounding."""
    world = data.random_world(0, frames=20)
    world.sizes = [(width + 37, height + 49) for width, height in world.sizes]
    root = data.write_data_set(tmp_path / "data", world)
    result = evaluate(data.Model(world), root, save=tmp_path / "saved", convention=convention)
    again = gpueval.score(tmp_path / "saved", "yolo", root=root, convention=convention)
    np.testing.assert_equal(again.metrics, result.metrics)
    torch.testing.assert_close(again._evidence.predicted, result._evidence.predicted, rtol=0, atol=0)


def test_images_that_share_a_name_get_a_file_each(tmp_path):
    root = lay_out(tmp_path, dict.fromkeys(["a.jpg", "a.png", "b/1.jpg", "b_1.jpg"], "0 0.25 0.125 0.5 0.25"))
    assert evaluate(upper_left, root, save=tmp_path / "saved").metrics["AP"] == 1
    assert gpueval.score(tmp_path / "saved", "yolo", root=root).metrics["AP"] == 1


def test_results_are_not_saved_among_the_labels(tmp_path):
    root = lay_out(tmp_path, {"a.jpg": None})
    with pytest.raises(GpuevalError, match="would become labels"):
        evaluate(upper_left, root, save=tmp_path / "labels")
    assert not list((tmp_path / "labels").iterdir())


def scattered():
    """Objects all over their images, each found with a score from all of the range."""
    rng = np.random.default_rng(0)
    boxes = np.hstack([rng.uniform(0, 90, (180, 2)), rng.uniform(15, 38, (180, 2))]).tolist()
    objects = [(n // 3, int(rng.integers(4)), box) for n, box in enumerate(boxes)]
    return data.World([(256, 128)] * 60, objects, [(f, label, rng.random(), box) for f, label, box in objects])


def rewrite(folder, change):
    for path in folder.iterdir():
        rows = (list(map(float, line.split())) for line in path.read_text().splitlines())
        path.write_text("".join(" ".join(map(str, [*change(*row[:5]), *row[5:]])) + "\n" for row in rows))


def as_corners(label, x, y, w, h):
    return label, x - w / 2, y - h / 2, x + w / 2, y + h / 2


def from_corner(label, x, y, w, h):
    return label, x - w / 2, y - h / 2, w, h


@pytest.mark.parametrize("convention", ["coco", "ultralytics"])
@pytest.mark.parametrize(
    ("folder", "change", "warning"),
    [
        ("results", lambda *row: row, None),
        ("results", as_corners, "boxes look like corners"),
        ("results", from_corner, "boxes look like xywh"),
        ("results", lambda label, x, y, w, h: (label, x * 256, y * 128, w * 256, h * 128), "in pixels"),
        ("results", lambda label, *box: (label + 1, *box), "shifted by one (too high)"),
        ("labels/val", as_corners, "label files look to hold corners"),
        ("labels/val", from_corner, "label files look to hold xywh"),
    ],
)
def test_mistakes_are_named(convention, folder, change, warning, tmp_path):
    root, results = data.write_data_set(tmp_path, scattered()), data.write_results(tmp_path / "results", scattered())
    rewrite(tmp_path / folder, change)
    result = gpueval.score(results, "yolo", root=root, convention=convention)
    assert warning in said(result) if warning else not result.warnings


def test_ids_from_0_that_were_taken_from_1_are_named(tmp_path):
    records = [own for own in data.as_records(scattered(), first=0) if own["category_id"]]
    result = gpueval.score(records, "yolo", root=data.write_data_set(tmp_path, scattered()))
    assert "taken to count from 1" in said(result) and "shifted by one (too low)" in said(result)


@pytest.mark.parametrize("convention", data.CONVENTIONS)
def test_scores_that_stop_early_get_one_warning(convention, tmp_path):
    root, records = data.write_data_set(tmp_path, scattered()), data.as_records(scattered())
    for least, count in ((0.25, 1), (0.05, 0)):
        result = gpueval.score(
            [own for own in records if own["score"] >= least], "yolo", root=root, convention=convention
        )
        assert said(result).count("look cut") == count == said(result).count("conf=0.001")
