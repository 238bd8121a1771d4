"""A NaN that the model returns or chooses by, and that reaches no loss, gradient or weight."""

import copy
import functools
import math
import weakref

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter, EagerAndRecordGraphs
from torch._subclasses import FakeTensorMode
from torch.nn.utils import clip_grad_value_

import tensorsan as ts
from guard import training as small
from guard.training import batches, skipped
from tensorsan._guard.torch.logits import logits_among

FORMS = pytest.mark.parametrize("form", ["loop", "function"])


class Heads(nn.Module):
    """Only the first head is trained."""

    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 4)

    def forward(self, x, offset=0.0, bias=0.0, choose=torch.argmax):
        y = self.body(x)
        return {"y": y * (1 + choose(y.detach() + bias)), "metric": y.detach() + offset}


class Run:
    def __init__(self, form, device="cpu", wrap=lambda model: model, scaler=None):
        self.model, self.x = wrap(Heads().to(device)), torch.ones(2, 4, device=device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)
        self.scaler = scaler or torch.amp.GradScaler(device, enabled=False)
        self.guard = ts.guard(self.model, self.optimizer, on_fault="skip")
        # No method, since a cycle would leave the guard tracing later tests.
        self.step = functools.partial(self.guard(train) if form == "function" else train, copy.copy(self))


def train(run, x=None, before=lambda x: None, factor=1.0, after=lambda: None, **options):
    before(x := run.x if x is None else x)
    run.scaler.scale(run.model(x, **options)["y"].square().mean() * factor).backward()
    after()
    run.scaler.step(run.optimizer)
    run.scaler.update()
    run.optimizer.zero_grad()


def told(caplog):
    return [record.args[0] for record in caplog.records if "once for each line" in record.msg]


@FORMS
@pytest.mark.parametrize(("value", "word"), [(math.nan, "NaN"), (math.inf, "Inf"), (-math.inf, None)])
def test_head_that_is_only_a_metric(form, value, word, device, caplog):
    run = Run(form, device)
    for offset in (0.0, value, value):
        run.step(offset=offset)
        assert told(caplog) == [f"The model's output['metric'] holds {word}"] * bool(offset and word)
    assert not skipped(caplog)


@FORMS
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("gradients", [True, False])
@pytest.mark.parametrize("then", ["healthy", "faulty"])
def test_evaluation_between_steps(form, training, gradients, then, device, caplog):
    run = Run(form, device)
    run.step()
    with torch.set_grad_enabled(gradients):
        run.model.train(training)(run.x * math.nan)
    assert device == "cuda" or len(told(caplog)) == (not (training and gradients))
    run.model.train()
    run.step(factor=math.nan if then == "faulty" else 1.0)
    assert (len(told(caplog)), len(skipped(caplog))) == (1, then == "faulty")


def test_evaluation_that_no_step_follows(device, caplog):
    run = Run("loop", device)
    with run.guard:
        run.step()
        run.model(run.x, offset=math.nan)
    assert told(caplog) == ["The model's output['metric'] holds NaN"]


@FORMS
@pytest.mark.parametrize("training", [True, False])
def test_pseudo_labels_are_told_of_only_if_their_step_passes(form, training, device, caplog):
    run = Run(form, device)

    @torch.no_grad()
    def label(x):
        run.model.train(training)(x * spoil)["y"].argmax()
        run.model.train()

    for x, spoil, expected in ((1.0, 1.0, (0, 0)), (math.nan, 1.0, (0, 1)), (1.0, math.nan, (1, 1))):  # noqa: B007
        run.step(run.x * x, label)
        assert (len(told(caplog)), len(skipped(caplog))) == expected


@FORMS
def test_fault_at_a_new_line_is_told_once(form, device, caplog):
    run = Run(form, device)
    run.step(run.x * math.nan)
    run.step()
    run.step(run.x * math.nan)
    assert (told(caplog), len(skipped(caplog))) == ([], 2)


@FORMS
def test_step_that_the_scaler_skips(form, device, caplog):
    run = Run(form, device, scaler=torch.amp.GradScaler(device, 2.0**126))
    run.step(offset=math.inf, factor=1e3)
    assert (told(caplog), run.scaler.get_scale()) == ([], 2.0**125)


@FORMS
@pytest.mark.parametrize(
    ("op", "choose"),
    [
        ("argmax", lambda scores: scores.argmax()),
        ("argmin", lambda scores: scores.argmin()),
        ("topk", lambda scores: scores.topk(1).indices),
        ("max", lambda scores: scores.max(0).indices),
        ("min", lambda scores: scores.min(0).indices),
        ("sort", lambda scores: scores.argsort()),
    ],
)
def test_router_inside_the_model(form, op, choose, device, caplog):
    run = Run(form, device)
    for bias in (0.0, math.inf, -math.inf):
        run.step(bias=bias, choose=choose)
    with ts.ignore():
        run.step(bias=math.nan, choose=choose)
    choose(run.x * math.nan)
    assert told(caplog) == []
    run.step(bias=math.nan, choose=choose)
    assert (told(caplog), skipped(caplog)) == ([f"A NaN decides the model's {op}"], [])


@FORMS
def test_compiled_model_is_read_and_compiled_once(form, device, caplog):
    torch.compiler.reset()
    counter = CompileCounter()
    run = Run(form, device, lambda model: torch.compile(model, backend=counter, fullgraph=True))
    for offset in (0.0, math.nan, 0.0):
        run.step(offset=torch.tensor(offset, device=device))
    assert (told(caplog), counter.frame_count) == (["The model's output['metric'] holds NaN"], 1)


def test_output_of_a_subclass_is_read_and_not_kept(device, caplog):
    class Image(torch.Tensor):
        pass

    run = Run("loop", device)
    output = weakref.ref(run.model(run.x.as_subclass(Image), offset=math.nan)["metric"])
    assert output() is None
    run.step()
    assert told(caplog) == ["The model's output['metric'] holds NaN"]


@FORMS
@pytest.mark.parametrize("scaled", [False, True])
def test_inf_that_clipping_cuts_off(form, scaled, device, caplog):
    run = Run(form, device, scaler=torch.amp.GradScaler(device, 4.0, enabled=scaled))

    def clip():
        run_model.body.bias.grad[0] = value
        scaler.unscale_(optimizer)
        clip_grad_value_(run_model.parameters(), 1.0)

    run_model, scaler, optimizer = run.model, run.scaler, run.optimizer
    for value in (0.0, -math.inf):  # noqa: B007
        run.step(after=clip)
    assert told(caplog) == ["An Inf in the gradient of body.bias is cut off"] * (not scaled)
    assert ("The loss scaler skips step 1" in caplog.text, skipped(caplog)) == (scaled, [])


@FORMS
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_evaluation_that_spoils_running_statistics_costs_no_update(form, mode, device, caplog):
    run, plain, (bad, *data) = small.Run(device), small.Run(device), batches(4, device, input=0)
    guard = run.guard(on_fault="skip")
    step = guard(run.step) if form == "function" else run.step
    for batch in data:
        if batch is data[1]:
            with mode():
                run.model(bad["x"])
        step(batch)
        plain.step(batch)
    assert run.state() == plain.state() and not skipped(caplog) and "buffer 1.running_mean" in caplog.text


@FORMS
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_evaluations_before_the_first_update_and_soon_after_cost_none(form, mode, device, caplog):
    run, plain, (bad, *data) = small.Run(device), small.Run(device), batches(7, device, input=0)
    guard = run.guard(on_fault="skip")
    step = guard(run.step) if form == "function" else run.step
    for batch, x in zip(data, (bad["x"], bad["x"], data[0]["x"], None, bad["x"], None), strict=True):
        for each in () if x is None else (run,) if x is bad["x"] else (run, plain):
            with mode():
                each.model(x)
        step(batch)
        plain.step(batch)
    assert run.state() == plain.state() and not skipped(caplog) and caplog.text.count("buffer 1.running_mean") == 3


@pytest.mark.parametrize("choose", [torch.argmax, lambda scores: scores.long().sum() * 0])
def test_fault_that_passes_a_router_is_born_in_the_model(choose, device, caplog):
    run = Run("loop", device)
    with run.guard:
        run.step(run.x * math.nan, choose=choose)
    assert [(each.cause, each.symptom.kind) for each in skipped(caplog)[0].findings] == [("bad_input", "loss")]


def test_sort_that_leaves_nan_out(caplog):
    run = Run("loop")
    run.step(bias=torch.tensor([0, math.nan, 0, 0]), choose=lambda scores: scores.nanquantile(0.5))
    assert told(caplog) == []


def test_error_of_a_choice_has_no_more_frames():
    with Run("loop").guard, pytest.raises(RuntimeError, match="out of range") as caught:
        torch.ones(2).topk(9)
    assert len(caught.traceback) == 1


def test_calls_on_stand_ins_are_left_alone(caplog):
    run = Run("loop")

    def call(x):
        return run.model(x)["y"]

    jacobian = functools.partial(torch.autograd.functional.jacobian, call, run.x)
    for strategy in ("forward-mode", "reverse-mode"):
        torch.testing.assert_close(jacobian(vectorize=True, strategy=strategy), jacobian())
    run.step()
    with FakeTensorMode(allow_non_fake_inputs=True):
        call(torch.ones(2, 4))
    with run.guard:
        run.step(factor=math.nan)
    assert "The model's output is sound" in skipped(caplog)[0].findings[0].explanation


def compiled(function):
    torch.compiler.reset()
    recorder = EagerAndRecordGraphs()
    return torch.compile(function, backend=recorder, fullgraph=True), recorder.graphs


@pytest.mark.parametrize(
    ("mode", "values", "expected"),
    [
        (torch.enable_grad, (math.nan, 0.0), "The model's output holds NaN"),
        (torch.no_grad, (math.inf, 0.0), "The model's output holds Inf"),
    ],
)
def test_model_inside_a_compiled_evaluation(mode, values, expected, device, caplog):
    run = Run("function" if mode is torch.no_grad else "loop", device)
    evaluate, graphs = compiled(lambda offset, bias: run.model(run.x, offset, bias)["metric"])
    with mode():
        found = [evaluate(*torch.tensor(pair, device=device)) for pair in ((0.0, 0.0), (-math.inf, math.inf), values)]
        assert torch.equal(found[0], run.model(run.x)["metric"])
    run.guard.close()
    assert (told(caplog), len(graphs)) == ([expected], 1)


def test_model_in_a_compiled_branch_is_said_to_be_unread(caplog):
    model = nn.Linear(4, 4)
    with ts.guard(model, torch.optim.SGD(model.parameters())), torch.no_grad():
        compiled(lambda x: torch.cond(x.sum() > 0, model, torch.neg, (x,)).argmax())[0](torch.ones(4))
    assert caplog.text.count("inside a branch") == 1


def test_graph_that_trains_is_unchanged(caplog):
    run = Run("loop")

    def loss(x):
        with torch.no_grad():
            labels = run.model(x)["y"].argmax(-1)
        return nn.functional.cross_entropy(run.model(x)["y"], labels)

    codes = []
    for _ in range(2):
        function, graphs = compiled(loss)
        function(run.x), function(run.x)
        codes.append(graphs[0].code)
        run.guard.close()
    assert codes[0] == codes[1] and caplog.text.count("without gradients in a compiled graph that trains") == 1


def test_compiled_evaluation_is_unchanged_and_what_it_keeps_is_said_to_be_unread(caplog):
    model, codes = nn.Linear(4, 4), []
    guard = ts.guard(model, torch.optim.SGD(model.parameters()))
    for _ in range(2):
        evaluate, graphs = compiled(lambda x: model(x).argmax(-1))
        evaluate(torch.ones(2, 4)), evaluate(torch.ones(2, 4))
        codes.append(graphs[0].code)
        guard.close()
    assert codes[0] == codes[1] and caplog.text.count("keeps them to itself") == 1


def test_harm_by_a_step_without_hooks_is_told_at_the_end(caplog):
    run = small.Run()
    with run.guard():
        run.loss(*batches(1, backward=0)).backward()
        type(run.optimizer).step.__wrapped__(run.optimizer)
    assert "the weights hold NaN, and it has seen no update" in caplog.text


@pytest.mark.gpu
@FORMS
def test_rollouts_do_not_wait_for_the_gpu(form, caplog):
    run, idle = Run(form, "cuda"), []

    @torch.no_grad()
    def rollout(x):
        torch.cuda._sleep(10**9)
        for _ in range(10):
            run.model(x, offset=offset)
        idle.append(torch.cuda.current_stream().query())

    for offset in (0.0, 0.0, math.nan):  # noqa: B007
        run.step(before=rollout)
    assert (idle[1:], len(told(caplog))) == ([False, False], 1)


@pytest.mark.gpu
def test_more_calls_than_the_queue_holds(caplog):
    run = Run("loop", "cuda")
    outputs = [run.x] * 9000 + [run.x * math.nan]
    run.model.forward = lambda: outputs
    with run.guard:
        run.model()
    assert told(caplog) == ["The model's output[9000] holds NaN"]


@pytest.mark.gpu
def test_model_that_chooses_can_be_captured(caplog):
    run = Run("loop", "cuda")
    with torch.no_grad():
        expected = run.model(run.x)["y"]
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            found = run.model(run.x)["y"]
    graph.replay()
    run.step()
    assert torch.equal(found, expected) and told(caplog) == []
    assert caplog.text.count("since it is in a CUDA graph") == 1


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_evaluation_under_inductor_is_read_and_keeps_its_bits(mode, caplog):
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)).cuda().bfloat16()
    x = torch.randn(256, 64, device="cuda").bfloat16()

    def results():
        torch.compiler.reset()
        evaluate = torch.compile(lambda x: model(x), mode=mode)
        with torch.no_grad():
            return [evaluate(each).clone() for each in (x, x, x, x * math.nan)][:3]

    plain = results()
    with ts.guard(model, torch.optim.SGD(model.parameters())):
        assert all(map(torch.equal, results(), plain))
    assert told(caplog) == ["The model's output holds NaN"]


def test_model_may_return_a_parameter_that_has_no_values_yet():
    class Lazy(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x), torch.nn.parameter.UninitializedParameter()

    model = Lazy(2, 2)
    with ts.guard(model, torch.optim.SGD(model.parameters())):
        assert torch.nn.parameter.is_lazy(model(torch.ones(2))[1])


def test_logits_of_a_language_model_are_left_to_its_loss():
    import transformers

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=8, n_embd=8, n_layer=1, n_head=1))
    ids = torch.ones(2, 4, dtype=torch.long)
    with torch.autocast("cpu"):
        output = model(ids, labels=ids, output_hidden_states=True, num_items_in_batch=6)
    wide, part = output.logits.float(), output.logits[:, :2]
    assert logits_among([output.loss, output.logits, wide, part, *output.hidden_states]) == {
        id(output.logits),
        id(wide),
    }
    assert not logits_among([output.logits])


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_bad_logit_in_an_ignored_row_is_a_fault(value):
    class Classifier(nn.Linear):
        def forward(self, offset):
            logits = super().forward(torch.ones(2, 2)) + offset
            return nn.functional.cross_entropy(logits, torch.tensor([0, -100])), logits

    model = Classifier(2, 2)
    optimizer = torch.optim.SGD(model.parameters())
    with ts.guard(model, optimizer), pytest.raises(ts.NumericsError):
        for last in (0.0, 0.0, 0.0, value):
            model(torch.tensor([[0, 0], [0, last]]))[0].backward()
            optimizer.step()
