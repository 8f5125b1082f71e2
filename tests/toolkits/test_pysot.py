"""pysot's own tools/test.py and evaluator. They need yacs, colorama and pysot's compiled `region` module.

To run without a GPU, `cfg.CUDA` is off, `Module.cuda` does nothing, and `load_pretrain` is `load_state_dict`.
"""

import copy
import importlib.util
import sys
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch

import gpueval
from tests.formula import formula_weights
from tests.toolkits.clips import largest_difference, write_clips

pytestmark = pytest.mark.toolkit

ALEXNET, RESNET, MOBILENET = "siamrpn_alex_dwxcorr", "siamrpn_r50_l234_dwxcorr", "siamrpn_mobilev2_l234_dwxcorr"
CLIPS = {"OTB100": {"one": slice(0, 4)}, "VOT2018": {"one": [0, 1, *range(55, 63)]}}  # the jump is a failure
FOUR = {"a": slice(0, 3), "b": slice(20, 22), "c": slice(40, 42), "d": slice(60, 62)}
TWO = {"a": slice(0, 2), "b": slice(20, 22)}
WRITTEN = {"OTB100": 0, "VOT2018": 1e-4}  # pysot writes four decimals for VOT


@pytest.fixture
def pysot(checkout, cases, tmp_path, monkeypatch):
    """`pysot(experiment, dataset, clips)` runs tools/test.py with seeded weights."""
    folder = checkout("pysot")
    for needed in ("yacs", "colorama", "toolkit.utils.region"):
        pytest.importorskip(needed, exc_type=ImportError)
    from pysot.core.config import cfg
    from pysot.models.model_builder import ModelBuilder

    defaults = copy.deepcopy(cfg)
    monkeypatch.setattr(torch.nn.Module, "cuda", lambda self: self)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.setattr(cv2, "destroyAllWindows", lambda: None)
    monkeypatch.setattr(np, "float", float, raising=False)  # these two are for SiamMask
    monkeypatch.setattr(cv2, "__version__", "4.0.0")
    monkeypatch.chdir(tmp_path)

    def run(experiment, dataset, clips):
        root = write_clips(cases, tmp_path / "testing_dataset", dataset, clips)
        cfg.merge_from_file(config := str(folder / "experiments" / experiment / "config.yaml"))
        cfg.CUDA, model = False, ModelBuilder().eval()
        shapes = {key: list(value.shape) for key, value in model.state_dict().items()}
        gains = {key: 0.02 for key in shapes if key.endswith(("loc.head.3.weight", "conv_kernel.1.weight"))}
        gains |= dict.fromkeys(list(shapes)[:1], 0.01) | {key: 0.2 for key in shapes if key.endswith("bn3.weight")}
        model.load_state_dict(weights := formula_weights({"state_dict": shapes, "gains": gains}))
        torch.save(weights, checkpoint := tmp_path / "theirs.pth")

        monkeypatch.setattr(sys, "argv", ["", f"--dataset={dataset}", f"--config={config}", f"--snapshot={checkpoint}"])
        spec = importlib.util.spec_from_file_location("pysot_test", folder / "tools" / "test.py")
        spec.loader.exec_module(script := importlib.util.module_from_spec(spec))
        (tmp_path / "tools").mkdir()
        script.__file__ = str(tmp_path / "tools" / "test.py")  # it finds the data beside itself
        script.load_pretrain = lambda built, _: (built.load_state_dict(weights), built)[1]
        with torch.no_grad():
            script.main()

        def evaluate(tracker, name, **options):
            save = tmp_path / "results" / dataset / name
            result = gpueval.evaluate(tracker, dataset.lower(), root=root, save=save, device="cpu", **options)
            return result, largest_difference(save, save.with_name("theirs"), dataset, clips)

        return SimpleNamespace(model=model, files=(checkpoint, config), root=root, evaluate=evaluate)

    yield run
    cfg.clear()
    cfg.update(defaults)


def their_metrics(root, results, tracker, interval=None):
    from toolkit.datasets import DatasetFactory
    from toolkit.evaluation import AccuracyRobustnessBenchmark, EAOBenchmark, OPEBenchmark

    dataset = DatasetFactory.create_dataset(name=root.name, dataset_root=str(root), load_img=False)
    dataset.set_tracker(str(results / root.name), [tracker])
    if root.name == "OTB100":
        benchmark = OPEBenchmark(dataset)
        success, precision = (
            list(own()[tracker].values()) for own in (benchmark.eval_success, benchmark.eval_precision)
        )
        return {"success_auc": np.mean(success), "precision@20": np.mean(precision, 0)[20]}
    found, eao = AccuracyRobustnessBenchmark(dataset).eval()[tracker], EAOBenchmark(dataset)
    eao.low, eao.high = interval  # the clips end before the year's interval begins
    return {
        "accuracy": np.nanmean(np.concatenate(list(found["overlaps"].values()))),
        "failures": np.sum(list(found["failures"].values())),
        "eao": eao.eval()[tracker]["all"],
    }


@pytest.mark.parametrize(
    ("experiment", "dataset", "clips"),
    [(ALEXNET, "OTB100", None), (ALEXNET, "VOT2018", None), ("siammask_r50_l3", "VOT2018", {"one": slice(0, 2)})],
)
def test_pysots_tracker_gives_the_boxes_and_numbers_of_its_own_tools(pysot, tmp_path, experiment, dataset, clips):
    from pysot.tracker.tracker_builder import build_tracker

    ran, interval = pysot(experiment, dataset, clips or CLIPS[dataset]), (2, 40)
    options = {"eao_interval": interval} if dataset == "VOT2018" else {}
    result, difference = ran.evaluate(build_tracker(ran.model), "ours", **options)
    assert difference <= WRITTEN[dataset] and "shift_start" not in " ".join(result.warnings)
    for files in ("theirs", "ours"):
        expected = their_metrics(ran.root, tmp_path / "results", files, interval)
        assert {name: result.metrics[name] for name in expected} == pytest.approx(expected, abs=1e-6, nan_ok=True)


@pytest.mark.parametrize(("experiment", "clips"), [(ALEXNET, FOUR), (RESNET, TWO), (MOBILENET, FOUR)])
def test_lockstep_gives_the_boxes_of_pysots_tracker(pysot, experiment, clips):
    ran = pysot(experiment, "OTB100", clips)
    network = gpueval.load_model("siamrpn", *ran.files)
    for batch_size in (1, 4):
        assert ran.evaluate(network, f"batch {batch_size}", batch_size=batch_size)[1] < 0.01


def test_mobilenet_gives_the_features_of_pysots(pysot):
    ran = pysot(MOBILENET, "OTB100", {"one": slice(0, 2)})
    crops = torch.rand(2, 3, 127, 127, generator=torch.Generator().manual_seed(0)) * 255
    with torch.no_grad():
        ours, theirs = (own.backbone(crops) for own in (gpueval.load_model("siamrpn", *ran.files), ran.model))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert all((level[0] - level[1]).abs().max() > 0.01 for level in theirs)


def test_pysots_own_network_runs_in_lockstep_with_the_settings_in_cfg(pysot):
    ran = pysot(ALEXNET, "VOT2018", CLIPS["VOT2018"] | TWO)
    result, difference = ran.evaluate(ran.model, "ours", batch_size=4)
    assert difference < 0.01 and result.metrics["failures"] > 0 and result.details["adapter"] == "siamrpn"
