"""Models and inputs as files: external data, memory, seeded inputs, and what is wrong with them."""

import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import tensorsan as ts
from commands import call
from onnx_source.graphs import saved, single, strictly
from tensorsan._frontends.onnx import feeds, model, saving, seeds
from tensorsan._tracers.onnx import locate

PAIR = "g (float[batch, 3] x, int64[batch] ids) => (float[batch, 3] y) { row = Gather(table, ids)  y = Add(x, row) }"
TABLE = np.arange(300, dtype=np.float32).reshape(100, 3)
GOOD = {"x": np.ones((2, 3), np.float32), "ids": np.array([0, 99])}
EXPECTS = r"expects x: float32 \[batch, 3\]; ids: int64 \[batch\]"


@pytest.fixture
def pair(tmp_path):
    return saved(tmp_path, PAIR, table=TABLE)


@pytest.fixture
def external(pair):
    onnx.save(onnx.load(pair), pair, save_as_external_data=True, location="table.bin", size_threshold=0)
    return pair


@pytest.mark.parametrize(
    ("feed", "problem"),
    [
        ({"X": GOOD["x"], "ids": GOOD["ids"]}, "no input named 'X'; the input 'x' is missing"),
        (GOOD | {"x": np.ones((2, 3))}, "'x' is float64"),
        (GOOD | {"ids": [0.5, 1]}, "'ids' is float64"),
        (GOOD | {"x": np.ones((2, 4), np.float32)}, r"'x' has the shape \[2, 4\]"),
        (GOOD | {"x": np.ones(3, np.float32)}, r"'x' has the shape \[3\]"),
        (GOOD | {"ids": np.arange(3)}, r"the node y, Add\(float32 \[2, 3\], float32 \[3, 3\]\), failed"),
        (GOOD | {"ids": np.array([0, 100])}, "the node row, .* out of data bounds"),
    ],
)
def test_wrong_inputs_list_what_is_expected(pair, feed, problem):
    with pytest.raises(ts.TensorsanError, match=f"{problem}.*{EXPECTS}"):
        ts.locate(pair, kwargs=feed)


def test_inputs_in_any_layout(pair):
    right = GOOD["x"] + TABLE[[0, 99]]
    for x in (GOOD["x"].tolist(), GOOD["x"].astype(">f4"), np.ones((3, 2), np.float32).T):
        np.testing.assert_array_equal(strictly(pair, GOOD | {"x": x})[1]["y"], right)


def test_bfloat16_survives_an_npz_file(tmp_path):
    np.savez(tmp_path / "feed.npz", x=np.array([3], ml_dtypes.bfloat16))
    path = saved(tmp_path, "g (bfloat16[1] x) => (bfloat16[1] y) { y = Neg(x) }")
    assert strictly(path, feeds.read(tmp_path / "feed.npz"))[1]["y"] == -3


@pytest.mark.parametrize(
    ("content", "problem"), [(b"", "is empty"), (b"PK\3\4", "not a whole"), (b"1,2", "not a whole")]
)
def test_a_bad_file_of_inputs(tmp_path, content, problem):
    (tmp_path / "feed.npz").write_bytes(content)
    with pytest.raises(ts.TensorsanError, match=f"feed.npz .*{problem}"):
        feeds.read(tmp_path / "feed.npz")


@pytest.mark.parametrize("shape", ["batch=500", "x=500x3", "ids:[500]"])
def test_seeded_inputs(pair, shape):
    shapes = seeds.parse_shapes([shape])
    first, (note,) = feeds.prepare(model.load(pair), None, shapes)
    assert "seeded random ones were used (x [500, 3], ids [500])" in note.what
    assert (first["ids"].min(), first["ids"].max()) == (0, 99)
    np.testing.assert_array_equal(first["x"], feeds.prepare(model.load(pair), None, shapes)[0]["x"])
    assert locate(pair, None, shapes=shapes).warnings == (note,)


@pytest.mark.parametrize(
    ("shape", "problem"),
    [("x=2x4", EXPECTS), ("size=2", f"'size'.*{EXPECTS}"), ("x", "neither"), ("batch=999999999999", "the most is")],
)
def test_wrong_shapes(pair, shape, problem):
    with pytest.raises(ts.TensorsanError, match=problem):
        locate(pair, None, shapes=seeds.parse_shapes([shape]))


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda content: b"", "is empty"),
        (lambda content: content[:200], "cut short"),
        (lambda content: content[:2], "no graph with outputs"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (lambda content: content.replace(b"table", b"chair", 1), "nothing in its graph makes 'chair'"),
    ],
)
def test_a_bad_model(pair, damage, problem):
    pair.write_bytes(damage(pair.read_bytes()))
    with pytest.raises(ts.TensorsanError, match=f"model.onnx .*{problem}"):
        ts.locate(pair, kwargs=GOOD)


def test_an_unsupported_op(tmp_path):
    path = saved(tmp_path, "g (float[1] x) => (float[1] y) { [fused] y = own.Plugin(x) }")
    with pytest.raises(ts.TensorsanError, match=r"node fused, own.Plugin\(float32 \[1\]\), is unsupported"):
        ts.locate(path)


def test_external_data(external):
    np.testing.assert_array_equal(strictly(external, GOOD)[1]["y"], GOOD["x"] + TABLE[[0, 99]])
    data = external.with_name("table.bin")
    data.write_bytes(bytes(100))
    with pytest.raises(ts.TensorsanError, match=r"table\.bin, which is cut short"):
        ts.locate(external)
    data.unlink()
    with pytest.raises(ts.TensorsanError, match=r"'table' in the external file .*table\.bin, which is missing"):
        ts.locate(external)


def test_external_data_stays_in_the_model_s_folder(external):
    proto = onnx.load(external, load_external_data=False)
    proto.graph.initializer[0].external_data[0].value = "../table.bin"
    (external.parent / "inner").mkdir()
    (external.parent / "inner/model.onnx").write_bytes(proto.SerializeToString())
    with pytest.raises(ts.TensorsanError, match="outside its own folder"):
        ts.locate(external.parent / "inner/model.onnx")


def test_a_model_too_large_for_one_file_is_saved_with_a_data_file(pair, monkeypatch):
    monkeypatch.setattr(onnx.checker, "MAXIMUM_PROTOBUF", pair.stat().st_size)
    assert saving.save(model.load(pair), pair.with_name("copy.onnx")) == pair.with_name("copy.onnx.data")
    assert pair.with_name("copy.onnx.data").exists()
    np.testing.assert_array_equal(
        onnx.numpy_helper.to_array(onnx.load(pair.with_name("copy.onnx")).graph.initializer[0]), TABLE
    )


def test_sparse_weights_and_nodes_out_of_order(tmp_path):
    proto = onnx.load(saved(tmp_path, "g (float[3] x) => (float[3] y) { y = Neg(sum)  sum = Add(x, w) }"))
    parts = onnx.numpy_helper.from_array(single(5), "w"), onnx.numpy_helper.from_array(np.array([1]))
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [3]))
    onnx.save(proto, tmp_path / "model.onnx")
    assert strictly(tmp_path / "model.onnx", [single(1, 1, 1)])[1]["y"].tolist() == [-1, -6, -1]


def test_over_2_gb_in_the_memory_of_the_live_tensors(tmp_path):
    """The weights are a sparse file of zeros, with a NaN at its very end."""
    layers, size = 130, 1 << 22
    body = " ".join(f"v{index + 1} = Add(v{index}, w{index})" for index in range(layers))
    proto = onnx.load(saved(tmp_path, f"g (float[1] v0) => (float[{size}] v{layers}) {{ {body} }}"))
    for index in range(layers):
        weight = proto.graph.initializer.add(name=f"w{index}", data_type=TensorProto.FLOAT, dims=[size])
        weight.data_location = TensorProto.EXTERNAL
        weight.external_data.add(key="location", value="weights.bin")
        weight.external_data.add(key="offset", value=str(4 * size * index))
    (tmp_path / "model.onnx").write_bytes(proto.SerializeToString())
    with (tmp_path / "weights.bin").open("wb") as file:
        file.seek(4 * size * layers - 4)
        file.write(single(np.nan).tobytes())
    code = """import re, tensorsan as ts
origin = ts.locate("model.onnx").findings[0].origin
print(origin.tensor, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])"""
    tensor, kilobytes = call(sys.executable, "-c", code, cwd=tmp_path).stdout.split()
    assert tensor == "w129"
    assert int(kilobytes) < 500_000
