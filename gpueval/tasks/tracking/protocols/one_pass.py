"""What the protocols share that start a tracker on a box of the ground truth and never restart it."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gpueval.datasets.tracking.split import VideoSplit
from gpueval.datasets.tracking.videos import Video
from gpueval.errors import DataError
from gpueval.networks.pysot_config import is_from_pysot
from gpueval.options import AnyOptions
from gpueval.structures.scores import Noted
from gpueval.structures.tracks import POLYGON
from gpueval.tasks.tracking.adapters.siamrpn import SiamRpnTracker
from gpueval.tasks.tracking.adapters.single import SingleTracker
from gpueval.tasks.tracking.lockstep import Run
from gpueval.tasks.tracking.protocols import TrackingProtocol
from gpueval.tasks.tracking.protocols.vot import start_boxes

Start = tuple[int, NDArray[np.float64] | Sequence[float]]  # a row of the video, and the box

_UNSHIFTED = (
    "The tracker has pysot's interface, but was started on the ground truth's box. pysot's test.py starts half a "
    "pixel right and down: pass shift_start=True for that, or shift_start=False to keep this start."
)


class OnePassProtocol(TrackingProtocol[AnyOptions]):
    def runs(self, split: VideoSplit, tracker: object) -> Noted[list[Run]]:
        shifted = self.shifts_start(tracker)
        shift, runs = np.array([0.5, 0.5, 0, 0]) * shifted.value, []
        for video, first_frame in zip(split.videos, split.first_frames, strict=True):
            paths = video.frames()
            for number, (row, box) in enumerate(self.starts(video, paths[0], tracker)):
                runs.append(Run(video.name, number, first_frame + row, paths[row:], (box + shift)[None]))
        return Noted(runs, shifted.warnings, {"shift_start": shifted.value})

    def shifts_start(self, tracker: object) -> Noted[bool]:
        if (chosen := getattr(self.options, "shift_start", None)) is not None:
            return Noted(chosen)
        if isinstance(tracker, SingleTracker) and tracker.name == "pysot":
            return Noted(True) if is_from_pysot(tracker.tracker) else Noted(False, [_UNSHIFTED])
        return Noted(isinstance(tracker, SiamRpnTracker))

    def starts(self, video: Video, first_image: Path, tracker: object) -> Iterator[Start]:
        yield 0, start_box(video, 0)


def start_box(video: Video, row: int) -> NDArray[np.float64]:
    region = video.truth.region[row]
    box = start_boxes(region[None], shift=False)[0] if video.truth.kind[row] == POLYGON else region[:4]
    if not (np.isfinite(box).all() and (box[2:] > 0).all()):
        place = f"in frame {row + 1}" if row else "at its start"
        raise DataError(f"{video.name} has no valid box {place}. Check its ground truth, or leave it out.")
    return np.asarray(box)
