"""The protocol of VOT's short-term challenges, with restarts."""

from dataclasses import replace

from gpueval.datasets.tracking.split import VideoSplit
from gpueval.datasets.tracking.vot import size_warnings
from gpueval.structures.notes import Departure, Noted
from gpueval.structures.scores import Scores
from gpueval.structures.tracks import Tracks, VideoTruth
from gpueval.tasks.tracking.lockstep import Run
from gpueval.tasks.tracking.options import VotRules
from gpueval.tasks.tracking.protocols import TrackingProtocol
from gpueval.tasks.tracking.protocols.vot.scoring import VotScorer, running_polygons, start_boxes


class VotProtocol(TrackingProtocol[VotRules]):
    convention, headline = "pysot", "eao"

    @property
    def interval(self) -> tuple[int, int]:
        return self.options.eao_interval or self.options.official_interval

    def judge(self, truth: VideoTruth) -> list[str]:
        reason = f"EAO's interval is not that of {truth.facts['benchmark']}"
        return [] if self.interval == self.options.official_interval else [Departure.because(reason)]

    def runs(self, split: VideoSplit, model: object) -> Noted[list[Run]]:
        repetitions, runs, notes = self.options.repetitions, [], []
        if repetitions is None and getattr(model, "is_deterministic", None) is False:
            notes.append("The tracker says that it is not deterministic. VOT then asks for repetitions=15.")
        for video, first_frame in zip(split.videos, split.first_frames, strict=True):
            paths, truth = video.frames(), running_polygons(video.truth.kind, video.truth.region)
            notes += size_warnings(video, paths[0])
            boxes = start_boxes(truth)
            runs += [Run(video.name, number, first_frame, paths, boxes, truth) for number in range(repetitions or 1)]
        return Noted(runs, notes)

    def score(self, truth: VideoTruth, predictions: Tracks, backend: str) -> Scores:
        sizes, tags = truth.columns["sizes"].to(predictions.device), truth.columns["tags"].numpy()
        scores = VotScorer(list(map(str, truth.ids)), sizes, tags, self.interval).score(
            predictions, truth.rows, backend
        )
        settings: dict[str, object] = {"eao_interval": list(self.interval)}
        return self._with_evidence(
            replace(scores, details=scores.details | settings), "vot", truth, predictions, settings
        )
