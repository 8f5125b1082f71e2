"""mmpose's own configs with a small backbone, against its own data set, test step and CocoMetric."""

import importlib.util
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import gpueval
from tests.toolkits import mmcv_ops
from tests.toolkits import poses as shared
from tests.toolkits.poses import SHARED, assert_same_poses, seeded

pytestmark, people = pytest.mark.toolkit, shared.people

HEATMAP = {"deconv_out_channels": (8, 8, 8), "deconv_kernel_sizes": (4, 4, 4)}
CONFIGS = {
    "msra": ("topdown_heatmap/coco/td-hm_res50_8xb64-210e_coco-256x192.py", HEATMAP),
    "dark": ("topdown_heatmap/coco/td-hm_res50_dark-8xb64-210e_coco-384x288.py", HEATMAP),
    "udp": ("topdown_heatmap/coco/td-hm_hrnet-w32_udp-8xb64-210e_coco-256x192.py", HEATMAP),
    "simcc": ("simcc/coco/simcc_res50_8xb64-210e_coco-256x192.py", {"deconv_out_channels": (4,) * 3}),
    "rtmpose": ("rtmpose/coco/rtmpose-t_8xb256-420e_coco-256x192.py", {}),
    "rle": ("topdown_regression/coco/td-reg_res50_rle-8xb64-210e_coco-256x192.py", {}),
    "posetrack": ("topdown_heatmap/posetrack18/td-hm_hrnet-w32_8xb64-20e_posetrack18-256x192.py", HEATMAP),
}


@pytest.fixture(scope="module")
def mmpose(package):
    """xtcocotools, a fork of pycocotools, has no build for NumPy 2. Where it is absent, pycocotools stands in."""
    package("mmcv")
    mmcv_ops.install()
    if "xtcocotools" not in sys.modules and importlib.util.find_spec("xtcocotools") is None:
        from pycocotools import coco, cocoeval, mask

        scorer = SimpleNamespace(COCOeval=lambda truth, found, kind, *_: cocoeval.COCOeval(truth, found, kind))
        parts = {"coco": coco, "mask": mask, "cocoeval": scorer}
        sys.modules |= {f"xtcocotools.{name}": part for name, part in parts.items()}
        sys.modules["xtcocotools"] = SimpleNamespace(**parts)
    with pytest.MonkeyPatch.context() as patch:  # mmengine looks for packages with pkg_resources, which is gone
        patch.setattr("mmengine.utils.get_installed_path", lambda name: package(name).__path__[0])
        package("mmpose.apis")
    return package("mmpose")


def build(mmpose, name, flip=True, **evaluator):
    from mmengine import Config

    path, head = CONFIGS[name]
    config = Config.fromfile(Path(mmpose.__file__).parent / ".mim/configs/body_2d_keypoint" / path)
    config.model.backbone = {"type": "ResNet", "depth": 18, "stem_channels": 4, "base_channels": 4}
    config.model.head.update(head, in_channels=32)
    config.model.test_cfg.flip_test = flip
    config.test_evaluator.update(evaluator)
    torch.manual_seed(0)
    return seeded(mmpose.apis.init_model(config, device="cpu"))


def own_test(model, people, with_boxes=True):
    """What tools/test.py does. Gives its poses, and its metrics on labels near those."""
    from mmengine.dataset import pseudo_collate
    from mmengine.evaluator import Evaluator
    from mmpose.registry import DATASETS, METRICS

    paths = {"data_root": None, "ann_file": str(people.annotations), "data_prefix": {"img": str(people.root)}}
    boxes = {"bbox_file": str(people.box_file) if with_boxes else None}
    dataset = DATASETS.build({**model.cfg.test_dataloader.dataset, **paths, **boxes})
    with torch.no_grad():
        samples = model.test_step(pseudo_collate(list(dataset)))

    def score():
        files = {"ann_file": str(people.annotations), "outfile_prefix": str(people.folder / "own")}
        evaluator = Evaluator(METRICS.build({**model.cfg.test_evaluator, **files, "type": "CocoMetric"}))
        evaluator.dataset_meta = dataset.metainfo
        return evaluator.offline_evaluate(samples, chunk_size=len(samples))

    metrics, poses = score(), json.loads((people.folder / "own.keypoints.json").read_text())
    if with_boxes:
        people.label_near(poses)
        metrics = score()
    return poses, metrics


def assert_same_ap(result, metrics):
    """APm and APl differ: mmpose sizes a false pose by its box, and COCO's results by its joints."""
    names = {"AP": "AP", "AP50": "AP .5", "AP75": "AP .75", "AR": "AR", "AR50": "AR .5", "AR75": "AR .75"}
    expected = {name: metrics[f"coco/{own}"] for name, own in names.items()}
    assert {name: result.metrics[name] for name in names} == pytest.approx(expected, abs=1e-12)
    assert 0.05 < result.metrics["AP"] < 0.95


@pytest.mark.parametrize("flip", [False, True])
@pytest.mark.parametrize("name", ["msra", "dark", "udp", "simcc", "rtmpose"])
def test_poses_and_ap_are_those_of_mmposes_own_test(mmpose, people, name, flip):
    model = build(mmpose, name, flip)
    poses, metrics = own_test(model, people)
    assert 10 < len(poses) < len(people.boxes)
    for batch_size in (1, 4):
        result, found = people.on_coco(model, batch_size=batch_size)
        assert_same_poses(found, poses)
        assert_same_ap(result, metrics)
    assert result.details["adapter"] == "mmpose" and result.details["flip_test"] is flip
    assert result.details["crop_size"] == list(model.cfg.codec.input_size)
    assert_same_poses(people.on_posetrack(model, batch_size=4 if flip else 1)[1], poses, names=SHARED)


@pytest.mark.parametrize(
    ("name", "evaluator"),
    [
        ("rle", {}),
        ("msra", {"nms_mode": "none", "score_mode": "keypoint"}),
        ("msra", {"nms_thr": 0.02, "keypoint_score_thr": 0.6}),
        ("msra", {"nms_mode": "soft_oks_nms", "score_mode": "bbox"}),
    ],
)
def test_rescoring_and_nms_follow_the_configs_metric(mmpose, people, name, evaluator):
    model = build(mmpose, name, **evaluator)
    poses, metrics = own_test(model, people)
    result, found = people.on_coco(model, num_workers=1)
    assert_same_poses(found, poses)
    assert result.metrics["AP"] == pytest.approx(metrics["coco/AP"], abs=1e-12)


def test_the_ground_truths_boxes_are_taken_as_mmpose_takes_them(mmpose, people):
    model = build(mmpose, "msra")
    result, found = people.on_coco(model, person_boxes="ground-truth")
    assert_same_poses(found, own_test(model, people, with_boxes=False)[0])
    assert not result.comparable


def test_a_model_without_its_config_and_the_users_own_flip_test(mmpose, people):
    model = build(mmpose, "udp")
    poses = own_test(model, people)[0]
    del model.cfg, model.dataset_meta
    model.test_cfg["flip_test"] = False
    assert_same_poses(people.on_coco(model, flip_test=True)[1], poses)
    assert model.test_cfg["flip_test"] is False and "decode" not in vars(model.head)
    assert people.on_coco(model, autocast="bfloat16", limit=1, save=None)[0].details["detections"]


def test_a_posetrack_model_brings_its_joints_and_its_box_threshold(mmpose, people):
    model = build(mmpose, "posetrack")
    result, found = people.on_posetrack(model)
    assert_same_poses(found, own_test(model, people)[0], names=("nose", "left_eye", "right_eye", *SHARED[1:]))
    assert result.details["box_threshold"] == 0.4
    assert any("head_bottom" in text for text in people.on_coco(model)[0].warnings)


@pytest.mark.parametrize("name", ["msra", "simcc"])
def test_the_bare_network_decodes_as_mmpose_does(mmpose, people, name):
    """On mmpose's own crops, since OpenCV rounds them to bytes and seeded weights have no clear peak."""
    model, crops = build(mmpose, name), []
    hook = model.backbone.register_forward_pre_hook(lambda _, inputs: crops.append(inputs[0]))
    poses = own_test(model, people)[0]
    hook.remove()

    def network(_):
        return model._forward(crops.pop(0))

    result, found = people.on_coco(network, flip_test=True, crop_size=model.cfg.codec.input_size)
    assert_same_poses(found, poses, pixels=1e-3)
    assert result.details["adapter"] == "top-down"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"person_boxes": None}, "needs boxes"),
        ({"crop_size": (288, 384)}, r"own is \(192, 256\)"),
        ({"heatmap_decoding": "dark"}, "its own codec"),
    ],
)
def test_options_that_contradict_the_model_are_refused(mmpose, people, options, message):
    with pytest.raises(gpueval.GpuevalError, match=message):
        people.on_coco(build(mmpose, "msra"), **options)
