"""Finding KITTI's folders, frame lists and result files."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from gpueval.datasets.split import data_folders, find_root, require_distinct, without_ending
from gpueval.errors import DataError, listing
from gpueval.files import PathLike, naming_failures, read_lines

OFFICIAL_FRAMES = {"train": 3712, "val": 3769, "trainval": 7481, "test": 7518}

_BELOW = ("kitti", "KITTI", "object", "kitti/object", "KITTI/object")
SPLIT_NOTE = ".kitti-split"  # beside a saved `data` folder; splits share their frame ids
_PARTS = ("training", "testing")


def is_test(split: str) -> bool:
    return split == "test" or Path(split).name == "test.txt"


def find_part(root: PathLike | None, split: str) -> Path:
    """The folder that holds label_2, calib, image_2 and velodyne: `training`, or `testing` for the test split."""
    part, needed = ("testing", ("calib", "image_2")) if is_test(split) else ("training", ("label_2",))
    if root is not None:
        root = data_folders(root or ".")[0]
        root = root.parent if root.name == "label_2" else root
        root = root.parent if root.name in _PARTS else root
    return find_root(
        root,
        [part, *(f"{step}/{part}" for step in _BELOW)],
        lambda folder: any((folder / name).is_dir() for name in needed) and (not is_test(split) or folder.name == part),
        f"KITTI's object data, a folder that holds {part}/{needed[0]}",
    )


def read_split(part: Path, split: str) -> list[str]:
    """The ids in ImageSets/<split>.txt, or in the file that `split` names. Without one, trainval and test are all."""
    folders = [folder / "ImageSets" for folder in (part.parent, part, part.parent.parent)]
    paths = [Path(split).expanduser()] if split.endswith(".txt") else [folder / f"{split}.txt" for folder in folders]
    for path in paths:
        if path.is_file():
            return read_ids(path)
    whole = {"trainval": {"label_2": ".txt"}, "test": {"calib": ".txt", "image_2": ".png"}}.get(split, {})
    for folder, ending in ((part / name, ending) for name, ending in whole.items() if (part / name).is_dir()):
        stems = sorted(name[: -len(ending)] for name in file_names(folder) if name.endswith(ending) and name[0] != ".")
        if stems:  # among numbered frames, a name without any digit is a file such as classes.txt
            return [stem for stem in stems if re.search(r"\d", stem)] or stems
    others = listing(sorted(other.stem for folder in folders for other in folder.glob("*.txt"))) or "none"
    raise DataError(
        f"There is no split {split!r}: {paths[0]} is missing. Splits there: {others}. KITTI's download has no lists; "
        "copy ImageSets from your toolkit, pass a list's path as split, or score every label with split='trainval'."
    )


def frame_id(value: object) -> str:
    """Six digits, however many zeros a spreadsheet or an integer has lost, and no file ending."""
    text = without_ending(str(value).strip())
    return text.zfill(6) if text.isdigit() else text


def file_names(folder: Path) -> set[str]:
    with naming_failures("read", folder):
        return set(os.listdir(folder))  # noqa: PTH208 - several times as fast as iterdir


def frame_files(folder: Path, ids: Sequence[str], suffix: str, why: str) -> list[str]:
    """As strings, since making a Path costs half as much as reading one of these files."""
    present = file_names(folder) if folder.is_dir() else set()
    if missing := [name + suffix for name in ids if name + suffix not in present]:
        raise DataError(f"{folder} lacks {listing(missing, 5)}. {why}")
    return [f"{folder}{os.sep}{name}{suffix}" for name in ids]


def result_files(path: Path, ids: Sequence[str]) -> list[str]:
    if not path.is_dir():
        problem = "is a file" if path.exists() else "does not exist"
        forms = f"a folder with a text file for each frame, like {ids[0]}.txt, or a toolkit's result.pkl"
        raise DataError(f"{path} {problem}. Results are {forms}.")
    wanted = {f"{name}.txt" for name in ids}
    folders = [path / below for below in ("", "data", "final_result/data")]
    folders = [path / "data"] if (path / SPLIT_NOTE).is_file() else [own for own in folders if own.is_dir()]
    counts = {folder: len(wanted & file_names(folder)) for folder in folders}
    if len(whole := [folder for folder in counts if counts[folder] == len(wanted)]) > 1:
        raise DataError(f"{whole[0]} and {whole[1]} both hold results for every frame. Pass the inner one, or move it.")
    folder = max(counts, key=counts.__getitem__)
    why = "Each frame of the split needs a file; an empty one means no detections."
    return frame_files(
        folder, ids, ".txt", f"Pass {pickled} itself." if (pickled := path / "result.pkl").is_file() else why
    )


def read_ids(path: Path) -> list[str]:
    ids = []
    for number, line in enumerate(read_lines(path), 1):
        if re.search(r"[\s/\\,;\"]", line.strip()):
            raise DataError(f"{path}, line {number}: expected one frame id, such as 000123, not {line.strip()!r:.100}.")
        if line.strip():
            ids.append(frame_id(line))
    return require_distinct(ids, path)
