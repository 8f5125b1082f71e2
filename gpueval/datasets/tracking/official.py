"""The official lists of sequences, and the spellings of their names."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from gpueval.datasets.split import name_key
from gpueval.datasets.tracking.videos import Video
from gpueval.errors import listing
from gpueval.structures.scores import Departure


class Listed(NamedTuple):
    frames: int | None = None
    flags: str = ""  # a 0 or 1 for each attribute
    folder: str = ""  # UAV123 cuts several sequences from one folder of images
    first_image: int = 1


@cache
def _lists() -> Any:
    return json.loads((files(__package__) / "sequences.json").read_bytes())


@cache
def official_list(title: str) -> dict[str, Listed]:
    """Empty where it is not known."""
    if title == "got10k-val":
        return {f"GOT-10k_Val_{number:06}": Listed() for number in range(1, 181)}
    listed = _lists().get(title, {}).get("sequences", {})
    return {name: Listed(*listed[name]) if isinstance(listed, dict) else Listed() for name in listed}


def attribute_names(title: str) -> list[str]:
    return list(_lists().get(title, {}).get("attributes", []))


def official_attributes(title: str, name: str) -> list[str]:
    flags = official_list(title).get(name, Listed()).flags
    return [attribute for attribute, flag in zip(attribute_names(title), flags, strict=False) if flag == "1"]


def judge_list(videos: Sequence[Video], lengths: Mapping[str, int | None], title: str, unit: str) -> list[str]:
    if {video.name for video in videos} != lengths.keys():
        return [Departure.because(f"Scored a subset or another list than the {len(lengths)} {unit} of {title}")]
    odd = [video.name for video in videos if lengths[video.name] not in (None, len(video))]
    return [Departure.because(f"The ground truth of {listing(odd)} is not of the official length")] * bool(odd)


class Names:
    """Finds a sequence by its exact name first. TNL2K has names that differ only in case and separators."""

    def __init__(self, names: Iterable[str], prefix: str = "", exact: bool = False) -> None:
        self.names, self.prefix = set(names), prefix
        uses = Counter(map(name_key, self.names))
        self.by_key = {} if exact else {name_key(name): name for name in self.names if uses[name_key(name)] == 1}

    def find(self, spelling: str) -> str | None:
        stems = spelling, spelling.removeprefix(self.prefix)
        alike = (self.by_key.get(name_key(stem)) for stem in stems)
        return next((stem for stem in stems if stem in self.names), None) or next(filter(None, alike), None)
