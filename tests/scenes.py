"""A small data set and a model for each file format. Every benchmark in that format gets them."""

import functools
import runpy
import shutil
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import numpy as np
import torch

import gpueval
from gpueval.catalog import find_benchmark
from gpueval.datasets import options as formats
from tests.processes import CHECKOUT
from tests.tasks.detection.coco import data as coco
from tests.tasks.detection.dota import data as dota
from tests.tasks.detection.lvis import data as lvis
from tests.tasks.detection.voc import data as voc
from tests.tasks.detection.yolo import data as yolo
from tests.tasks.detection3d import data as kitti
from tests.tasks.pose import data as pose
from tests.tasks.tracking import data as tracking
from tests.tasks.tracking import layouts

EXAMPLE = CHECKOUT / "examples" / "csv_boxes"
read_csv = runpy.run_path(str(EXAMPLE / "csv_boxes.py"))["read"]
gpueval.register("csv-voc", read_csv, protocol="voc12")


@dataclass
class Scene:
    root: Any
    model: Any
    outputs: dict  # what the model gives, by id, in the split's order
    nothing: dict  # of the same form
    options: dict = field(default_factory=dict)
    name: str = ""
    of_run: dict = field(default_factory=dict)  # options that only evaluate takes

    def score(self, predictions, **options):
        return gpueval.score(predictions, self.name, **{"root": self.root} | self.options | options)

    def evaluate(self, **options):
        usual = {"root": self.root} | self.options | self.of_run
        return gpueval.evaluate(self.model, self.name, progress=False, **usual | options)

    def changing(self, change):
        """Within this, the same model gives `change` of its boxes, masks or joints, once for each frame."""
        method = next(name for name in ("track", "forward", "__call__") if hasattr(self.model, name))
        real = getattr(type(self.model), method)

        def changed(one):
            key = next(key for key in ("masks", "keypoints", "lidar_boxes", "boxes", "bbox") if key in one)
            return one | {key: change(torch.as_tensor(one[key]).double())}

        @functools.wraps(real)
        def spy(*arguments):
            output = real(*arguments)
            return changed(output) if isinstance(output, dict) else list(map(changed, output))

        return mock.patch.object(type(self.model), method, spy)


def _emptied(outputs):
    return {name: {key: value[:0] for key, value in one.items()} for name, one in outputs.items()}


def _voc(benchmark, folder):
    objects, detections = voc.random_scene(3, 7)
    outputs = dict(zip(map(voc.frame_id, range(7)), voc.as_dicts(detections, 7), strict=True))
    root, model = voc.write_data_set(folder, objects, 7), voc.FrameDetector(detections, 7)
    return Scene(root, model, outputs, _emptied(outputs), {"categories": voc.NAMES})


def _csv(benchmark, folder):
    """The VOC scene, without its difficult flags."""
    scene, names = _voc(benchmark, folder), [f"JPEGImages/{voc.frame_id(frame)}.jpg" for frame in range(7)]
    objects = voc.random_scene(3, 7)[0]
    rows = [f"{name},,,,," for name in names]
    rows += [f"{names[f]},{voc.NAMES[label]},{x1 - 1},{y1 - 1},{x2},{y2}" for f, label, _, (x1, y1, x2, y2) in objects]
    (folder / "val.csv").write_text("\n".join(["image,label,x1,y1,x2,y2", *rows]))
    outputs = dict(zip(names, scene.outputs.values(), strict=True))
    return Scene(folder, scene.model, outputs, _emptied(outputs))


def _coco(benchmark, folder):
    truth, results = coco.random_scene(benchmark.name, 1, frames=6, each=3)
    outputs = coco.as_dicts(truth, results)
    return Scene(coco.write_data_set(folder, benchmark.name, truth), coco.Model(outputs), outputs, _emptied(outputs))


def _lvis(benchmark, folder):
    truth, results = lvis.random_scene(benchmark.name, 1, frames=6, odd=False)
    outputs = coco.as_dicts(truth, results)
    return Scene(lvis.write_data_set(folder, truth), coco.Model(outputs), outputs, _emptied(outputs))


def _yolo(benchmark, folder):
    world = yolo.random_world(1, frames=7)
    model = yolo.Model(world)
    outputs = dict(zip(map(yolo.stem, range(7)), model.outputs, strict=True))
    return Scene(yolo.write_data_set(folder, world).parent, model, outputs, _emptied(outputs))


def _dota(benchmark, folder):
    sizes = [(80, 120), (120, 80), (80, 80), (120, 120), (80, 160), (80, 80)]
    objects, detections = dota.planted(0, sizes)
    model = dota.Planted(detections, len(sizes))
    outputs = dict(zip(map(dota.image_id, range(len(sizes))), model.outputs, strict=True))
    root = dota.write_data_set(folder, objects, sizes)
    return Scene(root, model, outputs, _emptied(outputs), {"categories": dota.NAMES}, of_run=dota.TILES)


def _kitti(benchmark, folder):
    scene = kitti.street_scene(frames=6)
    model = kitti.LidarDetector(scene)
    outputs = {f"{frame:06}": model([torch.full((1, 4), frame)])[0] for frame in range(6)}
    return Scene(kitti.write_data_set(folder, scene), model, outputs, _emptied(outputs))


def _posetrack(benchmark, folder):
    sequences = pose.walkers()
    model, root = (
        pose.Replay(sequences, with_ids=True),
        pose.write_data_set(folder, sequences, int(benchmark.dataset.year), True),
    )
    outputs = {
        pose.image_name(number, time): model.answer(frame["poses"])
        for number, frames in enumerate(sequences)
        for time, frame in enumerate(frames)
    }
    return Scene(root, model, outputs, _emptied(outputs), {"joints": "posetrack18"})


def _videos(benchmark, folder):
    """The tracker stays where it starts. Targets drift too slowly for that to fail."""
    is_vot, outputs, nothing = benchmark.name.startswith("vot"), {}, {}
    for number, name in enumerate(["Bolt", "Deer", "Girl", "Shaking", "Soccer", "Sylvester"]):  # in all of OTB's lists
        boxes = [[20 + time * number // 4, 20, 30, 30] for time in range(12 + number)]
        tracking.write_rows(folder / name / ("groundtruth.txt" if is_vot else "groundtruth_rect.txt"), boxes)
        images = folder / name / ("color" if is_vot else "img")
        images.mkdir()
        voc.cv2.imwrite(str(images / "0001.png"), np.zeros((80, 100, 3), np.uint8))
        for time in range(2, len(boxes) + 1):
            shutil.copy(images / "0001.png", images / f"{time:04}.png")
        first = [[1]] if is_vot else boxes[:1]
        outputs[name], nothing[name] = first + boxes[:1] * (len(boxes) - 1), first + [[np.nan] * 4] * (len(boxes) - 1)
    return Scene(folder, tracking.Static(), outputs, nothing, {"eao_interval": (3, 9)} if is_vot else {})


def _later_videos(benchmark, folder):
    """As `_videos`, in the layouts of LaSOT and what came after."""
    name, outputs, nothing = benchmark.name, {}, {}
    voc.cv2.imwrite(str(image := folder / "blank.png"), np.zeros((60, 60, 3), np.uint8))
    for number in range(4):
        boxes = [[20 + time * number // 3, 20, 30, 30] for time in range(11)]
        video, anchor, absent = f"cat-{100 + number}", 1 + number, [5] * (name != "vot2020")
        layouts.write_video(name, folder, video, boxes, [image] * 11, absent, {0: 1, anchor: -1})
        for own, found in ((outputs, boxes), (nothing, [[np.nan] * 4] * 11)):
            rows = [[1], *[found[0] + [1] * (name == "vot2018-lt")] * 10] if name[:3] == "vot" else found[:1] * 11
            own[video] = [rows, [[1], *[found[anchor]] * anchor]] if name == "vot2020" else rows
    options = {"eao_interval": (3, 9)} if name == "vot2020" else layouts.SCORED_SPLIT.get(name, {})
    return Scene(folder, tracking.Static(), outputs, nothing, options)


_BY_FORMAT = {
    formats.VocFormat: _voc,
    formats.CustomFormat: _csv,
    formats.CocoFormat: _coco,
    formats.LvisFormat: _lvis,
    formats.YoloFormat: _yolo,
    formats.DotaFormat: _dota,
    formats.KittiFormat: _kitti,
    formats.PoseTrackFormat: _posetrack,
    formats.OtbFormat: _videos,
    formats.VotFormat: _videos,
    formats.OnePassFormat: _later_videos,
    formats.NfsFormat: _later_videos,
    formats.Got10kFormat: _later_videos,
    formats.TrackingNetFormat: _later_videos,
    formats.LongTermFormat: _later_videos,
    formats.AnchorFormat: _later_videos,
}


def make_scene(name, folder):
    benchmark = find_benchmark(name)
    assert type(benchmark.dataset) in _BY_FORMAT, "a new file format needs a scene here"
    folder.mkdir(parents=True, exist_ok=True)
    scene = _BY_FORMAT[type(benchmark.dataset)](benchmark, folder)
    scene.name = name
    return scene
