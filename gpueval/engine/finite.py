"""Ending a run soon after the model first gives NaN, without making the host wait for the GPU."""

from collections.abc import Callable

import torch
from torch import Tensor

from gpueval.errors import DataError

_BATCHES = 4
_NONE = 2**62


class FiniteCheck:
    """Every few batches the first broken frame is copied to the host, and read there a few batches later."""

    def __init__(self, name_of: Callable[[int], object]) -> None:
        self._name_of, self._batches = name_of, 0
        self._firsts: list[Tensor] = []
        self._on_its_way: tuple[Tensor, torch.cuda.Event] | None = None

    def add(self, frame: Tensor, broken: Tensor) -> None:
        """Of one batch: each row's frame, and whether the row holds NaN or infinity."""
        if len(frame):
            self._firsts.append(torch.where(broken, frame, _NONE).amin())
        self.advance()

    def advance(self) -> None:
        """Count a batch."""
        self._batches += 1
        if self._batches % _BATCHES == 0:
            self._send()

    def finish(self) -> None:
        self._send()
        self._send()

    def _send(self) -> None:
        if self._on_its_way is not None:
            (first, copied), self._on_its_way = self._on_its_way, None
            copied.synchronize()
            self._read(first)
        if not self._firsts:
            return
        first, self._firsts = torch.stack(self._firsts).amin(), []
        if not first.is_cuda:
            self._read(first)
            return
        self._on_its_way = first.to("cpu", non_blocking=True), torch.cuda.Event()
        self._on_its_way[1].record(torch.cuda.current_stream(first.device))

    def _read(self, first: Tensor) -> None:
        if (frame := int(first.numpy())) != _NONE:
            raise DataError(
                f"Frame {self._name_of(frame)}: the model's outputs hold NaN or infinity. "
                "Check the weights, and try without autocast or half precision."
            )
