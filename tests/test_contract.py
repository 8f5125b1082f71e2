"""What every benchmark promises. A new one is held to this by being registered."""

import functools
import json
import math
import os
import random
import re
import shutil
from functools import partial
from unittest import mock

import cv2
import numpy as np
import pytest
import torch

import gpueval
from gpueval import GpuevalError
from gpueval.catalog import known_benchmarks
from tests.processes import torchrun
from tests.scenes import make_scene


@pytest.fixture(scope="module", params=[benchmark.name for benchmark in known_benchmarks()])
def scene(request, tmp_path_factory):
    scene = make_scene(request.param, tmp_path_factory.mktemp("data"))
    scene.saved = tmp_path_factory.mktemp("saved")
    scene.result = scene.evaluate(batch_size=5, save=scene.saved)
    assert headline(scene.result) > 0
    return scene


def headline(result):
    return next(iter(result.metrics.values()))


def assert_same(first, second):
    np.testing.assert_equal(first.metrics, second.metrics)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_shuffled_predictions_pair_by_their_ids(scene):
    pairs = random.Random(1).sample(list(scene.outputs.items()), len(scene.outputs))
    assert [name for name, _ in pairs] != list(scene.outputs)
    assert_same(scene.score(dict(pairs)), scene.result)
    if isinstance(pairs[0][1], dict):
        assert_same(scene.score([one | {"image_id": name} for name, one in pairs]), scene.result)


def test_a_missing_frame_is_named(scene):
    gone = list(scene.outputs)[1]
    try:
        said = " ".join(scene.score({name: one for name, one in scene.outputs.items() if name != gone}).warnings)
    except GpuevalError as error:
        said = str(error)
    assert f"No predictions for {gone}" in said


def test_empty_predictions_score_next_to_nothing_with_a_warning(scene):
    result = scene.score(scene.nothing)
    assert not headline(result) > 0.1  # a tracker is given its first box
    assert any(words in " ".join(result.warnings) for words in ("at all", "are NaN"))


def test_a_limit_means_the_same_at_both_doors(scene):
    short = scene.evaluate(limit=3)
    assert short.frames < scene.result.frames and not short.comparable and "subset" in " ".join(short.warnings)
    assert_same(scene.score(scene.outputs, limit=3), short)
    assert_same(scene.score(scene.saved, limit=3), short)


def test_saving_replaces_only_what_gpueval_wrote(scene, tmp_path):
    ours = shutil.copytree(scene.saved, tmp_path / "ours")
    assert_same(scene.evaluate(save=ours), scene.result)
    theirs = shutil.copytree(ours, tmp_path / "theirs", ignore=shutil.ignore_patterns(".*", "result.json"))
    edited = next(
        path for path in sorted(contents(ours)) if path.stem not in ("result", "report", "evidence") and path.suffix
    )
    edited.write_text("my own notes")
    for folder, cause in ((theirs, "which gpueval did not write"), (ours, "changed after gpueval wrote it")):
        before = contents(folder)
        with pytest.raises(GpuevalError, match=cause):
            scene.evaluate(save=folder)
        assert contents(folder) == before


def test_a_folder_of_the_first_release_can_be_saved_over(scene, tmp_path):
    """That release kept no record of its files."""
    old = shutil.copytree(scene.saved, tmp_path / "old", ignore=shutil.ignore_patterns(".gpueval-files"))
    (old / "result.json").write_text((old / "result.json").read_text().replace(gpueval.__version__, "0.1.0"))
    assert_same(scene.evaluate(save=old), scene.result)


def test_saved_files_score_and_load_the_same(scene):
    assert_same(scene.score(scene.saved), scene.result)
    loaded = gpueval.load_result(scene.saved)
    assert_same(loaded, scene.result)
    assert loaded.details == scene.result.details and repr(loaded) == repr(scene.result)
    assert loaded.details["adapter"] and loaded.details["tf32"].keys() == {"matmul", "cudnn"}


def test_the_batch_size_changes_nothing(scene, device):
    assert_same(scene.evaluate(batch_size=1, device=device), scene.result)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    torchrun(2, "-m", "tests.contract_job", folder)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


def test_two_ranks_change_nothing(scene, ranks):
    np.testing.assert_equal([own[scene.name] for own in ranks], [scene.result.metrics] * 2)


def test_report_and_comparison(scene):
    assert f"{headline(scene.result):.4f}" in (scene.saved / "report.html").read_text()
    assert isinstance(diagnosis := scene.result.diagnose(), gpueval.Diagnosis) and diagnosis.findings
    worse = scene.score(scene.nothing, name="worse")
    comparison = gpueval.compare(worse, scene.saved, replicates=20)
    assert isinstance(comparison, gpueval.Comparison) and comparison.tables["ranking"][1]["result"] == "worse"
    assert any(row["gained"] and not row["lost"] for row in comparison.tables["regressions"])
    assert "<figure" in gpueval.compare(scene.saved, worse, replicates=2)._repr_html_()
    assert math.isnan(headline(worse)) or comparison.tables["ranking"][1]["95 % high"] < 0


def _ap_from_rows(found, wanted, levels):
    hits = (found.sort_values("score", ascending=False, kind="stable").outcome == "tp").to_numpy()
    recall, precision = hits.cumsum() / wanted, hits.cumsum() / np.arange(1, len(hits) + 1)
    levels = recall[hits] if levels is None else levels
    return sum(precision[recall >= level].max(initial=0) for level in levels)


def _check_detector_rows(result):
    found, objects, frames = map(result.to_pandas, ("detection", "object", "frame"))
    totals = {outcome: (found.outcome == outcome).sum() for outcome in ("tp", "fp")}
    totals["fn"] = (objects.outcome == "fn").sum()
    assert totals == frames[list(totals)].sum().to_dict() == result.at(-math.inf).loc["all", list(totals)].to_dict()
    assert totals["tp"] == (objects.outcome == "tp").sum() > 0 and len(frames) == result.frames
    assert (found.error.notna() == (found.outcome == "fp")).all()
    assert (objects.error.notna() == (objects.outcome == "fn")).all()
    key = "joint" if "joint" in found else "class"
    for name, own in objects[objects.outcome != "ignored"].groupby(key):
        rows, counts = found[(found[key] == name) & (found.outcome != "ignored")], result.at(-math.inf).loc[name]
        if key == "joint":
            expected = [result.metrics[f"pose_{rate}/{name}"] for rate in ("precision", "recall")]
            assert [(rows.outcome == "tp").mean(), (own.outcome == "tp").mean()] == pytest.approx(expected)
        elif result.benchmark == "kitti":
            curve = next(c for n, c in result.curves.items() if re.match(f"PR/{name}/3d.*moderate", n))
            used = curve["score"][~np.isnan(curve["score"])]
            precision = [(rows.outcome[rows.score >= score] == "tp").mean() for score in used]
            assert np.maximum.accumulate(precision[::-1])[::-1] == pytest.approx(curve["precision"][: len(used)])
        elif f"AP50/{name}" in result.metrics:
            assert _ap_from_rows(rows, len(own), np.arange(101) * 0.01) / 101 == pytest.approx(
                result.metrics[f"AP50/{name}"]
            )
        else:
            curve = result.curves[f"PR/{name}"]
            assert [counts.recall, len(found[found[key] == name])] == [curve["recall"][-1], len(curve["recall"])]
            assert counts.precision == pytest.approx(curve["precision"][-1])


def _check_tracker_rows(result):
    rows = result.to_pandas("frame")
    assert len(rows.groupby(["sequence", "frame"])) <= result.frames <= len(rows)
    for name, own in rows.groupby("sequence"):
        if "ao" in result.metrics:
            metric, value = "ao", own.iou.mean()
        elif "f_score" in result.metrics:
            metric, value = "recall", own.iou[own.reported].sum() / (~own.absent).sum()
        elif "failed" in own:
            metric, value = "robustness", 1 - own.failed.mean()
        elif "state" in own:
            assert (own.state == "failure").sum() == result.metrics[f"failures/{name}"]
            metric, value = "accuracy", own.iou[10:].mean()
        else:
            curve = result.curves[f"success/{name}"]
            assert [(own.iou > level).mean() for level in curve["overlap"][7::4]] == pytest.approx(
                curve["success"][7::4]
            )
            continue
        assert value == pytest.approx(result.metrics[f"{metric}/{name}"], abs=1e-6)  # rows have float32


def is_tracker(scene):
    return hasattr(scene.model, "track")


def test_the_rows_add_up_to_the_metrics(scene):
    loaded = gpueval.load_result(scene.saved)
    (_check_tracker_rows if is_tracker(scene) else _check_detector_rows)(loaded)
    assert loaded.to_pandas("frame").equals(scene.result.to_pandas("frame"))


def test_a_subset_equals_scoring_it_afresh(scene, tmp_path):
    loaded = gpueval.load_result(scene.saved)
    if "sequence" in (frames := loaded.to_pandas("frame")):
        ids = list(frames.sequence.unique())[1::2]
        fresh = scene.evaluate(sequences=ids)
    else:
        ids, fresh = frames.frame[:4], scene.evaluate(limit=4)
    part = loaded.subset(ids[::-1])
    np.testing.assert_equal(part.curves, fresh.curves)
    assert_same(part, fresh)
    assert list(part.metrics) == list(fresh.metrics) and (part.frames, part.comparable) == (fresh.frames, False)
    assert part.to_pandas("frame").equals(fresh.to_pandas("frame")) and "subset" in part.warnings[0]
    assert_same(gpueval.load_result(part.save(tmp_path / "part")).subset(ids[:1]), loaded.subset(ids[:1]))
    assert gpueval.compare(part, scene.result.subset(ids), replicates=2).tables["regressions"] == []
    with pytest.raises(GpuevalError, match="a subset chosen by"):
        part.save(shutil.copytree(scene.saved, tmp_path / "full"))


def test_a_frame_is_drawn_and_a_sequence_filmed(scene, tmp_path):
    frames = scene.result.to_pandas("frame")
    first = frames.iloc[0]
    image = scene.result.show((first.sequence, 2) if is_tracker(scene) else first.frame, tmp_path / "frame.png")
    assert len(image.getcolors(1 << 24)) > 2 and cv2.imread(str(tmp_path / "frame.png")).shape[1::-1] == image.size
    if "sequence" in frames:
        video = cv2.VideoCapture(str(scene.result.show(first.sequence, tmp_path / "video.mp4")))
        assert video.get(cv2.CAP_PROP_FRAME_COUNT) >= frames.frame[frames.sequence == first.sequence].nunique()


def test_a_papers_row_holds_the_headline(scene):
    heading, _, row = scene.result.to_markdown().splitlines()
    numbers = [float(cell) for cell in row.split("|")[2:-1] if cell != " - "]
    assert heading.count("|") == row.count("|") and r"\begin{tabular}" in scene.result.to_latex()
    value = headline(scene.result)
    assert any(abs(own - value) <= 0.0005 or abs(own - 100 * value) <= 0.05 for own in numbers)


def test_the_default_device_is_the_models_alone(scene, tmp_path, monkeypatch):
    """ssd.pytorch makes it CUDA. A tensor of gpueval's on "meta" would fail in the same way."""
    seen, method = [], next(name for name in ("track", "forward", "__call__") if hasattr(scene.model, name))
    real = getattr(type(scene.model), method)

    @functools.wraps(real)
    def spy(*arguments):
        seen.append(torch.empty(0).device.type)
        with torch.device("cpu"):
            return real(*arguments)

    monkeypatch.setattr(type(scene.model), method, spy)
    with torch.device("meta"):
        result = scene.evaluate(num_workers=1, save=tmp_path)
        again = scene.score(tmp_path)
        assert gpueval.compare(again, tmp_path, replicates=2).findings and result.diagnose().findings
        assert len(result.to_pandas("frame")) and result.to_latex()
    assert_same(result, scene.result)
    assert set(seen) == {"meta"}


def test_resuming_knows_the_model_by_its_output(scene, tmp_path, monkeypatch):
    """The two models differ in nothing that can be seen from outside, and the first has changed since it ran."""
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("gpueval.api._write", mock.Mock(side_effect=KeyboardInterrupt))
        scene.evaluate(save=tmp_path)
    monkeypatch.setattr(scene.model, "cached_grid", torch.ones(3), raising=False)
    with (
        scene.changing(lambda values: values * 0.5),
        pytest.raises(GpuevalError, match=r"Cannot resume.* another model"),
    ):
        scene.evaluate(save=tmp_path, resume=True)
    with pytest.raises(GpuevalError, match="unfinished work of a longer run"):
        scene.evaluate(save=tmp_path, limit=2)
    assert_same(scene.evaluate(save=tmp_path, resume=True, batch_size=3), scene.result)


def test_ranks_with_other_models_or_frames_are_refused(scene, ranks):
    for own in ranks:
        assert "different models" in own[f"{scene.name}, other model"]
        assert "differs from rank 0 in its list of frames" in own[f"{scene.name}, other frames"]


def test_rank_0_alone_may_name_the_folder(scene, ranks):
    for own in ranks:
        np.testing.assert_equal(own[f"{scene.name}, saved by rank 0"], scene.result.metrics)


def test_a_subset_does_not_replace_a_full_run(scene, tmp_path):
    full = shutil.copytree(scene.saved, tmp_path / "full")
    before, short = contents(full), scene.evaluate(limit=2, save=tmp_path / "short")
    for save in (partial(scene.evaluate, limit=2), partial(scene.score, scene.outputs, limit=2)):
        with pytest.raises(GpuevalError, match="a subset chosen by limit"):
            save(save=full)
    with pytest.raises(GpuevalError, match="a subset chosen by limit"):
        short.save(full)
    assert contents(full) == before
    assert_same(scene.evaluate(limit=2, save=tmp_path / "short"), short)
    assert_same(scene.evaluate(save=tmp_path / "short"), scene.result)


def test_two_jobs_do_not_mix_their_files(scene, tmp_path):
    refusals = []

    def second_job(values):
        if not refusals:
            with pytest.raises(GpuevalError) as caught:
                refusals.append(caught)
                scene.evaluate(save=tmp_path)
        return values

    with scene.changing(second_job):
        scene.evaluate(save=tmp_path)
    refusals[0].match("Another job is saving")
    assert_same(scene.score(tmp_path, save=tmp_path), scene.result)
    assert "now end in .old" in " ".join(scene.score(scene.nothing, save=tmp_path).warnings)
    old = {path: content for path, content in contents(tmp_path).items() if path.suffix == ".old"}
    scene.evaluate(save=tmp_path)
    scene.evaluate().save(tmp_path)
    assert_same(scene.score(tmp_path), scene.result)
    with pytest.warns(gpueval.GpuevalWarning, match="now end in .old"):
        scene.score(scene.nothing).save(tmp_path)
    assert old.items() < contents(tmp_path).items()


def test_paths_that_are_not_utf8_save(scene, tmp_path):
    odd = tmp_path / os.fsdecode(b"caf\xe9")
    root = shutil.copytree(scene.root if scene.root.is_dir() else scene.root.parents[1], odd / "data")
    scene.evaluate(save=odd, root=root)
    result = scene.score(odd, root=root, save=odd)
    assert_same(gpueval.load_result(odd), scene.result)
    assert "caf" in result.name and repr(result).encode()


def test_nan_ends_a_run_within_a_few_batches(scene, monkeypatch):
    monkeypatch.setattr("gpueval.engine.finite._BATCHES", 2)  # the scenes are only a few batches long
    calls = []

    def broken_after_the_first(values):
        calls.append(None)
        return values * math.nan if len(calls) > 1 else values

    with scene.changing(lambda values: calls.append(None) or values):
        scene.evaluate(batch_size=1)
    whole, calls[:] = len(calls), []
    with scene.changing(broken_after_the_first), pytest.raises(GpuevalError, match=r"Frame .*NaN"):
        scene.evaluate(batch_size=1)
    assert len(calls) <= whole * 2 / 3


def test_no_message_shows_binary_bytes(scene, tmp_path):
    saved = shutil.copytree(scene.saved, tmp_path / "saved")
    for junk in (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" * 9, b"PK\3\4\x14\0\0\0\x08" * 9):
        for path in (path for path in contents(saved) if path.suffix in (".txt", ".json")):
            path.write_bytes(junk)
        with pytest.raises(GpuevalError) as caught:
            scene.score(saved)
        assert str(caught.value).isprintable() and not re.search(r"\\x[0-9a-f]{2}", str(caught.value))
