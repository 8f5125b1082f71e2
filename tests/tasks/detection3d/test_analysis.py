import math
import random
import shutil

import pytest
import torch

import gpueval
from gpueval import GpuevalError
from gpueval.datasets.kitti.sensors import read_calibration
from gpueval.tasks.detection3d.diagnosis.kitti import from_above, on_image
from gpueval.tasks.detection3d.diagnosis.outcomes import find_outcomes
from gpueval.tasks.detection3d.protocols.kitti.rules import thresholds_of
from tests.tasks.detection3d import data, reference
from tests.tasks.detection3d.data import placed, thing

LABELS = [labels for labels, _ in data.street_scene(frames=30)]
FLAT = {"3d": data.NO_3D, "alpha": -10}


def score(scene, **options):
    truth, found = data.annos(scene)
    return gpueval.score(found, "kitti", ground_truth=truth, **options)


def planted(fault, labels=LABELS):
    """Perfect detections with random scores, each replaced by what `fault` makes of it."""
    rng = random.Random(0)
    return score([(own, [new for one in own for new in fault(one | {"score": rng.random()})]) for own in labels])


def moved(one, **steps):
    names = ("x", "y", "z", "length", "height", "width", "ry")
    return one | {"3d": tuple(value + steps.get(name, 0) for name, value in zip(names, one["3d"], strict=True))}


def said(diagnosis, text):
    return any(text in finding for finding in diagnosis.findings)


def swapped(one):
    return [one | {"type": {"Pedestrian": "Cyclist", "Cyclist": "Pedestrian"}.get(one["type"], "Car")}]


@pytest.mark.parametrize(
    ("kind", "count", "fault"),
    [
        ("poor localisation", 270, lambda one: [moved(one, y=0.7)]),
        ("poor localisation", 270, lambda one: [moved(one, z=30)]),  # on its object only in the image
        ("duplicate", 270, lambda one: [one, one | {"score": one["score"] * 0.9}]),
        ("background", 270, lambda one: [one, moved(one, z=30) | {"box": (0, 0, 30, 30)}]),
        ("wrong class", 180, swapped),
        ("missed", 90, lambda one: [one] * (one["type"] != "Cyclist")),
    ],
)
def test_a_planted_error_is_named_counted_and_has_its_gain(kind, count, fault):
    result = planted(fault)
    diagnosis = result.diagnose()
    worst, *others = diagnosis.tables["errors"]
    assert (worst["kind"], worst["count"]) == (kind, count) and said(diagnosis, f"costliest error is '{kind}'")
    assert not any(row["count"] for row in others)
    lost = 1 - result.to_pandas("class")["3d moderate"]
    assert [row[kind] for row in diagnosis.tables["errors by class"]] == pytest.approx(lost.tolist())
    assert said(diagnosis, "Pedestrian and Cyclist look swapped") == (fault is swapped)


@pytest.mark.parametrize(
    ("steps", "finding"),
    [
        ({"x": 0.2, "y": 0.15}, "Car boxes are 0.20 m too far right and 0.15 m too low"),
        ({"z": -0.3}, "Car boxes are 0.30 m too near"),
        ({"length": 0.4, "width": -0.2}, "Car boxes are 0.40 m too long and 0.20 m too narrow"),
        ({"ry": math.radians(8) - 2 * math.pi}, "Car boxes are 8.00 degrees turned to the right"),
        ({"ry": math.pi}, "100% of the Car boxes face backwards"),
    ],
)
def test_a_planted_bias_is_measured(steps, finding):
    diagnosis = planted(lambda one: [moved(one, **steps)]).diagnose()
    assert said(diagnosis, finding) and said(diagnosis, "backwards") == ("backwards" in finding)


def test_no_bias_is_no_finding():
    assert not said(planted(lambda one: [one]).diagnose(), "boxes")


def test_2d_results_get_the_bias_of_their_boxes():
    def fault(one):
        x1, y1, x2, y2 = one["box"]
        return [one | FLAT | {"box": (x1 + (x2 - x1) / 10, y1, x2 + (x2 - x1) / 10, y2)}]

    result = planted(fault)
    assert said(result.diagnose(), "shifted right by 10%") and "3D errors" not in result.diagnose().tables
    with pytest.raises(GpuevalError, match="different settings: overlap"):
        gpueval.compare(result, planted(lambda one: [one]))


def test_a_model_that_is_blind_far_away():
    cars = [[placed("Car", (0, 1.5, z, *data.SIZES["Car"], 0)) for z in (9.99, 15, 35)] for _ in range(12)]
    # The nearest car's detection lies just across the band's edge, and still counts with its label.
    result = planted(lambda one: [moved(one, z=0.02)] * (one["3d"][2] < 30), cars)
    table = result.to_pandas("distance")
    assert table["AP"].to_dict() == {"Car 0-10 m": 1, "Car 10-20 m": 1, "Car 30-40 m": 0}
    assert table["labels"].tolist() == [12] * 3 and said(result.diagnose(), "1.00 at 0-10 m, but 0.00 at 30-40 m")


def test_the_best_threshold_parts_true_from_false():
    def fault(one):
        return [one | {"score": 0.7}, moved(one, z=30) | {"box": (0, 0, 30, 30), "score": 0.6}]

    rows = planted(fault).diagnose().tables["thresholds"]
    assert [(row["score threshold"], row["F1"]) for row in rows] == [(0.7, 1)] * 3


def test_background_that_is_labelled_after_all():
    truck, region = thing("Truck", (200, 0, 300, 50)), thing("DontCare", (400, 0, 600, 90), data.NO_3D)
    strays = [moved(thing(box=(left, 0, left + 100, 50)), x=20) for left in (200, 400, 450, 800)]
    text = "Of the 4 detections on the background, 1 lie on a label of another difficulty or type, and 2 mostly"
    assert said(score([([thing(), truck, region], strays)]).diagnose(), text)


@pytest.mark.parametrize("overlap", ["bbox", "3d"])
def test_outcomes_sum_to_the_plain_loops_counts_at_every_threshold(overlap):
    scene = data.crowded_scene(5, 40)
    own = find_outcomes(*data.tables(scene), thresholds_of(["Car", "Van"], None), range(40), overlap)
    for label, name in enumerate(["Car", "Van"]):
        for least in own.score.unique().tolist():
            true, false, _ = reference.counts(scene, name, overlap, 0.7, "moderate", least)
            outcomes = own.outcome[(own.label == label) & (own.score >= least)].tolist()
            assert (outcomes.count(1), outcomes.count(0)) == (true, false)
        assert own.found[own.truth_label == label].sum() == (own.outcome[own.label == label] == 1).sum()


@pytest.mark.parametrize(("frames", "change"), [(15, {}), (90, {}), (90, FLAT)])
def test_a_replicate_equals_rescoring_the_resampled_frames(frames, change, device):
    scene = [(labels, [one | change for one in found]) for labels, found in data.crowded_scene(2, frames)]
    copies = torch.randint(0, 4, (5, frames), generator=torch.Generator().manual_seed(0))
    copies[0], copies[1:, 0] = 1, 2
    again = [score([frame for frame, n in zip(scene, row, strict=True) for _ in range(n)]) for row in copies.tolist()]
    expected = [next(iter(result.metrics.values())) for result in again]
    got = score(scene)._analysis(torch.device(device)).resample(copies.to(device))
    assert got.tolist() == pytest.approx(expected, abs=1e-12) and len(set(expected)) > 1


def test_a_subset_equals_scoring_those_frames():
    scene = data.crowded_scene(2, 15)
    whole = score(scene)
    part = whole.subset(whole.to_pandas("frame").frame[1::3])
    assert part.metrics == pytest.approx(score(scene[1::3]).metrics, abs=0, nan_ok=True)


def test_comparison():
    good, bad = planted(lambda one: [one]), planted(lambda one: [one] * (one["score"] < 0.6))
    assert list(gpueval.compare(bad, bad, replicates=20).tables["ranking"][1].values())[2:] == [0, 0, 0]
    comparison = gpueval.compare(bad, good, names=["bad", "good"], replicates=50)
    assert "good is better than bad" in comparison.findings[0] and "distance" in comparison.tables


@pytest.mark.parametrize("scene", [[([], [])], [([thing()], [])], [([], [thing()])], [([thing()], [thing("Van")])]])
def test_nothing_on_either_side_still_gives_a_report(scene, tmp_path):
    result = score(scene, save=tmp_path)
    assert result.diagnose().findings and gpueval.compare(result, tmp_path, replicates=3).tables["ranking"]


def test_strokes_are_the_boxs_edges_and_its_ground_rectangle(street):
    projection = read_calibration(street.part / "calib/000000.txt")["P2"]
    ahead, beside = placed("Car", (3, 1.5, 20, 4, 1.5, 2, -math.pi / 2)), thing(solid=(3, 1.5, 0, 4, 1.5, 2, 0))
    found = data.tables([([], [ahead, beside, thing(solid=data.NO_3D)])])[0]
    whole, cut, flat = on_image(found, projection)
    xs, ys = zip(*(point for stroke in whole for point in stroke), strict=True)
    assert (min(xs), min(ys), max(xs), max(ys)) == pytest.approx(ahead["box"])
    assert len({frozenset(edge) for edge in whole}) == 12 and len(cut) == 8 and flat[0][2] == (100, 50)
    assert all(x > 600 for stroke in cut for x, _ in stroke)  # a point behind the camera would flip to the left
    (outline, heading), _, nowhere = from_above(found)
    assert {(round(x), round(y)) for x, y in outline} == {(2, -18), (4, -18), (2, -22), (4, -22)} and not nowhere
    assert [*heading[0], *heading[1]] == pytest.approx([3, -20, 3, -22])


def test_plots_and_the_worst_frame_with_and_without_the_data_set(street, tmp_path):
    result = street.score(categories=["Cyclist"], save=tmp_path / "out")
    report = (tmp_path / "out/report.html").read_text()
    assert report.index("000003: 0 false, 3 not found") < report.index("000003 from above") and "image/jpeg" in report
    shutil.rmtree(street.root)
    loaded = gpueval.load_result(tmp_path / "out")
    assert loaded.diagnose().tables["errors"] == result.diagnose().tables["errors"]
    (figure,) = loaded.plot().values()
    assert [axes.get_title() for axes in figure.axes[:4]] == ["bbox@0.50", "bev@0.50", "3d@0.50", "aos@0.50"]
    drawn = [line.get_ydata()[1:].mean() for line in figure.axes[2].lines]
    assert drawn == pytest.approx([street.metrics["Cyclist/3d@0.50/moderate/R40"]] * 3)


def test_real_results_are_diagnosed_on_the_official_ap(cases):
    folder = cases("kitti") / "kitti-val199-pointgnn"
    result = gpueval.score(folder / "results", "kitti", root=folder / "data", categories=["Car"])
    assert said(result.diagnose(), f"Car's moderate 3d AP from {result.metrics['Car/3d@0.70/moderate/R40']:.3f} to")
