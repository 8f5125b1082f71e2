"""VOT's result files: `baseline/<sequence>/<sequence>_001.txt` and on."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gpueval.datasets.split import name_key
from gpueval.datasets.tracking.rows import SHAPES_OR_MARKERS, Rows, read_rows
from gpueval.datasets.tracking.videos import Seconds, Video, entries, times_text
from gpueval.errors import DataError, listing
from gpueval.files import write_file
from gpueval.structures.tracks import BOX, FAILED, SKIPPED, STARTED

_RUN_FILE = re.compile(r"(.+)_(\d{3,})\.(txt|bin)", re.IGNORECASE)
_AFTER_FAILURE = (FAILED, *[SKIPPED] * 4, STARTED)
_RESTARTS = "VOT restarts a tracker after each failure, and marks that with the rows 1, 2 and 0"


def read_results(path: Path, videos: Sequence[Video]) -> list[list[Rows]]:
    """Each video's repetitions. `path` is the tracker's folder, or `baseline` in it."""
    return [
        [checked_run(video, str(file), read_rows(file, SHAPES_OR_MARKERS)) for file in own]
        for video, own in zip(videos, find_repetitions(path, videos, "baseline"), strict=True)
    ]


def experiment_folder(path: Path, experiment: str) -> Path:
    if not path.is_dir():
        raise DataError(
            f"{path} is not a folder. Pass the one that holds a tracker's {Path(experiment, '<sequence>')} folders."
        )
    return path / experiment if (path / experiment).is_dir() else path


def find_repetitions(path: Path, videos: Sequence[Video], experiment: str, binary: bool = False) -> list[list[Path]]:
    """Each video's files. GOT-10k's lie in the same way, without an experiment's folder."""
    inside = entries(folder := experiment_folder(path, experiment))
    folders = {name_key(entry.name): entry for entry in inside if entry.is_dir()}
    loose = {name_key(entry.stem): [entry] for entry in inside if entry.suffix == ".txt"}
    keys = [name_key(video.name) for video in videos]
    files = [(_all_repetitions(folders[key], binary) if key in folders else []) or loose.get(key, []) for key in keys]
    if missing := [video.name for video, own in zip(videos, files, strict=True) if not own]:
        if "unsupervised" in folders and experiment == "baseline":
            hint = f" The folder unsupervised holds one-pass results, but {_RESTARTS}."
        elif not binary and any(folder.glob("*/*.bin")):
            hint = " vot-toolkit's .bin files are not read: have it write text."
        else:
            hint = f" It holds {listing([entry.name for entry in inside], 5) or 'nothing'}." * (not any(files))
        raise DataError(
            f"{path} has no results for {listing(missing)}. "
            f"Expected {Path(experiment, '<sequence>', '<sequence>_001.txt')}.{hint} "
            "To score only some, pass sequences= (--sequences)."
        )
    return files


def require_length(video: Video, source: object, rows: int) -> None:
    if rows != len(video):
        raise DataError(
            f"{source} has {rows} rows, but {video.name} has {len(video)} frames. "
            "Check that the run finished, was written once, and is of this data set."
        )


def checked_run(video: Video, source: str, run: Rows) -> Rows:
    require_length(video, source, len(run))
    if run.kind[0] != STARTED:
        raise DataError(
            f"{source} does not begin with the marker 1, so it looks like a one-pass result. {_RESTARTS}. "
            "Run the tracker again with restarts, as gpueval.evaluate does."
        )
    return run


def follows_restarts(run: Rows) -> bool:
    expected = np.full(len(run) + len(_AFTER_FAILURE), BOX)
    expected[0] = STARTED
    expected[np.flatnonzero(run.kind == FAILED)[:, None] + np.arange(len(_AFTER_FAILURE))] = _AFTER_FAILURE
    return np.array_equal(run.kind.clip(max=BOX), expected[: len(run)])


def _run_files(folder: Path, binary: bool) -> list[tuple[int, Path]]:
    key, found = name_key(folder.name), ((_RUN_FILE.fullmatch(path.name), path) for path in entries(folder))
    own = ((match, path) for match, path in found if match and (binary or match[3].lower() == "txt"))
    return sorted((int(match[2]), path) for match, path in own if name_key(match[1]) == key)


def _all_repetitions(folder: Path, binary: bool) -> list[Path]:
    files = _run_files(folder, binary)
    numbers = [number for number, _ in files]
    if len(files) > 1 and numbers != list(range(1, len(files) + 1)):
        gaps = [f"{folder.name}_{n:03}.txt" for n in range(1, min(numbers[-1], 1000)) if n not in numbers]
        fault = f"lacks {listing(gaps)}" if gaps else f"holds {listing(path.name for _, path in files)}"
        raise DataError(f"{folder} {fault}. Repetitions are numbered from 001, each once and without gaps.")
    return [path for _, path in files]


def write_results(folder: Path, videos: Sequence[Video], runs: Sequence[Sequence[tuple[Rows, Seconds]]]) -> None:
    """Into the experiment's folder."""
    for video, own in zip(videos, runs, strict=True):
        home = folder / video.name
        for number, (rows, _) in enumerate(own, 1):
            write_file(home / f"{video.name}_{number:03}.txt", rows.text())
            if rows.confidence is not None:  # the start has none
                lines = "".join(f"\n{value!r}" for value in rows.confidence[1:].tolist())
                write_file(confidence_file(home / f"{video.name}_{number:03}.txt"), f"{lines}\n")
        write_file(home / f"{video.name}_time.txt", times_text([seconds for _, seconds in own]))


def confidence_file(run: Path) -> Path:
    return run.with_name(f"{run.stem}_confidence.value")


def files_of(folder: Path, binary: bool = False) -> list[Path]:
    """The repetitions, their confidences and the times in one sequence's folder."""
    runs = [path for _, path in _run_files(folder, binary)]
    return [*runs, *map(confidence_file, runs), folder / f"{folder.name}_time.txt"]
