"""Independent parts of a CPU's work, side by side."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

_Part = TypeVar("_Part")
_Output = TypeVar("_Output")

_MOST_THREADS = 8  # more would wait for the interpreter


def thread_count(device: torch.device, backend: str) -> int:
    return min(torch.get_num_threads(), _MOST_THREADS) if device.type == "cpu" and backend != "triton" else 1


def in_threads(work: Callable[[_Part], _Output], parts: Iterable[_Part], threads: int) -> list[_Output]:
    """`map`, for work that changes none of its inputs.

    torch's own threads share out each operation, but not a scan or a gather, and those are most of scoring.
    """
    parts, usual = list(parts), torch.get_num_threads()
    if min(threads, len(parts)) < 2:
        return list(map(work, parts))
    pool = ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,))
    try:
        return list(pool.map(torch.no_grad()(work), parts))
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(usual)  # which a thread that starts later inherits
