"""A split of KITTI's object data, or its labels in memory."""

import os
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

from gpueval.datasets.kitti import layout, sensors, text
from gpueval.datasets.kitti.annos import ID_KEYS, LABEL_KEYS, from_annos, pairing_warnings, stated_ids
from gpueval.datasets.options import KittiFormat
from gpueval.datasets.split import Split, judge_size
from gpueval.errors import DataError, OptionError
from gpueval.files import write_file
from gpueval.options import Settings
from gpueval.structures.kitti import TYPES, KittiDetections, KittiLabels
from gpueval.structures.scores import Noted
from gpueval.structures.tables import GroundTruth


class KittiSplit(Split[KittiDetections]):
    ids: list[str]
    truth: GroundTruth[KittiLabels]
    unit, id_keys, shares_ids = "frames", ID_KEYS, True

    def __init__(self, options: KittiFormat, settings: Settings, types: Sequence[str] = TYPES) -> None:
        self.types = types
        self.name, given = str(settings.split or "val"), options.ground_truth
        self.named = given is None or settings.root is not None
        self.part = layout.find_part(settings.root, self.name) if self.named else None
        lines = None if given is None else from_annos(given, "ground_truth", LABEL_KEYS)
        numbers = map(layout.frame_id, range(len(lines.counts) if lines else 0))
        self.ids = layout.read_split(self.part, self.name) if self.part else list(numbers)
        if lines is not None and not 0 < len(lines.counts) == len(self.ids):
            raise DataError(f"ground_truth has {len(lines.counts)} frames. It needs one for each frame of the split.")
        self.stated = [] if self.named else stated_ids(given)
        if any(name not in (None, place) for name, place in zip(self.stated, self.ids, strict=False)):
            self.id_keys = ()  # the predictions' ids are then no positions either
        self.scored = self.frames = len(scored := self.ids[: settings.limit])
        self.labelled = lines is not None or not layout.is_test(self.name)
        if lines is None:
            folder, needed = self.folder("Reading labels") / "label_2", scored * self.labelled
            lines = text.read_objects(layout.frame_files(folder, needed, ".txt", "Check root and split."))
        labels, root = lines.as_labels(types).before(self.scored, len(self.ids)), self.part and str(self.part)
        self.truth = GroundTruth(labels, scored, facts={"root": root})
        stem = Path(self.name).stem if Path(self.name).stem in layout.OFFICIAL_FRAMES else None
        official = [layout.OFFICIAL_FRAMES[stem]] if stem else []
        self.warnings = lines.warnings(as_results=False, types=types)
        self.warnings += judge_size(self.scored, len(self.ids), official, self.name)

    def key(self, name: Hashable) -> Hashable:
        return layout.frame_id(name)

    def pairing_warnings(self, predictions: object) -> list[str]:
        by_position = not self.id_keys and isinstance(predictions, list | tuple)
        return pairing_warnings(self.stated, stated_ids(predictions), "ground_truth") if by_position else []

    def folder(self, purpose: str) -> Path:
        if self.part is None:
            raise OptionError(f"{purpose} needs the data set's folder. Pass root= beside ground_truth=.")
        return self.part

    def read(self, given: Any) -> Noted[KittiDetections]:
        if isinstance(given, str | os.PathLike):
            self.folder("Scoring result files")
            lines = text.read_objects(
                layout.result_files(Path(given).expanduser(), self.ids[: self.scored]), as_results=True
            )
        else:
            lines = from_annos(given, "predictions", ())
        return Noted(lines.as_detections(self.types), lines.warnings(as_results=True, types=self.types))

    def write(self, folder: Path, predictions: KittiDetections) -> list[str]:
        write_file(folder / layout.SPLIT_NOTE, self.name)
        text.write_results(folder / "data", predictions, self.ids[: self.scored], self.types)
        return []

    def result_files(self, folder: Path) -> list[Path]:
        return [folder / "data" / f"{name}.txt" for name in self.ids]

    def input_files(self) -> dict[str, list[Path]]:
        part, ids = self.folder("Running a model"), self.ids[: self.scored]
        kinds = {"calibrations": ("calib", "txt"), "images": ("image_2", "png")}
        kinds["point clouds"] = sensors.cloud_folder(part).name, "bin"
        return {kind: [part / folder / f"{name}.{end}" for name in ids] for kind, (folder, end) in kinds.items()}
