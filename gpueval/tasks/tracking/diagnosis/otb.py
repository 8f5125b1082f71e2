"""OTB."""

from collections.abc import Sequence
from functools import cached_property

from torch import Tensor

from gpueval.datasets.tracking.otb import read_otb
from gpueval.datasets.tracking.videos import Video
from gpueval.structures.scores import Array, Floats, Scores
from gpueval.structures.tracks import Tracks, VideoTruth
from gpueval.tasks.tracking.diagnosis.one_pass import OnePassAnalysis
from gpueval.tasks.tracking.options import OtbRules
from gpueval.tasks.tracking.protocols.otb import OtbProtocol
from gpueval.tasks.tracking.protocols.success import Errors


class OtbAnalysis(OnePassAnalysis):
    @cached_property
    def _protocol(self) -> OtbProtocol:
        return OtbProtocol(OtbRules(**self.evidence.settings))

    @cached_property
    def _errors(self) -> Errors:
        return self._protocol.match(self.tracks, self.targets, "torch")

    @cached_property
    def overlap(self) -> Floats:
        return self._errors.overlap.cpu().numpy()

    def more_columns(self) -> dict[str, Array]:
        return {"distance": self._errors.distance.cpu().numpy()}

    def rescore(self, truth: VideoTruth, tracks: Tracks, rows: Tensor) -> Scores:
        return self._protocol.score(truth, tracks, "torch")

    def read_videos(self, names: Sequence[str]) -> list[Video]:
        return read_otb(self.evidence.facts["root"], "otb100", names, None)
