"""What each toolkit's 2D detectors take and return."""

from gpueval.errors import ModelError
from gpueval.tasks.detection.adapters.base import Detector
from gpueval.tasks.detection.adapters.huggingface import HuggingFaceDetector
from gpueval.tasks.detection.adapters.ssd import FunctionDetector, SsdDetector
from gpueval.tasks.detection.options import Detection

ADAPTERS: list[type[Detector]] = [HuggingFaceDetector, SsdDetector, Detector, FunctionDetector]


def find_adapter(model: object, options: Detection, backend: str) -> Detector:
    """The first that recognises the model."""
    for adapter in ADAPTERS:
        if callable(model) and adapter.recognises(model, options):
            return adapter(model, options, backend)
    raise ModelError(
        f"The model must be a module or a function, not a {type(model).__name__}. "
        "load_model(name, checkpoint) builds one from weights."
    )
