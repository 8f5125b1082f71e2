"""VOT2020's accuracy, robustness and expected average overlap, from runs that start at anchors."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from gpueval.datasets.tracking.regions import dense_mask
from gpueval.datasets.tracking.split import VideoSplit
from gpueval.datasets.tracking.vot import size_warnings
from gpueval.ops.region_iou import pixel_bounds, region_overlap
from gpueval.structures.scores import Array, Departure, Floats, Layout, Noted, Scores
from gpueval.structures.tracks import MASK, Tracks, VideoTruth
from gpueval.tasks.tracking.adapters.outputs import Wanted
from gpueval.tasks.tracking.evidence import with_short_evidence
from gpueval.tasks.tracking.lockstep import Run
from gpueval.tasks.tracking.options import AnchorRules
from gpueval.tasks.tracking.protocols import TrackingProtocol
from gpueval.tasks.tracking.protocols.one_pass import start_box

_INTERVAL = (115, 754)  # quoted as 115 to 755, but the toolkit's curve ends before that
_LOW_OVERLAP, _GRACE = 0.1, 10  # a run fails at the first of so many frames in a row with no more than that


class AnchorProtocol(TrackingProtocol[AnchorRules]):
    convention, headline, overlap_metric = "vot-toolkit", "eao", "accuracy"
    wanted = Wanted(polygons=True, masks=True)

    def __init__(self, options: AnchorRules) -> None:
        super().__init__(options)
        self.interval = options.eao_interval or _INTERVAL

    def judge(self, truth: VideoTruth) -> list[str]:
        return [] if self.interval == _INTERVAL else [Departure.because("EAO's interval is not that of vot2020")]

    def runs(self, split: VideoSplit, tracker: object) -> Noted[list[Run]]:
        runs, notes = [], []
        for video, first_frame in zip(split.videos, split.first_frames, strict=True):
            paths = video.frames()
            notes += size_warnings(video, paths[0])
            for anchor, step in video.anchors:
                mask = partial(dense_mask, video.truth, anchor) if video.truth.kind[anchor] == MASK else None
                box, own = start_box(video, anchor)[None], paths[anchor::step]
                runs.append(Run(video.name, anchor, first_frame + anchor, own, box, step=step, start_mask=mask))
        return Noted(runs, notes)

    def score(self, truth: VideoTruth, predictions: Tracks, backend: str) -> Scores:
        targets = truth.rows.take(predictions.frame)
        sizes = truth.columns["sizes"].to(targets.device).index_select(0, targets.sequence)
        overlap, bounds = region_overlap(predictions, targets, sizes, backend), pixel_bounds(targets)[0]
        return self.summarize(truth, predictions, overlap, (bounds[:, 2:] > bounds[:, :2]).all(1))

    def summarize(self, truth: VideoTruth, predictions: Tracks, overlap: Tensor, judged: Tensor) -> Scores:
        # Sums of floats are left to the host, where their order is the same whatever the device.
        bad, owners = (overlap <= _LOW_OVERLAP) & judged, truth.rows.sequence.index_select(0, predictions.frame)
        run, sequence, is_bad = torch.stack([predictions.run, owners, bad]).cpu().numpy()
        lengths = np.bincount(run)
        firsts = lengths.cumsum() - lengths
        place, owner, count = np.arange(len(run)) - firsts[run], sequence[firsts], len(truth.ids)
        tracked = _frames_before_failure(is_bad > 0, run, place, lengths)
        kept = overlap.cpu().numpy() * (place < tracked[run])

        sums, weights = np.zeros((2, count, self.interval[1] + 1))
        means, given = _expected_overlaps(kept, run, place, lengths, tracked < lengths, self.interval[1])
        np.add.at(sums, owner, means)
        np.add.at(weights, owner, given)
        expected = sums.sum(0) / weights.sum(0).clip(min=1)

        overlaps, held = np.bincount(sequence, kept), np.bincount(owner, tracked)
        robustness, frames = held / np.bincount(owner, lengths), np.bincount(truth.rows.sequence.cpu().numpy())
        metrics = {
            "eao": float(expected[self.interval[0] :].mean()),
            "accuracy": float(overlaps.sum() / max(held.sum(), 1)),
            "robustness": float(np.average(robustness, weights=frames)),
        }
        layout = Layout(
            "", ["EAO", "accuracy", "robustness (share tracked)"], [("all", list(metrics))], 3, percent=False
        )
        for name, accuracy, share in zip(truth.ids, overlaps / held.clip(min=1), robustness, strict=True):
            metrics |= {f"accuracy/{name}": float(accuracy), f"robustness/{name}": float(share)}
        curve = {"length": np.arange(1.0, len(expected)), "expected_overlap": expected[1:]}
        short = f"No run fails or is longer than {lengths.max()} frames, so longer ones count as 0 in EAO."
        settings = {"eao_interval": list(self.interval)}
        scores = Scores(metrics, {"eao": curve}, [layout], [short] * (not weights[:, -1].any()), settings)
        return with_short_evidence(
            scores,
            "vot2020",
            truth,
            predictions,
            overlap.masked_fill(~judged | torch.from_numpy(place == 0).to(judged.device), torch.nan),
            settings,
            tracked={"tracked": torch.from_numpy(tracked)},
            curves={"sums": torch.from_numpy(sums), "weights": torch.from_numpy(weights)},
            exact={"overlap": overlap, "judged": judged},
        )


def _frames_before_failure(bad: Array, run: Array, place: Array, lengths: Array) -> Array:
    running = np.concatenate([[0], bad.cumsum()])
    rows = np.flatnonzero((running[_GRACE:] - running[:-_GRACE]) == _GRACE)
    rows, tracked = rows[place[rows] + _GRACE <= lengths[run[rows]]], lengths.copy()
    np.minimum.at(tracked, run[rows], place[rows])
    return tracked


def _expected_overlaps(
    overlap: Floats, run: Array, place: Array, lengths: Array, failed: Array, longest: int
) -> tuple[Floats, Array]:
    """[run, j] for j from 0 to `longest`: the mean overlap of a run's frames 1 to j, and whether it has one."""
    table, rows, j = np.zeros((len(lengths), longest + 1)), (place > 0) & (place <= longest), np.arange(longest + 1)
    table[run[rows], place[rows]] = overlap[rows]
    within = j < lengths[:, None]
    given = (within | failed[:, None]) & (j > 0)
    return table.cumsum(1) / np.where(within, j, j - 1).clip(min=1) * given, given  # the toolkit's j - 1
