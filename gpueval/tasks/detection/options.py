"""The options of running a 2D detector."""

from typing import Any

from gpueval.options import FUNCTION, Kind, Options, anything, imported, of_run

_PREPROCESS = Kind("a function or 'ssd'", lambda value: value if value == "ssd" or callable(value) else None, imported)


class Hooks(Options):
    """The user's own steps around a model."""

    preprocess: Any = of_run(None, _PREPROCESS, "package.module:function that makes the model's input")
    decode: Any = of_run(None, FUNCTION, "package.module:function that converts the model's output")


class Detection(Hooks):
    code = "gpueval.tasks.detection.task:DetectionTask"

    processor: Any = of_run(None, anything(None), "a Hugging Face image processor")
