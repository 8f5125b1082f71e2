"""What the interface asks of a benchmark."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, Generic, TypeVar

from gpueval.engine.session import Session
from gpueval.structures.evidence import Evidence
from gpueval.structures.scores import Scores
from gpueval.tasks.labels import Classes

Predictions = TypeVar("Predictions")


class Suite(ABC, Generic[Predictions]):
    """One call's benchmark. A subclass is built as `(name, session, root, split, limit, **options)`.

    It reads its ground truth then, so that a broken data set fails before a model runs.
    """

    split: str
    convention: str
    frames: int

    def __init__(self, session: Session) -> None:
        self.session = session
        self.comparable = True
        self.details: dict[str, Any] = {}  # JSON values
        self.warnings: list[str] = []

    @abstractmethod
    def read(self, predictions: Any, classes: Classes | None) -> Predictions:
        """Take predictions from files or memory to the device."""

    @abstractmethod
    def run(self, model: Any, classes: Classes | None, **options: Any) -> Predictions:
        """Run the model on this rank's share, and return all ranks' predictions."""

    @abstractmethod
    def score(self, predictions: Predictions) -> Scores: ...

    @abstractmethod
    def write(self, predictions: Predictions, folder: Path) -> None:
        """Write the benchmark's own result files, which `read` takes back to the same scores."""

    def check_destination(self, folder: Path) -> None:
        """Raise if `write` would replace a file that may be more than an earlier result."""
        return

    def retire_files(self, predictions: Predictions, folder: Path) -> None:
        """Set aside an earlier run's files that `read` would take together with those just written."""
        return

    def input_files(self) -> dict[str, list[Path]]:
        """What a model would be given, by kind, for `gpueval doctor` to look for."""
        return {}

    def evidence(self, predictions: Predictions) -> Evidence | None:
        """What plots, diagnosis and comparison need. Every call pays for it, so it only hands over tables."""
        return None

    def not_comparable(self, reason: str) -> None:
        self.comparable = False
        self.warnings.append(f"{reason}, so the result is not comparable with published numbers.")
