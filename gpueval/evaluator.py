"""`Evaluator`: a benchmark's rules inside the user's own validation loop."""

import contextlib
import operator
import pkgutil
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpueval.catalog import find_benchmark, known_benchmarks
from gpueval.datasets.predictions import LABELS, Batch, Field, unread_flag
from gpueval.default_device import shielded
from gpueval.engine.devices import choose_device
from gpueval.engine.ranks import Ranks
from gpueval.engine.session import Session
from gpueval.engine.timing import Stopwatch
from gpueval.errors import DataError, OptionError, listing
from gpueval.options import Settings
from gpueval.pipeline import Pipeline, announce
from gpueval.report.result import Result
from gpueval.structures.scores import Departure
from gpueval.structures.tables import Table
from gpueval.tasks.base import BatchTask
from gpueval.tasks.labels import Classes

_ImageId = int | str | None


class Evaluator:
    """Collects predictions and targets batch by batch, and scores them under a benchmark's rules.

    >>> evaluator = gpueval.Evaluator("coco")
    >>> for images, targets in loader:
    ...     evaluator.update(model(images), targets)
    >>> evaluator.compute().metrics["AP"]

    Args:
        benchmark: whose rules to follow, such as "voc07" or "coco".
        device: where rows are kept and scored; by default where the first predictions are.
        backend: "auto", "triton" or "torch".
        classes: the names of the labels, as a list by label or a mapping.
        distributed: `compute` joins all ranks' images. Pass False where only one rank calls it.
        name: what plots, reports and comparisons call the results.
        **options: the benchmark's own scoring options.
    """

    @shielded()
    def __init__(
        self,
        benchmark: str,
        *,
        device: torch.device | str | int | None = None,
        backend: str = "auto",
        classes: Classes | None = None,
        distributed: bool = True,
        name: str = "model",
        **options: object,
    ) -> None:
        entry = find_benchmark(benchmark)
        valid = [name for name in entry.options(with_model=False) if name not in entry.dataset.declared()]
        self._pipeline = Pipeline.of(entry, options, [*valid, "device", "backend", "classes", "distributed", "name"])
        if not isinstance(task := self._pipeline.task, BatchTask):
            tasks = {own.name: pkgutil.resolve_name(own.task.code) for own in known_benchmarks()}
            offered = listing(name for name, kind in tasks.items() if issubclass(kind, BatchTask))
            raise OptionError(f"Evaluator has no rules for {entry.name}; use evaluate or score. It has: {offered}.")
        self._task, self._classes, self._name, self._distributed = task, classes, name, distributed
        self._backend = Settings(backend=backend).backend
        self._requested = None if device is None else choose_device(device)
        task.assemble(task.tabulate(Batch([], [], range(0), torch.device("cpu"))), [], classes)  # checks the classes
        self.reset()

    def reset(self) -> None:
        """Forget every image so far."""
        self._device = self._requested
        self._batches: list[tuple[Table, ...]] = []
        self._ids: list[_ImageId | Tensor] = []
        self._claimed_ids: list[_ImageId | Tensor] = []  # the predictions' own
        self._flagged: list[tuple[str, Tensor]] = []  # counts of targets with a flag that the rules do not read

    @shielded()
    def update(
        self, predictions: Sequence[Mapping[str, Any]], targets: Sequence[Mapping[str, Any]] | None = None
    ) -> None:
        """Add a batch: one dict of each kind for each image. It is copied and detached, with no host read."""
        if targets is None:
            raise DataError(
                "update needs the targets too, as update(predictions, targets): an Evaluator reads no annotations. "
                "To score against a data set's files, collect the predictions and call gpueval.score."
            )
        for name, dicts in (("predictions", predictions), ("targets", targets)):
            if not isinstance(dicts, list | tuple):
                raise DataError(f"{name} must be a list with one dict for each image, not a {type(dicts).__name__}.")
        if len(predictions) != len(targets):
            raise DataError(f"Got predictions for {len(predictions)} images, but targets for {len(targets)}.")
        if not targets:
            return
        device = self._device or _device_of(predictions[0])
        frames = range(len(self._ids), len(self._ids) + len(targets))
        tables = self._task.tabulate(batch := Batch(predictions, targets, frames, device))
        ids, claimed = (
            [_image_id(one.get("image_id"), f"{name}[{index}]") for index, one in enumerate(dicts)]
            for name, dicts in (("targets", targets), ("predictions", predictions))
        )
        # Only now, so that a refused batch leaves no trace.
        self._device = device
        self._batches.append(tables)
        self._ids += ids
        self._claimed_ids += claimed
        flags = self._pipeline.protocol.flags
        for flag in (flag for flag in flags[1:] if any(flag in target for target in targets)):
            with contextlib.suppress(DataError):  # the key means something else here
                *_, read, unread = batch.annotated(LABELS, Field(flags[0], default=0), Field(flag, default=0))
                self._flagged.append((flag, ((unread != 0) & (read == 0)).sum()))

    @shielded()
    def compute(self) -> Result:
        """Score the images so far, and keep them. Under DDP every rank must call this, and gets the same numbers."""
        device = self._device or choose_device(None)
        session = Session(device, self._backend, Stopwatch(device))
        with torch.cuda.device(device if device.type == "cuda" else -1):
            ranks = session.ranks = Ranks.join(device) if self._distributed else Ranks()
            with ranks.together():
                ranks.require_equal(self._pipeline.rules())
                with session.stopwatch.on_host("gathering"):
                    ids, claimed = zip(*ranks.exchange((_on_host(self._ids), _on_host(self._claimed_ids))), strict=True)
                    _require_pairs(chain(*ids), chain(*claimed))
                    names, frames, notes = _number_images(ids)
                    tables = self._gather(ranks, torch.tensor(frames[ranks.rank], dtype=torch.int64, device=device))
                truth, found = self._task.assemble(tables, names, self._classes)
                notes += self._unread_flags(ranks)
                found = found.adding(*notes, Departure())  # nothing says that the loader gave an official split
                scores = self._pipeline.score(truth, found.value, session)
                result = self._pipeline.conclude(scores, found, session, self._name, "validation", len(names), False)
        return announce(result, ranks)

    def _unread_flags(self, ranks: Ranks) -> list[str]:
        protocol, totals = self._pipeline.protocol, Counter[str]()
        counts = torch.stack([count for _, count in self._flagged]).tolist() if self._flagged else []
        own = [(flag, count) for (flag, _), count in zip(self._flagged, counts, strict=True)]
        for flag, count in chain(*ranks.exchange(own)):
            totals[flag] += count
        return [text for flag in totals for text in unread_flag(flag, totals[flag], protocol.title, protocol.flags[0])]

    def _gather(self, ranks: Ranks, frames: Tensor) -> list[Table]:
        """All ranks' tables in frame order, given the frame of each of this rank's images, or -1."""
        tables = []
        for parts in zip(self._task.tabulate(Batch([], [], range(0), frames.device)), *self._batches, strict=True):
            own = parts[0].cat(parts)
            own = replace(own, frame=frames[own.frame])
            tables.append(ranks.gather(own.where(own.frame >= 0)).by_frame())
        return tables


def _device_of(prediction: object) -> torch.device:
    values = prediction.values() if isinstance(prediction, Mapping) else ()
    return next((value.device for value in values if isinstance(value, Tensor) and value.is_cuda), torch.device("cpu"))


def _image_id(value: Any, place: str) -> _ImageId | Tensor:
    if isinstance(value, Tensor):
        if value.numel() == 1 and not value.is_floating_point():
            return value.to(torch.int64, copy=True).view(())
    elif value is None or isinstance(value, str):
        return value
    elif np.size(value) == 1 and hasattr(number := np.ravel(value)[0], "__index__"):
        return operator.index(number)
    raise DataError(f"{place}: image_id must be one integer or a string, not {value!r:.100}.")


def _on_host(ids: Sequence[_ImageId | Tensor]) -> list[_ImageId]:
    tensors = [value for value in ids if isinstance(value, Tensor)]
    numbers = iter(torch.stack([tensor.to(tensors[0].device) for tensor in tensors]).tolist() if tensors else ())
    return [next(numbers) if isinstance(value, Tensor) else value for value in ids]


def _require_pairs(ids: Iterable[_ImageId], claimed: Iterable[_ImageId]) -> None:
    for own, other in zip(ids, claimed, strict=True):
        if None not in (own, other) and own != other:
            raise DataError(f"The prediction for image {other!r} came with the target of {own!r}. Keep one order.")


def _number_images(ids: Sequence[Sequence[_ImageId]]) -> tuple[list[Any], list[list[int]], list[str]]:
    """From each rank's ids: the frames' names, the frame of each rank's images (-1 for a repeat), and warnings.

    Frames are in the order of the ids, so that ties between scores do not depend on the sharding.
    """
    # Interleaving the ranks restores a DistributedSampler's order, in which the padding comes last.
    interleaved = sorted((turn, rank) for rank, own in enumerate(ids) for turn in range(len(own)))
    given: list[Any] = [ids[rank][turn] for turn, rank in interleaved]
    if not given:
        raise DataError("There is nothing to score. Call update() before compute().")
    if len({(value is None, isinstance(value, str)) for value in given}) > 1:
        raise DataError("image_id must be an integer in every target, a string in every target, or in none.")
    notes = []
    if given[0] is None:
        given = list(range(len(given)))
        if len(ids) > 1 and len({len(own) for own in ids}) == 1:
            notes.append("The targets have no image_id, so any image that DistributedSampler repeats counts twice.")
    names = sorted(set(given))
    unclaimed = {name: frame for frame, name in enumerate(names)}
    frames: list[list[int]] = [[] for _ in ids]
    for (_, rank), name in zip(interleaved, given, strict=True):
        frames[rank].append(unclaimed.pop(name, -1))
    if len(given) - len(names) >= len(ids):
        notes.append(
            f"Dropped {len(given) - len(names):,} of {len(given):,} images as repeats of an image_id, which is more "
            "than DistributedSampler pads with. Give each image its own id, and call reset() between epochs."
        )
    return names, frames, notes
