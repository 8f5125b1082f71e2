"""Instruments that show on a CPU how code would behave on a GPU."""

import contextlib
from collections import Counter
from unittest import mock

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

# Operations whose answer, or whose answer's size, the host has to wait for.
_WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "unique_consecutive", "_unique2", "equal", "bincount"}


class _Operations(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        unsized = name == "repeat_interleave" and kwargs.get("output_size") is None
        masked = name == "index" and any(index is not None and index.dtype == torch.bool for index in args[1])
        self.counts["operations"] += 1
        self.counts["host reads"] += name in _WAITING or unsized or masked
        return func(*args, **kwargs)


class _Copies(TorchFunctionMode):
    """Copies to the host, which reach no dispatcher when the tensor is on the CPU already."""

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.counts["host reads"] += func in (torch.Tensor.cpu, torch.Tensor.tolist)
        return func(*args, **(kwargs or {}))


def work_done(function):
    """How many torch operations, host reads and kernel launches a call makes."""
    counts = Counter({"operations": 0, "host reads": 0, "launches": 0})

    def counted(run, executor, *arguments, **settings):
        counts["launches"] += 1
        with _disable_current_modes(), torch._C.DisableTorchFunction():  # the interpreter's own copies
            return run(executor, *arguments, **settings)

    with _around_launches(counted), _Copies(counts), _Operations(counts):
        function()
    return dict(counts)


@contextlib.contextmanager
def _around_launches(wrapper):
    try:
        from triton.runtime.interpreter import GridExecutor
    except ImportError:
        yield
        return
    run = GridExecutor.__call__
    with mock.patch.object(GridExecutor, "__call__", lambda *a, **k: wrapper(run, *a, **k)):
        yield


class _Trace:
    """The addresses that one launch touches."""

    def __init__(self, name, tensors):
        self.name, self.program = name, None
        self.spans = [(t.data_ptr(), t.data_ptr() + t.numel() * t.element_size()) for t in tensors]
        self.writers, self.readers, self.unsynchronised = {}, {}, set()

    def start(self, *program):
        self.program, self.unsynchronised = program, set()

    def barrier(self):
        self.unsynchronised = set()

    def touch(self, pointers, mask, writing):
        addresses = np.unique(pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)])
        inside = np.any([(low <= addresses) & (addresses < high) for low, high in self.spans], 0)
        assert inside.all(), f"{self.name} reaches outside its tensors"
        for address in addresses.tolist():
            assert self.writers.get(address, self.program) == self.program, f"{self.name}: programs share a write"
            if writing:
                assert self.readers.get(address, set()) <= {self.program}, f"{self.name}: programs share a write"
                self.writers[address] = self.program
                self.unsynchronised.add(address)
            else:
                assert address not in self.unsynchronised, f"{self.name} reads its own write without a barrier"
                self.readers.setdefault(address, set()).add(self.program)


@contextlib.contextmanager
def checked_memory():
    """Fail an interpreted launch that leaves its tensors, races between programs or lacks a barrier.

    Yields the names of the kernels launched.
    """
    from triton.runtime.interpreter import interpreter_builder as builder

    launched = []

    def traced(run, executor, *arguments, **settings):
        trace = _Trace(executor.fn.__name__, [a for a in arguments if isinstance(a, torch.Tensor)])
        launched.append(trace.name)
        hooks = {
            "set_grid_idx": trace.start,
            "create_barrier": trace.barrier,
            "create_masked_load": lambda pointers, mask, *_: trace.touch(pointers, mask, writing=False),
            "create_masked_store": lambda pointers, value, mask, *_: trace.touch(pointers, mask, writing=True),
        }
        with mock.patch.multiple(builder, **{n: _before(hook, getattr(builder, n)) for n, hook in hooks.items()}):
            return run(executor, *arguments, **settings)

    with _around_launches(traced):
        yield launched


def _before(hook, function):
    def both(*arguments):
        hook(*arguments)
        return function(*arguments)

    return both
