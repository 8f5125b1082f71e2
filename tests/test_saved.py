"""`saved/<format version>/` holds results of made-up data as that version wrote them. Never write them again."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import gpueval


@pytest.mark.parametrize("folder", sorted(Path(__file__).parent.glob("saved/*/*")), ids=lambda path: path.name)
def test_a_saved_result_opens_whole(folder, tmp_path):
    stored, result = json.loads((folder / "result.json").read_text()), gpueval.load_result(folder)
    assert {name: None if np.isnan(value) else value for name, value in result.metrics.items()} == stored["metrics"]
    assert result.curves.keys() == stored["curves"].keys() and result.benchmark in repr(result)

    # The headline, computed anew from the stored tables.
    analysis = result._analysis()
    again = analysis.resample(torch.ones(1, analysis.unit_count, dtype=torch.int64))
    assert again.item() == pytest.approx(next(iter(stored["metrics"].values())), abs=1e-9)

    assert analysis.plots() and result.diagnose().findings and len(result.to_pandas())
    copy = gpueval.load_result(result.save(tmp_path))
    assert gpueval.compare(result, copy, replicates=2).tables["ranking"][1]["difference"] == 0
