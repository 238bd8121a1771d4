"""The `device` fixture runs a test three ways: counted at once, counted late as on a GPU, and on a real GPU."""

import os
from ctypes import POINTER, PYFUNCTYPE, Structure, c_bool, c_double, c_int64, c_uint64, c_void_p, cast

import pytest
import torch

from tensorsan._census import Counts, cpu
from tensorsan._frontends.torch import counter, frontend, hook_build, pending, private
from tensorsan._trace.values import finite_up_to


def structure(*types):
    return type("Structure", (Structure,), {"_fields_": [(f"field_{i}", each) for i, each in enumerate(types)]})


def fields_of(item):
    return [getattr(item, name) for name, _ in item._fields_]


class View(Structure):
    _fields_ = (
        ("address", c_uint64),
        ("code", c_uint64),
        ("rank", c_int64),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
    )

    def arguments(self):
        return self.address, self.code, tuple(self.shape[: self.rank]), tuple(self.strides[: self.rank])


Claim, NativeCounts = structure(*[c_int64] * 2, *[c_double] * 4), structure(*[c_int64] * 6, c_double, c_int64)


class LateQueue:
    """A GPU's queue on the CPU: results show only after later ones were asked for, or after a wait."""

    capacity = 256

    def __init__(self):
        self.results, self.taken, self.ready = [], 0, 0

    def put(self, address, code, shape, strides, stream, proof=None):
        self.results.append(self.proven(*proof) if proof else None)
        self.results[-1] = self.results[-1] or cpu.count(address, code, shape, strides)
        assert len(self.results) - self.taken <= self.capacity
        return len(self.results) - 1

    def proven(self, ticket_a, ticket_b, constant, first, second, product):
        a, b = (self.results[ticket] if ticket >= 0 else Counts() for ticket in (ticket_a, ticket_b))
        bound = constant + first * a.max_abs + second * b.max_abs + product * a.max_abs * b.max_abs
        return finite_up_to(bound) if not (a.bad or b.bad) and bound < 8e37 else None

    def put_many(self, views, stream):
        return min([self.put(*view, stream) for view in views])

    def wait(self):
        self.ready = len(self.results)

    def take(self, wait):
        start, self.taken = self.taken, len(self.results) if wait else max(self.taken, len(self.results) - 20)
        return self.results[start : self.taken]

    def addresses(self):
        """For the native hook, as `native/api.h` declares them."""

        def put(_, views, count, stream, claim):
            proof = fields_of(claim[0]) if claim else None
            return min([self.put(*view.arguments(), stream, proof) for view in views[:count]])

        def take(_, counts):
            if self.taken >= max(self.ready, len(self.results) - 20):
                return False
            counts[0], self.taken = NativeCounts(*self.results[self.taken]), self.taken + 1
            return True

        self.functions = (
            PYFUNCTYPE(c_int64, c_void_p, POINTER(View), c_int64, c_uint64, POINTER(Claim))(put),
            PYFUNCTYPE(c_bool, c_void_p, POINTER(NativeCounts))(take),
        )
        return 0, *(cast(function, c_void_p).value for function in self.functions)


class LateCounter(counter.Counter):
    def __init__(self):
        super().__init__()
        self.devices[-1] = counter._Device(-1, LateQueue())

    def new_queue(self, index):
        return LateQueue()


def pytest_generate_tests(metafunc):
    """Each test runs under both interceptors. TENSORSAN_HOOK picks one, and a slow test takes that or the default."""
    slow = metafunc.definition.get_closest_marker("one_hook")
    if not (slow or os.environ.get(hook_build.VARIABLE)):
        metafunc.parametrize("hook", ["native", "python"], indirect=True)


@pytest.fixture(autouse=True)
def hook(request, monkeypatch):
    name = getattr(request, "param", os.environ.get(hook_build.VARIABLE) or "native")
    monkeypatch.setenv(hook_build.VARIABLE, name)
    return name


@pytest.fixture(params=["cpu", "late", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setattr(counter, "WORTH_A_PROOF", 8)
    if request.param == "late":
        monkeypatch.setattr(frontend, "Counter", LateCounter)
        # Time alone brings no result here.
        monkeypatch.setattr(pending, "_MOST_NAPS", 1)
        # A CUDA build of PyTorch would ask the driver for the stream, and there may be none.
        monkeypatch.setattr(counter, "raw_stream", int)
        monkeypatch.setattr(private, "raw_stream", int)
    torch.manual_seed(0)
    with torch.device("cuda" if request.param == "cuda" else "cpu"):
        yield request.param
