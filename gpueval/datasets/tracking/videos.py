"""What the tracking benchmarks share: videos, their names, pysot's JSON, and the way to and from flat tables."""

import os
import re
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gpueval.datasets.split import find_root
from gpueval.datasets.tracking.rows import Rows
from gpueval.errors import DataError
from gpueval.files import PathLike, naming_failures, read_lines
from gpueval.structures.scores import Array
from gpueval.structures.tracks import STAGES, Targets, TimedTracks, Tracks

Seconds = NDArray[np.float64]

_IMAGE_NAME = re.compile(r"[^.].*\.(?:jpe?g|png|bmp)", re.IGNORECASE)


class Images(Sequence[Path]):
    """Paths that are made when asked for. LaSOT's would take 300 MB, and its videos all use the same names."""

    def __init__(self, folder: Path, names: Iterable[str]) -> None:
        self.folder, self.names = folder, list(map(sys.intern, names))

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, part: Any) -> Any:
        return Images(self.folder, self.names[part]) if isinstance(part, slice) else self.folder / self.names[part]


class AllImages(Sequence[Path]):
    def __init__(self, parts: Sequence[Sequence[Path]]) -> None:
        self.parts, self.firsts = parts, list(accumulate(map(len, parts), initial=0))

    def __len__(self) -> int:
        return self.firsts[-1]

    def __getitem__(self, frame: Any) -> Any:
        part = bisect_right(self.firsts, frame) - 1
        return self.parts[part][frame - self.firsts[part]]


@dataclass(frozen=True)
class Video:
    source: Path  # the data set's folder or JSON file
    name: str
    truth: Rows
    find_frames: Callable[[], Sequence[Path]]  # called only when images are needed
    attributes: Sequence[str] = ()
    tags: Mapping[str, Sequence[int]] = field(default_factory=dict)
    size: tuple[int, int] | None = None  # width, height
    first_image: int = 1  # its number, which matters where there are more images than rows
    absent: NDArray[np.bool_] | None = None  # by frame: the target is hidden or out of view
    anchors: Sequence[tuple[int, int]] = ()  # VOT2020's runs: the first frame, and a step of 1 or -1

    def __post_init__(self) -> None:
        if not self.name.strip(". ") or re.search(r"[/\\\0]", self.name):
            raise DataError(f"{self.source} names a sequence {self.name!r}, which no result file can be named after.")

    def __len__(self) -> int:
        return len(self.truth)

    def frames_from(self, anchor: int, step: int) -> range:
        return range(anchor, len(self) if step > 0 else -1, step)

    def frames(self) -> Sequence[Path]:
        paths = self.find_frames()
        if len(self) == 1 < len(paths):
            raise DataError(
                f"{self.name} has {len(paths)} images, but a box for the first alone, as the test sets of GOT-10k and "
                "TrackingNet have. Only their servers can score those: run got10k with split='test', or trackingnet."
            )
        if len(paths) < len(self):
            folder = paths.folder if isinstance(paths, Images) else paths[0].parent if paths else None
            raise DataError(
                f"{self.name} has {len(self)} rows of ground truth, but {len(paths)} images "
                f"in {folder or self.source}. Running a tracker needs an image for each frame, named by its number."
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


Readers = dict[str, Callable[[], Video]]  # by name, so that only the chosen sequences are read


def images_in(folder: Path) -> Images:
    """In the order of their names."""
    with naming_failures("list", folder):
        names = os.listdir(folder) if folder.is_dir() else ()  # noqa: PTH208 (making paths takes ten times as long)
    return Images(folder, sorted(filter(_IMAGE_NAME.fullmatch, names)))


def in_natural_order(images: Images) -> Images:
    """With 2.jpg before 10.jpg, whatever else the names hold."""
    padded = partial(re.compile(r"\d+").sub, lambda digits: digits[0].zfill(20))
    return Images(images.folder, sorted(images.names, key=padded))


def numbered_images(folder: Path, first: int = 0) -> Images:
    stems = ((name.rpartition(".")[0], name) for name in images_in(folder).names)
    numbered = sorted((int(stem), name) for stem, name in stems if stem.isdecimal())
    return Images(folder, (name for number, name in numbered if number >= first))


def listed_names(root: Path) -> list[str]:
    """Of the sequence folders, as list.txt has them if it is there."""
    if (root / "list.txt").is_file():
        return list(dict.fromkeys(filter(None, map(str.strip, read_lines(root / "list.txt")))))
    return [folder.name for folder in entries(root) if (folder / "groundtruth.txt").is_file()]


def holds(folder: Path, *patterns: str) -> bool:
    with naming_failures("list", folder):
        return any(any(folder.glob(pattern)) for pattern in patterns)


def find_data(
    root: PathLike | None, titles: Sequence[str], truth_file: str, inner: Sequence[str] = ("",), advice: str = ""
) -> Path:
    """pysot's `<title>.json`, or else the folder whose sequence folders hold a `truth_file`."""
    if root is not None and Path(root).expanduser().is_file():
        return Path(root).expanduser()

    def descriptions(folder: Path) -> list[Path]:
        return [path for title in titles if (path := folder / f"{title}.json").is_file()]

    def fits(folder: Path) -> bool:
        return holds(folder, f"*/{truth_file}") or bool(descriptions(folder))

    spellings = [spelling for title in titles for spelling in (title, title.lower())]
    below = [str(Path(outer, step)) for outer in [*spellings, ""] for step in inner if outer or step]
    folder = find_root(root, below, fits, f"{titles[0]}.json, or sequence folders with {truth_file}", advice)
    return next(iter(descriptions(folder)), folder)


def require_rows(truth: Rows, source: object) -> Rows:
    if not len(truth):
        raise DataError(f"{source} has no rows of ground truth. Copy the data set again.")
    return truth


def listed_images(root: Path, names: Sequence[str], folders: Iterable[Path]) -> Sequence[Path]:
    """The images that pysot's JSON names. Copies differ in their paths, so other `folders` are tried too."""
    files = [name.rpartition("/")[2] for name in names]
    for folder in [*((root / name).parent for name in names[:1]), *folders]:
        present = {path.name for path in entries(folder)}
        if files and files[0] in present:
            return Images(folder, (file for file in files if file in present))
    return []


def as_targets(videos: Sequence[Video]) -> Targets:
    sequence = np.repeat(np.arange(len(videos)), [len(video) for video in videos])
    rows = Rows.cat([video.truth for video in videos])
    columns = np.arange(len(sequence)), rows.kind, rows.region, sequence
    return Targets(*map(torch.from_numpy, columns), points=_tensor(rows.points))


def as_tracks(videos: Sequence[Video], runs: Sequence[Sequence[Rows]]) -> Tracks:
    """Each video's runs, which start at its anchors or else cover its last rows."""
    frames = []
    for first, video, own in zip(accumulate(map(len, videos), initial=0), videos, runs, strict=False):
        for run, (start, step) in zip(own, video.anchors or [(len(video) - len(run), 1) for run in own], strict=True):
            frames.append(np.arange(first + start, first + start + step * len(run), step))
    rows = Rows.cat([run for own in runs for run in own])
    number = np.repeat(np.arange(len(frames)), list(map(len, frames)))
    columns = np.concatenate(frames), rows.kind, rows.region, number, np.full(len(rows), np.nan)
    return Tracks(*map(torch.from_numpy, columns), confidence=_tensor(rows.confidence), points=_tensor(rows.points))


def split_tracks(videos: Sequence[Video], tracks: Tracks) -> list[list[tuple[Rows, Seconds]]]:
    """The inverse of `as_tracks`, with each run's times."""
    column = {name: values.cpu().numpy() for name, values in tracks.columns().items()}
    points = None if tracks.points is None else tracks.points.cpu().numpy()
    rows = Rows(column["kind"], column["region"], column.get("confidence"), points)
    ends = np.cumsum([len(video) for video in videos])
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


def _tensor(values: Array | None) -> torch.Tensor | None:
    return None if values is None else torch.from_numpy(values)
