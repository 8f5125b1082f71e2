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


def pixels_of(region, origin, size):
    """The set of x, y that a box, a polygon or a mask's line fills, by vot-toolkit's rules in plain loops."""
    if isinstance(region, str):
        x, y, width, _, *runs = map(int, region[1:].split(","))
        inside = [place for place, on in enumerate(np.repeat(np.arange(len(runs)) % 2, runs)) if on]
        found = {(x + place % width, y + place // width) for place in inside if any(p % width for p in inside)}
    elif len(region) == 4:
        x, y, width, height = map(round, region)
        found = {(column, line) for column in range(x, x + width) for line in range(y, y + height)}
    else:
        xs, ys, found = [round(x) - origin for x in region[::2]], list(map(round, region[1::2])), set()
        for line in range(min(ys), max(ys) + 1):
            edges = [(xs[i], ys[i], xs[i - 1], ys[i - 1]) for i in range(len(xs))]
            met = [edge for edge in edges if min(edge[1::2]) <= line <= max(edge[1::2])]
            cuts = sorted(int(x if y == v else x + (line - y) / (v - y) * (u - x)) for x, y, u, v in met)
            while len(cuts) > 1:
                if cuts[0] != cuts[1] or len(cuts) == 2:
                    found |= {(column + origin, line) for column in range(cuts.pop(0), cuts[0] + 1)}
                cuts.pop(0)
    return {(x, y) for x, y in found if size is None or (0 <= x < size[0] and 0 <= y < size[1])}


def bounds_of(region):
    if isinstance(region, str):
        pixels = list(pixels_of(region, 0, None)) or [(0, 0)]
        return [*np.min(pixels, 0), *np.max(pixels, 0)]
    if len(region) == 1 or np.isnan(region).any():
        return [0, 0, 0, 0]
    x, y, *rest = values = list(map(round, region))
    if len(region) == 4:
        return [x, y, x + rest[0] - 1, y + rest[1] - 1]
    return [min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])]


def overlap_of(a, b, size):
    left, top, _, _ = np.minimum(bounds_of(a), bounds_of(b)).tolist()
    _, _, right, bottom = np.maximum(bounds_of(a), bounds_of(b)).tolist()
    if right <= left or bottom <= top:
        return 1
    if min(right, size[0] - 1) <= max(left, 0) or min(bottom, size[1] - 1) <= max(top, 0):
        return 0
    blank = [not isinstance(own, str) and (len(own) == 1 or np.isnan(own).any()) for own in (a, b)]
    one, other = (set() if no else pixels_of(own, max(left, 0), size) for own, no in zip((a, b), blank, strict=True))
    return len(one & other) / max(len(one | other), 1)


def random_region(rng):
    """Near the edges of an image of 12 by 10, with halves to round."""
    form = rng.integers(0, 10)
    if form < 4:
        return mask_line(rng.random(rng.integers(1, 9, 2)) < rng.random(), *rng.integers(-3, 9, 2))
    if form < 6:
        return [*(rng.integers(-6, 20, 2) / 2).tolist(), *(rng.integers(-1, 20, 2) / 2).tolist()]
    if form < 9:
        return (rng.integers(-6, 30, 2 * rng.integers(3, 7)) / 2).tolist()
    return [0] if rng.random() < 0.5 else [np.nan] * 4
