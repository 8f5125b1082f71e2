"""Each mistake applied to generated data. `python -m tests.mistakes.trials` prints how often it is named."""

import re
import sys
import tempfile
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from tests.mistakes import worlds
from tests.mistakes.worlds import Rows


def boxes(change):
    return lambda world: world.finding(box=np.hstack(change(*np.hsplit(world.found.box, 2))))


def scaled(change):
    def mistake(world):
        size = np.tile(world.sizes[world.found.frame], 2)
        return world.finding(box=change(world.found.box, size, size.max(1, keepdims=True)))

    return mistake


def keeping(choose):
    return lambda world: replace(world, found=world.found[choose(world.found, len(world.sizes))])


def labelled(change):
    return lambda world: replace(world, truth=change(world.truth, world))


def _padded(truth, world):
    frames = np.arange(len(world.sizes))
    return truth + Rows(frames, frames * 0, np.zeros((len(frames), 4)), np.ones(len(frames)))


def _backwards(truth, world):
    return replace(truth, box=np.where(truth.frame[:, None] % 9, truth.box, truth.box[:, [2, 3, 0, 1]]))


def _early(world):
    by_run = np.split(world.found.box, 4 * world.classes)
    return world.finding(box=np.vstack([np.vstack([own[1:], own[-1:]]) for own in by_run]))


def _rerun(world):
    again = replace(world.found, box=world.found.box + 1e-3, score=world.found.score * (1 + 1e-5))
    return replace(world, found=world.found + again)


def _centred(truth, world):
    return replace(truth, box=truth.box + np.tile(truth.box[:, 2:] - truth.box[:, :2], 2) / 2)


def _places(world):
    return world.finding(
        label=(world.found.label + np.random.default_rng(0).integers(0, 2, 999)[world.found.frame]) % 2
    )


MISTAKES = {
    "y first": (boxes(lambda low, high: (low[:, ::-1], high[:, ::-1])), "y before x"),
    "corners for xywh": (boxes(lambda low, high: (low, low + high)), "like corners"),
    "xywh for corners": (boxes(lambda low, high: (low, high - low)), "like xywh"),
    "centres for xywh": (boxes(lambda low, high: ((low + high) / 2, (3 * high - low) / 2)), "cxcywh"),
    "centres for corners": (boxes(lambda low, high: ((low + high) / 2, high - low)), "cxcywh"),
    "x1, x2, y1, y2": (lambda own: own.finding(box=own.found.box[:, [0, 2, 1, 3]]), "like x1, x2"),
    "left for right": (lambda world: replace(world, mirrored=True), "left and right"),
    "normalised": (scaled(lambda box, size, _: box / size), "coordinates look normalised"),
    "halved": (scaled(lambda box, *_: box / 2), "scaled"),
    "stretched to 416": (scaled(lambda box, size, _: box / size * 416), "scaled|resized"),
    "letterboxed": (scaled(lambda box, size, side: (box + (side - size) / 2) / side * 640), "letterboxed"),
    "labels shifted": (
        lambda own: own.finding(label=(own.found.label + 1) % own.classes),
        "shifted by one|class order",
    ),
    "two labels swapped": (
        lambda own: own.finding(label=np.where(own.found.label < 2, 1 - own.found.label, own.found.label)),
        "shifted by one|class order",
    ),
    "ids off by one": (lambda own: own.finding(frame=(own.found.frame + 1) % len(own.sizes)), "previous frame"),
    "a frame early": (_early, "early|next frame"),
    "cut at 0.5": (keeping(lambda found, _: found.score >= 0.5), "cut at a threshold"),
    "cut at 0.25": (keeping(lambda found, _: found.score >= 0.25), "cut at a threshold"),
    "a rank of 4 lost": (keeping(lambda found, _: found.frame % 4 != 1), "rank's share"),
    "a rank of 8 lost": (keeping(lambda found, _: found.frame % 8 != 5), "rank's share"),
    "the last fifth lost": (keeping(lambda found, frames: found.frame < 0.8 * frames), "rank's share"),
    "a class lost": (keeping(lambda found, _: found.label != 1), "[Nn]o detections of"),
    "written twice": (lambda world: replace(world, found=world.found + world.found), "repeat"),
    "run twice": (_rerun, "predictions repeat"),
    "cut at 50 %": (
        lambda own: replace(own, found=replace(own.found, score=own.found.score * 100)[own.found.score >= 0.5]),
        "cut at a threshold",
    ),
    "zeros to the end": (
        lambda own: own.finding(box=own.found.box * (own.found.frame < 0.8 * len(own.sizes))[:, None]),
        "boxes that are all 0",
    ),
    "truth twice": (labelled(lambda truth, _: truth + truth), "objects repeat"),
    "centred truth": (labelled(_centred), "truth looks like cxcywh"),
    "ids by place": (_places, "place in its frame"),
    "padded truth": (labelled(_padded), "padding"),
    "backwards truth": (labelled(_backwards), "end before they start"),
    "normalised truth": (
        labelled(lambda truth, world: replace(truth, box=truth.box / np.tile(world.sizes[truth.frame], 2))),
        "truth looks normalised",
    ),
    "untracked": (lambda world: world.finding(label=np.arange(len(world.found.label))), "occurs only once"),
}
ACCUSATIONS = "|".join([*(pattern for _, pattern in MISTAKES.values()), "read so|ground truth looks|area|cap"])

_ANYWHERE = ["y first", "normalised", "halved", "normalised truth"]
_SHARES = ["a rank of 4 lost", "a rank of 8 lost", "the last fifth lost"]
_STILLS = [*_ANYWHERE, *_SHARES, "stretched to 416", "two labels swapped", "ids off by one", "cut at 0.5"]
_STILLS += ["a class lost", "written twice", "run twice", "cut at 50 %", "backwards truth", "truth twice"]
_XYWH, _CORNERS = (
    ["corners for xywh", "centres for xywh"],
    ["xywh for corners", "centres for corners", "x1, x2, y1, y2"],
)
_POSES = ["untracked", "ids by place", "left for right"]
_FLAT = ["labels shifted", "cut at 0.25", "padded truth"]

# Each door's data, and the mistakes that can be made there.
DOORS = {
    worlds.coco: (worlds.images, [*_STILLS, *_XYWH, *_FLAT, "letterboxed", "centred truth"]),
    worlds.lvis: (worlds.images, [*_STILLS, *_XYWH, *_FLAT, "letterboxed", "centred truth"]),
    worlds.keypoints: (worlds.images, [*_STILLS, "letterboxed", "left for right"]),
    worlds.voc_evaluator: (worlds.images, [*_STILLS, *_CORNERS, *_FLAT]),
    worlds.kitti_annos: (partial(worlds.images, classes=3), [*_STILLS, *_CORNERS]),
    worlds.otb: (worlds.video, [*_ANYWHERE, *_XYWH, "a frame early", "zeros to the end"]),
    worlds.vot: (worlds.video, [*_ANYWHERE, *_XYWH, "a frame early", "zeros to the end"]),
    worlds.posetrack: (partial(worlds.video, people=2), [*_ANYWHERE, *_SHARES, "a frame early", *_POSES]),
}


def named(door, mistake, seeds, folder):
    """Whether each trial's warnings name the mistake."""
    (change, pattern), make = MISTAKES[mistake], DOORS[door][0]
    return [bool(re.search(pattern, " ".join(door(make(seed), folder, change).warnings))) for seed in seeds]


def accusations(door, seeds, folder):
    """The false warnings of each trial on sound data, whose model may find as little as one object in twenty."""
    results = (door(DOORS[door][0](seed, weakest=0.05), folder, lambda world: world) for seed in seeds)
    return [[text for text in result.warnings if re.search(ACCUSATIONS, text)] for result in results]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    first, count = map(int, sys.argv[1:] or (9000, 50))
    with tempfile.TemporaryDirectory() as scratch:
        for door, (_, mistakes) in DOORS.items():
            rates = {own: np.mean(named(door, own, range(first, first + count), Path(scratch))) for own in mistakes}
            false = list(filter(None, accusations(door, range(first, first + 10 * count), Path(scratch))))
            print(f"{door.__name__}: named {np.mean(list(rates.values())):.1%} of {count * len(rates)}", end="")
            print(
                f", accused {len(false)} of {10 * count}",
                *(f"{own} {rate:.0%}" for own, rate in rates.items() if rate < 1),
                *false,
                sep="\n    ",
            )
