"""What each toolkit's top-down pose models take and return."""

from gpueval.errors import ModelError, OptionError
from gpueval.tasks.pose.adapters.base import PoseAdapter
from gpueval.tasks.pose.adapters.mmpose import MmposeTopDown
from gpueval.tasks.pose.adapters.top_down import TopDown
from gpueval.tasks.pose.adapters.vitpose import VitPose
from gpueval.tasks.pose.options import NEEDS_BOXES, PoseModel

ADAPTERS: list[type[PoseAdapter]] = [MmposeTopDown, VitPose, TopDown]


def find_adapter(model: object, options: PoseModel) -> type[PoseAdapter]:
    """The first that recognises the model."""
    if not callable(model):
        raise ModelError(f"The model must be a module or a function, not a {type(model).__name__}.")
    adapter = next(adapter for adapter in ADAPTERS if adapter.recognises(model, options))
    if options.processor is not None and adapter is not VitPose:
        raise OptionError("With boxes, processor is ViTPose's, in place of preprocess, decode and heatmap_decoding.")
    return adapter


def refuse_top_down(model: object, options: PoseModel) -> None:
    """For a run without boxes."""
    if any(adapter.recognises(model, options) for adapter in ADAPTERS if adapter is not TopDown):
        raise OptionError(NEEDS_BOXES)
