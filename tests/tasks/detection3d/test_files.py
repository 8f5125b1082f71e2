import json
import shutil

import numpy as np
import pytest
import torch

import gpueval
from gpueval import GpuevalError, GpuevalWarning
from gpueval.compat import get_label_annos, get_official_eval_result
from tests.tasks.detection3d import data


def rewrite(street, change):
    frames = [[one | change(one) for one in found] for _, found in street.scene]
    return street.score(data.write_objects(street.results, frames))


def warned(result, text):
    return any(text in warning for warning in result.warnings)


@pytest.mark.parametrize("name", ["frames", "synthetic-edges", "val-2d-only", "val-monocular", "val199-pointgnn"])
def test_the_devkits_numbers(cases, name):
    folder = cases("kitti") / f"kitti-{name}"
    expected = json.loads((folder / "case.json").read_text())["expected"]
    result = gpueval.score(folder / "results", "kitti", root=folder / "data")
    assert {key: result.metrics[key] for key in expected} == pytest.approx(expected, abs=1e-9)
    assert result.comparable == ("val-" in name) and not warned(result, "do not fit")


def test_pointpillars_in_memory_gives_the_devkits_numbers_and_openpcdets_text(cases):
    folder = cases("kitti") / "kitti-val-pointpillars"
    truth, found = get_label_annos(folder / "data/training/label_2"), get_label_annos(folder / "results")
    result = gpueval.score(found, "kitti", ground_truth=truth)
    assert result.metrics == pytest.approx(json.loads((folder / "case.json").read_text())["expected"], abs=1e-9)
    assert result.comparable and not result.warnings
    assert get_official_eval_result(truth, found, [0, 1, 2])[0] == (folder / "openpcdet_output.txt").read_text()
    assert list(gpueval.score(truth, "kitti", ground_truth=truth).metrics.values()) == [1] * 108


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", " \r\n\r\n"),
        lambda text: text.replace(" ", "\t ").lower().rstrip(),
        lambda text: text.replace(" 0 0 ", " 0.00 0.0 "),
    ],
)
def test_files_as_people_save_them(street, change):
    for path in (*street.results.iterdir(), *(street.part / "label_2").iterdir(), street.root / "ImageSets/val.txt"):
        path.write_bytes(change(path.read_text()).encode())
    assert street.score().metrics == street.expected


def test_angles_beyond_pi(street):
    result = rewrite(
        street, lambda one: {"alpha": one["alpha"] + 4 * np.pi, "3d": (*one["3d"][:6], one["3d"][6] - 2 * np.pi)}
    )
    assert result.metrics == street.expected


def test_the_root_at_any_level_and_results_in_data(street, tmp_path):
    (tmp_path / "run").mkdir()
    street.results.rename(tmp_path / "run" / "data")
    for root in (tmp_path, street.root, street.part, street.part / "label_2"):
        assert street.score(tmp_path / "run", root=root).metrics == street.expected


def test_other_lists_of_frames(street, tmp_path):
    (tmp_path / "own.txt").write_text("0\n1\n")
    two = street.score(split=tmp_path / "own.txt")
    assert two.metrics == street.score(limit=2).metrics != street.expected and not two.comparable
    assert street.score(split="trainval").metrics == street.expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, r"results lacks 000001\.txt"),
        ("\nCar 0 0 0 1 2 3\n", r"000001\.txt, line 2: expected the 16 fields .* found 7"),
        ("Car" + " 1" * 14, r"000001\.txt, line 1: expected the 16 fields .* found 15"),
        ("Car" + " 1" * 14 + " nan", r"000001\.txt, line 1: score must be a finite number"),
        ("Car" + " 1,5" * 15, "line 1: alpha must be a finite number with a decimal point"),
    ],
)
def test_a_missing_file_or_bad_line_is_named(street, text, message):
    path = street.results / "000001.txt"
    path.unlink() if text is None else path.write_text(text)
    with pytest.raises(GpuevalError, match=message):
        street.score()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"categories": ["Tram"]}, "Car, Pedestrian, Cyclist, Van, Person_sitting, Truck"),
        ({"split": "train"}, "Splits there: val"),
        ({"projection": "mine"}, "exact, openpcdet"),
        ({"classes": ["Car"]}, "categories"),
        ({"ground_truth": []}, "ground_truth has 0 frames"),
    ],
)
def test_a_bad_option_says_what_is_valid(street, options, message):
    with pytest.raises(GpuevalError, match=message):
        street.score(**options)


def test_partial_results_give_the_metrics_that_they_can(street):
    assert rewrite(street, lambda one: {"3d": data.NO_3D, "alpha": -10}).metrics == street.only("bbox")
    assert rewrite(street, lambda one: {"3d": data.NO_3D}).metrics == street.only("bbox", "aos")
    flat = rewrite(street, lambda one: {"3d": (one["3d"][0], -1000, *one["3d"][2:]), "alpha": -10})
    assert flat.metrics == street.only("bbox", "bev") and next(iter(flat.metrics)) == "Car/bev@0.70/moderate/R40"
    some = rewrite(street, lambda one: {"alpha": -10} if one["type"] == "Cyclist" else {})
    assert some.metrics == street.only("bbox", "bev", "3d") and warned(some, "aos is left out")


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        (lambda one: {"3d": tuple(one["3d"][i] for i in (0, 1, 2, 5, 3, 4, 6))}, "look like l, h, w"),
        (lambda one: {"3d": (one["3d"][0], 0.7, *one["3d"][2:])}, "bottom face"),
        (lambda one: {"box": tuple(value / 1224 for value in one["box"])}, "in pixels"),
        (lambda one: {"box": (0, 0, 50, 50)}, "the same 2D box"),
        (lambda one: {"type": one["type"].replace("Pedestrian", "Person")}, "'Person'"),
    ],
)
def test_the_usual_slips_are_named(street, change, warning):
    assert not warned(street.score(), warning) and warned(rewrite(street, change), warning)


def test_results_without_scores_count_as_0(street):
    result = street.score(data.write_objects(street.results, [found for _, found in street.scene], scored=False))
    assert warned(result, "no scores") and result.metrics == rewrite(street, lambda one: {"score": 0}).metrics


@pytest.mark.parametrize("value", [0, -1])
def test_3d_results_without_2d_boxes_are_projected_or_explained(street, value):
    result = rewrite(street, lambda one: {"box": [value] * 4})
    assert result.metrics == street.expected and warned(result, "were projected")
    shutil.rmtree(street.part / "image_2")
    assert warned(street.score(), "1242 x 375")
    shutil.rmtree(street.part / "calib")
    assert warned(street.score(), "count for nothing") and not any(street.score().metrics.values())


def test_predictions_in_memory(street):
    truth, found = data.annos(street.scene)
    assert street.score(found).metrics == street.expected
    assert "ground_truth" not in repr(street.score(found, ground_truth=truth))
    assert street.score(dict(reversed(list(enumerate(found))))).metrics == street.expected
    assert street.score(found, root=None, ground_truth=truth, limit=2).metrics == street.score(limit=2).metrics
    assert street.score(street.model([torch.full((1, 4), frame) for frame in range(5)])).metrics == street.expected
    for wrong, message in (
        (found[:4], "cover 4 frames"),
        ([one | {"frame_id": "000004"} for one in found], "name 000004 more than once"),
        ([found[0] | {"frame_id": "000004"}, *found[1:]], r"predictions\[0\] is frame 000004"),
        ([*found[:4], found[4] | {"bbox": np.zeros((2, 4))}], r"predictions\[4\]: bbox must have the shape \[9, 4\]"),
        ([*found[:4], found[4] | {"score": np.full(9, np.nan)}], r"predictions\[4\]: score holds NaN"),
        ([*found[:4], None], r"predictions\[4\]: expected a dict"),
    ):
        with pytest.raises(GpuevalError, match=message):
            street.score(wrong)


def test_the_stand_ins(street):
    truth, found = get_label_annos(street.part / "label_2"), get_label_annos(street.results, range(5))
    np.testing.assert_array_equal(found[0]["dimensions"][0], data.SIZES["Car"])
    details = {}
    with pytest.warns(GpuevalWarning, match="Fewer than 41"):
        _, values = get_official_eval_result(truth, found, ["Cyclist", 0], details)
    assert len(values) == 24 and {key: array.shape for key, array in details.items()} == dict.fromkeys(
        ("bbox", "bev", "3d", "aos"), (2, 3, 2, 41)
    )
    assert values["Cyclist_image/hard_R40"] == pytest.approx(100 * street.metrics["Cyclist/bbox@0.50/hard/R40"])
    assert details["3d"][1, 0, 1, 1:].mean() == pytest.approx(street.metrics["Car/3d@0.50/easy/R40"])

    def row(name):
        return ", ".join(
            f"{100 * street.metrics[f'Car/{name}/{level}/R11']:.2f}" for level in ("easy", "moderate", "hard")
        )

    assert get_official_eval_result(truth, found, "Car", style="sa-ssd") == "".join(
        f"Car AP@0.70, {least}, {least}:\nbbox AP:{row('bbox@0.70')}\nbev  AP:{row(f'bev@{least}')}\n"
        f"3d   AP:{row(f'3d@{least}')}\naos  AP:{row('aos@0.70')}\n"
        for least in ("0.70", "0.50")
    )
    with pytest.raises(GpuevalError, match="pair by position"):
        get_official_eval_result(truth, found[1:], 0)
