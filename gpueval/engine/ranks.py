"""Sharing a run among the processes that `torchrun` starts."""

import atexit
import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from gpueval.engine.watch import Watch
from gpueval.errors import GpuevalError
from gpueval.tables import AnyTable

Value = TypeVar("Value")


@dataclass
class Ranks:
    rank: int = 0
    count: int = 1
    _watch: Watch | None = None

    @classmethod
    def join(cls, device: torch.device) -> "Ranks":
        """Use the existing process group, or start one if `torchrun` launched several processes."""
        if not dist.is_available():
            return cls()
        if not dist.is_initialized():
            if int(os.environ.get("WORLD_SIZE", "1")) < 2 or "RANK" not in os.environ:
                return cls()
            if device.type == "cuda":
                torch.cuda.set_device(device)
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
            # Left open for later calls: a second rendezvous on the same store is not reliable.
            atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
        return cls(dist.get_rank(), dist.get_world_size())

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Within this, an exception or a death on one rank raises on all, at their next `check` or `exchange`."""
        if self.count == 1:
            yield
            return
        self._watch = watch = Watch()
        try:
            yield
        except BaseException as error:
            watch.close(error)
            raise
        else:
            watch.close()
        finally:
            self._watch = None

    def check(self) -> None:
        if self._watch is not None:
            self._watch.check()

    def exchange(self, value: Value) -> list[Value]:
        """Every rank's small Python value, in rank order."""
        if self.count == 1:
            return [value]
        if self._watch is not None:
            return self._watch.exchange(value)
        values: list[Any] = [None] * self.count
        # In inference mode gloo's own threads could not fill the buffers.
        with torch.inference_mode(False):
            dist.all_gather_object(values, value)
        return values

    def gather(self, table: AnyTable) -> AnyTable:
        """All ranks' rows in rank order, in the same few collectives whatever the table holds.

        The columns must have the same types and row shapes on every rank, empty ranks included.
        """
        if self.count == 1:
            return table
        lengths = self.exchange(len(table))
        if max(lengths) == 0:
            return table
        columns = table.columns()
        widths = [column.shape[1:].numel() * column.element_size() for column in columns.values()]
        with torch.inference_mode(False):
            packed = torch.zeros(max(lengths), sum(widths), dtype=torch.uint8, device=_wire(table.device))
            if len(table):
                for place, column in zip(packed[: len(table)].split(widths, 1), columns.values(), strict=True):
                    place.copy_(_dense(column).view(torch.uint8).view(len(table), -1))
            parts = [torch.empty_like(packed) for _ in lengths]
            dist.all_gather(parts, packed)
        rows = torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)]).to(table.device)
        return type(table)(
            **{
                name: _dense(raw).view(column.dtype).view(-1, *column.shape[1:])
                for (name, column), raw in zip(columns.items(), rows.split(widths, 1), strict=True)
            }
        )

    def on_first(self, action: Callable[[], object], of_each_node: bool = False) -> None:
        """Do something on rank 0 while the others wait. If it fails, it fails on every rank."""
        failure = None
        if self.rank == 0 or (of_each_node and os.environ.get("LOCAL_RANK") == "0"):
            try:
                action()
            except GpuevalError as error:
                failure = error
        for other in self.exchange(failure):
            if other is not None:
                raise failure or other


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    """A flat copy at the start of its own storage, which can be viewed as any type."""
    return tensor.new_empty(tensor.shape).copy_(tensor).view(-1)


def _wire(device: torch.device) -> torch.device:
    """Where the group's backend wants its tensors."""
    backend = str(dist.get_backend())
    if "nccl" in backend and device.type == "cuda":
        return device
    return torch.device("cuda", torch.cuda.current_device()) if backend == "nccl" else torch.device("cpu")
