"""ONNX files give the detections of the models that they were exported from."""

import pytest
import torch

import gpueval
from gpueval.demo.network import CHECKPOINT
from tests.photographs import NAMES, assert_same
from tests.tasks.detection.networks import TinyYolo, torchvision_detector

pytestmark = pytest.mark.toolkit


@pytest.fixture(autouse=True)
def onnxruntime(package):
    return package("onnxruntime")


@pytest.mark.parametrize("family", ["ssd", "yolo"])
def test_a_network_that_takes_a_stack(onnxruntime, photographs, tmp_path, family):
    model = TinyYolo().eval() if family == "yolo" else gpueval.load_model("gpueval.demo.network:TinySSD", CHECKPOINT)
    torch.onnx.export(model, (torch.zeros(1, 3, 96, 96),), path := tmp_path / "model.onnx")
    eager = photographs.detections(model, image_size=96)
    assert_same(photographs.detections(path, batch_size=1), eager, least=20)
    assert_same(photographs.detections(onnxruntime.InferenceSession(path), batch_size=4), eager, least=20)


@pytest.mark.parametrize("name", ["FasterRCNN", "RetinaNet"])
@pytest.mark.parametrize("example", [[torch.rand(3, 200, 300)], torch.rand(1, 3, 200, 300)], ids=["list", "stack"])
def test_a_torchvision_detector(photographs, tmp_path, name, example):
    model, first = torchvision_detector(name), 1 if isinstance(example, list) else 2
    free = {"input_names": ["image"], "dynamic_axes": {"image": {first: "height", first + 1: "width"}}}
    torch.onnx.export(model, (example,), path := tmp_path / "model.onnx", dynamo=False, **free)
    eager = photographs.detections(model.eval(), batch_size=1)
    for batch_size in (1, 4):
        assert_same(photographs.detections(path, batch_size=batch_size), eager)


def test_a_hugging_face_detector_with_its_processor(package, photographs, tmp_path):
    transformers = package("transformers")
    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"])
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    names = dict(enumerate(NAMES))
    config = transformers.DetrConfig(backbone_config=backbone, id2label=names, init_std=0.3, num_queries=12, **sizes)
    model = transformers.DetrForObjectDetection(config).eval()
    processor = transformers.DetrImageProcessor(size={"height": 48, "width": 64})
    inputs = {"pixel_values": torch.zeros(1, 3, 48, 64), "pixel_mask": torch.ones(1, 48, 64, dtype=torch.int64)}
    torch.onnx.export(model, (), path := tmp_path / "model.onnx", kwargs=inputs)
    eager = photographs.detections(model, processor=processor)
    for batch_size in (1, 4):
        assert_same(photographs.detections(path, processor=processor, classes=names, batch_size=batch_size), eager)
