"""Which op is blamed, and for what."""

import copy
import io
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import tensorsan as ts
from tracing import blamed, clean

pytestmark = pytest.mark.usefixtures("device")
MISSING = [1.0, math.nan]


def zeros():
    return torch.rand(3) * 0


@pytest.mark.parametrize(
    ("cause", "compute"),
    [
        ("overflow", lambda: (torch.rand(3) + 100).exp()),  # origin
        ("overflow", lambda: (torch.rand(3) + 1) * 1e30 * 1e30),  # origin
        ("overflow", lambda: torch.full((2, 2), 300.0).half() @ torch.full((2, 2), 300.0).half()),  # origin
        ("cast_overflow", lambda: (torch.rand(3) + 1e6).half()),  # origin
        ("cast_overflow", lambda: torch.tensor([-1e9, 0], dtype=torch.half)),  # origin
        ("cast_overflow", lambda: torch.arange(70000).half()),  # origin
        ("division_by_zero", lambda: torch.rand(3) / zeros()),  # origin
        ("division_by_zero", lambda: torch.rand(3) / 0),  # origin
        ("division_by_zero", lambda: torch.rand(3) / torch.arange(3)),  # origin
        ("division_by_zero", lambda: torch.arange(3) / torch.arange(3)),  # origin
        ("division_by_zero", lambda: zeros().log()),  # origin
        ("division_by_zero", lambda: zeros() ** -1),  # origin
        ("domain_error", lambda: (zeros() - 1).sqrt()),  # origin
        ("domain_error", lambda: (zeros() + 1.5).acos()),  # origin
        ("domain_error", lambda: (zeros() - 1) ** 0.3),  # origin
        ("domain_error", lambda: torch.logdet(-torch.rand(1, 1))),  # origin
        ("empty_reduction", lambda: torch.rand(3)[:0].mean()),  # origin
        ("empty_reduction", lambda: F.cross_entropy(torch.rand(2, 3), torch.full((2,), -100))),  # origin
        ("epsilon_underflow", lambda: zeros().half() / (zeros().half() + 1e-8).sqrt()),  # origin
        ("epsilon_underflow", lambda: F.normalize(zeros().half(), dim=0)),  # origin
        ("bad_input", lambda: torch.rand(3) * (math.inf - math.inf)),  # origin
        ("bad_input", lambda: torch.rand(3) - (math.inf - math.inf)),  # origin
        ("domain_error", lambda: (torch.rand(3) * True - 2).log()),  # origin
        ("masked_row", lambda: (torch.rand(3) + torch.zeros(3).log()).softmax(0)),  # origin
        ("misused_sentinel", lambda: torch.full((3,), math.inf) * zeros()),  # origin
    ],
)
@pytest.mark.parametrize("inference", [False, True])
def test_cause(cause, compute, inference):
    with blamed(cause), torch.inference_mode(inference):
        (compute().float() + 1).tolist()


def test_operands_are_shown_when_they_are_at_hand():
    with blamed("division_by_zero", sync=True) as trace:
        x = torch.ones(4, 4) + torch.rand(1) * 0
        x[3, 3] = 0
        (x / x).tolist()  # origin
    finding = trace.report.findings[0]
    assert finding.evidence == "0 / 0 at [3, 3]"
    assert (finding.values.nan, finding.values.first_bad) == (1, (3, 3))


def test_an_overflow_beside_a_mask_is_not_taken_for_the_mask():
    with blamed("overflow"):
        scores = (torch.rand(4, 4) + 300).half().masked_fill(torch.ones(4, 4).triu(1).bool(), -math.inf)
        scores = scores * 300  # origin
        scores.softmax(-1).tolist()


def test_an_infinity_from_counts_is_harmless_until_it_meets_data():
    counts = torch.tensor([2, 0, 1])
    with clean():
        weights = 1 / counts
        weights.tolist()
        weights.masked_fill(counts == 0, 0).sum().item()
    with blamed("division_by_zero"):
        weights = 1 / counts  # origin
        (weights * torch.rand(3)).tolist()


def test_the_writer_of_a_misused_sentinel_is_named():
    with blamed("misused_sentinel") as trace:
        logits = torch.rand(2, 3)
        logits[:, 0] = -math.inf
        F.cross_entropy(logits, torch.tensor([0, 1])).item()  # origin
    wrote = trace.report.findings[0].chain[0]
    assert (wrote.role, wrote.source) == ("wrote", "logits[:, 0] = -math.inf")


@pytest.mark.parametrize("columns", [False, True])
def test_each_part_of_a_buffer_has_its_own_origin(columns):
    with blamed("domain_error"):
        table = torch.rand(3, 3)
        rows = table.T if columns else table
        rows[0] = (zeros() - 1).sqrt()  # origin
        rows[1] = zeros() / zeros()
        rows[2].sum().item()
        rows[0].sum().item()


def test_a_birth_from_the_clean_part_of_a_bad_tensor():
    with blamed("domain_error"):
        table = torch.cat([torch.rand(3, 2), torch.full((3, 1), math.nan)], 1)
        (table[:, :2] - 2).tolist()
        table[:, :2].neg_().log().tolist()  # origin


def test_a_pick_from_two_births_is_exact_or_lists_both(device):
    with ts.trace(on_fault="record") as trace:
        first = (zeros() - 1).sqrt()
        second = zeros() / zeros()
        torch.cat([first, second])[3:].tolist()
    (finding,) = trace.report.findings
    if device == "cpu":
        assert (finding.origin.op, finding.uncertain) == ("aten.div", None)
    else:
        assert f":{finding.origin.line + 1} may have been in the same tensor" in finding.uncertain
        assert finding.rerun == "--sync"


def test_the_clean_part_of_a_bad_tensor_stays_clean():
    with clean():
        table = torch.cat([torch.rand(3, 2), (zeros()[:, None] - 1).sqrt()], 1)
        torch.cat([-table[:, :1], table[:, 1:2]], 1).relu().sum().item()
        (torch.cat([table[:, :1]]) > 0).tolist()


def test_a_clean_row_expanded_to_the_size_of_its_bad_tensor_stays_clean():
    with clean():
        table = torch.stack([torch.rand(3), (zeros() - 1).sqrt()])
        (table[:1].expand(2, 3) > 0).tolist()


def test_an_overwritten_value_is_forgotten():
    with blamed("division_by_zero"):
        buffer = (zeros() - 1).sqrt()
        buffer.copy_(torch.rand(3))
        buffer.div_(zeros())  # origin
        buffer.tolist()


def test_an_origin_survives_copies_and_views():
    with blamed("domain_error"):
        x = (torch.rand(4, 2) - 2).sqrt()  # origin
        y = torch.view_as_complex(copy.deepcopy(x).double()).conj()
        torch.stack([y, y]).T.contiguous()[1:].real.expand(2, 3, 2).sum().item()


def test_poison_shows_a_read_of_unwritten_memory():
    with clean(poison=True):
        buffer = torch.empty(4)
        buffer[:2] = 1
        assert buffer[:2].sum().item() == 2
    with blamed("unwritten_memory", poison=True):
        buffer = torch.empty(4)  # origin
        buffer[:2] = 1
        buffer.sum().item()


@pytest.mark.parametrize(
    "gather",
    [
        torch.tensor,
        torch.as_tensor,
        torch.asarray,
        torch.FloatTensor,
        lambda items: items[0].new_tensor([items, items]),
        lambda items: torch.tensor(items, dtype=torch.bfloat16),
        lambda items: torch.tensor([item * 1j for item in items]).real,
    ],
)
def test_a_tensor_made_of_tensors_inherits_their_births(gather):
    with blamed("division_by_zero"):
        ratios = zeros() / torch.arange(3)  # origin
        gather(list(ratios)).tolist()


def test_a_tensor_made_of_tensors_is_no_symptom_and_taints_no_other():
    with clean():
        assert torch.tensor(list(zeros() / torch.arange(3))).nanmean().item() == 0
        torch.tensor([torch.tensor(-math.inf), zeros()[0]]).tolist()
        float(torch.tensor(math.nan))
    with blamed("bad_input", phase="input"):
        torch.tensor(list(zeros() / 0))
        labels = torch.tensor(MISSING)  # origin
        labels.mean().item()


def test_one_missing_label_is_input_and_a_bound_or_a_fill_is_not():
    with blamed("bad_input", phase="input"):
        label = torch.tensor(MISSING[1])  # origin
        (torch.rand(3) / label).tolist()
    bound, fill = math.inf, MISSING[1]
    with clean():
        scores = torch.rand(3)
        (torch.where(scores > 2, scores, torch.tensor(bound)) * 2).tolist()
        scores[0] = fill
        (scores * 2).tolist()


def test_a_write_through_numpy():
    with blamed("unseen_kernel") as trace:
        x = torch.rand(3, device="cpu")
        view = x.numpy()  # origin
        (x + 1).tolist()
        view[1] = np.nan
        (x + 1).tolist()
    assert trace.report.findings[0].uncertain


def test_a_buffer_that_numpy_fills():
    with clean(poison=True):
        buffer = torch.empty(3, device="cpu")
        buffer.numpy()[:] = 1
        buffer.sum().item()


def test_a_loaded_weight():
    model, file = nn.Sequential(nn.Linear(2, 2)), io.BytesIO()
    torch.save({"0.weight": torch.full((2, 2), math.nan), "0.bias": torch.ones(2)}, file)
    file.seek(0)
    with blamed("bad_weight", phase="input") as trace:
        model.load_state_dict(torch.load(file))  # origin
        model(torch.rand(2)).tolist()
    assert trace.report.findings[0].origin.tensor == "0.weight"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, x):
        return (self.linear(x) * 0).sqrt()  # origin


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.ModuleDict({"layers": nn.Sequential(nn.Identity(), Block())})

    def forward(self, x):
        return self.encoder["layers"](x)


@pytest.mark.parametrize(
    "call",
    [
        lambda model, x: model(x),
        lambda model, x: model.forward(x),
        lambda model, x: checkpoint(model, x, use_reentrant=True),
        lambda model, x: checkpoint(model, x, use_reentrant=False),
    ],
    ids=["call", "forward", "reentrant", "checkpoint"],
)
@pytest.mark.parametrize("kind", [{}, {"foreach": True}, {"fused": True}], ids=str)
def test_a_derivative_is_blamed_on_its_forward_line(call, kind):
    model = Model()
    optimizer = torch.optim.AdamW(model.parameters(), **kind)
    with blamed("singular_derivative", phase="backward", symptom="weight") as trace:
        for step in range(3):
            x = torch.rand(2, 3, requires_grad=True)
            (call(model, x) if step == 2 else model.encoder["layers"][1].linear(x)).sum().backward()
            optimizer.step()
    origin = trace.report.findings[0].origin
    assert (origin.module, origin.step, origin.op) == ("encoder.layers.1", 2, "aten.sqrt")


def test_a_second_derivative():
    with blamed("singular_derivative", phase="backward"):
        x = torch.zeros(3, requires_grad=True)
        y = (x * 2).sin() + x**1.5  # origin
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        torch.autograd.grad(slope.sum(), x)[0].tolist()


def test_a_derivative_through_a_written_view():
    with blamed("singular_derivative", phase="backward"):
        x = torch.zeros(3, requires_grad=True)
        y = x * 1
        y[1:].sqrt_()  # origin
        y.sum().backward()
        x.grad.tolist()


def test_func_grad():
    with blamed("singular_derivative", phase="backward"):
        torch.func.vmap(torch.func.grad(lambda x: x.sqrt()))(zeros()).tolist()  # origin


def scaled_steps(loss_of, steps, scale):
    model = nn.Linear(4, 4)
    kind = model.weight.device.type
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.01), torch.amp.GradScaler(kind, scale)
    for step in range(steps):
        optimizer.zero_grad()
        with torch.autocast(kind, torch.float16):
            loss = loss_of(model(torch.rand(2, 4)), step)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        scaler.step(optimizer)
        scaler.update()


def test_a_loss_scalers_skipped_steps_are_harmless_and_counted():
    with clean() as trace:
        scaled_steps(lambda y, step: y.float().sum(), 8, 2.0**19)
    assert "loss scaler" in trace.report.ignored[0].reason
    with blamed("domain_error") as trace:
        scaled_steps(lambda y, step: (y.float() * 0 + 5.5 - step).sqrt().sum(), 7, 2.0**30)  # origin
    assert trace.report.findings[0].origin.step == 6


def test_a_scaled_sum_that_overflows_beside_an_inherited_inf_is_harmless():
    weights = torch.tensor([[2.0, 0.5, 0.5, 0.5], [0.5, 0.5, 0.5, 0.5], *[[0.9] * 4] * 6])
    model = nn.Linear(4, 4)
    kind = model.weight.device.type
    optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.01), torch.amp.GradScaler(kind, 2.0**16)
    with clean():
        for _ in range(6):
            optimizer.zero_grad()
            with torch.autocast(kind, torch.float16):
                loss = (model(torch.ones(8, 4)).float() * weights).sum()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()


def test_a_loss_scaler_does_not_excuse_a_singular_derivative():
    with blamed("singular_derivative", symptom="gradient"):
        scaled_steps(lambda y, step: (y.float() * 0).sqrt().sum(), 2, 8.0)  # origin


def test_a_loss_scale_that_collapses():
    with blamed("cast_overflow", symptom="collapse"):
        scaled_steps(lambda y, step: y.float().sum() * 1e25, 32, 8.0)  # origin


def test_a_divergence_shows_its_growth():
    weight = nn.Parameter(torch.ones(1))
    optimizer = torch.optim.SGD([weight], lr=0.001)
    with blamed("divergence") as trace:
        for step in range(60):
            optimizer.param_groups[0]["lr"] = 0.001 if step < 30 else 10
            optimizer.zero_grad()
            weight.square().sum().backward()  # origin
            optimizer.step()
    growth = trace.report.findings[0].growth
    assert growth[0][0] == 30
    assert growth[-1][1] > 1e18


def test_ignore_covers_a_block_and_its_derivative():
    x = torch.zeros(3, requires_grad=True)
    with clean() as trace:
        with ts.ignore():
            y = x.sqrt()
            z = torch.rand(3) / zeros()
        y.sum().backward()
        x.grad.tolist()
        z.sum().item()
    assert {item.reason for item in trace.report.ignored} == {"declared deliberate"}


def test_an_ignored_value_can_still_be_misused():
    with blamed("misused_sentinel"):
        with ts.ignore():
            z = torch.rand(3) / zeros()
        (z * zeros()).tolist()  # origin


@pytest.mark.parametrize(
    "pattern", ["encoder", "encoder.*.1", "test_blame.py", f"test_blame.py:{Block.forward.__code__.co_firstlineno + 1}"]
)
def test_ignore_patterns(pattern):
    model = Model()
    with clean(ignore=[pattern]):
        model(torch.rand(3)).sum().backward()
        model.encoder["layers"][1].linear.bias.grad.tolist()


def test_a_saturating_cast_is_a_warning(device):
    with ts.trace(on_fault="record") as trace:
        saturates = math.isfinite(((torch.rand(3) + 1) * 1000).to(torch.float8_e4m3fn).float().sum().item())
    if saturates:
        assert trace.report.verdict == "clean"
        assert "saturates at 448" in trace.report.warnings[0].what
    else:
        assert trace.report.findings[0].cause == "cast_overflow"
