"""The ground truth of LaSOT, TNL2K, UAV123 and NfS: as downloaded, as their kits hold it, or in pysot's JSON."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from pathlib import Path

import msgspec
import numpy as np

from gpueval.datasets.split import find_root
from gpueval.datasets.tracking.lookalikes import refuse_other_benchmarks
from gpueval.datasets.tracking.official import Listed, attribute_names, official_attributes, official_list
from gpueval.datasets.tracking.rows import BOXES, Rows, parse_rows, read_flags, read_plain, read_rows, rows_from
from gpueval.datasets.tracking.videos import (
    Readers,
    Video,
    entries,
    holds,
    images_in,
    in_natural_order,
    listed_images,
    numbered_images,
    require_rows,
)
from gpueval.datasets.typed_json import read_json
from gpueval.errors import DataError, listing
from gpueval.files import PathLike
from gpueval.structures.scores import Noted

_LASOT_FOLDERS = {
    "lasot": ("LaSOT", "LaSOTBenchmark", "LaSOTTest", "LaSOTTesting"),
    "lasot-ext": ("LaSOT_extension_subset", "LaSOText", "lasot-ext"),
}


class _Entry(msgspec.Struct):
    gt_rect: list[list[float]]
    img_names: list[str] = []
    attr: list[str] = []
    absent: list[int] | None = None  # despite its name, 1 where the target is visible
    width: int = 0
    height: int = 0


def find_layout(root: PathLike | None, titles: Sequence[str], patterns: Sequence[str], wanted: str) -> Path:
    """The folder that holds one of the `patterns`, or else pysot's JSON, which is named by the first title."""
    if root is not None and Path(root).expanduser().is_file():
        return Path(root).expanduser()
    description, below = f"{titles[0]}.json", dict.fromkeys(own for title in titles for own in (title, title.lower()))
    folder = find_root(root, list(below), lambda own: holds(own, *patterns, description), wanted)
    return folder if holds(folder, *patterns) else folder / description


def described(path: Path, title: str, widths: Sequence[int] = BOXES) -> Readers:
    def video(name: str, entry: _Entry) -> Video:
        rows = [row if len(row) != 1 else [np.nan] * 4 for row in entry.gt_rect]  # VOT's mark for an absent target
        truth = require_rows(rows_from(rows, widths, f"{path}, {name}"), f"{path}, {name}")
        absent = None if entry.absent is None else np.array(entry.absent) == 0
        if absent is not None and len(absent) != len(truth):
            raise DataError(f"{path}, {name}: absent has {len(absent)} values for {len(truth)} frames.")
        find_frames = partial(listed_images, path.parent, entry.img_names, [path.parent / name / "color"])
        size = (entry.width, entry.height) if min(entry.width, entry.height) > 0 else None
        attributes = official_attributes(title, name) or entry.attr
        return Video(path, name, truth, find_frames, attributes, size=size, absent=absent)

    content = read_json(path, dict[str, _Entry], f"pysot's description of {title}")
    return {name: partial(video, name, entry) for name, entry in content.items()}


def read_boxes(path: Path) -> Rows:
    return require_rows(read_rows(path, BOXES), path)


def text_files(folder: Path) -> dict[str, Path]:
    return {path.stem: path for path in entries(folder) if path.suffix == ".txt"}


def _attributes(title: str, name: str, path: Path) -> list[str]:
    if not (names := attribute_names(title)) or not path.is_file():
        return official_attributes(title, name)
    return list(compress(names, read_flags(path, len(names), "attributes", spare=0)))


def _in_kit(root: Path, title: str, boxes: str, attribute_file: str) -> Readers:
    """The authors' kits hold no images."""
    annos = root / "annos" if (root / "annos").is_dir() else root

    def video(name: str, path: Path) -> Video:
        truth, attributes = read_boxes(path), _attributes(title, name, annos / "att" / attribute_file.format(name))
        return Video(root, name, truth, list, attributes, absent=read_flags(annos / "absent" / path.name, len(truth)))

    return {name: partial(video, name, path) for name, path in text_files(annos / boxes).items()}


def _sequence_folders(root: Path, video: Callable[[Path], Video]) -> Readers:
    """In `root`, or in its folders of classes."""
    groups = ([own] if (own / "groundtruth.txt").exists() else entries(own) for own in entries(root))
    return {own.name: partial(video, own) for group in groups for own in group if (own / "groundtruth.txt").exists()}


def lasot(root: PathLike | None, title: str) -> Readers:
    def video(folder: Path) -> Video:
        truth = read_boxes(folder / "groundtruth.txt")
        hidden, away = (read_flags(folder / name, len(truth)) for name in ("full_occlusion.txt", "out_of_view.txt"))
        find_frames, attributes = partial(numbered_images, folder / "img"), official_attributes(title, folder.name)
        return Video(source, folder.name, truth, find_frames, attributes, absent=hidden | away)

    kit, patterns = ["absent/*.txt", "annos/absent/*.txt"], ["*/out_of_view.txt", "*/*/out_of_view.txt"]
    wanted = "LaSOT's <class>/<sequence> folders with groundtruth.txt and out_of_view.txt, or its kit's annos"
    source = find_layout(root, _LASOT_FOLDERS[title], kit + patterns, wanted)
    if source.is_file():
        return described(source, title)
    return _in_kit(source, title, "", "{}.txt") if holds(source, *kit) else _sequence_folders(source, video)


def lasot_test_set(names: Collection[str]) -> Noted[list[str]]:
    """The names on LaSOT's test list, or all if none is."""
    listed = official_list("lasot")
    if not (tested := [name for name in names if name in listed]):
        return Noted(list(names))
    # The download comes by class, each with 20 sequences, and LaSOT-ext is often unpacked beside it.
    partial_classes = {name.rpartition("-")[0] for name in listed if name not in names}
    classes = {name.rpartition("-")[0] for name in tested} - partial_classes
    known = {*tested, *official_list("lasot-ext"), *(f"{own}-{number}" for own in classes for number in range(1, 21))}
    others = listing((name for name in names if name not in known), 5)
    note = f"Left out what is not on LaSOT's test list: {others}. To score other sequences, name them in sequences=."
    return Noted(tested, [note] * bool(others))


def tnl2k(root: PathLike | None, title: str) -> Readers:
    def video(folder: Path) -> Video:
        refuse_other_benchmarks(folder, title)
        truth, attributes = read_boxes(folder / "groundtruth.txt"), official_attributes(title, folder.name)
        return Video(source, folder.name, truth, partial(find_frames, folder), attributes)

    def find_frames(folder: Path) -> Sequence[Path]:
        # The toolkits sort the download's names as text. Those are padded, but vary: 00054i.jpg, 00000492.png.
        images = images_in(folder / "imgs")
        is_download = folder.name in official_list(title) and images and images.names[0].startswith("00")
        return images if is_download else in_natural_order(images)

    def with_absence(read: Callable[[], Video]) -> Video:
        own = read()
        return own if own.absent is not None else replace(own, absent=np.abs(own.truth.region[:, :4]).sum(1) == 0)

    kit, wanted = ["gt_rect/*.txt", "annos/gt_rect/*.txt"], "TNL2K's folders with groundtruth.txt, or its kit's annos"
    titles = "TNL2K", "TNL2K_test_subset", "TNL2K/TNL2K_test_subset", "TNL2K/test"
    source = find_layout(root, titles, [*kit, "*/groundtruth.txt"], wanted)
    if holds(source, *kit):
        return _in_kit(source, title, "gt_rect", "{}_attribute.txt")
    readers = described(source, title) if source.is_file() else _sequence_folders(source, video)
    return {name: partial(with_absence, read) for name, read in readers.items()}


def uav123(root: PathLike | None, title: str) -> Readers:
    def video(name: str, path: Path) -> Video:
        listed = official_list(title).get(name, Listed())
        folder, first = source / "data_seq" / "UAV123" / (listed.folder or name), listed.first_image
        attributes = _attributes(title, name, path.parent / "att" / path.name)
        find_frames = partial(numbered_images, folder, first)
        return Video(source, name, read_boxes(path), find_frames, attributes, first_image=first)

    titles = "UAV123", "Dataset_UAV123/UAV123"
    source = find_layout(root, titles, ["anno/UAV123/*.txt"], "UAV123's anno/UAV123/<sequence>.txt")
    if source.is_file():
        return described(source, title)
    return {name: partial(video, name, path) for name, path in text_files(source / "anno" / "UAV123").items()}


def nfs(root: PathLike | None, title: str) -> Readers:
    """`title` is nfs30 or nfs240. The rows are all that the files hold: see `fit_nfs`."""

    def downloaded(name: str) -> Video:
        lines = read_plain(path := source / name / fps / f"{name}.txt").split("\n")
        fields = (own if len(own := line.split()) > 4 else line.split(";" if ";" in line else ",") for line in lines)
        text = "\n".join(";".join(own[1:5] if len(own) > 4 else own[:1]) for own in fields)
        try:
            truth = require_rows(parse_rows(text, BOXES, path), path)
        except DataError as error:
            raise DataError(f"{error} NfS's rows hold an id, then left, top, right and bottom.") from None
        truth.region[:, 2:4] -= truth.region[:, :2]
        return Video(source, name, truth, partial(numbered_images, path.parent / name))

    def repacked(name: str, path: Path) -> Video:
        return Video(source, name, read_boxes(path), partial(numbered_images, source / "sequences" / name))

    fps = title.removeprefix("nfs")
    patterns = [f"*/{fps}/*.txt", *["anno/nfs_*.txt"] * (fps == "30")]
    source = find_layout(root, (title.upper(), "NFS", "NfS"), patterns, f"NfS's <sequence>/{fps}/<sequence>.txt")
    if source.is_file():
        return described(source, title)
    if holds(source, patterns[0]):
        return {own.name: partial(downloaded, own.name) for own in entries(source) if (own / fps).is_dir()}
    files = {name.removeprefix("nfs_"): path for name, path in text_files(source / "anno").items()}
    return {name: partial(repacked, name, path) for name, path in files.items()}


def fit_nfs(video: Video, frames: int, fps: int) -> Video:
    """NfS's files for 30 frames a second mostly hold the rows of 240, and some have a row to spare."""
    truth = video.truth[::8] if fps == 30 and 7 * frames < len(video) < 9 * frames else video.truth
    return replace(video, truth=truth[:frames] if len(truth) == frames + 1 > 1 else truth)
