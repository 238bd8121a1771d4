"""Findings in ONNX models, and harmless look-alikes."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
import pytest

import tensorsan as ts
from onnx_source.graphs import half, saved, single, strictly

SQUARE = "g (float16[n] x) => (float16[n] y) { square = Mul(x, x)  y = Div(square, x) }"
MASKED = """g (float[2, 2] x, bool[2, 2] keep) => (float[2, 2] y) {
    masked = Where(keep, x, minus_inf)  %s }"""
MINUS_INF = np.float32(-np.inf)
ONE_ROW_CLOSED = {"x": np.ones((2, 2), np.float32), "keep": np.array([[True, False], [False, False]])}


def only_finding(path, **feed):
    report = ts.locate(path, kwargs=feed)
    assert len(report.findings) == 1, report
    assert ts.Report.from_json(report.to_json()) == report
    finding = report.findings[0]
    assert not any(word in finding.fix for word in ("torch", "masked_fill", "clamp(", "checkpoint")), finding.fix
    return finding


def test_an_overflow_that_onnx_runtime_hides(tmp_path):
    path = saved(tmp_path, SQUARE)
    assert ort.InferenceSession(path).run(None, {"x": half(300)})[0] == 300
    finding = only_finding(path, x=half(1, 300))
    assert (finding.origin.node, finding.origin.op, finding.cause) == ("square", "Mul", "overflow")
    assert (finding.evidence, finding.symptom.what) == ("300 * 300 at [1]", "Inf in the output y")
    assert finding.damage.cells == ((0.0, 1.0),)
    assert ts.locate(path, (half(1, 200),)).verdict == "clean"


# The body, its operand, and the finding's node, cause and symptom.
FAULTS = [
    ("root = Sqrt(x)  y = Add(root, x)", half(-1, 1), "root", "domain_error", "read"),
    ("y = Div(x, x)", half(0, 1), "y", "division_by_zero", "read"),
    ("decoy = Exp(x)  a = Tanh(decoy)  b = Sub(a, a)  y = Log(b)", half(50, 1), "y", "division_by_zero", "read"),
    ("p = Mul(x, x)  r = Sqrt(p)  y = Div(x, r)", half(300, 1), "p", "absorbed_overflow", "absorbed"),
    ("r = Sqrt(x)  i = Cast<to=3>(r)  y = Cast<to=10>(i)", half(-1, 1), "r", "domain_error", "cast"),
    ("i = Cast<to=7>(x)  n = Mul(i, i)  y = Cast<to=10>(n)", half(300, 1), "y", "cast_overflow", "read"),
    (
        "p = Mul(x, x)  e = Constant<value_float=-0.5>()  r = Pow(p, e)  y = Mul(x, r)",
        *(half(300, 1), "p", "absorbed_overflow", "absorbed"),
    ),
    ("n = ReduceL2(x)  y = Div(x, n)", half(6e4, 6e4), "n", "absorbed_overflow", "absorbed"),
    ("r = Sqrt(x)  i = ArgMax(r)  y = Gather(x, i)", half(-1, 1), "r", "domain_error", "choice"),
    ("w = Cast<to=1>(x)  p = Mul(w, w)  y = Cast<to=10>(p)", half(300, 1), "y", "cast_overflow", "read"),
    (
        "c = Constant<value_float=1e-12>()  e = Cast<to=10>(c)  d = Add(x, e)  y = Div(x, d)",
        *(half(0, 1), "y", "epsilon_underflow", "read"),
    ),
    (
        "c = Constant<value_float=-1e9>()  m = Cast<to=10>(c)  y = Mul(x, m)",
        *(half(0, 1), "m", "cast_overflow", "read"),
    ),
]


@pytest.mark.parametrize(("body", "x", "node", "cause", "symptom"), FAULTS)
def test_faults(tmp_path, body, x, node, cause, symptom):
    finding = only_finding(saved(tmp_path, f"g (float16[n] x) => (float16[m] y) {{ {body} }}"), x=x)
    assert (finding.origin.node, finding.cause, finding.symptom.kind) == (node, cause, symptom)


@pytest.mark.parametrize(
    "body",
    [
        "e = Exp(x)  d = Add(e, one)  y = Div(one, d)",
        "r = Sqrt(x)  bad = IsNaN(r)  y = Where(bad, one, r)",
        "r = Sqrt(x)  fine = Greater(r, one)  y = Where(fine, r, one)",
        "r = Sqrt(x)  s = Shape(r)  y = Reshape(x, s)",
        "p = Mul(x, x)  r = Sqrt(p)  unused = Div(x, r)  y = Neg(x)",
        "m = Greater(x, one)  f = Cast<to=10>(m)  l = Log(f)  s = Add(x, l)  y = Softmax(s)",
    ],
)
def test_harmless_births(tmp_path, body):
    path = saved(tmp_path, f"g (float16[n] x) => (float16[n] y) {{ {body} }}", one=np.float16(1))
    assert ts.locate(path, kwargs={"x": half(300, -4)}).verdict == "clean"


def test_a_mask_is_blamed_on_the_node_that_misuses_it(tmp_path):
    finding = only_finding(saved(tmp_path, MASKED % "y = Softmax(masked)", minus_inf=MINUS_INF), **ONE_ROW_CLOSED)
    assert (finding.origin.node, finding.cause) == ("y", "masked_row")
    assert (finding.chain[0].role, finding.chain[0].node) == ("wrote", "masked")


def test_a_mask_in_an_output_is_only_a_warning(tmp_path):
    report = ts.locate(saved(tmp_path, MASKED % "y = Identity(masked)", minus_inf=MINUS_INF), kwargs=ONE_ROW_CLOSED)
    assert (report.verdict, [note.tensor for note in report.warnings]) == ("clean", ["y"])


@pytest.mark.parametrize("weight", [single(1, np.nan), single(1, np.inf), np.float32(np.nan), np.float32(np.inf)])
@pytest.mark.parametrize("as_node", [False, True])
def test_a_bad_weight(tmp_path, weight, as_node):
    path = saved(tmp_path, "g (float[2] x) => (float[2] y) { y = Mul(x, w) }", w=weight)
    if as_node:
        model = onnx.load(path)
        model.graph.node.append(onnx.helper.make_node("Constant", [], ["w"], value=model.graph.initializer.pop()))
        onnx.save(model, path)
    finding = only_finding(path, x=single(1, 2))
    assert (finding.cause, finding.origin.tensor, finding.origin.node) == ("bad_weight", "w", "y")


def test_a_bad_weight_that_is_only_looked_up(tmp_path):
    path = saved(tmp_path, "g (int64[1] id) => (float[1] y) { y = Gather(w, id) }", w=single(1, np.nan))
    assert only_finding(path, id=[1]).cause == "bad_weight"
    assert [birth.node for birth in ts.locate(path, ([0],)).ignored] == ["y"]


def test_a_bad_input(tmp_path):
    finding = only_finding(saved(tmp_path, SQUARE), x=half(1, np.nan))
    assert (finding.cause, finding.origin.tensor, finding.origin.phase) == ("bad_input", "x", "input")


def test_formats_without_a_kernel_are_rounded_too(tmp_path):
    path = saved(tmp_path, "g (bfloat16[n] x, bfloat16[n] z) => (bfloat16[n] y) { s = Add(x, z)  y = Sub(s, x) }")
    x, z = np.array([[256, 1], [1, 1]], ml_dtypes.bfloat16)
    assert strictly(path, {"x": x, "z": z})[1]["y"].tolist() == [0, 1]
    huge = np.array([3e38], ml_dtypes.bfloat16)
    assert only_finding(path, x=huge, z=huge).origin.node == "s"


def test_a_cast_to_float8_overflows_or_saturates(tmp_path):
    text = "g (float[n] x) => (float[n] y) { small = Cast<to=17, saturate=%d>(x)  y = Cast<to=1>(small) }"
    assert only_finding(saved(tmp_path, text % 0), x=single(1000)).cause == "cast_overflow"
    (warning,) = ts.locate(saved(tmp_path, text % 1), (single(1000),)).warnings
    assert warning.what == "a cast to float8_e4m3fn saturates at 448 in small"


def test_a_nan_does_not_vanish_in_a_map_or_a_quantizer(tmp_path):
    text = """g (float[1, 2] x) => (seq(map(int64, float)) y) {
        r = Sqrt(x)  y = ai.onnx.ml.ZipMap<classlabels_int64s=[0, 1]>(r) }"""
    assert only_finding(saved(tmp_path, text), x=single([-1, 1])).origin.node == "r"
    text = "g (float[2] x) => (uint8[2] y) { r = Sqrt(x)  y = QuantizeLinear(r, scale) }"
    assert only_finding(saved(tmp_path, text, scale=np.float32(1)), x=single(-1, 1)).origin.node == "r"


def test_nodes_can_be_ignored(tmp_path):
    report = ts.locate(saved(tmp_path, SQUARE), (half(300),), ignore=["squ*"])
    assert not report.findings
    assert [(each.node, each.reason) for each in report.ignored] == [("square", "declared deliberate")]


def test_inside_a_branch_inside_a_loop(tmp_path):
    path = saved(
        tmp_path,
        """g (float16[1] x, int64 turns, bool grow) => (float16[1] y, float16[n, 1] all) {
            y, all = Loop(turns, "", x) <body = turn (int64 i, bool going, float16[1] v)
                    => (bool again, float16[1] next, float16[1] seen) {
                next = If(grow) <then_branch = up () => (float16[1] product) { product = Mul(v, x) },
                                 else_branch = same () => (float16[1] copy) { copy = Identity(v) }>
                again = Identity(going)
                seen = Identity(v)
            }> }""",
    )
    report, outputs = strictly(path, {"x": half(10), "turns": 3, "grow": True})
    assert (outputs["y"].tolist(), outputs["all"].tolist()) == ([10000], [[10], [100], [1000]])
    assert [note.what for note in report.warnings] == ["these inputs did not reach the else_branch in next"]
    assert strictly(path, {"x": half(10), "turns": 0, "grow": True})[1]["all"].shape == (0, 1)
    assert only_finding(path, x=half(10), turns=9, grow=True).origin.node == "product"


def test_a_loop_that_waits_on_a_nan_is_stopped(tmp_path):
    path = saved(
        tmp_path,
        """g (float x) => (float y) {
            y = Loop("", "", x) <body = turn (int64 i, bool going, float v) => (bool again, float root) {
                root = Sqrt(v)  done = Less(root, two)  again = Not(done) }> }""",
        two=np.float32(2),
    )
    report = ts.locate(path, (np.float32(-1),))
    assert (report.findings[0].origin.node, report.unchecked[0].what) == ("root", "the rest of the model")


def test_inside_a_scan_and_a_sequence(tmp_path):
    path = saved(
        tmp_path,
        """g (float16[n] x) => (float16[n] y) {
            roots = Scan(x) <num_scan_inputs=1, body = turn (float16 v) => (float16 root) { root = Sqrt(v) }>
            pieces = SplitToSequence(roots)
            y = ConcatFromSequence<axis=0>(pieces) }""",
    )
    assert only_finding(path, x=half(4, -4, 9)).origin.node == "root"


def test_inside_nested_functions(tmp_path):
    path = saved(
        tmp_path,
        """g (float16[n] x) => (float16[n] y) { [first] a = own.Outer<k=2.0>(x)  [second] y = own.Outer(a) }
        <domain: "own", opset_import: ["": 21, "own": 1]>
        Outer <k: float = 1000.0> (v) => (w) { [inner] w = own.Scale<by: float = @k>(v) }
        <domain: "own", opset_import: ["": 21]>
        Scale <by> (v) => (w) { c = Constant<value_float: float = @by>()  h = CastLike(c, v)  w = Mul(v, h) }""",
    )
    assert strictly(path, {"x": half(3)})[1]["y"] == 6000
    assert only_finding(path, x=half(100)).origin.node == "second/inner/Mul"


def test_a_finding_outlives_an_unsupported_op(tmp_path):
    text = "g (float[n] x) => (float[n] y) { r = Sqrt(x)  i = Cast<to=7>(r)  y = own.Plugin(i) }"
    report = ts.locate(saved(tmp_path, text), (single(-1),))
    assert report.findings[0].origin.node == "r"
    assert "own.Plugin" in report.unchecked[0].why


def test_the_exporter_s_module_and_line(tmp_path):
    import torch

    class Square(torch.nn.Module):
        def forward(self, x):
            return x * x  # origin

    model = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Sequential(Square())).eval()
    torch.onnx.export(model, (torch.ones(2).half(),), tmp_path / "model.onnx", input_names=["x"], verbose=False)
    finding = only_finding(tmp_path / "model.onnx", x=half(300, 1))
    assert (finding.origin.module, finding.origin.file) == ("1.0", __file__)
    assert finding.stack[-1].source.endswith("# origin")
    assert finding.stack[-1].line == finding.origin.line


def test_torchscript_s_module_and_line(tmp_path):
    model = onnx.load(saved(tmp_path, SQUARE))
    model.graph.node[0].name = "/body/layers.3/Mul"
    model.graph.node[
        0
    ].doc_string = "/lib/site-packages/a.py(7): square\n/home/net.py(21): forward\n/home/go.py(3): <module>\n"
    onnx.save(model, tmp_path / "model.onnx")
    origin = only_finding(tmp_path / "model.onnx", x=half(300)).origin
    assert (origin.module, origin.file, origin.line) == ("body.layers.3", "/home/net.py", 21)


@pytest.mark.parametrize("largest", [0, 1])
@pytest.mark.parametrize("sign", [-1, 1])
@pytest.mark.parametrize("use", ["Identity(at)", "Gather(ids, at)"])
def test_overflows_that_tie_decide_top_k(tmp_path, largest, sign, use):
    nodes = f"scores = Mul(x, by)  top, at = TopK<largest={largest}>(scores, k)  y = {use}"
    path = saved(tmp_path, f"g (float16[3] x) => (int64[1] y) {{ {nodes} }}", k=[1], ids=[7, 8, 9], by=half(300 * sign))
    origins = [finding.origin.node for finding in ts.locate(path, (half(300, 400, 1),)).findings]
    assert origins == (["scores"] if (sign > 0) == largest else [])


@pytest.mark.parametrize("operands", ["x, shut", "shut, x"])
def test_a_seeded_mask_leaves_no_row_empty_whichever_way_it_is_read(tmp_path, operands):
    text = f"g (float[2, n] x, bool[2, n] mask) => (float[2, n] y) {{ s = Where(mask, {operands})  y = Softmax(s) }}"
    assert ts.locate(saved(tmp_path, text, shut=np.float32(-np.inf))).verdict == "clean"


@pytest.mark.parametrize(
    "node",
    ["ReduceMax", "ReduceMin", "GlobalMaxPool", "MaxPool<kernel_shape=[3]>", "ThresholdedRelu", "Shrink", "Bernoulli"],
)
def test_a_nan_that_a_kernel_drops_is_found(tmp_path, node):
    path = saved(tmp_path, f"g (float[1, 1, 3] x) => (float[1, 1, n] y) {{ root = Sqrt(x)  y = {node}(root) }}")
    assert [finding.origin.node for finding in ts.locate(path, (np.float32([[[1, -1, 0.5]]]),)).findings] == ["root"]
    assert ts.locate(path, (np.float32([[[1, 0, 0.5]]]),)).verdict == "clean"
