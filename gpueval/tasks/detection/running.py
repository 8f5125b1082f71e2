"""Running a 2D detector over image files."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

from gpueval.datasets.images import ImageFiles, read_image_shape
from gpueval.datasets.predictions import require_finite
from gpueval.engine.finite import FiniteCheck
from gpueval.engine.session import Session
from gpueval.engine.work import Piece, share_work
from gpueval.errors import DataError
from gpueval.structures.scores import Noted, Value
from gpueval.structures.tables import Detections, Table
from gpueval.tasks.detection.adapters import find_adapter
from gpueval.tasks.detection.adapters.base import Detector, Sample, Wanted
from gpueval.tasks.detection.adapters.functions import RefusedList, by_output
from gpueval.tasks.detection.options import Detection
from gpueval.tasks.labels import Classes, LabelMap, names_by_label

Tabulate = Callable[[Sequence[Any], Sequence[int]], Table]


@dataclass(frozen=True)
class DetectionRun:
    session: Session
    options: Detection
    paths: Sequence[Path]
    names: Sequence[object]  # what messages call each frame
    tabulate: Tabulate | None = None  # for dicts with more than boxes
    categories: Sequence[str] = ()  # the benchmark's
    outputs: frozenset[str] = frozenset({"boxes"})
    clipped: bool = True

    def detect(
        self, model: object, classes: Classes | None, finish: Callable[[Any, Classes | None], Noted[Value]]
    ) -> Noted[Value]:
        """`finish` takes all ranks' rows in frame order, with the model's own float64 labels, and their names."""
        session, boxes = self.session, Detections.empty(self.session.device)
        names = None if classes is None else names_by_label(classes)
        wanted = Wanted(self.categories, names, self.outputs, session.device, self.clipped)
        detector = find_adapter(model, self.options, session.backend, wanted)
        if detector.cpu_batch_size and session.device.type == "cpu" and not session.chose_batch_size:
            session.batch_size = detector.cpu_batch_size

        def named(rows: Table) -> Noted[Value]:
            return finish(rows, detector.classes if classes is None else classes)

        empty = self.tabulate([], []) if self.tabulate else replace(boxes, label=boxes.score)
        named(empty)  # refuses class names that fit nothing

        def work(share: list[int]) -> Generator[Piece[Table], None, None]:
            nonlocal detector
            try:
                yield from self._run(detector, share, named)
                return
            except RefusedList as refusal:
                complaint = refusal.args[0]
            detector = by_output(model, self.options, session.backend, wanted, complaint)
            yield from self._run(detector, share, named)

        found = named(share_work(session, [1] * len(self.paths), empty, work))
        return found.adding(*detector.warnings, adapter=detector.name, **detector.details())

    def boxes(self, model: object, classes: Classes | None, categories: Sequence[str]) -> Noted[Detections]:
        """Continuous pixel boxes, labelled by their place in `categories`."""

        def finish(rows: Detections, classes: Classes | None) -> Noted[Detections]:
            require_finite(rows, self.names)
            return LabelMap(classes, categories).relabel(rows, self.names)

        return replace(self, categories=categories).detect(model, classes, finish)

    def _run(
        self, detector: Detector, share: list[int], check: Callable[[Table], object]
    ) -> Generator[Piece[Table], None, None]:
        session, timed, checked = self.session, self.session.stopwatch.on_device, False
        finite = FiniteCheck(self.names.__getitem__)

        def step(frames: list[int], samples: list[Sample]) -> Piece[Table]:
            nonlocal checked
            with timed("preprocessing"):
                inputs = detector.preprocess([pixels for pixels, _ in samples])
            with session.running_model():
                output = detector.forward(inputs)
            with timed("postprocessing"):
                sizes = [(height, width) for _, (height, width) in samples]
                if self.tabulate:
                    piece = Piece(frames, self.tabulate(detector.dicts(output, sizes), frames))
                else:
                    piece = Piece(frames, *detector.tabulate(output, sizes, frames, self.names, session.device))
                if not checked:  # wrong labels should stop the run now, not after the last frame
                    check(piece.rows if piece.real is None else piece.rows.where(piece.real))
                    checked = True
                finite.add(piece.rows.frame, piece.rows.broken() & (True if piece.real is None else piece.real))
            return piece

        with session.stopwatch.on_host("loading"):
            shapes = [self._aspect_ratio(frame) for frame in share] if detector.needs_equal_shapes else None
        return session.map_batches(ImageFiles(self.paths, detector.prepare, self.options.exif), share, step, shapes)

    def _aspect_ratio(self, frame: int) -> Fraction:
        try:
            return Fraction(*read_image_shape(self.paths[frame], self.options.exif))
        except DataError:  # it only orders the frames, and OpenCV reads some files that Pillow does not
            return Fraction(0)
