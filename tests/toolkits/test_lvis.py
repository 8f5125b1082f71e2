"""LVIS's scores against those of the `lvis` package."""

import copy
import json

import numpy as np
import pytest

import gpueval
from tests.tasks.detection.lvis import data, reference

pytestmark = pytest.mark.toolkit


@pytest.mark.parametrize("convention", ["lvis-api", "fixed"])
@pytest.mark.parametrize(("benchmark", "kind"), [("lvis", "bbox"), ("lvis-segm", "segm")])
def test_random_scenes(package, monkeypatch, tmp_path, capsys, benchmark, kind, convention):
    lvis, path = package("lvis"), tmp_path / "truth.json"
    monkeypatch.setattr(np, "float", float, raising=False)  # which 0.5.3 still uses
    for seed in range(30):
        truth, results = data.random_scene(benchmark, seed, frames=2 + seed % 6)
        path.write_text(json.dumps(truth))
        cap = (300, 7, 3)[seed % 3]
        ours = gpueval.score(results, benchmark, root=path, convention=convention, max_detections=cap)

        results, index = copy.deepcopy(results), lvis.LVIS(str(path))
        if convention == "fixed":  # the package has no such option, so its input is prepared
            results = reference.capped(results, "category_id", cap)
            for own in results if kind == "segm" else ():
                own.pop("bbox", None)
        theirs = lvis.LVISEval(index, lvis.LVISResults(index, results, -1 if convention == "fixed" else cap), kind)
        theirs.params.max_dets = cap  # only the printed label
        theirs.run()
        expected = [np.nan if value < 0 else value for value in theirs.results.values()]
        np.testing.assert_allclose(list(ours.metrics.values())[:13], expected, rtol=0, atol=1e-12)
        theirs.print_results()
        # A value that lies on the rounding's edge may fall either way.
        printed, own = capsys.readouterr().out.splitlines(), ours.details["summary"].splitlines()
        assert [line[:-3] for line in own] == [line[:-3] for line in printed]
