"""Running a 2D detector over image files."""

import contextlib
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

from torch import Tensor

from gpueval.datasets.dota.outputs import from_oriented_dicts
from gpueval.datasets.images import ImageFiles, read_image_shape
from gpueval.datasets.predictions import require_finite
from gpueval.engine.finite import FiniteCheck
from gpueval.engine.session import Session
from gpueval.engine.work import Piece, share_work
from gpueval.errors import DataError
from gpueval.structures.oriented import ORIENTED
from gpueval.structures.scores import Noted, Value
from gpueval.structures.tables import Detections, Table
from gpueval.tasks.detection.adapters import find_adapter
from gpueval.tasks.detection.adapters.base import Detector, Sample, Size, Wanted
from gpueval.tasks.detection.adapters.functions import RefusedList, by_output
from gpueval.tasks.detection.options import Detection
from gpueval.tasks.detection.tiles import Tile, TileFiles, TilePlaces, Tiling, survivors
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
    tiling: Tiling | None = None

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

        tiles = self._tiles()

        def work(share: list[int]) -> Generator[Piece[Table], None, None]:
            nonlocal detector
            try:
                yield from self._run(detector, share, tiles, named)
                return
            except RefusedList as refusal:
                complaint = refusal.args[0]
            detector = by_output(model, self.options, session.backend, wanted, complaint)
            yield from self._run(detector, share, tiles, named)

        rows = share_work(session, list(map(len, tiles)) or [1] * len(self.paths), empty, work)
        found = self._merged(rows, sum(map(len, tiles))).then(named)
        return found.adding(*detector.warnings, adapter=detector.name, **detector.details())

    def boxes(self, model: object, classes: Classes | None, categories: Sequence[str]) -> Noted[Detections]:
        """Continuous pixel boxes, labelled by their place in `categories`."""

        def finish(rows: Detections, classes: Classes | None) -> Noted[Detections]:
            require_finite(rows, self.names)
            return LabelMap(classes, categories).relabel(rows, self.names)

        return replace(self, categories=categories).detect(model, classes, finish)

    def _tiles(self) -> list[list[Tile]]:
        """Of each image, if they are cut."""
        if self.tiling is None:
            return []
        with self.session.stopwatch.on_host("loading"):
            shapes = (read_image_shape(path, self.options.exif) for path in self.paths)
            return [self.tiling.cut(frame, *shape) for frame, shape in enumerate(shapes)]

    def _merged(self, rows: Any, tiles: int) -> Noted[Any]:
        if self.tiling is None:
            return Noted(rows)
        require_finite(rows, self.names)  # before NMS drops it without a word
        with self.session.stopwatch.on_device("postprocessing"):
            merged = rows.where(survivors(rows, self.names, self.tiling.merge_threshold, self.session))
        return Noted(merged).adding(tiles=tiles, tile_overlap=self.tiling.overlap, detections_on_tiles=len(rows))

    def _run(
        self, detector: Detector, share: list[int], tiles: list[list[Tile]], check: Callable[[Table], object]
    ) -> Generator[Piece[Table], None, None]:
        session, exif = self.session, self.options.exif
        if self.tiling is None:
            with session.stopwatch.on_host("loading"):
                shapes = [self._aspect_ratio(frame) for frame in share] if detector.needs_equal_shapes else None
            step = self._step(detector, self.names, lambda rows: rows, check)
            yield from session.map_batches(ImageFiles(self.paths, detector.prepare, exif), share, step, shapes)
            return
        own = [tile for frame in share for tile in tiles[frame]]
        files, places = (
            TileFiles(self.paths, own, self.tiling.side, detector.prepare, exif),
            TilePlaces(own, session.device),
        )
        names = [f"{self.names[frame]}, tile at {left}, {top}" for frame, left, top in own]
        step = self._step(detector, names, places.moved, check)
        with contextlib.closing(session.map_batches(files, range(len(own)), step)) as pieces:
            yield from places.whole_images(pieces)

    def _step(
        self,
        detector: Detector,
        names: Sequence[object],
        move: Callable[[Any], Table],
        check: Callable[[Table], object],
    ) -> Callable[[list[int], list[Sample]], Piece[Table]]:
        """What is done to a batch. `names` are those of the model's inputs, and `move` takes their rows to frames."""
        session, timed, checked = self.session, self.session.stopwatch.on_device, False
        finite = FiniteCheck(self.names.__getitem__)

        def tabulate(output: object, sizes: list[Size], frames: list[int]) -> tuple[Table, Tensor | None]:
            if ORIENTED in self.outputs:
                return from_oriented_dicts(detector.dicts(output, sizes), frames, names, session.device), None
            if self.tabulate:
                return self.tabulate(detector.dicts(output, sizes), frames), None
            return detector.tabulate(output, sizes, frames, names, session.device)

        def step(frames: list[int], samples: list[Sample]) -> Piece[Table]:
            nonlocal checked
            with timed("preprocessing"):
                inputs = detector.preprocess([pixels for pixels, _ in samples])
            with session.running_model():
                output = detector.forward(inputs)
            with timed("postprocessing"):
                rows, real = tabulate(output, [(height, width) for _, (height, width) in samples], frames)
                rows = move(rows)
                if not checked:  # wrong labels should stop the run now, not after the last frame
                    check(rows if real is None else rows.where(real))
                    checked = True
                finite.add(rows.frame, rows.broken() & (True if real is None else real))
            return Piece(frames, rows, real)

        return step

    def _aspect_ratio(self, frame: int) -> Fraction:
        try:
            return Fraction(*read_image_shape(self.paths[frame], self.options.exif))
        except DataError:  # it only orders the frames, and OpenCV reads some files that Pillow does not
            return Fraction(0)
