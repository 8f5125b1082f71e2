"""The options of 2D detection's protocols."""

from collections.abc import Iterable
from dataclasses import replace

from gpueval.errors import OptionError, listing
from gpueval.options import FRACTION, Kind, Options, choice, clean_names, numbers, option, split_names


def _class_names(given: Iterable[str]) -> list[str] | None:
    if isinstance(given, set) or (names := clean_names(given)) is None:
        return None
    names = [name.strip() for name in names]
    if len({name.casefold() for name in names}) < len(names):
        raise OptionError(f"categories names a class twice, ignoring case: {listing(names)}.")
    if names[0].strip("_").casefold() == "background":
        raise OptionError(f"categories starts with {names[0]!r}, which would be scored as a class. Leave it out.")
    return names


CATEGORIES = "the classes to score, separated by commas"
_CLASS_NAMES = Kind("a list of class names", _class_names, split_names)
_THRESHOLDS = numbers("numbers above 0 and at most 1", lambda values: all(0 < value <= 1 for value in values))
_CAPS = numbers(
    "one whole number, 1 or more, or a list of them", lambda caps: all(0 < c <= 2**31 and not c % 1 for c in caps)
)
_CAP = numbers("one whole number, 1 or more", lambda caps: len(caps) == 1 and bool(_CAPS.clean(caps)))
_SIGMAS = numbers("one positive number for each keypoint", lambda values: min(values) > 0)
_VERSION = replace(choice("1.0", "1.5", "2.0"), clean=lambda value: str(float(str(value).lstrip("vV"))))
_OVERLAPS = "overlaps to average over, as 0.5,0.75"
_MOST = "the most detections that count for each image and category"


class VocRules(Options):
    code = "gpueval.tasks.detection.protocols.voc:VocProtocol"

    eleven_point: bool  # in the benchmark's own year
    convention: str = option("devkit", choice("devkit", "py-faster-rcnn", "ssd.pytorch"), "whose rules to follow")
    iou_threshold: float = option(0.5, FRACTION, "the overlap that a match needs")
    interpolation: str | None = option(None, choice("11-point", "area"), "how AP is read; default: as in that year")
    categories: list[str] | None = option(None, _CLASS_NAMES, CATEGORIES)


class DotaRules(Options):
    code = "gpueval.tasks.detection.protocols.dota:DotaProtocol"

    version: str = option("1.0", _VERSION, "DOTA's: its classes, and whether difficult objects count")
    iou_threshold: float = option(0.5, FRACTION, "the overlap that a match needs")
    categories: list[str] | None = option(None, _CLASS_NAMES, CATEGORIES)


class CocoRules(Options):
    code = "gpueval.tasks.detection.protocols.coco.protocol:CocoProtocol"

    kind: str
    iou_thresholds: tuple[float, ...] | None = option(None, _THRESHOLDS, _OVERLAPS)
    max_detections: tuple[int, ...] = option(100, _CAPS, _MOST)
    categories: list[str] | None = option(None, _CLASS_NAMES, CATEGORIES)


class CocoKeypointRules(CocoRules):
    kind: str = "keypoints"
    max_detections: tuple[int, ...] = option(20, _CAP, _MOST)
    sigmas: tuple[float, ...] | None = option(None, _SIGMAS, "each keypoint's spread in OKS, separated by commas")


class LvisRules(Options):
    code = "gpueval.tasks.detection.protocols.lvis:LvisProtocol"

    kind: str
    convention: str = option("lvis-api", choice("lvis-api", "fixed"), "whose rules to follow")
    iou_thresholds: tuple[float, ...] | None = option(None, _THRESHOLDS, _OVERLAPS)
    max_detections: tuple[int, ...] | None = option(
        None, _CAP, "the most detections that count; in LVIS for each image (300), or if fixed for each class (10000)"
    )
    categories: list[str] | None = option(None, _CLASS_NAMES, CATEGORIES)


class YoloRules(Options):
    code = "gpueval.tasks.detection.protocols.yolo.protocol:YoloProtocol"

    convention: str = option(
        "coco", choice("coco", "ultralytics", "ultralytics-8.4.37", "ultralytics-8.3"), "whose rules to follow"
    )
    iou_thresholds: tuple[float, ...] | None = option(None, _THRESHOLDS, _OVERLAPS)
    max_detections: tuple[int, ...] | None = option(None, _CAPS, _MOST)
    categories: list[str] | None = option(None, _CLASS_NAMES, CATEGORIES)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.convention != "coco" and (self.iou_thresholds or self.max_detections):
            raise OptionError(
                "iou_thresholds and max_detections are for convention='coco'. Ultralytics scores at COCO's ten "
                "thresholds with no cap; its max_det is the model's, which here is max_per_image."
            )
