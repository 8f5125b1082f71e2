"""A split in DOTA's layout."""

import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpueval.datasets.dota import labels, results
from gpueval.datasets.options import DotaFormat
from gpueval.datasets.split import Split, judge_size, require_distinct
from gpueval.errors import DataError, counted, listing
from gpueval.options import Settings
from gpueval.structures.scores import Departure, Noted
from gpueval.structures.tables import Detections, GroundTruth, Objects


class DotaSplit(Split[Detections]):
    ids: list[str]
    truth: GroundTruth[Objects]
    shares_ids = True

    def __init__(self, options: DotaFormat, settings: Settings, version: str, categories: Sequence[str] | None) -> None:
        self.name, folder, label_folder = labels.find_split(settings.root, settings.split, version)
        images, files = labels.image_files(folder), labels.label_files(label_folder) if label_folder else {}
        # mmrotate's splitter writes an empty label file for each tile of the test split.
        is_hidden = (self.name.startswith("test") or folder.name.startswith("test")) and labels.are_empty(
            files.values()
        )
        self.labelled, self.has_own_classes = label_folder is not None and not is_hidden, categories is not None
        listed = require_distinct(list(files if self.labelled else images or files), folder / "images")
        tiles = [tile for name in listed if (tile := results.TILE.fullmatch(name))]
        self.is_tiled = len(tiles) == len(listed)
        # The server takes whole images, so tiles without labels are only what the model is shown of those.
        self.merges = self.is_tiled and not self.labelled
        self.ids = list(dict.fromkeys(tile[1] for tile in tiles)) if self.merges else listed
        self.scored = self.frames = len(scored := self.ids[: settings.limit])
        chosen = set(scored)
        self.inputs = [tile[0] for tile in tiles if tile[1] in chosen] if self.merges else scored
        self.images = [images.get(name) or folder / "images" / f"{name}.png" for name in self.inputs]
        names = list(categories or labels.CLASSES[version])
        objects, others = labels.read_objects(list(files.values())[: self.scored], names)
        self.truth = GroundTruth(objects.value, scored, names, {"files": list(map(str, self.images))})
        self.warnings = objects.warnings + self._left_out(others, label_folder)

        if label_folder:
            self.warnings += labels.judge_version(folder, label_folder, version)
        if self.is_tiled:
            self.warnings.append(Departure.because("The labels are those of tiles, which were scored without merging"))
        sizes = [size for name, size in labels.OFFICIAL_FRAMES[version].items() if name == self.name]
        standard = sorted(map(labels.class_key, names)) == sorted(labels.CLASSES[version])
        self.official = sizes if standard and (self.merges or not self.is_tiled) else None
        title = f"DOTA v{version} {self.name}"
        self.warnings += judge_size(self.scored, len(self.ids), self.official, title)

    def of_inputs(self) -> "DotaSplit":
        """With a frame for each image file."""
        own = copy.copy(self)
        own.ids, own.truth = self.inputs, replace(self.truth, ids=self.inputs)
        return own

    def _left_out(self, others: Counter[str], folder: Path | None) -> list[str]:
        if not others:
            return []
        counts = listing((f"{other} ({count})" for other, count in others.most_common()), 10)
        if not len(self.truth.rows) and all(map(labels.NUMBER.fullmatch, others)):
            raise DataError(
                f"{folder} has numbers in place of class names, such as {next(iter(others))}. A label is eight "
                f"coordinates in pixels and then a name. {labels.CLASS_FIRST}"
            )
        if not len(self.truth.rows) and not self.has_own_classes:
            raise DataError(f"{folder} has no DOTA classes, only {counts}. Pass categories= (--categories).")
        option = (
            "version=" if others.keys() <= set(labels.CLASSES["2.0"]) and not self.has_own_classes else "categories="
        )
        return [f"Objects outside the categories were left out: {counts}. {option} adds them."]

    def read(self, given: Any) -> Noted[Detections]:
        files, unread = results.find_files(Path(given).expanduser(), self.truth.categories)
        found = results.read_results(files, self.ids).before(self.scored, len(self.ids))
        note = f"Did not read {listing(unread, 5)}, of no class of this version. Check version=."
        return Noted(found, [note] * bool(unread and not self.has_own_classes))

    def write(self, folder: Path, predictions: Detections) -> list[str]:
        results.write_results(folder, predictions, self.ids, self.truth.categories, zipped=not self.labelled)
        if self.labelled or not self.official or self.scored >= self.official[0]:
            return []
        covered = counted(self.scored, "images")
        return [f"{results.SUBMISSION} covers {covered}, and the server needs all {self.official[0]:,}."]

    def result_files(self, folder: Path) -> list[Path]:
        return [folder / name for name in (*map(results.file_name, self.truth.categories), results.SUBMISSION)]

    def input_files(self) -> dict[str, list[Path]]:
        return {"images": self.images}
