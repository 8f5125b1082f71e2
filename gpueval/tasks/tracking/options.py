"""The options of single-object tracking and of its protocols."""

from typing import Any, ClassVar

from gpueval.errors import OptionError
from gpueval.options import FLAG, Options, anything, choice, count, numbers, of_run, option

_INTERVAL = numbers(
    "two rising run lengths such as (100, 356)",
    lambda ends: len(ends) == 2 and all(isinstance(end, int) for end in ends) and 1 <= ends[0] <= ends[1],
    separators=",-",
)
_SHIFT = "start half a pixel right and down, as pysot's test.py does"
_EAO = "the run lengths that EAO averages, as LOW,HIGH"
_REPETITIONS = "runs of each sequence (default: 1, and on GOT-10k 3 of a tracker that is not deterministic)"
_CONVENTION = "whose rules to follow"
_ONE_PASS = choice("matlab", "pytracking", "ostrack", "pysot", "got10k")


class Tracking(Options):
    code = "gpueval.tasks.tracking.task:TrackingTask"

    seed: int = of_run(0, count(0), "seeds each run of a tracker")
    image_type: str | None = of_run(None, choice("bgr", "rgb", "pil"), "given in place of the toolkit's usual image")
    tracker_config: Any = of_run(None, anything(), "pysot's YAML file for a SiamRPN network")
    crops: str | None = of_run(None, choice("device", "opencv"), "where SiamRPN's crops are made")


class OtbRules(Options):
    code = "gpueval.tasks.tracking.protocols.otb:OtbProtocol"

    convention: str | None = option(None, choice("pysot", "matlab", "pytracking"), _CONVENTION)
    protocol: str = option("ope", choice("ope", "tre", "sre"), "one pass, or temporal or spatial robustness")
    round_boxes: bool = option(False, FLAG, "round a tracker's boxes before scoring them")
    shift_start: bool | None = of_run(None, FLAG, _SHIFT)
    chose_convention: ClassVar[bool]  # set on each instance, and no field

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "chose_convention", self.convention is not None)
        object.__setattr__(self, "convention", self.convention or ("pysot" if self.protocol == "ope" else "matlab"))
        if self.protocol != "ope" and self.convention != "matlab":
            lack = f"{self.convention} has no {self.protocol.upper()}"
            raise OptionError(f"{lack}. Leave convention out, or pass 'matlab'.")


class VotRules(Options):
    code = "gpueval.tasks.tracking.protocols.vot:VotProtocol"

    official_interval: tuple[int, int]
    eao_interval: tuple[int, int] | None = option(None, _INTERVAL, _EAO)
    repetitions: int | None = of_run(None, count(1), _REPETITIONS)
    shift_start: bool | None = of_run(None, FLAG, _SHIFT)


class LasotRules(Options):
    code = "gpueval.tasks.tracking.protocols.lasot:LasotProtocol"

    convention: str = option("matlab", _ONE_PASS, _CONVENTION)
    shift_start: bool | None = of_run(None, FLAG, _SHIFT)


class NfsRules(LasotRules):
    convention: str = option("pytracking", _ONE_PASS, _CONVENTION)  # its authors published no kit


class Got10kRules(Options):
    code = "gpueval.tasks.tracking.protocols.got10k:Got10kProtocol"

    repetitions: int | None = of_run(None, count(1), _REPETITIONS)
    shift_start: bool | None = of_run(None, FLAG, _SHIFT)


class TrackingNetRules(Options):
    code = "gpueval.tasks.tracking.protocols.trackingnet:TrackingNetProtocol"

    shift_start: bool | None = of_run(None, FLAG, _SHIFT)


class LongTermRules(Options):
    code = "gpueval.tasks.tracking.protocols.long_term:LongTermProtocol"

    convention: str = option("matlab", choice("matlab", "pysot", "vot-toolkit"), _CONVENTION)
    shift_start: bool | None = of_run(None, FLAG, _SHIFT)


class AnchorRules(Options):
    code = "gpueval.tasks.tracking.protocols.vot2020:AnchorProtocol"

    eao_interval: tuple[int, int] | None = option(None, _INTERVAL, _EAO)
