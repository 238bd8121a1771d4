"""Random graphs with several births, against an oracle that heals one birth at a time."""

import random

import numpy as np
import onnxruntime as ort
import pytest

import tensorsan as ts
from onnx_source.graphs import saved

# Each node `born{n}` spoils the elements of a 4x4 tensor that a mask names. With no element named, it is healed.
BIRTHS = [
    ("a{n} = Abs({x})  b{n} = Add(a{n}, one)  c{n} = Mul(b{n}, sign{n})  born{n} = Sqrt(c{n})", "domain_error"),
    ("a{n} = Abs({x})  b{n} = Add(a{n}, one)  c{n} = Mul(b{n}, sign{n})  born{n} = Log(c{n})", "domain_error"),
    ("a{n} = Mul({x}, keep{n})  born{n} = Div(a{n}, keep{n})", "division_by_zero"),
    ("a{n} = Sin({x})  b{n} = Sub(keep{n}, two)  c{n} = Div(a{n}, four)  d{n} = Sum(b{n}, c{n}, keep{n})"
     "  born{n} = Acos(d{n})", "domain_error"),
]  # fmt: skip
STEPS = [
    "{v} = Add({x}, {y})",
    "{v} = Sub({x}, {y})",
    "{v} = Transpose({x})",
    "{v} = Gather({x}, order)",
    "{v}a = Reshape({x}, oblong)  {v}b = Transpose({v}a)  {v} = Reshape({v}b, square)",
    "{v} = Where(choice, {x}, {y})",
    "{v} = Where(choice, one, {x})",
    "{v} = Trilu({x})",
    "{v}a, {v}b = Split<num_outputs=2>({x})  {v}c, {v}d = Split<num_outputs=2>({y})  {v} = Concat<axis=0>({v}a, {v}d)",
    "{v} = CumSum({x}, first)",
    "{v} = MatMul({x}, weight)",
    "{v}a = ReduceMean<keepdims=1>({x}, at1)  {v} = Expand({v}a, square)",
    "{v} = LayerNormalization({x}, gain)",
    "{v}a = Cast<to=11>({x})  {v} = CastLike({v}a, one)",
    "{v}a = SplitToSequence({x})  {v} = ConcatFromSequence<axis=0>({v}a)",
    """{v} = Scan({x}) <num_scan_inputs=1, scan_input_directions=[1],
        body = turn (ELEMENT[4] {v}a) => (ELEMENT[4] {v}b) {{ {v}b = Neg({v}a) }}>""",
]


def generate(seed):
    """The nodes of a graph, and the cause of each of its births."""
    rng, nodes, causes = random.Random(seed), [], []
    for number in range(1, 11):
        names = {key: f"v{max(0, number - 1 - int(rng.expovariate(0.9)))}" for key in "xy"}
        if len(causes) < 4 and rng.random() < 0.4:
            text, cause = rng.choice(BIRTHS)
            nodes += [text.format(n=len(causes), **names), f"v{number} = Identity(born{len(causes)})"]
            causes.append(cause)
        else:
            nodes.append(rng.choice(STEPS).format(v=f"v{number}", **names))
    return "\n".join([*nodes, "y = Slice(v10, starts, ends)"]), causes


def model_of(folder, nodes, seed, dtype):
    rng, element = np.random.default_rng(seed), {np.float32: "float", np.float16: "float16"}[dtype]
    row = rng.integers(4)
    floats = {"one": 1, "two": 2, "four": 4, "weight": rng.random((4, 4)), "gain": rng.random(4) + 1}
    others = {"order": rng.permutation(4), "choice": rng.random((4, 4)) > 0.5, "first": 0, "at1": [1]}
    others |= {"oblong": [2, 8], "square": [4, 4], "starts": [row, 0], "ends": [row + 1, rng.integers(1, 5)]}
    inputs = ", ".join(f"{element}[4, 4] {name}" for name in feed_of(seed, (), dtype))
    text = f"g ({inputs}) => ({element}[1, n] y) {{ {nodes.replace('ELEMENT', element)} }}"
    return saved(folder, text, **{name: dtype(value) for name, value in floats.items()}, **others)


def feed_of(seed, active, dtype):
    rng = np.random.default_rng([seed, 1])
    feed = {"v0": rng.random((4, 4)) + 1}
    for n in range(4):
        keep = (rng.random((4, 4)) > 0.15) | (n not in active)
        feed |= {f"keep{n}": keep, f"sign{n}": 2 * keep - 1}
    return {name: array.astype(dtype) for name, array in feed.items()}


@pytest.mark.parametrize(("dtype", "seeds"), [(np.float32, range(70)), (np.float16, range(70, 100))])
def test_the_origin_is_a_birth_that_spoils_the_result_by_itself(tmp_path, dtype, seeds):
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    harmful = with_decoys = 0
    for seed in seeds:
        nodes, causes = generate(seed)
        # The oracle runs in float32, for which every op has a kernel.
        oracle = ort.InferenceSession(model_of(tmp_path, nodes, seed, np.float32), options)
        results = [oracle.run(None, feed_of(seed, [n], np.float32))[0] for n in range(len(causes))]
        guilty = {f"born{n}": causes[n] for n, result in enumerate(results) if not np.isfinite(result).all()}
        report = ts.locate(model_of(tmp_path, nodes, seed, dtype), kwargs=feed_of(seed, range(4), dtype))
        assert len(report.findings) == bool(guilty), (seed, nodes)
        for finding in report.findings:
            harmful, with_decoys = harmful + 1, with_decoys + ("born0" not in guilty)
            assert (guilty.get(finding.origin.node), finding.uncertain) == (finding.cause, None), (seed, nodes)
    assert harmful > len(seeds) / 4 and with_decoys > len(seeds) / 10
