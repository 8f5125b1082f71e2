"""Flat tables: a whole data set as tensor columns of equal length."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor

AnyTable = TypeVar("AnyTable", bound="Table")
AnyMovable = TypeVar("AnyMovable", bound="Movable")


@dataclass(frozen=True)
class Table:
    """Columns that are indexed, moved and joined together. Subclasses add theirs as fields."""

    frame: Tensor  # int64 position in the data set's list of frames

    def __len__(self) -> int:
        return self.frame.shape[0]

    @property
    def device(self) -> torch.device:
        return self.frame.device

    def columns(self) -> dict[str, Tensor]:
        return dict(vars(self))

    def outputs(self: AnyTable, other: AnyTable) -> dict[str, Tensor]:
        """What one model gives alike each time that it runs, to compare with its `other` run on the same frames."""
        return self.columns()

    def broken(self) -> Tensor:
        """The rows that hold NaN or infinity."""
        floats = (column.unsqueeze(1).flatten(1) for column in self.columns().values() if column.is_floating_point())
        return ~torch.cat(list(floats), 1).sum(1).isfinite()

    def map(self: AnyTable, change: Callable[[Tensor], Tensor]) -> AnyTable:
        return type(self)(**{name: change(column) for name, column in self.columns().items()})

    def take(self: AnyTable, rows: Tensor) -> AnyTable:
        return self.map(lambda column: column.index_select(0, rows))

    def where(self: AnyTable, mask: Tensor) -> AnyTable:
        """The rows where `mask` holds, for one host read however many columns there are."""
        return self.take(mask.nonzero().squeeze(1))

    def by_frame(self: AnyTable) -> AnyTable:
        return self.take(self.frame.argsort(stable=True))

    def before(self: AnyTable, frame: int, frames: int) -> AnyTable:
        """The rows of the first so many of all `frames`."""
        return self.where(self.frame < frame) if frame < frames else self

    def to(self: AnyTable, device: torch.device | str) -> AnyTable:
        return self.map(lambda column: column.to(device))

    @classmethod
    def cat(cls: type[AnyTable], parts: Sequence[AnyTable]) -> AnyTable:
        return cls(**{name: torch.cat([getattr(part, name) for part in parts]) for name in parts[0].columns()})


@dataclass(frozen=True)
class Detections(Table):
    """Scored 2D boxes. Row order breaks ties between equal scores."""

    label: Tensor  # int64
    score: Tensor  # float64
    box: Tensor  # float64 [N, 4]

    @classmethod
    def empty(cls, device: torch.device | str) -> "Detections":
        whole = torch.zeros(0, dtype=torch.int64, device=device)
        return cls(whole, whole, whole.double(), whole.double().view(0, 4))


@dataclass(frozen=True)
class Objects(Table):
    """Ground-truth 2D boxes, in annotation order."""

    label: Tensor  # int64
    box: Tensor  # float64 [N, 4]
    difficult: Tensor  # bool


class Movable(Protocol):
    """A table, or tables that go together."""

    def __len__(self) -> int: ...

    def to(self: AnyMovable, device: torch.device | str) -> AnyMovable: ...


@dataclass(frozen=True)
class GroundTruth(Generic[AnyMovable]):
    """What a protocol is told of a split, whether that came from files or from a training loop."""

    rows: AnyMovable
    ids: Sequence[object]  # of the scored frames or sequences
    categories: Sequence[str] = ()
    facts: dict[str, object] = field(default_factory=dict)  # JSON values for the evidence, such as where the images are
    size_of: Callable[[int], tuple[float, float]] | None = field(default=None, kw_only=True)  # width, height or NaN

    def plain_ids(self) -> list[int | str]:
        """As JSON can hold them."""
        return [own if isinstance(own, int) else str(own) for own in self.ids]
