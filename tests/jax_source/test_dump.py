"""The guard's dump of a JAX step. saved_dump/ is one of version 1: it must always open, and is never written again."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tensorsan as ts
from jax_source.programs import table
from tensorsan._guard.dumps import open_dump

SAVED = Path(__file__).with_name("saved_dump")


def arguments_in(folder):
    with np.load(folder / "arguments.npz") as arrays:
        return dict(arrays), json.loads((folder / "arguments.json").read_text())


def dump_of(step, arguments, folder):
    with pytest.raises(ts.NumericsError) as caught:
        ts.guard(dump=folder)(step)(*arguments)
    assert open_dump(folder / "step-000000").findings == caught.value.report.findings
    return arguments_in(folder / "step-000000")


def step(params, batch, key, rate):
    """That of the saved dump."""
    noise = jax.random.uniform(key, (2,))
    return params["w"] - rate * jnp.log(batch["prices"]) * noise


def test_the_saved_dump_opens_whole_and_replays_to_its_origin():
    manifest = json.loads((SAVED / "dump.json").read_text())
    assert (manifest["version"], manifest["framework"], manifest["step"]) == (1, "jax", 1)
    (finding,) = (report := ts.Report.load(SAVED / "report.json")).findings
    assert open_dump(SAVED) == report
    origin = finding.origin
    assert (origin.file, origin.line, origin.op, origin.step) == ("train.py", 11, "log", 1)
    assert (finding.cause, finding.values.first_bad) == ("domain_error", (1, 0))

    arrays, types = arguments_in(SAVED)
    assert types == {"params['w']": "bfloat16", "batch['prices']": "float32", "key": "key<fry>", "rate": "float"}
    params = {"w": jnp.asarray(arrays["params['w']"], types["params['w']"])}
    key = jax.random.wrap_key_data(arrays["key"])
    (again,) = ts.locate(step, (params, {"prices": arrays["batch['prices']"]}, key, arrays["rate"].item())).findings
    assert (again.origin.op, again.cause, again.values) == (origin.op, finding.cause, finding.values)


def test_a_new_dump_has_the_files_and_fields_of_the_saved_one(tmp_path):
    saved, types = arguments_in(SAVED)
    params, batch = {"w": jnp.ones(2, jnp.bfloat16)}, {"prices": jnp.array([[1.0, 2.0], [-3.0, 4.0]])}
    arrays, new_types = dump_of(step, (params, batch, jax.random.key(3), 0.5), tmp_path)
    assert new_types == types
    np.testing.assert_equal(arrays, saved)
    old, new = (json.loads((folder / "dump.json").read_text()) for folder in (SAVED, tmp_path / "step-000000"))
    assert old.keys() <= new.keys() and {*old["files"]} <= {*new["files"]}


def test_any_arguments_are_saved_without_a_pickle(tmp_path):
    rest = {"words": np.array(["a"]), "objects": np.array([None]), "count": 3, "train": True, "huge": 2**80}
    rest["fp8"] = jnp.asarray(table(), jnp.float8_e4m3fn)
    arrays, types = dump_of(lambda file, cell, rest: jnp.log(file), (table(), jax.new_ref(jnp.ones(2)), rest), tmp_path)
    kept = {f"rest[{key!r}]": rest[key] for key in ("words", "count", "train")}
    np.testing.assert_equal(
        arrays, {"file": table(), "cell": np.ones(2), **kept, "rest['fp8']": np.float32(rest["fp8"])}
    )
    assert [types[f"rest[{key!r}]"] for key in ("count", "train", "fp8")] == ["int", "bool", "float8_e4m3fn"]


def test_a_dump_is_private_and_holds_no_secret(tmp_path):
    rest = {"password": np.array("SECRET1"), "urls": np.array(["https://me:SECRET2@host/a", "b"]), "token": np.ones(2)}
    rest["https://host/?sig=SECRET3"] = 1
    arrays, _ = dump_of(lambda x, rest: jnp.log(x), (jnp.asarray(table()), rest), tmp_path)
    kept = {"password": "REDACTED", "urls": ["https://me:REDACTED@host/a", "b"], "token": [1, 1]}
    kept["https://host/?sig=REDACTED"] = 1
    np.testing.assert_equal(arrays, {"x": table(), **{f"rest[{key!r}]": value for key, value in kept.items()}})
    assert not any(b"SECRET" in file.read_bytes() for file in tmp_path.glob("*/*"))
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")} == {0o700, 0o600}
