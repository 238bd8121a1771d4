"""Reports of each kind, with every field in use."""

import math
from dataclasses import replace

from tensorsan._report import (
    Damage,
    Finding,
    Frame,
    Ignored,
    Link,
    Magnitudes,
    Note,
    Origin,
    Report,
    StoredTensor,
    Symptom,
    Unchecked,
    Values,
)
from tensorsan._report.comparison import Compared, Comparison, Computed, Difference, ErrorAt
from tensorsan._report.headroom import Headroom, Layer
from tensorsan._report.scan import Checkpoint, Scan

PACKAGES = "/venv/lib/python3.11/site-packages"
T5 = f"{PACKAGES}/transformers/models/t5/modeling_t5.py"

FINDING = Finding(
    origin=Origin(file="train.py", line=9, op="aten.mm", module="block.6.wo", phase="forward", step=3, rank=1),
    cause="overflow",
    explanation="The product is too large for float16, which ends at 65,504.",
    fix="Keep this layer in float32, or use bfloat16.",
    symptom=Symptom(kind="backward", what="NaN in the loss", file="train.py", line=11, source="loss.backward()"),
    chain=(
        Link("born", "Inf is born", op="aten.mm", file="train.py", line=9),
        Link("changed", "Inf * 0 = NaN", op="aten.mul", module="block.7.norm", phase="forward", skipped=40),
    ),
    stack=(
        Frame("train.py", 20, "<module>", "main()"),
        Frame("train.py", 9, "main", "loss = model(**batch).loss"),
        Frame(T5, 312, "forward", "hidden = self.wo(hidden)", user=False),
        Frame(f"{PACKAGES}/torch/nn/modules/linear.py", 134, "forward", "return F.linear(input)", user=False),
    ),
    values=Values("float16", (2, 512), posinf=3, max_abs=61024.0, first_bad=(0, 7)),
    operands=(Values("float16", (2, 64), max_abs=9000.0), Values("float16", (64, 512), max_abs=21.5)),
    evidence="9000 * 21.5 at [0, 7]",
    damage=Damage((2, 512), ((3 / 128, 0.0, 0.0, 0.0), (0.0, 0.0, 0.0, 0.0))),
    growth=((1, 300.0), (2, 9e3), (3, math.inf)),
    uncertain="An extension may have written its input.",
    rerun="tensorsan run --sync train.py",
    time=1.5,
)

REPORT = Report(
    program_status=3,
    findings=(FINDING,),
    warnings=(Note("a cast saturates", "train.py", 5),),
    ignored=(Ignored("train.py", 4, "aten.full", "a constant", 12), Ignored("train.py", 6, "aten.log", "masked")),
    unchecked=(Unchecked("a compiled region", "its insides cannot be seen"),),
    magnitudes=(
        Magnitudes("gradient", ("block.6.wo", "block.7.norm"), (1, 2, 3), ((300.0, 9e3, math.inf), (None, 0.01, 2.0))),
    ),
)

NAN_WEIGHT = StoredTensor(
    "run/step-20/model.safetensors",
    "layer.2.w",
    "float16",
    (4, 8),
    32,
    nan=3,
    max_abs=7.5,
    first_bad=(1, 2),
    finite=False,
)
SCAN = Report(
    findings=(
        Finding(
            Origin(file=NAN_WEIGHT.file, tensor=NAN_WEIGHT.name),
            "bad_weight",
            "The file holds it.",
            "Resume from an earlier checkpoint.",
            Symptom("stored", "NaN in layer.2.w"),
            values=Values("float16", (4, 8), nan=3, max_abs=7.5, first_bad=(1, 2)),
        ),
    ),
    tensors=(
        StoredTensor("run/step-10/model.safetensors", "layer.2.w", "float16", (4, 8), 32, zero=8, max_abs=0.5),
        StoredTensor("run/step-10/model.safetensors", "layer.10.w", "float16", (100,), 100, max_abs=300.0),
        NAN_WEIGHT,
        StoredTensor("run/step-20/model.safetensors", "layer.10.w", "float16", (100,), 100, max_abs=40.0),
    ),
    scan=Scan(
        files=2,
        bytes=528,
        checkpoints=(Checkpoint("run/step-10", 10, "clean"), Checkpoint("run/step-20", 20, "findings")),
        resume_from="run/step-10",
    ),
)

HEADROOM = Report(
    findings=(FINDING,),
    headroom=Headroom(
        "float16",
        "cast",
        65504.0,
        layers=(
            Layer("mask", "Where", 3.4e38, mask=True),
            Layer("embed", "Gather", 12.0, flushed=0.25),
            Layer("block.0.wo", "MatMul", 40000.0, kept=True),
            Layer("block.0.norm", "Pow", 1.6e9, kept=True),
        ),
        keep=("block.0.wo", "block.0.norm"),
        error=0.002,
        constants=(Layer("epsilon", "Constant", 1e-12, flushed=1.0),),
        plain_error=math.inf,
        batches=20,
        held_out=4,
        converted=0.85,
        written="mixed.onnx",
    ),
)

SCORES = Computed(
    "aten.bmm", "port.py", 14, "scores = q @ k.mT", "block.1.attn", None, "forward", None, "float32", (2, 8, 8)
)
DIFFERENCE = Finding(
    origin=Origin(file="port.py", line=40, op="aten.div", module="block.1.attn", phase="forward"),
    cause="different_computation",
    explanation="From equal scores, the two programs compute different values.",
    fix="Make this line compute what the reference's does.",
    symptom=Symptom("difference", "The printed value is 21% off the reference", "port.py", 41, "print(logits)"),
    stack=(
        Frame("port.py", 40, "<module>", "logits = model(ids)"),
        Frame(T5, 15, "forward", "scores = scores / width", user=False),
    ),
    entry="port.py:40",
    difference=Difference(
        agreed=(replace(SCORES, error=3e-7),),
        program=(replace(SCORES, op="aten.div", file=T5, line=15, source="scores = scores / width", error=0.75),),
        reference=(
            Computed("Sqrt", node="/block.1/attn/Sqrt", dtype="float32"),
            Computed("Div", node="/block.1/attn/Div", dtype="float32", shape=(2, 8, 8), error=0.75),
        ),
        how="The program's values are 0.25 times the reference's.",
        proof="With both sides in float64, the error stays at 21%.",
    ),
)
COMPARISON = Report(
    findings=(DIFFERENCE,),
    comparison=Comparison(
        "python reference.py",
        runs=4,
        compared=(Compared("value", 1, 0.21), Compared("gradient", 12, 3.2e-7)),
        widened_error=0.004,
        flip=Computed("aten.topk", "port.py", 22, "chosen = gates.topk(2)", "block.0.router"),
        error_after_flip=0.34,
        curve=tuple(
            ErrorAt(at, 0.75 - at / 120 if at >= 30 else at * 1e-8, 1e-6 + at * 2e-7, f"port.py:{at}", at == 30)
            for at in range(60)
        ),
        shadow="float64",
        shadow_bytes=3 << 20,
        shadow_seconds=12.3,
        plain_seconds=1.52,
    ),
)
