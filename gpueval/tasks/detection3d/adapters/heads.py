"""From an anchor head's raw outputs to lidar boxes, with no host read."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from gpueval.datasets.predictions import LABELS, SCORES, Field
from gpueval.errors import ModelError, OptionError, listing, require_choice, require_count
from gpueval.ops.arguments import constants
from gpueval.ops.decoding import anchors_3d, decode_3d
from gpueval.ops.groups import best_places
from gpueval.ops.rotated import as_cuboids, suppress_rotated
from gpueval.structures.cameras import as_lidar
from gpueval.tasks.detection.adapters.base import describe
from gpueval.tasks.detection3d.adapters.outputs import LIDAR


@dataclass(frozen=True)
class HeadSettings:
    """`like` names the toolkit whose decoding, columns, class order and projection apply."""

    like: str
    score_threshold: float
    before_nms: int
    iou_threshold: float
    after_nms: int
    per_class: bool = False  # otherwise each box has only its best class, and classes suppress each other
    axis_aligned: bool = False  # suppress by the boxes' upright bounds
    linear_sizes: bool = False
    bins: tuple[float, float] | None = None


_PRESETS = {
    "openpcdet": HeadSettings("openpcdet", 0.1, 4096, 0.01, 500),
    "mmdet3d": HeadSettings("mmdet3d", 0.1, 100, 0.01, 50, per_class=True),
    "second": HeadSettings("second", 0.3, 1000, 0.01, 100),
    "sa-ssd": HeadSettings("sa-ssd", 0.3, 4096, 0.1, 4096),
}
_STRICTLY_ABOVE = _BOTTOM = ("mmdet3d", "sa-ssd")
_OLD_STYLE = ("second", "sa-ssd")


class AnchorHead:
    def __init__(self, head: str | Mapping[str, Any], anchors: object, device: torch.device, backend: str) -> None:
        self.settings, self.backend = _settings(head), backend
        if anchors is None and self.settings.like != "openpcdet":
            raise OptionError(f"head={self.settings.like!r} needs anchors=, in the order and columns of its toolkit.")
        anchors = anchors_3d() if anchors is None else anchors
        if not hasattr(anchors, "shape") or anchors.shape[-1:] != (7,) or 0 in anchors.shape:
            raise OptionError(f"anchors must be a tensor or array of shape [..., 7], not {describe(anchors)}.")
        self.anchors = torch.as_tensor(anchors).to(device, torch.float32).reshape(-1, 7)

    def detect(self, output: object, images: int) -> tuple[Tensor, dict[Field, Tensor], Tensor]:
        """Each row's place in the batch, its columns, and which rows are not padding."""
        own = self.settings
        logits, deltas, directions = self._by_anchor(output, images)
        logits = logits.float()
        best = best_places(logits.amax(2), own.before_nms)
        logits, deltas = _pick(logits, best), _pick(deltas, best).float()
        directions = None if directions is None else _pick(directions, best)
        options: dict[str, Any] = {"linear_sizes": own.linear_sizes, "bins": own.bins, "backend": self.backend}
        boxes = decode_3d(deltas, self.anchors[best], directions, convention=own.like, **options).double()
        boxes = as_lidar(boxes, own.like in _BOTTOM, own.like in _OLD_STYLE)

        if own.per_class:
            logits, order = logits.transpose(1, 2).sort(dim=2, descending=True, stable=True)
            labels = torch.arange(logits.shape[1], device=logits.device)[:, None].expand_as(order)
            boxes = _pick(boxes, order.flatten(1))
        else:
            logits, labels = logits[:, None].max(3)
        # Rounded from float64, a float32 sigmoid is the same on every device.
        scores = logits.double().sigmoid().float()
        low = scores <= own.score_threshold if own.like in _STRICTLY_ABOVE else scores < own.score_threshold
        keep = self._suppress(boxes.flatten(0, 1), (~low).sum(2).flatten(), low.shape[2]).view(images, -1)

        scores, labels = scores.flatten(1), labels.flatten(1) + (own.like == "openpcdet")
        last = best_places(scores.masked_fill(~keep, -1), own.after_nms)
        position = torch.arange(images, device=last.device)[:, None].expand_as(last).flatten()
        columns = {SCORES: scores.gather(1, last), LABELS: labels.gather(1, last), LIDAR: _pick(boxes, last)}
        return position, {key: c.flatten(0, 1).double() for key, c in columns.items()}, keep.gather(1, last).flatten()

    def _suppress(self, boxes: Tensor, counts: Tensor, stride: int) -> Tensor:
        cuboids = as_cuboids(boxes, backend=self.backend)
        if self.settings.axis_aligned:
            bounds = torch.cat([cuboids[:, :2], cuboids[:, 2:4] * 2, torch.zeros_like(cuboids[:, :1])], 1)
            cuboids = as_cuboids(bounds, backend=self.backend)
        starts = torch.arange(len(counts), device=counts.device) * stride
        threshold = constants(cuboids, self.settings.iou_threshold)
        return suppress_rotated(cuboids, starts, counts, stride, threshold, backend=self.backend)

    def _by_anchor(self, output: Any, images: int) -> tuple[Tensor, Tensor, Tensor | None]:
        """Class logits, deltas and direction logits, each [images, anchors, columns]."""
        named, count = isinstance(output, Mapping), len(self.anchors)
        parts = [output.get(key) for key in ("cls_preds", "box_preds", "dir_cls_preds")] if named else output
        if isinstance(parts, list | tuple):
            parts = [p[0] if isinstance(p, list | tuple) and len(p) == 1 else p for p in parts if p is not None]
        if not isinstance(parts, list) or len(parts) not in (2, 3) or not all(isinstance(p, Tensor) for p in parts):
            raise ModelError(
                "With head=, the model must return class logits, box deltas and optionally direction logits, as a "
                f"tuple or as cls_preds, box_preds and dir_cls_preds, but it gave {describe(output)}."
            )
        if any(len(part) != images or not part.numel() or part.numel() % (images * count) for part in parts):
            shapes = listing(list(part.shape) for part in parts)
            raise ModelError(f"The outputs {shapes} do not fit {images} frames of {count:,} anchors. Pass anchors=.")
        # The maps share their height and width. Where that does not tell, named ones have their channels last.
        first, last = (len({part.shape[axes] for part in parts}) == 1 for axes in (slice(2, 4), slice(1, 3)))
        if first if first != last else not named:
            parts = [part.permute(0, 2, 3, 1) if part.ndim == 4 else part for part in parts]
        logits, deltas, *rest = (part.to(self.anchors.device).reshape(images, count, -1) for part in parts)
        if deltas.shape[2] not in (7, 8):
            raise ModelError(
                f"The second output has {deltas.shape[2]} numbers for each of {count:,} anchors, and not 7 or 8. "
                "The order is classes, boxes, directions; check that, and anchors=."
            )
        return logits, deltas, rest[0] if rest else None


def _settings(head: str | Mapping[str, Any]) -> HeadSettings:
    given: dict[str, Any] = dict(head) if isinstance(head, Mapping) else {"like": head}
    require_choice("head['like']" if isinstance(head, Mapping) else "head", given.get("like"), _PRESETS)
    for key in given:
        require_choice("head setting", key, [field.name for field in fields(HeadSettings)])
    own = replace(_PRESETS[given["like"]], **{key: value for key, value in given.items() if value is not None})
    require_count("before_nms", own.before_nms, least=1)
    require_count("after_nms", own.after_nms, least=1)
    if not all(isinstance(x, int | float) and 0 <= x <= 1 for x in (own.score_threshold, own.iou_threshold)):
        raise OptionError("The head's score_threshold and iou_threshold must be numbers from 0 to 1.")
    return own


def _pick(rows: Tensor, places: Tensor) -> Tensor:
    return rows.gather(1, places[:, :, None].expand(-1, -1, rows.shape[2]))
