"""The YAML file, and the images and label files that it leads to."""

# pathlib is slow for every image, and raises on a name that is too long or an unknown user.
# ruff: noqa: PTH110, PTH111, PTH112, PTH113, PTH117, PTH118, PTH120

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import yaml

from gpueval.datasets.split import data_folders
from gpueval.datasets.typed_json import number_or_nan
from gpueval.errors import DataError, counted, listing
from gpueval.files import PathLike, naming_failures, read_bytes, read_lines
from gpueval.structures.scores import Noted

_SUFFIXES = ("avif", "bmp", "dng", "heic", "heif", "jp2", "jpeg", "jpg", "mpo", "png", "tif", "tiff", "webp")
_NO_SPLITS = {"path", "names", "nc", "download", "kpt_shape", "flip_idx"}
_MOST_CLASSES = 1_000_000


@dataclass(frozen=True)
class Description:
    """What a YAML file says."""

    path: Path
    content: Mapping[object, Any]

    @classmethod
    def find(cls, root: PathLike | None) -> "Description":
        path = _find_yaml(root)
        try:
            content = yaml.safe_load("\n".join(read_lines(path)))
        except DataError:
            raise
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            mark, fault = getattr(error, "problem_mark", None), getattr(error, "problem", None) or error
            place = f"{path}, line {mark.line + 1}" if mark else path
            raise DataError(f"{place} is not valid YAML: {' '.join(str(fault).split())}.") from None
        if not isinstance(content, dict) or not {"names", "nc"} & content.keys():
            raise DataError(f"{path} has neither names nor nc, so it describes no data set. Pass data.yaml as root=.")
        return cls(path, content)

    @property
    def is_named(self) -> bool:
        return self.content.get("names") is not None

    def class_names(self) -> list[str]:
        names, stated = self.content.get("names"), self.content.get("nc")
        count = number_or_nan(stated)
        if names is None:
            if not (count.is_integer() and 0 < count <= _MOST_CLASSES):
                raise DataError(f"{self.path} has no names, so nc must be the number of classes, not {stated!r:.50}.")
            return [f"class_{label}" for label in range(int(count))]
        if isinstance(names, dict):
            by_label = {str(label): name for label, name in names.items()}
            if lacking := [label for label in range(len(names)) if str(label) not in by_label]:
                raise DataError(f"{self.path}: names lacks class {lacking[0]}. Number the classes from 0, with no gap.")
            names = [by_label[str(label)] for label in range(len(names))]
        if not isinstance(names, list) or not names or any(isinstance(name, list | dict) for name in names):
            raise DataError(
                f"{self.path}: names must be a list, as [cat, dog], or a mapping with a line such as '0: cat' for each "
                "class."
            )
        if stated is not None and count != len(names):
            raise DataError(f"{self.path}: nc is {stated!r:.50}, but names has {len(names)}. Correct one of them.")
        return list(map(str, names))

    def images(self, split: str) -> Noted[list[str]]:
        """Their absolute paths, in order."""
        places = self._places(self._entries(split))
        listed = [_images_at(place, self.path.parent) for place in places.value]
        paths = [path for own in listed for path in own.value]
        notes, distinct = places.warnings + [text for own in listed for text in own.warnings], sorted(set(paths))
        if not paths:
            fault = (
                f"{self.path}: {split} leads to {listing(places.value)}, where no file ends in {listing(_SUFFIXES)}. "
                "It must be the folder of the images, or a text file with the path of one on each line."
            )
            raise DataError(" ".join([fault, *notes]))
        if repeats := len(paths) - len(distinct):
            notes.append(f"{self.path}: {split} has {counted(repeats, 'repeats')} of an image. Each counts once.")
        return Noted(distinct, notes)

    def _entries(self, split: str) -> list[str]:
        splits = {str(key): own for key, own in self.content.items() if key not in _NO_SPLITS and own}
        given = splits.get(split) or (splits.get("validation") if split == "val" else None)
        if given is None:
            there = listing(key for key, own in splits.items() if isinstance(own, str | list)) or "none"
            raise DataError(f"{self.path} has no split {split!r}. Splits there: {there}. Pass split= (--split).")
        entries = given if isinstance(given, list) else [given]
        if not all(isinstance(entry, str | int) for entry in entries):
            raise DataError(f"{self.path}: {split} must be a folder, a text file of image paths, or a list of those.")
        return [_forward(str(entry)) for entry in entries]

    def _places(self, entries: Sequence[str]) -> Noted[list[Path]]:
        """From the first base that has them all."""
        folder, stated, absent = self.path.parent, self.content.get("path"), []
        bases = [start / os.path.expanduser(_forward(str(stated))) for start in _starts(folder)] if stated else []
        # A data set that was moved keeps its old `path`, so the file's own folder comes last.
        for base in dict.fromkeys([*bases, folder]):
            places = [_place(base, entry) for entry in entries]
            if not (lacking := [place for place in places if not os.path.exists(place)]):
                is_moved = bases and base not in bases and not all(map(os.path.isabs, entries))
                note = f"{self.path}: the split is not in the path {stated}, so it was taken from this file's folder."
                return Noted(places, [note] if is_moved else [])
            absent.append(lacking[0])
        download = " gpueval never runs a download entry." if self.content.get("download") else ""
        raise DataError(
            f"{self.path}: cannot find the images. Tried: {listing(dict.fromkeys(absent))}. "
            f"Set path to the data set's folder.{download}"
        )


def label_path(image: str) -> str:
    before, mark, after = image.rpartition(f"{os.sep}images{os.sep}")
    return f"{before}{mark.replace('images', 'labels')}{after.rpartition('.')[0]}.txt"


def _find_yaml(root: PathLike | None) -> Path:
    if not isinstance(root, str | os.PathLike | None):
        raise DataError(f"root must be the path of data.yaml or of its folder, not a {type(root).__name__}.")
    places = data_folders(root)
    for place in places:
        if root is not None and os.path.isfile(place):
            return place
        there = [path for path in sorted(place.glob("[!.]*")) if path.suffix.lower() in (".yaml", ".yml")]
        if found := [path for path in there if path.name == "data.yaml" or len(there) == 1]:
            return found[0]
        if there:
            raise DataError(f"{place} has {listing(path.name for path in there)}. Pass one as root= (--root).")
    raise DataError(
        f"Cannot find data.yaml. Tried: {listing(places)}. Pass the file or its folder as root= (--root), "
        "or set GPUEVAL_DATA."
    )


def _starts(folder: Path) -> Iterator[Path]:
    """Where a relative `path` may start: ours first, and then where Ultralytics looks."""
    yield from (folder, folder.resolve().parent, Path.cwd())
    settings = Path(os.environ.get("YOLO_CONFIG_DIR") or os.path.expanduser("~/.config"))
    for file in (settings / "Ultralytics" / "settings.json", settings / "settings.json"):
        with contextlib.suppress(ValueError, msgspec.DecodeError, LookupError, TypeError):
            yield Path(msgspec.json.decode(read_bytes(file))["datasets_dir"])
    yield from data_folders(None)


def _place(base: Path, entry: str) -> Path:
    with naming_failures("find", base):
        base = Path(os.path.realpath(base))
    place = Path(os.path.normpath(base / os.path.expanduser(entry)))
    return _place(base, entry[3:]) if entry.startswith("../") and not os.path.exists(place) else place


def _images_at(place: Path, described_in: Path) -> Noted[list[str]]:
    if place.is_dir():
        # A link to a folder of images has its labels beside the link, or else beside that folder.
        has_labels = os.path.isdir(os.path.dirname(label_path(str(place / "any.jpg"))))
        return Noted(list(_images_below(place if has_labels else place.resolve())))
    if _is_image(place.name):
        return Noted([str(place)])
    lines = [_forward(line.strip('"')) for line in map(str.strip, read_lines(place)) if line]
    paths = list(filter(_is_image, lines))
    loose = next((path for path in paths if not path.startswith("./") and not os.path.isabs(path)), "")
    start = next((own for own in (Path.cwd(), described_in) if os.path.isfile(own / loose)), place.parent)
    folders = {True: str(place.parent), False: str(start)}
    found = Noted([os.path.normpath(os.path.join(folders[path.startswith("./")], path)) for path in paths])
    if not (others := [repr(line[:100]) for line in lines if not _is_image(line)]):
        return found
    return found.adding(
        f"{place}: left out {counted(len(others), 'lines')} with no image's path: {listing(others, 3)}."
    )


def _images_below(folder: Path) -> Iterator[str]:
    """Hidden files and folders, such as those of macOS and Jupyter, are no part of a data set."""

    def refuse(error: OSError) -> None:
        raise error

    seen = set()
    with naming_failures("list", folder):
        for parent, folders, files in os.walk(folder, onerror=refuse, followlinks=True):
            if (real := os.path.realpath(parent)) in seen:  # a link that leads in a circle
                folders.clear()
                continue
            seen.add(real)
            folders[:] = sorted(name for name in folders if name[0] != ".")
            yield from (f"{parent}{os.sep}{name}" for name in files if name[0] != "." and _is_image(name))


def _is_image(name: str) -> bool:
    return "." in name and name.rpartition(".")[2].lower() in _SUFFIXES


def _forward(path: str) -> str:
    """Of a path that may have been written on Windows."""
    return path.replace("\\", "/")
