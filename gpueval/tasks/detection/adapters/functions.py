"""Callables and exported models, which are known only by what they take and give."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gpueval.default_device import unshielded
from gpueval.engine.exported import Exported, Onnx
from gpueval.engine.models import comes_from, input_dtype
from gpueval.errors import ModelError
from gpueval.tasks.detection.adapters.base import OWN_STEPS, Detector, Wanted, describe, own_size
from gpueval.tasks.detection.adapters.ssd import SsdDetector, has_ssd_parts, is_ssd_output, raw_outputs
from gpueval.tasks.detection.adapters.yolo import YoloDetector, is_yolo_output
from gpueval.tasks.detection.options import Detection, Hooks


class RefusedList(Exception):
    """Holds what the model raised on its first list of images."""


class FunctionDetector(SsdDetector):
    """Takes torchvision's input, and may give its dicts or an SSD's output."""

    name = "callable"

    def __init__(self, model: object, hooks: Hooks, backend: str, wanted: Wanted | None = None) -> None:
        super().__init__(model, replace(hooks, preprocess=hooks.preprocess or list), backend, wanted)
        self.on_trial = hooks.preprocess is None

    @staticmethod
    def recognises(model: object, options: Detection) -> bool:
        return callable(model)

    def forward(self, inputs: object) -> object:
        try:
            output = super().forward(inputs)
        except Exception as error:  # code that wants a tensor fails on a list in any way it likes
            if self.on_trial and not isinstance(error, torch.OutOfMemoryError):
                raise RefusedList(error) from None
            raise
        self.on_trial = False
        return output


class ExportedTorchvision(Detector):
    """Exported for a list of images, or for a stack of one. It resizes them itself."""

    @staticmethod
    def recognises(model: object, options: Detection) -> bool:
        return isinstance(model, Exported) and model.takes_list and options.preprocess is None

    def forward(self, inputs: Any) -> object:
        sides = (self.model.shape or (None, None))[-2:]
        for image in inputs:
            if any(side not in (None, own) for side, own in zip(sides, image.shape[1:], strict=True)):
                raise ModelError(
                    f"The model was exported for a height and width of {list(sides)}, and an image has "
                    f"{list(image.shape[1:])}. Export it with those free, or resize in preprocess= and decode=."
                )
        return self.model(inputs) if self.model.takes_list else [self.model(image[None])[0] for image in inputs]


def by_output(model: Any, options: Detection, backend: str, wanted: Wanted, complaint: Exception | None) -> Detector:
    """For a model that takes no list. It gets a blank stack of its own size, or else of an SSD's and then a YOLO's."""
    own = own_size(model, {"image_size": options.image_size})
    outputs, failures = [], []
    for size in [own] if own else [(300, 300), (640, 640)]:
        blank = torch.zeros(1, 3, *size, dtype=input_dtype(model), device=wanted.device)
        try:
            with unshielded(), raw_outputs(model):
                output = model(blank)
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError | ModelError) or has_ssd_parts(model):
                raise
            failures.append(error)
            continue
        if is_ssd_output(output):
            return SsdDetector(model, options, backend, wanted)
        if is_yolo_output(output, size) and size != (300, 300):
            return YoloDetector(model, options, backend, wanted)
        if isinstance(model, Onnx) and isinstance(output, list):
            return ExportedTorchvision(model, options, backend, wanted)
        outputs.append((blank, output))
    if outputs:
        raise ModelError(_unknown_output(*outputs[-1], complaint)) from complaint
    tried = f"On a stack {list(blank.shape)} it fails with {str(failures[-1]).strip().rpartition(chr(10))[2]:.200}"
    advice = "For a stack of another size pass image_size=, and for other inputs preprocess= and decode=."
    if isinstance(model, Exported | torch.jit.ScriptModule):
        raise ModelError(
            f"{tried}. A trace records no shapes, and needs a free batch size, or one of 1. {advice}"
        ) from None
    if comes_from(model, "mmengine"):
        raise ModelError(
            f"OpenMMLab's models run on kitti, and with boxes on pose benchmarks. {OWN_STEPS}"
        ) from complaint
    complaint = complaint or failures[-1]
    complaint.__notes__ = [f"gpueval tried a list of RGB float CHW tensors in 0..1. {tried}. {advice}"]
    raise complaint


def _unknown_output(blank: Tensor, output: object, complaint: Exception | None) -> str:
    refusal = f"It refuses a list of images ({type(complaint).__name__}: {complaint!s:.200}). " * bool(complaint)
    return (
        f"The model is of no known family. {refusal}For a stack {list(blank.shape)} it returns {describe(output)}. "
        f"{OWN_STEPS} For a YOLO's head pass preprocess='yolo', and for a Hugging Face model its processor=."
    )
