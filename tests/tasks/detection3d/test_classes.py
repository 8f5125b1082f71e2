"""The user's own classes and overlap thresholds."""

import numpy as np
import pytest

import gpueval
from gpueval import GpuevalError
from gpueval.cli import main
from gpueval.compat import get_label_annos, get_official_eval_result
from tests.tasks.detection3d import data, reference

# Car's are below those of Van, whose labels it ignores, and Pedestrian's above KITTI's.
OVERLAPS = {"Car": (0.45, 0.2), "Van": (0.85, 0.8), "Pedestrian": (0.75, 0.6), "Fork_lift": (0.6, 0.35)}
OWN = {"categories": list(OVERLAPS), "min_overlaps": OVERLAPS}


def renamed(scene, old, new, every=1):
    def side(objects):
        return [one | {"type": new} if one["type"] == old and not n % every else one for n, one in enumerate(objects)]

    return [tuple(map(side, frame)) for frame in scene]


def test_own_classes_and_thresholds_agree_with_the_plain_loops(device):
    for seed in range(8):
        scene = renamed(data.crowded_scene(seed, 6), "Car", "Fork_lift", every=2)
        truth, found = data.annos(scene)
        result = gpueval.score(found, "kitti", ground_truth=truth, device=device, **OWN)
        assert result.metrics == pytest.approx(reference.metrics(scene, OVERLAPS, OVERLAPS), abs=1e-10, nan_ok=True)
        assert "count as Misc" not in " ".join(result.warnings)
    assert "count as Misc: 'Fork_lift'" in " ".join(gpueval.score(found, "kitti", ground_truth=truth).warnings)


@pytest.mark.parametrize("name", ["Fork_lift", "person", "Tram"])
def test_every_door_takes_them_and_a_saved_result_keeps_them(street, tmp_path, name):
    scene, names = renamed(street.scene, "Cyclist", name), [None, "Car", "Pedestrian", name.upper().replace("_", " ")]
    data.write_data_set(street.root, scene)
    own = {"categories": [name.replace("_", " "), "Car"], "min_overlaps": {names[3]: 0.4}}
    expected = pytest.approx(reference.metrics(scene, [name, "Car"], {name: (0.4, 0.4)}), abs=1e-9)
    result = street.evaluate(classes=names, save=tmp_path / "out", **own)
    assert result.metrics == expected and next(iter(result.metrics)) == f"{name}/3d@0.40/moderate/R40"
    assert street.score(tmp_path / "out", **own).metrics == expected
    assert gpueval.load_result(tmp_path / "out").diagnose().tables["errors"] == result.diagnose().tables["errors"]

    evaluator = gpueval.Evaluator("kitti", classes=names, **own)
    keys = {"boxes": "box", "camera_boxes": "3d", "truncated": "truncated", "occluded": "occluded"}
    evaluator.update(data.annos(scene)[1], [data.as_dict(labels, **keys) for labels, _ in street.scene])
    assert evaluator.compute().metrics == expected


def test_the_flag(street, capsys):
    flags = ["--results", str(street.results), "--root", str(street.root), "--min-overlaps"]
    assert main(["score", "kitti", *flags, "Car=0.625/0.3, cyclist=0.1"]) == 0
    printed = capsys.readouterr().out
    assert "Car 3d@0.625" in printed and "Car bev@0.30" in printed and printed.count("Cyclist 3d@0.10") == 1
    assert main(["score", "kitti", *flags, "0.5"]) == 2 and "Car=0.5/0.25" in capsys.readouterr().err


def test_only_other_thresholds_keep_results_from_being_compared(street, monkeypatch):
    monkeypatch.setitem(gpueval.datasets.kitti.layout.OFFICIAL_FRAMES, "val", len(street.scene))
    usual, same, other = (street.score(min_overlaps=own) for own in (None, {"Car": (0.7, 0.5)}, {"Cyclist": 0.3}))
    assert usual.comparable and same.comparable and not other.comparable
    gpueval.compare(usual, same)
    with pytest.raises(GpuevalError, match="min_overlaps"):
        gpueval.compare(usual, other)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"categories": ["Cra"]}, "not for Cra. Check the spelling"),
        ({"categories": ["DontCare"], "min_overlaps": {"DontCare": 0.5}}, "other than DontCare"),
        ({"min_overlaps": {"Tram": 0.5}}, "Tram, which categories lacks"),
        ({"min_overlaps": {"Car": 70}}, "between 0 and 1"),
        ({"min_overlaps": {"Car": (0.5, 0.7)}}, "a strict and a lower"),
        ({"min_overlaps": 0.5}, "a mapping such as"),
        (OWN, "No label stands for Fork_lift"),
    ],
)
def test_bad_classes_and_thresholds_are_named(street, options, message):
    for door in (street.evaluate, lambda **own: gpueval.Evaluator("kitti", **own)):
        with pytest.raises(GpuevalError, match=message):
            door(**options)


@pytest.mark.parametrize(
    ("names", "given", "levels"),
    [
        (["Car", "Bus"], {"bus": (0.6, 0.3)}, [[[0.7, 0.6]] * 3, [[0.7, 0.6], [0.5, 0.3], [0.5, 0.3]]]),
        (["Car", "Bus"], None, [[[0.5, 0.6], [0.8, 0.3], [0.2, 0.7]], [[0.9, 0.1]] * 3, [[0.0, 0.4]] * 3]),
        ([6], {}, [[[0.7]] * 3, [[0.5]] * 3]),
        ([5], {}, [[[0.7]] * 3, [[0.5]] * 3]),
    ],
)
def test_the_stand_in_takes_a_mapping_or_the_scripts_array(names, given, levels):
    spelled, curves = [{5: "Truck", 6: "tractor"}.get(name, name) for name in names], {}
    scene = renamed(data.crowded_scene(3, 12), "Pedestrian", spelled[-1])
    text, _ = get_official_eval_result(
        *data.annos(scene), names, curves, min_overlaps=levels if given is None else given
    )
    for level, kind, index in np.ndindex(np.shape(levels)):
        key, least = ("bbox", "bev", "3d")[kind], levels[level][kind][index]
        expected = reference.slots(scene, spelled[index], key, least, "hard")[0]
        np.testing.assert_allclose(curves[key][index, 2, level], expected, rtol=0, atol=1e-10)
        assert f"{spelled[index]} AP@{', '.join(f'{own[index]:.2f}' for own in levels[level])}:" in text
    with pytest.raises(GpuevalError, match=rf"\[levels, 3, {len(names)}\]"):
        get_official_eval_result(*data.annos(scene), names, min_overlaps=[0.7, 0.5])


def test_annotations_carry_image_idx_which_shows_lists_out_of_step(street, recwarn):
    order = [4, 0, 3, 1, 2]
    truth, found = (get_label_annos(folder, order) for folder in (street.part / "label_2", street.results))
    assert [own["image_idx"].tolist() for own in found] == [[n] * len(street.scene[n][1]) for n in order]
    assert gpueval.score(found, "kitti", ground_truth=truth).metrics == street.expected
    get_official_eval_result(truth, found, "Car")
    assert not any("one order" in str(own.message) for own in recwarn)
    with pytest.warns(gpueval.GpuevalWarning, match=r"gt_annos\[0\] is frame 000004, but .* frame 000002"):
        get_official_eval_result(truth, found[::-1], "Car")
    assert "one order" in " ".join(gpueval.score(found[::-1], "kitti", ground_truth=truth).warnings)


def test_frames_with_other_names_have_no_image_idx(tmp_path):
    for name in ("left", "0000000012"):
        (tmp_path / f"{name}.txt").write_text(data.line(data.thing(), scored=False))
        assert "image_idx" not in get_label_annos(tmp_path, [name])[0]
