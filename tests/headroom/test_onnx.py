"""`ts.headroom` on small ONNX models."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import tensorsan as ts
from onnx_source.graphs import distance, saved, single, strictly
from tensorsan._headroom import progress
from tensorsan._headroom.search import fewest
from tensorsan._render import plain_text

RANDOM = np.random.default_rng(0)
W = RANDOM.standard_normal((32, 32), np.float32) / 6
X = RANDOM.standard_normal((4, 32), np.float32)
NORM = """g (float[n, 32] x) => (float[n, 32] y) {
    h = MatMul(x, w)  square = Mul(h, h)  mean = ReduceMean(square, last)  root = Sqrt(mean)  unit = Div(h, root)
    y = MatMul(unit, w) }"""


@pytest.fixture
def norm(tmp_path):
    return saved(tmp_path, NORM, w=W, last=[-1])


def mended(path, *batches, **options):
    """The report. The model that was written is valid, and right on these batches."""
    mixed = path.with_name("mixed.onnx")
    report = ts.headroom(path, batches, write=mixed, **options)
    assert ts.Report.from_json(report.to_json()) == report
    assert "covers only the inputs given" in plain_text(report)
    onnx.checker.check_model(mixed, full_check=True)
    for batch in batches:
        (strict, got), (_, right) = strictly(mixed, batch), strictly(path, batch)
        assert not strict.findings
        assert all(distance(got[name], right[name]) <= report.headroom.tolerance for name in right)
    return report


def layer(report, name):
    return next(each for each in report.headroom.layers if each.name == name)


def test_an_overflow_is_kept_with_what_reads_it(norm):
    report = mended(norm, (X * 300,))
    assert (report.findings[0].origin.node, report.findings[0].cause) == ("square", "absorbed_overflow")
    assert report.headroom.keep == ("square", "mean", "root")
    assert "tensorsan headroom" not in report.findings[0].fix
    assert (report.headroom.plain_error, report.headroom.converted) == (1, 1)
    assert layer(report, "square").max_abs == pytest.approx(((X * 300 @ W) ** 2).max())
    mixed = ort.InferenceSession(norm.with_name("mixed.onnx"))
    assert distance(mixed.run(["y"], {"x": X})[0], strictly(norm, (X,))[1]["y"]) < 0.01


def test_a_warning_that_keeping_ends_is_not_about_the_written_model(norm):
    assert "with everything converted, an output is all zeros" in plain_text(mended(norm, (X * 300,)))


def test_nodes_with_bare_names_are_given_their_module(norm):
    model = onnx.load(norm)
    for node in model.graph.node[1:5]:
        node.metadata_props.add(key="pkg.torch.onnx.name_scopes", value=repr(["", "block.3.norm", node.output[0]]))
    onnx.save(model, norm)
    report = mended(norm, (X * 300,))
    assert (layer(report, "square").module, layer(report, "h").module) == ("block.3.norm", None)
    assert "square (Mul) in block.3.norm" in plain_text(report)
    assert "root in block.3.norm" in plain_text(report)


def test_a_data_file_is_named(norm):
    assert "mixed.onnx.data" not in plain_text(mended(norm, (X,)))
    onnx.save(onnx.load(norm), norm, save_as_external_data=True)
    assert "mixed.onnx.data; keep the two together" in plain_text(mended(norm, (X,)))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def refused(source, target, problem):
    before = contents(target.parent)
    with pytest.raises(ts.TensorsanError, match=problem):
        ts.headroom(source, [(X,)], write=target)
    assert contents(target.parent) == before


def test_only_an_unchanged_earlier_model_is_replaced(norm):
    other = saved(norm.parent, NORM, name="other.onnx", w=W * 2, last=[-1])
    refused(norm, other, "other.onnx: it exists, and is not a model as tensorsan wrote it")
    (mixed := norm.with_name("mixed")).touch(0o600)
    ts.headroom(norm, [(X * 300,)], write=mixed)
    first = mixed.read_bytes()
    ts.headroom(other, [(X,)], write=mixed)
    assert mixed.read_bytes() != first and mixed.stat().st_mode & 0o777 == 0o600
    (link := norm.with_name("link.onnx")).hardlink_to(mixed)
    refused(mixed, link, "would replace")
    edited = onnx.load(mixed)
    edited.doc_string = "tuned further"
    onnx.save(edited, mixed)
    refused(norm, mixed, "is not a model as tensorsan wrote it")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8"])
def test_a_model_of_the_first_release_is_replaced(tmp_path, dtype):
    """Such a model is today's without the checksum."""
    source = saved(tmp_path, "g (float[1] x) => (float[1] y) { y = MatMul(x, w) }", w=single(2)[None])
    mixed = tmp_path / "mixed.onnx"
    ts.headroom(source, [(single(1),)], dtype=dtype, write=mixed)
    model = onnx.load(mixed)
    del model.metadata_props[:]
    onnx.save(model, mixed)
    ts.headroom(source, [(single(1),)], write=mixed)
    assert [entry.key for entry in onnx.load(mixed).metadata_props] == ["tensorsan.sha256"]


def test_only_the_earlier_models_own_data_file_is_replaced(norm):
    onnx.save(onnx.load(norm), norm, save_as_external_data=True)
    mixed, data = norm.with_name("mixed.onnx"), norm.with_name("mixed.onnx.data")
    mended(norm, (X,))
    data.chmod(0o640)
    mended(norm, (X * 300,))
    assert data.stat().st_mode & 0o777 == 0o640
    mixed.rename(norm.with_name("kept.onnx"))
    refused(norm, mixed, "mixed.onnx.data: it exists, and is not the data of an earlier mixed.onnx")


@pytest.mark.parametrize(("largest", "keep"), [(30_000, ()), (35_000, ("square", "mean"))])
def test_the_margin_is_twofold_and_no_finding(norm, largest, keep):
    report = mended(norm, (X * np.float32(largest**0.5 / abs(X @ W).max()),))
    assert (report.verdict, report.headroom.keep) == ("clean", keep)


def test_the_error_is_that_of_batches_that_had_no_say(norm):
    report = mended(norm, (X * 300,), (X * 310,))
    assert report.headroom.held_out == 1
    report = mended(norm, (X,), (X * 300,))
    assert (report.headroom.held_out, "square" in report.headroom.keep) == (0, True)
    assert "failed on the held-out batches" in plain_text(report)


def test_zeros_from_underflow_are_a_finding(tmp_path):
    text = """g (float[n, 32] x) => (float[n, 32] y) {
        h = MatMul(x, w)  a = Mul(h, small)  tiny = Mul(a, small)  b = Div(tiny, small)  c = Div(b, small)
        y = MatMul(c, w) }"""
    report = mended(saved(tmp_path, text, w=W, small=np.float32(1e-4)), (X,))
    (finding,) = report.findings
    assert (finding.origin.node, finding.symptom.kind) == ("tiny", "error")
    assert report.headroom.keep == ("tiny", "b")
    assert layer(report, "tiny").flushed == np.mean((X @ W * 1e-8).astype(np.float16) == 0)


def test_lost_precision_is_a_finding(tmp_path):
    text = "g (float[n, 32] x) => (float[n, 32] y) { up = Add(x, offset)  down = Sub(up, offset)  y = Relu(down) }"
    report = mended(saved(tmp_path, text, offset=np.float32(4096)), (X,))
    assert (report.findings[0].origin.node, report.headroom.keep) == ("up", ("up", "down"))
    assert (report.findings[0].cause, "the error falls" in plain_text(report)) == ("lost_precision", True)


def test_no_step_is_blamed_for_an_error_that_many_share(tmp_path):
    """Each sum is 0.05% too small, in the same direction, so any one of them may be narrow."""
    sums = "  ".join(f"v{n + 1} = Add(v{n}, step)" for n in range(30))
    report = mended(saved(tmp_path, f"g (float[1] v0) => (float[1] v30) {{ {sums} }}", step=single(4.5e-4)), ([1.0],))
    (finding,) = report.findings
    assert (finding.origin.node, finding.symptom.kind) == (None, "error")
    assert "No one step" in plain_text(report)


def test_a_mask_is_harmless_and_a_large_factor_is_not(tmp_path):
    text = """g (float[n, 32] x, float[n, 32] shut) => (float[n, 32] y) {
        bias = Mul(shut, least)  scores = Add(x, bias)  y = %s }"""
    batch = X, (X > 1).astype(np.float32)
    report = mended(saved(tmp_path, text % "Softmax(scores)", least=np.finfo(np.float32).min), batch)
    assert (report.verdict, report.headroom.keep) == ("clean", ())
    assert [each.name for each in (*report.headroom.constants, *report.headroom.layers) if each.mask] == [
        *("least", "bias", "scores")
    ]
    report = mended(saved(tmp_path, text % "MatMul(scores, w)", least=np.float32(-1e5), w=W), batch)
    assert report.findings[0].cause == "cast_overflow"
    assert [(each.name, each.mask) for each in report.headroom.constants] == [("least", False)]


def test_an_epsilon_that_is_lost(tmp_path):
    text = """g (float[n] x) => (float[n] y) { p = Mul(x, x)  s = Add(p, eps)  r = Sqrt(s)  y = Div(x, r) }"""
    report = mended(saved(tmp_path, text, eps=np.float32(1e-12)), (single(0, 1),))
    assert (report.findings[0].cause, report.headroom.keep) == ("epsilon_underflow", ("s", "r"))
    assert [(each.name, each.flushed) for each in report.headroom.constants] == [("eps", 1)]


def test_subgraphs_and_functions_are_converted(tmp_path):
    path = saved(
        tmp_path,
        """g (float[4, 32] x, bool which) => (float[4, 32] y, float[32, 32] weights) {
            h = MatMul(x, w)
            weights = Identity(w)
            y = Loop(turns, "", h) <body = turn (int64 i, bool going, float[4, 32] v)
                    => (bool again, float[4, 32] next) {
                next = If(which) <then_branch = a () => (float[4, 32] through) { through = own.Through(h) },
                                  else_branch = b () => (float[4, 32] product) { product = MatMul(v, w) }>
                again = Identity(going) }> }
        <domain: "own", opset_import: ["": 21]>
        Through (v) => (u) { p = Mul(v, v)  u = Div(p, v) }""",
        w=W,
        turns=2,
    )
    report = mended(path, (X * 300, True))
    assert report.headroom.keep == ("Through/Mul", "Through/Div")
    feed = {"x": X, "which": np.array(False)}
    assert 0 < distance(ort.InferenceSession(tmp_path / "mixed.onnx").run(None, feed)[0], X @ W @ W @ W) < 0.01


def test_index_arithmetic_and_vendors_ops_stay_float32(tmp_path):
    text = """g (float[n] x, int64[1] at) => (float[1] y) {
        f = Cast<to=1>(at)  middle = Mul(f, share)  i = Cast<to=7>(middle)
        g = com.microsoft.Gelu(x)  n = Neg(g)  y = Gather(n, i) }"""
    x = np.zeros(5000, np.float32)
    x[4097] = 3
    report = mended(saved(tmp_path, text, share=np.float32(0.5)), (x, np.array([8194])))
    assert (report.verdict, report.headroom.keep) == ("clean", ())
    assert "com.microsoft.Gelu (1)" in plain_text(report)


@pytest.mark.parametrize(("dtype", "type"), [("float16", onnx.TensorProto.FLOAT16), ("float8", onnx.TensorProto.FLOAT)])
@pytest.mark.parametrize("declared", [False, True])
def test_the_written_model_states_the_shapes_of_its_values(norm, dtype, type, declared):
    source, rows = onnx.load(norm), "n"
    if declared:
        source.graph.value_info.append(onnx.helper.make_tensor_value_info("unit", onnx.TensorProto.FLOAT, ["rows", 32]))
        onnx.save(source, norm)
        rows = "rows"
    mended(norm, (X,), dtype=dtype)
    graph = onnx.load(norm.with_name("mixed.onnx")).graph
    types = {each.name: each.type for each in graph.value_info}
    (unit,) = (node.output[0] for node in graph.node if node.name == "unit")
    assert types[unit] == onnx.helper.make_tensor_type_proto(type, [rows, 32])


def test_every_run_draws_the_same_random_numbers(tmp_path):
    text = "g (float[n, 32] x) => (float[n, 32] y) { a = RandomNormalLike(x)  b = RandomNormalLike(x)  y = Sub(a, b) }"
    path = saved(tmp_path, text)
    assert mended(path, (X,)).verdict == "clean"
    assert strictly(path, (X,))[1]["y"].std() > 1


def test_bfloat16_has_the_range(norm):
    report = mended(norm, (X * 300,), dtype="bfloat16")
    assert (report.verdict, report.headroom.keep) == ("clean", ())
    assert 1e-3 < report.headroom.error < 0.05


@pytest.mark.parametrize("opset", [18, 21])
def test_float8_holds_the_operands_of_products(tmp_path, opset):
    path = saved(tmp_path, NORM, opset=opset, w=W, last=[-1])
    report = mended(path, (X * 300,), dtype="float8")
    assert (report.findings[0].cause, report.headroom.limit) == ("cast_overflow", 448)
    assert (report.headroom.keep, report.headroom.converted) == (("h",), 0.5)
    assert mended(path, (X * 300,), dtype="float8_e5m2").verdict == "clean"


def test_a_fault_in_float32_is_reported_as_such(norm):
    report = ts.headroom(norm, [(X * 0,)], write=norm.with_name("mixed.onnx"))
    assert (report.findings[0].origin.node, report.headroom.error) == ("unit", None)
    assert plain_text(report).startswith("The model fails in float32 already.")
    assert not norm.with_name("mixed.onnx").exists()


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"batches": []}, "at least one batch"),
        ({"batches": X}, "list of batches"),
        ({"batches": [(X,), (X[0],)]}, "batch 2: the input 'x' has the shape"),
        ({"dtype": "float32"}, "one of float16"),
        ({"conversion": "autocast"}, "autocast is for PyTorch"),
        ({"write": "model.onnx"}, "would replace"),
        ({"write": "absent/mixed.onnx"}, "cannot write"),
    ],
)
def test_wrong_calls(norm, monkeypatch, options, problem):
    monkeypatch.chdir(norm.parent)
    with pytest.raises((TypeError, ValueError, ts.TensorsanError), match=problem):
        ts.headroom(norm, **{"batches": [(X,)]} | options)


def test_a_model_that_is_narrow_already(tmp_path):
    with pytest.raises(ts.TensorsanError, match="no float32 node"):
        ts.headroom(saved(tmp_path, "g (float16[1] x) => (float16[1] y) { y = Neg(x) }"), [{"x": [1]}])


@pytest.mark.parametrize("needed", [{"0"}, {"3", "500", "999"}, set(map(str, range(0, 1000, 9)))])
def test_the_search_finds_all_that_is_needed(needed):
    found = fewest([list(map(str, range(1000)))], lambda keep: keep >= needed, len, 100)
    assert found.settled == (found.parts == needed) == (len(needed) < 10)
    assert found.parts >= needed


def test_a_search_that_runs_out_has_given_up_what_costs_most():
    parts = list(map(str, range(1000)))
    found = fewest([parts], lambda keep: keep >= set(parts[::9]), lambda group: len(group) + 1e6 * ("13" in group), 12)
    assert (found.settled, "13" in found.parts) == (False, False)


def test_a_long_assessment_says_what_it_is_doing(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN", 0)
    text = "g (float[n, 32] x) => (float[n, 32] y) { up = Add(x, offset)  y = Sub(up, offset) }"
    ts.headroom(saved(tmp_path, text, offset=np.float32(4096)), [(X,)])
    assert "searching on batch 1, run 2 of at most 100" in caplog.text


def test_a_held_out_batch_that_passes_does_not_hide_one_that_fails(tmp_path):
    """The second batch overflows float32 itself and ends in zeros; the last one is right in any format."""
    path = saved(tmp_path, NORM, w=W, last=[-1])
    report = ts.headroom(path, [(X * 300,), (X * 1e30,), (X,)], write=tmp_path / "mixed.onnx")
    assert "fails in float32 already, on batch 2" in plain_text(report)
    assert not (tmp_path / "mixed.onnx").exists()
