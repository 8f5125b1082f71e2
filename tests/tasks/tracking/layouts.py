"""Any videos, laid out as each of the benchmarks after OTB."""

import shutil
from itertools import groupby

import numpy as np
from PIL import Image

from tests.tasks.tracking.data import write_rows

LATER = ("lasot", "lasot-ext", "tnl2k", "uav123", "nfs", "got10k", "trackingnet", "vot2018-lt", "vot2020")
SCORED_SPLIT = {"trackingnet": {"split": "TRAIN_0"}}


def mask_line(mask, x=0, y=0):
    pixels = np.ravel(mask).astype(bool).tolist()
    runs = [0] * pixels[0] + [len(list(own)) for _, own in groupby(pixels)]
    return "m" + ",".join(map(str, [x, y, *np.shape(mask)[::-1], *runs]))


def write_video(benchmark, root, name, boxes, images=(), absent=(), anchors=None, size=None, split=None):
    """`absent` lists frames. By default VOT2020's runs start at both ends."""
    flags, size = [int(frame in absent) for frame in range(len(boxes))], size or Image.open(images[0]).size
    folder, first = root / name, 1
    if benchmark.startswith("lasot"):
        folder = root / name.rpartition("-")[0] / name
        write_rows(folder / "full_occlusion.txt", [flags])
        write_rows(folder / "out_of_view.txt", [[0] * len(flags)])
        truth, frames = folder / "groundtruth.txt", folder / "img"
    elif benchmark == "tnl2k":
        boxes = [[0] * 4 if flag else box for flag, box in zip(flags, boxes, strict=True)]
        truth, frames = folder / "groundtruth.txt", folder / "imgs"
    elif benchmark == "uav123":
        truth, frames = root / "anno" / "UAV123" / f"{name}.txt", root / "data_seq" / "UAV123" / name
    elif benchmark == "nfs":
        boxes = [[0, x, y, x + w, y + h, 1, 0, 0, 0, '"target"'] for x, y, w, h in boxes for _ in range(8)]
        truth, frames = folder / "30" / f"{name}.txt", folder / "30" / name
    elif benchmark == "got10k":
        truth, frames = (folder := root / (split or "val") / name) / "groundtruth.txt", folder
        write_rows(folder / "cover.label", [[8 * (1 - flag)] for flag in flags])
        write_rows(folder / "meta_info.ini", [["[METAINFO]"], [f"resolution: {size}"]])
    elif benchmark == "trackingnet":
        part = root / (split or "TRAIN_0")
        truth, frames, first = part / "anno" / f"{name}.txt", part / "frames" / name, 0
    else:
        truth, frames = folder / "groundtruth.txt", folder / "color"
        write_rows(folder / "sequence", [["width", size[0]], ["height", size[1]]], "=")
    if benchmark in ("uav123", "vot2018-lt"):
        boxes = [[np.nan] * 4 if flag else box for flag, box in zip(flags, boxes, strict=True)]
    if benchmark == "vot2020":
        lines = (own if isinstance(own, str) else _as_mask(*np.round(own).astype(int)) for own in boxes)
        boxes = [["m0,0,0,0,0" if flag else line] for flag, line in zip(flags, lines, strict=True)]
        anchors = anchors or {0: 1, len(boxes) - 1: -1}
        write_rows(folder / "anchor.value", [[anchors.get(frame, 0)] for frame in range(len(boxes))])
    write_rows(truth, boxes[:1] if split in ("test", "TEST") else boxes, " " if benchmark == "nfs" else ",")
    for number, image in enumerate(images, first):
        frames.mkdir(parents=True, exist_ok=True)
        shutil.copy(image, frames / f"{number:0{8 if first else 1}}{image.suffix}")
    return root


def _as_mask(x, y, width, height):
    """The box without its first pixel."""
    return f"m{x},{y},{width},{height},1,{width * height - 1}"
