"""KITTI object detection."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gpueval.datasets.kitti import layout, sensors
from gpueval.datasets.kitti.annos import LABEL_KEYS, from_annos, is_anno, require_order
from gpueval.datasets.kitti.text import Lines, read_objects, write_results
from gpueval.engine.session import Session
from gpueval.errors import DataError, OptionError, listing, require_choice
from gpueval.files import PathLike, write_file
from gpueval.structures.cameras import PROJECTIONS, Cameras, image_boxes
from gpueval.structures.evidence import Evidence
from gpueval.structures.kitti import KittiDetections, KittiLabels
from gpueval.structures.scores import Scores
from gpueval.suites.base import Suite
from gpueval.tasks.detection.running import DetectionRun
from gpueval.tasks.detection3d.adapters import outputs
from gpueval.tasks.detection3d.adapters.heads import AnchorHead
from gpueval.tasks.detection3d.adapters.inputs import Caller
from gpueval.tasks.detection3d.checks import lacks_image_box
from gpueval.tasks.detection3d.protocols.kitti.rules import USUAL_CATEGORIES
from gpueval.tasks.detection3d.protocols.kitti.scoring import KittiScorer
from gpueval.tasks.detection3d.running import SpatialRun
from gpueval.tasks.labels import Classes


class KittiSuite(Suite[KittiDetections]):
    convention = "devkit"

    def __init__(
        self,
        name: str,
        session: Session,
        root: PathLike | None,
        split: str | os.PathLike[str] | None,
        limit: int | None,
        categories: Sequence[str] = USUAL_CATEGORIES,
        projection: str | None = None,
        ground_truth: Any = None,
    ) -> None:
        super().__init__(session)
        self.protocol, self.projection, self.split = KittiScorer(categories), projection, str(split or "val")
        require_choice("projection", projection or "exact", PROJECTIONS)
        self.part = None if ground_truth is not None and root is None else layout.find_part(root, self.split)
        given = None if ground_truth is None else from_annos(ground_truth, "ground_truth", LABEL_KEYS)
        if self.part is not None:
            self.listed = layout.read_split(self.part, self.split)
        else:
            self.listed = [f"{frame:06}" for frame in range(len(ground_truth))]
        if given is not None and not 0 < len(given.counts) == len(self.listed):
            raise DataError(f"ground_truth has {len(given.counts)} frames. It needs one for each frame of the split.")
        self.ids = self.listed[:limit]
        self.frames = len(self.ids)

        if given is None and self.part is not None and not layout.is_test(self.split):
            given = read_objects(layout.frame_files(self.part / "label_2", self.ids, ".txt", "Check root and split."))
        self.labels: KittiLabels | None = None
        if given is not None:
            self.warnings += given.warnings(as_results=False)
            labels = given.as_labels()
            self.labels = labels.where(labels.frame < self.frames).to(session.device)
        self.details["categories"] = self.protocol.categories
        if self.frames < len(self.listed):
            self.not_comparable(f"Scored a subset, {self.frames:,} of {len(self.listed):,} frames")
        elif self.frames != layout.OFFICIAL_FRAMES.get(Path(self.split).stem):
            self.not_comparable(f"Scored a subset or another list of {self.frames:,} frames, where val has 3,769")

    def read(self, predictions: Any, classes: Classes | None) -> KittiDetections:
        if isinstance(predictions, str | os.PathLike):
            self._require_part("Scoring result files")
            return self._from_lines(
                read_objects(layout.result_files(Path(predictions).expanduser(), self.ids)), classes
            )
        if isinstance(predictions, Mapping):
            self._require_part("Scoring predictions by frame id")
            by_id = {layout.frame_id(key): value for key, value in predictions.items()}
            if missing := [name for name in self.ids if name not in by_id]:
                raise DataError(f"No predictions for {listing(missing, 5)}. A frame without any needs empty arrays.")
            predictions = [by_id[name] for name in self.ids]
        if not isinstance(predictions, list | tuple | np.ndarray):
            raise DataError(
                f"Cannot score a {type(predictions).__name__}. Pass a folder of result files, or a list with one "
                "annotation dict or model output for each frame."
            )
        if len(predictions) not in (self.frames, len(self.listed)):
            raise DataError(
                f"The predictions cover {len(predictions)} frames, but the split has {self.frames}. "
                "Give one entry for each frame, in the order of the split's list."
            )
        given = list(predictions[: self.frames])
        if self.part is not None:
            require_order(given, self.ids)
        if is_anno(given[0]):
            return self._from_lines(from_annos(given, "predictions", ()), classes)
        places = [f"Frame {name}" for name in self.ids]
        cameras = cache(self._cameras)
        rows = outputs.tabulate(given, range(self.frames), places, self.session.device, cameras, self.projection)
        return self._from_model(*outputs.relabel(rows, classes, self.ids))

    def run(
        self,
        model: Any,
        classes: Classes | None,
        inputs: Sequence[str] | None = None,
        voxelize: sensors.Voxelize | None = None,
        full_cloud: bool = False,
        head: str | Mapping[str, Any] | None = None,
        anchors: Any = None,
        **hooks: Any,
    ) -> KittiDetections:
        part, session = self._require_part("Running a model"), self.session
        preprocess, decode = hooks.get("preprocess"), hooks.get("decode")
        if inputs is None and ("processor" in hooks or preprocess == "ssd"):
            inputs = ["images"]
        caller = Caller(model, inputs, preprocess, voxelize is not None)
        # A plain function of images may be a monocular 3D detector, so it goes the other way, which serves both.
        only_2d = hooks or caller.is_2d or not (part / "calib").is_dir()
        if caller.fields == ["images"] and only_2d and not (caller.toolkit or head or voxelize or anchors is not None):
            run = DetectionRun(session, sensors.image_files(part, self.ids), self.ids, outputs.KNOWN_NAMES, classes)
            flat, labels = run.detect(model, **hooks)
            return self._from_model(KittiDetections.from_image(outputs.as_types(flat)), labels.dropped)

        if "processor" in hooks or not all(hook is None or callable(hook) for hook in (preprocess, decode, voxelize)):
            raise OptionError(
                "For a 3D detector, preprocess, decode and voxelize are functions, and no processor fits."
            )
        if anchors is not None and head is None:
            raise OptionError("anchors needs head=, which says whose decoding they follow.")
        decoder = None if head is None else AnchorHead(head, anchors, session.device, session.backend)
        frames = self._frames(caller.fields, voxelize, full_cloud)
        classes = caller.classes if classes is None else classes
        spatial = SpatialRun(session, frames, self.ids, caller, classes, decode, decoder, self.projection)
        return self._from_model(*spatial.detect())

    def score(self, predictions: KittiDetections) -> Scores:
        self.details["detections"] = len(predictions)
        if self.labels is None:
            self.comparable = False
            note = "KITTI publishes no labels for test, so nothing was scored. save= writes the files to submit."
            return Scores({self.protocol.headline("3d"): math.nan}, {}, [], [note])
        self.scores = self.protocol.score(predictions, self.labels, self.ids, self.session.backend)
        return self.scores

    def input_files(self) -> dict[str, list[Path]]:
        part = self._require_part("Running a model")
        kinds = {"calibrations": ("calib", "txt"), "images": ("image_2", "png")}
        kinds["point clouds"] = sensors.cloud_folder(part).name, "bin"
        return {kind: [part / folder / f"{name}.{end}" for name in self.ids] for kind, (folder, end) in kinds.items()}

    def evidence(self, predictions: KittiDetections) -> Evidence | None:
        if self.labels is None:
            return None
        root = None if self.part is None else str(self.part)
        return self.protocol.evidence(predictions, self.labels, self.scores, self.ids, root)

    def check_destination(self, folder: Path) -> None:
        layout.require_own_results(folder, self.split)

    def write(self, predictions: KittiDetections, folder: Path) -> None:
        write_file(folder / layout.SPLIT_NOTE, self.split)
        write_results(folder / "data", predictions, self.ids)

    def retire_files(self, predictions: KittiDetections, folder: Path) -> None:
        if old := layout.retire_results(folder / "data", self.listed[self.frames :]):
            self.warnings.append(f"An earlier run's files for the other frames now end in .old: {listing(old, 3)}.")

    def _require_part(self, task: str) -> Path:
        if self.part is None:
            raise OptionError(f"{task} needs the data set's folder. Pass root= beside ground_truth=.")
        return self.part

    def _frames(self, *wanted: Any) -> sensors.KittiFrames:
        frames = sensors.KittiFrames(self._require_part("Projecting 3D boxes"), self.ids, *wanted)
        if not frames.images:
            self.warnings.append(sensors.NO_IMAGES)
        return frames

    def _cameras(self) -> Cameras:
        return self._frames().cameras().to(self.session.device)

    def _from_model(self, detections: KittiDetections, dropped: list[str]) -> KittiDetections:
        self.details["dropped_classes"] = dropped
        if dropped:
            self.warnings.append(f"Dropped the model's classes that KITTI lacks: {listing(dropped, 100)}.")
        return self._with_image_boxes(detections)

    def _from_lines(self, lines: Lines, classes: Classes | None) -> KittiDetections:
        if classes is not None:
            raise OptionError("classes names a model's labels, but these results name their types. Try categories.")
        self.warnings += lines.warnings(as_results=True)
        return self._with_image_boxes(lines.as_detections().to(self.session.device))

    def _with_image_boxes(self, detections: KittiDetections) -> KittiDetections:
        # A few boxes may have been clipped to nothing, and the devkit ignores those.
        bare = lacks_image_box(detections)
        if self.part is None or not (self.part / "calib").is_dir() or bare.sum() <= len(bare) / 2:
            return detections
        rules = PROJECTIONS[self.projection or "exact"]
        box, unseen = image_boxes(detections.box_3d, self._cameras().take(detections.frame), rules)
        self.warnings.append("The 3D results have no 2D boxes, which KITTI would ignore, so they were projected.")
        return replace(detections, box=torch.where(bare[:, None], box, detections.box)).where(~(bare & unseen))
