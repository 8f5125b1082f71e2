"""The checks on a tracker's boxes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpueval.structures.tables import Detections, Objects
from gpueval.structures.tracks import BOX, MASK, POLYGON, Regions, Tracks, VideoTruth
from gpueval.tasks.checks import readings
from gpueval.tasks.checks.inputs import Inputs, spread
from gpueval.tasks.checks.readings import Reading
from gpueval.tasks.checks.rereading import Rereading
from gpueval.tasks.checks.sample import Sample
from gpueval.tasks.checks.truth import check_truth

_SAMPLE = 300  # frames
_EARLY, _EARLY_GAIN = 3, 0.15  # frames, and the least by which a reading must fit those better


def corners(rows: Regions) -> Tensor:
    """Of each box, or of the box around each polygon. Markers give NaN."""
    x, y, width, height = (region := rows.region.numpy()).T[:BOX]
    box = np.stack([x, y, x + width, y + height]).T  # by column, as the checks read it
    if len(polygons := np.flatnonzero(rows.kind.numpy() == POLYGON)):
        x, y = np.ascontiguousarray(region[polygons].T).reshape(4, 2, -1).swapaxes(0, 1)
        box[polygons] = np.stack([x.min(0), y.min(0), x.max(0), y.max(0)], 1)
    return torch.from_numpy(box)


class _FrameNames(Sequence[str]):
    def __init__(self, truth: VideoTruth) -> None:
        self.truth = truth

    def __len__(self) -> int:
        return len(self.truth.rows)

    def __getitem__(self, frame: Any) -> Any:
        sequence = self.truth.rows.sequence.numpy()
        return f"{frame - np.searchsorted(sequence, sequence[frame]) + 1} of {self.truth.ids[sequence[frame]]}"


def check_tracks(
    truth: VideoTruth, objects: Objects, tracks: Tracks, metric: str, score: Callable[[Tracks], float]
) -> list[str]:
    kind, region = tracks.kind.numpy(), tracks.region.numpy()
    blank = int(((kind >= BOX) & ~np.isfinite(region[:, 0] + region[:, 1] + region[:, 2] + region[:, 3])).sum())
    notes = [f"{blank:,} of the tracker's {len(tracks):,} boxes are NaN or infinite."] * bool(blank)
    notes += _cut_short(tracks, truth)
    notes += check_truth(Inputs(Detections.empty("cpu"), objects, _FrameNames(truth)), may_be_empty=True)

    # Each sampled row is a frame of its own, with the rows before and after it in the frames beside it.
    rows = spread(len(tracks), _SAMPLE)
    near = tracks.take(torch.from_numpy((rows[:, None] + np.arange(-1, 2)).clip(0, len(tracks) - 1).ravel()))
    frames = torch.arange(len(near), device="cpu")
    found = Detections(frames, frames * 0, frames.double(), corners(near))
    sampled = replace(objects.take(near.frame[1::3]), frame=frames[1::3])
    if not (~sampled.difficult).any() or (kind >= MASK).any():  # a mask can be read in one way only
        return notes
    shapes = readings.box_forms(xywh=True) if (kind != POLYGON).all() else [readings.y_first()]
    others = [*shapes, *_shifts(tracks, len(near))]
    inputs = Inputs(found, sampled, range(len(near)))
    fits = partial(_fits_from_the_start, objects, tracks)
    rereading = Rereading(inputs, metric, lambda own: score(_read_so(tracks, own)), others, is_plausible=fits)
    return notes + rereading.warnings()


def _fits_from_the_start(objects: Objects, tracks: Tracks, reading: Reading) -> bool:
    """A tracker that drifts may fit another reading by chance, but not in the frames right after its start."""
    if reading.frames is not None:
        return True
    place = torch.arange(len(tracks), device="cpu") - tracks.first_rows()
    early = tracks.where((place > 0) & (place <= _EARLY))
    frames = torch.arange(len(early), device="cpu")
    found, labelled = Detections(frames, frames * 0, frames.double(), corners(early)), objects.take(early.frame)
    inputs = Inputs(found, replace(labelled, frame=frames), range(len(early)))
    if not len(inputs.wanted):
        return True
    sample, everywhere = Sample(inputs), Reading(move=lambda points, frame: reading.move(points, frame * 0))
    return bool((sample.fit(everywhere) - sample.fit(Reading())).mean() > _EARLY_GAIN)


def _cut_short(tracks: Tracks, truth: VideoTruth) -> list[str]:
    """An array that was made of zeros, and never filled to its end."""
    run, region = tracks.run.numpy(), tracks.region.numpy()
    ends = np.searchsorted(run, np.arange(run[-1] + 1), "right")
    if not (zero := ~region[ends - 1, :BOX].any(1) & (tracks.kind.numpy()[ends - 1] == BOX)).any():
        return []
    filled = np.flatnonzero(region[:, :BOX].any(1))
    lasts = np.concatenate([[-1], filled])[np.searchsorted(filled, ends)]
    tails = np.minimum(ends - 1 - lasts, lengths := np.diff(ends, prepend=0))
    if not (odd := zero & (tails >= np.maximum(lengths / 4, 10))).any() or tails[odd].sum() < len(tracks) / 20:
        return []
    name = truth.ids[int(truth.rows.sequence[tracks.frame[ends[odd][0] - 1]])]
    return [
        f"{odd.sum():,} of {len(ends):,} runs, such as {name}'s, end in {tails[odd].sum():,} boxes that are all 0. "
        "Unless the tracker marks a lost target so, the job did not finish, or a rank's share is missing."
    ]


def _shifts(tracks: Tracks, frames: int) -> Iterator[Reading]:
    early, late = readings.shifted_frames(frames)
    yield replace(early, cause="The rows look one frame early", fix="Begin each file with the start box")
    # A sound tracker may trail its target, so that needs more evidence.
    region, firsts = tracks.region.numpy()[:, :BOX], np.flatnonzero(np.diff(tracks.run.numpy()[:-1], prepend=-1))
    if (region[firsts] == region[firsts + 1]).all(1).sum() > 0.9 * len(firsts):
        yield replace(late, cause="The rows look one frame late", fix="Write the start box only once")


def _read_so(tracks: Tracks, reading: Reading) -> Tracks:
    """But for the markers, and for start boxes, which a script copies from the ground truth."""
    kind, given, run = tracks.kind.numpy(), tracks.region.numpy(), tracks.run.numpy()
    region, rows = given.copy(), np.arange(len(tracks))
    if reading.frames is not None:
        source = (rows - (reading.frames[1] - 1)).clip(0, len(rows) - 1)
        region = given[np.where((run[source] == run) & (kind[source] == kind), source, rows)]
    boxes, polygons = (kind == BOX) & (np.diff(run, prepend=-1) == 0), kind == POLYGON
    frame = np.zeros_like(rows)
    moved = reading.move(region[boxes, :BOX].reshape(-1, 2, 2).cumsum(1), frame[boxes])
    region[boxes, :BOX] = np.diff(moved, axis=1, prepend=0).reshape(-1, BOX)
    if polygons.any():
        region[polygons] = reading.move(region[polygons].reshape(-1, 4, 2), frame[polygons]).reshape(-1, POLYGON)
    return replace(tracks, region=torch.from_numpy(region))
