"""2D detection: images go in, and boxes, masks or keypoints come out."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from gpueval.datasets.images import require_images
from gpueval.datasets.predictions import Batch, from_dicts
from gpueval.datasets.split import Split, pair_frames
from gpueval.engine.session import Session
from gpueval.errors import OptionError
from gpueval.structures.oriented import ORIENTED
from gpueval.structures.scores import Noted
from gpueval.structures.tables import Table
from gpueval.tasks.base import ONE_RUN, BatchTask, Task
from gpueval.tasks.detection.adapters.huggingface import own_classes
from gpueval.tasks.detection.instances import Instances
from gpueval.tasks.detection.options import BoxDetection, Detection
from gpueval.tasks.detection.protocols import DetectionProtocol
from gpueval.tasks.detection.running import DetectionRun
from gpueval.tasks.detection.tiles import Tiling
from gpueval.tasks.labels import Classes, refuse_classes


class DetectionTask(BatchTask[Detection, DetectionProtocol[Any]]):
    def read(self, split: Split[Any], given: Any, classes: Classes | None, device: torch.device) -> Noted[Any]:
        if split.is_own_form(given):
            refuse_classes(classes, "results in the benchmark's own form", "categories")
            return split.read(given)

        def convert(outputs: dict[int, object]) -> Noted[Any]:
            dicts, frames, reader = list(outputs.values()), list(outputs), self.protocol.reader(split.truth, device)
            rows = reader(dicts, frames) if reader else from_dicts(dicts, frames, split.ids, device)
            return self.protocol.from_model(split.truth, rows, classes, any_label=True)

        return pair_frames(split, given).then(convert)

    def run(self, split: Split[Any], model: Any, classes: Classes | None, session: Session) -> Noted[Any]:
        return self._detect([(self, split)], model, classes, session)[0]

    @property
    def finds_objects(self) -> bool:
        """Whether the model takes whole images."""
        return True

    def require_one_run(self, others: Sequence[Task[Any, Any]]) -> None:
        outputs = {
            own.protocol.output() for own in (self, *others) if isinstance(own, DetectionTask) and own.finds_objects
        }
        if others and (len(outputs) <= len(others) or ORIENTED in outputs):
            raise OptionError(ONE_RUN)

    def tiling(self, split: Split[Any]) -> Tiling | None:
        if not isinstance(own := self.options, BoxDetection) or not own.tile:
            return None
        return Tiling(
            own.tile, own.tile * 200 // 1024 if own.tile_overlap is None else own.tile_overlap, own.merge_threshold
        )

    def run_with(
        self, others: Sequence[tuple[Any, Any]], split: Any, model: Any, classes: Classes | None, session: Session
    ) -> list[Noted[Any]]:
        if not others:
            return super().run_with(others, split, model, classes, session)
        if any(task.tiling(own) for task, own in [(self, split), *others]):
            raise OptionError("Only boxes are merged across tiles. With tile=, evaluate their benchmark alone.")
        if len({(task.options.exif, *own.input_files()["images"]) for task, own in [(self, split), *others]}) > 1:
            raise OptionError(f"These benchmarks' annotations list other images. {ONE_RUN}")
        return self._detect([(self, split), *others], model, classes, session)

    def _detect(
        self, parts: Sequence[tuple["DetectionTask", Split[Any]]], model: Any, classes: Classes | None, session: Session
    ) -> list[Noted[Any]]:
        scored = {task.protocol.output(): (task.protocol, split.truth) for task, split in parts}
        readers = {key: own.reader(truth, session.device, session.backend) for key, (own, truth) in scored.items()}
        split, alone = parts[0][1], len(parts) == 1
        require_images(paths := split.input_files()["images"])

        def joined(dicts: Sequence[Any], frames: Sequence[int]) -> Instances:
            boxes = partial(from_dicts, names=split.ids, device=session.device)
            return Instances.of({key: (reader or boxes)(dicts, frames) for key, reader in readers.items()})

        def finish(rows: Any, names: Classes | None) -> Noted[list[Noted[Any]]]:
            found = []
            for key, (protocol, truth) in scored.items():
                own = own_classes(model) if names is None and protocol.labels_are_ids else names
                found.append(protocol.from_model(truth, rows if alone else rows.only(key), own))
            return Noted(found)

        tabulate = readers[self.protocol.output()] if alone else joined
        wanted = split.truth.categories, frozenset(scored), all(own.clips_boxes for own, _ in scored.values())
        run = DetectionRun(session, self.options, paths, split.ids, tabulate, *wanted, self.tiling(split))
        found = run.detect(model, classes, finish)
        return [own.after(found) for own in found.value]

    def tabulate(self, batch: Batch) -> tuple[Table, ...]:
        return self.protocol.tabulate(batch)

    def assemble(
        self, tables: Sequence[Table], ids: Sequence[object], classes: Classes | None
    ) -> tuple[Any, Noted[Any]]:
        return self.protocol.assemble(tables, ids, classes)
