"""What a result says about how it was made."""

import platform
import sys
from typing import Any

import torch

from gpueval.engine.devices import describe_device
from gpueval.ops.backend import resolve_backend
from gpueval.version import __version__

_LIBRARIES = ("torch", "triton", "torchvision", "transformers", "numpy", "cv2")


def provenance(device: torch.device, backend: str) -> dict[str, Any]:
    """A result's `device`, `backend` and `versions`. Ask after scoring, when "auto" has settled."""
    loaded = {name: module for name in _LIBRARIES if (module := sys.modules.get(name))}
    versions = {"gpueval": __version__, "python": platform.python_version()}
    versions |= {name: str(getattr(module, "__version__", "unknown")) for name, module in loaded.items()}
    return {"device": describe_device(device), "backend": resolve_backend(backend, device), "versions": versions}
