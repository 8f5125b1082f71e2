"""Ultralytics' models, through its own letterbox and its validators' post-processing."""

import copy
import inspect
import math
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from gpueval.datasets.images import Image
from gpueval.engine.models import comes_from, module_of
from gpueval.errors import ModelError, listing
from gpueval.ops.arguments import constants
from gpueval.structures.oriented import ORIENTED
from gpueval.tasks.detection.adapters.base import Detector, Sample, Size, Wanted, by_shape, refuse_nan
from gpueval.tasks.detection.adapters.yolo import YOLO_SETTINGS
from gpueval.tasks.detection.options import Detection, Hooks

_OUTPUTS = {"detect": {"boxes"}, "segment": {"boxes", "masks"}, "pose": {"boxes", "keypoints"}, "obb": {ORIENTED}}
_THEIR_NAMES = {"score_threshold": "conf", "nms_threshold": "iou", "max_per_image": "max_det"}


def _letterbox(
    pad: Callable[..., Any], size: Size, stride: int | None, stretch: bool, grey: bool, image: Image
) -> Sample:
    """As its validation loads an image that is alone in its batch: with a `stride`, in the least rectangle for it."""
    import cv2

    image = np.asarray(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), np.uint8) if grey else image
    own, side = (image.shape[0], image.shape[1]), max(size)
    scaled = size if stretch else tuple(min(math.ceil(length * (side / max(own))), side) for length in own)
    if stride is not None:
        aspect = own[0] / own[1]
        shares = min(aspect, 1), min(1 / aspect, 1)
        height, width = (math.ceil(share * side / stride + 0.5) * stride for share in shares)
        size = height, width
    padder = pad(new_shape=size, scaleup=False)
    resized = image if scaled == own else cv2.resize(image, scaled[::-1])
    scale = min(1, size[0] / scaled[0], size[1] / scaled[1])
    margins = [(whole - round(length * scale)) // 2 for whole, length in zip(size, scaled, strict=True)]
    ratio_pad = (scaled[0] / own[0] * scale, scaled[1] / own[1] * scale), (margins[1], margins[0])
    return (torch.from_numpy(padder(image=np.atleast_3d(resized))), ratio_pad), own


class UltralyticsDetector(Detector):
    """`YOLO`, `RTDETR` and the networks in them. It runs a fused copy, as `val` does, and leaves the model as it is."""

    name = "ultralytics"
    needs_equal_shapes = True
    defaults: Mapping[str, Any] = YOLO_SETTINGS

    def __init__(self, model: Any, hooks: Hooks, backend: str, wanted: Wanted | None = None) -> None:
        from ultralytics.data.augment import LetterBox
        from ultralytics.nn.autobackend import AutoBackend
        from ultralytics.nn.tasks import guess_model_task
        from ultralytics.utils.checks import check_imgsz

        super().__init__(model, hooks, backend, wanted)
        module: Any = module_of(model)
        is_wrapper = "overrides" in vars(module)
        network, task = (module.model, module.task) if is_wrapper else (module, guess_model_task(module))
        if lacking := self.wanted.outputs - _OUTPUTS.get(task, set()):
            raise ModelError(f"This Ultralytics model is for the task {task!r}, and gives no {listing(lacking)}.")
        if task == "obb":
            self.settings = self.settings | {"score_threshold": 0.01} | self.given  # as its validation
        settings = {"fp16": False, "verbose": False}  # as in `val`, also for weights that training saved in half
        if "end2end" in inspect.signature(AutoBackend).parameters:
            settings["end2end"] = False  # validation takes the head with NMS, where a model has both
        self.model = AutoBackend(copy.deepcopy(network), device=self.wanted.device, **settings).eval()
        self.classes = self.model.names

        is_fixed = isinstance(network, str | Path) and not getattr(self.model, "dynamic", False)
        trained = getattr(network, "args", {})
        trained = (trained if isinstance(trained, Mapping) else vars(trained)).get("imgsz", 640)
        self.refuse_settings(["image_size"] * is_fixed)
        stride = int(self.model.stride)
        side = self.model.imgsz if is_fixed else self.given.get("image_size", trained)
        height, width = check_imgsz(side if is_fixed else check_imgsz(side, max_dim=1), stride, min_dim=2)
        self.settings["image_size"] = max(height, width)
        is_detr = "RTDETR" in type(module).__name__
        self.refuse_settings(["nms_threshold"] * (is_detr or bool(getattr(self.model, "end2end", False))))
        if (channels := getattr(self.model, "channels", 3)) not in (1, 3):
            raise ModelError(f"This model takes {channels} channels, and gpueval reads images as RGB or grey.")
        fit = (height, width), None if is_fixed or is_detr else stride, is_detr
        self.prepare = partial(_letterbox, LetterBox, *fit, channels == 1)
        self.validator = self._validator(task, is_detr)
        self.steps: Any = type(self.validator)
        if task == "segment" and "masks" not in self.wanted.outputs:
            self.steps = self.steps.__base__  # boxes alone, in a fraction of the time

    @staticmethod
    def recognises(model: Any, options: Detection) -> bool:
        return comes_from(model, "ultralytics") and options.preprocess is None and options.decode is None

    def _validator(self, task: str, is_detr: bool) -> Any:
        from ultralytics.models import rtdetr, yolo
        from ultralytics.utils import ops

        kinds = {"detect": yolo.detect.DetectionValidator, "segment": yolo.segment.SegmentationValidator}
        kinds["obb"] = yolo.obb.OBBValidator
        kind = rtdetr.RTDETRValidator if is_detr else kinds.get(task, yolo.pose.PoseValidator)
        arguments = {theirs: self.settings[name] for name, theirs in _THEIR_NAMES.items()}
        with tempfile.TemporaryDirectory() as unused:  # it would make a folder under runs/
            validator = kind(save_dir=Path(unused), args=arguments | {"imgsz": self.settings["image_size"]})
        validator.nc, validator.end2end = len(self.model.names), getattr(self.model, "end2end", False)
        validator.kpt_shape, validator.process = getattr(self.model, "kpt_shape", None), ops.process_mask_native
        if validator.end2end and hasattr(getattr(self.model, "model", None), "set_head_attr"):
            self.model.model.set_head_attr(max_det=arguments["max_det"])
        return validator

    def preprocess(self, samples: list[Any]) -> object:
        groups = by_shape([pixels for pixels, _ in samples])
        stacks = (torch.stack([samples[index][0] for index in own]).permute(0, 3, 1, 2).contiguous() for own in groups)
        images = [(own / own.new_full((), 255, dtype=torch.float32)) for own in stacks]
        return groups, images, [ratio_pad for _, ratio_pad in samples]

    def forward(self, inputs: Any) -> object:
        groups, stacks, ratio_pads = inputs
        outputs = {}
        for indices, stack in zip(groups, stacks, strict=True):
            output = self.model(stack)
            # One at a time, because its NMS leaves out the rest of a batch when it has taken too long.
            for row, index in enumerate(indices):
                own = tree_map_only(Tensor, partial(_row, row, len(stack)), output)
                outputs[index] = own, {"imgsz": stack.shape[2:], "ratio_pad": ratio_pads[index]}
        return [outputs[index] for index in sorted(outputs)]

    def decode(self, output: Any, sizes: list[Size]) -> Any:
        return [
            self._decode(own, facts | {"ori_shape": size}) for (own, facts), size in zip(output, sizes, strict=True)
        ]

    def _decode(self, output: Any, facts: dict[str, Any]) -> dict[str, Tensor]:
        refuse_nan(head := tree_leaves(output)[0])
        (found,) = self.steps.postprocess(self.validator, output if self.steps is type(self.validator) else head)
        whole, ((down, across), (left, top)) = found["bboxes"].clone(), facts["ratio_pad"]
        found = self.steps.scale_preds(self.validator, found, facts)
        if not self.wanted.clipped:
            found["bboxes"] = (whole - constants(whole, left, top, left, top)) / constants(whole, *(across, down) * 2)
        if (points := found.get("keypoints")) is not None and points.shape[2] == 2:
            found["keypoints"] = torch.nn.functional.pad(points, (0, 1), value=1)
        return {**found, "boxes": found["bboxes"], "scores": found["conf"], "labels": found["cls"]}


def _row(row: int, rows: int, tensor: Tensor) -> Tensor:
    return tensor[row : row + 1].float() if tensor.shape[:1] == (rows,) else tensor
