import json

import numpy as np
import pytest

import gpueval
from gpueval import GpuevalError
from gpueval.ops import groups
from tests.fuzzing import fuzz
from tests.tasks.detection.coco import data


@pytest.fixture(autouse=True)
def no_trials(monkeypatch):
    monkeypatch.setattr("gpueval.tasks.detection.protocols.coco.protocol.check_coco", lambda *_: [])


@pytest.mark.parametrize("benchmark", data.KINDS)
@pytest.mark.parametrize("damaged", ["truth.json", "results.json"])
def test_damaged_files_end_in_a_result_or_our_error(benchmark, damaged, tmp_path):
    for name, content in zip(("truth.json", "results.json"), data.random_scene(benchmark, 1, 1, 3), strict=True):
        (tmp_path / name).write_text(json.dumps(content))
    fuzz(tmp_path / damaged, lambda: gpueval.score(tmp_path / "results.json", benchmark, root=tmp_path / "truth.json"))


def crowd(detections, objects, **options):
    annotations = [{"image_id": 5, "category_id": 1, "bbox": [20 * n, 0, 10, 10]} for n in range(objects)]
    truth = {"images": [{"id": 5}], "categories": [{"id": 1}], "annotations": annotations}
    rows = np.tile([5.0, 0, 0, 10, 10, 0, 1], (detections, 1))
    rows[:, 1], rows[:, 5] = 20 * np.arange(detections), -np.arange(detections)
    return gpueval.score(rows, "coco", root=truth, device="cpu", **options)


def test_an_absurd_frame_is_refused():
    with pytest.raises(GpuevalError, match="Frame 5 has 1,000,001 predictions"):
        crowd(1_000_001, 1)


def test_a_crowded_frame_is_scored_in_chunks(monkeypatch):
    sizes, expand = [], groups.expand_ranges
    monkeypatch.setattr(groups, "expand_ranges", lambda s, counts: sizes.append(int(counts.sum())) or expand(s, counts))
    assert crowd(20_000, 2000, max_detections=2000).metrics["AP"] == 1
    assert sum(sizes) == 2000 * 2000 and max(sizes) <= groups.PAIRS_PER_CHUNK + 2000


@pytest.mark.parametrize("benchmark", data.KINDS)
@pytest.mark.parametrize("rows", [1, 9])
def test_blocks_of_categories_agree_with_pycocotools(benchmark, rows, monkeypatch):
    monkeypatch.setattr("gpueval.tasks.detection.protocols.coco.scoring._CPU_ROWS", rows)
    truth, results = data.random_scene(benchmark, 1, frames=8)
    assert len(results) > 2 * rows
    for ordered in (results, sorted(results, key=lambda result: result["image_id"])):
        metrics = gpueval.score(ordered, benchmark, root=truth, device="cpu").metrics
        data.assert_agrees(metrics, data.reference(benchmark, truth, ordered))
