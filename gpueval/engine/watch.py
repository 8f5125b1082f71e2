"""Lets every rank learn at once that another has failed or died, whatever it is doing."""

import atexit
import contextlib
import queue
import threading
import time
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed as dist

from gpueval.errors import GpuevalError, RankError

_TICK_SECONDS = 0.25
_FAREWELL_SECONDS = 10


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

    def exchange(self, value: Any, last: bool = False) -> list[Any]:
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
                lost = (
                    f"Another rank died or cannot be reached; its own log may say why. Rank {self._rank} saw: {error}"
                )
                posts = [_Post(failure=RankError(lost))]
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
