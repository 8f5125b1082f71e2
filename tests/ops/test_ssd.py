import math

import numpy as np
import pytest
import torch

from gpueval import ops
from tests.ops.test_nms import plain_nms
from tests.proofs import work_done


def head(seed, images=2, priors=45):
    generator = torch.Generator().manual_seed(seed)
    loc = torch.randn(images, priors, 4, generator=generator)
    scores = torch.randint(0, 12, (images, priors, 4), generator=generator) / 200
    return loc, scores, torch.rand(priors, 4, generator=generator) * 0.4 + 0.2


def plain_box(offset, prior):
    centre = [prior[axis] + offset[axis] * 0.1 * prior[axis + 2] for axis in (0, 1)]
    size = [prior[axis] * math.exp(offset[axis] * 0.2) for axis in (2, 3)]
    return [centre[axis] + sign * size[axis] / 2 for sign in (-1, 1) for axis in (0, 1)]


@pytest.mark.parametrize("top_k", [10, 200])
def test_detect_equals_the_plain_loop(target, top_k):
    loc, scores, priors = head(top_k)
    expected = torch.zeros(2, 4, top_k, 5)
    for image, label in np.ndindex(2, 4):
        own = scores[image, :, label].tolist()
        rows = sorted((r for r in range(45) if own[r] > 0.011 and label), key=lambda r: (-own[r], -r))[:top_k]
        boxes = [plain_box(loc[image, row].tolist(), priors[row].tolist()) for row in rows]
        for place, kept in enumerate(plain_nms(boxes, [own[row] for row in rows], [0] * len(rows), 0.45)):
            expected[image, label, place] = torch.tensor([own[rows[kept]], *boxes[kept]])
    got = ops.ssd_detect(*(t.to(target.device) for t in (loc, scores, priors)), top_k=top_k, backend=target.backend)
    torch.testing.assert_close(got.cpu(), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("threshold", [-0.021, 0.0, 0.011])
def test_scores_of_either_sign_rank_as_their_shifted_copies(threshold):
    loc, scores, priors = head(3)
    scores = (scores - 0.04) * torch.where(scores == 0.04, -1, 1)  # with -0.0 among them
    got = ops.ssd_detect(loc, scores, priors, score_threshold=threshold, top_k=20)
    shifted = ops.ssd_detect(loc, scores + 1, priors, score_threshold=threshold + 1, top_k=20)
    assert got[..., 1:].any() and torch.equal(got[..., 1:], shifted[..., 1:])


def test_the_cap_for_each_image_works():
    free, capped = (ops.ssd_detect(*head(0), max_per_image=cap)[..., 0].flatten(1) for cap in (None, 9))
    assert (capped > 0).sum(1).tolist() == [9, 9]
    assert torch.equal(capped.topk(9).values, free.topk(9).values)


@pytest.mark.triton_on_cpu
def test_detect_is_three_launches_and_no_host_read():
    few, many = (work_done(lambda n=n: ops.ssd_detect(*head(0, n, 9), backend="triton")) for n in (1, 10))
    assert few == many and (few["launches"], few["host reads"]) == (3, 0)


def test_priors_have_the_published_column_sums():
    assert ops.ssd_priors().double().sum(0).tolist() == pytest.approx(
        [4443.1467, 4443.1467, 1510.148, 1510.148], abs=1e-3
    )


def test_priors_and_detect_match_ssd_pytorch(cases, target):
    stored = {
        name: torch.from_numpy(a).to(target.device) for name, a in np.load(cases("models") / "ssd-detect.npz").items()
    }
    priors = ops.ssd_priors(device=target.device)
    torch.testing.assert_close(priors, stored["priors"], rtol=0, atol=1e-6)
    torch.testing.assert_close(ops.ssd_priors(81, device=target.device), stored["priors_other"], rtol=0, atol=1e-6)
    got = ops.ssd_detect(stored["loc"], stored["logits"].float().softmax(2), priors, backend=target.backend)
    torch.testing.assert_close(got, stored["detections"], rtol=0, atol=1e-5)
