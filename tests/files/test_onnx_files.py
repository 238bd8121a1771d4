"""ONNX files, checked against what the onnx package decodes."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import tensorsan as ts
from files.stored import assert_holds, cut, faulty, healthy, refusal, write_onnx
from tensorsan import formats

TYPES = [name for name, code in onnx.TensorProto.DataType.items() if code and name[:3] not in ("STR", "COM")]


def tensor(name, values):
    return numpy_helper.from_array(values, name)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", TYPES)
def test_every_type_raw_and_in_its_typed_field(tmp_path, name):
    code = getattr(onnx.TensorProto, name)
    source = faulty((5, 7)) if formats.get(code, "onnx").has_nan else np.arange(-5, 30).reshape(5, 7)
    values = source.astype(helper.tensor_dtype_to_np_dtype(code))
    tensors = [tensor("raw", values), helper.make_tensor("typed", code, values.shape, values.flatten())]
    assert_holds(write_onnx(tmp_path / "m", tensors), {each.name: numpy_helper.to_array(each) for each in tensors})


def test_many_varints(tmp_path):
    values = faulty((400, 500), "float16")
    typed = helper.make_tensor("w", onnx.TensorProto.FLOAT16, values.shape, values.flatten())
    assert_holds(write_onnx(tmp_path / "m", [typed]), {"w": values})


def test_constants_subgraphs_functions_and_sparse_tensors(tmp_path):
    def constant(name, **value):
        return helper.make_node("Constant", [], [name], **(value or {"value": tensor("", faulty())}))

    def graph(*nodes, initializers=()):
        return helper.make_graph(nodes, "body", [], [], initializers)

    loop = helper.make_node("Loop", [], ["y"], body=graph(initializers=[tensor("deep", faulty())]))
    nodes = [
        constant("top"),
        constant("one", value_float=float("nan")),
        constant("few", value_floats=[1.0, float("inf")]),
        constant("ints", value_ints=[-3, 0, 300]),
        helper.make_node("If", ["c"], ["z"], then_branch=graph(constant("then")), else_branch=graph(loop)),
        helper.make_node("Clip", ["z"], ["clipped"], max=float("inf")),
    ]
    function = helper.make_function("local", "f", [], ["k"], [constant("k")], [])
    sparse = helper.make_sparse_tensor(tensor("thin", faulty((6,))), tensor("", np.arange(6)), [99])
    path = write_onnx(tmp_path / "m", [], nodes, [function], [sparse])
    small = {"one": np.nan, "few": [1, np.inf], "ints": [-3, 0, 300], "thin.values": faulty((6,))}
    assert_holds(path, {**dict.fromkeys(["top", "then", "deep", "f.k"], faulty()), **small})
    assert [note.tensor for note in ts.scan(path).warnings] == ["clipped.max"]


@pytest.fixture
def model(tmp_path):
    (tmp_path / "model").mkdir()
    tensors = [tensor("a", faulty()), tensor("b", healthy())]
    options = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    return write_onnx(tmp_path / "model/m.onnx", tensors, **options)


def test_external_data_is_not_taken_for_a_checkpoint_of_its_own(model):
    for path in (model, model.parent, f"{model.parent}/*"):
        assert_holds(path, {"a": faulty(), "b": healthy()})


def test_external_data_that_is_short_or_missing(model):
    data = cut(model.with_name("weights.bin"), 9)
    assert refusal(model.parent) == f"{model}, external data weights.bin: cut short: 9 bytes are missing"
    data.write_text("version https://git-lfs.github.com/spec/v1\n".ljust(400))
    assert "weights.bin: a Git LFS pointer" in refusal(model.parent)
    data.unlink()
    assert refusal(model).endswith("weights.bin: the file is missing")


@pytest.mark.parametrize("location", ["../outside", "{tmp}/outside", "link"])
def test_external_data_cannot_be_outside_the_folder(tmp_path, model, location):
    model.with_name("weights.bin").rename(tmp_path / "outside")
    model.with_name("link").symlink_to(tmp_path / "outside")
    proto = onnx.load(model, load_external_data=False)
    for initializer in proto.graph.initializer:
        initializer.external_data[0].value = location.format(tmp=tmp_path)
    model.write_bytes(proto.SerializeToString())
    assert "outside its folder" in refusal(model)
    assert ts.scan(model).tensors == ()


def test_external_data_in_a_hub_cache(tmp_path, model):
    (blobs := tmp_path / "blobs").mkdir()
    for number, path in enumerate(list(model.parent.iterdir())):
        path.symlink_to(path.rename(blobs / str(number)))
    assert_holds(model, {"a": faulty(), "b": healthy()})


def test_truncated(tmp_path):
    path = write_onnx(tmp_path / "m", [tensor("w", healthy((100, 100)))])
    # The last four bytes follow the graph, and nothing before them says so.
    assert refusal(cut(path, 1004)).endswith("cut short: at least 1,000 bytes are missing")
