"""TorchScript and `torch.export` give the eager model's detections, and a raw head those of the usual script."""

import math

import cv2
import numpy as np
import pytest
import torch
import torchvision

import gpueval
from gpueval.demo.network import CHECKPOINT
from gpueval.ops.resizing import resize_bytes
from tests.photographs import NAMES, as_records, assert_same
from tests.tasks.detection.networks import TinyYolo, torchvision_detector

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning")
SIDE = 96


def saved(model, path):
    (torch.export.save if path.suffix == ".pt2" else torch.jit.save)(model, path)
    return path


def free_batch(model, example):
    return torch.export.export(model, (example,), dynamic_shapes=({0: torch.export.Dim("batch")},))


FORMS = {
    "traced": lambda model, example, _: torch.jit.trace(model, example),
    "frozen": lambda model, example, _: torch.jit.freeze(torch.jit.trace(model, example)),
    "frozen file": lambda model, example, at: saved(torch.jit.freeze(torch.jit.trace(model, example)), at / "m.pt"),
    "program": lambda model, example, _: torch.export.export(model, (example,)),
    "program's module": lambda model, example, _: free_batch(model, example).module(),
    "program file": lambda model, example, at: saved(free_batch(model, example), at / "m.pt2"),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("family", ["ssd", "yolo"])
def test_an_export_gives_the_eager_detections(photographs, tmp_path, family, form):
    model = TinyYolo().eval() if family == "yolo" else gpueval.load_model("gpueval.demo.network:TinySSD", CHECKPOINT)
    eager = photographs.detections(model, image_size=SIDE)
    exported = FORMS[form](model, torch.zeros(3, 3, SIDE, SIDE), tmp_path)
    size = {} if "program" in form else {"image_size": SIDE}  # a program knows its own
    for batch_size in (1, 4):
        assert_same(photographs.detections(exported, batch_size=batch_size, **size), eager, least=20)


@pytest.mark.parametrize(
    ("name", "benchmark", "key"), [("MaskRCNN", "coco-segm", "segmentation"), ("RetinaNet", "coco", "bbox")]
)
def test_a_scripted_torchvision_detector(photographs, tmp_path, name, benchmark, key):
    model = torchvision_detector(name)
    model.transform.fixed_size = (160, 128)
    scripted = torch.jit.script(model)
    for batch_size, form in ((1, scripted), (4, saved(scripted, tmp_path / "model.pt"))):
        eager = photographs.detections(model, benchmark, batch_size=batch_size)
        assert_same(photographs.detections(form, benchmark, batch_size=batch_size), eager, key)


@torch.no_grad()
def test_a_scripted_detector_resizes_as_it_does_when_deployed(photographs):
    """Its script finds the scale in float32, which makes 375 rows 127 where the eager model makes them 128."""
    scripted = torch.jit.script(torchvision_detector("FasterRCNN"))
    own = [scripted([torch.from_numpy(picture).permute(2, 0, 1) / 255])[1][0] for picture in photographs.pictures()]
    assert_same(photographs.detections(scripted, batch_size=1), as_records(own, first_label=1))


class OfAList(TinyYolo):
    """`torch.export` cannot take torchvision's own detectors, whose sizes depend on the data."""

    def forward(self, images):
        rows = [TinyYolo.forward(self, image[None, :, :SIDE, :SIDE])[0].T[:30] for image in images]
        boxes = [torchvision.ops.box_convert(own[:, :4], "cxcywh", "xyxy") for own in rows]
        return [
            {"boxes": box, "scores": own[:, 4], "labels": own[:, 4:].argmax(1) + 1}
            for box, own in zip(boxes, rows, strict=True)
        ]


def test_a_program_for_a_list_of_one_size(photographs):
    model, picture = OfAList().eval(), photographs.pictures()[0]
    program = torch.export.export(model, ([torch.from_numpy(picture).permute(2, 0, 1).contiguous() / 255],))
    assert_same(photographs.detections(program, limit=3), photographs.detections(model, limit=3))
    with pytest.raises(gpueval.GpuevalError, match="exported for a height and width of"):
        photographs.evaluate(program)


def test_a_size_that_an_export_cannot_take_is_named(photographs):
    program = torch.export.export(TinyYolo().eval(), (torch.zeros(1, 3, SIDE, SIDE),))
    with pytest.raises(gpueval.GpuevalError, match=r"exported for inputs of shape \[3, 96, 96\].*\[3, 64, 64\]"):
        photographs.evaluate(program, image_size=64)
    traced = torch.jit.trace(torch.nn.Linear(SIDE, 4), torch.zeros(1, 3, SIDE, SIDE))
    with pytest.raises(gpueval.GpuevalError, match=r"On a stack \[1, 3, 640, 640\] it fails.*image_size="):
        photographs.evaluate(traced)


def test_a_pose_network_gives_its_crop_size_and_asks_for_boxes(photographs):
    network, boxes = torch.nn.Conv2d(3, 17, 4, 4).eval(), {"person_boxes": "ground-truth"}
    program = torch.export.export(network, (torch.zeros(2, 3, 64, 48),))
    eager = photographs.detections(network, "coco-keypoints", crop_size=(48, 64), **boxes)
    assert_same(photographs.detections(program, "coco-keypoints", **boxes), eager, "keypoints", least=6)
    with pytest.raises(gpueval.GpuevalError, match="person_boxes="):
        photographs.evaluate(network, "coco-keypoints")


def test_a_frozen_part_inside_a_module(photographs):
    model = TinyYolo().eval()
    outer = torch.nn.Sequential(torch.jit.freeze(torch.jit.trace(model, torch.zeros(1, 3, SIDE, SIDE))))
    assert_same(photographs.detections(outer, image_size=SIDE), photographs.detections(model, image_size=SIDE))
    assert outer.training


@torch.no_grad()
def usual_script(model, picture):
    height, width = picture.shape[:2]
    inner = [math.ceil(side * SIDE / max(height, width)) for side in (width, height)]
    left, top = ((SIDE - side) // 2 for side in inner)
    canvas = np.full((SIDE, SIDE, 3), 114, np.uint8)
    canvas[top : top + inner[1], left : left + inner[0]] = cv2.resize(picture, inner)
    rows = model(torch.from_numpy(canvas).permute(2, 0, 1)[None] / 255)[0]
    rows, scores = (rows.T, rows.T[:, 4:]) if model.version == 8 else (rows, rows[:, 5:] * rows[:, 4:5])
    anchors, labels = (scores > 0.001).nonzero().T
    boxes, scores = torchvision.ops.box_convert(rows[anchors, :4], "cxcywh", "xyxy"), scores[anchors, labels]
    kept = torchvision.ops.boxes._batched_nms_vanilla(boxes, scores, labels, 0.7)[:40]
    boxes = (boxes[kept] - torch.tensor([left, top] * 2)) * torch.tensor([width / inner[0], height / inner[1]] * 2)
    boxes = torchvision.ops.clip_boxes_to_image(boxes, (height, width))
    return {"boxes": boxes, "scores": scores[kept], "labels": labels[kept]}


@pytest.mark.parametrize("version", [8, 5])
def test_a_raw_head_equals_the_usual_script(photographs, target, version):
    model = TinyYolo(version).eval()
    theirs = as_records([usual_script(model, picture) for picture in photographs.pictures()[2:5]])
    ours = photographs.detections(model, image_size=SIDE, max_per_image=40, limit=5, **target._asdict())
    assert_same([own | {"image_id": own["image_id"] - 2} for own in ours if own["image_id"] > 2], theirs)


def test_a_raw_head_gets_640_pixels_by_default(photographs):
    details = photographs.evaluate(TinyYolo(), limit=1, score_threshold=0.3).details
    assert (details["adapter"], details["image_size"]) == ("yolo", 640)


@pytest.mark.parametrize("seed", range(12))
def test_bytes_are_resized_as_by_opencv(seed, device):
    random = np.random.default_rng(seed)
    height, width, *size = random.integers(1, 90, 4).tolist()
    height, width = (size[0] * 2, size[1] * 2) if seed == 0 else (height, width)
    image = random.integers(0, 256, (height, width, 3), np.uint8)
    ours = resize_bytes(torch.from_numpy(image).to(device), *size)
    np.testing.assert_array_equal(ours.cpu(), cv2.resize(image, size[::-1]))


class Unknown(TinyYolo):
    def forward(self, images):
        return {"maps": (super().forward(images)[:, :2], images.mean())}


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (
            Unknown(),
            {},
            r"(?s)no known family.*maps: a tuple of 2 \(a tensor of shape \[1, 2, 8400\].*decode=.*preprocess=",
        ),
        (lambda images: torch.zeros(len(images), 7), {}, r"(?s)tensor of shape \[6, 7\].*decode=.*preprocess="),
        (TinyYolo(), {"classes": NAMES[:2]}, "3 class channels, and there are 2 names"),
        (TinyYolo(), {"benchmark": "coco-segm"}, "no masks or keypoints"),
        (Unknown(), {"preprocess": "yolo"}, "Expected a YOLO's"),
        (lambda images: [{"boxes": [], "scores": [], "labels": []}] * 6, {"nms_threshold": 0.5}, "no effect"),
        (lambda images: TinyYolo()(images) * torch.nan, {"image_size": SIDE}, "NaN"),
        ("nowhere.onnx", {}, "no model file"),
        (str(CHECKPOINT), {}, "no exported model.*checkpoint"),
    ],
)
def test_what_cannot_run_is_explained(photographs, model, options, message):
    with pytest.raises(gpueval.GpuevalError, match=message):
        photographs.evaluate(model, **options)
