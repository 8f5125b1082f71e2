"""pytracking's own run loop and analysis, with seeded DiMP-18 and ToMP-50.

Its Precise RoI Pooling runs only on CUDA, so bilinear sampling stands in for that layer of DiMP in both loops.
"""

import importlib
import json
import sys
from types import ModuleType, SimpleNamespace
from unittest.mock import MagicMock

import numpy as np
import pytest
import torch

import gpueval
from tests.tasks.tracking.data import file_rows
from tests.toolkits.clips import write_clips

pytestmark = pytest.mark.toolkit

FRAMES, AUGMENT = slice(0, 3), False  # for speed
UNUSED = ["visdom", "visdom.server", "jpeg4py", "tikzplotlib", "ltr.admin.local"]


class Pooling(torch.nn.Module):
    def __init__(self, height, width, scale):
        super().__init__()
        self.size, self.scale = (height, width), scale

    def forward(self, features, rois):
        extent = features.new_tensor(features.shape[:1:-1])
        near, far = (rois[:, 1:] * self.scale / extent.repeat(2) * 2 - 1).split(2, 1)
        affine = torch.cat([torch.diag_embed((far - near) / 2), ((far + near) / 2)[..., None]], 2)
        grid = torch.nn.functional.affine_grid(affine, [len(rois), 1, *self.size], align_corners=False)
        return torch.nn.functional.grid_sample(features[rois[:, 0].long()], grid, align_corners=False)


@pytest.fixture
def settings(checkout, tmp_path, monkeypatch):
    """What a user writes in pytracking's local.py."""
    checkout("pytracking")
    own = SimpleNamespace(**{f"{name}_path": str(tmp_path) for name in ("results", "result_plot", "segmentation")})
    own.network_path = str(tmp_path)
    modules = {name: MagicMock() for name in UNUSED}
    modules["pytracking.evaluation.local"] = SimpleNamespace(local_env_settings=lambda: own)
    modules["ltr.external.PreciseRoIPooling.pytorch.prroi_pool"] = SimpleNamespace(PrRoIPool2D=Pooling)
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr("torchvision.models.resnet.model_urls", {}, raising=False)
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # the checkpoints below hold their constructor
    return own


def seeded_tracker(name, folder, monkeypatch):
    from ltr.models.tracking.dimpnet import dimpnet18
    from ltr.models.tracking.tompnet import tompnet50
    from pytracking.evaluation import Tracker

    torch.manual_seed(0)
    if name == "dimp":
        net, file, base = dimpnet18(filter_size=4, backbone_pretrained=False), "dimp18.pth", "dimp18"
    else:
        net, file, base = tompnet50(1, backbone_pretrained=False, out_feature_dim=256), "tomp50.pth.tar", "tomp50"
    torch.save({"net": net.state_dict(), "constructor": net.constructor}, folder / file)

    def parameters():  # both loops call this before each run, so they draw the same numbers
        own = importlib.import_module(f"pytracking.parameter.{name}.{base}").parameters()
        own.use_gpu = own.net.use_gpu = False
        own.target_not_found_threshold = -np.inf  # or a seeded network would never move its box
        own.use_augmentation &= AUGMENT
        torch.manual_seed(1)
        np.random.seed(1)
        return own

    module = ModuleType(f"pytracking.parameter.{name}.seeded")
    module.parameters = parameters
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return Tracker(name, "seeded")


def their_metrics(folder, sequences):
    from pytracking.analysis.extract_results import extract_results
    from pytracking.analysis.plot_results import get_auc_curve, get_prec_curve

    tracker = SimpleNamespace(results_dir=folder, name="", parameter_name="", run_id=None, display_name="")
    found, every = extract_results([tracker], sequences, "report"), torch.ones(len(sequences), dtype=torch.bool)
    success, auc = get_auc_curve(torch.tensor(found["ave_success_rate_plot_overlap"]), every)
    precision = get_prec_curve(torch.tensor(found["ave_success_rate_plot_center"]), every)[1]
    return pytest.approx([float(value) / 100 for value in (auc, precision, success[0, 10])], abs=1e-6)


@pytest.mark.parametrize("name", ["dimp", "tomp"])
def test_a_tracker_gives_the_boxes_and_numbers_of_pytrackings_own_loop(settings, cases, tmp_path, monkeypatch, name):
    from pytracking.evaluation import Sequence
    from pytracking.evaluation.running import _save_tracker_output

    tracker, root = seeded_tracker(name, tmp_path, monkeypatch), write_clips(cases, tmp_path, "OTB100", {"a": FRAMES})
    truth = np.array(file_rows(root / "a/groundtruth_rect.txt"))
    sequence = Sequence("a", sorted(map(str, (root / "a/img").iterdir())), "otb", truth)
    _save_tracker_output(sequence, tracker, output := tracker.run_sequence(sequence))

    result = gpueval.evaluate(tracker, "otb100", root=root, save=tmp_path / "ours", convention="pytracking")
    assert file_rows(tmp_path / "ours/a.txt") == output["target_bbox"] and len(np.unique(output["target_bbox"])) > 8
    for folder in (tracker.results_dir, tmp_path / "ours/pytracking"):
        assert list(result.metrics.values())[:3] == their_metrics(folder, [sequence])
    assert gpueval.score(tracker.results_dir, "otb100", root=root, convention="pytracking").metrics == result.metrics


def test_on_vot_a_tracker_starts_as_its_parameters_say(settings, cases, tmp_path, monkeypatch):
    """pytracking has no restart loop of its own. Up to a failure, VOT's toolkit gets the boxes of one pass."""
    from pytracking.evaluation import Sequence
    from pytracking.utils.convert_vot_anno_to_rect import convert_vot_anno_to_rect

    tracker = seeded_tracker("dimp", tmp_path, monkeypatch)
    root = write_clips(cases, tmp_path, "VOT2018", {"a": FRAMES})
    start = convert_vot_anno_to_rect(file_rows(root / "a/groundtruth.txt")[0], "preserve_area")
    sequence = Sequence("a", sorted(map(str, root.glob("a/*.jpg"))), "vot", np.array([start]))
    expected = tracker.run_sequence(sequence)["target_bbox"]
    gpueval.evaluate(tracker, "vot2018", root=root, save=tmp_path / "ours")
    rows = [*file_rows(tmp_path / "ours/baseline/a/a_001.txt"), [2]]
    assert rows.index([2]) > 1 and rows[1 : rows.index([2])] == expected[1 : rows.index([2])]


@pytest.mark.parametrize("case", ["otb100-siamrpnpp", "otb100-ccot"])
def test_the_convention_equals_pytrackings_analysis_on_all_of_otb100(settings, cases, tmp_path, case):
    from pytracking.evaluation.running import _save_tracker_output

    folder = cases("tracking") / case
    about = json.loads((folder / "case.json").read_text())
    result = gpueval.score(folder / about["results"], "otb100", root=folder / about["root"], convention="pytracking")
    analysis, sequences = result._analysis(), []
    for number, name in enumerate(analysis.sequences):
        truth, boxes = (
            own.region[analysis.owners == number, :4].numpy() for own in (analysis.targets, analysis.tracks)
        )
        sequence = SimpleNamespace(name=name, dataset="otb", frames=[], ground_truth_rect=truth, target_visible=None)
        writer = SimpleNamespace(results_dir=str(tmp_path / "files"), segmentation_dir="")
        _save_tracker_output(sequence, writer, {"target_bbox": boxes.tolist()})
        sequences.append(sequence)
    assert list(result.metrics.values())[:3] == their_metrics(tmp_path / "files", sequences)
