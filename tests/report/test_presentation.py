import io
import json
import os
import shutil
import subprocess
from xml.etree import ElementTree

import matplotlib
import pytest

import gpueval
from tests.report.scenes import perfect_detections, score
from tests.report.test_comparison import HOSTILE
from tests.tasks.detection.voc import data


def texts(figure):
    svg = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg, format="svg")
    return [element.text for element in ElementTree.fromstring(svg.getvalue()).iterfind(".//{*}text")]


@pytest.mark.filterwarnings("ignore:Glyph")
def test_several_results_share_a_plot_with_a_ranked_legend_and_plain_names(tmp_path):
    weak, strong = (score(tmp_path, rows, names=HOSTILE) for rows in (perfect_detections()[:18], perfect_detections()))
    figure = weak.plot(strong, names=["_weak", "$strong$"])["PR curves"]
    assert len(figure.axes) == 3 and [line.get_xdata()[-1] for line in figure.axes[0].lines] == [1, 0.5]
    assert figure._repr_svg_().count("recall") == 3  # as a notebook shows it
    shown = texts(figure)
    assert set(HOSTILE) <= set(shown) and shown.index("$strong$ [1.000]") < shown.index("_weak [0.545]")
    assert set(HOSTILE) <= set(texts(weak.diagnose().plot()["Confusion matrix"]))


def test_legends_lie_off_the_curves_and_within_the_figure(tmp_path):
    result = score(tmp_path, perfect_detections())
    figure = result.plot(*[result] * 5)["PR curves"]
    figure.draw_without_rendering()
    for legend in (axes.get_legend().get_window_extent() for axes in figure.axes):
        assert legend.y0 >= 0 and not any(legend.overlaps(axes.get_window_extent()) for axes in figure.axes)


def test_the_report_sorts_classes_by_ap(tmp_path):
    score(tmp_path, [row for row in perfect_detections() if row[0] < 4 * (row[1] + 1)], save=tmp_path / "out")
    first, *_, last = json.loads((tmp_path / "out/report.json").read_text())["sections"]
    assert [row["class"] for row in last["sheets"]["class"]] == data.NAMES[::-1]
    assert [chart["title"] for chart in first["plots"][0]["charts"]] == data.NAMES[::-1]
    page = (tmp_path / "out/report.html").read_text()
    assert page.index("traffic light</th>") < page.index("cat</th>") < page.index("mAP</th>")


def test_to_pandas(tmp_path):
    result = score(tmp_path, perfect_detections()[:18])
    assert result.to_pandas().loc["dog"].to_dict() == {"AP": result.metrics["AP/dog"], "objects": 12, "detections": 6}
    with pytest.raises(gpueval.GpuevalError, match="Choose from: class"):
        result.to_pandas("sequence")


def test_the_json_report_holds_the_same_facts_and_needs_no_data_set(tmp_path):
    result = score(tmp_path / "data", perfect_detections()[:18], save=tmp_path / "out")
    expected = result.diagnose()
    shutil.rmtree(tmp_path / "data")
    gpueval.load_result(tmp_path / "out").save(tmp_path / "again")
    report = json.loads((tmp_path / "again" / "report.json").read_text(encoding="utf-8"))
    assert [finding for section in report["sections"] for finding in section["findings"]] == expected.findings
    assert (
        report["metrics"] == result.metrics and report["sections"][1]["sheets"]["errors"] == expected.tables["errors"]
    )


def test_the_report_in_a_browser(tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if browser is None:
        pytest.skip("needs Chromium")
    score(tmp_path, perfect_detections()[:18], names=HOSTILE, name=HOSTILE[0], save=tmp_path / "out")
    probe = """const page = frames[0].document; document.body.textContent = JSON.stringify({
        title: page.title, text: page.body.innerText, scripts: page.scripts.length,
        charts: page.querySelectorAll('.charts svg').length, width: page.documentElement.scrollWidth,
        lead: page.querySelector('.lead').innerText, bottom: page.querySelector('.lead').getBoundingClientRect().bottom,
        frames: page.querySelectorAll('figure image').length,
        fetched: frames[0].performance.getEntriesByType('resource').length})"""
    (tmp_path / "probe.html").write_text(
        f'<body onload="{probe}"><iframe src="out/report.html" width=360 height=640></iframe>'
    )
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
    flags += ["--disable-component-update", "--disable-sync", "--allow-file-access-from-files"]
    flags += [
        f"--user-data-dir={tmp_path / 'profile'}",
        *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
    ]
    command = [browser, *flags, "--dump-dom", (tmp_path / "probe.html").as_uri()]
    dumped = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=300, check=True).stdout
    seen = json.loads(ElementTree.fromstring(dumped).findtext("body"))
    assert seen["title"].startswith(HOSTILE[0]) and all(name in seen["text"] for name in HOSTILE)
    assert (seen["scripts"], seen["fetched"], seen["frames"], seen["charts"]) == (0, 0, 6, 5)
    assert seen["width"] <= 360 and seen["bottom"] <= 640  # on a phone's first screen
    assert "Not comparable" in seen["lead"] and "costliest" in seen["lead"] and "bottleneck" not in seen["lead"]
