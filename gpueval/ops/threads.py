"""Independent parts of a CPU's work, side by side."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from typing import TypeVar

import torch

_Part = TypeVar("_Part")
_Output = TypeVar("_Output")

_MOST_THREADS = 8  # more would wait for the interpreter
_TAKEN: ContextVar[int] = ContextVar("threads taken from torch", default=0)


def thread_count(device: torch.device, backend: str) -> int:
    threads = _TAKEN.get() or torch.get_num_threads()
    return min(threads, _MOST_THREADS) if device.type == "cpu" and backend != "triton" else 1


@contextlib.contextmanager
def threads_taken() -> Iterator[None]:
    """Leave torch's threads to `in_threads` alone. On a busy machine each short operation would wait for them all."""
    token = _TAKEN.set(usual := torch.get_num_threads())
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(usual)
        _TAKEN.reset(token)


def in_threads(work: Callable[[_Part], _Output], parts: Iterable[_Part], threads: int) -> list[_Output]:
    """`map`, for work that changes none of its inputs.

    torch's own threads share out each operation, but not a scan or a gather, and those are most of scoring.
    """
    parts, usual = list(parts), torch.get_num_threads()
    if min(threads, len(parts)) < 2:
        return list(map(work, parts))
    pool, work = ThreadPoolExecutor(threads - 1, initializer=_start_thread), torch.no_grad()(work)
    try:
        futures = [pool.submit(work, part) for part in parts]
        # This thread takes parts too, since the memory that it has freed costs no page faults, unlike a new thread's.
        (here := copy_context()).run(_start_thread)
        own = {number: here.run(work, parts[number]) for number, future in enumerate(futures) if future.cancel()}
        return [own[number] if number in own else future.result() for number, future in enumerate(futures)]
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(usual)  # which a thread that starts later inherits


def _start_thread() -> None:
    """Its work is not shared out again, even if it starts with a copy of its maker's context."""
    _TAKEN.set(1)
    torch.set_num_threads(1)
