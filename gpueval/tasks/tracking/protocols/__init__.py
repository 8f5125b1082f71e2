"""The rules of single-object tracking. They also say where a tracker is started."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace

from gpueval.datasets.tracking.split import VideoSplit
from gpueval.options import AnyOptions
from gpueval.structures.evidence import Evidence, Tables
from gpueval.structures.scores import Noted, Scores
from gpueval.structures.tables import Objects
from gpueval.structures.tracks import STAGES, TimedTracks, Tracks, VideoTruth
from gpueval.tasks.base import BaseProtocol
from gpueval.tasks.checks.inputs import of_one_class
from gpueval.tasks.tracking.adapters.outputs import Wanted
from gpueval.tasks.tracking.checks import check_tracks, corners
from gpueval.tasks.tracking.lockstep import Run


class TrackingProtocol(BaseProtocol[AnyOptions]):
    overlap_metric: str  # the one that tells most plainly how well the boxes fit
    wanted = Wanted()

    @abstractmethod
    def runs(self, split: VideoSplit, tracker: object) -> Noted[list[Run]]:
        """For a batched tracker, or the adapter around any other."""

    def objects(self, truth: VideoTruth) -> Objects:
        box = corners(truth.rows)
        return of_one_class(truth.rows.frame, box, ~(box[:, 2] > box[:, 0]))

    def check(self, truth: VideoTruth, predictions: Tracks) -> list[str]:
        def score(tracks: Tracks) -> float:
            return self.score(truth, tracks, "torch").metrics[self.overlap_metric]

        return check_tracks(truth, self.objects(truth), predictions, self.overlap_metric, score)


def with_evidence(
    scores: Scores, family: str, truth: VideoTruth, tracks: Tracks, settings: Mapping[str, object], **facts: object
) -> Scores:
    tables: Tables = {"targets": truth.rows, **{name: {name: column} for name, column in truth.columns.items()}}
    found: Tables = {"tracks": tracks}
    if isinstance(tracks, TimedTracks):
        found, facts = {**found, "stages": dict(zip(STAGES, tracks.stages.T, strict=True))}, facts | tracks.facts
    evidence = Evidence.of(family, tables, found, settings, sequences=truth.ids, **truth.facts, **facts)
    return replace(scores, details={**scores.details, "sequences": truth.ids}, evidence=evidence)
