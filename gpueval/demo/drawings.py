"""Random drawings of shapes, and a VOC-layout data set made of them."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from gpueval.datasets.images import Image
from gpueval.files import write_file

SHAPES = ("circle", "square", "triangle")
_DIFFICULT_BELOW = 26  # pixels


@dataclass(frozen=True)
class Shape:
    label: int
    box: tuple[int, int, int, int]  # continuous and 0-based


def draw(random: np.random.Generator) -> tuple[Image, list[Shape]]:
    """An RGB picture of one to four bright shapes, which may overlap, on a dark and scratched ground."""
    height, width = (int(side) for side in random.integers(160, 225, 2))
    image = np.ascontiguousarray(cv2.resize(random.integers(0, 110, (4, 4, 3), dtype=np.uint8), (width, height)))
    for x1, y1, x2, y2 in random.integers(0, 224, (4, 4)).tolist():
        cv2.line(image, (x1, y1), (x2, y2), random.integers(0, 256, 3).tolist())
    shapes = []
    for radius in sorted(random.integers(11, 46, random.integers(1, 5)).tolist(), reverse=True):
        x, y = (int(random.integers(radius, extent - radius)) for extent in (width, height))
        label, colour = int(random.integers(len(SHAPES))), random.integers(90, 256, 3).tolist()
        left, top, right, bottom = x - radius, y - radius, x + radius, y + radius
        if SHAPES[label] == "circle":
            cv2.circle(image, (x, y), radius, colour, cv2.FILLED)
        elif SHAPES[label] == "square":
            cv2.rectangle(image, (left, top), (right, bottom), colour, cv2.FILLED)
        else:
            cv2.fillPoly(image, [np.array([(left, bottom), (right, bottom), (x, top)], np.int32)], colour)
        shapes.append(Shape(label, (left, top, right + 1, bottom + 1)))
    return image.astype(np.uint8), shapes


def write_data_set(root: Path, frames: int, seed: int = 0) -> None:
    random = np.random.default_rng(seed)
    ids = [f"{number:06d}" for number in range(1, frames + 1)]
    for name in ids:
        image, shapes = draw(random)
        write_file(root / "JPEGImages" / f"{name}.jpg", cv2.imencode(".jpg", image[..., ::-1])[1].tobytes())
        write_file(root / "Annotations" / f"{name}.xml", f"<annotation>\n{''.join(map(_xml, shapes))}</annotation>\n")
    write_file(root / "ImageSets" / "Main" / "test.txt", "\n".join(ids) + "\n")


def _xml(shape: Shape) -> str:
    x1, y1, x2, y2 = shape.box
    return (
        f"  <object><name>{SHAPES[shape.label]}</name><difficult>{int(x2 - x1 < _DIFFICULT_BELOW)}</difficult>"
        f"<bndbox><xmin>{x1 + 1}</xmin><ymin>{y1 + 1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n"
    )
