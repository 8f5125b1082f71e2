"""Top-down pose networks: crops of people go in, and heatmaps come out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from gpueval.default_device import as_users
from gpueval.engine.models import input_dtype
from gpueval.errors import ModelError
from gpueval.ops.arguments import constants
from gpueval.ops.heatmaps import decode_heatmaps
from gpueval.structures.joints import Skeleton
from gpueval.tasks.detection.adapters.base import describe
from gpueval.tasks.pose.options import Pose

_PADDING = 1.25
_MEANS, _DEVIATIONS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class TopDown:
    model: Any
    skeleton: Skeleton
    options: Pose
    backend: str

    def windows(self, boxes: Tensor) -> Tensor:
        """Left, top, width, height of each padded box, widened to the shape of a crop."""
        shape = constants(boxes, *self.options.crop_size)
        sides = (boxes[:, 2:] - boxes[:, :2]).clamp(min=1) * _PADDING
        sides = (sides / shape).amax(1, keepdim=True) * shape
        return torch.cat([(boxes[:, :2] + boxes[:, 2:] - sides) / 2, sides], 1)

    def crop(self, frames: Sequence[Tensor], counts: Sequence[int], windows: Tensor) -> Tensor:
        """RGB crops [N, 3, H, W] in 0..1, bilinear, and black beyond the border.

        The uint8 [H, W, 3] frames own so many of the windows each, in turn.
        """
        # The frames of a video share their size, and so one grid.
        grids = {shape: self._grid(windows, shape).split(list(counts)) for shape in {frame.shape for frame in frames}}
        strips = [
            grid_sample(frame.permute(2, 0, 1)[None].float(), grid.flatten(0, 1)[None], align_corners=False)[0]
            for place, frame in enumerate(frames)
            if len(grid := grids[frame.shape][place])
        ]
        crops: Tensor = torch.cat(strips, 1).unflatten(1, (len(windows), -1)).transpose(0, 1)
        return crops / crops.new_full((), 255)

    def _grid(self, windows: Tensor, frame_shape: Sequence[int]) -> Tensor:
        axes = []
        for axis, size in enumerate(self.options.crop_size):
            # UDP puts the last pixel on the window's far edge; the classic warp stops one pixel short.
            cells = size - (self.options.heatmap_decoding == "udp")
            steps = torch.arange(size, dtype=windows.dtype, device=windows.device) / cells
            places = windows[:, axis, None] + windows[:, axis + 2, None] * steps
            axes.append(((2 * places + 1) / frame_shape[1 - axis] - 1).float())
        return torch.stack(torch.broadcast_tensors(axes[0][:, None], axes[1][:, :, None]), 3)

    def prepare(self, crops: Tensor) -> list[Any]:
        """The model's input, and for the flip test that of the mirrored crops."""
        if (preprocess := as_users(self.options.preprocess)) is None:
            means, deviations = constants(crops, *_MEANS, *_DEVIATIONS).view(2, 3, 1, 1)
            crops = (crops - means).div_(deviations)
        crops = crops.contiguous().to(input_dtype(self.model))
        views = [crops, crops.flip(3)] if self.options.flip_test else [crops]
        return views if preprocess is None else list(map(preprocess, views))

    def forward(self, inputs: list[Any], people: int) -> list[Tensor]:
        # Copied at once, because a model that replays a CUDA graph overwrites its output in the next call.
        outputs = (self.model(**own) if isinstance(own, Mapping) else self.model(own) for own in inputs)
        return [self._heatmaps(output, people).to(torch.float32, copy=True) for output in outputs]

    def locate(self, heatmaps: list[Tensor], windows: Tensor) -> Tensor:
        """[N, slots, 3] rows of x, y and score, in the frame's pixels."""
        maps = heatmaps[0].to(windows.device)
        if self.options.flip_test:
            mirrored = torch.stack([heatmaps[1][:, slot] for slot in self.skeleton.mirrored], 1).flip(3)
            if self.options.heatmap_decoding != "udp":
                mirrored = torch.cat([mirrored[..., :1], mirrored[..., :-1]], 3)
            maps = (maps + mirrored.to(windows.device)) / 2
        width, height = self.options.crop_size
        points, scores = decode_heatmaps(maps, (width, height), self.options.heatmap_decoding, backend=self.backend)
        places = windows[:, None, :2] + points / constants(windows, width, height) * windows[:, None, 2:]
        return torch.cat([places, scores[..., None].double()], 2)

    def _heatmaps(self, output: object, people: int) -> Tensor:
        decode = as_users(self.options.decode)
        maps = getattr(output, "heatmaps", output) if decode is None else decode(output)
        slots = len(self.skeleton.names)
        if not isinstance(maps, Tensor) or maps.ndim != 4 or maps.shape[:2] != (people, slots):
            raise ModelError(
                f"Expected heatmaps of shape [{people}, {slots}, H, W], but got {describe(maps)}. "
                "Pass joints= (--joints) for other joints, or decode= to pick the heatmaps from the model's output."
            )
        return maps
