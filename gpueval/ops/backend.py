"""Pairs each torch twin with its Triton kernel, and picks between them."""

import importlib
import os
import pkgutil
import shutil
import sysconfig
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from gpueval.errors import BackendError, GpuevalWarning, require_choice

BACKENDS = ("auto", "triton", "torch")

Output = TypeVar("Output")
Examples = Callable[[torch.Generator], Iterable[tuple[Any, ...]]]

_operations: list["Operation[Any]"] = []
_verified: set[tuple[str, torch.device]] = set()
_fallen_back: set[torch.device] = set()


@dataclass(frozen=True)
class Operation(Generic[Output]):
    """A twin, and the launcher of the same name and signature in `gpueval.kernels.<module>`."""

    twin: Callable[..., Output]
    module: str
    make_examples: Examples
    tolerance: float
    library_instructions: tuple[str, ...]  # fused or approximate PTX that comes from inside exp, sin and the like

    @property
    def name(self) -> str:
        return self.twin.__name__

    @property
    def kernel(self) -> Callable[..., Output]:
        launcher: Callable[..., Output] = getattr(importlib.import_module(f"gpueval.kernels.{self.module}"), self.name)
        return launcher

    def __call__(self, *arguments: Any, backend: str) -> Output:
        """Run on the device of the first argument."""
        device = arguments[0].device
        if backend == "auto" and resolve_backend(backend, device) == "triton":
            self._verify_once(device)
        if resolve_backend(backend, device) == "torch":
            return self.twin(*arguments)
        try:
            return self.kernel(*arguments)
        except Exception as error:
            if device.type == "cuda" and (problem := missing_build_tools()):
                raise BackendError(problem) from error
            raise

    def examples(self, device: torch.device | str) -> list[tuple[Any, ...]]:
        """Small, seeded argument lists that between them launch every variant of the kernel."""
        with torch.device("cpu"):
            made = list(self.make_examples(torch.Generator().manual_seed(0)))
        return [tuple(a.to(device) if isinstance(a, Tensor) else a for a in arguments) for arguments in made]

    def verify(self, device: torch.device | str) -> None:
        """Raise if the kernel cannot run on the device, or departs from the twin."""
        for arguments in self.examples(device):
            got, expected = self.kernel(*arguments), self.twin(*arguments)
            torch.testing.assert_close(got, expected, rtol=0, atol=self.tolerance, equal_nan=True)

    def compile(self, capability: int) -> list[Any]:
        """Every variant of the kernel, compiled for a CUDA compute capability. Needs no GPU."""
        from gpueval.kernels.launch import recorded_launches

        with recorded_launches() as launches:
            for arguments in self.examples("cpu"):
                self.kernel(*arguments)
        return [launch.compile(capability) for launch in launches]

    def _verify_once(self, device: torch.device) -> None:
        if (self.name, device) in _verified:
            return
        try:
            self.verify(device)
        except Exception as error:  # Triton fails in many ways: no package, no C compiler, an unsupported card
            _fallen_back.add(device)
            reason = missing_build_tools() or f"{self.name}: {type(error).__name__}: {error}"
            message = f"Triton cannot be used on {device}, so the torch backend runs there instead ({reason})"
            warnings.warn(message, GpuevalWarning, stacklevel=4)
        else:
            _verified.add((self.name, device))


def twin(
    module: str, examples: Examples, tolerance: float = 0.0, library_instructions: tuple[str, ...] = ()
) -> Callable[[Callable[..., Output]], Operation[Output]]:
    """Declare a function as the twin of a kernel. `doctor` and the kernel proofs then cover it."""

    def declare(function: Callable[..., Output]) -> Operation[Output]:
        operation = Operation(function, module, examples, tolerance, library_instructions)
        _operations.append(operation)
        return operation

    return declare


def all_operations() -> list[Operation[Any]]:
    for module in pkgutil.iter_modules(importlib.import_module("gpueval.ops").__path__):
        importlib.import_module(f"gpueval.ops.{module.name}")
    return sorted(_operations, key=lambda operation: (operation.module, operation.name))


def missing_build_tools() -> str | None:
    """Why Triton cannot build its launcher here, which it does on first use."""
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "Triton needs a C compiler at run time. Install one (apt install gcc), set CC, or use backend='torch'."
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return (
            "Triton needs Python's headers at run time. Install them (apt install python3-dev), or use backend='torch'."
        )
    return None


def resolve_backend(backend: str, device: torch.device) -> str:
    """Say whether "triton" or "torch" serves this request, given the checks made so far."""
    require_choice("backend", backend, BACKENDS)
    if backend == "auto":
        return "triton" if device.type == "cuda" and device not in _fallen_back else "torch"
    if backend == "triton":
        try:
            from gpueval.kernels.launch import INTERPRETED
        except ImportError as error:
            raise BackendError(f"Triton cannot be imported ({error}). Install it, or use backend='torch'.") from error
        if device.type != "cuda" and not INTERPRETED:
            raise BackendError(
                f"backend='triton' needs a CUDA device, not {device}. Use backend='auto', "
                "or set TRITON_INTERPRET=1 before starting Python to run the kernels slowly on the CPU."
            )
    return backend
