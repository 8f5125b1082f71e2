"""What all splits of videos share, and those of OTB and of VOT2016 to VOT2019."""

import os
from abc import abstractmethod
from collections.abc import Hashable, Sequence
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gpueval.datasets.options import VideoFormat
from gpueval.datasets.split import Split, judge_size, name_key
from gpueval.datasets.tracking import otb_results, vot, vot_results
from gpueval.datasets.tracking.lookalikes import otb_warnings
from gpueval.datasets.tracking.official import judge_list
from gpueval.datasets.tracking.otb import read_otb
from gpueval.datasets.tracking.otb_catalogue import TARGETS
from gpueval.datasets.tracking.otb_starts import SHIFTS, TRE_RUNS, check_starts
from gpueval.datasets.tracking.rows import BOXES, SHAPES_OR_MARKERS, Rows, rows_from
from gpueval.datasets.tracking.videos import AllImages, Video, as_targets, as_tracks, entries, split_tracks, stages_text
from gpueval.datasets.tracking.vot_results import checked_run, follows_restarts
from gpueval.errors import DataError, listing, require_choice
from gpueval.files import write_file
from gpueval.options import Settings
from gpueval.structures.scores import Departure, Noted
from gpueval.structures.tracks import TAGS, TimedTracks, Tracks, VideoTruth

_RUN_COUNTS = {"ope": 1, "tre": TRE_RUNS, "sre": len(SHIFTS)}
STAGES_FILE = "stage_times.csv"


class VideoSplit(Split[Tracks]):
    ids: list[str]
    truth: VideoTruth
    unit = "sequences"

    def hold(self, videos: list[Video]) -> None:
        self.videos, self.ids, self.scored = videos, [video.name for video in videos], len(videos)
        *self.first_frames, self.frames = accumulate(map(len, videos), initial=0)
        self.truth = VideoTruth(as_targets(videos), self.ids, facts={"root": str(videos[0].source.absolute())})
        for name in sorted({attribute for video in videos for attribute in video.attributes}):
            self.truth.attributes[name] = [n for n, video in enumerate(videos) if name in video.attributes]

    @abstractmethod
    def read_runs(self, given: Path | Sequence[object]) -> Noted[list[list[Rows]]]:
        """Each video's runs, from a tracker's folder or from each video's rows in memory."""

    def read(self, given: Any) -> Noted[Tracks]:
        source = Path(given).expanduser() if isinstance(given, str | os.PathLike) else given
        return self.read_runs(source).map(partial(as_tracks, self.videos))

    def write_stages(self, folder: Path, predictions: Tracks) -> None:
        if isinstance(predictions, TimedTracks):
            write_file(folder / STAGES_FILE, stages_text(self.videos, predictions))

    def input_files(self) -> dict[str, Sequence[Path]]:
        return {"images": AllImages([video.frames() for video in self.videos])}

    def key(self, name: Hashable) -> Hashable:
        return name_key(str(name))

    def locate(self, names: Sequence[Hashable]) -> Noted[list[int]]:
        """Only the chosen videos were read, so another name is no surprise."""
        places = {self.key(name): place for place, name in enumerate(self.ids)}
        keys = list(map(self.key, names))
        if missing := listing((self.ids[place] for key, place in places.items() if key not in keys), 5):
            raise DataError(f"No predictions for {missing}. To score only some sequences, pass sequences=.")
        return Noted([places.get(key, -1) for key in keys])

    def orders(self) -> list[Sequence[int]]:
        return []


class OtbSplit(VideoSplit):
    name = "test"

    def __init__(self, options: VideoFormat, settings: Settings, experiment: str, for_pytracking: bool) -> None:
        require_choice("split", settings.split or self.name, [self.name])
        self.hold(read_otb(settings.root, options.edition, options.sequences, settings.limit))
        self.experiment, self.for_pytracking = experiment, for_pytracking
        official = {name: target.frames for name, target in TARGETS.items() if options.edition in target.benchmarks}
        self.warnings = [*judge_list(self.videos, official, options.edition, "targets"), *otb_warnings(self.videos)]

    def read_runs(self, given: Path | Sequence[object]) -> Noted[list[list[Rows]]]:
        if isinstance(given, Path):
            found = otb_results.read_results(given, self.videos, self.experiment)
        else:
            found = [("The prediction", runs_in_memory(*own, BOXES)) for own in zip(self.videos, given, strict=True)]
        pairs = list(zip(self.videos, found, strict=True))
        notes = dict.fromkeys(note for video, own in pairs for note in self._check_count(video, *own))
        runs = [otb_results.fit_runs(video, *own, self.experiment) for video, own in pairs]
        return Noted(runs, [*notes, *check_starts(self.videos, runs, self.experiment)])

    def _check_count(self, video: Video, source: str, runs: list[Rows]) -> list[str]:
        if len(runs) == (wanted := _RUN_COUNTS[self.experiment]):
            return []
        if self.experiment == "ope":
            return ["Only the first of several runs was scored. For TRE's, pass protocol='tre'."]
        if other := next((name for name, count in _RUN_COUNTS.items() if count == len(runs)), None):
            raise DataError(
                f"{source} has {len(runs)} of the {wanted} runs that protocol={self.experiment!r} makes on "
                f"{video.name}. Did you mean protocol={other!r}?"
            )
        return [Departure.because(f"{video.name} has {len(runs)} runs and not {wanted}")]

    def write(self, folder: Path, predictions: Tracks) -> list[str]:
        otb_results.write_results(folder, self.videos, runs := split_tracks(self.videos, predictions), self.experiment)
        if self.for_pytracking:
            otb_results.write_for_pytracking(folder, self.videos, runs)
        self.write_stages(folder, predictions)
        return []

    def result_files(self, folder: Path) -> list[Path]:
        return [*otb_results.file_names(folder, self.videos, self.experiment), folder / STAGES_FILE]

    def other_results(self, folder: Path) -> list[str]:
        others = set(map(name_key, TARGETS)) - set(map(name_key, self.ids))
        return [file.name for file in entries(folder) if name_key(file.stem) in others and file.is_file()]


class VotSplit(VideoSplit):
    name = "baseline"

    def __init__(self, options: VideoFormat, settings: Settings) -> None:
        require_choice("split", settings.split or self.name, [self.name])
        self.hold(vot.read_vot(settings.root, options.edition, options.sequences, settings.limit))
        tags = np.zeros((len(TAGS), self.frames), bool)
        for video, first in zip(self.videos, self.first_frames, strict=True):
            for row, tag in zip(tags, TAGS, strict=True):
                values = video.tags.get(tag, [])[: len(video)]  # a short list leaves the rest untagged
                row[first : first + len(values)] = np.array(values, bool)
        sizes, edition = torch.tensor(list(map(vot.image_size, self.videos))), options.edition
        self.truth.columns.update(sizes=sizes, tags=torch.from_numpy(tags))
        self.truth.facts["benchmark"] = edition
        by_count = judge_size(self.scored, self.scored, [vot.OFFICIAL_SEQUENCES], edition, "sequences")
        self.warnings = judge_size(self.frames, self.frames, [vot.OFFICIAL_FRAMES[edition]], edition) or by_count

    def read_runs(self, given: Path | Sequence[object]) -> Noted[list[list[Rows]]]:
        if isinstance(given, Path):
            runs = vot_results.read_results(given, self.videos)
        else:
            own = ((v, runs_in_memory(v, rows, SHAPES_OR_MARKERS)) for v, rows in zip(self.videos, given, strict=True))
            runs = [[checked_run(v, f"The prediction for {v.name}", run) for run in several] for v, several in own]
        odd = [name for name, own in zip(self.ids, runs, strict=True) if not all(map(follows_restarts, own))]
        reason = f"In {listing(odd, 5)}, markers depart from VOT's 2, 0, 0, 0, 0, 1 after a failure"
        return Noted(runs, [Departure.because(reason)] if odd else [])

    def write(self, folder: Path, predictions: Tracks) -> list[str]:
        vot_results.write_results(folder / "baseline", self.videos, split_tracks(self.videos, predictions))
        self.write_stages(folder, predictions)
        return []

    def result_files(self, folder: Path) -> list[Path]:
        runs = (path for name in self.ids for path in vot_results.files_of(folder / "baseline" / name))
        return [*runs, folder / STAGES_FILE]

    def other_results(self, folder: Path) -> list[str]:
        return [entry.name for entry in entries(folder / "baseline") if entry.name not in self.ids]


def runs_in_memory(video: Video, value: Any, widths: Sequence[int]) -> list[Rows]:
    """One run's rows, or a list of runs."""
    try:
        # The rows of one run hold only numbers, but each of several runs has a row that holds more.
        several = any(isinstance(item, list | tuple) or getattr(item, "ndim", 0) > 0 for item in value[0])
    except (TypeError, IndexError, KeyError):
        several = False
    return [rows_from(run, widths, f"The predictions for {video.name}") for run in (value if several else [value])]
