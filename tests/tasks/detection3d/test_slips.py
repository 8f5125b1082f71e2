"""Mistakes that would give a plausible wrong number, or lose a file."""

import shutil

import numpy as np
import pytest
import torch

import gpueval
from gpueval import GpuevalError
from gpueval.compat import get_label_annos, get_official_eval_result
from gpueval.datasets.kitti.sensors import read_calibration
from gpueval.tasks.detection3d.adapters.heads import AnchorHead
from tests.tasks.detection3d import data


def test_only_our_own_files_of_the_same_split_are_replaced(street, tmp_path):
    shutil.copytree(street.results, tmp_path / "theirs" / "data")
    with pytest.raises(GpuevalError, match="which gpueval did not write"):
        street.evaluate(save=tmp_path / "theirs")
    for _ in range(2):
        street.evaluate(save=tmp_path / "ours")
    with pytest.raises(GpuevalError, match="of the split 'val'"):
        street.evaluate(save=tmp_path / "ours", split="trainval")


def test_of_two_sets_of_files_only_the_saved_one_is_taken(street, tmp_path):
    folder = data.write_objects(tmp_path / "both", [[]] * 5)
    shutil.copytree(street.results, folder / "data")
    with pytest.raises(GpuevalError, match="both hold results"):
        street.score(folder)
    shutil.rmtree(folder / "data")
    street.evaluate(save=folder)
    assert street.score(folder).metrics == street.expected


@pytest.mark.parametrize("placeholder", [False, True])
def test_a_function_of_images_may_give_3d_boxes(street, placeholder):
    outputs = [data.as_dict(found, camera_boxes="3d", boxes="box", scores="score") for _, found in street.scene]
    outputs = iter(own | {"boxes": own["boxes"] * (not placeholder)} for own in outputs)
    metrics = street.evaluate(lambda images: [next(outputs) for _ in images]).metrics
    assert {name: value for name, value in metrics.items() if "aos" not in name} == street.only("bbox", "bev", "3d")


@pytest.mark.parametrize("classes", [["Car", "Pedestrian", "Cyclist", "Van"], np.array(["car", "pedestrian"])])
def test_openpcdets_class_list_counts_from_1_for_the_targets_too(street, classes):
    cars = [data.placed("Car", [x, 1.6, 20, 4, 1.5, 1.6, 0]) for x in (-6, 0, 6)]
    found = {"pred_boxes": data.lidar_boxes(cars), "pred_scores": torch.ones(3), "pred_labels": torch.ones(3)}
    calib = read_calibration(street.part / "calib/000000.txt")
    evaluator = gpueval.Evaluator("kitti", classes=classes)
    camera = {"calib": calib, "image_shape": (370, 1224)}
    evaluator.update([found], [data.as_dict(cars, boxes="box", camera_boxes="3d") | camera])
    assert evaluator.compute().metrics["Car/3d@0.70/moderate/R40"] == pytest.approx(2 / 40)


def test_a_heads_channels_may_come_first_or_last():
    torch.manual_seed(0)
    head = AnchorHead("openpcdet", gpueval.ops.anchors_3d(grid=(4, 5)), torch.device("cpu"), "torch")
    first = [torch.randn(1, 6 * width, 4, 5) / 4 for width in (3, 7, 2)]
    last = [part.permute(0, 2, 3, 1) for part in first]
    named = dict(zip(("cls_preds", "box_preds", "dir_cls_preds"), first, strict=True))
    for output in (last, named):
        torch.testing.assert_close(head.detect(output, 1), head.detect(first, 1), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("dimensions", lambda sizes: sizes[:, [0, 2, 1]], "do not fit their class"),
        ("bbox", lambda box: box - np.roll(box, 2, 1) * [0, 0, 1, 1], "not xywh"),
        ("rotation_y", np.degrees, "look like degrees"),
    ],
)
def test_slips_in_annotations_are_named(street, key, change, message):
    found = data.annos(street.scene)[1]
    assert message not in " ".join(street.score(found).warnings)
    assert message in " ".join(street.score([own | {key: change(own[key])} for own in found]).warnings)


def test_half_a_3d_box_is_refused_and_named_frames_may_come_in_any_order(street):
    found = data.annos(street.scene)[1]
    with pytest.raises(GpuevalError, match="has no rotation_y"):
        street.score([{key: own[key] for key in own if key != "rotation_y"} for own in found])
    for name in (lambda n: {"image_idx": np.array([n, n])}, lambda n: {"metadata": {"image_idx": n}}):
        named = [own | name(frame) for frame, own in enumerate(found)]
        assert street.score(named).metrics == street.expected
        assert street.score(named[::-1]).metrics == street.expected


def test_the_stand_in_reads_a_splits_list_and_notices_swapped_lists(street, tmp_path):
    street.evaluate(save=tmp_path / "out")
    with pytest.raises(GpuevalError, match="in its folder `data`"):
        get_label_annos(tmp_path / "out")
    found = get_label_annos(tmp_path / "out/data", street.root / "ImageSets/val.txt")
    with pytest.warns(gpueval.GpuevalWarning, match="Check the order of the lists"):
        get_official_eval_result(found, get_label_annos(street.part / "label_2"), "Car")
