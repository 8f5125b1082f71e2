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
