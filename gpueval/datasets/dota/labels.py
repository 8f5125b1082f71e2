"""Finding a split's folders, and reading its label files."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch

from gpueval.datasets.split import find_root
from gpueval.errors import DataError, OptionError, counted
from gpueval.files import PathLike, naming_failures, read_lines
from gpueval.structures.scores import Departure, Noted
from gpueval.structures.tables import Objects

_FIRST_CLASSES = (
    *("plane", "baseball-diamond", "bridge", "ground-track-field", "small-vehicle", "large-vehicle", "ship"),
    *("tennis-court", "basketball-court", "storage-tank", "soccer-ball-field", "roundabout", "harbor"),
    *("swimming-pool", "helicopter"),
)
CLASSES = {
    "1.0": _FIRST_CLASSES,
    "1.5": (*_FIRST_CLASSES, "container-crane"),
    "2.0": (*_FIRST_CLASSES, "container-crane", "airport", "helipad"),
}
_FIRST_FRAMES = {"train": 1411, "val": 458, "trainval": 1869, "test": 937}
OFFICIAL_FRAMES = {
    "1.0": _FIRST_FRAMES,
    "1.5": _FIRST_FRAMES,
    "2.0": {"train": 1830, "val": 593, "trainval": 2423, "test-dev": 2792, "test-challenge": 6053},
}
_SPLITS = {name for own in OFFICIAL_FRAMES.values() for name in own}
_LINE = "x1 y1 x2 y2 x3 y3 x4 y4 class difficult"
_IMAGES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp")
_UPRIGHT = re.compile("hbb|task2|reclabel", re.IGNORECASE)
_VERSION = re.compile(r"(?:labelTxt|DOTA)[-_]?v?(\d\.\d)", re.IGNORECASE)
_HEADER = re.compile(r"\s*([A-Za-z][\w ]*:|$)")  # as imagesource: and gsd:, or a blank line
NUMBER = re.compile(r"-?[\d.]+")
CLASS_FIRST = "Ultralytics' labels, with the class first, are not read."


def find_split(root: PathLike | None, split: str | None, version: str) -> tuple[str, Path, Path | None]:
    """The split's name, its folder, and the folder of its labels, which a test split may lack."""
    name = split or "val"

    def is_test(folder: Path) -> bool:
        return folder.name.startswith("test") and (folder / "images").is_dir()

    def is_labels(folder: Path) -> bool:
        holds_more = (folder / "images").is_dir() or any(folder.glob("*/labelTxt*")) or any(folder.glob("labelTxt*"))
        return root is not None and not holds_more and bool(_label_files(folder))

    def labels_in(folder: Path) -> Path | None:
        tops = [folder / own for own in (f"labelTxt-v{version}", "labelTxt", "annfiles")]
        tops += [folder] * folder.name.startswith("labelTxt")
        places = (own for top in tops if top.is_dir() for own in (top, *_folders_in(top)))
        found = next((own for own in places if not _UPRIGHT.search(own.name) and _label_files(own)), None)
        return found or (folder if is_labels(folder) else None)

    wanted = f"DOTA's {name} split, with its labels in labelTxt or labelTxt-v{version}"
    folder = find_root(root, [name, f"DOTA/{name}"], lambda own: bool(labels_in(own)) or is_test(own), wanted)
    if (labels := labels_in(folder)) is not None:
        above = [own for own in (labels, *labels.parents[:2]) if (own / "images").is_dir() or own.name in _SPLITS]
        folder = above[0] if above else labels.parent
        if upright := next(filter(_UPRIGHT.search, labels.relative_to(folder.parent).parts), None):
            raise DataError(
                f"By the name {upright}, {labels} holds the upright boxes of DOTA's task 2. "
                "Pass the oriented labels, in labelTxt."
            )
    if folder.name in _SPLITS and split not in (None, folder.name):
        raise OptionError(f"split is {split!r}, but root leads to {folder}. Pass the folder above that as root.")
    return folder.name if folder.name in _SPLITS else name, folder, labels


def judge_version(folder: Path, labels: Path, version: str) -> list[str]:
    """v1.0 and v1.5 label the same images, so only the folders' names tell them apart."""
    named = _VERSION.findall(str(labels.relative_to(folder.parent)))
    if not named or named[-1] == version:
        return []
    return [Departure.because(f"By its name, {labels} holds the labels of v{named[-1]}, but version is {version!r}")]


def _folders_in(folder: Path) -> list[Path]:
    return [folder / name for name in _names_in(folder) if not name.endswith(".txt") and (folder / name).is_dir()]


def _names_in(folder: Path) -> list[str]:
    with naming_failures("read", folder):
        names = [path.name for path in folder.iterdir()] if folder.is_dir() else []
    return sorted(name for name in names if not name.startswith((".", "__MACOSX")))


def _label_files(folder: Path) -> list[str]:
    return [name for name in _names_in(folder) if name.lower().endswith(".txt") and name != "classes.txt"]


def label_files(folder: Path) -> dict[str, Path]:
    return {name[:-4]: folder / name for name in _label_files(folder)}


def are_empty(paths: Iterable[Path]) -> bool:
    return all(_HEADER.match(line) for path in paths for line in read_lines(path))


def image_files(folder: Path) -> dict[str, Path]:
    """Of a split, by id. The archives unpack to images/images."""
    places = (folder / "images" / "images", folder / "images")
    files = (place / name for place in places for name in _names_in(place) if name.lower().endswith(_IMAGES))
    return dict(sorted({file.stem: file for file in files}.items()))


def class_key(name: str) -> str:
    return "-".join(name.casefold().split())


def read_objects(paths: Sequence[Path], categories: Sequence[str]) -> tuple[Noted[Objects], Counter[str]]:
    """Also counts the objects of other classes."""
    labels, others = {class_key(name): label for label, name in enumerate(categories)}, Counter[str]()
    rows, short = [], []
    for frame, path in enumerate(paths):
        for number, line in enumerate(read_lines(path), 1):
            if len(words := line.split()) < 9 and len(line.replace(",", " ").split()) < 9:
                if not _HEADER.match(line):
                    short.append(f"{path}, line {number}")
                continue
            try:
                corners, name, difficult = _parse(words, labels)
            except ValueError:
                hint = f" {CLASS_FIRST}" * (len(words) == 9 and words[-1].startswith("0."))
                raise DataError(
                    f"{path}, line {number}: expected '{_LINE}', separated by spaces, with finite numbers and decimal "
                    f"points, but found {line.strip()[:120]!r}.{hint}"
                ) from None
            if name in labels:
                rows.append((frame, labels[name], difficult, *corners))
            else:
                others[name] += 1
    table = torch.from_numpy(np.array(rows, np.float64).reshape(-1, 11))
    objects = Objects(table[:, 0].long(), table[:, 1].long(), table[:, 3:].contiguous(), table[:, 2] != 0)
    skipped = f"Skipped {counted(len(short), 'lines')} too short for '{_LINE}'"
    return Noted(objects, [Departure.because(f"{skipped}, from {at} on") for at in short[:1]]), others


def _parse(words: list[str], labels: dict[str, int]) -> tuple[list[float], str, float]:
    """A name may hold spaces, but a known one is followed only by its flag."""
    corners, rest = list(map(float, words[:8])), words[8:]
    is_flagged = len(rest) > 1 and rest[-1].lstrip("-")[:1].isdecimal()
    name = "-".join(rest[:-1] if is_flagged else rest).casefold()
    if not math.isfinite(sum(corners)) or (name not in labels and (rest[0].casefold() in labels or len(rest) > 7)):
        raise ValueError
    if name not in labels and len(rest) == 1 and NUMBER.fullmatch(name) and not any(map(NUMBER.fullmatch, labels)):
        raise ValueError  # a flag without its class
    return corners, name, float(rest[-1]) if is_flagged else 0
