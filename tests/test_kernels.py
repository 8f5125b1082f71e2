"""The proofs that every kernel gets by being declared with `@twin`."""

import json
import re
import warnings
from dataclasses import replace
from functools import cache

import pytest
import torch

import gpueval
from gpueval.ops import backend
from gpueval.ops.backend import Operation, all_operations
from gpueval.ops.boxes import aligned_iou
from tests.compile_job import INEXACT
from tests.processes import CHECKOUT, python
from tests.proofs import checked_memory, work_done

triton = pytest.importorskip("triton")
tl = triton.language

each_operation = pytest.mark.parametrize("operation", all_operations(), ids=lambda operation: operation.name)


@pytest.mark.interpreter
@each_operation
def test_interpreted_kernel_equals_its_twin_with_no_race_or_stray_access(operation):
    with checked_memory() as launched:
        operation.verify("cpu")
    assert launched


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
    return json.loads(python("-m", "tests.compile_job", capability, TRITON_INTERPRET="0").stdout)


@pytest.mark.parametrize("capability", [61, 80, 90])
@each_operation
def test_kernel_compiles_without_approximation_or_fusion(operation, capability):
    found = inexact_instructions(capability)[operation.name]
    assert [word for word in found if not word.startswith(operation.library_instructions)] == []


def test_the_ptx_search_finds_what_it_should():
    ptx = "div.full.f32 a; fma.rn.f64 b; ex2.approx.ftz.f32 c; div.rn.f32 d; mad.lo.s32 e; mul.rn.f64 f;"
    assert INEXACT.findall(ptx) == ["div.full.f32", "fma.rn.f64", "ex2.approx.ftz.f32"]


def test_the_examples_launch_every_kernel():
    from gpueval.kernels.launch import recorded_launches

    sources = "".join(path.read_text() for path in (CHECKOUT / "gpueval" / "kernels").glob("*.py"))
    with recorded_launches() as launches:
        for operation in all_operations():
            for arguments in operation.examples("cpu"):
                operation.kernel(*arguments)
    assert {launch.kernel.fn.__name__ for launch in launches} == set(re.findall(r"@kernel\ndef (\w+)", sources))


@triton.jit
def _copy(values, source, destination):
    tl.store(values + tl.program_id(0) + destination, tl.load(values + tl.program_id(0) + source))


@triton.jit
def _read_back(values, source, destination):
    tl.store(values + source, 1.0)
    tl.store(values + destination, tl.load(values + source))


@pytest.mark.interpreter
@pytest.mark.parametrize(
    ("kernel", "source", "destination", "fault"),
    [
        (_copy, 0, 1, "share a write"),
        (_copy, 1, 0, "share a write"),
        (_copy, 4, 0, "outside"),
        (_read_back, 0, 1, "barrier"),
    ],
)
def test_the_memory_check_catches_planted_faults(kernel, source, destination, fault):
    with pytest.raises(Exception, match=fault), checked_memory():
        kernel[(2,)](torch.zeros(4), source, destination)


def test_the_work_counter_sees_host_reads():
    values = torch.arange(4)
    reads = [lambda: int(values[0]), values.tolist, values.cpu, lambda: values[values > 1], values.nonzero]
    assert [work_done(read)["host reads"] for read in reads] == [1] * len(reads)
    assert work_done(lambda: values + 1) == {"operations": 1, "host reads": 0, "launches": 0}


def test_auto_falls_back_to_the_twin_with_one_warning_when_a_kernel_is_wrong(monkeypatch):
    def as_on_a_gpu(name, device):
        return "torch" if device in backend._fallen_back else "triton"

    monkeypatch.setattr(backend, "resolve_backend", as_on_a_gpu)
    monkeypatch.setattr(backend, "_fallen_back", set())
    monkeypatch.setattr(Operation, "kernel", lambda self, a, b, inclusive: a[:, 0])
    boxes, operation = torch.tensor([[0.0, 0, 2, 2]]), replace(aligned_iou)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [operation(boxes, boxes, False, backend="auto").item() for _ in range(2)] == [1, 1]
    assert len(caught) == 1 and "aligned_iou" in str(caught[0].message)


def test_triton_by_name_raises_where_it_cannot_run(monkeypatch):
    monkeypatch.setattr("gpueval.kernels.launch.INTERPRETED", False)
    with pytest.raises(gpueval.GpuevalError, match="TRITON_INTERPRET=1"):
        gpueval.ops.box_iou(torch.zeros(1, 4), torch.zeros(1, 4), backend="triton")
