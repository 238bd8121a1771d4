"""Each way in which a value does harm, and its harmless twin."""

import io
import math
import pickle
import zipfile

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save
from torch import nn
from torch.utils.dlpack import to_dlpack

import tensorsan as ts
from tracing import blamed, clean, handled

pytestmark = pytest.mark.usefixtures("device")

READS = {
    "item": lambda x: x.sum().item(),
    "float": lambda x: float(x[0]),
    "bool": lambda x: bool(x[0]),
    "format": lambda x: f"{x[0]:.2f}",
    "repr": repr,
    "f-string": lambda x: f"{x}",
    "tolist": lambda x: x.tolist(),
    "numpy": lambda x: x.cpu().numpy(),
    "asarray": lambda x: np.asarray(x.cpu()),
    "dlpack": lambda x: np.from_dlpack(x.cpu()),
    "to_dlpack": lambda x: torch.to_dlpack(x),
    "utils.dlpack": lambda x: torch.utils.dlpack.to_dlpack(x),
    "to_dlpack, imported before": to_dlpack,
    "pickle": pickle.dumps,
    "save": lambda x: torch.save({"x": nn.Parameter(x)}, io.BytesIO()),
    "safetensors": lambda x: save({"x": x}),
}


def accident():
    return (torch.rand(4) - 2).log()  # origin


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_an_accident_may_not_leave(read, inference):
    with blamed("domain_error", symptom="read"), torch.inference_mode(inference):
        read(accident() * 2)


@pytest.mark.parametrize("read", READS.values(), ids=READS)
def test_a_mask_may_leave(read):
    with clean():
        read(torch.rand(4).masked_fill(torch.arange(4) < 2, -math.inf) * 2)


def test_input_may_leave_until_it_is_computed_with():
    labels = np.array([1, np.nan], dtype=np.float32)
    with clean():
        torch.from_numpy(labels).clone().double()[None].tolist()
    with blamed("bad_input", phase="input"):
        y = torch.from_numpy(labels)  # origin
        (y * 2).tolist()


def test_a_best_score_from_a_checkpoint_may_be_infinite():
    best = torch.tensor(math.inf)
    with clean():
        assert (best - torch.rand(())).item() == math.inf


@pytest.mark.parametrize(
    "test",
    [
        lambda x: bool(x.isnan().any()),
        lambda x: not x.isfinite().all(),
        lambda x: bool((x != x).any()),
        lambda x: not (~x.isnan()).all(),
        lambda x: repr(x.isnan().any()),
        lambda x: not torch.allclose(x, torch.ones(4)),
        lambda x: any([bool(each.isnan().any()) for each in (x, torch.ones(1))]),  # noqa: C419
    ],
)
def test_the_programs_own_test_is_harm_only_if_it_ends_the_program(test):
    with handled("caught by the program's own test"):
        assert test(accident())
    with pytest.raises(AssertionError, match="not finite"), ts.trace(on_fault="record") as trace:
        if test(accident()):
            raise AssertionError("not finite")
    assert [(finding.cause, finding.symptom.kind) for finding in trace.report.findings] == [("domain_error", "test")]
    assert not trace.report.warnings


@pytest.mark.parametrize("what", ["loss", "gradient"])
@pytest.mark.parametrize("last", [False, True])
def test_a_test_that_costs_a_training_step_is_harm(what, last):
    weight = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    with blamed("domain_error" if what == "loss" else "singular_derivative", symptom=None if last else "test"):
        for step in range(3):
            optimizer.zero_grad()
            bad = step == 1 + last
            loss = (weight * 0 + (1 if not bad else -1 if what == "loss" else 0)).sqrt().sum()  # origin
            if what == "loss" and not loss.isfinite():
                continue
            loss.backward()
            if weight.grad.isfinite().all():
                optimizer.step()


def test_a_term_that_is_tested_and_left_out_costs_no_step():
    weight = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    with handled("caught by the program's own test"):
        for _ in range(3):
            extra = weight[:0].mean()  # origin
            (weight.sum() + (0 if extra.isnan() else extra)).backward()
            optimizer.step()


def test_a_comparison_may_turn_some_nans_away_but_not_a_models_output():
    with handled("turned away by a comparison"):
        depth = torch.tensor([4.0, -1.0]).mul(torch.rand(2) + 1).sqrt()  # origin
        assert torch.where(depth > 0, 1.0, 0.0).tolist() == [1, 0]
    with handled("caught by the program's own test"):
        assert not accident()[0] < 1
    with blamed("domain_error", symptom="choice"):
        rows = torch.tensor([[4.0], [-1.0]]).mul(torch.rand(1) + 1).sqrt()  # origin
        (nn.Linear(1, 1)(rows) > 0).tolist()


def test_a_mean_of_values_that_are_all_missing_may_be_read_but_not_trained_on():
    with handled("all missing"):
        torch.full((3,), math.nan).nanmean().item()  # origin
    with blamed("division_by_zero", symptom="loss"):
        mean = torch.full((3,), math.nan).nanmean()  # origin
        (mean * torch.ones((), requires_grad=True)).backward()


def test_a_value_that_comes_back_from_numpy_is_followed():
    def round_trip():
        roots = (torch.arange(3) + torch.rand(3) - 1).sqrt()  # origin
        return torch.from_numpy(roots.cpu().numpy() * 2)

    with handled("handed to NumPy"):
        round_trip()[1:].tolist()
    with blamed("domain_error", symptom="read"):
        round_trip().tolist()
    with blamed("domain_error", symptom="read"):
        (torch.arange(3) + torch.rand(3) - 1).sqrt().cpu().numpy()  # origin


def test_a_nan_that_outlives_the_block_unused():
    with blamed("domain_error", symptom="unused"):
        result = accident() * 2
    with clean():
        result = accident()
        assert torch.cat([result, torch.ones(1)]).nansum().item() == 1


@pytest.mark.parametrize("scrub", [torch.nan_to_num, lambda x: torch.where(x.isnan(), 0, x)])
def test_scrubbing_is_harm_if_it_wipes_out_the_whole_tensor(scrub):
    with clean():
        scrub(torch.cat([accident(), torch.ones(1)])).tolist()
    with blamed("domain_error", symptom="scrubbed"):
        scrub(accident()).tolist()


@pytest.mark.parametrize("scrub", [torch.nan_to_num, lambda x: x.index_put_((x.isnan(),), torch.zeros(()))])
def test_a_single_number_or_a_ratio_of_counts_may_be_replaced_whole(scrub):
    def share(x):
        return x / x.sum()  # origin

    with handled("was replaced"):
        scrub(share(torch.rand(1).floor())).tolist()
    with handled("was replaced"):
        scrub(share(torch.zeros(3, dtype=torch.long).float())).tolist()
    with blamed("division_by_zero", symptom="scrubbed"):
        scrub(share((torch.rand(3) - 200).exp())).tolist()
    with blamed("division_by_zero", symptom="scrubbed"):
        scrub(share(torch.zeros(3, dtype=torch.long)) * torch.rand(3)).tolist()


def test_an_overflow_that_an_exponential_levels_into_a_wrong_number():
    with blamed("absorbed_overflow", symptom="absorbed", sync=True):
        squares = (torch.rand(4) + 300).half().square()  # origin
        (-squares / 300 / 300).exp().tolist()


@pytest.mark.parametrize(
    "norm",
    [
        lambda x: torch._weight_norm(x, torch.ones(1, 1), 0),  # origin
        lambda x: torch.renorm(x, 2, 0, 1.0),  # origin
    ],
)
def test_a_norm_that_overflows_inside_one_op(norm):
    with blamed("absorbed_overflow", sync=True):
        norm(torch.rand(1, 8) + 1e19).tolist()


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_a_norms_own_statistics_are_no_unseen_write():
    with blamed("singular_derivative"):
        x = torch.zeros(1, 8, dtype=torch.half, requires_grad=True)
        normed = nn.LayerNorm(8, eps=1e-12).half()(x)  # origin
        normed.sum().backward()
        x.grad.tolist()


def test_a_quotient_that_is_nan_has_absorbed_nothing():
    with handled("own test"):
        length = (torch.rand(3) + 3e19).square().sum().sqrt()  # origin
        assert (length.sin() / length).isnan()


def test_an_optimizer_of_other_weights_loses_no_step():
    other = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    with handled("own test"):
        x = torch.zeros((), requires_grad=True)
        assert not torch.autograd.grad(x.sqrt(), [x])[0].isfinite()  # origin
    assert not other.state


def test_a_learning_rate_that_is_nan_is_blamed_on_its_schedule():
    weight = nn.Parameter(torch.ones(2))
    with blamed("bad_input", symptom="weight") as trace:
        optimizer = torch.optim.AdamW([weight])
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: [1, math.nan, 1][step])  # origin
        for _ in range(2):
            weight.sum().backward()
            optimizer.step()
            schedule.step()
    assert trace.report.findings[0].explanation.startswith("The optimizer's learning rate")


def test_a_test_that_passes_or_only_selects_is_none():
    with clean():
        x = torch.cat([accident(), torch.ones(2)])
        assert not x.isnan().all()
        assert not x.isinf().any()
        assert x[~x.isnan()].sum().item() == 2
        assert torch.where(x > 0, x, 0).sum().item() == 2
        assert (~x.isnan() & (x > 0)).sum().item() == 2


@pytest.mark.parametrize(
    "choose",
    [
        lambda x: x.long(),
        lambda x: torch.zeros(4, dtype=torch.uint8).copy_(x),
        lambda x: x.argmax(),
        lambda x: x.topk(2).indices.tolist(),
        lambda x: torch.rand(4)[x.max(0).indices[None]],
        lambda x: (x > 0).float(),
        lambda x: x.sign(),
        lambda x: (x.round() == torch.ones(4)).sum().item(),
        lambda x: x.bool().tolist(),
        lambda x: x.nonzero().tolist(),
        lambda x: x.sum(dtype=torch.long).item(),
        lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, -128, 127),
        lambda x: F.grid_sample(torch.rand(1, 1, 2, 2), x.view(1, 1, 2, 2), align_corners=True).tolist(),
        lambda x: F.scaled_dot_product_attention(x.view(1, 1, 1, 4), *torch.rand(2, 1, 1, 3, 4)).tolist(),
    ],
)
def test_a_nan_may_not_decide(choose):
    with blamed("domain_error"):
        choose(accident())


def test_an_overflow_may_lose_a_choice_but_not_win_it():
    with clean():
        (torch.tensor([-300.0, 1.0]).half() * 300).argmax().item()
    with blamed("overflow", symptom="choice"):
        (torch.tensor([300.0, 1.0]).half() * 300).argmax().item()  # origin


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(
    "normalise",
    [
        lambda x, total: x * total.rsqrt(),
        lambda x, total: x / total.sqrt(),
        lambda x, total: x * total**-0.5,
        lambda x, total: total.clamp(max=torch.finfo(x.dtype).max * 0.98),
        lambda x, total: total.nan_to_num(),
    ],
)
def test_an_absorbed_overflow_that_changes_the_answer(normalise, dtype):
    with blamed("absorbed_overflow", symptom="absorbed"):
        x = (torch.rand(2, 4, dtype=dtype) + 2) * torch.finfo(dtype).max ** 0.5
        total = (x * x).mean(-1, keepdim=True)  # origin
        assert normalise(x, total).isfinite().all()


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: 1 / (1 + x.exp()),
        lambda x: x / (1 + (-x).exp()),
        lambda x: (x * x * x).tanh(),
        lambda x: (-x * x).exp(),
        lambda x: 1 / (1 + x * x),
        lambda x: x.exp().clamp(max=100),
    ],
)
def test_an_absorbed_overflow_that_does_not(formula):
    with clean() as trace:
        x = torch.tensor([-400.0, -12.0, 0.5, 400.0]) + torch.rand(4)
        assert torch.allclose(formula(x.half()).double(), formula(x.double()), rtol=1e-2, atol=2e-3)
    assert trace.report.ignored or trace.report.warnings


def normalised_rows():
    """The squares of the second row overflow, so it comes out as zeros."""
    x = torch.rand(3, 4) + torch.tensor([[1.0], [1e20], [1.0]])
    return x * (x * x).sum(1, keepdim=True).rsqrt()  # origin


def overwritten(rows, index, number):
    rows[index] = number
    return rows


def copied_into_a_buffer(rows):
    buffer = torch.zeros(2, 3, 4)
    buffer[1] = rows
    return buffer


LEAVE_OUT = {
    "where": lambda rows, row: torch.where(torch.arange(3)[:, None] == row, 1.0, rows * 2),
    "mask": lambda rows, row: rows[torch.arange(3) != row],
    "mark": lambda rows, row: overwritten(rows.T.exp().T, torch.arange(3) == row, math.nan).nansum(),
    "overwrite": lambda rows, row: overwritten(rows, row, 0) @ torch.ones(4),
    "slice": lambda rows, row: rows[1 - row :: 2].sum(),
    "view": lambda rows, row: rows[1 - row],
    "element": lambda rows, row: torch.tensor(rows[1 - row, 0].item()),
    "compare": lambda rows, row: rows[1 - row] > 0,
    "buffer": lambda rows, row: copied_into_a_buffer(rows)[1, 1 - row].sum(),
}


@pytest.mark.parametrize("leave_out", LEAVE_OUT.values(), ids=LEAVE_OUT)
def test_an_absorbed_overflow_is_no_harm_if_its_elements_are_left_out(leave_out):
    with handled("then left out", sync=True):
        leave_out(normalised_rows(), 1).tolist()
    with blamed("absorbed_overflow", symptom="absorbed", sync=True):
        leave_out(normalised_rows(), 0).tolist()


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize("leave_out", LEAVE_OUT.values(), ids=LEAVE_OUT)
def test_wrong_numbers_that_are_left_out_once_are_still_followed(leave_out):
    with handled("then left out"):
        leave_out(normalised_rows(), 1).tolist()
    with blamed("absorbed_overflow", symptom="absorbed"):
        rows = normalised_rows()
        leave_out(rows.clone(), 1).tolist()
        leave_out(rows, 0).tolist()


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize(
    "read",
    [*READS.values(), lambda x: torch.tensor([x[0], x[1]]), lambda x: torch.allclose(x, x)],
    ids=[*READS, "elements", "allclose"],
)
def test_a_wrong_number_may_not_leave(read):
    with blamed("absorbed_overflow", symptom="absorbed"):
        rows = normalised_rows()
        rows[0].tolist()
        read(rows[1])


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
def test_wrong_numbers_in_training():
    weight = nn.Parameter(torch.ones(4))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    with handled("then left out"):
        for _ in range(3):
            (normalised_rows() * weight)[[0, 2]].sum().backward()
            optimizer.step()
    with blamed("absorbed_overflow", symptom="absorbed"):
        for kept in ([0, 2], [0, 1]):
            (normalised_rows() * weight)[kept].sum().backward()
            optimizer.step()


def test_wrong_numbers_that_nothing_discards_are_harm():
    with blamed("absorbed_overflow", symptom="absorbed"):
        normalised_rows()


@pytest.mark.parametrize("index", [[True, False, True], [0, 2], slice(2), 1], ids=str)
def test_a_nan_number_that_is_multiplied_into_chosen_elements_may_be_a_mark(index):
    def marked():
        x = torch.rand(3, 2)
        x[index] *= math.nan  # origin
        return x

    with handled("may mark them as missing"):
        marked().tolist()
        marked().nansum().item()
    with blamed("misused_sentinel"):
        marked().mean().item()  # origin
    with blamed("bad_input"):
        x = torch.rand(3)
        x *= math.nan  # origin
        x.tolist()


def test_an_overflow_in_a_fused_optimizers_state(device):
    weight = nn.Parameter(torch.ones(4))
    optimizer = torch.optim.Adam([weight], fused=True)
    with blamed("overflow" if device == "cuda" else "absorbed_overflow", phase="optimizer"):
        (weight * 1e25).sum().backward()
        optimizer.step()  # origin


def test_a_gradient_that_nobody_reads():
    with blamed("singular_derivative", phase="backward", symptom="gradient") as trace:
        x = torch.zeros(3, requires_grad=True)
        x.sqrt().sum().backward()  # origin
    assert trace.report.findings[0].origin.op == "aten.sqrt"


def test_a_gradient_that_is_mended_before_the_step():
    x = nn.Parameter(torch.arange(3.0))
    optimizer = torch.optim.SGD([x], lr=0.1)
    with clean():
        x.sqrt().sum().backward()
        x.grad.nan_to_num_(0, 0, 0)
        optimizer.step()


def test_a_multiplied_loss_without_steps_is_no_loss_scaling():
    x = torch.ones(2, dtype=torch.half, requires_grad=True)
    with blamed("overflow", phase="backward"):
        ((x * 100).float().sum() * 1024).backward()  # origin
        x.grad.tolist()


def test_running_statistics_without_a_backward_pass():
    norm = nn.BatchNorm1d(4)
    with blamed("domain_error", symptom="buffer"), torch.no_grad():
        norm(accident().expand(3, 4) + torch.rand(3, 4))


@pytest.mark.parametrize("device", ["cpu", "late"], indirect=True)
@pytest.mark.parametrize(
    "op",
    [
        lambda x: torch.normal(torch.zeros(4), x),
        lambda x: torch.linalg.pinv(x.view(2, 2)),
        lambda x: torch._assert_async(x.isfinite().all()),
    ],
)
def test_an_op_that_fails_on_an_accident(op):
    with pytest.raises(RuntimeError), ts.trace(on_fault="record") as trace:
        op(accident())
    assert [finding.cause for finding in trace.report.findings] == ["domain_error"]
    assert not trace.report.warnings


@pytest.mark.parametrize("device", ["cpu", "late"], indirect=True)
@pytest.mark.parametrize("op", [torch.linalg.svd, torch.linalg.pinv, torch.linalg.cholesky, torch.linalg.eig])
def test_a_refusal_is_harm_only_if_it_ends_the_program(op):
    with handled("the program went on"), pytest.raises(RuntimeError):
        op(accident().view(2, 2))
    with pytest.raises(RuntimeError) as raised, ts.trace() as trace:
        op(accident().view(2, 2))
    assert [finding.symptom.kind for finding in trace.report.findings] == ["refusal"]
    assert "domain_error" in raised.value.__notes__[-1]


@pytest.mark.parametrize("device", ["cpu", "late"], indirect=True)
def test_a_caught_refusal_that_costs_every_step_is_harm():
    weight = nn.Parameter(torch.ones(2, 2))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    with blamed("domain_error", symptom="refusal"):
        for _ in range(2):
            try:
                loss = torch.linalg.svdvals((-weight).sqrt()).sum()  # origin
            except RuntimeError:
                continue
            loss.backward()
            optimizer.step()


def test_an_op_that_fails_for_another_reason():
    with clean(), pytest.raises(RuntimeError):
        accident() + torch.ones(3)


SAVES = {
    "scripted": (torch.jit.script, torch.jit.save),
    "traced": (lambda model: torch.jit.trace(model, torch.ones(2)), torch.jit.save),
    "exported": (lambda model: torch.export.export(model, (torch.ones(2),)), torch.export.save),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize(("convert", "write"), SAVES.values(), ids=SAVES)
def test_a_bad_model_is_caught_when_it_is_saved(convert, write, tmp_path):
    model = nn.Linear(2, 2)
    converted = convert(model)
    with clean():
        model.bias.detach().fill_(1).sqrt_()
        write(converted, io.BytesIO())
    for target in io.BytesIO(), tmp_path / "model.pt2":
        with pytest.raises(ts.NumericsError, match="saved") as raised, ts.trace():
            model.bias.detach().fill_(-1).sqrt_()
            write(converted, target)
    assert raised.value.report.warnings[0].what == f"{target} now holds the NaN"
    assert zipfile.ZipFile(target).testzip() is None


class Scaled(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factors = [factor]

    def forward(self, x):
        return x * self.factors[0]


def frozen(factor):
    return torch.jit.freeze(torch.jit.script(Scaled(factor).eval()))


SCRIPT_SAVES = {
    "frozen": lambda x, path: torch.jit.save(frozen(x), path),
    "frozen, to a buffer": lambda x, path: frozen(x).save_to_buffer(),
    "attribute": lambda x, path: torch.jit.script(nn.Sequential(Scaled(x))).save(path),
    "traced function": lambda x, path: torch.jit.trace(lambda y: y * x, torch.ones(4), check_trace=False).save(path),
    "flatbuffer": lambda x, path: torch.jit.save_jit_module_to_flatbuffer(frozen(x), path),
    "lite": lambda x, path: frozen(x)._save_for_lite_interpreter(path),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore:.*Lite Interpreter")
@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize("write", SCRIPT_SAVES.values(), ids=SCRIPT_SAVES)
def test_torchscripts_constants_and_attributes_are_saved_too(write, tmp_path):
    with clean():
        write(torch.rand(4).log(), str(tmp_path / "model.pt"))
    with blamed("domain_error", symptom="read"):
        write(accident(), str(tmp_path / "model.pt"))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch has no MKL-DNN")
@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize("use", [lambda module: module(torch.ones(1, 4, 2, 2)).tolist(), lambda m: m.save_to_buffer()])
def test_mkldnn_tensors_of_an_optimized_module_hide_nothing(use):
    with blamed("domain_error", symptom="read"):
        (accident().to_mkldnn() * 2).to_dense().tolist()
    model = nn.Conv2d(4, 4, 1).eval()
    with clean():
        use(torch.jit.optimize_for_inference(torch.jit.script(model)))
    with pytest.raises(ts.NumericsError), ts.trace():
        model.bias.detach().copy_(accident())
        use(torch.jit.optimize_for_inference(torch.jit.script(model)))


def test_to_dlpack_stays_what_it_was():
    def looks():
        return repr(to_dlpack), to_dlpack.__doc__, pickle.dumps(to_dlpack), torch.to_dlpack is to_dlpack

    before, own = looks(), to_dlpack.__self__
    with ts.trace(on_fault="record"), clean():
        assert torch.from_dlpack(to_dlpack(torch.ones(2) * 2)).tolist() == [2, 2] and looks() == before
        with pytest.raises((TypeError, RuntimeError)):
            to_dlpack("no tensor")
    assert to_dlpack.__self__ is own


def affine(channels):
    """cuDNN takes only a batch norm that has a weight and a bias."""
    return torch.ones(channels), torch.zeros(channels)


NORMS = {
    "layer": lambda x: F.layer_norm(x, (64,)),  # origin
    "group": lambda x: F.group_norm(x, 1),  # origin
    "rms": lambda x: F.rms_norm(x, (64,)),  # origin
    "instance": lambda x: F.instance_norm(x[None]),  # origin
    "batch": lambda x: F.batch_norm(x.T.contiguous(), None, None, *affine(len(x)), True),  # origin
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
def test_a_variance_that_overflows_inside_a_norm_is_absorbed(norm, dtype):
    signs = torch.tensor([[1.0, -1.0] * 32], dtype=dtype)
    with clean(sync=True) as trace:
        assert norm(signs.expand(64, 64) * 1e16).abs().min() > 0.9
    assert not trace.report.warnings
    # No square overflows, only their sum.
    with blamed("absorbed_overflow", symptom="absorbed", sync=True) as trace:
        assert not norm(signs * 8e18).any()
    assert not trace.report.warnings


def test_a_batch_norm_that_keeps_its_variance_is_judged_by_that():
    norm, huge = nn.BatchNorm1d(1), torch.tensor([[1e20], [-1e20]])
    with clean(sync=True) as trace:
        assert norm.eval()(huge).abs().min() > 9e19
    assert not trace.report.warnings
    with ts.trace(on_fault="record", sync=True) as trace:
        norm.train()(huge)
    assert [(finding.cause, finding.symptom.kind) for finding in trace.report.findings] == [("overflow", "buffer")]


def test_a_huge_operand_that_is_counted_after_its_norm_is_a_warning(device):
    with ts.trace(on_fault="record") as trace:
        F.layer_norm(torch.tensor([1e20, -1e20]), (2,))
    said = [finding.explanation for finding in trace.report.findings] + [note.what for note in trace.report.warnings]
    assert len(said) == 1 and "variance" in said[0]
    assert device == "cuda" or trace.report.verdict == {"cpu": "findings", "late": "clean"}[device]


def test_a_failed_check_gets_its_origin():
    with pytest.raises(ts.NumericsError) as raised, ts.trace():
        ts.check({"scores": accident() * 2})
    finding = raised.value.report.findings[0]
    assert (finding.cause, finding.symptom.kind, finding.origin.op) == ("domain_error", "check", "aten.log")
    assert "scores" in finding.symptom.what


def test_a_nan_that_an_op_would_refuse_is_found_first():
    with pytest.raises(ts.NumericsError, match="multinomial") as raised, ts.trace():
        torch.multinomial(accident().softmax(0), 1)
    assert raised.value.report.findings[0].cause == "domain_error"
    with pytest.raises(ts.NumericsError, match="binary_cross_entropy"), ts.trace():
        F.binary_cross_entropy(accident().sigmoid(), torch.ones(4))


@pytest.mark.parametrize("choose", [lambda x: x.topk(2), lambda x: x.max(0), lambda x: (-x).min(0)])
def test_overflowed_scores_that_tie_decide_a_choice(device, choose):
    with blamed("overflow", symptom="choice"):
        scores = torch.tensor([1.0, 300.0, 400.0, 500.0]).half().square()  # origin
        choose(scores).indices.tolist()


def test_overflowed_scores_that_lose_are_harmless(device):
    with clean():
        distances = torch.tensor([1.0, 2.0, 400.0, 500.0]).half().square()
        assert distances.topk(2, largest=False).indices.tolist() == distances.argsort()[:2].tolist() == [0, 1]


def test_a_table_with_one_bad_slot_may_go_through_numpy_element_by_element():
    with handled("NumPy", sync=True):
        table = (torch.arange(3) + torch.rand(3) - 1).sqrt().cpu()  # origin
        torch.from_numpy(np.array(list(table)))[1:].tolist()


def test_a_proposal_may_be_differentiated_and_then_rejected():
    position = torch.full((2,), 200.0, requires_grad=True)
    with handled("differentiated"):
        energy = position.exp().sum()  # origin
        torch.autograd.grad(energy, position)


def test_a_mean_of_accidents_that_skips_them_all_is_blamed_on_them():
    with blamed("domain_error"):
        accident().nanmean().item()


@pytest.mark.parametrize("skip", ["by a threshold", "by dropping the gradients", "for one of two optimizers"])
def test_other_ways_to_lose_a_step(skip):
    weight, other = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
    with blamed("domain_error" if "two" in skip else "singular_derivative", symptom="test"):
        optimizer, second = torch.optim.SGD([weight], lr=0.1), torch.optim.SGD([other], lr=0.1)
        for step in range(3):
            optimizer.zero_grad()
            loss = (weight * 0 + (1 if step != 1 else -1 if "two" in skip else 0)).sqrt().sum()  # origin
            if not loss.isnan():
                loss.backward()
                if weight.grad.norm() < 10:
                    optimizer.step()
                elif "dropping" in skip:
                    optimizer.zero_grad()
                    optimizer.step()
            if "two" in skip:
                other.sum().backward()
                second.step()


def test_another_input_does_not_stand_for_a_value_that_went_to_numpy():
    with blamed("domain_error", symptom="read"):
        (torch.arange(5) + torch.rand(5) - 1).sqrt().cpu().numpy()  # origin
        torch.from_numpy(np.float32([1, np.nan, 0])).nansum().item()


def test_a_frozen_models_output_may_not_decide_a_comparison():
    model = nn.Linear(1, 1).requires_grad_(False)
    with blamed("domain_error", symptom="choice"):
        (model(torch.tensor([[4.0], [-1.0]]).mul(torch.rand(1) + 1).sqrt()) > 0).tolist()  # origin


def test_births_beside_a_deliberate_infinity():
    with blamed("overflow", sync=True):
        distances = torch.cat([torch.rand(2) + 300, torch.full((2,), math.inf)]).half()
        (distances * distances)[:2].tolist()  # origin
    with blamed("division_by_zero", sync=True):
        mask = torch.zeros(3).masked_fill(torch.arange(3) == 2, -math.inf)
        scores = torch.arange(3).float().log()  # origin
        (scores + mask)[:2].mean().item()


def test_an_exponential_that_overflows_and_is_brought_back():
    with blamed("absorbed_overflow", sync=True):
        powers = (torch.rand(2) + 12).half().exp()  # origin
        powers.log().clamp(max=20).tolist()


def test_a_bound_that_is_a_nan_number():
    with ts.trace(on_fault="record") as trace:
        spoiled = math.isnan(torch.rand(3).clamp(max=math.inf - math.inf).sum().item())
    # PyTorch 2.8 ignores such a bound.
    named = [finding.explanation.startswith("A Python or NumPy number") for finding in trace.report.findings]
    assert named == [True] * spoiled
