"""GOT-10k's average overlap and success rates, over the frames of all repetitions together."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gpueval.datasets.tracking.videos import Video
from gpueval.errors import listing
from gpueval.ops.iou import box_errors
from gpueval.structures.scores import Curve, Layout, Scores, ratio
from gpueval.structures.tracks import Tracks, VideoTruth
from gpueval.tasks.tracking.adapters.single import SingleTracker
from gpueval.tasks.tracking.evidence import with_short_evidence
from gpueval.tasks.tracking.options import Got10kRules
from gpueval.tasks.tracking.protocols.one_pass import OnePassProtocol, Start, start_box
from gpueval.tasks.tracking.protocols.success import OVERLAPS, Tally, run_starts

_METRICS = ("ao", "success@0.5", "success@0.75")


class Got10kProtocol(OnePassProtocol[Got10kRules]):
    convention, headline, overlap_metric = "got10k", "ao", "ao"

    def starts(self, video: Video, first_image: Path, tracker: object) -> Iterator[Start]:
        model = tracker.tracker if isinstance(tracker, SingleTracker) else tracker
        usual = 3 if getattr(model, "is_deterministic", None) is False else 1
        yield from [(0, start_box(video, 0))] * (self.options.repetitions or usual)

    def score(self, truth: VideoTruth, predictions: Tracks, backend: str) -> Scores:
        frame = predictions.frame
        sequence = truth.rows.sequence.index_select(0, frame)
        sizes = truth.columns["sizes"].to(frame.device).index_select(0, sequence).double()
        boxes = (_clipped(own, sizes) for own in (predictions.region, truth.rows.region.index_select(0, frame)))
        return self.summarize(truth, predictions, box_errors(*boxes, False, backend=backend)[0].clamp(max=1))

    def summarize(self, truth: VideoTruth, predictions: Tracks, overlap: Tensor) -> Scores:
        frame, count, starts = predictions.frame, len(truth.ids), run_starts(predictions.run)
        sequence = truth.rows.sequence.index_select(0, frame)
        counted = ~(truth.columns["absent"].to(frame.device).index_select(0, frame) | starts)
        success = Tally(sequence, count, counted).above(overlap, OVERLAPS)

        owner, weights = sequence.cpu().numpy(), torch.stack([overlap * counted, counted, starts]).cpu().numpy()
        sums, frames, runs = (np.bincount(owner, own, count) for own in weights)
        totals = np.column_stack([frames, sums, success * frames[:, None]])
        totals = np.vstack([totals.sum(0), totals])
        metrics: dict[str, float] = {}
        curves: dict[str, Curve] = {}
        for suffix, own in zip(
            ["", *(f"/{name}" for name in truth.ids)], ratio(totals[:, 1:], totals[:, :1]), strict=True
        ):
            metrics |= {name + suffix: float(value) for name, value in zip(_METRICS, own[[0, 11, 16]], strict=True)}
            curves[f"success{suffix}"] = {"overlap": OVERLAPS.copy(), "success": own[1:]}
        fewer = [name for name, own in zip(truth.ids, runs, strict=True) if own < runs.max()]
        note = f"There are fewer than {runs.max():.0f} repetitions of {listing(fewer, 5)}, which therefore weigh less."
        layout = Layout("", ["AO", *_METRICS[1:]], [("all", _METRICS)], 3, percent=False)
        scores = Scores(metrics, curves, [layout], [note] * bool(fewer), {"repetitions": int(runs.max())})
        judged = overlap.masked_fill(~counted, torch.nan)
        return with_short_evidence(scores, "got10k", truth, predictions, judged, {}, exact={"overlap": overlap})


def _clipped(region: Tensor, sizes: Tensor) -> Tensor:
    """A box over the left or the top edge is moved into the image, and one over the others is cut."""
    corner = region[:, :2].clamp(min=0).minimum(sizes)
    return torch.cat([corner, region[:, 2:4].clamp(min=0).minimum(sizes - corner)], 1)
