"""Sharing a run among the processes that `torchrun` starts."""

import atexit
import contextlib
import os
import socket
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist

from gpueval.engine.watch import Watch
from gpueval.errors import GpuevalError
from gpueval.structures.tables import AnyTable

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
            # NCCL is for the user's own collectives. It connects only when they first use it.
            dist.init_process_group("nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo")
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
        """Every rank's Python value, in rank order."""
        if self.count == 1:
            return [value]
        assert self._watch is not None, "ranks exchange values only within `together`"
        return self._watch.exchange(value)

    def gather(self, table: AnyTable) -> AnyTable:
        """All ranks' rows in rank order. They go over gloo, so that NCCL is not first tried after hours of work."""
        if self.count == 1:
            return table
        parts = self.exchange({name: column.cpu().numpy() for name, column in table.columns().items()})
        columns = {name: torch.from_numpy(np.concatenate([part[name] for part in parts])) for name in parts[0]}
        return type(table)(**columns).to(table.device)

    def sharing_warning(self, device: torch.device) -> str | None:
        """Ranks of one node that have several GPUs to choose from, and chose the same."""
        choice = device.type == "cuda" and torch.cuda.device_count() > 1
        seat = (socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES"), device.index) if choice else None
        ranks = {(own, local) for own, local in self.exchange((seat, os.environ.get("LOCAL_RANK"))) if own}
        for (*_, index), count in sorted(Counter(own for own, _ in ranks).items(), key=str):
            if count > 1:
                return (
                    f"{count} ranks of one node share cuda:{index}, so its other GPUs idle. Leave the model on the CPU "
                    "and device= unset, or move it to cuda:$LOCAL_RANK."
                )
        return None

    def on_first(self, action: Callable[[], Value], of_each_node: bool = False) -> Value | None:
        """Do something on rank 0 while the others wait. Every rank gets its value, or its error."""
        value, failure = None, None
        if self.rank == 0 or (of_each_node and os.environ.get("LOCAL_RANK") == "0"):
            try:
                value = action()
            except GpuevalError as error:
                failure = error
        outcomes = self.exchange((value, failure))
        for _, other in outcomes:
            if other is not None:
                raise failure or other
        return outcomes[0][0]
