"""What `evaluate` and `score` return, and its files."""

import hashlib
import pkgutil
import warnings
from collections.abc import Sequence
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
    REPORT_FACTS,
    RESULT,
    forget_saved,
    locked,
    require_no_less,
    require_own,
    set_aside,
)
from gpueval.errors import DataError, GpuevalWarning, OptionError, counted, require_choice
from gpueval.files import PathLike, staged, write_file
from gpueval.report import ANALYSES, sheets
from gpueval.report.analysis import Analysis, time_section
from gpueval.report.content import Section
from gpueval.report.diagnosis import Diagnosis
from gpueval.report.format import VERSION, SavedLayout, SavedResult, pack, read_evidence, read_result, to_json
from gpueval.report.html import render
from gpueval.report.tables import Page
from gpueval.structures.evidence import Evidence
from gpueval.structures.scores import Curve, Layout

if TYPE_CHECKING:
    from gpueval.report.figures import Figures

# The fields that have the same name and value in memory and in the file.
_PLAIN_FIELDS = "benchmark warnings timings split convention frames comparable details device backend versions name"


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

        named = by_name([self, *others], names)
        if foreign := [result.benchmark for result in others if result.benchmark != self.benchmark]:
            raise DataError(f"Results on {self.benchmark} and on {foreign[0]} cannot share a plot.")
        plots = {name: result._analysis().plots() for name, result in named.items()}
        return draw_all(overlay(plots) if others or names else plots[self.name])

    @shielded()
    def to_pandas(self, by: str | None = None) -> Any:
        """The metrics by "class", "sequence" or whatever else the benchmark has; by default the first of those."""
        tables = {sheet.title: sheet for sheet in self._analysis().breakdowns()}
        by = next(iter(tables)) if by is None else by
        require_choice("table", by, tables)
        return sheets.as_pandas(tables[by])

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
        has_its_files = self._source and self._source.is_relative_to(folder.resolve())
        notes = [] if has_its_files else set_aside(folder, self.metrics)
        archive = None if self._evidence is None else pack(self._evidence)
        with staged(folder) as scratch:
            write_file(scratch / RESULT, self._encode(hashlib.sha256(archive).hexdigest() if archive else None))
            if archive:
                write_file(scratch / EVIDENCE, archive)
            forget_saved(folder)
        if archive:  # last, so that the numbers are safe before anything is drawn
            self._write_report(folder)
        return notes

    def _encode(self, evidence_digest: str | None = None) -> bytes:
        layouts = [SavedLayout(own.corner, own.columns, own.rows, own.decimals, own.percent) for own in self._layouts]
        content = {name: getattr(self, name) for name in (*_PLAIN_FIELDS.split(), "metrics", "curves")}
        return to_json(SavedResult(VERSION, **content, layouts=layouts, steps=self._steps, evidence=evidence_digest))

    def _write_report(self, folder: Path) -> None:
        """One HTML file that needs nothing else, and the same facts as JSON."""
        analysis, page = self._analysis(), self._page()
        first, *others = analysis.plots()
        overview = Section("Plots", plots=[first, *(plot for plot in others if len(plot.charts) == 1)])
        detail = Section("In detail", [], analysis.breakdowns(), [plot for plot in others if len(plot.charts) > 1])
        sections, (metric, value) = [overview, *self._diagnosis(analysis), detail], next(iter(self.metrics.items()))
        title = f"{self.name}: {metric} {value:.4f}"
        write_file(folder / REPORT, render("report", title=title, page=page, sections=sections))
        facts = [vars(own) | {"sheets": {one.title: sheets.records(one) for one in own.sheets}} for own in sections]
        summary = {"name": self.name, "title": page.title, "metrics": page.metrics, "notes": page.footer}
        write_file(folder / REPORT_FACTS, to_json(summary | {"sections": facts}))

    def _diagnosis(self, analysis: Analysis) -> list[Section]:
        sections = analysis.diagnose()
        if analysis.evidence.facts.get("exif"):
            sections = [replace(own, pictures=[replace(one, exif=True) for one in own.pictures]) for own in sections]
        return sections + ([time_section(self.timings, self._steps)] if self._steps else [])

    def _analysis(self, device: torch.device | str = "cpu") -> Analysis:
        kind: type[Analysis] = pkgutil.resolve_name(ANALYSES[(evidence := self._require_evidence()).family])
        return kind(evidence, self.metrics, self.curves, torch.device(device))

    def _require_evidence(self) -> Evidence:
        if self._evidence is None:
            raise DataError(
                f"The result {self.name!r} has only its numbers. Plots, diagnosis and comparison need a split with "
                f"labels, and for a loaded result the {EVIDENCE} that save= (--save) wrote beside its {RESULT}."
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
        if not self.comparable:
            footer.append("Not comparable with published numbers.")
        return Page(title, self._layouts, self.metrics, footer + [f"Warning: {text}" for text in self.warnings])


def by_name(results: Sequence[Result], names: Sequence[str] | None) -> dict[str, Result]:
    """Under the given names or their own, numbered where those repeat."""
    for result in results:
        if not isinstance(result, Result):
            raise OptionError(f"Expected results as separate arguments, not a {type(result).__name__}.")
    if names is not None and (isinstance(names, str) or len(names) != len(results)):
        raise OptionError(f"names must be a list with one name for each of the {len(results)} results.")
    named: dict[str, Result] = {}
    for name, result in zip(names or [result.name for result in results], results, strict=True):
        spellings = (f"{name} ({count})" if count > 1 else str(name) for count in range(1, len(results) + 1))
        named[next(spelling for spelling in spellings if spelling not in named)] = result
    return named


@shielded()
def load_result(path: PathLike) -> Result:
    """Read a saved result, from its file or from the folder that holds `result.json`."""
    path = Path(path).expanduser()
    saved = read_result(path := path / RESULT if path.is_dir() else path)
    return Result(
        **{name: getattr(saved, name) for name in _PLAIN_FIELDS.split()},
        metrics={name: np.nan if value is None else value for name, value in saved.metrics.items()},
        curves={name: {axis: np.array(own[axis], np.float64) for axis in own} for name, own in saved.curves.items()},
        _layouts=[Layout(own.corner, own.columns, own.rows, own.decimals, own.percent) for own in saved.layouts],
        _steps=saved.steps,
        _evidence=read_evidence(path.with_name(EVIDENCE), saved.evidence),
    )
