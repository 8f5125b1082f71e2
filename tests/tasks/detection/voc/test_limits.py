import pytest
import torch

import gpueval
from gpueval import GpuevalError, limits
from gpueval.ops import groups
from tests.fuzzing import fuzz
from tests.tasks.detection.voc import data


@pytest.mark.parametrize("name", ["comp4_det_test_cat.txt", "000001.xml", "test.txt"])
def test_damaged_files_end_in_a_result_or_our_error(scene, tmp_path, name):
    fuzz(next(tmp_path.rglob(name)), scene.score)


def test_a_damaged_saved_result_too(scene, tmp_path):
    fuzz(scene.score().save(tmp_path), lambda: repr(gpueval.load_result(tmp_path)), rounds=600)


def test_a_huge_file_is_refused_unread(scene):
    with open(scene.results / "comp4_det_test_cat.txt", "wb") as file:
        file.truncate(limits.FILE_BYTES + 1)
    with pytest.raises(GpuevalError, match=r"cat\.txt is larger than the limit of 4 GiB"):
        scene.score()


def crowd(scene, detections, labels):
    data.write_data_set(scene.root, [(2, 0, False, [n, 1, n + 9, 10]) for n in range(labels)], scene.frames)
    left = torch.arange(detections) % labels
    outputs = scene.dicts()
    boxes = torch.stack([left - 1, left * 0, left + 9, left * 0 + 10], 1)
    outputs[2] = {"boxes": boxes, "scores": 1 + 1 / (1 + torch.arange(detections)), "labels": left * 0 + 1}
    return scene.score(outputs, device="cpu")


@pytest.mark.parametrize(("detections", "labels"), [(1_000_001, 1), (600_000, 2000)])
def test_an_absurd_frame_is_refused(scene, detections, labels):
    with pytest.raises(GpuevalError, match=f"Frame 000002 has {detections:,} predictions and {labels:,} labels"):
        crowd(scene, detections, labels)


def test_a_crowded_frame_is_scored_in_chunks(scene, monkeypatch):
    sizes, expand = [], groups.expand_ranges
    monkeypatch.setattr(groups, "expand_ranges", lambda s, counts: sizes.append(int(counts.sum())) or expand(s, counts))
    monkeypatch.setattr("gpueval.tasks.detection.protocols.voc.check_voc", lambda *_: [])
    assert crowd(scene, 20_000, 2000).metrics["AP/cat"] == 1
    assert sum(sizes) == 20_000 * 2000 and max(sizes) <= groups.PAIRS_PER_CHUNK + 2000
