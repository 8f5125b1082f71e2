"""From a model's labels to a benchmark's classes."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from gpueval.errors import DataError, OptionError, listing
from gpueval.structures.scores import Noted
from gpueval.structures.tables import AnyTable

Classes = Sequence[str | None] | Mapping[Any, str | None]

# COCO's names for VOC's classes. "dining table" and "potted plant" match by spelling alone.
_SYNONYMS = {"airplane": "aeroplane", "motorcycle": "motorbike", "couch": "sofa", "tv": "tvmonitor"}
_PLACEHOLDERS = {"", "na", "background", "unlabeled"}


def _spelling(name: str) -> str:
    plain = re.sub(r"[\s_/()-]", "", name.casefold())
    return _SYNONYMS.get(plain, plain)


def _by_synonyms(names: Sequence[str], categories: Sequence[str], targets: list[int]) -> list[int]:
    """Ultralytics lists synonyms between slashes, as in "fish/fish food" for LVIS's "fish_(food)"."""
    taken = set(targets)
    free = {_spelling(category): index for index, category in enumerate(categories) if index not in taken}
    for label, name in enumerate(names):
        if targets[label] < 0 and "/" in name:
            synonyms = list(map(_spelling, name.split("/")))
            # Where the lists are in step, the place decides between classes that start alike.
            in_step = len(names) == len(categories) and (own := _spelling(categories[label])).startswith(synonyms[0])
            targets[label] = next((free.pop(one) for one in ([own] if in_step else []) + synonyms if one in free), -1)
    return targets


def names_by_label(classes: Classes) -> dict[int, str]:
    try:
        if isinstance(classes, str | set):
            raise TypeError
        pairs = classes.items() if isinstance(classes, Mapping) else enumerate(classes)
        names = {int(label): "" if name is None else name for label, name in pairs}
        if not names or not all(isinstance(name, str) for name in names.values()):
            raise TypeError
    except (TypeError, ValueError):
        raise OptionError(
            f"classes must be a list of names by label, or a mapping from label to name, not {classes!r:.100}."
        ) from None
    return dict(sorted(names.items()))


class LabelMap:
    """Matches names across case, separators and COCO's spelling. Without `classes`, labels count from 1."""

    def __init__(self, classes: Classes | None, categories: Sequence[str]) -> None:
        self.names = dict(enumerate(categories, 1)) if classes is None else names_by_label(classes)
        exact = {category.casefold(): index for index, category in enumerate(categories)}
        loose = {_spelling(category): index for index, category in enumerate(categories)}
        targets = [exact.get(name.casefold(), loose.get(_spelling(name), -1)) for name in self.names.values()]
        self.targets = _by_synonyms(list(self.names.values()), categories, targets)
        if max(self.targets) < 0:
            raise OptionError(
                f"None of the model's classes ({listing(self.names.values(), 5)}) is among {listing(categories)}. "
                "Pass classes=[names by label], or categories=[...] for your own data."
            )
        unmatched = (name for name, target in zip(self.names.values(), self.targets, strict=True) if target < 0)
        self.dropped = list(dict.fromkeys(name for name in unmatched if _spelling(name) not in _PLACEHOLDERS))
        self.lacking = [category for index, category in enumerate(categories) if index not in self.targets]

    def relabel(self, table: AnyTable, frame_names: Sequence[object]) -> Noted[AnyTable]:
        return Noted(self.apply(table, frame_names), self.warnings(), {"dropped_classes": self.dropped})

    def warnings(self) -> list[str]:
        notes = []
        if self.dropped:
            notes.append(f"Dropped the model's classes that the benchmark lacks: {listing(self.dropped, 100)}.")
        if self.lacking:
            notes.append(f"The model has no label for {listing(self.lacking)}, which stay in the mean undetected.")
        return notes

    def apply(self, table: AnyTable, frame_names: Sequence[object], role: str = "") -> AnyTable:
        """Renumber the `label` column from 0, and drop the rows of classes that the benchmark lacks."""
        given = table.columns()["label"].double()
        known = given.new_tensor(list(self.names))
        slots = torch.searchsorted(known, given).clamp_(max=len(known) - 1)
        outside = known[slots] != given
        if outside.any():
            row = int(outside.nonzero()[0])
            raise DataError(f"Frame {frame_names[int(table.frame[row])]}{role}: {self._explain(float(given[row]))}")
        label = slots.new_tensor(self.targets)[slots]
        relabelled = type(table)(**table.columns() | {"label": label})
        return relabelled if min(self.targets) >= 0 else relabelled.where(label >= 0)

    def _explain(self, label: float) -> str:
        low, high = min(self.names), max(self.names)
        if label == low - 1:
            cause = f"The labels look shifted by one: if they count from {low - 1}, pass"
        elif label == high + 1 and low == 0 and self.targets[0] >= 0:
            cause = "If label 0 is the model's background, put 'background' first in"
        elif label == high + 1:
            cause = "If the labels are shifted by one, or the model has other classes, pass"
        else:
            cause = "If the model has other classes, such as COCO's, pass"
        return f"label {label:g} is outside the class list ({low}..{high}). {cause} classes=[names by label]."


def refuse_classes(classes: Classes | None, predictions: str, instead: str) -> None:
    if classes is not None:
        raise OptionError(f"classes names a model's labels, which {predictions} do not have. Did you mean {instead}?")
