import json

import pytest

import gpueval
from gpueval.cli.commands import main
from tests.processes import two_nodes
from tests.tasks.detection.coco import data
from tests.tasks.detection.coco.test_evaluate import each_benchmark, scene_on_disk


def test_two_nodes_without_a_shared_disk_get_the_reference_number(tmp_path):
    nodes = two_nodes(lambda node: ("-m", "tests.tasks.detection.coco.ranks_job", tmp_path / str(node)))
    for number, node in enumerate(nodes):
        assert node.returncode == 0, node.stderr[-3000:]
        for benchmark in data.KINDS:
            metrics = json.loads((tmp_path / str(number) / f"{benchmark}.json").read_text())
            data.assert_agrees(metrics, data.reference(benchmark, *data.random_scene(benchmark, 0)))


@each_benchmark
def test_an_interrupted_run_resumes(benchmark, tmp_path, monkeypatch):
    truth, results, dicts = scene_on_disk(benchmark, tmp_path)
    model, calls = data.Model(dicts), []
    monkeypatch.setattr("gpueval.engine.journal.Journal.is_due", lambda self: True)

    def stop_once(*_):
        calls.append(None)
        if len(calls) == 3:
            raise KeyboardInterrupt

    model.register_forward_pre_hook(stop_once)
    options = {"root": tmp_path, "batch_size": 1, "progress": False, "save": tmp_path / "out", "resume": True}
    with pytest.raises(KeyboardInterrupt):
        gpueval.evaluate(model, benchmark, **options)
    result = gpueval.evaluate(model, benchmark, **options)
    # One of the two finished frames is run again, to show that the model is the same.
    assert len(calls) - 3 == len(truth["images"]) - 1
    data.assert_agrees(result.metrics, data.reference(benchmark, truth, results))


def test_doctor_counts_the_images(tmp_path, capsys):
    truth, _, _ = scene_on_disk("coco", tmp_path)
    command, count = ["doctor", "coco", f"--root={tmp_path}"], len(truth["images"])
    assert main(command) == 0 and f"images: {count} of {count}" in capsys.readouterr().out
    name = max(truth["images"], key=lambda image: image["id"])["file_name"]
    (tmp_path / "val2017" / name).unlink()
    assert main(command) == 1 and name in capsys.readouterr().out
