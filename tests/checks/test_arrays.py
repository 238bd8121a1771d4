"""Every kind of array that needs no framework, and JAX's."""

import array
import copy
import ctypes
import mmap
import pickle
import subprocess
import sys
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import tensorsan as ts
from census.fixtures import to_torch
from census.oracle import NAMES, assert_census, sample

VALUES = sample("float32", 60).reshape(3, 4, 5)


class OnlyDlpack:
    def __init__(self, source):
        self.__dlpack__, self.__dlpack_device__ = source.__dlpack__, source.__dlpack_device__


class OldDlpack(OnlyDlpack):
    def __init__(self, source):
        self.__dlpack__, self.__dlpack_device__ = lambda: source.__dlpack__(), source.__dlpack_device__


class OnlyInterface:
    def __init__(self, source):
        self.__array_interface__ = source.__array_interface__


@pytest.mark.parametrize("wrap", [OnlyDlpack, OldDlpack, OnlyInterface, memoryview])
def test_protocols(wrap):
    for each in (VALUES, VALUES.T[::-1, 1:], VALUES[0, 0, 0, ...], VALUES[:0]):
        assert_census(wrap(each), each)


def test_dlpack_carries_every_format_that_torch_has():
    for name in NAMES:
        if hasattr(torch, name) and ts.formats.get(name).bits >= 8 and name != "bcomplex32":
            if name.startswith("float8") and torch.__version__ < "2.10":  # its DLPack has no float8
                continue
            values = sample(name, 60).reshape(6, 10)
            assert_census(OnlyDlpack(to_torch(values).T), values.T)


def test_buffers_numbers_and_lists():
    numbers = [1.0, float("nan"), 0.0]
    for each in (array.array("f", numbers), (ctypes.c_double * 3)(*numbers), numbers, tuple(numbers)):
        assert_census(each, np.array(numbers))
    for each in (float("-inf"), 7, True, complex(1, np.nan), np.float16(65504), [[1, 2], [3, np.inf]], []):
        assert_census(each, np.array(each))
    assert ts.census(b"\0\xff").zero == 1
    assert ts.census([10**30, np.nan]).max_abs == 1e30


def test_read_only_memory_mapped_and_matrix(tmp_path):
    np.save(tmp_path / "x.npy", np.asfortranarray(VALUES))
    assert_census(np.load(tmp_path / "x.npy", mmap_mode="r"), VALUES)
    assert_census(VALUES[0].view(np.matrix), VALUES[0])


def test_masked_values_do_not_count():
    for keep in (np.isfinite(VALUES), np.arange(60).reshape(VALUES.shape) % 3 > 0, np.inf < VALUES):
        assert_census(np.ma.array(VALUES, mask=~keep), VALUES, keep)
    assert_census(np.ma.array(VALUES), VALUES)
    assert ts.census(np.ma.array(VALUES.astype(">f4"), mask=np.isnan(VALUES))).nan == 0


def test_structured_arrays_are_counted_field_by_field():
    records = np.zeros(4, [("name", "U3"), ("id", "i1"), ("at", [("xy", ">f4", 2), ("t", "f8")])])
    records["at"]["t"][3], records["at"]["xy"][2, 1] = np.nan, np.inf
    assert ts.census(records) == ts.Census(16, 1, 1, 0, 14, 0, 0, 0.0, (2, 1), False)
    with pytest.raises(ts.NumericsError, match=r"records\['at'\]\['xy'\] in"):
        ts.check(records, "records")


def test_nothing_is_copied():
    large = np.ones((2000, 2000), ">f4")
    arrays = [large, large.T[::-2], memoryview(large), OnlyDlpack(large.view("f4"))]
    ts.check(arrays)
    tracemalloc.start()
    ts.check(arrays)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 100_000


def test_a_raw_address():
    view = ts.View(VALUES[2].ctypes.data, "F32", (3, 5), byte_strides=(-80, 4), owner=VALUES)
    assert_census(view, VALUES[::-1, 0])
    swapped = VALUES.byteswap()
    assert_census(ts.View(swapped.ctypes.data, np.float32, VALUES.shape, byteorder=">"), VALUES)
    assert ts.census(ts.View(0, "float32", (0, 3))).size == 0


def test_a_view_is_never_parted_from_its_owner():
    for view in (ts.View(VALUES.ctypes.data, "float32", 60, owner=VALUES), ts.blas.vector(VALUES, 60)):
        assert copy.copy(view) is copy.deepcopy([view])[0] is view
        with pytest.raises(TypeError, match="cannot be pickled"):
            pickle.dumps(view)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "words"),
    [
        ((0, "float32", 3), {}, ValueError, "null"),
        ((-8, "float32", 3), {}, ValueError, "address space"),
        ((4096, "float32", (3, -1)), {}, ValueError, "negative"),
        ((4096, "float32", (2.5,)), {}, TypeError, "shape"),
        ((4096, "float32", 3), {"byte_strides": [1 << 62]}, ValueError, "overflow"),
        ((4096, "float32", 3), {"byte_strides": [-4096]}, ValueError, "overflow"),
        ((4096, "float32", (1 << 40, 1 << 40)), {"byte_strides": [0, 0]}, ValueError, "overflow"),
        ((4096, "float32", (3, 3)), {"byte_strides": [4]}, ValueError, "takes 2 byte_strides"),
        ((4096, "float4_e2m1fn", (3, 4)), {"byte_strides": [2, 1]}, ValueError, "packed"),
        ((4096, "float32", 3), {"byteorder": "big"}, ValueError, "byteorder"),
        ((4096, "float32", 3), {"device": "tpu"}, ValueError, "'tpu'"),
        ((4096, "float32", 3), {"device": "cuda"}, ValueError, "needs the stream"),
        ((4096, "float32", 3), {"stream": 0}, ValueError, "no stream"),
        ((4096, "float32", 3), {}, ValueError, "has no memory"),
    ],
)
def test_a_bad_view_is_refused(arguments, options, error, words):
    with pytest.raises(error, match=words):
        ts.check(ts.View(*arguments, **options))


@pytest.mark.parametrize("name", ["float32", "bfloat16", "float8_e4m3fn", "float4_e2m1fn", "complex64", "int4", "bool"])
def test_jax(name):
    values = sample(name, 60).reshape(6, 10)
    assert_census(jnp.asarray(values), values)


def test_jax_arrays_without_data_say_so():
    with pytest.raises(ValueError, match="tracer holds no data"):
        jax.jit(ts.census)(1.0)
    gone = jnp.ones(3)
    gone.delete()
    with pytest.raises(ValueError, match="deleted"):
        ts.census(gone)


def test_jax_pytrees_and_keys():
    tree = jax.tree_util.Partial(print, jax.random.key(0), weight=jnp.array([1, jnp.nan]))
    with pytest.raises(ts.NumericsError, match="weight"):
        ts.check(tree)


SHARDED = """
import jax, numpy as np, tensorsan as ts
jax.config.update("jax_platforms", "cpu"), jax.config.update("jax_num_cpu_devices", 4)
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
x = np.arange(24, dtype="f").reshape(4, 6); x[1, 0] = x[0, 5] = np.nan
mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("a", "b"))
for spec in P("a", "b"), P(None, "b"), P():
    sharded = jax.device_put(x, NamedSharding(mesh, spec))
    assert ts.census(sharded) == ts.census(x)
    assert ts.describe(sharded, values=24).replace(" (sharded)", "") == ts.describe(x, values=24)
"""


def test_sharded_jax_arrays_count_replicas_once():
    subprocess.run([sys.executable, "-c", SHARDED], check=True)


def test_checking_loads_no_framework():
    program = (
        "import sys, tensorsan as ts; ts.check({'a': [1.0]}); print(*{name.split('.')[0] for name in sys.modules})"
    )
    loaded = set(subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout.split())
    assert "numpy" in loaded
    assert not loaded & {"torch", "jax", "cupy", "cuda", "rich", "typer"}


def test_one_masked_record():
    records = np.ma.array(np.array([(np.nan, 1), (1, np.nan)], "f4,f4"), mask=[(1, 0), (0, 0)])
    assert [(each.size, each.nan) for each in map(ts.census, records)] == [(1, 0), (2, 1)]


def test_a_cyclic_list_is_refused_at_once():
    loop = []
    loop += [loop, loop]
    for call in (ts.census, ts.check, ts.describe, lambda x: ts.blas.vector(x, 1)):
        with pytest.raises(ValueError, match="cyclic"):
            call(loop)


def test_a_refused_export_is_named():
    class Producer:
        values = np.ones(2, ">f4")
        __dlpack__, __dlpack_device__ = values.__dlpack__, values.__dlpack_device__

    with pytest.raises(ValueError, match=r"x\[0\]: this Producer refuses .* byte order"):
        ts.check([Producer()])


def test_memory_that_is_reserved_but_unreadable_is_refused():
    """That is how a GPU's addresses look on the host."""
    with mmap.mmap(-1, mmap.PAGESIZE) as page:
        address = ctypes.addressof(ctypes.c_char.from_buffer(page))
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE), 0)
        with pytest.raises(ValueError, match=f"{address + 15:#x}.*device='cuda'"):
            ts.check(ts.View(address, "float32", 4))
        for pointer in (address, 4096):
            with pytest.raises(ValueError, match="a pointer of the batch reaches"):
                ts.check(ts.blas.vector(np.array([VALUES.ctypes.data, pointer]), 4, points_to="float32"))


def test_an_empty_view_cannot_overflow_either():
    assert ts.census(ts.View(0, "float32", (0, 3))).size == 0
    for shape, strides in [((2**70, 0), None), ((0, 2), (2**70, 4))]:
        with pytest.raises(ValueError, match="overflow"):
            ts.View(0, "float32", shape, byte_strides=strides)


@pytest.mark.parametrize("typestr", ["<f4", ">f4", ">f2", "<c8", "|u1", "<i8"])
def test_a_view_takes_numpys_type_strings(typestr):
    values = np.array([1, 0, 3] if typestr[1] in "iu" else [1, np.nan, 3], typestr)
    assert ts.census(ts.View(values.ctypes.data, typestr, 3)) == ts.census(values)
