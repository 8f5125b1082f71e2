"""OTB's protocol: one pass, and temporal and spatial robustness."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gpueval.datasets.images import read_rgb
from gpueval.datasets.tracking.otb_starts import SHIFTS, candidates, shifted_box, temporal_starts
from gpueval.datasets.tracking.split import VideoSplit
from gpueval.datasets.tracking.videos import Video
from gpueval.errors import DataError
from gpueval.structures.notes import Noted
from gpueval.structures.scores import Scores
from gpueval.structures.tracks import Tracks, VideoTruth
from gpueval.tasks.tracking.lockstep import Run
from gpueval.tasks.tracking.options import OtbRules
from gpueval.tasks.tracking.protocols import TrackingProtocol
from gpueval.tasks.tracking.protocols.otb.scoring import OtbScorer


class OtbProtocol(TrackingProtocol[OtbRules]):
    headline = "success_auc"

    def __init__(self, options: OtbRules) -> None:
        super().__init__(options)
        self.experiment = options.protocol
        self.convention = options.convention or ("pysot" if self.experiment == "ope" else "matlab")

    def needs(self) -> dict[str, object]:
        return {"experiment": self.experiment}

    def runs(self, split: VideoSplit, model: object) -> Noted[list[Run]]:
        shift, runs = np.array([0.5, 0.5, 0, 0]) * self.options.shift_start, []
        for video, first_frame in zip(split.videos, split.first_frames, strict=True):
            paths = video.frames()
            for number, (row, box) in enumerate(self._starts(video, paths[0])):
                runs.append(Run(video.name, number, first_frame + row, paths[row:], (box + shift)[None]))
        return Noted(runs)

    def score(self, truth: VideoTruth, predictions: Tracks, backend: str) -> Scores:
        scorer = OtbScorer(list(map(str, truth.ids)), truth.attributes, self.convention, self.options.round_boxes)
        settings = {"protocol": self.experiment, "convention": self.convention, "round_boxes": scorer.round_boxes}
        scores = scorer.score(predictions, truth.rows, backend)
        return self._with_evidence(scores, "otb", truth, predictions, settings, attributes=truth.attributes)

    def _starts(self, video: Video, first_image: Path) -> Iterator[tuple[int, NDArray[np.float64] | list[float]]]:
        boxes, allowed = video.truth.region[:, :4], candidates(video)
        if self.experiment == "ope":
            rows = [0] if np.isfinite(boxes[0]).all() and (boxes[0, 2:] > 0).all() else []
        else:
            rows = temporal_starts(allowed, len(video)) if self.experiment == "tre" else allowed[:1]
        if not rows:
            need = "that leaves 20 frames" if self.experiment == "tre" else "at its start"
            raise DataError(f"{video.name} has no valid box {need}. Check its ground truth, or leave it out.")
        if self.experiment == "sre":
            height, width, _ = read_rgb(first_image).shape
            return ((rows[0], shifted_box(boxes[rows[0]].tolist(), shift, width, height)) for shift in SHIFTS)
        return ((row, boxes[row]) for row in rows)
