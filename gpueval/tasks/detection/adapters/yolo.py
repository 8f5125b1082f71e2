"""A YOLO's raw head, without its toolkit."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gpueval.datasets.predictions import send
from gpueval.engine.exported import Exported
from gpueval.engine.models import module_of
from gpueval.errors import ModelError
from gpueval.ops.yolo import Placement, letterbox, yolo_detect
from gpueval.structures.tables import Detections
from gpueval.tasks.detection.adapters.base import OWN_STEPS, Detector, Size, Wanted, describe, own_size, padded_rows
from gpueval.tasks.detection.options import Detection, Hooks

# Those of validation. Prediction has a higher score threshold, which cuts the curve short.
YOLO_SETTINGS = {"image_size": 640, "score_threshold": 0.001, "nms_threshold": 0.7, "max_per_image": 300}
_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))
_THROUGH_TOOLKIT = "If it is Ultralytics', pass it as YOLO(FILE) or ultralytics:FILE."


def _head(output: object) -> Tensor | None:
    """In eval mode a YOLO returns its feature maps too."""
    head = output[0] if isinstance(output, tuple | list) and output else output
    return head if isinstance(head, Tensor) and head.ndim == 3 and head.is_floating_point() else None


def _cells(size: Size) -> list[int]:
    return [sum((size[0] // step) * (size[1] // step) for step in strides) for strides in _STRIDES]


def is_yolo_output(output: object, size: Size) -> bool:
    """Only the forms whose input is beyond doubt: YOLOX has the second's channels, and takes BGR bytes."""
    head, cells = _head(output), _cells(size)
    if head is None or min(head.shape[1:]) < 5:
        return False
    return head.shape[2] in cells or head.shape[1] in [3 * count for count in cells]


class YoloDetector(Detector):
    """A stack of RGB letterboxes in 0..1 goes in. Out come boxes in its pixels, in one of three forms.

    They are [B, 4 + classes, N], as from YOLOv8; [B, N, 5 + classes] with objectness, as from YOLOv5; and [B, N, 6]
    of x1, y1, x2, y2, score and label, from a head that needs no NMS.
    """

    name = "yolo"
    defaults: Mapping[str, Any] = YOLO_SETTINGS

    def __init__(self, model: Any, hooks: Hooks, backend: str, wanted: Wanted | None = None) -> None:
        super().__init__(model, hooks, backend, wanted)
        metadata = model.metadata if isinstance(model, Exported) else {}
        if metadata.get("task", "detect") != "detect" or "RTDETR" in metadata.get("head", ""):
            raise ModelError(f"gpueval decodes only a YOLO's head for boxes, and this is another. {_THROUGH_TOOLKIT}")
        if self.wanted.outputs != {"boxes"}:
            raise ModelError(
                f"gpueval decodes no masks or keypoints of a YOLO's raw head, nor angles. {_THROUGH_TOOLKIT}"
            )
        if self.custom_decode:
            raise ModelError("A YOLO's output is in the pixels of its letterbox, so decode= needs a preprocess= too.")
        self.size = own_size(model, self.given) or (640, 640)
        self.settings["image_size"] = max(self.size)
        names = metadata.get("names") or getattr(module_of(model), "names", None) or self.classes
        self.classes = self.wanted.classes or names or self.wanted.categories

    @staticmethod
    def recognises(model: Any, options: Detection) -> bool:
        is_marked = isinstance(model, Exported) and model.metadata.get("author") == "Ultralytics"
        return options.preprocess == "yolo" or (is_marked and options.preprocess is None)

    def preprocess(self, samples: list[Tensor]) -> object:
        pixels = letterbox(samples, self.size)
        return (pixels / pixels.new_full((), 255, dtype=torch.float32)).to(self.dtype)

    def tabulate(
        self, output: Any, sizes: list[Size], frames: Sequence[int], names: Sequence[object], device: torch.device
    ) -> tuple[Detections, Tensor | None]:
        head = _head(output)
        if head is None or len(head) != len(sizes) or min(head.shape[1:]) < 5:
            raise ModelError(
                f"Expected a YOLO's [{len(sizes)}, 4 + classes, N] or [{len(sizes)}, N, 5 + classes], "
                f"but got {describe(output)}. {OWN_STEPS}"
            )
        rows, real = self._detect(head.to(device).float())
        places = [(Placement.of(size, self.size), *size) for size in sizes]
        facts = [
            (own.left, own.top, own.width / width, own.height / height, width, height) for own, height, width in places
        ]
        corner, scale, far = send(torch.tensor(facts, device="cpu"), device)[:, None, None].chunk(3, 3)
        boxes = (rows[..., :4].unflatten(2, (2, 2)) - corner) / scale
        boxes = boxes.clamp(min=0).minimum(far) if self.wanted.clipped else boxes
        return padded_rows(frames, rows[..., 5], rows[..., 4], boxes.flatten(2)), real.flatten()

    def _detect(self, head: Tensor) -> tuple[Tensor, Tensor]:
        least, overlap, most = (self.settings[name] for name in ("score_threshold", "nms_threshold", "max_per_image"))
        cells = _cells(self.size)
        if head.shape[2] in cells or head.shape[1] < head.shape[2]:
            boxes, scores = head.mT[..., :4], head.mT[..., 4:]
        elif head.shape[2] > 6 or any(head.shape[1] % count == 0 for count in cells):
            boxes, scores = head[..., :4], head[..., 5:] * head[..., 4:5]
        else:
            self.refuse_settings(["nms_threshold"])
            return head[:, :most], ~(head[:, :most, 4] <= least)
        if self.classes is not None and scores.shape[2] != len(self.classes):
            raise ModelError(
                f"The model's head has {scores.shape[2]} class channels, and there are {len(self.classes)} names. "
                f"Pass classes=[names by label, from 0], unless those hold masks or keypoints. {_THROUGH_TOOLKIT}"
            )
        return yolo_detect(boxes, scores, least, overlap, most, self.backend)
