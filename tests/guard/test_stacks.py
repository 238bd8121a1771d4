"""A few cases for each stack, on two real ranks. sweep_stacks.py has all of them."""

import pytest
import torch

import tensorsan as ts
from guard import stack_checks, stacks
from guard.training import mark_of, skipped

CASES = [
    "faults: ddp accumulating",
    "faults: fsdp2 accumulating",
    "faults: fsdp1 flat",
    "faults: zero2 float16",
    "faults: zero3 bfloat16",
    "raising: zero1 accumulating",
    "masks: fsdp2 accumulating",
    "inference: fsdp1",
    "harm: zero3",
    "stalled: zero1",
    "frozen: zero2 bfloat16",
    "stalled: zero3 unclipped",
    "refusal: zero2 unmanaged",
]

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def later_tests_get_their_own_accelerator():
    yield
    stacks.forget_accelerator()


def test_two_ranks(tmp_path):
    """One test, since each worker that got a case of its own would launch the ranks again."""
    results = stack_checks.launch(tmp_path, CASES)
    for case in CASES:
        stack_checks.check(results, case)


@pytest.mark.parametrize("form", stack_checks.FORMS)
@pytest.mark.parametrize("name", ["accelerate bfloat16 accumulating", "bitsandbytes AdamW8bit"])
def test_one_process_skips_a_window(name, form, caplog):
    plain = stacks.make(name)
    stacks.train(plain, plain.step, (0, 2), {})
    stack = stacks.make(name)
    stacks.train(stack, stacks.guarded(stack, form, on_fault="skip"), range(3), {1: "backward"})
    assert stack.state() == plain.state()
    assert [mark_of(report.findings[0]) for report in skipped(caplog)] == ["backward"]


@pytest.mark.parametrize("form", stack_checks.FORMS)
def test_skip_leaves_the_later_windows_of_accelerate_in_place(form):
    """Weight i moves only for micro-batch i. The loader's end closes the last window early."""
    accelerator = stacks.fresh_accelerator(gradient_accumulation_steps=4)
    data = torch.utils.data.TensorDataset(torch.eye(14), 2.0 * (torch.arange(14) != 5))
    model = torch.nn.Linear(14, 1, bias=False)
    parts = model, torch.optim.SGD(model.parameters(), 0.1), torch.utils.data.DataLoader(data)
    model, optimizer, loader = accelerator.prepare(*parts)

    def step(x, y):
        with accelerator.accumulate(model):
            accelerator.backward((model(x) - y.log()).square().mean())
            optimizer.step()
            optimizer.zero_grad()

    guard, updates = ts.guard(model, optimizer, on_fault="skip"), {}
    guarded = guard(step) if form == "decorator" else step
    for number, (x, y) in enumerate(loader):
        before = model.weight.detach().clone()
        guarded(x, y)
        if moved := (before != model.weight).nonzero()[:, 1].tolist():
            updates[number] = moved
    assert updates == {3: [0, 1, 2, 3], 11: [8, 9, 10, 11], 13: [12, 13]}
