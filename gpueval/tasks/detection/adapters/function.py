"""Any other callable: the last resort."""

from dataclasses import replace
from typing import Any

import torch

from gpueval.tasks.detection.adapters.ssd import SsdDetector, has_ssd_parts, is_ssd_output
from gpueval.tasks.detection.options import Detection, Hooks


class RefusedList(Exception):
    """Holds what the model raised on its first list of images."""


class FunctionDetector(SsdDetector):
    """Takes torchvision's input, and may give its dicts or an SSD's output."""

    name = "callable"

    def __init__(self, model: Any, hooks: Hooks, backend: str) -> None:
        super().__init__(model, replace(hooks, preprocess=hooks.preprocess or list), backend)
        self.on_trial = hooks.preprocess is None

    @staticmethod
    def recognises(model: Any, options: Detection) -> bool:
        return callable(model)

    def forward(self, inputs: Any) -> Any:
        try:
            output = super().forward(inputs)
        except Exception as error:  # code that wants a tensor fails on a list in any way it likes
            if self.on_trial and not isinstance(error, torch.OutOfMemoryError):
                raise RefusedList(error) from None
            raise
        self.on_trial = False
        return output


class GuessedSsd(SsdDetector):
    """For a callable that refused the list. If SSD's stack fits no better, its first complaint stands."""

    def __init__(self, model: Any, hooks: Hooks, backend: str, complaint: Exception) -> None:
        super().__init__(model, hooks, backend)
        self.complaint: Exception | None = complaint

    def forward(self, inputs: Any) -> Any:
        if (complaint := self.complaint) is None:
            return super().forward(inputs)
        try:
            if is_ssd_output(output := super().forward(inputs)):
                self.complaint = None
                return output
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError) or has_ssd_parts(self.model):
                raise
        complaint.__notes__ = [
            "gpueval passed a list of RGB float CHW tensors in 0..1. For a model that takes something else, "
            "pass preprocess= and decode=."
        ]
        raise complaint
