"""Which ground-truth frame each frame of a result file is."""

from collections import Counter
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpueval.datasets.posetrack.annotations import Sequences
from gpueval.datasets.posetrack.documents import Listing
from gpueval.errors import DataError, counted, listing

_WARNINGS = {
    "positional": "Frames were paired by position, as their names and ids are not the ground truth's, in {names}.",
    "contradicting": "Image names and ids point to different frames in {names}. Whichever match more frames were "
    "followed, and names on a tie. Check the numbering and the file's name.",
    "unknown": "Left out {frames} that the ground truth lacks: {names}.",
    "missing": "{count:,} labelled frames are not listed, and count as empty: {names}.",
}


def _name_key(name: str) -> str | None:
    """The file and its folder: what lies above differs from machine to machine."""
    name = name.replace("\\", "/")
    return name[name.rfind("/", 0, max(name.rfind("/"), 0)) + 1 :] or None


class Pairing:
    """Pairs files with the frames of a split before `end`, and keeps what it must report."""

    def __init__(self, split: Sequences, end: int, by_flag: bool) -> None:
        """With `by_flag`, a frame that `is_labeled` is scored even if it lists nobody."""
        frames = split.truth.frames
        self.split, self.end, self.sequence_of = split, end, frames.sequence.numpy()
        self.scored = ((frames.peopled | (frames.labelled & by_flag)) & (frames.frame < end)).numpy()
        self.needed = range(self.sequence_of[end - 1] + 1)
        self._noted: dict[str, list[str]] = {kind: [] for kind in _WARNINGS}

    def frames(self, given: Listing, sequence: int | None = None) -> NDArray[np.int64]:
        """The split's frame for each one given, or -1. Without `sequence` the file is of the whole split."""
        scope = range(len(self.scored)) if sequence is None else self.split.frames_of(sequence)
        found = self._by_key(given, scope, sequence is not None)
        same_count = given.complete and len(found) == len(scope)
        if given.complete and not (found >= 0).any():
            self._require_position_to_serve(given, scope)
            self._noted["positional"].append(given.source)
            return np.arange(scope.start, scope.stop)
        if len(found) and (found < 0).all():
            raise self._no_match(given, scope)

        unknown = [given.label(frame) for frame in np.flatnonzero(found < 0).tolist()]
        if unknown and same_count:
            raise DataError(
                f"{given.source} has as many frames as the ground truth, but no ground-truth frame matches "
                f"{listing(unknown, 5)}. Its numbering looks shifted: use the ground truth's names and ids."
            )
        self._noted["unknown"] += unknown
        covered, names = np.bincount(found[found >= 0], minlength=len(self.scored)), self.split.truth.names
        if covered.max() > 1:
            raise DataError(f"{given.source} lists frame {names[int(covered.argmax())]} twice. Merge them.")
        if sequence is None:
            absent = np.setdiff1d(self.sequence_of[self.scored], self.sequence_of[covered > 0])
            self.require_sequences(given.source, absent.tolist())
        if given.complete:
            self._noted["missing"] += [names[frame] for frame in scope if self.scored[frame] and not covered[frame]]
        return found

    def require_sequences(self, source: str, missing: Sequence[int]) -> None:
        if missing:
            raise DataError(
                f"{source} has nothing for {len(missing)} of the {len(self.needed)} sequences: "
                f"{listing(self.split.sequences[sequence] for sequence in missing)}. "
                "Check the split and the version of the labels, or choose some with sequences= (--sequences)."
            )

    def warnings(self) -> list[str]:
        return [
            _WARNINGS[kind].format(names=listing(names, 3), count=len(names), frames=counted(len(names), "frames"))
            for kind, names in self._noted.items()
            if names
        ]

    @cached_property
    def _name_keys(self) -> list[str | None]:
        return [_name_key(name) for name in self.split.names]

    @cached_property
    def _frames_by_id(self) -> dict[Any, int]:
        return _places(self.split.ids, range(len(self.scored)))

    def _by_key(self, given: Listing, scope: range, one_sequence: bool) -> NDArray[np.int64]:
        """By name; or by id where that finds more, or where names are of no help."""
        keys, own = [_name_key(name) for name in given.names], self._name_keys[scope.start : scope.stop]
        if one_sequence and not any(key and "/" in key for key in keys):
            own = [key and key.rpartition("/")[2] for key in own]
        by_name = _look_up(keys, own, scope)
        by_id = _look_up(given.ids, self.split.ids[scope.start : scope.stop], scope)
        anywhere = np.array([self._frames_by_id.get(key, -1) for key in given.ids], np.int64)
        if ((by_name >= 0) & (anywhere >= 0) & (by_name != anywhere)).any():
            self._noted["contradicting"].append(given.source)
        if (by_name >= 0).sum() >= (by_id >= 0).sum() and (by_name >= 0).any():
            return by_name
        # Ids that are renumbered, such as from 0 in place of 1, match in part by chance.
        renumbered = given.complete and len(by_id) == len(scope) and (by_id < 0).any() and (by_name < 0).all()
        return by_name if renumbered else by_id

    def _require_position_to_serve(self, given: Listing, scope: range) -> None:
        if len(given.names) != len(scope):
            raise self._no_match(given, scope)
        whole = range(len(self.scored))
        for keys, own in (([_name_key(name) for name in given.names], self._name_keys), (given.ids, self.split.ids)):
            found = _look_up(keys, own, whole)
            if (found >= 0).all() and not any(frame in scope for frame in found.tolist()):
                other = self.split.sequences[self.sequence_of[found[0]]]
                raise DataError(f"{given.source} holds the frames of another sequence, {other}. Check its file name.")

    def _no_match(self, given: Listing, scope: range) -> DataError:
        def example(names: Sequence[str], ids: Sequence[int | None], frame: int) -> str:
            parts = [names[frame], "" if ids[frame] is None else f"id {ids[frame]}"] if names else []
            return ", ".join(filter(None, parts)) or "none"

        counts = f" The counts differ too, {len(given.names):,} and {len(scope):,}." if given.complete else ""
        return DataError(
            f"No frame of {given.source} ({example(given.names, given.ids, 0)}, ...) matches one of the ground truth "
            f"({example(self.split.names, self.split.ids, scope.start)}, ...).{counts} "
            "Use the ground truth's image names or ids."
        )


def _look_up(keys: Sequence[Hashable], own: Sequence[object], scope: range) -> NDArray[np.int64]:
    frames = _places(own, scope)
    return np.array([frames.get(key, -1) for key in keys], np.int64)


def _places(own: Sequence[object], scope: range) -> dict[Any, int]:
    """A key that several frames share finds none of them."""
    uses = Counter(own)
    return {key: frame for key, frame in zip(own, scope, strict=True) if key is not None and uses[key] == 1}
