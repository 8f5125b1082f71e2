"""Image files that are not the ones annotated: turned, or of another size."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from gpueval.datasets.images import read_image_shape
from gpueval.engine.ranks import Ranks
from gpueval.errors import DataError
from gpueval.structures.tables import Objects
from gpueval.tasks.checks.inputs import spread

_SAMPLE = 300
_OVERHANG, _MOST_OVERHANGING = 1.1, 0.25


def check_images(
    paths: Sequence[Path],
    objects: Objects,
    size_of: Callable[[int], tuple[float, float]] | None,
    exif: bool,
    ranks: Ranks,
) -> list[str]:
    """Every file's header against its annotated size. Where none is stated, a sample against the objects' reach."""
    reach = np.zeros((len(paths), 2))
    np.fmax.at(reach, objects.frame.numpy(), objects.box[:, 2:].numpy())
    frames = np.arange(len(paths)) if size_of else (filled := np.flatnonzero(reach[:, 0]))[spread(len(filled), _SAMPLE)]
    own = []
    for frame in frames[ranks.rank :: ranks.count].tolist():
        with contextlib.suppress(DataError):  # the run reports a file that it needs and cannot read
            size, stated = read_image_shape(paths[frame], exif)[::-1], size_of(frame) if size_of else (0, 0)
            known = stated[0] > 0 and stated[1] > 0
            if size != stated if known else (reach[frame] > np.multiply(size, _OVERHANG)).any():
                width, height = stated if known else reach[frame]
                said = (
                    f"annotated as {width:g} x {height:g}" if known else f"has objects out to {width:.0f}, {height:.0f}"
                )
                said = f"{paths[frame]} is {size[0]} x {size[1]} pixels, but {said}"
                own.append((frame, known, read_image_shape(paths[frame], not exif) == size != size[::-1], said))
    odd = sorted(one for part in ranks.exchange(own) for one in part)
    if turned := [said for _, _, is_so, said in odd if is_so]:
        labelled, seen = ("as stored", "upright") if exif else ("upright", "as stored")
        return [
            f"{len(turned):,} photographs have an EXIF rotation and were labelled {labelled}, but the model sees them "
            f"{seen}: {turned[0]}. {'Leave out' if exif else 'Pass'} exif=True (--exif)."
        ]
    if not any(known for _, known, _, _ in odd) and len(odd) <= max(2, _MOST_OVERHANGING * len(frames)):
        return []
    return [
        f"{len(odd):,} of {len(frames):,} images differ from their annotations: {odd[0][3]}. Predictions are in the "
        "file's pixels, so use the images that were labelled, and not a resized or rotated copy."
    ]
