import contextlib
import os
from typing import NamedTuple

import pytest
import torch

from benchmarks.cases import ARCHIVES, Absent, case_folder, install_ptxrun
from tests.pretend_gpu import pretended_gpu

pytest.register_assert_rewrite("tests.proofs", "tests.photographs")


class Target(NamedTuple):
    device: str
    backend: str


def pytest_addoption(parser):
    parser.addoption("--pretend-gpu", action="store_true", help="take the CUDA branches; see tests/pretend_gpu.py")
    parser.addoption("--sm", type=int, default=90, help="without a GPU, the card that ptxrun compiles the kernels for")


def _has_gpu(config):
    return config.getoption("--pretend-gpu") or torch.cuda.is_available()


def pytest_configure(config):
    """Without a GPU, kernels run compiled under ptxrun, or else in Triton's interpreter."""
    config.ptxrun = None
    if _has_gpu(config) or "GPUEVAL_TRITON_ON_CPU" in os.environ:  # as under `python -m ptxrun`
        return
    try:
        config.ptxrun = install_ptxrun(config.getoption("--sm"))
    except Absent:
        os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True, scope="session")
def _pretended_gpu(request):
    with pretended_gpu() if request.config.getoption("--pretend-gpu") else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True)
def _no_launch_fails(request, monkeypatch):
    """Even where the code under test caught the failure."""
    if request.config.ptxrun is None:
        yield
        return
    monkeypatch.setenv("GPUEVAL_TRITON_ON_CPU", "1")
    request.config.ptxrun.failures.clear()
    yield
    assert not request.config.ptxrun.failures


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not _has_gpu(item.config):
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("triton_on_cpu"):
        pytest.importorskip("triton")
        if _has_gpu(item.config):
            pytest.skip("Triton serves the GPU")


def pytest_terminal_summary(terminalreporter):
    if count := _skipped_for_cases(terminalreporter):
        terminalreporter.write_line(
            f"{count} tests were skipped because {ARCHIVES.parent} lacks the real cases or ptxrun."
        )


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("CI") and reporter is not None and _skipped_for_cases(reporter):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def _skipped_for_cases(reporter):
    return sum("GPUEVAL_CASES" in str(report.longrepr) for report in reporter.stats.get("skipped", ()))


@pytest.fixture
def ptxrun(request):
    """The stand-in for Triton's driver, whose `counts` start empty."""
    if request.config.ptxrun is None:
        pytest.skip("needs ptxrun, beside the folder that GPUEVAL_CASES names")
    request.config.ptxrun.counts.clear()
    return request.config.ptxrun


@pytest.fixture(
    params=[
        pytest.param(Target("cpu", "torch"), id="cpu-torch"),
        pytest.param(Target("cpu", "triton"), id="cpu-triton", marks=pytest.mark.triton_on_cpu),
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


@pytest.fixture(scope="session")
def cases():
    """`cases("voc")` is the folder of that conformance archive. The test skips without it."""

    def folder(area):
        try:
            return case_folder(area)
        except Absent as reason:
            pytest.skip(str(reason))

    return folder


@pytest.fixture(scope="session")
def photographs(cases, tmp_path_factory):
    from tests.photographs import Photographs

    return Photographs.lay_out(cases, tmp_path_factory.mktemp("photographs"))
