"""Reading checkpoints without running their code, and loading them strictly."""

import pickle
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from gpueval.errors import GpuevalWarning, ModelError, listing

Weights = dict[str, Tensor]

_OPT_IN = "If you trust the file, pass allow_pickle=True (--allow-pickle) to load_model."
_PLAIN_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "net", "network", "module")
_AVERAGED_KEYS = ("ema", "model_ema", "ema_model", "state_dict_ema", "ema_state_dict")
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)_orig_mod\.")  # of DDP and of torch.compile

# What training scripts keep beside the weights. None of it is needed, so none of it is even built.
_SKIPPED = (
    "argparse.Namespace",
    "types.SimpleNamespace",
    "builtins.getattr",  # how mmengine's log history names its methods
    "datetime.datetime",
    "mmengine.logging.history_buffer.HistoryBuffer",
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("scalar", "_reconstruct")),
    *(f"pathlib.{place}{system}Path" for place in ("", "_local.") for system in ("Posix", "Windows")),
)


class _Skipped:
    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    key: str | None = None  # of the weights, in a file that holds several sets
    allow_pickle: bool = False

    def read(self) -> Weights:
        content = self._content()
        if self.key is not None and isinstance(content, Mapping) and _holds_weights(content.get(self.key)):
            return _bare(self._weights(content[self.key]))
        weights = _bare(self._weights(content))
        if self.key is None:
            return weights
        if not (chosen := _under(weights, f"{self.key}.")):
            entries = content.items() if isinstance(content, Mapping) else ()
            choices = [str(name) for name, value in entries if _holds_weights(value)]
            choices += dict.fromkeys(name.partition(".")[0] for name in weights)
            raise ModelError(f"{self.path} has no weights under {self.key!r}. Choose from: {listing(choices, 8)}.")
        return chosen

    def load_into(self, module: nn.Module, weights: Weights) -> None:
        own = module.state_dict()
        wanted = _bare(own)
        given = self._part_for(wanted, weights)
        # safetensors keeps one name for a tensor that several layers share.
        shared = {_identity(wanted[key]): value for key, value in given.items() if key in wanted}
        given = {key: shared[_identity(own)] for key, own in wanted.items() if _identity(own) in shared} | given
        # Batch norm's step counter has no effect on outputs, and frozen or old layers lack it. EMA has one of its own.
        differing = [key for key in [*wanted, *given] if not key.endswith(("num_batches_tracked", "n_averaged"))]
        # mmcv 1 saves the averaged weights as the model's, and keeps the others beside them under these names.
        backups = {f"ema_{key.replace('.', '_')}" for key in wanted}
        faults = {
            "Missing": [key for key in differing if key not in given],
            "Unexpected": [key for key in differing if key not in wanted and key not in backups],
            "Wrong shape": [
                f"{key} is {list(given[key].shape)} and not {list(value.shape)}"
                for key, value in wanted.items()
                if key in given and given[key].shape != value.shape
            ],
        }
        if any(faults.values()):
            lines = [f"{kind}: {listing(keys)}." for kind, keys in faults.items() if keys]
            heading = f"{self.path} does not fit this model. Check the model's name and config."
            raise ModelError("\n".join([heading, *lines]))
        module.load_state_dict({key: given.get(_WRAPPERS.sub("", key), value) for key, value in own.items()})

    def _content(self) -> object:
        path = self.path
        if not path.is_file():
            raise ModelError(f"There is no checkpoint file {path}.")
        try:
            if path.suffix.lower() == ".safetensors":
                from safetensors.torch import load_file

                return load_file(path)
            with torch.serialization.safe_globals([(_Skipped, name) for name in _SKIPPED]):
                return torch.load(path, map_location="cpu", weights_only=not self.allow_pickle)
        except (ImportError, AttributeError) as error:
            raise ModelError(f"{path} needs code that is not here: {error}. Check PYTHONPATH.") from error
        except Exception as error:  # a damaged file fails anywhere in the unpickler or the zip reader
            unsafe = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
            if unsafe:
                raise ModelError(
                    f"{path} holds a {unsafe[1]} object, and loading that could run code. {_OPT_IN}"
                ) from error
            if isinstance(error, pickle.UnpicklingError) and zipfile.is_zipfile(path) and not self.allow_pickle:
                raise ModelError(
                    f"{path} uses more of pickle than torch's safe loader reads, as with pickle_protocol=4. {_OPT_IN}"
                ) from error
            raise ModelError(
                f"{path} is not a PyTorch checkpoint, or is cut short ({type(error).__name__})."
            ) from error

    def _weights(self, content: object) -> Weights:
        keys = (*_PLAIN_KEYS, *_AVERAGED_KEYS)
        while isinstance(content, Mapping) and (present := [key for key in keys if _holds_weights(content.get(key))]):
            # mmengine puts the averaged weights under state_dict, and the others under ema_state_dict.
            if "meta" not in content:
                self._note_choice(present[0], [key for key in present[1:] if key in _AVERAGED_KEYS])
            content = content[present[0]]
        content = content.state_dict() if isinstance(content, nn.Module) else content
        if not isinstance(content, Mapping) or not _is_state_dict(content):
            found = f"the keys {listing(content, 8)}" if isinstance(content, Mapping) else f"a {type(content).__name__}"
            raise ModelError(
                f"{self.path} holds {found}. Expected a state dict, alone or under {listing(_PLAIN_KEYS[:5])} or ema. "
                "Name another key as checkpoint_key (--checkpoint-key)."
            )
        return {str(key): value for key, value in content.items()}

    def _part_for(self, wanted: Collection[str], weights: Weights) -> Weights:
        prefixes = _prefixes(wanted, weights)
        if prefixes:
            self._note_choice(prefixes[0][:-1], [prefix[:-1] for prefix in prefixes[1:]])
        return _under(weights, prefixes[0]) if prefixes else weights

    def _note_choice(self, taken: str, others: list[str]) -> None:
        if others and self.key is None:
            warnings.warn(
                f"Loaded the weights under {taken!r} of {self.path}, which also has {listing(map(repr, others))}. "
                "For those pass checkpoint_key (--checkpoint-key).",
                GpuevalWarning,
                stacklevel=2,
            )


def _is_state_dict(content: Mapping[object, object]) -> bool:
    return bool(content) and all(isinstance(value, Tensor) for value in content.values())


def _holds_weights(value: object) -> bool:
    return isinstance(value, nn.Module) or (
        isinstance(value, Mapping) and any(isinstance(own, Tensor) or _holds_weights(own) for own in value.values())
    )


def _identity(tensor: Tensor) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride()


def _bare(weights: Mapping[str, Tensor]) -> Weights:
    return {_WRAPPERS.sub("", key): value for key, value in weights.items()}


def _under(weights: Weights, prefix: str) -> Weights:
    return _bare({key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)})


def _prefixes(wanted: Collection[str], weights: Weights) -> list[str]:
    """The attributes under which a training module, such as Lightning's, held all of the model. Averages come last."""
    needed = [key for key in wanted if not key.endswith("num_batches_tracked")]
    if not needed or needed[0] in weights:
        return []
    found = (key.removesuffix(needed[0]) for key in weights if key.endswith(f".{needed[0]}"))
    whole = (prefix for prefix in found if all(prefix + key in weights for key in needed))
    return sorted(whole, key=lambda prefix: "ema" in prefix)


def class_count(module: nn.Module, built_for: int, weights: Weights) -> int:
    """The class count that `weights` were trained for, read off the layers whose size is a multiple of it."""
    own = module.state_dict()
    given = _under(weights, next(iter(_prefixes(own, weights)), ""))
    votes = Counter(
        len(given[key]) * built_for / len(value)
        for key, value in own.items()
        if key in given and value.ndim > 0 and given[key].ndim > 0 and len(value) % built_for == 0
    )
    count = votes.most_common(1)[0][0] if votes else built_for
    return int(count) if count >= 1 and count == int(count) else built_for
