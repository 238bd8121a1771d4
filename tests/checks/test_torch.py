"""Every kind of PyTorch tensor, and checks inside torch.compile."""

import array
import collections
import functools
import importlib
import re
import types

import numpy as np
import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import tensorsan as ts
from census.fixtures import to_torch, use_portable_backend
from census.oracle import assert_census, pack, sample

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(params=["cpu", "portable", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "portable":
        use_portable_backend(monkeypatch)
    return "cuda" if request.param == "cuda" else "cpu"


def test_dense_tensors(device):
    values = sample("float32", 120, edges=0.1).reshape(2, 3, 4, 5)
    tensor = to_torch(values).to(device)
    assert_census(torch.nn.Parameter(tensor), values)
    assert_census(tensor.contiguous(memory_format=torch.channels_last), values)
    assert_census(tensor[1, :, ::2].mT.expand(2, 3, 5, 2), np.broadcast_to(values[1, :, ::2].mT, (2, 3, 5, 2)))
    assert_census(tensor.as_subclass(type("Image", (torch.Tensor,), {})), values)
    assert_census(tensor[:0], values[:0])
    with torch.inference_mode():
        assert_census(tensor.clone(), values)


def test_conj_and_neg_bits(device):
    values = np.array([1j, complex(1, np.inf), complex(2, np.inf), complex(-np.inf, 0)], np.complex64)
    tensor = torch.tensor(values, device=device)
    assert tensor.conj().is_conj() and tensor.conj().imag.is_neg()
    assert_census(tensor.conj(), values.conj())
    assert_census(tensor.conj().imag, -values.imag)
    assert_census(torch._neg_view(tensor.conj()), -values.conj())
    assert ts.describe(tensor.conj().imag).endswith("[-1, -inf, -inf, -0]")


def test_packed_fp4(device):
    values = sample("float4_e2m1fn", 48).reshape(4, 12)
    tensor = torch.tensor(pack(values), device=device).view(4, 6).view(torch.float4_e2m1fn_x2)
    transposed = values.reshape(4, 6, 2).transpose(1, 0, 2).reshape(6, 8)
    for each, wanted in [(tensor, values), (tensor.T, transposed), (tensor[1, 2], values[1, 4:6])]:
        assert_census(each, wanted)
        assert ts.describe(each, values=48).split("; ")[1:] == ts.describe(wanted, values=48).split("; ")[1:]


@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "bsc"])
def test_sparse_tensors(device, layout):
    dense = torch.zeros(4, 6)
    dense[[0, 1, 2, 3, 1], [0, 5, 0, 3, 4]] = torch.tensor([2, torch.nan, torch.inf, -1, 1e-40])
    blocks = (2, 3) if layout.startswith("b") else None
    for each in (dense, torch.stack([dense.nan_to_num(1, 1), dense])):
        assert_census(each.to(device).to_sparse(layout=getattr(torch, f"sparse_{layout}"), blocksize=blocks), each)


def test_duplicate_sparse_entries_are_summed(device):
    assert ts.census(torch.sparse_coo_tensor([[1, 1]], [3e38, 3e38], (3,), device=device)).first_bad == (1,)


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided])
def test_nested_tensors(device, layout):
    items = [torch.ones(2, 3), torch.ones(4, 3)]
    items[1][3] = torch.nan
    nested = torch.nested.nested_tensor(items, layout=layout, device=device)
    assert ts.census(nested) == ts.Census(18, 3, 0, 0, 0, 0, 0, 1.0, (1, 3, 0), False)
    with pytest.raises(ts.NumericsError, match=r"(?s)\[2, \*, 3\] \(nested\).*all of \[1, 3, :\]"):
        ts.check(nested)


def test_dtensor_is_checked_on_this_rank():
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        tensor = DTensor.from_local(torch.tensor([1, torch.inf]), init_device_mesh("cpu", (1,)), [Shard(0)])
        with pytest.raises(ts.NumericsError, match=r"(?s)1 \+Inf.*this rank's shard"):
            ts.check(tensor)
        compiled(lambda tensor: ts.check(tensor) + 1)(tensor)
        with pytest.raises(ts.NumericsError, match=r"1 \+Inf"):
            ts.flush()
    finally:
        torch.distributed.destroy_process_group()


def test_wrappers_and_other_layouts():
    from torch.testing._internal.two_tensor import TwoTensor

    bad = torch.tensor([[1, torch.nan]])
    with pytest.raises(ts.NumericsError, match=r"x\.b in"):
        ts.check(TwoTensor(torch.ones(1, 2), bad))
    with pytest.raises(ts.NumericsError):
        torch.vmap(ts.check)(bad)
    assert_census(bad.to_mkldnn(), bad)
    assert ts.census(torch.quantize_per_tensor(torch.tensor([0.0, 3]), 0.5, 4, torch.quint8)).max_abs == 3


def test_tensors_without_data_say_so():
    with FakeTensorMode():
        fake = torch.ones(3)
    freed = torch.ones(8)
    tail = freed[4:]
    freed.untyped_storage().resize_(0)
    for tensor, word in [(torch.ones(3, device="meta"), "meta"), (fake, "fake"), (freed, "freed"), (tail, "freed")]:
        with pytest.raises(ValueError, match=f"cannot check w: .*{word}"):
            ts.check(tensor, "w")
        assert "holds no data" in ts.describe(tensor)


@pytest.mark.parametrize("defer", [False, True])
@pytest.mark.parametrize(
    ("part", "needs"),
    [
        (lambda x: x, 96),
        (lambda x: x[1:3], 72),
        (lambda x: x.T, 96),
        (lambda x: x[1:, :5:2], 92),
        (lambda x: x[2, 1].expand(1000), 56),
    ],
)
def test_a_storage_that_was_shrunk_under_a_tensor_is_not_read_past_its_end(device, part, needs, defer):
    tensor = part(torch.ones(4, 6, device=device))
    tensor.untyped_storage().resize_(needs)
    ts.check(tensor, defer=defer)
    ts.flush()
    for size in (needs - 1, 4, 0):
        tensor.untyped_storage().resize_(size)
        with pytest.raises(ValueError, match=r"cannot check w: .*freed, or shrunk"):
            ts.check(tensor, "w", defer=defer)


def test_a_check_dispatches_no_op_even_to_explain_a_failure():
    class Forbid(TorchDispatchMode):
        def __torch_dispatch__(self, op, *_):
            raise AssertionError(op)

    bad = torch.full((3, 3), torch.nan).triu()
    with Forbid(), pytest.raises(ts.NumericsError, match="around"):
        ts.check([bad])


@pytest.mark.parametrize(
    ("device", "options"),
    [
        ("cpu", {}),
        pytest.param("cuda", {}, marks=pytest.mark.gpu),
        pytest.param("cuda", {"mode": "reduce-overhead"}, marks=pytest.mark.gpu),
    ],
)
def test_compiled_checks_break_no_graph_and_are_not_optimised_away(device, options):
    @torch.compile(fullgraph=True, **options)
    def step(x):
        ts.check({"unused": [x.sqrt(), None]}, "roots")
        return x * 2

    good = torch.ones(4, device=device)
    for _ in range(4):
        step(good)
    ts.flush()
    step(-good), step(good)
    with pytest.raises(ts.NumericsError, match=r"roots\['unused'\]\[0\] in compiled code: 4 NaN"):
        ts.flush()


def test_compiled_checks_follow_the_mode_and_keep_gradients(monkeypatch, caplog):
    @ts.checked
    def log(x, scale=float("inf")):
        return x.log()

    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(x):
        return log(ts.check(x, mode=ts.Mode.INFO)).sum()

    x = torch.tensor([-1.0, 2.0], requires_grad=True)
    monkeypatch.setenv("TENSORSAN_CHECK", "off")
    step(x).backward()
    ts.flush()
    assert x.grad.tolist() == [-1, 0.5] and "2 finite" in caplog.text
    monkeypatch.setenv("TENSORSAN_CHECK", "warn")
    step(x)
    ts.flush()
    assert "1 NaN" in caplog.text
    monkeypatch.setenv("TENSORSAN_CHECK", "fail")
    step(x)
    with pytest.raises(ts.NumericsError, match=r"output <result> of .*log"):
        ts.flush()


Pair = collections.namedtuple("Pair", "a b")


def compiled(function, fullgraph=True):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=fullgraph, backend="aot_eager")


@pytest.mark.parametrize(
    ("function", "path"),
    [
        (lambda x: ts.check(x, 3), "3 in"),
        (lambda x: ts.check(Pair(1, x)), "x.b in"),
        (lambda x: ts.check({"a": x}.values()) and x, "x[0] in"),
        (lambda x: ts.check({"dtype": x.dtype, "on": x.device, "shape": x.shape, "s": "", "a": x}), "x['a'] in"),
        (lambda x: torch.vmap(ts.check)(x), "x in"),
    ],
)
def test_compiled_checks_take_what_others_do(function, path):
    compiled(function)(torch.tensor([1, torch.nan]))
    with pytest.raises(ts.NumericsError, match=f"^{re.escape(path)}.*1 NaN"):
        ts.flush()


@pytest.mark.parametrize(
    ("function", "argument", "path"),
    [
        (lambda x: x.a.isnan(), types.SimpleNamespace(a=torch.tensor(torch.nan)), "input x.a of"),
        (lambda x: x[0].isnan(), collections.deque([torch.tensor(torch.nan)]), "input x[0] of"),
        (lambda x: (x + 1, torch.nan), torch.ones(1), "output <result>[1] of"),
    ],
)
def test_compiled_checked_misses_nothing(function, argument, path):
    if isinstance(argument, types.SimpleNamespace) and torch.__version__ < "2.13":
        pytest.skip("this Dynamo cannot list the attributes of a SimpleNamespace")
    compiled(ts.checked(function))(argument)
    with pytest.raises(ts.NumericsError, match=f"^{re.escape(path)}"):
        ts.flush()


def test_what_cannot_be_compiled_runs_outside_the_graph():
    x = torch.tensor([1, torch.nan, 2])
    for call in (ts.describe, ts.census):
        assert compiled(lambda x, call=call: call(x * 2), fullgraph=False)(x) == call(x * 2)

    def step(x):
        ts.check(ts.blas.vector(x * 2, 2), "operand")
        ts.flush()

    with pytest.raises(ts.NumericsError, match=r"operand in .*: 1 NaN in 2 values"):
        compiled(step, fullgraph=False)(x)
    with pytest.raises(TypeError, match=r"x\[1\]: an object is not an array"):
        compiled(lambda x: ts.check([x * 2, object()]), fullgraph=False)(torch.ones(1))


def test_lazy_and_opaque_tensors_say_why_they_hold_no_data():
    with pytest.raises(ValueError, match=r"x\.weight: a lazy module"):
        ts.check(torch.nn.LazyLinear(2))
    with pytest.raises(ValueError, match="MaskedTensor holds no data of its own"):
        ts.check(torch.masked.masked_tensor(torch.ones(1), torch.tensor([True])))


def test_checked_functions_do_not_share_a_limit_of_compilations():
    torch.compiler.reset()
    for number in range(10):
        torch.compile(ts.checked(eval(f"lambda x: x + {number}")), fullgraph=True, backend="eager")(torch.ones(1))


def doubled(y):
    ts.check(y.log(), "logs")
    return y * 2


CONTROL_FLOW = {
    "cond": lambda x: torch.cond(x.sum() < 9, doubled, lambda y: y + 1, (x,)),
    "while_loop": lambda x: torch.while_loop(
        lambda i, y: i < 2, lambda i, y: (i + 1, doubled(y)), (x.new_zeros(()), x)
    ),
    "map": lambda x: torch._higher_order_ops.map(doubled, x),
    "scan": lambda x: torch._higher_order_ops.scan(lambda total, y: (total + 1, doubled(y)), x.new_zeros(()), x),
}


@pytest.mark.parametrize(
    ("device", "backend", "name"),
    [
        *(("cpu", "aot_eager", name) for name in CONTROL_FLOW),
        ("cpu", "inductor", "cond"),
        *(pytest.param("cuda", "inductor", name, marks=pytest.mark.gpu) for name in ("cond", "while_loop")),
    ],
)
def test_a_check_in_compiled_control_flow_is_kept(device, backend, name):
    torch.compiler.reset()
    step, good = torch.compile(CONTROL_FLOW[name], backend=backend, fullgraph=True), torch.ones(3, device=device)
    step(good)
    ts.flush()
    step(-good)
    with pytest.raises(ts.NumericsError, match=r"^logs in compiled code: . NaN"):
        ts.flush()


def jagged(x, **gaps):
    return torch.nested.nested_tensor_from_jagged(x, torch.tensor([0, 2, 4]), **gaps)


@pytest.mark.parametrize(
    ("kind", "fullgraph"),
    [
        (jagged, True),
        (lambda x: jagged(x.index_fill(0, torch.tensor(1), torch.nan), lengths=torch.tensor([1, 2])), False),
        (torch.Tensor.to_sparse, False),
        (torch.Tensor.to_sparse_csr, False),
        (lambda x: {"a": x.to_sparse()}, False),
    ],
)
@pytest.mark.parametrize("check", [ts.check, ts.checked(lambda x: None)])
def test_compiled_checks_take_every_layout(kind, fullgraph, check):
    step, values = compiled(lambda x, y: (check(x), y + 1)[1], fullgraph), torch.ones(4, 2)
    step(kind(values), values)
    ts.flush()
    values[3, 1] = torch.nan
    step(kind(values), values)
    with pytest.raises(ts.NumericsError, match="1 NaN"):
        ts.flush()


class Convertible:
    def __array__(self, dtype=None, copy=None):
        return np.float32([np.nan])


def pytree():
    import jax

    class Box:
        content = torch.tensor(torch.nan)

    jax.tree_util.register_pytree_node(Box, lambda box: ([box.content], None), lambda *parts: Box())
    return Box()


@pytest.mark.parametrize(
    "make", [lambda: memoryview(np.float32([np.nan])), lambda: array.array("f", [np.nan]), Convertible, pytree]
)
def test_compiled_checked_reads_the_arrays_of_other_libraries(make):
    compiled(ts.checked(lambda x, other: x + 1), fullgraph=False)(torch.ones(1), make())
    with pytest.raises(ts.NumericsError, match=r"^input other.*1 NaN"):
        ts.flush()


@pytest.mark.parametrize("library", ["jax.numpy", "numpy", "torch"])
def test_compiled_checked_tells_jaxs_partial_from_a_plain_one(library):
    import jax

    weight = importlib.import_module(library).asarray([np.nan])
    step = compiled(ts.checked(lambda x, other: x + 1), fullgraph=False)
    step(torch.ones(1), [functools.partial(print, weight=weight)])
    ts.flush()
    step(torch.ones(1), [jax.tree_util.Partial(print, weight=weight)])
    with pytest.raises(ts.NumericsError, match=r"^input other.*1 NaN"):
        ts.flush()


def test_compiled_checked_reads_the_numbers_in_a_returned_pytree():
    import jax

    plain, tree = type("Subclass", (functools.partial,), {})(print), jax.tree_util.Partial(print, loss=np.nan)
    compiled(ts.checked(lambda x: (x + 1, plain, tree)), fullgraph=False)(torch.ones(1))
    with pytest.raises(ts.NumericsError, match=r"loss.*1 NaN"):
        ts.flush()


def test_compiled_checked_takes_a_partial_that_dynamo_cannot_trace():
    import jax

    step = compiled(ts.checked(lambda x, other: x + 1), fullgraph=False)
    sparse = torch.tensor([torch.nan]).to_sparse()
    step(torch.ones(1), functools.partial(print, sparse))
    ts.flush()
    step(torch.ones(1), jax.tree_util.Partial(print, sparse))
    with pytest.raises(ts.NumericsError, match="1 NaN"):
        ts.flush()


def test_a_plain_partial_breaks_no_graph_whatever_it_binds():
    import jax

    bound = {"backwards": np.ones(3)[::-1], "text": np.array(["a"]), "other": jax.numpy.array([np.nan])}
    bound["cycle"] = bound
    apply = ts.checked(lambda x, function: function(x))
    step = compiled(lambda x, function: apply(apply(x, function), functools.partial(torch.add, other=1)))
    assert step(torch.ones(1), functools.partial(lambda x, bound: x + 1, bound=bound)) == 3
    ts.flush()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "pack",
    [torch.ao.quantization.quantize_dynamic, lambda model: torch.jit.freeze(torch.jit.script(model.eval()))],
)
def test_packed_weights_are_checked(pack):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    ts.check(pack(model))
    model[0].bias.data[1] = torch.nan
    with pytest.raises(ts.NumericsError, match="1 NaN in 2 values"):
        ts.check(pack(model))


def test_a_compiled_check_of_a_module():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    model[0].bias.data[1] = torch.nan
    compiled(lambda x: ts.check(model, "model")(x))(torch.ones(2))
    with pytest.raises(ts.NumericsError, match=r"^model\.0\.bias"):
        ts.flush()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_blas_operand_never_reads_freed_memory(device):
    tensor = torch.ones(10_000_000, device=device)
    operand = ts.blas.vector(tensor, len(tensor))
    tensor.data = torch.zeros_like(tensor)
    torch.full_like(tensor, torch.nan)
    assert ts.census(operand).max_abs == 1
    operand = ts.blas.vector([tensor], len(tensor))
    tensor.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="storage was freed or moved"):
        ts.check(operand)


def test_functionalize_is_named_as_the_reason():
    with pytest.raises(ValueError, match="under functionalize"):
        torch.func.functionalize(ts.check)(torch.ones(1))
