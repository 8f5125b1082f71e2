"""Choosing the device and the precision of a run."""

import os
from collections.abc import Collection

import torch

from gpueval.engine import health
from gpueval.errors import BackendError, OptionError
from gpueval.ops.backend import LARGE_SCORING_ROWS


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
    if not torch.version.hip and (problem := health.missing_code(health.capability_of(device))):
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
    if asked and (problem := health.missing_bfloat16(health.capability_of(device))):
        raise BackendError(problem)


def describe_device(device: torch.device) -> str:
    """The same on every rank of a uniform cluster."""
    return f"cuda ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else device.type


def autocast_dtype(requested: bool | str, device: torch.device) -> torch.dtype | None:
    if requested is True:
        requested = "float16" if device.type == "cuda" else "bfloat16"
    return getattr(torch, requested) if requested else None
