"""Hugging Face object detectors."""

import copy
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpueval.datasets.images import Image
from gpueval.engine.building import PROCESSOR, load_processor
from gpueval.engine.models import CLASS_NAMES, module_of
from gpueval.tasks.detection.adapters.base import Detector, Sample, Size
from gpueval.tasks.detection.options import Detection
from gpueval.tasks.labels import Classes

_RESIZE_ONLY = {"do_rescale": False, "do_normalize": False}


def is_huggingface(model: Any) -> bool:
    return any(base.__name__ == "PreTrainedModel" for base in type(module_of(model)).__mro__)


def own_classes(model: Any) -> Classes | None:
    """The class names that came with a model, from Hugging Face or from `load_model`."""
    module = module_of(model)
    return getattr(getattr(module, "config", None), "id2label", None) or getattr(module, CLASS_NAMES, None)


def _own_processor(module: Any) -> object:
    if hasattr(module, PROCESSOR):
        return getattr(module, PROCESSOR)
    if module.name_or_path:
        return load_processor(module.name_or_path)
    # Built from a bare config, so the defaults of its family apply.
    from transformers import IMAGE_PROCESSOR_MAPPING

    family = IMAGE_PROCESSOR_MAPPING[type(module.config)]
    return next(filter(None, family.values() if isinstance(family, dict) else family))()


def _process(processor: Any, settings: dict[str, bool], image: Image) -> Sample:
    """A processor that pads also says where, and that mask travels as a fourth channel."""
    inputs = processor(images=image, return_tensors="pt", input_data_format="channels_last", **settings)
    pixels, mask = inputs["pixel_values"][0], inputs.get("pixel_mask")
    if mask is not None and not mask.all():
        pixels = torch.cat([pixels, mask.to(pixels.dtype)])
    return pixels, (image.shape[0], image.shape[1])


def _look_up(table: Tensor, pixels: Tensor) -> Tensor:
    return table.gather(1, pixels.flatten(1).long()).view(pixels.shape)


def _normalisation(processor: Any) -> Tensor | None:
    """[3, 256]: what the processor makes of each byte, if resizing bytes and then looking them up is all it does."""
    ramp = np.arange(256, dtype=np.uint8).reshape(16, 16, 1).repeat(3, 2)
    noise = np.random.default_rng(0).integers(0, 256, (37, 53, 3), np.uint8)
    try:
        table = _process(processor, {"do_resize": False}, ramp)[0].reshape(3, 256)
        resized, whole = (_process(processor, settings, noise)[0] for settings in (_RESIZE_ONLY, {}))
        is_plain = resized.dtype == torch.uint8 and len(whole) == len(table)
        return table if is_plain and _look_up(table, resized).equal(whole) else None
    except (TypeError, ValueError, RuntimeError):  # it lacks those settings, or pads
        return None


class HuggingFaceDetector(Detector):
    """Runs images of one size together and adds no padding of its own, which would change what these models see."""

    name = "huggingface"

    def __init__(self, model: Any, hooks: Detection, backend: str) -> None:
        super().__init__(model, hooks, backend)
        preprocess, decode, processor = self.custom_preprocess, self.custom_decode, hooks.processor
        module: Any = module_of(model)
        self.classes = module.config.id2label
        self.processor: Any = processor or (None if preprocess and decode else _own_processor(module))
        self.table = None if preprocess else _normalisation(self.processor)
        if preprocess is None:
            self.prepare = partial(_process, self.processor, {} if self.table is None else _RESIZE_ONLY)
            self.needs_equal_shapes = True

    @staticmethod
    def recognises(model: Any, options: Detection) -> bool:
        return options.preprocess != "ssd" and (is_huggingface(model) or options.processor is not None)

    def preprocess(self, samples: list[Tensor]) -> object:
        if self.custom_preprocess:
            return super().preprocess(samples)
        if self.table is None:
            return [sample.to(self.dtype) for sample in samples]
        self.table = self.table.to(samples[0].device, self.dtype)
        return [_look_up(self.table, sample) for sample in samples]

    def forward(self, inputs: Any) -> object:
        if self.custom_preprocess:
            return super().forward(inputs)
        by_shape: dict[torch.Size, list[int]] = {}
        for index, image in enumerate(inputs):
            by_shape.setdefault(image.shape, []).append(index)
        rows: dict[int, tuple[Tensor, Tensor]] = {}
        for indices in by_shape.values():
            pixels = torch.stack([inputs[index] for index in indices])
            mask = {"pixel_mask": pixels[:, 3].long()} if pixels.shape[1] > 3 else {}
            output = self.model(pixel_values=pixels[:, :3], **mask)
            # Copied, because a model that replays a CUDA graph overwrites its output in the next call.
            rows |= dict(zip(indices, zip(output.logits.clone(), output.pred_boxes.clone(), strict=True), strict=True))
        logits, boxes = (torch.stack(column) for column in zip(*(rows[index] for index in sorted(rows)), strict=True))
        return type(output)(logits=logits, pred_boxes=boxes)

    def decode(self, output: Any, sizes: list[Size]) -> Any:
        output = copy.copy(output)
        # The processor drops what is not above the threshold, which would hide a NaN score.
        broken = output.logits.isnan().any(-1, keepdim=True)
        output.logits = output.logits.float().masked_fill(broken, 0)
        output.pred_boxes = output.pred_boxes.float().masked_fill(broken, torch.nan)
        return self.processor.post_process_object_detection(output, threshold=0.0, target_sizes=sizes)
