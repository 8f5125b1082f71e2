"""Hugging Face's detectors and instance segmenters."""

import copy
import os
from collections.abc import Mapping, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpueval.datasets.images import Image
from gpueval.engine.building import PROCESSOR, load_processor, reads_text
from gpueval.engine.models import CLASS_NAMES, is_a, module_of, parameters_of
from gpueval.errors import ModelError
from gpueval.ops.arguments import constants
from gpueval.structures.scores import Noted
from gpueval.tasks.detection.adapters.base import Detector, Sample, Size, Wanted, by_shape, refuse_nan
from gpueval.tasks.detection.options import Detection
from gpueval.tasks.labels import Classes

_RESIZE_ONLY = {"do_rescale": False, "do_normalize": False}


def is_huggingface(model: Any) -> bool:
    return is_a(model, "PreTrainedModel")


def own_classes(model: Any) -> Classes | None:
    """The class names that came with a model, from Hugging Face or from `load_model`."""
    module = module_of(model)
    return getattr(getattr(module, "config", None), "id2label", None) or getattr(module, CLASS_NAMES, None)


def _own_processor(module: Any) -> Noted[object]:
    if hasattr(module, PROCESSOR):
        return Noted(getattr(module, PROCESSOR))
    if module.name_or_path:
        return Noted(load_processor(module.name_or_path, reads_text(module.config)))
    from transformers import IMAGE_PROCESSOR_MAPPING

    family = IMAGE_PROCESSOR_MAPPING[type(module.config)]
    usual = next(filter(None, family.values() if isinstance(family, dict) else family))()
    note = (
        f"The model was built from a config, so its images were prepared by a default {type(usual).__name__}. "
        "Pass the one that it was trained with as processor=."
    )
    return Noted(usual, [note])


def _process(processor: Any, settings: dict[str, bool], image: Image) -> Sample:
    """All that the processor returns, but for a mask of no padding, which is large and says nothing."""
    inputs = dict(processor(images=image, return_tensors="pt", input_data_format="channels_last", **settings))
    if "pixel_mask" in inputs and inputs["pixel_mask"].all():
        del inputs["pixel_mask"]
    return {name: value[0] for name, value in inputs.items()}, (image.shape[0], image.shape[1])


def _look_up(table: Tensor, pixels: Tensor) -> Tensor:
    return table.gather(1, pixels.flatten(1).long()).view(pixels.shape)


def _normalisation(processor: Any) -> Tensor | None:
    """[3, 256]: what the processor makes of each byte, if resizing bytes and then looking them up is all it does."""
    ramp = np.arange(256, dtype=np.uint8).reshape(16, 16, 1).repeat(3, 2)
    noise = np.random.default_rng(0).integers(0, 256, (37, 53, 3), np.uint8)
    try:
        table = _process(processor, {"do_resize": False}, ramp)[0]["pixel_values"].reshape(3, 256)
        resized, whole = (_process(processor, settings, noise)[0] for settings in (_RESIZE_ONLY, {}))
        is_plain = resized["pixel_values"].dtype == torch.uint8 and "pixel_mask" not in whole
        return table if is_plain and _look_up(table, resized["pixel_values"]).equal(whole["pixel_values"]) else None
    except (TypeError, ValueError, RuntimeError, KeyError):  # it lacks those settings, or pads
        return None


def _stacked(samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    whole = torch.ones_like(samples[0]["pixel_values"][0], dtype=torch.int64)
    inputs = {}
    for name in dict.fromkeys(name for sample in samples for name in sample):
        values = [sample.get(name, whole) for sample in samples]  # only the mask can be absent
        inputs[name] = torch.stack(values) if isinstance(values[0], Tensor) else values
    return inputs


def _kept(output: Any) -> Any:
    """A copy, because a model that replays a CUDA graph overwrites its output in the next call."""
    if type(output) is tuple:  # as an export leaves it
        output = {"logits": output[0], "pred_boxes": output[1]}
    output = SimpleNamespace(**output) if type(output) is dict else copy.copy(output)
    for name, value in list(vars(output).items()):
        if isinstance(value, Tensor):
            setattr(output, name, value.clone())
    return output


class HuggingFaceDetector(Detector):
    """Runs images of one size together and adds no padding of its own, which would change what these models see."""

    name = "huggingface"
    cpu_batch_size = 1  # their images are large, and a stack of them is slower there

    def __init__(self, model: Any, hooks: Detection, backend: str, wanted: Wanted | None = None) -> None:
        super().__init__(model, hooks, backend, wanted)
        preprocess, decode, processor = self.custom_preprocess, self.custom_decode, hooks.processor
        self.classes = own_classes(model)
        if isinstance(processor, str | os.PathLike):
            processor = load_processor(processor, reads_text(getattr(module_of(model), "config", None)))
        elif processor is None and not (preprocess and decode):
            own = _own_processor(module_of(model))
            processor, self.warnings = own.value, own.warnings
        self.processor: Any = processor
        mask = parameters_of(model).get("pixel_mask")
        self.needs_mask = "pixel_mask" in getattr(model, "input_names", ()) or bool(mask and mask.default is mask.empty)
        self.image_processor: Any = getattr(self.processor, "image_processor", self.processor)
        self.table = None if preprocess else _normalisation(self.image_processor)
        if preprocess is None:
            self.prepare = partial(_process, self.image_processor, {} if self.table is None else _RESIZE_ONLY)
            self.needs_equal_shapes = True

    @staticmethod
    def recognises(model: Any, options: Detection) -> bool:
        return options.preprocess != "ssd" and (is_huggingface(model) or options.processor is not None)

    def preprocess(self, samples: list[Any]) -> object:
        if self.custom_preprocess:
            return super().preprocess(samples)
        if self.table is not None:
            table = self.table = self.table.to(samples[0]["pixel_values"].device, self.dtype)
            samples = [own | {"pixel_values": _look_up(table, own["pixel_values"])} for own in samples]
        samples = [own | {"pixel_values": own["pixel_values"].to(self.dtype)} for own in samples]
        groups = by_shape([own["pixel_values"] for own in samples])
        return [(indices, _stacked([samples[index] for index in indices])) for indices in groups]

    def forward(self, inputs: Any) -> object:
        if self.custom_preprocess:
            return super().forward(inputs)
        return [(indices, self.run(stack)) for indices, stack in inputs]

    def run(self, stack: dict[str, Any]) -> Any:
        if self.needs_mask:  # an export or a wrapper has no default for it
            stack.setdefault("pixel_mask", torch.ones_like(stack["pixel_values"][:, 0], dtype=torch.int64))
        return _kept(self.model(**stack))

    def dicts(self, output: Any, sizes: list[Size]) -> Sequence[object]:
        if self.custom_preprocess:
            return super().dicts(output, sizes)
        found: dict[int, object] = {}
        for indices, own in output:
            found |= dict(zip(indices, super().dicts(own, [sizes[index] for index in indices]), strict=True))
        return [found[index] for index in sorted(found)]

    def decode(self, output: Any, sizes: list[Size]) -> Any:
        if self.wanted.outputs != {"boxes"} or not hasattr(output, "pred_boxes"):
            raise ModelError(
                f"gpueval gets no {' and '.join(sorted(self.wanted.outputs))} from this {type(output).__name__}. "
                "Pass decode=, which turns it into one dict for each image."
            )
        output = copy.copy(output)
        # The processor drops what is not above the threshold, which would hide a NaN score.
        broken = output.logits.isnan().any(-1, keepdim=True)
        output.logits = output.logits.float().masked_fill(broken, 0)
        output.pred_boxes = output.pred_boxes.float().masked_fill(broken, torch.nan)
        return self.image_processor.post_process_object_detection(output, threshold=0.0, target_sizes=sizes)


class HuggingFaceSegmenter(HuggingFaceDetector):
    """Mask2Former and MaskFormer. Their boxes are those around their masks."""

    @staticmethod
    def recognises(model: Any, options: Detection) -> bool:
        family = getattr(getattr(module_of(model), "config", None), "model_type", None)
        return HuggingFaceDetector.recognises(model, options) and family in ("mask2former", "maskformer")

    def decode(self, output: Any, sizes: list[Size]) -> Any:
        from torchvision.ops import masks_to_boxes

        logits = {name: getattr(output, name).float() for name in ("class_queries_logits", "masks_queries_logits")}
        refuse_nan(*logits.values())
        # Binary maps keep the instances whole. In the default map each pixel has only one.
        settings = {"threshold": 0.0, "return_binary_maps": True}
        with torch.device(self.wanted.device):
            found = self.image_processor.post_process_instance_segmentation(
                SimpleNamespace(**logits), target_sizes=sizes, **settings
            )
        dicts = []
        for one, size in zip(found, sizes, strict=True):
            segments = one["segments_info"]
            masks = one["segmentation"].view(-1, *size)[: len(segments)] > 0
            own = {
                "scores": [s["score"] for s in segments],
                "labels": [s["label_id"] for s in segments],
                "masks": masks,
            }
            if "boxes" in self.wanted.outputs:
                own["boxes"] = (corners := masks_to_boxes(masks)) + constants(corners, 0, 0, 1, 1)
            dicts.append(own)
        return dicts
