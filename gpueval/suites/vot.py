"""The short-term challenges of VOT2016 to VOT2019."""

from collections.abc import Sequence
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gpueval.datasets.tracking import vot_results
from gpueval.datasets.tracking.rows import SHAPES_OR_MARKERS, Rows
from gpueval.datasets.tracking.videos import Video, entries, split_tracks
from gpueval.datasets.tracking.vot import OFFICIAL_FRAMES, OFFICIAL_SEQUENCES, image_size, read_vot, size_warnings
from gpueval.engine.session import Session
from gpueval.errors import OptionError, listing, require_count
from gpueval.files import PathLike
from gpueval.structures.evidence import Evidence
from gpueval.structures.scores import Scores
from gpueval.structures.tracks import TAGS, Tracks
from gpueval.suites.tracking import TrackingSuite, runs_in_memory
from gpueval.tasks.labels import Classes
from gpueval.tasks.tracking.lockstep import Run
from gpueval.tasks.tracking.protocols.vot.scoring import (
    EAO_INTERVALS,
    ONE_PASS,
    VotScorer,
    running_polygons,
    start_boxes,
)


class VotSuite(TrackingSuite):
    convention = "pysot"

    def __init__(
        self,
        name: str,
        session: Session,
        root: PathLike | None,
        split: str | None,
        limit: int | None,
        sequences: Sequence[str] | None = None,
        eao_interval: Sequence[int] | None = None,
    ) -> None:
        self.benchmark = name
        interval = EAO_INTERVALS[name] if eao_interval is None else _interval(eao_interval)
        super().__init__(session, read_vot(root, name, sequences, limit), split, "baseline")
        tags = np.zeros((len(TAGS), self.frames), bool)
        for video, first in zip(self.videos, self.first_frames, strict=True):
            for row, tag in zip(tags, TAGS, strict=True):
                values = video.tags.get(tag, [])[: len(video)]  # a short list leaves the rest untagged
                row[first : first + len(values)] = np.array(values, bool)
        sizes = torch.tensor([image_size(video) for video in self.videos], device=session.device)
        self.protocol = VotScorer(self.names, sizes, tags, interval)
        self.details["eao_interval"] = list(interval)
        if (len(self.videos), self.frames) != (OFFICIAL_SEQUENCES, OFFICIAL_FRAMES[name]):
            self.not_comparable(
                f"Scored a subset or another year's data, {self.frames:,} frames, "
                f"where {name} has {OFFICIAL_FRAMES[name]:,} in {OFFICIAL_SEQUENCES} sequences"
            )
        if interval != EAO_INTERVALS[name]:
            self.not_comparable(f"EAO's interval is not that of {name}")

    def _read_files(self, path: Path) -> list[list[Rows]]:
        return vot_results.read_results(path, self.videos)

    def _read_memory(self, video: Video, runs: Any) -> list[Rows]:
        given = runs_in_memory(video, runs, SHAPES_OR_MARKERS)
        return [vot_results.checked_run(video, f"The prediction for {video.name}", run) for run in given]

    def _check_runs(self, runs: list[list[Rows]]) -> None:
        pairs = zip(self.names, runs, strict=True)
        if odd := [name for name, own in pairs if not all(map(vot_results.follows_restarts, own))]:
            self.not_comparable(f"In {listing(odd, 5)}, markers depart from VOT's 2, 0, 0, 0, 0, 1 after a failure")

    def run(self, model: Any, classes: Classes | None, repetitions: int | None = None, **options: Any) -> Tracks:
        require_count("repetitions", repetitions, least=1)
        if repetitions is None and getattr(model, "is_deterministic", None) is False:
            self.warnings.append("The tracker says that it is not deterministic. VOT then asks for repetitions=15.")
        runs = []
        for video, first_frame in zip(self.videos, self.first_frames, strict=True):
            paths, truth = video.frames(), running_polygons(video.truth.kind, video.truth.region)
            self.warnings += size_warnings(video, paths[0])
            boxes = start_boxes(truth)
            runs += [Run(video.name, number, first_frame, paths, boxes, truth) for number in range(repetitions or 1)]
        return self._track(model, classes, runs, **options)

    def score(self, predictions: Tracks) -> Scores:
        self._note_blanks(predictions)
        counts = self._repetitions(predictions)
        self.details["repetitions"] = most = max(counts)
        if fewer := [name for name, count in zip(self.names, counts, strict=True) if count < most]:
            self.not_comparable(f"There are fewer than {most} repetitions of {listing(fewer)}")
        scores = self.protocol.score(predictions, self.targets, self.session.backend)
        self.comparable &= not any(ONE_PASS in text for text in scores.warnings)
        return scores

    def _repetitions(self, tracks: Tracks) -> list[int]:
        runs_of_frames = torch.zeros_like(self.targets.frame).index_add_(0, tracks.frame, torch.ones_like(tracks.frame))
        return list(map(int, runs_of_frames.cpu().numpy()[self.first_frames]))

    def evidence(self, predictions: Tracks) -> Evidence:
        truth = {"sizes": self.protocol.sizes, "tags": torch.from_numpy(self.protocol.tags)}
        settings = {"eao_interval": list(self.protocol.interval)}
        return self._evidence("vot", predictions, truth, settings, benchmark=self.benchmark)

    def write(self, predictions: Tracks, folder: Path) -> None:
        vot_results.write_results(folder, self.videos, split_tracks(self.videos, predictions))

    def retire_files(self, predictions: Tracks, folder: Path) -> None:
        if old := vot_results.retire_repetitions(folder, self.videos, self._repetitions(predictions)):
            self.warnings.append(f"An earlier run's further repetitions were renamed: {listing(old, 3)}.")
        self._note_others(
            folder, [entry.name for entry in entries(folder / "baseline") if entry.name not in self.names]
        )


def _interval(value: Any) -> tuple[int, int]:
    whole = isinstance(value, list | tuple) and len(value) == 2 and all(isinstance(end, Integral) for end in value)
    if not whole or not 1 <= value[0] <= value[1]:
        raise OptionError(f"eao_interval must be two rising run lengths such as (100, 356), not {value!r}.")
    return int(value[0]), int(value[1])
