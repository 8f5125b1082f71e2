"""What a protocol hands back."""

from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from gpueval.structures.evidence import Evidence

TRUE_POSITIVE, FALSE_POSITIVE, IGNORED = 1, 0, -1

Array = NDArray[Any]

# Named columns of equal length. The first is the x axis and the second the y axis.
Curve = dict[str, Array]


@dataclass(frozen=True)
class Layout:
    """How the field tabulates some of the metrics."""

    corner: str  # the heading above the row names
    columns: list[str]
    rows: list[tuple[str, list[str | None]]]  # a row's name, and the metric in each column
    decimals: int = 2
    percent: bool = True


@dataclass(frozen=True)
class Scores:
    metrics: dict[str, float]  # the headline metric comes first
    curves: dict[str, Curve]
    layouts: list[Layout]
    warnings: list[str] = field(default_factory=list)
    details: dict[str, object] = field(default_factory=dict)  # JSON values for `Result.details`
    evidence: Evidence | None = None
