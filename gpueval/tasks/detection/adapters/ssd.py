"""SSD networks in the style of ssd.pytorch, and bare callables, which may turn out to be one."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpueval.datasets.images import Image
from gpueval.datasets.predictions import send
from gpueval.engine.models import module_of
from gpueval.errors import ModelError
from gpueval.networks.ssd300 import SSD300
from gpueval.ops.arguments import constants
from gpueval.ops.decoding import ssd_detect
from gpueval.structures.tables import Detections
from gpueval.tasks.detection.adapters.base import Detector, Sample, Size, describe
from gpueval.tasks.detection.options import Detection, Hooks

_MEANS_RGB = (123.0, 117.0, 104.0)


def has_ssd_parts(model: object) -> bool:
    module = module_of(model)
    return hasattr(module, "priors") or (hasattr(module, "loc") and hasattr(module, "conf"))


def is_ssd_output(output: object) -> bool:
    if isinstance(output, Tensor):
        return output.ndim == 4 and output.shape[3] == 5
    if not isinstance(output, list | tuple) or len(output) != 3 or not all(isinstance(part, Tensor) for part in output):
        return False
    loc, conf, priors = output
    return bool(loc.ndim == 3 and conf.is_floating_point() and loc.shape[-1:] == priors.shape[-1:] == (4,))


def _resize(size: Size, image: Image) -> Sample:
    import cv2

    return torch.from_numpy(cv2.resize(image, size[::-1])), (image.shape[0], image.shape[1])


@contextlib.contextmanager
def _raw_outputs(module: Any) -> Iterator[None]:
    """ssd.pytorch's test phase ends in an autograd Function that current torch refuses; its other phase does not."""
    legacy = (
        isinstance(getattr(module, "detect", None), torch.autograd.Function) and getattr(module, "phase", "") == "test"
    )
    with contextlib.ExitStack() as restore:
        if legacy:
            restore.callback(setattr, module, "phase", "test")
            module.phase = "train"
        yield


class SsdDetector(Detector):
    """A stack of squares less the channel means goes in; (loc, conf, priors) or Detect's tensor comes out."""

    name = "ssd"

    def __init__(self, model: object, hooks: Hooks, backend: str) -> None:
        super().__init__(model, hooks, backend)
        if self.custom_preprocess is None:
            size = getattr(module_of(model), "size", None)
            side = size if isinstance(size, int) else 300
            self.prepare = partial(_resize, (size[0], size[1]) if isinstance(size, tuple | list) else (side, side))

    @staticmethod
    def recognises(model: object, options: Detection) -> bool:
        module = module_of(model)
        is_ssd_pytorch = all(hasattr(module, name) for name in ("phase", "priors", "loc", "conf"))
        known = is_ssd_pytorch or getattr(type(module), "forward", None) is SSD300.forward
        return options.preprocess == "ssd" or (known and isinstance(model, torch.nn.Module))

    def preprocess(self, samples: list[Tensor]) -> object:
        if self.custom_preprocess:
            return super().preprocess(samples)
        pixels = torch.stack(samples).permute(0, 3, 1, 2).contiguous().float()
        return pixels.sub_(constants(pixels, *_MEANS_RGB)[:, None, None]).to(self.dtype)

    def forward(self, inputs: object) -> object:
        with _raw_outputs(module_of(self.model)):
            return super().forward(inputs)

    def tabulate(
        self, output: Any, sizes: list[Size], frames: Sequence[int], names: Sequence[object], device: torch.device
    ) -> tuple[Detections, Tensor | None]:
        if self.custom_decode or not is_ssd_output(output):
            return super().tabulate(output, sizes, frames, names, device)
        rows = output.to(device) if isinstance(output, Tensor) else self._detect(*(part.to(device) for part in output))
        if len(rows) != len(frames):
            raise ModelError(f"Expected detections for {len(frames)} images, but got {describe(rows)}.")
        rows = rows[:, 1:].float()

        facts = torch.from_numpy(np.array([(w, h, w, h, frame) for (h, w), frame in zip(sizes, frames, strict=True)]))
        facts = send(facts, device)[:, None, None]
        labels = torch.arange(1, rows.shape[1] + 1, device=device)[:, None]
        frame, label, score = (part.flatten() for part in torch.broadcast_tensors(facts[..., 4], labels, rows[..., 0]))
        boxes = (rows[..., 1:] * facts[..., :4]).reshape(-1, 4)
        return Detections(frame, label, score.double(), boxes.double()), ~(score <= 0)

    def _detect(self, loc: Tensor, conf: Tensor, priors: Tensor) -> Tensor:
        priors = priors.reshape(-1, 4)
        if loc.shape[1] != len(priors):
            raise ModelError(
                f"The model gave {loc.shape[1]:,} boxes for {len(priors):,} priors, so its input has the wrong size. "
                "An SSD gets 300 x 300 pixels, unless it is a module with a `size` attribute or you pass preprocess=."
            )
        conf = conf.float().reshape(len(loc), len(priors), -1) if conf.ndim == 2 else conf.float()
        # Some forks apply a softmax or a sigmoid themselves, and a second one would flatten every score.
        is_score = (conf.amin((1, 2)) >= 0) & (conf.amax((1, 2)) <= 1)
        scores = torch.where(is_score[:, None, None], conf, conf.softmax(2))
        return ssd_detect(loc, scores, priors, backend=self.backend)


class RefusedList(Exception):
    """Holds what the model raised on its first list of images."""


class FunctionDetector(SsdDetector):
    """Takes torchvision's input, and may give its dicts or an SSD's output."""

    name = "callable"

    def __init__(self, model: object, hooks: Hooks, backend: str) -> None:
        super().__init__(model, replace(hooks, preprocess=hooks.preprocess or list), backend)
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


class GuessedSsd(SsdDetector):
    """For a callable that refused the list. If SSD's stack fits no better, its first complaint stands."""

    def __init__(self, model: object, hooks: Hooks, backend: str, complaint: Exception) -> None:
        super().__init__(model, hooks, backend)
        self.complaint: Exception | None = complaint

    def forward(self, inputs: object) -> object:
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
