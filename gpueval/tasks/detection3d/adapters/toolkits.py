"""How the models of OpenPCDet, mmdet3d, second.pytorch and SA-SSD are recognised, fed and called."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from gpueval.datasets.kitti.sensors import VOXEL_FIELDS
from gpueval.engine.models import comes_from, module_of, parameters_of
from gpueval.errors import ModelError, OptionError
from gpueval.files import size_of
from gpueval.structures.cameras import PROJECTIONS
from gpueval.tasks.detection3d.adapters import pipelines
from gpueval.tasks.detection3d.adapters.inputs import Detector3d, numbered_rows
from gpueval.tasks.detection3d.adapters.pipelines import ToolkitPipeline
from gpueval.tasks.detection3d.options import Detection3d
from gpueval.tasks.labels import Classes


class _Toolkit(Detector3d):
    first_label = 0
    config: Any = None

    def __init__(self, model: Any, options: Detection3d) -> None:
        super().__init__(model, options)
        self.fed_by_user = any(own is not None for own in (options.inputs, options.voxelize, options.preprocess))

    def infer_fields(self) -> list[str]:
        return ["points"]

    def classes(self, form: str) -> Classes | None:
        meta = getattr(self.owner, "dataset_meta", None) or {}
        names = getattr(self.owner, "class_names", None) or meta.get("classes") or self.configured_classes()
        return dict(enumerate(names, self.first_label)) if names else None

    def configured_classes(self) -> Sequence[str] | None:
        return None


class Mmdet3d(_Toolkit):
    name, takes_config = "mmdet3d", True

    def __init__(self, model: Any, options: Detection3d) -> None:
        super().__init__(model, options)
        config = _config(options.toolkit_config, lambda path: import_module("mmengine").Config.fromfile(path))
        config = config or getattr(self.owner, "cfg", {})
        if hasattr(config, "get") and config.get("test_dataloader"):
            self.config, metric = config, config.get("test_evaluator")
            if self.projection is None and isinstance(metric, Mapping) and (limits := metric.get("pcd_limit_range")):
                bounds = tuple(zip(limits[:3], limits[3:], strict=True))
                self.projection = replace(PROJECTIONS["mmdet3d"], lidar_range=bounds)
        elif options.toolkit_config is not None:
            raise OptionError("toolkit_config has no test_dataloader, which holds mmdet3d's test pipeline.")
        elif not self.fed_by_user and comes_from(model, "mmdet3d"):
            self.warnings.append(
                "The model has no cfg, so its test pipeline did not run, and it was given every point in the camera's "
                "view. Pass toolkit_config=, or build it with mmdet3d's init_model."
            )

    @staticmethod
    def recognises(model: Any) -> bool:
        return hasattr(model, "test_step") and not hasattr(model, "training_step")  # Lightning has both

    def configured_classes(self) -> Sequence[str] | None:
        meta = self.config["test_dataloader"]["dataset"].get("metainfo") if self.config else None
        return meta.get("classes") if meta else None

    def pipeline(self, part: Path, ids: Sequence[str]) -> ToolkitPipeline | None:
        return None if self.fed_by_user or self.config is None else pipelines.Mmdet3dPipeline(self.config, part, ids)

    def arguments(self, batch: dict[str, Any]) -> Any:
        if "points" not in batch:
            raise OptionError("An mmdet3d model that takes no points needs toolkit_config= in place of inputs=.")
        return {"inputs": {"points": batch["points"]}, "data_samples": list(map(_sample, batch["frame_id"]))}

    def forward(self, arguments: Any) -> object:
        return self.model.test_step(arguments)


class OpenPcdet(_Toolkit):
    name, first_label = "openpcdet", 1

    @staticmethod
    def recognises(model: Any) -> bool:
        return "batch_dict" in parameters_of(model)

    def pipeline(self, part: Path, ids: Sequence[str]) -> ToolkitPipeline | None:
        dataset = getattr(self.owner, "dataset", None)
        if self.fed_by_user or getattr(dataset, "dataset_cfg", None) is None:
            return None
        return pipelines.OpenPcdetPipeline(dataset, part, ids, self.full_cloud)

    def arguments(self, batch: dict[str, Any]) -> Any:
        points = {"points": numbered_rows(batch["points"])} if "points" in batch else {}
        return batch | points | {"batch_size": len(batch["frame_id"])}

    def forward(self, arguments: Any) -> object:
        try:
            return self.model(arguments)
        except KeyError as error:
            if error.args and error.args[0] in VOXEL_FIELDS:
                raise ModelError(f"The model wants {error}. Pass voxelize=, such as its own voxeliser.") from error
            raise


class Second(_Toolkit):
    name, takes_config = "second", True

    def __init__(self, model: Any, options: Detection3d) -> None:
        super().__init__(model, options)
        self.config = _config(
            options.toolkit_config, lambda p: import_module("second.utils.config_tool").read_config(p)
        )
        if self.config is None and not self.fed_by_user:
            raise OptionError(
                "A second.pytorch network lacks its config's voxel limit and anchor mask. Pass toolkit_config=, "
                "the .config file that it was built from, or preprocess=, which returns (example,)."
            )

    @staticmethod
    def recognises(model: Any) -> bool:
        return hasattr(module_of(model), "target_assigner") and "example" in parameters_of(model)

    def classes(self, form: str) -> Classes | None:
        return Detector3d.classes(self, form)

    def pipeline(self, part: Path, ids: Sequence[str]) -> ToolkitPipeline | None:
        return None if self.fed_by_user else pipelines.SecondPipeline(self.config, self.owner, self.dtype)


class SaSsd(_Toolkit):
    name, takes_config = "sa-ssd", True

    def __init__(self, model: Any, options: Detection3d) -> None:
        super().__init__(model, options)
        self.config = _config(options.toolkit_config, lambda path: import_module("mmcv").Config.fromfile(path))
        if self.config is None and self.preprocess is None:
            raise OptionError(
                "SA-SSD's anchors and voxeliser are in its config. Pass toolkit_config=, such as configs/car_cfg.py, "
                "or preprocess=, which names the model's arguments."
            )

    @staticmethod
    def recognises(model: Any) -> bool:
        return "return_loss" in parameters_of(model)

    def configured_classes(self) -> Sequence[str] | None:
        return None if self.config is None else list(self.config.data.val.class_names)

    def pipeline(self, part: Path, ids: Sequence[str]) -> ToolkitPipeline | None:
        return None if self.fed_by_user else pipelines.SaSsdPipeline(self.config, part, ids)

    def forward(self, arguments: Any) -> object:
        # The network reads its class names from an attribute that only its scripts set.
        if lent := self.config is not None and not hasattr(self.owner, "class_names"):
            self.owner.class_names = self.configured_classes()
        try:
            return self.model(**{"return_loss": False, **arguments})
        finally:
            if lent:
                del self.owner.class_names


ADAPTERS: list[type[Detector3d]] = [Mmdet3d, OpenPcdet, SaSsd, Second, Detector3d]


def _config(given: object, read: Callable[[str], object]) -> Any:
    if not isinstance(given, str | os.PathLike):
        return given
    size_of(path := Path(given).expanduser())  # names a missing file
    try:
        return read(str(path))
    except Exception as error:  # a config is code, or is parsed by the toolkit
        raise OptionError(f"The model's toolkit cannot read {path} as its config: {error!r:.300}") from error


def _sample(name: str) -> object:
    """What mmdet3d's heads read about a frame. A model that only shares the interface gets a plain object."""
    try:
        structures = import_module("mmdet3d.structures")
    except ImportError:
        return SimpleNamespace(metainfo={"sample_idx": name})
    box_type, box_mode = structures.get_box_type("LiDAR")
    return structures.Det3DDataSample(metainfo={"sample_idx": name, "box_type_3d": box_type, "box_mode_3d": box_mode})
