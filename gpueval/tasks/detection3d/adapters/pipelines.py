"""The toolkits' own test pipelines, which prepare each frame in the loader and join frames into a batch."""

import contextlib
import copy
import io
import os
import pickle
import tempfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from gpueval.datasets.kitti.layout import frame_files, frame_id
from gpueval.datasets.kitti.sensors import NEEDED_MATRICES, KittiFrames, cloud_folder
from gpueval.errors import DataError, ModelError, listing

Frame = Mapping[str, Any]  # an item of KittiFrames


class ToolkitPipeline(ABC):
    fields: Sequence[str] = ("points",)  # what it needs of KittiFrames
    full_cloud = False  # whether the toolkit's config keeps the points outside the camera's view

    @cached_property
    def steps(self) -> Any:
        return self.build()

    def __getstate__(self) -> dict[str, object]:
        """A spawned worker builds its own steps, whose voxelisers do not pickle."""
        return {key: value for key, value in vars(self).items() if key != "steps"}

    @abstractmethod
    def build(self) -> Any: ...

    @abstractmethod
    def prepare(self, name: str, frame: Frame) -> Any: ...

    @abstractmethod
    def collate(self, prepared: list[Any], device: torch.device) -> Any: ...


class PreparedFrames(Dataset[Any]):
    """Each frame's item, with what the pipeline makes of it as `prepared`."""

    def __init__(self, frames: KittiFrames, ids: Sequence[str], pipeline: ToolkitPipeline, keep_points: bool) -> None:
        self.frames, self.ids, self.pipeline, self.keep_points = frames, ids, pipeline, keep_points
        _ = pipeline.steps  # once, and not in every forked worker

    def __getitem__(self, index: int) -> dict[str, object]:
        item, state = self.frames[index], np.random.get_state()
        # Point-based detectors sample points even when testing. The draw must not depend on the batch or the worker.
        np.random.seed(zlib.crc32(os.fsencode(self.ids[index])))
        try:
            item["prepared"] = self.pipeline.prepare(self.ids[index], item)
        finally:
            np.random.set_state(state)
        return {key: value for key, value in item.items() if key != "points" or self.keep_points}


class OpenPcdetPipeline(ToolkitPipeline):
    """A data set of the model's own class and config, in test mode even if the model was built for training."""

    def __init__(self, dataset: Any, part: Path, ids: Sequence[str], full_cloud: bool) -> None:
        kitti = import_module("pcdet.datasets").KittiDataset
        self.kind = type(dataset) if isinstance(dataset, kitti) else kitti
        self.part, self.names, self.config = part, list(dataset.class_names), copy.deepcopy(dataset.dataset_cfg)
        in_view = self.config.get("FOV_POINTS_ONLY", True) and not full_cloud
        self.config.update(INFO_PATH={"test": []}, DATA_SPLIT={"test": "val"}, FOV_POINTS_ONLY=in_view)
        wanted = self.config.get("GET_ITEM_LIST", ["points"])
        self.fields, self.reads_clouds = ["points"] * ("points" in wanted), cloud_folder(part).name == "velodyne"
        for item, folder in (("images", "image_2"), ("depth_maps", "depth_2")):
            if item in wanted:
                frame_files(part / folder, ids, ".png", f"The model's GET_ITEM_LIST asks for {item}.")

    def build(self) -> Any:
        dataset = self.kind(dataset_cfg=self.config, class_names=self.names, training=False, root_path=self.part.parent)
        dataset.root_split_path = self.part
        return dataset

    def prepare(self, name: str, frame: Frame) -> Any:
        dataset, shape = self.steps, frame["image_shape"].int().numpy()
        dataset.kitti_infos = [{"point_cloud": {"lidar_idx": name}, "image": {"image_idx": name, "image_shape": shape}}]
        # It reads the cloud itself, as forks change how, unless that file is missing or needed repair.
        vars(dataset).pop("get_lidar", None)
        if self.fields and (frame["fault"] or not self.reads_clouds):
            dataset.get_lidar = lambda _: frame["points"].numpy()
        return dataset[0]

    def collate(self, prepared: list[Any], device: torch.device) -> Any:
        batch = self.steps.collate_batch(prepared)
        import_module("pcdet.models").load_data_to_gpu(batch)
        return batch


class Mmdet3dPipeline(ToolkitPipeline):
    def __init__(self, config: Any, part: Path, ids: Sequence[str]) -> None:
        self.dataset, self.part = copy.deepcopy(config["test_dataloader"]["dataset"]), part
        self.scope, steps = config.get("default_scope", "mmdet3d"), self.dataset["pipeline"]
        self.full_cloud = Path(self.dataset.get("data_prefix", {}).get("pts", "")).name == "velodyne"
        self.fields, self.columns = [], None
        for step in steps:
            kind = getattr(step["type"], "__name__", step["type"]).rpartition(".")[2]
            if kind.startswith("LoadImageFromFile"):
                frame_files(part / "image_2", ids, ".png", "The model's test pipeline loads each frame's image.")
            elif kind in ("LoadPointsFromFile", "LoadPointsFromDict"):
                if (width := step.get("load_dim", 6)) != 4:
                    raise ModelError(
                        f"The test pipeline loads {width} numbers a point, and KITTI has 4. Pass preprocess=."
                    )
                used = step.get("use_dim", 3)
                self.fields, self.columns = ["points"], list(range(used) if isinstance(used, int) else used)
                step["type"] = "LoadPointsFromDict"

    def build(self) -> Any:
        import_module("mmdet3d.datasets")  # registers the steps
        with import_module("mmengine.registry").DefaultScope.overwrite_default_scope(self.scope):
            return import_module("mmengine.dataset").Compose(self.dataset["pipeline"])

    def prepare(self, name: str, frame: Frame) -> Any:
        """What its KittiDataset knows of a frame, with the matrices rounded as in its info files."""
        projection, rectify, from_lidar = (_square(frame["calib"][key].numpy()) for key in NEEDED_MATRICES)
        from_lidar = (rectify.astype(np.float32) @ from_lidar.astype(np.float32)).astype(np.float64)
        matrices = {"cam2img": projection, "lidar2cam": from_lidar, "lidar2img": projection @ from_lidar}
        path = {"img_path": str(self.part / "image_2" / f"{name}.png")}
        info: dict[str, object] = {"sample_idx": name, **matrices, **path}
        info["images"] = {"CAM2": {key: own.tolist() for key, own in matrices.items()} | path}
        box_type = import_module("mmdet3d.structures").get_box_type(self.dataset.get("box_type_3d", "LiDAR"))
        info["box_type_3d"], info["box_mode_3d"] = box_type
        if self.fields:
            info["points"] = frame["points"].numpy()[:, self.columns]
        return self.steps(info)

    def collate(self, prepared: list[Any], device: torch.device) -> Any:
        return import_module("mmengine.dataset").pseudo_collate(prepared)


class SecondPipeline(ToolkitPipeline):
    def __init__(self, config: Any, model: Any, dtype: torch.dtype) -> None:
        self.config, self.dtype = config, dtype
        self.parts = {"voxel_generator": model.voxel_generator, "target_assigner": model.target_assigner}

    def build(self) -> Any:
        """Its builder makes the steps only together with a data set, so it gets an empty one."""
        reader, builder = copy.deepcopy(self.config.eval_input_reader), import_module("second.builder.dataset_builder")
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            (infos := Path(folder, "infos.pkl")).write_bytes(pickle.dumps([]))
            reader.dataset.kitti_info_path = str(infos)
            return builder.build(reader, self.config.model.second, training=False, **self.parts)._prep_func

    def prepare(self, name: str, frame: Frame) -> Any:
        return self.steps(input_dict={"lidar": {"points": frame["points"].numpy()}})

    def collate(self, prepared: list[Any], device: torch.device) -> Any:
        train = import_module("second.pytorch.train")
        return (train.example_convert_to_torch(train.merge_second_batch(prepared), self.dtype, device),)


class SaSsdPipeline(ToolkitPipeline):
    def __init__(self, config: Any, part: Path, ids: Sequence[str]) -> None:
        if others := [name for name in ids if not name.isdecimal() or frame_id(int(name)) != name]:
            raise DataError(f"SA-SSD's data set reads only frames named like 000123, not {listing(others, 3)}.")
        frame_files(part / "image_2", ids, ".png", "SA-SSD's data set reads each frame's image.")
        frame_files(
            part / "velodyne_reduced", ids, ".bin", "SA-SSD reads these, which its tools/create_data.py writes."
        )
        self.dataset = copy.deepcopy(config.data.val)
        self.dataset.update(root=str(part), ann_file=os.devnull, with_label=False, test_mode=True)

    def build(self) -> Any:
        return import_module("mmdet.datasets.utils").get_dataset(self.dataset)

    def prepare(self, name: str, frame: Frame) -> Any:
        self.steps.sample_ids = [int(name)]
        return {key: own if torch.is_tensor(own) else own.data for key, own in self.steps[0].items()}

    def collate(self, prepared: list[Any], device: torch.device) -> Any:
        """As mmcv scatters a batch: a list for each key. Its networks read no pixel of `img`."""
        return {key: [own[key] for own in prepared] for key in prepared[0]}


def _square(matrix: Any) -> Any:
    padded = np.eye(4)
    padded[: len(matrix), : matrix.shape[1]] = matrix
    return padded
