"""GOT-10k and TrackingNet, whose test sets only a server can score, and the zip files that those take."""

import io
import re
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from gpueval.datasets.images import read_image_shape
from gpueval.datasets.options import VideoFormat
from gpueval.datasets.split import find_root, judge_size
from gpueval.datasets.tracking import vot_results
from gpueval.datasets.tracking.layouts import read_boxes, text_files
from gpueval.datasets.tracking.one_pass import ListedSplit, OnePassSplit
from gpueval.datasets.tracking.rows import BOXES, Rows, read_flags, read_plain, read_rows
from gpueval.datasets.tracking.split import STAGES_FILE, runs_in_memory
from gpueval.datasets.tracking.videos import Readers, Video, entries, holds, listed_names, numbered_images, split_tracks
from gpueval.errors import DataError, listing
from gpueval.files import PathLike, read_bytes, write_file
from gpueval.options import Settings
from gpueval.structures.scores import Noted
from gpueval.structures.tracks import Tracks

SUBMISSION = "submission.zip"


def _split_folder(root: PathLike | None, titles: Sequence[str], split: str, pattern: str) -> Path:
    def fits(folder: Path) -> bool:
        return folder.name == split and holds(folder, pattern)

    below = [split, *(f"{title}/{split}" for title in titles)]
    return find_root(root, below, fits, f"{titles[0]}'s {split}/{pattern}", " For another split, pass split=.")


def got10k(root: PathLike | None, title: str) -> Readers:
    """`title` is got10k-val or got10k-test."""

    def video(name: str) -> Video:
        folder, truth = source / name, read_boxes(source / name / "groundtruth.txt")
        found = Video(source, name, truth, partial(numbered_images, folder))
        if source.name == "test":
            return found
        visible = read_flags(folder / "cover.label", len(truth), "rows of groundtruth.txt", spare=0)
        return replace(found, size=_resolution(folder, found), absent=~visible)

    titles = "GOT-10k", "GOT10k", "got10k", "got-10k"
    source = _split_folder(root, titles, title.removeprefix("got10k-"), "*/groundtruth.txt")
    return {name: partial(video, name) for name in listed_names(source)}


def _resolution(folder: Path, video: Video) -> tuple[int, int]:
    if not (path := folder / "meta_info.ini").is_file() and (images := video.find_frames()):
        return read_image_shape(images[0])[::-1]
    if not (found := re.search(r"resolution\s*[:=]\s*\(\s*(\d{1,9})\s*,\s*(\d{1,9})\s*\)", read_plain(path))):
        raise DataError(f"{path} lacks the line 'resolution: (width, height)', to which GOT-10k clips the boxes.")
    return int(found[1]), int(found[2])


def trackingnet(root: PathLike | None, title: str) -> Readers:
    """`title` is trackingnet-TEST, or trackingnet-TRAIN_0 and on."""

    def video(name: str, path: Path) -> Video:
        return Video(source, name, read_boxes(path), partial(numbered_images, source / "frames" / name), first_image=0)

    source = _split_folder(root, ("TrackingNet", "trackingnet"), title.removeprefix("trackingnet-"), "anno/*.txt")
    return {name: partial(video, name, path) for name, path in text_files(source / "anno").items()}


class _ServedSplit(ListedSplit):
    server: str

    def open(self, videos: list[Video]) -> None:
        self.labelled = self.name.lower() != "test"
        self.hold(videos if self.labelled else list(map(self._over_all_images, videos)))
        self.warnings += self.check_images() if self.labelled else []

    def _over_all_images(self, video: Video) -> Video:
        """NaN after the start box. A copy that lacks images is found now, and not by the server."""
        count, listed = len(video.find_frames()), self.listed.get(video.name)
        if count and listed and count != listed.frames:
            raise DataError(f"{video.name} has {count} images, but the server expects {listed.frames}. Copy it again.")
        boxes = np.full((max(count, 1), 4), np.nan)
        boxes[0] = video.truth.region[0, :4]
        return replace(video, truth=Rows.of_boxes(boxes))

    def require_labels(self) -> None:
        if not self.labelled:
            raise DataError(
                f"The split {self.name} of {self.edition} has a box for each first frame alone, so only its server can "
                f"score it: {self.server}. evaluate(save=...) writes the zip to upload. "
                f"Here, split={next(own for own in self.splits if own != self.name)!r} can be scored."
            )

    def submit(self, folder: Path, files: Iterable[Path], tracks: Tracks) -> list[str]:
        if self.labelled:
            return []
        with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
            for path in filter(Path.is_file, files):
                archive.writestr(path.relative_to(folder).as_posix(), read_bytes(path))
        write_file(folder / SUBMISSION, buffer.getvalue())
        notes = [f"Upload {SUBMISSION} to {self.server}."]
        if missing := [name for name in self.listed if name not in self.ids]:
            notes = [f"{SUBMISSION} lacks {listing(missing, 3)}, and the server needs all {len(self.listed)}."]
        if lost := int(_is_lost(tracks).sum()):
            notes.append(f"{lost:,} of the {len(tracks):,} boxes to submit were NaN or infinite, and count as misses.")
        return notes


def _is_lost(tracks: Tracks) -> torch.Tensor:
    return ~tracks.region[:, :4].isfinite().all(1, keepdim=True)


class Got10kSplit(_ServedSplit):
    splits, server = ("val", "test"), "http://got-10k.aitestunion.com"

    def __init__(self, options: VideoFormat, settings: Settings) -> None:
        self.open(self.choose(got10k, f"got10k-{self.choose_split(settings)}", options, settings))
        self.warnings += self.judge()
        if self.labelled:
            self.truth.columns["sizes"] = torch.tensor([video.size for video in self.videos])

    def read_runs(self, given: Path | Sequence[object]) -> Noted[list[list[Rows]]]:
        self.require_labels()
        if isinstance(given, Path):
            files = vot_results.find_repetitions(given, self.videos, "")
            found = [[(str(file), read_rows(file, BOXES)) for file in own] for own in files]
        else:
            pairs = zip(self.videos, given, strict=True)
            found = [[("The prediction", run) for run in runs_in_memory(*own, BOXES)] for own in pairs]
        for video, own in zip(self.videos, found, strict=True):
            for source, run in own:
                vot_results.require_length(video, source, len(run))
        return Noted([[run for _, run in own] for own in found])

    def write(self, folder: Path, predictions: Tracks) -> list[str]:
        # One NaN would make the toolkit's AO NaN. A box of zeros misses just as well.
        tracks = replace(predictions, region=predictions.region.masked_fill(_is_lost(predictions), 0))
        vot_results.write_results(folder, self.videos, split_tracks(self.videos, tracks))
        self.write_stages(folder, predictions)
        return self.submit(folder, self._files(folder), predictions)

    def _files(self, folder: Path) -> list[Path]:
        return [path for name in self.ids for path in vot_results.files_of(folder / name)]

    def result_files(self, folder: Path) -> list[Path]:
        return [*self._files(folder), folder / STAGES_FILE, *[folder / SUBMISSION] * (not self.labelled)]

    def other_results(self, folder: Path) -> list[str]:
        return [own.name for own in entries(folder) if own.name in self.names.names and own.name not in self.ids]


class TrackingNetSplit(_ServedSplit, OnePassSplit):
    splits, server, exact_names = (
        ("TEST", *(f"TRAIN_{number}" for number in range(12))),
        "https://tracking-net.org",
        True,
    )

    def __init__(self, options: VideoFormat, settings: Settings) -> None:
        self.open(self.choose(trackingnet, f"trackingnet-{self.choose_split(settings)}", options, settings))
        listed = len(text_files(self.videos[0].source / "anno"))
        self.warnings += judge_size(self.scored, listed, [], self.name, "sequences")

    def read_runs(self, given: Path | Sequence[object]) -> Noted[list[list[Rows]]]:
        self.require_labels()
        return super().read_runs(given)

    def write(self, folder: Path, predictions: Tracks) -> list[str]:
        files = (folder / f"{name}.txt" for name in self.ids)
        return super().write(folder, predictions) + self.submit(folder, files, predictions)

    def result_files(self, folder: Path) -> list[Path]:
        return [*super().result_files(folder), *[folder / SUBMISSION] * (not self.labelled)]
