import json
import math
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import gpueval
from gpueval import GpuevalError
from gpueval.datasets.kitti.sensors import KittiFrames, cameras_of
from gpueval.structures import cameras as geometry
from gpueval.tasks.detection3d.adapters import outputs
from tests.proofs import work_done
from tests.tasks.detection3d import data


def voxelize(points):
    return points[:, None].numpy(), np.zeros((len(points), 3), np.int32), np.ones(len(points), np.int32)


def old_style(boxes):
    return torch.cat([boxes[:, [0, 1, 2, 4, 3, 5]], -boxes[:, 6:] - math.pi / 2], 1)


def test_a_lidar_detector_needs_no_pixels_and_its_saved_files_score_the_same(street, tmp_path, monkeypatch):
    monkeypatch.setattr("gpueval.datasets.kitti.sensors.read_rgb", None)
    result = street.evaluate(batch_size=2, save=tmp_path / "out")
    assert result.metrics == street.expected
    assert street.score(tmp_path / "out").metrics == result.metrics == street.evaluate(num_workers=1).metrics


def test_a_short_run_is_not_scored_together_with_an_earlier_one(street, tmp_path):
    street.evaluate(save=tmp_path / "out")
    (tmp_path / "out" / "result.json").unlink()
    assert any("000003.txt, 000004.txt" in text for text in street.evaluate(save=tmp_path / "out", limit=3).warnings)
    with pytest.raises(GpuevalError, match=r"lacks 000003\.txt, 000004\.txt"):
        street.score(tmp_path / "out")


def test_clouds_are_cut_to_the_cameras_view_unless_asked(street):
    sizes = []

    def model(clouds):
        sizes.extend(map(len, clouds))
        return street.model(clouds)

    street.evaluate(model, limit=1)
    street.evaluate(model, limit=1, full_cloud=True)
    assert sizes == [2, 4]


def test_image_detectors_need_no_clouds(street):
    shutil.rmtree(street.part / "velodyne")

    def found(images):
        return [street.scene[round(float(image[0, 0, 0]) * 255)][1] for image in images]

    def monocular(imgs, calibs):
        assert calibs[0]["P2"].shape == (3, 4)
        return [data.as_dict(own, scores="score", camera_boxes="3d") for own in found(imgs)]

    def flat(images, targets=None):
        return [data.as_dict(own, scores="score", boxes="box") for own in found(images)]

    assert street.evaluate(monocular).metrics == street.expected
    shutil.rmtree(street.part / "calib")
    result = street.evaluate(flat, classes=[None, "car", "person", "cyclist", "dog"])
    assert result.metrics == street.only("bbox") and result.details["dropped_classes"] == ["dog"]


def test_openpcdet(street):
    class Model(nn.Module):
        class_names = ("Cyclist", "Pedestrian", "Car")

        def forward(self, batch_dict):
            assert batch_dict["points"].shape[1] == 5 and not self.training
            voxels, frame = batch_dict["voxels"], batch_dict["voxel_coords"][:, 0]
            found = street.model([voxels[frame == index, 0] for index in range(batch_dict["batch_size"])])
            return [
                {"pred_boxes": o["lidar_boxes"], "pred_scores": o["scores"], "pred_labels": 4 - o["labels"]}
                for o in found
            ], {}

    for classes in (None, list(Model.class_names)):
        assert street.evaluate(Model(), voxelize=voxelize, classes=classes).metrics == street.expected
    with pytest.raises(GpuevalError, match="Pass voxelize="):
        street.evaluate(Model())


def test_mmdet3d(street):
    def sample(own):
        boxes = own["lidar_boxes"].clone()
        boxes[:, 2] -= boxes[:, 5] / 2
        fields = {
            "bboxes_3d": SimpleNamespace(tensor=boxes),
            "scores_3d": own["scores"],
            "labels_3d": (own["labels"] + 1) % 3,
        }
        return SimpleNamespace(pred_instances_3d=SimpleNamespace(**fields))

    class Model(nn.Module):
        def test_step(self, batch):
            assert len(batch["data_samples"]) == len(batch["inputs"]["points"])
            return list(map(sample, street.model(batch["inputs"]["points"])))

    assert street.evaluate(Model()).metrics == street.expected


def test_second_through_decode(street):
    def decode(output, batch):
        assert len(batch["frame_id"]) == len(output)
        return [
            {"box3d_lidar": old_style(o["lidar_boxes"]), "scores": o["scores"], "label_preds": o["labels"] - 1}
            for o in output
        ]

    result = street.evaluate(lambda x: street.model(x), inputs=["points"], decode=decode)
    assert result.metrics == street.expected


@pytest.mark.parametrize("old", [True, False])
def test_sa_ssd(street, old):
    def old_form(own):
        own = data.as_dict(own, bbox="box", box3d_camera="3d", alphas="alpha", scores="score")
        own["label_preds"] = own.pop("labels") - 1
        return {key: value.numpy() if len(value) else None for key, value in own.items()} | {"image_idx": 7}

    def model(img_meta, return_loss=True):
        assert not return_loss
        return [(old_form if old else data.anno)(street.scene[int(name)][1]) for name in img_meta]

    assert street.evaluate(model, preprocess=lambda batch: {"img_meta": batch["frame_id"]}).metrics == street.expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda o: o | {"labels": o["labels"] - 1}, "Frame 000000: label 0 is outside"),
        (lambda o: o | {"lidar_boxes": o["lidar_boxes"] * math.nan}, "Frame 000000: boxes hold NaN"),
        (lambda o: o | {"lidar_boxes": o["lidar_boxes"][:, :5]}, r"\[N, 7\]"),
        (lambda o: o | {"boxes": o["lidar_boxes"], "lidar_boxes": None}, "lidar_boxes or camera_boxes"),
        (lambda o: {"cubes": 1}, "the keys cubes"),
    ],
)
def test_a_wrong_output_is_named(street, change, message):
    with pytest.raises(GpuevalError, match=message):
        street.evaluate(lambda points: list(map(change, street.model(points))))


def test_a_model_that_does_not_say_what_it_takes(street):
    with pytest.raises(GpuevalError, match=r"parameters \(x\).*inputs="):
        street.evaluate(lambda x: x)


def test_the_test_split_gives_files_and_no_score(street, tmp_path):
    shutil.rmtree(street.part / "label_2")
    street.part.rename(street.root / "testing")
    result = street.evaluate(split="test", save=tmp_path / "out")
    assert all(map(math.isnan, result.metrics.values())) and "no labels" in repr(result)
    assert [len(path.read_text().splitlines()) for path in sorted((tmp_path / "out/data").iterdir())] == [9, 9, 9, 0, 9]


def test_a_batch_is_converted_on_its_device_with_no_host_read(street):
    cameras = cameras_of(list(KittiFrames(street.part, ["000000", "000001"])))
    found = street.model([torch.full((1, 4), frame) for frame in range(2)])

    def convert():
        return outputs.tabulate(found, [0, 1], ["a", "b"], torch.device("cpu"), lambda: cameras, None)

    assert work_done(convert)["host reads"] == 0
    with torch.device("meta"):
        assert not any(column.is_meta for column in convert().columns().values())


def test_boxes_beside_and_behind_the_camera(street):
    cameras = cameras_of(list(KittiFrames(street.part, ["000000"] * 3)))
    # Alongside and reaching behind the camera; wholly behind it; far to the left.
    boxes = torch.tensor([[2, 1, 1, 2, 1, 6, 0], [0, 1, -9, 2, 1, 2, 0], [-40, 1, 9, 2, 1, 2, 0]], dtype=torch.float64)
    box, unseen = geometry.image_boxes(boxes, cameras, geometry.PROJECTIONS["exact"])
    assert box[0].tolist() == pytest.approx([775, 180, 1223, 369]) and unseen.tolist() == [False, True, True]
    assert geometry.image_boxes(boxes, cameras, geometry.PROJECTIONS["mmdet3d"])[1].tolist() == [False, False, True]
    assert not geometry.image_boxes(boxes, cameras, geometry.PROJECTIONS["openpcdet"])[1].any()


def test_openpcdets_own_conversions(cases, device):
    folder, rules = cases("kitti") / "kitti-frames", geometry.PROJECTIONS["openpcdet"]
    for name, golden in json.loads((folder / "geometry.json").read_text())["frames"].items():
        lidar = torch.tensor(golden["lidar"], dtype=torch.float64, device=device)
        cameras = cameras_of(list(KittiFrames(folder / "data/training", [name] * len(lidar)))).to(device)
        camera, alpha, _ = geometry.lidar_to_camera(lidar, cameras, rules)
        np.testing.assert_allclose(camera.cpu(), golden["camera"], rtol=0, atol=2e-5)
        np.testing.assert_allclose(alpha.cpu(), golden["alpha"], rtol=0, atol=2e-5)
        box, _ = geometry.image_boxes(lidar.new_tensor(golden["camera"]), cameras, rules)
        np.testing.assert_allclose(box.cpu(), golden["image"], rtol=0, atol=1e-3)


def test_a_model_on_the_real_frames(cases, tmp_path):
    folder = cases("kitti") / "kitti-frames"
    golden = json.loads((folder / "geometry.json").read_text())["frames"]

    def model(points, images, frame_id):
        """The labelled boxes, each scored by the points near it."""
        found = []
        for cloud, image, name in zip(points, images, frame_id, strict=True):
            own, boxes = golden[name], torch.tensor(golden[name]["lidar"], device=cloud.device)
            assert len(cloud) == own["points"] and list(image.shape) == [3, *own["image_hw"]]
            labels = [1 + list(data.SIZES).index(kind) for kind in own["name"]]
            found.append(
                {"lidar_boxes": boxes, "scores": (torch.cdist(boxes[:, :3], cloud[:, :3]) < 2).sum(1), "labels": labels}
            )
        return found

    result = gpueval.evaluate(model, "kitti", root=folder / "data", save=tmp_path, progress=False)
    perfect = gpueval.score(folder / "data/training/label_2", "kitti", root=folder / "data").metrics
    assert all(result.metrics[name] == value for name, value in perfect.items() if "/3d" in name or "/bev" in name)
    assert gpueval.score(tmp_path, "kitti", root=folder / "data").metrics == result.metrics
