import json
import signal

import pytest

import gpueval
from tests.processes import python, two_nodes
from tests.tasks.pose import data
from tests.tasks.pose.conftest import same
from tests.tasks.pose.test_evaluate import SMALL, heatmap_network

JOB = ("-m", "tests.tasks.pose.ranks_job")


def test_a_killed_run_resumes_on_two_nodes_that_take_whole_sequences_and_share_no_disk(files, tmp_path):
    disks = [tmp_path / "first", tmp_path / "second"]
    for disk in disks:
        disk.mkdir()
    assert python(*JOB, files.root, disks[0], check=False, FATE="(2, 2)").returncode == -signal.SIGKILL
    nodes = two_nodes(lambda node: (*JOB, files.root, disks[node]))
    assert [node.returncode for node in nodes] == [0, 0], nodes[0].stderr + nodes[1].stderr

    reports = [json.loads((disk / "report.json").read_text()) for disk in disks]
    whole, part = (files.evaluate(data.Replay(files.sequences), limit=limit) for limit in (None, 3))
    for report in reports:
        assert report["all"] == whole.metrics and report["one sequence"] == part.metrics
    # The first node runs its finished sequence again, both compare on the shortest, and the one cut short starts again.
    longest, shortest, rest = (["reset", *([n, time] for time in range(count))] for n, count in enumerate((5, 3, 4)))
    assert [report["seen"] for report in reports] == [longest + shortest + rest, shortest]
    assert same(files.score(disks[0] / "saved"), whole) and not (disks[0] / "saved" / "unfinished").exists()


def test_a_top_down_run_resumes_with_one_batch_of_its_detector_and_refuses_other_settings(files, tmp_path, monkeypatch):
    monkeypatch.setattr("gpueval.engine.journal.Journal.is_due", lambda self: True)
    network, calls = heatmap_network(), {"detector": 0, "network": 0}

    class Detector:
        def __call__(self, images):
            calls["detector"] += 1
            return [{"boxes": [[10, 10, 50, 90]], "scores": [1], "labels": [1]}] * len(images)

    def stop(*_):
        calls["network"] += 1
        if calls["network"] == 2:
            raise KeyboardInterrupt

    options = {"crop_size": SMALL["crop_size"], "detector": Detector(), "batch_size": 5}
    expected = files.evaluate(network, **options)
    network.register_forward_pre_hook(stop)
    with pytest.raises(KeyboardInterrupt):
        files.evaluate(network, save=tmp_path, **options)
    with pytest.raises(gpueval.GpuevalError, match="another flip_test setting"):
        files.evaluate(network, save=tmp_path, resume=True, flip_test=True, **options)
    calls["detector"] = 0
    resumed = files.evaluate(network, save=tmp_path, resume=True, **options)
    assert calls == {"detector": 1, "network": 6} and same(resumed, expected) and resumed.details["poses"] == 12
