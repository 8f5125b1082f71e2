"""Real installs outside the checkout. The new environment borrows this one's dependencies, except Triton."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.processes import CHECKOUT, python

_SCRIPT = """
import gpueval, importlib.util, json, pathlib
from gpueval.demo.network import CHECKPOINT
model = gpueval.load_model("gpueval.demo.network:TinySSD", CHECKPOINT)
result = gpueval.evaluate(model, "voc07", root="out/demo/drawings", categories=["circle", "square", "triangle"])
print(json.dumps([result.metrics["mAP"], gpueval.__file__, importlib.util.find_spec("triton") is None]))
"""


def run(*command, cwd):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def committed_copy(folder):
    """The files as they are now, which the checkout's own last commit may not hold."""
    shutil.copytree(CHECKOUT / "gpueval", folder / "gpueval", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, folder)
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Copy"]):
        run("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *command, cwd=folder)
    return folder


@pytest.mark.install
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_without_triton_runs(tmp_path, source):
    pip = [sys.executable, "-m", "pip"]
    requirement = f"git+{committed_copy(tmp_path / 'source').as_uri()}"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", requirement, cwd=tmp_path)
        requirement = next(tmp_path.glob("gpueval-*.whl"))
    home = tmp_path / "environment"
    venv.create(home, symlinks=True)
    packages = next(home.glob("lib/*/site-packages"))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "gpueval" not in entry.name and not entry.name.startswith("triton"):
            (packages / entry.name).symlink_to(entry)
    run(home / "bin/python", "-m", "pip", "install", "--no-deps", requirement, cwd=tmp_path)

    assert "report.html" in run(home / "bin/gpueval", "demo", cwd=tmp_path)
    assert "Triton not installed" in run(home / "bin/gpueval", "doctor", cwd=tmp_path)
    mean_ap, module, without_triton = json.loads(run(home / "bin/python", "-c", _SCRIPT, cwd=tmp_path))
    assert mean_ap > 0.8 and module.startswith(str(packages)) and without_triton
    assert (packages / "gpueval/py.typed").exists() and next(packages.glob("gpueval-*/licenses/LICENSE"))


def test_importing_and_help_load_nothing_heavy():
    script = "import sys, gpueval, gpueval.cli; gpueval.cli.commands._parser().format_help(); print(*sys.modules)"
    assert {"torch", "numpy", "matplotlib", "cv2"}.isdisjoint(python("-c", script).stdout.split())
