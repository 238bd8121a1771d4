"""Random programs with several births, against an oracle that heals one birth at a time."""

import math
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tensorsan as ts

# Each spoils the elements of a 4x4 array that a mask names. With no element named, it is healed.
BIRTHS = [
    "jnp.sqrt((abs({x}) + 1) * sign[{n}])",
    "jnp.log((abs({x}) + 1) * sign[{n}])",
    "{x} * keep[{n}] / keep[{n}]",
    "jnp.arccos(jnp.tanh({x}) * 0.5 + 2 - 2 * keep[{n}])",
]
STEPS = [
    "{x} + {y}",
    "{x} * 0.5 - {y}",
    "{x}.T",
    "{x}[::-1]",
    "jnp.take({x}, order, axis=0)",
    "jnp.where(choice, {x}, {y})",
    "jnp.where(choice, {x}, 1.0)",
    "jnp.concatenate([{x}[:2], {y}[2:]])",
    "{x}.at[order[:2]].add({y}[2:])",
    "jax.lax.dynamic_update_slice({x}, {y}[2:], (1, 0))",
    "jnp.cumsum({x}, 0)",
    "{x} @ weight",
    "jnp.broadcast_to({x}.mean(1, keepdims=True), (4, 4))",
    "jax.lax.scan(previous, {x}[0], {y})[1]",
    "{x}.astype('bfloat16').astype('float32')",
]


def previous(carry, row):
    return row, carry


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
    return [*lines, f"result = v10[{rng.randrange(4)}, :2]"], births


def run(lines, seed, active):
    draw = np.random.default_rng(seed).random
    keep = [np.float32((draw((4, 4)) > 0.15) | (n not in active)) for n in range(4)]
    names = {"v0": np.float32(draw((4, 4)) + 1), "weight": np.float32(draw((4, 4))), "choice": draw((4, 4)) > 0.5}
    names |= {"keep": keep, "sign": [2 * each - 1 for each in keep], "order": np.int32(draw(4).argsort())}
    names = jax.device_put(names) | {"jax": jax, "jnp": jnp, "previous": previous}
    exec(compile("\n".join(lines), "generated.py", "exec"), names)
    return names["result"]


def test_the_origin_is_a_birth_that_spoils_the_result_by_itself():
    harmful = with_decoys = 0
    for seed in range(60):
        lines, births = generate(seed)
        guilty = {line for n, line in enumerate(births) if not np.isfinite(run(lines, seed, [n])).all()}
        findings = ts.locate(run, (lines, seed, range(4))).findings
        assert len(findings) == bool(guilty), (seed, lines)
        for finding in findings:
            harmful, with_decoys = harmful + 1, with_decoys + (births[0] not in guilty)
            assert (finding.origin.line in guilty, finding.uncertain) == (True, None), (seed, lines)
    assert harmful > 15 and with_decoys > 5


@pytest.mark.parametrize(
    "source",
    [
        "result = x * value",
        "result = x.at[0].set(value)",
        "result = jax.nn.softmax(jnp.where(x < 2, value, x))",
        "result = jnp.array([1.0, 1.0, value]) + x",
    ],
)
def test_comments_names_aliases_and_exec_change_no_verdict(source, tmp_path):
    def verdict(text, value, file):
        names = {"jax": jax, "jnp": jnp, "value": value, "inf_nan": value, "pick": jnp.where, "x": jnp.ones(3)}
        code = compile(text, str(file), "exec")
        report = ts.locate(lambda: exec(code, names) or names["result"])
        return [(each.cause, each.origin.line, each.origin.phase) for each in report.findings], len(report.warnings)

    for number, value in enumerate([math.nan, math.inf, -math.inf]):
        texts = [
            f"{source}  # maintenance: never nan or inf, 1e9",
            source.replace("value", "inf_nan"),
            source.replace("value", f"float('{value}')"),
            source.replace("jnp.where", "pick"),
        ]
        expected = verdict(source, value, "<string>")
        for variant, text in enumerate(texts):
            (folder := tmp_path / f"{number}_{variant}").mkdir()
            (file := folder / "optimizer.py").write_text(text)
            assert verdict(text, value, file) == expected, (text, value)
