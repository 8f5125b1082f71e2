"""Running trackers: their interfaces, restarts, lockstep and ranks."""

import json
import random
import shutil
import weakref

import cv2
import numpy as np
import PIL.Image
import pytest
import torch

import gpueval
from gpueval import GpuevalError
from gpueval.cli.commands import main
from tests.processes import two_nodes
from tests.proofs import work_done
from tests.tasks.tracking import data, reference
from tests.tasks.tracking.ranks_job import run_both

BGR, RGB = [10, 20, 40], [40, 20, 10]


class Pysot(data.Static):
    def track(self, image):
        assert image.dtype == np.uint8 and image[0, 0].tolist() == BGR
        return super().track(image)


class Got10k:
    name, is_deterministic = "static", True

    def init(self, image, box):
        self.box = box.copy()

    def update(self, image):
        assert isinstance(image, PIL.Image.Image) and list(image.getpixel((0, 0))) == RGB
        return self.box

    def track(self, files, box):
        raise AssertionError("this would run a whole sequence")


class Pytracking:
    def initialize(self, image, info):
        self.box = info["init_bbox"]

    def track(self, image, info):
        assert image[0, 0].tolist() == RGB and "previous_output" in info
        box = torch.tensor(self.box, dtype=torch.float64, requires_grad=True)
        box.sum().backward()  # as in refining a box by gradient
        return {"target_bbox": box * box.grad}


class OpenCv:
    def init(self, image, box):
        assert isinstance(box, tuple) and all(type(value) is int for value in box)
        self.box = box

    def update(self, image):
        assert image[0, 0].tolist() == BGR
        return True, self.box


class Batched:
    def __init__(self):
        self.boxes, self.sizes, self.seen, self.most_frames = {}, [], [], 0

    def start(self, slots, frames, boxes):
        self.boxes.update(zip(slots, boxes, strict=True))

    def step(self, slots, frames):
        self.sizes.append(len(slots))
        self.seen += map(weakref.ref, frames)
        self.most_frames = max(self.most_frames, sum(frame() is not None for frame in self.seen))
        return torch.stack([self.boxes[slot] for slot in slots])


def evaluate(model, benchmark, root, **options):
    return gpueval.evaluate(model, benchmark, root=root, progress=False, **options)


@pytest.mark.parametrize("kind", [Pysot, Got10k, Pytracking, OpenCv, Batched])
@pytest.mark.parametrize("factory", [False, True])
def test_each_interface_gets_its_own_kind_of_image(films, tmp_path, kind, factory):
    result = evaluate(kind if factory else kind(), "otb100", films, save=tmp_path)
    expected = {name: [data.film(name)[1][0]] * length for name, length in data.LENGTHS.items()}
    assert data.saved_runs(tmp_path) == expected
    assert gpueval.score(tmp_path, "otb100", root=films).metrics == result.metrics
    assert (np.loadtxt(tmp_path / "times" / "alpha_time.txt") > 0).tolist() == [True] * 31


@pytest.mark.parametrize(("kind", "batch_size"), [(Pysot, 8), (Got10k, 8), (Batched, 1), (Batched, 3), (Batched, 16)])
def test_restarts_equal_the_plain_loop(films, tmp_path, device, kind, batch_size):
    settings = {"eao_interval": (3, 30), "device": device}
    result = evaluate(kind(), "vot2018", films, repetitions=2, batch_size=batch_size, save=tmp_path, **settings)
    saved = data.saved_runs(tmp_path)
    assert len(saved) == 10 and result.metrics["failures"] >= 9
    for name in data.LENGTHS:
        expected = reference.restarted_run(data.Static(), data.film(name)[0], data.vot_truth(name))
        assert saved[f"{name}_002"] == saved[f"{name}_001"] == [pytest.approx(row) for row in expected]
        times = np.loadtxt(tmp_path / "baseline" / name / f"{name}_time.txt", delimiter=",", ndmin=2)
        assert np.isnan(times).tolist() == [[row == [0]] * 2 for row in expected]
    np.testing.assert_equal(gpueval.score(tmp_path, "vot2018", root=films, **settings).metrics, result.metrics)


@pytest.mark.parametrize(("benchmark", "options"), [("vot2018", {"repetitions": 2}), ("otb100", {})])
def test_siamrpn_gives_the_same_tracks_in_any_batch(films, tmp_path, device, benchmark, options):
    options = options | {"tracker_config": data.TINY_CONFIG, "device": device}
    for name, own in {"one": {"batch_size": 1}, "eight": {}, "three": {"batch_size": 3, "crops": "opencv"}}.items():
        result = evaluate(data.Matcher(), benchmark, films, save=tmp_path / name, **own, **options)
    one, eight, three = (data.saved_runs(tmp_path / name) for name in ("one", "eight", "three"))
    assert one == eight == three
    assert result.metrics["failures"] >= 9 if benchmark == "vot2018" else result.metrics["success_auc"] > 0.3


def test_two_nodes_give_the_tracks_of_one_rank(films, tmp_path):
    for node in two_nodes(lambda node: ("-m", "tests.tasks.tracking.ranks_job", films, tmp_path / f"disk {node}")):
        assert node.returncode == 0, node.stderr[-3000:]
    run_both(films, tmp_path / "one")
    for name in ("batched", "random", "idle rank"):
        assert data.saved_runs(tmp_path / "disk 0" / name) == data.saved_runs(tmp_path / "one" / name) != {}
    assert data.saved_runs(tmp_path / "disk 1") == {}


@pytest.mark.parametrize("benchmark", ["otb100", "vot2018"])
def test_an_interrupted_run_resumes_to_the_same_tracks(films, tmp_path, monkeypatch, benchmark):
    steps, track = [], data.Jittery.track

    def counted(self, image):
        steps.append(None)
        if len(steps) == stop:
            raise KeyboardInterrupt
        return track(self, image)

    monkeypatch.setattr(data.Jittery, "track", counted)
    stop = 0
    evaluate(data.Jittery, benchmark, films, save=tmp_path / "whole")
    whole = len(steps)
    stop = 2 * whole - 3
    with pytest.raises(KeyboardInterrupt):
        evaluate(data.Jittery, benchmark, films, save=tmp_path / "resumed")
    evaluate(data.Jittery, benchmark, films, save=tmp_path / "resumed", resume=True)
    assert 0 < len(steps) - stop < whole
    assert data.saved_runs(tmp_path / "resumed") == data.saved_runs(tmp_path / "whole")


def test_doctor_counts_the_images(films, tmp_path, capsys):
    shutil.copytree(films / "OTB100", tmp_path / "OTB100")
    assert main(["doctor", "otb100", f"--root={tmp_path}"]) == 0 and "images: 87 of 87" in capsys.readouterr().out
    (tmp_path / "OTB100/beta/img/0005.png").unlink()
    assert main(["doctor", "otb100", f"--root={tmp_path}"]) == 1
    assert "beta has 24 rows of ground truth, but 23 images" in capsys.readouterr().out


def test_slots_are_refilled_and_frames_let_go(films):
    tracker = Batched()
    evaluate(tracker, "otb100", films, batch_size=2, device="cpu")
    # The slots get 31 + 9 + 1 and 24 + 22 frames.
    assert len(tracker.sizes) == 45 and sum(tracker.sizes) == 87 - 5 and tracker.most_frames == 2


@pytest.mark.parametrize(("benchmark", "reads_each_step"), [("otb100", 0), ("vot2018", 4 / 5)])
def test_lockstep_seldom_waits_for_the_device(films, benchmark, reads_each_step):
    def reads(name):
        options = {"tracker_config": data.TINY_CONFIG, "sequences": [name], "device": "cpu"}
        return work_done(lambda: evaluate(data.Matcher(), benchmark, films, **options))["host reads"]

    # Every fifth step reads the failures once, and the overlap's twin reads three sizes.
    assert reads("alpha") - reads("delta") <= reads_each_step * (35 - 10)


def test_a_lack_of_memory_halves_the_slots(films, tmp_path):
    class Hungry(Batched):
        def step(self, slots, frames):
            if len(slots) > 2 and len(self.sizes) == 12:
                raise torch.OutOfMemoryError
            return super().step(slots, frames)

    for name, tracker in (("hungry", Hungry()), ("plain", Batched())):
        evaluate(tracker, "vot2018", films, save=tmp_path / name, num_workers=int(name == "plain"))
    assert data.saved_runs(tmp_path / "hungry") == data.saved_runs(tmp_path / "plain")


def test_a_seed_fixes_each_run_and_spares_the_callers_random_state(films, tmp_path):
    def runs(name, **options):
        evaluate(data.Jittery(), "vot2018", films, repetitions=2, save=tmp_path / name, **options)
        return data.saved_runs(tmp_path / name)

    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    first, alone = runs("first", seed=3, sequences=["beta", "delta"]), runs("alone", seed=3, sequences=["delta"])
    assert states() == before
    assert first["delta_002"] == alone["delta_002"] != alone["delta_001"]
    assert runs("other", seed=4, sequences=["delta"])["delta_001"] != alone["delta_001"]


def test_fewer_repetitions_are_not_mixed_with_an_earlier_runs(films, tmp_path):
    evaluate(data.Jittery(), "vot2018", films, repetitions=3, limit=1, save=tmp_path)
    assert "renamed" in " ".join(evaluate(data.Static(), "vot2018", films, limit=1, save=tmp_path).warnings)
    assert gpueval.score(tmp_path, "vot2018", root=films, limit=1).details["repetitions"] == 1
    assert (tmp_path / "baseline/alpha/alpha_003.old").is_file()


@pytest.mark.parametrize("protocol", ["tre", "sre"])
def test_tre_and_sre_run_and_their_files_score_the_same(films, tmp_path, protocol):
    options = {"protocol": protocol, "sequences": ["alpha"]}
    result = evaluate(Batched(), "otb100", films, save=tmp_path, **options)
    runs, truth = data.saved_runs(tmp_path)["alpha"], data.film("alpha")[1]
    if protocol == "tre":  # 12 rows leave at least 20 frames
        assert runs == [[truth[row]] * (31 - row) for row in [k * 12 // 19 for k in range(19)] + [11]]
    else:
        x, y, w, h = truth[0]
        assert len(runs) == 12 and runs[0] == [[x - 1, y, w, h]] * 31 and runs[11][0] == [x - 1, y - 1, 12, 12]
    assert gpueval.score(tmp_path, "otb100", root=films, **options).metrics == result.metrics
    with pytest.raises(GpuevalError, match=f"protocol='{protocol}'"):
        gpueval.score(tmp_path, "otb100", root=films, limit=1, protocol={"tre": "sre", "sre": "tre"}[protocol])
    with pytest.raises(GpuevalError, match="delta has no valid box that leaves 20 frames"):
        evaluate(Batched(), "otb100", films, protocol="tre")


def test_a_polygon_counts_for_vot_and_the_start_can_be_shifted(films, tmp_path):
    class Masking(data.Static):
        def track(self, image):
            return {"bbox": self.box, "polygon": np.array([0, 0, 99, 0, 99, 50, 0, 50])}

    assert evaluate(Masking(), "vot2018", films, limit=1).metrics["failures"] == 0
    evaluate(Masking(), "otb100", films, limit=1, shift_start=True, save=tmp_path)
    x, y, w, h = data.film("alpha")[1][0]
    assert data.saved_runs(tmp_path)["alpha"] == [[x + 0.5, y + 0.5, w, h]] * 31


def test_a_lost_opencv_tracker_misses(films):
    class Lost(OpenCv):
        def update(self, image):
            return False, self.box

    result = evaluate(Lost(), "otb100", films, limit=1)
    assert result.metrics["success@0.5"] == 1 / 31 and "30 of the tracker's 31 boxes are NaN" in result.warnings[-1]


def test_got10k_gets_its_own_names_and_all_of_tiger1(tmp_path):
    for file, rows in (("Tiger1/groundtruth_rect.txt", 354), ("Jogging/groundtruth_rect.2.txt", 3)):
        data.write_rows(tmp_path / file, [[1, 1, 2, 2]] * rows)
        (images := (tmp_path / file).with_name("img")).mkdir()
        for number in range(1, rows + 1):
            cv2.imwrite(str(images / f"{number:04}.png"), np.zeros((4, 4, 3), np.uint8))
    evaluate(data.Static(), "otb100", tmp_path, save=tmp_path / "out")
    for folder, expected in (("out", {"Tiger1": 349, "Jogging-2": 3}), ("out/got10k", {"Tiger1": 354, "Jogging.2": 3})):
        assert {p.stem: len(np.loadtxt(p, delimiter=",")) for p in (tmp_path / folder).glob("*.txt")} == expected


def returning(method, value):
    return type("Tracker", (), {"init": lambda *_: None, method: lambda *_: value})()


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (torch.nn.Linear(1, 1), {}, "Pass a tracker of pysot"),
        (lambda images: images, {}, "Pass a tracker of pysot"),
        (lambda: 3, {}, "made 3, which is no tracker"),
        (returning("track", [1, 2, 3, 4]), {}, "alpha, 0002.png: .* a dict with 'bbox'"),
        (returning("track", {"bbox": None}), {}, "returned None"),
        (returning("track", {"bbox": [1, 2, 3]}), {}, r"shape \[1, 3\]"),
        (returning("update", [1, 2, 3, 4]), {}, "If it follows got10k's interface"),
        (data.Matcher(), {}, "tracker_config="),
        (data.Matcher(), {"tracker_config": {"TRACK": {"EXEMPLAR_SIZE": 15, "INSTANCE_SIZE": 31}}}, "BASE_SIZE"),
        (data.Static(), {"crops": "opencv"}, "whole tracker"),
    ],
)
def test_a_tracker_that_cannot_be_driven_is_explained(films, model, options, message):
    with pytest.raises(GpuevalError, match=message):
        evaluate(model, "otb100", films, **options)


def test_missing_frames_are_reported_before_anything_runs(tmp_path):
    data.write_rows(tmp_path / "Boy/groundtruth_rect.txt", [[1, 1, 2, 2]] * 3)
    with pytest.raises(GpuevalError, match="Boy has 3 rows of ground truth, but 0 images"):
        evaluate(data.Static(), "otb100", tmp_path)


@pytest.mark.parametrize("name", ["otb-frames", "vot-frames"])
def test_real_frames_give_the_reference_runs(cases, tmp_path, name):
    folder = cases("tracking") / name
    case = json.loads((folder / "case.json").read_text())
    metrics = evaluate(data.Static(), case["benchmark"], folder / case["root"], save=tmp_path).metrics
    expected = case["end_to_end"]["expected"]
    assert {key: metrics[key] for key in expected} == pytest.approx(expected, abs=case["tolerance"])
    [ours], [theirs] = (data.saved_runs(place).values() for place in (tmp_path, folder / case["end_to_end"]["results"]))
    assert ours == [pytest.approx(row, abs=1e-4) for row in theirs]


@pytest.mark.parametrize(
    ("name", "benchmark", "metric"), [("otb", "otb100", "success_auc"), ("vot", "vot2018", "accuracy")]
)
def test_opencvs_mil_tracker_runs_and_its_files_score_the_same(cases, tmp_path, name, benchmark, metric):
    root = cases("tracking") / f"{name}-frames"
    flags = ["--model", "cv2:TrackerMIL_create", "--root", str(root), "--save", str(tmp_path), "--no-progress"]
    assert main(["run", benchmark, *flags]) == 0
    metrics = gpueval.load_result(tmp_path).metrics
    np.testing.assert_equal(gpueval.score(tmp_path, benchmark, root=root).metrics, metrics)
    assert metrics[metric] > 0.1


def test_the_seed_reaches_opencvs_mil_tracker(films, tmp_path):
    for name, seed in (("first", 1), ("again", 1), ("other", 2)):
        evaluate(cv2.TrackerMIL_create, "otb100", films, sequences=["delta"], seed=seed, save=tmp_path / name)
    first, again, other = (data.saved_runs(tmp_path / name) for name in ("first", "again", "other"))
    assert first == again != other
