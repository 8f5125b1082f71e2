"""Masks as run lengths, against pycocotools and against the pixels themselves."""

import numpy as np
import pytest
import torch
from pycocotools import mask as reference

from gpueval import GpuevalError
from gpueval.ops import mask_iou, masks, run_lengths
from gpueval.structures.masks import Strings
from tests.proofs import work_done


def awkward(seed):
    """bool [N, H, W]: empty, full, one pixel in each corner and anywhere, stripes, a chessboard, noise and boxes."""
    rng = np.random.default_rng(seed)
    height, width = [(19, 23), (1, 9), (9, 1), (1, 1), (300, 7)][seed] if seed < 5 else rng.integers(2, 70, 2)
    y, x = np.mgrid[:height, :width]
    points = [(0, 0), (height - 1, 0), (0, width - 1), (height - 1, width - 1), rng.integers((height, width))]
    own = [x < 0, x >= 0, *((y == row) & (x == column) for row, column in points)]
    own += [x % 2 == 0, y % 2 == 1, y % 5 < 3, (x + y) % 2 == 0, *(rng.random(x.shape) < share for share in (0.1, 0.9))]
    own += [(abs(y - rng.integers(height)) < 8) & (abs(x - rng.integers(width)) < 8) for _ in range(3)]
    return np.stack(own)[rng.permutation(len(own))]


def encoded(pixels):
    return reference.encode(np.asfortranarray(pixels.transpose(1, 2, 0), np.uint8))


def measured(rles, target):
    strings = Strings(*(own.to(target.device) for own in Strings.of([own["counts"] for own in rles])))
    return masks.measure(strings, torch.tensor([own["size"] for own in rles], device=target.device), target.backend)


def seeds(target):
    return range(3 if target == ("cpu", "triton") else 30)


def test_iou_equals_that_of_pycocotools(target):
    for seed in seeds(target):
        pixels = awkward(seed)
        rles, dense = encoded(pixels), torch.from_numpy(pixels).to(target.device)
        crowd = np.random.default_rng(seed).random(len(rles)) < 0.4
        expected = reference.iou(rles, rles[::-1], crowd.tolist())
        options = {"crowd": torch.from_numpy(crowd).to(target.device), "backend": target.backend}
        np.testing.assert_array_equal(mask_iou(dense, rles[::-1], **options).cpu(), expected)
        aligned = mask_iou(rles, dense.flip(0) * 0.25 + 0.5, aligned=True, **options)
        np.testing.assert_array_equal(aligned.cpu(), expected.diagonal())


def test_strings_boxes_and_areas_are_those_of_pycocotools(target):
    images = [awkward(seed) for seed in seeds(target)]
    rles = [own for pixels in images for own in encoded(pixels)]
    dense = [torch.from_numpy(pixels).to(target.device) for pixels in [*images, images[0][:0]]]
    assert run_lengths.encode(run_lengths.find_runs(dense, target.backend)).split() == [own["counts"] for own in rles]
    table = measured(rles, target)
    assert table.box.tolist() == [reference.toBbox(own).tolist() for own in rles]
    assert table.area.tolist() == [own.sum() for pixels in images for own in pixels]


def test_empty_runs_and_the_largest_image(target):
    lists = [[0, 0, 4, 2, 9, 0], [4, 0, 0, 1, 0, 1, 9], [15, 0], [0, 15, 0, 0, 0]]
    rles = [reference.frPyObjects({"size": [3, 5], "counts": own}, 3, 5) for own in lists]
    table = measured(rles, target)
    assert table.box.tolist() == [[1, 1, 1, 2], [1, 1, 1, 2], [0, 0, 0, 0], [0, 0, 5, 3]]
    assert mask_iou(rles[:1], rles, backend="torch").tolist() == [[1, 1, 0, 2 / 15]]
    side = 2**16 - 1
    lists = [[side * side - 3, 3], [1, side * side - 2, 1]]
    table = measured([reference.frPyObjects({"size": [side] * 2, "counts": own}, side, side) for own in lists], target)
    assert table.box.tolist() == [[side - 1, side - 3, 1, 3], [0, 0, side, side]]
    rows = torch.arange(2, device=target.device)
    iou = masks.paired_iou(table, table, rows == 1, rows, 1 - rows, backend=target.backend)
    assert iou.tolist() == [2 / 3, 2 / (side * side - 1)]


def test_chunks_and_a_lowest_threshold_lose_no_overlap(monkeypatch):
    monkeypatch.setattr(masks, "_CPU_CHARACTERS", 2000)
    monkeypatch.setattr(masks, "PAIRS_PER_CHUNK", 40)
    for seed in (0, 5):
        rles, crowd = encoded(awkward(seed)), torch.arange(16) % 3 == 0
        expected = reference.iou(rles, rles, crowd.tolist())
        np.testing.assert_array_equal(mask_iou(rles, rles, crowd=crowd), expected)
        table = masks.measure(
            Strings.of([own["counts"] for own in rles]), torch.tensor([rles[0]["size"]] * 16), "torch"
        )
        pairs = torch.cartesian_prod(torch.arange(16), torch.arange(16)).T
        for least in (0.1, 0.5, 1):
            found = masks.paired_iou(table, table, crowd, *pairs, least=least, backend="torch").view(16, 16).numpy()
            assert ((found == expected) | ((found == 0) & (expected < least))).all() and (found != expected).any()


def test_no_masks_on_a_side(target):
    dense = torch.ones(3, 4, 5, device=target.device)
    assert mask_iou(dense[:0], dense, backend=target.backend).shape == (0, 3)
    assert mask_iou(dense, [], backend=target.backend).shape == (3, 0)


def test_the_runs_of_many_images_take_one_host_read():
    images = [torch.from_numpy(awkward(seed)) for seed in range(6)]
    assert work_done(lambda: run_lengths.find_runs(images, "torch"))["host reads"] == 1


# Of 15 pixels: "456" is right. "5O;" is 5, -1, 11, and the last has a number of eight characters.
@pytest.mark.parametrize("counts", ["", "45", "4561", "45V", "4 56", "45v", "45é", "b'456'", "5O;", "45VPPPPPP0"])
def test_a_corrupt_string_is_an_error_that_names_its_row(counts, target):
    rles = [{"size": [3, 5], "counts": own} for own in ("456", "?", counts, "456")]
    dense = torch.ones(1, 3, 5, device=target.device)
    with pytest.raises(GpuevalError, match=r"masks2\[2\] is a bad mask"):
        mask_iou(dense, rles, backend=target.backend)
    assert mask_iou(dense, rles[:2], backend=target.backend).tolist() == [[1 / 3, 0]]


@pytest.mark.parametrize(
    ("other", "options", "message"),
    [
        (torch.ones(2, 5, 3), {}, r"one height and width, but have \[3, 5\] and \[5, 3\]"),
        (torch.ones(2, 1, 3, 5), {}, r"masks2 must be a tensor of shape \[N, H, W\]"),
        (torch.ones(2, 0, 5), {}, "from 1 to"),
        (np.ones((2, 3, 5)), {}, "masks2 must be a tensor"),
        ([{"size": [3, 5], "counts": [4, 5, 6]}], {}, "frPyObjects"),
        (torch.ones(1, 3, 5), {"aligned": True}, "not 2 and 1"),
        (torch.ones(1, 3, 5), {"crowd": torch.ones(2)}, r"crowd must be a tensor of shape \[1\]"),
    ],
)
def test_a_bad_argument_is_named(other, options, message):
    with pytest.raises(GpuevalError, match=message):
        mask_iou(torch.ones(2, 3, 5), other, **options)
