import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import gpueval
from gpueval.datasets.posetrack.annotations import read_split, sequence_files
from gpueval.datasets.posetrack.pairing import Pairing
from gpueval.datasets.posetrack.results import read_results
from gpueval.ops import groups
from gpueval.structures.joints import JOINTS
from gpueval.tasks.pose.options import PoseTrackRules
from gpueval.tasks.pose.protocols.posetrack import timeline
from gpueval.tasks.pose.protocols.posetrack.protocol import PoseTrackProtocol
from tests.proofs import work_done
from tests.tasks.pose import data, reference
from tests.tasks.pose.conftest import same, warned
from tests.tasks.pose.data import figure, frame

A, B = figure(0, 50, 50), figure(1, 150, 50)


def tables(files):
    split = read_split(files.annotations, sequence_files(files.annotations))
    return read_results(files.write(), Pairing(split, len(split.names), True), None)[0], split.truth


@pytest.mark.parametrize("year", [17, 18, 21])
def test_random_crowds_agree_with_the_plain_loops_and_motmetrics(make, target, year):
    for seed in range(24) if target.backend == "torch" else [year % 2]:
        sequences, official = data.crowd(seed, 1 + seed % 3, odd_points=year == 17), seed % 2 == 0
        convention = "official" if official else "corrected"
        metrics = make(sequences, year).score(convention=convention, **target._asdict()).metrics
        for name, values in (
            reference.average_precision(sequences, year == 21) | reference.clear(sequences, official)
        ).items():
            got = [metrics[f"{name}/{joint}"] for joint in JOINTS]
            np.testing.assert_allclose(got, values, rtol=0, atol=1e-12, err_msg=f"{name}, seed {seed}")
        for name, value in reference.hota(sequences, official).items() if year == 21 else ():
            assert metrics[name] == pytest.approx(value, abs=1e-12), f"{name}, seed {seed}"


def test_ties_that_hang_on_the_last_bit_of_a_square_root(make):
    sequences = data.crowd(109, frames=10)
    metrics = make(sequences).score(convention="corrected").metrics
    assert [metrics[f"MOTA/{joint}"] for joint in JOINTS] == pytest.approx(reference.clear(sequences, False)["MOTA"])


def test_a_track_id_that_the_ground_truth_repeats_is_named(make):
    result = make([[frame([A, B | {"track": 0}], [A, B])] * 2]).score()
    assert result.metrics["mAP"] == 1 and warned(result, "track_id 0 twice in frame images/val/000000_test/000000.jpg")


def test_the_conformance_cases(cases):
    paths = sorted(cases("posetrack").glob("*/case.json"))
    assert paths
    for path in paths:
        case, info = json.loads(path.read_text()), json.loads((path.parent / "info.json").read_text())
        metrics = gpueval.score(
            path.parent / case["results"], case["benchmark"], root=path.parent / case["root"]
        ).metrics
        expected = case["expected"] | {name: info[name] for name in ("DetA", "AssA") if name in info}
        expected |= dict.fromkeys(info.get("nan_in_reference", ()), math.nan)
        assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=1e-12, nan_ok=True), path


def test_the_formats_of_2017_and_2018_give_the_same_metrics(make):
    sequences = data.crowd(1, 3)
    old, new = make(sequences, 17), make(sequences, 18)
    assert same(old.score(), new.score()) and same(old.score(new.write()), new.score(old.write()))


def test_a_joint_that_never_occurs_is_named_and_crashes_nothing(make):
    person = A | {"points": A["points"][1:]}
    result = make([[frame([person], [person])] * 3]).score()
    assert result.metrics["mAP"] == pytest.approx(14 / 15) and warned(result, "No ground truth for right_ankle")
    assert result.metrics["MOTA"] == 1 and math.isnan(result.metrics["MOTA/Ankl"])


def test_an_empty_frame_counts_as_in_the_references_with_a_warning_or_truly(make):
    full = frame([A, B], [A, B])
    files = make([[full, frame([A, B], []), full, full]], 21)
    official, corrected = files.score(), files.score(convention="corrected")
    assert official.metrics["MOTA"] == pytest.approx(1 - 2 / 5) and warned(official, "MOTA is 0.6667")
    assert official.metrics["DetA"] == pytest.approx(6 / 14) and warned(official, "HOTA is 0.7500")
    assert [corrected.metrics[name] for name in ("MOTA", "HOTA")] == pytest.approx([6 / 8, 6 / 8])
    assert not warned(corrected, "nobody") and not warned(make([[full] * 3], 21).score(), "nobody")


def test_the_last_frame_counts_for_ap_and_not_for_mota(make):
    files = make([[frame([A], [A]), frame([A], [B])]])
    assert [files.score().metrics[name] for name in ("pose_recall", "MOTA")] == [0.5, 1]
    assert files.score(convention="corrected").metrics["MOTA"] == 0
    single = make([[frame([A], [A])]]).score()
    assert single.metrics["mAP"] == 1 and math.isnan(single.metrics["MOTA"]) and warned(single, "MOTA is undefined")


def test_the_joint_threshold_is_for_tracking_alone(make):
    files = make([[frame([A], [A, figure(1, 150, 50, score=0.2)])] * 3], 21)
    plain, strict = files.score().metrics, files.score(joint_threshold=0.3).metrics
    assert (plain["MOTA"], strict["MOTA"], strict["HOTA"], strict["pose_precision"]) == (0, 1, 1, 0.5)


def test_a_missing_head_box_matters_only_where_there_are_predictions(make):
    files = make([[frame([A], [A]), frame([A], [])]])
    for broken, fails in ((1, False), (0, True)):
        truth = data.documents(files.sequences, "truth")
        del truth[0]["annotations"][broken]["bbox_head"]
        data.write_folder(files.annotations, truth)
        if fails:
            with pytest.raises(gpueval.GpuevalError, match=r"000000\.jpg.*no head box"):
                files.score()
        else:
            assert files.score().metrics["mAP"] == 0.5


def test_no_predictions_at_all(make, target):
    result = make([[frame([A], [], [[(0, 0), (9, 0), (0, 9)]])] * 2], 21).score(**target._asdict())
    assert result.metrics["mAP"] == result.metrics["HOTA"] == 0 and warned(result, "no predicted joints")


def test_chunking_the_pairs_changes_nothing(make, monkeypatch):
    files = make(data.crowd(4), 21)
    whole = files.score()
    monkeypatch.setattr(groups, "PAIRS_PER_CHUNK", 7)
    assert same(files.score(), whole)


def test_a_crowded_frame_gets_the_same_matches_from_a_smaller_matrix(make, monkeypatch):
    poses, truth = tables(make(data.crowd(2, 3), 21))
    noise = torch.rand(poses.points.shape, generator=torch.Generator().manual_seed(0))  # leaves no ties
    scene = replace(poses, points=poses.points + noise), truth, "torch"
    whole = PoseTrackProtocol(PoseTrackRules(kit=True)).measure(*scene)
    monkeypatch.setattr(timeline, "_LARGEST_FULL_MATRIX", 0)
    assert same(PoseTrackProtocol(PoseTrackRules(kit=True)).measure(*scene), whole)


@pytest.mark.parametrize("year", [17, 21])
def test_no_tensor_is_made_without_a_device(make, year):
    scene = *tables(make(data.crowd(3, odd_points=year == 17), year)), "torch"
    protocol = PoseTrackProtocol(PoseTrackRules(kit=year == 21, joint_threshold=0.3))
    expected = protocol.measure(*scene)
    with torch.device("meta"):
        assert same(protocol.measure(*scene), expected)


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.triton_on_cpu)])
@pytest.mark.parametrize("kit", [False, True])
def test_ten_times_the_frames_take_the_same_operations_and_host_reads(make, backend, kit):
    def work(frames):
        scene = tables(make([[frame([A, B], [B, A], [[(0, 0), (99, 0), (0, 99)]])] * frames]))
        return work_done(lambda: PoseTrackProtocol(PoseTrackRules(kit=kit)).measure(*scene, backend))

    few = work(3)
    assert few == work(30) and 0 < few["host reads"] <= 10
