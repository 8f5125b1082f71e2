"""pysot's YAML configuration, with its defaults."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from gpueval.errors import OptionError
from gpueval.files import PathLike, read_lines

# Where `load_model` leaves the configuration that came with the weights.
TRACKER_CONFIG = "_gpueval_tracker_config"

_Count = Annotated[int, msgspec.Meta(gt=0, le=4096)]
_Positive = Annotated[float, msgspec.Meta(gt=0, le=4096)]


class Part(msgspec.Struct, rename="upper"):
    type: str = ""
    kwargs: dict[str, Any] = {}


class Adjust(Part):
    adjust: bool = True


class Mask(msgspec.Struct, rename="upper"):
    mask: bool = False


class Anchors(msgspec.Struct, rename="upper", forbid_unknown_fields=True):
    stride: _Count = 8
    ratios: Annotated[tuple[_Positive, ...], msgspec.Meta(min_length=1)] = (0.33, 0.5, 1, 2, 3)
    scales: Annotated[tuple[_Positive, ...], msgspec.Meta(min_length=1)] = (8,)
    anchor_num: int = 5  # follows from the ratios and scales


class Track(msgspec.Struct, rename="upper", forbid_unknown_fields=True):
    type: Literal["SiamRPNTracker", "SiamMaskTracker", "SiamRPNLTTracker"] = "SiamRPNTracker"
    penalty_k: float = 0.04
    window_influence: float = 0.44
    lr: float = 0.4
    exemplar_size: _Count = 127
    instance_size: _Count = 255
    base_size: Annotated[int, msgspec.Meta(ge=0, le=256)] = 8
    context_amount: float = 0.5
    # Only pysot's other trackers use these, but its `cfg` object always has them.
    lost_instance_size: Any = None
    confidence_low: Any = None
    confidence_high: Any = None
    mask_thershold: Any = None
    mask_output_size: Any = None

    def __post_init__(self) -> None:
        if self.instance_size < self.exemplar_size:
            raise ValueError("INSTANCE_SIZE is below EXEMPLAR_SIZE")


class PysotConfig(msgspec.Struct, rename="upper"):
    track: Track
    anchor: Anchors = msgspec.field(default_factory=Anchors)
    backbone: Part = msgspec.field(default_factory=Part)
    adjust: Adjust = msgspec.field(default_factory=Adjust)
    rpn: Part = msgspec.field(default_factory=Part)
    mask: Mask = msgspec.field(default_factory=Mask)


def config_of(network: object) -> PysotConfig | None:
    """What `load_model` left on the network, or the global `cfg` from which pysot's ModelBuilder was built."""
    if is_from_pysot(network) and (module := sys.modules.get("pysot.core.config")):
        return read_config(module.cfg)
    return getattr(network, TRACKER_CONFIG, None)


def is_from_pysot(model: object) -> bool:
    return any(kind.__module__.startswith("pysot.") for kind in type(model).__mro__)


def read_config(source: Mapping[str, Any] | PathLike) -> PysotConfig:
    import yaml

    is_file = isinstance(source, str) or hasattr(source, "__fspath__")
    name = source if is_file else "The config"
    try:
        content = yaml.safe_load("\n".join(read_lines(Path(str(source)).expanduser()))) if is_file else source
        # Not strict, because YAML reads 5e-2 as a string.
        config = msgspec.convert(content, PysotConfig, strict=False)
    except (yaml.YAMLError, msgspec.ValidationError) as error:
        raise OptionError(f"{name} is not a pysot config.yaml: {error}.") from None
    if config.track.type != "SiamRPNTracker" or config.mask.mask:
        raise OptionError(
            f"{name} describes a mask or long-term tracker, but only SiamRPNTracker is built in. "
            "Build the tracker with pysot, and pass that to evaluate."
        )
    return config
