"""Sizes far above real use. Past them a quick refusal is kinder than running out of time or memory."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from gpueval.errors import DataError

if TYPE_CHECKING:
    from torch import Tensor

FILE_BYTES = 4 << 30
ROWS_PER_FRAME = 1_000_000
PAIRS_PER_FRAME = 1_000_000_000
_ADVICE = "Apply NMS or a score threshold first."


def require_frame_sizes(predicted: "Tensor", labelled: "Tensor", names: Sequence[object]) -> None:
    """Check the `frame` columns of predictions and labels. At most one host read."""
    if len(predicted) <= ROWS_PER_FRAME and len(predicted) * len(labelled) <= PAIRS_PER_FRAME:
        return
    rows, labels = (
        frames.new_zeros(len(names)).index_add_(0, frames, frames.new_ones(1).expand(len(frames)))
        for frames in (predicted, labelled)
    )
    crowded = ((rows > ROWS_PER_FRAME) | (rows * labels > PAIRS_PER_FRAME)).nonzero()
    if len(crowded):
        frame = int(crowded[0])
        raise DataError(
            f"Frame {names[frame]} has {int(rows[frame]):,} predictions and {int(labels[frame]):,} labels. The limits "
            f"are {ROWS_PER_FRAME:,} predictions and {PAIRS_PER_FRAME:,} pairs. {_ADVICE}"
        )


def require_at_most(most: int, frames: "Tensor", names: Sequence[object], what: str, advice: str = _ADVICE) -> None:
    """`frames` rises, and has an entry for each of `what`."""
    later = frames[most:]
    if len(later) and len(crowded := later[later == frames[: len(later)]]):
        raise DataError(f"Frame {names[int(crowded[0])]} has over {most:,} {what}, which is the limit. {advice}")
