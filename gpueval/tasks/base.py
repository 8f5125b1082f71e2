"""What the path from a model to a result asks of a task and of a protocol."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import torch

from gpueval.datasets.predictions import Batch
from gpueval.engine.session import Session
from gpueval.errors import OptionError
from gpueval.options import AnyOptions
from gpueval.structures.scores import Noted, Scores
from gpueval.structures.tables import Objects, Table
from gpueval.tasks.labels import Classes

ONE_RUN = (
    "Only a detector's boxes, masks and keypoints in the same images can share a run, one benchmark for each, as in "
    "coco and coco-segm. Evaluate the others one at a time."
)

AnyProtocol = TypeVar("AnyProtocol", bound="BaseProtocol[Any]")


class BaseProtocol(ABC, Generic[AnyOptions]):
    """Scoring rules: tables in, `Scores` out."""

    convention = ""  # unless that is an option
    headline: str  # the metric that the field ranks by
    flags: tuple[str, ...] = ()  # the key that marks targets to ignore, and then others' keys, which are not read
    title = ""  # of the rules, in the warning about those

    def __init__(self, options: AnyOptions) -> None:
        self.options, self.convention = options, getattr(options, "convention", self.convention)

    def needs(self) -> dict[str, object]:
        """What the data set's reader must be told."""
        return {}

    def judge(self, truth: Any) -> list[str]:
        """Check the options against the ground truth, before any work, and say where they are not the official ones."""
        return []

    @abstractmethod
    def score(self, truth: Any, predictions: Any, backend: str) -> Scores: ...

    @abstractmethod
    def objects(self, truth: Any) -> Objects:
        """The ground truth as boxes with corners, for the checks."""

    @abstractmethod
    def check(self, truth: Any, predictions: Any) -> list[str]:
        """The mistakes that would make the score mislead, from the tables on the host. See `tasks.checks`."""


class Task(ABC, Generic[AnyOptions, AnyProtocol]):
    """What a model takes and gives. Each method ends in the predictions that the protocol scores."""

    def __init__(self, options: AnyOptions, protocol: AnyProtocol) -> None:
        self.options, self.protocol = options, protocol

    @abstractmethod
    def read(self, split: Any, given: Any, classes: Classes | None, device: torch.device) -> Noted[Any]:
        """From files or from memory."""

    def complete(self, split: Any, predictions: Any, session: Session) -> Noted[Any]:
        """What is left to do to predictions that were read, once their number has decided the device."""
        return Noted(predictions)

    @abstractmethod
    def run(self, split: Any, model: Any, classes: Classes | None, session: Session) -> Noted[Any]:
        """Run the model on this rank's share, and return all ranks' predictions."""

    def require_one_run(self, others: Sequence["Task[Any, Any]"]) -> None:
        """Raise unless one run of a model can serve the other benchmarks' tasks too."""
        if others:
            raise OptionError(ONE_RUN)

    def run_with(
        self, others: Sequence[tuple[Any, Any]], split: Any, model: Any, classes: Classes | None, session: Session
    ) -> list[Noted[Any]]:
        """The predictions for this split, and then for the other tasks and their splits."""
        return [self.run(split, model, classes, session)]


class BatchTask(Task[AnyOptions, AnyProtocol]):
    """A task whose ground truth can come from a training loop too."""

    @abstractmethod
    def tabulate(self, batch: Batch) -> tuple[Table, ...]:
        """The batch as tables, with no host read. An empty batch gives the same column types and row shapes."""

    @abstractmethod
    def assemble(self, tables: Sequence[Any], ids: Sequence[object], classes: Classes | None) -> tuple[Any, Noted[Any]]:
        """The ground truth and the predictions in all batches' tables, whose rows come in frame order."""
