"""What each result loses and gains against the first."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from gpueval.errors import counted, listing
from gpueval.report.analysis import Analysis, Finds
from gpueval.report.content import Rows, Section, Sheet
from gpueval.structures.scores import Array

_SHOWN = 3  # frames or sequences of each result


def regressions(analyses: Mapping[str, Analysis]) -> Section:
    """The tables "regressions", by frame or sequence, and for all but trackers "objects"."""
    (baseline, first), *others = analyses.items()
    before, findings, pictures = first.finds(), [], []
    groups: list[Rows] = []
    things: list[Rows] = []
    for name, analysis in others:
        after = analysis.finds()
        lost, gained = before.found & ~after.found, after.found & ~before.found
        changes, worse = _by_group(before, after, name, lost, gained)
        worst = worse[:_SHOWN].tolist()
        groups.append(changes)
        if before.describe:
            changed = np.concatenate([np.flatnonzero(lost), np.flatnonzero(gained)])
            change = np.where(lost[changed], "lost", "gained")
            things.append(before.describe(changed) | {"result": np.full(len(changed), name, object), "change": change})
        for pair in (first.side_by_side(analysis, group) for group in worst):
            pictures += [
                replace(own, caption=f"{n}: {own.caption}") for n, own in zip((baseline, name), pair, strict=True)
            ]

        false = ""
        if before.false is not None and after.false is not None:
            false = f", with {counted(int(after.false.sum()), 'false positives')} against {before.false.sum():,}"
        where = f" It does worst in {listing(next(iter(before.groups.values()))[worst])}." * bool(worst)
        same = before.condition == after.condition
        terms = before.condition if same else f"{baseline}: {before.condition}; {name}: {after.condition}"
        findings.append(
            f"Against {baseline}, {name} loses {counted(int(lost.sum()), before.things)} and gains {gained.sum():,}"
            f"{false} ({terms}).{where}"
        )
    tables = {"regressions": groups, "objects": things}
    sheets = [Sheet.of(title, _joined(parts)) for title, parts in tables.items() if parts]
    return Section("Regressions", findings, sheets, pictures=pictures)


def _by_group(before: Finds, after: Finds, name: str, is_lost: Array, is_gained: Array) -> tuple[Rows, Array]:
    """The groups in which anything changed, and the places of those that got worse, both from the worst on."""
    count = len(next(iter(before.groups.values())))
    lost, gained = (np.bincount(before.group[own], minlength=count) for own in (is_lost, is_gained))
    columns, worse = {"result": np.full(count, name, object), "lost": lost, "gained": gained}, lost - gained
    if before.false is not None and after.false is not None:
        columns["more false"] = after.false - before.false
        worse = worse + columns["more false"]
    changed = np.flatnonzero(lost | gained | worse)
    places = changed[np.lexsort((-lost[changed], -worse[changed]))]
    return {key: own[places] for key, own in (before.groups | columns).items()}, places[worse[places] > 0]


def _joined(parts: list[Rows]) -> Rows:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
