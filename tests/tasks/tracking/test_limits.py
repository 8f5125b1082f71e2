import numpy as np
import pytest
import torch
from scipy.io import savemat

import gpueval
from gpueval import GpuevalError
from gpueval.networks.pysot_config import read_config
from gpueval.ops import pixel_iou as vot_ops
from tests.fuzzing import fuzz
from tests.tasks.tracking import data

ROWS = [[10.5 + row, 20, 30, 40] for row in range(4)]
POLYGONS = [[12, 20, 40, 22.5, 38, 60, 10, 58]] * 4


@pytest.mark.parametrize(
    ("file", "benchmark", "root", "results"),
    [
        ("otb/Boy/groundtruth_rect.txt", "otb100", "otb", "text"),
        ("OTB100.json", "otb100", "OTB100.json", "text"),
        ("text/Boy.txt", "otb100", "otb", "text"),
        ("json/Boy.json", "otb100", "otb", "json"),
        ("mat/Boy_KCF.mat", "otb100", "otb", "mat"),
        *((f"vot/{name}", "vot2018", "vot", "runs") for name in ("list.txt", "bag/groundtruth.txt", "bag/sequence")),
        ("vot/bag/occlusion.tag", "vot2018", "vot", "runs"),
        ("VOT2018.json", "vot2018", "VOT2018.json", "runs"),
        ("runs/bag/bag_001.txt", "vot2018", "vot", "runs"),
    ],
)
def test_damaged_files_end_in_a_result_or_our_error(tmp_path, file, benchmark, root, results):
    texts = {
        "otb/Boy/groundtruth_rect.txt": ROWS,
        "text/Boy.txt": ROWS,
        "vot/list.txt": [["bag"]],
        "vot/bag/groundtruth.txt": POLYGONS,
        "vot/bag/sequence": [["width=64"], ["height=70"]],
        "vot/bag/occlusion.tag": [[0], [1], [1]],
        "runs/bag/bag_001.txt": [[1], ROWS[0], POLYGONS[0], [2]],
    }
    for name, rows in texts.items():
        data.write_rows(tmp_path / name, rows)
    data.write_json(tmp_path / "OTB100.json", {"Boy": {"gt_rect": ROWS, "attr": ["Occlusion"], "video_dir": "Boy"}})
    data.write_json(tmp_path / "VOT2018.json", {"bag": {"gt_rect": ROWS, "width": 64, "height": 70, "occlusion": [1]}})
    data.write_json(tmp_path / "json/Boy.json", [{"res": ROWS, "resType": "rect", "shiftType": None}])
    (tmp_path / "mat").mkdir()
    savemat(tmp_path / "mat/Boy_KCF.mat", {"results": np.array([{"res": np.array(ROWS), "type": "rect"}], object)})
    fuzz(tmp_path / file, lambda: gpueval.score(tmp_path / results, benchmark, root=tmp_path / root), rounds=120)


def test_a_damaged_config_too(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text("TRACK:\n  LR: 0.3\n  INSTANCE_SIZE: 287\nANCHOR: {STRIDE: 8, RATIOS: [0.5, 1]}\n")
    fuzz(path, lambda: read_config(path))


@pytest.mark.parametrize("track", [{"INSTANCE_SIZE": 10**9}, {"INSTANCE_SIZE": 31}, {"BASE_SIZE": 10**9}])
def test_an_absurd_crop_or_map_is_refused(track):
    with pytest.raises(GpuevalError, match="_SIZE"):
        read_config({"TRACK": track})


def test_an_absurd_image_is_refused(tmp_path):
    root = data.write_json(tmp_path / "VOT2018.json", {"bag": {"gt_rect": ROWS, "width": 10**9, "height": 70}})
    with pytest.raises(GpuevalError, match="a side must be 1 to 30,000"):
        gpueval.score({"bag": [[1], *ROWS[1:]]}, "vot2018", root=root)


def test_huge_regions_are_counted_exactly_and_in_chunks(monkeypatch):
    sizes, meet, side = [], vot_ops._meet, vot_ops.LARGEST_IMAGE
    monkeypatch.setattr(vot_ops, "_meet", lambda *given: sizes.append((found := meet(*given)).numel()) or found)
    whole = vot_ops.box_corners(torch.tensor([[0.0, 0, side, side]] + [[0, 0, 9, 9]] * 2000))
    half = vot_ops.box_corners(torch.tensor([[0.0, 0, side, side / 2]] + [[0, 0, 9, 4]] * 2000))
    overlaps = vot_ops.pixel_overlap(whole, half, torch.full((2001, 2), side), "torch")
    assert overlaps.tolist() == pytest.approx([(side / 2 + 1) / (side + 1)] + [0.5] * 2000, abs=1e-7)
    assert max(sizes) < 500_000
