"""The rules of 2D detection. Each has its own box convention, so it also says how a model's output gets there."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch

from gpueval.datasets.predictions import Batch
from gpueval.options import AnyOptions
from gpueval.structures.scores import Noted
from gpueval.structures.tables import Table
from gpueval.tasks.base import BaseProtocol
from gpueval.tasks.labels import Classes


class DetectionProtocol(BaseProtocol[AnyOptions]):
    labels_are_ids = False  # of the annotations, unless a model has names for them
    clips_boxes = True  # of a YOLO, as its result files have them

    def output(self) -> str:
        """The key of a model's dicts that it scores."""
        return {"segm": "masks", "keypoints": "keypoints"}.get(str(self.needs().get("kind")), "boxes")

    def reader(
        self, truth: Any, device: torch.device, backend: str = "auto"
    ) -> Callable[[Sequence[Any], Sequence[int]], Table] | None:
        """What tabulates a model's dicts for some frames, if they hold more than boxes."""
        return None

    @abstractmethod
    def from_model(self, truth: Any, rows: Any, classes: Classes | None, any_label: bool = False) -> Noted[Any]:
        """Checked predictions from a model's rows. With `any_label`, an unknown id is dropped and not refused."""

    @abstractmethod
    def tabulate(self, batch: Batch) -> tuple[Table, ...]: ...

    @abstractmethod
    def assemble(
        self, tables: Sequence[Any], ids: Sequence[object], classes: Classes | None
    ) -> tuple[Any, Noted[Any]]: ...
