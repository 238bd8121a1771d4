"""What only a GPU has: Triton, cuDNN's attention and streams."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import tensorsan as ts
from pytorch.emulated_graphs import captured
from tracing import blamed, clean

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def root_kernel():
    global tl
    import triton
    import triton.language as tl

    @triton.jit
    def take_root(source, target, size: tl.constexpr):
        offsets = tl.arange(0, size)
        tl.store(target + offsets, tl.sqrt(tl.load(source + offsets)))

    return take_root


@pytest.mark.parametrize("allocate", [torch.empty_like, torch.zeros_like, torch.clone])
def test_a_triton_kernel_that_writes_a_nan_is_named(root_kernel, allocate):
    with blamed("unseen_kernel") as trace:
        x = torch.randn(64, device="cuda")
        y, z = allocate(x), allocate(x)
        root_kernel[(1,)](x, y, 64)  # origin
        root_kernel[(1,)](y, z, 64)
        (z * 2).sum().item()
    assert trace.report.findings[0].origin.op == "Triton kernel take_root"


@pytest.mark.parametrize("read_in_the_graph", [True, False])
def test_a_triton_kernel_in_a_cuda_graph_is_named(root_kernel, read_in_the_graph):
    def work():
        y = torch.empty_like(x)
        root_kernel[(1,)](x - 1, y, 8)  # origin
        return y + 1 if read_in_the_graph else y

    with blamed("unseen_kernel") as trace:
        x = torch.rand(8, device="cuda") + 1
        graph, y = captured(work)
        for shift in (0, -1):
            x += shift
            graph.replay()
            y.tolist()
    assert trace.report.findings[0].origin.op == "Triton kernel take_root"


def test_a_triton_kernel_that_passes_a_nan_on_is_not(root_kernel):
    with blamed("domain_error"):
        x = torch.randn(64, device="cuda").log()  # origin
        y = torch.empty_like(x)
        root_kernel[(1,)](x, y, 64)
        y.sum().item()
    with clean(poison=True):
        x, y = torch.rand(64, device="cuda"), torch.empty(64, device="cuda")
        root_kernel[(1,)](x, y, 64)
        y.sum().item()


def test_cudnn_attention_with_a_masked_row_has_a_bad_query_gradient():
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, 4, 64, 64, device="cuda", dtype=torch.bfloat16, requires_grad=True) for _ in range(3))
    mask = torch.ones(2, 1, 64, 64, dtype=torch.bool, device="cuda")
    mask[0, 0, 5] = False
    with blamed("masked_row", phase="backward") as trace, sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        out = F.scaled_dot_product_attention(q, k, v, attn_mask=mask)  # origin
        out.float().sum().backward()
    assert out.isfinite().all()
    assert not q.grad.isfinite().all()
    assert "cudnn_attention" in trace.report.findings[0].origin.op


@pytest.mark.parametrize("backend", ["EFFICIENT_ATTENTION", "CUDNN_ATTENTION", "MATH"])
def test_attention_with_a_healthy_mask(backend):
    q, k, v = (torch.randn(2, 4, 40, 64, device="cuda", dtype=torch.half, requires_grad=True) for _ in range(3))
    with clean(), sdpa_kernel(getattr(SDPBackend, backend)):
        mask = torch.ones(40, 40, dtype=torch.bool, device="cuda").tril()
        F.scaled_dot_product_attention(q, k, v, attn_mask=mask).float().sum().backward()
        q.grad.tolist()


def test_cudnn_layers_train_cleanly():
    layers = nn.ModuleList([nn.Conv1d(4, 4, 3), nn.BatchNorm1d(4), nn.LSTM(6, 8, 2), nn.GRUCell(8, 8)]).cuda()
    optimizer = torch.optim.Adam(layers.parameters())
    with clean(poison=True):
        for _ in range(3):
            hidden = layers[2](layers[1](layers[0](torch.randn(5, 4, 8, device="cuda"))))[0]
            layers[3](hidden[-1]).sum().backward()
            optimizer.step()


def test_a_side_stream_is_counted_in_its_own_order():
    side = torch.cuda.Stream()
    with blamed("overflow"):
        with torch.cuda.stream(side):
            x = torch.rand(1 << 22, device="cuda") + 1
            torch.cuda._sleep(20_000_000)
            x = x * 1e20 * 2 * 1e20  # origin
        torch.rand(4, device="cuda").sum().item()
        torch.cuda.current_stream().wait_stream(side)
        (x + 1).sum().item()


def test_ops_do_not_wait():
    x = torch.rand(1 << 20, device="cuda")
    with clean():
        (x * 2).exp().sum().item()
        torch.cuda._sleep(6_000_000_000)
        for _ in range(300):
            (x * 2).exp()
        assert not torch.cuda.current_stream().query()


@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_a_compiled_model_trains_as_it_does_unwatched(mode):
    def losses():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 1)).cuda()
        compiled, optimizer = torch.compile(model, mode=mode), torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(5):
            optimizer.zero_grad()
            loss = compiled(torch.randn(4, 8, device="cuda")).square().mean()
            loss.backward()
            optimizer.step()
            yield loss.item()

    with ts.trace() as trace:
        traced = list(losses())
    assert traced == list(losses())
    assert trace.report.verdict == "clean", trace.report


@pytest.mark.parametrize("into_buffer", [False, True])
def test_a_copy_to_the_host_that_does_not_wait_is_counted_once_it_has_landed(into_buffer):
    weight = torch.rand(4096, 4096, device="cuda")
    host = torch.zeros(4096, dtype=torch.float16, device="cpu").pin_memory()
    with ts.trace(on_fault="record") as trace:
        for gain in (1e-6, 1e-6, 1e4):
            energy = (weight @ weight @ weight).mean(0) * gain
            copy = host.copy_(energy, True) if into_buffer else energy.to("cpu", torch.float16, non_blocking=True)
            torch.cuda.synchronize()
            (1 / copy.float()).sum().item()
    assert [finding.origin.op for finding in trace.report.findings] == [
        "aten.copy_" if into_buffer else "aten._to_copy"
    ]
