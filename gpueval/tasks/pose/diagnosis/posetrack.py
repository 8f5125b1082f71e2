"""PoseTrack."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from gpueval.datasets.posetrack.annotations import image_paths
from gpueval.report.analysis import Analysis, Finds, locate
from gpueval.report.content import (
    Cell,
    Chart,
    Meaning,
    Outline,
    Picture,
    Plot,
    Rows,
    Section,
    Series,
    Sheet,
    Strokes,
    diamond,
    named,
)
from gpueval.structures.evidence import only_frames, renumbering
from gpueval.structures.joints import GROUPS, JOINTS
from gpueval.structures.poses import Frames, People, Poses, Truth
from gpueval.structures.scores import FALSE_POSITIVE, TRUE_POSITIVE, Array, Scores, ratio
from gpueval.structures.tables import GroundTruth
from gpueval.tasks.pose.diagnosis.joints import JointMatches
from gpueval.tasks.pose.diagnosis.rows import JointRows
from gpueval.tasks.pose.diagnosis.tracks import TrackMatches
from gpueval.tasks.pose.options import PoseTrackRules
from gpueval.tasks.pose.protocols.posetrack.protocol import PoseTrackProtocol
from gpueval.tasks.pose.protocols.posetrack.scene import Scene

_WORST, _MOST_DRAWN = 6, 30
_FAIR_AP = "AP of labelled joints"
# Across the legs, across the arms, the sides of the trunk, and the head. The nose is often not labelled.
_LIMBS = (*pairwise(range(6)), *pairwise(range(6, 12)), (2, 8), (3, 9), (8, 12), (9, 12), (12, 13), (12, 14))


class PoseTrackAnalysis(Analysis):
    unit = "sequences"

    def plots(self) -> list[Plot]:
        plots = [self.pr_curves(JOINTS)]
        if curve := self.curves.get("HOTA"):
            names = ("HOTA", "DetA", "AssA")
            charts = [Chart(name, [Series("", curve["alpha"], curve[name], self.metrics[name])]) for name in names]
            plots.append(Plot("HOTA by alpha", "alpha, the least similarity", "score", charts, (0, 1), (0, 1)))
        return plots

    def breakdowns(self) -> list[Sheet]:
        names = ("AP", "pose_precision", "pose_recall", "MOTA", "MOTP", "HOTA")
        metrics = [name for name in names if f"{name}/{JOINTS[0]}" in self.metrics]
        by_joint = self.metric_sheet("joint", JOINTS, metrics, labelled=self._joints.view.truth.joints.sum(0).tolist())
        return [by_joint, Sheet.of("sequence", self._by_sequence)]

    def diagnose(self) -> list[Section]:
        joints, tracks = self._joints, self._tracks
        tracking = [tracks.section(self._place, joints.best_threshold)] if tracks else []
        by_score = joints.points.section("within half a head size"), joints.points.calibration()
        first = joints.error_section(), joints.shift_section(), *tracking
        return [*first, self._worst_sequences(), *by_score, self._worst_frames()]

    def listings(self) -> Mapping[str, Callable[[float], Rows]]:
        return {"detection": self._rows.detections, "object": self._rows.objects, "frame": self._rows.by_frame}

    def at(self, score: float | None) -> Sheet:
        return self._joints.points.at(score)

    def paper_columns(self) -> dict[str, str]:
        totals = {name: name for name in ("mAP", "MOTA", "HOTA") if name in self.metrics}
        return {group: f"AP/{group}" for group in GROUPS} | totals

    def subset(self, units: Tensor) -> tuple[Scores, int]:
        tables, facts, whole = self.evidence.truth | self.evidence.predicted, self.evidence.facts, self._truth
        sequence = renumbering(units, int(whole.frames.sequence[-1]) + 1)[whole.frames.sequence]
        kept = (sequence >= 0).nonzero().squeeze(1)
        places = renumbering(kept, len(sequence))
        frames = Frames(**only_frames(tables["frames"] | {"sequence": sequence}, places))
        people, poses = (only_frames(tables[name], places) for name in ("people", "poses"))
        names, chosen = [whole.names[frame] for frame in kept.tolist()], [self.sequences[n] for n in units.tolist()]
        truth = replace(whole, names=names, frames=frames, people=People(**people))
        scores = self._protocol.score(
            GroundTruth(truth, names, facts=facts | {"sequences": chosen}), Poses(**poses), "torch"
        )
        return scores, int((frames.labelled if self._protocol.kit else frames.peopled).sum())

    def show(self, frame: object, score: float | None) -> list[Picture]:
        return self._pictures(locate([frame], self._truth.names, "frames and sequences"), score)

    def film(self, name: object, score: float | None) -> list[Picture] | None:
        if name not in self.sequences:
            return None
        return self._pictures(np.flatnonzero(self._sequence_of == self.sequences.index(name)).tolist(), score)

    def finds(self) -> Finds:
        own, people = self._joints, self._joints.scene.people
        person, joint = own.view.truth.joints.nonzero(as_tuple=True)
        found, false = own.at(None)[1][person, joint], self._rows.counts(None)["fp"]

        def describe(chosen: Array) -> Rows:
            places = torch.from_numpy(chosen).to(self.device)
            return self._rows.describe(people, person[places], joint[places])

        frame, names = people.frame[person].cpu().numpy(), {"frame": self._rows.frames["frame"]}
        return Finds(
            found.cpu().numpy(), "joints", frame, names, false, describe, f"scores from {own.points.best_text}"
        )

    def side_by_side(self, other: Analysis, group: int) -> tuple[Picture, Picture]:
        return self._pictures([group])[0], cast(PoseTrackAnalysis, other)._pictures([group])[0]

    def resample(self, copies: Tensor) -> Tensor:
        return self._joints.resampled_map(copies)

    @cached_property
    def _protocol(self) -> PoseTrackProtocol:
        threshold = self.evidence.facts["joint_threshold"]
        return PoseTrackProtocol(PoseTrackRules(**self.evidence.settings, joint_threshold=threshold))

    @cached_property
    def _truth(self) -> Truth:
        polygons = (self.evidence.truth["polygons"][name].to(self.device) for name in ("offsets", "corners"))
        tables = self.table("frames", Frames), self.table("people", People)
        return Truth(self.evidence.facts["names"], *tables, *polygons)

    @cached_property
    def _rows(self) -> JointRows:
        sequences = named([*self.sequences, None], self._sequence_of.clip(max=self.unit_count))  # past a limit
        return JointRows(self._joints, {"sequence": sequences, "frame": np.array(self._truth.names, object)})

    @cached_property
    def _joints(self) -> JointMatches:
        scene = Scene.measure(self.table("poses", Poses), self._truth, "torch")
        return JointMatches(scene, scene.view(self._protocol.kit), self._protocol.ap_without_truth)

    @cached_property
    def _tracks(self) -> TrackMatches | None:
        if "MOTA" not in self.metrics:
            return None
        return TrackMatches(self._protocol, self._protocol.timelines(self._joints.scene, self._joints.view))

    @cached_property
    def _sequence_of(self) -> Array:
        return self.evidence.truth["frames"]["sequence"].numpy()

    @cached_property
    def _by_sequence(self) -> dict[str, list[Any]]:
        """Each sequence's metrics are those that it would get alone."""
        count, scored = self.unit_count, self._joints.view.frames.cpu().numpy()
        frames = np.bincount(self._sequence_of[scored], minlength=count)
        official, fair = (ap.cpu().numpy() for ap in self._joints.map_by_sequence(count))
        ap = {"mAP": np.where(frames > 0, official, np.nan).tolist(), _FAIR_AP: fair.tolist()}
        tracking = self._tracks.by_sequence(count) if self._tracks else {}
        return {"sequence": self.sequences, **ap, **tracking, "frames": frames.tolist()}

    def _place(self, frame: int) -> list[Cell]:
        image = self.evidence.facts["names"][frame].replace("\\", "/").rpartition("/")[2]
        return [self.sequences[self._sequence_of[frame]], image]

    def _worst_sequences(self) -> Section:
        joints, columns = self._joints, self._by_sequence
        labelled, found = (
            self._rows.per_frame(joints.scene.people, m) for m in (joints.view.truth.joints, joints.found)
        )
        switching = self._tracks.counts.switches.sum(1) if self._tracks else np.zeros_like(found)

        def worst(metric: str) -> list[int]:
            values = np.array(columns.get(metric, []))
            return [own for own in values.argsort(kind="stable").tolist() if not np.isnan(values[own])]

        charts = []
        for own in worst(_FAIR_AP)[:_WORST]:
            frames = np.flatnonzero(self._sequence_of == own)
            times = np.flatnonzero(labelled[frames])
            series = Series("", times + 1, ratio(found, labelled)[frames[times]])
            marks = (np.flatnonzero(switching[frames]) + 1).tolist()
            heading = f"{self.sequences[own]}, AP {columns[_FAIR_AP][own]:.3f}"
            charts.append(Chart(heading, [series], points=len(times) == 1, marks=marks))

        findings = [
            f"The worst sequences by {metric} are "
            + ", ".join(f"{self.sequences[own]} ({columns[metric][own]:.3f})" for own in order[:3])
            + "."
            for metric in (_FAIR_AP, "MOTA")
            if len(order := worst(metric)) > 1
        ]
        title = "Joints found over time" + ", with switches dotted" * bool(self._tracks)
        plot = Plot(title, "frame", "share found", charts, y_range=(0, 1))
        return Section("Worst sequences", findings, plots=[plot])

    def _worst_frames(self) -> Section:
        """Neighbouring frames look alike, so every sequence shows its worst before any shows a second."""
        _, wrong, lost = self._rows.counts(None).values()
        order = np.lexsort((-(wrong + lost), self._sequence_of))
        order = order[(wrong + lost)[order] > 0]
        turn = np.arange(len(order)) - np.searchsorted(self._sequence_of[order], self._sequence_of[order])
        worst = order[np.lexsort((-(wrong + lost)[order], turn))[:_WORST]].tolist()
        note = f"Only joints that score from {self._joints.points.best_text} up count here, where F1 is best."
        return Section("The worst frames", pictures=self._pictures(worst), note=note * bool(worst))

    def _pictures(self, frames: Sequence[int], score: float | None = None) -> list[Picture]:
        joints, scene = self._joints, self._joints.scene
        kept, found = joints.at(score)
        right, false = (kept & (joints.outcomes == own) for own in (TRUE_POSITIVE, FALSE_POSITIVE))
        missed, (_, wrong, lost) = joints.view.truth.joints & ~found, self._rows.counts(score).values()
        images = image_paths(Path(self.evidence.facts["folder"]), [scene.truth.names[frame] for frame in frames])
        pictures = []
        for frame, image in zip(frames, images, strict=True):
            outlines = [
                *_skeletons(scene.people, frame, {"truth": found, "missed": missed}),
                *_skeletons(scene.poses, frame, {"right": right, "wrong": false}),
            ]
            caption = f"{scene.truth.names[frame]}: {wrong[frame]} false, {lost[frame]} missed"
            pictures.append(Picture(caption, str(image), outlines))
        return pictures


def _skeletons(side: Poses, frame: int, kinds: dict[Meaning, Tensor]) -> Iterator[Outline]:
    """`kinds` has the mask of the good joints and then that of the bad. A limb is bad if either end is."""
    (good_kind, good), (bad_kind, bad) = kinds.items()
    rows = ((side.frame == frame) & (good | bad).any(1)).nonzero()[:, 0]
    rows = rows[side.points[rows, :, 2].nanmean(1).argsort(descending=True, stable=True)[:_MOST_DRAWN]]
    columns = (column[rows].tolist() for column in (side.points[..., :2], good, bad))
    for points, sound, faulty in zip(*columns, strict=True):
        shown = [joint for joint in range(len(JOINTS)) if sound[joint] or faulty[joint]]
        radius = max(float(np.ptp([points[joint] for joint in shown], 0).max()) / 70, 1)
        strokes: tuple[Strokes, Strokes] = [], []
        for joint in shown:
            strokes[faulty[joint]].append(diamond(points[joint], radius))
        for a, b in _LIMBS:
            if a in shown and b in shown:
                strokes[faulty[a] or faulty[b]].append([tuple(points[a]), tuple(points[b])])
        yield from (Outline(kind, own) for kind, own in zip((good_kind, bad_kind), strokes, strict=True) if own)
