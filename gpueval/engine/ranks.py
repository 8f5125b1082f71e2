"""Sharing a run among the processes that `torchrun` starts."""

import atexit
import contextlib
import logging
import os
import queue
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from gpueval.errors import GpuevalError, RankError, listing
from gpueval.structures.tables import AnyTable

_TICK_SECONDS = 0.25
_FAREWELL_SECONDS = 10
_PATIENCE_SECONDS = 15

Value = TypeVar("Value")


@dataclass
class Ranks:
    rank: int = 0
    count: int = 1
    _watch: "Watch | None" = None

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
            with _explaining_the_wait(int(os.environ["RANK"])):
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
        with _explaining_the_wait(self.rank):
            self._watch = watch = Watch()
        try:
            with _explaining_the_wait(self.rank):
                watch.exchange(None)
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

    def require_equal(self, facts: Mapping[str, str]) -> None:
        first, *others = self.exchange(facts)
        for rank, own in enumerate(others, 1):
            if differing := [key for key in {**first, **own} if first.get(key) != own.get(key)]:
                raise RankError(
                    f"Rank {rank} differs from rank 0 in its {listing(differing)}. Give every rank the same arguments "
                    "and the same files, with the frames in one order, or pass distributed=False."
                )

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


@contextlib.contextmanager
def _explaining_the_wait(rank: int) -> Iterator[None]:
    """No error, since the others may only be late. Logged, since the caller's thread is blocked."""
    text = (
        f"gpueval: rank {rank} has waited {_PATIENCE_SECONDS} s for the other ranks to make the same call, and goes on "
        "waiting. If only this rank evaluates, as under `if rank == 0:`, pass distributed=False."
    )
    timer = threading.Timer(_PATIENCE_SECONDS, logging.getLogger("gpueval").warning, [text])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@dataclass(frozen=True)
class _Post:
    value: Any = None
    last: bool = False
    failure: GpuevalError | None = None


_side_groups: dict[object, Any] = {}  # by the world that each belongs to


def _side_group() -> Any:
    """Our own sockets: gloo reports a closed one at once, where NCCL would wait for its timeout."""
    if dist.group.WORLD not in _side_groups:
        _side_groups.clear()
        _side_groups[dist.group.WORLD] = dist.new_group(backend="gloo")
        atexit.register(_release_side_group)
    return _side_groups[dist.group.WORLD]


def _release_side_group() -> None:
    """Ends its threads. One that frees a tensor while Python shuts down would abort the process."""
    # They need the GIL to free their last tensors, and torch 2.7 holds it while it waits for them.
    for _ in range(20):
        time.sleep(0.01)
    if dist.group.WORLD in _side_groups:
        dist.destroy_process_group(_side_groups[dist.group.WORLD])
    _side_groups.clear()


class Watch:
    """A thread on each rank that swaps its state with the others a few times a second."""

    def __init__(self) -> None:
        self._group, self._rank = _side_group(), dist.get_rank()
        self._outbox: queue.SimpleQueue[_Post] = queue.SimpleQueue()
        self._inbox: queue.SimpleQueue[list[Any]] = queue.SimpleQueue()
        self._failure: GpuevalError | None = None
        self._thread = threading.Thread(target=self._swap, name="gpueval watch", daemon=True)
        self._thread.start()

    def check(self) -> None:
        if self._failure is not None:
            raise self._failure

    def exchange(self, value: object, last: bool = False) -> list[Any]:
        """Every rank's value, once all have given one. Raises instead if any fails first."""
        self.check()
        self._outbox.put(_Post(value, last))
        values = self._inbox.get()
        self.check()
        return values

    def close(self, error: BaseException | None = None) -> None:
        if error is None:
            self.exchange(None, last=True)
        else:
            cause = error if isinstance(error, GpuevalError) else f"{type(error).__name__}: {error}"
            self._outbox.put(_Post(failure=RankError(f"Rank {self._rank} failed: {cause}")))
        self._thread.join(_FAREWELL_SECONDS)

    def _swap(self) -> None:
        own: _Post | None = None
        while True:
            with contextlib.suppress(queue.Empty):
                own = self._outbox.get(timeout=0 if own else _TICK_SECONDS)
            try:
                # A value may be a large table, so it travels once, when every rank has one.
                posts = self._gather(own and replace(own, value=None))
                if own and all(post and not post.failure for post in posts):
                    posts = self._gather(own)
            except RuntimeError as error:
                lost = "Another rank died or cannot be reached; its own log may say why."
                posts = [_Post(failure=RankError(f"{lost} Rank {self._rank} saw: {error}"))]
            self._failure = next((post.failure for post in posts if post and post.failure), None)
            if self._failure or all(posts):
                self._inbox.put([post and post.value for post in posts])
                if self._failure or posts[0].last:
                    return
                own = None

    def _gather(self, own: _Post | None) -> list[Any]:
        posts: list[Any] = [None] * dist.get_world_size(self._group)
        dist.all_gather_object(posts, own, self._group)
        return posts
