import argparse
import fractions
import json
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision

import gpueval
from gpueval import GpuevalError
from gpueval.demo.network import TinySSD
from gpueval.networks.ssd import SSD300, SSD512
from gpueval.tasks.detection.adapters.ssd import SsdDetector
from gpueval.tasks.detection.options import Hooks
from tests.formula import formula_weights

FACTORY = "gpueval.demo.network:TinySSD"


def prefixed(prefix, weights):
    return {prefix + key: value for key, value in weights.items()}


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
        lambda weights: {"model": weights, "args": argparse.Namespace(lr=0.1, out=Path("runs"))},
        lambda weights: {"net": weights, "best": np.float64(0.7), "ap": np.ones(3, np.float32), "epoch": np.int64(3)},
        lambda weights: {"model_state": prefixed("_orig_mod.module.", weights), "model": {"name": "ssd"}},
        lambda weights: {"ema": {"module": weights, "updates": 9}},
        lambda weights: {"ema": prefixed("module.", weights) | {"n_averaged": torch.tensor(9)}},
        lambda weights: {"state_dict": prefixed("model._orig_mod.", weights) | {"criterion.weight": torch.ones(1)}},
    ],
)
@pytest.mark.filterwarnings("error")
def test_wrapped_checkpoints_load(saved, wrap):
    weights = TinySSD().state_dict()
    model = gpueval.load_model(FACTORY, saved(wrap(weights)))
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert not model.training


@pytest.mark.parametrize(
    "wrap",
    [
        lambda plain, averaged: {"ema": averaged, "model": plain},
        lambda plain, averaged: {"state_dict": prefixed("ema.module.", averaged) | prefixed("model.", plain)},
    ],
)
def test_a_second_set_of_weights_is_named_and_can_be_chosen(saved, wrap):
    plain, averaged = TinySSD().state_dict(), TinySSD().state_dict()
    path = saved(wrap(plain, averaged))
    with pytest.warns(gpueval.GpuevalWarning, match="under 'model'.*also has 'ema.*checkpoint_key"):
        torch.testing.assert_close(gpueval.load_model(FACTORY, path).state_dict(), plain, rtol=0, atol=0)
    chosen = gpueval.load_model(FACTORY, path, checkpoint_key="ema")
    torch.testing.assert_close(chosen.state_dict(), averaged, rtol=0, atol=0)
    with pytest.raises(GpuevalError, match=r"no weights under 'best'. Choose from: .*ema"):
        gpueval.load_model(FACTORY, path, checkpoint_key="best")


def tied():
    layer = torch.nn.Linear(2, 2)
    return torch.nn.Sequential(layer, torch.nn.Linear(2, 2), layer)


def test_safetensors_load_with_their_shared_layers(tmp_path):
    safetensors.torch.save_model(model := tied(), path := tmp_path / "model.safetensors")
    loaded = gpueval.load_model(f"{__name__}:tied", path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(GpuevalError, match="cut short"):
        gpueval.load_model(f"{__name__}:tied", path)


def test_a_checkpoints_code_runs_only_when_allowed(saved, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    model = TinySSD()
    for content in ({"model": model.state_dict(), "extra": MakesFolder()}, model):
        with pytest.raises(GpuevalError, match=r"allow_pickle=True \(--allow-pickle\)"):
            gpueval.load_model(FACTORY, path := saved(content))
    assert not (tmp_path / "made").exists()
    loaded = gpueval.load_model(FACTORY, path, allow_pickle=True)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_later_pickle_protocol_names_the_opt_in(tmp_path):
    torch.save(weights := tied().state_dict(), path := tmp_path / "last.pt", pickle_protocol=4)
    with pytest.raises(gpueval.GpuevalError, match=r"pickle_protocol=4.*allow_pickle=True"):
        gpueval.load_model(f"{__name__}:tied", path)
    torch.testing.assert_close(gpueval.load_model(f"{__name__}:tied", path, allow_pickle=True).state_dict(), weights)


def test_the_copies_beside_mmcvs_averaged_weights_are_passed_over(saved):
    weights = tied().state_dict()
    path = saved({"state_dict": weights | {f"ema_{key.replace('.', '_')}": own + 1 for key, own in weights.items()}})
    torch.testing.assert_close(gpueval.load_model(f"{__name__}:tied", path).state_dict(), weights)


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


def test_ssd512_has_the_published_priors_and_takes_its_class_count(saved):
    model = gpueval.load_model("ssd512", saved({"state_dict": prefixed("model.", SSD512(5).state_dict())}))
    loc, conf, priors = model.to("meta")(torch.zeros(1, 3, 512, 512, device="meta"))
    assert (loc.shape, conf.shape, priors.shape) == ((1, 24_564, 4), (1, 24_564, 5), (24_564, 4))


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
