"""OpenCV's MIL and SiamRPN on real frames, laid out as each later benchmark. got10k and vot-toolkit read the files."""

import itertools
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch

import gpueval
from tests.tasks.tracking.data import write_rows
from tests.tasks.tracking.layouts import LATER, SCORED_SPLIT, mask_line, random_region, write_video

pytestmark = pytest.mark.toolkit

CLIPS = {"bike1": slice(0, 7), "boat1": slice(40, 70, 6)}  # names that got10k's list of UAV123 has


@pytest.fixture(params=["opencv", "siamrpn"])
def run(request, cases, tmp_path):
    """`run(benchmark)` lays the clips out in tmp_path/data, and saves the tracker's results in tmp_path/ours."""
    source, tracker = cases("tracking") / "otb-frames/OTB100/Crossing", cv2.TrackerMIL_create
    boxes, images = np.loadtxt(source / "groundtruth_rect.txt").astype(int), sorted((source / "img").iterdir())
    if request.param == "siamrpn":
        torch.manual_seed(0)
        tracker = gpueval.load_model("siamrpn", config=cases("models") / "siamrpn-alexnet.yaml")
        for name, weight in tracker.named_parameters():
            weight.data *= 0.01 if ".head." in name else 1  # or the untrained network leaves its target at once

    def evaluate(benchmark, **options):
        root = tmp_path / "data"
        for name, frames in CLIPS.items():
            write_video(benchmark, root, name, boxes[frames].tolist(), images[frames], absent=[2])
        options |= {"root": root} | SCORED_SPLIT.get(benchmark, {})
        result = gpueval.evaluate(tracker, benchmark, save=tmp_path / "ours", progress=False, **options)
        assert gpueval.score(tmp_path / "ours", benchmark, **options).metrics == result.metrics
        assert next(iter(result.metrics.values())) > 0 and result.details["adapter"] == request.param
        return result.metrics

    return evaluate


def report(experiment, dataset, folder):
    """Of an experiment whose constructor would ask for the whole data set."""
    own = object.__new__(experiment)
    vars(own).update(dataset=dataset, result_dir=str(folder), report_dir=str(folder / "reports"), subset="val")
    vars(own).update(nbins_iou=21, nbins_ce=51, plot_curves=lambda *_: None)
    return own.report(["ours"])["ours"]["overall"]


class Clips(list):
    seq_names = tuple(CLIPS)


@pytest.mark.parametrize("benchmark", LATER[:5])
def test_got10k_agrees_on_one_pass(package, run, benchmark, tmp_path, monkeypatch):
    datasets, root = package("got10k.datasets"), tmp_path / "data"
    metrics = run(benchmark, convention="got10k")
    if benchmark in ("uav123", "nfs"):
        kind, version = (datasets.UAV123, "UAV123") if benchmark == "uav123" else (datasets.NfS, 30)
        monkeypatch.setattr(kind, "_check_integrity", lambda *_: None)
        if benchmark == "uav123":  # it would count the real sequences' images
            monkeypatch.setattr(
                kind, "__getitem__", lambda own, n: (None, np.loadtxt(own.anno_files[n], delimiter=","))
            )
        dataset = kind(str(root), version)
    else:  # its release has no LaSOT or TNL2K
        dataset = Clips((None, np.loadtxt(path, delimiter=",")) for path in sorted(root.rglob("groundtruth.txt")))
    theirs = report(package("got10k.experiments").ExperimentUAV123, dataset, tmp_path)
    ours = [metrics[name] for name in ("success_auc", "precision@20", "success@0.5")]
    assert ours == pytest.approx(
        [theirs[key] for key in ("success_score", "precision_score", "success_rate")], abs=1e-12
    )


def test_got10k_agrees_on_its_own_benchmark(package, run, tmp_path):
    metrics = run("got10k")
    write_rows(tmp_path / "data/val/list.txt", [[name] for name in CLIPS])
    for name, label in itertools.product(CLIPS, ("absence", "cut_by_image")):
        write_rows(tmp_path / "data/val" / name / f"{label}.label", [[0]])
    dataset = package("got10k.datasets").GOT10k(str(tmp_path / "data"), "val")
    theirs = report(package("got10k.experiments").ExperimentGOT10k, dataset, tmp_path)
    assert [metrics["ao"], metrics["success@0.5"]] == pytest.approx([theirs["ao"], theirs["sr"]], abs=1e-12)


def test_trackingnets_files_score_the_same(run):
    assert run("trackingnet")["precision_auc"] > 0


@pytest.fixture
def vot(package, tmp_path):
    """`vot(experiment)` is what the toolkit's analyses ask of an experiment, and the sequences."""
    results = package("vot.tracker.results")
    from vot.dataset.common import read_sequence
    from vot.workspace.storage import LocalStorage

    def load(name):
        def of(_, sequence):
            return results.Results(LocalStorage(str(tmp_path / "ours" / name / sequence.name)))

        def gather(_, sequence):
            return [results.Trajectory.read(of(None, sequence), f"{sequence.name}_001")]

        sequences = [read_sequence(str(folder)) for folder in sorted((tmp_path / "data").iterdir())]
        return SimpleNamespace(results=of, gather=gather, anchor="anchor"), sequences

    return load


def anchor_metrics(vot, high):
    from vot.analysis import multistart

    experiment, sequences = vot("baseline")
    each = [multistart.AccuracyRobustness().subcompute(experiment, None, own, []) for own in sequences]
    curves = [multistart.EAOCurves(high=high + 1).subcompute(experiment, None, own, []) for own in sequences]
    (curve,) = multistart.EAOCurve(high=high + 1).aggregate(None, sequences, curves)
    return [np.mean(curve[2:]), *multistart.AverageAccuracyRobustness().aggregate(None, sequences, each)[:2]]


def test_vot_toolkit_agrees_on_vot2020(vot, run):
    assert list(run("vot2020", eao_interval=(2, 6)).values())[:3] == pytest.approx(anchor_metrics(vot, 6), abs=1e-12)


def test_vot_toolkit_agrees_on_long_term_tracking(vot, run):
    from vot.analysis import longterm

    metrics, (experiment, sequences) = run("vot2018-lt", convention="vot-toolkit"), vot("longterm")
    runs = [experiment.gather(None, own)[0] for own in sequences]
    scores = [[own.properties(frame).get("confidence", 0) for frame in range(len(own))] for own in runs]
    levels = longterm.determine_thresholds(np.concatenate(scores), 100)
    each = zip([own.regions() for own in runs], scores, sequences, strict=True)
    precision, recall = np.mean([longterm.compute_tpr_curves(*own, levels) for own in each], 0)
    assert metrics["f_score"] == pytest.approx((2 * precision * recall / (precision + recall)).max(), abs=1e-9)


def test_vot_toolkit_reads_a_trackers_masks(vot, tmp_path):
    class Noise:
        def start(self, slots, frames, boxes):
            pass

        def step(self, slots, frames):
            return {"masks": torch.rand(len(slots), 10, 12) < torch.rand(len(slots), 1, 1) ** 4}

    rng = np.random.default_rng(0)
    cv2.imwrite(str(image := tmp_path / "blank.jpg"), np.zeros((10, 12, 3), np.uint8))
    truth = [mask_line(rng.random((7, 8)) < 0.7, *rng.integers(0, 6, 2)) for _ in range(90)]
    write_video("vot2020", tmp_path / "data", "a", truth, [image] * 90, anchors={0: 1, 40: 1, 70: -1})
    result = gpueval.evaluate(Noise(), "vot2020", root=tmp_path / "data", save=tmp_path / "ours", eao_interval=(2, 99))
    assert list(result.metrics.values())[:3] == pytest.approx(anchor_metrics(vot, 99), abs=1e-12)


def test_vot_toolkit_gives_the_same_overlaps(vot, tmp_path):
    from vot.region import calculate_overlaps
    from vot.region.io import read_trajectory

    from gpueval.ops.region_iou import region_overlap
    from tests.ops.test_region_iou import table

    rng = np.random.default_rng(1)
    sides = [[random_region(rng) for _ in range(20_000)] for _ in range(2)]
    for number, side in enumerate(sides):
        write_rows(tmp_path / f"{number}.txt", [[own] if isinstance(own, str) else own for own in side])
    theirs = calculate_overlaps(*(read_trajectory(str(tmp_path / f"{number}.txt")) for number in range(2)), (12, 10))
    sizes = torch.tensor([[12, 10]]).expand(20_000, 2)
    assert region_overlap(*(table(side, "cpu") for side in sides), sizes, "torch").tolist() == theirs
