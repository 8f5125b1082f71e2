"""Data of one benchmark that is passed as another's, whose rules would give a plausible wrong number."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from gpueval.datasets.split import data_folders
from gpueval.datasets.tracking.official import official_list
from gpueval.datasets.tracking.otb_catalogue import TARGETS
from gpueval.datasets.tracking.videos import Video, holds
from gpueval.errors import DataError, listing
from gpueval.files import PathLike
from gpueval.structures.scores import Departure

# Files in a sequence's folder that only one family of benchmarks has.
_SIGNS = {
    "full_occlusion.txt": "lasot or lasot-ext",
    "out_of_view.txt": "lasot or lasot-ext",
    "cover.label": "got10k",
    "absence.label": "got10k",
    "language.txt": "tnl2k",
    "anchor.value": "vot2020",
}
_LAYOUTS = {f"{depth}{name}": owner for name, owner in _SIGNS.items() for depth in ("*/", "*/*/")}
_LAYOUTS |= {"anno/UAV123": "uav123", "*/30/*.txt": "nfs", "TEST/anno": "trackingnet", "TRAIN_*/anno": "trackingnet"}


def refuse_other_benchmarks(folder: Path, title: str) -> None:
    for name, owner in _SIGNS.items():
        if owner != title and (folder / name).exists():
            raise DataError(
                f"{folder} holds {name}, which the rules of {title} would ignore. It looks like {owner}: "
                "use that benchmark, or remove the file if these rules are meant."
            )


def layout_advice(root: PathLike | None) -> str:
    """Follows an error about a data set that is not there."""
    folders = data_folders(root) if root is not None else []
    owners = (owner for folder in folders for pattern, owner in _LAYOUTS.items() if holds(folder, pattern))
    return f" It looks like {owner}: use that benchmark." if (owner := next(owners, None)) else ""


def otb_warnings(videos: Sequence[Video]) -> list[str]:
    """Of the videos in OTB's layout that are not OTB's. Raises for one that has a start box alone."""
    own, notes = [video for video in videos if video.name not in TARGETS], []
    for title in ("lasot", "lasot-ext", "tnl2k", "uav123", "nfs", "got10k-val") if own else ():
        listed = official_list(title)
        if alike := [v.name for v in own if v.name in listed and listed[v.name].frames in (None, len(v))]:
            notes.append(
                f"By name and length, {listing(alike, 3)} may be of {title.removesuffix('-val')}, "
                "whose rules differ from OTB's. If so, use that benchmark."
            )
    advice = "For ranges of one folder use uav123, and for hidden labels got10k or trackingnet."
    return notes + spare_images(own, advice)


def spare_images(videos: Iterable[Video], advice: str) -> list[str]:
    """Raises for a video that has a start box alone."""
    spare = [video for video in videos if len(video.find_frames()) > len(video)]
    for video in spare:
        if len(video) == 1:
            video.frames()
    names = listing((video.name for video in spare), 3)
    note = f"There are more images than rows of ground truth in {names}, and only the first count. {advice}"
    return [Departure(note)] * bool(spare)
