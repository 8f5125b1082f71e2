"""Hugging Face's ViTPose, whose processor crops and decodes."""

import os
import re
from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from gpueval.datasets.images import Image
from gpueval.engine.building import PROCESSOR, load_processor
from gpueval.engine.models import input_dtype, is_a, module_of
from gpueval.structures.coco import from_corners
from gpueval.structures.joints import Skeleton
from gpueval.structures.scores import Floats
from gpueval.tasks.pose.adapters.base import PoseAdapter, flip_back
from gpueval.tasks.pose.options import PoseModel

_SIDES = {"l_": "left_", "r_": "right_"}
_COCO_EXPERT = 0  # of ViTPose+, which has one for each set that it was trained on


def _own_processor(module: Any) -> Any:
    from transformers import VitPoseImageProcessor

    if hasattr(module, PROCESSOR) or module.name_or_path:
        return getattr(module, PROCESSOR, None) or load_processor(module.name_or_path)
    height, width = module.config.backbone_config.image_size
    return VitPoseImageProcessor(size={"height": height, "width": width})


def _cut(processor: Any, image: Image, boxes: Floats) -> Any:
    listed = [from_corners(torch.from_numpy(boxes)).tolist()]
    return processor(image, boxes=listed, return_tensors="pt", input_data_format="channels_last")["pixel_values"]


class VitPose(PoseAdapter):
    name = "vitpose"

    def __init__(self, model: Any, skeleton: Skeleton, options: PoseModel, backend: str) -> None:
        super().__init__(model, skeleton, options, backend)
        module: Any = module_of(model)
        given = options.processor
        self.processor = (
            load_processor(given) if isinstance(given, str | os.PathLike) else given or _own_processor(module)
        )
        self.require_crop_size(size := (self.processor.size["width"], self.processor.size["height"]))
        self.settle(crop_size=size)
        self.mirrored = self.mirrored_joints() if self.options.flip_test else []
        self.has_experts = getattr(module.config.backbone_config, "num_experts", 1) > 1
        self.cut, self.dtype = partial(_cut, self.processor), input_dtype(model)

    @staticmethod
    def recognises(model: Any, options: PoseModel) -> bool:
        own_steps = options.preprocess or options.decode or options.heatmap_decoding
        return not own_steps and is_a(model, "VitPoseForPoseEstimation")

    @staticmethod
    def own_joints(model: Any) -> Skeleton | None:
        """Published configs have names such as L_Eye, and others LABEL_1."""
        module: Any = module_of(model)
        labels = (name.casefold() for _, name in sorted(module.config.id2label.items()))
        names = tuple(re.sub("^[lr]_", lambda side: _SIDES[side[0]], name) for name in labels)
        return None if names[0] == "label_0" else Skeleton(names)

    def preprocess(self, samples: Sequence[Tensor], spans: Sequence[slice], boxes: Tensor) -> list[Tensor]:
        crops = torch.cat([sample[span] for sample, span in zip(samples, spans, strict=True)]).to(self.dtype)
        return [crops, crops.flip(3)] if self.options.flip_test else [crops]

    def forward(self, inputs: list[Tensor], people: int) -> list[Tensor]:
        expert = torch.full((people,), _COCO_EXPERT, device=inputs[0].device) if self.has_experts else None
        # Copied, because a model that replays a CUDA graph overwrites its output in the next call.
        return [self.model(crops, dataset_index=expert).heatmaps.to(torch.float32, copy=True) for crops in inputs]

    def decode(self, output: list[Tensor], boxes: Tensor) -> Tensor:
        self.require_joints(output[0].shape[1])
        maps = (output[0] + flip_back(output[1], self.mirrored)) / 2 if self.options.flip_test else output[0]
        # One person at a time: the processor indexes a batch's pixels in float32, which is inexact from 300 people on.
        poses = (
            self.processor.post_process_pose_estimation(SimpleNamespace(heatmaps=own), boxes=[[box]])[0][0]
            for own, box in zip(maps.cpu().split(1), from_corners(boxes).tolist(), strict=True)
        )
        points = torch.stack([torch.cat([pose["keypoints"], pose["scores"].view(-1, 1)], 1) for pose in poses])
        return points.to(boxes.device, torch.float64)
