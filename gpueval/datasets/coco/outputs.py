"""torchvision-style dicts with `keypoints` or `masks`, as flat tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpueval.datasets.coco import masks as coco_masks
from gpueval.datasets.coco.records import show
from gpueval.datasets.predictions import LABELS, SCORES, Field, as_tensor, dict_columns, send
from gpueval.errors import DataError
from gpueval.structures.coco import (
    MASKS,
    CocoDetections,
    CocoTruth,
    Mask,
    numbered,
    scored_poses,
)
from gpueval.structures.tables import Table

_LINE = 256  # bytes; about one mask's counts


@dataclass(frozen=True)
class MaskLines(Table):
    """Masks' counts in lines of one width, so that they travel between ranks as any table does."""

    label: Tensor
    score: Tensor
    opens: Tensor  # bool: a mask's first line
    text: Tensor  # uint8 [N, _LINE], padded with zeros

    def outputs(self, other: "MaskLines") -> dict[str, Tensor]:
        """Each mask by its area and the span of its runs: one other pixel changes all the text after it."""
        firsts, texts = self.where(self.opens), self.texts()
        span, area = coco_masks.measure([{"size": [1, 2**31], "counts": text} for text in texts])
        return {"frame": firsts.frame, "label": firsts.label, "score": firsts.score, "span": span, "area": area}

    def texts(self) -> list[bytes]:
        parts = np.split(self.text.cpu().numpy(), self.opens.nonzero().squeeze(1).tolist())[1:]
        return [text.tobytes().rstrip(b"\0") for text in parts]


def binary_masks(one: Mapping[str, object], count: int, place: str) -> tuple[Tensor, Tensor]:
    """bool [count, H, W] from a dict's masks, which may be probabilities and may have a channel axis.

    Also says which masks held NaN or infinity, which the threshold hides.
    """
    if one.get("masks") is None:
        raise DataError(f"{place} has no masks. For boxes the benchmark is coco.")
    masks = as_tensor(one["masks"], f"{place}: masks")
    masks = masks.squeeze(1) if masks.ndim == 4 else masks
    if not count and not masks.numel():
        masks = masks.new_zeros(0, 1, 1)
    elif masks.ndim != 3 or len(masks) != count or not masks.numel():
        raise DataError(f"{place}: masks must be [N, H, W] or [N, 1, H, W] with N = {count}, not {list(masks.shape)}.")
    broken = ~(masks.amax((1, 2)) < torch.inf) if masks.is_floating_point() else masks.new_zeros(count).bool()
    return masks if masks.dtype == torch.bool else masks > 0.5, broken


@dataclass(frozen=True)
class Outputs:
    """Tabulates a model's dicts. Labels stay as given, in float64."""

    truth: CocoTruth
    kind: str
    joints: int
    device: torch.device

    def tabulate(self, dicts: Sequence[object], frames: Sequence[int]) -> CocoDetections | MaskLines:
        places = [f"Frame {show(self.truth.ids[frame])}" for frame in frames]
        if self.kind == MASKS:
            return self._mask_lines(dicts, frames, places)
        fields = Field("keypoints", (self.joints, 3)), SCORES, LABELS
        frame, points, score, label = dict_columns(dicts, fields, frames, places, self.device)
        return scored_poses(frame, label, score, points)

    def _size(self, frame: int) -> tuple[int, int]:
        assert self.truth.mask_size is not None
        return self.truth.mask_size(frame)

    def _mask_lines(self, dicts: Sequence[Any], frames: Sequence[int], places: Sequence[str]) -> MaskLines:
        frame, score, label = dict_columns(dicts, (SCORES, LABELS), frames, places, self.device)
        texts, broken = [], [frame[:0].bool()]
        for one, own, place in zip(dicts, frames, places, strict=True):
            (masks, has_nan), size = binary_masks(one, len(one["scores"]), place), self._size(own)
            broken.append(send(has_nan, self.device))
            if len(masks) and masks.shape[1:] != size:
                raise DataError(
                    f"{place}: the masks are {list(masks.shape[1:])}, but the annotations give the image the height "
                    f"and width {list(size)}. Pass decode= to resize them, or apply the file's EXIF rotation."
                )
            texts += coco_masks.compress(masks)
        score = score.masked_fill(torch.cat(broken), torch.nan)
        lines = [-(-len(text) // _LINE) for text in texts]
        padded = b"".join(text.ljust(count * _LINE, b"\0") for text, count in zip(texts, lines, strict=True))
        owners = np.repeat(np.arange(len(texts)), lines)
        columns = (owners, np.diff(owners, prepend=-1) > 0, np.frombuffer(padded, np.uint8).reshape(-1, _LINE).copy())
        owner, opens, text = (send(torch.from_numpy(column), self.device) for column in columns)
        return MaskLines(frame[owner], label[owner], score[owner], opens, text)

    def assemble(self, table: CocoDetections | MaskLines) -> tuple[CocoDetections, list[Mask]]:
        """The detections in a table of whole frames, and their masks if they have any."""
        if isinstance(table, CocoDetections):
            return table, []
        firsts = table.opens.nonzero().squeeze(1)
        frame, label, score = (column[firsts] for column in (table.frame, table.label, table.score))
        sized = zip(map(cache(self._size), frame.tolist()), table.texts(), strict=True)
        masks = [{"size": list(size), "counts": text} for size, text in sized]
        box, area = (column.to(self.device) for column in coco_masks.measure(masks))
        return CocoDetections(frame, label, score, box, area, numbered(frame)), masks
