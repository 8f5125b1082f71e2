"""The rules of single-object tracking. They also say where a tracker is started."""

from abc import abstractmethod
from dataclasses import replace

from gpueval.datasets.tracking.split import VideoSplit
from gpueval.options import AnyOptions
from gpueval.structures.evidence import Columns, Evidence
from gpueval.structures.scores import Noted, Scores
from gpueval.structures.tables import Table
from gpueval.structures.tracks import Tracks, VideoTruth
from gpueval.tasks.base import BaseProtocol
from gpueval.tasks.tracking.checks import blank_boxes
from gpueval.tasks.tracking.lockstep import Run


class TrackingProtocol(BaseProtocol[AnyOptions]):
    @abstractmethod
    def runs(self, split: VideoSplit, model: object) -> Noted[list[Run]]: ...

    def _with_evidence(
        self,
        scores: Scores,
        family: str,
        truth: VideoTruth,
        tracks: Tracks,
        settings: dict[str, object],
        **facts: object,
    ) -> Scores:
        tables: dict[str, Table | Columns] = {"targets": truth.rows}
        tables |= {name: {name: column} for name, column in truth.columns.items()}
        evidence = Evidence.of(
            family, tables, {"tracks": tracks}, settings, sequences=truth.ids, **truth.facts, **facts
        )
        warnings, details = blank_boxes(tracks) + scores.warnings, scores.details | {"sequences": truth.ids}
        return replace(scores, warnings=warnings, details=details, evidence=evidence)
