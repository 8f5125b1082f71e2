"""py-faster-rcnn's `voc_eval`."""

from pathlib import Path
from typing import cast

import numpy as np
from numpy.typing import NDArray

from gpueval.datasets.voc.annotations import read_image_list, read_objects
from gpueval.datasets.voc.results import read_class_files
from gpueval.default_device import shielded
from gpueval.files import PathLike
from gpueval.options import FRACTION
from gpueval.tasks.detection.protocols.voc import VocScorer


@shielded()
def voc_eval(
    detpath: PathLike,
    annopath: PathLike,
    imagesetfile: PathLike,
    classname: str,
    cachedir: PathLike | None = None,
    ovthresh: float = 0.5,
    use_07_metric: bool = False,
) -> tuple[NDArray[np.float64], NDArray[np.float64], float]:
    """Recall and precision at each detection, and the AP, for one class by py-faster-rcnn's rules.

    `detpath` has a {} for the class name and `annopath` one for the image id. `cachedir` is unused:
    a cache of annotations goes stale.
    """
    threshold = cast(float, FRACTION.check("ovthresh", ovthresh))
    protocol = VocScorer([classname], use_07_metric, "py-faster-rcnn", threshold)
    ids = read_image_list(Path(imagesetfile))
    objects, _ = read_objects([str(annopath).format(name) for name in ids], [classname])
    detections = read_class_files([Path(str(detpath).format(classname))], ids)
    scores = protocol.score(detections, objects, "auto")
    curve = scores.curves[f"PR/{classname}"]
    return curve["recall"], curve["precision"], scores.metrics["mAP"]
