"""VOT's long-term tracking precision, recall and F-score."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gpueval.ops.groups import group_offsets
from gpueval.ops.pixel_iou import pixel_overlap
from gpueval.ops.region_iou import region_overlap
from gpueval.ops.thresholds import sums_above
from gpueval.structures.scores import Floats, Layout, Scores
from gpueval.structures.tracks import BOX, Regions, Tracks, VideoTruth
from gpueval.tasks.tracking.adapters.outputs import Wanted
from gpueval.tasks.tracking.evidence import with_short_evidence
from gpueval.tasks.tracking.options import LongTermRules
from gpueval.tasks.tracking.protocols.one_pass import OnePassProtocol
from gpueval.tasks.tracking.protocols.success import run_starts
from gpueval.tasks.tracking.protocols.vot import polygons

_METRICS = ("f_score", "precision", "recall")
_SAMPLED = 98  # thresholds, besides the two infinities
_UNIT = 2.0**40  # overlaps are summed as whole multiples of its inverse, which gives the same on every device


class LongTermProtocol(OnePassProtocol[LongTermRules]):
    headline, overlap_metric, wanted = "f_score", "recall", Wanted(polygons=True, confidence=True)

    def needs(self) -> dict[str, object]:
        return {"blank": 0.0 if self.convention == "vot-toolkit" else math.nan}

    def score(self, truth: VideoTruth, predictions: Tracks, backend: str) -> Scores:
        assert predictions.confidence is not None
        targets, confidence = truth.rows.take(predictions.frame), predictions.confidence
        overlap = self._overlap(
            predictions, targets, truth.columns["sizes"].to(targets.device)[targets.sequence], backend
        )
        return self.summarize(truth, predictions, overlap, confidence, backend)

    def summarize(
        self, truth: VideoTruth, predictions: Tracks, overlap: Tensor, confidence: Tensor, backend: str = "torch"
    ) -> Scores:
        exact, notes = {"overlap": overlap, "confidence": confidence}, _confidence_warnings(predictions, confidence)
        if self.convention == "vot-toolkit":
            confidence = confidence.masked_fill(run_starts(predictions.run) & confidence.isnan(), 0)
        thresholds = least = self._thresholds(confidence)
        if self.convention == "pysot":  # its lowest threshold keeps what is above 0
            confidence = confidence.masked_fill(confidence.isnan(), 0)
            least = thresholds.masked_fill(thresholds == -math.inf, math.ulp(0))
        offsets = group_offsets(predictions.run, int(predictions.run[-1]) + 1)
        kept = sums_above(confidence, (overlap * _UNIT).round().long(), offsets, least, backend=backend)

        counts, sums = torch.stack(kept).cpu().numpy()
        owner, absent = truth.rows.sequence[predictions.frame[offsets[:-1]]].cpu().numpy(), truth.columns["absent"]
        present = np.bincount(truth.rows.sequence.cpu().numpy(), ~absent.numpy()).clip(min=1)
        of_runs = np.where(counts > 0, sums / _UNIT / counts.clip(min=1), 1), sums / _UNIT / present[owner, None]
        firsts, runs = np.searchsorted(owner, np.arange(len(truth.ids))), np.bincount(owner)[:, None]
        precision, recall = (np.add.reduceat(own, firsts) / runs for own in of_runs)

        mean = precision.mean(0), recall.mean(0)
        best, levels = int(f_score(*mean).argmax()), thresholds.cpu().numpy()
        parts = {"": mean} | {
            f"/{name}": own for name, own in zip(truth.ids, zip(precision, recall, strict=True), strict=True)
        }
        metrics = {
            name + suffix: float(values[best])
            for suffix, own in parts.items()
            for name, values in zip(_METRICS, (f_score(*own), *own), strict=True)
        }
        # JSON has no infinity, so a saved curve could not keep those two thresholds.
        finite = np.where(np.isfinite(levels), levels, np.nan)
        curve = {"recall": mean[1], "precision": mean[0], "f_score": f_score(*mean), "threshold": finite}
        layout = Layout("", ["F-score", "precision", "recall"], [("all", _METRICS)], 3, percent=False)
        details = {"confidence_threshold": float(levels[best]) if np.isfinite(levels[best]) else None}
        scores = Scores(metrics, {"PR": curve}, [layout], notes, details)
        unjudged = absent.to(overlap.device)[predictions.frame] | run_starts(predictions.run)
        return with_short_evidence(
            scores,
            "longterm",
            truth,
            predictions,
            overlap.masked_fill(unjudged, torch.nan),
            {"convention": self.convention},
            curves={"precision": torch.from_numpy(precision), "recall": torch.from_numpy(recall)},
            reported={"reported": confidence >= least[best]},
            exact=exact,
        )

    def _overlap(self, found: Regions, targets: Regions, sizes: Tensor, backend: str) -> Tensor:
        if self.convention == "vot-toolkit":
            return region_overlap(found, targets, sizes, backend)
        if self.convention == "matlab":  # a rectangle ends at x + w - 1
            less = sizes.new_tensor([0, 0, 1, 1, 0, 0, 0, 0])
            found, targets = (
                replace(own, region=own.region - less * (own.kind == BOX)[:, None]) for own in (found, targets)
            )
        return pixel_overlap(polygons(found), polygons(targets), sizes, backend).double().nan_to_num_()

    def _thresholds(self, confidence: Tensor) -> Tensor:
        """Falling. Each toolkit picks them a little differently from all sequences' confidences."""
        rising = confidence[~confidence.isnan()].sort().values
        count, step = len(rising), len(rising) // _SAMPLED
        if count <= {"matlab": _SAMPLED + 2, "pysot": _SAMPLED - 1, "vot-toolkit": _SAMPLED}[self.convention]:
            places = np.arange(float(count))[::-1]
        elif self.convention == "vot-toolkit":
            places = count - 1 - np.linspace(step, count - step, _SAMPLED).round()
        else:
            places = np.floor(np.linspace(step - 1, count - step - (self.convention == "matlab"), _SAMPLED) + 0.5)[::-1]
        chosen, infinity = (
            rising[torch.from_numpy(places.astype(np.int64)).to(rising.device)],
            rising.new_full((1,), math.inf),
        )
        return torch.cat([infinity, chosen, -infinity])


def f_score(precision: Floats, recall: Floats) -> Floats:
    return np.asarray(2 * precision * recall / np.where(precision + recall > 0, precision + recall, 1))


def _confidence_warnings(tracks: Tracks, confidence: Tensor) -> list[str]:
    given = confidence[~run_starts(tracks.run)]
    if blank := int(given.isnan().sum()):
        return [f"{blank:,} of the tracker's {len(given):,} confidences are NaN or missing."]
    if len(given) > 1 and (given == given[0]).all():
        return ["The confidence is the same in every frame, so the tracker never reports its target as absent."]
    return []
