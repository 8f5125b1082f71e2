"""Trying other readings of the predictions on a sample, and scoring the one that fits."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from gpueval.errors import listing
from gpueval.structures.scores import Array
from gpueval.tasks.checks import scales
from gpueval.tasks.checks.inputs import Inputs, is_sure, spread
from gpueval.tasks.checks.readings import Reading
from gpueval.tasks.checks.sample import Sample
from gpueval.tasks.checks.truth import are_normalised

_POOR_FIT, NO_FIT = 0.5, 0.2  # below these, the readings that cost more are tried too
_LEAST_GAIN, _LEAST_LABEL_GAIN = 0.02, 0.005  # in the metric; a few swapped classes move a mean little
_NORMALISED = (
    "The coordinates look normalised to 0..1, but must be in pixels. Multiply by each image's width and height."
)


@dataclass(frozen=True)
class Rereading:
    inputs: Inputs
    metric: str
    measure: Callable[[Reading], float]  # the metric of all predictions, read so
    readings: Iterable[Reading]
    if_nothing_fits: Callable[[], Iterable[Reading]] = tuple
    movable: bool = True  # False for masks
    of_matches: Callable[[Array, Array], Iterable[Reading]] | None = None  # those that boxes cannot show
    is_plausible: Callable[[Reading], bool] = bool

    def warnings(self) -> list[str]:
        inputs = self.inputs
        if not len(inputs.found) or not len(inputs.wanted) or are_normalised(inputs.objects.box.numpy()):
            return []
        boxes = inputs.corners(spread(len(inputs.found), 2000))
        if self.movable and are_normalised(boxes.reshape(-1, 4)):
            return [_NORMALISED]
        gains = list(self._gains(sample := Sample(inputs)))
        sure = [(gain.sum(), own) for own, gain in gains if is_sure(gain) and self.is_plausible(own)]
        # Plainer readings come first, and a fitted one must do clearly better.
        best = next((own for total, own in sure if total >= 0.9 * max(total for total, _ in sure)), None)
        others = self.of_matches(*sample.matches) if self.of_matches else ()
        if told := self._confirmed([own for own in (best, self._reordered(sample), *others) if own]):
            return told
        if (share := (boxes[:, 1] < boxes[:, 0] - 1).any(1).mean()) > 0.2:
            return [f"{share:.0%} of the boxes end before they start. Check the columns' order, and if they are xywh."]
        return []

    def _gains(self, sample: Sample) -> Iterator[tuple[Reading, Array]]:
        before, readings = sample.fit(Reading()), list(self.readings)
        if before.mean() < NO_FIT:
            readings += self.if_nothing_fits()
        if self.movable:
            sized = before.mean() < _POOR_FIT and self.inputs.size_of is not None
            fitted = [*scales.one_scale(sample), *(scales.input_sizes(sample) if sized else ())]
            readings += [own for own in fitted if scales.is_resizing(sample, own)]
        for reading in readings:
            own = sample if reading.frames is None else Sample(self.inputs, frames=reading.frames)
            yield reading, own.fit(reading) - before
        if self.movable and before.mean() < NO_FIT:
            reading, used = scales.frame_scales(sample)
            gain = np.delete(sample.fit(reading) - before, used)
            if scales.is_resizing(sample, reading) and is_sure(gain):
                yield scales.frame_scales(Sample(self.inputs, len(self.inputs.wanted)))[0], gain

    def _confirmed(self, readings: list[Reading]) -> list[str]:
        if not readings:
            return []
        before, scores = self.measure(Reading()), [self.measure(own) for own in readings]
        best = int(np.argmax(scores)) if max(scores) > 1.02 * scores[0] else 0
        after, reading = scores[best], readings[best]
        if not after - np.nan_to_num(before) >= (_LEAST_GAIN if reading.labels is None else _LEAST_LABEL_GAIN):
            return []
        better = f"about {after:.2f}" if reading.is_fitted else f"{after:.3f}"
        number = f": read so, {self.metric} is {better} and not {before:.3f}" * reading.gives_number
        return [f"{reading.cause}{number}. {reading.fix}."]

    def _reordered(self, sample: Sample) -> Reading | None:
        """Any other order of the classes, from the objects that each label lies on."""
        names = self.inputs.categories
        if len(names) < 2 or not _misplaced(*sample.confusions(), least=2):
            return None
        if not (moved := _misplaced(*Sample(self.inputs, 5000).confusions(), least=4)):
            return None
        labels = np.arange(max(len(names), int(self.inputs.found.label.max()) + 1))
        labels[list(moved)] = list(moved.values())
        pairs = (f"{names[a] if a < len(names) else 'an unknown id'} lies on {names[b]}" for a, b in moved.items())
        cause = f"The labels look to be in another class order, since {listing(pairs, 3)}"
        return Reading(cause, "Map them to the annotations' ids, or pass classes=", labels=labels)


def _misplaced(given: Array, true: Array, least: int) -> dict[int, int]:
    """The labels that nearly always lie on one other class, whose objects in turn nearly always get that label."""
    pairs, counts = np.unique(given << 32 | true, return_counts=True)
    one, other = pairs >> 32, pairs & 0xFFFFFFFF
    most = np.maximum(np.bincount(given)[one], np.bincount(true)[other])
    chosen = (one != other) & (counts >= least) & (counts >= 0.6 * most)
    enough = counts[chosen].sum() >= 2 * least
    return dict(zip(one[chosen].tolist(), other[chosen].tolist(), strict=True)) if enough else {}
