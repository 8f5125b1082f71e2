"""Slips in OTB results that would still give a plausible number. Each check names the videos that show it."""

from collections.abc import Sequence

import numpy as np

from gpueval.datasets.tracking.otb_catalogue import hidden_rows
from gpueval.datasets.tracking.otb_starts import start_candidates, temporal_starts
from gpueval.datasets.tracking.rows import Rows
from gpueval.datasets.tracking.videos import Video


def candidates(video: Video) -> list[int]:
    return start_candidates(video.truth.region[:, :4], hidden_rows(video.name))


def misplaced(videos: Sequence[Video], runs: Sequence[Sequence[Rows]], protocol: str) -> list[str]:
    """TRE or SRE runs whose lengths are not the toolkit's. As a run covers the last frames, a short one is shifted."""

    def fits(video: Video, own: Sequence[Rows]) -> bool:
        starts = sorted(len(video) - len(run) for run in own)
        if protocol == "tre":
            return starts == temporal_starts(candidates(video), len(video))
        return starts[0] <= next(iter(candidates(video)), 0)

    return [video.name for video, own in zip(videos, runs, strict=True) if not fits(video, own)]


def box_form(videos: Sequence[Video], runs: Sequence[Sequence[Rows]]) -> list[str]:
    """The warning about one-pass runs whose first box is the ground truth's in another form."""
    first = np.stack([own[0].region[0, :4] for own in runs])
    corner, size = np.split(np.stack([video.truth.region[0, :4] for video in videos]), 2, 1)
    forms = {"": (corner, size), "corners x1, y1, x2, y2": (corner, corner + size)}
    forms["a centre and a size"] = (corner + size / 2, size)
    shares = {form: (np.abs(first - np.hstack(box)) <= 1.5).all(1).mean() for form, box in forms.items()}
    form = max(shares, key=shares.__getitem__)
    return [f"The boxes look like {form}, but must be x, y, w, h."] if form and shares[form] > 0.5 else []
