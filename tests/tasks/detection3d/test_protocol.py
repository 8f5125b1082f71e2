import math

import pytest
import torch

from gpueval.ops import groups
from gpueval.ops.curves import kept_places
from gpueval.structures.tables import GroundTruth
from gpueval.tasks.detection3d.options import KittiRules
from gpueval.tasks.detection3d.protocols.kitti.protocol import KittiProtocol
from gpueval.tasks.detection3d.protocols.kitti.rules import RECALL_TARGETS
from tests.proofs import work_done
from tests.tasks.detection3d import data, reference
from tests.tasks.detection3d.data import thing

CLASSES = ["Car", "Pedestrian", "Van", "Person_sitting"]


def score_tables(detections, labels, frames, categories=("Car", "Pedestrian", "Cyclist"), backend="torch"):
    protocol = KittiProtocol(KittiRules(categories=categories))
    return protocol.score(GroundTruth(labels, range(frames)), detections, backend)


def score(scene, categories=("Car",), device="cpu", backend="torch"):
    return score_tables(*data.tables(scene, device), len(scene), categories, backend)


def test_crowded_scenes_agree_with_the_plain_loops(target):
    for seed in range(40 if target.backend == "torch" else 3):
        scene = data.crowded_scene(seed, frames=1 + seed % 5)
        expected = pytest.approx(reference.metrics(scene, CLASSES), abs=1e-10, nan_ok=True)
        assert score(scene, CLASSES, *target).metrics == expected


def test_a_scene_with_more_labels_than_slots_agrees_too():
    scene = data.crowded_scene(0, frames=110)
    scores = score(scene)
    assert scores.metrics == pytest.approx(reference.metrics(scene, ["Car"]), abs=1e-10)
    assert not any("Car hard" in warning for warning in scores.warnings)


def test_the_thresholds_are_those_of_the_walk(device):
    sizes = [(m, n) for n in (*range(130), 200, 280, 1000, 7874) for m in {0, n // 3, n * 9 // 10, max(n - 1, 0), n}]
    places, used = kept_places(
        *torch.tensor(sizes, device=device).T, torch.tensor(RECALL_TARGETS, dtype=float, device=device)
    )
    assert [own[mask].tolist() for own, mask in zip(places, used, strict=True)] == [
        reference.kept_places(*size) for size in sizes
    ]


@pytest.mark.parametrize(("frames", "r11", "r40"), [(1, 1 / 11, 0), (40, 10 / 11, 0.975), (41, 1, 1), (995, 1, 1)])
def test_perfect_results_reach_1_only_with_41_labels(frames, r11, r40):
    scores = score([([thing()], [thing()])] * frames)
    assert scores.metrics == pytest.approx({name: r11 if "R11" in name else r40 for name in scores.metrics})
    assert any("Fewer than 41" in warning for warning in scores.warnings) == (frames < 41)
    assert next(iter(scores.metrics)) == "Car/3d@0.70/moderate/R40" and len(scores.metrics) == 36


def test_dont_care_forgives_in_the_image_only():
    stray = thing(box=(200, 0, 300, 50), solid=(9, 1.5, 20, 3.9, 1.5, 1.6, 0))
    curves = score([([thing(), thing("DontCare", (200, 0, 300, 50), data.NO_3D)], [thing(), stray])]).curves
    assert [curves[f"PR/Car/{kind}@0.70/easy"]["precision"][0] for kind in ("bbox", "aos", "bev", "3d")] == [
        1,
        1,
        0.5,
        0.5,
    ]
    assert curves["PR/Car/3d@0.70/easy"]["score"][0] == 1 and math.isnan(curves["PR/Car/3d@0.70/easy"]["score"][1])


def test_a_threshold_at_which_nothing_counts_is_nan_with_a_warning():
    # The Van takes the small detection by score, and then the Car's by overlap.
    scores = score([([thing("Van", (0, 0, 100, 45)), thing()], [thing(box=(0, 0, 100, 39), score=2), thing()])])
    assert math.isnan(scores.metrics["Car/bbox@0.70/easy/R11"])
    assert any("NaN" in warning for warning in scores.warnings)


@pytest.mark.parametrize("scene", [[([], [])], [([thing()], [])], [([], [thing()])]])
def test_nothing_on_either_side_scores_0(target, scene):
    assert list(score(scene, ["Car"], *target).metrics.values()) == [0] * 36


def test_chunks_and_the_order_of_frames_change_nothing(monkeypatch):
    tables = data.tables(data.crowded_scene(1, 9))
    whole = score_tables(*tables, 9, CLASSES).metrics
    monkeypatch.setattr(groups, "PAIRS_PER_CHUNK", 7)
    monkeypatch.setattr("gpueval.tasks.detection3d.protocols.kitti.matching._CPU_LABELS", 5)
    shuffled = (own.take((own.frame % 3).argsort(stable=True)) for own in tables)
    assert score_tables(*shuffled, 9, CLASSES).metrics == whole


def test_no_tensor_is_made_without_a_device():
    tables = data.tables(data.crowded_scene(3))
    expected = score_tables(*tables, 4).metrics
    with torch.device("meta"):
        assert score_tables(*tables, 4).metrics == expected


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.triton_on_cpu)])
def test_ten_times_the_frames_take_the_same_operations_and_host_reads(backend):
    def work(copies):
        tables = data.tables(data.crowded_scene(0, 2) * copies)
        return work_done(lambda: score_tables(*tables, 2 * copies, backend=backend))

    usual = work(1)
    assert usual == work(10) and 0 < usual["host reads"] <= 10
