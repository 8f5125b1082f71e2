"""Pairs each torch twin with its Triton kernel, and picks between them."""

import importlib
import os
import pkgutil
import shutil
import sysconfig
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from gpueval.errors import BackendError, GpuevalWarning, require_choice
from gpueval.options import BACKENDS

Output = TypeVar("Output")
Arguments = tuple[Any, ...]
Examples = Iterator[Arguments]
MakeExamples = Callable[[torch.Generator], Examples]

_operations: list["Operation[Any]"] = []
_verified: set[tuple[object, ...]] = set()  # of an operation's name, a device and a variant
_fallen_back: set[tuple[str | None, torch.device]] = set()  # an operation's name, or None for all of them

# Starting Triton takes 2 to 4 s, in which the twins score more rows than this.
LARGE_SCORING_ROWS = 2_000_000


@dataclass(frozen=True)
class Operation(Generic[Output]):
    """A twin, and the launcher of the same name and signature in its namesake in `gpueval.kernels`."""

    twin: Callable[..., Output]
    make_examples: MakeExamples
    tolerance: float
    library_instructions: tuple[str, ...]  # fused or approximate PTX that comes from inside exp, sin and the like

    @property
    def name(self) -> str:
        return self.twin.__name__

    @property
    def kernel(self) -> Callable[..., Output]:
        module = importlib.import_module(self.twin.__module__.replace(".ops.", ".kernels."))
        launcher: Callable[..., Output] = getattr(module, self.name)
        return launcher

    def __call__(self, *arguments: Any, backend: str) -> Output:
        """Run on the device of the first argument."""
        device = arguments[0].device
        if backend == "auto" and resolve_backend(backend, device) == "triton":
            backend = "triton" if self._is_sound(device, arguments) else "torch"
        if resolve_backend(backend, device) == "torch":
            return self.twin(*arguments)
        try:
            return self.kernel(*arguments)
        except Exception as error:
            if device.type == "cuda" and (problem := missing_build_tools()):
                raise BackendError(problem) from error
            raise

    def examples(self, device: torch.device | str) -> list[Arguments]:
        """Small, seeded argument lists that between them launch every variant of the kernel."""
        with torch.device("cpu"):
            made = list(self.make_examples(torch.Generator().manual_seed(0)))
        return [tuple(a.to(device) if isinstance(a, Tensor) else a for a in arguments) for arguments in made]

    def verify(self, device: torch.device | str, like: Arguments = ()) -> None:
        """Raise if the kernel cannot run on the device, or departs from the twin.

        With `like`, only the examples are run that compile the same variant as those arguments, if there are any.
        """
        examples = self.examples(device)
        for arguments in [own for own in examples if _variant(own) == _variant(like)] or examples:
            got, expected = self.kernel(*arguments), self.twin(*arguments)
            torch.testing.assert_close(got, expected, rtol=0, atol=self.tolerance, equal_nan=True)

    def compile(self, capability: int) -> list[object]:
        """Every variant of the kernel, compiled for a CUDA compute capability. Needs no GPU."""
        from gpueval.kernels.launch import recorded_launches

        with recorded_launches() as launches:
            for arguments in self.examples("cpu"):
                self.kernel(*arguments)
        return [launch.compile(capability) for launch in launches]

    def _is_sound(self, device: torch.device, arguments: Arguments) -> bool:
        """Verify once. A faulty kernel falls back alone, and a Triton that cannot run takes all with it."""
        if (self.name, device) in _fallen_back:
            return False
        if (key := (self.name, device, _variant(arguments))) in _verified:
            return True
        if (fault := _fault(lambda: self.verify(device, arguments))) is None:
            _verified.add(key)
            return True
        if _fault(lambda: importlib.import_module("gpueval.kernels.launch").probe(device)) is None:
            _fallen_back.add((self.name, device))
            message = f"The kernel {self.name} failed its check on {device}, so its torch twin runs instead ({fault})"
        else:
            _fallen_back.add((None, device))
            reason = missing_build_tools() or fault
            message = f"Triton cannot be used on {device}, so the torch backend runs there instead ({reason})"
        warnings.warn(message, GpuevalWarning, stacklevel=4)
        return False


def _variant(arguments: Arguments) -> tuple[object, ...]:
    return tuple(a.dtype if isinstance(a, Tensor) else a for a in arguments if type(a) is not int)


def _fault(check: Callable[[], None]) -> str | None:
    try:
        check()
    except torch.OutOfMemoryError:  # the caller may free some, and the check is then made again
        raise
    except Exception as error:  # Triton fails in many ways: no package, no C compiler, an unsupported card
        if "out of memory" in str(error):  # its driver's own word for it, as when loading a kernel
            raise torch.OutOfMemoryError(str(error)) from error
        return f"{type(error).__name__}: {error}"
    return None


def twin(
    examples: MakeExamples, tolerance: float = 0.0, library_instructions: tuple[str, ...] = ()
) -> Callable[[Callable[..., Output]], Operation[Output]]:
    """Declare a function as the twin of a kernel. `doctor` and the kernel proofs then cover it."""

    def declare(function: Callable[..., Output]) -> Operation[Output]:
        operation = Operation(function, examples, tolerance, library_instructions)
        _operations.append(operation)
        return operation

    return declare


def all_operations() -> list[Operation[Any]]:
    for module in pkgutil.iter_modules(importlib.import_module("gpueval.ops").__path__):
        importlib.import_module(f"gpueval.ops.{module.name}")
    return sorted(_operations, key=lambda operation: operation.name)


def missing_build_tools() -> str | None:
    """Why Triton cannot build its launcher here, which it does on first use."""
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "Triton needs a C compiler at run time. Install one (apt install gcc), set CC, or use backend='torch'."
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Triton needs Python's headers at run time. Install them (python3-dev), or use backend='torch'."
    return None


def resolve_backend(backend: str, device: torch.device) -> str:
    """Say whether "triton" or "torch" serves this request, given the checks made so far."""
    require_choice("backend", backend, BACKENDS)
    if backend == "auto":
        return "triton" if device.type == "cuda" and (None, device) not in _fallen_back else "torch"
    if backend == "triton":
        try:
            from gpueval.kernels.launch import INTERPRETED
        except ImportError as error:
            raise BackendError(f"Triton cannot be imported ({error}). Install it, or use backend='torch'.") from error
        if device.type != "cuda" and not INTERPRETED and os.environ.get("GPUEVAL_TRITON_ON_CPU") != "1":
            raise BackendError(
                f"backend='triton' needs a CUDA device, not {device}. Use backend='auto', "
                "or set TRITON_INTERPRET=1 before starting Python to run the kernels slowly on the CPU."
            )
    return backend


def scoring_backend(backend: str, device: torch.device, rows: int) -> str:
    """The backend for one scoring: "auto" does not start Triton for a small one."""
    started = any(key[1] == device for key in _verified)
    return "torch" if backend == "auto" and rows < LARGE_SCORING_ROWS and not started else backend
