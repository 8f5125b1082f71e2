"""What a protocol hands back, and values with what the user should be told about them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from gpueval.structures.evidence import Evidence

Value = TypeVar("Value")
Other = TypeVar("Other")

TRUE_POSITIVE, FALSE_POSITIVE, IGNORED = 1, 0, -1
OUTCOMES = ("fp", "tp", "ignored")  # indexed by those

Array = NDArray[Any]
Floats = NDArray[np.float64]

# Named columns of equal length. The first is the x axis and the second the y axis.
Curve = dict[str, Array]


@dataclass(frozen=True)
class Layout:
    """How the field tabulates some of the metrics."""

    corner: str  # the heading above the row names
    columns: list[str]
    rows: Sequence[tuple[str, Sequence[str | None]]]  # a row's name, and the metric in each column
    decimals: int = 2
    percent: bool = True


@dataclass(frozen=True)
class Scores:
    metrics: dict[str, float]  # the headline metric comes first
    curves: dict[str, Curve]
    layouts: list[Layout]
    warnings: list[str] = field(default_factory=list)
    details: Mapping[str, object] = field(default_factory=dict)  # JSON values for `Result.details`
    evidence: Evidence | None = None


class Departure(str):
    """A warning that makes a result not comparable with published numbers. An empty one is the user's own choice."""

    @classmethod
    def because(cls, reason: str) -> "Departure":
        return cls(f"{reason}, so the result is not comparable with published numbers.")


@dataclass(frozen=True)
class Noted(Generic[Value]):
    value: Value
    warnings: list[str] = field(default_factory=list)
    details: dict[str, object] = field(default_factory=dict)  # JSON values for `Result.details`

    def then(self, step: Callable[[Value], "Noted[Other]"]) -> "Noted[Other]":
        return step(self.value).after(self)

    def after(self, earlier: "Noted[Other]") -> "Noted[Value]":
        return Noted(self.value, earlier.warnings + self.warnings, earlier.details | self.details)

    def map(self, change: Callable[[Value], Other]) -> "Noted[Other]":
        return Noted(change(self.value), self.warnings, self.details)

    def adding(self, *warnings: str, **details: object) -> "Noted[Value]":
        return Noted(self.value, [*self.warnings, *warnings], self.details | details)


def ratio(top: Array, bottom: Array) -> Array:
    """NaN where the denominator is 0."""
    return np.asarray(top / np.where(bottom == 0, np.nan, bottom))
