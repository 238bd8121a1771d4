"""The tree walker, and what each of its users opens and collects."""

import collections
import dataclasses
import tracemalloc
import types
import weakref

import numpy as np
import pytest
import torch

import tensorsan as ts
from tensorsan._frontends.jax.leaves import leaves_in
from tensorsan._frontends.torch.leaves import leaves, results_in
from tensorsan._views.pytrees import TreeWalker

X, Y = torch.zeros(1), torch.ones(1)
Pair = collections.namedtuple("Pair", "left right")


class Box:
    def __init__(self, **held):
        vars(self).update(held)


class Slots:
    __slots__ = ("held", "unset")

    def __init__(self, held):
        self.held = held


def paths(found):
    return [path for path, _ in found]


def test_paths_follow_the_order_of_the_containers():
    record = dataclasses.make_dataclass("Record", ["a", "b"])
    tree = {"k": [Pair(1, []), record(2, types.SimpleNamespace(c=3))], 7: collections.deque([{4}]), "box": Box(d=5)}
    assert TreeWalker().visit(tree, "x") == [
        ("x['k'][0].left", 1),
        ("x['k'][1].a", 2),
        ("x['k'][1].b.c", 3),
        ("x[7][0][0]", 4),
        ("x['box']", tree["box"]),
    ]


def test_a_shared_container_has_each_path_in_a_batch_and_the_first_in_a_result():
    shared = [X]
    assert paths(leaves([shared, shared], "x")) == ["x[0][0]", "x[1][0]"]
    assert paths(results_in([shared, shared, X])) == ["[0][0]"]


def test_a_batch_that_holds_itself_is_opened_once():
    batch = [X]
    batch += [batch] * 3
    assert paths(leaves(batch, "x")) == ["x[0]", "x[1]", "x[2]", "x[3]"]


def test_a_batch_is_opened_nine_levels_deep():
    batch = X
    for _ in range(12):
        batch = [batch]
    assert paths(leaves(batch, "")) == ["[0]" * 9]


def test_only_objects_count_towards_the_depth_of_a_result():
    result = [[Box(inner=Box(own=X, listed=[torch.ones(1)]), listed=[[Y]])]]
    assert paths(results_in(result, objects_deep=1)) == ["[0][0].inner.own", "[0][0].listed[0][0]"]
    assert len(results_in(result)) == 3


def test_a_long_chain_needs_no_recursion_and_little_memory():
    chain = X
    for _ in range(5000):
        chain = Box(next=chain)
    tracemalloc.start()
    try:
        assert paths(results_in(chain)) == [".next" * 5000]
        assert tracemalloc.get_traced_memory()[1] < 5000 * 2000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("walk", [lambda x: leaves(x, ""), results_in, lambda x: leaves_in(x, "")])
def test_no_getattr_of_the_users_runs(walk):
    def refuse(self, name):
        raise KeyError(name)

    for base, given in (Box, ()), (Slots, [1]), (tuple, ()):
        walk([type("Config", (base,), {"__getattr__": refuse, "__slots__": ()})(*given)])


def test_slots_and_weak_proxies_are_opened():
    box = Box(held=X)
    assert paths(results_in(Slots(X))) == paths(results_in(weakref.proxy(box))) == [".held"]
    assert paths(leaves(Slots(X), "")) == paths(leaves_in(Slots(np.zeros(1)), "")) == [".held"]


def test_headroom_compares_a_result_that_holds_itself():
    class Cyclic(torch.nn.Linear):
        def forward(self, x):
            result = [super().forward(x)]
            result.append(result)
            return result

    torch.manual_seed(0)
    report = ts.headroom(Cyclic(1, 1), [(Y,)])
    assert report.verdict == "clean" and 0 < report.headroom.error < 0.01
