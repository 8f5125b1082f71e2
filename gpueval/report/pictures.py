"""Frames with outlines on them: what to show, and its layout for inline SVG."""

import base64
import contextlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpueval.datasets.images import Image, read_large_bgr
from gpueval.errors import DataError
from gpueval.report.content import Outline, Picture

_WIDTH = 900  # pixels of an embedded image, at most


class Look(NamedTuple):
    colour: str
    dashes: str
    meaning: str


LOOKS = {
    "truth": Look("#ffffff", "5 3", "ground truth"),
    "missed": Look("#ffd23f", "5 3", "ground truth not found"),
    "right": Look("#35d0ff", "none", "right"),
    "wrong": Look("#ff5470", "none", "false"),
    "prediction": Look("#ff5470", "none", "prediction"),
    "context": Look("#8b94a3", "none", "not scored"),
}


class View(NamedTuple):
    caption: str
    outlines: list[Outline]
    left: float
    top: float
    width: float
    height: float
    pixels: Image | None = None  # BGR

    @classmethod
    def of(cls, picture: Picture) -> "View":
        """The image or its window, or without one the outlines and a margin."""
        left, top, right, bottom = picture.window or (0, 0, None, None)
        if picture.image is not None:
            with contextlib.suppress(DataError):
                if (pixels := read_large_bgr(Path(picture.image), picture.exif)[top:bottom, left:right]).size:
                    height, width = pixels.shape[:2]
                    return cls(picture.caption, picture.outlines, left, top, width, height, pixels)
        if picture.size is not None:
            return cls(picture.caption, picture.outlines, 0, 0, *picture.size)
        points = np.array([point for own in picture.outlines for stroke in own.strokes for point in stroke] or [(0, 0)])
        low, high = points.min(0), points.max(0)
        size = np.maximum(high - low, (high - low).max() * np.array([1.0, 0.5])) * 1.1 + 1
        return cls(picture.caption, picture.outlines, *(low + high - size) / 2, *size)

    def resized(self, width: int, height: int) -> Image:
        import cv2

        assert self.pixels is not None
        way = cv2.INTER_AREA if width < self.width else cv2.INTER_CUBIC
        return np.asarray(cv2.resize(self.pixels, (max(width, 1), max(height, 1)), interpolation=way), np.uint8)

    def data_address(self) -> str:
        import cv2

        scale = min(1, _WIDTH / self.width)
        small = self.resized(round(self.width * scale), round(self.height * scale))
        data = base64.b64encode(cv2.imencode(".jpg", small, [cv2.IMWRITE_JPEG_QUALITY, 80])[1].tobytes())
        return f"data:image/jpeg;base64,{data.decode()}"

    @property
    def font_size(self) -> float:
        return max(min(self.width, self.height * 1.6), self.height) / 34

    def path(self, outline: Outline) -> str:
        return "".join("M" + "L".join(f"{x:.2f} {y:.2f}" for x, y in stroke) for stroke in outline.strokes if stroke)

    def anchor(self, outline: Outline) -> tuple[float, float, bool]:
        """Where its label goes, and whether that stands above the point.

        A miss is named at its foot, since the false detection that is often beside it is named at its head.
        """
        xs, ys = zip(*outline.strokes[0], strict=True)
        missed = outline.kind == "missed"
        y = min(max(ys), self.top + self.height) if missed else max(min(ys), self.top)
        return max(min(xs), self.left), y, missed
