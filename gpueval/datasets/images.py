"""Image files as arrays."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import Dataset

from gpueval.errors import DataError, listing
from gpueval.files import naming_failures, read_bytes

Image = NDArray[np.uint8]

_ORIENTATION = 0x0112  # its EXIF tag


def read_rgb(path: Path, exif: bool = False) -> Image:
    """[H, W, 3]. Only with `exif` is the file's orientation applied, because the benchmarks' labels ignore it."""
    import cv2

    data = np.frombuffer(read_bytes(path), np.uint8)
    image = cv2.imdecode(data, cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION * (not exif)) if len(data) else None
    if image is None:
        raise DataError(f"{path} is not a readable image. It may be damaged or cut short: copy it again.")
    return np.asarray(cv2.cvtColor(image, cv2.COLOR_BGR2RGB), np.uint8)


def read_image_shape(path: Path, exif: bool = False) -> tuple[int, int]:
    """Height and width, from the file's header alone."""
    from PIL import Image

    try:
        with naming_failures("read the size of", path), Image.open(path) as image:
            # The base class's method does not decode a PNG to look for a tag behind its pixels.
            is_turned = exif and Image.Image.getexif(image).get(_ORIENTATION) in (5, 6, 7, 8)
            return (image.width, image.height) if is_turned else (image.height, image.width)
    except Image.DecompressionBombError as error:
        raise DataError(f"{path} may be damaged: {error}") from None


def require_images(paths: Sequence[Path], advice: str = "Running a model needs every listed image.") -> None:
    if missing := [path for path in paths if not path.is_file()]:
        raise DataError(f"{missing[0].parent} lacks {listing((path.name for path in missing), 5)}. {advice}")


class ImageFiles(Dataset[Any]):
    """Each file's RGB pixels, as `prepare` returns them."""

    def __init__(self, paths: Sequence[Path], prepare: Callable[[Image], object], exif: bool = False) -> None:
        self.paths, self.prepare, self.exif = paths, prepare, exif

    def __getitem__(self, index: int) -> object:
        return self.prepare(read_rgb(self.paths[index], self.exif))
