"""A split in COCO's format."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from gpueval.datasets.coco import annotations, results
from gpueval.datasets.coco.records import show
from gpueval.datasets.coco.results import unknown_categories
from gpueval.datasets.options import CocoFormat
from gpueval.datasets.predictions import require_finite
from gpueval.datasets.split import Split, data_folders, judge_size
from gpueval.files import PathLike
from gpueval.options import Settings
from gpueval.structures.coco import KEYPOINTS, MASKS, CocoResults, CocoTruth
from gpueval.structures.scores import Departure, Noted

_OFFICIAL_FRAMES = {"val2017": 5000, "val2014": 40504, "train2017": 118287, "train2014": 82783}
OFFICIAL_IDS = sorted(set(range(1, 91)) - {12, 26, 29, 30, 45, 66, 68, 69, 71, 83})
_LVIS = (
    "These are LVIS's annotations, whose images have neg_category_ids, and COCO's rules count detections of classes "
    "that nobody looked for as false. For LVIS's federated AP the benchmark is {}."
)


class CocoSplit(Split[CocoResults]):
    truth: CocoTruth

    def __init__(self, options: CocoFormat, settings: Settings, kind: str, joints: int) -> None:
        source: Path | Mapping[str, Any] | None = annotations.in_memory(settings.root)
        path, self.name, self.kind, self.joints = None, settings.split or "annotations", kind, joints
        if source is None:
            path, self.name = self.find_annotations(settings.root, settings.split)
            source = path
        self.folders = self.image_folders(path, options.images)
        read = self.read_truth(source)
        self.index = index = read.index
        self.ids, self.labelled = index.image_ids, read.labelled
        self.scored = self.frames = len(files := index.file_names[: settings.limit])
        facts: dict[str, object] = {"files": files, "folders": list(map(str, self.folders))}
        names, objects = distinct_names(index.names, index.category_ids), read.objects.before(len(files), len(self.ids))
        ids = self.ids[: self.scored]
        self.truth = CocoTruth(
            objects,
            ids,
            names,
            facts,
            index.category_ids,
            read.masks,
            index.size,
            size_of=lambda frame: index.images[frame].size(),
        )

        official, notes = self.judge()
        self.warnings = read.warnings + notes
        if official and read.areas_guessed:
            self.warnings.append(Departure.because("Some annotations have no area, which decides their size range"))

    read_ahead = staticmethod(results.read_ahead)

    def find_annotations(self, root: PathLike | None, split: str | None) -> tuple[Path, str]:
        return annotations.find_annotations(root, split, self.kind)

    def image_folders(self, annotation_file: Path | None, given: PathLike | None) -> list[Path]:
        return data_folders(given) if given else annotations.image_folders(annotation_file, self.name)

    def read_truth(self, source: Path | Mapping[str, Any]) -> annotations.Truth:
        return annotations.read_truth(source, self.kind, self.joints)

    def judge(self) -> tuple[bool, list[str]]:
        """Whether the categories are the benchmark's own, and where the split departs from the official ones."""
        official = self.index.category_ids == OFFICIAL_IDS or (
            self.kind == KEYPOINTS and self.index.names == ["person"]
        )
        usual = self.name if self.name in _OFFICIAL_FRAMES else annotations.USUAL_SPLIT
        sizes = [self.scored if self.scored in _OFFICIAL_FRAMES.values() else _OFFICIAL_FRAMES[usual]]
        notes = judge_size(self.scored, len(self.ids), sizes if official else None, usual)
        if self.index.images[0].neg_category_ids is not None:
            notes.insert(0, Departure(_LVIS.format("lvis-segm" if self.kind == MASKS else "lvis")))
        return official, notes

    def is_own_form(self, given: object) -> bool:
        if isinstance(given, Mapping):
            return not given or not all(isinstance(one, Mapping) for one in given.values())
        first = given[0] if isinstance(given, list | tuple) and given else None
        return not (isinstance(first, Mapping) and "scores" in first)

    def read(self, given: Any) -> Noted[CocoResults]:
        found = (reader := results.ResultReader(self.index, self.kind, self.joints)).read(given)
        found = replace(found, rows=found.rows.before(self.scored, len(self.ids)))
        require_finite(found.rows, self.ids, f"{reader.source}: ")
        return Noted(found, reader.warnings + unknown_categories(found, len(self.index.names)))

    def write(self, folder: Path, predictions: CocoResults) -> list[str]:
        results.write_results(folder, predictions, self.index, self.kind)
        return []

    def result_files(self, folder: Path) -> list[Path]:
        return [folder / results.file_name(self.kind)]

    def input_files(self) -> dict[str, list[Path]]:
        return {"images": annotations.image_paths(self.index, self.scored, self.folders)}

    def file_names(self) -> Sequence[str | None]:
        return self.index.file_names


def distinct_names(names: Sequence[str], ids: Sequence[object]) -> list[str]:
    """Each class needs metrics of its own, so a name that several share is followed by the id."""
    uses = Counter(names)
    return [name if uses[name] == 1 else f"{name} ({show(own)})" for name, own in zip(names, ids, strict=True)]
