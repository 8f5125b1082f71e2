"""Stage times, anchor coverage, and recovery after a restart."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from torchvision.ops import box_convert, box_iou

import gpueval
from gpueval.networks.pysot_config import read_config
from gpueval.tasks.tracking.adapters import siamrpn
from tests.tasks.tracking import data
from tests.tasks.tracking.test_analysis import BOX, score_vot
from tests.tasks.tracking.test_evaluate import evaluate


@pytest.fixture
def costs(monkeypatch):
    """`costs(owner, name, seconds)` makes that function the only kind of thing that moves the stopwatch's clock."""
    clock = type("Clock", (), {"now": 0.0, "perf_counter": lambda self: self.now})()
    monkeypatch.setattr("gpueval.engine.timing.time", clock)

    def charge(owner, name, seconds):
        function, prices = getattr(owner, name), iter(seconds)

        def charged(*arguments, **keywords):
            clock.now += next(prices)
            return function(*arguments, **keywords)

        monkeypatch.setattr(owner, name, charged)

    return charge


def test_each_frame_has_its_own_time(films, tmp_path, costs):
    costs(data.Static, "track", itertools.count(1))
    result = evaluate(data.Static(), "otb100", films, sequences=["beta", "delta"], save=tmp_path, device="cpu")
    times = pd.read_csv(tmp_path / "stage_times.csv")
    assert times["sequence"].tolist() == ["beta"] * 24 + ["delta"] * 9 and set(times["run"]) == {1}
    assert times["frame"].tolist() == [*range(1, 25), *range(1, 10)]
    assert times["model"].tolist() == [*range(24), 0, *range(24, 32)]
    for own in (result, gpueval.load_result(tmp_path)):
        slowest = own.diagnose().tables["slowest frames"][0]
        assert slowest == {"sequence": "delta", "frame": 9, "model ms": 31000, "total ms": 31000}


def test_siamrpns_stages_are_timed_apart_and_shared_by_a_batch(films, tmp_path, costs):
    for owner, name, seconds in (
        (siamrpn, "crop_squares", 2),
        (data.Matcher, "track", 8),
        (siamrpn, "follow_anchors", 4),
    ):
        costs(owner, name, itertools.repeat(seconds))
    options = {"sequences": ["beta", "delta"], "tracker_config": data.TINY_CONFIG, "device": "cpu"}
    result = evaluate(data.Matcher(), "otb100", films, save=tmp_path, **options)
    times = pd.read_csv(tmp_path / "stage_times.csv")[["preprocessing", "model", "postprocessing"]]
    assert times[:24].to_numpy().tolist() == [[1, 0, 0]] + [[1, 4, 2]] * 8 + [[2, 8, 4]] * 15
    assert times.sum().to_dict() == {stage: result.timings[stage] for stage in times}


def test_skipped_frames_have_no_time_and_files_no_stages(films, tmp_path, device):
    options = {"sequences": ["alpha"], "device": device}
    evaluate(data.Matcher(), "vot2018", films, repetitions=2, tracker_config=data.TINY_CONFIG, save=tmp_path, **options)
    rows, times = data.saved_runs(tmp_path)["alpha_002"], pd.read_csv(tmp_path / "stage_times.csv")
    assert [0] in rows and times["frame"][times["run"] == 2].tolist() == [n for n, r in enumerate(rows, 1) if r != [0]]
    tables = gpueval.score(tmp_path, "vot2018", root=films, **options).diagnose().tables
    assert not {"time per frame", "anchors"} & tables.keys()


def test_anchor_coverage_equals_trying_every_anchor(films, tmp_path):
    config = data.TINY_CONFIG | {"ANCHOR": {"STRIDE": 2, "RATIOS": [0.5, 1], "SCALES": [3, 5]}}
    anchors, rng = siamrpn.anchor_table(read_config(config))[:4].T, np.random.default_rng(0)
    truth = np.concatenate([rng.uniform(20, 45, (31, 2)), rng.uniform(5, 20, (31, 2))], 1)
    truth[7] = 0  # absent, so that neither this frame nor the next is judged
    data.write_rows(tmp_path / "a/groundtruth_rect.txt", truth.tolist())
    (tmp_path / "a/img").symlink_to(films / "OTB100/alpha/img")

    class Blank(data.Matcher):
        def track(self, crops):
            return {"cls": torch.zeros(1, 2, len(anchors)), "loc": torch.zeros(1, 4, len(anchors))}

    best, shapes = [], []
    for before, box in itertools.pairwise(box_convert(torch.from_numpy(truth), "xywh", "cxcywh")):
        if before.any() and box.any():
            seen = torch.cat([box[:2] - before[:2], box[2:]]) * 15 / (before[2:] + before[2:].mean()).prod().sqrt()
            overlap, winner = box_iou(*(box_convert(own, "cxcywh", "xyxy") for own in (anchors, seen[None]))).max(0)
            best.append(overlap.item())
            shapes += ["{:g} x {:g}".format(*anchors[winner.item(), 2:])] * (overlap.item() > 0)

    evaluate(Blank(), "otb100", tmp_path, tracker_config=config, save=tmp_path / "out", device="cpu")
    tables, best = gpueval.load_result(tmp_path / "out").diagnose().tables, np.array(best)
    every, good, _, bad, beyond = tables["anchor coverage"]
    assert every["best anchor's IoU"] == pytest.approx(best.mean(), abs=1e-6) and len(best) == 28
    assert good["share of frames"] == (best > 0.6).mean() > 0 and bad["share of frames"] == (best < 0.3).mean() > 0
    assert 0 < beyond["share of frames"] < 1
    shares = {row["best anchor"]: row["share of frames"] for row in tables["anchors"]}
    assert shares == {name: shapes.count(name) / 28 for name in ("6 x 3", "10 x 5", "6 x 6", "10 x 10")}


def test_each_restart_is_listed_with_how_it_went(tmp_path):
    restart, poor = [[2], *[[0]] * 4, [1]], [20, 20, 9, 20]  # in pixels, 10 / 41 of the truth
    runs = {
        "a": [[1], *restart, BOX, *restart, *[BOX] * 6, *restart, poor, poor],
        "b": [[1], BOX, *restart],
        "c": [[1], [2], [0]],
    }
    tables = score_vot(tmp_path, runs).diagnose().tables
    assert [tuple(row.values()) for row in tables["restarts"]] == [
        ("a", 7, "no", 1 / 5, 1, "a failure"),
        ("a", 14, "yes", 1, 6, "a failure"),
        ("a", 26, "no", pytest.approx(10 / 41), 2, "the end"),
    ]
    assert [row["value"] for row in tables["recovery"]] == [3, 1, 1 / 3, 1 / 3, 2]
    assert "restarts" not in score_vot(tmp_path, {"a": [[1], BOX]}).diagnose().tables
