"""torchvision's detectors, whose form the other adapters start from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gpueval.datasets.images import Image
from gpueval.datasets.predictions import from_dicts, send
from gpueval.default_device import as_users
from gpueval.engine.exported import Exported
from gpueval.engine.models import CLASS_NAMES, comes_from, input_dtype, module_of
from gpueval.errors import ModelError, OptionError, listing
from gpueval.structures.tables import Detections
from gpueval.tasks.detection.options import MODEL_SETTINGS, Detection, Hooks
from gpueval.tasks.labels import Classes

Size = tuple[int, int]  # height, width
Sample = tuple[Any, Size]  # what the model's input is made from, and the image's size

OWN_STEPS = (
    "Pass decode=lambda output, sizes: ..., which makes one {boxes, scores, labels} in pixels for each (height, "
    "width). Unless the model takes a list of RGB float CHW tensors in 0..1, also pass preprocess=lambda images: ..., "
    "which makes its input from that list."
)


@dataclass(frozen=True)
class Wanted:
    """What the benchmark asks of a model."""

    categories: Sequence[str] = ()
    classes: Mapping[int, str] | None = None  # the user's names for the labels
    outputs: frozenset[str] = frozenset({"boxes"})  # of boxes, masks and keypoints
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    clipped: bool = True  # a YOLO's boxes, to the image


def keep_pixels(image: Image) -> Sample:
    """Frames cross to the device as uint8, a quarter of the bytes of floats."""
    return torch.from_numpy(image), (image.shape[0], image.shape[1])


def as_float_images(samples: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    # Dividing by a tensor is exact on CUDA too, where a Python number becomes a product with its inverse.
    scale = samples[0].new_full((), 255, dtype=torch.float32)
    return [(sample.permute(2, 0, 1).contiguous() / scale).to(dtype) for sample in samples]


def by_shape(images: Sequence[Tensor]) -> list[list[int]]:
    """The positions of the images that can share a stack."""
    groups: dict[torch.Size, list[int]] = {}
    for index, image in enumerate(images):
        groups.setdefault(image.shape, []).append(index)
    return list(groups.values())


def own_size(model: object, settings: Mapping[str, Any]) -> Size | None:
    """Of a network's input: the option's, the one that it was exported for, or its `size` attribute."""
    size = settings.get("image_size")
    if size is None and isinstance(model, Exported):
        fixed = model.shape is not None and len(model.shape) == 4 and None not in model.shape[2:]
        size = model.shape[2:] if model.shape and fixed else model.metadata.get("imgsz")
    size = getattr(module_of(model), "size", None) if size is None else size
    return (size, size) if isinstance(size, int) else (size[0], size[1]) if isinstance(size, tuple | list) else None


class Detector:
    """torchvision's form: RGB float CHW tensors in 0..1 go in, and one {boxes, scores, labels} each comes out.

    Other families override the steps that differ.
    """

    name = "torchvision"
    needs_equal_shapes = False  # in one forward pass
    cpu_batch_size: int | None = None  # by default, where the output does not depend on it
    defaults: Mapping[str, Any] = {}  # of the `MODEL_SETTINGS` that it applies

    def __init__(self, model: Any, hooks: Hooks, backend: str = "auto", wanted: Wanted | None = None) -> None:
        self.model, self.backend, self.wanted = model, backend, wanted or Wanted()
        self.given = {name: value for name in MODEL_SETTINGS if (value := getattr(hooks, name, None)) is not None}
        self.settings = {**self.defaults, **self.given}
        self.custom_preprocess = as_users(hooks.preprocess if callable(hooks.preprocess) else None)
        self.custom_decode = as_users(hooks.decode)
        self.dtype = input_dtype(model)
        self.warnings: list[str] = []
        self.classes: Classes | None = getattr(module_of(model), CLASS_NAMES, None)
        # Runs in the loader's workers, so it must not hold the model.
        self.prepare: Callable[[Image], Sample] = keep_pixels

    @staticmethod
    def recognises(model: Any, options: Detection) -> bool:
        return comes_from(model, "torchvision.models.detection")

    def details(self) -> dict[str, Any]:
        """The settings that it ran with, for the result."""
        return self.settings

    def refuse_settings(self, names: Sequence[str] = ()) -> None:
        """Those that this adapter cannot apply, and `names`."""
        if idle := [name for name in self.given if name not in self.defaults or name in names]:
            raise OptionError(f"{listing(idle)} would have no effect on this {self.name} model. Set it in the model.")

    def preprocess(self, samples: list[Tensor]) -> object:
        images = as_float_images(samples, self.dtype)
        return images if self.custom_preprocess is None else self.custom_preprocess(images)

    def forward(self, inputs: Any) -> object:
        return self.model(**inputs) if isinstance(inputs, Mapping) else self.model(inputs)

    def decode(self, output: Any, sizes: list[Size]) -> Any:
        has_losses = isinstance(output, tuple) and [type(part) for part in output] == [dict, list]  # once scripted
        return output[1] if has_losses else output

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
                f"but got {describe(dicts)}. {OWN_STEPS}"
            )
        return dicts


def refuse_nan(*outputs: Tensor) -> None:
    """Before a toolkit's threshold drops it without a word. That step reads from the device anyway."""
    if any(own.isnan().any() for own in outputs):
        raise ModelError("The model's output holds NaN. Check the weights, and try without autocast or half precision.")


def padded_rows(frames: Sequence[int], label: Tensor, score: Tensor, box: Tensor) -> Detections:
    """From boxes [images, ..., 4], and labels and scores that broadcast to them."""
    frame = send(torch.tensor(frames, device="cpu"), box.device).view(-1, *[1] * (box.ndim - 2))
    frame, label, score = (part.flatten() for part in torch.broadcast_tensors(frame, label, score))
    return Detections(frame, label, score.double(), box.reshape(-1, 4).double())


def describe(output: Any, depth: int = 2) -> str:
    if isinstance(output, Tensor):
        return f"a tensor of shape {list(output.shape)}"
    kind = f"a {type(output).__name__}"
    if not isinstance(output, list | tuple | Mapping):
        return kind
    labelled = output.items() if isinstance(output, Mapping) else ((None, part) for part in output)
    parts = (f"{key}: " * (key is not None) + describe(part, depth - 1) for key, part in labelled)
    return f"{kind} of {len(output)}" + (f" ({listing(parts, 4)})" if depth and output else "")
