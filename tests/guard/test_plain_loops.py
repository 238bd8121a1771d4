"""`ts.guard(model, optimizer)` beside a loop that is left as it is."""

import copy
import gc
import io
import linecache
import math
import re
import weakref

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import StepLR

import tensorsan as ts
from guard.training import OPTIMIZERS, Run, batches, failure, mark_of, skipped

each_optimizer = pytest.mark.parametrize("optimizer", OPTIMIZERS)


class Net(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(dropout), nn.Tanh(), nn.Linear(8, 2))

    def forward(self, x, divisor, factor):
        y = self.body(x).float() / divisor  # forward
        return (y.square() * factor).sqrt()  # backward


class Loop(Run):
    """Its faults are born inside the model. Those of `Run` are born in the loss."""

    def __init__(self, device="cpu", optimizer="adamw", dropout=0.0):
        torch.manual_seed(0)
        self.model = Net(dropout).to(device)
        self.optimizer = OPTIMIZERS[optimizer](self.model.parameters())

    def loss(self, batch):
        output = self.model(**batch)  # call
        return (output - 1).square().mean()


def train(run, data):
    for batch in data:
        run.step(batch)
    return run.state()


def lines_between(finding):
    """The text of the first two lines that the explanation names."""
    found = re.search(r"between (\S+):(\d+) and (\S+):(\d+)", finding.explanation)
    return [linecache.getline(found[file], int(found[file + 1])).strip() for file in (1, 3)]


@each_optimizer
def test_healthy_run_is_bit_identical_and_saves_the_same_bytes(device, optimizer, caplog):
    ends = []
    for guarded in (False, True):
        run = Loop(device, optimizer, dropout=0.3)
        if guarded:
            run.guard()
        state = train(run, batches(40, device))
        torch.save((copy.deepcopy(run.model), run.optimizer), saved := io.BytesIO())
        ends.append((state, torch.rand(1).item(), b"tensorsan" in saved.getvalue()))
    assert ends[0] == ends[1] and not caplog.records


@each_optimizer
@pytest.mark.parametrize(("phase", "cause"), [("forward", "division_by_zero"), ("backward", "singular_derivative")])
def test_fault_in_the_model_has_its_line_and_changes_nothing(device, optimizer, phase, cause):
    run, (*good, bad) = Loop(device, optimizer, dropout=0.3), batches(4, device, **{phase: 3})
    run.guard()
    before = train(run, good)
    (finding,) = failure(run.step, bad).findings
    assert (mark_of(finding), finding.origin.phase, finding.origin.step, finding.cause) == (phase, phase, 3, cause)
    assert finding.symptom.source == "loss.backward()" and not finding.uncertain
    assert [frame.function for frame in finding.stack if frame.user][-3:] == ["step", "loss", "forward"]
    assert run.state() == before != train(run, good)


def test_bad_input_is_named_at_the_call_and_not_at_the_update(device):
    run = Loop(device)
    run.guard()
    (finding,) = failure(train, run, batches(2, device, input=1)).findings
    assert (finding.cause, finding.origin.tensor) == ("bad_input", "x")
    assert lines_between(finding) == ["self.optimizer.step()", "output = self.model(**batch)  # call"]


def test_fault_in_a_library_model_is_put_on_the_line_that_calls_it():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)).half()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    nn.init.constant_(model[0].weight, 300)
    ts.guard(model, optimizer)
    output = model(torch.full((1, 2), 300.0).half())  # call
    output.float().sum().backward()
    (finding,) = failure(optimizer.step).findings
    assert (mark_of(finding), finding.origin.module, finding.cause) == ("call", "0", "overflow")


@each_optimizer
@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_fault_outside_the_model_has_its_lines_and_the_next_one_its_line(device, optimizer, phase, caplog):
    data, run = batches(8, device, **{phase: 2}), Run(device, optimizer)
    with run.guard(on_fault="skip"):
        state = train(run, [*data[:5], data[2], data[2], *data[5:]])
    (first,), (second,), (third,) = (report.findings for report in skipped(caplog))
    assert (first.cause, first.origin.step) == ("outside_model", 2)
    assert lines_between(first) == ['y = self.model(batch["x"]).float()', "loss.backward()"]
    assert (mark_of(second), second.origin.phase, second.origin.step) == (phase, phase, 5)
    assert (mark_of(third), third.origin.step) == (phase, 6)
    assert state == train(Run(device, optimizer), data[:2] + data[3:])


@each_optimizer
@pytest.mark.parametrize("place", [0, 2, 3, 4, 5])
def test_skipping_is_like_never_seeing_the_window_also_for_the_schedules(device, optimizer, place):
    def accumulate(data, guarded):
        run = Loop(device, optimizer)
        each_step, each_epoch = StepLR(run.optimizer, 1, 0.5), StepLR(run.optimizer, 1, 0.1)
        if guarded:
            run.guard(on_fault="skip")
        for _ in range(2):
            for number, batch in enumerate(data):
                run.loss(batch).backward()
                if number % 3 == 2:
                    run.optimizer.step()
                    run.optimizer.zero_grad()
                    each_step.step()
            each_epoch.step()
        return run.state(), run.optimizer.param_groups[0]["lr"]

    data = batches(9, device, forward=place)
    others = [batch for number, batch in enumerate(data) if number // 3 != place // 3]
    assert accumulate(data, guarded=True) == accumulate(others, guarded=False)


def test_bad_micro_batch_is_kept_although_the_others_are_too_large_to_keep():
    model = nn.Sequential(nn.AdaptiveAvgPool1d(1), nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    ts.guard(model, optimizer)
    alive = weakref.WeakValueDictionary()
    for number in range(6):
        x = alive[number] = torch.full((1, 5 << 20), math.nan if number == 3 else 1.0)
        model(x).sum().backward()
    assert sorted(alive) == [3, 5]
    assert failure(optimizer.step).findings[0].origin.tensor == "input"


@pytest.mark.parametrize(("optimizer", "clips"), [("adamw", True), ("fused", False)])
def test_loss_scaler_is_found_and_its_overflows_are_no_faults(device, optimizer, clips, caplog):
    data, ends = batches(14, device, forward=10), []
    for guarded in (False, True):
        run, scaler = Loop(device, optimizer), torch.amp.GradScaler(device, 2.0**23)
        if guarded:
            run.guard(on_fault="skip")
        for batch in data if guarded else data[:10] + data[11:]:
            with torch.autocast(device, torch.float16):
                loss = run.loss(batch)
            scaler.scale(loss).backward()
            if clips:
                scaler.unscale_(run.optimizer)
                nn.utils.clip_grad_norm_(run.model.parameters(), 1.0)
            scaler.step(run.optimizer)
            scaler.update()
            run.optimizer.zero_grad()
        ends.append((run.state(), scaler.state_dict()))
    assert ends[0] == ends[1] and scaler.get_scale() < 2.0**22
    assert [(mark_of(each.findings[0]), each.findings[0].origin.step) for each in skipped(caplog)] == [("forward", 10)]


class Momentum(torch.optim.Optimizer):
    """It takes a missing gradient for zero, as several published optimizers do."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            velocity = self.state[weight].setdefault("velocity", torch.zeros_like(weight))
            weight.sub_(velocity.mul_(0.9).add_(0 if weight.grad is None else weight.grad), alpha=0.01)


@pytest.mark.parametrize("scheduled", [False, True])
@pytest.mark.parametrize("form", ["bare", "decorator"])
def test_optimizer_that_needs_no_gradient_is_held_back_too(form, scheduled):
    def run_on(data, guarded):
        run = Loop()
        run.optimizer = Momentum(run.model.parameters())
        if scheduled:
            StepLR(run.optimizer, 1)
        backward = lambda batch: run.loss(batch).backward()  # noqa: E731
        guard = guarded and run.guard(on_fault="skip")
        backward = guard(backward) if guard and form == "decorator" else backward
        for batch in data:
            backward(batch)
            run.optimizer.step()
            run.optimizer.zero_grad()
        return run.state()

    data = batches(5, forward=2)
    assert run_on(data, guarded=True) == run_on(data[:2] + data[3:], guarded=False)


def test_two_optimizers_of_one_loss_skip_together(caplog):
    def run_on(data, guarded):
        run = Loop()
        weights = list(run.model.parameters())
        optimizers = torch.optim.SGD(weights[:2], 0.1, momentum=0.9), torch.optim.AdamW(weights[2:])
        if guarded:
            ts.guard(run.model, optimizers, on_fault="skip")
        for batch in data:
            run.loss(batch).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        return run.state()

    data = batches(5, backward=2)
    assert run_on(data, guarded=True) == run_on(data[:2] + data[3:], guarded=False)
    assert len(skipped(caplog)) == 1


def test_another_models_fault_and_one_that_the_loop_discards_cost_no_update(caplog):
    run, other, (bad, *good) = Loop(), Loop(), batches(4, backward=0)
    run.model.eval()
    run.guard()
    for batch in good:
        (run.loss(bad) * math.nan).backward()
        run.optimizer.zero_grad()
        run.loss(batch).backward()
        (other.loss(bad) * math.nan).backward()
        run.optimizer.step()
        run.optimizer.zero_grad()
    assert not caplog.records and run.optimizer.state[run.model.body[0].bias]["step"] == 3


def test_closure_is_checked_before_the_update():
    run, (good, bad) = Loop(), batches(2, forward=1)
    run.guard()
    run.optimizer.step(lambda: run.loss(good).backward())
    before = run.state()
    assert mark_of(failure(run.optimizer.step, lambda: run.loss(bad).backward()).findings[0]) == "forward"
    assert run.state() == before


def test_parts_are_replayed_if_the_model_itself_is_never_called():
    run, (bad,) = Loop(), batches(1, forward=0)
    ts.guard(nn.ModuleDict({"net": run.model}), run.optimizer)
    assert mark_of(failure(run.step, bad).findings[0]) == "forward"


def test_model_is_found_from_the_optimizer_alone():
    run, (good, bad) = Loop(), batches(2, forward=1)
    ts.guard(optimizer=run.optimizer)
    before = train(run, [good])
    report = failure(run.step, bad)
    assert "body.0.weight.grad" in [row.name for row in report.tensors] and run.state() == before


def test_masks_in_outputs_and_buffers_are_no_faults(caplog):
    class Masked(nn.Linear):
        def forward(self, x):
            self.best = torch.full((2,), -math.inf)
            return super().forward(x).masked_fill(x < -1, -math.inf)

    model = Masked(4, 4)
    model.register_buffer("best", torch.zeros(2))
    optimizer, x = torch.optim.AdamW(model.parameters()), torch.tensor([[1.0, -2, 3, 0]])
    ts.guard(model, optimizer)
    model(x).softmax(-1)[0, 0].backward()
    optimizer.step()
    assert optimizer.state[model.bias]["step"] == 1 and not caplog.records
    (model(x).softmax(-1)[0, 0] * 0).sqrt().backward()
    assert failure(optimizer.step).findings[0].cause == "outside_model"


@pytest.mark.parametrize("way", ["wrapper", "in place", "whole loss"])
def test_compiled_model_has_the_same_graphs_and_is_protected(way):
    def graphs_of(guarded):
        torch.compiler.reset()
        run, graphs = Loop(), []

        def backend(graph, inputs):
            graphs.append([str(node.target) for node in graph.graph.nodes])
            return graph

        if guarded:
            run.guard()
        if way == "wrapper":
            run.model = torch.compile(run.model, backend=backend, fullgraph=True)
        elif way == "in place":
            run.model.compile(backend=backend, fullgraph=True)
        else:
            run.loss = torch.compile(run.loss, backend=backend, fullgraph=True)
        return run, (train(run, batches(3)), graphs)

    (_, plain), (run, guarded) = graphs_of(guarded=False), graphs_of(guarded=True)
    assert plain == guarded
    (finding,) = failure(train, run, batches(1, forward=0)).findings
    assert run.state() == plain[0]
    assert "not all seen" in finding.explanation if way == "whole loss" else mark_of(finding) == "forward"


def test_optimizer_and_model_are_freed_without_the_collector():
    run = Loop()
    run.guard()
    train(run, batches(2))
    held = [weakref.ref(each) for each in (run.model, run.optimizer, run.model.body[0].weight)]
    gc.disable()
    try:
        del run
        assert [each() for each in held] == [None] * 3
    finally:
        gc.enable()


def test_block_guards_only_itself_and_a_second_guard_replaces_the_first(caplog):
    run, (bad,) = Loop(), batches(1, forward=0)
    run.guard()
    with run.guard(on_fault="skip"):
        run.step(bad)
    assert len(skipped(caplog)) == 1
    run.step(bad)
    assert run.model.body[0].weight.isnan().all()


@pytest.mark.parametrize("end", ["block", "freed"])
def test_harm_by_the_last_update_is_told(end, caplog):
    def last_update():
        model = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        guard = ts.guard(model, optimizer)
        for rate in [0.1] * 21 + [math.inf]:
            optimizer.param_groups[0]["lr"] = rate
            model(torch.ones(2)).backward()
            optimizer.step()  # update
        if end == "block":
            guard.close()

    (finding,) = (failure(last_update) if end == "block" else (last_update(), *skipped(caplog))[-1]).findings
    assert (mark_of(finding), finding.origin.step) == ("update", 21)


def test_guard_that_protects_nothing_says_so(caplog):
    run = Loop()
    ts.guard(run.model)
    assert "protects nothing" in caplog.text
    with pytest.raises(TypeError, match="needs the optimizer"), ts.guard(run.model):
        pass
    ts.guard(run.model, run.optimizer)
    for batch in batches(10):
        run.loss(batch).backward()
        run.optimizer.zero_grad()
    assert caplog.text.count("no optimizer of the guard's has stepped") == 1


def test_optimizer_that_steps_inside_backward_is_refused_at_its_first_step():
    run = Loop()
    run.guard()
    run.model.body[0].weight.register_post_accumulate_grad_hook(lambda _: run.optimizer.step())
    with pytest.raises(ts.TensorsanError, match="steps inside the backward pass"):
        run.loss(*batches(1)).backward()


@pytest.mark.parametrize("form", ["bare", "decorator"])
@pytest.mark.parametrize(("optimizer", "options", "number"), [("adamw", {}, 7), ("sgd", {"first_step": 50}, 52)])
def test_steps_keep_their_numbers_across_a_resume(form, optimizer, options, number):
    first, run = Loop(optimizer=optimizer), Loop(optimizer=optimizer)
    train(first, batches(5))
    guard = run.guard(**options)
    run.optimizer.load_state_dict(first.optimizer.state_dict())
    step = guard(run.step) if form == "decorator" else run.step
    assert failure(list, map(step, batches(3, forward=2))).findings[0].origin.step == number


def test_faults_and_health_reach_tensorboard(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path) as writer:

        def track(event):
            for name, value in event.figures.items():
                writer.add_scalar(f"guard/{name}", value, event.step)
            if event.report:
                writer.add_text(f"guard/{event.kind}", str(event.report), event.step)

        run = Loop()
        run.guard(on_fault="skip", callback=track)
        train(run, batches(6, forward=4))
    board = EventAccumulator(str(tmp_path)).Reload()
    assert [(each.step, each.value) for each in board.Scalars("guard/skipped_steps")] == [(4, 1)]
    assert board.Scalars("guard/update_lost")[0].value < 0.01
    assert b"division_by_zero" in board.Tensors("guard/fault/text_summary")[0].tensor_proto.string_val[0]


def test_tracker_that_fails_hides_no_finding(caplog):
    run = Loop()
    run.guard(callback=lambda event: 1 / 0)
    assert mark_of(failure(train, run, batches(2, forward=1)).findings[0]) == "forward"
    assert "callback raised ZeroDivisionError" in caplog.text


@each_optimizer
@pytest.mark.parametrize("form", ["bare", "decorator"])
@pytest.mark.parametrize("on_fault", ["raise", "skip"])
@pytest.mark.parametrize("figure", ["loss", "norm", "gradient"])
def test_each_figure_of_a_spike_is_seen_before_the_update(device, optimizer, form, on_fault, figure, caplog):
    """On a GPU, a fused update is called off by the census, and is made after all if the spike is only a warning."""

    def run_on(numbers, guarded):
        run, data = Loop(device, optimizer), batches(22, device)

        def step(batch, is_bad):
            loss = run.loss(batch)
            steep = (loss - loss.detach()) * (1e6 if is_bad and figure != "loss" else 0)
            (loss + steep + (1e6 if is_bad and figure == "loss" else 0)).backward()
            if figure == "norm":
                nn.utils.clip_grad_norm_(run.model.parameters(), 1.0)
            run.optimizer.step()
            run.optimizer.zero_grad()

        guard = guarded and run.guard(on_fault=on_fault)
        step = guard(step) if guard and form == "decorator" else step
        for number in numbers:
            step(data[number], number == 20)
        return run.state()

    kept = [number for number in range(22) if number != 20 or on_fault == "raise"]
    assert run_on(range(22), guarded=True) == run_on(kept, guarded=False)
    (finding,) = skipped(caplog)[0].findings
    assert (finding.symptom.kind, finding.origin.step) == ("spike", 20) and figure in finding.symptom.what


@pytest.mark.parametrize(("harm", "found_at"), [("unread row", 9), ("read row", 4), ("huge rate", 4)])
def test_large_weights_are_read_seldom_but_at_once_after_a_fault_or_an_unsafe_update(
    device, harm, found_at, monkeypatch
):
    monkeypatch.setattr("tensorsan._guard.torch.weight_checks.LEAST_BYTES", 0)
    model, ids = nn.Embedding(4, 2).to(device), torch.tensor([0], device=device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    ts.guard(model, optimizer, on_fault="skip")

    def loop():
        for number in range(20):
            optimizer.param_groups[0]["lr"] = math.inf if (harm, number) == ("huge rate", 3) else 0.01
            model(ids).sum().backward()
            optimizer.step()
            if number == 3 and harm != "huge rate":
                model.weight.data[int(harm == "unread row")] = math.nan

    (finding,) = failure(loop).findings
    assert finding.origin.tensor == "weight" and optimizer.state[model.weight]["step"] == found_at


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_model_can_be_scripted_traced_and_exported_while_it_is_guarded():
    run, x = Run(), torch.ones(2, 4)
    with run.guard():
        train(run, batches(2))
        model = run.model.eval()
        copies = torch.jit.script(model), torch.jit.trace(model, x), torch.fx.symbolic_trace(model)
        assert all(torch.equal(each(x), model(x)) for each in (*copies, torch.export.export(model, (x,)).module()))


def test_guard_that_waits_while_another_loop_trains_says_nothing(caplog):
    waiting, run = Loop(), Loop()
    with waiting.guard(), run.guard():
        train(run, batches(12))
    assert not caplog.records
