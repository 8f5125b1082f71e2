"""The one way kernels are declared and launched, so that they can also be compiled without a GPU."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

# A fused a*b+c rounds once where torch rounds twice, which can move an overlap across a threshold.
_OPTIONS = {"enable_fp_fusion": False, "num_warps": 4}

INTERPRETED = not isinstance(tl.cdiv, JITFunction)
_APPROXIMATED = tl.constexpr(tl.void if INTERPRETED else tl.float32)  # the interpreter divides exactly


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit`, without specialising on run-time arguments: new sizes never cause a recompile."""
    parameters = inspect.signature(function).parameters.values()
    return triton.jit(function, do_not_specialize=[p.name for p in parameters if p.annotation is not tl.constexpr])


@dataclass(frozen=True)
class Launch:
    kernel: Any
    programs: int
    arguments: tuple[torch.Tensor | int, ...]
    constants: dict[str, Any]

    def run(self) -> None:
        with torch.cuda.device_of(self.arguments[0]):
            self.kernel[(self.programs,)](*self.arguments, **self.constants, **_OPTIONS)

    def compile(self, capability: int) -> object:
        """Compile for a CUDA compute capability such as 61, exactly as the launch would."""
        types = [mangle_type(argument) for argument in self.arguments] + ["constexpr"] * len(self.constants)
        source = ASTSource(self.kernel, dict(zip(self.kernel.arg_names, types, strict=True)), self.constants)
        return triton.compile(source, target=GPUTarget("cuda", capability, 32), options=dict(_OPTIONS))


_recording: list[Launch] | None = None


@contextlib.contextmanager
def recorded_launches() -> Iterator[list[Launch]]:
    """Collect launches instead of running them. Their outputs stay unwritten."""
    global _recording
    _recording = []
    try:
        yield _recording
    finally:
        _recording = None


def launch(kernel: object, programs: int, *arguments: torch.Tensor | int, **constants: object) -> None:
    """Run `programs` instances of a kernel. The first argument is a tensor and decides the device.

    Python floats are not accepted, because Triton rounds them to float32: pass them in a tensor.
    Outputs must be contiguous; inputs are made so.
    """
    if programs == 0:
        return
    arguments = tuple(a.contiguous() if isinstance(a, torch.Tensor) else a for a in arguments)
    (Launch.run if _recording is None else _recording.append)(Launch(kernel, programs, arguments, constants))


@triton.jit
def program_rows(BLOCK: tl.constexpr) -> tl.tensor:
    """This program's share of a flat range, in int64 so that `row * width` cannot overflow."""
    return tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def tile_of_pairs(columns: tl.tensor, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's rows [TILE, 1] and columns [1, TILE] of a matrix with so many columns."""
    tile, across = tl.program_id(0).to(tl.int64), tl.cdiv(columns, TILE)
    return tile // across * TILE + tl.arange(0, TILE)[:, None], tile % across * TILE + tl.arange(0, TILE)[None, :]


@triton.jit
def divide(top: tl.tensor, bottom: tl.tensor) -> tl.tensor:
    """Correctly rounded division: Triton's float32 `/` is an approximation."""
    if _APPROXIMATED.value == top.dtype:  # in Triton 3.3 no dtype equals a constexpr
        # Not `tl.div_rn`, which flushes subnormal numbers to zero in Triton 3.3.
        quotient = tl.inline_asm_elementwise("div.rn.f32 $0, $1, $2;", "=f,f,f", [top, bottom], tl.float32, True, 1)
    else:
        quotient = top / bottom
    return quotient


@kernel
def _store_one(out: tl.tensor) -> None:
    tl.store(out, 1)


def probe(device: torch.device) -> None:
    """Raise unless Triton can run the simplest of kernels."""
    out = torch.zeros(1, dtype=torch.int32, device=device)
    launch(_store_one, 1, out)
    if out.item() != 1:
        raise RuntimeError("the kernel wrote nothing")
