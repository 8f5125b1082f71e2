"""torchvision's detectors, whose form the other adapters start from."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gpueval.datasets.images import Image
from gpueval.datasets.predictions import from_dicts
from gpueval.default_device import as_users
from gpueval.engine.models import CLASS_NAMES, input_dtype, module_of
from gpueval.errors import ModelError
from gpueval.structures.tables import Detections
from gpueval.tasks.detection.options import Detection, Hooks
from gpueval.tasks.labels import Classes

Size = tuple[int, int]  # height, width
Sample = tuple[Tensor, Size]


def keep_pixels(image: Image) -> Sample:
    """Frames cross to the device as uint8, a quarter of the bytes of floats."""
    return torch.from_numpy(image), (image.shape[0], image.shape[1])


def as_float_images(samples: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    # Dividing by a tensor is exact on CUDA too, where a Python number becomes a product with its inverse.
    scale = samples[0].new_full((), 255, dtype=torch.float32)
    return [(sample.permute(2, 0, 1).contiguous() / scale).to(dtype) for sample in samples]


class Detector:
    """torchvision's form: RGB float CHW tensors in 0..1 go in, and one {boxes, scores, labels} each comes out.

    Other families override the steps that differ.
    """

    name = "torchvision"
    needs_equal_shapes = False  # in one forward pass

    def __init__(self, model: Any, hooks: Hooks, backend: str = "auto") -> None:
        self.model, self.backend = model, backend
        self.custom_preprocess = as_users(hooks.preprocess if callable(hooks.preprocess) else None)
        self.custom_decode = as_users(hooks.decode)
        self.dtype = input_dtype(model)
        self.classes: Classes | None = getattr(module_of(model), CLASS_NAMES, None)
        # Runs in the loader's workers, so it must not hold the model.
        self.prepare: Callable[[Image], Sample] = keep_pixels

    @staticmethod
    def recognises(model: Any, options: Detection) -> bool:
        return any(
            base.__module__.startswith("torchvision.models.detection") for base in type(module_of(model)).__mro__
        )

    def preprocess(self, samples: list[Tensor]) -> object:
        images = as_float_images(samples, self.dtype)
        return images if self.custom_preprocess is None else self.custom_preprocess(images)

    def forward(self, inputs: Any) -> object:
        return self.model(**inputs) if isinstance(inputs, Mapping) else self.model(inputs)

    def decode(self, output: Any, sizes: list[Size]) -> Any:
        return output

    def tabulate(
        self, output: Any, sizes: list[Size], frames: Sequence[int], names: Sequence[object], device: torch.device
    ) -> tuple[Detections, Tensor | None]:
        """The batch's rows, with a mask of the real ones if some are padding."""
        return from_dicts(self.dicts(output, sizes), frames, names, device), None

    def dicts(self, output: Any, sizes: list[Size]) -> Sequence[object]:
        dicts = (self.custom_decode or self.decode)(output, sizes)
        if not isinstance(dicts, list | tuple) or len(dicts) != len(sizes):
            raise ModelError(
                f"Expected a list with one {{boxes, scores, labels}} for each of {len(sizes)} images, "
                f"but got {describe(dicts)}. Pass decode= to convert the model's output."
            )
        return dicts


def describe(output: Any) -> str:
    if isinstance(output, Tensor):
        return f"a tensor of shape {list(output.shape)}"
    return f"a {type(output).__name__}" + (f" of {len(output)}" if isinstance(output, list | tuple) else "")
