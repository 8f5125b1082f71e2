"""Full-size work through the compiled kernels: the twins' results, within the instructions that each may spend."""

import numpy as np
import pytest
import torch

from benchmarks.kernels.counts import case_scoring, counts_of
from benchmarks.kernels.ptx import BUDGETS, spent


@pytest.mark.full_size
@pytest.mark.parametrize("name", BUDGETS)
def test_compiled_kernels_stay_within_their_budget(ptxrun, name):
    budget = BUDGETS[name]
    np.testing.assert_equal(budget.work("triton"), budget.work("torch"))
    for kind, count in spent(ptxrun, budget).items():
        assert 0 < count <= budget.most[kind], kind


@pytest.mark.parametrize(("case", "most"), [("kitti-val-pointpillars", 479 // 2), ("coco-val2017-detr", 221 // 2)])
def test_a_scoring_makes_few_torch_operations_and_one_upload(cases, case, most):
    pytest.importorskip("triton")
    cases(case.partition("-")[0])
    counts, _ = counts_of(case_scoring(case, torch.device("cpu")))
    assert 0 < counts["computing operations"] <= most and counts["uploads"] == 1
