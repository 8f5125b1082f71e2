"""Keeps gpueval's own tensors off the user's default device, which ssd.pytorch makes CUDA."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch

_USERS: ContextVar[torch.device | None] = ContextVar("default device", default=None)


@contextlib.contextmanager
def shielded() -> Iterator[None]:
    """Make the CPU the default device. Every public entry point runs under this."""
    users = torch.empty(0).device
    if users.type == "cpu":  # a device context slows every torch call down
        yield
        return
    token = _USERS.set(users)
    try:
        with torch.device("cpu"):
            yield
    finally:
        _USERS.reset(token)


@contextlib.contextmanager
def unshielded() -> Iterator[None]:
    """Give the user's own code their default device back."""
    with _USERS.get() or contextlib.nullcontext():
        yield


def as_users(function: Callable[..., object] | None) -> Callable[..., Any] | None:
    """One of the user's own steps, such as `preprocess`."""
    return None if function is None else unshielded()(function)
