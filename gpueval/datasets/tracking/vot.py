"""VOT's ground truth, from the official folders or pysot's JSON."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from gpueval.datasets.images import read_rgb
from gpueval.datasets.split import choose_sequences
from gpueval.datasets.tracking.rows import SHAPES, Rows, read_rows, rows_from
from gpueval.datasets.tracking.videos import (
    Video,
    entries,
    find_data,
    listed_images,
    listed_names,
    numbered_images,
    require_rows,
)
from gpueval.datasets.typed_json import read_json
from gpueval.errors import DataError
from gpueval.files import PathLike, read_lines
from gpueval.ops.pixel_iou import LARGEST_IMAGE
from gpueval.structures.tracks import TAGS

OFFICIAL_SEQUENCES = 60
OFFICIAL_FRAMES = {"vot2016": 21_455, "vot2017": 21_356, "vot2018": 21_356, "vot2019": 19_935}

_SAME_DATA = {"vot2017": ["VOT2018"], "vot2018": ["VOT2017"]}


class _Entry(msgspec.Struct):
    gt_rect: list[list[float]]
    video_dir: str = ""
    img_names: list[str] = []
    width: int = 0
    height: int = 0
    camera_motion: list[int] = []
    illum_change: list[int] = []
    motion_change: list[int] = []
    size_change: list[int] = []
    occlusion: list[int] = []


def read_vot(root: PathLike | None, benchmark: str, sequences: Sequence[str] | None, limit: int | None) -> list[Video]:
    titles = [benchmark.upper(), *_SAME_DATA.get(benchmark, [])]
    source = find_data(root, titles, "groundtruth.txt", inner=("", "sequences"))
    if source.is_file():
        content = read_json(source, dict[str, _Entry], "pysot's description of VOT")
        names, read = list(content), lambda name: _described(source, name, content[name])
    else:
        names, read = listed_names(source), lambda name: _in_folder(source / name)
    if not names:
        raise DataError(f"{source} lists no sequences. Copy the data set again.")
    return [read(name) for name in choose_sequences(names, sequences)[:limit]]


def image_size(video: Video) -> tuple[int, int]:
    size = video.size or next((read_rgb(path).shape[1::-1] for path in video.find_frames()), None)
    if size is None:
        raise DataError(
            f"VOT's overlap needs the image size of {video.name}, which has no images. Add its first image, "
            "or width and height to its entry in the JSON file or to its file named 'sequence'."
        )
    width, height = size
    if not 0 < min(size) <= max(size) <= LARGEST_IMAGE:
        raise DataError(f"{video.name} is {width} by {height} pixels, but a side must be 1 to {LARGEST_IMAGE:,}.")
    return width, height


def size_warnings(video: Video, image: Path) -> list[str]:
    if video.size is None or (size := read_rgb(image).shape[1::-1]) == video.size:
        return []
    return [f"{image} has the width and height {size}, but {video.name} is listed and scored with {video.size}."]


def _checked(truth: Rows, source: object) -> Rows:
    broken = np.isfinite(require_rows(truth, source).region).sum(1) != truth.kind
    if broken.any():
        raise DataError(
            f"{source}, row {broken.argmax() + 1}: the ground truth holds NaN or infinity. "
            "The short-term challenges have a region in every frame: long-term data is scored as vot2018-lt."
        )
    return truth


def images_of(folder: Path) -> Sequence[Path]:
    return numbered_images(folder / "color") or numbered_images(folder)


def _described(path: Path, name: str, entry: _Entry) -> Video:
    folder = path.parent / (entry.video_dir or name)

    def find_frames() -> Sequence[Path]:
        return listed_images(path.parent, entry.img_names, [folder / "color", folder]) or images_of(folder)

    truth = _checked(rows_from(entry.gt_rect, SHAPES, f"{path}, {name}"), f"{path}, {name}")
    size = (entry.width, entry.height) if min(entry.width, entry.height) > 0 else None
    return Video(path, name, truth, find_frames, tags={tag: getattr(entry, tag) for tag in TAGS}, size=size)


def _in_folder(folder: Path) -> Video:
    truth = _checked(read_rows(folder / "groundtruth.txt", SHAPES), folder / "groundtruth.txt")
    files = {path.name: path for path in entries(folder)}
    tags = {tag: _read_tag(path) for tag in TAGS if (path := files.get(f"{tag}.tag") or files.get(f"{tag}.label"))}
    return Video(folder.parent, folder.name, truth, partial(images_of, folder), tags=tags, size=read_size(folder))


def _read_tag(path: Path) -> list[int]:
    words = " ".join(read_lines(path)).split()
    if strange := [word for word in set(words) if not re.fullmatch(r"[01](\.0*)?([eE]\+?0+)?", word)]:
        raise DataError(f"{path} must hold 0 or 1 for each frame, not {min(strange)!r:.40}.")
    return [word[0] == "1" for word in words]


def read_size(folder: Path) -> tuple[int, int] | None:
    if not (path := folder / "sequence").is_file():
        return None
    settings = {key.strip(): value.strip() for key, _, value in (line.partition("=") for line in read_lines(path))}
    if "width" not in settings or "height" not in settings:
        return None
    width, height = settings["width"], settings["height"]
    if not all(side.isdecimal() and len(side) < 20 for side in (width, height)):
        raise DataError(f"{path}: width and height must be whole numbers of pixels, not {width!r} and {height!r}.")
    return int(width), int(height)
