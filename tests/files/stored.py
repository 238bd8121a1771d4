"""What the tests of stored tensors share: values with known faults, and their census by plain NumPy."""

import io
import json
import struct
import tarfile

import numpy as np

import tensorsan as ts


def faulty(shape=(6, 8), dtype="float32", seed=0):
    """A NaN two thirds of the way through, an infinity of each sign after it, and a zero."""
    values = np.random.default_rng(seed).normal(size=shape).astype(dtype)
    values.flat[0] = 0
    values.flat[values.size * 2 // 3] = np.nan
    values.flat[-2:] = np.array([np.inf, -np.inf]).astype(dtype)
    return values


def healthy(shape=(6, 8), dtype="float32"):
    return np.random.default_rng(1).normal(size=shape).astype(dtype)


def expected(values):
    wide = np.asarray(values).astype(np.float64)
    bad = np.argwhere(~np.isfinite(wide))
    counts = [int(each.sum()) for each in (np.isnan(wide), wide == np.inf, wide == -np.inf, wide == 0)]
    largest = float(np.abs(wide[np.isfinite(wide)]).max(initial=0))
    return wide.shape, wide.size, *counts, largest, tuple(map(int, bad[0])) if len(bad) else None


def observed(row):
    return row.shape, row.size, row.nan, row.posinf, row.neginf, row.zero, row.max_abs, row.first_bad


def rows(*paths, **options):
    report = ts.scan(*paths, **options)
    assert not report.unchecked, report.unchecked
    return {row.name: row for row in report.tensors}


def assert_holds(path, arrays):
    found = {name: observed(row) for name, row in rows(path).items()}
    wanted = {name: expected(values) for name, values in arrays.items()}
    assert found == wanted, f"\n{found}\n{wanted}"


def refusal(*paths):
    """The one thing that a scan could not check."""
    (part,) = ts.scan(*paths).unchecked
    return f"{part.what}: {part.why}"


def cut(path, missing):
    path.write_bytes(path.read_bytes()[:-missing])
    return path


def saved(save, *values, **options):
    """The bytes that `save(file, *values)` writes."""
    save(file := io.BytesIO(), *values, **options)
    return file.getvalue()


def write_tar(path, members, mode="w", **options):
    """A value is a file's bytes, or the attributes of a member with no data."""
    with tarfile.open(path, mode, **options) as archive:
        for name, content in members.items():
            info, is_file = tarfile.TarInfo(name), isinstance(content, bytes)
            for key, value in ({"size": len(content)} if is_file else content).items():
                setattr(info, key, value)
            archive.addfile(info, io.BytesIO(content) if is_file else None)
    return path


def raw_safetensors(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def write_gguf(path, tensors, *, vocabulary=(), **options):
    """A value is an array, or a pair of raw blocks and their type."""
    import gguf

    writer = gguf.GGUFWriter(path, "llama", **options)
    if vocabulary:
        writer.add_token_list(vocabulary)
        writer.add_token_scores([0.0] * len(vocabulary))
    for name, value in tensors.items():
        data, kind = value if isinstance(value, tuple) else (value, None)
        writer.add_tensor(name, data.copy(), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_onnx(path, initializers=(), nodes=(), functions=(), sparse=(), **options):
    import onnx

    graph = onnx.helper.make_graph(nodes, "graph", [], [], initializers, sparse_initializer=sparse)
    onnx.save(onnx.helper.make_model(graph, functions=functions), path, **options)
    return path
