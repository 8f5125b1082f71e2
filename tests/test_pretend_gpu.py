import contextlib

import pytest
import torch

import gpueval
from tests.pretend_gpu import pretended_gpu


@pytest.fixture
def pretending(request):
    with contextlib.nullcontext() if request.config.getoption("--pretend-gpu") else pretended_gpu():
        yield


@pytest.mark.parametrize(
    "fault",
    [
        lambda there, here: there + here,
        lambda there, here: torch.cat([there[:1], here]),
        lambda there, here: here[there],
        lambda there, here: there.index_select(0, here),
        lambda there, here: (there * 2).numpy(),
        lambda there, here: there @ there,
        lambda there, here: there.new_zeros(3).add_(there.cpu()),
        lambda there, here: gpueval.ops.batched_nms(there.new_ones(3, 4).float(), here.float(), there, 0.5),
    ],
)
def test_planted_faults_are_caught(pretending, fault):
    here = torch.arange(3)
    with pytest.raises((RuntimeError, TypeError, gpueval.GpuevalError), match=r"device|host|CUDA"):
        fault(here.to("cuda"), here)


def test_what_cuda_allows_is_allowed(pretending):
    here = torch.arange(3)
    there = here.cuda()[here] + here[1]
    assert there.is_cuda and not here.is_cuda and there.cpu().numpy().tolist() == [1, 2, 3]
