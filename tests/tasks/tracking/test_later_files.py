"""The files of LaSOT and what came after: names, lengths, bad input, and data passed as another benchmark's."""

import struct
import zipfile
from functools import partial

import numpy as np
import pytest
import scipy.io
from PIL import Image

import gpueval
from gpueval import GpuevalError
from gpueval.compat import pysot_eval
from gpueval.datasets.tracking import layouts
from gpueval.datasets.tracking.official import official_list
from tests.tasks.tracking.data import write_json, write_rows
from tests.tasks.tracking.layouts import LATER, SCORED_SPLIT, write_video

BOXES = [[10 + time, 10, 20, 20] for time in range(12)]


def scene(benchmark, folder, names=("cat-101", "cat-102")):
    """Perfect results. Gives a function that scores them, and the last one's file."""
    for name in names:
        write_video(benchmark, folder / "data", name, BOXES, anchors={0: 1}, size=(60, 60))
        form = {"vot2018-lt": "longterm/{0}/{0}_001.txt", "vot2020": "baseline/{0}/{0}_00000000.txt"}
        file = folder / "results" / form.get(benchmark, "{0}.txt").format(name)
        write_rows(file, [[1], *BOXES[1:]] if benchmark in form else BOXES)
        if benchmark == "vot2018-lt":
            write_rows(file.with_name(f"{name}_001_confidence.value"), [[""], *([n] for n in range(11))])
    usual = {"root": folder / "data"} | SCORED_SPLIT.get(benchmark, {})
    return lambda results=folder / "results", **more: gpueval.score(results, benchmark, **usual | more), file


def refused(score, *words):
    with pytest.raises(GpuevalError) as caught:
        score()
    assert all(word in str(caught.value) for word in words), caught.value


@pytest.mark.parametrize("benchmark", LATER)
def test_a_short_damaged_or_missing_result_is_named(benchmark, tmp_path):
    score, file = scene(benchmark, tmp_path)
    assert not score().comparable
    lines = file.read_text().splitlines()
    file.write_text("\n".join(lines[:7]))
    refused(score, file.name, "7 rows")
    file.write_text("\n".join([*lines[:3], "1,2,three,4", *lines[4:]]))
    refused(score, file.name, "line 4")
    file.unlink()
    refused(score, "cat-102")
    refused(lambda: score({"cat-101": BOXES}), "No predictions for cat-102", "sequences=")
    assert score(sequences=["cat-101"]).frames == 12


def test_the_official_lists_have_their_published_sizes():
    sizes = {"lasot": (280, 685_360), "tnl2k": (700, 516_038), "uav123": (123, 112_578)}
    for title, expected in sizes.items():
        assert (len(listed := official_list(title)), sum(own.frames for own in listed.values())) == expected


def test_a_long_result_is_cut_with_a_warning(tmp_path):
    score, file = scene("lasot", tmp_path)
    clean = score()
    write_rows(file, BOXES + BOXES)
    assert score().metrics == clean.metrics
    assert "were cut" in " ".join(score().warnings) and "were cut" not in " ".join(clean.warnings)


def test_exact_names_come_first_and_a_twin_does_not_stand_in(tmp_path):
    score, file = scene("tnl2k", tmp_path, ["Man_01-Done", "other", "Man_01_done"])
    write_rows(file, [[45, 45, 9, 9]] * 12)
    (tmp_path / "results" / "other.txt").rename(tmp_path / "results" / "OTHER.txt")
    assert [score().metrics[f"success@0.5/{name}"] for name in ("Man_01-Done", "other", "Man_01_done")] == [
        1,
        1,
        1 / 12,
    ]
    file.unlink()
    refused(lambda: score(sequences=["Man_01_done"]), "no results for Man_01_done")


def test_uav123_reads_its_kits_files_of_whole_numbers(tmp_path):
    score, _ = scene("uav123", tmp_path, ["car1_1", "car11"])
    (tmp_path / "kit").mkdir()
    for name in ("car1_1", "car11"):
        run = {"res": np.array(BOXES, np.uint16), "type": "rect"}
        scipy.io.savemat(tmp_path / "kit" / f"{name}_My_Tracker.mat", {"results": np.array([run], object)})
    assert score(tmp_path / "kit").metrics == score().metrics


def test_lasot_exts_kit_scores_the_start_of_paddle_1(tmp_path):
    boxes, away = [[10, 10, 20, 20]] * 2703, [[40, 40, 9, 9]] * 203
    write_video("lasot-ext", tmp_path, "paddle-1", boxes, size=(60, 60))

    def success(rows, **options):
        return gpueval.score({"paddle-1": rows}, "lasot-ext", root=tmp_path, **options).metrics["success@0.5"]

    assert success(boxes[:2500]) == success(boxes[:2500] + away) == 1
    assert success(boxes[:2500] + away, convention="pytracking") == 2500 / 2703


def test_faults_of_the_ground_truth_are_named(tmp_path):
    score, _ = scene("lasot", tmp_path / "lasot")
    write_rows(tmp_path / "lasot/data/cat/cat-102/out_of_view.txt", [[0] * 5])
    refused(score, "out_of_view.txt", "5 values for 12")
    score, _ = scene("nfs", tmp_path / "nfs")
    Image.new("RGB", (60, 60)).save(image := tmp_path / "blank.png")
    write_video("nfs", tmp_path / "nfs/data", "cat-102", BOXES, [image] * 5)
    refused(score, "cat-102 has 5 images")


@pytest.mark.parametrize("benchmark", [name for name in LATER if name != "nfs"])
def test_spare_images_are_told(benchmark, tmp_path):
    score, _ = scene(benchmark, tmp_path)
    Image.new("RGB", (60, 60)).save(image := tmp_path / "blank.png")
    for count in (12, 13):
        write_video(benchmark, tmp_path / "data", "cat-102", BOXES, [image] * count, anchors={0: 1})
        assert ("more images than rows of ground truth in cat-102" in str(score().warnings)) == (count == 13)


def test_an_official_range_of_a_folder_has_no_spare_images(tmp_path):
    Image.new("RGB", (60, 60)).save(image := tmp_path / "blank.png")
    write_video("uav123", tmp_path, "bird1_1", rows := BOXES[:1] * 253, [image] * 260)
    (tmp_path / "data_seq/UAV123/bird1_1").rename(tmp_path / "data_seq/UAV123/bird1")
    assert "more images" not in str(gpueval.score({"bird1_1": rows}, "uav123", root=tmp_path).warnings)


def test_got10ks_ground_truth_may_not_be_a_row_short(tmp_path):
    score, _ = scene("got10k", tmp_path)
    write_rows(tmp_path / "data/val/cat-102/groundtruth.txt", BOXES[:-1])
    refused(score, "cover.label has 12 values for 11 rows of groundtruth.txt")


@pytest.mark.parametrize(
    ("sequence", "names"),
    [
        ("own", ["1.jpg", "2.jpg", "10.jpg"]),
        ("own", ["cam01_9i.jpg", "cam01_10i.jpg", "cam01_11v.jpg"]),
        ("Assian_video_Z03_done", ["1.jpg", "2.jpg", "10.jpg"]),
        ("Assian_video_Z03_done", ["00000492.png", "00054i.jpg", "00055i.jpg"]),
    ],
)
def test_tnl2ks_frames_go_by_number_and_the_downloads_as_in_its_toolkits(sequence, names, tmp_path):
    write_video("tnl2k", tmp_path, sequence, BOXES[:3], size=(60, 60))
    for name in names:
        write_rows(tmp_path / sequence / "imgs" / name, [])
    assert [path.name for path in layouts.tnl2k(tmp_path, "tnl2k")[sequence]().frames()] == names


def test_what_lasots_test_list_leaves_out_is_named_unless_it_was_downloaded(tmp_path):
    score, _ = scene("lasot", tmp_path, ["car-1", "car-2", "mine-1"])
    assert score().details["sequences"] == ["car-2"] and "test list: car-1, mine-1." in score().warnings[0]
    chosen = score(sequences=["car-1", "mine-1"])
    assert chosen.details["sequences"] == ["car-1", "mine-1"] and "Left out" not in str(chosen.warnings)
    scene("lasot", tmp_path, [f"car-{number}" for number in range(1, 21)])
    assert len(score().details["sequences"]) == 4 and "test list: mine-1." in score().warnings[0]
    download = {f"{name.rpartition('-')[0]}-{number}" for name in official_list("lasot") for number in range(1, 21)}
    found = layouts.lasot_test_set(download | set(official_list("lasot-ext")))
    assert (len(download), len(found.value), found.warnings) == (1400, 280, [])


@pytest.mark.parametrize("with_images", [False, True])
def test_nfs_results_of_another_length_or_rate_are_refused(with_images, tmp_path):
    Image.new("RGB", (60, 60)).save(image := tmp_path / "blank.png")
    write_video("nfs", tmp_path, "car_jumping", BOXES[:1] * 22, [image] * 22 * with_images, size=(60, 60))

    def score(rows):
        return gpueval.score({"car_jumping": BOXES[:1] * rows}, "nfs", root=tmp_path)

    assert score(22).frames == 22 and "fps" not in str(score(22).warnings)
    for rows in (10, 21, 176):
        refused(partial(score, rows), f"has {rows} rows", "22 frames", "fps=")


@pytest.mark.parametrize(("name", "warned"), [("tiger-6", False), ("tiger-106", True)])
def test_only_the_users_own_labels_are_blamed_for_a_negative_size(name, warned, tmp_path):
    write_video("lasot", tmp_path, name, [*BOXES[:-1], [10, 10, 20, -11]], size=(60, 60))
    said = " ".join(gpueval.score({name: BOXES}, "lasot", root=tmp_path).warnings)
    assert ("end before they start" in said) == warned


def test_a_start_box_alone_does_not_score_a_whole_result(tmp_path):
    score, _ = scene("trackingnet", tmp_path)
    write_rows(tmp_path / "data/TRAIN_0/anno/cat-102.txt", BOXES[:1])
    refused(score, "12 rows, but cat-102 has 1 frames")


def test_long_term_results_may_be_binary(tmp_path):
    score, file = scene("vot2018-lt", tmp_path)
    clean, rows = score(), (struct.pack("<B4f", 1, *box) for box in BOXES[1:])
    file.rename(file.with_suffix(".bin")).write_bytes(struct.pack("<hIBI", 1, 12, 0, 1) + b"".join(rows))
    assert score().metrics == clean.metrics


def test_confidences_must_be_there_for_every_frame(tmp_path):
    score, file = scene("vot2018-lt", tmp_path)
    (values := file.with_name("cat-102_001_confidence.value")).write_text("1\n" * 11)
    refused(score, values.name, "11 lines")
    values.unlink()
    refused(score, values.name, "missing")
    refused(lambda: score({"cat-101": BOXES}, limit=1), "row 1", "confidence")


def test_a_long_term_run_may_skip_frames_but_not_restart(tmp_path):
    score, file = scene("vot2018-lt", tmp_path)
    write_rows(file, [[1], BOXES[1], [0], *BOXES[3:]])
    assert score().metrics["recall"] > 0.5
    for marker in (1, 2):
        write_rows(file, rows := [[1], BOXES[1], [marker], *BOXES[3:]])
        refused(score, file.name, "row 3", "never restarts")
        refused(partial(score, {"cat-101": [[*row, 1] for row in rows]}, limit=1), "row 3", "never restarts")


def test_vot2020_refuses_bad_masks_restarts_and_missing_anchors(tmp_path):
    score, file = scene("vot2020", tmp_path)
    misfits = ((row, ["line 2", "do not fit"]) for row in ("m1,1,3,3,2,8", "m1,1,3,3,-1,10"))
    for row, words in (*misfits, ("m1,1,3", ["line 2"]), (2, ["never restarts"])):
        write_rows(file, [[1], [row], *BOXES[2:]])
        refused(score, file.name, *words)
    file.rename(file.with_suffix(".bin")).write_bytes(b"\1\0\x0c\0\0\0\0\1\0\0\0\1\0")
    refused(score, ".bin", "row 2 is damaged")
    file.with_suffix(".bin").rename(file.with_name("cat-102_001.txt"))
    refused(score, "restarts")
    (tmp_path / "data/cat-102/anchor.value").unlink()
    refused(score, "cat-102/anchor.value is missing")


def test_a_zip_must_hold_its_files_at_the_top(tmp_path):
    score, file = scene("trackingnet", tmp_path, ["-a_0"])
    for inner in ("", "results/"):
        with zipfile.ZipFile(tmp_path / f"{len(inner)}.zip", "w") as archive:
            archive.write(file, inner + file.name)
    assert score(tmp_path / "0.zip").metrics == score().metrics
    refused(lambda: score(tmp_path / "8.zip"), "-a_0", "in a folder")
    refused(lambda: score(file.rename(tmp_path / "text.zip")), "not a readable zip")


@pytest.mark.parametrize("benchmark", ["lasot", "got10k", "uav123", "nfs", "trackingnet", "vot2020"])
def test_another_benchmarks_download_is_named(benchmark, tmp_path):
    scene(benchmark, tmp_path)
    refused(lambda: gpueval.score({}, "otb100", root=tmp_path / "data"), f"looks like {benchmark}")


def test_data_in_otbs_layout_that_is_not_otb(tmp_path):
    def score(name, rows, images):
        write_rows(tmp_path / name / "groundtruth_rect.txt", rows)
        (tmp_path / name / "img").mkdir(exist_ok=True)
        for number in range(images):
            (tmp_path / name / "img" / f"{number + 1}.jpg").touch()
        return " ".join(gpueval.score({name: rows}, "otb100", root=tmp_path, sequences=[name]).warnings)

    assert "more images" not in score("own", BOXES, 12) and "more images" in score("own", BOXES, 13)
    assert "uav123" not in score("bird1_1", BOXES, 0) and "may be of uav123" in score("bird1_1", BOXES[:1] * 253, 0)
    refused(lambda: score("own", BOXES[:1], 13), "GOT-10k", "TrackingNet")
    write_rows(tmp_path / "own" / "full_occlusion.txt", [[0] * 12])
    refused(lambda: score("own", BOXES, 13), "looks like lasot")


@pytest.mark.parametrize(
    ("dataset", "benchmark", "expected"),
    [
        ("LaSOT", "lasot", "0.873 0.917 0.917"),
        ("UAV20L", "uav123", "0.952 1.000 1.000"),
        ("NFS240", "nfs", "0.952 1.000 1.000"),
        ("VOT2018-LT", "vot2018-lt", "1.000 0.909 0.952"),
    ],
)
def test_pysots_script_takes_its_names_and_its_json(dataset, benchmark, expected, tmp_path, capsys, monkeypatch):
    scene(benchmark, tmp_path, ["cat-101"])
    (tmp_path / "all" / dataset).mkdir(parents=True)
    (tmp_path / "results").rename(tmp_path / "all" / dataset / "mine")
    entry = {"gt_rect": BOXES, "width": 60, "height": 60} | ({"absent": [1] * 11 + [0]} if dataset == "LaSOT" else {})
    if dataset == "VOT2018-LT":  # the frame of the lowest confidence, 0
        entry["gt_rect"] = [BOXES[0], [0], *BOXES[2:]]
    write_json(tmp_path / "testing_dataset" / dataset / f"{dataset}.json", {"cat-101": entry})
    monkeypatch.chdir(tmp_path)
    assert pysot_eval.main(["-p", "all", "-d", dataset, "-s"]) == 0
    said = " ".join(capsys.readouterr().out.split())
    assert f"mine {expected}" in said and "pysot rules" in said
    assert dataset != "UAV20L" or ("UAV20L has 20" in said and "123" not in said)
