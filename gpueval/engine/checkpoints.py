"""Reading checkpoints without running their code, and loading them strictly."""

import argparse
import pickle
import re
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from gpueval.errors import ModelError, listing

Weights = dict[str, Tensor]

_WRAPPER_KEYS = ("state_dict", "model", "model_state_dict", "model_state")
_WRAPPER_PREFIXES = re.compile(r"^(module\.|_orig_mod\.)+")


def read_weights(path: Path) -> Weights:
    if not path.is_file():
        raise ModelError(f"There is no checkpoint file {path}.")
    try:
        # Training scripts often store their parsed arguments beside the weights.
        with torch.serialization.safe_globals([argparse.Namespace]):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file fails anywhere in the unpickler or the zip reader
        unsafe = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if unsafe:
            raise ModelError(
                f"{path} holds a {unsafe[1]} object, and loading that could run code. "
                "If you trust the file, load it yourself and pass the model, or save its state_dict() alone."
            ) from error
        raise ModelError(f"{path} is not a PyTorch checkpoint, or is cut short ({type(error).__name__}).") from error
    while isinstance(content, Mapping):
        inner = next((content[key] for key in _WRAPPER_KEYS if isinstance(content.get(key), Mapping)), None)
        if inner is None:
            break
        content = inner
    if not isinstance(content, Mapping) or not content or not all(isinstance(v, Tensor) for v in content.values()):
        found = f"the keys {listing(content, 8)}" if isinstance(content, Mapping) else f"a {type(content).__name__}"
        raise ModelError(f"{path} holds {found}. Expected a state dict, alone or under {listing(_WRAPPER_KEYS)}.")
    return {str(key): value for key, value in content.items()}


def _bare(weights: Mapping[str, Tensor]) -> Weights:
    return {_WRAPPER_PREFIXES.sub("", key): value for key, value in weights.items()}


def load_weights(module: nn.Module, weights: Weights, path: Path) -> None:
    own = module.state_dict()
    wanted, given = _bare(own), _bare(weights)
    # Batch norm's step counter has no effect on outputs, and frozen or old layers lack it.
    differing = [key for key in [*wanted, *given] if not key.endswith("num_batches_tracked")]
    faults = {
        "Missing": [key for key in differing if key not in given],
        "Unexpected": [key for key in differing if key not in wanted],
        "Wrong shape": [
            f"{key} is {list(given[key].shape)} and not {list(value.shape)}"
            for key, value in wanted.items()
            if key in given and given[key].shape != value.shape
        ],
    }
    if any(faults.values()):
        lines = [f"{kind}: {listing(keys)}." for kind, keys in faults.items() if keys]
        raise ModelError("\n".join([f"{path} does not fit this model. Check the model's name and config.", *lines]))
    module.load_state_dict({key: given.get(_WRAPPER_PREFIXES.sub("", key), value) for key, value in own.items()})


def class_count(module: nn.Module, built_for: int, weights: Weights) -> int:
    """The class count that `weights` were trained for, read off the layers whose size is a multiple of it."""
    given = _bare(weights)
    votes = Counter(
        len(given[key]) * built_for / len(value)
        for key, value in module.state_dict().items()
        if key in given and value.ndim > 0 and given[key].ndim > 0 and len(value) % built_for == 0
    )
    count = votes.most_common(1)[0][0] if votes else built_for
    return int(count) if count >= 1 and count == int(count) else built_for
