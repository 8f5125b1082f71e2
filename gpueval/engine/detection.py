"""Running a 2D detector over image files."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gpueval.datasets.images import ImageFiles
from gpueval.datasets.predictions import require_finite
from gpueval.engine.session import Session
from gpueval.errors import OptionError
from gpueval.models.detectors import Decode, Detector, Preprocess
from gpueval.models.huggingface import HuggingFaceDetector, is_huggingface
from gpueval.models.labels import Classes, LabelMap
from gpueval.models.ssd_adapter import SsdDetector, has_ssd_parts, is_ssd_output
from gpueval.tables import Detections

# Dropping padding needs a host read, so it waits until this many rows (56 MB) have piled up.
_PADDED_ROWS = 1 << 20


class _NotListDetector(Exception):
    """The model refused its first list of images, or answered it in SSD's form."""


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
        if isinstance(preprocess, str):
            detections, labels = self._run(SsdDetector(model, None, decode, backend))
        elif is_huggingface(model) or processor is not None:
            detections, labels = self._run(HuggingFaceDetector(model, preprocess, decode, processor))
        elif preprocess is not None or has_ssd_parts(model):
            detections, labels = self._run(SsdDetector(model, preprocess, decode, backend))
        else:
            detections, labels = self._run_unknown(model, decode)
        with self.session.stopwatch.on_host("gathering"):
            return self._checked(self.session.ranks.gather(detections), labels), labels

    def _run_unknown(self, model: Any, decode: Decode | None) -> tuple[Detections, LabelMap]:
        """Try a list of images, and then SSD's stack. If neither fits, the model's first complaint stands."""
        try:
            return self._run(Detector(model, None, decode), _try_list)
        except _NotListDetector as refusal:
            first_forward = partial(_try_stack, complaint=refusal.__cause__)
        return self._run(SsdDetector(model, None, decode, self.session.backend), first_forward)

    def _run(
        self, detector: Detector, first_forward: Callable[[Detector, Any], Any] | None = None
    ) -> tuple[Detections, LabelMap]:
        session, timed = self.session, self.session.stopwatch.on_device
        labels = LabelMap(detector.classes if self.classes is None else self.classes, self.categories)
        share = session.ranks.share(len(self.paths))
        collected = _Collector(Detections.empty(session.device))
        with contextlib.closing(session.batches(ImageFiles(self.paths, detector.prepare), share)) as batches:
            for frames, samples in batches:
                first = frames[0] == share[0]
                with timed("preprocessing"):
                    inputs = detector.preprocess([pixels for pixels, _ in samples])
                with session.running_model():
                    output = first_forward(detector, inputs) if first and first_forward else detector.forward(inputs)
                with timed("postprocessing"):
                    sizes = [tuple(size) for _, size in samples]
                    collected.add(*detector.tabulate(output, sizes, frames, self.names, session.device))
                    if first:  # wrong labels should stop the run now, not after the last frame
                        self._checked(collected.table(), labels)
        return collected.table(), labels

    def _checked(self, detections: Detections, labels: LabelMap) -> Detections:
        require_finite(detections, self.names)
        return labels.apply(detections, self.names)


def _try_list(detector: Detector, images: list[Tensor]) -> Any:
    try:
        output = detector.forward(images)
    except (TypeError, AttributeError) as error:  # how code that wants a tensor fails on a list
        raise _NotListDetector from error
    if detector.custom_decode is None and is_ssd_output(output):
        raise _NotListDetector
    return output


def _try_stack(detector: Detector, stack: Tensor, complaint: BaseException | None) -> Any:
    if complaint is None:
        return detector.forward(stack)
    with contextlib.suppress(Exception):
        output = detector.forward(stack)
        if is_ssd_output(output):
            return output
    complaint.__notes__ = [
        "gpueval passed a list of RGB float CHW tensors in 0..1. For a model that takes something else, "
        "pass preprocess= and decode=."
    ]
    raise complaint


class _Collector:
    """Batches of rows, kept on the device in the order they came."""

    def __init__(self, empty: Detections) -> None:
        self._parts = [replace(empty, label=empty.label.double())]
        self._padded: list[tuple[Detections, Tensor]] = []

    def add(self, rows: Detections, real: Tensor | None) -> None:
        if real is None:
            self._parts.append(rows)
            return
        self._padded.append((rows, real))
        if len(self._padded) * len(rows) > _PADDED_ROWS:
            self._drop_padding()

    def table(self) -> Detections:
        self._drop_padding()
        return Detections.cat(self._parts)

    def _drop_padding(self) -> None:
        if self._padded:
            tables, masks = zip(*self._padded, strict=True)
            self._parts.append(Detections.cat(tables).where(torch.cat(masks)))
            self._padded.clear()
