import json
import shutil

import numpy as np
import pytest
import torch

import gpueval
from gpueval import GpuevalError
from gpueval.datasets.posetrack.annotations import read_split, sequence_files
from gpueval.datasets.posetrack.pairing import Pairing
from gpueval.datasets.posetrack.results import read_boxes
from gpueval.tasks.pose.protocols.posetrack import scene, timeline
from tests.fuzzing import fuzz
from tests.tasks.pose import data
from tests.tasks.pose.conftest import same
from tests.tasks.pose.data import figure, frame

PERSON = figure(0, 50, 50) | {"points": [(0, 44, 86, 0.5), (13, 50, 18, 1.0)]}
SHORT = [[frame([PERSON], [PERSON], [[(0, 0), (9, 0), (0, 9)]])] * 2]


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("year", [17, 21])
@pytest.mark.parametrize("side", ["truth", "poses"])
def test_damaged_files_end_in_a_result_or_our_error(make, year, side):
    files = make(SHORT, year)
    results = files.write()
    fuzz((files.annotations if side == "truth" else results) / "000000_test.json", lambda: files.score(results), 120)


def test_damaged_matlab_files_flat_lists_and_boxes_too(make):
    files, old = make(SHORT), make(SHORT, 17)
    flat, boxes, matlab = (files.folder / name for name in ("flat.json", "boxes.json", "all.mat"))
    flat.write_text(json.dumps(files.rows()))
    fuzz(flat, lambda: files.score(flat), rounds=100)
    data.write_matlab(matlab, old.documents[0])
    fuzz(matlab, lambda: old.score(matlab), rounds=100)
    boxes.write_text(json.dumps([{"image_id": 10**10, "bbox": [1, 2.5, 3, 4], "score": 0.5, "category_id": 1}]))
    split = read_split(files.annotations, sequence_files(files.annotations))
    fuzz(boxes, lambda: read_boxes(boxes, Pairing(split, 2, False)))


def crowd(make, people, poses, spacing):
    """One frame of people in a row, with poses dealt out to them in turn, and a plain frame after it."""
    truth = [figure(track, 50 + spacing * track, 50) for track in range(people)]
    files = make([[frame(truth, []), frame(truth[:1], [])]], 21)
    keypoints = torch.tensor([(x + 50, y + 50, 1) for x, y in data.FIGURE], dtype=torch.float64).repeat(poses, 1, 1)
    keypoints[..., 0] += spacing * (torch.arange(poses)[:, None] % people)
    keypoints[..., 2] = 1 / (1 + torch.arange(poses)[:, None])
    outputs = [{"keypoints": keypoints[:count], "track_ids": torch.arange(count)} for count in (poses, 1)]
    return files.score(outputs, joints="posetrack17", device="cpu")


def test_a_crowded_frame_is_scored_in_chunks_and_small_matrices(make, monkeypatch):
    cells, assign = [], timeline._assign
    monkeypatch.setattr(timeline, "_assign", lambda *a: cells.append(np.prod([*map(len, a[0])])) or assign(*a))
    metrics = crowd(make, 200, 2000, spacing=60).metrics
    assert metrics["mAP"] == 1 and metrics["MOTA"] == -8 and metrics["DetA"] == pytest.approx(201 / 2001)
    assert max(cells) == 10


def test_a_pile_of_poses_is_refused(make, monkeypatch):
    monkeypatch.setattr(scene, "MOST_NEAR_PAIRS", 1000)
    with pytest.raises(GpuevalError, match=r"Over 11,100 pairs .* frame images/val/000000_test/000000\.jpg"):
        crowd(make, 20, 100, spacing=0)


def test_absurd_frames_and_people_are_refused(make, monkeypatch):
    with pytest.raises(GpuevalError, match=r"000000\.jpg: a person has 66 points"):
        make([[frame([PERSON], [PERSON | {"points": PERSON["points"] * 33}])]], 17).score()
    monkeypatch.setattr("gpueval.limits.PAIRS_PER_FRAME", 199)
    with pytest.raises(GpuevalError, match=r"000000\.jpg has 20 predictions and 10 labels"):
        crowd(make, 10, 20, spacing=60)


def test_no_name_steers_a_file_outside_the_output_folder(make, tmp_path):
    files, name = make(data.walkers([3]), images=True), "<script> =SUM(A1) $x_1$ 行人..\\.."
    (path,) = files.annotations.iterdir()
    truth = json.loads(path.read_text())
    for image in truth["images"]:
        image |= {"file_name": f"images/../{image['file_name']}", "vid_id": "../../escape"}
    path.with_stem(name).write_text(json.dumps(truth))
    path.unlink()
    out = tmp_path / "a" / "b" / "out"
    result = files.evaluate(data.Replay(files.sequences), save=out, joint_threshold=0)
    written = {file for file in tmp_path.rglob("*") if file.is_file()}
    assert {file.parent for file in written} == {out, out / "tracking"} and out / f"{name}.json" in written
    page = (out / "report.html").read_text()
    assert "<script>" not in page and "&lt;script&gt; =SUM(A1) $x_1$ 行人" in page
    assert same(files.score(out), result)
    with pytest.raises(GpuevalError, match="Unknown sequences"):
        files.score(out, sequences=["../val/" + name])


def test_a_saved_report_beside_a_merged_file_is_not_taken_for_a_sequence(files, tmp_path):
    (tmp_path / "all.json").write_text(json.dumps(files.rows()))
    first = files.score(tmp_path, save=tmp_path)
    shutil.copy(tmp_path / "report.json", files.annotations)
    assert same(gpueval.score(tmp_path, files.benchmark, root=files.root), first)
