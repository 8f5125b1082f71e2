"""The scoring rules, against plain loops and against the official tools' numbers."""

import csv
import json

import numpy as np
import pytest
import torch

import gpueval
from benchmarks.cases import scoring
from gpueval.datasets.tracking.otb import read_otb
from gpueval.datasets.tracking.otb_catalogue import TARGETS, hidden_rows
from gpueval.datasets.tracking.otb_starts import candidates, shifted_box, temporal_starts
from gpueval.ops import pixel_iou as vot_ops
from tests.proofs import work_done
from tests.tasks.tracking import data, reference

NAN = float("nan")


def overlaps(a, b, bounds, target):
    shapes = (torch.tensor([reference.corners(region) for region in side], dtype=torch.float64) for side in (a, b))
    tensors = (tensor.to(target.device) for tensor in (*shapes, torch.tensor(bounds)))
    return vot_ops.pixel_overlap(*tensors, target.backend).cpu().numpy()


def test_overlap_equals_painted_masks_for_twisted_flat_and_outlying_polygons(target, monkeypatch):
    monkeypatch.setitem(vot_ops._PAIRS_PER_CHUNK, "cpu", 64)
    rng, count = np.random.default_rng(0), 80 if target == ("cpu", "triton") else 1500
    a, b = (rng.integers(-6, 24, (2, count, 8)) / 2 * rng.choice([1, 1, 7.3], (count, 1))).tolist()
    a[::3], a[1], a[2] = [region[:4] for region in a[::3]], [NAN] * 4, [-1e7, 1, 2e7, 5]
    bounds = rng.integers(4, 80, (count, 2)).tolist()
    expected = np.float32([reference.vot_overlap(*pair) for pair in zip(a, b, bounds, strict=True)])
    assert (expected > 0).mean() > 0.4
    np.testing.assert_array_equal(overlaps(a, b, bounds, target), expected)


@pytest.mark.parametrize(("column", "less"), [("overlap_bound_wh", 0), ("overlap_bound_wh_minus_1", 1)])
def test_overlap_equals_pysot_on_the_stored_pairs(cases, target, column, less):
    rows = list(csv.DictReader((cases("tracking") / "extras" / "vot_overlap_pairs.csv").read_text().splitlines()))
    rows = rows[less::40] if target == ("cpu", "triton") else rows
    a, b = ([list(map(float, row[side].split())) for row in rows] for side in "ab")
    bounds = [[int(row["image_w"]) - less, int(row["image_h"]) - less] for row in rows]
    np.testing.assert_array_equal(overlaps(a, b, bounds, target), np.float32([row[column] for row in rows]))


def vot_scene(seed, failure_rate):
    """Runs with markers anywhere, as scoring trusts them: failures at the very end, and starts that are missing."""
    rng, videos, runs = np.random.default_rng(seed), {}, {}
    for name, length in (("a", 30), ("b", 22), ("c", 17)):
        truth = (np.array([2, 3, 11, 1, 14, 11, 4, 13]) + rng.normal(0, 1, (length, 8))).round(1).tolist()
        videos[name] = {"gt_rect": truth, "width": 14, "height": 13, "occlusion": rng.integers(0, 2, 15).tolist()}
        runs[name] = [[[1], *rng.uniform(2, 9, (length - 1, 4)).tolist()] for _ in range(2 + (name == "b") * seed % 2)]
        for run in runs[name]:
            for frame in np.flatnonzero(rng.random(length - 1) < failure_rate) + 1:
                run[frame : frame + 6] = [[2], [0], [0], [0], [0], [1] if frame % 3 else run[1]][: length - frame]
    if failure_rate:
        runs["a"][0][25], runs["b"][0][20], runs["c"][0][12] = [2], [2], [NAN] * 4
    if seed % 3 == 2:
        runs["b"][1] = [[1], *[[3, 3, 8, 8]] * 21]
        runs["b"][1][13] = [0]
    return videos, runs


@pytest.mark.parametrize(("seed", "failure_rate"), [(0, 0.1), (1, 0.1), (2, 0.05), (3, 0), (5, 0), (6, 0.3)])
def test_vot_scores_equal_the_plain_loops(tmp_path, device, seed, failure_rate):
    videos, runs = vot_scene(seed, failure_rate)
    root = data.write_json(tmp_path / "VOT2018.json", videos)
    result = gpueval.score(runs, "vot2018", root=root, eao_interval=(4, 40), device=device)
    expected = reference.vot_scores(videos, runs, (4, 40))
    assert {name: result.metrics[name] for name in expected} == pytest.approx(expected, abs=1e-12)
    assert any("undefined overlap in b" in text for text in result.warnings) == (seed % 3 == 2)
    assert next(iter(result.metrics)) == "eao" and np.isnan(result.metrics["eao/size_change"])
    assert result.curves["eao"]["expected_overlap"][3:].shape == (27,)


def otb_scene(seed, runs_each):
    rng, truths, runs = np.random.default_rng(seed), {}, {}
    for name, length in (("a", 60), ("b", 35), ("lost", 21)):
        truth = rng.integers(-1, 12, (length, 4)).astype(float) + (name == "lost") * 5
        truth[5:7] = truth[5:7] if name == "lost" else [[NAN] * 4, [0] * 4]
        truths[name], runs[name] = truth.tolist(), []
        for start in range(runs_each):
            boxes = truth[start:] + rng.integers(-6, 7, (length - start, 4)) / 2 + (name == "lost") * 300
            boxes[rng.random(len(boxes)) < 0.15] = NAN
            runs[name].append(boxes.tolist())
    return truths, runs


def otb_root(folder, truths):
    return data.write_json(folder / "OTB100.json", {name: {"gt_rect": rows} for name, rows in truths.items()})


@pytest.mark.parametrize(("convention", "protocol"), [("pysot", "ope"), ("matlab", "ope"), ("matlab", "tre")])
def test_otb_curves_equal_the_plain_loops(tmp_path, target, convention, protocol):
    truths, runs = otb_scene(1, 20 if protocol == "tre" else 1)
    settings = {"convention": convention, "protocol": protocol, **target._asdict()}
    result = gpueval.score(runs, "otb100", root=otb_root(tmp_path, truths), **settings)
    success, precision = reference.otb_means(truths, runs, convention == "matlab")
    np.testing.assert_allclose(result.curves["success"]["success"], success, rtol=0, atol=1e-12)
    np.testing.assert_allclose(result.curves["precision"]["precision"], precision, rtol=0, atol=1e-12)
    assert result.metrics["precision@20"] == pytest.approx(precision[20]) and result.convention == convention


def test_a_perfect_tracker_scores_20_of_21_and_rounding_is_optional(tmp_path):
    root = otb_root(tmp_path, {"a": [[5, 5, 4, 4]] * 3})
    near = {"a": torch.tensor([[5.4, 4.6, 4.4, 4]] * 3)}
    assert gpueval.score(near, "otb100", root=root, round_boxes=True).metrics["success_auc"] == pytest.approx(20 / 21)
    assert gpueval.score(near, "otb100", root=root).metrics["success_auc"] < 0.7


def test_matlab_leaves_an_all_zero_curve_out_of_the_mean(tmp_path):
    root = otb_root(tmp_path, {"a": [[5, 5, 4, 4]] * 2, "b": [[0, 5, 4, 4]] * 2})
    result = gpueval.score({name: [[5, 5, 4, 4]] * 2 for name in "ab"}, "otb100", root=root, convention="matlab")
    assert result.metrics["success@0.5"] == 1 and "left out of the means" in result.warnings[-1]


@pytest.fixture(params=["otb100", "vot2018"])
def scene(request, tmp_path):
    """A function from a number of copies to their scoring."""

    def made(copies, backend="torch"):
        if request.param == "otb100":
            truths, runs = otb_scene(0, 1)
            videos, options = {name: {"gt_rect": rows} for name, rows in truths.items()}, {"convention": "matlab"}
        else:
            (videos, runs), options = vot_scene(0, 0.1), {"eao_interval": (4, 40)}
        videos, runs = ({f"{k}{n}": v for n in range(copies) for k, v in own.items()} for own in (videos, runs))
        root, cpu = data.write_json(tmp_path / "truth.json", videos), torch.device("cpu")
        return scoring(request.param, root, runs, cpu, backend, **options)[2]

    return made


def test_scoring_makes_no_tensor_off_the_device(scene):
    score = scene(1)
    expected = score().metrics
    with torch.device("meta"):
        np.testing.assert_equal(score().metrics, expected)


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.triton_on_cpu)])
def test_the_work_is_the_same_at_ten_times_the_frames(scene, backend, monkeypatch):
    monkeypatch.setitem(vot_ops._PAIRS_PER_CHUNK, "cpu", vot_ops._PAIRS_PER_CHUNK["cuda"])
    if backend == "triton":  # only the launch is counted, and running it would take minutes
        monkeypatch.setattr(
            "gpueval.kernels.launch.Launch.run", lambda launch: [t.fill_(1) for t in launch.arguments[2:4]]
        )
    few, many = scene(1, backend), scene(10, backend)
    work = work_done(few)
    assert work == work_done(many)
    assert work["host reads"] <= 10 and work["launches"] == (backend == "triton")


CASES = "otb-frames otb-sre otb-tre otb100-ccot otb100-siamrpnpp vot-frames vot2018-siamrpnpp vot2018-updt-15runs"


@pytest.mark.parametrize("name", [*CASES.split(), "vot2019-lighttrack"])
def test_real_results_score_as_in_the_official_tools(cases, device, name):
    folder = cases("tracking") / name
    case = json.loads((folder / "case.json").read_text())

    def check(expected, **options):
        result = gpueval.score(folder / case["results"], case["benchmark"], root=folder / case["root"], **options)
        assert {key: result.metrics[key] for key in expected} == pytest.approx(expected, abs=case["tolerance"])
        return result

    by_sequence = {f"success_auc/{key}": value for key, value in case.get("per_sequence_success_auc", {}).items()}
    result = check(case["expected"] | case.get("eao_by_tag", {}) | by_sequence, device=device, **case["options"])
    assert result.comparable == (name.startswith("otb100") or name.endswith(("siamrpnpp", "lighttrack")))
    assert bool(result.warnings) != result.comparable
    for tool, other in case.get("other_references", {}).items():
        if tool.startswith("OTB MATLAB"):
            check(other["values"], convention="matlab", device=device)


def test_the_official_layout_gets_pysots_attributes_and_the_subsets(cases):
    folder = cases("tracking") / "otb100-siamrpnpp"
    results, official = folder / "results" / "SiamRPN++", cases("tracking") / "otb100-ccot"
    expected = json.loads((folder / "case.json").read_text())["expected"]
    metrics = gpueval.score(results, "otb100", root=official).metrics
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=1e-6)
    for subset, targets in (("otb50", 50), ("otb2013", 51)):
        result = gpueval.score(results, subset, root=official)
        own = [metrics[f"success_auc/{name}"] for name in result.details["sequences"]]
        assert result.comparable and len(own) == targets
        assert result.metrics["success_auc"] == pytest.approx(np.mean(own))


def test_tre_starts_equal_the_matlab_toolkits(cases):
    extras = cases("tracking") / "extras"
    expected = json.loads((extras / "otb100_tre_start_frames.json").read_text())
    videos = read_otb(cases("tracking") / "otb100-ccot", "otb100", None, None)
    assert [video.name for video in videos] == list(TARGETS)
    first_images = {"BlurCar1": 247, "BlurCar3": 3, "BlurCar4": 18, "David": 300, "Tiger1": 6}
    for video in videos:
        rows = temporal_starts(candidates(video), len(video))
        assert [row + first_images.get(video.name, 1) for row in rows] == expected[video.name]["computed"], video.name
    for name, spans in json.loads((extras / "otb100_init_omit.json").read_text()).items():
        first = first_images.get(name, 1)
        hidden = {image - first for low, high in spans for image in range(max(low, first), high + 1)}
        assert {row for rows in hidden_rows(name) for row in rows} == hidden


def test_sre_boxes_equal_the_matlab_toolkits(cases):
    lines = (cases("tracking") / "extras" / "otb_sre_init_boxes.csv").read_text().splitlines()[1:]
    assert len(lines) == 48
    for row in csv.reader(lines):
        assert shifted_box(list(map(float, row[:4])), row[6], int(row[4]), int(row[5])) == list(map(float, row[7:]))
