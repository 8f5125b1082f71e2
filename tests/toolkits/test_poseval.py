"""The stand-ins for poseval's functions, against a checkout of poseval."""

import importlib
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

from gpueval.compat import poseval

pytestmark = pytest.mark.toolkit


@pytest.fixture(scope="module")
def real(checkout):
    checkout("poseval")
    pytest.importorskip("motmetrics")
    modules = (
        importlib.import_module(f"poseval.{name}") for name in ("eval_helpers", "evaluateAP", "evaluateTracking")
    )
    return SimpleNamespace(**{name: value for module in modules for name, value in vars(module).items()})


@pytest.mark.parametrize("name", ["posetrack17-mat", "posetrack17-edge", "posetrack18-real-sequence"])
def test_frames_numbers_tables_and_files_are_posevals(real, cases, tmp_path, name):
    folder = shutil.copytree(cases("posetrack") / name, tmp_path / name)
    case = json.loads((folder / "case.json").read_text())
    argv = ["", *(f"{folder / case[key]}/" for key in ("root", "results"))]
    for own in argv[1:] if name.endswith("mat") else ():
        poseval.mat2json(own)

    def run(kit, frames, out):
        (out := tmp_path / out).mkdir()
        ap, tracking = (
            kit.evaluateAP(*frames, str(out), True, True),
            kit.evaluateTracking(*frames, str(out), True, False),
        )
        del tracking["motp"]  # poseval's is wrong with motmetrics after 1.0.1
        column = np.vstack([tracking["mota"].T, [[0.0]], *(tracking[key][:, 15:] for key in ("pre", "rec"))])
        files = {path.name: json.loads(path.read_text()) for path in out.iterdir()}
        texts = (
            kit.printTable(ap[0]),
            kit.printTable(column, motHeader=True),
            {n: f.pop("names") for n, f in files.items()},
        )
        saved = [files[own][key] for own in sorted(files) for key in files[own] if key != "motp"]
        return [*ap, *tracking.values(), np.array(kit.getCum(ap[0])), np.array(saved)], texts

    theirs, ours = real.load_data_dir(argv), poseval.load_data_dir(argv)
    assert [sorted(len(frame["annorect"]) for frame in side) for side in ours] == [
        sorted(len(frame["annorect"]) for frame in side) for side in theirs
    ]
    expected, texts = run(real, theirs, "real")
    assert expected[0][15, 0] == pytest.approx(100 * case["expected"]["mAP"], abs=1e-9)
    for found, own_texts in (run(poseval, ours, "ours"), run(poseval, theirs, "mixed")):
        assert own_texts == texts
        for values, own in zip(found, expected, strict=True):
            np.testing.assert_allclose(values, own, rtol=0, atol=1e-10, strict=True)
    assert vars(poseval.Joint()) == vars(real.Joint())
