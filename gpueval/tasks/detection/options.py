"""The options of running a 2D detector."""

from dataclasses import replace
from typing import Any

from gpueval.errors import OptionError
from gpueval.options import FLAG, FRACTION, FUNCTION, Kind, Options, anything, count, imported, number, of_run, option


def _tile_side(value: int) -> object:
    return count(0).clean(value) if value == 0 or 32 <= value <= 1 << 15 else None


_PREPROCESS = Kind(
    "a function, 'ssd' or 'yolo'",
    lambda value: value if value in ("ssd", "yolo") or callable(value) else None,
    imported,
)
_SCORE = number("a number from 0 to below 1", lambda value: 0 <= value < 1)
_EXIF = "turn photographs as their EXIF orientation says"
_SIDE = replace(count(0), wanted="0, or a whole number from 32 to 32768", clean=_tile_side)
_TILE = "run the model on square tiles of this side; 0 for whole images"
_MERGE = "across tiles, drop a box whose IoU with a better one is above this"
# In place of the model's own or its family's. An adapter lists those that it can apply.
MODEL_SETTINGS = ("image_size", "score_threshold", "nms_threshold", "max_per_image")


class Hooks(Options):
    """The user's own steps around a model."""

    preprocess: Any = of_run(None, _PREPROCESS, "package.module:function that makes the model's input")
    decode: Any = of_run(None, FUNCTION, "package.module:function that converts the model's output")


class Detection(Hooks):
    code = "gpueval.tasks.detection.task:DetectionTask"

    processor: Any = of_run(None, anything(), "a Hugging Face image processor, or its name or folder")
    image_size: int | None = of_run(None, count(32), "the side of an SSD's or a YOLO's input")
    score_threshold: float | None = of_run(None, _SCORE, "keep the detections that score more")
    nms_threshold: float | None = of_run(None, FRACTION, "drop a box whose IoU with a better one is above this")
    max_per_image: int | None = of_run(None, count(1), "the most detections that the model gives for an image")
    exif: bool = of_run(False, FLAG, _EXIF)


class BoxDetection(Detection):
    """Boxes alone, which can be merged across tiles."""

    tile: int | None = of_run(None, _SIDE, _TILE)
    tile_overlap: int | None = of_run(None, count(0), "the pixels that tiles share; default: 200 for each 1024")
    merge_threshold: float = of_run(0.5, FRACTION, _MERGE)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tile_overlap is not None and self.tile_overlap >= (self.tile or 0):
            raise OptionError(f"tile_overlap is {self.tile_overlap}, which needs a larger tile= (--tile).")


class OrientedDetection(BoxDetection):
    code = "gpueval.tasks.detection.oriented:OrientedTask"

    tile: int | None = of_run(1024, _SIDE, _TILE)
    merge_threshold: float = option(0.1, FRACTION, _MERGE)


class UprightDetection(BoxDetection):
    """For data that is labelled as photographs are shown."""

    exif: bool = of_run(True, FLAG, _EXIF)
