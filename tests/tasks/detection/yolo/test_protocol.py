from dataclasses import replace

import numpy as np
import pytest
import torch

import gpueval
from benchmarks.cases import scoring
from gpueval import GpuevalError
from tests.proofs import work_done
from tests.tasks.detection.yolo import data, reference
from tests.tasks.detection.yolo.data import CONVENTIONS, NAMES, World

every_convention = pytest.mark.parametrize("convention", CONVENTIONS)
ultralytics_conventions = pytest.mark.parametrize("convention", CONVENTIONS[1:])
BOX, FAR = (0, 0, 40, 40), (100, 100, 40, 40)


def score(world, folder, **options):
    root = data.write_data_set(folder, world)
    return gpueval.score(data.write_results(folder / "results", world), "yolo", root=root, **options)


def assert_agrees(metrics, expected):
    assert list(metrics)[: len(expected)] == list(expected)
    np.testing.assert_allclose([metrics[name] for name in expected], list(expected.values()), rtol=0, atol=1e-12)


def one_image(objects, detections):
    return World([(256, 256)], [(0, 0, box) for box in objects], [(0, 0, *own) for own in detections])


@every_convention
def test_random_scenes_agree_with_the_references(target, convention, tmp_path):
    for seed in range(30 if target.backend == "torch" else 1):
        world = data.random_world(seed, frames=3 + seed % 7)
        result = score(world, tmp_path / str(seed), convention=convention, **target._asdict())
        assert_agrees(result.metrics, reference.evaluate(world, convention))


@ultralytics_conventions
def test_recalls_that_fall_on_a_level_agree(convention, tmp_path):
    """Of 100 objects every recall is one, but for the last bit. No cap holds either."""
    boxes = [(16 * x, 16 * y, 12, 12) for x in range(10) for y in range(10)]
    hits = [(1 - n / 200, box) for n, box in enumerate(boxes[:93])]
    world = one_image(boxes, hits + [(1 - (n + 0.5) / 200, (200, 200, 9, 9 + n)) for n in range(0, 90, 3)])
    assert_agrees(score(world, tmp_path, convention=convention).metrics, reference.evaluate(world, convention))


def test_where_the_conventions_differ(tmp_path):
    def ap50(name, world):
        return [score(world, tmp_path / name, convention=own).metrics["AP50"] for own in CONVENTIONS]

    assert ap50("perfect", one_image([BOX], [(0.9, BOX)])) == pytest.approx([1, 0.995, 0.995, 0.995])
    assert ap50("half", one_image([BOX, FAR], [(0.9, BOX)])) == pytest.approx([51 / 101, 0.495, 0.495, 0.75])
    second_choice = one_image([BOX, (4, 0, 40, 40)], [(0.9, BOX), (0.8, (1, 0, 40, 40))])
    assert ap50("second", second_choice)[:3] == pytest.approx([1, 0.995, 0.495])
    # The first detection lies between two objects, and the second reaches only the later one.
    tie = one_image([BOX, (16, 0, 40, 40)], [(0.9, (8, 0, 40, 40)), (0.8, (20, 0, 40, 40))])
    assert ap50("tie", tie)[:3] == pytest.approx([51 / 101, 0.995, 0.995])


@ultralytics_conventions
def test_a_box_without_area_is_false(convention, tmp_path):
    world = one_image([BOX], [(0.9, (50, 50, -5, 20)), (0.8, (50, 50, 0, 0)), (0.7, BOX)])
    result = score(world, tmp_path, convention=convention)
    assert result.metrics["AP50"] == pytest.approx(0.995 / 3)
    assert f"from {result.metrics['AP50']:.3f} to" in " ".join(result.diagnose().findings)


@every_convention
def test_nothing_to_find_and_nothing_found(convention, tmp_path):
    no_objects = score(one_image([], [(0.1, BOX)]), tmp_path / "a", convention=convention, save=tmp_path / "saved a")
    assert np.isnan(list(no_objects.metrics.values())).all() and "NaN" in " ".join(no_objects.warnings)
    silent = score(one_image([BOX], []), tmp_path / "b", convention=convention, save=tmp_path / "saved b")
    assert set(np.nan_to_num(list(silent.metrics.values()))) == {0} == {silent.metrics["AP"]}


@every_convention
def test_every_door_gives_the_same(convention, device, tmp_path):
    world, options = data.random_world(3, frames=9), {"convention": convention, "device": device}
    expected, model = score(world, tmp_path, **options).metrics, data.Model(world)
    evaluator = gpueval.Evaluator("yolo", categories=NAMES, **options)
    evaluator.update(model.outputs, data.as_dicts(world.objects, 9))
    options["root"] = tmp_path
    for result in (
        evaluator.compute(),
        gpueval.score(model.outputs, "yolo", **options),
        gpueval.score(data.as_records(world), "yolo", **options),
        gpueval.evaluate(model, "yolo", progress=False, **options),
    ):
        np.testing.assert_equal(result.metrics, expected)
        assert result.convention == convention and f"{convention} rules" in repr(result)


@ultralytics_conventions
def test_a_training_loops_crowds_are_no_objects(convention):
    evaluator, world = gpueval.Evaluator("yolo", convention=convention), one_image([BOX, FAR], [(0.9, FAR), (0.1, BOX)])
    evaluator.update(data.as_dicts(world.detections, 1), [data.as_dicts(world.objects, 1)[0] | {"iscrowd": [0, 1]}])
    assert evaluator.compute().metrics["AP"] == pytest.approx(0.995 / 2)


def test_options(tmp_path):
    world = data.random_world(2)
    whole, part = (score(world, tmp_path, convention="ultralytics", categories=own) for own in (None, ["Dog"]))
    assert part.metrics["AP"] == pytest.approx(whole.metrics["AP/dog"], abs=1e-15) and "AP/cat" not in part.metrics
    loose = score(world, tmp_path, iou_thresholds=0.5, max_detections=300).metrics
    assert loose["AP"] == score(world, tmp_path).metrics["AP50"] and "AR300" in loose
    with pytest.raises(GpuevalError, match="for convention='coco'"):
        score(world, tmp_path, convention="ultralytics", max_detections=300)


@every_convention
def test_a_draw_scores_as_the_data_set_with_those_copies(convention, tmp_path):
    world, copies = data.random_world(5, frames=6), [2, 0, 1, 3, 0, 1]
    # Distinct scores, as a copy follows its original at once only then.
    world.detections = [(f, label, 1 - n / 999, box) for n, (f, label, _, box) in enumerate(world.detections)]
    frames = [frame for frame, count in enumerate(copies) for _ in range(count)]

    def copied(rows):
        return [(new, *own[1:]) for new, frame in enumerate(frames) for own in rows if own[0] == frame]

    drawn = World([world.sizes[frame] for frame in frames], copied(world.objects), copied(world.detections))
    result = score(world, tmp_path, convention=convention)
    expected = [result.metrics["AP"], reference.evaluate(drawn, convention)["AP"]]
    np.testing.assert_allclose(result._analysis().resample(torch.tensor([[1] * 6, copies])), expected, atol=1e-12)


@every_convention
def test_a_saved_result_is_explained_and_compared(convention, tmp_path):
    world = data.random_world(4, frames=9)
    result = score(world, tmp_path / "data", convention=convention, save=tmp_path / "saved")
    loaded = gpueval.load_result(tmp_path / "saved")
    assert repr(loaded) == repr(result) and "<image" in (tmp_path / "saved" / "report.html").read_text()
    assert f"from {result.metrics['AP50']:.3f} to" in " ".join(loaded.diagnose().findings)
    assert loaded._analysis().plots()[0].charts[0].series[0].value == pytest.approx(result.metrics["AP"])
    assert loaded.to_pandas().loc["cat", "AP"] == result.metrics["AP/cat"]
    worse = score(replace(world, detections=[]), tmp_path / "worse", convention=convention)
    assert gpueval.compare(loaded, worse, replicates=50).tables["ranking"][1]["95 % high"] < 0
    other = score(world, tmp_path / "data", convention=CONVENTIONS[CONVENTIONS.index(convention) - 1])
    with pytest.raises(GpuevalError, match=r"different settings: .*convention"):
        gpueval.compare(loaded, other)


@ultralytics_conventions
def test_ten_times_the_frames_take_the_same_host_reads_and_every_tensor_has_a_device(convention, tmp_path):
    def work(frames):
        world = data.random_world(0, frames)
        root = data.write_data_set(tmp_path / str(frames), world)
        score = scoring("yolo", root, data.as_records(world), torch.device("cpu"), "torch", convention=convention)[2]
        expected = score().metrics
        with torch.device("meta"):
            np.testing.assert_equal(score().metrics, expected)
        return work_done(score)["host reads"]

    assert work(8) == work(80)
