import argparse
import fractions
import json

import numpy as np
import pytest
import torch
import torchvision

import gpueval
from gpueval import GpuevalError
from gpueval.demo.network import TinySSD
from gpueval.networks.ssd300 import SSD300
from gpueval.tasks.detection.adapters.ssd import SsdDetector
from gpueval.tasks.detection.options import Hooks
from tests.formula import formula_weights

FACTORY = "gpueval.demo.network:TinySSD"


@pytest.fixture
def saved(tmp_path):
    def save(content):
        torch.save(content, tmp_path / "weights.pth")
        return tmp_path / "weights.pth"

    return save


@pytest.mark.parametrize(
    "wrap",
    [
        lambda weights: weights,
        lambda weights: {"state_dict": {f"module.{key}": value for key, value in weights.items()}, "epoch": 3},
        lambda weights: {"model": weights, "args": argparse.Namespace(lr=0.1)},
    ],
)
def test_wrapped_checkpoints_load(saved, wrap):
    weights = TinySSD().state_dict()
    model = gpueval.load_model(FACTORY, saved(wrap(weights)))
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert not model.training


def test_keys_that_do_not_fit_are_listed(saved):
    weights = TinySSD().state_dict() | {"extra": torch.zeros(1), "loc.0.bias": torch.zeros(3)}
    del weights["conf.1.bias"]
    with pytest.raises(
        GpuevalError, match=r"Missing: conf.1.bias.\nUnexpected: extra.\nWrong shape: loc.0.bias is \[3\]"
    ):
        gpueval.load_model(FACTORY, saved(weights))


def test_a_checkpoint_with_objects_or_cut_short_is_refused(saved):
    path = saved({"model": TinySSD().state_dict(), "anything": fractions.Fraction(1, 2)})
    with pytest.raises(GpuevalError, match=r"fractions\.Fraction"):
        gpueval.load_model(FACTORY, path)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(GpuevalError, match="cut short"):
        gpueval.load_model(FACTORY, path)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("yolo", "Choose from: ssd300"),
        ("torchvision:resnet18", "fasterrcnn_resnet50_fpn"),
        ("nowhere:f", "Cannot import"),
    ],
)
def test_an_unknown_model_is_explained(name, message):
    with pytest.raises(GpuevalError, match=message):
        gpueval.load_model(name)


@pytest.mark.parametrize("name", ["ssdlite320_mobilenet_v3_large", "fasterrcnn_mobilenet_v3_large_320_fpn"])
def test_a_torchvision_checkpoint_brings_its_class_count(saved, name):
    weights = torchvision.models.get_model(name, weights=None, weights_backbone=None, num_classes=21).state_dict()
    loaded = gpueval.load_model(f"torchvision:{name}", saved({"model": weights})).state_dict()
    torch.testing.assert_close(loaded, weights, rtol=0, atol=0)


def test_ssd300_has_the_published_size():
    weights = SSD300().state_dict()
    assert (len(weights), sum(value.numel() for value in weights.values())) == (71, 26_285_486)


def test_ssd300_and_its_preprocessing_match_ssd_pytorch(cases, saved, device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    description, stored = (
        json.loads((cases("models") / "ssd300.json").read_text()),
        np.load(cases("models") / "ssd300.npz"),
    )
    model = gpueval.load_model("ssd300", saved(formula_weights(description))).to(device)
    pixels = torch.from_numpy(stored["resized_bgr"]).flip(2).to(device)
    with torch.no_grad():
        loc, conf, _ = model(SsdDetector(model, Hooks(), "auto").preprocess([pixels]))
    np.testing.assert_allclose(loc[0].cpu().numpy()[stored["rows"]], stored["loc"], rtol=0, atol=3e-4)
    np.testing.assert_allclose(conf[0].cpu().numpy()[stored["rows"]], stored["conf"], rtol=0, atol=3e-4)
