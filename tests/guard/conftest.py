import gc

import pytest
import torch


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def fresh():
    """Writing up a finding walks the heap, which earlier tests have filled with whole libraries."""
    torch.manual_seed(0)
    gc.freeze()
    yield
    gc.unfreeze()
