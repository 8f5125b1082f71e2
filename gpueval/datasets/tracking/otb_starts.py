"""Where the runs of OTB's temporal and spatial robustness tests begin, as in the MATLAB toolkit."""

import math
from collections.abc import Sequence

import numpy as np

from gpueval.datasets.tracking.otb_catalogue import TARGETS, hidden_rows
from gpueval.datasets.tracking.rows import Rows
from gpueval.datasets.tracking.videos import Video
from gpueval.errors import listing
from gpueval.structures.scores import Departure

TRE_RUNS = 20
_SHORTEST_RUN = 20
_MOVES = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
_CORNERS = {"topLeft": (1, 1), "topRight": (0, 1), "bottomLeft": (1, 0), "bottomRight": (0, 0)}  # 1: the near side
_SCALES = {"scale_8": 0.8, "scale_9": 0.9, "scale_11": 1.1, "scale_12": 1.2}
SHIFTS = (*_MOVES, *_CORNERS, *_SCALES)


def candidates(video: Video) -> list[int]:
    """The rows at which a run may start."""
    allowed = np.asarray((video.truth.region[:, :4] > 0).all(1))
    for rows in hidden_rows(video.name):
        allowed[rows.start : rows.stop] = False
    return [int(row) for row in np.flatnonzero(allowed)]


def temporal_starts(candidates: Sequence[int], length: int) -> list[int]:
    """20 start rows, or none if no candidate leaves enough frames."""
    usable = [row for row in candidates if length - row >= _SHORTEST_RUN]
    return [usable[k * len(usable) // (TRE_RUNS - 1)] for k in range(TRE_RUNS - 1)] + usable[-1:] if usable else []


def shifted_box(box: Sequence[float], shift: str, width: int, height: int) -> list[float]:
    x, y, w, h = box
    if shift in _MOVES:
        across, down = _MOVES[shift]
        x, y = x + across * math.ceil(0.1 * w), y + down * math.ceil(0.1 * h)
    elif shift in _CORNERS:
        left, top = _CORNERS[shift]
        (x, w), (y, h) = _pushed(x, w, left), _pushed(y, h, top)
    else:
        scale = _SCALES[shift]
        x, y, w, h = map(_rounded, (x + w / 2 - scale * w / 2, y + h / 2 - scale * h / 2, scale * w, scale * h))
    x, y = max(x, 1), max(y, 1)
    return [x, y, min(w, width - x + 1), min(h, height - y + 1)]


def _pushed(near: float, size: float, near_side: int) -> tuple[float, float]:
    far = near + size - 1
    near, far = (_rounded(near - 0.1 * size), far) if near_side else (near, _rounded(far + 0.1 * size))
    return near, far - near + 1


def _rounded(value: float) -> float:
    """Half away from zero."""
    return math.copysign(math.floor(abs(value) + 0.5), value)


def check_starts(videos: Sequence[Video], runs: Sequence[Sequence[Rows]], protocol: str) -> list[str]:
    """Warn of runs that do not start as the toolkit's do. As a run covers the last frames, a short one is shifted."""
    if protocol == "ope":
        return []

    def fits(video: Video, own: Sequence[Rows]) -> bool:
        starts = sorted(len(video) - len(run) for run in own)
        if protocol == "tre":
            return starts == temporal_starts(candidates(video), len(video))
        return starts[0] <= next(iter(candidates(video)), 0)

    if not (names := [video.name for video, own in zip(videos, runs, strict=True) if not fits(video, own)]):
        return []
    fault = f"The runs of {listing(names)} are cut short, or do not start where the toolkit's do"
    if protocol == "tre" and all(name in TARGETS and "otb2013" not in TARGETS[name].benchmarks for name in names):
        return [f"{fault}. Published runs of targets added in 2015 start elsewhere too."]
    return [Departure.because(fault)]
