"""3D detection: point clouds or images go in, and camera, lidar or image boxes come out."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch

from gpueval.datasets.batches import Batch
from gpueval.datasets.kitti import sensors
from gpueval.datasets.kitti.annos import is_anno
from gpueval.datasets.kitti.split import KittiSplit
from gpueval.datasets.split import pair_frames
from gpueval.default_device import as_users
from gpueval.engine.session import Session
from gpueval.errors import ModelError, OptionError
from gpueval.structures.cameras import PROJECTIONS, Cameras, image_boxes
from gpueval.structures.kitti import KittiDetections, KittiLabels
from gpueval.structures.notes import Noted
from gpueval.structures.tables import GroundTruth, Table
from gpueval.tasks.base import BatchTask
from gpueval.tasks.detection.running import DetectionRun
from gpueval.tasks.detection3d.adapters import outputs
from gpueval.tasks.detection3d.adapters.heads import AnchorHead
from gpueval.tasks.detection3d.adapters.inputs import Detector3d, is_2d
from gpueval.tasks.detection3d.adapters.toolkits import ADAPTERS
from gpueval.tasks.detection3d.checks import lacks_image_box
from gpueval.tasks.detection3d.options import Detection3d
from gpueval.tasks.detection3d.protocols.kitti.protocol import KittiProtocol
from gpueval.tasks.detection3d.running import Detection3dRun
from gpueval.tasks.detection3d.targets import assemble_batches, tabulate_batch
from gpueval.tasks.labels import Classes, refuse_classes

_Found = Noted[KittiDetections]


class Detection3dTask(BatchTask[Detection3d, KittiProtocol]):
    def read(self, split: KittiSplit, given: Any, classes: Classes | None, device: torch.device) -> _Found:
        def from_results(results: object) -> _Found:
            refuse_classes(classes, "results that name their types", "categories")
            return split.read(results)

        def convert(by_frame: dict[int, object]) -> _Found:
            if is_anno((dicts := list(by_frame.values()))[0]):
                return from_results(dicts)
            places, cameras = [f"Frame {name}" for name in split.truth.ids], cache(partial(_cameras, split, device))
            rows = outputs.tabulate(
                dicts, list(by_frame), places, device, lambda: cameras().value, self.options.projection
            )
            found = outputs.relabel(rows, classes, split.ids)
            return found.adding(*cameras().warnings) if cameras.cache_info().currsize else found

        found = from_results(given) if split.is_own_form(given) else pair_frames(split, given).then(convert)
        return found.then(partial(self._with_image_boxes, split))

    def run(self, split: KittiSplit, model: Any, classes: Classes | None, session: Session) -> _Found:
        own, part, ids = self.options, split.folder("Running a model"), split.ids[: split.scored]
        for_2d = own.processor is not None or own.preprocess == "ssd"
        kind = next((adapter for adapter in ADAPTERS if adapter.recognises(model)), None)
        if kind is None:
            raise ModelError(f"The model must be a module or a function, not a {type(model).__name__}.")
        adapter = kind(model, replace(own, inputs=own.inputs or ["images"]) if for_2d else own)
        # A plain function of images may be a monocular 3D detector, so it goes the other way, which serves both.
        only_2d = for_2d or own.preprocess or own.decode or is_2d(model) or not (part / "calib").is_dir()
        if kind is Detector3d and adapter.fields == ["images"] and only_2d and not (own.head or own.voxelize):
            flat = DetectionRun(session, own, sensors.image_files(part, ids), ids).boxes(
                model, classes, outputs.KNOWN_NAMES
            )
            found = outputs.noting_dropped(
                KittiDetections.from_image(outputs.as_types(flat.value)), flat.details["dropped_classes"]
            )
            return found.adding(adapter=flat.details["adapter"])
        if for_2d:
            raise OptionError(
                "For a 3D detector, preprocess, decode and voxelize are functions, and no processor fits."
            )
        head = None if own.head is None else AnchorHead(own.head, own.anchors, session.device, session.backend)
        frames = sensors.KittiFrames(part, ids, adapter.fields, own.voxelize, own.full_cloud)
        classes = adapter.classes if classes is None else classes
        found = Detection3dRun(
            session, frames, ids, adapter, classes, as_users(own.decode), head, own.projection
        ).detect()
        return found.adding(*frames.warnings, adapter=adapter.name).then(partial(self._with_image_boxes, split))

    def tabulate(self, batch: Batch) -> tuple[Table, ...]:
        return tabulate_batch(batch, self.options.projection)

    def assemble(
        self, tables: Sequence[Any], ids: Sequence[object], classes: Classes | None
    ) -> tuple[GroundTruth[KittiLabels], _Found]:
        return assemble_batches(tables[0], tables[1], ids, classes)

    def _with_image_boxes(self, split: KittiSplit, detections: KittiDetections) -> _Found:
        # A few boxes may have been clipped to nothing, and the devkit ignores those.
        bare = lacks_image_box(detections)
        if split.part is None or not (split.part / "calib").is_dir() or bare.sum() <= len(bare) / 2:
            return Noted(detections)
        cameras, rules = _cameras(split, detections.device), PROJECTIONS[self.options.projection or "exact"]
        box, unseen = image_boxes(detections.box_3d, cameras.value.take(detections.frame), rules)
        projected = replace(detections, box=torch.where(bare[:, None], box, detections.box)).where(~(bare & unseen))
        note = "The 3D results have no 2D boxes, which KITTI would ignore, so they were projected."
        return Noted(projected, [*cameras.warnings, note])


def _cameras(split: KittiSplit, device: torch.device) -> Noted[Cameras]:
    frames = sensors.KittiFrames(split.folder("Projecting 3D boxes"), split.ids[: split.scored])
    return Noted(frames.cameras().to(device), frames.warnings)
