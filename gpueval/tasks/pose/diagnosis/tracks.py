"""The counts behind PoseTrack's MOTA and HOTA, by joint and by sequence."""

from collections.abc import Callable, Sequence

import numpy as np

from gpueval.report.content import Cell, Section, Sheet
from gpueval.structures.joints import COUNT, JOINTS
from gpueval.structures.scores import Array, ratio
from gpueval.tasks.pose.protocols.posetrack.clear import count_clear, match_tracks
from gpueval.tasks.pose.protocols.posetrack.hota import count_hota
from gpueval.tasks.pose.protocols.posetrack.protocol import PoseTrackProtocol, defined_mean
from gpueval.tasks.pose.protocols.posetrack.timeline import Timeline

_ADVICE = {
    "misses": "labelled joints have no prediction within half a head size",
    "false positives": "every predicted joint counts, however low it scores",
    "switches": "people change their ids, so check the tracker or the link options",
}


class TrackMatches:
    def __init__(self, protocol: PoseTrackProtocol, timelines: Sequence[Timeline]) -> None:
        self.protocol, self.timelines = protocol, timelines
        timeline = timelines[0]
        matched, switched = match_tracks(timeline)
        frames, dummies = protocol.clear_frames(timeline)
        self.counts = count_clear(timeline, matched, switched).counting(frames, dummies)
        places = np.flatnonzero(switched & frames[timeline.truth.frame[timeline.person[matched]]])
        self._before, self._after = matched[places - 1], matched[places]

    def by_sequence(self, count: int) -> dict[str, list[Cell]]:
        def summed(values: Array) -> Array:
            sums = np.zeros((self.timelines[0].sequence[-1] + 1, COUNT))
            np.add.at(sums, self.timelines[0].sequence, values)
            return sums[:count]

        counts = self.counts.map(summed)
        columns: dict[str, list[Cell]] = {"MOTA": list(map(defined_mean, counts.metrics()["MOTA"]))}
        if self.protocol.kit:
            hota, _ = self.protocol.with_kit_fault(count_hota(self.timelines[1]), self.timelines[1])
            columns["HOTA"] = [float(hota.of_sequence(own).by_alpha()["HOTA"][COUNT].mean()) for own in range(count)]
        errors = zip(_ADVICE, (counts.misses, counts.false_positives, counts.switches), strict=True)
        return columns | {kind: values.sum(1).astype(int).tolist() for kind, values in errors}

    def section(self, place: Callable[[int], list[Cell]], threshold: float) -> Section:
        """`place(frame)` gives its sequence and image. Joints that score under `threshold` are mostly false."""
        total = self.counts.total()
        errors = dict(zip(_ADVICE, (total.misses, total.false_positives, total.switches), strict=True))
        costs = {kind: defined_mean(ratio(count, total.objects)) for kind, count in errors.items()}
        findings = ["MOTA counts no error." if total.objects.any() else "MOTA is undefined: no labelled joint counts."]
        if costs[worst := max(costs, key=lambda kind: costs[kind])] > 0:
            joint = JOINTS[np.nanargmax(ratio(errors[worst], total.objects))]
            findings = [
                f"MOTA loses most to {worst}, above all at {joint}: {_ADVICE[worst]}.",
                "It loses {:.3f} to misses, {:.3f} to false positives and {:.3f} to switches.".format(*costs.values()),
            ]
        least = self.protocol.options.joint_threshold
        if threshold > (-np.inf if least is None else least):
            cut = f"{threshold:.3g}"
            findings.append(
                f"Joints that score under {cut} are more often false than right: try joint_threshold={cut}."
            )
        counts = {kind: count.astype(int).tolist() for kind, count in {"labelled": total.objects, **errors}.items()}
        by_joint = Sheet.of("tracking by joint", {"joint": JOINTS, **counts, "MOTA": total.metrics()["MOTA"].tolist()})
        return Section("Tracking", findings, [by_joint, self._switch_sheet(place)])

    def _switch_sheet(self, place: Callable[[int], list[Cell]]) -> Sheet:
        """A row for each person and change of id in a frame."""
        line = self.timelines[0]
        person, ids = line.person[self._after], line.poses.track[line.pose[np.stack([self._before, self._after])]]
        events = np.stack([line.truth.frame[person], line.truth.track[person], *ids], 1)
        events, joints = np.unique(events, axis=0, return_counts=True)
        changes = zip(events.tolist(), joints.tolist(), strict=True)
        rows = [[*place(frame), *map(str, tracks), count] for (frame, *tracks), count in changes]
        return Sheet("switches", ["sequence", "frame", "person", "old id", "new id", "joints"], rows)
