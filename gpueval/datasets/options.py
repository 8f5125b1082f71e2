"""The file formats, with their options."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from gpueval.files import PathLike
from gpueval.options import FLAG, FRACTION, NAMES, PATH, Kind, Options, anything, of_run, option, split_names

_SEQUENCES = "the sequences to score, separated by commas"
_NUMBERINGS = {"0": 0, "1": 1, "coco": "coco"}
_NUMBERING = Kind("0, 1 or 'coco'", lambda value: _NUMBERINGS.get(str(value).lower()))


class VocFormat(Options):
    code = "gpueval.datasets.voc.split:VocSplit"

    year: str
    download: bool = option(False, FLAG, "fetch the data set if it is missing", recorded=False)


class CocoFormat(Options):
    code = "gpueval.datasets.coco.split:CocoSplit"

    images: PathLike | None = of_run(None, PATH, "the images' folder, if not beside the annotations")


class LvisFormat(CocoFormat):
    code = "gpueval.datasets.lvis:LvisSplit"


class YoloFormat(Options):
    code = "gpueval.datasets.yolo.split:YoloSplit"

    category_ids: int | str | None = option(None, _NUMBERING, "how predictions.json numbers the classes: 0, 1 or coco")
    exif: bool = of_run(True, FLAG, "")  # the task's option, which decides the images' sizes too


class DotaFormat(Options):
    code = "gpueval.datasets.dota.split:DotaSplit"

    merge_threshold: float = option(0.1, FRACTION, "")  # the task's option, which an Evaluator has no use for


class CustomFormat(Options):
    """A plug-in's files, which its `read` turns into one dict for each image."""

    code = "gpueval.datasets.custom:open_custom"

    read: Callable[[Path, str], Iterable[Mapping[str, Any]]]


class KittiFormat(Options):
    code = "gpueval.datasets.kitti.split:KittiSplit"

    ground_truth: Any = option(None, anything(None), "labels in memory, in place of root", recorded=False)


class PoseTrackFormat(Options):
    code = "gpueval.datasets.posetrack.split:PoseTrackSplit"

    year: str
    sequences: list[str] | None = option(None, NAMES, _SEQUENCES)
    joints: str | list[str] | None = option(
        None, anything(split_names), "the predicted joints' order: coco, posetrack17, posetrack18, or their names"
    )


class VideoFormat(Options):
    edition: str
    sequences: list[str] | None = option(None, NAMES, _SEQUENCES)


class OtbFormat(VideoFormat):
    code = "gpueval.datasets.tracking.split:OtbSplit"


class VotFormat(VideoFormat):
    code = "gpueval.datasets.tracking.split:VotSplit"


class OnePassFormat(VideoFormat):
    code = "gpueval.datasets.tracking.one_pass:OnePassSplit"


class NfsFormat(VideoFormat):
    code = "gpueval.datasets.tracking.one_pass:NfsSplit"

    fps: int = option(30, Kind("30 or 240", lambda value: {"30": 30, "240": 240}.get(str(value))), "the frame rate")


class Got10kFormat(VideoFormat):
    code = "gpueval.datasets.tracking.servers:Got10kSplit"


class TrackingNetFormat(VideoFormat):
    code = "gpueval.datasets.tracking.servers:TrackingNetSplit"


class LongTermFormat(VideoFormat):
    code = "gpueval.datasets.tracking.later_vot:LongTermSplit"


class AnchorFormat(VideoFormat):
    code = "gpueval.datasets.tracking.later_vot:AnchorSplit"
