"""A report with every field in use."""

import math

from tensorsan._report import Finding, Frame, Ignored, Link, Note, Origin, Report, Symptom, Unchecked, Values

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
)
