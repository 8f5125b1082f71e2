"""What the suites of OTB and VOT share."""

import os
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

from gpueval.datasets.tracking.rows import Rows, rows_from
from gpueval.datasets.tracking.videos import Video, as_targets, as_tracks, name_key
from gpueval.engine.session import Session
from gpueval.errors import DataError, OptionError, listing, require_choice
from gpueval.structures.evidence import Columns, Evidence
from gpueval.structures.tracks import BOX, Targets, Tracks
from gpueval.suites.base import Suite
from gpueval.tasks.labels import Classes
from gpueval.tasks.tracking.lockstep import Run
from gpueval.tasks.tracking.running import run_tracker


class TrackingSuite(Suite[Tracks]):
    def __init__(self, session: Session, videos: list[Video], split: str | None, only_split: str) -> None:
        super().__init__(session)
        self.split = split or only_split
        require_choice("split", self.split, [only_split])
        self.videos, self.names = videos, [video.name for video in videos]
        *self.first_frames, self.frames = accumulate(map(len, videos), initial=0)
        self.targets = as_targets(videos).to(session.device)
        self.details["sequences"] = self.names

    @abstractmethod
    def _read_files(self, path: Path) -> list[list[Rows]]:
        """Each video's runs."""

    @abstractmethod
    def _read_memory(self, video: Video, runs: Any) -> list[Rows]: ...

    @abstractmethod
    def _check_runs(self, runs: list[list[Rows]]) -> None:
        """Warn of results that did not follow the protocol."""

    def read(self, predictions: Any, classes: Classes | None) -> Tracks:
        _refuse_classes(classes)
        if isinstance(predictions, str | os.PathLike):
            runs = self._read_files(Path(predictions).expanduser())
        elif isinstance(predictions, Mapping):
            given = {name_key(str(name)): rows for name, rows in predictions.items()}
            if len(given) < len(predictions):
                raise DataError("The predictions name a sequence twice, ignoring case and separators. Keep one.")
            if missing := [name for name in self.names if name_key(name) not in given]:
                raise DataError(f"No predictions for {listing(missing)}. To score only some, pass sequences=.")
            runs = [self._read_memory(video, given[name_key(video.name)]) for video in self.videos]
        else:
            raise DataError(
                f"Cannot score a {type(predictions).__name__}. "
                "Pass a tracker's folder of results, or a mapping from each sequence's name to its rows."
            )
        self._check_runs(runs)
        return as_tracks(self.videos, runs).to(self.session.device)

    def input_files(self) -> dict[str, list[Path]]:
        return {"images": [path for video in self.videos for path in video.frames()]}

    def _track(self, model: Any, classes: Classes | None, runs: Sequence[Run], **options: Any) -> Tracks:
        _refuse_classes(classes)
        tracks = run_tracker(self.session, model, runs, **options)
        timed = tracks.seconds[~tracks.seconds.isnan()].cpu().numpy()
        self.details |= {"seed": options.get("seed", 0), "frames_per_second": len(timed) / float(timed.sum())}
        return tracks

    def _evidence(
        self, family: str, tracks: Tracks, truth: Columns, settings: dict[str, Any], **facts: Any
    ) -> Evidence:
        tables: dict[str, Targets | Columns] = {"targets": self.targets} | {name: {name: truth[name]} for name in truth}
        facts |= {"sequences": self.names, "root": str(self.videos[0].source.absolute())}
        return Evidence.of(family, tables, {"tracks": tracks}, settings, **facts)

    def _note_others(self, folder: Path, others: Sequence[str]) -> None:
        if others:
            self.warnings.append(f"{folder} also holds another run's results for {listing(others, 3)}.")

    def _note_blanks(self, tracks: Tracks) -> None:
        if count := int(((tracks.kind >= BOX) & ~tracks.region[:, :BOX].isfinite().all(1)).sum()):
            self.warnings.append(f"{count:,} of the tracker's {len(tracks):,} boxes are NaN or infinite.")


def runs_in_memory(video: Video, value: Any, widths: Sequence[int]) -> list[Rows]:
    """One run's rows, or a list of runs."""
    try:
        # The rows of one run hold only numbers, but each of several runs has a row that holds more.
        several = any(_is_row(item) for item in value[0])
    except (TypeError, IndexError, KeyError):
        several = False
    return [rows_from(run, widths, f"The predictions for {video.name}") for run in (value if several else [value])]


def _is_row(item: Any) -> bool:
    return isinstance(item, list | tuple) or getattr(item, "ndim", 0) > 0


def _refuse_classes(classes: Classes | None) -> None:
    if classes is not None:
        raise OptionError("A single-object tracker has no classes. Did you mean sequences?")
