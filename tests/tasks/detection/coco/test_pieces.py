"""Result files that are read in pieces and by several processes, and scoring in threads."""

import json
import os
import re
import subprocess
import sys
import threading

import pytest
import torch

import gpueval
from gpueval import GpuevalError
from gpueval.datasets.coco import pieces, shares
from tests.tasks.detection.coco import data


@pytest.fixture
def three_threads():
    usual = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(usual)


@pytest.fixture
def parsed_here(monkeypatch, three_threads):
    """Makes three shares of a small file, and lists the starts of those that this process parses."""
    starts, parse = [], pieces.packed_share
    monkeypatch.setattr(shares, "_LEAST_SHARE", 500)
    monkeypatch.setattr(shares, "_HEAD_START", 0)
    monkeypatch.setattr(shares, "_READ_BYTES", 1000)
    monkeypatch.setattr(
        pieces, "packed_share", lambda path, start, *rest: starts.append(start) or parse(path, start, *rest)
    )
    return starts


@pytest.mark.parametrize("piece", [1, 30, 100, 500, 10**6])
@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("cuts", [[], [0, 1, 77, 198]])
def test_the_pieces_of_a_file_hold_all_its_records(piece, indent, cuts, tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", piece)
    records = [{"n": n, "text": "x" * (n * 37 % 150)} for n in range(200)]
    (tmp_path / "list.json").write_bytes(text := json.dumps(records, indent=indent).encode())
    commas = [gap.end() - 1 for n, gap in enumerate(re.finditer(b"},", text)) if n in cuts]
    parts = []
    for start, stop in zip([0, *commas], [*commas, sys.maxsize], strict=True):
        with open(tmp_path / "list.json", "rb") as file:
            parts += [json.loads(bytes(own)) for own in pieces.cut(file, start, stop)]
    assert [own for part in parts for own in part] == records and (len(parts) > 10) == (piece < 10**6)


@pytest.mark.parametrize("benchmark", ["coco", "coco-keypoints"])
def test_shares_give_the_number_of_pycocotools(benchmark, parsed_here, tmp_path):
    truth, results = data.random_scene(benchmark, 0)
    evaluation, path = data.reference(benchmark, truth, results), tmp_path / "résultats 1.json"
    for text in (json.dumps(results), "\ufeff" + json.dumps(results, indent=2).replace("\n", "\r\n")):
        path.write_bytes(text.encode())
        result = gpueval.score(path, benchmark, root=truth)
        data.assert_agrees(result.metrics, evaluation)
        assert result.details["detections"] == len(results)
    assert parsed_here == [0, 0]
    path.write_text(json.dumps([result | {"parts": [{}] * 30, "note": "},{" * 30} for result in results]))
    data.assert_agrees(gpueval.score(path, benchmark, root=truth).metrics, evaluation)


@pytest.mark.parametrize("fault", ["no interpreter", "ends early", "frozen"])
def test_a_share_without_a_working_process_is_parsed_here(fault, parsed_here, tmp_path, monkeypatch):
    truth, results = data.random_scene("coco", 0)
    (tmp_path / "results.json").write_text(json.dumps(results))
    if fault == "ends early":
        monkeypatch.setattr(shares, "_RUN", "print('x' * 500)")
    else:
        monkeypatch.setattr(sys, "executable", str(tmp_path / ("application" if fault == "frozen" else "python")))
    metrics = gpueval.score(tmp_path / "results.json", "coco", root=truth).metrics
    data.assert_agrees(metrics, data.reference("coco", truth, results))
    assert len(parsed_here) == (1 if fault == "frozen" else 3)


@pytest.mark.parametrize("row", [0, -1])
def test_a_fault_in_any_share_is_named_and_leaves_no_process(row, parsed_here, tmp_path, monkeypatch):
    started, start = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *args, **kw: started.append(start(*args, **kw)) or started[-1])
    truth, results = data.random_scene("coco", 0)
    del results[row]["score"]
    (tmp_path / "results.json").write_text(json.dumps(results))
    with pytest.raises(GpuevalError, match=rf"results\.json: .*`score`.*\[{row % len(results)}\]"):
        gpueval.score(tmp_path / "results.json", "coco", root=truth)
    assert len(started) == 2 and all(own.returncode is not None for own in started)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs a named pipe")
def test_results_from_a_pipe(tmp_path):
    truth, results = data.random_scene("coco", 0)
    os.mkfifo(pipe := tmp_path / "results.json")
    threading.Thread(target=pipe.write_text, args=(json.dumps(results),), daemon=True).start()
    data.assert_agrees(gpueval.score(pipe, "coco", root=truth).metrics, data.reference("coco", truth, results))


@pytest.mark.parametrize("benchmark", data.KINDS)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_threads_change_no_number_and_no_setting(benchmark, mode, three_threads, monkeypatch):
    monkeypatch.setattr("gpueval.tasks.detection.protocols.coco.scoring._CPU_ROWS", 40)
    monkeypatch.setattr("gpueval.tasks.detection.protocols.coco.matching._CPU_PAIRS", 30)
    monkeypatch.setattr("gpueval.ops.masks._CPU_CHARACTERS", 500)
    truth, results = data.random_scene(benchmark, 0)
    with mode():
        metrics = gpueval.score(results, benchmark, root=truth).metrics
    data.assert_agrees(metrics, data.reference(benchmark, truth, results))
    counts = [torch.get_num_threads()]
    (later := threading.Thread(target=lambda: counts.append(torch.get_num_threads()))).start()
    later.join()
    assert counts == [3, 3]
