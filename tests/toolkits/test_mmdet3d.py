"""mmdet3d on mmcv-lite. Its compiled voxeliser and rotated NMS are replaced."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import gpueval
from tests.toolkits import lidar, mmcv_ops

pytestmark = pytest.mark.toolkit

PILLARS, MONOCULAR = (
    "pointpillars/pointpillars_hv_secfpn_8xb6-160e_kitti-3d-3class",
    "pgd/pgd_r101-caffe_fpn_head-gn_4xb3-4x_kitti-mono3d",
)


def hard_voxelize_forward(points, size, bounds, *results, max_points, max_voxels, **_):
    made = lidar.voxelize(points.numpy(), size.numpy(), bounds.numpy(), max_points, max_voxels)
    for result, own in zip(results, made, strict=False):
        result[: len(own)] = torch.from_numpy(own)
    results[3].fill_(len(made[0]))


def nms_rotated(boxes, scores, order, ordered, labels, threshold, *_):
    return order[lidar.suppress(lidar.rectangles(ordered[:, :5]), threshold)]


@pytest.fixture(scope="module")
def root(package, cases, tmp_path_factory):
    """The frames, as its tools/create_data.py prepares them."""
    package("mmcv")
    mmcv_ops.install()
    lidar.stub("nuscenes", "lyft_dataset_sdk", "trimesh", "pyquaternion")
    tools = Path(package("mmdet3d").__file__).parent / ".mim/tools"
    root = lidar.write_frames(cases, tmp_path_factory.mktemp("kitti"))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(tools)
        for operator in (hard_voxelize_forward, nms_rotated):
            patch.setattr(package("mmcv._ext"), operator.__name__, operator)
        converter, infos = package("dataset_converters.kitti_converter"), tmp_path_factory.mktemp("old") / "infos.pkl"
        old = converter.get_kitti_image_info(root, True, False, True, True, image_ids=list(map(int, lidar.IDS)))
        infos.write_bytes(pickle.dumps(old))
        converter._create_reduced_point_cloud(root, infos)
        package("dataset_converters.update_infos_to_v2").update_kitti_infos(str(infos), str(root))
        yield root


def read_config(name, root):
    import mmdet3d
    from mmengine import Config

    config = Config.fromfile(Path(mmdet3d.__file__).parent / f".mim/configs/{name}.py")
    config.test_dataloader.update(num_workers=0, persistent_workers=False)
    config.test_dataloader.dataset.update(data_root=str(root), ann_file="infos.pkl", load_eval_anns=False)
    return config


def data_loader(config, batch_size):
    from mmengine.registry import init_default_scope
    from mmengine.runner import Runner

    init_default_scope("mmdet3d")
    return Runner.build_dataloader(config.test_dataloader | {"batch_size": batch_size})


def narrowed(config):
    """Fewer channels, for time, and every box above the threshold."""
    model = config.model
    if model.type == "VoxelNet":
        model.backbone.out_channels = model.neck.in_channels = model.neck.out_channels = [16] * 3
        model.bbox_head.update(in_channels=48, feat_channels=48)
        config.test_evaluator.pcd_limit_range = [5, -30, -3, 60, 30, 0]
    else:
        model.backbone.update(depth=18, base_channels=8, stem_channels=8, init_cfg=None)
        model.neck.update(in_channels=[8, 16, 32, 64], out_channels=32)
        branches = dict.fromkeys(
            ("cls_branch", "dir_branch", "attr_branch", "centerness_branch", "depth_branch"), (32,)
        )
        model.bbox_head.update(in_channels=32, feat_channels=32, dcn_on_last_conv=False, **branches)
        model.bbox_head.reg_branch = [(32,) * len(own) for own in model.bbox_head.reg_branch]
    model.test_cfg.update(score_thr=1e-4, nms_pre=300)
    return config


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("name", [PILLARS, MONOCULAR], ids=["pointpillars", "pgd"])
def test_detections_are_those_of_its_loader_and_metric(root, tmp_path, name, batch_size):
    from mmdet3d.apis import init_model
    from mmengine.evaluator import Evaluator

    config = narrowed(read_config(name, root))
    config.test_dataloader.dataset.metainfo.classes = ["Car", "Cyclist", "Pedestrian"]
    model, loader = lidar.seeded(init_model(config, device="cpu")), data_loader(config, batch_size)
    files = {"ann_file": str(root / "infos.pkl"), "pklfile_prefix": str(tmp_path), "submission_prefix": str(tmp_path)}
    evaluator = Evaluator(config.test_evaluator | files | {"format_only": True})
    evaluator.dataset_meta = loader.dataset.metainfo
    with torch.no_grad():
        for batch in loader:
            evaluator.process(model.test_step(batch), batch)
    evaluator.evaluate(len(loader.dataset))

    result, ours = lidar.evaluate(model, root, tmp_path / "ours", batch_size=batch_size, num_workers=batch_size // 4)
    lidar.assert_same(ours, pickle.loads((tmp_path / "pred_instances_3d.pkl").read_bytes()))
    scored = gpueval.score(tmp_path / "pred_instances_3d.pkl", "kitti", root=root)
    assert scored.details["detections"] == result.details["detections"] and "no cfg" not in " ".join(result.warnings)


class Recorder(torch.nn.Module):
    def test_step(self, batch):
        self.batch = batch
        return [{"scores": [], "labels": []}] * len(batch["data_samples"])


@pytest.mark.parametrize(
    "name",
    [
        "second/second_hv_secfpn_8xb6-80e_kitti-3d-car",
        "parta2/parta2_hv_secfpn_8xb2-cyclic-80e_kitti-3d-3class",
        "mvxnet/mvxnet_fpn_dv_second_secfpn_8xb2-80e_kitti-3d-3class",
        "imvoxelnet/imvoxelnet_8xb4_kitti-3d-car",
        "smoke/smoke_dla34_dlaneck_gn-all_4xb8-6x_kitti-mono3d",
    ],
)
def test_other_configs_get_its_loaders_batches(root, name):
    config, model = read_config(name, root), Recorder()
    gpueval.evaluate(model, "kitti", root=root, toolkit_config=config.filename, progress=False)
    theirs = next(iter(data_loader(config, 4)))
    torch.testing.assert_close(model.batch["inputs"], theirs["inputs"], rtol=0, atol=0)
    for own, other in zip(model.batch["data_samples"], theirs["data_samples"], strict=True):
        cameras = () if "img" in theirs["inputs"] else ("img_path", "cam2img", "lidar2cam", "lidar2img")  # all four's
        for key in other.metainfo.keys() - {"sample_idx", "lidar_path", "num_pts_feats", *cameras}:
            np.testing.assert_array_equal(own.metainfo[key], other.metainfo[key], err_msg=key)


def test_a_model_without_its_config_is_warned_of(root):
    from mmdet3d.apis import init_model

    model = init_model(narrowed(read_config(PILLARS, root)), device="cpu")
    del model.cfg
    assert "has no cfg" in " ".join(gpueval.evaluate(model, "kitti", root=root, limit=1, progress=False).warnings)
