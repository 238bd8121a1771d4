"""Inside CUDA graphs: on a GPU, and emulated on the CPU."""

import contextlib
import gc
import math

import pytest
import torch
from torch import nn

import tensorsan as ts
from pytorch import emulated_graphs
from pytorch.emulated_graphs import captured
from tensorsan._census import cuda, downloads
from tensorsan._frontends.torch import graph_replays
from tensorsan._trace.options import TraceOptions
from tensorsan._tracers.torch import Tracer
from tracing import blamed, clean, handled

pytestmark = pytest.mark.parametrize("device", ["late", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)


@pytest.fixture(autouse=True)
def emulator(device, monkeypatch):
    return emulated_graphs.install(monkeypatch) if device == "late" else None


@pytest.fixture
def busy(emulator):
    """No replay that is launched in the block finishes in it."""

    @contextlib.contextmanager
    def block():
        if emulator is None:
            torch.cuda._sleep(2_000_000_000)
            yield
            assert not torch.cuda.current_stream().query()
        else:
            emulator.held = True
            try:
                yield
            finally:
                emulator.held = False

    return block


@pytest.fixture
def unfolded(monkeypatch):
    """The replays that were turned into records."""
    found, emit = [], graph_replays.Replay._emit_ops
    monkeypatch.setattr(graph_replays.Replay, "_emit_ops", lambda replay: found.append(replay.when) or emit(replay))
    return found


def root_of(x):
    y = (x - 1).sqrt()  # origin
    return y.mul_(2)


def test_a_healthy_graph_is_clean_and_makes_no_records(unfolded):
    with clean():
        x = torch.rand(8) + 1
        graph, y = captured(lambda: root_of(x))
        for _ in range(3):
            x.add_(1)
            graph.replay()
            assert torch.equal(y, root_of(x))
    assert not unfolded


def test_the_op_is_named_with_the_counts_of_its_replay():
    with blamed("domain_error", symptom="read") as trace:
        x = torch.rand(8) + 1
        graph, y = captured(lambda: root_of(x))
        graph.replay()
        x[2:5] = 0
        graph.replay()
        (y + 1).tolist()
    finding = trace.report.findings[0]
    assert (finding.origin.op, finding.values.nan, finding.values.first_bad) == ("aten.sqrt", 3, (2,))
    assert not trace.report.unchecked


def test_replays_in_flight_keep_their_own_results(busy):
    with blamed("domain_error") as trace:
        x, total = torch.rand(8) + 1, torch.zeros(8)
        good, bad = x.clone(), x * (torch.arange(8) != 3)
        graph, y = captured(lambda: root_of(x))
        for batches in ([good], [good, bad, good, good]):
            with busy() if len(batches) > 1 else contextlib.nullcontext():
                for batch in batches:
                    x.copy_(batch)
                    graph.replay()
                    total += y
        total.tolist()
    assert trace.report.findings[0].values.nan == 1


def test_a_result_is_counted_before_it_is_overwritten():
    def work():
        y = 1 / x  # origin
        scaled = y * 2
        y.fill_(1)
        return scaled

    with blamed("division_by_zero"):
        x = torch.rand(8) + 1
        graph, y = captured(work)
        x[1] = 0
        graph.replay()
        y.tolist()


def test_a_graph_is_not_blamed_for_its_input():
    with blamed("division_by_zero"):
        x = torch.rand(8) + 1
        graph, y = captured(lambda: x.sqrt() + 1)
        graph.replay()
        x.copy_(torch.rand(8) / 0)  # origin
        graph.replay()
        y.tolist()


def test_a_bad_weight_is_named():
    layer = nn.Linear(4, 4).requires_grad_(False)
    layer.weight[1, 1] = math.nan
    with ts.trace(on_fault="record") as trace:
        x = torch.rand(2, 4)
        graph, y = captured(lambda: layer(x), warm_up=x.is_cuda)
        graph.replay()
        y.tolist()
    assert (trace.report.findings[0].cause, trace.report.findings[0].origin.tensor) == ("bad_weight", "weight")


def test_a_value_is_followed_from_graph_to_graph_in_a_pool():
    with blamed("domain_error"):
        x = torch.rand(8) + 1
        first, y = captured(lambda: root_of(x))
        second, z = captured(lambda: (y * 3).sum(), first.pool())
        for shift in (0, -1):
            x += shift
            first.replay()
            second.replay()
        z.item()


def test_a_value_stays_in_a_large_cache():
    def work():
        cache.index_copy_(0, position, root_of(x))
        return cache[:4].index_select(0, wanted).sum()

    with blamed("domain_error") as trace:
        cache, x = torch.zeros(2048, 64), torch.rand(1, 64) + 1
        position, wanted = torch.tensor([1]), torch.tensor([0])
        graph, total = captured(work)
        for row, shift in ((1, -1), (2, 1), (3, 0)):
            position.fill_(row), x.add_(shift)
            graph.replay()
            assert math.isfinite(total.item())
        wanted.fill_(1)
        graph.replay()
        total.item()
    assert trace.report.findings[0].origin.op == "aten.sqrt"


def test_a_nan_elsewhere_in_a_large_input_decides_nothing():
    with clean():
        logits = torch.rand(4, 40_000)
        logits[3] = (logits[3] - 2).sqrt()
        graph, chosen = captured(lambda: logits[:2].argmax(-1))
        graph.replay()
        chosen.tolist()


def test_garbage_in_a_cache_reaches_a_real_row_by_a_product_with_zero():
    with blamed("domain_error") as trace:
        cache, weights = torch.rand(6, 8), torch.eye(2, 6)
        graph, context = captured(lambda: weights @ cache)
        cache[4:] = (cache[4:] - 2).sqrt()  # origin
        graph.replay()
        context[:1].tolist()
    assert [link.op for link in trace.report.findings[0].chain if "carries it" in link.what] == ["aten.mm"]


def test_a_loss_that_grows_in_healthy_replays_is_a_divergence():
    def step():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    with ts.trace(on_fault="record") as trace:
        model, x = nn.Linear(2, 1, bias=False), torch.ones(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=100)
        graph, _ = captured(step)
        for _ in range(10):
            graph.replay()
    assert trace.report.findings[0].cause == "divergence"


def decoder(per_row=True, choose=False):
    tokens, lengths = torch.randn(4, 6, 8), torch.full((4,), 6)

    def decode():
        present = torch.arange(6) < lengths[:, None]
        scores = tokens.mean(-1).masked_fill(~present, -math.inf)
        weights = scores.softmax(-1)  # origin
        context = (weights[..., None] * tokens).sum(1)
        scale = context.abs().amax(-1, keepdim=True) if per_row else context.abs().amax()
        return (context / scale).argmax(-1) if choose else (context / scale, scores)

    graph, result = captured(decode)

    def run(*wanted):
        lengths.copy_(torch.tensor(wanted))
        graph.replay()
        return result

    return run


def test_masks_are_judged_once(unfolded):
    with clean() as trace:
        run = decoder()
        for length in range(5, 0, -1):
            logits, scores = run(length, 2, 3, length)
            logits.tolist()
            scores.exp().tolist()
    assert len(unfolded) == 1
    assert [(each.op, each.count) for each in trace.report.ignored] == [("aten.masked_fill", 1)]


def test_padding_that_nobody_reads_is_no_alarm(unfolded):
    with clean() as trace:
        run = decoder()
        for length in (3, 4, 5):
            logits, _ = run(length, 2, 0, 0)
            logits[:2].argmax(-1).tolist()
    assert not trace.report.warnings
    assert len(unfolded) == 1


def test_padding_that_is_read_later_is_a_finding():
    with blamed("masked_row"):
        run = decoder()
        run(3, 2, 0, 0)[0][:2].tolist()
        run(4, 2, 0, 0)[0][:3].tolist()


def test_the_op_that_carries_padding_into_real_rows_is_named():
    with blamed("masked_row") as trace:
        run = decoder(per_row=False)
        run(3, 2, 0, 0)[0][:2].argmax(-1).tolist()
    (link,) = [link for link in trace.report.findings[0].chain if "carries it" in link.what]
    assert trace.report.findings[0].uncertain is None
    assert (link.op, link.what) == ("aten.amax", "carries it from rows 2 to 3 into a result for all rows")


def test_a_choice_in_the_padding_is_a_warning():
    with handled("may be padding"):
        decoder(choose=True)(3, 2, 0, 0)[:2].tolist()


@pytest.mark.parametrize(("per_row", "lengths"), [(True, (3, 0, 2, 2)), (False, (3, 2, 0, 0))])
def test_a_choice_in_a_real_row_is_a_finding(per_row, lengths):
    with blamed("masked_row", symptom="choice"):
        decoder(per_row, choose=True)(*lengths)[:2].tolist()


def test_indices_that_a_nan_decided_are_a_finding_when_read():
    with blamed("domain_error", symptom="choice"):
        x = torch.rand(2, 4) + 1
        graph, indices = captured(lambda: root_of(x).max(-1).indices)
        for shift in (0, -1):
            x += shift
            graph.replay()
            indices.tolist()


def test_an_unread_result_outlives_the_trace():
    with blamed("domain_error", symptom="unused"):
        x = torch.rand(8) + 1
        graph, _kept = captured(lambda: root_of(x))
        x -= 1
        graph.replay()


def trainer():
    model, x, weight = nn.Linear(4, 2), torch.randn(3, 4), torch.ones(3, 1)
    if x.is_cuda:
        optimizer = torch.optim.Adam(model.parameters(), capturable=True)
    else:
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=True)

    def step():
        optimizer.zero_grad()
        loss = (model(x) * weight).square().sum(-1).sqrt().mean()  # origin
        loss.backward()
        optimizer.step()
        return loss.detach()

    graph, loss = captured(step)
    return graph, loss, x, weight, int(x.is_cuda), model


def test_a_training_step_is_the_same_to_the_bit(unfolded):
    def losses():
        torch.manual_seed(0)
        graph, loss, x, *_ = trainer()
        return [(x.normal_(), graph.replay(), loss.item())[-1] for _ in range(3)]

    with clean():
        traced = losses()
    if torch.empty(0).is_cuda:
        assert traced == losses()
    assert len(set(traced)) == 3
    assert not unfolded


def test_bad_weights_after_a_graphed_step():
    with blamed("singular_derivative", phase="backward", symptom="weight") as trace:
        graph, _, _, weight, warm_up, _model = trainer()
        for step in range(4):
            weight[1] = float(step != 2)
            graph.replay()
    assert trace.report.findings[0].origin.step == warm_up + 2


def test_a_bad_loss_in_a_graphed_step():
    with blamed("division_by_zero", symptom="loss"):
        graph, _, x, *_ = trainer()
        graph.replay()
        x.copy_(torch.rand(3, 4) / 0)  # origin
        graph.replay()


@pytest.mark.parametrize("chooses", [False, True])
def test_a_finding_stops_the_program_before_it_reads(chooses):
    seen = []
    with pytest.raises(ts.NumericsError), ts.trace():
        x = torch.rand(8) + 1
        graph, y = captured(lambda: root_of(x).argmax() if chooses else root_of(x))
        x -= 1
        graph.replay()
        seen.append(y.tolist())
    assert not seen


def test_ignore_covers_a_replay():
    with clean():
        x = torch.rand(8) + 1
        graph, y = captured(lambda: root_of(x))
        x -= 1
        with ts.ignore():
            graph.replay()
        y.tolist()


def test_a_graph_from_before_the_trace_is_unchecked():
    with clean():
        x = torch.rand(8) + 1
        graph, y = captured(lambda: root_of(x))
    with ts.trace() as trace:
        x += 1
        graph.replay()
    assert torch.equal(y, root_of(x))
    assert trace.report.verdict == "incomplete"
    assert trace.report.unchecked[0].why == "it was captured before the trace began"


def test_a_graph_without_censuses_is_unchecked_and_its_results_are_counted(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "cudaMallocAsync")
    with blamed("unseen_kernel") as trace:
        x = torch.rand(8) + 1
        graph, y = captured(lambda: root_of(x))
        x -= 1
        graph.replay()  # origin
        y.tolist()
    assert "cudaMallocAsync" in trace.report.unchecked[0].why


@pytest.mark.parametrize("option", ["eager", "sync"])
def test_options_work_with_graphs(option):
    tracer = Tracer(TraceOptions(**{option: True}))
    tracer.start()
    try:
        x = torch.rand(8) + 1
        graph, y = captured(lambda: root_of(x))
        x -= 1
        graph.replay()
        y.tolist()
    finally:
        report = tracer.stop()
    assert (report.findings[0].origin.op, report.unchecked) == ("aten.sqrt", ())


def test_a_graph_takes_its_script_with_it():
    with clean() as trace:
        x = torch.rand(8) + 1
        graph, y = captured(lambda: root_of(x))
        graph.replay()
        y.tolist()
        del graph
        gc.collect()
        assert not trace._tracers.torch.frontend.recorder.graphs.captured


def test_a_full_ring_loses_no_result(emulator, monkeypatch):
    monkeypatch.setattr(downloads, "_RING_BYTES", 1000)
    ring = downloads.Ring(emulator or cuda.device(0))
    sources = [
        torch.full((size,), number, dtype=torch.uint8) for number, size in enumerate([240, 64, 200] * 7 + [2000])
    ]
    found = [ring.download(each.data_ptr(), len(each), 0) for each in sources]
    assert [each.take(wait=True) for each in found] == [bytes(each.tolist()) for each in sources]
