"""PoseTrack's protocol."""

from dataclasses import replace
from typing import cast

from gpueval.errors import counted
from gpueval.limits import require_frame_sizes
from gpueval.structures.evidence import Evidence
from gpueval.structures.notes import Departure
from gpueval.structures.poses import Poses, Truth
from gpueval.structures.scores import Scores
from gpueval.structures.tables import GroundTruth
from gpueval.tasks.base import BaseProtocol
from gpueval.tasks.pose.checks import check_poses
from gpueval.tasks.pose.options import PoseTrackRules
from gpueval.tasks.pose.protocols.posetrack.scoring import PoseTrackScorer


class PoseTrackProtocol(BaseProtocol[PoseTrackRules]):
    headline = "mAP"

    def __init__(self, options: PoseTrackRules) -> None:
        super().__init__(options)
        self.convention = options.convention
        self.scorer = PoseTrackScorer(options.kit, options.convention, options.joint_threshold)

    def needs(self) -> dict[str, object]:
        return {"by_flag": self.options.kit, "least_score": self.options.joint_threshold}

    def judge(self, truth: GroundTruth[Truth]) -> list[str]:
        return [] if self.convention == "official" else [Departure()]

    def score(self, truth: GroundTruth[Truth], predictions: Poses, backend: str) -> Scores:
        own, sequences = truth.rows, len(cast(list[str], truth.facts["sequences"]))
        require_frame_sizes(predictions.frame, own.people.frame, own.names)
        scores = self.scorer.score(predictions, own, backend)
        # The title has the frames; the table's corner adds the sequences, which tell the versions of the labels apart.
        scores.layouts[0] = replace(scores.layouts[0], corner=counted(sequences, "sequences"))
        polygons = {"offsets": own.polygon_offsets, "corners": own.corners}
        evidence = Evidence.of(
            "posetrack",
            {"frames": own.frames, "people": own.people, "polygons": polygons},
            {"poses": predictions},
            {"kit": self.options.kit, "convention": self.convention},
            # The threshold is tuned for each model and leaves mAP alone, so results that differ in it can be compared.
            joint_threshold=self.options.joint_threshold,
            names=own.names,
            **truth.facts,
        )
        details: dict[str, object] = {"sequences": sequences, "poses": len(predictions)}
        return replace(scores, warnings=check_poses(predictions) + scores.warnings, details=details, evidence=evidence)
