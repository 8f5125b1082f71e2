"""What `evaluate` and `score` return, and its files."""

import numbers
import os
import pkgutil
import time
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from gpueval.default_device import shielded
from gpueval.engine.saving import (
    EVIDENCE,
    PATIENCE_SECONDS,
    REPORT,
    RESULT,
    forget_saved,
    holds_result,
    locked,
    require_no_less,
    require_own,
    set_aside,
)
from gpueval.errors import DataError, GpuevalWarning, OptionError, counted, listing, require_choice
from gpueval.files import PathLike, staged, write_file
from gpueval.report import ANALYSES, sheets
from gpueval.report.analysis import Analysis, time_section
from gpueval.report.content import Section
from gpueval.report.diagnosis import Diagnosis
from gpueval.report.format import (
    STANDS_ALONE,
    VERSION,
    SavedLayout,
    SavedResult,
    read_archive,
    read_result,
    to_json,
    write_archive,
)
from gpueval.report.html import render
from gpueval.report.paper import PaperTable
from gpueval.report.tables import Page
from gpueval.report.writing import write_report
from gpueval.structures.evidence import Evidence
from gpueval.structures.scores import Curve, Layout

if TYPE_CHECKING:
    from PIL.Image import Image

    from gpueval.report.figures import Figures

# The fields that have the same name and value in memory and in the file.
_PLAIN_FIELDS = "benchmark warnings timings split convention frames comparable details device backend versions name"
_SUBSET, _OF_THE_WHOLE = "This is a subset: ", "Before the subset was taken: "


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result:
    """A benchmark's numbers, and how they were made. It prints as a table."""

    benchmark: str
    metrics: dict[str, float]  # fractions, NaN where undefined; the headline metric comes first
    curves: dict[str, Curve]  # such as curves["PR/cat"]["recall"]
    warnings: list[str]
    timings: dict[str, float]  # seconds in each stage, on the slowest rank
    split: str
    convention: str
    frames: int
    comparable: bool  # with published numbers: the whole official split, at the official settings
    details: dict[str, Any]  # the benchmark's other settings and counts
    device: str
    backend: str
    versions: dict[str, str]
    name: str = "model"  # in legends and comparisons
    _layouts: list[Layout] = field(default_factory=list)
    _steps: dict[str, dict[str, float]] = field(default_factory=dict)  # each stage's count, mean, p95 and max
    _evidence: Evidence | None = None
    _source: Path | None = None  # where the predictions lie as files

    @shielded()
    def plot(self, *others: "Result", names: Sequence[str] | None = None) -> "Figures":
        """The benchmark's usual plots as matplotlib figures by title, with any other results on the same axes."""
        from gpueval.report.figures import draw_all, overlay

        named = self._with(others, names, "plot")
        plots = {name: result._analysis().plots() for name, result in named.items()}
        return draw_all(overlay(plots) if others or names is not None else plots[self.name])

    @shielded()
    def to_pandas(self, by: str | None = None, *, score: float | None = None) -> Any:
        """A DataFrame of metrics, or of what became of each prediction.

        Args:
            by: "class", "sequence" or whatever else the benchmark has metrics by; by default the first of those.
                "detection", "object" and "frame" give a row for each, with its outcome or its counts.
            score: for those rows, count only the predictions from this score up.
        """
        import pandas

        analysis, score = self._analysis(), _threshold(score)
        listings = analysis.listings()
        if isinstance(by, str) and by in listings:
            return pandas.DataFrame(listings[by](-np.inf if score is None else score)).infer_objects()
        tables = {sheet.title: sheet for sheet in analysis.breakdowns()}
        by = next(iter(tables)) if by is None else by
        require_choice("table", by, [*tables, *listings])
        if score is not None:
            raise OptionError(f"The metrics by {by} cover every score. For one threshold, call at(score={score}).")
        return sheets.as_pandas(tables[by])

    @shielded()
    def at(self, score: float | None = None) -> Any:
        """A DataFrame of precision, recall, f1, tp, fp and fn by class and for "all", at one score threshold.

        Args:
            score: predictions count from this score up. By default it is the one with the best F1 over all classes.
                The column "score" has it.
        """
        return sheets.as_pandas(self._analysis().at(_threshold(score)))

    @shielded()
    def subset(self, ids: Iterable[object]) -> "Result":
        """The result of some frames alone, or for video of some sequences. It needs neither files nor the model."""
        start, analysis = time.perf_counter(), self._analysis()
        given = ids.tolist() if hasattr(ids, "tolist") else ids
        given = [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
        if not (units := sorted(set(analysis.locate(given)))):
            raise OptionError(f"A subset needs at least one of the {analysis.unit}.")
        if len(units) == analysis.unit_count:
            return self
        scores, frames = analysis.subset(torch.tensor(units))
        seconds = time.perf_counter() - start
        notes = [
            f"{_SUBSET}{len(units):,} of {counted(analysis.unit_count, analysis.unit)}.",
            *map(str, scores.warnings),
        ]
        earlier = (text for text in self.warnings if text not in notes and not text.startswith(_SUBSET))
        notes += [_OF_THE_WHOLE + text.removeprefix(_OF_THE_WHOLE) for text in earlier]
        return replace(
            self,
            metrics=scores.metrics,
            curves=scores.curves,
            warnings=list(filter(None, notes)),
            timings={"scoring": seconds, "total": seconds},
            frames=frames,
            comparable=False,
            details={**self.details, **scores.details, "subset": len(units)},
            device="cpu",
            backend="torch",
            _layouts=scores.layouts,
            _steps={},
            _evidence=scores.evidence,
            _source=None,
        )

    @shielded()
    def show(self, frame: object, save: PathLike | None = None, *, score: float | None = None) -> "Image | Path":
        """Draw a frame with its predictions and its ground truth, or write a video of a sequence.

        Args:
            frame: a frame's id, a sequence's name, or for a tracker `(sequence, number)`, with numbers from 1.
            save: the image or video file to write. A video goes by default to a new file named after its sequence.
            score: predictions are drawn from this score up; by default from the threshold that `at()` finds.

        Returns:
            A PIL image, which a notebook displays, or the video's path.
        """
        from gpueval.report import drawing

        analysis, score = self._analysis(), _threshold(score)
        if save is not None and not isinstance(save, str | os.PathLike):
            raise OptionError(f"save must be a path, not {save!r}. A threshold is score=, and a frame (name, number).")
        path = None if save is None else Path(save).expanduser()
        if (film := analysis.film(frame, score)) is not None:
            return drawing.write_video(film, path or drawing.new_video_path(str(frame)))
        image = drawing.draw(analysis.show(frame, score))
        if path:
            drawing.write_image(image, path)
        return image

    def to_markdown(self, *others: "Result", names: Sequence[str] | None = None) -> str:
        """The table that papers give, with a row for this result and for each other one. The best is in bold."""
        return self._paper(others, names).markdown()

    def to_latex(self, *others: "Result", names: Sequence[str] | None = None) -> str:
        """As `to_markdown`, for LaTeX. It needs no package."""
        return self._paper(others, names).latex()

    @shielded()
    def diagnose(self) -> Diagnosis:
        """Why the number is not higher, and where the time went."""
        return Diagnosis(self._diagnosis(self._analysis()))

    @shielded()
    def save(self, folder: PathLike) -> Path:
        """Write `result.json`, `evidence.npz`, `report.html` and `report.json`, and return the first one's path."""
        with locked(folder := Path(folder).expanduser(), PATIENCE_SECONDS):
            for text in self._save(folder):
                warnings.warn(text, GpuevalWarning, stacklevel=3)
        return folder / RESULT

    def _save(self, folder: Path) -> list[str]:
        """In a folder that is locked. Gives warnings."""
        require_own(folder)
        require_no_less(folder, self.frames, self.details)
        if self._layouts and not self._evidence and (folder / REPORT).exists() and holds_result(folder, self.metrics):
            raise DataError(
                f"{folder} holds this result whole, and {self.name!r} has only its numbers. Save elsewhere."
            )
        has_its_files = self._source and self._source.is_relative_to(folder.resolve())
        notes = [] if has_its_files else set_aside(folder, self.metrics)
        with staged(folder) as scratch:
            has_bulk = self._evidence or self.curves
            digest = write_archive(scratch / EVIDENCE, self._evidence, self.curves) if has_bulk else None
            write_file(scratch / RESULT, self._encode(digest, with_curves=not has_bulk))
            forget_saved(folder)
        if self._evidence:  # last, so that the numbers are safe before anything is drawn
            analysis = self._analysis()
            write_report(folder, self.name, self._page(), analysis, self._diagnosis(analysis))
        return notes

    def _encode(self, digest: str | None = None, with_curves: bool = True) -> bytes:
        """`digest` is that of the archive beside the file."""
        layouts = [SavedLayout(own.corner, own.columns, own.rows, own.decimals, own.percent) for own in self._layouts]
        content = {name: getattr(self, name) for name in (*_PLAIN_FIELDS.split(), "metrics", "curves")}
        version, content = (STANDS_ALONE, content) if with_curves else (VERSION, content | {"curves": {}})
        return to_json(SavedResult(version, **content, layouts=layouts, steps=self._steps, evidence=digest))

    def _with(self, others: Sequence["Result"], names: Sequence[str] | None, what: str) -> dict[str, "Result"]:
        named = by_name([self, *others], names)
        if foreign := [result.benchmark for result in others if result.benchmark != self.benchmark]:
            raise DataError(f"Results on {self.benchmark} and on {foreign[0]} cannot share a {what}.")
        return named

    @shielded()
    def _paper(self, others: Sequence["Result"], names: Sequence[str] | None) -> PaperTable:
        named = self._with(others, names, "table")
        if mismatch := find_mismatch(named):
            warnings.warn(f"The rows cannot be ranked. {mismatch}", GpuevalWarning, stacklevel=4)
        metrics = {name: result.metrics for name, result in named.items()}
        return PaperTable.of(metrics, self._layouts, self._analysis().paper_columns() if self._evidence else {})

    def _diagnosis(self, analysis: Analysis) -> list[Section]:
        return analysis.diagnose() + ([time_section(self.timings, self._steps)] if self._steps else [])

    def _analysis(self, device: torch.device | str = "cpu") -> Analysis:
        kind: type[Analysis] = pkgutil.resolve_name(ANALYSES[(evidence := self._require_evidence()).family])
        return kind(evidence, self.metrics, self.curves, torch.device(device))

    def _require_evidence(self) -> Evidence:
        if self._evidence is None:
            raise DataError(
                f"The result {self.name!r} has only its numbers. Plots, rows, diagnosis and comparison need a split "
                f"with labels, and for a loaded result the {EVIDENCE} that save= (--save) wrote beside its {RESULT}."
            )
        return self._evidence

    def __repr__(self) -> str:
        return str(self._page())

    def _repr_html_(self) -> str:
        return render("notebook", page=self._page())

    def _page(self) -> Page:
        title = f"{self.benchmark} {self.split}, {counted(self.frames, 'frames')}, {self.convention} rules"
        stages = ", ".join(f"{stage} {seconds:.2f}" for stage, seconds in self.timings.items() if stage != "total")
        footer = [f"{self.device}, {self.backend} backend, {self.timings['total']:.2f} s ({stages})"]
        if options := self.details.get("options"):
            footer.append(f"Options: {options}")
        return Page(title, self._layouts, self.metrics, footer, self.comparable, self.warnings)


class _NoCurves(dict[str, Curve]):
    def __missing__(self, name: str) -> Curve:
        raise KeyError(f"{name}: the curves are in the {EVIDENCE} that was saved with this {RESULT}. Keep both.")


def _threshold(score: object) -> float | None:
    value = score.item() if isinstance(score, torch.Tensor) and score.numel() == 1 else score
    if value is not None and (isinstance(value, bool) or not isinstance(value, numbers.Real) or value != value):
        raise OptionError(f"score must be a number, such as 0.5, not {score!r}.")
    return None if value is None else float(value)


def by_name(results: Sequence[Result], names: Sequence[str] | None) -> dict[str, Result]:
    """Under the given names or their own, numbered where those repeat."""
    for result in results:
        if not isinstance(result, Result):
            raise OptionError(f"Expected results as separate arguments, not a {type(result).__name__}.")
    if names is not None and (isinstance(names, str) or len(names) != len(results)):
        raise OptionError(f"names must be a list with one name for each of the {len(results)} results.")
    named: dict[str, Result] = {}
    for name, result in zip([result.name for result in results] if names is None else names, results, strict=True):
        spellings = (f"{name} ({count})" if count > 1 else str(name) for count in range(1, len(results) + 1))
        named[next(spelling for spelling in spellings if spelling not in named)] = result
    return named


def find_mismatch(named: Mapping[str, Result]) -> str:
    """Why the results' numbers are not of one task, if they are not."""
    (first, one), *others = named.items()
    for name, other in others:
        ours, theirs, is_part = one._evidence, other._evidence, "subset" in one.details | other.details
        if one.benchmark != other.benchmark:
            return f"{first} is on {one.benchmark} and {name} on {other.benchmark}, which cannot be compared."
        if one.frames != other.frames or (
            ours and theirs and ours.truth_digest(is_part) != theirs.truth_digest(is_part)
        ):
            return (
                f"{first} ({one.split}, {one.frames:,} frames) and {name} ({other.split}, {other.frames:,} frames) "
                "were scored against different ground truth. Score both with the same root, split and limit."
            )
        settings = (ours.settings, theirs.settings) if ours and theirs else ({}, {})
        if differing := [key for key in settings[0] | settings[1] if settings[0].get(key) != settings[1].get(key)]:
            return f"{first} and {name} were scored with different settings: {listing(differing)}."
    return ""


@shielded()
def load_result(path: PathLike) -> Result:
    """Read a saved result, from its file or from the folder that holds `result.json`."""
    path = Path(path).expanduser()
    saved = read_result(path := path / RESULT if path.is_dir() else path)
    evidence, curves = read_archive(path.with_name(EVIDENCE), saved.evidence)
    curves |= {name: {axis: np.array(own[axis], np.float64) for axis in own} for name, own in saved.curves.items()}
    return Result(
        **{name: getattr(saved, name) for name in _PLAIN_FIELDS.split()},
        metrics={name: np.nan if value is None else value for name, value in saved.metrics.items()},
        curves=curves or (_NoCurves() if saved.evidence else {}),
        _layouts=[Layout(own.corner, own.columns, own.rows, own.decimals, own.percent) for own in saved.layouts],
        _steps=saved.steps,
        _evidence=evidence,
    )
