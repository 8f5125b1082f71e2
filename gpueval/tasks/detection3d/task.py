"""3D detection: point clouds or images go in, and camera, lidar or image boxes come out."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gpueval.datasets.kitti import pickles, sensors
from gpueval.datasets.kitti.annos import is_anno
from gpueval.datasets.kitti.sensors import KittiFrames, cameras_of
from gpueval.datasets.kitti.split import KittiSplit
from gpueval.datasets.predictions import Batch
from gpueval.datasets.split import pair_frames
from gpueval.default_device import as_users
from gpueval.engine.finite import FiniteCheck
from gpueval.engine.session import Session
from gpueval.engine.work import Piece, share_work
from gpueval.errors import ModelError, OptionError
from gpueval.structures.cameras import PROJECTIONS, Cameras, Projection, image_boxes
from gpueval.structures.kitti import KittiDetections, KittiLabels
from gpueval.structures.scores import Noted
from gpueval.structures.tables import GroundTruth, Table
from gpueval.tasks.base import BatchTask
from gpueval.tasks.detection.adapters.base import describe
from gpueval.tasks.detection.options import MODEL_SETTINGS
from gpueval.tasks.detection.running import DetectionRun
from gpueval.tasks.detection3d.adapters import outputs
from gpueval.tasks.detection3d.adapters.heads import AnchorHead
from gpueval.tasks.detection3d.adapters.inputs import Detector3d, is_2d
from gpueval.tasks.detection3d.adapters.labels import as_types, dropped_types, form_of, known_names, relabel
from gpueval.tasks.detection3d.adapters.pipelines import PreparedFrames
from gpueval.tasks.detection3d.adapters.toolkits import ADAPTERS
from gpueval.tasks.detection3d.options import Detection3d
from gpueval.tasks.detection3d.protocols.kitti.protocol import KittiProtocol
from gpueval.tasks.detection3d.protocols.kitti.survey import lacks_image_box
from gpueval.tasks.detection3d.targets import assemble_batches, tabulate_batch
from gpueval.tasks.labels import Classes, refuse_classes

_Found = Noted[KittiDetections]


class Detection3dTask(BatchTask[Detection3d, KittiProtocol]):
    @property
    def _projection(self) -> Projection | None:
        return PROJECTIONS.get(self.options.projection or "")

    def read(self, split: KittiSplit, given: Any, classes: Classes | None, device: torch.device) -> _Found:
        def from_results(results: object) -> _Found:
            refuse_classes(classes, "results that name their types", "categories")
            return split.read(results)

        def convert(by_frame: dict[int, object]) -> _Found:
            if is_anno((dicts := list(by_frame.values()))[0]):
                return from_results(dicts)
            places, cameras = [f"Frame {name}" for name in split.truth.ids], cache(partial(_cameras, split, device))
            how = self._projection, split.types
            rows = outputs.tabulate(dicts, list(by_frame), places, device, lambda: cameras().value, *how)
            found = relabel(rows, classes, split.ids, split.types)
            return found.adding(*cameras().warnings) if cameras.cache_info().currsize else found

        if (
            isinstance(given, str | os.PathLike)
            and Path(given).suffix.lower() in pickles.SUFFIXES
            and not Path(given).expanduser().is_dir()
        ):
            given = pickles.read_pickle(Path(given).expanduser())
        found = from_results(given) if split.is_own_form(given) else pair_frames(split, given).then(convert)
        return found.adding(*split.pairing_warnings(given)).then(partial(self._with_image_boxes, split))

    def run(self, split: KittiSplit, model: Any, classes: Classes | None, session: Session) -> _Found:
        own, part, ids = self.options, split.folder("Running a model"), split.ids[: split.scored]
        for_2d = [name for name in ("processor", *MODEL_SETTINGS) if getattr(own, name) is not None]
        for_2d += ["exif"] * own.exif + [f"preprocess={own.preprocess!r}"] * isinstance(own.preprocess, str)
        kind = next((adapter for adapter in ADAPTERS if adapter.recognises(model)), None)
        if kind is None:
            raise ModelError(f"The model must be a module or a function, not a {type(model).__name__}.")
        takes_images = own.processor is not None or isinstance(own.preprocess, str)
        adapter = kind(model, replace(own, inputs=own.inputs or ["images"]) if takes_images else own)
        # A plain function of images may be a monocular 3D detector, so it goes the other way, which serves both.
        only_2d = for_2d or own.preprocess or own.decode or is_2d(model) or not (part / "calib").is_dir()
        if kind is Detector3d and adapter.fields == ["images"] and only_2d and not (own.head or own.voxelize):
            run = DetectionRun(session, own, sensors.image_files(part, ids), ids)
            flat = run.boxes(model, classes, known_names(split.types))
            notes = dropped_types(flat.details["dropped_classes"])
            return Noted(KittiDetections.from_image(as_types(flat.value, split.types)), notes, flat.details)
        if for_2d:
            raise OptionError(f"{for_2d[0]} is for 2D detectors. A 3D one takes functions as preprocess and decode.")
        found = _detect(session, own, split, adapter, classes)
        return found.adding(*adapter.warnings, adapter=adapter.name).then(partial(self._with_image_boxes, split))

    def tabulate(self, batch: Batch) -> tuple[Table, ...]:
        return tabulate_batch(batch, self._projection, self.protocol.types)

    def assemble(
        self, tables: Sequence[Any], ids: Sequence[object], classes: Classes | None
    ) -> tuple[GroundTruth[KittiLabels], _Found]:
        return assemble_batches(tables[0], tables[1], ids, classes, self.protocol.types)

    def _with_image_boxes(self, split: KittiSplit, detections: KittiDetections) -> _Found:
        # A few boxes may have been clipped to nothing, and the devkit ignores those.
        bare = lacks_image_box(detections)
        if split.part is None or not (split.part / "calib").is_dir() or bare.sum() <= len(bare) / 2:
            return Noted(detections)
        cameras, rules = _cameras(split, detections.device), self._projection or PROJECTIONS["exact"]
        box, unseen = image_boxes(detections.box_3d, cameras.value.take(detections.frame), rules)
        projected = replace(detections, box=torch.where(bare[:, None], box, detections.box)).where(~(bare & unseen))
        note = "The 3D results have no 2D boxes, which KITTI would ignore, so they were projected."
        return Noted(projected, [*cameras.warnings, note])


def _cameras(split: KittiSplit, device: torch.device) -> Noted[Cameras]:
    frames = KittiFrames(split.folder("Projecting 3D boxes"), split.ids[: split.scored])
    return Noted(cameras_of([frames[index] for index in range(len(frames))]).to(device), frames.warnings)


def _detect(
    session: Session, options: Detection3d, split: KittiSplit, adapter: Detector3d, classes: Classes | None
) -> Noted[KittiDetections]:
    """All ranks' detections in frame order."""
    part, ids = split.folder("Running a model"), split.ids[: split.scored]
    head = None if options.head is None else AnchorHead(options.head, options.anchors, session.device, session.backend)
    if (pipeline := adapter.pipeline(part, ids)) is None:
        source = KittiFrames(part, ids, adapter.fields, options.voxelize, options.full_cloud)
    else:
        source = KittiFrames(part, ids, pipeline.fields, full_cloud=options.full_cloud or pipeline.full_cloud)
    data = source if pipeline is None else PreparedFrames(source, ids, pipeline, options.decode is not None)
    timed, decode = session.stopwatch.on_device, as_users(options.decode)
    finite = FiniteCheck(ids.__getitem__)

    def tabulate(output: object, frames: list[int], cameras: Callable[[], Cameras]) -> outputs.ModelRows:
        if head is not None:
            position, columns, real = head.detect(output, len(frames))
            rows = outputs.finish(head.settings.like, position, columns, frames, cameras, adapter.projection)
            return replace(rows, kept=rows.kept & real)
        if isinstance(output, tuple) and len(output) == 2 and isinstance(output[0], list):
            output = output[0]  # OpenPCDet adds its recall counts
        if not isinstance(output, list | tuple) or len(output) != len(frames) or isinstance(output[0], Tensor | list):
            raise ModelError(
                f"Expected a list with one output for each of {len(frames)} frames, but got {describe(output)}. "
                "Pass head= for the raw outputs of an anchor head, or decode= to convert any other."
            )
        places = [f"Frame {ids[frame]}" for frame in frames]
        return outputs.tabulate(output, frames, places, session.device, cameras, adapter.projection, split.types)

    def named(rows: outputs.ModelRows) -> _Found:
        return relabel(rows, adapter.classes(form_of(rows)) if classes is None else classes, ids, split.types)

    def step(share: list[int], frames: list[int], items: list[Any]) -> Piece[outputs.ModelRows]:
        for item in items:
            if fault := item.pop("fault", None):
                session.warn("point cloud", fault)
        with timed("preprocessing"):
            batch = adapter.batch(items, [ids[frame] for frame in frames])
            if pipeline is None:
                arguments = (adapter.preprocess or adapter.arguments)(batch)
            else:
                arguments = pipeline.collate([item["prepared"] for item in items], session.device)
        with session.running_model():
            output = adapter.forward(arguments)
        with timed("postprocessing"):
            rows = tabulate(decode(output, batch) if decode else output, frames, cache(partial(cameras_of, items)))
            if frames[0] == share[0]:  # wrong labels should stop the run now, not after the last frame
                named(rows)
            finite.add(rows.frame, rows.broken() & rows.kept)
        return Piece(frames, rows, rows.kept)

    empty = outputs.no_rows(session.device)
    rows = share_work(session, [1] * len(ids), empty, lambda own: session.map_batches(data, own, partial(step, own)))
    return named(rows).adding(*source.warnings)
