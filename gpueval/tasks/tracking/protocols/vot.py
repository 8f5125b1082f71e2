"""VOT's accuracy, robustness and expected average overlap, as pysot computes them."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpueval.datasets.tracking.split import VideoSplit
from gpueval.datasets.tracking.vot import size_warnings
from gpueval.errors import listing
from gpueval.ops.pixel_iou import box_corners, pixel_overlap
from gpueval.structures.scores import Array, Curve, Departure, Floats, Layout, Noted, Scores
from gpueval.structures.tracks import BOX, FAILED, STARTED, TAGS, Regions, Targets, Tracks, VideoTruth
from gpueval.tasks.tracking.adapters.outputs import Wanted
from gpueval.tasks.tracking.adapters.single import SingleTracker
from gpueval.tasks.tracking.lockstep import Run
from gpueval.tasks.tracking.options import VotRules
from gpueval.tasks.tracking.protocols import TrackingProtocol, with_evidence
from gpueval.tasks.tracking.protocols.vot_eao import RESTART_DELAY, Fragments

_ONE_PASS = "These look like one-pass results, but VOT's numbers hold only for a tracker that restarts on failure."
_BURN_IN = 10


def polygons(rows: Regions) -> Tensor:
    """In float32, as pysot stores them."""
    return torch.where((rows.kind == BOX)[:, None], box_corners(rows.region[:, :4]).float(), rows.region.float())


def running_polygons(kind: NDArray[np.int8], region: NDArray[np.float64]) -> NDArray[np.float64]:
    """The ground truth as pysot's runner sees it: unlike in scoring, a box ends at x + w - 1."""
    left, top = region[:, :2].T
    right, bottom = (region[:, :2] + region[:, 2:4] - 1).T
    return np.where((kind == BOX)[:, None], np.stack([left, top, left, bottom, right, bottom, right, top], 1), region)


def start_boxes(polygons: NDArray[np.float64], shift: bool = True) -> NDArray[np.float64]:
    """The upright box, of about the same area, with which a tracker is started on each polygon."""
    vertices = polygons.reshape(-1, 4, 2)
    extent = np.ptp(vertices, axis=1)
    area, upright_area = np.linalg.norm(np.diff(vertices[:, :3], axis=1), axis=2).prod(1), extent.prod(1)
    size = np.sqrt(np.divide(area, upright_area, out=np.ones_like(area), where=upright_area > 0))[:, None] * extent + 1
    return np.concatenate([vertices.mean(1) - (size - shift) / 2, size], 1)


class VotProtocol(TrackingProtocol[VotRules]):
    convention, headline, overlap_metric, wanted = "pysot", "eao", "accuracy", Wanted(polygons=True)

    def __init__(self, options: VotRules) -> None:
        super().__init__(options)
        self.interval = options.eao_interval or options.official_interval

    def judge(self, truth: VideoTruth) -> list[str]:
        reason = f"EAO's interval is not that of {truth.facts['benchmark']}"
        return [] if self.interval == self.options.official_interval else [Departure.because(reason)]

    def runs(self, split: VideoSplit, tracker: object) -> Noted[list[Run]]:
        repetitions, shift, runs, notes = self.options.repetitions, self.options.shift_start, [], []
        model = tracker.tracker if isinstance(tracker, SingleTracker) else tracker
        to_box = tracker.polygon_to_box() if isinstance(tracker, SingleTracker) and shift is None else None
        shift = to_box is None and shift is not False
        if repetitions is None and getattr(model, "is_deterministic", None) is False:
            notes.append("The tracker says that it is not deterministic. VOT then asks for repetitions=15.")
        for video, first_frame in zip(split.videos, split.first_frames, strict=True):
            paths, truth = video.frames(), running_polygons(video.truth.kind, video.truth.region)
            notes += size_warnings(video, paths[0])
            boxes = np.array(list(map(to_box, truth.tolist()))) if to_box else start_boxes(truth, shift)
            runs += [Run(video.name, number, first_frame, paths, boxes, truth) for number in range(repetitions or 1)]
        return Noted(runs, notes, {"shift_start": shift})

    def score(self, truth: VideoTruth, predictions: Tracks, backend: str) -> Scores:
        tracks, targets, names, tags = predictions, truth.rows, truth.ids, truth.columns["tags"].numpy()
        # Sums of floats are left to the host, where their order is the same whatever the device.
        whole, inner = row_overlaps(tracks, targets, truth.columns["sizes"], backend)
        frame, run, kind = torch.stack([tracks.frame, tracks.run, tracks.kind.long()]).cpu().numpy()
        owner = targets.sequence.cpu().numpy()
        lengths, repetitions = np.bincount(owner), np.bincount(owner[frame]) / np.bincount(owner)

        fragments = Fragments(inner, kind == FAILED, run, int(lengths.max()))
        weight = 1 / repetitions[owner[frame]]  # so that a sequence with more runs does not count for more
        curves: dict[str, Curve] = {}
        for name, tagged in [("eao", np.ones(len(owner))), *zip((f"eao/{t}" for t in TAGS), tags, strict=True)]:
            expected = fragments.expected_overlap(weight * tagged[frame])
            curves[name] = {"length": np.arange(1.0, len(expected) + 1), "expected_overlap": expected}
        eao = {name: self._over_interval(curve["expected_overlap"]) for name, curve in curves.items()}

        overlap = _frame_means(whole, frame, kind, len(owner))
        sums, counts = (np.bincount(owner, values) for values in (np.nan_to_num(overlap), ~np.isnan(overlap)))
        failures = np.bincount(owner[frame], kind == FAILED) / repetitions
        metrics = {"eao": eao["eao"]} | _summary("", sums.sum(), counts.sum(), failures.sum(), lengths.sum()) | eao
        for sequence, *totals in zip(names, sums, counts, failures, lengths, strict=True):
            metrics |= _summary(f"/{sequence}", *totals)

        warnings, most = list[str](), int(repetitions.max())
        if fewer := [name for name, count in zip(names, repetitions, strict=True) if count < most]:
            warnings.append(Departure.because(f"There are fewer than {most} repetitions of {listing(fewer)}"))
        if lengths.max() < self.interval[0]:
            warnings.append(
                f"EAO is NaN: it averages runs of {self.interval[0]} to {self.interval[1]} frames, "
                f"and the longest sequence has {lengths.max()}."
            )
        if len(blank := np.unique(owner[frame[fragments.undefined_rows(self.interval[1])]])):
            warnings.append(
                f"A run without failures has an undefined overlap in {listing(names[n] for n in blank)}. "
                "As in pysot, that drops longer runs from EAO. Look for a stray marker, or for empty regions."
            )
        if not failures.any() and (missed := int((whole == 0).sum())) >= RESTART_DELAY:
            reason = f"{missed:,} regions miss the target, yet no row is marked as a failure."
            warnings.append(Departure(f"{reason} {_ONE_PASS}"))
        columns = ["EAO", "accuracy", "robustness (failures per 100 frames)", "failures"]
        overall = Layout("", columns, [("all", ["eao", "accuracy", "robustness", "failures"])], 3, percent=False)
        by_tag = [Layout("tag", ["EAO"], [(tag, [f"eao/{tag}"]) for tag in TAGS], 3, percent=False)] * bool(tags.any())
        settings = {"eao_interval": list(self.interval)}
        scores = Scores(metrics, curves, [overall, *by_tag], warnings, {"repetitions": most, **settings})
        return with_evidence(scores, "vot", truth, tracks, settings)

    def _over_interval(self, expected: NDArray[np.float64]) -> float:
        values = expected[self.interval[0] - 1 : self.interval[1]]
        return float(np.nanmean(values)) if not np.isnan(values).all() else np.nan


def row_overlaps(tracks: Tracks, targets: Targets, sizes: Tensor, backend: str) -> Floats:
    """[2, rows]: the overlap for accuracy, and for EAO, whose image is a pixel smaller. Markers give NaN."""
    found, truth = polygons(tracks), polygons(targets).index_select(0, tracks.frame)
    bounds = sizes.to(tracks.device).index_select(0, targets.sequence.index_select(0, tracks.frame))
    # The smaller image matters only to the few pairs that reach its edge.
    reach = torch.maximum(found, truth)
    reach = torch.maximum(torch.maximum(reach[:, :2], reach[:, 2:4]), torch.maximum(reach[:, 4:6], reach[:, 6:]))
    again = (reach > bounds - 1).any(1).nonzero().squeeze(1)
    found, truth = torch.cat([found, found[again]]), torch.cat([truth, truth[again]])
    overlaps = pixel_overlap(found, truth, torch.cat([bounds, bounds[again] - 1]), backend)
    whole = overlaps[: len(tracks)]
    both = torch.stack([whole, whole.index_copy(0, again, overlaps[len(tracks) :])])
    return both.masked_fill_(tracks.kind < BOX, torch.nan).double().cpu().numpy()


def _frame_means(overlap: Floats, frame: Array, kind: Array, frames: int) -> Floats:
    """Each frame's mean overlap over the runs that have one, after the frames that follow a start are dropped."""
    rows = np.arange(len(kind))
    counted = ~np.isnan(overlap) & (rows - np.maximum.accumulate(np.where(kind == STARTED, rows, 0)) >= _BURN_IN)
    with np.errstate(invalid="ignore"):
        return np.bincount(frame[counted], overlap[counted], frames) / np.bincount(frame[counted], minlength=frames)


def _summary(suffix: str, overlap: float, counted: float, failures: float, frames: float) -> dict[str, float]:
    return {
        f"accuracy{suffix}": float(overlap / counted) if counted else np.nan,
        f"robustness{suffix}": float(100 * failures / frames),
        f"failures{suffix}": float(failures),
    }
