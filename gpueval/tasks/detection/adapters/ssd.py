"""SSD networks in the style of ssd.pytorch."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gpueval.datasets.images import Image
from gpueval.datasets.predictions import send
from gpueval.engine.models import module_of
from gpueval.errors import ModelError
from gpueval.networks.ssd import SSD300
from gpueval.ops.arguments import constants
from gpueval.ops.decoding import ssd_detect
from gpueval.structures.tables import Detections
from gpueval.tasks.detection.adapters.base import Detector, Sample, Size, Wanted, describe, own_size, padded_rows
from gpueval.tasks.detection.options import MODEL_SETTINGS, Detection, Hooks

_MEANS_RGB = (123.0, 117.0, 104.0)
_NMS = ("score_threshold", "nms_threshold", "max_per_image")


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
def raw_outputs(model: object) -> Iterator[None]:
    """ssd.pytorch's test phase ends in an autograd Function that current torch refuses; its other phase does not."""
    module: Any = module_of(model)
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
    defaults: Mapping[str, Any] = dict.fromkeys(MODEL_SETTINGS) | {"score_threshold": 0.01, "nms_threshold": 0.45}

    def __init__(self, model: object, hooks: Hooks, backend: str, wanted: Wanted | None = None) -> None:
        super().__init__(model, hooks, backend, wanted)
        if self.custom_preprocess is None:
            self.prepare = partial(_resize, own_size(model, self.given) or (300, 300))

    @staticmethod
    def recognises(model: object, options: Detection) -> bool:
        module = module_of(model)
        is_ssd_pytorch = all(hasattr(module, name) for name in ("phase", "priors", "loc", "conf"))
        known = is_ssd_pytorch or getattr(type(module), "forward", None) is SSD300.forward
        return options.preprocess == "ssd" or (known and isinstance(model, torch.nn.Module))

    def details(self) -> dict[str, Any]:
        return self.given  # the defaults hold only for a network that ends before NMS

    def preprocess(self, samples: list[Tensor]) -> object:
        if self.custom_preprocess:
            return super().preprocess(samples)
        pixels = torch.stack(samples).permute(0, 3, 1, 2).contiguous().float()
        return pixels.sub_(constants(pixels, *_MEANS_RGB)[:, None, None]).to(self.dtype)

    def forward(self, inputs: object) -> object:
        with raw_outputs(self.model):
            return super().forward(inputs)

    def tabulate(
        self, output: Any, sizes: list[Size], frames: Sequence[int], names: Sequence[object], device: torch.device
    ) -> tuple[Detections, Tensor | None]:
        if self.custom_decode or not is_ssd_output(output):
            return super().tabulate(output, sizes, frames, names, device)
        self.refuse_settings(("image_size",) * bool(self.custom_preprocess) + _NMS * isinstance(output, Tensor))
        rows = output.to(device) if isinstance(output, Tensor) else self._detect(*(part.to(device) for part in output))
        if len(rows) != len(frames):
            raise ModelError(f"Expected detections for {len(frames)} images, but got {describe(rows)}.")
        rows, labels = rows[:, 1:].float(), torch.arange(1, rows.shape[1], device=device)[:, None]
        scales = send(torch.tensor([(w, h, w, h) for h, w in sizes], device="cpu"), device)[:, None, None]
        table = padded_rows(frames, labels, rows[..., 0], rows[..., 1:] * scales)
        return table, ~(table.score <= 0)

    def dicts(self, output: Any, sizes: list[Size]) -> Sequence[object]:
        self.refuse_settings(MODEL_SETTINGS if self.custom_preprocess else _NMS)
        return super().dicts(output, sizes)

    def _detect(self, loc: Tensor, conf: Tensor, priors: Tensor) -> Tensor:
        priors = priors.reshape(-1, 4)
        if loc.shape[1] != len(priors):
            raise ModelError(
                f"The model gave {loc.shape[1]:,} boxes for {len(priors):,} priors, so its input has the wrong size. "
                "An SSD gets 300 x 300 pixels, unless it is a module with a `size` attribute or you pass image_size=."
            )
        conf = conf.float().reshape(len(loc), len(priors), -1) if conf.ndim == 2 else conf.float()
        # Some forks apply a softmax or a sigmoid themselves, and a second one would flatten every score.
        is_score = (conf.amin((1, 2)) >= 0) & (conf.amax((1, 2)) <= 1)
        scores = torch.where(is_score[:, None, None], conf, conf.softmax(2))
        own = {name: self.settings[name] for name in ("score_threshold", "max_per_image")}
        return ssd_detect(
            loc, scores, priors, iou_threshold=self.settings["nms_threshold"], backend=self.backend, **own
        )
