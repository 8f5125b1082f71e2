"""Each family of detectors runs with no glue, and gives what its own glue would."""

import json
import os
from collections import Counter
from functools import partial
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
import torchvision

import gpueval
from gpueval.demo.drawings import SHAPES, write_data_set
from gpueval.demo.network import CHECKPOINT
from gpueval.tasks.detection.adapters import find_adapter
from gpueval.tasks.detection.options import Detection
from gpueval.tasks.labels import LabelMap
from tests.proofs import work_done
from tests.tasks.detection.voc import data

FRAMES = 10


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("drawings")
    write_data_set(folder, FRAMES)
    return folder


@pytest.fixture
def ssd():
    return gpueval.load_model("gpueval.demo.network:TinySSD", CHECKPOINT)


def pictures(root):
    return [cv2.imread(str(path))[..., ::-1].copy() for path in sorted((root / "JPEGImages").iterdir())]


def evaluate(model, root, **options):
    return gpueval.evaluate(model, "voc07", root=root, categories=SHAPES, progress=False, **{"device": "cpu"} | options)


def assert_same_detections(result, outputs, root, **options):
    expected = gpueval.score(outputs, "voc07", root=root, categories=SHAPES, **options)
    assert result.metrics == expected.metrics and result.details["detections"] == expected.details["detections"] > 0
    for name, curve in expected.curves.items():
        assert result.curves[name]["score"] == pytest.approx(curve["score"], abs=1e-5)


@torch.no_grad()
def test_raw_ssd_outputs_equal_the_usual_glue(root, ssd):
    outputs = []
    for picture in pictures(root):
        pixels = torch.from_numpy(cv2.resize(picture, (96, 96))) - torch.tensor([123.0, 117, 104])
        loc, conf, priors = ssd(pixels.permute(2, 0, 1)[None])
        rows = gpueval.ops.ssd_detect(loc, conf.softmax(2), priors)[0]
        real, scale = rows[..., 0] > 0, torch.tensor(picture.shape[1::-1] * 2)
        outputs.append({"boxes": rows[real][:, 1:] * scale, "scores": rows[real][:, 0], "labels": real.nonzero()[:, 0]})
    result = evaluate(ssd, root)
    assert_same_detections(result, outputs, root)
    assert result.metrics["mAP"] > 0.8 and result.details["adapter"] == "ssd"


class Ending(torch.nn.Module):
    size = 96

    def __init__(self, network, ending):
        super().__init__()
        self.network, self.ending = network, ending

    def forward(self, images):
        return self.ending(*self.network(images))


@pytest.mark.parametrize(
    "ending",
    [
        lambda loc, conf, priors: (loc, conf, priors),
        lambda loc, conf, priors: (loc, conf.softmax(2).flatten(0, 1), priors),
        lambda loc, conf, priors: gpueval.ops.ssd_detect(loc, conf.softmax(2), priors),
    ],
    ids=["logits", "softmax", "detect"],
)
def test_every_ending_of_an_ssd_gives_the_same(root, ssd, ending):
    assert evaluate(Ending(ssd, ending), root).metrics == evaluate(ssd, root).metrics


def test_an_ssd_that_takes_the_list_keeps_its_own_preprocessing(root, ssd):
    def own_transform(images):
        pictures = [cv2.resize((image * 255).round().byte().permute(1, 2, 0).numpy(), (96, 96)) for image in images]
        return ssd((torch.from_numpy(np.stack(pictures)) - torch.tensor([123.0, 117, 104])).permute(0, 3, 1, 2))

    def asserting(images):
        assert isinstance(images, torch.Tensor)
        return ssd(images)

    expected = evaluate(ssd, root).metrics
    assert evaluate(own_transform, root).metrics == expected
    with pytest.raises(gpueval.GpuevalError, match="gets 300 x 300 pixels"):
        evaluate(asserting, root)
    with pytest.raises(gpueval.GpuevalError, match="must be a module or a function"):
        evaluate(ssd.state_dict(), root)


def test_ssd_on_both_backends(root, ssd, target):
    result = evaluate(ssd, root, limit=4, **target._asdict())
    assert result.metrics == evaluate(ssd, root, limit=4, device=target.device, backend="torch").metrics


@pytest.mark.triton_on_cpu
def test_an_ssd_batch_needs_no_host_read(root, ssd):
    few, many = (work_done(lambda n=n: evaluate(ssd, root, limit=4, batch_size=n, backend="triton")) for n in (2, 1))
    assert few["host reads"] == many["host reads"] and few["launches"] < many["launches"]


def test_nan_weights_are_an_error(root, ssd):
    ssd.conf[0].bias.data[1] = torch.nan
    with pytest.raises(gpueval.GpuevalError, match="Frame 000001: scores hold NaN"):
        evaluate(ssd, root)


def test_a_models_own_error_is_not_hidden(root):
    with pytest.raises(AttributeError, match="no_such_thing"):
        evaluate(lambda images: images.no_such_thing, root)


@torch.no_grad()
def test_a_torchvision_detector(root):
    torch.manual_seed(0)
    settings = {"weights_backbone": None, "num_classes": 4, "min_size": 96, "rpn_post_nms_top_n_test": 20}
    model = torchvision.models.detection.fasterrcnn_mobilenet_v3_large_320_fpn(rpn_score_thresh=0, **settings).eval()
    outputs = [model([torch.from_numpy(picture).permute(2, 0, 1) / 255])[0] for picture in pictures(root)]
    result = evaluate(model, root, batch_size=1)
    assert_same_detections(result, outputs, root)
    assert result.details["adapter"] == "torchvision"


@torch.no_grad()
def test_a_hugging_face_detector(root, tmp_path):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    names = dict(enumerate(["Square", "zebra", "circle", "triangle"]))
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.YolosConfig(image_size=[64, 64], id2label=names, initializer_range=1.0, **sizes)
    model = transformers.YolosForObjectDetection(config).eval()
    processor = transformers.YolosImageProcessor(size={"shortest_edge": 64, "longest_edge": 96})
    for part in (model, processor):
        part.save_pretrained(tmp_path)
    outputs = [
        processor.post_process_object_detection(
            model(**processor(picture, return_tensors="pt")), 0, [picture.shape[:2]]
        )[0]
        for picture in pictures(root)
    ]
    result = evaluate(f"hf:{tmp_path}", root)
    assert_same_detections(result, outputs, root, classes=names)
    assert result.details["dropped_classes"] == ["zebra"] and any("zebra" in text for text in result.warnings)

    adapter = find_adapter(model, Detection(processor=processor), "torch")
    sample, _ = adapter.prepare(picture := pictures(root)[0])
    assert adapter.name == "huggingface" and sample["pixel_values"].dtype == torch.uint8  # until it is on the device
    ((_, stack),) = adapter.preprocess([sample])
    assert stack["pixel_values"].equal(processor(picture, return_tensors="pt")["pixel_values"])

    buffers = {"logits": torch.empty(FRAMES, 100, 5), "pred_boxes": torch.empty(FRAMES, 100, 4)}

    def as_a_cuda_graph_does(_, __, output):
        return type(output)(**{key: buffer[: len(output[key])].copy_(output[key]) for key, buffer in buffers.items()})

    model.register_forward_hook(as_a_cuda_graph_does)
    assert evaluate(model, root, processor=processor, batch_size=FRAMES).metrics == result.metrics


@pytest.mark.hub
def test_detr_on_real_photographs(cases, tmp_path):
    from gpueval.cli.commands import main

    def run(*flags):
        root, out = cases("voc") / "voc07-images", tmp_path / "out.json"
        assert (
            main(["run", "voc07", "--model", "hf:facebook/detr-resnet-50", f"--root={root}", f"--json={out}", *flags])
            == 0
        )
        return json.loads(out.read_text())

    whole = run()
    assert whole["metrics"]["mAP"] == pytest.approx(0.65, abs=0.05)
    assert whole["metrics"]["AP/aeroplane"] > 0.5 and "zebra" in whole["details"]["dropped_classes"]


@pytest.mark.parametrize("do_normalize", [True, False])
def test_a_processor_that_pads_passes_its_mask_on(root, do_normalize):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"])
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 16, "decoder_ffn_dim": 16}
    config = transformers.DetrConfig(
        backbone_config=backbone, id2label=dict(enumerate(SHAPES)), init_std=0.5, num_queries=9, **sizes
    )
    model = transformers.DetrForObjectDetection(config).eval()
    processor = transformers.DetrImageProcessor(
        size={"max_height": 48, "max_width": 48}, pad_size={"height": 64, "width": 96}, do_normalize=do_normalize
    )
    masks = []
    model.register_forward_pre_hook(lambda _, __, inputs: masks.append(inputs.get("pixel_mask")), with_kwargs=True)
    outputs = [
        processor.post_process_object_detection(model(**processor(own, return_tensors="pt")), 0, [own.shape[:2]])[0]
        for own in pictures(root)
    ]
    result = evaluate(model, root, processor=processor, batch_size=4)
    assert torch.cat(masks[FRAMES:]).sum() == torch.cat(masks[:FRAMES]).sum() < FRAMES * 64 * 96
    assert_same_detections(result, outputs, root, classes=config.id2label)


@pytest.fixture
def detr():
    return gpueval.load_model("hf:facebook/detr-resnet-50")


def on_photographs(model, cases, **options):
    return gpueval.evaluate(model, "voc07", root=cases("voc") / "voc07-images", progress=False, **options)


@pytest.mark.hub
def test_detr_needs_no_more_passes_than_its_shapes_demand(detr, cases):
    passes = []

    def count(pixel_values):
        passes.append([image.shape for image in pixel_values])
        return SimpleNamespace(
            logits=torch.zeros(len(pixel_values), 1, 92), pred_boxes=torch.ones(len(pixel_values), 1, 4)
        )

    detr.forward = count
    on_photographs(detr, cases, device="cpu")
    assert list(map(len, passes)) == [1] * 32
    passes.clear()
    on_photographs(detr, cases, device="cpu", batch_size=8)
    images = Counter(shape for shapes in passes for shape in shapes)
    assert images.total() == 32 and len(passes) == sum(-(-number // 8) for number in images.values())


@pytest.mark.hub
@pytest.mark.parametrize("name", ["hf:facebook/detr-resnet-50", "ssd300"])
@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.triton_on_cpu), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_both_backends_give_the_same_detections_on_real_photographs(cases, tmp_path, name, device):
    """SSD300 has seeded weights. `GPUEVAL_PHOTOGRAPHS=32` takes all."""
    torch.manual_seed(0)
    model, limit = gpueval.load_model(name), int(os.environ.get("GPUEVAL_PHOTOGRAPHS", "3"))
    run = partial(on_photographs, model, cases, device=device, limit=limit)
    results = [run(backend="torch", save=tmp_path / "torch")]
    launches = work_done(lambda: results.append(run(backend="triton", save=tmp_path / "triton")))["launches"]
    np.testing.assert_equal(results[1].metrics, results[0].metrics)
    ours, theirs = (
        [path.read_text() for path in sorted((tmp_path / own).glob("*.txt"))] for own in ("triton", "torch")
    )
    assert ours == theirs and any(ours) and launches >= (6 if name == "ssd300" else 3)


def test_cocos_names_find_vocs_classes(tmp_path):
    theirs = ["airplane", "motorcycle", "couch", "tv", "dining table", "potted plant"]
    ours, box = ["aeroplane", "motorbike", "sofa", "tvmonitor", "diningtable", "pottedplant"], [1, 1, 9, 9]
    root = data.write_data_set(tmp_path, [(0, label, False, box) for label in range(6)], 1, names=ours)
    found = data.as_dicts([(0, label, 0.5, box) for label in range(6)], 1)
    metrics = gpueval.score(found, "voc07", root=root, classes=[None, *theirs]).metrics
    assert [metrics[f"AP/{name}"] for name in ours] == [1] * 6


def test_synonyms_between_slashes_find_their_own_class():
    names = ["bow/bow weapon", "fish", "fish/fish food", "speaker/speaker stereo equipment", "aerosol can/spray can"]
    categories = ["bow_(weapon)", "fish", "fish_(food)", "speaker_(stero_equipment)", "aerosol_can"]
    assert LabelMap(names, categories).targets == [0, 1, 2, 3, 4]
    assert LabelMap(names, ["aerosol_can", "fish", "bow_(weapon)"]).targets == [2, 1, -1, -1, 0]
