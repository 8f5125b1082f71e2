"""Bare top-down networks: crops of people go in, and heatmaps or SimCC's vectors come out."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from gpueval.datasets.images import Image
from gpueval.default_device import as_users
from gpueval.engine.exported import Exported
from gpueval.engine.models import input_dtype
from gpueval.errors import ModelError, OptionError
from gpueval.ops.arguments import constants
from gpueval.ops.heatmaps import decode_heatmaps, decode_simcc
from gpueval.structures.joints import Skeleton
from gpueval.structures.scores import Floats
from gpueval.tasks.detection.adapters.base import describe
from gpueval.tasks.pose.adapters.base import OTHER_JOINTS, PoseAdapter, flip_back
from gpueval.tasks.pose.options import TOP_DOWN_DEFAULTS, PoseModel

_MEANS, _DEVIATIONS = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def _whole_frame(image: Image, boxes: Floats) -> Tensor:
    return torch.from_numpy(image)


class TopDown(PoseAdapter):
    """Crops and decodes on the device."""

    name = "top-down"

    def __init__(self, model: Any, skeleton: Skeleton, options: PoseModel, backend: str) -> None:
        super().__init__(model, skeleton, options, backend)
        self.cut, self.fits_simcc = _whole_frame, options.heatmap_decoding in (None, "argmax")
        sides = model.shape[:1:-1] if isinstance(model, Exported) and model.shape and not options.preprocess else ()
        is_fixed = len(sides) == 2 and None not in sides
        self.settle(**TOP_DOWN_DEFAULTS | ({"crop_size": sides} if is_fixed else {}))
        self.size, self.decoding = self.settings["crop_size"], self.settings["heatmap_decoding"]
        self.mirrored = self.mirrored_joints() if self.options.flip_test else []

    @staticmethod
    def recognises(model: Any, options: PoseModel) -> bool:
        return True

    def preprocess(self, samples: Sequence[Tensor], spans: Sequence[slice], boxes: Tensor) -> list[Any]:
        return self.prepare(self.crop(samples, [span.stop - span.start for span in spans], self.windows(boxes)))

    def decode(self, output: list[list[Tensor]], boxes: Tensor) -> Tensor:
        return self.locate(output, self.windows(boxes))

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
        for axis, size in enumerate(self.size):
            # UDP puts the last pixel on the window's far edge; the classic warp stops one pixel short.
            cells = size - (self.decoding == "udp")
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

    def forward(self, inputs: list[Any], people: int) -> list[list[Tensor]]:
        # Copied at once, because a model that replays a CUDA graph overwrites its output in the next call.
        outputs = (self.model(**own) if isinstance(own, Mapping) else self.model(own) for own in inputs)
        return [[part.to(torch.float32, copy=True) for part in self._parts(output, people)] for output in outputs]

    def locate(self, outputs: list[list[Tensor]], windows: Tensor) -> Tensor:
        parts, *flipped = ([part.to(windows.device) for part in output] for output in outputs)
        if flipped:
            others = [flip_back(part, self.mirrored, along_x=not place) for place, part in enumerate(flipped[0])]
            if len(parts) == 1 and self.decoding != "udp":
                others = [torch.cat([others[0][..., :1], others[0][..., :-1]], 3)]
            parts = [(part + other) / 2 for part, other in zip(parts, others, strict=True)]
        if len(parts) == 1:
            points, scores = decode_heatmaps(parts[0], self.size, self.decoding, backend=self.backend)
        else:
            points, scores = decode_simcc(parts[0], parts[1], self.size)
        places = windows[:, None, :2] + points / constants(windows, *self.size) * windows[:, None, 2:]
        return torch.cat([places, scores[..., None].double()], 2)

    def _parts(self, output: object, people: int) -> Sequence[Tensor]:
        """The heatmaps, or the vectors for x and for y."""
        decode = as_users(self.options.decode)
        given: Any = getattr(output, "heatmaps", output) if decode is None else decode(output)
        is_pair, slots = isinstance(given, list | tuple) and len(given) == 2, len(self.skeleton.names)
        parts = list(given) if is_pair else [given]
        if not all(isinstance(own, Tensor) and own.shape[: -1 if is_pair else -2] == (people, slots) for own in parts):
            raise ModelError(
                f"Expected heatmaps of shape [{people}, {slots}, H, W], or SimCC's pair [{people}, {slots}, X] and "
                f"[{people}, {slots}, Y], but got {' and '.join(map(describe, parts))}. Pass decode= to pick them from "
                f"the model's output. {OTHER_JOINTS}"
            )
        if is_pair:
            self._require_simcc(parts[0].shape[2], parts[1].shape[2])
        return parts

    def _require_simcc(self, across: int, down: int) -> None:
        width, height = self.size
        if not self.fits_simcc:
            raise OptionError("heatmap_decoding is for heatmaps, and the model gives SimCC's vectors. Leave it out.")
        if abs(across * height - down * width) >= max(width, height):  # more than rounding to whole bins explains
            raise ModelError(
                f"SimCC's vectors have {across} and {down} bins, which is not the shape of a {width}x{height} crop. "
                "The one for x comes first. Pass decode= to swap them, or crop_size= (--crop-size)."
            )
        self.settings["heatmap_decoding"] = None
