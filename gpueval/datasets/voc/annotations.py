"""The VOC folder layout: image lists, annotations and images."""

import contextlib
import math
import re
from collections import Counter
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gpueval.datasets.split import data_folders, find_root, require_distinct, without_ending
from gpueval.datasets.typed_json import number_or_nan
from gpueval.errors import DataError, counted, listing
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

_OBJECT = ("object", "Object", "OBJECT")
_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_FLAGS = {"": False, "0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
_IMAGE_KINDS = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".tif", ".tiff")
_IMAGE_SUFFIXES = [case(suffix) for case in (str.lower, str.upper) for suffix in _IMAGE_KINDS]
_EXPORTED = ("train", "valid", "val", "test")
_CLASS_FLAG = re.compile(r"\s+(-1|0|1)$")


def find_voc(root: PathLike | None, year: str) -> Path:
    return find_root(
        root,
        [f"VOC{year}", f"VOCdevkit/VOC{year}", f"VOC/VOCdevkit/VOC{year}"],
        lambda folder: (folder / "ImageSets").is_dir() or (root is not None and _is_export(folder)),
        f"VOC{year}, a folder that holds Annotations and ImageSets, or XML files beside their images",
        " download=True (--download) fetches it.",
    )


def _is_export(folder: Path) -> bool:
    """Labelling tools write no lists. Roboflow has a folder for each split, with each XML beside its photograph."""
    return any(_annotated(folder / name) for name in ("Annotations", "", *_EXPORTED))


def _annotated(folder: Path) -> list[str]:
    return sorted(_stems(folder, [".xml"]))


def _stems(folder: Path, suffixes: Sequence[str]) -> set[str]:
    return {path.stem for path in folder.glob("[!.]*") if path.suffix.lower() in suffixes}


def unannotated(root: Path, ids: Sequence[str]) -> list[str]:
    """The warning about an export's images without an XML file. No list says whether they belong to the split."""
    images = set() if (root / "ImageSets").is_dir() else _stems(_below(root, "JPEGImages"), _IMAGE_KINDS)
    if not (absent := sorted(images.difference(ids))):
        return []
    return [
        f"Left out {counted(len(absent), 'images')} without an XML file, such as {listing(absent, 3)}. "
        "If they show no object, give each an empty <annotation/>, so that false positives on them count."
    ]


def open_split(root: Path, split: str | None, usual: str) -> tuple[Path, str, list[str]]:
    """The folder to read the split from, its name, and its ids."""
    if (root / "ImageSets").is_dir():
        return root, split or usual, read_split(root, split or usual)
    names = [split or usual, *["valid"] * (split in (None, "val")), *["val", "test"] * (split is None)]
    for name in names:
        if ids := _annotated(root / name):
            return root / name, name, ids
    if (ids := _annotated(_below(root, "Annotations"))) and split in (None, root.name):
        return root, root.name, ids
    there = listing(name for name in _EXPORTED if _annotated(root / name)) or "none, so leave split out"
    raise DataError(f"There is no split {names[0]!r} in {root}. Splits there: {there}.")


def _below(root: Path, name: str) -> Path:
    return root / name if (root / name).is_dir() or (root / "ImageSets").is_dir() else root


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
    ids = read_image_list(path)
    if without_ending(ids[0]) == ids[0] or Path(annotation_paths(root, ids[:1])[0]).is_file():
        return ids
    return require_distinct([without_ending(re.split(r"[/\\]", name)[-1]) for name in ids], path)


def read_image_list(path: Path) -> list[str]:
    ids = [line.strip() for line in read_lines(path) if line.strip()]
    if all(map(_CLASS_FLAG.search, ids)):
        ids = [_CLASS_FLAG.sub("", line) for line in ids]
    return require_distinct(ids, path)


def annotation_paths(root: Path, ids: Sequence[str]) -> list[str]:
    folder = _below(root, "Annotations")
    paths = [f"{folder}/{name}.xml" for name in ids]
    if (root / "ImageSets").is_dir():
        return paths
    capitals = {path.stem: str(path) for path in folder.glob("*.XML")}
    return list(map(capitals.get, ids, paths))


def image_path(root: Path, name: str) -> Path:
    """The image's file, or where it should be."""
    spellings = (folder / f"{name}{suffix}" for folder in (root / "JPEGImages", root) for suffix in _IMAGE_SUFFIXES)
    return next(filter(Path.is_file, spellings), None) or _below(root, "JPEGImages") / f"{name}.jpg"


def read_objects(paths: Sequence[str], categories: Sequence[str]) -> tuple[Objects, Counter[str]]:
    """The objects of the given classes, and how often each other name occurs."""
    labels = {name.casefold(): label for label, name in enumerate(categories)}
    rows: list[tuple[float, ...]] = []
    others: Counter[str] = Counter()
    for frame, path in enumerate(paths):
        for number, element in enumerate(_parse(path).iterchildren(*_OBJECT), 1):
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


def read_size(path: str) -> tuple[float, float]:
    """The width and height that an annotation states, or NaN."""
    size = _children(_children(_parse(path)).get("size", ()))
    return number_or_nan(_text(size, "width")), number_or_nan(_text(size, "height"))


@cache
def _parser() -> Any:
    from lxml import etree

    return etree.XMLParser(remove_comments=True, remove_pis=True, remove_blank_text=True)


def _parse(path: str) -> Any:
    from lxml import etree

    try:
        annotation = etree.fromstring(read_bytes(path).lstrip(b" \t\r\n"), _parser())
    except DataError as error:
        raise DataError(f"{error} Every id in the image list needs an annotation file.") from None
    except etree.XMLSyntaxError as error:
        advice = (
            "It may be cut short, have a bare & for &amp;, or be in another encoding than UTF-8 and not declare it."
        )
        raise DataError(f"{path} is not valid XML ({' '.join(error.msg.split())}). {advice}") from None
    if annotation.tag.lower() != "annotation":
        raise DataError(f"{path} is not a VOC annotation: it starts with <{annotation.tag}>, not <annotation>.")
    return annotation


def _children(element: Any) -> dict[str, Any]:
    """The first of each name, in whatever case. Not their own children: a <part> has a name and a box too."""
    return {child.tag.lower(): child for child in reversed(element)}


def _text(children: dict[str, Any], name: str) -> str:
    return (children[name].text or "") if name in children else ""


def _read_object(element: Any) -> tuple[str, bool, float, float, float, float]:
    children = _children(element)
    if not (name := _text(children, "name").strip()) or "bndbox" not in children:
        raise ValueError("it needs a <name> and a <bndbox>.")
    flag, box = _text(children, "difficult"), _children(children["bndbox"])
    difficult = _FLAGS.get(flag.strip().lower())
    if difficult is None:
        raise ValueError(f"<difficult> must be 0 or 1, not {flag!r}.")
    corners = [_text(box, corner) for corner in _CORNERS]
    try:
        x1, y1, x2, y2 = map(float, corners)
    except ValueError:
        x1 = y1 = x2 = y2 = math.nan
    if not math.isfinite(x1 + y1 + x2 + y2):
        raise ValueError(f"<bndbox> needs a number in each of {listing(_CORNERS)}, but holds {corners}.")
    return name, difficult, x1, y1, x2, y2
