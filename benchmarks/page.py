"""Measured rows as Markdown. `python -m benchmarks.page` writes docs/performance.md and the README's speeds."""

import json
import re
from pathlib import Path
from typing import Any

_HERE = Path(__file__).parent
_INTRODUCTION = """\
# Performance

`python -m benchmarks` measures these rows, on a GPU if there is one. It runs from a bare checkout and needs the
[conformance archives](architecture.md#tests); absent peers are skipped by name, and `make bench` installs those
on PyPI. Ours and the peer must agree on the numbers before they are timed, and then alternate. A time is the
median of up to 9 warm runs, ± half the interquartile range. Memory is the peak that the work adds. Each family has a
process of its own. On a shared machine a ratio moves by a fifth or so from run to run.

To renew this page, run `make bench ARGS='--json benchmarks/results/cpu.json'` (or `gpu.json`) and then
`python -m benchmarks.page`.

Peers that are not on PyPI run from checkouts in `$GPUEVAL_TOOLKITS`. The command also says whether each row meets the
project's aim for it.

## Where COCO's time goes

The second table under [coco](#coco) has the steps. Reading the results is the largest. The Rust evaluators parse
straight into columns, in threads. Here msgspec makes a Python float of each number of a box, and holds the
interpreter's lock. Keypoints go through simdjson, which makes none. It has no wheels for Python 3.14, where they too go
through msgspec, more slowly.

So a second core helps less here. Its share of the parsing needs another process, whose start takes as long as reading
the annotations, and the checks for mistakes run after the scoring, in one thread. Neither is shared, and both cores are
busy for the rest. Closing that gap takes a compiled parser that writes columns, and gpueval has no compile step.
"""
# The README's name for a work, its family, and its name there.
_FRONT_PAGE = (
    ("COCO, 500,000 boxes", "coco", "COCO boxes, from files, two cores"),
    ("COCO, 100,000 masks", "coco", "COCO masks, from files, two cores"),
    ("COCO, 100,000 poses", "coco", "COCO keypoints, from files, two cores"),
    ("LVIS, 1,000 images", "lvis", "LVIS, 1,000 images, from files"),
    ("YOLO data, 5,000 images", "yolo", "YOLO data, 5,000 images, from files"),
    ("VOC07, 101,139 boxes", "voc", "VOC07 from files"),
    ("DOTA, 300,000 boxes", "dota", "DOTA, 300,000 detections, from files"),
    ("KITTI val", "kitti", "KITTI val from files"),
    ("PoseTrack17, 30 sequences", "posetrack", "PoseTrack17 from files"),
    ("OTB100", "tracking", "OTB100 from files"),
    ("VOT2018", "tracking", "VOT2018 from files"),
    ("LaSOT", "lasot", "LaSOT from files"),
)


def table(family: dict[str, Any], with_aims: bool = False) -> str:
    ratios = [["Work", "gpueval", "Against", "Theirs", "Result", "Aim"], *map(_cells, family["rows"])]
    ratios = [cells if with_aims else cells[:-1] for cells in ratios]
    parts = [
        "\n".join(f"| {' | '.join(cells)} |" for cells in [heading, ["---"] * len(heading), *rows])
        for heading, *rows in [ratios, *family["tables"]]
        if rows
    ]
    return "\n\n".join(parts + [f"Skipped {reason}." for reason in family["skipped"]])


def _cells(row: dict[str, Any]) -> list[str]:
    value = f"{row['value']:,.0f}" if row["value"] >= 100 else f"{row['value']:.3g}"
    aim = "" if row["aim"] is None else f"{row['aim']:g}: {'met' if row['met'] else '**missed**'}"
    return [row["work"], row["ours"], row["against"], row["theirs"], f"{value} {row['unit']}", aim]


def page() -> str:
    parts = [_INTRODUCTION]
    for kind in ("gpu", "cpu"):
        path = _HERE / "results" / f"{kind}.json"
        if not path.exists():
            parts.append(f"## {kind.upper()}\n\nNot measured.\n")
            continue
        report = json.loads(path.read_text(encoding="utf-8"))
        parts.append(f"## {kind.upper()}\n\nMachine: {report['machine']}.\n")
        for name, family in report["families"].items():
            parts.append(f"### {name}\n\n{family['method'].strip()}\n\n{table(family)}\n")
    return "\n".join(parts)


def front_page() -> str:
    families = json.loads((_HERE / "results" / "cpu.json").read_text(encoding="utf-8"))["families"]
    lines = ["| Work | gpueval | Fastest peer | Its time | gpueval is |", "| --- | --- | --- | --- | --- |"]
    for title, family, work in _FRONT_PAGE:
        row = min((own for own in families[family]["rows"] if own["work"] == work and own["against"]), key=_speedup)
        ours, theirs = (" ".join(row[side].split()[:2]) for side in ("ours", "theirs"))
        gain = _speedup(row)
        verdict = (
            f"{gain:.{int(gain < 10)}f} times as fast" if gain >= 1 else f"**slower**: {1 / gain:.2f} times the time"
        )
        lines.append(f"| {title} | {ours} | {row['against']} | {theirs} | {verdict} |")
    return "\n".join(lines)


def _speedup(row: dict[str, Any]) -> float:
    return row["value"] if row["unit"] == "times as fast" else 1 / row["value"]


if __name__ == "__main__":
    (_HERE.parent / "docs" / "performance.md").write_text(page(), encoding="utf-8")
    readme = _HERE.parent / "README.md"
    text = re.sub("(?s)(?<=<!-- speed -->).*(?=<!-- end)", f"\n{front_page()}\n", readme.read_text(encoding="utf-8"))
    readme.write_text(text, encoding="utf-8")
