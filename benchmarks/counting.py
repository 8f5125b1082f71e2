"""Counts what a call would ask of a GPU: operations, waits for the device, and bytes."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

# Operations whose answer, or whose answer's size, the host has to wait for.
_WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "unique_consecutive", "_unique2", "equal", "bincount"}


def tensor_bytes(values: Any) -> int:
    tensors = (leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor) and not leaf.is_sparse)
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)


class _Operations(TorchDispatchMode):
    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        unsized = name == "repeat_interleave" and kwargs.get("output_size") is None
        masked = name == "index" and any(index is not None and index.dtype == torch.bool for index in args[1])
        output = func(*args, **kwargs)
        self.counts["operations"] += 1
        self.counts["host reads"] += name in _WAITING or unsized or masked
        if not func.is_view and "empty" not in name:
            self.counts["computing operations"] += 1
            self.counts["bytes"] += tensor_bytes([args, output])
        return output


class _Copies(TorchFunctionMode):
    """Copies between host and device, which reach no dispatcher when the tensor is on the CPU already."""

    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()
        self.counts = counts

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.counts["host reads"] += func in (torch.Tensor.cpu, torch.Tensor.tolist)
        # Of a tensor made from host data, only its copy to the device waits.
        made = func is torch.Tensor.new_tensor or (
            func in (torch.tensor, torch.as_tensor) and "device" in (kwargs or {})
        )
        self.counts["uploads"] += made
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def counted() -> Iterator[Counter[str]]:
    counts: Counter[str] = Counter()
    with _Copies(counts), _Operations(counts), _launches_counted(counts):
        yield counts


@contextlib.contextmanager
def _launches_counted(counts: Counter[str]) -> Iterator[None]:
    try:
        from gpueval.kernels.launch import Launch
    except ImportError:
        yield
        return
    real = Launch.run

    def run(launch: Launch) -> None:
        counts["launches"] += 1
        with uncounted():  # on a CPU, whatever stands in for the GPU uses torch too
            real(launch)

    with mock.patch.object(Launch, "run", run):
        yield


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield
