"""Pictures as pixels: images and videos."""

import io
import itertools
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from gpueval.errors import DataError, require_choice
from gpueval.files import staged, write_file
from gpueval.report.content import Picture
from gpueval.report.figures import font_file
from gpueval.report.pictures import LOOKS, View

_LEAST_SIDE, _MOST_SIDE = 640, 2400  # of the longer one, in pixels
_GROUND, _FONT_SIZE, _LINE = "#23272e", 13, 20
_FARTHEST = 1e5  # Pillow's coordinates are 32-bit
_CODECS = {".mp4": "mp4v", ".webm": "VP80", ".avi": "MJPG"}
_FRAME_RATE = 25


def draw(pictures: Sequence[Picture]) -> Image.Image:
    """One above the other."""
    parts = [_drawn(View.of(picture)) for picture in pictures]
    image = Image.new("RGB", (max(part.width for part in parts), sum(part.height for part in parts)), _GROUND)
    for part, bottom in zip(parts, itertools.accumulate(part.height for part in parts), strict=True):
        image.paste(part, ((image.width - part.width) // 2, bottom - part.height))
    return image


def write_image(image: Image.Image, path: Path) -> None:
    require_choice("kind of image file", path.suffix.lower(), (".png", ".jpg", ".jpeg", ".webp", ".pdf"))
    image.save(buffer := io.BytesIO(), Image.registered_extensions()[path.suffix.lower()])
    write_file(path, buffer.getvalue())


def new_video_path(sequence: str) -> Path:
    stem = re.sub(r"[^\w-]+", "_", sequence)
    paths = (Path(f"{stem}-{number}.mp4" if number > 1 else f"{stem}.mp4") for number in itertools.count(1))
    return next(path for path in paths if not path.exists())


def write_video(pictures: Sequence[Picture], path: Path) -> Path:
    import cv2

    require_choice("kind of video file", suffix := path.suffix.lower(), _CODECS)
    # Frames without an image share a ground that holds the whole sequence's ground truth.
    truth = [outline for own in pictures for outline in own.outlines if outline.kind in ("truth", "missed")]
    ground = View.of(replace(pictures[0], outlines=truth))._replace(pixels=None)

    def frame(picture: Picture) -> Image.Image:
        view = View.of(picture)
        return _drawn(ground._replace(caption=view.caption, outlines=view.outlines) if view.pixels is None else view)

    size = frame(pictures[0]).size
    with staged(path.parent) as scratch:
        writer = cv2.VideoWriter(str(scratch / path.name), cv2.VideoWriter.fourcc(*_CODECS[suffix]), _FRAME_RATE, size)
        try:
            if not writer.isOpened():
                raise DataError(f"OpenCV cannot write {path}. Its build may lack that codec: try an .avi file.")
            for picture in pictures:
                writer.write(cv2.cvtColor(np.asarray(frame(picture).resize(size)), cv2.COLOR_RGB2BGR))
        finally:
            writer.release()
    return path


@cache
def _font() -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(font_file(), _FONT_SIZE)


def _drawn(view: View) -> Image.Image:
    longer = max(view.width, view.height)
    scale = min(max(longer, _LEAST_SIDE), _MOST_SIDE) / longer
    width, height = (2 * math.ceil(side * scale / 2) for side in (view.width, view.height))  # as codecs need
    image = Image.new("RGB", (width, height), _GROUND)
    if view.pixels is not None:
        image = Image.fromarray(view.resized(width, height)[..., ::-1])
    pen = ImageDraw.Draw(image)

    def placed(x: float, y: float) -> tuple[float, float]:
        across, down = np.clip([(x - view.left) * scale, (y - view.top) * scale], -_FARTHEST, _FARTHEST).tolist()
        return across, down

    for outline in view.outlines:
        look = LOOKS[outline.kind]
        for stroke in outline.strokes:
            pen.line([placed(*point) for point in stroke], look.colour, 1 if outline.kind == "context" else 2)
    for outline in (own for own in view.outlines if own.label and own.strokes):
        x, y, above = view.anchor(outline)
        (x, y), text = placed(x, y), " ".join(outline.label.split())
        place = min(x + 3, width - pen.textlength(text, _font())), y - _LINE + 3 if above else y + 2
        pen.text(place, text, LOOKS[outline.kind].colour, _font(), stroke_width=2, stroke_fill="black")
    return _captioned(image, view)


def _captioned(image: Image.Image, view: View) -> Image.Image:
    whole = Image.new("RGB", (max(image.width, _LEAST_SIDE), image.height + 2 * _LINE), _GROUND)
    whole.paste(image, ((whole.width - image.width) // 2, 0))
    pen, left = ImageDraw.Draw(whole), 6.0
    pen.text((left, image.height + 3), " ".join(view.caption.split()), "white", _font())
    for look in (look for kind, look in LOOKS.items() if any(own.kind == kind for own in view.outlines)):
        pen.text((left, image.height + _LINE + 1), look.meaning, look.colour, _font())
        left += pen.textlength(look.meaning, _font()) + _LINE
    return whole
