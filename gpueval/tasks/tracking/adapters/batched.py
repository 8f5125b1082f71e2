"""The interface of a tracker that follows many sequences at once."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from torch import Tensor


@runtime_checkable
class BatchedTracker(Protocol):
    """Any object with these two methods is stepped through up to `batch_size` runs together.

    A slot is a number below `batch_size`, under which the tracker keeps one target's state. Frames are uint8 RGB
    [H, W, 3] on the device. They differ in size, and may be shared between slots, so they must not be changed.
    """

    def start(self, slots: Sequence[int], frames: Sequence[Tensor], boxes: Tensor) -> None:
        """Forget what these slots held, and give them the targets in float64 `boxes` [N, 4], as x, y, w, h."""

    def step(self, slots: Sequence[int], frames: Sequence[Tensor]) -> Tensor:
        """Follow these slots into their next frames, and return boxes [N, 4], or for VOT also polygons [N, 8]."""
