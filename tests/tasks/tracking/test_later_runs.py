"""Running trackers on the benchmarks after OTB, and their metrics on cases small enough to work out."""

import threading
import zipfile
from itertools import cycle

import cv2
import numpy as np
import pytest
import torch

import gpueval
from gpueval import GpuevalError
from gpueval.tasks.tracking import schedule
from tests.tasks.tracking import data
from tests.tasks.tracking.layouts import mask_line, write_video

NAMES = ("beta", "delta")


def lay_out(films, benchmark, root, **more):
    for name in NAMES:
        images = sorted((films / "OTB100" / name / "img").iterdir())
        boxes = data.film(name)[1]
        if benchmark == "vot2020":
            boxes = [mask_line(np.ones((h, w)), x, y) for x, y, w, h in boxes]
        write_video(benchmark, root, name, boxes, images, **more)
    return {"root": root, "progress": False}


class Bright:
    """Batched, and segments the square."""

    def __init__(self):
        self.starts = []

    def start(self, slots, frames, boxes, masks):
        self.starts += [mask.bool().equal(frame[..., 0] > 150) for mask, frame in zip(masks, frames, strict=True)]

    def step(self, slots, frames):
        return {"masks": [frame[..., 0] > 150 for frame in frames]}


class Segmenter:
    """pytracking's interface. It gives a mask, a box, a mask of one column and an empty mask in turn."""

    def predicts_segmentation_mask(self):
        return True

    def initialize(self, image, info):
        assert (info["init_mask"] == (image[..., 0] > 150)).all()
        self.calls = 0

    def track(self, image, info):
        mask, self.calls = (image[..., 0] > 150).astype(np.uint8), self.calls + 1
        box = cv2.boundingRect(mask)
        mask[:, box[0] + [10, 10, 1, 0][(self.calls - 1) % 4] :] = 0
        return {"target_bbox": box, "segmentation": None if self.calls % 4 == 2 else mask}


def test_masks_run_both_ways_in_lockstep_and_resume(films, tmp_path, monkeypatch, target):
    settings = lay_out(films, "vot2020", tmp_path / "data", anchors={0: 1, 4: 1, 8: -1})
    settings |= {"eao_interval": (1, 8), "save": tmp_path / "out", "device": target.device}
    if target.backend == "triton":
        settings |= {"backend": "triton", "sequences": ["delta"]}
    else:
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr("gpueval.engine.journal.Journal.is_due", lambda self: True)
            patch.setattr("gpueval.api._write", lambda *_: 1 / 0)
            gpueval.evaluate(Bright(), "vot2020", batch_size=4, **settings)
    result = gpueval.evaluate(tracker := Bright(), "vot2020", batch_size=3, resume=True, **settings)
    assert tracker.starts == [True] * (3 if target.backend == "triton" else 1)
    assert (result.metrics["eao"], result.metrics["robustness"], result.metrics["accuracy/delta"]) == (1, 1, 20 / 23)
    lines = (tmp_path / "out/baseline/delta/delta_00000008.txt").read_text().split()
    assert [line.split(",")[:2] for line in lines[1:]] == [
        [f"m{x}", str(y)] for x, y, _, _ in data.film("delta")[1][7::-1]
    ]


def test_a_tracker_of_one_target_mixes_masks_and_boxes(films, tmp_path):
    settings = lay_out(films, "vot2020", tmp_path / "data")
    result = gpueval.evaluate(Segmenter(), "vot2020", save=tmp_path / "out", **settings)
    assert result.metrics["accuracy/delta"] == pytest.approx(2 * (1 + 1 + 0.1) / 9)
    assert gpueval.score(tmp_path / "out", "vot2020", root=tmp_path / "data").metrics == result.metrics


def test_a_mask_of_another_size_is_refused(films, tmp_path):
    tracker = Bright()
    tracker.step = lambda slots, frames: {"masks": torch.zeros(len(slots), 5, 5)}
    with pytest.raises(GpuevalError, match=r"beta, .*masks must be tensors of their frames' shapes"):
        gpueval.evaluate(tracker, "vot2020", **lay_out(films, "vot2020", tmp_path))


def test_a_run_fails_at_ten_bad_frames_in_a_row(tmp_path):
    on, off = [10, 10, 10, 10], [40, 40, 5, 5]
    write_video(
        "vot2020", tmp_path, "a", [mask_line(np.ones((10, 10)), 10, 10)] * 30, anchors={0: 1, 14: -1}, size=(60, 60)
    )
    runs = [[[1], *[on] * 4, *[off] * 9, *[on] * 16], [[1], on, on, *[off] * 10, on, on]]
    result = gpueval.score({"a": runs}, "vot2020", root=tmp_path, eao_interval=(20, 20))
    expected = {"eao": (11 / 20 + 2 / 19) / 2, "accuracy": 22 / 33, "robustness": 33 / 45}
    assert dict(list(result.metrics.items())[:3]) == pytest.approx(expected)
    assert (
        result.diagnose().tables["failures"][0].items() >= {"frame": 12, "anchor": 15, "direction": "backward"}.items()
    )
    copies = torch.ones(1, 1, dtype=torch.int64)
    assert result._analysis("cpu").resample(copies).item() == pytest.approx(expected["eao"])


@pytest.mark.parametrize("convention", ["matlab", "pysot", "vot-toolkit"])
def test_the_best_threshold_leaves_out_the_absent_frames(convention, tmp_path):
    box = [10, 10, 10, 10]
    write_video("vot2018-lt", tmp_path, "a", [box] * 6, absent=[2, 3], size=(60, 60))
    rows = [[1], *([*box, confidence] for confidence in (0.9, 0.2, 0.1, 0.6, 0.8))]
    result = gpueval.score({"a": rows}, "vot2018-lt", root=tmp_path, convention=convention)
    assert list(result.metrics.values())[:3] == pytest.approx([6 / 7, 1, 3 / 4])
    assert result.details["confidence_threshold"] == 0.6 and "same in every frame" not in " ".join(result.warnings)
    assert [row["share reported"] for row in result.diagnose().tables["confidence"]] == [1, 0]


def test_siamrpn_gives_its_score_as_the_confidence(films, tmp_path):
    settings = lay_out(films, "vot2018-lt", tmp_path / "data", absent=[4])
    result = gpueval.evaluate(
        data.Matcher(), "vot2018-lt", tracker_config=data.TINY_CONFIG, save=tmp_path / "out", **settings
    )
    first, *lines = (tmp_path / "out/longterm/beta/beta_001_confidence.value").read_text().splitlines()
    assert first == "" and len(set(lines)) > 5 and all(0 < float(line) <= 0.5 for line in lines)
    assert gpueval.score(tmp_path / "out", "vot2018-lt", root=tmp_path / "data").metrics == result.metrics
    assert "same in every frame" in " ".join(gpueval.evaluate(data.Static(), "vot2018-lt", **settings).warnings)


@pytest.mark.parametrize("gaps", [False, True])
def test_a_confidence_left_out_in_some_frames_is_missing_and_not_1(gaps, films, tmp_path):
    tracker, values = data.Static(), cycle([np.array([0.5]), torch.tensor([0.25]), None if gaps else 0.75])
    tracker.track = lambda image: {"bbox": tracker.box, "confidence": next(values)}
    result = gpueval.evaluate(tracker, "vot2018-lt", save=tmp_path / "out", **lay_out(films, "vot2018-lt", tmp_path))
    lines = (tmp_path / "out/longterm/beta/beta_001_confidence.value").read_text().split()
    assert set(lines) == {"0.5", "0.25", "nan" if gaps else "0.75"}
    assert ("confidences are NaN or missing" in str(result.warnings)) == gaps


class Unsteady:
    name, is_deterministic = "unsteady", False

    def init(self, image, box):
        self.box, self.calls = box, 0

    def update(self, image):
        self.calls += 1
        return self.box + (np.nan if self.calls == 3 else np.random.rand())


@pytest.mark.parametrize(
    ("benchmark", "split", "files"),
    [
        ("got10k", "test", [f"{{0}}/{{0}}_{end}.txt" for end in ("001", "002", "003", "time")]),
        ("trackingnet", "TEST", ["{0}.txt"]),
    ],
)
def test_a_hidden_set_is_run_to_the_end_and_zipped(benchmark, split, files, films, tmp_path):
    settings = lay_out(films, benchmark, tmp_path / "data", split=split)
    result = gpueval.evaluate(Unsteady(), benchmark, split=split, save=tmp_path / "out", **settings)
    assert np.isnan(list(result.metrics.values())).all() and result.frames == 33
    assert "the server needs all" in " ".join(result.warnings)
    assert "boxes to submit were NaN" in " ".join(result.warnings)
    steady = gpueval.evaluate(data.Static(), benchmark, split=split, save=tmp_path / "steady", **settings)
    assert "were NaN" not in " ".join(steady.warnings)
    with zipfile.ZipFile(tmp_path / "out" / "submission.zip") as archive:
        assert archive.namelist() == [file.format(name) for name in NAMES for file in files]
        tables = [np.loadtxt(archive.open(file.format("beta")), delimiter=",") for file in files]
    assert tables[0].shape == (24, 4) and tables[0][0].tolist() == data.film("beta")[1][0]
    assert benchmark != "got10k" or (tables[3].shape == (24, 3) and np.isfinite(tables[0]).all())
    with pytest.raises(GpuevalError, match="only its server"):
        gpueval.score(tmp_path / "out", benchmark, split=split, root=tmp_path / "data")


def test_a_hidden_sequence_that_lacks_images_is_found_before_the_run(films, tmp_path):
    images = sorted((films / "OTB100" / "delta" / "img").iterdir())
    write_video("got10k", tmp_path, "GOT-10k_Test_000001", [[1, 1, 5, 5]], images, split="test")
    with pytest.raises(GpuevalError, match="9 images, but the server expects 100"):
        gpueval.evaluate(data.Static(), "got10k", split="test", root=tmp_path)


def test_missing_images_are_asked_for_in_the_layouts_own_folder(tmp_path):
    write_video("trackingnet", tmp_path, "a_0", [[1, 1, 5, 5]], size=(9, 9), split="TEST")
    with pytest.raises(GpuevalError, match=r"0 images in \S*TEST.frames.a_0\. "):
        gpueval.evaluate(data.Static(), "trackingnet", root=tmp_path)


def test_uav123_runs_a_range_of_a_shared_folder(films, tmp_path):
    data.write_rows(tmp_path / "anno/UAV123/bird1_2.txt", [[1, 1, 5, 5]] * 3)
    (folder := tmp_path / "data_seq/UAV123/bird1").mkdir(parents=True)
    for number in range(773, 780):
        cv2.imwrite(str(folder / f"{number:06}.png"), np.full((9, 9, 3), number - 700, np.uint8))
    tracker, seen = data.Static(), []
    tracker.track = lambda image: seen.append(image[0, 0, 0]) or {"bbox": tracker.box}
    gpueval.evaluate(tracker, "uav123", root=tmp_path, progress=False)
    assert seen == [76, 77]


def test_frames_are_decoded_ahead_of_a_tracker_of_one_target(films, tmp_path, monkeypatch):
    read, real, ahead = [], schedule.read_rgb, threading.Event()

    def spy(path):
        read.append(path)
        if len(read) == 5:
            ahead.set()
        return real(path)

    monkeypatch.setattr(schedule, "read_rgb", spy)
    tracker, seen = data.Static(), []
    tracker.init = lambda image, box: seen.append((ahead.wait(20), len(read))) or setattr(tracker, "box", box)
    gpueval.evaluate(tracker, "tnl2k", limit=1, device="cpu", **lay_out(films, "tnl2k", tmp_path))
    assert seen == [(True, 5)] and len(read) == 24


def test_a_saved_result_takes_some_thirty_bytes_a_frame(tmp_path):
    rng = np.random.default_rng(0)
    boxes = rng.integers(20, 40, (20_000, 4))
    write_video("lasot", tmp_path, "cat-101", boxes.tolist(), absent=range(50, 60), size=(99, 99))
    found = boxes + rng.random(boxes.shape)
    found[60:70] += 100
    gpueval.score({"cat-101": found}, "lasot", root=tmp_path, save=tmp_path / "out")
    assert (tmp_path / "out" / "evidence.npz").stat().st_size < 32 * len(boxes)
    (loss,) = gpueval.load_result(tmp_path / "out").diagnose().tables["losses"]
    assert (loss["frame"], loss["frames lost"]) == (61, 10) and "back from an absence" in loss["in force"]
