"""Damaged and crowded input, and jobs that are killed."""

import json
import signal

import numpy as np
import pytest
import torch

import gpueval
from benchmarks.cases import Absent
from benchmarks.harness import Bench
from gpueval import GpuevalError, limits
from gpueval.cli.doctor import check_data_set
from gpueval.datasets.kitti import sensors
from gpueval.datasets.kitti.text import read_objects
from tests.fuzzing import fuzz
from tests.processes import python, two_nodes
from tests.tasks.detection3d import data


@pytest.mark.parametrize("name", ["results/000001.txt", "kitti/training/label_2/000001.txt", "kitti/ImageSets/val.txt"])
def test_damaged_files_end_in_a_result_or_our_error(street, tmp_path, name):
    fuzz(tmp_path / name, street.score, rounds=60)
    if "val" not in name:
        fuzz(tmp_path / name, lambda: read_objects([tmp_path / name]).as_detections(), rounds=300)


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore:Image size")
@pytest.mark.parametrize("name", ["calib/000001.txt", "velodyne/000001.bin", "image_2/000001.png"])
def test_damaged_sensor_files_too(street, name):
    path, frames = street.part / name, sensors.KittiFrames(street.part, ["000001"], ["points"])
    if name.endswith("png"):
        path.write_bytes(path.read_bytes()[:80])  # only the header is read
    fuzz(path, lambda: frames[0], rounds=300)


def test_a_huge_file_is_refused_unread(street):
    with open(street.results / "000002.txt", "wb") as file:
        file.truncate(limits.FILE_BYTES + 1)
    with pytest.raises(GpuevalError, match=r"000002\.txt is larger than the limit"):
        street.score()


def crowd(detections, labels, spacing=200.0):
    """An empty frame, and then one with a row of cars, each detected over and over."""

    def side(count):
        left = (np.arange(count) % labels * spacing)[:, None]
        base = {key: np.repeat(value, count, 0) for key, value in data.anno([data.thing()]).items()}
        return [data.anno([]), base | {"bbox": base["bbox"] + left * [1, 0, 1, 0], "location": base["location"] + left}]

    return gpueval.score(side(detections), "kitti", ground_truth=side(labels), device="cpu")


def test_a_crowded_frame_takes_little_memory():
    results = []
    try:
        added = Bench(torch.device("cpu")).peak_bytes(lambda: results.append(crowd(20_000, 2000)))
    except Absent as reason:
        pytest.skip(str(reason))
    assert results[0].metrics["Car/3d@0.70/easy/R40"] == pytest.approx(0.1)
    assert added < 500e6  # one float64 box for each of the 40 million pairs would be 1,280 MB


def test_an_absurd_frame_is_refused():
    with pytest.raises(GpuevalError, match="Frame 000001 has 40,000 predictions and 30,000 labels"):
        crowd(40_000, 30_000)
    with pytest.raises(GpuevalError, match="Frame 000001 has over 500,000 pairs of a label and a detection"):
        crowd(5001, 100, spacing=0)


def test_the_limit_on_overlaps_is_for_each_frame(street, monkeypatch):
    monkeypatch.setattr("gpueval.tasks.detection3d.protocols.kitti.matching._OVERLAPS_PER_FRAME", 20)
    assert street.score().metrics == street.expected


def test_doctor_finds_a_missing_cloud(street, capsys):
    assert check_data_set("kitti", str(street.root)) == 0
    (street.part / "velodyne/000002.bin").unlink()
    (street.part / "velodyne").rename(street.part / "velodyne_reduced")
    assert check_data_set("kitti", str(street.root)) == 1
    assert "point clouds: 4 of 5" in capsys.readouterr().out


def test_a_killed_run_resumes_on_two_nodes_that_share_no_disk(tmp_path):
    scene, job = data.street_scene(), ("-m", "tests.tasks.detection3d.ranks_job")
    root, disks = data.write_data_set(tmp_path / "kitti", scene), [tmp_path / "first", tmp_path / "second"]
    assert python(*job, root, disks[0], check=False, FATAL="3").returncode == -signal.SIGKILL
    (disks[0] / "seen").unlink()
    disks[1].mkdir()
    nodes = two_nodes(lambda node: (*job, root, disks[node]))
    assert [node.returncode for node in nodes] == [0, 0], nodes[0].stderr[-3000:]

    again = sorted(int(frame) for disk in disks for frame in (disk / "seen").read_text().split())
    assert {3, 4} <= set(again) and not {0, 1, 2} <= set(again)  # of the finished frames, one part is run again
    model = data.LidarDetector(scene)
    alone = [gpueval.evaluate(model, "kitti", root=root, limit=limit, progress=False).metrics for limit in (None, 1)]
    assert [json.loads((disk / "metrics.json").read_text()) for disk in disks] == [alone, alone]
    assert gpueval.score(disks[0] / "saved", "kitti", root=root).metrics == alone[0]
