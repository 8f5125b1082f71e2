"""The options of pose estimation and of PoseTrack's protocol."""

from dataclasses import field, replace
from typing import Any

from gpueval.errors import OptionError
from gpueval.files import PathLike
from gpueval.options import FLAG, FRACTION, FUNCTION, PATH, Kind, Options, choice, number, numbers, of_run, option
from gpueval.tasks.detection.options import MODEL_SETTINGS, Detection, Hooks

_DETECTOR = Kind("a model or its name", lambda value: value if isinstance(value, str) or callable(value) else None)
_BOXES = replace(PATH, wanted="a file or 'ground-truth'")
_SIZE = numbers(
    "a width and a height, such as (192, 256)",
    lambda sides: len(sides) == 2 and all(isinstance(side, int) and side > 1 for side in sides),
    separators=",xX",
)
_DECODINGS = choice("argmax", "quarter", "dark", "udp")
_SIMILARITY = number("a number below 1, which no similarity exceeds", lambda value: value < 1)

# What a network gets that carries no settings of its own.
TOP_DOWN_DEFAULTS = {"crop_size": (192, 256), "flip_test": False, "heatmap_decoding": "quarter"}
USUAL_OKS_THRESHOLD = 0.9
NEEDS_BOXES = "A top-down model needs boxes: pass detector= (--detector) or person_boxes= (--person-boxes)."


class PoseModel(Hooks):
    """Where a top-down model's boxes come from, how it runs, and which poses are kept. None is the model's own."""

    detector: Any = of_run(None, _DETECTOR, "the person detector for a top-down model, named as for --model")
    person_boxes: PathLike | None = of_run(None, _BOXES, "for a top-down model: COCO detections, or ground-truth")
    box_threshold: float | None = of_run(None, number(), "leave out the people who score less")
    crop_size: tuple[int, int] | None = of_run(None, _SIZE, "WIDTHxHEIGHT (default: the model's, or 192x256)")
    flip_test: bool | None = of_run(None, FLAG, "average the output with that of the mirrored crop")
    heatmap_decoding: str | None = of_run(None, _DECODINGS, "how a peak is refined (default: the model's, or quarter)")
    oks_threshold: float | None = of_run(None, FRACTION, "drop a pose whose OKS with a better one is above this")
    soft_nms: bool | None = of_run(None, FLAG, "lower the rank of similar poses instead, and keep 20 in a frame")
    processor: Any = field(default=None, metadata={"option": Detection.declared()["processor"]})

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.detector is not None and self.person_boxes is not None:
            raise OptionError("Pass detector or person_boxes, not both.")
        self._only_top_down(**TOP_DOWN_DEFAULTS)

    @property
    def is_top_down(self) -> bool:
        return self.detector is not None or self.person_boxes is not None

    def _only_top_down(self, **defaults: object) -> None:
        changed = [name for name, default in defaults.items() if getattr(self, name) not in (None, default)]
        if changed and not self.is_top_down:
            raise OptionError(f"{changed[0]} is for top-down models here. {NEEDS_BOXES}")


class Pose(PoseModel):
    code = "gpueval.tasks.pose.task:PoseTask"

    link_similarity: str = of_run("iou", choice("iou", "oks"), "how poses are compared from frame to frame")
    link_matching: str = of_run("hungarian", choice("hungarian", "greedy"), "how they are then paired")
    link_threshold: float = of_run(0.0, _SIMILARITY, "a pose inherits an id only above this similarity")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.preprocess is not None:
            FUNCTION.check("preprocess", self.preprocess)
        self._only_top_down(processor=None)
        # A model that finds people itself has done its own suppression.
        if self.oks_threshold is None and self.soft_nms and not self.is_top_down:
            object.__setattr__(self, "oks_threshold", USUAL_OKS_THRESHOLD)


class Keypoints(PoseModel, Detection):
    """Poses in single images."""

    code = "gpueval.tasks.pose.keypoints:KeypointTask"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.preprocess is not None and self.is_top_down:
            FUNCTION.check("preprocess", self.preprocess)
        if self.person_boxes is not None and (idle := [name for name in MODEL_SETTINGS if getattr(self, name)]):
            raise OptionError(f"{idle[0]} is for detector=, and person_boxes takes its place. Leave it out.")
        self._only_top_down(box_threshold=None, oks_threshold=None, soft_nms=False)


class PoseTrackRules(Options):
    code = "gpueval.tasks.pose.protocols.posetrack.protocol:PoseTrackProtocol"

    kit: bool  # PoseTrack21's
    convention: str = option("official", choice("official", "corrected"), "whose rules to follow")
    joint_threshold: float | None = option(None, number(), "tracking leaves out the joints that score less")
