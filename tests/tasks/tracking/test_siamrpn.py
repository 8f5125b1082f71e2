"""SiamRPN's networks, crops and decoding, against OpenCV and the outputs that pysot gave."""

import json
import shutil
import zlib
from functools import cache

import cv2
import numpy as np
import pytest
import torch

import gpueval
from gpueval import GpuevalError
from gpueval.datasets.images import read_rgb
from gpueval.networks.pysot_config import read_config
from gpueval.ops.siamese import crop_squares, follow_anchors
from gpueval.tasks.tracking.adapters.siamrpn import SiamRpnTracker, anchor_table
from tests.formula import formula_weights
from tests.tasks.tracking import data

each_network = pytest.mark.parametrize("name", ["alexnet", "resnet50"])


@pytest.fixture(scope="module")
def fixtures(cases, tmp_path_factory):
    """A network's stored outputs, its config, and a checkpoint as pysot's training writes it."""

    @cache
    def of(name):
        stem, folder = cases("models") / f"siamrpn-{name}", tmp_path_factory.mktemp(name)
        weights = formula_weights(json.loads(stem.with_suffix(".json").read_text()))
        torch.save({"epoch": 20, "state_dict": {f"module.{k}": v for k, v in weights.items()}}, folder / "model.pth")
        shutil.copy(stem.with_suffix(".yaml"), folder / "config.yaml")
        return np.load(stem.with_suffix(".npz")), folder / "config.yaml", folder / "model.pth"

    return of


@pytest.fixture
def crossing(cases, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    return sorted((cases("tracking") / "otb-frames/OTB100/Crossing/img").iterdir())[:10]


def test_crops_equal_opencvs_to_the_bit(target):
    rng, size = np.random.default_rng(0), 31 if target == ("cpu", "triton") else 127
    images = [rng.integers(0, 256, shape, np.uint8) for shape in ((90, 300, 3), (260, 70, 3))]
    fill = rng.integers(0, 256, (2, 3), np.uint8)
    for side in (20, 333) if size == 31 else (1, 20, size, 2 * size, 2 * size + 1, 333):
        squares = [[*rng.integers(-side, 60, 2), side] for _ in images]
        pixels = np.concatenate([image.reshape(-1, 3) for image in images])
        tensors = (
            torch.tensor(v, device=target.device) for v in (pixels, [[0, 300, 90], [27000, 70, 260]], squares, fill)
        )
        crops = crop_squares(*tensors, size, backend=target.backend).cpu().numpy()
        for image, (left, top, _), colour, crop in zip(images, squares, fill.tolist(), crops, strict=True):
            padded = cv2.copyMakeBorder(image, *[400] * 4, cv2.BORDER_CONSTANT, value=colour)
            expected = cv2.resize(padded[400 + top :, 400 + left :][:side, :side], (size, size))
            np.testing.assert_array_equal(crop.transpose(1, 2, 0)[..., ::-1], expected)


@each_network
def test_the_network_gives_pysots_outputs_for_each_pair_in_a_batch(fixtures, crossing, device, name):
    stored, config, checkpoint = fixtures(name)
    network = gpueval.load_model("siamrpn", checkpoint, config).to(device)
    template, search = (torch.from_numpy(stored[key]).permute(2, 0, 1).float() for key in ("template", "search"))
    with torch.no_grad():
        network.template(torch.stack([template.flip(1), template]).to(device))
        output = network.track(torch.stack([search.flip(2), search]).to(device))
    for key in ("cls", "loc"):
        np.testing.assert_allclose(output[key][1].cpu(), stored[key][0], rtol=0, atol=5e-4)


@each_network
def test_each_decoding_step_follows_from_the_stored_outputs(fixtures, target, name):
    stored, config, _ = fixtures(name)
    config = read_config(config)
    np.testing.assert_array_equal(anchor_table(config)[:4].T, stored["anchors"])
    tracker = SiamRpnTracker(None, config, "device", torch.device(target.device), target.backend)
    boxes = stored["boxes"]
    targets = np.concatenate([boxes[:, :2] + boxes[:, 2:] / 2, boxes[:, 2:]], 1)
    targets[0, :2] -= 0.5  # a start box's centre is x + (w - 1) / 2
    scores, offsets, before, sizes = (
        torch.tensor(values, device=target.device)
        for values in (stored["cls"].reshape(9, 2, -1), stored["loc"].reshape(9, 4, -1), targets[:9], [[360, 240]] * 9)
    )
    outputs = follow_anchors(scores, offsets, tracker.anchors, before, sizes, tracker.settings, backend=target.backend)
    moved, score, index = (output.cpu().numpy() for output in outputs)
    np.testing.assert_array_equal(index, stored["best_index"])
    np.testing.assert_allclose(score, stored["scores"], rtol=0, atol=1e-4)
    np.testing.assert_allclose(moved, targets[1:], rtol=0, atol=0.01)


@each_network
@pytest.mark.parametrize("crops", ["device", "opencv"])
def test_the_crops_of_a_run_have_pysots_checksums(fixtures, crossing, device, name, crops):
    stored, config, _ = fixtures(name)
    frames, checksums = [torch.from_numpy(read_rgb(path)).to(device) for path in crossing], []

    class Replay:
        def template(self, crop):
            checksums.append(zlib.crc32(crop[0].permute(1, 2, 0).byte().cpu().numpy().tobytes()))

        def track(self, crop):
            self.template(crop)
            return {key: torch.from_numpy(stored[key][len(checksums) - 2])[None].to(device) for key in ("cls", "loc")}

    tracker = SiamRpnTracker(Replay(), read_config(config), crops, torch.device(device), "auto")
    tracker.start([0], frames[:1], torch.from_numpy(stored["boxes"][:1]).to(device))
    for frame in frames[1:]:
        tracker.step([0], [frame])
    assert checksums == stored["crop_crc32"].tolist()


@each_network
def test_whole_runs_in_lockstep_give_pysots_boxes(fixtures, crossing, tmp_path, device, name):
    stored, _, checkpoint = fixtures(name)
    for key in ("boxes", "edge_boxes"):
        data.write_rows(tmp_path / key / "groundtruth_rect.txt", stored[key].tolist())
        (tmp_path / key / "img").symlink_to(crossing[0].parent)
    settings = {"root": tmp_path, "save": tmp_path / "out", "crops": "opencv", "progress": False, "device": device}
    gpueval.evaluate(gpueval.load_model("siamrpn", checkpoint), "otb100", shift_start=False, **settings)
    for key in ("boxes", "edge_boxes"):
        np.testing.assert_allclose(data.file_rows(tmp_path / "out" / f"{key}.txt"), stored[key], rtol=0, atol=0.01)


def test_a_checkpoint_of_another_network_is_refused(fixtures):
    _, config, checkpoint = fixtures("alexnet")
    config.with_name("new.yaml").write_text(config.read_text().replace("alexnetlegacy", "alexnet"))
    with pytest.raises(GpuevalError, match=r"Missing: backbone\.layer1\.0\.weight"):
        gpueval.load_model("siamrpn", checkpoint, config.with_name("new.yaml"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "Pass that file as config"),
        ("TRACK: [", "not a pysot config"),
        ("MODEL: {}\nTEST: {}", "missing required field `TRACK`"),
        ("TRACK: {PENALTY: 0.1}", "unknown field `PENALTY`"),
        ("TRACK: {TYPE: SiamMaskTracker}", "Build the tracker with pysot"),
        ("TRACK: {LR: 5e-2}\nBACKBONE: {TYPE: resnet34}", "alexnetlegacy, alexnet, resnet50, mobilenetv2"),
        ("TRACK: {}\nBACKBONE: {TYPE: alexnet, KWARGS: {width: 2}}", "It takes width_mult"),
    ],
)
def test_a_config_that_cannot_be_built_is_explained(tmp_path, text, message):
    (tmp_path / "config.yaml").write_text(text or "")
    with pytest.raises(GpuevalError, match=message):
        gpueval.load_model("siamrpn", config=text and tmp_path / "config.yaml")
