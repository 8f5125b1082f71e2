"""OTB-100 and its subsets."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gpueval.datasets.images import read_rgb
from gpueval.datasets.tracking import otb_results
from gpueval.datasets.tracking.otb import read_otb
from gpueval.datasets.tracking.otb_catalogue import TARGETS
from gpueval.datasets.tracking.otb_starts import SHIFTS, TRE_RUNS, shifted_box, temporal_starts
from gpueval.datasets.tracking.rows import BOXES, Rows
from gpueval.datasets.tracking.videos import Video, split_tracks
from gpueval.engine.session import Session
from gpueval.errors import DataError, OptionError, listing, require_choice
from gpueval.files import PathLike
from gpueval.structures.evidence import Evidence
from gpueval.structures.scores import Scores
from gpueval.structures.tracks import Tracks
from gpueval.suites.tracking import TrackingSuite, runs_in_memory
from gpueval.tasks.labels import Classes
from gpueval.tasks.tracking.checks import box_form, candidates, misplaced
from gpueval.tasks.tracking.lockstep import Run
from gpueval.tasks.tracking.protocols.otb.scoring import OtbScorer

_RUN_COUNTS = {"ope": 1, "tre": TRE_RUNS, "sre": len(SHIFTS)}
_SEVERAL_RUNS = "Only the first of several runs was scored. For TRE's, pass protocol='tre'."


class OtbSuite(TrackingSuite):
    def __init__(
        self,
        name: str,
        session: Session,
        root: PathLike | None,
        split: str | None,
        limit: int | None,
        convention: str | None = None,
        sequences: Sequence[str] | None = None,
        protocol: str = "ope",
        round_boxes: bool = False,
    ) -> None:
        self.experiment = protocol.lower() if isinstance(protocol, str) else protocol
        require_choice("protocol", self.experiment, _RUN_COUNTS)
        self.convention = convention or ("pysot" if self.experiment == "ope" else "matlab")
        if self.experiment != "ope" and self.convention == "pysot":
            raise OptionError(f"pysot has no {self.experiment.upper()}. Leave convention out, or pass 'matlab'.")
        if round_boxes not in (True, False):
            raise OptionError(f"round_boxes must be True or False, not {round_boxes!r}.")
        super().__init__(session, read_otb(root, name, sequences, limit), split, "test")
        attributes = {
            attribute: [number for number, video in enumerate(self.videos) if attribute in video.attributes]
            for attribute in sorted({attribute for video in self.videos for attribute in video.attributes})
        }
        self.protocol = OtbScorer(self.names, attributes, self.convention, bool(round_boxes))
        self.details |= {"protocol": self.experiment, "round_boxes": bool(round_boxes)}

        official = {title: target.frames for title, target in TARGETS.items() if name in target.benchmarks}
        if set(self.names) != official.keys():
            self.not_comparable(f"Scored a subset or another list than the {len(official)} targets of {name}")
        elif odd := [video.name for video in self.videos if len(video) != official[video.name]]:
            self.not_comparable(f"The ground truth of {listing(odd)} does not have the official length")

    def _read_files(self, path: Path) -> list[list[Rows]]:
        found = otb_results.read_results(path, self.videos, self.experiment)
        return [self._fitted(video, *own) for video, own in zip(self.videos, found, strict=True)]

    def _read_memory(self, video: Video, runs: Any) -> list[Rows]:
        return self._fitted(video, "The prediction", runs_in_memory(video, runs, BOXES))

    def _check_runs(self, runs: list[list[Rows]]) -> None:
        if self.experiment == "ope":
            self.warnings += box_form(self.videos, runs)
        elif names := misplaced(self.videos, runs, self.experiment):
            fault = f"The runs of {listing(names)} are cut short, or do not start where the toolkit's do"
            if self.experiment == "tre" and all(n in TARGETS and "otb2013" not in TARGETS[n].benchmarks for n in names):
                self.warnings.append(f"{fault}. Published runs of targets added in 2015 start elsewhere too.")
            else:
                self.not_comparable(fault)

    def _fitted(self, video: Video, source: str, runs: list[Rows]) -> list[Rows]:
        if self.experiment == "ope":
            if len(runs) > 1 and _SEVERAL_RUNS not in self.warnings:
                self.warnings.append(_SEVERAL_RUNS)
            return otb_results.fit_runs(video, source, runs, "ope")
        for other, count in _RUN_COUNTS.items():
            if other != self.experiment and len(runs) == count:
                raise DataError(
                    f"{source} has {count} of the {_RUN_COUNTS[self.experiment]} runs that protocol="
                    f"{self.experiment!r} makes on {video.name}. Did you mean protocol={other!r}?"
                )
        if len(runs) != _RUN_COUNTS[self.experiment]:
            self.not_comparable(f"{video.name} has {len(runs)} runs and not {_RUN_COUNTS[self.experiment]}")
        return otb_results.fit_runs(video, source, runs, self.experiment)

    def run(self, model: Any, classes: Classes | None, shift_start: bool = False, **options: Any) -> Tracks:
        shift, runs = np.array([0.5, 0.5, 0, 0]) * bool(shift_start), []
        for video, first_frame in zip(self.videos, self.first_frames, strict=True):
            paths = video.frames()
            for number, (row, box) in enumerate(self._starts(video, paths[0])):
                runs.append(Run(video.name, number, first_frame + row, paths[row:], (box + shift)[None]))
        self.details["shift_start"] = bool(shift_start)
        return self._track(model, classes, runs, **options)

    def _starts(self, video: Video, first_image: Path) -> Iterator[tuple[int, Any]]:
        boxes, allowed = video.truth.region[:, :4], candidates(video)
        if self.experiment == "ope":
            rows = [0] if np.isfinite(boxes[0]).all() and (boxes[0, 2:] > 0).all() else []
        else:
            rows = temporal_starts(allowed, len(video)) if self.experiment == "tre" else allowed[:1]
        if not rows:
            need = "that leaves 20 frames" if self.experiment == "tre" else "at its start"
            raise DataError(f"{video.name} has no valid box {need}. Check its ground truth, or leave it out.")
        if self.experiment == "sre":
            height, width, _ = read_rgb(first_image).shape
            return ((rows[0], shifted_box(boxes[rows[0]].tolist(), shift, width, height)) for shift in SHIFTS)
        return ((row, boxes[row]) for row in rows)

    def score(self, predictions: Tracks) -> Scores:
        self._note_blanks(predictions)
        return self.protocol.score(predictions, self.targets, self.session.backend)

    def evidence(self, predictions: Tracks) -> Evidence:
        settings = {
            "protocol": self.experiment,
            "convention": self.convention,
            "round_boxes": self.protocol.round_boxes,
        }
        return self._evidence("otb", predictions, {}, settings, attributes=self.protocol.attributes)

    def write(self, predictions: Tracks, folder: Path) -> None:
        otb_results.write_results(folder, self.videos, split_tracks(self.videos, predictions), self.experiment)

    def retire_files(self, predictions: Tracks, folder: Path) -> None:
        self._note_others(folder, otb_results.other_results(folder, self.videos))
