"""Track ids for a model that gives none: each pose inherits the id of its match in the frame before."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpueval.datasets.posetrack.outputs import Candidates
from gpueval.ops.groups import chunked_pairs, group_offsets
from gpueval.ops.iou import aligned_iou
from gpueval.ops.oks import oks_shapes, paired_oks
from gpueval.structures.joints import SIGMAS
from gpueval.structures.scores import Floats
from gpueval.tasks.pose.options import Pose
from gpueval.tasks.pose.protocols.posetrack.scene import to_host


def box_areas(boxes: Tensor) -> Tensor:
    return (boxes[:, 2:] - boxes[:, :2]).clamp(min=0).prod(1)


def link(people: Candidates, frames: Sequence[int], options: Pose, backend: str) -> Tensor:
    """Ids from 0 for one sequence's people, who are sorted by frame. `frames` lists the frames that were run."""
    step = torch.searchsorted(people.frame.new_tensor(frames), people.frame)
    offsets = group_offsets(step, len(frames))
    starts = torch.nn.functional.pad(offsets, (1, 0))[step]
    shapes = oks_shapes(people.points[..., :2], box_areas(people.box), SIGMAS)
    pieces = [
        paired_oks(shapes, now, before, backend=backend)
        if options.link_similarity == "oks"
        else aligned_iou(people.box[now], people.box[before], False, backend=backend)
        for now, before in chunked_pairs(starts, offsets[step] - starts)
    ]
    similarity, bounds = to_host(torch.cat(pieces), offsets)

    ids, used, issued = np.full(len(people), -1), 0, 0
    for before, start, end in zip([0, *bounds], bounds, bounds[1:], strict=False):
        shape = end - start, start - before
        matrix = similarity[used : used + shape[0] * shape[1]].reshape(shape)
        used += matrix.size
        rows, columns = _match(matrix, options.link_matching)
        strong = matrix[rows, columns] > options.link_threshold
        ids[start + rows[strong]] = ids[before + columns[strong]]
        new = start + np.flatnonzero(ids[start:end] < 0)
        ids[new] = np.arange(issued, issued + len(new))
        issued += len(new)
    return torch.from_numpy(ids).to(people.device)


def _match(similarity: Floats, matching: str) -> Any:
    if matching == "hungarian":
        from scipy.optimize import linear_sum_assignment

        return linear_sum_assignment(similarity, maximize=True)
    left, pairs = similarity.copy(), np.zeros((2, min(similarity.shape)), np.int64)
    for pair in pairs.T:
        pair[:] = row, column = divmod(int(left.argmax()), left.shape[1])
        left[row], left[:, column] = -np.inf, -np.inf
    return pairs
