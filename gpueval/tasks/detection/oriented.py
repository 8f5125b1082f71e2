"""Detection of oriented boxes, whose results may be on tiles."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from gpueval.datasets.dota.outputs import from_oriented_dicts
from gpueval.datasets.dota.results import on_images, place_of
from gpueval.datasets.split import Split, own_id
from gpueval.engine.session import Session
from gpueval.errors import DataError, listing
from gpueval.structures.oriented import Unmerged
from gpueval.structures.scores import Noted
from gpueval.structures.tables import Detections
from gpueval.tasks.detection.options import OrientedDetection
from gpueval.tasks.detection.task import DetectionTask
from gpueval.tasks.detection.tiles import Tiling, survivors
from gpueval.tasks.labels import Classes


class OrientedTask(DetectionTask):
    options: OrientedDetection

    def read(self, split: Split[Any], given: Any, classes: Classes | None, device: torch.device) -> Noted[Any]:
        if isinstance(given, Mapping):
            names, outputs = list(map(str, given)), list(given.values())
        else:
            outputs = list(given) if isinstance(given, list | tuple) else []
            names = [str(own_id(one, split.id_keys)) for one in outputs]
        frames = {str(name): frame for frame, name in enumerate(split.ids)}
        places = {name: place for name in names if (place := place_of(name, frames))}
        if not any(place[4] for place in places.values()):
            return super().read(split, given, classes, device)
        if unknown := [name for name in names if name not in places]:
            raise DataError(f"The predictions name {listing(unknown, 5)}, which are no images of the split or tiles.")
        if len(places) < len(names):
            raise DataError("The predictions name a tile more than once. Give one entry for each.")
        covered = {place[0] for place in places.values()}
        if missing := listing((split.ids[frame] for frame in split.needed() if frame not in covered), 5):
            raise DataError(f"No predictions for {missing}. Each image needs a tile's entry, if only an empty one.")
        rows = from_oriented_dicts(outputs, range(len(names)), names, device)
        found = self.protocol.from_model(replace(split.truth, ids=names), rows, classes)
        return found.map(lambda own: on_images(own, list(places.values())).before(split.scored, len(split.ids)))

    def run(self, split: Any, model: Any, classes: Classes | None, session: Session) -> Noted[Any]:
        if not split.merges:
            return super().run(split, model, classes, session)
        frames = {name: frame for frame, name in enumerate(split.ids)}
        places = [place for name in split.inputs if (place := place_of(name, frames))]
        found = super().run(split.of_inputs(), model, classes, session)
        return found.then(lambda rows: self.complete(split, on_images(rows, places), session))

    def complete(self, split: Split[Any], predictions: Any, session: Session) -> Noted[Any]:
        if not isinstance(predictions, Unmerged):
            return Noted(predictions)
        with session.stopwatch.on_device("postprocessing"):
            rows = predictions.to(session.device)
            kept, cut = ~rows.on_tile, rows.on_tile.nonzero().squeeze(1)
            kept[cut] = survivors(rows.take(cut), split.truth.ids, self.options.merge_threshold, session)
            merged = Detections(rows.frame, rows.label, rows.score, rows.box).where(kept)
        return Noted(merged, details={"detections_on_tiles": len(cut)})

    def tiling(self, split: Any) -> Tiling | None:
        return None if split.is_tiled and self.options.tile == OrientedDetection.tile else super().tiling(split)
