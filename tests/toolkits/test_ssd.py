"""ssd.pytorch's own network, transform and Detect layer, and the SSD512 of lufficc/SSD."""

import sys
from importlib import import_module

import cv2
import pytest
import torch

import gpueval
from tests.photographs import NAMES, as_records, assert_same

pytestmark = [pytest.mark.toolkit, pytest.mark.filterwarnings("ignore:An output with one or more elements")]


@pytest.fixture
def only(checkout, monkeypatch):
    """Both projects call a module `ssd`, so each is on the path for one test."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield checkout
    for name in [name for name in sys.modules if name.partition(".")[0] in ("ssd", "data", "layers")]:
        del sys.modules[name]


def seeded(model):
    torch.manual_seed(0)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d):
            is_head = layer.out_channels in (16, 24)
            torch.nn.init.normal_(layer.weight, std=(2 / layer.weight[0].numel()) ** 0.5 / (100 if is_head else 1))
    return model.eval()


@torch.no_grad()
def test_ssd_pytorch(only, photographs, tmp_path, monkeypatch):
    only("ssd.pytorch")
    monkeypatch.setenv("HOME", str(tmp_path))  # it reads this file on import
    (tmp_path / "data/coco").mkdir(parents=True)
    (tmp_path / "data/coco/coco_labels.txt").touch()
    transform = import_module("data").BaseTransform(300, (104, 117, 123))
    model = seeded(import_module("ssd").build_ssd("test", 300, len(NAMES) + 1))
    torch.save(model.state_dict(), tmp_path / "ssd.pth")

    theirs = []
    with monkeypatch.context() as patch:
        patch.setattr(model, "detect", model.detect.forward)  # torch refuses to call an autograd Function this old
        for path in photographs.paths[1:5]:
            height, width, _ = (image := cv2.imread(str(path))).shape
            rows = model(torch.from_numpy(transform(image)[0][:, :, (2, 1, 0)]).permute(2, 0, 1)[None])[0]
            found = rows[rows[..., 0] > 0]
            boxes = found[:, 1:] * torch.tensor([width, height] * 2)
            theirs.append({"boxes": boxes, "scores": found[:, 0], "labels": (rows[..., 0] > 0).nonzero()[:, 0]})
    for own, batch_size in ((model, 1), (model, 4), (gpueval.load_model("ssd300", tmp_path / "ssd.pth"), 4)):
        ours = photographs.detections(own, batch_size=batch_size, limit=5)
        ours = [one | {"image_id": one["image_id"] - 1} for one in ours if one["image_id"] > 1]
        assert_same(ours, as_records(theirs, first_label=1))


@torch.no_grad()
def test_ssd512(only, photographs, tmp_path, monkeypatch):
    folder = only("SSD")
    pytest.importorskip("yacs")
    monkeypatch.setattr("torchvision.__version__", "0.9")  # which it compares as text
    config = import_module("ssd.config").cfg.clone()
    config.merge_from_file(folder / "configs/vgg_ssd512_voc0712.yaml")
    config.MODEL.BACKBONE.PRETRAINED, config.MODEL.PRIORS.MAX_SIZES[-1] = False, 537.6  # the paper's, for its 537.65
    model = seeded(import_module("ssd.modeling.detector").build_detection_model(config))
    names = {
        "backbone.": "",
        "l2_norm": "L2Norm",
        "box_head.predictor.": "",
        "cls_headers": "conf",
        "reg_headers": "loc",
    }
    weights = model.state_dict()
    for theirs, ours in names.items():
        weights = {key.replace(theirs, ours): value for key, value in weights.items()}
    torch.save(weights, tmp_path / "ssd.pth")

    image = torch.from_numpy(cv2.resize(photographs.pictures()[0], (512, 512))).permute(2, 0, 1)[None] - 117.0
    loc, conf, priors = gpueval.load_model("ssd512", tmp_path / "ssd.pth")(image)
    torch.testing.assert_close((conf, loc), model.box_head.predictor(model.backbone(image)), atol=3e-4, rtol=0)
    torch.testing.assert_close(priors, import_module("ssd.modeling.anchors.prior_box").PriorBox(config)())
