"""Borrowing a user's model and giving it back as it was."""

import contextlib
import inspect
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from gpueval.engine.exported import Exported, as_exported, is_program
from gpueval.engine.ranks import Ranks
from gpueval.errors import ModelError

# Where `load_model` leaves the class names that came with the weights.
CLASS_NAMES = "_gpueval_classes"
_MODE_NAMES = ("mode", "flag", "train", "training", "is_train", "is_training")


def unwrap(model: object) -> object:
    """The model inside DDP, whose forward pass would wait for ranks that have fewer batches."""
    inner = getattr(model, "_orig_mod", model)  # torch.compile's wrapper
    if isinstance(inner, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return unwrap(inner.module)
    is_frozen = not hasattr(model, "training")  # other TorchScript moves and switches as any module does
    return model if isinstance(model, torch.jit.ScriptModule) and not is_frozen else as_exported(model) or model


def comes_from(model: object, package: str) -> bool:
    """Whether a toolkit defines the model's class or one of its bases. That needs no import of the toolkit."""
    return any(f"{base.__module__}.".startswith(f"{package}.") for base in type(module_of(model)).__mro__)


def is_a(model: object, name: str) -> bool:
    """By the name of its class or of a base."""
    return any(base.__name__ == name for base in type(module_of(model)).__mro__)


def module_of(model: object) -> nn.Module | None:
    """The module behind a module, its compiled form or one of its bound methods."""
    owner = getattr(model, "__self__", model)
    return getattr(owner, "_orig_mod", owner) if isinstance(owner, nn.Module) else None


def parameters_of(model: Any) -> Mapping[str, inspect.Parameter]:
    module = module_of(model)
    try:
        return inspect.signature(module.forward if isinstance(model, nn.Module) and module else model).parameters
    except (TypeError, ValueError, AttributeError):
        return {}


def modules_in(value: object, depth: int = 2) -> Iterator[nn.Module]:
    """The modules that a model is or holds, as a function holds one in its closure."""
    if isinstance(value, nn.Module):
        yield value
    elif depth > 0 and not isinstance(value, str | ModuleType | type):
        members = _members(value)
        for member in [*members, *(one for own in members if isinstance(own, list | tuple) for one in own)]:
            yield from modules_in(member, depth - 1) if callable(member) else ()


def _members(value: object) -> list[object]:
    if isinstance(value, FunctionType):
        used = (value.__globals__.get(name) for name in value.__code__.co_names)
        cells = [cell.cell_contents for cell in value.__closure__ or () if "empty" not in repr(cell)]
        return [value.__defaults__, cells, [one for one in used if isinstance(one, nn.Module)]]
    if isinstance(value, MethodType):
        return [value.__self__]
    if isinstance(value, partial):
        return [value.func, value.args, *value.keywords.values()]
    return list(getattr(value, "__dict__", {}).values())


def devices_of(model: object) -> set[torch.device]:
    if isinstance(model, Exported):
        return {model.device}
    module = module_of(model)
    return set() if module is None else {tensor.device for tensor in chain(module.parameters(), module.buffers())}


def input_dtype(model: object) -> torch.dtype:
    """The precision of the weights, so that a model converted with `.half()` gets inputs that it accepts."""
    if isinstance(model, Exported):
        return model.dtype
    module = module_of(model)
    floats = (p.dtype for p in (() if module is None else module.parameters()) if p.is_floating_point())
    return next(floats, torch.float32)


@contextlib.contextmanager
def borrowed(model: object, device: torch.device) -> Iterator[object]:
    """Eval mode on `device`, without gradients. A model that is spread over several devices stays where it is."""
    with contextlib.ExitStack() as restore:
        # Not inference mode: a tensor that the model caches there could never be trained through.
        restore.enter_context(torch.no_grad())
        module = module_of(model)
        if module is not None:
            for parameter in module.parameters():
                restore.callback(setattr, parameter, "requires_grad", parameter.requires_grad)
            homes = devices_of(module)
            if len(homes) == 1 and homes != {device}:
                restore.callback(module.to, homes.pop())
                module.to(device)
            restore.callback(_restore_modes, [(part, part.training) for part in module.modules() if _has_mode(part)])
            set_mode(module, training=False)
        yield model.on(device) if isinstance(model, Exported) else model


@contextlib.contextmanager
def first_ranks_statistics(model: object, ranks: Ranks) -> Iterator[None]:
    """Rank 0's batch-norm statistics on every rank. Training leaves them apart, until DDP's next forward pass."""
    layers = (part for module in modules_in(model) for part in module.modules()) if ranks.count > 1 else ()
    own = [buffer for part in layers if isinstance(part, nn.modules.batchnorm._NormBase) for buffer in part.buffers()]
    first = ranks.on_first(lambda: [buffer.double().cpu().numpy() for buffer in own]) or []
    with contextlib.ExitStack() as restore:
        if ranks.rank and [buffer.shape for buffer in own] == [values.shape for values in first]:
            for buffer, values in zip(own, first, strict=True):
                restore.callback(setattr, buffer, "data", buffer.data)
                buffer.data = torch.from_numpy(values).to(buffer.device, buffer.dtype)
        yield


def set_mode(module: nn.Module, training: bool) -> None:
    """Through the modules' own `train`, in which a LoRA layer merges its weights, unless that starts a training run."""
    if all(_has_mode(part) and _train_sets_mode(part) for part in module.modules()):
        module.train(True) if training else module.eval()
        return
    if _has_mode(module):
        module.training = training
    for child in module.children():
        set_mode(child, training)


def _has_mode(module: nn.Module) -> bool:
    """A frozen or exported part has none, and Ultralytics' wrapper shows that of its network."""
    if isinstance(module, torch.jit.ScriptModule):
        return hasattr(module, "training")
    return hasattr(module, "_orig_mod") or ("training" in vars(module) and not is_program(module))


def _restore_modes(modes: list[tuple[nn.Module, bool]]) -> None:
    """Parents come first, and then the frozen parts that a model in training often keeps in eval mode."""
    for part, training in modes:
        if part.training != training:
            set_mode(part, training)
            part.training = training


def _train_sets_mode(module: nn.Module) -> bool:
    """Ultralytics' is `train(trainer=None, **settings)`."""
    if getattr(module.train, "__func__", None) is nn.Module.train:
        return True
    parameters = list(inspect.signature(module.train).parameters.values())
    return any(
        own.name in _MODE_NAMES or isinstance(own.default, bool) or own.kind is own.VAR_POSITIONAL
        for own in parameters[:1]
    )


def require_unsharded(modules: Iterable[nn.Module]) -> None:
    """Each forward pass of FSDP is a collective, and ranks do not have equal numbers of batches."""
    kinds = {kind.__name__ for module in modules for part in module.modules() for kind in type(part).__mro__}
    if kinds & {"FullyShardedDataParallel", "FSDPModule"} and dist.is_initialized() and dist.get_world_size() > 1:
        raise ModelError(
            "This model is sharded with FSDP, and would hang once one rank runs out of frames. Load its full state "
            "dict into an unsharded copy, or use gpueval.Evaluator in your own validation loop."
        )
