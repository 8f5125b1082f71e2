"""Each test plants a fault, and the diagnosis has to name it."""

import time

import pytest

import gpueval
from tests.report.scenes import FRAMES, perfect_detections, score
from tests.tasks.detection.voc import data, reference


def moved(box, right, down):
    return [box[0] + right, box[1] + down, box[2] + right, box[3] + down]


def errors(diagnosis):
    return {row["kind"]: (row["count"], row["AP regained"]) for row in diagnosis.tables["errors"] if row["count"]}


def test_a_perfect_detector_has_no_errors(tmp_path):
    diagnosis = score(tmp_path, perfect_detections()).diagnose()
    assert errors(diagnosis) == {} and len(diagnosis.findings) == 2  # the threshold and the time
    assert "F1 is 1.00" in diagnosis.findings[0]


def test_boxes_shifted_down_and_right(tmp_path):
    diagnosis = score(tmp_path, [(*row[:3], moved(row[3], 15, 16)) for row in perfect_detections()]).diagnose()
    assert errors(diagnosis) == {"poor localisation": (36, 1)}
    assert "shifted down by 20% and right by 25%" in diagnosis.findings[1]


def test_two_classes_swapped(tmp_path):
    diagnosis = score(tmp_path, [(f, (1, 0, 2)[label], s, box) for f, label, s, box in perfect_detections()]).diagnose()
    assert errors(diagnosis) == {"wrong class": (24, pytest.approx(2 / 3))}
    assert sum("cat and dog look swapped" in finding for finding in diagnosis.findings) == 1


@pytest.mark.parametrize(
    ("kind", "extra"),
    [
        ("duplicate", lambda label, box: (label, moved(box, 2, 0))),
        ("background", lambda label, box: (label, moved(box, 0, 300))),
        ("wrong class and place", lambda label, box: ((label + 1) % 3, moved(box, 30, 0))),
    ],
)
def test_extra_detections_gain_what_they_cost(tmp_path, kind, extra):
    extras = [
        (frame, extra(label, box)[0], s - 0.001, extra(label, box)[1]) for frame, label, s, box in perfect_detections()
    ]
    result = score(tmp_path, perfect_detections() + extras)
    assert errors(result.diagnose()) == {kind: (36, pytest.approx(1 - result.metrics["mAP"]))}
    assert f"'{kind}'" in result.diagnose().findings[0]


@pytest.mark.parametrize(("frames", "gain"), [(6, 5 / 11), (0, 1)])
def test_misses(tmp_path, frames, gain):
    diagnosis = score(tmp_path, [row for row in perfect_detections() if row[0] < frames]).diagnose()
    assert errors(diagnosis) == {"missed": (3 * (FRAMES - frames), pytest.approx(gain))}
    assert "'missed'" in diagnosis.findings[0]


@pytest.mark.parametrize("seed", range(5))
def test_the_best_threshold_is_that_of_a_search_over_all(tmp_path, seed):
    objects, detections = data.random_scene(seed)
    rows = score(tmp_path, detections, objects, 6).diagnose().tables["thresholds"]
    for label, row in enumerate(rows):
        own, truth = ([(f, *rest) for f, of, *rest in table if of == label] for table in (detections, objects))

        def f1(threshold, own=own, truth=truth):
            recall, precision = (
                curve[-1] for curve in reference.class_curve([d for d in own if d[1] >= threshold], truth)
            )
            return 2 * recall * precision / (recall + precision) if recall > 0 else 0

        best = max((f1(detection[1]) for detection in own), default=0)
        assert row["F1"] == pytest.approx(best or float("nan"), nan_ok=True)
        assert not best or f1(row["score threshold"]) == pytest.approx(best)


def test_the_worst_frame_comes_first(tmp_path):
    html = score(tmp_path, [row for row in perfect_detections() if row[0] != 7]).diagnose()._repr_html_()
    assert "000007: 0 false, 3 not found" in html and html.count("image/jpeg") == 1


def test_a_slow_model_is_the_bottleneck(tmp_path, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    model = data.FrameDetector(perfect_detections(), FRAMES)
    model.register_forward_pre_hook(lambda _, inputs: clock.__setitem__(0, clock[0] + len(inputs[0])))
    root = data.write_data_set(tmp_path, [], FRAMES)
    diagnosis = gpueval.evaluate(model, "voc07", root=root, categories=data.NAMES, device="cpu").diagnose()
    row = next(row for row in diagnosis.tables["time"] if row["stage"] == "model")
    assert (row["steps"], row["mean ms"], row["slowest ms"]) == (2, 6000, 8000)
    assert "bottleneck is model" in diagnosis.findings[-1] and "batch_size" in diagnosis.findings[-1]


def test_a_weak_class_is_named(tmp_path):
    findings = score(tmp_path, [row for row in perfect_detections() if row[1] != 1 or row[0] < 6]).diagnose().findings
    assert findings[1].endswith("AP is lowest for dog (0.545). Their median is 1.000.")
