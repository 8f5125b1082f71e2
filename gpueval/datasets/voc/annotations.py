"""The VOC folder layout: image lists, annotations and images."""

import contextlib
import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import torch

from gpueval.datasets.split import data_folders, find_root, require_distinct
from gpueval.errors import DataError, listing
from gpueval.files import PathLike, read_bytes, read_lines
from gpueval.structures.tables import Objects

CLASSES = (
    "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow",
    "diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor",
)  # fmt: skip

OFFICIAL_FRAMES = {
    "2007": {"train": 2501, "val": 2510, "trainval": 5011, "test": 4952},
    "2012": {"train": 5717, "val": 5823, "trainval": 11540, "test": 10991},
}

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_FLAGS = {"": False, "0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
_IMAGE_SUFFIXES = [case(suffix) for case in (str.lower, str.upper) for suffix in (".jpg", ".jpeg", ".png", ".bmp")]
_CLASS_FLAG = re.compile(r"\s+(-1|0|1)$")


def find_voc(root: PathLike | None, year: str) -> Path:
    return find_root(
        root,
        [f"VOC{year}", f"VOCdevkit/VOC{year}", f"VOC/VOCdevkit/VOC{year}"],
        lambda folder: (folder / "ImageSets").is_dir(),
        f"VOC{year}, a folder that holds Annotations and ImageSets",
        " download=True (--download) fetches it.",
    )


def download_voc(root: PathLike | None, year: str, split: str) -> None:
    """Fetch the split through torchvision, unless it is already there."""
    with contextlib.suppress(DataError):
        if _split_file(find_voc(root, year), split).is_file():
            return
    from torchvision.datasets import VOCDetection

    folder = data_folders(root)[0]
    # torchvision unpacks to VOCdevkit/VOC<year>, and root may already end in part of that.
    if folder.parts[-2:] == ("VOCdevkit", f"VOC{year}"):
        folder = folder.parent
    if folder.name == "VOCdevkit":
        folder = folder.parent
    try:
        VOCDetection(str(folder), year=year, image_set=split, download=True)
    except (OSError, RuntimeError, ValueError) as error:
        raise DataError(f"Cannot download VOC{year} {split} to {folder}: {error}. Fetch it and pass root=.") from error


def _split_file(root: Path, split: str) -> Path:
    return root / "ImageSets" / "Main" / f"{split}.txt"


def read_split(root: Path, split: str) -> list[str]:
    path = _split_file(root, split)
    if not path.is_file():
        others = sorted((other.stem for other in path.parent.glob("*.txt")), key=lambda name: ("_" in name, name))
        there = listing(others, 8) or "none"
        raise DataError(f"There is no split {split!r}: {path} is missing. Splits there: {there}.")
    return read_image_list(path)


def read_image_list(path: Path) -> list[str]:
    ids = [line.strip() for line in read_lines(path) if line.strip()]
    if all(map(_CLASS_FLAG.search, ids)):
        ids = [_CLASS_FLAG.sub("", line) for line in ids]
    return require_distinct(ids, path)


def annotation_paths(root: Path, ids: Sequence[str]) -> list[str]:
    return [f"{root}/Annotations/{name}.xml" for name in ids]


def image_path(root: Path, name: str) -> Path:
    """The image's file, or where it should be."""
    spellings = (root / "JPEGImages" / f"{name}{suffix}" for suffix in _IMAGE_SUFFIXES)
    return next(filter(Path.is_file, spellings), root / "JPEGImages" / f"{name}.jpg")


def read_objects(paths: Sequence[str], categories: Sequence[str]) -> tuple[Objects, Counter[str]]:
    """The objects of the given classes, and how often each other name occurs."""
    labels = {name.casefold(): label for label, name in enumerate(categories)}
    rows: list[tuple[float, ...]] = []
    others: Counter[str] = Counter()
    for frame, path in enumerate(paths):
        for number, element in enumerate(_parse(path).findall("object"), 1):
            try:
                name, *values = _read_object(element)
            except ValueError as error:
                raise DataError(f"{path}, object {number}: {error}") from None
            label = labels.get(name.casefold())
            if label is None:
                others[name] += 1
            else:
                rows.append((frame, label, *values))
    table = torch.from_numpy(np.array(rows, np.float64).reshape(-1, 7))
    return Objects(table[:, 0].long(), table[:, 1].long(), table[:, 3:].contiguous(), table[:, 2].bool()), others


def _parse(path: str) -> ElementTree.Element:
    try:
        annotation = ElementTree.fromstring(read_bytes(path).lstrip(b" \t\r\n"))
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        if isinstance(error, DataError):
            raise DataError(f"{error} Every id in the image list needs an annotation file.") from None
        raise DataError(f"{path} is not valid XML ({error}). It may be cut short, or not in UTF-8.") from None
    if annotation.tag != "annotation":
        raise DataError(f"{path} is not a VOC annotation: it starts with <{annotation.tag}>, not <annotation>.")
    return annotation


def _read_object(element: ElementTree.Element) -> tuple[str, bool, float, float, float, float]:
    # Only direct children count: a <part> has a name and a box of its own.
    name, box = element.findtext("name", "").strip(), element.find("bndbox")
    if not name or box is None:
        raise ValueError("it needs a <name> and a <bndbox>.")
    flag = element.findtext("difficult", "")
    difficult = _FLAGS.get(flag.strip().lower())
    if difficult is None:
        raise ValueError(f"<difficult> must be 0 or 1, not {flag!r}.")
    corners = [box.findtext(corner, "") for corner in _CORNERS]
    try:
        x1, y1, x2, y2 = map(float, corners)
    except ValueError:
        x1 = y1 = x2 = y2 = math.nan
    if not math.isfinite(x1 + y1 + x2 + y2):
        raise ValueError(f"<bndbox> needs a number in each of {listing(_CORNERS)}, but holds {corners}.")
    return name, difficult, x1, y1, x2, y2
