"""DOTA."""

from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor

from gpueval.ops.polygons import as_quads, paired_polygon_iou, pairs_along_x, upright_bounds
from gpueval.report.content import Picture, Section, Strokes
from gpueval.structures.scores import TRUE_POSITIVE
from gpueval.tasks.detection.diagnosis.base import Shown
from gpueval.tasks.detection.diagnosis.errors import Matches
from gpueval.tasks.detection.diagnosis.voc import VocAnalysis
from gpueval.tasks.detection.protocols.dota import DotaScorer

_LEAST_SIDE, _MOST_NAMED = 400, 12


class DotaAnalysis(VocAnalysis):
    shape_columns, most_drawn = [axis + corner for corner in "1234" for axis in "xy"], 5000

    @cached_property
    def protocol(self) -> DotaScorer:
        return DotaScorer(**self.evidence.settings)

    def diagnose(self) -> list[Section]:
        return self.shared_sections(self.diagnosis.box_bias(*map(upright_bounds, self.shapes[:2])))

    def continuous(self, boxes: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
        return boxes, truth

    def with_overlap(self, matches: Matches) -> Matches:
        a, b = map(as_quads, self.shapes[:2])
        pairs = partial(pairs_along_x, a, matches.frame, b, matches.truth_frame)
        return replace(matches, overlap=partial(paired_polygon_iou, a, b, backend="torch"), pairs=pairs)

    def draw(self, shown: Shown) -> list[Picture]:
        """Unless the whole is asked for, the part with the most mistakes, since in the whole a vehicle is a dot."""
        (corners, truth, _), caption, window = self.shapes, f"{self.ids[shown.frame]}: {shown.summary}", None
        if not shown.whole:
            rows, objects = shown.detections, shown.objects
            wrong = rows[self.diagnosis.matches.outcome[rows] != TRUE_POSITIVE]
            window = _worst_part(torch.cat([corners[wrong], truth[objects[~shown.found]]]))
            seen, caption = _meet(truth[objects], window), f"{caption}; the part from {window[0]}, {window[1]}"
            rows = rows[_meet(corners[rows], window)]
            shown = replace(shown, detections=rows, objects=objects[seen], found=shown.found[seen])
        strokes = (list(map(_outline, some.tolist())) for some in (corners[shown.detections], truth[shown.objects]))
        outlines = self.outlines(shown, *strokes)
        named = [place for place, outline in enumerate(outlines) if outline.label]
        for place in set(named) - set(named[:: len(named) // _MOST_NAMED + 1]):
            outlines[place] = replace(outlines[place], label="")
        return [Picture(caption, self.image(shown.frame), outlines, window=window)]


def _worst_part(mistakes: Tensor) -> tuple[int, int, int, int]:
    low, high = upright_bounds(mistakes).clamp(0, 2**30).split(2, 1)
    if not len(low):
        return 0, 0, _LEAST_SIDE, _LEAST_SIDE
    side, centres = max(_LEAST_SIDE, int(4 * (high - low).amax(1).median())), (low + high) / 2
    _, cell, counts = (centres // side).unique(dim=0, return_inverse=True, return_counts=True)
    left, top = (centres[cell == counts.argmax()].mean(0) - side / 2).clamp(min=0).long().tolist()
    return left, top, left + side, top + side


def _meet(corners: Tensor, window: tuple[int, int, int, int]) -> Tensor:
    bounds, part = upright_bounds(corners), corners.new_tensor(window)
    return ((bounds[:, :2] < part[2:]) & (bounds[:, 2:] >= part[:2])).all(1)


def _outline(corners: list[float]) -> Strokes:
    return [[(corners[place], corners[place + 1]) for place in (0, 2, 4, 6, 0)]]
