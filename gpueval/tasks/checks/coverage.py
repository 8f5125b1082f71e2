"""Results that are not all there."""

import math
from collections.abc import Iterator

import numpy as np

from gpueval.errors import listing
from gpueval.structures.scores import Array
from gpueval.tasks.checks.inputs import Inputs, spread
from gpueval.tasks.checks.repeats import repeated_objects, repeated_predictions

_CHANCE = 0.002  # that frames which are empty at random show such a pattern
_MOST_RANKS = 64


def missing_frames(inputs: Inputs, shortest_run: float = 0.02) -> list[str]:
    """Frames that have objects and no detection, where chance does not explain which or how many."""
    frames = np.flatnonzero(inputs.objects_per_frame)
    counts = inputs.found_per_frame[frames]
    if not 0 < (empty := int((counts == 0).sum())) < len(frames):
        return []
    patterns = [*_runs(counts == 0, frames, inputs, shortest_run), *_strides(counts == 0, frames)]
    chance, pattern = min(patterns, default=(1.0, ""))
    if chance > _CHANCE:
        # Chao's estimate: a detector that leaves many frames empty also leaves many with one or two detections.
        usual = (int((counts == 1).sum()) + 1) ** 2 / (int((counts == 2).sum()) + 1)
        if empty <= max(5 + 3 * usual, 0.08 * len(frames), ((counts == 1) | (counts == 2)).sum()):
            return []
        pattern = f"though the others have {np.median(counts[counts > 0]):g} at the median"
    return [
        f"{empty:,} of the {len(frames):,} frames with objects have no detection at all, {pattern}. "
        "The results may lack a rank's share, or be cut short: merge every rank's, and check that the job finished."
    ]


def _all_empty(chosen: int, empty: int, frames: int) -> float:
    """The chance that so many chosen frames are all among the empty ones."""
    return math.exp(_log_choose(frames - chosen, empty - chosen) - _log_choose(frames, empty))


def _log_choose(count: int, chosen: int) -> float:
    return math.lgamma(count + 1) - math.lgamma(chosen + 1) - math.lgamma(count - chosen + 1)


def _runs(empty: Array, frames: Array, inputs: Inputs, shortest: float) -> Iterator[tuple[float, str]]:
    starts, ends = np.flatnonzero(np.diff(empty, prepend=False, append=False)).reshape(-1, 2).T
    for run in {int((ends - starts).argmax()), len(starts) - 1}:
        start, end = int(starts[run]), int(ends[run])
        if end - start >= max(4, shortest * len(empty)):
            places = 1 if end == len(empty) else 2 * len(empty)
            span = f"{inputs.ids[frames[start]]} to {'the end' if places == 1 else inputs.ids[frames[end - 1]]}"
            yield places * _all_empty(end - start, int(empty.sum()), len(empty)), f"among them all from {span}"


def _strides(empty: Array, frames: Array) -> Iterator[tuple[float, str]]:
    """A DistributedSampler gives each rank every n-th frame."""
    silent, heard = frames[empty], frames[~empty][:2000]
    for ranks in range(2, min(_MOST_RANKS, len(frames) // 3) + 1):
        if (
            len(silent) * ranks < len(frames) / 2
            or (lost := np.bincount(heard % ranks, minlength=ranks) == 0).sum() == 0
        ):
            continue
        if (chosen := int(lost[silent % ranks].sum())) and not lost[frames[~empty] % ranks].any():
            choices = 2 * ranks**2 * math.comb(ranks, int(lost.sum()))
            pattern = f"among them the same {lost.sum()} of every {ranks} frames"
            yield choices * _all_empty(chosen, len(silent), len(frames)), pattern


def missing_classes(inputs: Inputs) -> list[str]:
    """Classes without any detection, which at the other classes' rate would have many."""
    classes = len(inputs.categories)
    objects = np.bincount(inputs.objects.label.numpy()[inputs.wanted], minlength=classes)
    found = np.bincount(inputs.found.label.numpy(), minlength=classes)[:classes]
    rate = min(1, np.minimum(found, objects).sum() / max(objects[found > 0].sum(), 1))
    if not len(absent := np.flatnonzero((found == 0) & (objects * rate >= 10))):
        return []
    names = listing((f"{inputs.categories[label]} ({objects[label]:,} objects)" for label in absent.tolist()), 10)
    return [
        f"There are no detections of {names}, which lowers the mean. "
        "Check that the class's results were written, and that the model has a label for it."
    ]


def cut_scores(inputs: Inputs, usual: float = 0.1) -> list[str]:
    """Scores that stop abruptly, well above the `usual` threshold of an evaluation."""
    scores = inputs.found.score.numpy()
    unit = 100 if len(scores) and scores[0] > 2 else 1  # some tools write percent
    if len(scores) < 20 or not usual * 1.3 < (lowest := float(scores.min()) / unit) < 0.99 or scores.max() > unit:
        return []
    counts, own = inputs.found_per_frame, np.sort(scores[spread(len(scores), 5000)]) / unit
    if counts.min() == counts.max() >= 20 or len(np.unique(own)) < 10:  # cut by number, or no real scores
        return []
    # Left alone, scores thin out toward the lowest. At a threshold, usually a round one, they are as dense as ever.
    rank, is_round = max(5, len(own) // 50), (lowest + 1e-6) % 0.05 < min(0.02, 3 * (own[5] - own[0]) / 5 + 1e-3)
    if own[rank] - lowest > (8 if is_round else 2 * (len(own) >= 50)) * rank / len(own) * (own[-1] - lowest):
        return []
    if np.array_equal(counts, inputs.objects_per_frame):
        return []  # one detection for each object, so none was lost
    return [
        f"The lowest score is {lowest * unit:.3f}, so the results look cut at a threshold, which lowers recall and AP. "
        f"Keep the detections down to a score of {min(usual, 0.05) * unit:g} or less."
    ]


def capped(inputs: Inputs, cap: int | None = None) -> list[str]:
    """Objects that outnumber the rules' `cap` for each frame and class, or the most that the model gives."""
    objects, found, classes = inputs.objects_per_frame, inputs.found_per_frame, max(len(inputs.categories), 1)
    if cap is not None and objects.max(initial=0) > cap:
        groups = (inputs.objects.frame.numpy() * classes + inputs.objects.label.numpy())[inputs.wanted]
        sizes = np.unique(groups, return_counts=True)[1]
        if beyond := int((sizes - cap).clip(min=0).sum()):
            return [
                f"An image has up to {sizes.max():,} objects of one class, but only its best {cap} detections count, "
                f"so {beyond:,} objects cannot be found. Raise max_detections= (--max-detections)."
            ]
    most = int(found.max(initial=0))
    if most >= 20 and (full := int(((found == most) & (objects > most)).sum())) >= (2 if most % 10 == 0 else 5):
        return [
            f"No frame has more than {most} detections, and {full:,} with just that many have more objects. "
            "Raise the model's own cap, such as detections_per_img or max_det."
        ]
    return []


def check_coverage(inputs: Inputs, cap: int | None = None) -> list[str]:
    """For 2D detection."""
    if not len(inputs.found):
        return ["There are no detections at all."]
    caps = repeated_objects(inputs) or capped(inputs, cap)
    return [*missing_frames(inputs), *cut_scores(inputs), *repeated_predictions(inputs), *caps]
