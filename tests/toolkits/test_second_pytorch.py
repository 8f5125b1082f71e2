"""second.pytorch on the CPU build of spconv 2. spconv 1's voxeliser and rotated NMS are replaced."""

import pickle
from importlib import import_module

import numpy as np
import pytest
import torch

import gpueval
from tests.toolkits import lidar

pytestmark = pytest.mark.toolkit


class VoxelGeneratorV2:
    def __init__(self, voxel_size, point_cloud_range, max_num_points, **_):
        self.voxel_size, self.point_cloud_range = np.float32(voxel_size), np.float32(point_cloud_range)
        self.grid_size = np.round(np.diff(self.point_cloud_range.reshape(2, 3), axis=0)[0] / voxel_size).astype(int)
        self.most_points = max_num_points

    def generate(self, points, max_voxels):
        made = lidar.voxelize(points, self.voxel_size, self.point_cloud_range, self.most_points, max_voxels)
        return dict(zip(("voxels", "coordinates", "num_points_per_voxel"), made, strict=True))


def rotate_non_max_suppression_cpu(corners, order, _, threshold):
    return order[lidar.suppress(corners[order], threshold)]


@pytest.fixture(scope="module")
def second(checkout, cases, tmp_path_factory):
    folder = checkout("second.pytorch")
    if not pytest.importorskip("google.protobuf").__version__.startswith("3."):
        pytest.skip("second.pytorch's configs need protobuf 3")
    lidar.stub("second.core.non_max_suppression.nms_gpu", "tensorboardX", "pyquaternion", "seaborn")
    root = lidar.write_frames(cases, tmp_path_factory.mktemp("kitti"))
    with pytest.MonkeyPatch.context() as patch:
        lidar.old_names(patch)
        operators = dict.fromkeys(("rbbox_iou", "rbbox_intersection", "non_max_suppression_cpu"))
        operators |= {own.__name__: own for own in (VoxelGeneratorV2, rotate_non_max_suppression_cpu)}
        for name, own in operators.items():
            patch.setattr(import_module("spconv.utils"), name, own, raising=False)
        from second.data import kitti_common, kitti_dataset

        infos = kitti_common.get_kitti_image_info(root, True, True, True, True, image_ids=list(map(int, lidar.IDS)))
        (root / "infos.pkl").write_bytes(pickle.dumps(infos))
        (root / "training/velodyne_reduced").mkdir()
        kitti_dataset._create_reduced_point_cloud(root, root / "infos.pkl")
        yield folder, root


@pytest.mark.parametrize("batch_size", [1, 4])
def test_detections_are_those_of_its_loader_and_writer(second, tmp_path, batch_size):
    from second.pytorch import train
    from second.utils.config_tool import read_config

    folder, root = second
    config = read_config(folder / "second/configs/all.fhd.config")  # Car, Cyclist, Pedestrian, Van
    network, reader = config.model.second, config.eval_input_reader
    network.rpn.num_filters[:] = network.rpn.num_upsample_filters[:] = [16] * len(network.rpn.num_filters)
    for own in network.target_assigner.class_settings:
        own.nms_score_threshold, own.nms_pre_max_size, own.use_multi_class_nms = 0.001, 200, True
    reader.preprocess.max_number_of_voxels, reader.preprocess.anchor_area_threshold = 12000, 1
    (path := tmp_path / "all.config").write_text(str(config))
    reader.dataset.kitti_root_path, reader.dataset.kitti_info_path = str(root), str(root / "infos.pkl")
    torch.manual_seed(0)
    model = lidar.seeded(train.build_network(network))
    dataset = train.input_reader_builder.build(reader, network, False, model.voxel_generator, model.target_assigner)
    loader = torch.utils.data.DataLoader(dataset, batch_size, collate_fn=train.merge_second_batch)
    found = [own for batch in loader for own in model(train.example_convert_to_torch(batch, device="cpu"))]
    (tmp_path / "result.pkl").write_bytes(pickle.dumps(found))

    options = {"batch_size": batch_size, "num_workers": batch_size // 4, "toolkit_config": path}
    result, ours = lidar.evaluate(model, root, tmp_path / "ours", **options)
    lidar.assert_same(ours, dataset.dataset.convert_detection_to_kitti_annos(found))
    # Label 1, which is Pedestrian in the usual order.
    assert "Cyclist" in {name for own in ours for name in own["name"]} and "classes=[" not in " ".join(result.warnings)
    scored = gpueval.score(tmp_path / "result.pkl", "kitti", root=root, classes=model.target_assigner.classes)
    assert scored.metrics == result.metrics and scored.details["detections"] == result.details["detections"]
