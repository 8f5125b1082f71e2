"""Image files as arrays."""

import contextlib
import os
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from gpueval.errors import DataError, listing
from gpueval.files import PathLike, naming_failures, read_bytes

Image = NDArray[np.uint8]

_WIDTH, _HEIGHT, _ORIENTATION = 0x0100, 0x0101, 0x0112  # tags of TIFF and EXIF
_MOST_PIXELS = 1 << 30  # that OpenCV decodes
_PILLOWS_LIMIT = threading.Lock()


def read_rgb(path: Path, exif: bool = False) -> Image:
    """[H, W, 3]. Only with `exif` is the file's orientation applied, because the benchmarks' labels ignore it."""
    import cv2

    return np.asarray(cv2.cvtColor(_read_bgr(path, exif), cv2.COLOR_BGR2RGB), np.uint8)


def _read_bgr(path: Path, exif: bool = False) -> Image:
    import cv2

    data = np.frombuffer(read_bytes(path), np.uint8)
    image = cv2.imdecode(data, cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION * (not exif)) if len(data) else None
    if image is None:
        raise DataError(f"{path} is not a readable image. It may be damaged or cut short: copy it again.")
    return np.asarray(image, np.uint8)


def read_large_bgr(path: Path, exif: bool = False) -> Image:
    """In a third of the memory, with neither the file nor a copy of the pixels beside them."""
    import cv2

    # This way OpenCV would fill in a JPEG that is cut short, and opens only some paths.
    if path.suffix.lower() in (".png", ".tif", ".tiff", ".bmp") and str(path).isascii() and os.access(path, os.R_OK):
        image = cv2.imread(str(path), None, cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION * (not exif))
        if image is not None:
            return np.asarray(image, np.uint8)
    return _read_bgr(path, exif)


def read_image_shape(path: PathLike, exif: bool = False) -> tuple[int, int]:
    """Height and width, from the file's header alone."""
    from PIL import Image

    try:
        with naming_failures("read the size of", path), _any_size(), Image.open(path) as image:
            # OpenCV always turns a TIFF, and only some releases of Pillow give its size so.
            tags = getattr(image, "tag_v2", None)
            width, height = (tags[_WIDTH], tags[_HEIGHT]) if tags else image.size
            if width * height > _MOST_PIXELS:
                raise DataError(
                    f"{path} has {width:,} x {height:,} pixels, over the limit of {_MOST_PIXELS:,}. Split it."
                )
            return (width, height) if (exif or tags) and _is_turned(image) else (height, width)
    except DataError:
        raise
    except ValueError as error:
        raise DataError(f"{path} may be damaged: {error}") from None


@contextlib.contextmanager
def _any_size() -> Iterator[None]:
    """Pillow warns from 89 million pixels on, which aerial images pass, though it decodes none here."""
    from PIL import Image

    with _PILLOWS_LIMIT:
        usual, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = usual


def _is_turned(image: Any) -> bool:
    from PIL import Image

    try:  # the base class's method does not decode a PNG to look for a tag behind its pixels
        return Image.Image.getexif(image).get(_ORIENTATION) in (5, 6, 7, 8)
    except (SyntaxError, struct.error):  # decoders pass over damaged EXIF data too
        return False


def require_images(paths: Sequence[Path], advice: str = "Running a model needs every listed image.") -> None:
    if missing := [path for path in paths if not path.is_file()]:
        raise DataError(f"{missing[0].parent} lacks {listing((path.name for path in missing), 5)}. {advice}")


class ImageFiles(Dataset[Any]):
    """Each file's RGB pixels, as `prepare` returns them."""

    def __init__(self, paths: Sequence[Path], prepare: Callable[[Image], object], exif: bool = False) -> None:
        self.paths, self.prepare, self.exif = paths, prepare, exif

    def __getitem__(self, index: int) -> object:
        return self.prepare(read_rgb(self.paths[index], self.exif))
