"""Finding a data set's folder."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from gpueval.errors import DataError, listing
from gpueval.files import PathLike


def data_folders(root: PathLike | None) -> list[Path]:
    """Where to look, in order."""
    places = [root] if root is not None else [os.environ.get("GPUEVAL_DATA"), "data", "~/data"]
    return [Path(place).expanduser().absolute() for place in places if place is not None and place != ""]


def find_root(
    root: PathLike | None, below: Sequence[str], fits: Callable[[Path], bool], wanted: str, advice: str = ""
) -> Path:
    """The first folder that `fits`, trying the relative paths `below` each place and then the place itself."""
    tried = [folder / step for folder in data_folders(root) for step in (*below, "")]
    for candidate in tried:
        if fits(candidate):
            return candidate
    raise DataError(f"Cannot find {wanted}. Tried: {listing(tried)}. Pass root= (--root) or set GPUEVAL_DATA.{advice}")
