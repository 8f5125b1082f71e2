"""Which of a frame's data a model uses, and how each toolkit's models are called."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from gpueval.datasets.kitti.sensors import VOXEL_FIELDS
from gpueval.engine.models import CLASS_NAMES, input_dtype, module_of
from gpueval.errors import ModelError, OptionError, listing
from gpueval.tasks.detection.adapters.base import Detector
from gpueval.tasks.detection.adapters.huggingface import is_huggingface
from gpueval.tasks.detection.adapters.ssd import has_ssd_parts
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


class Caller:
    """Turns loaded frames into a model's call."""

    def __init__(
        self, model: Any, inputs: Sequence[str] | None, preprocess: Callable[[Any], Any] | None, has_voxels: bool
    ) -> None:
        self.model, self.preprocess, self.dtype = model, preprocess, input_dtype(model)
        self.owner = module_of(model) or model
        self.is_2d = is_huggingface(model) or has_ssd_parts(model)
        parameters = _parameters(model)
        if hasattr(model, "test_step") and not hasattr(model, "training_step"):  # Lightning has both
            self.toolkit = "mmdet3d"
        elif not callable(model):
            raise ModelError(f"The model must be a module or a function, not a {type(model).__name__}.")
        else:
            self.toolkit = (
                "openpcdet" if "batch_dict" in parameters else "sa-ssd" if "return_loss" in parameters else ""
            )
        self.fields = _checked(inputs) if inputs is not None else self._infer(parameters)
        if not has_voxels and set(self.fields) & set(VOXEL_FIELDS):
            raise OptionError("The model takes voxels. Pass voxelize=, a function from a cloud to its voxels.")
        if self.toolkit == "sa-ssd" and preprocess is None:
            raise OptionError(
                "SA-SSD needs its own anchors and img_meta. Pass preprocess=, which returns them by name."
            )

    @property
    def classes(self) -> Classes | None:
        """The names that OpenPCDet, SA-SSD and mmdet3d keep on a model."""
        if not self.toolkit:
            return getattr(self.owner, CLASS_NAMES, None)
        meta = getattr(self.owner, "dataset_meta", None) or {}
        if not (names := getattr(self.owner, "class_names", None) or meta.get("classes")):
            return None
        return dict(enumerate(names, int(self.toolkit == "openpcdet")))

    def batch(self, items: Sequence[Mapping[str, Any]], ids: Sequence[str]) -> dict[str, Any]:
        batch: dict[str, Any] = {
            "frame_id": list(ids),
            "image_shape": torch.stack([item["image_shape"] for item in items]),
        }
        if "calib" in self.fields or self.preprocess is not None:
            batch["calib"] = [{key: m.to(torch.float32, copy=True) for key, m in i["calib"].items()} for i in items]
        if "image" in items[0]:
            batch["images"] = Detector(self.model).preprocess([item["image"] for item in items])
        if "points" in items[0]:
            batch["points"] = [item["points"].to(self.dtype) for item in items]
        if "voxels" in items[0]:
            voxels, coords, counts = ([item[key] for item in items] for key in VOXEL_FIELDS)
            batch |= dict(zip(VOXEL_FIELDS, (torch.cat(voxels), _numbered(coords), torch.cat(counts)), strict=True))
        return batch

    def arguments(self, batch: dict[str, Any]) -> Any:
        if self.preprocess is not None:
            return self.preprocess(batch)
        if self.toolkit == "openpcdet":
            points = {"points": _numbered(batch["points"])} if "points" in batch else {}
            return batch | points | {"batch_size": len(batch["frame_id"])}
        if self.toolkit == "mmdet3d":
            if "points" not in batch:
                raise OptionError(
                    "An mmdet3d model that takes no points needs preprocess=, to build its test_step data."
                )
            return {"inputs": {"points": batch["points"]}, "data_samples": list(map(_sample, batch["frame_id"]))}
        return tuple(batch[field] for field in self.fields)

    def forward(self, arguments: Any) -> Any:
        if self.toolkit == "mmdet3d":
            return self.model.test_step(arguments)
        if self.toolkit == "sa-ssd":
            return self.model(**{"return_loss": False, **arguments})
        if self.toolkit == "openpcdet":
            try:
                return self.model(arguments)
            except KeyError as error:
                if error.args and error.args[0] in VOXEL_FIELDS:
                    raise ModelError(f"The model wants {error}. Pass voxelize=, such as its own voxeliser.") from error
                raise
        if isinstance(arguments, Mapping):
            return self.model(**arguments)
        return self.model(*arguments) if isinstance(arguments, tuple) else self.model(arguments)

    def _infer(self, parameters: Mapping[str, inspect.Parameter]) -> list[str]:
        if self.toolkit:
            return ["points"]
        if self.is_2d:
            return ["images"]
        positional = [p for p in parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        names = [p.name for p in positional if p.default is p.empty] or [p.name for p in positional[:1]]
        fields = list(map(_field_of, names))
        if not fields or not all(fields):
            raise OptionError(
                f"Cannot tell from the parameters ({listing(names)}) what the model takes. Name them after "
                f"{listing(FIELDS)}, or pass inputs=['points'] or the like (--inputs)."
            )
        return fields


def _parameters(model: Any) -> Mapping[str, inspect.Parameter]:
    module = module_of(model)
    try:
        return inspect.signature(module.forward if isinstance(model, nn.Module) and module else model).parameters
    except (TypeError, ValueError, AttributeError):
        return {}


def _field_of(name: str) -> str:
    return next((f for f in FIELDS if re.fullmatch(f"({f}|{_SPELLINGS.get(f, f)})s?", name)), "")


def _checked(inputs: Sequence[str]) -> list[str]:
    given = [inputs] if isinstance(inputs, str) else inputs
    fields = [_field_of(str(name)) for name in given] if isinstance(given, list | tuple) else []
    if not fields or not all(fields):
        raise OptionError(f"inputs must be a list from {listing(FIELDS)}, not {inputs!r:.100}.")
    return fields


def _numbered(parts: Sequence[Tensor]) -> Tensor:
    """All rows, each behind its frame's place in the batch."""
    return torch.cat([pad(part, (1, 0), value=place) for place, part in enumerate(parts)])


def _sample(name: str) -> Any:
    """What mmdet3d's heads read about a frame. A model that only shares the interface gets a plain object."""
    try:
        structures = import_module("mmdet3d.structures")
    except ImportError:
        return SimpleNamespace(metainfo={"sample_idx": name})
    box_type, box_mode = structures.get_box_type("LiDAR")
    return structures.Det3DDataSample(metainfo={"sample_idx": name, "box_type_3d": box_type, "box_mode_3d": box_mode})
