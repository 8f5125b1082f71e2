"""Damaged data and results that would otherwise give a plausible wrong number."""

import shutil

import numpy as np
import pytest
from scipy.io import savemat

import gpueval
from gpueval import GpuevalError
from tests.tasks.tracking import data

BOXES = [[10.0 + row, 20, 30, 40] for row in range(60)]


def otb(tmp_path, runs, names=("one",), **options):
    root = data.write_json(tmp_path / "OTB100.json", {name: {"gt_rect": BOXES} for name in names})
    return gpueval.score(runs, "otb100", root=root, **options)


@pytest.mark.parametrize(("gone", "added"), [("0003.png", "0010.png 0011.png"), ("", "0000.png"), ("", "0002.jpg")])
def test_surplus_images_must_be_numbered_without_a_gap(films, tmp_path, gone, added):
    images = shutil.copytree(films / "OTB100/delta", tmp_path / "delta") / "img"
    shutil.copy(images / "0001.png", images / "0020.png")
    assert gpueval.evaluate(data.Static(), "otb100", root=tmp_path, progress=False).frames == 9
    for name in added.split():
        shutil.copy(images / "0001.png", images / name)
    for name in gone.split():
        (images / name).unlink()
    with pytest.raises(GpuevalError, match="stands where image"):
        gpueval.evaluate(data.Static(), "otb100", root=tmp_path, progress=False)


def test_runs_that_are_cut_short_are_named(tmp_path):
    def doubted(runs, protocol):
        return "cut short" in " ".join(otb(tmp_path, {"one": runs}, protocol=protocol).warnings)

    tre = [BOXES[k * 41 // 19 :] for k in range(19)] + [BOXES[40:]]
    assert not doubted(tre, "tre") and not doubted([BOXES] * 12, "sre")
    assert doubted([run[:-7] for run in tre], "tre") and doubted([BOXES] * 20, "tre")
    assert doubted([BOXES[:-10]] * 12, "sre")
    assert "Only the first of several runs" in " ".join(otb(tmp_path, {"one": tre}).warnings)


@pytest.mark.parametrize(
    ("form", "change"), [("corners", [[1, 0, 1, 0], [0, 1, 0, 1], [0, 0, 1, 0], [0, 0, 0, 1]]),
                         ("cxcywh", [[1, 0, 0, 0], [0, 1, 0, 0], [0.5, 0, 1, 0], [0, 0.5, 0, 1]])],
)  # fmt: skip
def test_other_forms_of_box_are_named(tmp_path, form, change):
    assert f"look like {form}" in " ".join(otb(tmp_path, {"one": np.array(BOXES) @ change}).warnings)
    assert "look like" not in " ".join(otb(tmp_path, {"one": BOXES}).warnings)


def test_two_trackers_files_are_not_mixed(tmp_path):
    for name in ("one_C_COT", "two_ECO"):
        savemat(tmp_path / f"{name}.mat", {"results": np.array([{"res": np.array(BOXES), "type": "rect"}], object)})
    with pytest.raises(GpuevalError, match="mixes the results of several trackers"):
        otb(tmp_path, tmp_path, ["one", "two"])


def test_names_that_differ_in_their_numbers_are_kept_apart(tmp_path):
    metrics = otb(tmp_path, {"cam1-11": BOXES, "cam11-1": np.add(BOXES, 99)}, ["cam1_11", "cam11_1"]).metrics
    assert (metrics["success@0.5/cam1_11"], metrics["success@0.5/cam11_1"]) == (1, 0)
    with pytest.raises(GpuevalError, match="differ only in case or separators"):
        otb(tmp_path, {"ab": BOXES}, ["a_b", "AB"])


@pytest.mark.parametrize(("markers", "sound"), [("200001", True), ("21", False), ("222221", False), ("000001", False)])
def test_markers_must_follow_the_restart_protocol(tmp_path, markers, sound):
    root = data.write_json(tmp_path / "VOT2018.json", {"one": {"gt_rect": BOXES, "width": 99, "height": 99}})
    run = [1, *BOXES[1:9], *map(int, markers), *BOXES[9 + len(markers) : -2], 2, 0]
    assert ("markers depart" not in " ".join(gpueval.score({"one": run}, "vot2018", root=root).warnings)) == sound


def test_a_wrong_listed_size_is_named(films, tmp_path):
    folder = shutil.copytree(films / "VOT2018/delta", tmp_path / "delta")
    (folder / "sequence").write_text("width=50\nheight=50\n")
    np.savetxt(folder / "occlusion.tag", [0, 1])
    result = gpueval.evaluate(data.Static(), "vot2018", root=tmp_path, progress=False)
    assert "(100, 53), but delta is listed and scored with (50, 50)" in " ".join(result.warnings)


@pytest.mark.parametrize(("benchmark", "other"), [("otb100", "Boy.txt"), ("vot2018", "baseline/bag/bag_001.txt")])
def test_another_runs_files_in_the_folder_are_named(films, tmp_path, benchmark, other):
    data.write_rows(tmp_path / other, BOXES)
    result = gpueval.evaluate(data.Static(), benchmark, root=films, limit=1, save=tmp_path, progress=False)
    assert "also holds another run's results" in " ".join(result.warnings)


def test_the_image_type_can_be_chosen(films):
    class WantsArrays(data.Static):
        is_deterministic = True

        def update(self, image):
            assert image[0, 0].tolist() == [40, 20, 10]
            return self.box

    assert gpueval.evaluate(WantsArrays, "otb100", root=films, limit=1, image_type="rgb", progress=False).frames == 31
