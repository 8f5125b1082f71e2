"""The options of pose estimation and of PoseTrack's protocol."""

from dataclasses import replace
from typing import Any

from gpueval.errors import OptionError
from gpueval.files import PathLike
from gpueval.options import FLAG, FRACTION, FUNCTION, PATH, Kind, Options, choice, number, numbers, of_run, option
from gpueval.tasks.detection.options import Detection, Hooks

_DETECTOR = Kind("a model or its name", lambda value: value if isinstance(value, str) or callable(value) else None)
_BOXES = replace(PATH, wanted="a file or 'ground-truth'")
_SIZE = numbers(
    "a width and a height, such as (192, 256)",
    lambda sides: len(sides) == 2 and all(isinstance(side, int) and side > 1 for side in sides),
    separators=",xX",
)
_DECODINGS = choice("argmax", "quarter", "dark", "udp")
_SIMILARITY = number("a number below 1, which no similarity exceeds", lambda value: value < 1)


class Pose(Hooks):
    code = "gpueval.tasks.pose.task:PoseTask"

    detector: Any = of_run(None, _DETECTOR, "the person detector for a heatmap network, named as for --model")
    person_boxes: PathLike | None = of_run(None, _BOXES, "for a heatmap network: COCO detections, or ground-truth")
    box_threshold: float | None = of_run(None, number(), "leave out the people who score less")
    crop_size: tuple[int, int] = of_run((192, 256), _SIZE, "a heatmap network's input, as WIDTHxHEIGHT")
    flip_test: bool = of_run(False, FLAG, "average the heatmaps with those of the mirrored crop")
    heatmap_decoding: str = of_run("quarter", _DECODINGS, "how a peak is refined")
    oks_threshold: float | None = of_run(None, FRACTION, "drop a pose whose OKS with a better one is above this")
    soft_nms: bool = of_run(False, FLAG, "lower the rank of similar poses instead, and keep 20 in a frame")
    link_similarity: str = of_run("iou", choice("iou", "oks"), "how poses are compared from frame to frame")
    link_matching: str = of_run("hungarian", choice("hungarian", "greedy"), "how they are then paired")
    link_threshold: float = of_run(0.0, _SIMILARITY, "a pose inherits an id only above this similarity")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.preprocess is not None:
            FUNCTION.check("preprocess", self.preprocess)
        if self.detector is not None and self.person_boxes is not None:
            raise OptionError("Pass detector or person_boxes, not both.")
        for_heatmaps = ("crop_size", "flip_test", "heatmap_decoding")
        if not self.is_top_down and any(getattr(self, name) != getattr(Pose, name) for name in for_heatmaps):
            raise OptionError(
                "crop_size, flip_test and heatmap_decoding are for a heatmap network, which needs boxes: "
                "pass detector= (--detector) or person_boxes= (--person-boxes)."
            )
        # A model that finds people itself has done its own suppression.
        if self.oks_threshold is None and (self.is_top_down or self.soft_nms):
            object.__setattr__(self, "oks_threshold", 0.9)

    @property
    def is_top_down(self) -> bool:
        return self.detector is not None or self.person_boxes is not None


class Keypoints(Detection):
    """Poses in single images."""


class PoseTrackRules(Options):
    code = "gpueval.tasks.pose.protocols.posetrack.protocol:PoseTrackProtocol"

    kit: bool  # PoseTrack21's
    convention: str = option("official", choice("official", "corrected"), "whose rules to follow")
    joint_threshold: float | None = option(None, number(), "tracking leaves out the joints that score less")
