"""Choosing the device and the precision of a run, and why a machine may not serve, each with its fix."""

import os
import re
import shutil
from collections.abc import Collection
from importlib import metadata
from pathlib import Path

import torch

from gpueval.errors import BackendError, OptionError
from gpueval.ops.backend import LARGE_SCORING_ROWS

SHARED_MEMORY = Path("/dev/shm")
AMPLE_SHARED_BYTES = 1 << 30
MORE_SHARED_MEMORY = "Start Docker with --shm-size=8g or --ipc=host."


def choose_device(requested: torch.device | str | int | None, homes: Collection[torch.device] = ()) -> torch.device:
    """The device asked for; otherwise a GPU that holds the model, this rank's GPU, or the CPU."""
    if requested is None:
        requested = min((d for d in homes if d.type == "cuda"), key=str, default=None)
    try:
        device = torch.device(requested if requested is not None else "cuda" if torch.cuda.is_available() else "cpu")
    except (RuntimeError, TypeError):
        raise OptionError(f"Unknown device {requested!r}. Choose from: cpu, cuda, cuda:N.") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise OptionError(f"Scoring needs float64 and runs on cpu or cuda, not on {device}.")
    if not torch.cuda.is_available():
        raise BackendError(f"{device} was asked for, but torch {torch.__version__} sees no CUDA GPU. Use device='cpu'.")
    index = device.index
    if index is None:  # a launcher may show each rank its own GPU alone
        index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())) if torch.cuda.device_count() > 1 else 0
    if index >= torch.cuda.device_count():
        raise BackendError(f"There is no cuda:{index} among {torch.cuda.device_count()} GPUs. Start one rank for each.")
    device = torch.device("cuda", index)
    if not torch.version.hip and (problem := missing_code(capability_of(device))):
        raise BackendError(problem)
    return device


def scoring_device(requested: torch.device | str | int | None, rows: int) -> tuple[torch.device, list[str]]:
    """For scoring alone, with any warning. Starting CUDA takes longer than a small scoring does on the CPU."""
    try:
        device = choose_device(requested)
    except BackendError as error:
        if requested is not None:
            raise
        return torch.device("cpu"), [f"Scored on the CPU. {error}"]
    idle = requested is None and device.type == "cuda" and not torch.cuda.memory_reserved(device)
    return torch.device("cpu") if idle and rows < LARGE_SCORING_ROWS else device, []


def require_precision(device: torch.device, *dtypes: torch.dtype | None) -> None:
    asked = torch.bfloat16 in dtypes and device.type == "cuda"
    if asked and (problem := missing_bfloat16(capability_of(device))):
        raise BackendError(problem)


def describe_device(device: torch.device) -> str:
    """The same on every rank of a uniform cluster."""
    return f"cuda ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else device.type


def autocast_dtype(requested: bool | str, device: torch.device) -> torch.dtype | None:
    if requested is True:
        requested = "float16" if device.type == "cuda" else "bfloat16"
    return getattr(torch, requested) if requested else None


def built_for() -> list[str]:
    """The GPU architectures in this torch build. Unlike `torch.cuda.get_arch_list`, it needs no GPU."""
    flags = torch._C._cuda_getArchFlags() if torch.version.cuda else None
    return (flags or "").split()


def missing_code(capability: int) -> str | None:
    """Why this torch build cannot run on a card of a compute capability such as 61, if it cannot."""
    found = [(kind, int(number)) for kind, number in re.findall(r"(sm|compute)_(\d+)", " ".join(built_for()))]
    # Machine code serves later cards of its own generation; PTX ("compute") serves all later ones.
    if any(number <= capability and (kind == "compute" or number // 10 == capability // 10) for kind, number in found):
        return None
    fix = "torch==2.7.1 torchvision==0.22.1" if capability < 75 else "--upgrade torch torchvision"
    has = f"only for {', '.join(built_for())}" if found else "nor for any GPU"
    return f"torch {torch.__version__} has no code for sm_{capability}, {has}. Run: pip install {fix}"


def capability_of(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def missing_bfloat16(capability: int) -> str | None:
    if capability >= 70:
        return None
    return (
        f"An sm_{capability} card has no bfloat16, and its float16 is slow. "
        "Leave autocast off, and convert the model with .float()."
    )


def opencv_clash() -> str | None:
    """OpenCV's packages all install `cv2`, over each other's files."""
    names = {str(package.metadata["Name"]).lower().replace("_", "-") for package in metadata.distributions()}
    found = sorted(name for name in names if re.fullmatch(r"opencv(-contrib)?-python(-headless)?", name))
    if len(found) < 2:
        return None
    return f"Several OpenCV packages overwrite each other. Run: pip uninstall {' '.join(found)}, and install one again."


def free_shared_bytes() -> int:
    """Loader workers hand their batches over through shared memory, of which Docker gives 64 MB by default."""
    return shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else AMPLE_SHARED_BYTES
