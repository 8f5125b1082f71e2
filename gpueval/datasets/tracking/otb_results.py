"""OTB's result files: text for one pass, and MATLAB's or JSON's lists of runs for any protocol."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from gpueval.datasets import matlab
from gpueval.datasets.split import name_key
from gpueval.datasets.tracking.otb import without_unscored
from gpueval.datasets.tracking.otb_catalogue import ENDS_INVALID, TARGETS, TIGER1_ROWS, TIGER1_UNSCORED
from gpueval.datasets.tracking.otb_starts import SHIFTS
from gpueval.datasets.tracking.rows import BOXES, Rows, read_rows, rows_from
from gpueval.datasets.tracking.videos import Seconds, Video, entries, times_text
from gpueval.datasets.typed_json import read_json
from gpueval.errors import DataError, listing
from gpueval.files import read_bytes, write_file

_GOT10K_NAMES = {name: "Human4" if name == "Human4-2" else name.replace("-", ".") for name in TARGETS}


class _Run(msgspec.Struct):
    res: list[list[float | None]]
    resType: str = "rect"
    shiftType: str | None = None


@matlab.one_reader()
def read_results(
    path: Path, videos: Sequence[Video], protocol: str, name_of: Callable[[str], str | None] | None = None
) -> list[tuple[str, list[Rows]]]:
    """Each video's file name and runs. `path` is a folder, or a pattern with {} for the sequence's name.

    `name_of` tells which sequence a file's name stands for. A file that spells it exactly then comes before others.
    """
    suffixes = (".txt", ".mat", ".json") if protocol == "ope" else (".json", ".mat", ".txt")
    return [(str(file), _read_runs(file, protocol)) for file in _find_files(path, videos, suffixes, name_of)]


def fit_runs(video: Video, source: str, runs: list[Rows], protocol: str) -> list[Rows]:
    """The runs that count, with the known differences in length made good."""
    if not runs:
        raise DataError(f"{source} holds no run of {video.name}. Run the tracker on it again.")
    runs = [without_unscored(video.name, run) for run in (runs[:1] if protocol == "ope" else runs)]
    if video.name in ENDS_INVALID and len(runs[0]) == len(video) - 1 and not (video.truth.region[-1, :4] > 0).any():
        # No prediction changes the score of an invalid row, so the last one may as well be repeated.
        runs = [run[np.arange(len(run) + 1).clip(max=len(run) - 1)] if len(run) else run for run in runs]
    for number, run in enumerate(runs):
        expected = {"ope": len(video), "sre": max(map(len, runs)), "tre": len(run)}[protocol]
        if len(run) != expected or not 0 < len(run) <= len(video):
            which = f"Run {number + 1} in {source}" if len(runs) > 1 else source
            raise DataError(
                f"{which} has {len(run)} rows, but {video.name} has {len(video)} frames. "
                f"Check that the run finished, was written once, and followed protocol={protocol!r}."
            )
    return runs


def _find_files(
    path: Path, videos: Sequence[Video], suffixes: Sequence[str], name_of: Callable[[str], str | None] | None
) -> list[Path]:
    patterned = "{}" in path.name and not path.is_dir()
    folder = path.parent if patterned else path
    if not folder.is_dir() and not (folder.is_file() and len(videos) == 1):
        raise DataError(f"{folder} is not a folder. Pass the one that holds a tracker's <sequence>.txt files.")
    pattern = re.escape(path.name).replace(r"\{\}", "(.+)", 1) if patterned else r"(.+)\.[^.]+"
    known = {name_key(name): name for name in [*TARGETS, *(video.name for video in videos)]}
    found: defaultdict[tuple[str, str, bool], list[Path]] = defaultdict(list)
    trackers: dict[Path, str] = {}
    for file in entries(folder) or [folder]:
        if match := re.fullmatch(pattern, file.name):
            parts, suffix = match[1].split("_"), file.suffix.lower()
            # MATLAB's toolkit adds the tracker's name, which may hold underscores too.
            lengths = range(len(parts), 0, -1) if suffix == ".mat" else [len(parts)]
            for length in lengths:
                stem = "_".join(parts[:length])
                if name := (name_of(stem) if name_of else known.get(name_key(stem))):
                    found[name, suffix, name_of is not None and stem.endswith(name)].append(file)
                    trackers[file] = "_".join(parts[length:]).casefold()
                    break

    forms = [(suffix, exact) for exact in (True, False) for suffix in suffixes]
    matches = [
        next(filter(None, (found[video.name, suffix, exact] for suffix, exact in forms)), []) for video in videos
    ]
    if missing := [video.name for video, files in zip(videos, matches, strict=True) if not files]:
        inner = [entry.name for entry in entries(folder) if entry.is_dir()]
        hint = f" It holds the folders {listing(inner, 5)}: pass one tracker's." if inner and not any(matches) else ""
        raise DataError(
            f"{path} has no results for {listing(missing)}. Expected <sequence>.txt, <sequence>_<tracker>.mat or "
            f"<sequence>.json.{hint} To score only some, pass sequences= (--sequences)."
        )
    for video, files in zip(videos, matches, strict=True):
        if len(files) > 1 and len(set(map(read_bytes, files))) > 1:
            raise DataError(
                f"{folder} has differing results for {video.name}: {listing(file.name for file in files)}. "
                f"Keep one, or pass a pattern such as {folder / '{}_tracker.mat'}."
            )
    if len(examples := {trackers[files[0]]: files[0].name for files in matches}) > 1:
        raise DataError(
            f"{folder} mixes the results of several trackers, as in {listing(examples.values(), 3)}. "
            f"Pass a pattern such as {folder / '{}_tracker.mat'}."
        )
    return [files[0] for files in matches]


def _read_runs(path: Path, protocol: str) -> list[Rows]:
    if path.suffix.lower() == ".txt":
        if protocol != "ope":
            raise DataError(f"{path} holds one pass, but protocol={protocol!r} needs a .json or .mat list of runs.")
        return [read_rows(path, BOXES)]
    if path.suffix.lower() == ".json":
        runs = [
            (run.resType, run.shiftType, [[np.nan if v is None else v for v in r] if None in r else r for r in run.res])
            for run in read_json(path, list[_Run], "a list of runs, each with its boxes under 'res'")
        ]
    else:
        runs = _matlab_runs(path)
    if others := {form for form, _, _ in runs} - {"rect"}:
        raise DataError(f"{path} holds states of the type {listing(others)}. Convert them to boxes, of the type rect.")
    if protocol != "sre" and runs and runs[0][1] in SHIFTS:
        raise DataError(f"{path} holds runs from shifted boxes. Score them with protocol='sre'.")
    return [rows_from(boxes, BOXES, f"{path}, run {number}") for number, (_, _, boxes) in enumerate(runs, 1)]


def _matlab_runs(path: Path) -> list[tuple[str, Any, Any]]:
    runs = matlab.read_variable(path, "results", simplify=True)
    runs = runs if isinstance(runs, list) else [runs]
    if not all(isinstance(run, Mapping) and "res" in run for run in runs):
        raise DataError(f"{path} needs a variable 'results': a cell array of structs, with the boxes in 'res'.")
    return [
        (str(run.get("type", run.get("transformType", "rect"))), str(run.get("shiftType")), np.atleast_2d(run["res"]))
        for run in runs
    ]


def write_results(
    folder: Path, videos: Sequence[Video], runs: Sequence[Sequence[tuple[Rows, Seconds]]], protocol: str
) -> None:
    for video, own in zip(videos, runs, strict=True):
        if protocol == "ope":
            write_pass(folder, video.name, *own[0])
        else:
            write_file(folder / f"{video.name}.json", json.dumps(_as_records(video, own, protocol)))
    # got10k names five targets differently and wants all of Tiger1, so no one folder suits it and pysot.
    if protocol == "ope" and any(v.name == "Tiger1" or _GOT10K_NAMES.get(v.name, v.name) != v.name for v in videos):
        for video, [(rows, seconds)] in zip(videos, runs, strict=True):
            if video.name == "Tiger1" and len(rows) == TIGER1_ROWS - TIGER1_UNSCORED:
                rows = rows[np.arange(-TIGER1_UNSCORED, len(rows)).clip(min=0)]
                seconds = np.pad(seconds, (TIGER1_UNSCORED, 0))
            write_pass(folder / "got10k", _GOT10K_NAMES.get(video.name, video.name), rows, seconds)


def write_for_pytracking(folder: Path, videos: Sequence[Video], runs: Sequence[Sequence[tuple[Rows, Seconds]]]) -> None:
    """Whole pixels, under pytracking's names. Its analysis scores boxes as they are written."""
    for video, [(rows, _)] in zip(videos, runs, strict=True):
        write_file(_pytracking_file(folder, video), Rows(rows.kind, np.trunc(rows.region)).text())


def file_names(folder: Path, videos: Sequence[Video], protocol: str) -> list[Path]:
    forms = ("{}.txt", "times/{}_time.txt") if protocol == "ope" else ("{}.json",)
    own = [folder / form.format(video.name) for video in videos for form in forms]
    return own + [_pytracking_file(folder, video) for video in videos if protocol == "ope"]


def _pytracking_file(folder: Path, video: Video) -> Path:
    return folder / "pytracking" / f"{video.name.replace('-', '_') if video.name in TARGETS else video.name}.txt"


def write_pass(folder: Path, name: str, rows: Rows, seconds: Seconds) -> None:
    write_file(folder / f"{name}.txt", rows.text())
    write_file(folder / "times" / f"{name}_time.txt", times_text([seconds]))


def _as_records(video: Video, runs: Sequence[tuple[Rows, Seconds]], protocol: str) -> list[dict[str, object]]:
    return [
        {
            "seqName": video.name,
            "evalType": protocol.upper(),
            "shiftType": SHIFTS[number] if protocol == "sre" else None,
            "startFrame": len(video) - len(rows) + 1,
            "endFrame": len(video),
            "resType": "rect",
            "res": rows.region[:, :4].tolist(),
            "times": seconds.tolist(),
        }
        for number, (rows, seconds) in enumerate(runs)
    ]
