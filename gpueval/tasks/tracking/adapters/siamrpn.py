"""pysot's SiamRPN tracker for many sequences at once, with its state on the device."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpueval.datasets.predictions import send
from gpueval.engine.models import input_dtype
from gpueval.errors import ModelError
from gpueval.networks.pysot_config import PysotConfig
from gpueval.ops.siamese import context_side, crop_squares, follow_anchors

_LARGEST_SQUARE = 1 << 20  # keeps a diverged target's indices in range


def anchor_grid(config: PysotConfig) -> dict[str, Any]:
    """The anchors, and what sets a crop's scale. Saved results hold this, so its keys are part of the file format."""
    stride, track = config.anchor.stride, config.track
    widths = [int(math.sqrt(stride**2 / ratio)) for ratio in config.anchor.ratios]
    shapes = [
        [width * scale, int(width * ratio) * scale]
        for width, ratio in zip(widths, config.anchor.ratios, strict=True)
        for scale in config.anchor.scales
    ]
    cells = (track.instance_size - track.exemplar_size) // stride + 1 + track.base_size
    crop = {"exemplar_size": track.exemplar_size, "context_amount": track.context_amount}
    return {"shapes": shapes, "stride": stride, "cells": cells, **crop}


def anchor_table(config: PysotConfig) -> Tensor:
    """float64 [5, A]: cx, cy, w, h and the Hann window, ordered by shape, row and column."""
    shapes, stride, cells = itemgetter("shapes", "stride", "cells")(anchor_grid(config))
    centres, hann = (np.arange(cells) - cells // 2) * stride, np.hanning(cells)
    columns = centres, centres[:, None], *np.array(shapes).T[..., None, None], np.outer(hann, hann)
    return torch.from_numpy(np.stack(np.broadcast_arrays(*columns)).reshape(5, -1))


@dataclass
class _Slot:
    target: Tensor  # cx, cy, w, h
    fill: Tensor  # the start frame's mean colour
    template: Tensor


class SiamRpnTracker:
    """Drives a network with `template(crops)` and `track(crops)`, which must pair its crops row by row."""

    name = "siamrpn"

    def __init__(
        self,
        network: Any,
        config: PysotConfig,
        crops: str,
        device: torch.device,
        backend: str,
        stage: Callable[[str], AbstractContextManager[object]] = nullcontext,
        with_scores: bool = False,
    ) -> None:
        self.stage, self.grid, self.with_scores = stage, anchor_grid(config), with_scores
        self.network, self.track, self.crops, self.device, self.backend = network, config.track, crops, device, backend
        self.dtype, self.anchors = input_dtype(network), anchor_table(config).to(device)
        track = config.track
        settings = track.exemplar_size, track.context_amount, track.penalty_k, track.window_influence, track.lr
        self.settings = torch.tensor(settings, dtype=torch.float64, device=device)
        self._slots: dict[int, _Slot] = {}
        self._stepping: list[int] | None = None  # the slots whose templates the network holds

    def start(self, slots: Sequence[int], frames: Sequence[Tensor], boxes: Tensor) -> None:
        targets = torch.cat([boxes[:, :2] + (boxes[:, 2:] - 1) / 2, boxes[:, 2:]], 1)
        with self.stage("preprocessing"):
            fills = torch.stack([frame.sum((0, 1)) // frame.shape[:2].numel() for frame in frames]).to(torch.uint8)
            templates = self._crop(frames, self._layout(frames), targets, fills, self.track.exemplar_size)
        self._slots.update(zip(slots, map(_Slot, targets, fills, templates), strict=True))
        self._stepping = None

    def step(self, slots: Sequence[int], frames: Sequence[Tensor]) -> Tensor | dict[str, Tensor]:
        if list(slots) != self._stepping:
            self._regroup(list(slots))
        with self.stage("preprocessing"):
            layout = self._layout(frames)
            crops = self._crop(frames, layout, self._targets, self._fills, self.track.instance_size)
        with self.stage("model"):
            output = self.network.track(crops)
        with self.stage("postprocessing"):
            scores, offsets = self._maps(output, "cls", 2), self._maps(output, "loc", 4)
            moved, best, _ = follow_anchors(
                scores, offsets, self.anchors, self._targets, layout[:, 1:], self.settings, backend=self.backend
            )
            self._targets.copy_(moved)
            boxes = torch.cat([moved[:, :2] - moved[:, 2:] / 2, moved[:, 2:]], 1)
            return {"boxes": boxes, "scores": best} if self.with_scores else boxes

    def _regroup(self, slots: list[int]) -> None:
        """The network keeps its templates where only it can reach them, so a new group means a new template pass."""
        group = [self._slots[slot] for slot in slots]
        self._targets, self._fills = torch.stack([s.target for s in group]), torch.stack([s.fill for s in group])
        for slot, row in zip(group, self._targets, strict=True):
            slot.target = row  # a view, which follows the steps
        with self.stage("model"):
            self.network.template(torch.stack([slot.template for slot in group]))
        self._stepping = slots

    def _layout(self, frames: Sequence[Tensor]) -> Tensor:
        """Each frame's first pixel among all, its width and its height."""
        heights, widths = np.array([frame.shape[:2] for frame in frames]).T
        layout = torch.from_numpy(np.stack([np.cumsum(widths * heights) - widths * heights, widths, heights], 1))
        return send(layout, self.device)

    def _crop(self, frames: Sequence[Tensor], layout: Tensor, targets: Tensor, fills: Tensor, size: int) -> Tensor:
        side = context_side(targets[:, 2:3], targets[:, 3:], self.track.context_amount)
        side = (side * (size / self.track.exemplar_size)).round_().nan_to_num_().clamp_(1, _LARGEST_SQUARE)
        corner = (targets[:, :2] - side / 2).floor_().nan_to_num_().clamp_(-_LARGEST_SQUARE, _LARGEST_SQUARE)
        squares = torch.cat([corner, side], 1).long()
        if self.crops == "opencv":
            crops = [_opencv_crop(*own, size) for own in zip(frames, squares.tolist(), fills.tolist(), strict=True)]
            return torch.stack(crops).to(self.device, self.dtype)
        pixels = torch.cat([frame.reshape(-1, 3) for frame in frames])
        return crop_squares(pixels, layout, squares, fills, size, backend=self.backend).to(self.dtype)

    def _maps(self, output: Any, key: str, depth: int) -> Tensor:
        maps = output.get(key) if isinstance(output, Mapping) else None
        slots, anchors = len(self._targets), self.anchors.shape[1]
        if not isinstance(maps, Tensor):
            raise ModelError("The network's track() must return a dict with the tensors 'cls' and 'loc'.")
        if maps.shape[:1] != (slots,) or maps.numel() != slots * depth * anchors:
            raise ModelError(
                f"For {slots} crops the network's {key!r} has the shape {list(maps.shape)}, but the config calls for "
                f"{depth} values at each of {anchors} anchors. Check INSTANCE_SIZE, BASE_SIZE and ANCHOR."
            )
        return maps.reshape(slots, depth, anchors).float()


def _opencv_crop(frame: Tensor, square: list[int], fill: list[int], size: int) -> Tensor:
    import cv2

    left, top, side = square
    patch = np.empty((side, side, 3), np.uint8)
    patch[:] = fill
    x, y = max(left, 0), max(top, 0)
    inside = frame[y : max(top + side, 0), x : max(left + side, 0)].cpu().numpy()
    patch[y - top :, x - left :][: inside.shape[0], : inside.shape[1]] = inside
    return torch.from_numpy(cv2.resize(patch, (size, size))).permute(2, 0, 1).flip(0).contiguous()
