"""Image files as arrays."""

import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from gpueval.errors import DataError, listing
from gpueval.files import PathLike, naming_failures, read_bytes

Image = NDArray[np.uint8]

_WIDTH, _HEIGHT, _ORIENTATION = 0x0100, 0x0101, 0x0112  # tags of TIFF and EXIF


def read_rgb(path: Path, exif: bool = False) -> Image:
    """[H, W, 3]. Only with `exif` is the file's orientation applied, because the benchmarks' labels ignore it."""
    import cv2

    data = np.frombuffer(read_bytes(path), np.uint8)
    image = cv2.imdecode(data, cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION * (not exif)) if len(data) else None
    if image is None:
        raise DataError(f"{path} is not a readable image. It may be damaged or cut short: copy it again.")
    return np.asarray(cv2.cvtColor(image, cv2.COLOR_BGR2RGB), np.uint8)


def read_image_shape(path: PathLike, exif: bool = False) -> tuple[int, int]:
    """Height and width, from the file's header alone."""
    from PIL import Image

    try:
        with naming_failures("read the size of", path), Image.open(path) as image:
            # OpenCV always turns a TIFF, and only some releases of Pillow give its size so.
            tags = getattr(image, "tag_v2", None)
            width, height = (tags[_WIDTH], tags[_HEIGHT]) if tags else image.size
            return (width, height) if (exif or tags) and _is_turned(image) else (height, width)
    except DataError:
        raise
    except (Image.DecompressionBombError, ValueError) as error:
        raise DataError(f"{path} may be damaged: {error}") from None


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
