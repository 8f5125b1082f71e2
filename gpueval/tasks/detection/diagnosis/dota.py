"""DOTA."""

from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor

from gpueval.ops.polygons import as_quads, paired_polygon_iou, pairs_along_x, upright_bounds
from gpueval.report.content import Picture, Section, Strokes
from gpueval.structures.scores import TRUE_POSITIVE
from gpueval.tasks.detection.diagnosis.errors import Matches
from gpueval.tasks.detection.diagnosis.sections import DetectorDiagnosis
from gpueval.tasks.detection.diagnosis.voc import VocAnalysis
from gpueval.tasks.detection.protocols.dota import DotaScorer

_LEAST_SIDE, _MOST_DRAWN, _MOST_NAMED = 400, 5000, 12


class DotaAnalysis(VocAnalysis):
    @cached_property
    def protocol(self) -> DotaScorer:
        return DotaScorer(**self.evidence.settings)

    def diagnose(self) -> list[Section]:
        matches, corners, truth_corners = self.matches()
        a, b = as_quads(corners), as_quads(truth_corners)
        plain = matches(partial(paired_polygon_iou, a, b, backend="torch"))
        pairs = partial(pairs_along_x, a, plain.frame, b, plain.truth_frame)
        own = self.diagnosis(replace(plain, pairs=pairs))
        worst = own.worst_frames(partial(self._draw, own, corners, truth_corners), _MOST_DRAWN)
        return [own.error_kinds(), own.box_bias(a[:, :4], b[:, :4]), own.confusion(), own.thresholds(), worst]

    def _draw(
        self,
        own: DetectorDiagnosis,
        corners: Tensor,
        truth_corners: Tensor,
        frame: int,
        summary: str,
        rows: Tensor,
        targets: Tensor,
    ) -> list[Picture]:
        """The part of the image with the most mistakes, since in the whole a vehicle is a dot."""
        window = _worst_part(own.matches, rows, corners, targets, truth_corners)
        rows, targets = rows[_meet(corners[rows], window)], targets[_meet(truth_corners[targets], window)]
        strokes = (list(map(_outline, some.tolist())) for some in (corners[rows], truth_corners[targets]))
        outlines = own.outlines(rows, targets, *strokes)
        named = [place for place, outline in enumerate(outlines) if outline.label]
        for place in set(named) - set(named[:: len(named) // _MOST_NAMED + 1]):
            outlines[place] = replace(outlines[place], label="")
        caption = f"{self.evidence.facts['ids'][frame]}: {summary}; the part from {window[0]}, {window[1]}"
        return [Picture(caption, self.image(frame), outlines, window=window)]


def _worst_part(
    matches: Matches, rows: Tensor, corners: Tensor, targets: Tensor, truth_corners: Tensor
) -> tuple[int, int, int, int]:
    wrong, lost = rows[matches.outcome[rows] != TRUE_POSITIVE], targets[~matches.found[targets]]
    low, high = upright_bounds(torch.cat([corners[wrong], truth_corners[lost]])).clamp(0, 2**30).split(2, 1)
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
