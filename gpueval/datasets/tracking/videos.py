"""What OTB and VOT share: videos, their names, pysot's JSON, and the way to and from flat tables."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from gpueval.datasets.split import find_root
from gpueval.datasets.tracking.rows import Rows
from gpueval.errors import DataError
from gpueval.files import PathLike, naming_failures
from gpueval.structures.scores import Array
from gpueval.structures.tracks import STAGES, Targets, TimedTracks, Tracks

Seconds = NDArray[np.float64]

_IMAGE_NAME = re.compile(r"\d+\.(?:jpe?g|png|bmp)", re.IGNORECASE)


@dataclass(frozen=True)
class Video:
    source: Path  # the data set's folder or JSON file
    name: str
    truth: Rows
    find_frames: Callable[[], list[Path]]  # called only when images are needed
    attributes: Sequence[str] = ()
    tags: Mapping[str, Sequence[int]] = field(default_factory=dict)
    size: tuple[int, int] | None = None  # width, height
    first_image: int = 1  # its number, which matters where there are more images than rows

    def __post_init__(self) -> None:
        if not self.name.strip(". ") or re.search(r"[/\\\0]", self.name):
            raise DataError(f"{self.source} names a sequence {self.name!r}, which no result file can be named after.")

    def __len__(self) -> int:
        return len(self.truth)

    def frames(self) -> list[Path]:
        paths = self.find_frames()
        if len(paths) < len(self):
            beside = f" in {paths[0].parent}" if paths else ""
            raise DataError(
                f"{self.name} has {len(self)} rows of ground truth, but {len(paths)} images{beside}. "
                "Running a tracker needs them all, named by number as in img/0001.jpg or color/00000001.jpg."
            )
        if len(paths) > len(self):
            for number, path in enumerate(paths[: len(self)], self.first_image):
                if path.stem.isdecimal() and int(path.stem) != number:
                    raise DataError(
                        f"{self.name} has {len(paths)} images for {len(self)} rows, and {path} stands where image "
                        f"{number} should. Remove what does not belong, and copy what is missing."
                    )
        return paths[: len(self)]


def entries(folder: Path) -> list[Path]:
    """What a folder holds, without hidden files; nothing if it is not a folder."""
    with naming_failures("list", folder):
        found = folder.iterdir() if folder.is_dir() else ()
        return sorted((path for path in found if not path.name.startswith(".")), key=lambda path: path.name)


def numbered_images(folder: Path) -> list[Path]:
    images = (path for path in entries(folder) if _IMAGE_NAME.fullmatch(path.name))
    return sorted(images, key=lambda path: int(path.stem))


def find_data(root: PathLike | None, titles: Sequence[str], truth_file: str, inner: Sequence[str] = ("",)) -> Path:
    """pysot's `<title>.json`, or else the folder whose sequence folders hold a `truth_file`."""
    if root is not None and Path(root).expanduser().is_file():
        return Path(root).expanduser()

    def descriptions(folder: Path) -> list[Path]:
        return [path for title in titles if (path := folder / f"{title}.json").is_file()]

    def fits(folder: Path) -> bool:
        with naming_failures("list", folder):
            return bool(descriptions(folder)) or any(folder.glob(f"*/{truth_file}"))

    spellings = [spelling for title in titles for spelling in (title, title.lower())]
    below = [str(Path(outer, step)) for outer in [*spellings, ""] for step in inner if outer or step]
    folder = find_root(root, below, fits, f"{titles[0]}.json, or sequence folders with {truth_file}")
    return next(iter(descriptions(folder)), folder)


def require_rows(truth: Rows, source: object) -> Rows:
    if not len(truth):
        raise DataError(f"{source} has no rows of ground truth. Copy the data set again.")
    return truth


def listed_images(root: Path, names: Sequence[str], folders: Iterable[Path]) -> list[Path]:
    """The images that pysot's JSON names. Copies differ in their paths, so other `folders` are tried too."""
    files = [name.rpartition("/")[2] for name in names]
    for folder in [*((root / name).parent for name in names[:1]), *folders]:
        present = {path.name for path in entries(folder)}
        if files and files[0] in present:
            return [folder / file for file in files if file in present]
    return []


def as_targets(videos: Sequence[Video]) -> Targets:
    sequence = np.repeat(np.arange(len(videos)), [len(video) for video in videos])
    columns = np.arange(len(sequence)), *_joined([video.truth for video in videos]), sequence
    return Targets(*map(torch.from_numpy, columns))


def as_tracks(videos: Sequence[Video], runs: Sequence[Sequence[Rows]]) -> Tracks:
    """Each video's runs, which cover its last rows."""
    ends = np.cumsum([len(video) for video in videos])
    frame = np.concatenate([np.arange(end - len(run), end) for end, own in zip(ends, runs, strict=True) for run in own])
    flat = [run for own in runs for run in own]
    number = np.repeat(np.arange(len(flat)), [len(run) for run in flat])
    return Tracks(*map(torch.from_numpy, (frame, *_joined(flat), number, np.full(len(frame), np.nan))))


def split_tracks(videos: Sequence[Video], tracks: Tracks) -> list[list[tuple[Rows, Seconds]]]:
    """The inverse of `as_tracks`, with each run's times."""
    column = {name: values.cpu().numpy() for name, values in tracks.columns().items()}
    rows, ends = Rows(column["kind"], column["region"]), np.cumsum([len(video) for video in videos])
    runs: list[list[tuple[Rows, Seconds]]] = [[] for _ in videos]
    for first, last in pairwise([*np.flatnonzero(np.diff(column["run"], prepend=-1)), len(rows)]):
        owner = int(np.searchsorted(ends, column["frame"][first], "right"))
        runs[owner].append((rows[first:last], column["seconds"][first:last]))
    return runs


def times_text(runs: Sequence[Seconds]) -> str:
    """A line for each frame, and a column for each run."""
    return "".join(",".join(f"{value:.8f}" for value in frame) + "\n" for frame in zip(*runs, strict=True))


def stages_text(videos: Sequence[Video], tracks: TimedTracks) -> str:
    """A CSV file with a line for each frame that was timed. Runs and frames count from 1 within a sequence."""
    import pandas as pd

    frame, run, stages = (column.cpu().numpy() for column in (tracks.frame, tracks.run, tracks.stages))
    firsts = np.cumsum([0, *map(len, videos)])
    owner = np.searchsorted(firsts, frame, "right") - 1
    places = {
        "sequence": np.array([video.name for video in videos], object)[owner],
        "run": run - run[np.searchsorted(owner, owner)] + 1,
        "frame": frame - firsts[owner] + 1,
    }
    table = pd.DataFrame(places | dict(zip(STAGES, stages.T, strict=True)))
    return str(table.dropna().to_csv(index=False, float_format="%.8f", lineterminator="\n"))


def _joined(parts: Sequence[Rows]) -> tuple[Array, Array]:
    return np.concatenate([part.kind for part in parts]), np.concatenate([part.region for part in parts])
