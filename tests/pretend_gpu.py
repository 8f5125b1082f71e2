"""`pytest --pretend-gpu`: runs the code's CUDA branches on a machine without a GPU.

Tensors stay on the CPU, but their storage remembers being "on the device", and CUDA's rules about mixing the two
sides are enforced. A launcher runs up to its launches, whose tensors must all be on the device, and its twin supplies
the result. So this finds a missing `.to(device)` or `.cpu()`; it runs no kernel and says nothing about speed.
"""

import contextlib
import time
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from gpueval.ops.backend import Operation

GPU = torch.device("cuda", 0)

_CROSSING = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "is_set_to", "type_as", "view_as", "expand_as"}
_INDEXING = {"__getitem__", "__setitem__", "index_put_"}
_FLOAT_ONLY = {"matmul", "__matmul__", "mm", "bmm", "mv", "dot", "einsum", "interpolate", "conv2d"}


def on_gpu(tensor):
    with torch._C.DisableTorchFunction():
        return getattr(_storage(tensor), "on_gpu", False)


def _storage(tensor):
    return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _placed(output, there, inputs):
    """A conversion that changed nothing on the CPU returns its input, where crossing to the other side copies."""
    if isinstance(output, torch.Tensor) and not output.is_meta and on_gpu(output) != there:
        shared = any(_storage(output) is _storage(tensor) for tensor in inputs)
        output = output.clone() if shared or not _storage(output).resizable() else output
    for tensor in _tensors(output):
        _storage(tensor).on_gpu = there
    return output


class _Rules(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "_parse_to":
            return func(*args, **kwargs)
        inputs = _tensors([args, kwargs])
        there = any(map(on_gpu, inputs))
        if name == "__get__":
            answers = {"device": GPU, "is_cuda": True, "is_cpu": False} if there else {}
            return answers[key] if (key := func.__self__.__name__) in answers else func(*args)
        if there and name in ("numpy", "__array__", "pin_memory") and not kwargs.get("force"):
            raise TypeError(f"{name} needs a tensor on the host. Use Tensor.cpu() first.")
        kwargs.pop("pin_memory", None)
        if name in ("to", "cuda", "cpu", "pin_memory"):
            return self._move(name, args[0], args[1:], kwargs)
        if kwargs.get("device") is not None and (asked := torch.device(kwargs["device"])).type != "meta":
            if asked.type == "cuda" and kwargs.get("generator") is not None:
                raise RuntimeError(f"{name}: a CPU generator cannot fill a CUDA tensor")
            return _placed(func(*args, **kwargs | {"device": "cpu"}), asked.type == "cuda", inputs)
        if not there:
            return func(*args, **kwargs)
        if name in ("new_tensor", "tensor", "as_tensor"):
            return _placed(func(*args, **kwargs), on_gpu(inputs[0]), inputs)
        self._require_one_side(name, args, inputs)
        output = func(*args, **kwargs)
        fresh = [t for t in _tensors(output) if not any(_storage(t) is _storage(given) for given in inputs)]
        _placed(fresh, True, [])
        return output

    def _move(self, name, tensor, args, kwargs):
        if name != "to":
            return _placed(tensor, name == "cuda", [tensor])
        copy = kwargs.pop("copy", False)
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        if device is not None and device.type == "meta":
            return tensor.to(device)
        like = args[0] if args and isinstance(args[0], torch.Tensor) else tensor if device is None else None
        form = kwargs.get("memory_format", torch.preserve_format)
        converted = tensor.to(dtype or tensor.dtype, copy=copy, memory_format=form)
        return _placed(converted, device.type == "cuda" if like is None else on_gpu(like), [tensor])

    def _require_one_side(self, name, args, inputs):
        if name in _FLOAT_ONLY and not all(tensor.is_floating_point() for tensor in inputs):
            raise RuntimeError(f"{name} is not implemented for integers on CUDA")
        if name in _INDEXING:  # the indices of a tensor on the device may lie on the host
            inputs = _tensors([args[0], args[2:]])
            if not on_gpu(args[0]) and any(on_gpu(index) and index.dim() for index in _tensors(args[1])):
                raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor")
        elif name not in _CROSSING and any(tensor.dim() and not on_gpu(tensor) for tensor in inputs):
            raise RuntimeError(f"{name}: expected all tensors to be on the same device")


class _Event:
    def __init__(self, **_):
        self.record = lambda stream=None: setattr(self, "moment", time.perf_counter())
        self.synchronize = lambda: None

    def elapsed_time(self, end):
        return (end.moment - self.moment) * 1000


def _launcher_then_twin(operation, real):
    from gpueval.kernels import launch

    def run(*arguments):
        if launch._recording is not None:
            return real(operation)(*arguments)
        with launch.recorded_launches() as launches:
            real(operation)(*arguments)
        for one in launches:
            assert all(map(on_gpu, _tensors(one.arguments))), f"{operation.name} launches with a tensor on the host"
        return operation.twin(*arguments)

    return run


@contextlib.contextmanager
def pretended_gpu():
    cuda = SimpleNamespace(
        is_available=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        get_device_capability=lambda device=None: (9, 0),
        get_device_name=lambda device=None: "pretended",
        device=lambda device: contextlib.nullcontext(),
        current_stream=lambda device=None: None,
        get_rng_state=lambda device: None,
        set_rng_state=lambda state, device: None,
        is_current_stream_capturing=lambda: False,
        is_bf16_supported=lambda: True,
        memory_reserved=lambda device=None: 1,
        synchronize=lambda device=None: None,
        Event=_Event,
    )
    real = Operation.kernel.fget
    kernel = property(lambda operation: _launcher_then_twin(operation, real))
    with (
        mock.patch.multiple(torch.cuda, **vars(cuda)),
        mock.patch.object(DataLoader, "pin_memory", property(lambda _: False, lambda *_: None), create=True),
        mock.patch.object(Operation, "kernel", kernel),
        _Rules(),
    ):
        yield
