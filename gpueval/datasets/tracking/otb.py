"""OTB's ground truth, from the official folders or pysot's JSON."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import msgspec

from gpueval.datasets.split import choose_sequences, name_key
from gpueval.datasets.tracking.lookalikes import layout_advice, refuse_other_benchmarks
from gpueval.datasets.tracking.otb_catalogue import FIRST_IMAGE, TARGETS, TIGER1_ROWS, TIGER1_UNSCORED
from gpueval.datasets.tracking.rows import BOXES, Rows, read_rows, rows_from
from gpueval.datasets.tracking.videos import (
    Video,
    entries,
    find_data,
    listed_images,
    numbered_images,
    require_rows,
)
from gpueval.datasets.typed_json import read_json
from gpueval.errors import DataError
from gpueval.files import PathLike, read_lines

_TITLES = {"otb100": (), "otb50": ("OTB50",), "otb2013": ("OTB2013", "CVPR13")}
_TRUTH_FILE = re.compile(r"groundtruth_rect(?:\.(\d+))?\.txt")
_OFFICIAL_NAMES = {name_key(name): name for name in TARGETS}


class _Entry(msgspec.Struct):
    gt_rect: list[list[float]]
    video_dir: str = ""
    img_names: list[str] = []
    attr: list[str] | None = None


def read_otb(root: PathLike | None, benchmark: str, sequences: Sequence[str] | None, limit: int | None) -> list[Video]:
    source = find_data(
        root, (*_TITLES[benchmark], "OTB100", "OTB2015", "OTB"), "groundtruth_rect*.txt", advice=layout_advice(root)
    )
    readers = _described(source) if source.is_file() else _in_folders(source)
    # otb100 also takes other videos in its layout; the subsets are lists of names.
    members = {name for name, target in TARGETS.items() if benchmark in target.benchmarks}
    names = [name for name in readers if benchmark == "otb100" or name in members]
    if not names:
        raise DataError(f"{source} holds no sequence of {benchmark}. Check root, or use otb100 for other videos.")
    return [readers[name]() for name in choose_sequences(names, sequences)[:limit]]


def without_unscored(name: str, rows: Rows) -> Rows:
    return rows[TIGER1_UNSCORED:] if name == "Tiger1" and len(rows) == TIGER1_ROWS else rows


def _official(name: str) -> str:
    return _OFFICIAL_NAMES.get(name_key(name), name)


def _attributes(name: str) -> list[str]:
    return TARGETS[name].attributes if name in TARGETS else []


def _described(path: Path) -> dict[str, Callable[[], Video]]:
    def video(name: str, entry: _Entry) -> Video:
        rows = require_rows(rows_from(entry.gt_rect, BOXES, f"{path}, {name}"), f"{path}, {name}")
        truth = without_unscored(name, rows)
        folders = [path.parent / own / "img" for own in (entry.video_dir, name, name.rpartition("-")[0]) if own]

        def find_frames() -> Sequence[Path]:
            listed = listed_images(path.parent, entry.img_names[len(rows) - len(truth) :], folders)
            return listed or next(filter(None, (_images(name, folder, len(truth)) for folder in folders)), [])

        attributes = _attributes(name) if entry.attr is None else entry.attr
        return Video(path, name, truth, find_frames, attributes, first_image=FIRST_IMAGE.get(name, 1))

    content = read_json(path, dict[str, _Entry], "pysot's description of OTB")
    return {_official(name): partial(video, _official(name), entry) for name, entry in content.items()}


def _in_folders(root: Path) -> dict[str, Callable[[], Video]]:
    def video(name: str, path: Path) -> Video:
        refuse_other_benchmarks(path.parent, "OTB")
        truth = without_unscored(name, require_rows(read_rows(path, BOXES), path))
        find_frames = partial(_images, name, path.parent / "img", len(truth))
        return Video(root, name, truth, find_frames, _attributes(name), first_image=FIRST_IMAGE.get(name, 1))

    readers: dict[str, Callable[[], Video]] = {}
    for folder in entries(root):
        for path in entries(folder):
            if not (found := _TRUTH_FILE.fullmatch(path.name)):
                continue
            if found[1] and not any(map(str.strip, read_lines(path))):  # Human4 has no first target
                continue
            # For pysot, people copy Jogging to Jogging-1 and Jogging-2, each with both targets' files.
            base = re.sub(r"-\d+$", "", folder.name) if _official(folder.name) in TARGETS else folder.name
            name = _official(f"{base}-{found[1]}" if found[1] else folder.name)
            readers.setdefault(name, partial(video, name, path))
    return readers


def _images(name: str, folder: Path, count: int) -> Sequence[Path]:
    images = numbered_images(folder)  # a copy may hold the scored images alone
    return images if len(images) == count or name not in FIRST_IMAGE else numbered_images(folder, FIRST_IMAGE[name])
