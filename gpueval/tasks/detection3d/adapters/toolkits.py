"""How the models of OpenPCDet, mmdet3d and SA-SSD are called."""

from importlib import import_module
from types import SimpleNamespace
from typing import Any

from gpueval.datasets.kitti.sensors import VOXEL_FIELDS
from gpueval.errors import ModelError, OptionError
from gpueval.tasks.detection3d.adapters.inputs import Detector3d, numbered_rows, parameters_of
from gpueval.tasks.detection3d.options import Detection3d
from gpueval.tasks.labels import Classes


class _Toolkit(Detector3d):
    first_label = 0

    def infer_fields(self) -> list[str]:
        return ["points"]

    @property
    def classes(self) -> Classes | None:
        meta = getattr(self.owner, "dataset_meta", None) or {}
        names = getattr(self.owner, "class_names", None) or meta.get("classes")
        return dict(enumerate(names, self.first_label)) if names else None


class Mmdet3d(_Toolkit):
    name = "mmdet3d"

    @staticmethod
    def recognises(model: Any) -> bool:
        return hasattr(model, "test_step") and not hasattr(model, "training_step")  # Lightning has both

    def arguments(self, batch: dict[str, Any]) -> Any:
        if "points" not in batch:
            raise OptionError("An mmdet3d model that takes no points needs preprocess=, to build its test_step data.")
        return {"inputs": {"points": batch["points"]}, "data_samples": list(map(_sample, batch["frame_id"]))}

    def forward(self, arguments: Any) -> object:
        return self.model.test_step(arguments)


class OpenPcdet(_Toolkit):
    name, first_label = "openpcdet", 1

    @staticmethod
    def recognises(model: Any) -> bool:
        return "batch_dict" in parameters_of(model)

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


class SaSsd(_Toolkit):
    name = "sa-ssd"

    def __init__(self, model: Any, options: Detection3d) -> None:
        super().__init__(model, options)
        if self.preprocess is None:
            raise OptionError("SA-SSD needs its own anchors and img_meta. Pass preprocess=, which names them.")

    @staticmethod
    def recognises(model: Any) -> bool:
        return "return_loss" in parameters_of(model)

    def forward(self, arguments: Any) -> object:
        return self.model(**{"return_loss": False, **arguments})


ADAPTERS: list[type[Detector3d]] = [Mmdet3d, OpenPcdet, SaSsd, Detector3d]


def _sample(name: str) -> object:
    """What mmdet3d's heads read about a frame. A model that only shares the interface gets a plain object."""
    try:
        structures = import_module("mmdet3d.structures")
    except ImportError:
        return SimpleNamespace(metainfo={"sample_idx": name})
    box_type, box_mode = structures.get_box_type("LiDAR")
    return structures.Det3DDataSample(metainfo={"sample_idx": name, "box_type_3d": box_type, "box_mode_3d": box_mode})
