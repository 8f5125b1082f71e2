"""OpenPCDet on the CPU build of spconv. Its rotated NMS is replaced, and `.cuda()` does nothing."""

import logging
import pickle
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import gpueval
from tests.toolkits import lidar

pytestmark = pytest.mark.toolkit

COMPILED = ["iou3d_nms.iou3d_nms", "roiaware_pool3d.roiaware_pool3d", "roipoint_pool3d.roipoint_pool3d"]
COMPILED += ["pointnet2.pointnet2_stack.pointnet2_stack", "pointnet2.pointnet2_batch.pointnet2_batch"]
COMPILED += ["ingroup_inds.ingroup_inds"]


def nms_gpu(boxes, keep, threshold):
    kept = lidar.suppress(lidar.rectangles(boxes[:, [0, 1, 3, 4, 6]]), threshold)
    keep[: len(kept)] = torch.tensor(kept)
    return len(kept)


@pytest.fixture(scope="module")
def pcdet(checkout, cases, tmp_path_factory):
    folder = checkout("OpenPCDet")
    for name in ("spconv", "easydict", "skimage", "SharedArray"):
        pytest.importorskip(name)
    lidar.stub("pcdet.version", "pcdet.datasets.argo2", "pcdet.ops.bev_pool.bev_pool_ext")
    lidar.stub(*(f"pcdet.ops.{name}_cuda" for name in COMPILED))
    root = lidar.write_frames(cases, tmp_path_factory.mktemp("kitti"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "cuda", lambda self, *_, **__: self)
        patch.chdir(folder / "tools")  # its configs name their bases from there
        patch.syspath_prepend(folder / "tools")
        import_module("pcdet.ops.iou3d_nms.iou3d_nms_cuda").nms_gpu = nms_gpu
        dataset = data_loader(read_config("second"), root, 1).dataset
        infos = dataset.get_infos(1, has_label=False)
        (root / "kitti_infos_val.pkl").write_bytes(pickle.dumps(infos))
        yield root


def read_config(name):
    from easydict import EasyDict
    from pcdet.config import cfg_from_yaml_file

    return cfg_from_yaml_file(f"cfgs/kitti_models/{name}.yaml", EasyDict(LOCAL_RANK=0))


def data_loader(config, root, batch_size):
    from pcdet.datasets import build_dataloader

    return build_dataloader(config.DATA_CONFIG, config.CLASS_NAMES, batch_size, False, root, 0, training=False)[1]


@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("name", ["pointpillar", "second"])
def test_detections_are_those_of_its_test_script(pcdet, tmp_path, name, batch_size):
    from eval_utils.eval_utils import eval_one_epoch
    from pcdet.models import build_network

    config = read_config(name)
    config.CLASS_NAMES.reverse()
    config.MODEL.BACKBONE_2D.update(
        {key: [16] * len(own) for key, own in config.MODEL.BACKBONE_2D.items() if "FILTERS" in key}
    )
    config.MODEL.POST_PROCESSING.SCORE_THRESH, config.MODEL.POST_PROCESSING.NMS_CONFIG.NMS_PRE_MAXSIZE = 0.001, 500
    loader = data_loader(config, pcdet, batch_size)
    model = lidar.seeded(build_network(config.MODEL, len(config.CLASS_NAMES), loader.dataset))
    eval_one_epoch(
        config, SimpleNamespace(save_to_file=False), model, loader, 0, logging.getLogger(), result_dir=tmp_path
    )

    result, ours = lidar.evaluate(model, pcdet, tmp_path / "ours", batch_size=batch_size, num_workers=batch_size // 4)
    lidar.assert_same(ours, pickle.loads((tmp_path / "result.pkl").read_bytes()))
    scored = gpueval.score(tmp_path / "result.pkl", "kitti", root=pcdet)
    assert scored.details["detections"] == result.details["detections"] and result.details["adapter"] == "openpcdet"
    assert scored.metrics == pytest.approx(result.metrics, abs=1e-6)


class Recorder(torch.nn.Module):
    def __init__(self, dataset):
        super().__init__()
        self.dataset, self.class_names, self.batches = dataset, dataset.class_names, []

    def forward(self, batch_dict):
        self.batches.append(batch_dict)
        nothing = {"pred_boxes": torch.zeros(0, 7), "pred_scores": torch.zeros(0), "pred_labels": torch.zeros(0)}
        return [nothing] * batch_dict["batch_size"], {}


@pytest.mark.parametrize("name", ["pv_rcnn", "PartA2", "voxel_rcnn_car", "pillarnet"])
def test_other_configs_get_its_loaders_batches_even_from_a_training_set(pcdet, name):
    from pcdet.datasets import KittiDataset
    from pcdet.models import load_data_to_gpu

    config = read_config(name)
    config.DATA_CONFIG.DATA_AUGMENTOR.AUG_CONFIG_LIST.pop(0)  # it needs the training set's objects
    model = Recorder(KittiDataset(config.DATA_CONFIG, config.CLASS_NAMES, training=True))
    gpueval.evaluate(model, "kitti", root=pcdet, progress=False)
    load_data_to_gpu(theirs := next(iter(data_loader(config, pcdet, 4))))
    assert model.batches[0].keys() == theirs.keys() and model.dataset.training
    for key in theirs.keys() - {"calib"}:
        np.testing.assert_array_equal(model.batches[0][key], theirs[key], strict=True)


def test_sampled_points_do_not_depend_on_the_batch_or_the_worker(pcdet):
    one, four = (Recorder(data_loader(read_config("pointrcnn"), pcdet, 1).dataset) for _ in range(2))
    gpueval.evaluate(one, "kitti", root=pcdet, progress=False, batch_size=1)
    gpueval.evaluate(four, "kitti", root=pcdet, progress=False, batch_size=4, num_workers=1)
    points = torch.cat([batch["points"] for batch in one.batches])[:, 1:]
    assert len(points) == 4 * 16384 and torch.equal(points, four.batches[0]["points"][:, 1:])
