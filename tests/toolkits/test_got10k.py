"""got10k's own experiments, on clips in place of the data sets that it would download."""

import cv2
import numpy as np
import pytest

import gpueval
from tests.toolkits.clips import largest_difference, write_clips

pytestmark = pytest.mark.toolkit


@pytest.fixture(params=["identity", "matching"])
def tracker(package, request, monkeypatch):
    trackers, datasets = package("got10k.trackers"), package("got10k.datasets")
    for dataset in (datasets.OTB, datasets.VOT):
        monkeypatch.setattr(dataset, "_download", lambda *_: None)
    monkeypatch.setattr(np, "NaN", np.nan, raising=False)

    class Matching(trackers.Tracker):
        """The toolkit's only tracker ignores the images. This one looks for its first patch, in red."""

        def init(self, image, box):
            left, top, width, height = np.round(box).astype(int).clip(min=0)
            self.patch, self.box = np.array(image)[top : top + height, left : left + width, 0], box
            self.corner = np.array([left, top])

        def update(self, image):
            found = cv2.minMaxLoc(cv2.matchTemplate(np.array(image)[..., 0], self.patch, cv2.TM_SQDIFF))[2]
            return self.box + np.array([*(found - self.corner), 0, 0])

    return trackers.IdentityTracker() if request.param == "identity" else Matching("Matching", True)


def test_otb_gives_the_boxes_and_numbers_of_got10ks_experiment(package, cases, tmp_path, tracker):
    root = write_clips(cases, tmp_path, "OTB100", {"Crossing": slice(None)})
    experiment = package("got10k.experiments").ExperimentOTB(str(root), 2015, str(tmp_path), str(tmp_path / "reports"))
    experiment.plot_curves = lambda names: None
    experiment.run(tracker)
    result = gpueval.evaluate(tracker, "otb100", root=root, save=tmp_path / "OTB2015" / "ours")
    assert largest_difference(*(tmp_path / "OTB2015" / n for n in ("ours", tracker.name)), "OTB100", ["Crossing"]) == 0
    for report in experiment.report([tracker.name, "ours"]).values():
        expected = [report["overall"][key] for key in ("success_score", "precision_score", "success_rate")]
        assert list(result.metrics.values())[:3] == pytest.approx(expected, abs=1e-12)


def test_vot_gives_the_boxes_and_restarts_of_got10ks_experiment(package, cases, tmp_path, tracker):
    root, results = write_clips(cases, tmp_path / "data", "VOT2018", {"bag": slice(None)}), tmp_path / "VOT2018"
    kind = package("got10k.experiments").ExperimentVOT
    kind(str(root), 2018, True, "supervised", str(tmp_path), str(tmp_path / "reports")).run(tracker)
    result = gpueval.evaluate(tracker, "vot2018", root=root, save=results / "ours", shift_start=False)
    assert largest_difference(results / "ours", results / tracker.name, "VOT2018", ["bag"]) <= 5e-5  # four decimals
    assert (result.metrics["failures"] > 0) == (tracker.name == "IdentityTracker")
