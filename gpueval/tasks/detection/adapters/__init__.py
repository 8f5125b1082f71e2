"""What each toolkit's 2D detectors take and return."""

from gpueval.engine.exported import Exported
from gpueval.errors import ModelError
from gpueval.tasks.detection.adapters.base import Detector, Wanted
from gpueval.tasks.detection.adapters.functions import ExportedTorchvision, FunctionDetector, by_output
from gpueval.tasks.detection.adapters.huggingface import HuggingFaceDetector, HuggingFaceSegmenter
from gpueval.tasks.detection.adapters.open_vocabulary import OpenVocabularyDetector
from gpueval.tasks.detection.adapters.ssd import SsdDetector
from gpueval.tasks.detection.adapters.ultralytics import UltralyticsDetector
from gpueval.tasks.detection.adapters.yolo import YoloDetector
from gpueval.tasks.detection.options import Detection

ADAPTERS: list[type[Detector]] = [
    YoloDetector,
    UltralyticsDetector,
    OpenVocabularyDetector,
    HuggingFaceSegmenter,
    HuggingFaceDetector,
    SsdDetector,
    Detector,
    ExportedTorchvision,
    FunctionDetector,
]


def find_adapter(model: object, options: Detection, backend: str, wanted: Wanted | None = None) -> Detector:
    """The first that recognises the model."""
    if not callable(model):
        raise ModelError(
            f"The model must be a module or a function, not a {type(model).__name__}. "
            "load_model(name, checkpoint) builds one from weights."
        )
    if type(model).__module__.startswith("transformers.pipelines"):
        raise ModelError("A pipeline drops weak detections. Pass its model, with processor=pipeline.image_processor.")
    kind, wanted = next(adapter for adapter in ADAPTERS if adapter.recognises(model, options)), wanted or Wanted()
    if kind is FunctionDetector and isinstance(model, Exported) and options.preprocess is None:
        adapter = by_output(model, options, backend, wanted, None)
    else:
        adapter = kind(model, options, backend, wanted)
    adapter.refuse_settings()
    return adapter
