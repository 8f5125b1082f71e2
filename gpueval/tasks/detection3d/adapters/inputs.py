"""Which of a frame's data a model uses, and how it is called."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpueval.datasets.kitti.sensors import VOXEL_FIELDS
from gpueval.default_device import as_users
from gpueval.engine.exported import Exported
from gpueval.engine.models import CLASS_NAMES, comes_from, input_dtype, module_of, modules_in, parameters_of
from gpueval.errors import OptionError, listing
from gpueval.structures.cameras import PROJECTIONS
from gpueval.tasks.detection.adapters.base import as_float_images
from gpueval.tasks.detection.adapters.huggingface import is_huggingface
from gpueval.tasks.detection.adapters.ssd import has_ssd_parts
from gpueval.tasks.detection3d.adapters.pipelines import ToolkitPipeline
from gpueval.tasks.detection3d.options import Detection3d
from gpueval.tasks.labels import Classes

FIELDS = ("points", "images", "calib", "image_shape", "frame_id", *VOXEL_FIELDS)

# What else a parameter may be called, in the singular or the plural.
_SPELLINGS = {
    "points": r"point|pts|(point_?)?cloud|lidar|scan",
    "images": r"image|img|pixel_value",
    "calib": r"calib(ration)?",
    "voxel_coords": r"coord(inate)?|coor",
    "voxel_num_points": r"num_point",
}


class Detector3d:
    """Any callable whose parameters are named after a frame's data. Each subclass calls one toolkit's models."""

    name, takes_config = "callable", False

    def __init__(self, model: Any, options: Detection3d) -> None:
        self.model, self.preprocess, self.dtype = model, as_users(options.preprocess), input_dtype(model)
        self.owner = module_of(model) or model
        self.projection, self.full_cloud = PROJECTIONS.get(options.projection or ""), options.full_cloud
        self.warnings: list[str] = []
        if options.toolkit_config is not None and not self.takes_config:
            raise OptionError("toolkit_config is for models of mmdet3d, second.pytorch and SA-SSD, and this is none.")
        self.fields = self.infer_fields() if options.inputs is None else _checked(options.inputs)
        if options.voxelize is None and set(self.fields) & set(VOXEL_FIELDS):
            raise OptionError("The model takes voxels. Pass voxelize=, a function from a cloud to its voxels.")

    @staticmethod
    def recognises(model: Any) -> bool:
        return callable(model)

    def classes(self, form: str) -> Classes | None:
        """The names of the labels in outputs of this form. A wrapper passes on those of second.pytorch's network."""
        parts = (part for module in modules_in(self.model) for part in module.modules()) if form == "second" else ()
        assigned = (getattr(getattr(part, "target_assigner", None), "classes", None) for part in parts)
        return getattr(self.owner, CLASS_NAMES, None) or next(filter(None, assigned), None)

    def pipeline(self, part: Path, ids: Sequence[str]) -> ToolkitPipeline | None:
        """The toolkit's own way to feed the model, which takes the place of `arguments`."""
        return None

    def batch(self, items: Sequence[Mapping[str, Any]], ids: Sequence[str]) -> dict[str, object]:
        batch: dict[str, Any] = {"frame_id": list(ids), "image_shape": torch.stack([i["image_shape"] for i in items])}
        if "calib" in self.fields or self.preprocess is not None:
            batch["calib"] = [{key: m.to(torch.float32, copy=True) for key, m in i["calib"].items()} for i in items]
        if "image" in items[0]:
            batch["images"] = as_float_images([item["image"] for item in items], self.dtype)
        if "points" in items[0]:
            batch["points"] = [item["points"].to(self.dtype) for item in items]
        if "voxels" in items[0]:
            voxels, coords, counts = ([item[key] for item in items] for key in VOXEL_FIELDS)
            batch |= dict(zip(VOXEL_FIELDS, (torch.cat(voxels), numbered_rows(coords), torch.cat(counts)), strict=True))
        return batch

    def arguments(self, batch: dict[str, Any]) -> Any:
        return tuple(batch[field] for field in self.fields)

    def forward(self, arguments: Any) -> object:
        if isinstance(arguments, Mapping):
            return self.model(**arguments)
        return self.model(*arguments) if isinstance(arguments, tuple) else self.model(arguments)

    def infer_fields(self) -> list[str]:
        if is_2d(self.model):
            return ["images"]
        parameters = parameters_of(self.model)
        positional = [p for p in parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        names = [p.name for p in positional if p.default is p.empty] or [p.name for p in positional[:1]]
        fields = list(map(_field_of, names))
        if not fields or not all(fields):
            raise OptionError(
                f"Cannot tell from the parameters ({listing(names)}) what the model takes. Name them after "
                f"{listing(FIELDS)}, or pass inputs=['points'] or the like (--inputs)."
            )
        return fields


def is_2d(model: Any) -> bool:
    takes_images = isinstance(model, Exported) and model.shape is not None and model.shape[-3:-2] == (3,)
    return takes_images or is_huggingface(model) or has_ssd_parts(model) or comes_from(model, "ultralytics")


def _field_of(name: str) -> str:
    return next((f for f in FIELDS if re.fullmatch(f"({f}|{_SPELLINGS.get(f, f)})s?", name)), "")


def _checked(inputs: Sequence[str]) -> list[str]:
    given = [inputs] if isinstance(inputs, str) else inputs
    fields = [_field_of(str(name)) for name in given] if isinstance(given, list | tuple) else []
    if not fields or not all(fields):
        raise OptionError(f"inputs must be a list from {listing(FIELDS)}, not {inputs!r:.100}.")
    return fields


def numbered_rows(parts: Sequence[Tensor]) -> Tensor:
    """All rows, each behind its frame's place in the batch."""
    return torch.cat([pad(part, (1, 0), value=place) for place, part in enumerate(parts)])
