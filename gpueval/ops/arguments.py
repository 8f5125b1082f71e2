"""Checks and conversions at the door of the public operations."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from gpueval.errors import DataError


def require_shape(name: str, value: object, *shape: int | str) -> None:
    """A number in `shape` must be met; a word stands for any size."""
    wanted = f"{name} must be a tensor of shape [{', '.join(map(str, shape))}]"
    if not isinstance(value, Tensor):
        raise DataError(f"{wanted}, not a {type(value).__name__}.")
    if value.ndim != len(shape) or any(isinstance(a, int) and a != b for a, b in zip(shape, value.shape, strict=True)):
        raise DataError(f"{wanted}, not {list(value.shape)}.")


def require_one_device(*tensors: Tensor) -> None:
    devices = sorted({str(tensor.device) for tensor in tensors})
    if len(devices) > 1:
        raise DataError(f"The tensors are on {' and '.join(devices)}. Move them to one device.")


def as_floats(*tensors: Tensor) -> list[Tensor]:
    """Detached, and in float64 if any is, else in float32: areas overflow in half precision."""
    require_one_device(*tensors)
    dtype = torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else torch.float32
    return [tensor.detach().to(dtype) for tensor in tensors]


def constants(like: Tensor, *values: float) -> Tensor:
    """Numbers as a tensor beside `like`, filled in on the device: a copy from the host would wait for it."""
    return torch.cat([like.new_full((1,), value) for value in values])


def upload(device: torch.device, *tables: ArrayLike) -> list[Tensor]:
    """Small tables as float64 tensors, in one copy, since each copy from the host waits for the device."""
    arrays = [np.asarray(table, np.float64) for table in tables]
    flat = torch.tensor(np.concatenate([array.ravel() for array in arrays]), device=device)
    return [part.view(a.shape) for a, part in zip(arrays, flat.split([a.size for a in arrays]), strict=True)]
