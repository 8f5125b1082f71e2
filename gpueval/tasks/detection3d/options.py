"""The options of 3D detection and of KITTI's protocol."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gpueval.errors import OptionError, listing
from gpueval.options import (
    FLAG,
    FUNCTION,
    Kind,
    Options,
    anything,
    choice,
    clean_names,
    imported,
    of_run,
    option,
    split_names,
)
from gpueval.tasks.detection.options import Detection
from gpueval.tasks.detection.rules import CATEGORIES

TOOLKITS = ("openpcdet", "mmdet3d", "second", "sa-ssd")
_SCORED = ("Car", "Pedestrian", "Cyclist", "Van", "Person_sitting", "Truck")


def _types(given: Iterable[str]) -> list[str] | None:
    spellings = {name.casefold(): name for name in _SCORED}
    known = [spellings.get(name.strip().casefold(), "") for name in clean_names(given) or [""]]
    return list(dict.fromkeys(known)) if all(known) and not isinstance(given, set) else None


_CATEGORIES, _INPUTS = Kind(f"a list from {listing(_SCORED)}", _types, split_names), anything(split_names)
_HEAD = Kind("", lambda value: value if isinstance(value, Mapping) else choice(*TOOLKITS).check("head", value))


class Detection3d(Detection):
    code = "gpueval.tasks.detection3d.task:Detection3dTask"

    projection: str | None = option(None, choice("exact", *TOOLKITS), "how 3D boxes become 2D ones")
    inputs: Sequence[str] | None = of_run(None, _INPUTS, "what the model takes, such as points,calib")
    voxelize: Any = of_run(None, FUNCTION, "package.module:function from a point cloud to its voxels")
    full_cloud: bool = of_run(False, FLAG, "keep the points outside the camera's view")
    head: str | Mapping[str, Any] | None = of_run(None, _HEAD, f"decode anchor outputs as {listing(TOOLKITS)} does")
    anchors: Any = of_run(None, anything(imported), "package.module:tensor with that head's anchors")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.anchors is not None and self.head is None:
            raise OptionError("anchors needs head=, which says whose decoding they follow.")


class KittiRules(Options):
    code = "gpueval.tasks.detection3d.protocols.kitti.protocol:KittiProtocol"

    categories: list[str] = option(_SCORED[:3], _CATEGORIES, CATEGORIES)
