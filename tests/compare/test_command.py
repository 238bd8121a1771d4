"""`tensorsan compare`, in real processes."""

import shlex
import sys

import pytest

from commands import TENSORSAN, Terminal, call, run

TRAINING = """\
import sys, torch
torch.manual_seed(int(sys.stdin.read()))
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
while True:
    loss = model(torch.randn(4, 8)).square().mean()
    loss = loss * (1 if "--reference" in sys.argv else 1.5)
    optimizer.zero_grad()
    loss.backward()
    print("a step", flush=True)
    open("side", "w").write(" ".join(sys.argv[1:]))
    optimizer.step()
"""
RANKS = """\
import sys, torch, torch.distributed as dist
dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
torch.manual_seed(1 + dist.get_rank())
for step in range(2):
    x = torch.randn(4, 8)
    x = x * (1.1 if dist.get_rank() == 1 and "--wrong" in sys.argv else 1.0)
    with torch.autocast("cpu", torch.bfloat16, enabled="--narrow" in sys.argv):
        model(x).float().square().mean().backward()
    optimizer.step()
dist.destroy_process_group()
"""
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "ranks.py"]


def compare(*arguments, cwd, **options):
    return run(*arguments, cwd=cwd, command="compare", **options)


def test_every_run_gets_the_input_and_ends_at_its_step_and_the_program_is_last(tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)
    compared = compare("--against", "train.py --reference", "--steps", "2", "train.py", cwd=tmp_path, stdin="7")
    assert (compared.status, compared.stdout, (tmp_path / "side").read_text()) == (3, "a step\n" * 2, "")
    finding = compared.report.findings[0]
    assert (finding.origin.line, finding.cause, compared.report.comparison.runs) == (7, "different_computation", 5)
    assert "with 1.5 here and 1 in the reference" in compared.stderr


def test_ranks_are_compared_with_their_own_counterparts(tmp_path):
    (tmp_path / "ranks.py").write_text(RANKS)
    compared = compare("--against", shlex.join(TORCHRUN), *TORCHRUN, "--wrong", cwd=tmp_path)
    assert [(each.origin.line, each.origin.rank) for each in compared.report.findings] == [(9, 1)], compared


def test_shadows_take_part_in_collectives(tmp_path):
    (tmp_path / "ranks.py").write_text(RANKS)
    compared = compare("--against", "float32", *TORCHRUN, "--narrow", cwd=tmp_path)
    errors = {each.kind: each.error for each in compared.report.comparison.compared}
    assert compared.status == 0 and 1e-4 < errors["gradient"] < 0.02, compared


@pytest.mark.parametrize(
    ("source", "against", "status", "why"),
    [
        ("print(1)", "float32", 2, "the program computed nothing"),
        ("print(1)", "broken.py", 2, "the reference failed: it ended with status 1 (KeyError: 'no such layer')"),
        ("raise SystemExit(7)", "itself", 7, "the program failed: it ended with status 7"),
    ],
)
def test_runs_that_cannot_be_compared_are_never_only_rounding(tmp_path, source, against, status, why):
    (tmp_path / "program.py").write_text(source)
    (tmp_path / "broken.py").write_text("raise KeyError('no such layer')")
    compared = compare("--against", against, "program.py", cwd=tmp_path)
    assert (compared.status, compared.report.verdict) == (status, "incomplete")
    assert why in compared.stderr and "only rounding" not in compared.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["program.py"], "say what to compare with"),
        (["--against", "float16", "program.py"], "It is one of float32, float64"),
        (["--against", "python 'a", "program.py"], "No closing quotation"),
        (["--against", "float32", "missing.py"], "cannot run missing.py"),
        (["--against", "model.onnx", "program.py"], "--inputs"),
    ],
)
def test_wrong_call_says_what_is_wrong(tmp_path, words, message):
    (tmp_path / "program.py").write_text("")
    done = call(*TENSORSAN, "compare", *words, cwd=tmp_path)
    assert done.returncode == 2 and message in done.stderr and "Traceback" not in done.stderr


def test_terminal_counts_the_runs_and_ctrl_c_ends_them(tmp_path):
    (tmp_path / "program.py").write_text("import time\ntime.sleep(600)")
    with Terminal(*TENSORSAN, "compare", "--against", "itself", "program.py", cwd=tmp_path) as terminal:
        assert "run 1" in terminal.read(until="recording it")
        terminal.type("\x03")
        terminal.read()
        assert terminal.process.wait() == 130


POOL = """\
import multiprocessing, sys, torch
def work(factor):
    print(torch.arange(8.0).sin() * factor)
with multiprocessing.get_context("fork").Pool(1) as pool:
    pool.map(work, [float(sys.argv[1])])
print(torch.arange(8.0).sum())
"""


def test_what_a_pools_worker_prints_is_compared(tmp_path):
    (tmp_path / "pool.py").write_text(POOL)
    compared = compare("--against", "pool.py 2", "pool.py", "3", cwd=tmp_path)
    assert [each.origin.line for each in compared.report.findings] == [3], compared


LOST = """\
import os, signal, sys, torch
from posix import _exit
with open("log", "a") as log:
    print("line", file=log)
is_recorded = not os.readlink("/proc/self/fd/1").startswith("pipe")
ends = {"killed": lambda: os.kill(os.getpid(), signal.SIGKILL), "exited": lambda: _exit(0), "whole": None}
for name, end in ends.items():
    sys.argv[0] = name
    if not os.fork():
        torch.ones(4).sin().tolist()
        end() if end and is_recorded else os.execvp("true", ["true"])
    os.wait()
print(torch.ones(4).cos())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_lost_recording_is_never_clean_and_a_log_grows_once(tmp_path):
    (tmp_path / "lost.py").write_text(LOST)
    compared = compare("--against", "float64", "lost.py", cwd=tmp_path)
    lost = [each.what for each in compared.report.unchecked]
    assert sorted(lost) == [f"what a process of {name} computed" for name in ("exited", "killed")], compared
    assert (compared.status, (tmp_path / "log").read_text()) == (2, "line\n")


JAX_LOOP = """\
import jax, jax.numpy as jnp, optax
step = jax.jit(lambda w: w - 0.1 * jax.grad(lambda w: optax.l2_loss(jnp.sin(w)).sum())(w))
w = jnp.arange(4.0)
for _ in range(9):
    print(w := step(w))
"""


def test_steps_end_the_last_run_of_a_jax_loop(tmp_path):
    (tmp_path / "loop.py").write_text(JAX_LOOP)
    compared = compare("--against", "float64", "--steps", "2", "loop.py", cwd=tmp_path)
    assert (compared.status, compared.stdout.count("\n")) == (0, 2), compared
