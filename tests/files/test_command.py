"""`tensorsan scan` in real processes: what it prints, its status, and torchrun."""

import os
import shutil
import sys

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file, save_file

import tensorsan as ts
from commands import TENSORSAN, Terminal, call
from files.stored import cut, expected, faulty, healthy, observed, rows
from tensorsan._render import plain_text

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]


def scan(*arguments, cwd):
    return call(*TENSORSAN, "scan", *arguments, cwd=cwd)


def test_the_status_and_the_saved_report(tmp_path):
    for step in (500, 1000, 1500, 2000):
        (tmp_path / f"run/checkpoint-{step}").mkdir(parents=True)
        tensors = {"embed.weight": healthy((512, 64)), "layers.0.mlp.weight": healthy((256, 64))}
        tensors["layers.0.mlp.weight"][17] *= np.nan if step == 1500 else 1
        save_file(tensors, path := tmp_path / f"run/checkpoint-{step}/model.safetensors")
    cut(path, 4096)
    done = scan("run", "--json", "report.json", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (3, "")
    assert plain_text(ts.Report.load(tmp_path / "report.json")) + "\n" == done.stdout
    assert scan("run/checkpoint-2000", "run/checkpoint-500", cwd=tmp_path).returncode == 2


def test_the_options(tmp_path):
    save_file({"mask": faulty(), "big": healthy() * 1e6, "bad": faulty(), "other": faulty()}, tmp_path / "m")
    options = "--include", "mask", "--include", "b*", "--exclude", "bad", "--allow", "mask", "--fits", "float16"
    done = scan("m", "--all", *options, "--html", "report.html", cwd=tmp_path)
    assert done.returncode == 0
    assert done.stdout.startswith("Healthy: no finding in 2 tensors (384 bytes, 1 file, 1 allowed, 2 left out by name)")
    assert "would overflow float16, which ends at 65,504, big" in done.stdout
    assert "mask  float32 [6, 8]  largest 2.325, 1 NaN, 1 Inf, 1 -Inf, 1 zero" in done.stdout
    assert "would overflow float16" in (tmp_path / "report.html").read_text()


def test_a_scan_loads_nothing_slow_and_opens_files_read_only(tmp_path):
    save_file({"w": healthy()}, tmp_path / "m")
    program = """
import atexit, os, sys
from tensorsan._cli import main
sys.addaudithook(lambda event, given: event == "open" and given[0] == "m" and print(given[2] & os.O_ACCMODE))
atexit.register(lambda: print({"numpy", "torch", "typer", "rich"} & sys.modules.keys()))
main()
"""
    *modes, verdict, loaded = call(sys.executable, "-c", program, "scan", "m", cwd=tmp_path).stdout.splitlines()
    assert (set(modes), verdict[:7], loaded) == ({str(os.O_RDONLY)}, "Healthy", "set()")


def test_no_permission(tmp_path):
    for name in ("open.safetensors", "closed.safetensors"):
        save_file({"w": healthy()}, tmp_path / name)
    (tmp_path / "closed.safetensors").chmod(0)
    (tmp_path / "folder").mkdir(mode=0)
    # Root reads anything, until it gives that up.
    as_a_user = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.getuid() == 0 else []
    done = call(*as_a_user, *TENSORSAN, "scan", ".", cwd=tmp_path)
    (tmp_path / "folder").chmod(0o700)
    assert done.returncode == 2, done.stderr
    for text in ("closed.safetensors: permission denied", "folder: permission denied", "No finding in 1 tensor"):
        assert text in done.stdout


@pytest.mark.filterwarnings("ignore:os.fork")
def test_a_terminal_gets_a_progress_bar_and_names_as_text(tmp_path):
    save_file({"\x1b]0;title\x07[blink]w\n": faulty((1000, 1000))}, tmp_path / "m")
    program = "from tensorsan._cli import main, scanning; scanning._SECONDS_BEFORE_A_BAR = 0; main()"
    with Terminal(sys.executable, "-c", program, "scan", "m", "--all", cwd=tmp_path) as terminal:
        shown = terminal.read()
    assert "scanning" in shown
    assert shown.count(r"\x1b]0;title\x07[blink]w\n") == 2
    assert "\x1b]0" not in shown


def test_a_missing_extra(tmp_path, monkeypatch):
    (tmp_path / "m.h5").write_bytes(b"\x89HDF\r\n\x1a\n")
    monkeypatch.setitem(sys.modules, "h5py", None)
    monkeypatch.delitem(sys.modules, "tensorsan._files.readers.hdf5", raising=False)
    assert ts.scan(tmp_path).unchecked[0].why == "reading it needs the hdf5 extra: pip install h5py"


def test_torchrun_gives_one_report_of_the_checkpoint_that_it_wrote(tmp_path):
    np.save(tmp_path / "values.npy", values := faulty((600, 500)))
    (tmp_path / "train.py").write_text("""
import subprocess, sys, numpy, torch, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

mesh, values = init_device_mesh("cpu", (2,)), torch.from_numpy(numpy.load("values.npy"))
dcp.save({f"axis{axis}": distribute_tensor(values, mesh, [Shard(axis)]) for axis in (0, 1)}, checkpoint_id="saved")
if mesh.get_rank() == 1:
    subprocess.run([sys.executable, "-m", "tensorsan", "scan", "saved"], timeout=300)
torch.distributed.barrier()
torch.distributed.destroy_process_group()
""")
    alone = call(*TORCHRUN, "train.py", cwd=tmp_path)
    assert alone.stdout.count("Unhealthy") == 1, alone.stderr
    shared = call(*TORCHRUN, "-m", "tensorsan", "scan", "saved", "--json", "report.json", cwd=tmp_path)
    assert shared.returncode != 0
    assert shared.stdout.count("Unhealthy") == 1
    assert alone.stdout in shared.stdout
    assert list(map(observed, ts.Report.load(tmp_path / "report.json").tensors)) == [expected(values)] * 2


def test_a_model_on_the_hub_and_a_nan_planted_in_a_copy(tmp_path):
    found = rows("hf://google-t5/t5-small/model.safetensors")
    path = shutil.copy(hf_hub_download("google-t5/t5-small", "model.safetensors"), tmp_path / "copy")
    weights = load_file(path)
    assert {name: row.max_abs for name, row in found.items()} == {name: abs(w).max() for name, w in weights.items()}
    assert found["shared.weight"].file == "hf://google-t5/t5-small/model.safetensors"
    with open(path, "r+b") as file:
        file.seek(file.read().index(weights["shared.weight"][30_000, 77:].tobytes()))
        file.write(np.float32("nan").tobytes())
    (finding,) = ts.scan(path).findings
    assert (finding.origin.tensor, finding.values.first_bad) == ("shared.weight", (30_000, 77))
    os.remove(path)
