"""Random programs with several births, against an oracle that heals one birth at a time."""

import math
import random
import re

import pytest
import torch

import tensorsan as ts

# Each spoils the elements of a 4x4 tensor that a mask names. With no element named, it is healed.
BIRTHS = [
    "torch.sqrt({x}.abs() * sign[{n}])",
    "torch.log(({x}.abs() + 1) * sign[{n}])",
    "{x} * keep[{n}] / keep[{n}]",
    "torch.acos({x}.tanh() * 0.5 + 2 - 2 * keep[{n}])",
]
STEPS = [
    "{x} + {y}",
    "{x} * 0.5 - {y}",
    "{x}.T",
    "{x}.flip(0)",
    "{x}.roll(1, 1)",
    "{x}[order]",
    "{x}.reshape(2, 8).T.reshape(4, 4)",
    "torch.where(choice, {x}, {y})",
    "torch.cat([{x}[:2], {y}[2:]])",
    "{x}.masked_fill(choice, 1.0)",
    "{x}.softmax(-1)",
    "{x}.cumsum(0)",
    "{x} @ weight",
    "{x}.mean(1, keepdim=True).expand(4, 4)",
    "{x}.clone().add_({y})",
    "put({x}.clone(), {y})",
    "{x}.double().float()",
]
FILE = "generated.py"


def put(target, source):
    target[1:3, :2] = source[:2, 2:]
    return target


def generate(seed):
    """The lines of a program, and the line of each of its births."""
    rng, lines, births = random.Random(seed), [], []
    for number in range(1, 11):
        names = {key: f"v{max(0, number - 1 - int(rng.expovariate(0.9)))}" for key in "xy"}
        if len(births) < 4 and rng.random() < 0.4:
            lines.append(f"v{number} = " + rng.choice(BIRTHS).format(n=len(births), **names))
            births.append(number)
        else:
            lines.append(f"v{number} = " + rng.choice(STEPS).format(**names))
    return [*lines, f"result = v10[{rng.randrange(4)}, :{rng.randint(1, 4)}].tolist()"], births


def run(lines, seed, active):
    generator = torch.Generator().manual_seed(seed)

    def draw(*shape):
        return torch.rand(shape, generator=generator, device="cpu").to(torch.get_default_device())

    keep = ((draw(4, 4, 4) > 0.15) | torch.tensor([n not in active for n in range(4)])[:, None, None]).float()
    names = {"v0": draw(4, 4) + 1, "keep": keep, "sign": 2 * keep - 1, "weight": draw(4, 4)}
    names |= {"order": draw(4).argsort(), "choice": draw(4, 4) > 0.5, "torch": torch, "put": put}
    exec(compile("\n".join(lines), FILE, "exec"), names)
    return not all(map(math.isfinite, names["result"]))


def traced(lines, seed):
    with ts.trace(on_fault="record") as trace:
        run(lines, seed, range(4))
    return [finding for finding in trace.report.findings if finding.symptom.kind == "read"]


def test_the_origin_is_a_birth_that_spoils_the_result_by_itself(device):
    harmful = with_decoys = 0
    for seed in range(150):
        lines, births = generate(seed)
        guilty = {line for n, line in enumerate(births) if run(lines, seed, [n])}
        findings = traced(lines, seed)
        assert len(findings) == bool(guilty), (seed, lines)
        for finding in findings:
            harmful, with_decoys = harmful + 1, with_decoys + (births[0] not in guilty)
            candidates = {finding.origin.line, *map(int, re.findall(rf"{FILE}:(\d+)", finding.uncertain or ""))}
            assert candidates & guilty, (seed, lines)
            assert device != "cpu" or finding.uncertain is None, (seed, lines)
    assert harmful > 40 and with_decoys > 15


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.parametrize(
    "source",
    [
        "result = torch.rand(3) * value",
        "result = torch.tensor([1.0, value]) * 2",
        "result = torch.tensor(value) + torch.rand(3)",
        "result = torch.rand(3); result[0] = value",
        "result = torch.rand(3).masked_fill(torch.rand(3) < 2, value).softmax(0)",
        "result = torch.logdet(-torch.rand(1, 1))",
        "result = torch.tensor([0.0, 1.0]).log()",
        "result = torch.tensor([-1e9, 0], dtype=torch.half)",
    ],
)
def test_comments_names_aliases_and_exec_change_no_verdict(device, source, tmp_path):
    def verdict(text, value, file):
        names = {"torch": torch, "value": value, "inf_nan": value, "make": torch.tensor, "alias": torch.logdet}
        with ts.trace(on_fault="record") as trace:
            exec(compile(f"{text}\nresult.tolist()", str(file), "exec"), names)
        return [(finding.cause, finding.origin.line) for finding in trace.report.findings], len(trace.report.warnings)

    for number, value in enumerate([math.nan, math.inf, -math.inf]):
        texts = [
            source,
            f"{source}  # maintenance: never nan or inf, 1e9",
            source.replace("value", "inf_nan"),
            source.replace("value", f"float('{value}')"),
            source.replace("torch.tensor", "make").replace("torch.logdet", "alias"),
        ]
        expected = verdict(source, value, "<string>")
        for variant, text in enumerate(texts):
            (file := tmp_path / f"program_{number}_{variant}.py").write_text(text)
            assert verdict(text, value, file) == expected, (text, value)
