"""The rules of single-object tracking. They also say where a tracker is started."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace

from gpueval.datasets.tracking.split import VideoSplit
from gpueval.options import AnyOptions
from gpueval.structures.evidence import Evidence, Tables
from gpueval.structures.scores import Noted, Scores
from gpueval.structures.tracks import Tracks, VideoTruth
from gpueval.tasks.base import BaseProtocol
from gpueval.tasks.tracking.checks import blank_boxes
from gpueval.tasks.tracking.lockstep import Run


class TrackingProtocol(BaseProtocol[AnyOptions]):
    @abstractmethod
    def runs(self, split: VideoSplit, model: object) -> Noted[list[Run]]: ...


def with_evidence(
    scores: Scores, family: str, truth: VideoTruth, tracks: Tracks, settings: Mapping[str, object], **facts: object
) -> Scores:
    tables: Tables = {"targets": truth.rows, **{name: {name: column} for name, column in truth.columns.items()}}
    evidence = Evidence.of(family, tables, {"tracks": tracks}, settings, sequences=truth.ids, **truth.facts, **facts)
    warnings, details = blank_boxes(tracks) + scores.warnings, {**scores.details, "sequences": truth.ids}
    return replace(scores, warnings=warnings, details=details, evidence=evidence)
