"""VOC result files: one for each class, or one for each image."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from gpueval.datasets.split import without_ending
from gpueval.datasets.text_rows import line_of_row, read_named_rows
from gpueval.errors import DataError, listing
from gpueval.files import write_file
from gpueval.structures.tables import Detections

_CLASS_LINE = "id score xmin ymin xmax ymax"
_IMAGE_LINE = "class score xmin ymin xmax ymax"


def read_results(
    path: Path, ids: Sequence[str], categories: Sequence[str], year: str, split: str, needed: int
) -> Detections:
    """Read a folder, or a pattern with {} for the class. Per-image files must cover the first `needed` ids."""
    if "{}" in path.name:
        return read_class_files([path.with_name(path.name.replace("{}", in_file_name(c))) for c in categories], ids)
    if not path.is_dir():
        problem = "is a file" if path.exists() else "does not exist"
        raise DataError(f"{path} {problem}. Results are a folder with one text file for each class or image.")
    for below in ("", f"results/VOC{year}/Main", f"VOC{year}/Main", "Main", "results"):
        folder = path / below
        files = sorted(file for file in folder.glob("*.[tT][xX][tT]") if not file.name.startswith("."))
        by_class = _class_files(files, categories, split)
        if any(by_class.values()):
            return read_class_files(_one_for_each(by_class, folder, split), ids)
        by_image = {file.stem: file for file in files}
        if not by_image.keys().isdisjoint(ids):
            return _read_image_files(by_image, ids, categories, needed, folder)
    raise DataError(
        f"{path} holds no result files. Expected one for each class, such as {file_name(categories[0], split)} "
        f"or {categories[0]}.txt, or one for each image, such as {ids[0]}.txt."
    )


def read_class_files(files: Sequence[Path], ids: Sequence[str]) -> Detections:
    frames = {name: frame for frame, name in enumerate(ids)}
    advice = f"is not in the image list, whose ids look like {ids[0]!r}. Check the split and the leading zeros."
    parts = []
    for label, file in enumerate(files):
        names, numbers = read_named_rows(file, _CLASS_LINE)
        if names and names[0] not in frames and without_ending(names[0]) in frames:
            names = list(map(without_ending, names))
        parts.append(table_of(look_up(names, frames, file, "image id", advice), label, numbers))
    return Detections.cat(parts)


def write_class_files(
    folder: Path, detections: Detections, ids: Sequence[str], categories: Sequence[str], split: str
) -> None:
    for category, text in zip(categories, class_texts(detections, ids, len(categories)), strict=True):
        write_file(folder / file_name(category, split), text)


def class_texts(detections: Detections, ids: Sequence[str], classes: int) -> Iterator[str]:
    """Devkit files in row order and with every digit, so that they score exactly as the table does."""
    detections = detections.to("cpu")
    line = "{} {}" + " {}" * detections.box.shape[1] + "\n"
    for label in range(classes):
        own = detections.where(detections.label == label)
        rows = zip(own.frame.tolist(), own.score.tolist(), own.box.tolist(), strict=True)
        yield "".join(line.format(ids[frame], score, *box) for frame, score, box in rows)


def file_name(category: str, split: str) -> str:
    return f"comp4_det_{in_file_name(split)}_{in_file_name(category)}.txt"


def in_file_name(text: str) -> str:
    """Escape what would leave the folder, or what some file system refuses."""
    return re.sub(r'[\x00-\x1f/\\:*?"<>|]', lambda found: f"%{ord(found[0]):02X}", text)


def _class_files(files: Sequence[Path], categories: Sequence[str], split: str) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {category: [] for category in categories}
    # Longest first, so that det_test_traffic_light.txt is not taken for the class "light".
    endings = sorted(((in_file_name(c).casefold(), c) for c in categories), key=lambda pair: -len(pair[0]))
    for file in files:
        stem = file.stem.casefold()
        for ending, category in endings:
            if stem.endswith(ending) and re.fullmatch(r"((.*_)?det_(.*_)?|comp[34]_(.*_)?)?", stem[: -len(ending)]):
                found[category].append(file)
                break
    marker = f"det_{in_file_name(split)}_".casefold()
    if not any(marker in file.name.casefold() for own in found.values() for file in own):
        return found
    # Set aside only the files that name another split.
    return {
        category: [f for f in own if marker in f.name.casefold() or not re.search("det_.+_", f.stem[: -len(category)])]
        for category, own in found.items()
    }


def _one_for_each(by_class: Mapping[str, list[Path]], folder: Path, split: str) -> list[Path]:
    if missing := [category for category, files in by_class.items() if not files]:
        raise DataError(
            f"{folder} has no result file for {listing(missing)}. Each class needs one, such as "
            f"{file_name(missing[0], split)}; an empty file means no detections."
        )
    for category, files in by_class.items():
        if len(files) > 1:
            raise DataError(
                f"{folder} has several result files for {category}: {listing(file.name for file in files)}. "
                f"Name one set with {{}} for the class, as in {folder / file_name('{}', split)}."
            )
    return [files[0] for files in by_class.values()]


def _read_image_files(
    by_image: Mapping[str, Path], ids: Sequence[str], categories: Sequence[str], needed: int, folder: Path
) -> Detections:
    if missing := [f"{name}.txt" for name in ids[:needed] if name not in by_image]:
        raise DataError(f"{folder} lacks {listing(missing, 5)}. Each image needs a file, if only an empty one.")
    if unknown := sorted(by_image.keys() - set(ids)):
        raise DataError(f"{folder} has ids that are not in the image list: {listing(unknown, 5)}. Check the split.")
    labels = {category.casefold(): label for label, category in enumerate(categories)}
    advice = f"is none of {listing(categories)}."
    parts = []
    for frame, name in enumerate(ids[:needed]):
        names, numbers = read_named_rows(by_image[name], _IMAGE_LINE)
        label = look_up([own.casefold() for own in names], labels, by_image[name], "class", advice)
        parts.append(table_of(frame, label, numbers))
    return Detections.cat(parts)


def look_up(names: list[str], numbers: Mapping[str, int], file: Path, field: str, advice: str) -> NDArray[np.int64]:
    try:
        return np.fromiter(map(numbers.__getitem__, names), np.int64, len(names))
    except KeyError as error:
        name = error.args[0]
        raise DataError(f"{file}, line {line_of_row(file, names.index(name))}: {field} {name!r} {advice}") from None


def table_of(
    frame: NDArray[np.int64] | int, label: NDArray[np.int64] | int, numbers: NDArray[np.float64]
) -> Detections:
    frames, labels = (np.full(len(numbers), column, np.int64) for column in (frame, label))
    return Detections(*map(torch.from_numpy, (frames, labels, numbers[:, 0].copy(), numbers[:, 1:].copy())))
