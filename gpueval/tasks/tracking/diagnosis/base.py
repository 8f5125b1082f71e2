"""What the analyses of all tracking benchmarks share."""

import contextlib
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpueval.datasets.images import read_image_shape
from gpueval.datasets.tracking.videos import Video
from gpueval.errors import GpuevalError, OptionError
from gpueval.report.analysis import Analysis, Finds
from gpueval.report.content import Cell, Chart, Outline, Picture, Plot, Section, Series, Sheet, Strokes, named
from gpueval.structures.evidence import Columns
from gpueval.structures.scores import Array, Floats, Scores, ratio
from gpueval.structures.tracks import BOX, FAILED, SKIPPED, STARTED, Targets, Tracks, VideoTruth
from gpueval.tasks.bias import bias_section
from gpueval.tasks.tracking.diagnosis.anchors import anchor_sections
from gpueval.tasks.tracking.diagnosis.times import frame_time_sections
from gpueval.tasks.tracking.evidence import of_sequences, whole_tables
from gpueval.tasks.tracking.protocols.vot import polygons, start_boxes

Rows = NDArray[np.int64]
Mask = NDArray[np.bool_]

RECOVERED, SOON = 0.5, 5  # the IoU that counts as back on the target, and frames

_WORST = 6
_MARKERS = {SKIPPED: "skipped after a failure", STARTED: "a start", FAILED: "a failure"}
_NO_SCORES = (
    "A tracker gives one region for each frame, and has no score threshold. "
    "vot2018-lt has its best confidence in details['confidence_threshold'], and each frame's in to_pandas('frame')."
)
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

    @abstractmethod
    def rescore(self, truth: VideoTruth, tracks: Tracks, rows: Tensor) -> Scores:
        """Of some of the sequences. `rows` is a mask of their tracks among all."""

    def more_columns(self) -> dict[str, Array]:
        """What else the benchmark knows of each row."""
        return {}

    def subset(self, units: Tensor) -> tuple[Scores, int]:
        truth, tracks, rows = of_sequences(self.evidence, units)
        return self.rescore(truth, tracks, rows), len(truth.rows)

    def at(self, score: float | None) -> Sheet:
        raise OptionError(_NO_SCORES)

    def listings(self) -> Mapping[str, Callable[[float], dict[str, Array]]]:
        return {"frame": self._frame_rows}

    def film(self, name: object, score: float | None) -> list[Picture] | None:
        if isinstance(name, tuple | list):
            return None
        (number,), rows = self.locate([name]), self.rows
        own = np.flatnonzero(rows["sequence"] == number)
        longest = own[rows["run"][own] == np.bincount(rows["run"][own]).argmax()]
        return self._pictures(longest[rows["frame"][longest].argsort()], score)

    def show(self, frame: object, score: float | None) -> list[Picture]:
        name, *rest = cast(Sequence[Any], frame) or [None]
        rows, own = self.rows, self.rows["sequence"] == self.locate([name])[0]
        if len(rest) != 1 or not np.isscalar(rest[0]) or not (there := own & (rows["local frame"] == rest[0])).any():
            raise OptionError(f"Name a frame as ({name!r}, number), from 1 to {rows['local frame'][own].max()}.")
        return self._pictures(np.flatnonzero(there)[:1], score)

    def finds(self) -> Finds:
        sequences = {"sequence": named(self.sequences, np.arange(self.unit_count))}
        found, held = self._frame_overlap >= RECOVERED, f"IoU {RECOVERED} or more"
        # A restart is on the target, though no overlap is judged there.
        starts = self.rows["frame"][self.rows["kind"] == STARTED]
        found[starts] |= np.isnan(self._frame_overlap[starts])
        return Finds(found, "frames", self.owners, sequences, condition=held)

    def side_by_side(self, other: Analysis, group: int) -> tuple[Picture, Picture]:
        both = self, cast(TrackingAnalysis, other)
        ours, theirs = (np.nan_to_num(own._frame_overlap) for own in both)
        frame = np.where(self.owners == group, ours - theirs, -np.inf).argmax()
        first, second = (own._pictures(np.flatnonzero(own.rows["frame"] == frame)[:1])[0] for own in both)
        return first, second

    @cached_property
    def _frame_overlap(self) -> Floats:
        """The mean over the runs."""
        judged = ~np.isnan(self.overlap)
        frames, count = self.rows["frame"][judged], len(self.owners)
        return ratio(np.bincount(frames, self.overlap[judged], count), np.bincount(frames, minlength=count))

    def _frame_rows(self, score: float) -> dict[str, Array]:
        if score > -np.inf:
            raise OptionError(_NO_SCORES)
        rows, (found, truth) = self.rows, self._shapes
        place = {"sequence": named(self.sequences, rows["sequence"]), "run": rows["local run"]}
        columns = place | {"frame": rows["local frame"], "iou": self.overlap, **self.more_columns()}
        sides = {"": np.where((rows["kind"] >= BOX)[:, None], found, np.nan), "true ": truth[rows["frame"]]}
        for side, shapes in sides.items():
            low, high = shapes.reshape(-1, 4, 2).min(1), shapes.reshape(-1, 4, 2).max(1)
            columns |= {side + name: own for name, own in zip("xywh", (*low.T, *(high - low).T), strict=True)}
        return columns

    @cached_property
    def _shapes(self) -> tuple[Floats, Floats]:
        """Each row's polygon, and each frame's."""
        return polygons(self.tracks).double().cpu().numpy(), polygons(self.targets).double().cpu().numpy()

    def conditions(self, labelled: dict[str, Mask]) -> dict[str, Mask]:
        """By row: the frames' labels, and what their ground truth shows."""
        truth, owners, sizes = self._shapes[1], self.owners, self._sizes()
        centre, size = _upright(truth)
        frames, starts = np.arange(len(owners)), np.searchsorted(owners, owners)
        previous, earlier = (np.maximum(frames - steps, starts) for steps in (1, _AREA_FRAMES))
        area, vertices = size.prod(1), truth.reshape(-1, 4, 2)
        with np.errstate(all="ignore"):
            present = area > 0
            moved = np.hypot(*(centre - centre[previous]).T) > _JUMP * np.sqrt(area)
            resized = np.abs(np.log(area / area[earlier])) > np.log(_AREA_CHANGE)
        # Labels are often cut off at the image's edge, and may count pixels from 0 or from 1.
        outside = ~present | ((vertices.min(1) <= 1) | (vertices.max(1) >= sizes[owners] - 1)).any(1)
        measured = {
            "sudden move": moved & present & present[previous],
            "sudden change of size": resized & present & present[earlier],
            "leaving the view" + " at the left or top" * bool(np.isinf(sizes).all()): outside | outside[previous],
        }
        return {name: mask[self.rows["frame"]] for name, mask in (labelled | measured).items()}

    def _sizes(self) -> Array:
        """Each sequence's width and height, or infinity where neither its labels nor an image give them."""
        if "sizes" in self.evidence.truth:
            return self.evidence.truth["sizes"]["sizes"].numpy()
        sizes = np.full((self.unit_count, 2), np.inf)
        for number, name in enumerate(self.sequences):
            if images := self._images(name):
                with contextlib.suppress(GpuevalError):
                    sizes[number] = read_image_shape(images[0])[::-1]
        return sizes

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
            f" They gather under {name}: {count:,} of them, in {share:.1%} of the frames."
            for name, count, share in counts
            if count and count >= _NOTABLE_RATIO * total * share
        )
        return next(notable, ""), sheet

    def fit_sections(self) -> list[Section]:
        held = np.flatnonzero((self.overlap > 0) & ~self.rows["first"])
        if not len(held):
            return [Section("Place and size", ["No box after a run's first overlaps its target."])]
        centre, size = _upright(self._shapes[0][held])
        true_centre, true_size = _upright(self._shapes[1][self.rows["frame"][held]])
        with np.errstate(all="ignore"):
            errors = np.concatenate([(centre - true_centre) / true_size, size / true_size - 1], 1)
        errors = errors[np.isfinite(errors).all(1)]
        return [bias_section("Place and size, while on the target", errors)] if len(errors) else []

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
        rows, charts, pictures = self.rows, [], []
        for number in worst:
            name, own_events = self.sequences[number], events[rows["sequence"][events] == number]
            runs = rows["run"][own_events] if len(own_events) else rows["run"][rows["sequence"] == number][:1]
            run = np.bincount(runs).argmax()
            own, marked = np.flatnonzero(rows["run"] == run), own_events[rows["run"][own_events] == run]
            series = Series("", rows["local frame"][own], self.overlap[own])
            charts.append(Chart(f"{name}, {summaries[number]}", [series], marks=rows["local frame"][marked].tolist()))
            lowest = own[np.argmin(np.nan_to_num(self.overlap[own], nan=2))]
            pictures += self._pictures(marked[:1] if len(marked) else np.array([lowest]))
        names = ", ".join(f"{self.sequences[number]} ({summaries[number]})" for number in worst[:3])
        findings = [f"The worst sequences are {names}."] * (len(worst) > 1)
        plot = Plot(f"Overlap over time, with {self.events_name} dotted", "frame", "IoU", charts, y_range=(0, 1))
        return Section("Worst sequences", findings, plots=[plot], pictures=pictures)

    @cached_property
    def _videos(self) -> dict[str, Video]:
        with contextlib.suppress(GpuevalError):  # the data set may be gone
            return {video.name: video for video in self.read_videos(self.sequences)}
        return {}

    def _images(self, name: str) -> Sequence[Path]:
        with contextlib.suppress(GpuevalError):  # or hold no images
            return self._videos[name].frames() if name in self._videos else []
        return []

    def _pictures(self, rows: Rows, score: float | None = None) -> list[Picture]:
        """Of rows of one sequence."""
        if score is not None:
            raise OptionError(_NO_SCORES)
        images = self._images(self.sequences[self.rows["sequence"][rows[0]]])
        return [self._picture(row, images) for row in rows.tolist()]

    def _picture(self, row: int, images: Sequence[Path]) -> Picture:
        (found, truth), rows = self._shapes, self.rows
        frame = int(rows["local frame"][row])
        outlines = [Outline("truth", _strokes(truth[rows["frame"][row]]))]
        caption = f"{self.sequences[rows['sequence'][row]]}, frame {frame:,}"
        if rows["kind"][row] >= BOX:
            outlines.append(Outline("prediction", _strokes(found[row])))
            caption += "" if np.isnan(self.overlap[row]) else f": IoU {self.overlap[row]:.2f}"
        else:
            caption += f": {_MARKERS[rows['kind'][row]]}"
        if rows["kind"][row] == FAILED and not rows["first"][row]:  # its row keeps no region
            outlines.append(Outline("prediction", _strokes(found[row - 1])))
            caption += ", with the tracker's region of the frame before"
        return Picture(caption, str(images[frame - 1]) if frame <= len(images) else None, outlines)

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
