import json
import math

import numpy as np
import pytest
import torch

import gpueval
from gpueval import GpuevalError
from tests.processes import torchrun
from tests.proofs import work_done
from tests.tasks.detection.voc import data, reference


def test_a_model_gets_the_reference_number_and_its_saved_files_score_the_same(scene, target, tmp_path):
    result = scene.evaluate(save=tmp_path / "out", **target._asdict())
    assert result.metrics["mAP"] == scene.expected
    assert result.backend == target.backend
    assert result.timings.keys() >= {"loading", "model", "postprocessing", "scoring"}
    assert scene.score(tmp_path / "out").metrics == result.metrics == gpueval.load_result(tmp_path / "out").metrics


@pytest.mark.parametrize(("batch_size", "num_workers"), [(1, 0), (5, 2), (100, 0)])
def test_batching_changes_nothing(scene, device, batch_size, num_workers):
    assert (
        scene.evaluate(device=device, batch_size=batch_size, num_workers=num_workers).metrics["mAP"] == scene.expected
    )


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_torchrun_gives_every_rank_the_one_process_result(scene, tmp_path, ranks):
    torchrun(ranks, "-m", "tests.tasks.detection.voc.ranks_job", scene.root, tmp_path)
    whole, two_frames = scene.score().metrics, scene.score(limit=2).metrics
    for rank in range(ranks):
        report = json.loads((tmp_path / f"{rank}.json").read_text())
        assert report == {"batch 1": whole, "batch 5": whole, "ddp": whole, "two frames": two_frames}
    assert scene.score(tmp_path / "saved by 0").metrics == whole
    assert [path.name for path in tmp_path.glob("saved by *")] == ["saved by 0"]


def test_the_model_sees_rgb_floats_in_eval_mode_without_gradients(scene, device):
    def inspect(model, inputs):
        assert not model.training and not torch.is_grad_enabled()
        for image in inputs[0]:
            assert image.dtype == torch.float32 and image.device.type == device
            assert image.mean((1, 2)).tolist() == pytest.approx([1, 0, 0], abs=0.01)

    scene.model.register_forward_pre_hook(inspect)
    assert scene.evaluate(device=device).metrics["mAP"] == scene.expected


def test_mode_and_device_are_restored_after_an_exception(scene, device):
    scene.model.frozen = torch.nn.BatchNorm2d(1).eval()
    scene.model.register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        scene.evaluate(device=device)
    assert scene.model.training and not scene.model.frozen.training
    assert scene.model.gain.device.type == "cpu" and not scene.model.gain.is_inference()


@pytest.mark.parametrize(("autocast", "dtype"), [(False, torch.float32), ("bfloat16", torch.bfloat16)])
def test_autocast_covers_the_forward_pass(scene, autocast, dtype):
    seen = set()
    scene.model.register_forward_pre_hook(lambda *_: seen.add((torch.eye(2) @ torch.eye(2)).dtype))
    scene.evaluate(autocast=autocast, device="cpu")
    assert seen == {dtype}


def test_ones_own_preprocess_and_decode(scene):
    def decode(widths, sizes):
        assert [width for _, width in sizes] == widths
        return [scene.dicts()[width - 40] for width in widths]

    steps = {"preprocess": lambda images: {"widths": [image.shape[2] for image in images]}, "decode": decode}
    assert scene.evaluate(lambda widths: widths, **steps).metrics["mAP"] == scene.expected


def test_a_list_detector_with_priors_is_not_taken_for_an_ssd(scene):
    scene.model.priors = torch.zeros(1, 4)
    assert scene.evaluate().metrics["mAP"] == scene.expected


def test_more_batches_need_no_more_host_reads(scene):
    few, many = (work_done(lambda n=n: scene.evaluate(batch_size=n, device="cpu"))["host reads"] for n in (7, 1))
    assert few == many


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("kept", [0, 0.5, 0.97])
def test_an_unreadable_image_is_named(scene, num_workers, kept):
    path = scene.root / "JPEGImages" / "000004.jpg"
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(GpuevalError, match=r"^\S+000004.jpg is not a readable image"):
        scene.evaluate(num_workers=num_workers)


def test_an_unwritable_folder_fails_before_the_model_runs(scene):
    with pytest.raises(GpuevalError, match="Cannot write to"):
        scene.evaluate(lambda images: 1 / 0, save=scene.results / "comp4_det_test_cat.txt" / "out")


def test_progress_shows_on_request(scene, capsys):
    scene.evaluate(progress=False)
    assert capsys.readouterr().err == ""
    scene.evaluate(progress=True)
    assert "0/7" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"iou_treshold": 0.5}, "Did you mean iou_threshold"),
        ({"iou_threshold": 50}, "at most 1"),
        ({"convention": "coco"}, "devkit, py-faster-rcnn, ssd.pytorch"),
        ({"backend": "cuda"}, "auto, triton, torch"),
        ({"batch_size": 0}, "1 or more"),
        ({"split": "trian"}, "Splits there: test, val"),
        ({"categories": "cat"}, "list of class names"),
        ({"classes": ["a", "b"]}, "None of the model's classes"),
    ],
)
def test_a_bad_option_says_what_is_valid(scene, options, message):
    with pytest.raises(GpuevalError, match=message):
        scene.evaluate(**options)


def test_a_saved_result_loads_whole(scene, tmp_path):
    data.write_data_set(scene.root, [row for row in scene.objects if row[1] != 1], scene.frames)
    result = gpueval.score(scene.dicts(), "voc12", root=scene.root, categories=data.NAMES)
    loaded = gpueval.load_result(result.save(tmp_path))
    assert math.isnan(loaded.metrics["AP/dog"]) and repr(loaded) == repr(result)
    np.testing.assert_equal(vars(loaded) | {"_evidence": None}, vars(result) | {"_evidence": None})
    assert repr(loaded.diagnose()) == repr(result.diagnose())


@pytest.mark.parametrize(
    ("old", "new", "message"), [('"format_version":2', '"format_version":9', "Upgrade"), ("{}}", "", "whole")]
)
def test_a_newer_or_cut_result_file_is_refused(scene, tmp_path, old, new, message):
    path = scene.score().save(tmp_path)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(GpuevalError, match=message):
        gpueval.load_result(path)


def test_class_names_stay_text_in_pages_and_paths(scene, tmp_path):
    names = [*data.NAMES, "../<script>"]
    result = scene.evaluate(categories=names, save=tmp_path / "deep" / "out")
    assert "<script>" not in result._repr_html_() and "../<script>" in repr(result)
    assert [path.name for path in (tmp_path / "deep").iterdir()] == ["out"]
    assert scene.score(tmp_path / "deep" / "out", categories=names).metrics == result.metrics


@pytest.mark.parametrize(("benchmark", "official"), [("voc07", "11-point"), ("voc12", "area")])
@pytest.mark.parametrize("interpolation", ["11-point", "area"])
def test_either_interpolation_serves_either_year(scene, monkeypatch, benchmark, official, interpolation):
    monkeypatch.setattr("gpueval.datasets.voc.split.judge_size", lambda *_: [])  # as if the split were the whole one
    options = {"root": scene.root, "split": "test", "categories": data.NAMES, "interpolation": interpolation}
    result = gpueval.score(scene.results, benchmark, **options)
    expected = sum(reference.average_precision(*curve, interpolation == "11-point") for curve in scene.curves) / 3
    assert result.metrics["mAP"] == pytest.approx(expected, abs=1e-14)
    assert result.comparable == (interpolation == official)
    assert f"from {expected:.3f} to" in result.diagnose().findings[0]
