"""All that gpueval does around the forward pass of one batch, with seeded stand-ins for the networks' outputs."""

from collections.abc import Iterator
from types import SimpleNamespace

import torch

from benchmarks.harness import Work
from benchmarks.tasks.detection.ssd import head_outputs
from gpueval.networks.pysot_config import read_config
from gpueval.structures.joints import Skeleton
from gpueval.tasks.detection.adapters.base import Detector
from gpueval.tasks.detection.adapters.ssd import SsdDetector
from gpueval.tasks.detection.options import Hooks
from gpueval.tasks.detection3d.adapters.heads import AnchorHead
from gpueval.tasks.pose.adapters.top_down import TopDown
from gpueval.tasks.pose.options import Pose
from gpueval.tasks.tracking.adapters.siamrpn import SiamRpnTracker


def anchor_outputs(anchors: int, device: torch.device) -> list[torch.Tensor]:
    """For two frames, in each of which about 1,000 boxes pass the score threshold."""
    generator = torch.Generator().manual_seed(0)
    logits, *others = (torch.rand(2, anchors, width, generator=generator).to(device) - 0.5 for width in (3, 7, 2))
    return [logits * 200 - 102, *others]


def batches(device: torch.device) -> Iterator[tuple[str, Work]]:
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> torch.Tensor:
        return torch.rand(shape, generator=generator).to(device)

    def frames(count: int, height: int, width: int) -> list[torch.Tensor]:
        return list(torch.zeros(count, height, width, 3, dtype=torch.uint8, device=device))

    def detecting(detector: Detector, pixels: list[torch.Tensor], output: object) -> Work:
        numbers, sizes = range(len(pixels)), [(375, 500)] * len(pixels)
        return lambda: (detector.preprocess(pixels), detector.tabulate(output, sizes, numbers, numbers, device))

    ssd = SsdDetector(None, Hooks(), "auto")
    yield "SSD300, 32 images", detecting(ssd, frames(32, 300, 300), head_outputs(32, device))
    dicts = [{"boxes": noise(100, 4), "scores": noise(100), "labels": noise(100).long()}] * 8
    yield "A torchvision detector, 8 images", detecting(Detector(None, Hooks()), frames(8, 375, 500), dicts)

    head = AnchorHead("openpcdet", None, device, "auto")
    raw = anchor_outputs(len(head.anchors), device)
    yield "PointPillars' anchor head, 2 frames", lambda: head.detect(raw, 2)

    maps = {"cls": noise(32, 10, 25, 25), "loc": noise(32, 20, 25, 25) / 10}
    network = SimpleNamespace(template=lambda crops: None, track=lambda crops: maps)
    tracker = SiamRpnTracker(network, read_config({"TRACK": {}}), "device", device, "auto")
    slots, video = range(32), frames(32, 360, 640)
    tracker.start(slots, video, noise(32, 4).double() * 100 + 30)
    tracker.step(slots, video)
    yield "A SiamRPN step, 32 slots", lambda: tracker.step(slots, video)

    heatmaps, corners, stills = noise(40, 17, 64, 48), noise(40, 2).double() * 500, frames(8, 720, 1280)
    pose = TopDown(
        lambda _: heatmaps, Skeleton.named("coco"), Pose(person_boxes="ground-truth", flip_test=True), "auto"
    )
    windows = pose.windows(torch.cat([corners, corners + 200], 1))
    yield (
        "Top-down poses, 8 frames of 5 people, flip test",
        lambda: pose.locate(pose.forward(pose.prepare(pose.crop(stills, [5] * 8, windows)), 40), windows),
    )
