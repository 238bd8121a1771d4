"""The printed fix cures: its epsilon or its form is taken from the text, applied, and the value is checked."""

import math
import re
import runpy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tensorsan as ts
from tensorsan._analyses.blame import advice, epsilons, explanations, fixes, jax_advice, onnx_advice
from tensorsan._render import plain_text

FLOATS = [torch.float16, torch.bfloat16, torch.float32]


def report_of(program):
    with ts.trace(on_fault="record") as trace:
        program()
    assert not trace.report.unchecked
    return trace.report


def finding_of(function, *operands):
    """Reads the function's result, and the gradients of the operands that take one."""

    def program():
        copies = [each.detach().clone().requires_grad_(each.requires_grad) for each in operands]
        result = function(*copies)
        if result.requires_grad:
            torch.autograd.grad(result.sum(), [each for each in copies if each.requires_grad])[0].tolist()
        result.tolist()

    return report_of(program).findings[0]


def printed(pattern, finding):
    found = re.search(pattern, finding.fix)
    assert found, finding.fix
    return lambda **names: eval(found[1].replace("dim=...", "dim=-1"), {"torch": torch, "F": F}, names)


def gradient(function, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(function(x).sum(), x)[0]


def trained(*numbers, dtype=torch.float32):
    return torch.tensor(numbers, dtype=dtype, requires_grad=True)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_clamp_of_the_divisor_survives_and_changes_only_the_zeros(dtype):
    x = torch.tensor([[1, 2], [0, 0], [3, 4]], dtype=dtype)
    finding = finding_of(lambda x: x / x.amax(1, keepdim=True), x)
    assert finding.explanation == "The divisor is 0 in row 1, and so is the numerator."
    assert finding.origin.op == "aten.div"
    least = printed(r"clamp\(min=(\S+)\)", finding)()
    assert (x / x.amax(1, keepdim=True).clamp(min=least)).tolist() == [[0.5, 1], [0, 0], [0.75, 1]]


def test_softmax_is_offered_with_its_axis():
    x = torch.tensor([[[100.0, 100.0], [0.0, 200.0]]])
    finding = finding_of(lambda x: (e := x.exp()) / e.sum(-1, keepdim=True), x)
    assert printed(r"as (F.softmax\(.*?\))", finding)(x=x, axis=-1).tolist() == [[[0.5, 0.5], [0, 1]]]


@pytest.mark.parametrize(
    ("function", "x", "words"),
    [
        (lambda x: torch.corrcoef(x), [[1.0, 2.0], [1.0, 1.0]], "The divisor in torch.corrcoef is 0 in row 1"),
        (lambda x: x.corrcoef(), [[1.0, 2.0], [1.0, 1.0]], "The division is inside corrcoef"),
        (lambda x: torch.linalg.matrix_power(x, 99), [[9.0]], "The result of torch.linalg.matrix_power is"),
        (lambda x: torch.divide(x, x), [0.0], "The divisor is 0"),
        (lambda x: F.cosine_similarity(x.half(), x.half()), [[0.0, 0.0]], "Give it float32 operands"),
        (lambda x: x.long() / x.long(), [0.0, 1.0], "Nothing was counted"),
        (lambda x: torch.zeros(2) / torch.zeros(2), [], "0 / 0 has no value"),
        (lambda x: torch.arange(2.0) / torch.arange(2.0), [], "0 / 0 has no value"),
        (lambda x: x.long().half(), [70_000.0], "Convert these integers to float32"),
        (lambda x: F.kl_div(x, x, reduction="sum"), [-0.5, -1.0], "pass log_target=True"),
        (lambda x: torch.distributions.Normal(0.0, x, validate_args=False).log_prob(x), [0.0, 1.0], "F.softplus(x)"),
        (lambda x: x.requires_grad_().tanh().atanh().detach(), [20.0, 1.0], "the value that went into tanh"),
        (lambda x: x / x.amax((1, 2), keepdim=True), [[[1.0, 2.0]], [[0.0, 0.0]]], "The divisor is 0 in row 1,"),
    ],
)
def test_advice_names_what_the_user_can_change(function, x, words):
    finding = report_of(lambda: function(torch.tensor(x)).tolist()).findings[0]
    assert words in f"{finding.explanation} {finding.fix}"


@pytest.mark.parametrize("function", [torch.sin, torch.expm1, torch.atan])
def test_a_quotient_with_a_limit_is_given_that_limit(function):
    x = torch.linspace(0, 2, 5)
    whole = printed(r"Use (.*)\.$", finding_of(lambda x: function(x) / x, x))
    torch.testing.assert_close(whole(x=x), (function(x.double() + 1e-12) / (x.double() + 1e-12)).float())
    assert gradient(lambda x: whole(x=x), x).isfinite().all()


def test_masked_rows_are_given_zeros_and_a_finite_gradient():
    x = trained([0, 0, -math.inf], [-math.inf] * 3)
    finding = finding_of(lambda x: x.softmax(-1), x)
    empty, weights = printed(r"empty = (.*), use", finding)(x=x), printed(r"use (.*)\.$", finding)
    assert weights(x=x, empty=empty).tolist() == [[0.5, 0.5, 0], [0, 0, 0]]
    assert gradient(lambda x: weights(x=x, empty=empty).square(), x).isfinite().all()


@pytest.mark.parametrize(("peak", "warm_up"), [(4, 20), (100, 1)])
def test_the_printed_learning_rate_converges(peak, warm_up):
    def rate(step):
        return peak * min(1, (step + 1) / warm_up)

    def train(most=math.inf):
        weight = nn.Parameter(torch.zeros(1))
        optimizer = torch.optim.SGD([weight])
        for step in range(60):
            optimizer.param_groups[0]["lr"] = min(rate(step), most)
            optimizer.zero_grad()
            (weight - 1 - 0.01 * (-1) ** step).square().sum().backward()
            optimizer.step()
        return weight.item()

    slower, step = re.search(r"below 1/(\d+) of what it was at step (\d+)", report_of(train).findings[0].fix).groups()
    assert train(rate(int(step)) / int(slower)) == pytest.approx(1, abs=0.02)


def test_an_exponent_is_blamed_on_the_input_only_if_that_is_large():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 1))
    for weight, x, blamed in (1, 255.0, True), (50, 1.0, False):
        for each in model.parameters():
            nn.init.constant_(each, weight)
        finding = finding_of(lambda x: model(x).exp().detach(), torch.full((3, 2), x))
        assert ("first trained layer reaches 255." in finding.explanation) == ("that input" in finding.fix) == blamed


def test_sync_is_not_advised_where_the_operands_were_at_hand():
    def program():
        table, state = torch.full((120, 2), math.nan), torch.ones(2)
        for row in range(120):
            table[row] = state = state * 8
        table.numpy()

    (finding,) = report_of(program).findings
    assert finding.rerun is None


@pytest.mark.parametrize("x", [torch.tensor([-2.0, 0.0]), torch.tensor([1e-20, 0.0]), trained(2, 0)])
def test_no_clamp_is_offered_that_would_change_a_value_or_a_gradient(x):
    finding = finding_of(lambda x: x / x, x)
    divisor = printed(r"by (torch.where\(.*?\))", finding)
    assert (x / divisor(d=x)).tolist() == [1, 0]
    assert gradient(lambda x: x / divisor(d=x), x).abs().max() <= 1


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("root", [torch.sqrt, lambda x: x**0.1])
def test_an_epsilon_under_a_root_gives_a_finite_gradient(dtype, root):
    x = trained(4, 0, dtype=dtype)
    shifted = printed(r"with (x \+ \S+) in", finding_of(root, x))
    found = gradient(lambda x: root(shifted(x=x)), x)
    assert found.isfinite().all() and found[0] == gradient(root, x)[0]


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_margin_beside_one_survives_and_keeps_the_angle(dtype):
    x = trained(0.5, 1, dtype=dtype)
    clamped = printed(r"with (x\..*)\.$", finding_of(torch.acos, x))
    assert gradient(lambda x: clamped(x=x).acos(), x).isfinite().all()
    assert clamped(x=x).acos().tolist() == pytest.approx([math.pi / 3, 0], abs=2e-3)


def test_a_lost_epsilon_is_replaced_by_one_whose_derivative_fits():
    x = trained(1, 0, dtype=torch.float16)
    finding = finding_of(lambda x: (x + 1e-12).rsqrt(), x)
    assert "its epsilon (1e-12) is 0 in float16" in finding.explanation
    epsilon = printed(r"epsilon to (\S+)\.$", finding)()
    assert gradient(lambda x: (x + epsilon).rsqrt(), x).isfinite().all()


def test_a_function_of_pytorchs_own_is_named():
    x = torch.tensor([[3.0, 4.0], [0, 0]]).half()
    finding = finding_of(F.normalize, x)
    assert finding.explanation.startswith("The divisor in F.normalize is 0 in row 1, since")
    assert F.normalize(x, eps=printed(r"epsilon to (\S+)\.$", finding)())[1].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("unstable", "numbers", "pattern"),
    [
        (lambda x: x.softmax(-1).log(), (0, -200), r"Take (\S+) of"),
        (lambda x: x.sigmoid().log(), (0, -200), r"as (F.logsigmoid)\(x\)"),
        (lambda x: x.exp().sum(-1).log(), (-200, -201), r"as (torch.logsumexp)"),
        (lambda x: x.exp().sum(-1).log(), (200, 201), r"as (torch.logsumexp)"),
        (lambda x: (1 + x.exp()).log(), (0, 200), r"as (\S+)\(x\),"),
        (lambda x: (e := x.exp()) / (1 + e), (0, 200), r"as (\S+)\(x\),"),
    ],
)
def test_the_stable_form_gives_the_true_value(unstable, numbers, pattern):
    x = trained(*numbers)
    finding = finding_of(unstable, x)
    stable = printed(pattern, finding)()
    found = stable(x, -1) if "softmax" in stable.__name__ or "sum" in stable.__name__ else stable(x)
    torch.testing.assert_close(found, unstable(x.double()).float())
    assert "clamp(" not in finding.fix


def test_probabilities_are_known_by_their_values_without_autograd():
    assert "log_softmax" in finding_of(lambda x: x.softmax(-1).log(), torch.tensor([0, 1, -200.0])).fix


def test_one_minus_an_exponential_keeps_its_digits():
    x = trained(-1, -1e-4, dtype=torch.bfloat16)
    finding = finding_of(lambda x: torch.log1p(-x.exp()), x)
    assert "rounds to 1 in bfloat16" in finding.explanation
    torch.testing.assert_close(printed(r" as (.*)\.$", finding)(x=x), torch.log1p(-x.double().exp()).float())


def test_a_norm_at_zero_gets_the_function_with_a_gradient_of_zero():
    x = trained([3, 4], [0, 0])
    norm = printed(r" as (.*\)), whose", finding_of(lambda x: (x * x).sum(-1).sqrt(), x))
    torch.testing.assert_close(gradient(lambda x: norm(x=x), x), torch.tensor([[0.6, 0.8], [0, 0]]))


NEARLY_CONSTANT = 10_000 + 0.01 * torch.randn(50, 32, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("function", "x", "words"),
    [
        (lambda x: 1.5 * x.new_ones(2) / x, torch.tensor([1.0, 0.0]), "Skip the case"),
        (lambda x: x / 0, torch.ones(2), "Python code"),
        (lambda x: (x / x).atan(), torch.tensor([1.0, 0.0]), "torch.atan2"),
        (lambda x: x.exp() * (-x).exp(), torch.tensor([1.0, 200.0]), "exp(a - b)"),
        (torch.sqrt, torch.tensor([4.0, -1.0]), "Mend what makes"),
        (torch.log, torch.arange(8.0) - 4, "Mend what makes"),
        (lambda x: (2 * x.requires_grad_()).sqrt().detach(), torch.arange(8.0) - 4, "Mend what makes"),
        (lambda x: (x.square().mean(0) - x.mean(0).square()).sqrt(), NEARLY_CONSTANT, "x.var("),
        (lambda x: nn.Parameter(x).log().detach(), torch.tensor([4.0, -1.0]), "trained parameter"),
        (lambda x: x.half(), torch.tensor([1e6]), "Keep it in float32"),
    ],
)
def test_no_clamp_is_offered_where_it_would_give_a_wrong_number(function, x, words):
    fix = finding_of(function, x).fix
    assert words in fix and "clamp(" not in fix


def test_an_operand_that_only_rounding_took_outside_is_clamped():
    x = torch.tensor([4.0, -1e-7])
    assert eval(f"x.{re.search(r'use (.*).', finding_of(torch.sqrt, x).fix)[1]}").sqrt().tolist() == [2, 0]


def test_the_optimizer_and_its_weight_are_named_and_no_epsilon_is_offered():
    def program():
        model = nn.ModuleDict({"lora_A": nn.Linear(2, 2, bias=False)}).half()
        optimizer = torch.optim.AdamW(model.parameters())
        model.lora_A.weight.grad = torch.zeros(2, 2).half()
        optimizer.step()

    (finding,) = report_of(program).findings
    assert re.match(r"AdamW's eps \(1e-8\) is 0 in float16, the format of \S*lora_A.weight,", finding.explanation)
    assert "1e-" not in finding.fix


def test_an_outlier_in_the_batch_is_named():
    layer, x = nn.Linear(2, 1).half(), torch.ones(4, 2).half()
    nn.init.ones_(layer.weight)
    x[2] = 60_000
    assert "Row 2 of its input reaches 60,000" in finding_of(lambda x: layer(x).detach(), x).explanation


def test_nanmean_goes_by_its_own_name():
    (note,) = report_of(lambda: torch.full((2,), torch.nan).nanmean().item()).warnings
    assert note.what.startswith("NaN from nanmean ")


LIBRARY = """
import torch
class Rescaled(torch.nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base
    def forward(self, x):
        length = self.base.weight.detach().norm(dim=1)
        scale = length / length
        return (self.base(x) * scale).sum()
def train(model):
    model(torch.ones(2)).backward()
"""


def test_under_a_trainer_the_library_line_leads_and_the_bad_weight_is_named(tmp_path):
    path = tmp_path / "site-packages" / "adapters.py"
    path.parent.mkdir()
    path.write_text(LIBRARY)
    library, base = runpy.run_path(str(path)), nn.Linear(2, 3)
    base.weight.data[1] = 0
    model = library["Rescaled"](base)
    report = report_of(lambda: library["train"](model))
    (finding,) = report.findings
    assert finding.explanation == "The divisor is 0 at [1]. So is every value in row 1 of base.weight."
    text = plain_text(report)
    assert re.search(r"born +adapters.py:9 ", text) and text.count('library["train"]') == 1, text
    base.weight.data[1] = printed(r"such as (\S+),", finding)()
    assert model(torch.ones(2)).item() == pytest.approx(base(torch.ones(2)).sum().item())


def test_no_line_of_code_is_printed_twice():
    def program():
        x = torch.tensor([200.0, 1.0])
        (x.exp() * 0).expand(3, 2).cumsum(1).tolist()

    assert plain_text(report_of(program)).count("x.exp()") == 1


def test_every_text_has_at_most_two_sentences():
    rows = (*fixes.FIXES, *jax_advice.FIXES, *onnx_advice.FIXES, *explanations.EXPLANATIONS)
    for text in (*(row[-1] for row in rows), *(each.fix for each in advice.CAUSES.values())):
        assert len(re.findall(r"\. [A-Z`]", text)) <= 1, text
    assert fixes.TERMS.keys() == jax_advice.TERMS.keys()
    assert [epsilons.text(each) for each in (1e-4, 2.5e-8)] == ["1e-4", "2.5e-8"]
