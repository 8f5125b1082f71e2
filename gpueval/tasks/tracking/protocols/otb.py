"""OTB's success and precision curves."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from gpueval.datasets.images import read_rgb
from gpueval.datasets.tracking.otb_starts import SHIFTS, candidates, shifted_box, temporal_starts
from gpueval.datasets.tracking.split import VideoSplit
from gpueval.datasets.tracking.videos import Video
from gpueval.errors import DataError
from gpueval.structures.scores import Noted, Scores
from gpueval.structures.tracks import Targets, Tracks, VideoTruth
from gpueval.tasks.tracking.adapters.single import SingleTracker
from gpueval.tasks.tracking.lockstep import Run
from gpueval.tasks.tracking.options import OtbRules
from gpueval.tasks.tracking.protocols import with_evidence
from gpueval.tasks.tracking.protocols.one_pass import OnePassProtocol, Start
from gpueval.tasks.tracking.protocols.success import (
    CONVENTIONS,
    OVERLAPS,
    PIXELS,
    Errors,
    Metrics,
    Tally,
    area,
    curve_scores,
    match_boxes,
)

_METRICS: Metrics = {
    "success_auc": ("success", area),
    "precision@20": ("precision", 20),
    "success@0.5": ("success", 10),
}
_PYTRACKING = (
    "The tracker has pytracking's interface, but was scored by pysot's rules. pytracking cuts boxes to whole pixels: "
    "pass convention='pytracking' for its numbers, or convention='pysot' to keep these."
)


class OtbProtocol(OnePassProtocol[OtbRules]):
    headline = overlap_metric = "success_auc"

    def needs(self) -> dict[str, object]:
        return {"experiment": self.options.protocol, "for_pytracking": self.convention == "pytracking"}

    def runs(self, split: VideoSplit, tracker: object) -> Noted[list[Run]]:
        named = isinstance(tracker, SingleTracker) and tracker.name == "pytracking"
        other_rules = named and self.options.protocol == "ope" and not self.options.chose_convention
        return super().runs(split, tracker).adding(*[_PYTRACKING] * other_rules)

    def shifts_start(self, tracker: object) -> Noted[bool]:
        return (
            super().shifts_start(tracker) if self.options.protocol == "ope" else Noted(bool(self.options.shift_start))
        )

    def starts(self, video: Video, first_image: Path, tracker: object) -> Iterator[Start]:
        if self.options.protocol == "ope":
            return super().starts(video, first_image, tracker)
        boxes, allowed = video.truth.region[:, :4], candidates(video)
        if not (rows := temporal_starts(allowed, len(video)) if self.options.protocol == "tre" else allowed[:1]):
            need = "that leaves 20 frames" if self.options.protocol == "tre" else "at its start"
            raise DataError(f"{video.name} has no valid box {need}. Check its ground truth, or leave it out.")
        if self.options.protocol == "sre":
            height, width, _ = read_rgb(first_image).shape
            return ((rows[0], shifted_box(boxes[rows[0]].tolist(), shift, width, height)) for shift in SHIFTS)
        return ((row, boxes[row]) for row in rows)

    def match(self, tracks: Tracks, targets: Targets, backend: str) -> Errors:
        truth, boxes = targets.region[:, :4].index_select(0, tracks.frame), tracks.region[:, :4]
        if self.options.round_boxes:
            boxes = boxes.round()
        if self.convention == "pytracking":  # as in the files that it writes
            boxes = boxes.trunc()
        rules = CONVENTIONS[self.convention]
        rules = rules if self.convention == "pysot" else replace(rules, repairs="all NaN")
        return match_boxes(boxes, truth, tracks.run, rules, backend)

    def score(self, truth: VideoTruth, predictions: Tracks, backend: str) -> Scores:
        tally = Tally(truth.rows.sequence.index_select(0, predictions.frame), len(truth.ids))
        errors = self.match(predictions, truth.rows, backend)
        shares = {
            "success": (OVERLAPS, tally.above(errors.overlap, OVERLAPS)),
            "precision": (PIXELS, tally.within(errors.distance, PIXELS)),
        }
        scores = curve_scores(truth, shares, _METRICS, drops_zeros=self.convention == "matlab")
        settings = {name: getattr(self.options, name) for name in ("protocol", "convention", "round_boxes")}
        return with_evidence(scores, "otb", truth, predictions, settings, attributes=truth.attributes)
