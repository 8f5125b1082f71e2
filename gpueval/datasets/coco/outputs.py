"""torchvision-style dicts with `keypoints` or `masks`, as flat tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gpueval.datasets.coco.records import show
from gpueval.datasets.predictions import LABELS, SCORES, Field, as_tensor, dict_columns, send
from gpueval.errors import DataError
from gpueval.ops.backend import scoring_backend
from gpueval.ops.groups import expand_ranges, joined
from gpueval.ops.masks import measure, measure_runs
from gpueval.ops.run_lengths import decode, encode, find_runs
from gpueval.structures.coco import MASKS, CocoDetections, CocoTruth, numbered, scored_poses
from gpueval.structures.masks import Masks, Size, Strings, offsets_of
from gpueval.structures.tables import Table

_LINE = 256  # bytes; about one mask's counts
_LINES_AT_ONCE = 1 << 15


@dataclass(frozen=True)
class MaskLines(Table):
    """Masks' counts in lines of one width, so that they travel between ranks as any table does."""

    label: Tensor
    score: Tensor
    opens: Tensor  # bool: a mask's first line
    text: Tensor  # uint8 [N, _LINE], padded with zeros

    def outputs(self, other: "MaskLines") -> dict[str, Tensor]:
        """Each mask by its area and the span of its runs: one other pixel changes all the text after it."""
        firsts, runs = self.where(self.opens), decode(self.strings(), "torch")
        span, area, _ = measure_runs(*runs, torch.ones_like(firsts.frame), backend="torch")
        return {"frame": firsts.frame, "label": firsts.label, "score": firsts.score, "span": span, "area": area}

    def strings(self) -> Strings:
        # In parts, since picking characters takes an index of eight bytes for each.
        parts = [(lines[lines != 0], lines.count_nonzero(1)) for lines in self.text.split(_LINES_AT_ONCE)]
        text, used = joined(parts)
        starts = offsets_of(used)
        return Strings(text, torch.cat([starts[:-1][self.opens], starts[-1:]]))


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
    backend: str = "auto"

    def tabulate(self, dicts: Sequence[object], frames: Sequence[int]) -> CocoDetections | MaskLines:
        places = [f"Frame {show(self.truth.ids[frame])}" for frame in frames]
        if self.kind == MASKS:
            return self._mask_lines(dicts, frames, places)
        fields = Field("keypoints", (self.joints, 3)), SCORES, LABELS
        frame, points, score, label = dict_columns(dicts, fields, frames, places, self.device)
        return scored_poses(frame, label, score, points)

    def _size(self, frame: int) -> Size:
        assert self.truth.mask_size is not None
        return self.truth.mask_size(frame)

    def _mask_lines(self, dicts: Sequence[Any], frames: Sequence[int], places: Sequence[str]) -> MaskLines:
        frame, score, label = dict_columns(dicts, (SCORES, LABELS), frames, places, self.device)
        images, broken = [frame.new_zeros(0, 1, 1, dtype=torch.bool)], [frame[:0].bool()]
        for one, own, place in zip(dicts, frames, places, strict=True):
            (masks, has_nan), size = binary_masks(one, len(one["scores"]), place), self._size(own)
            broken.append(send(has_nan, self.device))
            if len(masks) and masks.shape[1:] != size:
                raise DataError(
                    f"{place}: the masks are {list(masks.shape[1:])}, but the annotations give the image the height "
                    f"and width {list(size)}. Pass decode= to resize them, or apply the file's EXIF rotation."
                )
            images.append(send(masks, self.device))
        score = score.masked_fill(torch.cat(broken), torch.nan)
        text, offsets = encode(find_runs(images, self.backend))
        owner, line = expand_ranges(torch.zeros_like(frame), (offsets.diff() + _LINE - 1) // _LINE)
        spots = (offsets[owner] + line * _LINE)[:, None] + torch.arange(_LINE, device=self.device)
        lines = text[spots.clamp(max=len(text) - 1)] * (spots < offsets[owner + 1, None])
        return MaskLines(frame[owner], label[owner], score[owner], line == 0, lines)

    def assemble(self, table: CocoDetections | MaskLines) -> tuple[CocoDetections, Masks | None]:
        """The detections in a table of whole frames, and their masks if they have any."""
        if isinstance(table, CocoDetections):
            return table, None
        firsts = table.opens.nonzero().squeeze(1)
        frame, label, score = (column[firsts] for column in (table.frame, table.label, table.score))
        frames, places = frame.unique(return_inverse=True)
        size = frame.new_tensor(list(map(self._size, frames.tolist()))).view(-1, 2)[places]
        masks = measure(table.strings(), size, scoring_backend(self.backend, self.device, len(frame)))
        return CocoDetections(frame, label, score, masks.box, masks.area, numbered(frame)), masks
