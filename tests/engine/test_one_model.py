"""One run is one model, however that holds its weights."""

import math

import pytest
import torch

from benchmarks.counting import counted
from gpueval import GpuevalError
from gpueval.engine.agreement import distance
from gpueval.engine.finite import FiniteCheck
from gpueval.networks.ssd import SSD300
from gpueval.structures.tracks import BOX, Tracks
from tests.processes import torchrun


class Shift(torch.nn.Module):
    def __init__(self, pixels):
        super().__init__()
        self.pixels = torch.nn.Parameter(torch.tensor(float(pixels)))

    def forward(self, boxes):
        return boxes + self.pixels


class Wrapper:
    def __init__(self, scene, network, stop=None):
        self._scene, self._network, self._stop = scene, network, stop

    def __call__(self, images):
        if images[0].shape[2] == self._stop:
            raise KeyboardInterrupt
        return [one | {"boxes": self._network(one["boxes"])} for one in self._scene.model(images)]


@pytest.fixture(autouse=True)
def _every_batch_is_kept(monkeypatch):
    monkeypatch.setattr("gpueval.engine.journal.Journal.is_due", lambda self: True)


def interrupt(scene, network, folder):
    with pytest.raises(KeyboardInterrupt):
        scene.evaluate(Wrapper(scene, network, stop=45), save=folder, batch_size=1)
    return {"save": folder, "resume": True}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("build", [Shift, lambda pixels: torch.jit.freeze(torch.jit.script(Shift(pixels).eval()))])
def test_hidden_weights_are_told_apart_but_rounding_is_not(scene, build, tmp_path):
    resuming = interrupt(scene, build(0), tmp_path / "out")
    with pytest.raises(GpuevalError, match="another model"):
        scene.evaluate(Wrapper(scene, build(1)), **resuming)
    assert scene.evaluate(Wrapper(scene, build(1e-4)), **resuming).frames == 7


def test_a_model_that_draws_random_numbers_resumes(scene, tmp_path):
    def noisy(pixels):
        return lambda boxes: boxes + pixels + torch.rand_like(boxes) / 2

    torch.manual_seed(0)
    resuming = interrupt(scene, noisy(0), tmp_path / "out")
    with pytest.raises(GpuevalError, match="another model"):
        scene.evaluate(Wrapper(scene, noisy(9)), **resuming)
    assert scene.evaluate(Wrapper(scene, noisy(0)), **resuming).frames == 7


def test_many_weak_rows_that_two_models_share_do_not_hide_their_best(scene, tmp_path):
    def model(pixels, stop=None):
        def run(images):
            if images[0].shape[2] == stop:
                raise KeyboardInterrupt
            boxes = torch.tensor([[pixels, 0, 20, 20], *([n, n, 30, 30] for n in range(19))]).float()
            return [{"boxes": boxes, "scores": [0.9] + [0.01] * 19, "labels": [1] * 20}] * len(images)

        return run

    with pytest.raises(KeyboardInterrupt):
        scene.evaluate(model(0, stop=45), save=tmp_path / "out", batch_size=1)
    with pytest.raises(GpuevalError, match="another model"):
        scene.evaluate(model(9), save=tmp_path / "out", resume=True)


def test_a_model_whose_output_depends_on_its_batch_resumes_at_another_size(scene, tmp_path):
    def padding(stop):
        def run(images):
            if stop in [image.shape[2] for image in images]:
                raise KeyboardInterrupt
            return [one | {"boxes": one["boxes"] + len(images)} for one in scene.model(images)]

        return run

    with pytest.raises(KeyboardInterrupt):
        scene.evaluate(padding(45), save=tmp_path / "out", batch_size=2)
    assert scene.evaluate(padding(None), save=tmp_path / "out", batch_size=1, resume=True).frames == 7


def test_tracks_may_drift_apart_from_rounding_but_not_jump_apart_late():
    def tracks(offsets):
        rows, region = torch.arange(len(offsets)), torch.full((len(offsets), 8), 100.0).double()
        return Tracks(rows, torch.full_like(rows, BOX), region + offsets[:, None], rows // 200, rows.double())

    time = torch.arange(400).double() % 200
    same, rounded, other = tracks(time * 0), tracks((1e-9 * 1.2**time).clamp(max=50)), tracks((time > 150) * 5.0)
    assert distance(same, same) == 0 < distance(same, rounded) < 1e-6 < 0.04 < distance(same, other)


def test_a_waiting_rank_says_why_and_batch_norm_follows_rank_0(scene):
    done = torchrun(2, "-m", "tests.engine.late_job", scene.root)
    assert done.stderr.count("rank 0 has waited 1 s") == 2 and "distributed=False" in done.stderr
    assert all(f"mAP {scene.score().metrics['mAP']} mean {mean}" in done.stdout for mean in (0, 9))


def test_nan_is_seen_within_eight_batches_with_no_wait_for_the_device(device):
    check, frames = FiniteCheck("number {}".format), torch.arange(100, device=device).split(1)
    with counted() as counts, pytest.raises(GpuevalError, match="Frame number 41"):
        for frame in frames[:49]:
            check.add(frame, frame >= 41)
    assert counts["host reads"] == 0


@pytest.mark.parametrize("logit", [math.nan, -math.nan, math.inf])
def test_nan_scores_of_an_ssd_are_not_lost_to_its_threshold(scene, logit):
    model = SSD300()
    torch.nn.init.constant_(model.conf[0].bias, logit)
    with pytest.raises(GpuevalError, match="NaN"):
        scene.evaluate(model, categories=None, limit=1)
