"""Borrowing a user's model and giving it back as it was."""

import contextlib
from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import nn

# Where `load_model` leaves the class names that came with the weights.
CLASS_NAMES = "_gpueval_classes"


def unwrap(model: Any) -> Any:
    """The model inside DDP, whose forward pass would wait for ranks that have fewer batches."""
    inner = getattr(model, "_orig_mod", model)  # torch.compile's wrapper
    return unwrap(inner.module) if isinstance(inner, nn.parallel.DistributedDataParallel | nn.DataParallel) else model


def module_of(model: Any) -> nn.Module | None:
    """The module behind a module, its compiled form or one of its bound methods."""
    owner = getattr(model, "__self__", model)
    return getattr(owner, "_orig_mod", owner) if isinstance(owner, nn.Module) else None


def devices_of(model: Any) -> set[torch.device]:
    module = module_of(model)
    return set() if module is None else {tensor.device for tensor in chain(module.parameters(), module.buffers())}


def input_dtype(model: Any) -> torch.dtype:
    """The precision of the weights, so that a model converted with `.half()` gets inputs that it accepts."""
    module = module_of(model)
    floats = (p.dtype for p in (() if module is None else module.parameters()) if p.is_floating_point())
    return next(floats, torch.float32)


@contextlib.contextmanager
def borrowed(model: Any, device: torch.device) -> Iterator[None]:
    """Eval and inference mode on `device`. A model that is spread over several devices stays where it is."""
    with contextlib.ExitStack() as restore:
        module = module_of(model)
        if module is not None:
            # One by one: a model in training often has frozen parts in eval mode.
            for part in module.modules():
                restore.callback(setattr, part, "training", part.training)
            homes = devices_of(module)
            if len(homes) == 1 and homes != {device}:
                restore.callback(module.to, homes.pop())
                module.to(device)
            module.eval()
        # Entered last: weights moved in inference mode could not be trained again.
        with torch.inference_mode():
            yield
