"""The settings of one call, and the stream of batches that a model runs on."""

import contextlib
import os
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import DataLoader, Dataset

from gpueval.engine import health
from gpueval.engine.journal import Journal
from gpueval.engine.ranks import Ranks
from gpueval.engine.timing import Stopwatch
from gpueval.errors import GpuevalError

Output = TypeVar("Output")


@dataclass
class Session:
    device: torch.device
    backend: str
    stopwatch: Stopwatch
    ranks: Ranks = field(default_factory=Ranks)
    batch_size: int = 8
    num_workers: int | None = None
    autocast: torch.dtype | None = None
    progress: bool = False
    journal: Journal | None = None
    troubles: dict[str, str] = field(default_factory=dict)  # one warning for each kind

    @contextlib.contextmanager
    def running_model(self) -> Iterator[None]:
        """Time a forward pass, under autocast if that was asked for."""
        precision = torch.autocast(self.device.type, self.autocast) if self.autocast else contextlib.nullcontext()
        with self.stopwatch.on_device("model"), precision:
            yield

    def map_batches(
        self, dataset: Dataset[Any], indices: Sequence[int], step: Callable[[list[int], list[Any]], Output]
    ) -> Generator[Output, None, None]:
        """`step(indices, items)` for each batch. A batch that does not fit the GPU is run again in halves."""
        with contextlib.closing(self.batches(dataset, indices)) as batches:
            for batch, items in batches:
                while batch:
                    size = min(self.batch_size, len(batch))
                    try:
                        output = step(batch[:size], items[:size])
                    except torch.OutOfMemoryError:
                        if not self.halve_batch(size):
                            raise
                        continue
                    yield output
                    batch, items = batch[size:], items[size:]

    def halve_batch(self, failed_size: int) -> bool:
        """Answer a lack of GPU memory. False if the batch cannot get smaller."""
        if failed_size > 1:
            self.batch_size = failed_size // 2
            self.troubles["memory"] = f"The GPU ran out of memory, so the batch size was cut to {self.batch_size}."
        return failed_size > 1

    def batches(
        self, dataset: Dataset[Any], indices: Sequence[int]
    ) -> Generator[tuple[list[int], list[Any]], None, None]:
        """The dataset's items at `indices`, a batch at a time, with their tensors on the device."""
        batches = [list(indices[first : first + self.batch_size]) for first in range(0, len(indices), self.batch_size)]
        loader = DataLoader(
            _ErrorsAsItems(dataset),
            batch_sampler=batches,
            collate_fn=list,
            num_workers=self._workers_that_fit(dataset, batches),
            pin_memory=self.device.type == "cuda",
            generator=torch.Generator(),  # leaves the caller's random state alone
        )
        with self.stopwatch.on_host("loading"):
            stream = iter(loader)
        try:
            with self.progress_bar(len(indices)) as bar:
                for batch in batches:
                    with self.stopwatch.on_host("loading"):
                        items = self._to_device(next(stream))
                    self.ranks.check()
                    yield batch, items
                    bar.update(len(batch))
        finally:
            del stream  # stops the workers now: a traceback would keep them alive

    def progress_bar(self, frames: int) -> Any:
        from tqdm.auto import tqdm

        return tqdm(total=frames, unit="frame", leave=False, disable=not self.progress or self.ranks.rank > 0)

    def _to_device(self, items: list[Any]) -> Any:
        for item in items:
            if isinstance(item, GpuevalError):
                raise item
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(self.device, non_blocking=True), items)

    def _workers_that_fit(self, dataset: Dataset[Any], batches: list[list[int]]) -> int:
        wanted = min(self._workers(), len(batches))
        if not wanted or (free := health.free_shared_bytes()) >= health.AMPLE_SHARED_BYTES:
            return wanted
        item_bytes = sum(leaf.nbytes for leaf in tree_leaves(dataset[batches[0][0]]) if isinstance(leaf, torch.Tensor))
        # A worker has two batches waiting and one in use; the fourth allows for larger frames.
        each = 4 * len(batches[0]) * item_bytes * _local_ranks()
        if (fitting := min(wanted, free // max(each, 1))) < wanted:
            self.troubles["shared memory"] = (
                f"{health.SHARED_MEMORY} has only {free / 1e6:.0f} MB free, so {fitting} loader workers ran "
                f"instead of {wanted}. {health.MORE_SHARED_MEMORY}"
            )
        return fitting

    def _workers(self) -> int:
        if self.num_workers is not None:
            return self.num_workers
        if self.device.type == "cpu":  # the model itself uses every core
            return 0
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return max(1, min(8, cores // _local_ranks() - 1))


def _local_ranks() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


class _ErrorsAsItems(Dataset[Any]):
    """Returns our errors, because the DataLoader would bury a raised one's message in a worker's traceback."""

    def __init__(self, dataset: Dataset[Any]) -> None:
        self.dataset = dataset

    def __getitem__(self, index: int) -> Any:
        try:
            return self.dataset[index]
        except GpuevalError as error:
            return error
