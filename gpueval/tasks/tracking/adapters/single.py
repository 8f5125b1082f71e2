"""The trackers of pysot, got10k, pytracking and OpenCV, behind the batched interface with one slot."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpueval.datasets.images import Image
from gpueval.default_device import unshielded
from gpueval.engine.models import set_mode
from gpueval.errors import ModelError
from gpueval.options import import_object
from gpueval.tasks.tracking.adapters.outputs import Wanted


def has_methods(model: Any, *names: str) -> bool:
    return not isinstance(model, type) and all(callable(getattr(model, name, None)) for name in names)


def _as_bgr(image: Image) -> object:
    import cv2

    return cv2.cvtColor(image, cv2.COLOR_RGB2BGR)


def _as_pil(image: Image) -> object:
    import PIL.Image

    return PIL.Image.fromarray(image)


_IMAGE_TYPES: dict[str, Callable[[Image], Any]] = {"bgr": _as_bgr, "rgb": np.asarray, "pil": _as_pil}


class SingleTracker:
    """One run at a time, on the host. Each subclass speaks one toolkit's interface."""

    name: str
    methods: tuple[str, ...]  # by which the toolkit's trackers are known
    usual_image = "bgr"
    reports_loss = False  # which becomes a NaN box
    score_keys: tuple[str, ...] = ("confidence", "score")  # in a dict that it returns
    mask_key = "mask"

    def __init__(
        self, tracker: Any, factory: Callable[[], Any] | None, wanted: Wanted, device: torch.device, image: str | None
    ) -> None:
        self.tracker, self.factory, self.wanted, self.device = tracker, factory, wanted, device
        self.prepare = _IMAGE_TYPES[image or self.usual_image]  # runs in the loader

    @classmethod
    def recognises(cls, model: object) -> bool:
        return has_methods(model, *cls.methods)

    def polygon_to_box(self) -> Callable[[list[float]], list[float]] | None:
        """How the tracker wants to be started on one of VOT's polygons, if it says."""
        return None

    def renew(self) -> None:
        if self.factory is not None:
            with torch.inference_mode(False), unshielded():
                self.tracker = self.factory()
                if isinstance(self.tracker, torch.nn.Module):
                    set_mode(self.tracker.to(self.device), training=False)

    def start(self, slots: Sequence[int], frames: Sequence[Any], boxes: Tensor, masks: Sequence[Any] = (None,)) -> None:
        self.start_mask = None if masks[0] is None else masks[0].numpy()
        # Trackers that learn online, or refine boxes by gradient, need autograd.
        with torch.inference_mode(False):
            self._start(frames[0], boxes[0].tolist())

    def step(self, slots: Sequence[int], frames: Sequence[Any]) -> dict[str, object]:
        with torch.inference_mode(False):
            output = self._step(frames[0])
        fields = output if isinstance(output, Mapping) else {}
        if self.wanted.masks and (mask := fields.get(self.mask_key)) is not None:
            return {"masks": [torch.from_numpy(mask > 0.5) if isinstance(mask, np.ndarray) else mask]}
        score = next((fields[key] for key in self.score_keys if fields.get(key) is not None), None)
        scores = None
        if self.wanted.confidence and score is not None:
            scores = _numbers(
                score if isinstance(score, Tensor | np.ndarray) else [score], "a number as its confidence"
            )
        return {"boxes": _numbers(self._region(output), "a box x, y, w, h")[None], "scores": scores}

    def _region(self, output: Any) -> Any:
        return _field(output, "bbox") if isinstance(output, Mapping) else output

    def _start(self, image: Any, box: list[float]) -> None:
        raise NotImplementedError

    def _step(self, image: Any) -> Any:
        raise NotImplementedError


class _Pysot(SingleTracker):
    name, methods = "pysot", ("init", "track")
    score_keys = ("best_score", *SingleTracker.score_keys)

    def _start(self, image: Any, box: list[float]) -> None:
        self.tracker.init(image, box)

    def _step(self, image: Any) -> Any:
        return self.tracker.track(image)

    def _region(self, output: Any) -> Any:
        has_polygon = self.wanted.polygons and isinstance(output, Mapping) and output.get("polygon") is not None
        return _field(output, "polygon" if has_polygon else "bbox")


class _Got10k(SingleTracker):
    name, usual_image = "got10k", "pil"

    @classmethod
    def recognises(cls, model: object) -> bool:
        # Its `track` runs a whole sequence, so that alone does not make it pysot's.
        named = hasattr(model, "name") and not has_methods(model, "track")
        return has_methods(model, "init", "update") and (named or hasattr(model, "is_deterministic"))

    def _start(self, image: Any, box: list[float]) -> None:
        self.tracker.init(image, np.array(box))

    def _step(self, image: Any) -> Any:
        return self.tracker.update(image)


class _Pytracking(SingleTracker):
    name, methods, usual_image = "pytracking", ("initialize", "track"), "rgb"
    score_keys, mask_key = ("object_presence_score", *SingleTracker.score_keys), "segmentation"

    def polygon_to_box(self) -> Callable[[list[float]], list[float]] | None:
        if (way := getattr(getattr(self.tracker, "params", None), "vot_anno_conversion_type", None)) is None:
            return None
        return partial(import_object("pytracking.utils.convert_vot_anno_to_rect:convert_vot_anno_to_rect"), type=way)

    def _start(self, image: Any, box: list[float]) -> None:
        segments = has_methods(self.tracker, "predicts_segmentation_mask") and self.tracker.predicts_segmentation_mask()
        mask = {"init_mask": self.start_mask} if segments and self.start_mask is not None else {}
        self.previous = self.tracker.initialize(image, {"init_bbox": box, **mask}) or {}

    def _step(self, image: Any) -> Any:
        self.previous = self.tracker.track(image, {"previous_output": self.previous})
        return self.previous

    def _region(self, output: Any) -> Any:
        return _field(output, "target_bbox")


class _OpenCv(SingleTracker):
    name, methods, started, reports_loss = "opencv", ("init", "update"), False, True

    def renew(self) -> None:
        super().renew()
        self.started = False

    def _start(self, image: Any, box: list[float]) -> None:
        if self.started:  # OpenCV's legacy trackers can be started only once
            self.renew()
        # OpenCV's trackers take whole pixels, and fail on a box that leaves the image.
        limits, rounded = np.array(image.shape[1::-1]), np.round(box).astype(int)
        corner = rounded[:2].clip(0, limits - 1)
        size = ((rounded[:2] + rounded[2:]).clip(max=limits) - corner).clip(min=1)
        if self.tracker.init(image, (*corner.tolist(), *size.tolist())) is False:
            raise ModelError("The OpenCV tracker refused to start. If it starts only once, pass what makes one.")
        self.started = True

    def _step(self, image: Any) -> Any:
        output = self.tracker.update(image)
        if not isinstance(output, tuple | list) or len(output) != 2:
            raise ModelError(
                f"A tracker with init and update was taken for OpenCV's, but returned {output!r:.100} and not "
                "(ok, box). If it follows got10k's interface, give it the attribute name or is_deterministic."
            )
        found, box = output
        return {"bbox": box if found else [np.nan] * 4, "confidence": bool(found)}


def _numbers(values: Any, meaning: str) -> Tensor:
    try:
        flat = values.flatten().tolist() if isinstance(values, Tensor | np.ndarray) else values
        return torch.tensor([float(value) for value in flat], dtype=torch.float64, device="cpu")
    except (TypeError, ValueError, RuntimeError):
        raise ModelError(f"The tracker must return {meaning}, but returned {values!r:.100}.") from None


def _field(output: Any, key: str) -> object:
    if not isinstance(output, Mapping) or key not in output:
        raise ModelError(f"The tracker's track() must return a dict with {key!r}, but returned {output!r:.100}.")
    return output[key]


ADAPTERS: list[type[SingleTracker]] = [_Pytracking, _Got10k, _Pysot, _OpenCv]


def factory_of(model: Any) -> Any:
    """pytracking's `Tracker(name, parameters)` makes trackers, but is no function."""
    if not has_methods(model, "create_tracker", "get_parameters"):
        return model
    if model.tracker_class is None:
        raise ModelError(f"pytracking has no tracker {model.name!r}. The folders in pytracking/tracker are its names.")

    def make() -> object:
        parameters = model.get_parameters()
        parameters.visualization, parameters.debug = False, 0
        return model.create_tracker(parameters)

    return make


def family_of(model: object) -> type[SingleTracker] | None:
    return next((adapter for adapter in ADAPTERS if adapter.recognises(model)), None)
