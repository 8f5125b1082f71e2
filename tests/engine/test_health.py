"""The usual failures are explained. Only the card and torch's arch list are simulated."""

import shlex
import subprocess
import sys

import pytest
import torch

from gpueval import GpuevalError
from gpueval.cli.commands import main
from gpueval.demo.drawings import write_data_set
from gpueval.demo.network import CHECKPOINT
from gpueval.engine import devices
from gpueval.engine.ranks import Ranks
from tests.processes import CHECKOUT, python


@pytest.fixture
def gtx_1080_ti(monkeypatch):
    answers = {"is_available": True, "device_count": 1, "current_device": 0, "get_device_capability": (6, 1)}
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    return lambda *architectures: monkeypatch.setattr(devices, "built_for", lambda: list(architectures))


@pytest.mark.parametrize(
    ("architectures", "serves"),
    [("sm_50 sm_60 sm_70", True), ("sm_50 compute_50", True), ("sm_50 sm_62 sm_75 compute_120", False), ("", False)],
)
def test_which_builds_serve_a_card(gtx_1080_ti, architectures, serves):
    gtx_1080_ti(*architectures.split())
    assert (devices.missing_code(61) is None) == serves


def test_a_torch_without_code_for_the_card(scene, gtx_1080_ti, capsys):
    gtx_1080_ti("sm_75", "sm_90")
    with pytest.raises(
        GpuevalError, match=r"no code for sm_61, only for sm_75, sm_90. Run: pip install torch==2\.7\.1"
    ):
        scene.evaluate()
    assert main(["doctor"]) == 2 and "pip install torch==2.7.1" in capsys.readouterr().err


def test_bfloat16_on_pascal(scene, gtx_1080_ti):
    gtx_1080_ti("sm_60")
    with pytest.raises(GpuevalError, match="no bfloat16"):
        scene.evaluate(autocast="bfloat16")
    with pytest.raises(GpuevalError, match="no bfloat16"):
        scene.evaluate(scene.model.bfloat16())


def test_no_c_compiler(tmp_path):
    pytest.importorskip("triton")
    done = python("-m", "gpueval", "doctor", "--target=sm_61", "--strict", check=False, CC=str(tmp_path / "cc"))
    assert done.returncode == 1 and "apt install gcc" in done.stdout and "FAILED" not in done.stdout


def test_too_little_shared_memory(tmp_path):
    small = "mount -t tmpfs -o size=1m tmpfs /dev/shm"
    if sys.platform != "linux" or subprocess.run(["unshare", "-rm", "sh", "-c", small], check=False).returncode:
        pytest.skip("cannot mount a private /dev/shm here")
    write_data_set(tmp_path, 48)
    run = [
        sys.executable,
        "-m",
        "gpueval",
        "run",
        "voc07",
        "--model=gpueval.demo.network:TinySSD",
        f"--root={tmp_path}",
    ]
    run += [f"--checkpoint={CHECKPOINT}", "--categories=circle,square,triangle", "--batch-size=24", "--num-workers=2"]
    command = ["unshare", "-rm", "sh", "-c", f"{small} && {shlex.join(run)}"]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, timeout=300, check=True)
    assert "0 loader workers ran instead of 2" in done.stdout and "--shm-size" in done.stdout


def test_doctor_checks_a_data_set(scene, capsys):
    command = ["doctor", "voc07", f"--root={scene.root}", "--categories=cat,dog,traffic light"]
    assert main(command) == 0 and "images: 7 of 7" in capsys.readouterr().out
    (scene.root / "JPEGImages" / "000002.jpg").unlink()
    assert main(command) == 1 and "000002.jpg" in capsys.readouterr().out
    (scene.root / "Annotations" / "000003.xml").unlink()
    assert main(command) == 2 and "000003.xml" in capsys.readouterr().err


def test_scoring_uses_the_cpu_and_says_so_on_a_card_without_code(scene, gtx_1080_ti):
    gtx_1080_ti("sm_75")
    result = scene.score()
    assert result.device == "cpu" and "Scored on the CPU. torch" in " ".join(result.warnings)
    with pytest.raises(GpuevalError, match="no code for sm_61"):
        scene.score(device="cuda")


@pytest.mark.parametrize(("rows", "held", "expected"), [(100_000, 0, "cpu"), (100_000, 1, "cuda"), (10**7, 0, "cuda")])
def test_a_small_scoring_does_not_start_cuda(gtx_1080_ti, monkeypatch, rows, held, expected):
    gtx_1080_ti("sm_60")
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: held)
    assert devices.scoring_device(None, rows)[0].type == expected
    assert devices.scoring_device("cuda", rows)[0].type == "cuda"


def test_a_first_scoring_does_not_import_triton(scene):
    script = f"""
import sys, torch, gpueval
from gpueval.engine import devices
torch.cuda.is_available, torch.cuda.device_count, torch.cuda.current_device = lambda: True, lambda: 1, lambda: 0
torch.cuda.get_device_capability, devices.built_for = lambda _: (6, 1), lambda: ["sm_60"]
result = gpueval.score({str(scene.results)!r}, "voc07", root={str(scene.root)!r}, categories=["cat", "dog"])
print(result.backend, "triton" in sys.modules)
"""
    assert python("-c", script).stdout.split() == ["torch", "False"]


def test_a_rank_that_sees_one_gpu_takes_it(gtx_1080_ti, monkeypatch):
    gtx_1080_ti("sm_60")
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert devices.choose_device(None) == torch.device("cuda", 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    assert devices.choose_device(None) == torch.device("cuda", 3)


@pytest.mark.parametrize(
    ("gpus", "index", "host", "warns"), [(2, 0, "a", True), (2, 1, "a", False), (2, 0, "b", False), (1, 0, "a", False)]
)
def test_ranks_that_share_one_of_several_gpus_are_told(monkeypatch, gpus, index, host, warns):
    posts, ranks = [], Ranks()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(ranks, "exchange", lambda value: posts.append(value) or posts)
    for local, (own, name) in enumerate([(0, "a"), (index, host)]):
        monkeypatch.setenv("LOCAL_RANK", str(local))
        monkeypatch.setattr("socket.gethostname", lambda name=name: name)
        warning = ranks.sharing_warning(torch.device("cuda", own))
    assert ("2 ranks of one node share cuda:0" in (warning or "")) == warns


def test_doctor_can_require_a_gpu(scene, capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for more in ([], ["voc07", f"--root={scene.root}"]):
        assert main(["doctor", "--require-gpu", *more]) == 2 and "A GPU is required" in capsys.readouterr().err


def test_doctor_notices_two_opencv_packages(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [])
    for name, clashes in (("opencv_python_headless", False), ("opencv_contrib_python", True)):
        (folder := tmp_path / name / f"{name}-4.10.dist-info").mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: {name}\n")
        sys.path.append(str(folder.parent))
        assert (
            "pip uninstall opencv-contrib-python opencv-python-headless" in (devices.opencv_clash() or "")
        ) == clashes


def test_a_result_records_tf32(scene):
    for allowed in (True, False):
        torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32 = allowed, not allowed  # ends as default
        assert scene.evaluate().details["tf32"] == {"matmul": allowed, "cudnn": not allowed}
