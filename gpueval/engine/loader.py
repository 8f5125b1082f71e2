"""Loader workers, and the packed batches in which they hand frames over."""

import math
import multiprocessing
import os
import pickle
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import DataLoader, Dataset

from gpueval.engine.devices import AMPLE_SHARED_BYTES, MORE_SHARED_MEMORY, SHARED_MEMORY, free_shared_bytes
from gpueval.errors import GpuevalError

Item = Any  # tensors and plain values, in tuples, lists and dicts

_ALIGNMENT = 256  # bytes, as of a tensor of its own on a GPU


@dataclass(frozen=True)
class _Place:
    start: int
    shape: torch.Size
    dtype: torch.dtype

    def within(self, data: Tensor) -> Tensor:
        return data[self.start :][: self.shape.numel() * self.dtype.itemsize].view(self.dtype).view(self.shape)


@dataclass(frozen=True)
class PackedBatch:
    """All of a batch's tensors in one. Each tensor from a worker costs a file descriptor, and then a copy."""

    data: Tensor
    items: list[Item]  # with a `_Place` for each tensor

    @classmethod
    def of(cls, items: list[Item]) -> "PackedBatch":
        placed: list[tuple[_Place, Tensor]] = []
        end = 0

        def place(tensor: Tensor) -> _Place:
            nonlocal end
            placed.append((_Place(end, tensor.shape, tensor.dtype), tensor))
            end += math.ceil(tensor.nbytes / _ALIGNMENT) * _ALIGNMENT
            return placed[-1][0]

        items = tree_map_only(Tensor, place, items)
        data = torch.empty(end, dtype=torch.uint8, device="cpu")
        for own, tensor in placed:
            own.within(data).copy_(tensor.detach())
        return cls(data, items)

    def pin_memory(self) -> "PackedBatch":
        return replace(self, data=self.data.pin_memory())

    def unpack(self, device: torch.device) -> list[Item]:
        data = self.data.to(device, non_blocking=True)
        return list(tree_map_only(_Place, lambda place: place.within(data), self.items))


class _Frames(Dataset[Item]):
    """Returns our errors, because the DataLoader would bury a raised one's message in a worker's traceback."""

    def __init__(self, dataset: Dataset[Item]) -> None:
        self.dataset = dataset

    def __getitem__(self, index: int) -> Item:
        try:
            return self.dataset[index]
        except GpuevalError as error:
            return error

    def __reduce__(self) -> tuple[Callable[..., "_Frames"], tuple[bytes]]:
        import cloudpickle  # unlike pickle, it takes lambdas and what a notebook defines

        return _unpickled, (cloudpickle.dumps(self.dataset),)


def _unpickled(data: bytes) -> _Frames:
    return _Frames(pickle.loads(data))


def load(
    dataset: Dataset[Item], batches: Sequence[list[int]], workers: int, device: torch.device
) -> Iterator[list[Item]]:
    """Each batch's items, with their tensors on the device. The workers end with the iterator."""
    packed = workers > 0 or device.type != "cpu"
    loader = DataLoader(
        _Frames(dataset),
        batch_sampler=batches,
        collate_fn=PackedBatch.of if packed else list,
        num_workers=workers,
        worker_init_fn=_start_worker,
        pin_memory=device.type == "cuda",
        generator=torch.Generator("cpu"),  # leaves the caller's random state alone
    )
    return map(_checked, (batch.unpack(device) for batch in loader) if packed else loader)


def _checked(items: list[Item]) -> list[Item]:
    for item in items:
        if isinstance(item, GpuevalError):
            raise item
    return items


def _start_worker(_: int) -> None:
    import cv2

    def follow_parent() -> None:
        """An orphan would keep its parent's sockets open, and the other ranks would wait for ever."""
        if (parent := multiprocessing.parent_process()) is not None:
            parent.join()
            os._exit(1)

    cv2.setNumThreads(0)  # no pool; 1 would wait for the pool's threads, which a fork leaves behind
    threading.Thread(target=follow_parent, daemon=True).start()


class Workers(NamedTuple):
    number: int
    warning: str | None = None  # why there are fewer than were wanted


def choose_workers(
    wanted: int | None, dataset: Dataset[Item], batches: Sequence[list[int]], device: torch.device
) -> Workers:
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if wanted is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        wanted = 0 if device.type == "cpu" else max(1, min(8, cores // ranks - 1))  # on a CPU the model uses all
    if not (wanted := min(wanted, len(batches))):
        return Workers(0)
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    if method != "fork":
        try:
            pickle.dumps(_Frames(dataset))
        except (pickle.PicklingError, TypeError, RuntimeError) as error:
            return Workers(0, f"No loader workers ran, because {method} must pickle what they call: {error}.")
    if (free := free_shared_bytes()) >= AMPLE_SHARED_BYTES:
        return Workers(wanted)
    item_bytes = sum(leaf.nbytes for leaf in tree_leaves(dataset[batches[0][0]]) if isinstance(leaf, Tensor))
    # A worker has two batches waiting and one in use; the fourth allows for larger frames.
    fitting = free // max(4 * len(batches[0]) * item_bytes * ranks, 1)
    if fitting >= wanted:
        return Workers(wanted)
    shortage = f"{SHARED_MEMORY} has only {free / 1e6:.0f} MB free"
    return Workers(fitting, f"{shortage}, so {fitting} loader workers ran instead of {wanted}. {MORE_SHARED_MEMORY}")
