"""2D detection: images go in, and boxes, masks or keypoints come out."""

from collections.abc import Sequence
from typing import Any

import torch

from gpueval.datasets.images import require_images
from gpueval.datasets.predictions import Batch, from_dicts
from gpueval.datasets.split import Split, pair_frames
from gpueval.engine.session import Session
from gpueval.structures.scores import Noted
from gpueval.structures.tables import Table
from gpueval.tasks.base import BatchTask
from gpueval.tasks.detection.adapters.huggingface import own_classes
from gpueval.tasks.detection.options import Detection
from gpueval.tasks.detection.protocols import DetectionProtocol
from gpueval.tasks.detection.running import DetectionRun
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
        require_images(paths := split.input_files()["images"])
        truth, protocol = split.truth, self.protocol
        reader, outputs = protocol.reader(truth, session.device), frozenset({protocol.output()})
        fallback = own_classes(model) if protocol.labels_are_ids else None
        run = DetectionRun(session, self.options, paths, split.ids, reader, truth.categories, outputs)
        return run.detect(
            model, classes, lambda rows, own: protocol.from_model(truth, rows, fallback if own is None else own)
        )

    def tabulate(self, batch: Batch) -> tuple[Table, ...]:
        return self.protocol.tabulate(batch)

    def assemble(
        self, tables: Sequence[Table], ids: Sequence[object], classes: Classes | None
    ) -> tuple[Any, Noted[Any]]:
        return self.protocol.assemble(tables, ids, classes)
