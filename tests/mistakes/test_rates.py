"""How often a mistake is named, and how often sound data is accused, on a few seeds of `trials`."""

import numpy as np
import pytest

from tests.mistakes import trials, worlds


def test_mistakes_are_named(tmp_path, record_property):
    rates = {
        (door.__name__, mistake): np.mean(trials.named(door, mistake, range(4), tmp_path))
        for door, (_, mistakes) in trials.DOORS.items()
        for mistake in mistakes
    }
    record_property("named", rate := float(np.mean(list(rates.values()))))
    assert rate >= 0.95 and min(rates.values()) > 0, {key: own for key, own in rates.items() if own < 1}


def test_sound_data_is_seldom_accused(tmp_path, record_property):
    found = [own for door in trials.DOORS for own in trials.accusations(door, range(60), tmp_path)]
    record_property("accused", rate := sum(map(bool, found)) / len(found))
    assert rate < 0.01, list(filter(None, found))


@pytest.mark.parametrize("mistake", ["y first", "corners for xywh", "labels shifted"])
def test_the_number_that_is_named_is_the_one_without_the_mistake(mistake, tmp_path):
    world = worlds.images(1)
    right, wrong = (worlds.coco(world, tmp_path, change) for change in (lambda own: own, trials.MISTAKES[mistake][0]))
    assert f"AP is {right.metrics['AP']:.3f} and not {wrong.metrics['AP']:.3f}" in " ".join(wrong.warnings)
