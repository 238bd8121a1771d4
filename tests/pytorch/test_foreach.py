"""Every `_foreach_` overload gives the same traced as plain, and the tracer's own faults reach no program."""

import pytest
import torch

import tensorsan as ts
from tensorsan._analyses.blame import analysis
from tensorsan._frontends.torch import dispatch, hook, op_context
from tracing import blamed, clean

NAMES = sorted(name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::_foreach_"))


def overload(name):
    packet, _, suffix = name.removeprefix("aten::").partition(".")
    return getattr(getattr(torch.ops.aten, packet), suffix or "default")


def arguments_for(op, first=0.5):
    def make(argument):
        match str(argument.type), argument.name:
            case "List[Tensor]", _:
                return [torch.full((2, 2), first), torch.full((3, 3), 0.25)]
            case "Tensor", "scalars":
                return torch.tensor([0.5, 0.25], device="cpu")
            case "Tensor", _:
                return torch.tensor(0.5)
            case "List[number]", _:
                return [0.5, 0.25]
            case "number", _:
                return 0.5
        raise AssertionError(f"no sample for {argument}")

    return {each.name: make(each) for each in op._schema.arguments if not each.has_default_value()}


def outcome(op, arguments):
    try:
        return op(**arguments), arguments
    except (RuntimeError, NotImplementedError) as error:
        return str(error)


def test_every_overload(device):
    ran = 0
    for op in map(overload, NAMES):
        plain = outcome(op, arguments_for(op))
        with clean():
            traced = outcome(op, arguments_for(op))
        if isinstance(plain, str):
            assert traced == plain
            continue
        ran += 1
        torch.testing.assert_close(traced, plain, rtol=0, atol=0, msg=str(op))
    assert ran > 0.9 * len(NAMES) > 150


def test_a_number_as_the_first_argument_is_blamed_like_any_operand(device):
    with blamed("overflow"):
        powers = torch._foreach_pow(10.0, [torch.ones(2), torch.rand(2) + 50])  # origin
        powers[1].tolist()


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["Adam", "AdamW", "NAdam", "RAdam", "Adamax", "Adadelta", "ASGD", "RMSprop", "Rprop"])
def test_capturable_optimizers(kind):
    def train():
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 4).cuda()
        optimizer = getattr(torch.optim, kind)(model.parameters(), capturable=True, foreach=True)
        for _ in range(7):
            model(torch.ones(4, device="cuda")).square().sum().backward()
            optimizer.step()
        return model.weight.tolist()

    plain = train()
    with clean():
        assert train() == plain


def fail(*args, **kwargs):
    raise TypeError("a fault of the tracer's")


@pytest.mark.parametrize("part", [(op_context.OpContext, "of"), (dispatch, "plan_for"), (analysis, "finding_of")])
def test_a_fault_of_the_tracers_is_listed_and_the_program_goes_on(monkeypatch, part):
    def program():
        torch.manual_seed(0)
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.Adam(model.parameters(), foreach=True)
        model(torch.tensor([1.0, 2.0]).expand(3, 2)).sum().backward()
        optimizer.step()
        return model.weight.tolist(), (torch.rand(2).resize_(1) / 0).tolist()

    plain = program()
    monkeypatch.setattr(*part, fail)
    if part[1] == "plan_for":
        monkeypatch.setattr(dispatch, "PLANS", {})
        monkeypatch.setattr(hook, "hook_plan_of", fail)
    with ts.trace() as trace:
        assert program() == plain
    assert trace.report.verdict == "incomplete"
    assert any("a fault of the tracer's" in each.why for each in trace.report.unchecked)
    failed = str(ts.Report(program_status=1, unchecked=trace.report.unchecked))
    assert "its own status" not in failed
    assert "The tracer failed too" in failed
