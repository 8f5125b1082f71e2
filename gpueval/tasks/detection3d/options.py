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
    numbers,
    of_run,
    option,
    split_names,
)
from gpueval.tasks.detection.options import Detection
from gpueval.tasks.detection.rules import CATEGORIES

TOOLKITS = ("openpcdet", "mmdet3d", "second", "sa-ssd")
_SCORED = ("Car", "Pedestrian", "Cyclist", "Van", "Person_sitting", "Truck")


def _type(name: str) -> str:
    """As a label file spells it."""
    word = "_".join(name.split())
    return next((own for own in (*_SCORED, "Tram", "Misc") if own.casefold() == word.casefold()), word)


def _types(given: Iterable[str]) -> list[str] | None:
    names = {name.casefold(): name for name in map(_type, clean_names(given) or ())}
    usable = names and "dontcare" not in names and not any("/" in name for name in names)
    return list(names.values()) if usable and not isinstance(given, set) else None


def _overlaps(given: object) -> dict[str, tuple[float, float]] | None:
    if not isinstance(given, Mapping) or not all(isinstance(name, str) for name in given):
        return None
    pairs: dict[str, Any] = {_type(name): _PAIR.check(f"min_overlaps[{name!r}]", own) for name, own in given.items()}
    return {name: (pair[0], pair[-1]) for name, pair in pairs.items()}


def _split_overlaps(text: str) -> dict[str, object]:
    return {name: _PAIR.read(own) for name, own in (part.split("=") for part in split_names(text))}


_PAIR = numbers(
    "a number between 0 and 1, or a strict and a lower, loose one",
    lambda own: len(own) <= 2 and 0 < own[-1] <= own[0] < 1,
    separators="/",
)
_OVERLAPS = Kind("a mapping such as {'Car': (0.5, 0.25)}, or as a flag Car=0.5/0.25", _overlaps, _split_overlaps)
_CATEGORIES, _INPUTS = Kind("a list of types other than DontCare", _types, split_names), anything(split_names)
_HEAD = Kind("", lambda value: value if isinstance(value, Mapping) else choice(*TOOLKITS).check("head", value))


class Detection3d(Detection):
    code = "gpueval.tasks.detection3d.task:Detection3dTask"

    projection: str | None = option(None, choice("exact", *TOOLKITS), "how 3D boxes become 2D ones")
    inputs: Sequence[str] | None = of_run(None, _INPUTS, "what the model takes, such as points,calib")
    voxelize: Any = of_run(None, FUNCTION, "package.module:function from a point cloud to its voxels")
    toolkit_config: Any = of_run(None, anything(), "the config of a second.pytorch, SA-SSD or mmdet3d model")
    full_cloud: bool = of_run(False, FLAG, "keep the points outside the camera's view")
    head: str | Mapping[str, Any] | None = of_run(None, _HEAD, f"decode anchor outputs as {listing(TOOLKITS)} does")
    anchors: Any = of_run(None, anything(imported), "package.module:tensor with that head's anchors")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.anchors is not None and self.head is None:
            raise OptionError("anchors needs head=, which says whose decoding they follow.")
        if self.toolkit_config is not None and any(
            own is not None for own in (self.inputs, self.voxelize, self.preprocess)
        ):
            raise OptionError(
                "toolkit_config feeds the model, so it takes the place of inputs, voxelize and preprocess."
            )


class KittiRules(Options):
    code = "gpueval.tasks.detection3d.protocols.kitti.protocol:KittiProtocol"

    categories: list[str] = option(_SCORED[:3], _CATEGORIES, CATEGORIES)
    min_overlaps: dict[str, tuple[float, float]] | None = option(
        None, _OVERLAPS, "each class's strict and loose overlap, as Car=0.5/0.25,Tram=0.7"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        spellings = {name.casefold(): name for name in self.categories}
        given = {spellings.get(name.casefold(), name): own for name, own in (self.min_overlaps or {}).items()}
        if unscored := [name for name in given if name not in self.categories]:
            raise OptionError(f"min_overlaps names {listing(unscored)}, which categories lacks. Add it there.")
        if lacking := [name for name in self.categories if name not in (*_SCORED, *given)]:
            raise OptionError(
                f"KITTI has overlap thresholds for {listing(_SCORED)}, but not for {listing(lacking)}. "
                f"Check the spelling, or pass min_overlaps={{{lacking[0]!r}: 0.5}}."
            )
        object.__setattr__(self, "min_overlaps", given or None)
