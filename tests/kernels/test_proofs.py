"""The proofs that every kernel gets by being declared with `@twin`."""

import json
import re
import warnings
from functools import cache

import pytest
import torch

import gpueval
from gpueval.ops import backend
from gpueval.ops.backend import Operation, all_operations
from gpueval.ops.iou import aligned_iou, pairwise_iou
from tests.kernels.compile_job import INEXACT
from tests.processes import CHECKOUT, python
from tests.proofs import work_done

triton = pytest.importorskip("triton")
tl = triton.language

each_operation = pytest.mark.parametrize("operation", all_operations(), ids=lambda operation: operation.name)


@pytest.mark.triton_on_cpu
@each_operation
def test_kernel_equals_its_twin(operation):
    assert work_done(lambda: operation.verify("cpu"))["launches"]


@pytest.mark.gpu
@each_operation
def test_kernel_and_twin_on_the_gpu_equal_the_twin_on_the_cpu(operation):
    operation.verify("cuda")
    for there, here in zip(operation.examples("cuda"), operation.examples("cpu"), strict=True):
        got, expected = operation.kernel(*there), operation.twin(*here)
        torch.testing.assert_close(got, expected, rtol=0, atol=operation.tolerance, equal_nan=True, check_device=False)


@each_operation
def test_every_tensor_is_made_on_the_device_of_the_inputs(operation):
    from gpueval.kernels.launch import recorded_launches

    for arguments in operation.examples("cpu"):
        expected = operation.twin(*arguments)
        with torch.device("meta"), recorded_launches() as launches:
            got = operation.twin(*arguments)
            operation.kernel(*arguments)
        torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
        assert not any(a.is_meta for launch in launches for a in launch.arguments if isinstance(a, torch.Tensor))


@cache
def inexact_instructions(capability):
    return json.loads(python("-m", "tests.kernels.compile_job", capability, TRITON_INTERPRET="0").stdout)


@pytest.mark.parametrize("capability", [61, 80, 90])
@each_operation
def test_kernel_compiles_without_approximation_or_fusion(operation, capability):
    found = inexact_instructions(capability)[operation.name]
    assert [word for word in found if not word.startswith(operation.library_instructions)] == []


def test_the_ptx_search_finds_what_it_should():
    ptx = "div.full.f32 a; fma.rn.f64 b; ex2.approx.ftz.f32 c; div.rn.f32 d; mad.lo.s32 e; mul.rn.f64 f;"
    assert INEXACT.findall(ptx) == ["div.full.f32", "fma.rn.f64", "ex2.approx.ftz.f32"]


def test_the_examples_launch_every_kernel():
    from gpueval.kernels.launch import probe, recorded_launches

    sources = "".join(path.read_text() for path in (CHECKOUT / "gpueval" / "kernels").glob("*.py"))
    with recorded_launches() as launches:
        for operation in all_operations():
            for arguments in operation.examples("cpu"):
                operation.kernel(*arguments)
        with pytest.raises(RuntimeError, match="wrote nothing"):
            probe(torch.device("cpu"))
    assert {launch.kernel.fn.__name__ for launch in launches} == set(re.findall(r"@kernel\ndef (\w+)", sources))


@triton.jit
def _copy(values, source, destination):
    tl.store(values + tl.program_id(0) + destination, tl.load(values + tl.program_id(0) + source))


@pytest.mark.triton_on_cpu
@pytest.mark.parametrize(("source", "destination", "fault"), [(0, 2, "race"), (8, 0, "out of bounds")])
def test_planted_faults_fail_a_launch(ptxrun, source, destination, fault):
    with pytest.raises(Exception, match=fault):
        _copy[(4,)](torch.arange(8.0), source, destination)
    assert ptxrun.failures.pop()


def test_the_work_counter_sees_host_reads():
    values = torch.arange(4)
    reads = [lambda: int(values[0]), values.tolist, values.cpu, lambda: values[values > 1], values.nonzero]
    assert [work_done(read)["host reads"] for read in reads] == [1] * len(reads)
    assert work_done(lambda: values + 1) == {"operations": 1, "host reads": 0, "uploads": 0, "launches": 0}
    assert work_done(lambda: values.new_tensor([1]))["uploads"] == 1


@pytest.fixture
def auto(monkeypatch):
    """Runs two operations as "auto" would on a GPU, with these launchers. Gives who served each, and the warnings."""

    def as_on_a_gpu(name, device):
        return name if name != "auto" else "torch" if (None, device) in backend._fallen_back else "triton"

    monkeypatch.setattr(backend, "resolve_backend", as_on_a_gpu)
    monkeypatch.setattr(backend, "_fallen_back", set())
    monkeypatch.setattr(backend, "_verified", set())

    def run(first, probe=lambda device: None):
        boxes, served = torch.tensor([[0.0, 0, 2, 2]]), []

        def launcher(operation, *arguments):
            if arguments[0] is boxes:
                served.append(operation.name)
            return (first if operation is aligned_iou else operation.twin)(*arguments)

        monkeypatch.setattr("gpueval.kernels.launch.probe", probe)
        monkeypatch.setattr(Operation, "kernel", launcher)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert [own(boxes, boxes, False, backend="auto").item() for own in (aligned_iou, pairwise_iou) * 2] == [
                1
            ] * 4
        return served, [str(warning.message) for warning in caught]

    return run


def raising(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize("faulty", [lambda a, b, inclusive: a[:, 0], raising(RuntimeError("ptxas failed"))])
def test_a_faulty_kernel_falls_back_alone_with_one_warning(auto, faulty):
    served, [warning] = auto(faulty)
    assert served == ["pairwise_iou"] * 2 and "kernel aligned_iou" in warning


def test_a_triton_that_cannot_run_takes_every_kernel_with_it(auto):
    served, [warning] = auto(*[raising(RuntimeError("no libcuda"))] * 2)
    assert served == [] and "Triton cannot be used" in warning


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("Triton Error [CUDA]: out of memory")])
def test_running_out_of_memory_is_not_a_broken_triton(auto, error):
    with pytest.raises(torch.OutOfMemoryError):
        auto(raising(error))
    assert auto(aligned_iou.twin) == (["aligned_iou", "pairwise_iou"] * 2, [])


def test_the_first_use_checks_only_the_variant_that_it_needs(auto):
    seen = []
    auto(lambda a, b, inclusive: seen.append((a.dtype, inclusive)) or aligned_iou.twin(a, b, inclusive))
    assert set(seen) == {(torch.float32, False)}


def test_a_small_scoring_uses_triton_only_once_it_has_started(auto):
    cpu = torch.device("cpu")
    assert [backend.scoring_backend("auto", cpu, rows) for rows in (100_000, 5_000_000)] == ["torch", "auto"]
    assert backend.scoring_backend("triton", cpu, 1) == "triton"
    auto(aligned_iou.twin)
    assert backend.scoring_backend("auto", cpu, 1) == "auto"


def test_triton_by_name_raises_where_it_cannot_run(monkeypatch):
    monkeypatch.setattr("gpueval.kernels.launch.INTERPRETED", False)
    monkeypatch.delenv("GPUEVAL_TRITON_ON_CPU", raising=False)
    with pytest.raises(gpueval.GpuevalError, match="TRITON_INTERPRET=1"):
        gpueval.ops.box_iou(torch.zeros(1, 4), torch.zeros(1, 4), backend="triton")
