"""Finding and reading the ground truth of a split."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain
from pathlib import Path

import numpy as np
import torch

from gpueval.datasets import matlab
from gpueval.datasets.posetrack.documents import Polygon, PoseFile, join, read_pose_file
from gpueval.datasets.split import find_root
from gpueval.errors import DataError, OptionError
from gpueval.files import PathLike, naming_failures
from gpueval.structures.poses import Frames, Truth

_SPLITS = ("train", "val", "test")
_LAYOUTS = ("posetrack_data/annotations", "posetrack_data", "data/posetrack_data", "annotations", ".")
_OUR_OWN = ("result.json", "report.json")  # saved beside the result files
_LEVELS_ABOVE = 4  # the images lie beside posetrack_data


@dataclass(frozen=True)
class Sequences:
    """The frames of some sequences, one sequence after another in the order of their file names."""

    folder: Path
    sequences: list[str]
    offsets: list[int]  # sequence s has the frames from the s-th up to the next
    names: list[str]
    ids: list[int | None]
    truth: Truth

    def frames_of(self, sequence: int) -> range:
        return range(self.offsets[sequence], self.offsets[sequence + 1])


def sequence_files(folder: Path) -> dict[str, Path]:
    """The folder's files by sequence name. PoseTrack17 comes in both forms, and JSON is the quicker."""
    with naming_failures("list", folder):
        paths = sorted(folder.iterdir(), key=lambda path: path.name) if folder.is_dir() else []
    files: dict[str, Path] = {}
    for path in paths:
        if path.suffix.lower() in (".json", ".mat") and not path.name.startswith(".") and path.name not in _OUR_OWN:
            files.setdefault(path.stem, path)
    return files


def find_annotations(root: PathLike | None, year: str, split: str | None) -> tuple[Path, str]:
    """The folder of the sequences' files, and the name of its split."""
    homes = (".", f"posetrack{year}", f"PoseTrack{year}", f"posetrack20{year}", f"PoseTrack20{year}")
    below = [f"{home}/{layout}/{split or 'val'}" for home in homes for layout in _LAYOUTS]

    def fits(folder: Path) -> bool:
        # A data set's top folder may hold a stray JSON file, such as detections.
        is_top = any((folder / inner).is_dir() for inner in ("posetrack_data", "annotations", *_SPLITS))
        return not is_top and bool(sequence_files(folder))

    folder = find_root(root, below, fits, f"the annotations of PoseTrack{year} {split or 'val'}")
    if split is not None and folder.name in _SPLITS and folder.name != split:
        raise OptionError(f"root is the folder of the split {folder.name}, but split is {split!r}. Leave one out.")
    return folder, split or (folder.name if folder.name in _SPLITS else "val")


@matlab.one_reader()
def read_split(folder: Path, files: dict[str, Path]) -> Sequences:
    parts = [_checked(read_pose_file(path, is_truth=True)) for path in files.values()]
    return join_sequences(folder, list(files), parts)


def join_sequences(folder: Path, sequences: list[str], parts: list[PoseFile]) -> Sequences:
    sizes = [len(part.listing.names) for part in parts]
    offsets = [0, *accumulate(sizes)]
    people = join([replace(p.people, frame=p.people.frame + first) for p, first in zip(parts, offsets, strict=False)])

    peopled = np.concatenate([part.peopled for part in parts])
    stated = chain.from_iterable(part.labelled for part in parts)
    labelled = np.array([listed if flag is None else flag for flag, listed in zip(stated, peopled, strict=True)], bool)
    by_frame = [polygons for part in parts for polygons in part.polygons]
    counts = np.array([len(polygons) for polygons in by_frame], np.int64)
    columns = np.arange(offsets[-1]), np.repeat(np.arange(len(parts)), sizes), labelled, peopled
    frames = Frames(*map(torch.from_numpy, (*columns, counts.cumsum() - counts, counts)))

    labels = [
        part.listing.names[frame] or f"{part.listing.label(frame)} of {name}"
        for name, part in zip(sequences, parts, strict=True)
        for frame in range(len(part.listing.names))
    ]
    truth = Truth(labels, frames, people, *_flat_polygons(list(chain.from_iterable(by_frame))))
    names, ids = [n for part in parts for n in part.listing.names], [i for part in parts for i in part.listing.ids]
    return Sequences(folder, sequences, offsets, names, ids, truth)


def image_paths(folder: Path, names: Sequence[str]) -> list[Path]:
    """Where the images should be, given the folder of their ground truth: below the first place that has any."""
    names = [name.replace("\\", "/") for name in names]
    places = [folder, *folder.parents[:_LEVELS_ABOVE]]
    homes = list(dict.fromkeys(name.rpartition("/")[0] or name for name in names))
    usual = next((place.parent for place in places if place.name == "posetrack_data"), folder)
    found = next((place for home in homes for place in places if home and (place / home).exists()), usual)
    return [found / name for name in names]


def _checked(part: PoseFile) -> PoseFile:
    frames = part.listing
    if not frames.complete or not frames.names:
        raise DataError(f"{frames.source} lists no frames, so it is no ground truth. Check root= (--root).")
    if len(homes := {name.replace("\\", "/").rpartition("/")[0] for name in frames.names if name}) > 1:
        raise DataError(
            f"{frames.source} has frames of {len(homes)} folders, but ground truth has one file for each sequence. "
            "Point root= (--root) to the folder of those."
        )
    corners = chain.from_iterable(axis for polygons in part.polygons for polygon in polygons for axis in polygon)
    if not np.isfinite(np.fromiter(corners, np.float64)).all() or part.people.head.isinf().any():
        raise DataError(f"{frames.source} has NaN or infinity in an ignore region or a head box. Correct it.")
    for frame, polygons in enumerate(part.polygons):
        if (part.peopled[frame] or part.labelled[frame]) and any(0 < len(x) < 3 for x, _ in polygons):
            raise DataError(
                f"{frames.source}, frame {frames.label(frame)}: an ignore region has fewer than 3 points. Remove it."
            )
    return part


def _flat_polygons(polygons: list[Polygon]) -> tuple[torch.Tensor, torch.Tensor]:
    offsets = np.array([0, *accumulate(len(x) for x, _ in polygons)], np.int64)
    axes = [np.fromiter(chain.from_iterable(polygon[axis] for polygon in polygons), np.float64) for axis in (0, 1)]
    return torch.from_numpy(offsets), torch.from_numpy(np.stack(axes, 1))
