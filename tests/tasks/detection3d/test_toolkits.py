"""What the toolkits' adapters do without the toolkits. tests/toolkits has the real ones."""

import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from gpueval import GpuevalError
from tests.tasks.detection3d.test_evaluate import old_style

USUAL, OTHER = ["Car", "Pedestrian", "Cyclist"], ["Car", "Cyclist", "Pedestrian"]


def in_order(output, names):
    return torch.tensor([names.index(USUAL[label - 1]) for label in output["labels"].tolist()], dtype=torch.int64)


class VoxelNet(nn.Module):
    def __init__(self, street, names):
        super().__init__()
        self.detect, self.target_assigner = street.model, SimpleNamespace(classes=names)

    def forward(self, example):
        names = self.target_assigner.classes
        return [
            {"box3d_lidar": old_style(own["lidar_boxes"]), "scores": own["scores"], "label_preds": in_order(own, names)}
            for own in self.detect(example)
        ]


def test_seconds_class_order_is_read_from_its_network_even_inside_a_wrapper(street):
    network = VoxelNet(street, OTHER)
    fed = street.evaluate(network, inputs=["points"], preprocess=lambda batch: (batch["points"],))
    for result in (fed, street.evaluate(lambda points: network(points))):
        assert result.metrics == street.expected and "Nothing names" not in " ".join(result.warnings)
    converted = street.evaluate(network, inputs=["points"], decode=lambda _, batch: street.model(batch["points"]))
    assert converted.metrics == street.expected


def test_seconds_outputs_alone_ask_for_their_classes(street):
    clouds = [torch.full((1, 4), frame) for frame in range(5)]
    usual, other = (VoxelNet(street, names)(clouds) for names in (USUAL, OTHER))
    with pytest.raises(GpuevalError, match=r"Pedestrian boxes have a Cyclist's length.*Pass classes="):
        street.score(other)
    named = street.score(other, classes=OTHER)
    assert named.metrics == street.expected and "Nothing names" not in " ".join(named.warnings)
    assert "read as Car, Pedestrian, Cyclist" in " ".join(street.score(usual).warnings)


def test_another_toolkits_unnamed_labels_are_warned_of_only_where_the_lengths_disagree(street):
    def warnings(names):
        found = street.model([torch.full((1, 4), frame) for frame in range(5)])
        keys = "pred_boxes", "pred_scores", "pred_labels"
        outputs = [dict(zip(keys, (o["lidar_boxes"], o["scores"], in_order(o, names) + 1), strict=True)) for o in found]
        return " ".join(street.score(outputs).warnings)

    assert "Cyclist boxes have a Pedestrian's length" in warnings(OTHER) and "Nothing names" not in warnings(USUAL)


def test_a_config_that_is_missing_or_misplaced_is_named(street, tmp_path):
    network, path = VoxelNet(street, USUAL), tmp_path / "car.config"
    for model, options, message in (
        (network, {}, "Pass toolkit_config=, the .config file"),
        (lambda img, return_loss=True: None, {}, "Pass toolkit_config=, such as"),
        (network, {"toolkit_config": path}, r"Cannot read .*car\.config"),
        (network, {"toolkit_config": path, "inputs": ["points"]}, "takes the place of inputs"),
        (street.model, {"toolkit_config": path}, "and this is none"),
    ):
        with pytest.raises(GpuevalError, match=message):
            street.evaluate(model, **options)


class KittiDataset:
    def __init__(self, dataset_cfg, class_names, training=True, root_path=None):
        self.dataset_cfg, self.class_names, self.training = dataset_cfg, class_names, training

    def get_lidar(self, name):
        return np.fromfile(self.root_split_path / "velodyne" / f"{name}.bin", np.float32).reshape(-1, 4)

    def __getitem__(self, index):
        assert not self.training
        return self.get_lidar(self.kitti_infos[index]["point_cloud"]["lidar_idx"]), np.random.rand()

    def collate_batch(self, frames):
        return {"frames": frames}


def test_openpcdets_data_set_feeds_it_alike_in_any_batch_and_from_reduced_clouds(street, monkeypatch):
    monkeypatch.setitem(sys.modules, "pcdet.datasets", SimpleNamespace(KittiDataset=KittiDataset))
    monkeypatch.setitem(sys.modules, "pcdet.models", SimpleNamespace(load_data_to_gpu=lambda batch: None))

    class Model(nn.Module):
        dataset, class_names = KittiDataset({}, OTHER), OTHER

        def forward(self, batch_dict):
            clouds, own = zip(*batch_dict["frames"], strict=True)
            draws.extend(own)
            return [
                {"pred_boxes": o["lidar_boxes"], "pred_scores": o["scores"], "pred_labels": in_order(o, OTHER) + 1}
                for o in street.model(clouds)
            ], {}

    draws, state = [], np.random.get_state()[1].copy()
    assert street.evaluate(Model(), batch_size=1).metrics == street.expected
    assert (np.random.get_state()[1] == state).all() and Model.dataset.training and not Model.dataset.dataset_cfg
    shutil.move(street.part / "velodyne", street.part / "velodyne_reduced")
    assert street.evaluate(Model(), batch_size=4, num_workers=1).metrics == street.expected
    assert draws[:5] == draws[5:] and len(set(draws)) == 5
