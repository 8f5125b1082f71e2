"""Frames with outlines on them, as inline SVG."""

import base64
import contextlib
from collections.abc import Sequence
from html import escape
from pathlib import Path

import numpy as np

from gpueval.datasets.images import read_rgb
from gpueval.errors import DataError
from gpueval.report.content import Outline, Picture

_WIDTH = 900  # pixels of an embedded image, at most
_LOOKS = {  # colour, dashes, meaning
    "truth": ("#ffffff", "5 3", "ground truth"),
    "missed": ("#ffd23f", "5 3", "ground truth not found"),
    "right": ("#35d0ff", "none", "right"),
    "wrong": ("#ff5470", "none", "false"),
    "prediction": ("#ff5470", "none", "prediction"),
    "context": ("#8b94a3", "none", "not scored"),
}


def gallery(pictures: Sequence[Picture]) -> str:
    used = {outline.kind for picture in pictures for outline in picture.outlines}
    key = "".join(
        f'<span style="border:2px {"solid" if dashes == "none" else "dashed"} {colour}">{meaning}</span>'
        for kind, (colour, dashes, meaning) in _LOOKS.items()
        if kind in used
    )
    return f'<p class="key">{key}</p><div class="gallery">{"".join(map(_figure, pictures))}</div>' if pictures else ""


def _figure(picture: Picture) -> str:
    ground, (left, top, width, height) = _ground(picture)
    lines = "".join(_lines(outline) for outline in picture.outlines)
    labels = "".join(_label(outline, left, top, top + height) for outline in picture.outlines)
    size = max(min(width, height * 1.6), height) / 34
    style = f'font-size="{size:.3g}" stroke="#000" stroke-width="{size / 5:.3g}" paint-order="stroke"'
    return (
        f'<figure{" class=wide" if width > 2.2 * height else ""}><svg viewBox="{left:g} {top:g} {width:g} {height:g}">'
        f"{ground}{lines}<g {style}>{labels}</g></svg><figcaption>{escape(picture.caption)}</figcaption></figure>"
    )


def _ground(picture: Picture) -> tuple[str, tuple[float, float, float, float]]:
    """The image, and the region to show: all of it, or without one the outlines and a margin."""
    import cv2

    if picture.image is not None:
        with contextlib.suppress(DataError):
            pixels = read_rgb(Path(picture.image))[..., ::-1]
            height, width = pixels.shape[:2]
            scale = min(1, _WIDTH / width)
            small = cv2.resize(pixels, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
            data = base64.b64encode(cv2.imencode(".jpg", small, [cv2.IMWRITE_JPEG_QUALITY, 80])[1].tobytes()).decode()
            tag = f'<image width="{width}" height="{height}" href="data:image/jpeg;base64,{data}"/>'
            return tag, (0, 0, width, height)
    if picture.size is not None:
        return "", (0, 0, *picture.size)
    points = np.array(
        [point for outline in picture.outlines for stroke in outline.strokes for point in stroke] or [(0, 0)]
    )
    low, high = points.min(0), points.max(0)
    size = np.maximum(high - low, (high - low).max() * np.array([1.0, 0.5])) * 1.1 + 1
    left, top = (low + high - size) / 2
    return "", (left, top, size[0], size[1])


def _lines(outline: Outline) -> str:
    colour, dashes, _ = _LOOKS[outline.kind]
    path = "".join("M" + "L".join(f"{x:.2f} {y:.2f}" for x, y in stroke) for stroke in outline.strokes if stroke)
    return (
        f'<path d="{path}" fill="none" stroke="{colour}" stroke-dasharray="{dashes}" stroke-width="1.8" '
        'stroke-linecap="round" vector-effect="non-scaling-stroke"/>'
    )


def _label(outline: Outline, left: float, top: float, bottom: float) -> str:
    """A miss is named at its foot, since the false detection that is often beside it is named at its head."""
    if not (outline.label and outline.strokes):
        return ""
    xs, ys = zip(*outline.strokes[0], strict=True)
    y, shift = (min(max(ys), bottom), "-.3em") if outline.kind == "missed" else (max(min(ys), top), "1em")
    place = f'x="{max(min(xs), left):.1f}" y="{y:.1f}" dx=".2em" dy="{shift}"'
    return f'<text {place} fill="{_LOOKS[outline.kind][0]}">{escape(outline.label)}</text>'
