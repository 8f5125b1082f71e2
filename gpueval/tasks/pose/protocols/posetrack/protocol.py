"""From poses to PoseTrack's metrics."""

import math
from dataclasses import replace
from typing import cast

import numpy as np

from gpueval.errors import counted, listing
from gpueval.limits import require_frame_sizes
from gpueval.structures.evidence import Evidence, Tables
from gpueval.structures.joints import COUNT, GROUPS, JOINTS
from gpueval.structures.poses import Poses, Truth
from gpueval.structures.scores import Array, Departure, Layout, Scores
from gpueval.structures.tables import GroundTruth, Objects
from gpueval.tasks.base import BaseProtocol
from gpueval.tasks.checks.inputs import of_one_class
from gpueval.tasks.pose.checks import around, check_poses
from gpueval.tasks.pose.options import PoseTrackRules
from gpueval.tasks.pose.protocols.posetrack.clear import count_clear, last_frames, match_tracks
from gpueval.tasks.pose.protocols.posetrack.hota import ALPHAS, HotaCounts, count_hota
from gpueval.tasks.pose.protocols.posetrack.precision import average_precision, match_poses
from gpueval.tasks.pose.protocols.posetrack.scene import Scene, View
from gpueval.tasks.pose.protocols.posetrack.timeline import Timeline

_CORRECT = "convention='corrected' (--convention) counts every frame truly, each sequence's last included."
_OUTLYING = 3  # a joint this far below the mean takes 0.2 off it


class PoseTrackProtocol(BaseProtocol[PoseTrackRules]):
    """The official convention keeps three quirks of the references, which `clear_frames` and `with_kit_fault` name."""

    headline = "mAP"

    def __init__(self, options: PoseTrackRules) -> None:
        super().__init__(options)
        self.kit, self.official = options.kit, self.convention == "official"
        self.ap_without_truth = 0.0 if self.kit else math.nan  # of a joint that is predicted and never labelled

    def needs(self) -> dict[str, object]:
        return {"by_flag": self.kit, "least_score": self.options.joint_threshold}

    def judge(self, truth: GroundTruth[Truth]) -> list[str]:
        return [] if self.official else [Departure()]

    def score(self, truth: GroundTruth[Truth], predictions: Poses, backend: str) -> Scores:
        own, sequences = truth.rows, len(cast(list[str], truth.facts["sequences"]))
        require_frame_sizes(predictions.frame, own.people.frame, own.names)
        scores = self.measure(predictions, own, backend)
        totals = [name for name in scores.metrics if "/" not in name]
        names = zip(["AP", *totals[1:]], totals, strict=True)
        rows = [(name, [*(f"{name}/{group}" for group in GROUPS), total]) for name, total in names]
        # The title has the frames; the table's corner adds the sequences, which tell the versions of the labels apart.
        layout = Layout(counted(sequences, "sequences"), [*GROUPS, "Total"], rows, decimals=1)
        polygons = {"offsets": own.polygon_offsets, "corners": own.corners}
        labels: Tables = {"frames": own.frames, "people": own.people, "polygons": polygons}
        settings = {"kit": self.kit, "convention": self.convention}
        # The threshold is tuned for each model and leaves mAP alone, so results that differ in it can be compared.
        facts = truth.facts | {"joint_threshold": self.options.joint_threshold, "names": own.names}
        evidence = Evidence.of("posetrack", labels, {"poses": predictions}, settings, **facts)
        details = {"sequences": sequences, "poses": len(predictions)}
        return Scores(scores.metrics, scores.curves, [layout], scores.warnings, details, evidence)

    def objects(self, truth: GroundTruth[Truth]) -> Objects:
        people, frames = truth.rows.people, truth.rows.frames
        corners, scored = around(people), frames.labelled if self.kit else frames.peopled
        return of_one_class(people.frame, corners, corners[:, 0].isnan() | ~scored[people.frame])

    def check(self, truth: GroundTruth[Truth], predictions: Poses) -> list[str]:
        def mean_ap(poses: Poses) -> float:
            return self.measure(poses, truth.rows, "torch", tracking=False).metrics["mAP"]

        return check_poses(truth.rows, self.objects(truth), predictions, mean_ap)

    def measure(self, poses: Poses, truth: Truth, backend: str, tracking: bool = True) -> Scores:
        scene, scores = Scene.measure(poses, truth, backend), Scores({}, {}, [])
        view = scene.view(self.kit)
        self._add_precision(scores, scene, view, backend)
        if tracking:
            self._add_tracking(scores, self.timelines(scene, view), truth)

        return scores

    def timelines(self, scene: Scene, view: View) -> list[Timeline]:
        """The one for CLEAR, and with the kit one for HOTA. `view` is that of AP."""
        least, rules = self.options.joint_threshold, (False, True) if self.kit else (False,)
        views = [view if kit == self.kit and least is None else scene.view(kit, least) for kit in rules]
        return Timeline.of_views(scene, views)

    def clear_frames(self, timeline: Timeline) -> tuple[Array, Array]:
        """Masks of the frames that MOTA counts, and of those among them that count as a dummy.

        poseval leaves out each sequence's last frame, and takes one with nobody on one side for a dummy.
        """
        frames = timeline.scored & ~last_frames(timeline) if self.official else timeline.scored
        one_sided = (timeline.truth.per_frame == 0) | (timeline.poses.per_frame == 0)
        return frames, frames & one_sided & self.official

    def with_kit_fault(self, counts: HotaCounts, timeline: Timeline) -> tuple[HotaCounts, Array]:
        """The counts under the convention, and a mask of the frames that each miss their whole sequence."""
        sequences = len(counts.objects)
        predicted = np.bincount(timeline.sequence, timeline.poses.per_frame, sequences) > 0
        empty = (timeline.truth.per_frame > 0) & (timeline.poses.per_frame == 0) & predicted[timeline.sequence]
        empty &= self.official
        objects = counts.objects * (1 + np.bincount(timeline.sequence[empty], minlength=sequences))[:, None]
        np.subtract.at(objects, timeline.sequence[empty], timeline.truth.joints_per_frame[empty])
        return replace(counts, objects=objects), empty

    def _add_precision(self, scores: Scores, scene: Scene, view: View, backend: str) -> None:
        found = average_precision(scene, view, match_poses(scene, view, backend)[0], self.ap_without_truth, backend)
        scores.metrics.update(
            _spread("AP", found.ap, total_name="mAP")
            | _spread("pose_precision", found.precision)
            | _spread("pose_recall", found.recall)
        )
        scores.curves.update(found.curves)
        if (absent := found.positives == 0).any():
            effect = "count as AP 0" if self.kit else "count as AP 0, or are left out of mAP if they were predicted"
            rest = "" if absent.all() else f" Over the other joints mAP is {found.ap[~absent].mean():.4f}."
            names = listing(np.array(JOINTS)[absent])
            scores.warnings.append(f"No ground truth for {names}. As in the reference, such joints {effect}.{rest}")

    def _add_tracking(self, scores: Scores, timelines: list[Timeline], truth: Truth) -> None:
        for timeline in timelines:
            for side, whose in ((timeline.poses, "predicted"), (timeline.truth, "ground-truth")):
                if len(frames := side.untracked):
                    scores.warnings.append(
                        f"There is no {'MOTA or HOTA' if self.kit else 'MOTA'}, because {len(frames):,} {whose} people "
                        f"have no track_id, the first in frame {truth.names[frames[0]]}."
                    )
                    return
        self._add_clear(scores, timelines[0])
        if self.kit:
            self._add_hota(scores, timelines[1])

    def _add_clear(self, scores: Scores, timeline: Timeline) -> None:
        counts, (frames, empty) = count_clear(timeline, *match_tracks(timeline)), self.clear_frames(timeline)
        metrics = counts.counting(frames, empty).total().metrics()
        if not frames.any():
            metrics["MOTP"][:] = np.nan
            scores.warnings.append(
                f"MOTA is undefined: poseval leaves out each sequence's last frame, and none has a second. {_CORRECT}"
            )
        for name, values in metrics.items():
            scores.metrics.update(_spread(name, values))
        mota = metrics["MOTA"]
        if (mota < scores.metrics["MOTA"] - _OUTLYING).any():
            scores.warnings.append(
                f"MOTA is a mean over the joints, and {JOINTS[np.nanargmin(mota)]} alone scores {np.nanmin(mota):.1f}: "
                "it is predicted far more often than it is labelled."
            )
        true = defined_mean(counts.map(lambda count: count[frames].sum(0)).metrics()["MOTA"])
        if empty.any() and true != scores.metrics["MOTA"]:
            scores.warnings.append(
                f"{_frames(empty)} nobody predicted, or no ground truth left. poseval counts one miss and one false "
                f"positive for each, whatever it holds; with their real counts MOTA is {true:.4f}. {_CORRECT}"
            )

    def _add_hota(self, scores: Scores, timeline: Timeline) -> None:
        counts = count_hota(timeline)
        official, empty = self.with_kit_fault(counts, timeline)
        by_alpha = official.by_alpha()
        for name, values in by_alpha.items():
            scores.metrics.update(_spread(name, values[:COUNT].mean(1), total=float(values[COUNT].mean())))
        scores.curves["HOTA"] = {"alpha": ALPHAS.copy()} | {name: values[COUNT] for name, values in by_alpha.items()}
        if (true := float(counts.by_alpha()["HOTA"][COUNT].mean())) != scores.metrics["HOTA"]:
            scores.warnings.append(
                f"{_frames(empty)} nobody predicted. For each, the PoseTrack21 kit counts every joint of the whole "
                f"sequence as missed; with their real counts HOTA is {true:.4f}. {_CORRECT}"
            )
        if (deserted := timeline.scored & (timeline.truth.per_frame == 0)).any():
            scores.warnings.append(
                f"{_frames(deserted)} is_labeled set and no ground truth left, where the PoseTrack21 kit stops. "
                "Predictions there count as false positives."
            )


def _spread(name: str, values: Array, total: float | None = None, total_name: str | None = None) -> dict[str, float]:
    """The total, the joints and the groups. A NaN spreads to its group, and is left out of the total."""
    return (
        {total_name or name: defined_mean(values) if total is None else total}
        | {f"{name}/{joint}": value for joint, value in zip(JOINTS, values.tolist(), strict=True)}
        | {f"{name}/{group}": float(values[members].mean()) for group, members in GROUPS.items()}
    )


def defined_mean(values: Array) -> float:
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if len(defined) else math.nan


def _frames(mask: Array) -> str:
    count = int(mask.sum())
    return "1 frame has" if count == 1 else f"{count:,} frames have"
