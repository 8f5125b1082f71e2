"""Result files that are read in pieces and by several processes, and scoring in threads."""

import json
import os
import re
import subprocess
import sys
import threading
import time

import pytest
import torch

import gpueval
from gpueval import GpuevalError
from gpueval.datasets.coco import annotations, pieces, shares
from gpueval.datasets.coco.results import ResultReader, read_ahead
from gpueval.ops.threads import in_threads, thread_count
from tests.tasks.detection.coco import data


@pytest.fixture
def three_threads():
    usual = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(usual)


@pytest.fixture
def started(monkeypatch, three_threads):
    """Makes many shares of a small file, and lists the other processes."""
    processes, start = [], subprocess.Popen
    monkeypatch.setattr(shares, "_SHARE_BYTES", 500)
    monkeypatch.setattr(shares, "_BYTES_FOR_A_PROCESS", 500)
    monkeypatch.setattr(subprocess, "Popen", lambda *args, **kw: processes.append(start(*args, **kw)) or processes[-1])
    return processes


@pytest.fixture
def parsed_here(monkeypatch, started):
    """Lets the other processes end while the annotations are read, and lists the parts that this one parses."""
    parts, parse, read = [], pieces.packed_file, annotations.read_truth
    monkeypatch.setattr(annotations, "read_truth", lambda *args: [own.wait() for own in started] * 0 or read(*args))
    monkeypatch.setattr(pieces, "packed_file", lambda *args: parts.append(args) or parse(*args))
    return parts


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


@pytest.mark.parametrize("benchmark", data.KINDS)
def test_shares_give_the_number_of_pycocotools(benchmark, parsed_here, tmp_path, monkeypatch):
    truth, results = data.random_scene(benchmark, 0)
    evaluation, path = data.reference(benchmark, truth, results), tmp_path / "résultats 1.json"
    for text in (json.dumps(results), "\ufeff" + json.dumps(results, indent=2).replace("\n", "\r\n")):
        path.write_bytes(text.encode())
        with monkeypatch.context() as patch:
            patch.delattr(ResultReader, "_from_records")
            result = gpueval.score(path, benchmark, root=truth)
        data.assert_agrees(result.metrics, evaluation)
        assert result.details["detections"] == len(results)
    assert not parsed_here
    path.write_text(json.dumps([result | {"parts": [{}] * 30, "note": "},{" * 30} for result in results]))
    data.assert_agrees(gpueval.score(path, benchmark, root=truth).metrics, evaluation)


@pytest.mark.parametrize("boxed", [slice(0), slice(None), slice(1, None)])
def test_masks_in_a_file_score_as_in_memory(boxed, started, tmp_path):
    truth, results = data.random_scene("coco-segm", 0)
    for result in results[boxed]:
        result["bbox"] = [0, 0, 100, 100]
    (tmp_path / "results.json").write_text(json.dumps(results))
    ours, expected = (gpueval.score(own, "coco-segm", root=truth) for own in (tmp_path / "results.json", results))
    assert ours.metrics == pytest.approx(expected.metrics, abs=0, rel=0, nan_ok=True)


@pytest.mark.parametrize(
    "change",
    [
        {},
        {"bbox": [0, 0, 100, 100], "note": "more"},
        {"bbox": None},
        {"bbox": [1, 2]},
        {"score": "high"},
        {"score": None},
        {"image_id": "1"},
        {"category_id": 10**30},
        {"keypoints": 5},
        {"keypoints": "x" * 51},
        {"keypoints": [1.5] * 50},
        {"keypoints": [[1, 2, 1]] * 17},
        {"keypoints": [None] * 51},
        {"keypoints": [0.1 + 0.2, 1e-7, 2] * 17},
    ],
    ids=str,
)
@pytest.mark.parametrize("rows", [slice(None), slice(-2, -1)], ids=["all", "one"])
def test_both_parsers_of_poses_give_the_same_rows_or_error(change, rows, tmp_path, monkeypatch):
    pytest.importorskip("simdjson")
    truth, results = data.random_scene("coco-keypoints", 0)
    for result in results[rows]:
        result.update(change)
    (tmp_path / "results.json").write_text(json.dumps(results))

    def outcome(with_simdjson):
        monkeypatch.setattr("gpueval.datasets.coco.results._HAS_SIMDJSON", with_simdjson)
        try:
            found = gpueval.score(tmp_path / "results.json", "coco-keypoints", root=truth)._evidence.predicted
        except GpuevalError as error:
            return str(error)
        return {name: column.tolist() for name, column in found["detections"].items()}

    assert outcome(True) == outcome(False)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"size": [3, 4]}, r"height and width are \[3, 4\]"), ({"counts": "é"}, "add up"), ({"counts": "1"}, "add up")],
)
def test_a_bad_mask_in_a_share_is_named(change, message, parsed_here, tmp_path):
    truth, results = data.random_scene("coco-segm", 0)
    results[-2]["segmentation"] |= change
    (tmp_path / "results.json").write_text(json.dumps(results))
    with pytest.raises(GpuevalError, match=rf"results\.json: result {len(results) - 2} .*{message}"):
        gpueval.score(tmp_path / "results.json", "coco-segm", root=truth)


@pytest.mark.parametrize("fault", ["no interpreter", "frozen", "ends early", "ends in a share", "hangs"])
def test_a_share_without_a_working_process_is_parsed_here(fault, started, tmp_path, monkeypatch):
    truth, results = data.random_scene("coco", 0)
    (tmp_path / "results.json").write_text(json.dumps(results))
    takes_one = "import os, struct, time; share = os.read(0, 1)[0]; "
    scripts = {
        "ends early": takes_one,
        "ends in a share": takes_one + "os.write(1, struct.pack('3Q', share, 900, 0) + bytes(500))",
        "hangs": takes_one + "os.write(1, bytes(1)); time.sleep(600)",
    }
    if fault in scripts:
        monkeypatch.setattr(shares, "_RUN", scripts[fault])
    else:
        monkeypatch.setattr(sys, "executable", str(tmp_path / ("application" if fault == "frozen" else "python")))
    with read_ahead(tmp_path / "results.json", "bbox", 0) as file:
        for process, output in zip(started, file._outputs, strict=True):
            while process.poll() is None and not os.fstat(output.descriptor).st_size:
                time.sleep(0.01)
        metrics = gpueval.score(file, "coco", root=truth).metrics
    data.assert_agrees(metrics, data.reference("coco", truth, results))
    assert len(started) == 2 * (fault in scripts) and all(own.returncode is not None for own in started)


def test_a_share_that_comes_too_late_is_passed_over(tmp_path):
    (path := tmp_path / "output").write_bytes(b"".join(pieces.SHARE_HEAD.pack(n, 1, 1) + b"%d;" % n for n in (0, 2, 3)))
    with open(path, "rb") as file:
        output = shares._Output(file.fileno())
        assert [output.take(share) for share in (1, 2, 4)] == [None, (b"2", b";"), None]


@pytest.mark.parametrize("row", [0, -1])
def test_a_fault_in_any_share_is_named_and_leaves_no_process(row, started, tmp_path):
    truth, results = data.random_scene("coco", 0)
    del results[row]["score"]
    (tmp_path / "results.json").write_text(json.dumps(results))
    with pytest.raises(GpuevalError, match=rf"results\.json: .*`score`.*\[{row % len(results)}\]"):
        gpueval.score(tmp_path / "results.json", "coco", root=truth)
    assert len(started) == 2 and all(own.returncode is not None for own in started)


def test_bad_annotations_leave_no_process_and_no_setting(started, tmp_path):
    (tmp_path / "results.json").write_text(json.dumps(data.random_scene("coco", 0)[1]))
    with pytest.raises(GpuevalError, match="The annotations"):
        gpueval.score(tmp_path / "results.json", "coco", root={})
    assert len(started) == 2 and all(own.returncode is not None for own in started) and torch.get_num_threads() == 3


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs a named pipe")
def test_results_from_a_pipe(tmp_path):
    truth, results = data.random_scene("coco", 0)
    os.mkfifo(pipe := tmp_path / "results.json")
    threading.Thread(target=pipe.write_text, args=(json.dumps(results),), daemon=True).start()
    data.assert_agrees(gpueval.score(pipe, "coco", root=truth).metrics, data.reference("coco", truth, results))


def test_parts_keep_their_order_and_are_not_shared_out_again(three_threads):
    def work(part):
        return part, torch.is_grad_enabled(), thread_count(torch.device("cpu"), "torch")

    assert in_threads(work, range(50), 3) == [(part, False, 1) for part in range(50)]
    with pytest.raises(ZeroDivisionError):
        in_threads(lambda part: 1 / part, range(-20, 20), 3)
    assert work(0) == (0, True, 3)


@pytest.mark.parametrize("step", [2.0**-20, 2.0**-40])
def test_scores_that_float32_cannot_tell_apart_keep_their_order(step):
    truth, results = data.random_scene("coco", 0)
    results = [result | {"score": 0.5 + row * step} for row, result in enumerate(results)]
    data.assert_agrees(gpueval.score(results, "coco", root=truth).metrics, data.reference("coco", truth, results))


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
