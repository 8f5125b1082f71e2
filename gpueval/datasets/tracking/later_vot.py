"""VOT2018's long-term challenge and VOT2020: VOT's folders, with other rows and other results."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gpueval.datasets.options import VideoFormat
from gpueval.datasets.split import judge_size, name_key
from gpueval.datasets.tracking import vot, vot_results
from gpueval.datasets.tracking.layouts import described, find_layout
from gpueval.datasets.tracking.lookalikes import refuse_other_benchmarks
from gpueval.datasets.tracking.one_pass import ListedSplit
from gpueval.datasets.tracking.regions import read_regions, regions_from, regions_text
from gpueval.datasets.tracking.rows import SHAPES, SHAPES_OR_MARKERS, Rows, read_numbers, read_rows, rows_from
from gpueval.datasets.tracking.split import STAGES_FILE
from gpueval.datasets.tracking.videos import (
    Readers,
    Video,
    entries,
    listed_names,
    require_rows,
    split_tracks,
    times_text,
)
from gpueval.errors import DataError, listing
from gpueval.files import PathLike, write_file
from gpueval.options import Settings
from gpueval.structures.scores import Noted
from gpueval.structures.tracks import BOX, FAILED, POLYGON, STARTED, Tracks

_OFFICIAL_SEQUENCES = {"vot2018-lt": 35, "vot2020": 60}
_FOLDERS = {"vot2018-lt": ("VOT2018-LT", "VOT2018_LT", "LTB35"), "vot2020": ("VOT2020",)}


def later_vot(root: PathLike | None, title: str) -> Readers:
    def video(name: str) -> Video:
        path = (folder := source / name) / "groundtruth.txt"
        refuse_other_benchmarks(folder, title)
        truth = require_rows(read_regions(path) if title == "vot2020" else read_rows(path, SHAPES), path)
        anchors = _read_anchors(folder / "anchor.value", len(truth)) if title == "vot2020" else []
        return Video(source, name, truth, partial(vot.images_of, folder), size=vot.read_size(folder), anchors=anchors)

    titles = [*_FOLDERS[title], *(f"{own}/sequences" for own in _FOLDERS[title]), "sequences"]
    source = find_layout(root, titles, ["*/groundtruth.txt"], f"{titles[0]}'s sequence folders with groundtruth.txt")
    if not source.is_file():
        return {name: partial(video, name) for name in listed_names(source)}
    if title == "vot2020":
        raise DataError(f"{source} cannot hold VOT2020's masks and anchors. Pass the folder of its sequences.")
    return described(source, title, SHAPES)


def _read_anchors(path: Path, frames: int) -> list[tuple[int, int]]:
    if not path.is_file():
        raise DataError(f"{path} is missing. VOT2020 starts its runs at the anchors in it. Is this an earlier year's?")
    values = np.nan_to_num(read_numbers(path, blank=0))
    if len(values) < frames or values[frames:].any() or not values.any():
        raise DataError(f"{path} has {len(values)} values for {frames} frames, and needs an anchor. Copy it again.")
    return [(int(frame), 1 if values[frame] > 0 else -1) for frame in np.flatnonzero(values)]


class _LaterSplit(ListedSplit):
    def __init__(self, options: VideoFormat, settings: Settings) -> None:
        self.hold(self.choose(later_vot, options.edition, options, settings))
        self.truth.columns["sizes"] = torch.tensor(list(map(vot.image_size, self.videos)))
        official = [_OFFICIAL_SEQUENCES[self.title]]
        self.warnings = judge_size(self.scored, len(self.names.names), official, self.title, "sequences")
        self.warnings += self.check_images()

    def other_results(self, folder: Path) -> list[str]:
        return [entry.name for entry in entries(folder / self.name) if entry.name not in self.ids]


class LongTermSplit(_LaterSplit):
    splits = ("longterm",)

    def __init__(self, options: VideoFormat, settings: Settings, blank: float) -> None:
        """`blank` is the confidence that an empty line stands for."""
        super().__init__(options, settings)
        self.blank, rows = blank, self.truth.rows
        self.truth.columns["absent"] = rows.region[:, :BOX].isnan().any(1)

    def read_runs(self, given: Path | Sequence[object]) -> Noted[list[list[Rows]]]:
        if not isinstance(given, Path):
            return Noted([[_with_confidence(*own)] for own in zip(self.videos, given, strict=True)])
        files = vot_results.find_repetitions(given, self.videos, self.name, binary=True)
        return Noted(
            [[self._read_run(video, file) for file in own] for video, own in zip(self.videos, files, strict=True)]
        )

    def _read_run(self, video: Video, path: Path) -> Rows:
        rows = read_regions(path) if path.suffix == ".bin" else read_rows(path, SHAPES_OR_MARKERS)
        vot_results.require_length(video, path, len(rows))
        if rows.points is not None:
            raise DataError(f"{path} holds masks or polygons of other than four vertices. Convert them to boxes.")
        if not (file := vot_results.confidence_file(path)).is_file():
            raise DataError(
                f"{file} is missing. Long-term tracking is scored by the tracker's confidence in each frame."
            )
        confidence = read_numbers(file, self.blank)
        if len(confidence) < len(video) or np.nan_to_num(confidence[len(video) :]).any():
            raise DataError(
                f"{file} has {len(confidence)} lines, but {video.name} has {len(video)} frames. "
                "It needs a line for each, of which the first is empty."
            )
        return _without_restarts(replace(rows, confidence=confidence[: len(video)]), path)

    def write(self, folder: Path, predictions: Tracks) -> list[str]:
        vot_results.write_results(folder / self.name, self.videos, split_tracks(self.videos, predictions))
        self.write_stages(folder, predictions)
        return []

    def result_files(self, folder: Path) -> list[Path]:
        runs = (path for name in self.ids for path in vot_results.files_of(folder / self.name / name, binary=True))
        return [*runs, folder / STAGES_FILE]


def _with_confidence(video: Video, values: Any) -> Rows:
    """Rows in memory end in their confidence, which a marker may lack."""
    owner = f"The predictions for {video.name}"
    try:
        rows = [np.ravel(row.tolist() if torch.is_tensor(row) else row).astype(float).tolist() for row in values]
    except (TypeError, ValueError):
        raise DataError(f"{owner} must be rows of numbers, not {values!r:.80}.") from None
    if bare := [number for number, row in enumerate(rows, 1) if len(row) in (0, BOX, POLYGON)]:
        raise DataError(f"{owner}, row {bare[0]}: the confidence is missing. Give x, y, w, h, confidence.")
    vot_results.require_length(video, f"The prediction for {video.name}", len(rows))
    confidence = np.array([row.pop() if len(row) > 1 else np.nan for row in rows])
    return _without_restarts(replace(rows_from(rows, SHAPES_OR_MARKERS, owner), confidence=confidence), owner)


def _without_restarts(run: Rows, source: object) -> Rows:
    if len(marked := np.flatnonzero(np.isin(run.kind[1:], (STARTED, FAILED)))):
        raise DataError(
            f"{source}, row {marked[0] + 2}: the marker {run.kind[marked[0] + 1]} is of a run with restarts. "
            "This benchmark never restarts a tracker: run it again without."
        )
    return run


class AnchorSplit(_LaterSplit):
    splits = ("baseline",)

    def read_runs(self, given: Path | Sequence[object]) -> Noted[list[list[Rows]]]:
        if isinstance(given, Path):
            files = self._find_files(vot_results.experiment_folder(given, self.name))
            found = [[(str(file), read_regions(file)) for file in own] for own in files]
        else:
            found = [_runs_from(*own) for own in zip(self.videos, given, strict=True)]
        for video, own in zip(self.videos, found, strict=True):
            for anchor, (source, run) in zip(video.anchors, own, strict=True):
                _check_run(video, anchor, source, run)
        return Noted([[run for _, run in own] for own in found])

    def _find_files(self, folder: Path) -> list[list[Path]]:
        homes, files, missing = {name_key(own.name): own for own in entries(folder)}, list[list[Path]](), []
        for video in self.videos:
            home = homes.get(name_key(video.name), folder / video.name)
            present, stems = {own.name for own in entries(home)}, _stems(home.name, video)
            if any(re.fullmatch(r".*_001\.(txt|bin)", name) for name in present) and f"{stems[0]}.txt" not in present:
                raise DataError(
                    f"{home} holds runs with restarts, as VOT2016 to VOT2019 make. VOT2020 starts runs at anchors, "
                    "and its EAO is another measure: run the tracker on it."
                )
            names = [[name for name in (f"{stem}.txt", f"{stem}.bin") if name in present] for stem in stems]
            if twice := next((own for own in names if len(own) > 1), None):
                raise DataError(f"{home} holds both {' and '.join(twice)}. Keep the one that is meant.")
            missing += [f"{stem}.txt" for stem, own in zip(stems, names, strict=True) if not own]
            files.append([home / own[0] for own in names if own])
        if missing:
            raise DataError(
                f"{folder} lacks {listing(missing, 5)}. Expected baseline/<sequence>/<sequence>_<anchor>.txt or .bin "
                "for each anchor. To score only some sequences, pass sequences= (--sequences)."
            )
        return files

    def write(self, folder: Path, predictions: Tracks) -> list[str]:
        for video, own in zip(self.videos, split_tracks(self.videos, predictions), strict=True):
            for stem, (rows, seconds) in zip(_stems(video.name, video), own, strict=True):
                write_file(folder / self.name / video.name / f"{stem}.txt", regions_text(rows))
                write_file(folder / self.name / video.name / f"{stem}_time.value", times_text([seconds]))
        self.write_stages(folder, predictions)
        return []

    def result_files(self, folder: Path) -> list[Path]:
        stems = (f"{video.name}/{stem}" for video in self.videos for stem in _stems(video.name, video))
        own = (folder / self.name / f"{stem}{end}" for stem in stems for end in (".txt", ".bin", "_time.value"))
        return [*own, folder / STAGES_FILE]


def _stems(name: str, video: Video) -> list[str]:
    return [f"{name}_{anchor:08}" for anchor, _ in video.anchors]


def _runs_from(video: Video, runs: Any) -> list[tuple[str, Rows]]:
    if not isinstance(runs, list | tuple) or len(runs) != len(video.anchors):
        frames = listing(anchor for anchor, _ in video.anchors)
        raise DataError(f"The predictions for {video.name} must be a list with a run for each anchor, at {frames}.")
    sources = [f"The run of {video.name} from frame {anchor}" for anchor, _ in video.anchors]
    return [(source, regions_from(run, source)) for source, run in zip(sources, runs, strict=True)]


def _check_run(video: Video, anchor: tuple[int, int], source: str, run: Rows) -> None:
    if len(run) != (wanted := len(video.frames_from(*anchor))):
        way = "forward" if anchor[1] > 0 else "backward"
        raise DataError(f"{source} has {len(run)} rows, but {video.name} has {wanted} frames {way} from that anchor.")
    if run.kind[0] != STARTED:
        raise DataError(f"{source} must begin with the marker 1, for the frame of its anchor.")
    _without_restarts(run, source)
