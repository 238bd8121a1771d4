"""Offloading frees a storage and keeps its tensors. The guard must not read one that the step leaves alone."""

import pytest
import torch
from torch import nn

import tensorsan as ts
from guard.training import failure

# Far enough to leave mapped memory, so that a wrong read is a crash.
SIZE = 1 << 22
each_remainder = pytest.mark.parametrize(("start", "kept"), [(0, 0), (4, 0), (0, 64)])


def offload(tensor, kept=0):
    """Return a function that brings it back."""
    storage = tensor.untyped_storage()
    saved = storage.clone()
    storage.resize_(kept)
    return lambda: storage.resize_(saved.nbytes()).copy_(saved)


@each_remainder
@pytest.mark.parametrize("kind", ["buffer", "weight"])
@pytest.mark.parametrize("steps_before", [0, 1])
def test_an_offloaded_tensor_is_passed_over_and_a_fault_is_still_found(device, kind, start, kept, steps_before):
    model = nn.Linear(4, 1).to(device)
    idle = torch.ones(SIZE, device=device)[start:]
    model.idle = nn.Buffer(idle) if kind == "buffer" else nn.Parameter(idle)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    @ts.guard(model, optimizer)
    def step(x, spoil=False):
        if spoil:
            model.idle.data[-4:] = (-x).sqrt()
        model(x.log()).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    good = torch.ones(4, device=device)
    for _ in range(steps_before):
        step(good)
    bring_back = offload(model.idle, kept)
    step(good)
    (finding,) = failure(step, 0 * good).findings
    assert finding.cause == "division_by_zero"

    bring_back()
    step(good)
    assert model.idle.eq(1).all()
    assert [row.name for row in failure(step, good, True).tensors] == ["idle"]


def test_a_buffer_that_the_bad_step_frees_is_not_written_back(device):
    model = nn.Linear(4, 1).to(device)
    model.idle = nn.Buffer(torch.ones(SIZE, device=device))

    @ts.guard(model)
    def step(x):
        model.idle.untyped_storage().resize_(0)
        return model(x.log())

    assert failure(step, torch.zeros(4, device=device)).findings[0].cause == "division_by_zero"


@each_remainder
@pytest.mark.parametrize("kind", ["gradient", "result"])
def test_a_freed_gradient_or_result_is_refused_and_not_taken_for_clean(device, kind, start, kept):
    model = nn.Linear(SIZE - start, 1, bias=False).to(device)

    @ts.guard(model)
    def step(x):
        lost = torch.ones(1, SIZE, device=device)[:, start:]
        if kind == "gradient":
            model(x).sum().backward()
            model.weight.grad = lost
        offload(lost, kept)
        return lost if kind == "result" else None

    with pytest.raises(ValueError, match="its storage was freed, or shrunk"):
        step(torch.ones(SIZE - start, device=device))


@pytest.mark.gpu
def test_a_weight_whose_storage_shrinks_at_the_same_address_is_passed_over():
    # In a pool of its own, the smaller storage takes the place of the freed one.
    pool = torch.cuda.MemPool()
    model = nn.Linear(4, 1).cuda()
    with torch.cuda.use_mem_pool(pool):
        model.idle = nn.Parameter(torch.ones(4096, device="cuda"))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    @ts.guard(model, optimizer)
    def step(x):
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    step(torch.ones(4, device="cuda"))
    address = model.idle.data_ptr()
    with torch.cuda.use_mem_pool(pool):
        model.idle.untyped_storage().resize_(0).resize_(64)
        neighbour = torch.full((1024,), torch.nan, device="cuda")
    assert model.idle.data_ptr() == address < neighbour.data_ptr() < address + model.idle.nbytes
    step(torch.ones(4, device="cuda"))
