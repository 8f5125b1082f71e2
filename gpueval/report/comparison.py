"""`compare`: is one result really better than another?"""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from gpueval.default_device import shielded
from gpueval.engine.devices import scoring_device
from gpueval.engine.saving import PAGE_MARK, foreign_file
from gpueval.errors import DataError, OptionError, counted, require_choice, require_count
from gpueval.files import PathLike, read_bytes, write_file
from gpueval.ops.backend import LARGE_SCORING_ROWS
from gpueval.report import sheets
from gpueval.report.analysis import Analysis
from gpueval.report.content import Cell, Section, Sheet, falling
from gpueval.report.html import render
from gpueval.report.regressions import regressions
from gpueval.report.result import Result, by_name, find_mismatch, load_result
from gpueval.report.sheets import records

_CONFIDENCE = 0.95
_REPLICATES_AT_ONCE = 250
_MOST_ROWS = 500  # of a table in a page
_LEAST_UNITS = 5  # with fewer, one model wins on all of them by chance too often
_FORMATS = {".md": sheets.as_markdown, ".csv": sheets.as_csv, ".tex": sheets.as_latex}


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare` returns. It prints its findings and tables, and a notebook shows the worst regressions too."""

    findings: list[str]  # whole sentences
    _sections: list[Section]

    @property
    def tables(self) -> dict[str, list[dict[str, Cell]]]:
        """Each table's rows: "ranking", those by "class" or "sequence", "regressions" and "objects"."""
        return {title: records(sheet) for title, sheet in self._sheets.items()}

    def to_markdown(self, table: str = "ranking") -> str:
        """One of the `tables`, as Markdown."""
        return sheets.as_markdown(self._sheet(table))

    def to_csv(self, table: str = "ranking") -> str:
        """One of the `tables`, as CSV with every digit."""
        return sheets.as_csv(self._sheet(table))

    def to_latex(self, table: str = "ranking") -> str:
        """One of the `tables`, as LaTeX."""
        return sheets.as_latex(self._sheet(table))

    def save(self, folder: PathLike) -> None:
        """Write each table as `<table>.md`, `.csv` and `.tex`, and all with the pictures as `comparison.html`."""
        folder = Path(folder).expanduser()
        # A table is always written in all three formats, so a file without the other two is someone else's.
        for paths in ([folder / f"{title}{suffix}" for suffix in _FORMATS] for title in self._sheets):
            if 0 < len(present := [path for path in paths if path.exists()]) < len(paths):
                raise foreign_file(present[0])
        if (page := folder / "comparison.html").is_file() and PAGE_MARK not in read_bytes(page):
            raise foreign_file(page)
        for title, sheet in self._sheets.items():
            for suffix, spell in _FORMATS.items():
                mark = "\ufeff" if suffix == ".csv" else ""  # without it Excel misreads UTF-8
                write_file(folder / f"{title}{suffix}", mark + spell(sheet))
        heading = " against ".join(str(row[0]) for row in self._sheets["ranking"].rows)
        write_file(page, render("comparison", title=heading, sections=self._sections, most=_MOST_ROWS))

    @property
    def _sheets(self) -> dict[str, Sheet]:
        return {sheet.title: sheet for section in self._sections for sheet in section.sheets}

    def _sheet(self, title: str) -> Sheet:
        require_choice("table", title, self._sheets)
        return self._sheets[title]

    def __repr__(self) -> str:
        ranking, changes, differences = (section.sheets for section in self._sections)
        parts = [
            *(sheets.as_short_text(_largest_first(own)) for own in differences),
            *(sheets.as_short_text(own, 5) for own in changes[:1] if own.rows),
        ]
        return "\n\n".join([*parts, sheets.as_text(sheets.spelled(ranking[0])), "\n".join(self.findings)])

    def _repr_html_(self) -> str:
        return render("notebook", sections=self._sections, paired=True, most=_MOST_ROWS)


def _largest_first(sheet: Sheet) -> Sheet:
    """So that cutting a long table of differences keeps those that matter."""
    if len(sheet.rows) <= sheets.LONG_TABLE:
        return sheet
    return replace(sheet, rows=sorted(sheet.rows, key=lambda row: falling(abs(float(row[2])))))


@shielded()
def compare(
    *results: Result | PathLike,
    names: Sequence[str] | None = None,
    replicates: int = 1000,
    seed: int = 0,
    device: torch.device | str | int | None = None,
    progress: bool = True,
) -> Comparison:
    """Rank results, or saved ones, by the headline metric, with a 95 % interval for each one's gap to the best.

    The interval is a paired bootstrap: every result is rescored on the same `replicates` seeded draws of
    frames or sequences. It covers the luck of the test set, not that of training. The regressions are what each
    result loses against the first one given.

    Args:
        results: two or more, or the folders of saved ones.
        names: what to call each; by default its own name.
        replicates: how many draws.
        seed: the same one gives the same draws on every device.
        device: where to rescore; by default a GPU if there is one.
        progress: show a progress bar once the draws have taken a second.
    """
    if len(results) < 2:
        raise OptionError("compare needs two results or more, as separate arguments.")
    require_count("replicates", replicates, least=1)
    require_count("seed", seed, least=0)
    named = by_name([load_result(r) if isinstance(r, str | os.PathLike) else r for r in results], names)
    if mismatch := find_mismatch(named):
        raise DataError(mismatch)
    metric = next(iter(next(iter(named.values())).metrics))
    values = {name: result.metrics[metric] for name, result in named.items()}
    order = sorted(named, key=lambda name: -np.nan_to_num(values[name], nan=-np.inf))
    device = scoring_device(device, LARGE_SCORING_ROWS)[0]
    analyses = {name: named[name]._analysis(device) for name in order}
    best, unit, units = order[0], analyses[order[0]].unit, analyses[order[0]].unit_count
    samples = bootstrap(list(analyses.values()), replicates, seed, progress)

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
    changes = regressions({name: analyses[name] for name in named})
    sections = [Section("Ranking", findings, [ranking]), changes, Section("In detail", [], _differences(analyses))]
    return Comparison([*findings[:-1], *changes.findings, findings[-1]], sections)


def bootstrap(analyses: Sequence[Analysis], replicates: int, seed: int, progress: bool) -> NDArray[np.float64]:
    """[results, replicates]. The draws are made on the host, so that a seed means the same on every device."""
    from tqdm.auto import tqdm

    random, units, device = np.random.default_rng(seed), analyses[0].unit_count, analyses[0].device
    samples = np.empty((len(analyses), replicates))
    with tqdm(total=samples.size, unit="draw", leave=False, delay=1, disable=not progress) as bar:
        for done in range(0, replicates, _REPLICATES_AT_ONCE):
            drawn = random.integers(units, size=(count := min(_REPLICATES_AT_ONCE, replicates - done), units))
            places = torch.from_numpy(drawn).to(device)
            copies = torch.zeros_like(places).scatter_add_(1, places, torch.ones_like(places))
            for own, analysis in zip(samples, analyses, strict=True):
                own[done : done + count] = analysis.resample(copies).cpu().numpy()
                bar.update(count)
    return samples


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
