"""Running a 2D detector over image files."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gpueval.datasets.images import ImageFiles
from gpueval.datasets.predictions import require_finite
from gpueval.engine.session import Session
from gpueval.engine.work import Piece, share_work
from gpueval.errors import ModelError, OptionError
from gpueval.structures.tables import Detections
from gpueval.tasks.detection.adapters.base import Decode, Detector, Preprocess, Sample
from gpueval.tasks.detection.adapters.huggingface import HuggingFaceDetector, is_huggingface
from gpueval.tasks.detection.adapters.ssd import SsdDetector, has_ssd_parts, is_ssd_output
from gpueval.tasks.labels import Classes, LabelMap

_Pieces = Generator[Piece[Detections], None, None]


class _RefusedList(Exception):
    """Holds what the model raised on its first list of images."""


@dataclass(frozen=True)
class DetectionRun:
    session: Session
    paths: Sequence[Path]
    names: Sequence[object]  # what messages call each frame
    categories: Sequence[str]
    classes: Classes | None

    def detect(
        self,
        model: Any,
        preprocess: Preprocess | str | None = None,
        decode: Decode | None = None,
        processor: Any = None,
    ) -> tuple[Detections, LabelMap]:
        """All ranks' detections in frame order, with continuous pixel boxes and class numbers from 0."""
        backend = self.session.backend
        if not (preprocess in (None, "ssd") or callable(preprocess)) or not (decode is None or callable(decode)):
            raise OptionError("preprocess must be a function or 'ssd', and decode a function.")
        if not callable(model):
            raise ModelError(
                f"The model must be a module or a function, not a {type(model).__name__}. "
                "load_model(name, checkpoint) builds one from weights."
            )
        detector: Detector
        run: Callable[[Detector, LabelMap, list[int]], _Pieces] = self._run
        if isinstance(preprocess, str):
            detector = SsdDetector(model, None, decode, backend)
        elif is_huggingface(model) or processor is not None:
            detector = HuggingFaceDetector(model, preprocess, decode, processor)
        else:  # SsdDetector also takes torchvision's dicts
            detector = SsdDetector(model, preprocess or list, decode, backend)
            run = run if preprocess else self._run_unknown
        labels = LabelMap(detector.classes if self.classes is None else self.classes, self.categories)
        empty = Detections.empty(self.session.device)
        empty = replace(empty, label=empty.label.double())
        rows = share_work(self.session, [1] * len(self.paths), empty, partial(run, detector, labels))
        return self._checked(rows, labels), labels

    def _run_unknown(self, detector: Detector, labels: LabelMap, share: list[int]) -> _Pieces:
        """Try a list of images, and if the model refuses that, SSD's stack."""
        try:
            yield from self._run(detector, labels, share, _try_list)
            return
        except _RefusedList as refusal:
            first_forward = partial(_try_stack, complaint=refusal.args[0])
        ssd = SsdDetector(detector.model, None, detector.custom_decode, self.session.backend)
        yield from self._run(ssd, labels, share, first_forward)

    def _run(
        self,
        detector: Detector,
        labels: LabelMap,
        share: list[int],
        first_forward: Callable[[Detector, Any], Any] | None = None,
    ) -> _Pieces:
        session, timed = self.session, self.session.stopwatch.on_device

        def step(frames: list[int], samples: list[Sample]) -> Piece[Detections]:
            first = frames[0] == share[0]
            with timed("preprocessing"):
                inputs = detector.preprocess([pixels for pixels, _ in samples])
            with session.running_model():
                output = first_forward(detector, inputs) if first and first_forward else detector.forward(inputs)
            with timed("postprocessing"):
                sizes = [(height, width) for _, (height, width) in samples]
                rows, real = detector.tabulate(output, sizes, frames, self.names, session.device)
                if first:  # wrong labels should stop the run now, not after the last frame
                    self._checked(rows if real is None else rows.where(real), labels)
            return Piece(frames, rows, real)

        return session.map_batches(ImageFiles(self.paths, detector.prepare), share, step)

    def _checked(self, detections: Detections, labels: LabelMap) -> Detections:
        require_finite(detections, self.names)
        return labels.apply(detections, self.names)


def _try_list(detector: Detector, images: list[Tensor]) -> Any:
    try:
        return detector.forward(images)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # code that wants a tensor fails on a list in any way it likes
        raise _RefusedList(error) from None


def _try_stack(detector: Detector, stack: Tensor, complaint: Exception) -> Any:
    """If this fits no better, the model's first complaint stands."""
    try:
        output = detector.forward(stack)
        if is_ssd_output(output):
            return output
    except Exception as error:
        if isinstance(error, torch.OutOfMemoryError) or has_ssd_parts(detector.model):
            raise
    complaint.__notes__ = [
        "gpueval passed a list of RGB float CHW tensors in 0..1. For a model that takes something else, "
        "pass preprocess= and decode=."
    ]
    raise complaint
