import contextlib
import os
from typing import NamedTuple

import pytest
import torch

from benchmarks.cases import Absent, case_folder
from tests.pretend_gpu import pretended_gpu

pytest.register_assert_rewrite("tests.proofs")


class Target(NamedTuple):
    device: str
    backend: str


def pytest_addoption(parser):
    parser.addoption("--pretend-gpu", action="store_true", help="take the CUDA branches; see tests/pretend_gpu.py")


def _has_gpu(config):
    return config.getoption("--pretend-gpu") or torch.cuda.is_available()


def pytest_configure(config):
    if not _has_gpu(config):  # Triton fixes its mode when it is first imported
        os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True, scope="session")
def _pretended_gpu(request):
    with pretended_gpu() if request.config.getoption("--pretend-gpu") else contextlib.nullcontext():
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _has_gpu(item.config):
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("interpreter"):
        pytest.importorskip("triton")
        if os.environ.get("TRITON_INTERPRET") != "1":
            pytest.skip("needs TRITON_INTERPRET=1")


@pytest.fixture(
    params=[
        pytest.param(Target("cpu", "torch"), id="cpu-torch"),
        pytest.param(Target("cpu", "triton"), id="interpreter", marks=pytest.mark.interpreter),
        pytest.param(Target("cuda", "torch"), id="cuda-torch", marks=pytest.mark.gpu),
        pytest.param(Target("cuda", "triton"), id="cuda-triton", marks=pytest.mark.gpu),
    ]
)
def target(request):
    """Both backends on every device that is here."""
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _reports_without_figures(request, monkeypatch):
    """Drawing is most of what saving costs, so only tests marked `figures` do it."""
    if not request.node.get_closest_marker("figures"):
        monkeypatch.setattr("gpueval.report.figures.draw_all", lambda plots: {})


@pytest.fixture(scope="session")
def cases():
    """`cases("voc")` is the folder of that conformance archive. The test skips without it."""

    def folder(area):
        try:
            return case_folder(area)
        except Absent as reason:
            pytest.skip(str(reason))

    return folder
