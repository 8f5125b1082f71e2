"""An opened split of a data set, in whatever format, and the one way in which predictions find their frames."""

import os
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Generic

import numpy as np
from torch import Tensor

from gpueval.errors import DataError, OptionError, counted, listing
from gpueval.files import PathLike
from gpueval.structures.scores import Departure, Noted
from gpueval.structures.tables import AnyMovable, GroundTruth


class Split(ABC, Generic[AnyMovable]):
    """A format's `code` is called as `(options, settings, **needs)`, with what its protocol `needs` of it.

    It reads the ground truth then, so that a broken data set fails before a model runs. One rank of each node first
    calls its `fetch(options, settings)`, if it has one. Before that, `score` enters its
    `read_ahead(path, **needs)`, if it has one, and later gives what that returns to `read` in place of the path.
    """

    name: str
    ids: Sequence[Hashable]  # of all frames, or sequences where predictions come by those
    scored: int  # how many of them, from the start
    frames: int
    truth: GroundTruth[Any]
    warnings: list[str]
    labelled = True  # False for a test split, which only the benchmark's server can score

    unit = "images"
    id_keys: tuple[str, ...] = ("image_id",)
    named = True  # False where `ids` are only positions
    missing_is_empty = False
    shares_ids = False  # with the other splits, whose result files then have the same names

    def is_own_form(self, given: object) -> bool:
        """Whether `read` takes these predictions. Others are a model's outputs, one for each frame."""
        return isinstance(given, str | os.PathLike)

    @abstractmethod
    def read(self, given: Any) -> Noted[AnyMovable]:
        """Results in the format's own files, or its own forms in memory."""

    @abstractmethod
    def write(self, folder: Path, predictions: AnyMovable) -> list[str]:
        """The files that `read` takes back to the same scores. Returns any warnings."""

    @abstractmethod
    def result_files(self, folder: Path) -> list[Path]:
        """The files there that `write` would replace, or that `read` would take together with the new ones."""

    @abstractmethod
    def input_files(self) -> Mapping[str, Sequence[Path]]:
        """What a model would be given, by kind."""

    def file_names(self) -> Sequence[str | None]:
        """Of the images, where those are not their ids."""
        return ()

    def other_results(self, folder: Path) -> list[str]:
        """The names of results there that belong to another part of this benchmark."""
        return []

    def key(self, name: Hashable) -> Hashable:
        """The same for every spelling of an id."""
        return name

    def locate(self, names: Sequence[Hashable]) -> Noted[list[int]]:
        """The position of each id, or -1."""
        places = {self.key(name): place for place, name in enumerate(self.ids)}
        found = [places.get(self.key(name), -1) for name in names]
        if not (unknown := [repr(name) for name, place in zip(names, found, strict=True) if place < 0]):
            return Noted(found)
        if set(self.needed()) - set(found):
            raise DataError(
                f"The predictions have unknown ids, such as {listing(unknown[:5])}. The split has ids such as "
                f"{listing(map(repr, self.ids[:3]))}. {id_advice(names, self.ids, self.file_names())}"
            )
        note = f"Left out {counted(len(unknown), self.unit)} that the split lacks: {listing(unknown, 3)}."
        return Noted(found, [note])

    def needed(self) -> Sequence[int]:
        return range(self.scored)

    def orders(self) -> list[Sequence[int]]:
        """The positions that a list without ids may stand for. Its length decides."""
        return [range(self.scored), range(len(self.ids))]


def pair_frames(split: Split[Any], given: object) -> Noted[dict[int, Any]]:
    """Each scored frame's output, by id: from a mapping, or a list whose dicts have one. Other lists go by position."""
    if isinstance(given, Mapping):
        return _by_id(split, list(given), list(given.values()))
    if not isinstance(given, Sequence | np.ndarray) or not split.orders():
        forms = "a list of them in the split's order, or " * bool(split.orders())
        raise DataError(
            f"Cannot score a {type(given).__name__}. Pass result files, or the outputs for all {split.unit}: "
            f"{forms}a mapping from each one's id."
        )
    names = [own_id(output, split.id_keys) for output in given]
    if not split.named and {split.key(name) for name in names} != set(split.ids):
        names = [None] * len(names)
    if names and None not in names:
        return _by_id(split, names, list(given))
    order = next((order for order in split.orders() if len(order) == len(given)), None)
    if order is None:
        raise DataError(
            f"The predictions cover {len(given):,} {split.unit}, but the split has {split.scored:,}. "
            "Give one entry for each, in the split's order, or a mapping by id."
        )
    stated = {index: name for index, name in enumerate(names) if name is not None}
    places = {split.key(name): place for place, name in enumerate(split.ids)} if stated else {}
    for index, name in stated.items():
        if places.get(split.key(name)) != order[index]:
            raise DataError(
                f"predictions[{index}] is frame {split.key(name)}, where the split has {split.ids[order[index]]}. "
                "Keep the split's order, give every entry its id, or pass a mapping by id."
            )
    return Noted({place: output for place, output in zip(order, given, strict=True) if place < split.scored})


def _by_id(split: Split[Any], names: Sequence[Hashable], outputs: Sequence[object]) -> Noted[dict[int, Any]]:
    if repeated := [key for key, uses in Counter(map(split.key, names)).items() if uses > 1]:
        raise DataError(f"The predictions name {listing(repeated, 5)} more than once. Give one entry for each.")
    places = split.locate(names)
    found = {place: own for place, own in zip(places.value, outputs, strict=True) if 0 <= place < split.scored}
    paired = places.map(lambda _: dict(sorted(found.items())))
    if not (missing := listing((split.ids[place] for place in split.needed() if place not in found), 5)):
        return paired
    if split.missing_is_empty:
        return paired.adding(f"No predictions for {missing}, which count as empty.")
    raise DataError(f"No predictions for {missing}. Each of the {split.unit} needs an entry, if only an empty one.")


def own_id(output: object, keys: Sequence[str]) -> Hashable:
    """SECOND nests it in `metadata`, and SA-SSD repeats it for each box."""
    if not isinstance(output, Mapping):
        return None
    value = next((output[key] for key in keys if output.get(key) is not None), None)
    if value is None:
        return own_id(output.get("metadata"), keys)
    values: list[Hashable] = np.ravel(value.tolist() if isinstance(value, Tensor) else value).tolist()
    return values[0] if values else None


def id_advice(given: Iterable[object], ids: Sequence[object], files: Sequence[str | None] = ()) -> str:
    """Why some of the `given` ids are none of `ids`."""
    names, known = {spelled_id(name) for name in given}, {spelled_id(name) for name in ids}
    if names <= known:
        return "They differ only in type or spelling: a number is no string, with or without quotes and leading zeros."
    if (stems := {file_stem(name) for name in names}) <= known:
        return "They are file names. Leave out the folder and the ending."
    if stems <= {file_stem(file) for file in files if file}:
        return "They look like the images' file names. Look up each file's id in the annotations' `images`."
    for step in (-1, 1) if all(map(str.isdecimal, names)) else ():
        # Of consecutive ids that are shifted by one, only the first or the last is unknown.
        is_next = len(names) == 1 and str(int(min(names)) + 2 * step) in known
        if {str(int(name) + step) for name in names} <= known and (is_next or len(names) > len(known) / 2):
            return (
                "They may be off by one, as positions are, or of another split. Give each the id that this split has."
            )
    return "Both must be of the same split and type."


def spelled_id(name: object) -> str:
    text = str(int(name) if isinstance(name, float) and name.is_integer() else name)
    return text.lstrip("0") or "0" if text.isdecimal() else text


def file_stem(file: str) -> str:
    """Without its folder, its ending and a number's leading zeros."""
    return spelled_id(without_ending(file.replace("\\", "/").rpartition("/")[2]))


def without_ending(name: str) -> str:
    """For a list that was made by listing a folder."""
    return re.sub(r"(?i)\.(jpe?g|png|bmp|webp|tiff?|xml|txt|bin)$", "", name)


def judge_size(
    scored: int, listed: int, official: Collection[int] | None, title: str, unit: str = "frames"
) -> list[str]:
    """Whether this is all of an official split. `official` holds its sizes, and is None for the user's own data."""
    if scored < listed:
        return [Departure.because(f"Scored a subset, {scored:,} of {listed:,} {unit}")]
    if official is None:
        return [Departure()]
    if listed in official:
        return []
    fact = f"has {' or '.join(f'{size:,}' for size in official)}" if official else "is no official split"
    return [Departure.because(f"Scored a subset or another list of {listed:,} {unit}, where {title} {fact}")]


def data_folders(root: PathLike | None) -> list[Path]:
    """Where to look, in order."""
    places = [root] if root is not None else [os.environ.get("GPUEVAL_DATA"), "data", "~/data"]
    return [Path(place).expanduser().absolute() for place in places if place is not None and place != ""]


def find_root(
    root: PathLike | None, below: Sequence[str], fits: Callable[[Path], bool], wanted: str, advice: str = ""
) -> Path:
    """The first folder that `fits`, trying the relative paths `below` each place and then the place itself."""
    tried = [folder / step for folder in data_folders(root) for step in (*below, "")]
    for candidate in tried:
        if fits(candidate):
            return candidate
    advice += yolo_advice(root)
    raise DataError(f"Cannot find {wanted}. Tried: {listing(tried)}. Pass root= (--root) or set GPUEVAL_DATA.{advice}")


def yolo_advice(root: PathLike | None) -> str:
    """Follows an error about a data set that is not there, if `root` has one in Ultralytics' layout."""
    places = (own for place in data_folders(root) for own in (place, place / "data.yaml"))
    found = next((path for path in places if path.suffix in (".yaml", ".yml") and path.is_file()), None)
    return f" For {found}, in Ultralytics' layout, the benchmark is yolo." if found else ""


def require_distinct(ids: list[str], source: object) -> list[str]:
    if not ids:
        raise DataError(f"{source} lists no images. It needs one id for each.")
    if repeated := [name for name, uses in Counter(ids).items() if uses > 1]:
        raise DataError(f"{source} lists {listing(repeated, 5)} more than once. Remove the repeats.")
    return ids


def name_key(name: str) -> str:
    """The same for Jogging-1, jogging_1 and Jogging.1, and for Human4, whose only target is the second."""
    key = re.sub(r"[-_. ]", "", re.sub(r"(?<=\d)[-_. ]+(?=\d)", "/", name.casefold()))  # 1_11 is not 11_1
    return "human4/2" if key in ("human4", "human42") else key


def choose_sequences(names: Iterable[str], wanted: Sequence[str] | None) -> list[str]:
    """The names that the `sequences` option picks, in the data set's order."""
    names = list(names)
    uses = Counter(map(name_key, names))
    if alike := [name for name in names if uses[name_key(name)] > 1]:
        raise DataError(f"The sequences {listing(alike)} differ only in case or separators. Rename them.")
    if wanted is None:
        return names
    known = set(map(name_key, names))
    if unknown := [name for name in wanted if name_key(name) not in known]:
        raise OptionError(f"Unknown sequences: {listing(unknown)}. Choose from: {listing(names, 100)}.")
    keys = set(map(name_key, wanted))
    return [name for name in names if name_key(name) in keys]
