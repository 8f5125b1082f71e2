"""The steps of a top-down pose model: a box goes in, and that person's joints come out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from gpueval.datasets.images import Image
from gpueval.errors import ModelError, OptionError
from gpueval.ops.arguments import constants
from gpueval.ops.oks import pose_scores
from gpueval.structures.joints import Skeleton
from gpueval.structures.scores import Floats
from gpueval.tasks.pose.options import USUAL_OKS_THRESHOLD, PoseModel

OTHER_JOINTS = "For other joints pass joints= (--joints), or on coco-keypoints sigmas= (--sigmas)."


class PoseAdapter(ABC):
    name: str
    padding = 1.25
    # Takes a frame and its boxes, in the loader's workers, so it must not hold the model.
    cut: Callable[[Image, Floats], Any]

    def __init__(self, model: Any, skeleton: Skeleton, options: PoseModel, backend: str) -> None:
        """`skeleton` names the joints that the model gives."""
        self.model, self.skeleton, self.options, self.backend = model, skeleton, options, backend
        self.settings: dict[str, Any] = {}  # as they ran

    @staticmethod
    @abstractmethod
    def recognises(model: Any, options: PoseModel) -> bool: ...

    @staticmethod
    def own_joints(model: Any) -> Skeleton | None:
        """The joints' names, if the model carries them."""
        return None

    @abstractmethod
    def preprocess(self, samples: Sequence[Any], spans: Sequence[slice], boxes: Tensor) -> Any:
        """The input for some people. Each frame's `cut` comes with the span of its people who are among them."""

    @abstractmethod
    def forward(self, inputs: Any, people: int) -> Any: ...

    @abstractmethod
    def decode(self, output: Any, boxes: Tensor) -> Tensor:
        """Float64 [N, K, 3] rows of x, y and score, in the frame's pixels."""

    def scores(self, joint_scores: Tensor, box_scores: Tensor) -> Tensor:
        """What poses are ranked by. An absent joint's score is NaN."""
        return pose_scores(joint_scores, box_scores)

    def windows(self, boxes: Tensor) -> Tensor:
        """Left, top, width, height of each padded box, widened to the shape of a crop."""
        shape = constants(boxes, *self.settings["crop_size"])
        sides = (boxes[:, 2:] - boxes[:, :2]).clamp(min=1) * self.padding
        sides = (sides / shape).amax(1, keepdim=True) * shape
        return torch.cat([(boxes[:, :2] + boxes[:, 2:] - sides) / 2, sides], 1)

    def settle(self, **own: Any) -> None:
        """Take the model's own settings for the options that the user left out."""
        own = {"flip_test": False, "oks_threshold": USUAL_OKS_THRESHOLD, "soft_nms": False} | own
        self.options = replace(self.options, **{n: own[n] for n in own if getattr(self.options, n) is None})
        self.settings = {name: getattr(self.options, name) for name in own}

    def require_crop_size(self, own: tuple[int, int]) -> None:
        if self.options.crop_size not in (None, own):
            raise OptionError(f"crop_size is {self.options.crop_size}, but the model's own is {own}. Leave it out.")

    def require_joints(self, count: int) -> None:
        if count != (slots := len(self.skeleton.names)):
            raise ModelError(f"Expected {slots} joints, but the model gives {count}. {OTHER_JOINTS}")

    def mirrored_joints(self) -> list[int]:
        if (mirrored := self.skeleton.mirrored) == sorted(mirrored):
            raise OptionError(
                "The flip test swaps left and right joints, which are known only for COCO's skeleton and for a model "
                "that names its joints. Pass flip_test=False, or average the two outputs inside the model."
            )
        return mirrored


def flip_back(output: Tensor, mirrored: Sequence[int], along_x: bool = True) -> Tensor:
    """A mirrored crop's [N, K, ...] output, as of the crop itself. Indexing by a list would copy it to the device."""
    swapped = torch.stack([output[:, slot] for slot in mirrored], 1)
    return swapped.flip(-1) if along_x else swapped
