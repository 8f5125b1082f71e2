"""Each toolkit's start box, and pytracking's rules, with stand-ins. tests/toolkits has the real ones."""

import sys
from types import SimpleNamespace

import pytest
import torch

import gpueval
from gpueval import GpuevalError
from tests.tasks.tracking import data
from tests.tasks.tracking.test_evaluate import Batched, Got10k, Pytracking, evaluate

FromPysot = type("Mine", (type("BaseTracker", (data.Static,), {"__module__": "pysot.tracker.base_tracker"}),), {})
NETWORK = {"tracker_config": data.TINY_CONFIG}


@pytest.mark.parametrize(
    ("kind", "options", "shifted", "noted"),
    [
        (FromPysot, {}, True, False),
        (FromPysot, {"shift_start": False}, False, False),
        (FromPysot, {"protocol": "tre"}, False, False),
        (data.Matcher, NETWORK, True, False),
        (data.Static, {}, False, True),
        (data.Static, {"shift_start": False}, False, False),
        (Got10k, {}, False, False),
        (Batched, {}, False, False),
    ],
)
def test_pysots_trackers_get_its_start_box_and_their_likes_a_note(films, tmp_path, kind, options, shifted, noted):
    result = evaluate(kind, "otb100", films, sequences=["gamma"], save=tmp_path, **options)
    x, y, w, h = data.film("gamma")[1][0]
    rows = data.saved_runs(tmp_path)["gamma"]
    assert (rows[0] if "protocol" in options else rows)[0] == [x + shifted / 2, y + shifted / 2, w, h]
    assert result.details["shift_start"] == shifted and ("shift_start=True" in " ".join(result.warnings)) == noted


@pytest.mark.parametrize(("shift_start", "offset"), [(None, 0), (True, 0), (False, -0.5)])
def test_vots_start_box_can_be_got10ks(films, tmp_path, shift_start, offset):
    evaluate(Got10k, "vot2018", films, sequences=["beta"], save=tmp_path, shift_start=shift_start)
    x, y, w, h = data.film("beta")[1][0]
    assert data.saved_runs(tmp_path)["beta_001"][1] == [x + offset, y + offset, w, h]


def test_pysots_network_brings_its_settings(films, monkeypatch):
    monkeypatch.setitem(sys.modules, "pysot.core.config", SimpleNamespace(cfg=data.TINY_CONFIG))
    builder = type("ModelBuilder", (data.Matcher,), {"__module__": "pysot.models.model_builder"})
    expected = evaluate(data.Matcher(), "otb100", films, sequences=["delta"], **NETWORK).metrics
    assert evaluate(builder(), "otb100", films, sequences=["delta"]).metrics == expected


def test_pytrackings_wrapper_makes_a_quiet_tracker_for_each_run(films):
    made = []
    wrapper = SimpleNamespace(
        name="dimp",
        tracker_class=Pytracking,
        get_parameters=lambda: SimpleNamespace(visualization=True, debug=2),
        create_tracker=lambda parameters: made.append(vars(parameters)) or Pytracking(),
    )
    assert evaluate(wrapper, "otb100", films, limit=2).details["adapter"] == "pytracking"
    assert made == [{"visualization": False, "debug": 0}] * 3  # the first only tells the kind
    wrapper.tracker_class = None
    with pytest.raises(GpuevalError, match="pytracking has no tracker 'dimp'"):
        evaluate(wrapper, "otb100", films)


@pytest.mark.parametrize(("convention", "noted"), [(None, True), ("pysot", False), ("pytracking", False)])
def test_a_pytracking_tracker_is_told_of_its_convention(films, convention, noted):
    result = evaluate(Pytracking, "otb100", films, sequences=["delta"], convention=convention)
    assert ("convention='pytracking'" in " ".join(result.warnings)) == noted


def test_pytrackings_rules_on_boxes_worked_out_by_hand(tmp_path, device):
    box, edge, far = [10, 10, 10, 10], [0, 10, 10, 10], [90, 90, 10, 10]
    videos = {"a": {"gt_rect": [box] * 4 + [edge]}, "b": {"gt_rect": [edge]}}
    # The first row is replaced, the second cut to the truth, and the third to no width, so it repeats the second.
    runs = {"a": [far, [10.9, 10.9, 10.9, 10.9], [50, 50, 0.9, 9], [15.9, 10, 10, 10], edge], "b": [edge]}
    root = data.write_json(tmp_path / "OTB100.json", videos)
    metrics = gpueval.score(runs, "otb100", root=root, convention="pytracking", device=device).metrics
    assert metrics["success_auc"] == pytest.approx((3 * 20 + 7) / 21 / 5 / 2)  # an IoU of 1/3 is above 7 thresholds
    assert metrics["precision@20"] == pytest.approx(4 / 5 / 2)
    with pytest.raises(GpuevalError, match="pytracking has no TRE"):
        gpueval.score(runs, "otb100", root=root, convention="pytracking", protocol="tre")


def test_whole_pixels_cost_siamrpn_what_they_do_in_pytracking(cases):
    case = cases("tracking") / "otb100-siamrpnpp"
    result = gpueval.score(case / "results/SiamRPN++", "otb100", root=case / "OTB100", convention="pytracking")
    # From pytracking 7eb9e74's own writer and analysis, which tests/toolkits runs on these files.
    assert result.metrics["success_auc"] == pytest.approx(0.691600, abs=1e-6) and result.comparable


def test_pytracking_gets_files_of_its_own_which_never_go_stale(films, tmp_path):
    data.write_rows(tmp_path / "Jogging/groundtruth_rect.2.txt", [[1.9, 2.5, 9, 9]] * 9)
    (tmp_path / "Jogging/img").symlink_to(films / "OTB100/delta/img")
    evaluate(Pytracking, "otb100", tmp_path, save=tmp_path / "out", convention="pytracking")
    assert data.file_rows(file := tmp_path / "out/pytracking/Jogging_2.txt") == [[1, 2, 9, 9]] * 9
    evaluate(Pytracking, "otb100", tmp_path, save=tmp_path / "out")
    assert not file.exists() and file.with_suffix(".old").exists()


def test_mobilenet_has_the_names_and_sizes_of_pysots_checkpoint():
    config = {
        "TRACK": {},
        "BACKBONE": {"TYPE": "mobilenetv2", "KWARGS": {"used_layers": [3, 5, 7], "width_mult": 1.4}},
        "ADJUST": {"KWARGS": {"in_channels": [44, 134, 448], "out_channels": [8] * 3}},
        "RPN": {"KWARGS": {"anchor_num": 5, "in_channels": [8] * 3}},
    }
    network = gpueval.load_model("siamrpn", config=config)
    assert network.state_dict()["backbone.layer7.0.conv.6.weight"].shape == (448, 1344, 1, 1)
    with torch.no_grad():
        network.template(torch.zeros(1, 3, 127, 127))
        assert network.track(torch.zeros(1, 3, 255, 255))["loc"].shape == (1, 20, 25, 25)
