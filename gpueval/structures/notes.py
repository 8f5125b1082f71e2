"""Values with what the user should be told about them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

Value = TypeVar("Value")
Other = TypeVar("Other")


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
        after = step(self.value)
        return Noted(after.value, self.warnings + after.warnings, self.details | after.details)

    def map(self, change: Callable[[Value], Other]) -> "Noted[Other]":
        return Noted(change(self.value), self.warnings, self.details)

    def adding(self, *warnings: str, **details: object) -> "Noted[Value]":
        return Noted(self.value, [*self.warnings, *warnings], self.details | details)
