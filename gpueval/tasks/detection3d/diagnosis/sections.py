"""What a 3D detector's diagnosis adds to that of any detector."""

import math
from dataclasses import replace
from functools import cached_property
from itertools import pairwise, product

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from gpueval.ops.groups import chunked_pairs, find_groups, rank_within
from gpueval.ops.iou import image_overlaps
from gpueval.ops.resampling import RankedLists
from gpueval.report.content import Cell, Chart, HeatMap, Plot, Section, Series, Sheet
from gpueval.structures.kitti import DONT_CARE, has_ground
from gpueval.tasks.detection.diagnosis import errors as kinds
from gpueval.tasks.detection.diagnosis.sections import DetectorDiagnosis
from gpueval.tasks.detection3d.diagnosis.outcomes import KittiMatches

_EDGES = (0, 10, 20, 30, 40, 50)  # metres
_BANDS = (*(f"{near}-{far} m" for near, far in pairwise(_EDGES)), f"over {_EDGES[-1]} m")
_MIDDLES = np.array(_EDGES) + 5.0
_ENOUGH = 10  # labels or matches, for a band to be drawn or remarked on

# The name, the median error that is worth a remark, its unit, and the words for too little and too much.
_QUANTITIES = (
    ("x", 0.1, "m", "too far left", "too far right"),
    ("y", 0.1, "m", "too high", "too low"),
    ("depth", 0.1, "m", "too near", "too far away"),
    ("length", 0.15, "m", "too short", "too long"),
    ("height", 0.1, "m", "too flat", "too tall"),
    ("width", 0.1, "m", "too narrow", "too wide"),
    ("heading", 3, "degrees", "turned to the left", "turned to the right"),
)
_NOTABLE_FLIPS = 0.1


class KittiDiagnosis(DetectorDiagnosis):
    matches: KittiMatches

    def error_kinds(self) -> Section:
        section, m, errors = super().error_kinds(), self.matches, self.errors
        ap = m.average_precision(m.label, m.outcome, errors.positives)
        gains = torch.stack([errors.repaired(kind) - ap for kind in kinds.KINDS], 1)
        own = zip(self.categories, gains.tolist(), errors.positives.tolist(), strict=True)
        rows: list[list[Cell]] = [[name, *values] for name, values, count in own if count]
        findings = section.findings + self._on_other_labels()
        if len(rows) > 1 and errors.positives[0] and gains[0].max() > 0:  # the headline is the first class's alone
            first, worst = self.categories[0], kinds.KINDS[int(gains[0].argmax())]
            rise = f"from {ap[0]:.3f} to {ap[0] + gains[0].max():.3f}"
            findings.insert(0, f"{first} loses most to '{worst}'. Fixing that alone would raise its AP {rise}.")
        sheet = Sheet("errors by class", ["AP regained", *kinds.KINDS], rows)
        return replace(section, findings=findings, sheets=[*section.sheets, sheet])

    def ap_by_distance(self) -> Section:
        ap, _, labels = self._by_distance
        shown = np.where(labels >= _ENOUGH, ap, np.nan)
        findings = []
        for name, own in zip(self.categories, shown, strict=True):
            if len(bands := np.flatnonzero(~np.isnan(own))) > 1:
                best, worst = bands[own[bands].argmax()], bands[own[bands].argmin()]
                if own[best] - own[worst] > 0.1:
                    findings.append(
                        f"{name}'s AP is {own[best]:.2f} at {_BANDS[best]}, but {own[worst]:.2f} at {_BANDS[worst]}."
                    )
        return Section("AP by distance", findings, plots=[self._over_distance("AP by distance", "AP", shown)])

    def distance_sheet(self) -> Sheet:
        ap, recall, labels = self._by_distance
        rows: list[list[Cell]] = [
            [f"{name} {band}", float(ap[c, b]), float(recall[c, b]), int(labels[c, b])]
            for (c, name), (b, band) in product(enumerate(self.categories), enumerate(_BANDS))
            if labels[c, b]
        ]
        return Sheet("distance", ["class and distance", "AP", "recall", "labels"], rows)

    def spatial_errors(self) -> Section:
        """How the best-scoring detection near each label departs from it."""
        m, nearest = self.matches, self.errors.own_class
        among = (nearest.overlap >= kinds.NEAR) & has_ground(m.detections.box_3d)
        rows, objects = self._best_for_each(nearest.row, among)
        title = "Position, size and heading"
        if not len(rows):
            return Section(title, ["No detection lies near a label of its class."])
        errors = (m.detections.box_3d[rows] - m.labels.box_3d[objects]).cpu().numpy()
        flipped = np.cos(errors[:, 6]) < 0
        errors[:, 6] = np.degrees((errors[:, 6] + math.pi / 2) % math.pi - math.pi / 2)
        label, band = m.truth_label[objects].cpu().numpy(), _band(m.labels.box_3d[objects]).cpu().numpy()

        findings: list[str] = []
        table: list[list[Cell]] = []
        typical = np.full((len(self.categories), len(_BANDS)), np.nan)
        for index in np.unique(label):
            name, own, flips = self.categories[index], errors[label == index], float(flipped[label == index].mean())
            findings += _leanings(name, np.median(own, 0), flips) if len(own) >= _ENOUGH else []
            for statistic, values in (("median", own), ("median absolute", np.abs(own))):
                table.append([f"{name}, {statistic}", *np.median(values, 0).tolist(), flips, len(own)])
            for place in np.flatnonzero(np.bincount(band[label == index]) >= _ENOUGH):
                typical[index, place] = np.median(np.hypot(*own[band[label == index] == place][:, [0, 2]].T))

        columns = ["error", *(f"{name} ({unit})" for name, _, unit, *_ in _QUANTITIES), "reversed", "matches"]
        reach = (-1.0, 1.0)
        counts = np.histogram2d(-errors[:, 2], errors[:, 0], bins=41, range=[reach, reach])[0]
        heat = HeatMap("Position error from above", "right (m)", "ahead (m)", counts, None, None, reach, reach[::-1])
        return Section(
            title,
            findings,
            [Sheet("3D errors", columns, table)],
            [heat, self._over_distance("Position error by distance", "median error on the ground (m)", typical)],
        )

    @cached_property
    def _by_distance(self) -> list[NDArray[np.float64]]:
        """AP, recall and labels [classes, bands]. A hit goes by its label's distance, a false positive by its own.

        This AP is read at true recalls, so that a band with few labels can still reach 1.
        """
        m = self.matches
        truth = m.truth_label * len(_BANDS) + _band(m.labels.box_3d)
        lists = pad(m.label * len(_BANDS) + _band(m.detections.box_3d), (0, 1)).index_copy_(0, m.finder, truth)[:-1]
        labels, found = (own.bincount(minlength=len(m.threshold) * len(_BANDS)) for own in (truth, truth[m.found]))
        order = rank_within(lists, m.score)
        ap = RankedLists(m.outcome[order], lists[order]).ap(labels[None], m.levels)
        return [own.view(-1, len(_BANDS)).cpu().numpy() for own in (ap, found.double() / labels, labels)]

    def _over_distance(self, title: str, y_label: str, values: NDArray[np.float64]) -> Plot:
        series = [Series(name, _MIDDLES, own) for name, own in zip(self.categories, values, strict=True)]
        top = 1.0 if y_label == "AP" else max(float(np.nan_to_num(values).max()) * 1.1, 0.1)
        return Plot(title, "distance (m)", y_label, [Chart("", series)], (0, _EDGES[-1] + 10), (0, top))

    def _on_other_labels(self) -> list[str]:
        """Only valid labels decide a kind, so what is called background may well be labelled."""
        m = self.matches
        stray = m.detections.where(self.errors.is_kind(kinds.BACKGROUND))
        others = m.others.by_frame()
        region, lies_on = others.label == DONT_CARE, stray.score.new_zeros(len(stray), 2, dtype=torch.bool)
        for rows, labels in chunked_pairs(*find_groups(others.frame, stray.frame)):
            close = image_overlaps(others.box, stray.box, labels, rows, region, backend="torch") > 0.5
            lies_on[rows[close], region[labels[close]].long()] = True
        on_object, in_region = int(lies_on[:, 0].sum()), int((lies_on[:, 1] & ~lies_on[:, 0]).sum())
        if not on_object + in_region:
            return []
        return [
            f"Of the {len(stray):,} detections on the background, {on_object:,} lie on a label of another difficulty "
            f"or type, and {in_region:,} mostly in a DontCare region that does not forgive them."
        ]


def _band(box_3d: Tensor) -> Tensor:
    return torch.bucketize(box_3d[:, 0].hypot(box_3d[:, 2]), box_3d.new_tensor(_EDGES[1:]), right=True)


def _leanings(name: str, medians: NDArray[np.float64], flips: float) -> list[str]:
    leanings = [
        f"{abs(median):.2f} {unit} {high if median > 0 else low}"
        for (_, notable, unit, low, high), median in zip(_QUANTITIES, medians, strict=True)
        if abs(median) >= notable
    ]
    findings = [f"{name} boxes are {' and '.join(leanings)}, at the median."] if leanings else []
    if flips >= _NOTABLE_FLIPS:
        findings.append(f"{flips:.0%} of the {name} boxes face backwards, which costs aos and no overlap.")
    return findings
