"""Hugging Face's ViTPose, against its processor's own steps and pycocotools."""

import numpy as np
import pytest
import torch
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import gpueval
from gpueval.structures.joints import ORDERS
from tests.toolkits import poses as shared
from tests.toolkits.poses import SHARED, assert_same_poses, seeded

pytestmark, people = pytest.mark.toolkit, shared.people

SIZE = {"height": 64, "width": 48}
FLIP_PAIRS = torch.arange(1, 17).view(8, 2)
LABELS = [name.replace("left", "L").replace("right", "R").title() for name in ORDERS["coco"]]


def build(transformers, experts=1, simple=True, labels=LABELS):
    layers = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "out_indices": [1]}
    backbone = transformers.VitPoseBackboneConfig(image_size=[64, 48], num_experts=experts, part_features=4, **layers)
    names = dict(enumerate(labels))
    config = transformers.VitPoseConfig(backbone_config=backbone, use_simple_decoder=simple, id2label=names)
    torch.manual_seed(0)
    model = seeded(transformers.VitPoseForPoseEstimation(config))
    # On a map with no positive value the processor reads the map before it, which may be another person's.
    with torch.no_grad():
        model.head.conv.weight /= model(torch.randn(1, 3, 64, 48), torch.tensor([0])).heatmaps.std()
        model.head.conv.bias += 2
    return model


def own_inference(model, processor, people, flip=False):
    """As the model card has it, and rescored as in HRNet's paper. Each frame's last box repeats its first."""
    rows = []
    for image in people.images:
        found = [box for box in people.boxes if box["image_id"] == image["id"]][:-1]
        boxes, expert = [[box["bbox"] for box in found]], torch.zeros(len(found), dtype=torch.int64)
        crops = processor(Image.open(people.path(image)), boxes=boxes, return_tensors="pt")["pixel_values"]
        with torch.no_grad():
            output = model(crops, dataset_index=expert)
            if flip:
                output.heatmaps = (output.heatmaps + model(crops.flip(3), expert, FLIP_PAIRS).heatmaps) / 2
        for box, pose in zip(found, processor.post_process_pose_estimation(output, boxes)[0], strict=True):
            points, scores = np.c_[pose["keypoints"], pose["scores"]], pose["scores"]
            score = box["score"] * float(scores[scores > 0.2].mean())
            rows.append(
                {"image_id": image["id"], "category_id": 1, "keypoints": points.ravel().tolist(), "score": score}
            )
    return rows


@pytest.mark.parametrize(("flip", "experts", "simple"), [(False, 1, True), (True, 1, False), (True, 3, True)])
def test_poses_are_the_processors_own_and_ap_is_pycocotools(package, people, flip, experts, simple):
    transformers = package("transformers")
    model = build(transformers, experts, simple)
    poses = own_inference(model, transformers.VitPoseImageProcessor(size=SIZE), people, flip)
    people.label_near(poses)
    scorer = COCOeval(truth := COCO(people.annotations), truth.loadRes([dict(pose) for pose in poses]), "keypoints")
    scorer.evaluate()
    scorer.accumulate()
    scorer.summarize()
    for batch_size in (1, 4):
        result, found = people.on_coco(model, flip_test=flip, batch_size=batch_size, num_workers=batch_size // 4)
        assert_same_poses(found, poses)
        assert result.metrics["AP"] == pytest.approx(scorer.stats[0], abs=1e-12) and 0.05 < scorer.stats[0] < 0.95
        tracked, found = people.on_posetrack(model, flip_test=flip, batch_size=batch_size)
        assert_same_poses(found, poses, names=SHARED)
    assert result.details["adapter"] == tracked.details["adapter"] == "vitpose"


def test_the_processor_that_was_saved_or_passed_is_used(package, people, tmp_path):
    transformers = package("transformers")
    model, processor = build(transformers), transformers.VitPoseImageProcessor(size=SIZE, image_mean=[0.1, 0.5, 0.9])
    poses = own_inference(model, processor, people)
    assert_same_poses(people.on_posetrack(model, processor=processor)[1], poses, names=SHARED)
    for part in (model, processor):
        part.save_pretrained(tmp_path / "saved")
    loaded = seeded(type(model).from_pretrained(tmp_path / "saved"))
    assert_same_poses(people.on_coco(loaded)[1], own_inference(loaded, processor, people))


def test_joints_are_picked_by_their_names(package, people):
    transformers = package("transformers")
    model = build(transformers, labels=["Sternum", *LABELS[::-1]])
    poses = own_inference(model, transformers.VitPoseImageProcessor(size=SIZE), people)
    for pose in poses:
        pose["keypoints"] = np.reshape(pose["keypoints"], (18, 3))[:0:-1]
    assert_same_poses(people.on_posetrack(model)[1], poses, names=SHARED)
    found = people.on_coco(model)[1]
    assert_same_poses([{key: row[key] for key in ("image_id", "keypoints")} for row in found], poses)


def test_it_needs_boxes_and_runs_as_a_bare_network_when_given_a_decoding(package, people):
    model = build(package("transformers"))
    assert people.on_coco(model, heatmap_decoding="udp", crop_size=(48, 64))[0].details["adapter"] == "top-down"
    for run in (people.on_coco, people.on_posetrack):
        with pytest.raises(gpueval.GpuevalError, match="needs boxes"):
            run(model, person_boxes=None)
    with pytest.raises(gpueval.GpuevalError, match="Expected 17 joints, but the model gives 3"):
        people.on_coco(build(package("transformers"), labels=["head", "tail", "fin"]))
