"""What a result says about how it was made."""

import platform
import sys
import textwrap
from collections.abc import Mapping

import torch

from gpueval.engine.devices import describe_device
from gpueval.ops.backend import resolve_backend
from gpueval.version import __version__

_LIBRARIES = ("torch", "triton", "torchvision", "transformers", "numpy", "cv2")


def provenance(device: torch.device, backend: str) -> dict[str, object]:
    """A result's `device`, `backend` and `versions`. Ask after scoring, when "auto" has settled."""
    loaded = {name: module for name in _LIBRARIES if (module := sys.modules.get(name))}
    versions = {"gpueval": __version__, "python": platform.python_version()}
    versions |= {name: str(getattr(module, "__version__", "unknown")) for name, module in loaded.items()}
    return {"device": describe_device(device), "backend": resolve_backend(backend, device), "versions": versions}


def tf32_settings() -> dict[str, bool]:
    """Whether float32 products and convolutions may be rounded to TF32, which moves a model's outputs."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    if hasattr(cudnn, "conv"):  # from torch 2.9 on, where the older switches raise once these were set
        return {"matmul": matmul.fp32_precision == "tf32", "cudnn": cudnn.conv.fp32_precision == "tf32"}
    return {"matmul": matmul.allow_tf32, "cudnn": cudnn.allow_tf32}


def spelled_options(options: Mapping[str, object]) -> str:
    """The scoring options that a user set, short enough to print under the table."""
    given = {name: value for name, value in options.items() if value is not None}
    return ", ".join(f"{name}={textwrap.shorten(str(value), 60, placeholder=' ...')}" for name, value in given.items())


def plain_options(options: Mapping[str, object]) -> dict[str, object]:
    """Those that JSON can hold, as it would give them back."""

    def is_plain(value: object) -> bool:
        if isinstance(value, list | tuple):
            return all(map(is_plain, value))
        return type(value) in (str, int, float, bool, type(None))

    return {name: list(own) if isinstance(own, tuple) else own for name, own in options.items() if is_plain(own)}
