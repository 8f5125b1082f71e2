import json
import shutil
from itertools import permutations

import cv2
import numpy as np
import pytest
import torch
from torchvision.models.detection import KeypointRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign, box_iou
from torchvision.transforms.functional import normalize

import gpueval
from gpueval.cli.commands import main
from gpueval.datasets.posetrack.outputs import Candidates
from gpueval.structures.joints import JOINTS, Skeleton
from gpueval.tasks.pose.adapters.top_down import TopDown
from gpueval.tasks.pose.linking import link
from gpueval.tasks.pose.options import Pose
from tests.proofs import work_done
from tests.tasks.pose import data
from tests.tasks.pose.conftest import same, warned
from tests.tasks.pose.data import figure, frame

SMALL = {"crop_size": (48, 64), "person_boxes": "ground-truth"}


def heatmap_network():
    torch.manual_seed(0)
    return torch.nn.Conv2d(3, 17, 4, 4)


class Painter:
    """Answers each crop with Gaussians at the ground truth's joints, by the crop's geometry as mmpose has it."""

    def __init__(self, annotations, udp, flip):
        self.udp, self.flip, self.mirror = udp, flip, None
        self.people = [
            row for path in sorted(annotations.iterdir()) for row in json.loads(path.read_text())["annotations"]
        ]

    def __call__(self, crops):
        if self.mirror is not None:
            maps, self.mirror = self.mirror, None
            return maps
        people, self.people = self.people[: len(crops)], self.people[len(crops) :]
        if self.flip:
            swapped = [0, 1, 2, *(slot + 1 if slot % 2 else slot - 1 for slot in range(3, 17))]
            self.mirror = torch.stack([self.paint(person, mirrored=True) for person in people])[:, swapped]
        return torch.stack([self.paint(person) for person in people])

    def paint(self, person, mirrored=False):
        left, top, width, height = person["bbox"]
        x, y, flag = torch.tensor(person["keypoints"]).view(17, 3, 1, 1).unbind(1)
        wide = 1.25 * max(width, height * 0.75)
        u, v = (x - left - width / 2) / wide + 0.5, (y - top - height / 2) / (wide / 0.75) + 0.5
        u = (1 if self.udp else 191 / 192) - u if mirrored else u
        u, v = u * (48 - self.udp), v * (64 - self.udp)
        squares = (torch.arange(48) - u) ** 2 + (torch.arange(64)[:, None] - v) ** 2
        return (-squares / 8).exp() * ((x != 0) | (y != 0) | (flag != 0))


@pytest.mark.parametrize(
    ("decoding", "flip", "motp"), [("quarter", False, 0.97), ("dark", True, 0.97), ("udp", True, 0.999)]
)
def test_heatmaps_drawn_from_real_ground_truth_score_one(cases, tmp_path, decoding, flip, motp):
    root = cases("posetrack") / "posetrack-frames"
    model = Painter(root / "posetrack_data/annotations/train", decoding == "udp", flip)
    settings = {"root": root, "split": "train", "joint_threshold": 0.5}
    options = {"joints": "posetrack18", "person_boxes": "ground-truth", "heatmap_decoding": decoding, "flip_test": flip}
    result = gpueval.evaluate(model, "posetrack18", save=tmp_path, progress=False, **settings, **options)
    present = [joint for joint in JOINTS if not np.isnan(result.metrics[f"recall/{joint}"])]
    assert len(present) == 14 and min(result.metrics[f"MOTP/{joint}"] for joint in present) > motp
    assert result.metrics["mAP"] == result.metrics["MOTA"] == 1 and warned(result, "ground truth's")
    assert same(gpueval.score(tmp_path, "posetrack18", **settings), result)
    assert gpueval.score(tmp_path / "tracking", "posetrack18", root=root, split="train").metrics["MOTA"] == 1


def test_keypoint_rcnn_and_a_top_down_network_run_on_real_frames(cases, tmp_path):
    torch.manual_seed(0)
    backbone = torch.nn.Conv2d(3, 4, 8, 8)
    backbone.out_channels = 4
    pools = {f"{head}_roi_pool": MultiScaleRoIAlign(["0"], 3, 1) for head in ("box", "keypoint")}
    sizes = {"min_size": 96, "max_size": 160, "rpn_post_nms_top_n_test": 10, "box_detections_per_img": 3}
    rcnn = KeypointRCNN(backbone, 2, rpn_anchor_generator=AnchorGenerator(((16,),), ((1.0,),)), **pools, **sizes)
    root = cases("posetrack") / "posetrack-frames"
    top_down = {"crop_size": (48, 64)}
    runs = [
        (rcnn, {"split": "train", "limit": 4}, {}),
        (heatmap_network(), {"split": "train", "limit": 4}, top_down | {"detector": rcnn}),
        (heatmap_network(), {}, top_down | {"person_boxes": root / "val_person_detections.json", "flip_test": True}),
    ]
    for number, (model, settings, options) in enumerate(runs):
        folder = tmp_path / str(number)
        result = gpueval.evaluate(model, "posetrack18", root=root, save=folder, progress=False, **settings, **options)
        again = gpueval.score(folder, "posetrack18", root=root, **settings)
        assert result.details["poses"] == again.details["poses"] > 3 and same(again, result)
        np.testing.assert_array_equal(again.curves["PR/neck"]["score"], result.curves["PR/neck"]["score"])
    assert rcnn.training and not any(weight.is_inference() for weight in rcnn.parameters())


@pytest.mark.parametrize("year", [17, 18, 21])
def test_a_models_own_ids_score_as_its_files_at_any_batch_size(make, tmp_path, year):
    files = make(data.crowd(7, 3), year, images=True)
    for batch_size in (1, 4):
        result = files.evaluate(data.Replay(files.sequences, with_ids=True), batch_size=batch_size, save=tmp_path)
        assert same(result, files.score()) and same(files.score(tmp_path), result)
    assert ("annolist" in json.loads((tmp_path / "000000_test.json").read_text())) == (year == 17)


@pytest.mark.parametrize("similarity", ["iou", "oks"])
def test_the_linker_gives_ids_across_unlabelled_frames(make, target, similarity):
    def moment(time):
        people = [figure(0, 30 + 8 * time, 50), figure(1, 130, 60)]
        return frame(people if time % 5 == 0 else [], people[:: (-1) ** time], labelled=time % 5 == 0)

    files = make([[moment(time) for time in range(11)]], images=True)
    model, settings = data.Replay(files.sequences), {"link_similarity": similarity} | target._asdict()
    assert files.evaluate(model, **settings).metrics["MOTA"] == 1
    assert files.evaluate(model, link_threshold=0.9, **settings).metrics["MOTA"] == 0.75


@pytest.mark.parametrize("matching", ["greedy", "hungarian"])
def test_the_linker_agrees_with_trying_every_matching(matching):
    generator = torch.Generator().manual_seed(0)
    frames = torch.randint(0, 24, (60,), generator=generator).sort()[0]
    corners = torch.rand(60, 2, generator=generator).double()
    boxes = torch.cat([corners, corners + 1.01], 1)
    people = Candidates(frames, frames, boxes.new_zeros(60, 19, 3), boxes[:, 0], boxes)
    overlap, expected = box_iou(boxes, boxes).tolist(), []
    for time in range(24):
        before, now = ((frames == own).nonzero()[:, 0].tolist() for own in (time - 1, time))
        size = min(len(before), len(now))
        options = [list(zip(a, b, strict=True)) for a in permutations(now, size) for b in permutations(before, size)]
        # The greedy matching is the one whose overlaps, best first, are the highest in dictionary order.
        worth = sum if matching == "hungarian" else lambda values: sorted(values, reverse=True)
        partner = dict(max(options, key=lambda pairs: worth(overlap[a][b] for a, b in pairs)))
        for row in now:
            linked = row in partner and overlap[row][partner[row]] > 0.3
            expected.append(expected[partner[row]] if linked else max(expected, default=-1) + 1)
    assert link(people, range(24), Pose(link_matching=matching, link_threshold=0.3), "torch").tolist() == expected


@pytest.mark.parametrize("decoding", ["quarter", "udp"])
def test_crops_equal_opencvs_warp(decoding):
    image = cv2.blur(np.random.default_rng(0).integers(0, 256, (50, 70, 3), np.uint8), (3, 3))
    network = TopDown(None, Skeleton.named("coco"), heatmap_options(24, 32, heatmap_decoding=decoding), "torch")
    windows = network.windows(torch.tensor([[-4.0, 10, 44, 30]], dtype=torch.float64))
    assert windows.tolist() == [[-10, -20, 60, 80]]
    x, y = 60 / (24 - (decoding == "udp")), 80 / (32 - (decoding == "udp"))
    inverse = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    expected = cv2.warpAffine(image, np.array([[x, 0, -10], [0, y, -20]]), (24, 32), flags=inverse)
    frames = [torch.from_numpy(own) for own in (image[:9], image[::-1].copy(), image)]
    crop = network.crop(frames, [1, 0, 1], windows.repeat(2, 1))[1].permute(1, 2, 0) * 255
    np.testing.assert_allclose(crop, expected, atol=3)  # OpenCV 4 rounds positions to 1/32 of a pixel


def test_crops_are_normalised_as_for_imagenet_or_by_preprocess():
    crops = torch.rand(2, 3, 4, 5, generator=torch.Generator().manual_seed(0))
    usual = normalize(crops, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    for preprocess, expected in ((None, usual), (torch.Tensor.neg_, -crops)):
        network = TopDown(
            None, Skeleton.named("coco"), heatmap_options(5, 4, flip_test=True, preprocess=preprocess), "torch"
        )
        torch.testing.assert_close(network.prepare(crops.clone()), [expected, expected.flip(3)])


def test_detections_are_thresholded_and_suppressed(files, target):
    def box(time, score, category=1):
        return {"image_id": data.image_id(0, time), "bbox": [10, 10, 40, 80], "score": score, "category_id": category}

    path = files.folder / "boxes.json"
    path.write_text(json.dumps([box(1, 0.9), box(0, 0.8), box(1, 0.5), box(2, 0.1), box(3, 0.9, category=2)]))

    def poses(**options):
        settings = SMALL | {"person_boxes": path, "limit": 5} | target._asdict()
        return files.evaluate(heatmap_network(), **settings | options).details["poses"]

    assert [poses(), poses(oks_threshold=1), poses(box_threshold=0.3), poses(box_threshold=2)] == [3, 4, 2, 0]


def test_a_model_batch_makes_no_host_read_and_no_tensor_without_a_device(make):
    network = heatmap_network()

    def reads(model, frames, **options):
        files = make(data.walkers([frames]), images=True)
        return work_done(lambda: files.evaluate(model, batch_size=1, **options))["host reads"]

    def whole(images):
        return [{"keypoints": image.new_ones(2, 17, 3)} for image in images]

    options = SMALL | {"flip_test": True, "heatmap_decoding": "dark"}
    assert reads(network, 2, **options) == reads(network, 6, **options) and reads(whole, 2) == reads(whole, 6)
    top_down = TopDown(
        network, Skeleton.named("coco"), heatmap_options(48, 64, heatmap_decoding="udp", flip_test=True), "torch"
    )
    pixels, boxes = torch.ones(9, 9, 3, dtype=torch.uint8), torch.tensor([[0.0, 0, 5, 5]])
    with torch.device("meta"):
        windows = top_down.windows(boxes)
        inputs = top_down.prepare(top_down.crop([pixels], [1], windows))
        assert top_down.locate(top_down.forward(inputs, 1), windows).is_cpu


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda images: [{"keypoints": torch.full((1, 17, 3), torch.nan)}] * len(images), {}, r"000000\.jpg.*NaN"),
        (lambda crops: crops[:, :1].expand(-1, 17, -1, -1) * torch.nan, SMALL, r"000000\.jpg.*NaN"),
        (lambda images: [{"keypoints": torch.ones(1, 16, 3)}] * len(images), {}, r"\[N, 17, 2 or 3\]"),
        (lambda images: [{"boxes": []}] * len(images), {}, "expected a dict with keypoints"),
        (lambda images: [{"keypoints": torch.ones(2, 17, 3), "track_ids": [4, 4]}] * len(images), {}, "4 occurs twice"),
        (lambda images: [{"keypoints": torch.ones(1, 17, 3), "track_ids": [0.5]}] * len(images), {}, "no whole number"),
        (lambda images: [{"keypoints": torch.ones(1, 17, 3), "scores": [1, 1]}] * len(images), {}, "have the shapes"),
        (lambda images: [torch.ones(1, 17, 2)] * len(images), {}, "Add keypoints_scores"),
        (lambda images: [torch.ones(1001, 17, 3)] * len(images), {}, r"000000\.jpg has over 1,000 poses"),
        (lambda images: torch.ones(1), {}, "needs boxes"),
        (lambda crops: crops, SMALL, "Expected heatmaps of shape"),
        (None, {"flip_test": True}, "needs boxes"),
        (None, SMALL | {"crop_size": 256}, "crop_size"),
        (None, {"link_matching": "best"}, "hungarian, greedy"),
        (None, {"joints": "mpii"}, "coco, posetrack17"),
        (None, {"joint_threshold": "high"}, "must be a number"),
    ],
)
def test_bad_models_and_options_are_named(files, model, options, message):
    with pytest.raises(gpueval.GpuevalError, match=message):
        files.evaluate(model, **options)


def test_missing_images_stop_the_run_before_it_starts_and_labels_are_never_overwritten(files):
    model, labels = data.Replay(files.sequences), (files.annotations / "000000_test.json").read_text()
    with pytest.raises(gpueval.GpuevalError, match="which gpueval did not write"):
        files.evaluate(model, save=files.annotations)
    assert (files.annotations / "000000_test.json").read_text() == labels and not model.seen
    (files.root / data.image_name(2, 3)).unlink()
    with pytest.raises(gpueval.GpuevalError, match=r"000002_test lacks 000003\.jpg"):
        files.evaluate(None)


def test_a_model_that_tracks_sees_no_frame_twice_when_memory_runs_out(files):
    class Hungry(data.Replay):
        def __call__(self, images):
            if len(images) == 2 and self.seen[-1] == "reset" and (0, 4) in self.seen:
                raise torch.OutOfMemoryError
            return super().__call__(images)

    model = Hungry(files.sequences, with_ids=True)
    result = files.evaluate(model, batch_size=3 + 4)  # the first sequence, and two frames of the next
    frames = [entry for entry in model.seen if entry != "reset"]
    assert warned(result, "ran out of memory") and len(frames) == len(set(frames)) == 12 and same(result, files.score())


def test_the_doctor_counts_the_images(files, capsys):
    command = ["doctor", "posetrack18", "--root", str(files.root)]
    assert main(command) == 0 and "images: 12 of 12" in capsys.readouterr().out
    shutil.rmtree((files.root / data.image_name(0, 0)).parent)
    assert main(command) == 1 and "images: 7 of 12" in capsys.readouterr().out


def test_the_command_line(files, tmp_path):
    flags = ["--person-boxes", "ground-truth", "--crop-size", "48x64", "--joints", "posetrack18", "--no-progress"]
    model = ["--model", "tests.tasks.pose.test_evaluate:heatmap_network", "--json", str(tmp_path / "r.json")]
    assert main(["run", "posetrack18", "--root", str(files.root), *model, *flags]) == 0
    assert same(gpueval.load_result(tmp_path / "r.json"), files.evaluate(heatmap_network(), **SMALL))


def heatmap_options(*size, **options):
    return Pose(person_boxes="ground-truth", crop_size=size, **options)
