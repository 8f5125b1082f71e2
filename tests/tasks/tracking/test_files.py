"""Data sets and results as they are really found, and what is said when they cannot be scored."""

import shutil

import cv2
import numpy as np
import pytest
from scipy.io import savemat

import gpueval
from gpueval import GpuevalError
from gpueval.compat import pysot_eval
from gpueval.datasets.tracking.otb import read_otb
from gpueval.datasets.tracking.vot import read_vot
from tests.processes import python
from tests.tasks.tracking import data
from tests.tasks.tracking.data import write_rows

TRUTH = [[10 + row, 20, 30, 40] for row in range(6)]
FOUND = [[12.5, 21, 30, 38]] * 6
RUN = [[1], *FOUND[1:4], [2], [0]]


@pytest.fixture
def otb(tmp_path):
    """Jogging's two targets, and Human4's second."""
    for file in ("Jogging/groundtruth_rect.1.txt", "Jogging/groundtruth_rect.2.txt", "Human4/groundtruth_rect.2.txt"):
        write_rows(tmp_path / "OTB100" / file, TRUTH, "\t")
    write_rows(tmp_path / "OTB100/Human4/groundtruth_rect.1.txt", [])
    for name in ("Jogging-1", "Jogging-2", "Human4-2"):
        write_rows(tmp_path / "results" / f"{name}.txt", FOUND)
    return lambda results="results", **options: gpueval.score(tmp_path / results, "otb100", root=tmp_path, **options)


@pytest.fixture
def vot(tmp_path):
    write_rows(tmp_path / "VOT2018/ball_1/groundtruth.txt", TRUTH)
    (tmp_path / "VOT2018/ball_1/sequence").write_text("name=ball_1\nwidth = 64\nheight=70\n")
    write_rows(tmp_path / "results/baseline/ball_1/ball_1_001.txt", RUN)
    defaults = {"root": tmp_path, "eao_interval": (2, 6)}
    return lambda results="results", **options: gpueval.score(tmp_path / results, "vot2018", **defaults | options)


@pytest.mark.parametrize(
    ("names", "separator"),
    [(("jogging_1", "JOGGING_2", "human4_2"), "\t"), (("Jogging.1", "Jogging.2", "Human4"), ", ")],
)
def test_names_match_across_case_and_separators(otb, tmp_path, names, separator):
    for name in names:
        write_rows(tmp_path / "other" / f"{name}.txt", FOUND, separator)
        write_rows(tmp_path / "other" / f"{name}_time.txt", [[0.1]] * 6)
    assert otb("other").metrics == otb().metrics
    assert otb(sequences=[names[2], names[0]]).details["sequences"] == ["Human4-2", "Jogging-1"]


def test_windows_text_reads_as_clean_text_does(otb, tmp_path):
    expected = otb().metrics
    (tmp_path / "results/Jogging-1.txt").write_bytes(b"\xef\xbb\xbf" + b" 1.25e1  21 30.0 38 \r\n" * 6 + b"\r\n")
    assert otb().metrics == expected


def test_folders_copied_for_pysot_hold_each_target_once(otb, tmp_path):
    expected = otb().metrics
    shutil.copytree(tmp_path / "OTB100/Jogging", tmp_path / "OTB100/Jogging-1")
    (tmp_path / "OTB100/Jogging").rename(tmp_path / "OTB100/Jogging-2")
    (tmp_path / "OTB100/Human4").rename(tmp_path / "OTB100/Human4-2")
    assert otb().metrics == expected


def test_matlab_files_read_and_two_trackers_need_a_pattern(otb, tmp_path):
    def save(tracker, boxes, form="rect"):
        cells = np.array([{"res": np.array(boxes), "type": form, "len": 6}], object)
        for name in ("jogging-1", "Jogging_2", "Human4"):
            savemat(tmp_path / "mat" / f"{name}_{tracker}.mat", {"results": cells})

    (tmp_path / "mat").mkdir()
    save("my_tracker", FOUND)
    assert otb("mat").metrics == otb().metrics
    save("IVT", TRUTH, "ivtAff")
    with pytest.raises(GpuevalError, match="differing results for Human4-2"):
        otb("mat")
    assert otb("mat/{}_my_tracker.mat").metrics == otb().metrics
    with pytest.raises(GpuevalError, match="ivtAff"):
        otb("mat/{}_IVT.mat")
    (tmp_path / "mat/Human4_IVT.mat").write_bytes(b"MATLAB 5.0")
    with pytest.raises(GpuevalError, match=r"Human4_IVT.* is not a readable MATLAB file"):
        otb("mat/{}_IVT.mat")


def test_the_known_differences_in_length_are_accepted(tmp_path):
    tiger = [[row + 1, 5, 9, 9] for row in range(354)]
    write_rows(tmp_path / "Tiger1/groundtruth_rect.txt", tiger)
    write_rows(tmp_path / "Board/groundtruth_rect.txt", [*TRUTH, [0] * 4])
    for rows, board in ((tiger, TRUTH), (tiger[5:], [*TRUTH, TRUTH[0]])):
        result = gpueval.score({"tiger1": rows, "board": board}, "otb100", root=tmp_path)
        assert (result.frames, result.metrics["success@0.5/Tiger1"]) == (349 + 7, 1)
        assert (result.metrics["success@0.5/Board"], result.metrics["precision@20/Board"]) == (6 / 7, 1)
    with pytest.raises(GpuevalError, match="350 rows, but Tiger1 has 349 frames"):
        gpueval.score({"tiger1": tiger[4:], "board": TRUTH}, "otb100", root=tmp_path)


@pytest.mark.parametrize(
    ("name", "rows", "images", "first"),
    [("David", 471, 770, 300), ("Tiger1", 354, 354, 6), ("Football1", 74, 81, 1), ("Tiger1", 349, 349, 1)],
)
def test_a_target_gets_its_own_images(tmp_path, name, rows, images, first):
    write_rows(tmp_path / name / "groundtruth_rect.txt", [TRUTH[0]] * rows)
    (tmp_path / name / "img").mkdir()
    for number in range(1, images + 1):
        (tmp_path / name / "img" / f"{number:04}.jpg").touch()
    [video] = read_otb(tmp_path, "otb100", None, None)
    assert [int(path.stem) for path in video.frames()] == list(range(first, first + len(video)))


@pytest.mark.parametrize("listed", ["ball/00000001.png", "ball/color/00000001.png"])
@pytest.mark.parametrize("stored", ["ball", "ball/color"])
def test_vot_images_are_found_with_or_without_the_color_folder(tmp_path, listed, stored):
    (tmp_path / stored).mkdir(parents=True)
    cv2.imwrite(str(tmp_path / stored / "00000001.png"), np.zeros((4, 6, 3), np.uint8))
    data.write_json(tmp_path / "VOT2019.json", {"ball": {"gt_rect": TRUTH[:1], "img_names": [listed]}})
    assert list(read_vot(tmp_path, "vot2019", None, None)[0].frames()) == [tmp_path / stored / "00000001.png"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, r"no results for Jogging-2\. Expected <sequence>\.txt"),
        ("", "has 0 rows, but Jogging-2 has 6 frames"),
        ("1,2,3,4\n" * 5, "has 5 rows, but Jogging-2 has 6 frames"),
        ("x,y,w,h\n" + "1,2,3,4\n" * 6, r"Jogging-2\.txt, line 1: expected x,y,w,h"),
        ("1,2,3,4\n\n1,2,3\n", "line 3"),
        ("1,5\t2,5\t3,5\t4,5\n", "decimal points"),
    ],
)
def test_a_broken_otb_result_is_named(otb, tmp_path, content, message):
    path = tmp_path / "results/Jogging-2.txt"
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(GpuevalError, match=message):
        otb()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"results": "."}, "pass one tracker's"),
        ({"sequences": ["Jogging-3"]}, "Unknown sequences: Jogging-3. Choose from: Human4-2"),
        ({"sequences": "Human4"}, "must be a list"),
        ({"protocol": "tre"}, "holds one pass"),
        ({"protocol": "sre", "convention": "pysot"}, "pysot has no SRE"),
        ({"convention": "got10k"}, "pysot, matlab"),
        ({"split": "val"}, "Choose from: test"),
    ],
)
def test_a_wrong_otb_option_is_explained(otb, options, message):
    with pytest.raises(GpuevalError, match=message):
        otb(**options)


@pytest.mark.parametrize(
    ("file", "rows", "message"),
    [
        ("results/baseline/ball_1/ball_1_001.txt", FOUND, "one-pass"),
        ("results/baseline/ball_1/ball_1_001.txt", RUN[:4], "has 4 rows, but ball_1 has 6 frames"),
        ("results/baseline/ball_1/ball_1_001.txt", [[1], [3]], "line 2: expected a marker"),
        ("results/baseline/ball_1/ball_1_001.txt", [[1], ["1,5 2,5 3,5 4,5"]], "decimal commas"),
        ("results/baseline/ball_1/ball_1_003.txt", RUN, r"lacks ball_1_002\.txt"),
        ("VOT2018/ball_1/groundtruth.txt", [TRUTH[0], ["nan"] * 4], "row 2: the ground truth holds NaN"),
        ("VOT2018/ball_1/sequence", [], "needs the image size of ball_1"),
        ("VOT2018/ball_1/occlusion.tag", [["yes"]], "0 or 1"),
        ("VOT2018/list.txt", [["ball_1"], ["bag"]], r"Cannot read .*bag.groundtruth\.txt"),
    ],
)
def test_a_broken_vot_file_is_named(vot, tmp_path, file, rows, message):
    write_rows(tmp_path / file, rows)
    with pytest.raises(GpuevalError, match=message):
        vot()


def test_one_pass_results_are_recognised_in_any_layout(vot, tmp_path):
    write_rows(tmp_path / "flat/ball_1.txt", FOUND)
    write_rows(tmp_path / "other/unsupervised/ball_1/ball_1_001.txt", RUN)
    for folder in ("flat", "other"):
        with pytest.raises(GpuevalError, match="one-pass"):
            vot(folder)
    write_rows(tmp_path / "results/baseline/ball_1/ball_1_001.txt", [[1], *[[0, 0, 2, 2]] * 5])
    assert "one-pass" in vot().warnings[-1]


def test_vot_reads_every_repetition_and_no_other_file(vot, tmp_path):
    folder = tmp_path / "results/baseline/ball_1"
    write_rows(folder / "ball_1_002.txt", [[1], *FOUND[1:]], " ")
    for other in ("ball_1_time.txt", "ball_1_001_confidence.value"):
        write_rows(folder / other, [[0.5]])
    write_rows(tmp_path / "VOT2018/ball_1/occlusion.label", [[1], [1]])
    result = vot("results/baseline")
    assert (result.metrics["failures"], result.details["repetitions"]) == (0.5, 2)
    assert result.metrics["robustness"] == pytest.approx(100 * 0.5 / 6) and result.metrics["eao/occlusion"] > 0
    with pytest.raises(GpuevalError, match="two rising run lengths"):
        vot(eao_interval=(9, 2))


def test_the_pysot_stand_in_ranks_trackers_and_reads_the_truth_once(otb, tmp_path, capsys, monkeypatch):
    for tracker, rows in (("siam_a", FOUND), ("siam_b", TRUTH), ("siam_broken", TRUTH[:2]), ("other", TRUTH)):
        for name in ("Jogging-1", "Jogging-2", "Human4-2"):
            write_rows(tmp_path / "all/OTB100" / tracker / f"{name}.txt", rows)
    expected, reads = f"{otb().metrics['success_auc']:.3f}", []
    monkeypatch.setattr(
        "gpueval.datasets.tracking.split.read_otb", lambda *given: reads.append(given) or read_otb(*given)
    )
    flags = ["--tracker_path", str(tmp_path / "all"), "--dataset", "OTB100", "--root", str(tmp_path)]
    assert pysot_eval.main([*flags, "--tracker_prefix", "siam", "--show_video_level"]) == 2
    out, err = capsys.readouterr()
    ranked = [line.split()[:2] for line in out.splitlines() if line.startswith(("siam", "other"))][:2]
    assert ranked == [["siam_b", "0.952"], ["siam_a", expected]] and "other" not in out.split("Warning")[0]
    assert out.count("Jogging-2") == 2 and "siam_broken is left out" in err and len(reads) == 1


def test_the_pysot_stand_in_runs_as_a_module(cases):
    folder = cases("tracking") / "vot2018-siamrpnpp"
    done = python("-m", "gpueval.compat.pysot_eval", "-p", folder / "results", "-d", "VOT2018", "--root", folder)
    assert done.stdout.split()[-5:] == ["SiamRPNpp", "0.601", "0.234", "50.000", "0.415"] and not done.stderr
