"""`gpueval doctor`: what will run on this machine, or compile for another."""

import importlib.util
import os
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gpueval.catalog import find_benchmark
from gpueval.engine.devices import (
    AMPLE_SHARED_BYTES,
    MORE_SHARED_MEMORY,
    SHARED_MEMORY,
    capability_of,
    choose_device,
    describe_device,
    free_shared_bytes,
    missing_bfloat16,
    missing_code,
    opencv_clash,
)
from gpueval.errors import BackendError, DataError, OptionError, listing
from gpueval.ops.backend import Operation, all_operations, missing_build_tools
from gpueval.options import Settings
from gpueval.pipeline import Pipeline
from gpueval.structures.scores import Departure
from gpueval.version import __version__

# The compiler aborts the process on a number that it does not know.
_CAPABILITIES = (60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 120)


def check_data_set(benchmark: str, root: str | None = None, split: str | None = None, **options: object) -> int:
    """Read the ground truth, and look for every file that a model would be given."""
    entry = find_benchmark(benchmark)
    opened = Pipeline.of(entry, options, entry.options(with_model=False)).open(Settings(root=root, split=split))
    own = opened.value
    state = "is sound, so results can be scored" if own.labelled else "is not public, so results can only be submitted"
    print(f"{entry.name} {own.name}: the ground truth of {own.frames:,} frames {state}.")
    for text in filter(None, opened.warnings):
        print(f"a result would warn: {text}")
    if own.labelled and not any(isinstance(text, Departure) for text in opened.warnings):
        print("The counts are those of the official split.")
    try:
        inputs = own.input_files()
    except DataError as error:
        print(f"A model cannot run: {error}")
        return 1
    complete = []
    for kind, files in inputs.items():
        absent = [file for file in files if not file.is_file() or not file.stat().st_size]
        lacking = f"; missing or empty: {listing(absent, 3)}" if absent else ""
        print(f"{kind}: {len(files) - len(absent):,} of {len(files):,}{lacking}")
        complete.append(not absent)
    return int(not all(complete))


def check_machine(
    device: str | None = None, target: str | None = None, strict: bool = False, require_gpu: bool = False
) -> int:
    """Print the report, and return the exit status: 1 if a kernel fails."""
    capability = None if target is None else _capability(target)
    chosen = choose_device(device)
    if require_gpu:
        _require_gpu(chosen)
    has_triton = importlib.util.find_spec("triton") is not None
    if target is not None and not has_triton:
        raise BackendError("Compiling for a GPU needs Triton, which is not installed.")
    interpret = target is None and chosen.type == "cpu"
    if has_triton and not _set_triton_mode(interpret):
        flags = ["--device", str(chosen), *(["--target", target] if target else []), *["--strict"] * strict]
        environment = os.environ | {"TRITON_INTERPRET": str(int(interpret))}
        return subprocess.call([sys.executable, "-m", "gpueval", "doctor", *flags], env=environment)

    triton = importlib.import_module("triton").__version__ if has_triton else "not installed"
    print(f"gpueval {__version__}, torch {torch.__version__}, Triton {triton}")
    print(f"device: {describe_device(chosen)}" + (f", sm_{capability_of(chosen)}" if chosen.type == "cuda" else ""))
    obstacles = [capability and missing_code(capability), has_triton and missing_build_tools()]
    for problem in filter(None, [*obstacles, *_cautions(chosen, capability)]):
        print(f"note: {problem}")
    if capability is not None:
        print(f"compiling each kernel for {target}; none is run:")
        return int(not _check_each(lambda operation: operation.compile(capability)) or (strict and any(obstacles)))
    if not has_triton:
        print("backend: torch")
        return 0
    print(f"each kernel against its twin, {'in the Triton interpreter' if interpret else 'on the GPU'}:")
    sound = _check_each(lambda operation: operation.verify(chosen))
    print(f"backend: {'triton' if sound and chosen.type == 'cuda' else 'torch'}")
    return int(not sound)


def _require_gpu(device: torch.device) -> None:
    if device.type != "cuda":
        cause = "--device names the CPU" if torch.cuda.is_available() else f"torch {torch.__version__} sees none"
        raise BackendError(f"A GPU is required, but {cause}. Check nvidia-smi, --gpus and CUDA_VISIBLE_DEVICES.")
    try:
        torch.ones(1, device=device).add_(1).item()
    except RuntimeError as error:
        raise BackendError(f"A GPU is required, but torch cannot compute on {device}: {error}") from error


def _capability(target: str) -> int:
    found = re.fullmatch(r"sm_(\d+)", target)
    if not found or int(found[1]) not in _CAPABILITIES:
        raise OptionError(f"Unknown target {target!r}. Choose from: {', '.join(f'sm_{n}' for n in _CAPABILITIES)}.")
    return int(found[1])


def _cautions(device: torch.device, target: int | None) -> Iterator[str | None]:
    if target is not None or device.type == "cuda":
        yield missing_bfloat16(target or capability_of(device))
    yield opencv_clash()
    if (free := free_shared_bytes()) < AMPLE_SHARED_BYTES:
        yield f"{SHARED_MEMORY} has only {free / 1e6:.0f} MB for loader workers. {MORE_SHARED_MEMORY}"


def _set_triton_mode(interpret: bool) -> bool:
    """Triton fixes its mode when it is first imported. Say whether it is the wanted one."""
    if "triton" not in sys.modules:
        os.environ["TRITON_INTERPRET"] = str(int(interpret))
    from gpueval.kernels.launch import INTERPRETED

    return interpret == INTERPRETED


def _check_each(check: Callable[[Operation[Any]], object]) -> bool:
    sound = True
    for operation in all_operations():
        try:
            check(operation)
        except Exception as error:  # the report goes on to the other kernels
            sound = False
            print(f"  FAILED  {operation.name}: {type(error).__name__}: {error}")
        else:
            print(f"  ok      {operation.name}")
    return sound
