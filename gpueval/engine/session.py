"""The settings of one call, and the stream of batches that a model runs on."""

import contextlib
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import groupby
from typing import TYPE_CHECKING, NoReturn, TypeVar

import torch
from torch.utils.data import Dataset

from gpueval.default_device import unshielded
from gpueval.engine.journal import Journal
from gpueval.engine.loader import Item, choose_workers, load
from gpueval.engine.ranks import Ranks
from gpueval.engine.timing import Stopwatch
from gpueval.errors import GpuevalWarning
from gpueval.ops.backend import resolve_backend

if TYPE_CHECKING:
    from tqdm import tqdm

Output = TypeVar("Output")


@dataclass
class Session:
    device: torch.device
    backend: str
    stopwatch: Stopwatch
    ranks: Ranks = field(default_factory=Ranks)
    batch_size: int = 8
    chose_batch_size: bool = True  # the user did
    num_workers: int | None = None
    autocast: torch.dtype | None = None
    progress: bool = False
    journal: Journal | None = None
    warnings: dict[str, str] = field(default_factory=dict)  # one warning for each kind

    @classmethod
    def on(cls, device: torch.device, backend: str) -> "Session":
        resolve_backend(backend, device)  # a backend that cannot run should say so before any work
        return cls(device, backend, Stopwatch(device))

    @property
    def rounds(self) -> bool:
        """Whether a model's outputs may be in less than float32's precision."""
        return self.device.type != "cpu" or self.autocast is not None

    def warn(self, kind: str, text: str) -> None:
        """Now, while the job can still be started again, and in the result."""
        if kind not in self.warnings:
            self.warnings[kind] = text
            warnings.warn(text, GpuevalWarning, stacklevel=2)

    @contextlib.contextmanager
    def running_model(self) -> Iterator[None]:
        """Time a forward pass, under autocast if that was asked for."""
        precision = torch.autocast(self.device.type, self.autocast) if self.autocast else contextlib.nullcontext()
        with self.stopwatch.on_device("model"), precision, unshielded():
            yield

    def map_batches(
        self,
        dataset: Dataset[Item],
        indices: Sequence[int],
        step: Callable[[list[int], list[Item]], Output],
        shapes: Sequence[Fraction] | None = None,
    ) -> Generator[Output, None, None]:
        """`step(indices, items)` for each batch. A batch that does not fit the GPU is run again in halves.

        With `shapes`, the aspect ratio at each of `indices`, frames of like shape share a batch.
        """
        with contextlib.closing(self.batches(dataset, indices, shapes)) as batches:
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
            self.warnings["memory"] = f"The GPU ran out of memory, so the batch size was cut to {self.batch_size}."
        return failed_size > 1

    def batches(
        self, dataset: Dataset[Item], indices: Sequence[int], shapes: Sequence[Fraction] | None = None
    ) -> Generator[tuple[list[int], list[Item]], None, None]:
        """The dataset's items at `indices`, a batch at a time, with their tensors on the device."""
        batches = _cut(indices, self.batch_size) if shapes is None else _by_shape(indices, shapes, self.batch_size)
        workers = choose_workers(self.num_workers, dataset, batches, self.device)
        if workers.warning:
            self.warnings["workers"] = workers.warning
        with self.stopwatch.on_host("loading"):
            stream = load(dataset, batches, workers.number, self.device)
        try:
            with self.progress_bar(len(indices)) as bar:
                for batch in batches:
                    with self.stopwatch.on_host("loading"):
                        items = next(stream)
                    self.ranks.check()
                    yield batch, items
                    bar.update(len(batch))
        finally:
            del stream  # stops the workers now: a traceback would keep them alive

    def progress_bar(self, frames: int) -> "tqdm[NoReturn]":
        from tqdm.auto import tqdm

        return tqdm(total=frames, unit="frame", leave=False, disable=not self.progress or self.ranks.rank > 0)


def _cut(indices: Sequence[int], size: int) -> list[list[int]]:
    return [list(indices[first : first + size]) for first in range(0, len(indices), size)]


def _by_shape(indices: Sequence[int], shapes: Sequence[Fraction], size: int) -> list[list[int]]:
    """Whole batches of one aspect ratio. What is left of each ratio stays together, beside the nearest ones."""
    batches: list[list[int]] = []
    rests: list[list[int]] = []
    for _, group in groupby(sorted(zip(shapes, indices, strict=True)), lambda pair: pair[0]):
        for batch in _cut([index for _, index in group], size):
            if len(batch) == size:
                batches.append(batch)
            elif rests and len(rests[-1]) + len(batch) <= size:
                rests[-1] += batch
            else:
                rests.append(batch)
    return batches + rests
