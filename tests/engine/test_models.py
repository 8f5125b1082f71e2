"""The model comes back unharmed."""

import pytest
import torch
from torch import nn


class Wrapped(nn.Module):
    """The scene's detector, after a layer whose output it ignores."""

    def __init__(self, detector, layer):
        super().__init__()
        self.detector, self.layer = detector, layer

    def forward(self, images):
        self.layer(self.detector.gain.expand(2))
        return self.detector(images)


class Caching(nn.Linear):
    grid = None

    def forward(self, values):
        self.grid = torch.arange(2.0, device=values.device) if self.grid is None else self.grid
        return super().forward(values) * self.grid


class Lora(nn.Linear):
    """Merges its adapter in `train(False)`, as loralib's layers do."""

    def __init__(self):
        super().__init__(2, 2)
        self.adapter, self.merged = nn.Parameter(torch.ones(2, 2)), False

    def train(self, mode=True):
        if self.merged == mode:
            self.weight.data += -self.adapter.data if mode else self.adapter.data
            self.merged = not mode
        return super().train(mode)

    def forward(self, values):
        return super().forward(values) + (0 if self.merged else values @ self.adapter)


def test_training_goes_on_with_a_tensor_cached_during_evaluation(scene):
    model = Wrapped(scene.model, Caching(2, 2))
    scene.evaluate(model, device="cpu")
    model.layer(torch.ones(2)).sum().backward()
    assert model.layer.weight.grad.tolist() == [[0, 0], [1, 1]]


def test_a_lora_adapter_goes_on_learning_and_frozen_parts_stay_frozen(scene):
    model = Wrapped(scene.model, nn.Sequential(Lora(), Lora(), nn.Dropout()))
    model.layer[1:].eval()
    model.layer[1].requires_grad_(False)
    before = [part.training for part in model.modules()]
    scene.evaluate(model)
    assert [part.training for part in model.modules()] == before
    assert [layer.merged for layer in model.layer[:2]] == [False, True]
    model.layer(torch.ones(2)).sum().backward()
    assert model.layer[0].adapter.grad is not None and model.layer[1].weight.grad is None


def test_a_train_method_that_unfreezes_weights_does_not_get_to(scene):
    class Thawing(nn.Linear):
        def train(self, mode=True):
            return super().train(mode).requires_grad_(mode)

    model = Wrapped(scene.model, Thawing(2, 2))
    model.layer.bias.requires_grad_(False)
    scene.evaluate(model)
    assert model.layer.weight.requires_grad and not model.layer.bias.requires_grad


@pytest.mark.parametrize("nested", [False, True])
def test_ultralytics_training_run_is_never_started(scene, nested):
    class Yolo(Wrapped):
        def train(self, trainer=None, **settings):
            raise AssertionError("a training run was started")

        def forward(self, images):
            assert not self.training and self.layer.merged
            return super().forward(images)

    yolo = Yolo(scene.model, Lora())
    assert scene.evaluate(nn.Sequential(yolo) if nested else yolo).metrics["mAP"] == scene.expected
    assert yolo.training and not yolo.layer.merged
