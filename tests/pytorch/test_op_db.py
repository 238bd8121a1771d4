"""PyTorch's own OpInfo samples: tracing changes no result, and what the tracer does not count cannot produce a NaN.

A few samples of each op run by default; TENSORSAN_TEST_ALL_SAMPLES=1 runs them all. That and
TENSORSAN_TEST_ALL_WAYS=1 also run them with tangents, and with hooks that pack saved tensors.
"""

import contextlib
import functools
import itertools
import os
import warnings

import pytest
import torch
from torch.autograd import forward_ad
from torch.autograd.graph import saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from tensorsan._analyses.blame.analysis import Blame
from tensorsan._frontends.torch.dtypes import FORMATS, keeps_values
from tensorsan._frontends.torch.leftovers import Leftovers
from tensorsan._frontends.torch.plans import Way, plan_for, values_of
from tensorsan._trace.bounds import BOUNDS, ROUNDING, bound_of
from tensorsan._trace.ops import Role
from tensorsan._trace.options import TraceOptions
from tensorsan._trace.records import Program
from tensorsan._tracers.torch import Tracer
from tensorsan._views.pytrees import flatten

SAMPLES = None if os.environ.get("TENSORSAN_TEST_ALL_SAMPLES") else 5
SHARDS = 8
# PyTorch picks other formulas for these under any dispatch mode.
LAST_BITS = {"linalg.svdvals", "linalg.eigvalsh", "prod", "masked.prod", "masked_fill", "cumprod"}
if torch.__version__ < "2.13":
    LAST_BITS |= {"masked.cumprod", "linalg.vander"}
# Under any mode their derivative skips its check that the loss does not depend on an eigenvector's phase.
UNCHECKED_PHASE = {"linalg.eig", "linalg.eigh"}
WAYS = {"backward": contextlib.nullcontext, "inference": torch.inference_mode}
if SAMPLES is None or os.environ.get("TENSORSAN_TEST_ALL_WAYS"):
    WAYS |= {"tangent": forward_ad.dual_level, "packed": lambda: saved_tensors_hooks(torch.clone, torch.clone)}
UNWRITTEN = {
    "empty",
    "empty_like",
    "empty_permuted",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
    "resize_",
    "resize_as_",
}


pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.one_hook]


@pytest.fixture(scope="module")
def op_db():
    flags = torch.backends.flags_frozen()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db

        yield [op for op in op_db if op.name not in UNWRITTEN]
    if not flags:
        # Importing PyTorch's test helpers forbids every later change of a backend's flags.
        torch.backends.flags_frozen.__globals__["__allow_nonbracketed_mutation_flag"] = True


def samples(op, dtype, requires_grad=False):
    if dtype not in op.supported_dtypes("cpu"):
        return []
    torch.manual_seed(0)
    # `sample_inputs` would also inspect the whole stack, which takes longer than most ops.
    found = list(op.sample_inputs_func(op, "cpu", dtype, requires_grad))
    # LAPACK's gelsy gives other bits from one plain run to the next.
    if op.name == "linalg.lstsq":
        found = [sample for sample in found if sample.kwargs.get("driver") not in (None, "gelsy")]
    return found if SAMPLES is None else found[:: -(-len(found) // SAMPLES) or 1]


def outcome(op, sample, way):
    """The op's results and gradients, or the type of its error."""
    torch.manual_seed(0)
    given = tree_map(copied, (sample.input, sample.args, sample.kwargs))
    try:
        with WAYS[way]():
            given = tree_map(with_tangent, given) if way == "tangent" else given
            results = tree_leaves(op(given[0], *given[1], **given[2]))
            if way == "tangent":
                return [
                    part for each in results if isinstance(each, torch.Tensor) for part in forward_ad.unpack_dual(each)
                ]
        roots = [r for r in results if isinstance(r, torch.Tensor) and r.requires_grad and r.layout is torch.strided]
        leaves = [t for t in tree_leaves(given) if isinstance(t, torch.Tensor) and t.requires_grad]
        if way in ("backward", "packed") and roots:
            results += torch.autograd.grad(roots, leaves, list(map(torch.ones_like, roots)), allow_unused=True)
    except Exception as error:
        return [type(error)]
    return results


def with_tangent(item):
    if not isinstance(item, torch.Tensor) or item.layout is not torch.strided or not item.is_floating_point():
        return item
    return forward_ad.make_dual(item.clone(), torch.ones_like(item))


def copied(item):
    if not isinstance(item, torch.Tensor) or item.layout is not torch.strided or item._base is not None:
        return item
    return item.detach().clone().requires_grad_(item.requires_grad)


def same(plain, traced, exactly):
    if len(plain) != len(traced):
        return False
    for one, other in zip(plain, traced, strict=True):
        if isinstance(one, torch.Tensor):
            tolerance = {"rtol": 0, "atol": 0} if exactly else {"rtol": 1e-4, "atol": 1e-4}
            try:
                torch.testing.assert_close(other, one, equal_nan=True, **tolerance)
            except AssertionError:
                return False
        elif one != other and one == one:
            return False
    return True


@pytest.mark.parametrize("shard", range(SHARDS))
def test_results_are_the_same_traced(op_db, shard, hook, monkeypatch):
    # Samples produce NaNs on purpose, and writing up a finding walks the whole heap.
    monkeypatch.setattr(Leftovers, "at_end", lambda *args: None)
    monkeypatch.setattr(Blame, "_word_findings", lambda self, _: self.verdicts.convicted.clear())
    monkeypatch.setattr(Tracer, "_program", lambda self: Program())
    last_bits, unchecked_phase = (LAST_BITS, UNCHECKED_PHASE) if hook == "python" else ((), ())
    differing, failures, compared = set(), set(), 0
    for op, dtype, way in itertools.product(op_db[shard::SHARDS], (torch.float32, torch.complex64), WAYS):
        grads = way in ("backward", "packed") and op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
        cases = samples(op, dtype, grads)
        plain = [outcome(op, sample, way) for sample in cases]
        tracer = Tracer(TraceOptions(keep_going=True))
        tracer.start()
        try:
            traced = [outcome(op, sample, way) for sample in cases]
        finally:
            failures |= {(op.name, *vars(item).values()) for item in tracer.stop().unchecked}
        for sample, one, other in zip(cases, plain, traced, strict=True):
            if op.name in unchecked_phase and one[0] is RuntimeError:
                continue
            compared += 1
            if not same(one, other, op.name not in last_bits) and same(one, outcome(op, sample, way), True):
                differing.add((op.name, str(dtype), way))
    print(f"{compared} samples compared")
    assert compared > 100
    assert not failures
    assert not differing


class Uncounted(TorchDispatchMode):
    """Checks each op that the tracer would not count, or would only bound, against what it really returns."""

    def __init__(self):
        super().__init__()
        self.seen, self.bounded, self.wrong = set(), set(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        plan = plan_for(func)
        # Only these ops get huge values; some others would take them for addresses.
        if plan.way is Way.PASS or plan.bounded or plan.rule.role in (Role.COPY, Role.ZEROS):
            for factor in (1, 1e18, 1e38):
                with contextlib.suppress(RuntimeError):
                    self.check(plan, *tree_map(functools.partial(scaled, factor=factor), (args, kwargs or {})))
        return func(*args, **(kwargs or {}))

    def check(self, plan, args, kwargs):
        operands = values_of(plan.operands, args, kwargs)
        inputs = [item for item in operands if isinstance(item, torch.Tensor)]
        before = [largest(tensor) for tensor in inputs]
        result = plan.func(*args, **kwargs)
        outputs = [item for item in flatten(result) if isinstance(item, torch.Tensor) and item.dtype in FORMATS]
        if None in before or not outputs:
            return
        formats = [FORMATS.get(tensor.dtype) for tensor in inputs]
        copies = plan.rule.role is Role.COPY and all(keeps_values(each, FORMATS[outputs[0].dtype]) for each in formats)
        # A view under another dtype is counted when it is read; `as_strided` may show more than its operand does.
        views = plan.way is Way.PASS and formats[:1] == [FORMATS[outputs[0].dtype]] and "as_strided" not in plan.name
        if copies or views or plan.rule.role is Role.ZEROS:
            self.seen.add(plan.name)
            after = [largest(output) for output in outputs]
            if None in after or max(after) > max(before, default=0.0):
                self.wrong.add(plan.name)
        elif plan.bounded and None not in formats and 0 < len(inputs) <= 2 and outputs[0].dtype is torch.float32:
            scalars = [item for item in operands if type(item) in (int, float)]
            bound = (
                bound_of(plan.rule.name, len(inputs), (*scalars,)) if not any(t.is_complex() for t in inputs) else None
            )
            if bound and (most := bound.at(before[0], before[-1])) < torch.finfo().max / 4:
                self.bounded.add(plan.rule.name)
                if (after := largest(outputs[0])) is None or after > most * ROUNDING:
                    self.wrong.add(plan.name)


def largest(tensor):
    """The largest magnitude, or None if a value is not finite."""
    if tensor.layout is not torch.strided or tensor.is_meta or tensor._is_zerotensor():
        return None
    values = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    values = values.detach().double()
    return (values.abs().max().item() if values.numel() else 0.0) if values.isfinite().all() else None


def scaled(item, factor):
    if not isinstance(item, torch.Tensor) or item.layout is not torch.strided:
        return item
    if not item.is_floating_point():
        return item.clone()
    limit = torch.finfo(item.dtype).max
    return (item.detach() * factor).clamp(-limit, limit)


def test_uncounted_ops_cannot_produce_a_non_finite_value(op_db):
    mode = Uncounted()
    for op in op_db:
        grads = op.supports_autograd and torch.float32 in op.supported_backward_dtypes("cpu")
        for sample in samples(op, torch.float32, grads)[:: 1 if SAMPLES is None else 3]:
            with mode:
                outcome(op, sample, "backward")
    assert not mode.wrong
    assert len(mode.seen) > 25
    assert mode.bounded == set(BOUNDS)
