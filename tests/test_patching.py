"""Patches are undone, whatever they were put on and in whatever order."""

import functools
import itertools
import json
import subprocess
import sys

import pytest

from tensorsan._patching import SharedPatches, replace, wrap


class Base:
    def method(self):
        return ["method"]

    @staticmethod
    def static():
        return ["static"]

    @classmethod
    def of_class(cls):
        return [cls.__name__]

    @property
    def value(self):
        return [self.stored]

    @value.setter
    def value(self, stored):
        self.stored = stored

    nothing = None
    built_in = sorted


def adding(mark):
    return lambda original: lambda *args: [*original(*args), mark]


def test_each_kind_of_attribute_stays_its_kind_and_is_restored():
    child = type("Child", (Base,), {})
    for owner in (Base, child):
        before = dict(vars(owner))
        undos = [wrap(owner, name, adding("+")) for name in ("method", "static", "of_class", "value", "built_in")]
        undos.append(replace(owner, "nothing", 1))
        made = child()
        made.value = "set"
        found = made.method(), made.static(), made.of_class(), made.value, made.built_in("a")
        assert found == tuple([first, "+"] for first in ("method", "static", "Child", "set", "a"))
        for undo in undos:
            undo()
        assert dict(vars(owner)) == before


def test_a_patch_on_an_object_leaves_its_class_alone():
    made = Base()
    undo = wrap(made, "method", adding("+"))
    assert (made.method(), Base().method()) == (["method", "+"], ["method"])
    undo()
    assert not vars(made)


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_patches_are_undone_in_any_order(order):
    child = type("Child", (Base,), {})
    undos = [wrap(child, "method", adding(number)) for number in range(3)]
    for done, number in enumerate(order, 1):
        undos[number]()
        undos[number]()
        assert set(order[done:]) <= set(child().method())
    assert "method" not in vars(child)


def test_someone_who_wraps_the_wrapper_keeps_it():
    child = type("Child", (Base,), {})
    undo = wrap(child, "method", adding("ours"))
    ours = child.method
    child.method = theirs = adding("theirs")(ours)
    undo()
    assert child.method is theirs
    child.method = ours
    wrap(child, "method", adding("next"))()
    assert "method" not in vars(child)


def test_shared_patches_last_until_their_last_user_leaves():
    made = Base()
    shared = SharedPatches(lambda undos: undos.append(wrap(made, "method", adding("+"))))
    for _ in range(2):
        shared.acquire()
        shared.acquire()
        shared.release()
        assert made.method() == ["method", "+"]
        shared.release()
        assert not vars(made)


PROGRAM = """
import functools, gc, json, sys
import jax.numpy as jnp, safetensors.torch, torch, torch.onnx
import tensorsan as ts
from tensorsan._guard.torch.call import current_call

def attributes():
    found = {}
    for name, module in list(sys.modules.items()):
        if not name.startswith(("tensorsan", "__main__")) and type(module) is type(sys):
            for key, value in list(vars(module).items()):
                found[f"{name}.{key}"] = value
                if issubclass(type(value), type):
                    for inner, each in list(vars(value).items()):
                        found[f"{value.__module__}.{value.__qualname__}.{inner}"] = each
    return found

def is_ours(value):
    for holder in (property, staticmethod, classmethod):
        if type(value) is holder:
            value = value.fget if holder is property else value.__func__
    if type(value) is functools.partial:
        value = value.func
    return type(value) is type(is_ours) and value.__globals__.get("__name__", "").startswith("tensorsan")

def patched():
    return sorted(name for name, value in attributes().items() if is_ours(value) and before.get(name) is not value)

def guarded_step():
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    @ts.guard(model, optimizer)
    def step():
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        return current_call().passes

    return step

def located(x):
    seen["in locate"] = patched()
    return x + 1

import tensorsan._tracers.torch, tensorsan._tracers.jax
before, seen = attributes(), {}
with ts.trace():
    seen["in trace"] = patched()
seen["after trace"] = patched()
ts.locate(located, (jnp.ones(2),))
seen["after locate"] = patched()

step = guarded_step()
step()
seen["in guard"] = patched()
with ts.trace():
    # The first guard's wrappers are now beneath the trace's, and the second's on top.
    del step
    gc.collect()
    step = guarded_step()
    seen["passes"] = step()
del step
gc.collect()
seen["after guard"] = patched()
now = attributes()
during = {name for when in ("in trace", "in locate", "in guard") for name in seen[when]}
seen["changed"] = sorted(name for name in during if now.get(name) is not before.get(name))
print(json.dumps(seen))
"""


@functools.cache
def seen():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=200, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


# Another thread's error state may outlive a trace, so these stay, and then only pass calls on.
NUMPY = [f"numpy._core._ufunc_config.{name}" for name in ("_get_extobj_dict", "_make_extobj")]


def test_a_trace_and_a_locate_leave_only_numpys_error_state_patched():
    assert {"torch.Tensor.__new__", "threading.Thread.start"} <= set(seen()["in trace"])
    assert any(name.endswith("ArrayImpl._value") for name in seen()["in locate"])
    assert seen()["after trace"] == seen()["after locate"] == NUMPY


def test_a_dead_guard_leaves_only_the_scaler_and_the_compiler_patched():
    assert {"torch.save", "torch.serialization.save", "torch.autograd._engine_run_backward"} <= set(seen()["in guard"])
    scaler = [f"torch.amp.grad_scaler.GradScaler.{name}" for name in ("scale", "step", "update")]
    compiler = "torch._dynamo.output_graph.OutputGraph.call_user_compiler"
    assert seen()["after guard"] == seen()["changed"] == [*NUMPY, compiler, *scaler]


def test_a_dead_guards_wrapper_beneath_a_trace_counts_nothing():
    assert seen()["passes"] == 1
