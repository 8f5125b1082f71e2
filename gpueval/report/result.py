"""What `evaluate` and `score` return, and its files."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

from gpueval.errors import DataError, OptionError, counted, require_choice
from gpueval.files import PathLike, naming_failures, read_bytes, read_lines, staged, write_file
from gpueval.report import sheets, storage
from gpueval.report.analysis import Analysis, analyse
from gpueval.report.content import Section
from gpueval.report.diagnosis import Diagnosis
from gpueval.report.document import REPORT, REPORT_FACTS, write_report
from gpueval.report.tables import Page, as_html, as_text
from gpueval.report.timing import time_section
from gpueval.structures.evidence import Evidence
from gpueval.structures.scores import Curve, Layout

_FORMAT_VERSION = 1
_FILE_NAME, _EVIDENCE_NAME = "result.json", "evidence.npz"
# What `save` writes, each with something by which it is told from a user's own file of that name.
_MARKS = {
    _FILE_NAME: b'"format_version"',
    _EVIDENCE_NAME: b"about.npy",
    REPORT: b"gpueval",
    REPORT_FACTS: b'"sections"',
}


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

    def plot(self, *others: "Result", names: Sequence[str] | None = None) -> dict[str, Any]:
        """The benchmark's usual plots as matplotlib figures by title, with any other results on the same axes."""
        from gpueval.report.figures import draw_all, overlay

        named = by_name([self, *others], names)
        if foreign := [result.benchmark for result in others if result.benchmark != self.benchmark]:
            raise DataError(f"Results on {self.benchmark} and on {foreign[0]} cannot share a plot.")
        plots = {name: result._analysis().plots() for name, result in named.items()}
        return draw_all(overlay(plots) if others or names else plots[self.name])

    def to_pandas(self, by: str | None = None) -> Any:
        """The metrics by "class", "sequence" or whatever else the benchmark has; by default the first of those."""
        tables = {sheet.title: sheet for sheet in self._analysis().breakdowns()}
        by = next(iter(tables)) if by is None else by
        require_choice("table", by, tables)
        return sheets.as_pandas(tables[by])

    def diagnose(self) -> Diagnosis:
        """Why the number is not higher, and where the time went."""
        return Diagnosis(self._diagnosis(self._analysis()))

    def save(self, folder: PathLike) -> Path:
        """Write `result.json`, `evidence.npz`, `report.html` and `report.json`, and return the first one's path."""
        folder = Path(folder).expanduser()
        require_own_files(folder)
        archive = None if self._evidence is None else storage.pack(self._evidence)
        with staged(folder) as scratch:
            write_file(scratch / _FILE_NAME, encode(self, hashlib.sha256(archive).hexdigest() if archive else None))
            if archive:
                write_file(scratch / _EVIDENCE_NAME, archive)
            forget_saved(folder)
        if archive:  # last, so that the numbers are safe before anything is drawn
            analysis = self._analysis()
            first, *others = analysis.plots()
            overview = Section("Plots", plots=[first, *(plot for plot in others if len(plot.charts) == 1)])
            detail = Section("In detail", [], analysis.breakdowns(), [plot for plot in others if len(plot.charts) > 1])
            write_report(folder, self.name, self._page(), [overview, *self._diagnosis(analysis), detail])
        return folder / _FILE_NAME

    def _diagnosis(self, analysis: Analysis) -> list[Section]:
        return analysis.diagnose() + ([time_section(self.timings, self._steps)] if self._steps else [])

    def _analysis(self, device: torch.device | None = None) -> Analysis:
        return analyse(self._require_evidence(), self.metrics, self.curves, device or torch.device("cpu"))

    def _require_evidence(self) -> Evidence:
        if self._evidence is None:
            raise DataError(
                f"The result {self.name!r} has only its numbers. Plots, diagnosis and comparison need the "
                f"{_EVIDENCE_NAME} that save= (--save) wrote beside its {_FILE_NAME}."
            )
        return self._evidence

    def __repr__(self) -> str:
        return as_text(self._page())

    def _repr_html_(self) -> str:
        return sheets.for_notebook(as_html(self._page()))

    def _page(self) -> Page:
        title = f"{self.benchmark} {self.split}, {counted(self.frames, 'frames')}, {self.convention} rules"
        stages = ", ".join(f"{stage} {seconds:.2f}" for stage, seconds in self.timings.items() if stage != "total")
        footer = [f"{self.device}, {self.backend} backend, {self.timings['total']:.2f} s ({stages})"]
        if options := self.details.get("options"):
            footer.append(f"Options: {options}")
        if not self.comparable:
            footer.append("Not comparable with published numbers.")
        return Page(title, self._layouts, self.metrics, footer + [f"Warning: {text}" for text in self.warnings])


def require_own_files(folder: Path) -> None:
    for name, mark in _MARKS.items():
        with naming_failures("write to", folder):
            foreign = (folder / name).is_file() and mark not in read_bytes(folder / name)
        if foreign:
            raise DataError(f"Saving would replace {folder / name}, which gpueval did not write. Save elsewhere.")


def forget_saved(folder: Path) -> None:
    """Remove an earlier result, which would misdescribe the files about to replace its own."""
    for name in _MARKS:
        (folder / name).unlink(missing_ok=True)


def by_name(results: Sequence[Any], names: Sequence[str] | None) -> dict[str, Result]:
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


def encode(result: Result, evidence_digest: str | None = None) -> bytes:
    content = {field.name.lstrip("_"): getattr(result, field.name) for field in fields(result)}
    content["evidence"] = evidence_digest
    content["curves"] = content.pop("curves")  # last, as the bulk of the file
    return storage.to_json({"format_version": _FORMAT_VERSION} | content)


class _Version(msgspec.Struct):
    format_version: int


class _Stored(msgspec.Struct):
    benchmark: str
    metrics: dict[str, float | None]
    curves: dict[str, dict[str, list[float | None]]]
    warnings: list[str]
    timings: dict[str, float]
    split: str
    convention: str
    frames: int
    comparable: bool
    details: dict[str, Any]
    device: str
    backend: str
    versions: dict[str, str]
    name: str
    layouts: list[Layout]
    steps: dict[str, dict[str, float]]
    evidence: str | None


def load_result(path: PathLike) -> Result:
    """Read a saved result, from its file or from the folder that holds `result.json`."""
    path = Path(path).expanduser()
    path = path / _FILE_NAME if path.is_dir() else path
    text = "\n".join(read_lines(path))
    try:
        version = msgspec.json.decode(text, type=_Version).format_version
        if version != _FORMAT_VERSION:
            raise DataError(f"{path} has format version {version}, not {_FORMAT_VERSION}. Upgrade gpueval to read it.")
        content = msgspec.structs.asdict(msgspec.json.decode(text, type=_Stored))
    except msgspec.DecodeError as error:
        raise DataError(f"{path} is not a whole gpueval result: {error}.") from None
    if "total" not in content["timings"] or not all(_fits(layout, content["metrics"]) for layout in content["layouts"]):
        raise DataError(f"{path} is not a whole gpueval result: its tables name numbers that it lacks.")
    content["metrics"] = {name: np.nan if value is None else value for name, value in content["metrics"].items()}
    content["curves"] = {
        name: {axis: np.array(values, np.float64) for axis, values in curve.items()}
        for name, curve in content["curves"].items()
    }
    evidence = _load_evidence(path.with_name(_EVIDENCE_NAME), content.pop("evidence"))
    return Result(_layouts=content.pop("layouts"), _steps=content.pop("steps"), _evidence=evidence, **content)


def _fits(layout: Layout, metrics: dict[str, Any]) -> bool:
    return 0 <= layout.decimals <= 17 and all(
        len(names) == len(layout.columns) and set(names) <= {None, *metrics} for _, names in layout.rows
    )


def _load_evidence(path: Path, digest: str | None) -> Evidence | None:
    """None unless the archive is the one that was saved with the result. The numbers stand without it."""
    if digest is None or not path.is_file():
        return None
    archive = read_bytes(path)
    return storage.unpack(archive) if hashlib.sha256(archive).hexdigest() == digest else None
