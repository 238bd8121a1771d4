"""Healthy steps stay as they are, and a bad one is blamed and undone."""

import collections
import copy
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import tensorsan as ts
from guard.training import OPTIMIZERS, Run, batches, failure, mark_of, skipped

each_optimizer = pytest.mark.parametrize("optimizer", OPTIMIZERS)


@each_optimizer
def test_healthy_run_is_bit_identical(device, optimizer):
    ends = []
    for guarded in (False, True):
        run = Run(device, optimizer, dropout=0.3)
        step = run.guard()(run.step) if guarded else run.step
        ends.append(([step(batch).item() for batch in batches(6, device)], run.state(), torch.rand(1).item()))
    assert ends[0] == ends[1]
    assert copy.deepcopy(pickle.loads(pickle.dumps((run.model, run.optimizer))))


@each_optimizer
@pytest.mark.parametrize(("phase", "cause"), [("forward", "division_by_zero"), ("backward", "singular_derivative")])
def test_fault_is_blamed_and_changes_nothing(device, optimizer, phase, cause):
    run = Run(device, optimizer, dropout=0.3)
    step = run.guard()(run.step)
    *good, bad = batches(4, device, **{phase: 3})
    for batch in good:
        step(batch)
    before = run.state()
    report = failure(step, bad)
    (finding,) = report.findings
    assert (mark_of(finding), finding.origin.phase, finding.origin.step, finding.cause) == (phase, phase, 3, cause)
    assert finding.evidence and "0.weight.grad" in [row.name for row in report.tensors] and not report.unchecked
    assert run.state() == before
    assert not hasattr(run.optimizer, "found_inf")


def test_traceback_ends_at_the_guarded_call():
    with pytest.raises(ts.NumericsError) as caught:
        ts.guard()(torch.log)(-torch.ones(1))
    assert [entry.name for entry in caught.traceback][1:] == ["guarded"]


def test_origins_output_is_mapped(device):
    (finding,) = failure(ts.guard()(torch.sqrt), torch.tensor([[1.0, -1], [1, 1]], device=device)).findings
    assert finding.damage.cells == ((0, 1), (0, 0))


def test_bad_batch_is_named_and_mapped(device):
    run = Run(device)
    (finding,) = failure(run.guard()(run.step), *batches(1, device, input=0)).findings
    assert (finding.cause, finding.origin.tensor, finding.uncertain) == ("bad_input", "batch['x']", None)
    assert [(i, j) for i, row in enumerate(finding.damage.cells) for j, cell in enumerate(row) if cell] == [(3, 1)]


@each_optimizer
@pytest.mark.parametrize("loop", ["inside", "after", "continue"])
def test_skipping_a_batch_is_like_never_seeing_it(device, optimizer, loop, caplog):
    data = batches(9, device, input=2, forward=3, backward=6)
    plain, run = Run(device, optimizer), Run(device, optimizer)
    for place in (0, 1, 4, 5, 7, 8):
        plain.step(data[place])

    def backward(batch):
        loss = run.loss(batch)
        loss.backward()
        return loss

    step = run.guard(on_fault="skip", max_skips=2)(run.step if loop == "inside" else backward)
    results = []
    for batch in data:
        results.append(step(batch))
        if loop == "after" or (loop == "continue" and results[-1] is not None):
            nn.utils.clip_grad_norm_(run.model.parameters(), 1.0)
            run.optimizer.step()
            run.optimizer.zero_grad()
    assert [place for place, loss in enumerate(results) if loss is None] == [2, 3, 6]
    assert [report.findings[0].origin.step for report in skipped(caplog)] == [2, 3, 6]
    assert run.state() == plain.state()


def test_too_many_skips_in_a_row_raise():
    run = Run()
    step, (bad,) = run.guard(on_fault="skip", max_skips=2)(run.step), batches(1, forward=0)
    assert [step(bad), step(bad)] == [None, None]
    with pytest.raises(ts.NumericsError, match="Step 2 is past max_skips=2"):
        step(bad)
    assert not run.optimizer.state


@pytest.mark.parametrize("place", [0, 2, 3, 4, 5])
@pytest.mark.parametrize("update", ["inside", "after"])
def test_whole_accumulation_window_is_dropped(device, place, update):
    def train(run, data, decorate):
        def apply(number):
            if number % 3 == 2:
                run.optimizer.step()
                run.optimizer.zero_grad()

        @decorate
        def step(batch, number):
            run.loss(batch).backward()
            if update == "inside":
                apply(number)

        for number, batch in enumerate(data):
            step(batch, number)
            if update == "after":
                apply(number)
        return run.state()

    data, run = batches(9, device, backward=place), Run(device, "fused")
    others = [batch for number, batch in enumerate(data) if number // 3 != place // 3]
    assert train(run, data, run.guard(on_fault="skip")) == train(Run(device, "fused"), others, lambda step: step)


def scaled_step(run, scaler, device, *, clips):
    def backward(batch):
        with torch.autocast(device, torch.float16):
            loss = run.loss(batch)
        scaler.scale(loss).backward()
        return loss

    def update():
        if clips:
            scaler.unscale_(run.optimizer)
            nn.utils.clip_grad_norm_(run.model.parameters(), 1.0)
        scaler.step(run.optimizer)
        scaler.update()
        run.optimizer.zero_grad()

    return backward, update


@pytest.mark.parametrize(("optimizer", "clips"), [("adamw", True), ("fused", False)])
@pytest.mark.parametrize("inside", [True, False])
def test_loss_scale_overflows_are_no_faults(device, optimizer, clips, inside, caplog):
    data, ends = batches(14, device, forward=10), []
    for guarded in (False, True):
        run, scaler = Run(device, optimizer), torch.amp.GradScaler(device, 2.0**21)
        backward, update = scaled_step(run, scaler, device, clips=clips)
        step = (lambda batch: (backward(batch), update())) if inside else backward  # noqa: B023
        step = run.guard(scaler=scaler, on_fault="skip")(step) if guarded else step
        for batch in data if guarded else data[:10] + data[11:]:
            step(batch)
            if not inside:
                update()
        ends.append((run.state(), scaler.state_dict()))
    assert ends[0] == ends[1] and 1 < scaler.get_scale() < 2.0**20
    assert [(mark_of(report.findings[0]), report.findings[0].origin.step) for report in skipped(caplog)] == [
        ("forward", 10)
    ]


def test_loss_scale_that_collapses_is_a_fault(device):
    run, scaler = Run(device), torch.amp.GradScaler(device)
    backward, update = scaled_step(run, scaler, device, clips=True)
    step, (bad,) = run.guard()(lambda batch: (backward(batch), update())), batches(1, device, backward=0)
    for _ in range(29):
        step(bad)
    (finding,) = failure(step, bad).findings
    assert (finding.symptom.kind, mark_of(finding), finding.origin.step) == ("collapse", "backward", 29)


@pytest.mark.parametrize("on_fault", ["raise", "skip"])
def test_harm_by_the_update_always_raises_at_the_next_step(device, on_fault):
    # The rows that go bad are never read, so no loss or gradient would ever show them.
    model = nn.Embedding(10, 4).to(device, torch.float16)
    optimizer = torch.optim.Adam(model.parameters())

    @ts.guard(model, optimizer, on_fault=on_fault)
    def step(ids):
        model(ids).float().sum().backward()
        optimizer.step()  # update
        optimizer.zero_grad()

    step(ids := torch.tensor([0, 1], device=device))
    (finding,) = failure(step, ids).findings
    assert (mark_of(finding), finding.origin.phase, finding.origin.step) == ("update", "optimizer", 0)
    assert finding.cause == "epsilon_underflow" and "weights are harmed" in finding.explanation


def test_second_of_two_updates(device):
    first, second = Run(device), Run(device, "fused")

    @ts.guard([first.model, second.model], [first.optimizer, second.optimizer])
    def step(one, other):
        first.step(one)
        second.step(other)

    good, bad = batches(2, device, backward=1)
    step(good, good)
    before = second.state()
    report = failure(step, good, bad)
    assert mark_of(report.findings[0]) == "backward" and "that one stays" in report.warnings[0].what
    assert second.state() == before
    assert {float(state["step"]) for state in first.optimizer.state.values()} == {2}


@each_optimizer
def test_masks_in_buffers_and_weights_are_no_faults(device, optimizer, caplog):
    ends = []
    for guarded in (False, True):
        run = Run(device, optimizer, dropout=0.3)
        run.model.register_buffer("best", torch.zeros(2, device=device))
        run.model.register_buffer("ids", torch.arange(3.0, device=device).expand(2, 3))

        def step(batch, number, run=run):
            run.loss(batch).backward()
            if number == 5:
                run.model.best[0] = -math.inf
            if number % 2:
                run.optimizer.step()
                run.optimizer.zero_grad()
            return number

        step = run.guard()(step) if guarded else step
        assert [step(batch, number) for number, batch in enumerate(batches(10, device))] == list(range(10))
        ends.append(run.state())
    assert ends[0] == ends[1] and not caplog.records


def test_sparse_gradients_lazy_modules_and_new_groups(device):
    model = nn.Sequential(nn.Embedding(5, 3, sparse=True), nn.LazyBatchNorm1d(), nn.LazyLinear(1)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    late = nn.Parameter(torch.zeros(1, device=device))

    @ts.guard(model, optimizer)
    def step(ids):
        (model(ids).sum() + late.sqrt()).backward()  # origin
        optimizer.step()
        optimizer.zero_grad()

    step(ids := torch.tensor([0, 1, 1], device=device))
    step(ids)
    late.grad = None
    optimizer.add_param_group({"params": [late]})
    assert mark_of(failure(step, ids).findings[0]) == "origin"


def test_weights_that_move_or_thaw_are_followed(device):
    run = Run(device, "sgd")
    run.model[0].requires_grad_(False)
    step, (batch,) = run.guard()(run.step), batches(1, device)
    step(batch)
    run.model.double()[0].requires_grad_(True)
    run.optimizer.state.clear()
    batch["x"] = batch["x"].double()
    step(batch)
    run.model[0].bias.data = torch.full_like(run.model[0].bias, math.nan)
    assert failure(step, batch).findings[0].origin.tensor == "0.bias"


def test_failed_check_gets_its_origin():
    run = Run()
    step = run.guard()(lambda batch: ts.check(run.loss(batch), "loss").backward())
    assert mark_of(failure(step, *batches(1, forward=0)).findings[0]) == "forward"


def test_update_that_goes_unchecked_is_owned_up_to(caplog):
    run = Run()
    loss = run.guard()(run.loss)
    for batch in batches(2):
        loss(batch).backward()
        run.optimizer.step()
    assert "that update was not checked" in caplog.text


@pytest.mark.parametrize("given", [True, False])
def test_update_of_another_optimizer_is_owned_up_to_once(given, caplog):
    run, other = Run(), Run()
    step = (run.guard() if given else ts.guard())(lambda batch: (run.step(batch), other.step(batch)))
    list(map(step, batches(2)))
    assert caplog.text.count("optimizer (AdamW) that the guard was not given") == 1


def test_op_that_refuses_a_nan_before_any_look():
    run = Run()

    @run.guard()
    def step(batch):
        run.loss(batch).backward()
        nn.utils.clip_grad_norm_(run.model.parameters(), 1.0, error_if_nonfinite=True)
        raise ValueError("no NaN is involved")

    good, bad = batches(2, backward=1)
    assert mark_of(failure(step, bad).findings[0]) == "backward"
    with pytest.raises(ValueError, match="no NaN is involved"):
        step(good)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference(device, mode):
    model, calls = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 3)).to(device).eval(), []

    @ts.guard(model)
    def predict(x, temperature):
        calls.append(None)
        logits = model(x) / temperature  # origin
        return {"logits": logits.masked_fill(x > 0, -math.inf), "ids": x.long()}

    with mode():
        for _ in range(3):
            assert predict(torch.randn(4, 3, device=device), 1.0)["logits"].isinf().any()
        assert len(calls) == 4, "a mask is looked into once"
        (finding,) = failure(predict, torch.randn(4, 3, device=device), 0.0).findings
    assert (mark_of(finding), finding.symptom.what, finding.origin.step) == (
        "origin",
        "Inf in the result['logits']",
        None,
    )


class Prediction:
    def __init__(self, **fields):
        vars(self).update(fields)


RESULTS = {
    "result": lambda y: y.sum().item(),
    "result[0]": lambda y: (y.numpy()[::-1],),
    "result['rows']": lambda y: {"rows": y[None].tolist(), "tokens": [1, 2]},
    "result[2]": lambda y: [[1.0], [], y.tolist()],
    "result[1]['score']": lambda y: [{"score": 1.0}, {"label": "a", "score": y.numpy()[0]}],
    "result.state[0]": lambda y: Prediction(state={torch.ones(2): y}),
    "result[1]": lambda y: collections.deque([None, y]),
    "result[20000]": lambda y: [None] * 20_000 + [y],
    "result" + "[0]" * 12: lambda y: [[[[[[[[[[[[y]]]]]]]]]]]],
    "result.heads[0].scores": lambda y: Prediction(heads=[Prediction(scores=y)]),
}


@pytest.mark.parametrize(("path", "wrap"), RESULTS.items(), ids=RESULTS)
def test_result_is_counted_in_any_form(path, wrap):
    predict = ts.guard()(lambda x: wrap(x.sqrt()))  # origin
    predict(torch.ones(2))
    report = failure(predict, -torch.ones(2))
    assert (mark_of(report.findings[0]), report.findings[0].cause) == ("origin", "domain_error")
    assert [row.name for row in report.tensors] == [path]


def test_numbers_that_a_result_holds_on_purpose_pass():
    predict = ts.guard()(lambda x: {"best": math.inf, "scores": x.masked_fill(x < 0, -math.inf).numpy()})
    assert predict(torch.tensor([-1.0, 1.0]))["scores"].tolist() == [-math.inf, 1]


def test_mask_in_a_list_costs_one_replay_wherever_it_moves():
    runs = []
    predict = ts.guard()(lambda mask: runs.append(None) or torch.ones(3, 1).masked_fill(mask, -math.inf).tolist())
    assert [predict(mask)[row] for row, mask in enumerate(torch.eye(3, dtype=torch.bool)[..., None])] == [
        [-math.inf]
    ] * 3
    assert len(runs) == 4


@pytest.mark.parametrize("number", [math.inf, math.nan])
def test_number_that_no_replay_can_judge_passes_with_one_warning(number, caplog):
    data = iter(torch.ones(3, 2))
    evaluate = ts.guard()(lambda: {"sum": next(data).sum(), "best": number})
    assert [evaluate()["sum"] for _ in range(3)] == [2, 2, 2]
    assert caplog.text.count("result['best'] is not finite") == 1


def test_tensor_that_no_replay_can_judge_is_a_fault_beside_such_a_number():
    data = iter(-torch.ones(3, 2))
    (finding,) = failure(ts.guard()(lambda: (math.inf, next(data).sqrt()))).findings
    assert "cannot be replayed" in finding.explanation


def test_first_best_score_that_the_step_replaces_passes(caplog):
    scores = {"best": math.inf}

    @ts.guard()
    def evaluate(x):
        before, scores["best"] = scores["best"], min(scores["best"], x.sum().item())
        return before

    assert [evaluate(torch.ones(2)) for _ in range(2)] == [math.inf, 2]
    assert caplog.text.count("result is not finite") == 1


@pytest.mark.parametrize("told", [torch.Tensor.item, torch.Tensor.detach])
def test_own_loss_scaler_may_return_the_norm_that_made_it_skip(told):
    model, scales = nn.Linear(2, 1).half(), [2.0**20]
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    @ts.guard(model, optimizer)
    def step(x):
        (model(x).float().mean() * scales[-1]).backward()
        if not (norm := model.weight.grad.norm()).isfinite():
            scales.append(scales[-1] / 2)
            optimizer.zero_grad()
        return told(norm)

    assert step(torch.ones(2).half()) == math.inf and scales == [2.0**20, 2.0**19]


def test_threads_share_a_guard(device):
    halve = ts.guard()(lambda x: x / 2)
    with ThreadPoolExecutor(4) as pool:
        halves = pool.map(halve, torch.arange(200.0, device=device))
    assert [half.item() for half in halves] == [number / 2 for number in range(200)]


def test_divergence_names_the_layer_and_step_where_growth_began(device):
    model = nn.ModuleDict({name: nn.Linear(4, 1, bias=False) for name in ("calm", "wild")}).to(device)
    optimizer = torch.optim.SGD([{"params": layer.parameters()} for layer in model.values()], 0.001)
    x = torch.eye(4, device=device)

    @ts.guard(model, optimizer)
    def step():
        sum(layer(x).square().sum() for layer in model.values()).backward()
        optimizer.step()
        optimizer.zero_grad()

    def train():
        for number in range(400):
            optimizer.param_groups[1]["lr"] = 3.0 if number >= 300 else 0.001
            step()

    report = failure(train)
    (finding,), (gradients, weights) = report.findings, report.magnitudes
    assert finding.cause == "divergence" and "began at step 300 in the gradient of wild.weight" in finding.explanation
    assert finding.growth[0][0] == 300 and finding.growth[1][1] == pytest.approx(5 * finding.growth[0][1], rel=0.01)
    assert (gradients.layers, weights.what) == (("calm.weight", "wild.weight"), "weight")
    assert len(gradients.steps) == 256 and gradients.steps[-1] == finding.origin.step


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ts.guard(lambda: None), r"write @ts.guard\(model, optimizer\)"),
        (lambda: ts.guard(nn.Linear(1, 1), "adam"), "optimizer is a torch Optimizer or a list of them, not str"),
        (lambda: ts.guard(scaler=1024), "scaler is a torch.amp.GradScaler, not int"),
        (lambda: ts.guard(on_fault="record"), "not 'record'"),
        (lambda: ts.guard(max_skips=-1), "0 or more, not -1"),
        (lambda: ts.guard(dump=f"{__file__}/dumps"), "is a file"),
        (lambda: ts.guard()(lambda: (yield)), "cannot watch a generator"),
    ],
)
def test_wrong_calls(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()
