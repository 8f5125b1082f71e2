"""Running a model that gives keypoints or masks over image files."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from gpueval.datasets.coco.outputs import Outputs
from gpueval.datasets.images import ImageFiles
from gpueval.engine.session import Session
from gpueval.engine.work import Piece, share_work
from gpueval.errors import OptionError
from gpueval.tasks.detection.adapters.base import Decode, Detector, Preprocess, Sample
from gpueval.tasks.detection.adapters.huggingface import HuggingFaceDetector, is_huggingface


def find_shapes(
    session: Session,
    paths: Sequence[Path],
    outputs: Outputs,
    check: Callable[[Any], object],
    model: Any,
    preprocess: Preprocess | None = None,
    decode: Decode | None = None,
    processor: Any = None,
) -> Any:
    """All ranks' rows in frame order. `check` sees the first batch's, so that wrong labels stop the run early."""
    if not all(step is None or callable(step) for step in (preprocess, decode)):
        raise OptionError("preprocess and decode must be functions.")
    if is_huggingface(model) or processor is not None:
        detector: Detector = HuggingFaceDetector(model, preprocess, decode, processor)
    else:
        detector = Detector(model, preprocess, decode)

    def work(share: list[int]) -> Any:
        def step(frames: list[int], samples: list[Sample]) -> Piece[Any]:
            images, sizes = map(list, zip(*samples, strict=True))
            with session.stopwatch.on_device("preprocessing"):
                inputs = detector.preprocess(images)
            with session.running_model():
                output = detector.forward(inputs)
            with session.stopwatch.on_device("postprocessing"):
                piece = Piece(frames, outputs.tabulate(detector.dicts(output, sizes), frames))
                if frames[0] == share[0]:
                    check(piece.rows)
            return piece

        return session.map_batches(ImageFiles(paths, detector.prepare), share, step)

    return share_work(session, [1] * len(paths), outputs.tabulate([], []), work)
