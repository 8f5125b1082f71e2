"""TrackingNet's three areas, as its development kit computes them."""

import numpy as np
import torch

from gpueval.ops.iou import box_errors
from gpueval.structures.scores import Floats, Scores
from gpueval.structures.tracks import Tracks, VideoTruth
from gpueval.tasks.tracking.evidence import with_short_evidence
from gpueval.tasks.tracking.options import TrackingNetRules
from gpueval.tasks.tracking.protocols.one_pass import OnePassProtocol
from gpueval.tasks.tracking.protocols.success import OVERLAPS, Metrics, Tally, centres, curve_scores, run_starts

_PIXELS, _SIZES = np.arange(21) * 2.5, np.arange(21) * 0.025


def _trapezoid(curves: Floats) -> Floats:
    return np.asarray((curves.sum(1) - (curves[:, 0] + curves[:, -1]) / 2) / (curves.shape[1] - 1))


METRICS: Metrics = {f"{name}_auc": (name, _trapezoid) for name in ("success", "precision", "norm_precision")}


class TrackingNetProtocol(OnePassProtocol[TrackingNetRules]):
    convention, headline, overlap_metric = "devkit", "success_auc", "success_auc"

    def score(self, truth: VideoTruth, predictions: Tracks, backend: str) -> Scores:
        labels = truth.rows.region[:, :4].round()
        boxes = torch.where(run_starts(predictions.run)[:, None], labels, predictions.region[:, :4].round())
        overlap, squared_distance = box_errors(boxes, labels, False, backend=backend)
        # An overlap of 0 reaches the first threshold, but one that is 0 / 0 or of a NaN box does not.
        no_union = (overlap == 0) & (boxes[:, 2] * boxes[:, 3] + labels[:, 2] * labels[:, 3] == 0)
        reached = overlap.masked_fill(no_union | squared_distance.isnan(), torch.nan)
        offset, size = centres(boxes) - centres(labels), labels[:, 2:]
        relative = torch.add(*(offset / size * offset / size).unbind(1)).sqrt_()

        tally = Tally(truth.rows.sequence, len(truth.ids))
        shares = {
            "success": (OVERLAPS, tally.above(reached, OVERLAPS, or_equal=True)),
            "precision": (_PIXELS, tally.within(squared_distance.sqrt_(), _PIXELS)),
            "norm_precision": (_SIZES, tally.within(relative, _SIZES)),
        }
        scores = curve_scores(truth, shares, METRICS, drops_zeros=False)
        return with_short_evidence(scores, "lasot", truth, predictions, overlap, {"convention": self.convention})
