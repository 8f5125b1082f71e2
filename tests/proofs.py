"""Instruments that show on a CPU how code would behave on a GPU."""

import contextlib
from unittest import mock

import numpy as np
import torch

from benchmarks.counting import counted, uncounted


def work_done(function):
    """How many torch operations, host reads and kernel launches a call makes."""

    def launch(run, executor, *arguments, **settings):
        counts["launches"] += 1
        with uncounted():  # the interpreter's own copies
            return run(executor, *arguments, **settings)

    with _around_launches(launch), counted() as counts:
        function()
    return {kind: counts[kind] for kind in ("operations", "host reads", "launches")}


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
