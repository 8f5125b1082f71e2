"""The options of running a 2D detector."""

from typing import Any

from gpueval.options import FLAG, FRACTION, FUNCTION, Kind, Options, anything, count, imported, number, of_run

_PREPROCESS = Kind(
    "a function, 'ssd' or 'yolo'",
    lambda value: value if value in ("ssd", "yolo") or callable(value) else None,
    imported,
)
_SCORE = number("a number from 0 to below 1", lambda value: 0 <= value < 1)
_EXIF = "turn photographs as their EXIF orientation says"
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


class UprightDetection(Detection):
    """For data that is labelled as photographs are shown."""

    exif: bool = of_run(True, FLAG, _EXIF)
