"""Only the last run of a comparison leaves anything behind."""

import logging
import os
import subprocess

import pytest
import torch

import tensorsan as ts
from compare.calls import assert_clean


def test_looking_for_a_nan_in_the_reference_changes_nothing():
    count, weight = torch.zeros(4), torch.nn.Parameter(torch.ones(4))
    optimizer = torch.optim.Adam([weight], lr=0.25)

    def step(shift):
        count.add_(1)
        (weight * torch.rand(4)).sum().backward()
        optimizer.step()
        return (count + shift).log()

    torch.manual_seed(0)
    report = ts.compare(lambda: step(0), against=lambda: step(-9))
    assert report.findings[0].symptom.what.startswith("In the reference"), str(report)
    assert report.findings[0].origin.op == "aten.log"
    assert count.tolist() == [1] * 4 and optimizer.state[weight]["step"] == 1
    torch.manual_seed(0)
    assert torch.equal(weight.grad, torch.rand(4))


def with_open(path):
    with open(path, "a") as file:
        print("line", file=file)


def with_pathlib(path):
    with path.open("ab", buffering=0) as file:
        file.write(b"line\n")


def with_descriptor(path):
    os.write(descriptor := os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT), b"li")
    with os.fdopen(descriptor, "a") as file:
        file.write("ne\n")


def with_logging(path):
    (handler := logging.FileHandler(path)).emit(logging.makeLogRecord({"msg": "line"}))
    handler.close()


def with_header(path):
    if not path.exists():
        path.write_text("header\n")
    with_open(path)


def rewritten(path):
    path.write_text("header\n")
    with_open(path)


@pytest.mark.parametrize("append", [with_open, with_pathlib, with_descriptor, with_logging, with_header, rewritten])
@pytest.mark.parametrize("earlier", [None, "", "earlier\n"])
def test_a_file_is_appended_to_once(tmp_path, append, earlier):
    plain, compared = tmp_path / "plain", tmp_path / "compared"
    for path in (plain, compared) if earlier is not None else ():
        path.write_text(earlier)
    append(plain)
    assert_clean(ts.compare(lambda x: (append(compared), x.sin())[1], (torch.ones(4),), against="itself"))
    assert compared.read_text() == plain.read_text()


def test_what_another_process_appends_is_kept(tmp_path):
    def program(x):
        with_open(tmp_path / "log")
        subprocess.run("echo other >> log", shell=True, cwd=tmp_path, check=True)
        return x.sin()

    report = ts.compare(program, (torch.ones(4),), against="itself")
    assert (tmp_path / "log").read_text().count("other") == report.comparison.runs


def test_a_file_that_stays_open_gets_the_last_runs_lines(tmp_path):
    files = []

    def program(x):
        files[:] = files or [open(tmp_path / "log", "a")]  # noqa: SIM115
        files[0].write("line\n")
        return x.sin()

    ts.compare(program, (torch.ones(4),), against="itself")
    files[0].close()
    assert (tmp_path / "log").read_text() == "line\n"
