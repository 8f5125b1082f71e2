"""KITTI. Diagnosis and comparison use the headline's overlap, at the strict threshold and the moderate difficulty."""

import contextlib
import math
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from gpueval.datasets.kitti.sensors import USUAL_SHAPE, read_calibration
from gpueval.errors import DataError
from gpueval.report.content import Chart, Outline, Picture, Plot, Section, Series, Sheet, Strokes, named, rectangle
from gpueval.structures import cameras as geometry
from gpueval.structures.kitti import KittiDetections, KittiLabels, has_axes, has_ground
from gpueval.structures.scores import Scores
from gpueval.structures.tables import GroundTruth
from gpueval.tasks.detection.diagnosis.base import CORNERS, DetectorAnalysis, Shown, Uncounted
from gpueval.tasks.detection3d.diagnosis.outcomes import KittiMatches, find_outcomes
from gpueval.tasks.detection3d.diagnosis.sections import KittiDiagnosis
from gpueval.tasks.detection3d.options import KittiRules
from gpueval.tasks.detection3d.protocols.kitti.protocol import KittiProtocol
from gpueval.tasks.detection3d.protocols.kitti.rules import DIFFICULTIES

# Each edge, as two of the 24 points of `geometry.in_front`. The upper ones come first, to carry the label.
_EDGES = [(8 * axis + c, 8 * axis + (c ^ 1 << axis)) for c in range(7, -1, -1) for axis in range(3) if c >> axis & 1]
_HALF_VIEW = math.radians(41)

_MOST_OTHERS = 50  # labels that do not count, in one picture


class KittiAnalysis(DetectorAnalysis):
    shape_columns = (*CORNERS, "x", "y", "z", "l", "h", "w", "ry")

    @property
    def overlap(self) -> str:
        return str(self.evidence.settings["overlap"])

    def plots(self) -> list[Plot]:
        def chart(row: str) -> Chart:
            curves = ((level, self.curves[f"PR/{row}/{level}"]) for level in DIFFICULTIES)
            series = [Series(n, c["recall"], c["precision"], self.metrics[f"{row}/{n}/R40"]) for n, c in curves]
            return Chart(row.partition("/")[2], series)

        return [
            Plot(f"{name} PR curves", "recall", "precision", list(map(chart, self._rows(name))), (0, 1), (0, 1))
            for name in self.categories
        ]

    def breakdowns(self) -> list[Sheet]:
        def by_level(rows: list[str], prefix: str = "") -> dict[str, list[float]]:
            levels = ("moderate", "easy", "hard")
            return {prefix + level: [self.metrics[f"{row}/{level}/R40"] for row in rows] for level in levels}

        m, names = self._matches, self.categories
        labels, detections = (column.bincount(minlength=len(names)).tolist() for column in (m.truth_label, m.label))
        strict = by_level([self._protocol.strict_row(name, self.overlap) for name in names], f"{self.overlap} ")
        rows = [row for name in names for row in self._rows(name)]
        return [
            Sheet.of("class", {"class": names, **strict, "moderate labels": labels, "detections": detections}),
            Sheet.of("overlap", {"class and overlap": [row.replace("/", " ") for row in rows], **by_level(rows)}),
            *([self.diagnosis.distance_sheet()] if self.overlap != "bbox" else []),
        ]

    def diagnose(self) -> list[Section]:
        own, m = self.diagnosis, self._matches
        if not len(m.labels):
            return [Section("Errors by kind", ["No label counts at the moderate difficulty, so there is no AP."])]
        if self.overlap == "bbox":
            geometry = [own.box_bias(m.detections.box, m.labels.box)]
        else:
            geometry = [own.ap_by_distance(), own.spatial_errors()]
        return self.shared_sections(*geometry)

    def rescore(self) -> Scores:
        truth = GroundTruth(self.table("labels", KittiLabels), self.ids, facts=self.evidence.facts)
        return self._protocol.score(truth, self.table("detections", KittiDetections), "torch")

    def paper_columns(self) -> dict[str, str]:
        rows = {name: self._protocol.strict_row(name, self.overlap) for name in self.categories}
        return {f"{n} {self.overlap} {level}": f"{rows[n]}/{level}/R40" for n in rows for level in DIFFICULTIES}

    @property
    def matched_at(self) -> str:
        return f"at the strict {self.overlap} overlap and the moderate difficulty"

    @cached_property
    def shapes(self) -> tuple[Tensor, Tensor, Uncounted]:
        m = self._matches
        found, truth, others = (torch.cat([own.box, own.box_3d], 1) for own in (m.detections, m.labels, m.others))
        return (
            found,
            truth,
            Uncounted(m.others.frame, named(self._protocol.types, m.others.label.cpu().numpy()), others),
        )

    def resample(self, copies: Tensor) -> Tensor:
        return self._matches.resample(copies)

    def _rows(self, category: str) -> list[str]:
        """Names such as Car/3d@0.70: the strict overlaps, and then aos and the loose ones."""
        rows = dict.fromkeys(name.rsplit("/", 2)[0] for name in self.metrics if name.startswith(f"{category}/"))
        strict = [self._protocol.strict_row(category, overlap) for overlap in ("bbox", "bev", "3d", "aos")]
        return [row for row in dict.fromkeys([*strict, *rows]) if row in rows]

    @cached_property
    def _protocol(self) -> KittiProtocol:
        return KittiProtocol(KittiRules().given(self.evidence.settings))

    @cached_property
    def _matches(self) -> KittiMatches:
        tables = self.table("detections", KittiDetections), self.table("labels", KittiLabels)
        return find_outcomes(*tables, self._protocol.thresholds, self.evidence.facts["ids"], self.overlap)

    @cached_property
    def diagnosis(self) -> KittiDiagnosis:
        names, present = self.categories, self._matches.truth_label.unique().tolist()
        scope = f"{names[present[0]]}'s" if len(present) == 1 else "the classes' mean"
        return KittiDiagnosis(self._matches, names, f"{scope} moderate {self.overlap} AP")

    def draw(self, shown: Shown) -> list[Picture]:
        m, name, root = self._matches, self.ids[shown.frame], self.evidence.facts["root"]
        rows, objects, summary = shown.detections, shown.objects, shown.summary
        others = m.others.take((m.others.frame == shown.frame).nonzero().flatten()[:_MOST_OTHERS])
        tables: list[KittiDetections | KittiLabels] = [others, m.detections.take(rows), m.labels.take(objects)]
        image, projection = None if root is None else str(Path(root, "image_2", f"{name}.png")), None
        if root is not None and self.overlap == "3d":
            with contextlib.suppress(DataError):  # a saved result outlives its data set
                projection = read_calibration(Path(root, "calib", f"{name}.txt"))["P2"].to(self.device)

        views = [[on_image(table, projection) for table in tables]]
        if self.overlap != "bbox":
            views.append([from_above(table) for table in tables])
        front, *above = (
            [Outline("context", strokes) for strokes in context] + self.outlines(shown, *scored)
            for context, *scored in views
        )
        unlabelled = ([replace(outline, label="") for outline in own] for own in above)  # words would hide the boxes
        return [
            Picture(f"{name}: {summary}", image, front, (USUAL_SHAPE[1], USUAL_SHAPE[0])),
            *(Picture(f"{name} from above", None, range_rings(own) + own) for own in unlabelled),
        ]


def on_image(objects: KittiDetections | KittiLabels, projection: Tensor | None) -> list[Strokes]:
    """The twelve edges of each 3D box, or the 2D box where there is none or no calibration."""
    flat = [rectangle(*box) for box in objects.box.tolist()]
    if projection is None:
        return flat
    points, hidden = geometry.in_front(geometry.transform(projection, *geometry.corners(objects.box_3d)))
    pixels, solid = (points[:2] / points[2]).permute(2, 1, 0).tolist(), has_axes(objects.box_3d).all(1).tolist()
    return [
        [[tuple(own[a]), tuple(own[b])] for a, b in _EDGES if not behind[a]] if in_3d else box
        for own, behind, in_3d, box in zip(pixels, hidden.T.tolist(), solid, flat, strict=True)
    ]


def from_above(objects: KittiDetections | KittiLabels) -> list[Strokes]:
    """Each box's ground rectangle in metres, with a line from its centre to its front. Ahead is up."""
    x, _, z = geometry.corners(objects.box_3d)
    ground = torch.stack([x, -z], 2)[:4]
    heading = torch.stack([ground.mean(0), ground[1::2].mean(0)])
    outlines, headings = (points.transpose(0, 1).tolist() for points in (ground[[0, 1, 3, 2, 0]], heading))
    return [
        [list(map(tuple, outline)), list(map(tuple, line))] if placed else []
        for outline, line, placed in zip(outlines, headings, has_ground(objects.box_3d).tolist(), strict=True)
    ]


def range_rings(outlines: list[Outline]) -> list[Outline]:
    """Arcs around the camera, every 10 m and only as far as `outlines` spread, so that they set no scale."""
    points = [point for outline in outlines for stroke in outline.strokes for point in stroke]
    if not points:
        return []
    distances = [math.hypot(*point) for point in points]
    bearings = [min(max(math.atan2(x, -y), -_HALF_VIEW), _HALF_VIEW) for x, y in points]
    angles = torch.linspace(min(bearings) - 0.05, max(bearings) + 0.05, 20, device="cpu").tolist()
    return [
        Outline("context", [[(radius * math.sin(a), -radius * math.cos(a)) for a in angles]], f"{radius} m")
        for radius in range(10, 101, 10)
        if min(distances) - 5 <= radius <= max(distances) + 5
    ]
