"""SA-SSD on the CPU build of spconv 2. Its rotated NMS is replaced, and `.cuda()` does nothing.

It is a fork of mmdet and needs mmcv 1, so it runs apart from the other toolkits, with that mmcv on the path.
"""

import pickle
from importlib import import_module

import numpy as np
import pytest
import torch

from gpueval.compat import get_label_annos
from tests.toolkits import lidar

pytestmark = pytest.mark.toolkit


def nms_gpu(boxes, keep, threshold):
    low, high, angle = boxes[:, :2], boxes[:, 2:4], boxes[:, 4:]
    kept = lidar.suppress(lidar.rectangles(torch.cat([(low + high) / 2, high - low, -angle], 1)), threshold)
    keep[: len(kept)] = torch.tensor(kept)
    return len(kept)


@pytest.fixture(scope="module")
def sa_ssd(checkout, cases, tmp_path_factory):
    folder = checkout("SA-SSD")
    pytest.importorskip("mmcv.runner")
    compiled = ("iou3d.iou3d_cuda", "pointnet2.pointnet2_cuda", "points_op.points_op_cpu")
    lidar.stub("mayavi", "mmdet.core.post_processing.rotate_nms_gpu", *(f"mmdet.ops.{name}" for name in compiled))
    root = lidar.write_frames(cases, tmp_path_factory.mktemp("kitti"))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        lidar.old_names(patch)
        patch.setattr(torch.Tensor, "cuda", lambda self, *_, **__: self)
        import_module("mmdet.ops.iou3d.iou3d_cuda").nms_gpu = nms_gpu
        from tools import create_data, kitti_common

        geometry = import_module("mmdet.core.bbox3d.geometry")
        for name in ("surface_equ_3d_jit", "points_in_convex_polygon_3d_jit"):  # numba used to leave these to Python
            setattr(geometry, name, getattr(geometry, name).py_func)

        infos = kitti_common.get_kitti_image_info(root, True, True, True, True, image_ids=list(map(int, lidar.IDS)))
        (root / "infos.pkl").write_bytes(pickle.dumps(infos))
        (root / "training/velodyne_reduced").mkdir()
        create_data._create_reduced_point_cloud(root, root / "infos.pkl")
        yield folder, root


@pytest.mark.parametrize("batch_size", [1, 4])
def test_detections_are_those_of_its_loader_and_network(sa_ssd, tmp_path, batch_size):
    import mmcv
    from mmdet.datasets import build_dataloader, utils
    from mmdet.models import build_detector

    folder, root = sa_ssd
    config = mmcv.Config.fromfile(folder / "configs/multi_cfg.py")
    # A square of 19.2 m, for time.
    config.data.val.generator.point_cloud_range = [0, -9.6, -3, 19.2, 9.6, 1]
    config.model.neck.output_shape, config.model.extra_head.grid_offsets = [40, 384, 384], (0, 9.6)
    for anchors in config.data.val.anchor_generator.values():
        anchors.anchor_offsets[1] = -9.4
    (path := tmp_path / "config.py").write_text(f"data = {config.data}")
    config.data.val.update(root=str(root / "training"), ann_file=str(root / "ImageSets/val.txt"))
    model = lidar.seeded(build_detector(config.model, train_cfg=None, test_cfg=config.test_cfg))
    result, ours = lidar.evaluate(
        model, root, tmp_path / "ours", batch_size=batch_size, num_workers=batch_size // 4, toolkit_config=path
    )
    assert not hasattr(model, "class_names") and result.details["adapter"] == "sa-ssd"

    model.class_names = config.data.val.class_names
    loader = build_dataloader(utils.get_dataset(config.data.val), batch_size, 0, shuffle=False, dist=False)
    with torch.no_grad():
        theirs = [own for batch in loader for own in mmcv.parallel.MMDataParallel(model)(return_loss=False, **batch)]
    lidar.assert_same(ours, theirs)
    for own, other in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(own["image_idx"], other["image_idx"], strict=True)


def test_labels_are_read_as_its_own_reader_does(sa_ssd):
    from tools import kitti_common

    folder = sa_ssd[1] / "training/label_2"
    for own, other in zip(get_label_annos(folder), kitti_common.get_label_annos(folder), strict=True):
        assert other.keys() - own.keys() == {"index", "group_ids"}  # for training
        assert all(own[key].tolist() == other[key].tolist() for key in own)
