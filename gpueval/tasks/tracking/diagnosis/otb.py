"""OTB."""

from collections.abc import Sequence
from functools import cached_property

from gpueval.datasets.tracking.otb import read_otb
from gpueval.datasets.tracking.videos import Video
from gpueval.structures.scores import Floats
from gpueval.tasks.tracking.diagnosis.one_pass import OnePassAnalysis
from gpueval.tasks.tracking.options import OtbRules
from gpueval.tasks.tracking.protocols.otb import OtbProtocol


class OtbAnalysis(OnePassAnalysis):
    @cached_property
    def overlap(self) -> Floats:
        protocol = OtbProtocol(OtbRules(**self.evidence.settings))
        return protocol.match(self.tracks, self.targets, "torch").overlap.cpu().numpy()

    def read_videos(self, names: Sequence[str]) -> list[Video]:
        return read_otb(self.evidence.facts["root"], "otb100", names, None)
