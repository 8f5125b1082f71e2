"""The one pass of LaSOT, which TNL2K, UAV123 and NfS follow: OTB's curves, absent targets, and normalised precision."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gpueval.datasets.tracking.official import official_list
from gpueval.structures.scores import Scores
from gpueval.structures.tables import Objects
from gpueval.structures.tracks import Tracks, VideoTruth
from gpueval.tasks.tracking.evidence import with_short_evidence
from gpueval.tasks.tracking.options import LasotRules
from gpueval.tasks.tracking.protocols.one_pass import OnePassProtocol
from gpueval.tasks.tracking.protocols.success import (
    CONVENTIONS,
    OVERLAPS,
    PIXELS,
    Errors,
    Metrics,
    Tally,
    area,
    centres,
    curve_scores,
    every,
    match_boxes,
)

METRICS: Metrics = {
    "success_auc": ("success", area),
    "precision@20": ("precision", 20),
    "norm_precision@0.2": ("norm_precision", 20),
    "norm_precision_auc": ("norm_precision", area),
    "success@0.5": ("success", 10),
    "success@0.75": ("success", 15),
}


class LasotProtocol(OnePassProtocol[LasotRules]):
    headline = overlap_metric = "success_auc"

    def needs(self) -> dict[str, object]:
        return {"as_in_kit": self.convention == "matlab"}

    def objects(self, truth: VideoTruth) -> Objects:
        """LaSOT itself has a box of negative height, which is not for the user to mend."""
        objects, listed = super().objects(truth), official_list(str(truth.facts["benchmark"]))
        official = torch.tensor([name in listed for name in truth.ids], device="cpu")[truth.rows.sequence]
        objects.box[official & ~every(truth.rows.region[:, 2:4] >= 0)] = torch.nan
        return objects

    def score(self, truth: VideoTruth, predictions: Tracks, backend: str) -> Scores:
        """There is one run of each sequence, so the tables' rows pair up."""
        benchmark, rules, labels = (
            truth.facts["benchmark"],
            CONVENTIONS[self.convention],
            truth.rows.region[:, :4].contiguous(),
        )
        if benchmark == "uav123":
            rules = replace(
                rules, invalid_distance=0, repairs="all NaN" if self.convention == "matlab" else rules.repairs
            )
        errors = match_boxes(predictions.region[:, :4].contiguous(), labels, predictions.run, rules, backend)
        relative, flags = (
            self._relative_distance(errors, labels),
            {n: own.to(labels.device) for n, own in truth.columns.items()},
        )
        if "absent" in flags and self.convention != "got10k":
            # pytracking knows absence on LaSOT alone. Elsewhere it takes such a frame for one without valid labels.
            as_invalid = self.convention in ("pytracking", "ostrack") and benchmark != "lasot"
            errors.overlap.masked_fill_(flags["absent"], torch.nan)
            errors.distance.masked_fill_(flags["absent"], torch.inf)
            relative.masked_fill_(flags["absent"], 0 if as_invalid else torch.inf)

        counted = every(labels == labels) if self.convention == "got10k" else flags.get("counted")
        tally = Tally(truth.rows.sequence, len(truth.ids), counted)
        sizes = np.arange(51) * 0.01 if self.convention == "got10k" else np.arange(51) / 100
        shares = {
            "success": (OVERLAPS, tally.above(errors.overlap, OVERLAPS)),
            "precision": (PIXELS, tally.within(errors.distance, PIXELS)),
            "norm_precision": (sizes, tally.within(relative, sizes)),
        }
        scores = curve_scores(truth, shares, METRICS, drops_zeros=self.convention == "matlab")
        overlap = errors.overlap if counted is None else errors.overlap.masked_fill(~counted, torch.nan)
        return with_short_evidence(scores, "lasot", truth, predictions, overlap, {"convention": self.convention})

    def _relative_distance(self, errors: Errors, labels: Tensor) -> Tensor:
        """In units of the target's size. Whole pixels often tie with a threshold, so each toolkit's order is kept."""
        found, true, size, valid = centres(errors.boxes), centres(labels), labels[:, 2:], errors.valid
        if self.convention == "got10k":
            offset = found.sub_(true).div_(size.clamp(min=1))
        else:
            size = size + 1e-16 if self.convention == "pysot" else size
            offset = found.div_(size).sub_(true.div_(size))
            valid = every(true > 0) if self.convention == "pysot" else valid
        return torch.add(*offset.square_().unbind(1)).sqrt_().masked_fill_(~valid, 0)
