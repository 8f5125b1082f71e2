"""Real processes, really killed. Only the GPU's out-of-memory error is simulated."""

import json
import resource
import signal

import pytest
import torch

import gpueval
from gpueval import GpuevalError
from gpueval.engine.fingerprint import describe_setting
from tests.processes import python, torchrun, two_nodes
from tests.tasks.detection.voc import data

JOB = ("-m", "tests.engine.voc_job")


def seen(folder):
    frames = sorted(map(int, (folder / "seen").read_text().split()))
    (folder / "seen").unlink()
    return frames


def test_a_killed_run_resumes_on_another_rank_count(scene, tmp_path):
    assert python(*JOB, scene.root, tmp_path, check=False, FATE="kill at 4").returncode == -signal.SIGKILL
    assert seen(tmp_path) == [0, 1, 2, 3] and not (tmp_path / "saved" / "result.json").exists()
    at_exit = torchrun(2, *JOB, scene.root, tmp_path).stdout
    assert "threads:" in at_exit and "gloo" not in at_exit  # those could abort a finished run
    again = seen(tmp_path)
    assert {4, 5, 6} <= set(again) and not {0, 1, 2, 3} <= set(again)
    assert gpueval.load_result(tmp_path / "saved").metrics == scene.score().metrics
    assert not (tmp_path / "saved" / "unfinished").exists()


def test_a_death_on_one_node_ends_the_other_and_both_resume_without_a_shared_disk(scene, tmp_path):
    disks = [tmp_path / "first", tmp_path / "second"]
    for disk in disks:
        disk.mkdir()
    first, second = two_nodes(lambda node: (*JOB, scene.root, disks[node]), FATE="kill at 4", SECONDS_A_FRAME="1")
    assert first.returncode and second.returncode and "Another rank died" in first.stderr
    assert 5 not in seen(disks[0]) and seen(disks[1]) == [0, 2]  # both ranks begin with frame 0
    assert [node.returncode for node in two_nodes(lambda node: (*JOB, scene.root, disks[node]))] == [0, 0]
    assert not {0, 1} <= set(seen(disks[0]) + seen(disks[1]))
    assert [json.loads((disk / f"rank {n}.json").read_text()) for n, disk in enumerate(disks)] == [
        scene.score().metrics
    ] * 2
    assert [path.name for path in disks[1].rglob("*") if path.is_file()] == ["rank 1.json"]


def test_an_exception_on_one_node_is_shown_on_both_before_the_work_is_done(scene, tmp_path):
    nodes = two_nodes(lambda node: (*JOB, scene.root, tmp_path), FATE="raise at 2", SECONDS_A_FRAME="1")
    assert all(node.returncode and "ZeroDivisionError: the planted fault" in node.stderr for node in nodes)
    assert "Rank 1 failed" in nodes[0].stderr and 5 not in seen(tmp_path)


@pytest.fixture
def interrupted(scene, tmp_path):
    def stop(_, inputs):
        if inputs[0][0].shape[2] == 45:
            raise KeyboardInterrupt

    with scene.model.register_forward_pre_hook(stop), pytest.raises(KeyboardInterrupt):
        scene.evaluate(save=tmp_path / "out", batch_size=1)
    return tmp_path / "out"


def test_resuming_refuses_other_work_and_keeps_it(scene, interrupted):
    def refused(cause, **options):
        with pytest.raises(GpuevalError, match=f"Cannot resume.* another {cause}"):
            scene.evaluate(save=interrupted, resume=True, **options)

    refused("convention setting", convention="ssd.pytorch")
    scene.model.gain.data += 1
    refused("model")
    scene.model.gain.data -= 1
    data.write_data_set(scene.root, scene.objects[1:], scene.frames)
    refused("data set")
    data.write_data_set(scene.root, scene.objects, scene.frames)
    assert scene.evaluate(save=interrupted, resume=True, batch_size=3).metrics["mAP"] == scene.expected


def test_a_damaged_part_is_run_again(scene, interrupted):
    part = next((interrupted / "unfinished").iterdir())
    part.write_bytes(part.read_bytes()[:100])
    assert scene.evaluate(save=interrupted, resume=True).metrics["mAP"] == scene.expected


def test_without_resume_old_work_is_not_used(scene, interrupted):
    assert scene.evaluate(data.FrameDetector([], scene.frames), save=interrupted).metrics["mAP"] == 0


def test_a_users_own_unfinished_folder_is_kept(scene, interrupted):
    (interrupted / "unfinished" / "1-notes.npz").write_text("mine")
    scene.evaluate(save=interrupted)
    assert [path.name for path in (interrupted / "unfinished").iterdir()] == ["1-notes.npz"]


def test_a_file_among_the_settings_is_known_by_its_content(tmp_path):
    names = [tmp_path / name for name in "abc"]
    for path, text in zip(names, "xxy", strict=True):
        path.write_text(text)
    first, same, other = map(describe_setting, names)
    assert first == same != other and describe_setting("devkit") == "devkit"


@pytest.mark.parametrize("fits", [2, 0])
def test_out_of_memory_halves_the_batch_with_one_warning(scene, fits):
    def allocate(_, inputs):
        if len(inputs[0]) > fits:
            raise torch.OutOfMemoryError

    scene.model.register_forward_pre_hook(allocate)
    if not fits:
        with pytest.raises(torch.OutOfMemoryError):
            scene.evaluate()
        return
    result = scene.evaluate(batch_size=6)
    assert result.metrics["mAP"] == scene.expected
    assert result.warnings == ["The GPU ran out of memory, so the batch size was cut to 1."]


def test_a_full_disk_leaves_the_earlier_result_whole(scene, tmp_path, monkeypatch):
    monkeypatch.setattr("gpueval.engine.journal.Journal.is_due", lambda self: True)
    scene.evaluate(save=tmp_path / "out")
    before = {path: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    bulky = data.FrameDetector([(frame, 2, 0.5, [1 / 3] * 4) for frame in range(7)] * 200, 7)
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, usual[1]))  # room for the journal, not for the last class
    try:
        with pytest.raises(GpuevalError, match=r"Cannot write .*traffic light"):
            scene.evaluate(bulky, save=tmp_path / "out", batch_size=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert {path: path.read_bytes() for path in (tmp_path / "out").iterdir() if path.is_file()} == before
    frames = []
    bulky.register_forward_pre_hook(lambda _, inputs: frames.extend(inputs[0]))
    assert scene.evaluate(bulky, save=tmp_path / "out", resume=True).details["detections"] == 1400
    assert len(frames) == 1  # only to show that the model is the same


def test_tables_travel_over_gloo_and_a_sharded_model_is_refused(scene):
    output = torchrun(2, "-m", "tests.engine.ranks_job", scene.root).stdout
    assert output.count(f"mAP {scene.score().metrics['mAP']}") == 2 and output.count("sharded with FSDP") == 4
