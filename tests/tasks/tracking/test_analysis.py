"""Plots, diagnosis and the bootstrap."""

import shutil

import cv2
import numpy as np
import pytest
import torch

import gpueval
from gpueval import GpuevalError
from tests.tasks.tracking import data
from tests.tasks.tracking.test_protocols import otb_root, otb_scene, vot_scene

BOX, FAR = [20, 20, 40, 20], [200, 200, 40, 20]


def score_otb(folder, runs, attributes=None, **options):
    videos = {
        name: {"gt_rect": [BOX] * len(rows), "attr": (attributes or {}).get(name, [])} for name, rows in runs.items()
    }
    return gpueval.score(runs, "otb100", root=data.write_json(folder / "OTB100.json", videos), **options)


def score_vot(folder, runs, videos=None, **options):
    videos = {
        name: {"gt_rect": [BOX] * len(rows), "width": 300, "height": 300} | (videos or {}).get(name, {})
        for name, rows in runs.items()
    }
    root = data.write_json(folder / "VOT2018.json", videos)
    return gpueval.score(runs, "vot2018", root=root, eao_interval=(2, 30), **options)


def test_losses_are_listed_with_their_recovery(tmp_path):
    touching, half = [55, 20, 40, 20], [20, 20, 20, 20]
    runs = {
        "hidden": [BOX] * 4 + [FAR, touching, FAR, half] + [BOX] * 2 + [FAR] * 8 + [BOX, FAR],
        "lost at once": [FAR] + [BOX] * 9,
        "plain": [BOX] * 60 + [touching],
    }
    diagnosis = score_otb(tmp_path, runs, {"hidden": ["Occlusion"], "plain": ["Deformation"]}).diagnose()
    assert [tuple(row.values()) for row in diagnosis.tables["losses"]] == [
        ("hidden", 5, 3, 8, 0.5, "Occlusion"),
        ("hidden", 11, 8, 19, 1, "Occlusion"),
        ("hidden", 20, 1, "never", "", "Occlusion"),
        ("lost at once", 1, 1, 2, 1, ""),
    ]
    totals = {row["measure"]: row["value"] for row in diagnosis.tables["recovery"]}
    assert totals["share recovered within 5 frames"] == 0.5
    assert totals["segment overlap"] == pytest.approx((76 + 0.5 + 5 / 75) / 78)
    assert "gather under Occlusion: 3 of them" in diagnosis.findings[0]
    assert diagnosis.findings[-2].startswith("The worst sequences are hidden")


@pytest.mark.parametrize(
    ("video", "cause"),
    [
        ({"occlusion": [0] * 14 + [1] * 3, "camera_motion": [1] * 40}, "occlusion"),
        ({"gt_rect": [BOX] * 15 + [FAR] * 25}, "sudden move"),
        ({"gt_rect": [BOX] * 15 + [[10, 15, 60, 30]] * 25}, "sudden change of size"),
        ({"gt_rect": [[1, 20, 40, 20]] * 15 + [[-2, 20, 40, 20]] + [[1, 20, 40, 20]] * 24}, "leaving the view"),
    ],
)
def test_a_failure_is_put_down_to_what_happened(tmp_path, video, cause):
    run = [[1], *[BOX] * 14, [2], *[[0]] * 4, [1], *[BOX] * 19]
    diagnosis = score_vot(tmp_path, {"fine": [[1], *[BOX] * 20], "bad": run}, {"bad": video}).diagnose()
    [failure] = diagnosis.tables["failures"]
    assert (failure["sequence"], failure["frame"]) == ("bad", 16) and cause in failure["in force"]
    assert f"gather under {cause}: 1 of them" in diagnosis.findings[0]


@pytest.mark.parametrize(("score", "start"), [(score_otb, BOX), (score_vot, [1])])
def test_shifted_and_widened_boxes_are_named(tmp_path, score, start):
    diagnosis = score(tmp_path, {"a": [start, *[[20, 23, 48, 20]] * 20]}).diagnose()
    findings = " ".join(diagnosis.findings)
    assert "shifted down by 15% and right by 10%" in findings and "too wide by 20%" in findings


@pytest.mark.parametrize(
    ("score", "rows"),
    [
        *((score_otb, rows) for rows in ([BOX], [BOX] * 3, [[np.nan] * 4] * 3, [FAR] * 3, [[0, 0, np.inf, 1e300]] * 3)),
        *((score_vot, rows) for rows in ([[1]], [[1], BOX], [[1], [2], [0]], [[1], [np.nan] * 4], [[1], [0] * 8])),
    ],
)
def test_degenerate_results_are_diagnosed_and_compared(tmp_path, score, rows):
    result = score(tmp_path, {"a": rows}, save=tmp_path / "out")
    assert "a, frame " in (tmp_path / "out" / "report.html").read_text()
    assert len(gpueval.compare(result, result, replicates=3).tables["ranking"]) == 2


@pytest.mark.parametrize("case", ["pysot", "matlab", (0, 0.1), (1, 0.1), (2, 0.05), (5, 0)])
def test_a_replicate_equals_rescoring_the_drawn_sequences(tmp_path, device, case):
    def score(copies):
        def drawn(by_name):
            return {f"{n}{copy}": by_name[n] for n, count in zip(by_name, copies, strict=True) for copy in range(count)}

        if isinstance(case, str):
            truths, runs = otb_scene(0, 1)
            truths["lost"] = [[0, 5, 5, 5]] * 21  # an all-zero curve under either convention
            return gpueval.score(drawn(runs), "otb100", root=otb_root(tmp_path, drawn(truths)), convention=case)
        videos, runs = vot_scene(*case)
        root = data.write_json(tmp_path / "VOT2018.json", drawn(videos))
        return gpueval.score(drawn(runs), "vot2018", root=root, eao_interval=(4, 27))

    draws = [[1, 1, 1], [2, 0, 1], [0, 3, 0], [0, 1, 2], [0, 0, 3]]
    replicates = score(draws[0])._analysis(torch.device(device)).resample(torch.tensor(draws, device=device))
    expected = [next(iter(score(copies).metrics.values())) for copies in draws]
    np.testing.assert_allclose(replicates.cpu(), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("benchmark", ["otb100", "vot2018"])
def test_a_saved_result_explains_itself_without_the_data_set(films, tmp_path, benchmark):
    root, options = (
        shutil.copytree(films, tmp_path / "data"),
        {"eao_interval": (3, 30)} if benchmark == "vot2018" else {},
    )
    result = gpueval.evaluate(data.Static(), benchmark, root=root, save=tmp_path / "out", progress=False, **options)
    assert (tmp_path / "out" / "report.html").read_text().count("data:image/jpeg") == len(data.LENGTHS)
    shutil.rmtree(root)
    loaded = gpueval.load_result(tmp_path / "out")
    assert repr(loaded.diagnose()) == repr(result.diagnose())
    assert list(loaded.to_pandas().index) == sorted(data.LENGTHS)
    assert list(gpueval.compare(result, loaded).tables["ranking"][1].values())[2:] == [0, 0, 0]


def test_results_of_different_protocols_are_not_compared(tmp_path):
    runs = {"a": [BOX] * 3}
    with pytest.raises(GpuevalError, match="convention"):
        gpueval.compare(score_otb(tmp_path, runs), score_otb(tmp_path, runs, convention="matlab"))


def test_plots_overlay_results_with_ranked_legends(tmp_path):
    bad, good = (score_otb(tmp_path, {"a": [BOX, box]}, {"a": ["Occlusion"]}) for box in (FAR, BOX))
    figures = bad.plot(good, names=["bad", "good"])
    assert list(figures) == ["Success plot", "Precision plot", "Success by attribute", "Precision by attribute"]
    legend = figures["Precision plot"].axes[0].get_legend()
    assert [text.get_text() for text in legend.texts] == ["good [1.000]", "bad [0.500]"]
    result = score_vot(tmp_path, {"a": [[1], *[BOX] * 48, [2]]})
    point = result.plot()["Accuracy and robustness"].axes[0].lines[0].get_xydata()
    np.testing.assert_allclose(point, [[np.exp(-2), 1]])


@pytest.mark.parametrize(("score", "start"), [(score_otb, BOX), (score_vot, [1])])
def test_a_name_stays_text_and_steers_no_file(tmp_path, score, start):
    score(tmp_path, {"<script>": [start, FAR]}, save=tmp_path / "out")
    page = (tmp_path / "out" / "report.html").read_text()
    assert "&lt;script&gt;" in page and "<script>" not in page
    with pytest.raises(GpuevalError, match="no result file can be named after"):
        score(tmp_path, {"../x": [start, FAR]})


@pytest.mark.parametrize("edge", [[0, 30], [35, 0], [70, 30], [35, 60], None])
def test_otb_sees_a_target_leave_at_each_edge(tmp_path, edge):
    boxes = [[35, 30, 30, 20]] * 5 + [[*(edge or [36, 31]), 30, 20]] * 2
    data.write_rows(tmp_path / "clip/groundtruth_rect.txt", boxes)
    (tmp_path / "clip/img").mkdir()
    for number in range(1, 8):
        cv2.imwrite(str(tmp_path / f"clip/img/{number:04}.png"), np.zeros((80, 100, 3), np.uint8))
    result = gpueval.score({"clip": [*boxes[:6], FAR]}, "otb100", root=tmp_path)
    assert result.diagnose().tables["losses"][0]["in force"] == "leaving the view" * bool(edge)
    shutil.rmtree(tmp_path / "clip/img")
    near = bool(edge) and 0 in edge
    assert result.diagnose().tables["losses"][0]["in force"] == "leaving the view at the left or top" * near
