import json

import pytest

from gpueval.cli.commands import main
from gpueval.demo.drawings import write_data_set
from gpueval.demo.network import CHECKPOINT
from tests.processes import python, torchrun


def test_demo_scores_well_and_its_files_score_the_same(tmp_path, capsys):
    assert main(["demo", "--save", str(tmp_path)]) == 0
    assert "triangle" in capsys.readouterr().out
    flags = ["--root", tmp_path / "drawings", "--results", tmp_path, "--json", tmp_path / "again.json"]
    assert main(["score", "voc07", "--categories", "circle, square,triangle", *map(str, flags)]) == 0
    first, again = (json.loads((tmp_path / name).read_text())["metrics"] for name in ("result.json", "again.json"))
    assert first == again and first["mAP"] > 0.8
    assert CHECKPOINT.stat().st_size < 500_000


def test_run_under_torchrun_prints_once(tmp_path, capsys):
    write_data_set(tmp_path, 5)
    flags = ["run", "voc07", "--model=gpueval.demo.network:TinySSD", f"--checkpoint={CHECKPOINT}", f"--root={tmp_path}"]
    flags += ["--categories=circle,square,triangle", "--batch-size=1", "--device=cpu"]
    assert torchrun(2, "-m", "gpueval", *flags, f"--json={tmp_path / 'two.json'}").stdout.count("5 frames") == 1
    main([*flags, f"--json={tmp_path / 'one.json'}"])
    one, two = (json.loads((tmp_path / name).read_text())["metrics"] for name in ("one.json", "two.json"))
    assert one == two


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["score", "voc99", "--results", "."], "voc07, voc12"),
        (["score", "voc07", "--results", ".", "--root", "nowhere"], "Cannot find VOC2007"),
        (["doctor", "--target", "pascal"], "sm_61"),
    ],
)
def test_bad_input_prints_one_message_and_exits_2(arguments, message, capsys):
    assert main(arguments) == 2
    printed = capsys.readouterr()
    assert message in printed.err and printed.err.count("\n") == 1 and not printed.out


def test_list_needs_no_torch():
    done = python("-c", "import sys, gpueval.cli; gpueval.cli.main(['list']); assert 'torch' not in sys.modules")
    assert "voc07" in done.stdout and "--iou-threshold" in done.stdout


@pytest.mark.parametrize(("flags", "line"), [([], "backend: "), (["--target", "sm_61"], "none is run")])
def test_doctor(flags, line):
    pytest.importorskip("triton")
    report = python("-m", "gpueval", "doctor", *flags).stdout
    assert line in report and "ok      suppress_boxes" in report and "FAILED" not in report
