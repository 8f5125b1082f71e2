"""`gpueval doctor`: what will run on this machine, or compile for another."""

import importlib.util
import os
import re
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import torch

from gpueval.engine.devices import choose_device, describe_device
from gpueval.errors import BackendError, OptionError
from gpueval.ops.backend import Operation, all_operations
from gpueval.version import __version__

# The compiler aborts the process on a number that it does not know.
_CAPABILITIES = (60, 61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 120)


def run_doctor(device: str | None = None, target: str | None = None) -> int:
    """Print the report, and return the exit status: 1 if a kernel fails."""
    capability = None if target is None else _capability(target)
    chosen = choose_device(device)
    has_triton = importlib.util.find_spec("triton") is not None
    if target is not None and not has_triton:
        raise BackendError("Compiling for a GPU needs Triton, which is not installed.")
    interpret = target is None and chosen.type == "cpu"
    if has_triton and not _set_triton_mode(interpret):
        flags = ["--device", str(chosen), *(["--target", target] if target else [])]
        return _in_new_process(flags, interpret)

    triton = importlib.import_module("triton").__version__ if has_triton else "not installed"
    print(f"gpueval {__version__}, torch {torch.__version__}, Triton {triton}")
    print(f"device: {describe_device(chosen)}" + (f", {_architecture(chosen)}" if chosen.type == "cuda" else ""))
    if capability is not None:
        print(f"compiling each kernel for {target}; none is run:")
        return int(not _check_each(lambda operation: operation.compile(capability)))
    if not has_triton:
        print("backend: torch")
        return 0
    print(f"each kernel against its twin, {'in the Triton interpreter' if interpret else 'on the GPU'}:")
    sound = _check_each(lambda operation: operation.verify(chosen))
    print(f"backend: {'triton' if sound and chosen.type == 'cuda' else 'torch'}")
    return int(not sound)


def _capability(target: str) -> int:
    found = re.fullmatch(r"sm_(\d+)", target)
    if not found or int(found[1]) not in _CAPABILITIES:
        raise OptionError(f"Unknown target {target!r}. Choose from: {', '.join(f'sm_{n}' for n in _CAPABILITIES)}.")
    return int(found[1])


def _architecture(device: torch.device) -> str:
    return "sm_{}{}".format(*torch.cuda.get_device_capability(device))


def _set_triton_mode(interpret: bool) -> bool:
    """Triton fixes its mode when it is first imported. Say whether it is the wanted one."""
    if "triton" not in sys.modules:
        os.environ["TRITON_INTERPRET"] = str(int(interpret))
    from gpueval.kernels.launch import INTERPRETED

    return interpret == INTERPRETED


def _in_new_process(flags: list[str], interpret: bool) -> int:
    environment = os.environ | {"TRITON_INTERPRET": str(int(interpret))}
    return subprocess.run([sys.executable, "-m", "gpueval", "doctor", *flags], env=environment, check=False).returncode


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
