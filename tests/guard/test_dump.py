"""The dump: whole or absent, versioned, and good without tensorsan."""

import json
import os
import resource
import runpy
import shutil
import signal
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
import torch

import tensorsan as ts
from guard.training import Run, batches, failure
from tensorsan._guard.dumps import open_dump
from tensorsan._views.pytrees import flatten

SAVED = Path(__file__).with_name("dumps") / "version-1"
"""Written by the first release. Never write it again: a new version gets a folder of its own."""


def reproduce(folder, capsys):
    script = folder / "reproduce.py"
    assert "import tensorsan" not in script.read_text() and len(script.read_text().splitlines()) < 20
    runpy.run_path(str(script))
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("fault", "shown"),
    [("forward", "output 0: 1 of 1 values"), ("backward", "output 0: 16 of 16 values"), ("input", "1 of 64 values")],
)
def test_dump_reproduces_the_origin(device, fault, shown, tmp_path, capsys):
    run = Run(device, dropout=0.5)
    step, (good, bad) = run.guard(dump=tmp_path / "dumps")(run.step), batches(2, device, **{fault: 1})
    step(good)
    random, before = torch.get_rng_state(), run.state()
    report = failure(step, bad)
    (folder,) = (tmp_path / "dumps").iterdir()
    assert folder.name == "step-000001" and str(folder) in report.warnings[0].what and run.state() == before
    manifest = json.loads((folder / "dump.json").read_text())
    assert manifest["version"] == 1 and {*manifest["files"], "dump.json"} == {file.name for file in folder.iterdir()}
    assert ts.Report.load(folder / "report.json").findings[0].origin == report.findings[0].origin
    torch.testing.assert_close(torch.load(folder / "batch.pt")["batch['x']"], bad["x"], equal_nan=True)
    assert torch.equal(torch.load(folder / "random.pt")["cpu"], random)
    assert shown in reproduce(folder, capsys)


def test_operand_is_saved_before_the_op_overwrites_it(tmp_path, capsys):
    step = ts.guard(dump=tmp_path)(lambda x: (x - 1).sqrt_())
    for guarded in (step, step, ts.guard(dump=tmp_path)(torch.log)):
        failure(guarded, torch.tensor([5.0, 0.0]))
    assert sorted(folder.name for folder in tmp_path.iterdir()) == ["step-000000", "step-000000.2", "step-000001"]
    assert torch.load(tmp_path / "step-000000" / "operands.pt")["args"][0].tolist() == [4, -1]
    assert "output 0: 1 of 2 values" in reproduce(tmp_path / "step-000000", capsys)


def test_op_is_saved_when_its_output_also_holds_a_mask(tmp_path):
    step = ts.guard(dump=tmp_path)(lambda x: x.masked_fill(x == 0, -torch.inf) * 1e30)
    failure(step, torch.tensor([0.0, 1e30, 1.0]))
    assert torch.load(tmp_path / "step-000000" / "operands.pt")["op"] == "aten.mul.Tensor"


def in_a_loop(x):
    for factor in (1e20, 1e30):
        y = x * factor
    return y


def on_lists(x):
    tensors = [x + 1, x - 1]
    torch._foreach_sqrt_(tensors)
    return tensors


@pytest.mark.parametrize(
    ("step", "x", "op", "operands"),
    [
        (in_a_loop, [1e25], "aten.mul.Tensor", [[1e25], 1e30]),
        (lambda x: [x.log(), (x - 1).log()][1], [-1.0], "aten.log.default", [[-2.0]]),
        (on_lists, [0.0], "aten._foreach_sqrt_.default", [[[-1.0]]]),
    ],
)
def test_operands_are_those_of_the_origin_and_not_of_an_op_like_it(step, x, op, operands, tmp_path, capsys):
    failure(ts.guard(dump=tmp_path)(step), torch.tensor(x))
    saved = torch.load(tmp_path / "step-000000" / "operands.pt")
    assert saved["op"] == op
    flat, wanted = (torch.tensor([float(each) for each in flatten(tree)]) for tree in (saved["args"], operands))
    assert flat.equal(wanted) and "output 0: 1 of 1 values" in reproduce(tmp_path / "step-000000", capsys)


@pytest.mark.parametrize(("reduce", "op"), [(torch.sum, "sum.default"), (torch.amin, "masked_fill.Scalar")])
def test_op_is_saved_when_a_mask_reaches_the_loss(reduce, op, tmp_path):
    model = torch.nn.Linear(2, 2)
    step = ts.guard(model, dump=tmp_path)(lambda x: reduce(model(x).masked_fill(x == 0, -torch.inf)).backward())
    (finding,) = failure(step, torch.tensor([0.0, 1.0])).findings
    assert f"aten.{op}".startswith(finding.origin.op)
    assert torch.load(tmp_path / "step-000000" / "operands.pt")["op"] == f"aten.{op}"


def test_dump_takes_no_further_run_of_the_step(tmp_path):
    runs = []
    failure(ts.guard(dump=tmp_path)(lambda x: runs.append(1) or x.log()), -torch.ones(1))
    assert len(runs) == 2 and (tmp_path / "step-000000" / "operands.pt").exists()


def test_names_stay_text_in_the_script(tmp_path, capsys):
    name = "'''\"\"\"\nraise SystemExit\n{x}\x1b[2Jé"
    failure(ts.guard(dump=tmp_path)(lambda batch: {name: batch[name] * 2}), {name: torch.tensor([torch.nan, 1])})
    shown = reproduce(tmp_path / "step-000000", capsys)
    assert "raise SystemExit" in shown and "\x1b" not in shown and "1 of 2 values" in shown


def test_full_disk_does_not_hide_the_finding(tmp_path):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        report = failure(ts.guard(dump=tmp_path)(torch.log), -torch.ones(1 << 19))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert report.findings[0].cause == "domain_error" and "no dump could be written" in report.warnings[0].what
    assert not list(tmp_path.iterdir())


def test_any_batch_is_saved_without_a_class_of_ours(tmp_path):
    class Scores(torch.Tensor):
        pass

    tensors = [torch.ones(1).as_subclass(Scores), torch.nn.Parameter(torch.ones(1)), torch.eye(2).to_sparse()]
    others = [np.ones(1), np.float32(1), np.array(["a"]), b"", b"a", 1j, torch.half, torch.strided, ts.Mode.OFF, Run()]
    others += [2**2039 - 1, 2**2039, -(2**2039) - 1, [None] * 10_000 + [[2**3000, 0.5]]]
    others += [torch.ones(1).to_mkldnn(), np.ones(1, np.longdouble), np.ones(1, ">i8"), list(range(20_000))]
    failure(ts.guard(dump=tmp_path)(lambda x, rest: x.log()), -torch.ones(1), tensors + others)
    batch = list(torch.load(tmp_path / "step-000000" / "batch.pt").values())
    assert batch[3].to_dense().equal(torch.eye(2)) and batch[-2].tolist() == [1] and batch[-1] == others[-1]
    assert batch[-8:-6] == [2**2039 - 1, hex(2**2039)] and batch[-5][-1] == [hex(2**3000), 0.5]
    files = list(tmp_path.glob("*/*.pt"))
    assert len(files) == 3
    for file in files:
        torch.load(file, weights_only=True)
        with ZipFile(file) as archive:
            assert b"tensorsan" not in archive.read("archive/data.pkl")


def test_dump_holds_no_secret_and_still_reproduces(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("SERVICE_PASSWORD", "SECRET-of-the-environment")

    def step(x, config, hf_token, words):
        return (x - len("SECRET1")).log()  # a source line that repeats an argument

    config = {"auth": ("me", "SECRET2"), "url": "https://me:SECRET3@host/data", "api_key": b"SECRET4", "max_tokens": 5}
    config |= {"tokenizer": "gpt2", "token": ["the", "cat"], "note": "SECRET-of-the-environment", "key": "input_ids"}
    config |= {"hf_SECRET" + "5" * 28: 1, "hf_SECRET" + "6" * 28: 2, "many": ["a"] * 10_000 + ["--password=SECRET7"]}
    failure(ts.guard(dump=tmp_path)(step), torch.tensor([9.0, 0]), config, "SECRET1", ["--password", "SECRET8", "-v"])
    folder = tmp_path / "step-000000"
    assert [file.name for file in folder.iterdir() if b"SECRET" in file.read_bytes()] == []
    batch = torch.load(folder / "batch.pt")
    assert batch["config['url']"] == "https://me:REDACTED@host/data" and batch["words[2]"] == "-v"
    kept = {"['max_tokens']": 5, "['tokenizer']": "gpt2", "['token'][1]": "cat", "['key']": "input_ids"}
    assert {path: batch[f"config{path}"] for path in kept} == kept
    assert [value for path, value in batch.items() if "REDACTED" in path] == [1, 2]
    assert "output 0: 1 of 2 values" in reproduce(folder, capsys)


def test_only_its_owner_can_read_a_dump_even_while_it_is_written(tmp_path, monkeypatch):
    save, modes = torch.save, set()

    def look_and_save(item, file):
        modes.update(path.stat().st_mode & 0o777 for path in tmp_path.rglob("*"))
        save(item, file)

    monkeypatch.setattr(torch, "save", look_and_save)
    umask = os.umask(0)
    try:
        failure(ts.guard(dump=tmp_path)(torch.log), -torch.ones(1))
    finally:
        os.umask(umask)
    assert modes == {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")} == {0o700, 0o600}


def test_dump_takes_the_place_of_nothing(tmp_path):
    (tmp_path / "step-000000").mkdir()
    (tmp_path / "step-000000.2").symlink_to("unmounted")
    report = failure(ts.guard(dump=tmp_path)(torch.log), -torch.ones(1))
    assert report.warnings[0].what.endswith("step-000000.3") and not list((tmp_path / "step-000000").iterdir())


def test_saved_dump_opens_and_replays_to_its_origin(capsys):
    (finding,) = open_dump(SAVED).findings
    assert (finding.origin.op, finding.origin.line, finding.origin.step) == ("aten.log", 11, 1)
    assert (finding.cause, finding.values.nan, finding.values.first_bad) == ("domain_error", 1, (1, 0))
    assert "output 0: 1 of 4 values are not finite" in reproduce(SAVED, capsys)
    batch, operands, random = (torch.load(SAVED / f"{name}.pt") for name in ("batch", "operands", "random"))
    assert batch["batch['prices']"].tolist() == [[1, 2], [-3, 4]]
    (again,) = ts.locate(torch.log, operands["args"], operands["kwargs"]).findings
    assert (again.origin.op, again.cause, again.values) == (finding.origin.op, finding.cause, finding.values)
    assert random.keys() == {"python", "numpy", "cpu", "cuda"}
    torch.Generator().set_state(random["cpu"])
    np.random.RandomState().set_state(random["numpy"])


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        ('{"version": 2}', "dump of version 2, and this release reads up to 1; upgrade"),
        ('{"version": 1, "files": ["report.json", "weights.pt"]}', "lacks weights.pt"),
        ('{"version": "one"}', "damaged"),
        ('{"vers', "damaged"),
        (None, "one dump's own folder"),
    ],
)
def test_dump_that_is_newer_or_not_whole_is_refused(manifest, words, tmp_path):
    shutil.copy(SAVED / "report.json", tmp_path)
    if manifest:
        (tmp_path / "dump.json").write_text(manifest)
    with pytest.raises(ts.TensorsanError, match=words):
        open_dump(tmp_path)
