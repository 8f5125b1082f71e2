"""DOTA's rules against plain loops, at every door, with its diagnosis and its checks."""

import base64
import re

import cv2
import numpy as np
import pytest
import torch

import gpueval
from gpueval import GpuevalError
from gpueval.report.content import Picture
from gpueval.report.pictures import View
from tests.tasks.detection.dota import data, reference
from tests.tasks.detection.dota.data import NAMES

SIZES = [(240, 240)] * 4


def crowded(seed):
    """On a coarse grid with few scores, so that ties, rivals and overlaps of one half are common."""
    rng = np.random.default_rng(seed)

    def shape():
        (x, y), (width, height), slant = rng.integers(0, 3, 2) * 4, rng.integers(1, 3, 2) * 4, rng.integers(2) * 3
        points = np.array([[x, y], [x + width, y], [x + width + slant, y + height], [x + slant, y + height]])
        return np.roll(points[:: rng.choice([1, -1])], rng.integers(4), 0).ravel()

    objects = [(int(rng.integers(3)), rng.integers(3), rng.choice([0, 0, 0, 1, 2]), shape()) for _ in range(40)]
    return objects, [(int(rng.integers(3)), rng.integers(3), rng.integers(-2, 6) / 4, shape()) for _ in range(90)]


def scored(folder, objects, detections, frames=3, **options):
    root = data.write_labels(folder / "labelTxt", objects, frames)
    results = data.write_results(folder / "results", detections)
    return gpueval.score(results, "dota", root=root, **{"categories": NAMES} | options)


def assert_scores(result, objects, detections, threshold=0.5):
    expected = [reference.average_precision(objects, detections, label, threshold) for label in range(3)]
    assert list(result.metrics.values()) == pytest.approx([np.mean(expected), *expected], abs=1e-12)


@pytest.mark.parametrize(("seed", "threshold"), [(0, 0.5), (1, 0.5), (2, 0.25)])
def test_scores_equal_the_plain_loop(tmp_path, target, seed, threshold):
    objects, detections = crowded(seed)
    result = scored(tmp_path, objects, detections, iou_threshold=threshold, **target._asdict())
    assert_scores(result, objects, detections, threshold)


@pytest.mark.parametrize("version", ["1.5", 2.0])
def test_difficult_objects_count_from_v1_5_on(tmp_path, version):
    objects, detections = crowded(0)
    result = scored(tmp_path, objects, detections, version=version)
    assert_scores(result, [(frame, label, 0, box) for frame, label, _, box in objects], detections)
    assert ("unverified" in " ".join(result.warnings)) == (version == 2)


def test_half_of_a_turned_box_of_whole_pixels_is_no_match(tmp_path):
    rng, objects, detections = np.random.default_rng(0), [], []
    for number in range(200):
        corner, (run, rise) = np.array([number * 150, 9000]), rng.integers(1, 30, 2)
        along, across = np.array([run, rise]), np.array([-rise, run])
        for rows, value, length in ((objects, 0, 2), (detections, 1, 1)):
            rows.append(
                (0, 0, value, np.add(corner, [along * 0, along * length, along * length + across, across]).ravel())
            )
    assert scored(tmp_path, objects, detections).metrics["mAP"] == 0
    assert scored(tmp_path, objects, detections, iou_threshold=0.4999999).metrics["AP/plane"] == 1


def test_classes_with_nothing_to_judge_score_0_with_a_warning(tmp_path):
    near, far = data.corners([[9, 9, 8, 4, 1], [90, 90, 8, 4, 1]])
    objects = [(0, 0, 1, near), (0, 0, 0, far), (0, 1, 1, near), (0, 2, 0, near)]
    result = scored(tmp_path, objects, [(0, label, 1, near) for label in range(3)])
    assert list(result.metrics.values()) == [1 / 3, 0, 0, 1]
    assert re.search("No non-difficult ground truth for small-vehicle.*Every detection of plane", str(result.warnings))


def test_results_on_tiles_are_moved_and_merged(tmp_path, target):
    objects, detections = crowded(3)
    forms = [("1", 1, 824, 0), ("0.5", 0.5, 0, 512), ("2.0", 2, 64, 32), ("682", 1, 341, 682)]
    tiles = [
        (f"{data.image_id(frame)}__{name}__{left}___{top}", label, score, box * rate - [left, top] * 4)
        for (frame, label, score, box), (name, rate, left, top) in zip(detections, forms * 23, strict=False)
    ]
    for threshold in (None, 0.3):
        result = scored(tmp_path, objects, tiles, merge_threshold=threshold, **target._asdict())
        assert_scores(result, objects, kept := reference.merged(detections, threshold or 0.1))
        assert (result.details["detections_on_tiles"], result.details["detections"]) == (90, len(kept))

    names = list(dict.fromkeys(row[0] for row in tiles))
    outputs = dict(
        zip(names, data.as_dicts([(names.index(row[0]), *row[1:]) for row in tiles], len(names)), strict=True)
    )
    by_tile = sorted(zip(tiles, detections, strict=True), key=lambda pair: names.index(pair[0][0]))
    for given in (outputs, [one | {"image_id": name} for name, one in outputs.items()]):
        result = gpueval.score(given, "dota", root=tmp_path, categories=NAMES)
        assert_scores(result, objects, reference.merged([row for _, row in by_tile], 0.1))
    with pytest.raises(GpuevalError, match="No predictions for P0001"):
        gpueval.score({k: v for k, v in outputs.items() if "P0001" not in k}, "dota", root=tmp_path, categories=NAMES)


def test_whole_images_beside_tiles_get_no_nms(tmp_path):
    objects, detections = crowded(4)
    mixed = [("P0000__1__0___0" if row[0] == 0 else row[0], *row[1:]) for row in detections]
    kept = {id(row) for row in reference.merged(detections, 0.1)}
    assert_scores(scored(tmp_path, objects, mixed), objects, [r for r in detections if r[0] or id(r) in kept])


def test_an_evaluator_takes_every_form_of_box(tmp_path, device):
    objects, detections = data.planted(0, SIZES)
    expected = scored(tmp_path, objects, data.with_corners(detections), 4)
    targets = data.as_dicts(objects, 4, "difficult")
    eight = data.as_dicts(data.with_corners(detections), 4)
    for outputs in (
        data.as_dicts(detections, 4),
        eight,
        [one | {"boxes": one["boxes"].view(-1, 4, 2)} for one in eight],
    ):
        evaluator = gpueval.Evaluator("dota", categories=NAMES, device=device)
        evaluator.update(outputs, targets)
        assert evaluator.compute().metrics == expected.metrics
    with pytest.raises(GpuevalError, match=r"predictions\[0\]: boxes have the shape \[2, 4\], but must be oriented"):
        evaluator.update([{"boxes": torch.ones(2, 4), "scores": [1, 1], "labels": [1, 1]}], targets[:1])
    with pytest.raises(GpuevalError, match="Unknown option 'merge_threshold'"):
        gpueval.Evaluator("dota", merge_threshold=0.3)


@pytest.mark.parametrize("fill", [0, -1])
def test_an_evaluator_drops_padded_rectangles(fill):
    plain = data.as_dicts(data.planted(0, SIZES)[1], 4)
    padded = [{key: torch.cat([own, torch.full_like(own, fill)]) for key, own in one.items()} for one in plain]
    labelled = [one | {"labels": one["labels"].clamp(min=1)} for one in padded]
    for outputs, targets in ((plain, plain), (padded, plain), (plain, padded), (plain, labelled)):
        evaluator = gpueval.Evaluator("dota", categories=NAMES)
        evaluator.update(outputs, targets)
        result = evaluator.compute()
        assert result.metrics["mAP"] == 1 and ("as padding" in str(result.warnings)) == (outputs is not targets)


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        (lambda x, y, w, h, angle: (x, y, w, h, angle), None),
        (lambda x, y, w, h, angle: (x, y, h, w, angle + np.pi / 2), None),
        (lambda x, y, w, h, angle: (x, y, w, h, angle % (2 * np.pi)), None),
        (lambda x, y, w, h, angle: (x, y, w, h, -angle), "the other sign: read so, mAP is {:.3f} and not"),
        (lambda x, y, w, h, angle: (x, y, h, w, angle), "a quarter turn off.* mAP is {:.3f}"),
        (lambda x, y, w, h, angle: (x, y, h, w, -angle), "from the y axis.* mAP is {:.3f}"),
        (lambda x, y, w, h, angle: (x, y, w, h, np.degrees(angle)), "look like degrees"),
        (lambda x, y, w, h, angle: (x, y, w, h, np.radians(angle)), "look like degrees"),
    ],
)
def test_other_conventions_for_angles_are_told(tmp_path, change, warning):
    objects, detections = data.planted(1, SIZES)
    right = scored(tmp_path, objects, data.with_corners(detections), 4).metrics["mAP"]
    changed = [(*row[:3], change(*row[3])) for row in detections]
    in_memory = gpueval.score(data.as_dicts(changed, 4), "dota", root=tmp_path, categories=NAMES)
    for result in (scored(tmp_path, objects, data.with_corners(changed), 4), in_memory):
        assert re.search(warning.format(right), result.warnings[0]) if warning else not result.warnings


def test_corners_in_z_order_are_told(tmp_path):
    objects, detections = data.planted(1, SIZES)
    detections = data.with_corners(detections)
    crossed = [(*row[:3], row[3][[0, 1, 2, 3, 6, 7, 4, 5]]) if row[0] == 2 else row for row in detections]
    assert re.search(
        "detections have an outline that crosses.*P0002", scored(tmp_path, objects, crossed, 4).warnings[0]
    )


def test_the_diagnosis_goes_by_the_oriented_overlap_and_draws_the_worst_part(tmp_path):
    boxes = np.array([[100 * place + 3000, 2000, 60, 10, 0.8] for place in range(4)] + [[50, 50, 60, 10, 0.8]])
    objects = [(0, 0, 0, box) for box in data.corners(boxes)]
    boxes[:3, 4] = [-0.8, -0.8, 0.5]  # across the object, with the same upright bounds; and turned a little
    result = scored(tmp_path, objects, [(0, 0, 1, box) for box in data.corners(boxes)], 1, save=tmp_path / "saved")
    diagnosis = result.diagnose()
    counts = {row["kind"]: row["count"] for row in diagnosis.tables["errors"] if row["count"]}
    assert counts == {"background": 2, "missed": 2, "poor localisation": 1}
    (picture,) = (own for section in result._analysis().diagnose() for own in section.pictures)
    assert picture.window == (2850, 1800, 3250, 2200)
    drawn = [outline.strokes[0] for outline in picture.outlines if outline.kind == "wrong"]
    np.testing.assert_allclose(np.array(drawn)[:, :4].reshape(-1, 8), data.corners(boxes[:3]))
    assert "the part from 2850, 1800" in (tmp_path / "saved" / "report.html").read_text()


def test_a_pictures_window_is_cut_from_its_image(tmp_path):
    data.write_images(tmp_path, [(200, 250)])
    view = View.of(Picture("", str(tmp_path / "P0000.png"), [], window=(150, 40, 270, 160)))
    pixels = cv2.imdecode(
        np.frombuffer(base64.b64decode(view.data_address().partition(",")[2]), np.uint8), cv2.IMREAD_COLOR
    )
    assert (view.left, view.top, view.width, view.height) == (150, 40, 100, 120)
    np.testing.assert_allclose(pixels[20, 30], [1, 60, 180], atol=4)
