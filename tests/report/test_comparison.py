import csv
import io
import math

import pytest
import torch

import gpueval
from gpueval import GpuevalError
from gpueval.cli.commands import main
from gpueval.tasks.detection.protocols.voc import CONVENTIONS
from tests.report.scenes import perfect_detections, score, spaced_objects
from tests.tasks.detection.voc import data, reference

HOSTILE = ["<script>alert(1)</script>", "=SUM(A1)", "$x_1$ 行人"]


@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize("benchmark", ["voc07", "voc12"])
def test_a_replicate_equals_rescoring_the_resampled_set(tmp_path, device, benchmark, convention):
    copies = torch.randint(0, 4, (12, 6), generator=torch.Generator().manual_seed(0))
    for seed in range(4):
        objects, detections = data.random_scene(seed)
        detections.sort(key=lambda row: row[0])  # as the drawn set is, with many equal scores
        results = data.write_results(tmp_path / "results", detections)
        root = data.write_data_set(tmp_path, objects, 6)
        result = gpueval.score(results, benchmark, root=root, categories=data.NAMES, convention=convention)
        got = result._analysis(torch.device(device)).resample(copies.to(device))
        for value, counts in zip(got.tolist(), copies.tolist(), strict=True):
            aps = []
            for label in range(3):
                drawn = (
                    [
                        ((frame, copy), *rest)
                        for frame, count in enumerate(counts)
                        for copy in range(count)
                        for home, of, *rest in rows
                        if (home, of) == (frame, label)
                    ]
                    for rows in (detections, objects)
                )
                curve = reference.class_curve(*drawn, convention)
                aps.append(reference.average_precision(*curve, benchmark == "voc07", convention))
            assert value == pytest.approx(sum(aps) / 3, abs=1e-13, nan_ok=True)


def test_a_model_against_itself_differs_by_zero(tmp_path):
    result = score(tmp_path, perfect_detections()[::2])
    comparison = gpueval.compare(result, result.save(tmp_path / "saved"))
    assert list(comparison.tables["ranking"][1].values())[2:] == [0, 0, 0]
    assert "cannot be told apart" in comparison.findings[0]


def test_a_clear_gap_is_told_from_a_lucky_one(tmp_path):
    rows = perfect_detections()
    results = [score(tmp_path, kept, benchmark="voc12") for kept in (rows[:12], rows, rows[1:])]
    comparison = gpueval.compare(*results, names=["weak", "best", "close"])
    _, close, weak = comparison.tables["ranking"]
    assert (close["result"], close["95 % high"]) == ("close", 0)
    assert weak["95 % low"] < weak["difference"] < weak["95 % high"] < 0
    assert (
        "best and close cannot be told apart" in comparison.findings[0] and "better than weak" in comparison.findings[1]
    )
    assert comparison.tables["class"][0] == pytest.approx(
        {"class": "cat", "best AP": 1, "close difference": -1 / 12, "weak difference": -2 / 3}
    )
    again, reseeded = (gpueval.compare(*results, replicates=20, seed=seed).tables for seed in (1, 2))
    assert gpueval.compare(*results, replicates=20, seed=1).tables == again != reseeded


def test_other_ground_truth_or_settings_are_refused(tmp_path):
    usual = score(tmp_path, perfect_detections())
    others = {
        "different settings: iou_threshold": score(tmp_path, perfect_detections(), iou_threshold=0.7),
        "on voc12": score(tmp_path, perfect_detections(), benchmark="voc12"),
        "different ground truth": score(tmp_path, perfect_detections(), spaced_objects()[1:]),
    }
    for message, other in others.items():
        with pytest.raises(GpuevalError, match=message):
            gpueval.compare(usual, other)


def test_evidence_of_another_run_is_never_used(tmp_path):
    for name, rows in (("a", perfect_detections()), ("b", [])):
        score(tmp_path, rows).save(tmp_path / name)
    (tmp_path / "b" / "evidence.npz").replace(tmp_path / "a" / "evidence.npz")
    loaded = gpueval.load_result(tmp_path / "a")
    assert math.isclose(loaded.metrics["mAP"], 1)
    with pytest.raises(GpuevalError, match=r"evidence\.npz"):
        loaded.diagnose()


def test_names_stay_text_in_every_export(tmp_path):
    result = score(tmp_path, perfect_detections(), names=HOSTILE)
    comparison = gpueval.compare(result, result, names=["../a|b", "@cmd"], replicates=2)
    assert [row[0] for row in csv.reader(io.StringIO(comparison.to_csv("class")))][1:] == [
        HOSTILE[0],
        "'=SUM(A1)",
        HOSTILE[2],
    ]
    assert "'@cmd" in comparison.to_csv() and r"| ../a\|b |" in comparison.to_markdown()
    assert r"\$x\_1\$ 行人 & 1.0000" in comparison.to_latex("class") and "<" not in comparison.to_latex("class")
    assert r"\<script\>" in comparison.to_markdown("class") and "<script>" not in comparison._repr_html_()


def test_the_command(tmp_path, capsys):
    for name, rows in (("old", perfect_detections()[:9]), ("new", perfect_detections())):
        score(tmp_path, rows, save=tmp_path / name)
    assert (
        main(["compare", str(tmp_path / "old"), str(tmp_path / "new/result.json"), f"--save={tmp_path / 'tables'}"])
        == 0
    )
    assert "new is better than old" in capsys.readouterr().out
    assert {path.name for path in (tmp_path / "tables").iterdir()} == {
        f"{table}.{suffix}"
        for table in ("ranking", "class", "regressions", "objects")
        for suffix in ("md", "csv", "tex")
    } | {"comparison.html"}


def test_the_interval_is_as_wide_as_the_binomial_says(tmp_path):
    """The worse model misses half of 200 single objects, so its AP is a share, whose spread is known."""
    objects = [(frame, 0, False, [1, 1, 9, 9]) for frame in range(200)]
    root = data.write_data_set(tmp_path, objects, 200)
    found = [[(frame, 0, 0.5, box) for frame, _, _, box in objects[::step]] for step in (1, 2)]
    results = [gpueval.score(data.as_dicts(own, 200), "voc12", root=root, categories=["cat"]) for own in found]
    row = gpueval.compare(*results, replicates=4000).tables["ranking"][1]
    reach = 1.96 * (0.25 / 200) ** 0.5  # 0.069; a 90 % interval would reach 0.058
    assert (row["95 % low"], row["95 % high"]) == pytest.approx((-0.5 - reach, -0.5 + reach), abs=0.005)


def test_the_interval_holds_the_gap_when_all_scores_tie(tmp_path):
    """Each frame has a hit and then a false positive. With a copy's hits side by side, precision would start at 1."""
    objects = [(frame, 0, False, [1, 1, 9, 9]) for frame in range(40)]
    root = data.write_data_set(tmp_path, objects, 40)
    hits = [(frame, 0, 0.5, box) for frame, _, _, box in objects]
    tied = [row for hit in hits for row in (hit, (*hit[:3], [20, 20, 29, 29]))]
    results = [gpueval.score(data.as_dicts(own, 40), "voc12", root=root, categories=["cat"]) for own in (hits, tied)]
    row = gpueval.compare(*results, replicates=200).tables["ranking"][1]
    assert row["95 % low"] == pytest.approx(row["difference"]) == row["95 % high"]  # every draw is the same data set


def test_regressions_list_what_the_first_result_found(tmp_path):
    rows = perfect_detections()
    old = score(tmp_path, rows[1:], name="old")
    new = score(tmp_path, [row for row in rows if row[0] != 7] + [(4, 0, 0.95, [300, 400, 350, 450])], name="new")
    comparison = gpueval.compare(old, new, replicates=2)
    assert [list(row.values()) for row in comparison.tables["regressions"]] == [
        ["000007", "new", 3, 0, 0],
        ["000004", "new", 0, 0, 1],
        ["000000", "new", 0, 1, 0],
    ]
    changed = [(row["frame"], row["class"], row["change"]) for row in comparison.tables["objects"]]
    assert changed == [*(("000007", name, "lost") for name in data.NAMES), ("000000", "cat", "gained")]
    assert "new loses 3 objects and gains 1, with 1 false positive against 0" in comparison.findings[1]
    page = comparison._repr_html_()
    assert (
        page.index("old: 000007: 0 false, 0 not")
        < page.index("new: 000007: 0 false, 3 not")
        < page.index("new: 000004")
    )
