"""`compare`: is one result really better than another?"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from gpueval.default_device import shielded
from gpueval.engine.devices import scoring_device
from gpueval.errors import DataError, OptionError, counted, listing, require_choice, require_count
from gpueval.files import PathLike, write_file
from gpueval.ops.backend import LARGE_SCORING_ROWS
from gpueval.report import sheets
from gpueval.report.analysis import Analysis
from gpueval.report.content import Cell, Sheet
from gpueval.report.html import render
from gpueval.report.result import Result, by_name, load_result
from gpueval.report.sheets import records

_CONFIDENCE = 0.95
_REPLICATES_AT_ONCE = 250
_LEAST_UNITS = 5  # with fewer, one model wins on all of them by chance too often
_FORMATS = {".md": sheets.as_markdown, ".csv": sheets.as_csv, ".tex": sheets.as_latex}


@dataclass(frozen=True, repr=False)
class Comparison:
    """Prints its findings and tables. The first table is "ranking"; others are by "class", "sequence" and so on."""

    findings: list[str]
    _sheets: list[Sheet]

    @property
    def tables(self) -> dict[str, list[dict[str, Cell]]]:
        return {sheet.title: records(sheet) for sheet in self._sheets}

    def to_markdown(self, table: str = "ranking") -> str:
        return sheets.as_markdown(self._sheet(table))

    def to_csv(self, table: str = "ranking") -> str:
        return sheets.as_csv(self._sheet(table))

    def to_latex(self, table: str = "ranking") -> str:
        return sheets.as_latex(self._sheet(table))

    def save(self, folder: PathLike) -> None:
        """Write each table as `<table>.md`, `.csv` and `.tex`."""
        for sheet in self._sheets:
            for suffix, spell in _FORMATS.items():
                mark = "\ufeff" if suffix == ".csv" else ""  # without it Excel misreads UTF-8
                write_file(Path(folder).expanduser() / f"{sheet.title}{suffix}", mark + spell(sheet))

    def _sheet(self, title: str) -> Sheet:
        require_choice("table", title, self.tables)
        return next(sheet for sheet in self._sheets if sheet.title == title)

    def __repr__(self) -> str:
        ranking, *others = (sheets.as_text(sheets.spelled(sheet)) for sheet in self._sheets)
        return "\n\n".join([*others, ranking, "\n".join(self.findings)])

    def _repr_html_(self) -> str:
        return render("notebook", findings=self.findings, sheets=self._sheets)


@shielded()
def compare(
    *results: Result | PathLike,
    names: Sequence[str] | None = None,
    replicates: int = 1000,
    seed: int = 0,
    device: torch.device | str | int | None = None,
) -> Comparison:
    """Rank results, or saved ones, by the headline metric, with a 95 % interval for each one's gap to the best.

    The interval is a paired bootstrap: every result is rescored on the same `replicates` seeded draws of
    frames or sequences. It covers the luck of the test set, not that of training.
    """
    if len(results) < 2:
        raise OptionError("compare needs two results or more, as separate arguments.")
    require_count("replicates", replicates, least=1)
    require_count("seed", seed, least=0)
    named = by_name([load_result(r) if isinstance(r, str | os.PathLike) else r for r in results], names)
    _require_same_task(named)
    metric = next(iter(next(iter(named.values())).metrics))
    values = {name: result.metrics[metric] for name, result in named.items()}
    order = sorted(named, key=lambda name: -np.nan_to_num(values[name], nan=-np.inf))
    device = scoring_device(device, LARGE_SCORING_ROWS)[0]
    analyses = {name: named[name]._analysis(device) for name in order}
    best, unit, units = order[0], analyses[order[0]].unit, analyses[order[0]].unit_count
    samples = bootstrap(list(analyses.values()), replicates, seed)

    rows, findings = [(best, values[best], 0.0, 0.0, 0.0)], []
    for name, gaps in zip(order[1:], samples[1:] - samples[0], strict=True):
        defined = gaps[~np.isnan(gaps)]
        tails = [(1 - _CONFIDENCE) / 2, (1 + _CONFIDENCE) / 2]
        low, high = np.quantile(defined, tails).tolist() if len(defined) else (np.nan, np.nan)
        rows.append((name, values[name], values[name] - values[best], low, high))
        verdict = f"{best} is better than {name}" if high < 0 else f"{best} and {name} cannot be told apart"
        if units < _LEAST_UNITS:
            verdict = f"There are too few {unit} to tell {best} and {name} apart"
        gap = abs(values[name] - values[best])
        by = f"the gap in {metric} is {gap:.4f}"
        findings.append(f"{name} has no {metric}." if np.isnan(gap) else f"{verdict}: {by}.")
        if len(defined) < replicates:
            findings.append(f"{metric} is undefined in {replicates - len(defined):,} draws, which were left out.")
    findings.append(f"The 95 % intervals come from {replicates:,} paired draws of {counted(units, unit)}.")
    ranking = Sheet("ranking", ["result", metric, "difference", "95 % low", "95 % high"], rows)
    return Comparison(findings, [ranking, *_differences(analyses)])


def bootstrap(analyses: Sequence[Analysis], replicates: int, seed: int) -> NDArray[np.float64]:
    """[results, replicates]. The draws are made on the host, so that a seed means the same on every device."""
    random, units, device = np.random.default_rng(seed), analyses[0].unit_count, analyses[0].device
    parts = []
    for done in range(0, replicates, _REPLICATES_AT_ONCE):
        drawn = torch.from_numpy(random.integers(units, size=(min(_REPLICATES_AT_ONCE, replicates - done), units)))
        drawn = drawn.to(device)
        copies = torch.zeros_like(drawn).scatter_add_(1, drawn, torch.ones_like(drawn))
        parts.append(torch.stack([analysis.resample(copies) for analysis in analyses]))
    return torch.cat(parts, 1).cpu().numpy()


def _require_same_task(named: dict[str, Result]) -> None:
    (first, one), *others = named.items()
    for name, other in others:
        ours, theirs = one._require_evidence(), other._require_evidence()
        if one.benchmark != other.benchmark:
            raise DataError(f"{first} is on {one.benchmark} and {name} on {other.benchmark}, which cannot be compared.")
        if one.frames != other.frames or ours.truth_digest() != theirs.truth_digest():
            raise DataError(
                f"{first} ({one.split}, {one.frames:,} frames) and {name} ({other.split}, {other.frames:,} frames) "
                "were scored against different ground truth. Score both with the same root, split and limit."
            )
        if differing := [k for k in ours.settings | theirs.settings if ours.settings.get(k) != theirs.settings.get(k)]:
            raise DataError(f"{first} and {name} were scored with different settings: {listing(differing)}.")


def _differences(analyses: dict[str, Analysis]) -> list[Sheet]:
    """Each breakdown's first metric for the best result, and every other result's difference from it."""
    best, *others = analyses
    own = {name: {sheet.title: sheet for sheet in analysis.breakdowns()} for name, analysis in analyses.items()}
    tables = []
    for title, sheet in own[best].items():
        theirs = [{row[0]: row[1] for row in own[name][title].rows} if title in own[name] else {} for name in others]
        rows: list[list[Cell]] = [
            [key, value, *(float(other.get(key, np.nan)) - float(value) for other in theirs)]
            for key, value, *_ in sheet.rows
        ]
        columns = [sheet.columns[0], f"{best} {sheet.columns[1]}", *(f"{name} difference" for name in others)]
        tables.append(Sheet(title, columns, rows))
    return tables
