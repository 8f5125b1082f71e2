"""A row for each predicted joint, each labelled one and each frame, from the matching behind PoseTrack's AP."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gpueval.report.content import Rows, named
from gpueval.structures.joints import JOINTS
from gpueval.structures.poses import NO_TRACK, Poses
from gpueval.structures.scores import FALSE_POSITIVE, IGNORED, OUTCOMES, TRUE_POSITIVE, Array
from gpueval.tasks.pose.diagnosis.joints import JointMatches


@dataclass(frozen=True)
class JointRows:
    joints: JointMatches
    frames: Rows  # the columns that name each frame

    def detections(self, score: float) -> Rows:
        own, poses = self.joints, self.joints.scene.poses
        columns = {"score": poses.points[..., 2], "distance": own.distances()}
        return self._rows(poses, own.at(score)[0], columns, own.outcomes, OUTCOMES, own.kinds[0])

    def objects(self, score: float) -> Rows:
        own, people, found = self.joints, self.joints.scene.people, self.joints.at(score)[1]
        of_poses = {"score": own.scene.poses.points[..., 2], "distance": own.distances()}
        columns = {name: own.of_people(values, torch.nan) for name, values in of_poses.items()}
        false, missed = own.kinds
        errors = {kind: own.of_people(false[kind]) for kind in ("swapped", "misplaced")} | missed
        errors = {kind: mask & own.view.truth.joints for kind, mask in errors.items()}
        outcomes, labelled = found.long().masked_fill_(~own.view.truth.joints, -1), ~people.points[..., 0].isnan()
        errors["low score"] = own.found & ~found
        return self._rows(people, labelled, columns, outcomes, ("fn", "tp", "ignored"), errors)

    def by_frame(self, score: float) -> Rows:
        own, scored = self.joints, self.joints.view.frames.cpu().numpy()
        ignored = self.per_frame(own.scene.poses, own.at(score)[0] & (own.outcomes == IGNORED))
        return {name: of[scored] for name, of in (self.frames | self.counts(score) | {"ignored": ignored}).items()}

    def counts(self, score: float | None) -> Rows:
        own, scene, (kept, found) = self.joints, self.joints.scene, self.joints.at(score)
        tp, fp = (self.per_frame(scene.poses, kept & (own.outcomes == of)) for of in (TRUE_POSITIVE, FALSE_POSITIVE))
        return {"tp": tp, "fp": fp, "fn": self.per_frame(scene.people, own.view.truth.joints & ~found)}

    def per_frame(self, side: Poses, mask: Tensor) -> Array:
        frames = len(self.joints.scene.truth.frames)
        return np.bincount(side.frame.cpu().numpy(), mask.sum(1).cpu().numpy(), frames).astype(int)

    def describe(self, side: Poses, row: Tensor, joint: Tensor) -> Rows:
        frame, track, (x, y) = (
            own.cpu().numpy() for own in (side.frame[row], side.track[row], side.points[row, joint, :2].T)
        )
        names = {name: column[frame] for name, column in self.frames.items()}
        person = np.where(track == NO_TRACK, -1, track)
        return names | {"track_id": person, "joint": named(JOINTS, joint.cpu().numpy()), "x": x, "y": y}

    def _rows(
        self,
        side: Poses,
        listed: Tensor,
        columns: Mapping[str, Tensor],
        outcomes: Tensor,
        words: tuple[str, ...],
        errors: Mapping[str, Tensor],
    ) -> Rows:
        row, joint = (listed & ~side.points[..., 0].isnan()).nonzero(as_tuple=True)
        kind = torch.stack([*errors.values(), torch.ones_like(listed)]).to(torch.uint8).argmax(0)
        *values, outcome, error = (own[row, joint].cpu().numpy() for own in (*columns.values(), outcomes, kind))
        verdicts = {"outcome": named(words, outcome), "error": named([*errors, None], error)}
        return self.describe(side, row, joint) | dict(zip(columns, values, strict=True)) | verdicts
