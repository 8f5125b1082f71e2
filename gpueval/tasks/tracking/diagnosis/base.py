"""What the analyses of all tracking benchmarks share."""

import contextlib
from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gpueval.datasets.tracking.videos import Video
from gpueval.errors import GpuevalError
from gpueval.report.analysis import Analysis
from gpueval.report.content import Cell, Chart, Outline, Picture, Plot, Section, Series, Sheet, Strokes
from gpueval.structures.evidence import Columns
from gpueval.structures.scores import Floats
from gpueval.structures.tracks import BOX, Targets, Tracks
from gpueval.tasks.bias import bias_section
from gpueval.tasks.tracking.diagnosis.anchors import anchor_sections
from gpueval.tasks.tracking.diagnosis.times import frame_time_sections
from gpueval.tasks.tracking.evidence import whole_tables
from gpueval.tasks.tracking.protocols.success import OVERLAPS
from gpueval.tasks.tracking.protocols.vot import polygons, start_boxes

Rows = NDArray[np.int64]
Mask = NDArray[np.bool_]

RECOVERED, SOON = 0.5, 5  # the IoU that counts as back on the target, and frames

_WORST = 6
_NOTABLE_RATIO = 1.5
_JUMP, _AREA_CHANGE, _AREA_FRAMES = 0.5, 4 / 3, 5


class TrackingAnalysis(Analysis):
    """An event is a row at which the tracker lost its target."""

    unit = "sequences"
    events_name: str

    @cached_property
    def _tables(self) -> tuple[Columns, Columns]:
        return whole_tables(self.evidence)

    @cached_property
    def tracks(self) -> Tracks:
        return Tracks(**self._tables[1]).to(self.device)

    @cached_property
    def targets(self) -> Targets:
        return Targets(**self._tables[0]).to(self.device)

    @property
    def owners(self) -> Rows:
        """Each frame's sequence."""
        return self._tables[0]["sequence"].numpy()

    @cached_property
    def rows(self) -> dict[str, Any]:
        """For each row on the host: frame, run, kind, sequence, and its frame's and run's number in that sequence."""
        columns = {name: self._tables[1][name].numpy() for name in ("frame", "run", "kind")}
        sequence = self.owners[columns["frame"]]
        return columns | {
            "sequence": sequence,
            "local frame": columns["frame"] - np.searchsorted(self.owners, sequence) + 1,
            "local run": columns["run"] - columns["run"][np.searchsorted(sequence, sequence)] + 1,
            "first": np.diff(columns["run"], prepend=-1) > 0,
        }

    @property
    @abstractmethod
    def overlap(self) -> Floats:
        """Each row's, NaN where there is none to judge."""

    @abstractmethod
    def read_videos(self, names: Sequence[str]) -> list[Video]: ...

    @cached_property
    def _shapes(self) -> tuple[Floats, Floats]:
        """Each row's polygon, and each frame's."""
        return polygons(self.tracks).double().cpu().numpy(), polygons(self.targets).double().cpu().numpy()

    def conditions(self, labelled: dict[str, Mask], limits: object = np.inf) -> dict[str, Mask]:
        """By row: the frames' labels, and what their ground truth shows. `limits` are each frame's width and height."""
        truth, owners = self._shapes[1], self.owners
        centre, size = _upright(truth)
        frames, starts = np.arange(len(owners)), np.searchsorted(owners, owners)
        previous, earlier = (np.maximum(frames - steps, starts) for steps in (1, _AREA_FRAMES))
        area, vertices = size.prod(1), truth.reshape(-1, 4, 2)
        with np.errstate(all="ignore"):
            present = area > 0
            moved = np.hypot(*(centre - centre[previous]).T) > _JUMP * np.sqrt(area)
            resized = np.abs(np.log(area / area[earlier])) > np.log(_AREA_CHANGE)
        outside = ~present | ((vertices.min(1) < 0) | (vertices.max(1) > limits)).any(1)
        measured = {
            "sudden move": moved & present & present[previous],
            "sudden change of size": resized & present & present[earlier],
            "leaving the view": outside | outside[previous],
        }
        return {name: mask[self.rows["frame"]] for name, mask in (labelled | measured).items()}

    def places(self, events: Rows) -> dict[str, list[Cell]]:
        """The columns that say where some rows are."""
        several = self.rows["local run"].max() > 1
        columns: dict[str, list[Any]] = {"sequence": [self.sequences[n] for n in self.rows["sequence"][events]]}
        columns |= {"run": self.rows["local run"][events].tolist()} if several else {}
        return columns | {"frame": self.rows["local frame"][events].tolist()}

    def event_sheet(self, events: Rows, conditions: dict[str, Mask], more: dict[str, list[Cell]]) -> Sheet:
        columns = self.places(events) | more
        columns["in force"] = [", ".join(name for name, mask in conditions.items() if mask[row]) for row in events]
        return Sheet.of(self.events_name, columns)

    def by_condition(self, events: Rows, conditions: dict[str, Mask]) -> tuple[str, Sheet]:
        """The counts, and a sentence on the condition that has the most events beyond its share."""
        total, frames = len(events), len(self.rows["frame"])
        counts = [(name, int(m[events].sum()), float(m.mean())) for name, m in conditions.items() if m.any()]
        counts.sort(key=lambda entry: total * entry[2] - entry[1])
        rows = [(name, n, share, 100 * n / (share * frames)) for name, n, share in counts]
        columns = ["condition", self.events_name, "share of frames", "per 100 frames"]
        sheet = Sheet(f"{self.events_name} by condition", columns, rows)
        notable = (
            f"They gather under {name}: {count:,} of them, in {share:.1%} of the frames."
            for name, count, share in counts
            if count and count >= _NOTABLE_RATIO * total * share
        )
        return next(notable, "No condition has much more than its share."), sheet

    def fit_sections(self, success: Floats | None = None) -> list[Section]:
        """How well the boxes fit, given the share of frames above each of the 21 overlap thresholds."""
        if success is None:
            judged = self.overlap[~np.isnan(self.overlap)]
            success = np.array([(judged > threshold).sum() for threshold in OVERLAPS]) / max(len(judged), 1)
        held = np.flatnonzero((self.overlap > 0) & ~self.rows["first"])
        if not len(held):
            return [Section("Success curve", ["No box after a run's first overlaps its target."])]
        step = int(np.argmin(np.diff(success)))
        steepest = (
            f"The success curve falls most steeply between IoU {step * 0.05:.2f} and {(step + 1) * 0.05:.2f}, "
            f"where {success[step] - success[step + 1]:.1%} of the frames lie."
        )
        centre, size = _upright(self._shapes[0][held])
        true_centre, true_size = _upright(self._shapes[1][self.rows["frame"][held]])
        with np.errstate(all="ignore"):
            errors = np.concatenate([(centre - true_centre) / true_size, size / true_size - 1], 1)
        errors = errors[np.isfinite(errors).all(1)]
        bias = [bias_section("Place and size, while on the target", errors)] if len(errors) else []
        return [Section("Success curve", [steepest]), *bias]

    def run_sections(self) -> list[Section]:
        """What is known only of a tracker that gpueval ran."""
        sections, rows = [], self.rows
        if grid := self.evidence.facts.get("anchors"):
            centre, size = _upright(self._shapes[1])
            sections += anchor_sections(grid, centre, size, self.owners, rows["frame"], self.overlap)
        if stages := self.evidence.predicted.get("stages"):
            seconds = {name: column.double().numpy() for name, column in stages.items()}
            sections += frame_time_sections(seconds, rows, self.places)
        return sections

    def worst_section(self, badness: Sequence[Any], summaries: Sequence[str], events: Rows) -> Section:
        """Shows the run of each bad sequence that has the most events."""
        worst = sorted(range(self.unit_count), key=lambda number: badness[number], reverse=True)[:_WORST]
        images, rows, charts, pictures = self._images([self.sequences[n] for n in worst]), self.rows, [], []
        for number in worst:
            name, own_events = self.sequences[number], events[rows["sequence"][events] == number]
            runs = rows["run"][own_events] if len(own_events) else rows["run"][rows["sequence"] == number][:1]
            run = np.bincount(runs).argmax()
            own, marked = np.flatnonzero(rows["run"] == run), own_events[rows["run"][own_events] == run]
            series = Series("", rows["local frame"][own], self.overlap[own])
            charts.append(Chart(f"{name}, {summaries[number]}", [series], marks=rows["local frame"][marked].tolist()))
            lowest = own[np.argmin(np.nan_to_num(self.overlap[own], nan=2))]
            pictures.append(self._picture(int(marked[0] if len(marked) else lowest), images.get(name)))
        named = ", ".join(f"{self.sequences[number]} ({summaries[number]})" for number in worst[:3])
        finding = f"The worst sequences are {named}." if len(worst) > 1 else f"The only sequence is {named}."
        plot = Plot(f"Overlap over time, with {self.events_name} dotted", "frame", "IoU", charts, y_range=(0, 1))
        return Section("Worst sequences", [finding], plots=[plot], pictures=pictures)

    def _images(self, names: list[str]) -> dict[str, list[str]]:
        images = {}
        with contextlib.suppress(GpuevalError):  # the data set may be gone, or hold no images
            for video in self.read_videos(names):
                with contextlib.suppress(GpuevalError):
                    images[video.name] = list(map(str, video.frames()))
        return images

    def _picture(self, row: int, images: list[str] | None) -> Picture:
        (found, truth), rows = self._shapes, self.rows
        frame = int(rows["local frame"][row])
        outlines = [Outline("truth", _strokes(truth[rows["frame"][row]]))]
        caption = f"{self.sequences[rows['sequence'][row]]}, frame {frame:,}"
        if rows["kind"][row] >= BOX:
            outlines.append(Outline("prediction", _strokes(found[row])))
            caption += f": IoU {self.overlap[row]:.2f}"
        elif not rows["first"][row]:  # a failure's row keeps no region
            outlines.append(Outline("prediction", _strokes(found[row - 1])))
            caption += ": a failure, with the tracker's region of the frame before"
        return Picture(caption, images[frame - 1] if images and frame <= len(images) else None, outlines)

    def on_device(self, values: object) -> torch.Tensor:
        return torch.tensor(np.asarray(values), dtype=torch.float64, device=self.device)


def _upright(shapes: Floats) -> tuple[Floats, Floats]:
    """The centres and sizes of upright boxes with the polygons' areas."""
    with np.errstate(all="ignore"):
        boxes = start_boxes(shapes)
        return boxes[:, :2] + (boxes[:, 2:] - 1) / 2, boxes[:, 2:] - 1


def _strokes(polygon: Floats) -> Strokes:
    points = [(x, y) for x, y in polygon.reshape(4, 2).tolist()]
    return [[*points, points[0]]] if np.isfinite(polygon).all() else []
