"""Full-size work through the compiled kernels: the twins' results, within the instructions that each may spend."""

import numpy as np
import pytest

from benchmarks.kernels.ptx import BUDGETS, spent


@pytest.mark.full_size
@pytest.mark.parametrize("name", BUDGETS)
def test_compiled_kernels_stay_within_their_budget(ptxrun, name):
    budget = BUDGETS[name]
    np.testing.assert_equal(budget.work("triton"), budget.work("torch"))
    for kind, count in spent(ptxrun, budget).items():
        assert 0 < count <= budget.most[kind], kind
