"""`tensorsan scan` as a whole process, beside its peers and beside `dd`, on files in the page cache.

python benchmarks/scan.py [--only model checksums large many vocabulary formats] [--gigabytes 10] [--folder DIR]
python benchmarks/scan.py --only checksums --python NEW/bin/python --baseline OLD/bin/python

The files that it writes are removed when it ends. `model` downloads google/flan-t5-base.
"""

import json
import os
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import recording

SCAN = [sys.executable, "-m", "tensorsan", "scan"]
OURS = "`tensorsan scan`"
WITH_NUMPY = """
import sys, numpy
from safetensors import safe_open
with safe_open(sys.argv[1], "numpy") as file:
    assert all(numpy.isfinite(file.get_tensor(name)).all() for name in file.keys())
"""
WITH_TORCH = WITH_NUMPY.replace("numpy", "torch")
OPEN_GGUF = """
import sys, time, tensorsan
scan, start = tensorsan.scan, time.perf_counter()
assert scan(sys.argv[1]).verdict == "clean"
print(f"  ts.scan alone: {time.perf_counter() - start:.3f} s", file=sys.stderr)
"""
WRITE_GGUF = """
import sys, gguf, numpy
writer = gguf.GGUFWriter(sys.argv[1], "llama")
writer.add_token_list([f"token{number}" for number in range(150_000)])
writer.add_token_merges([f"to ken{number}" for number in range(150_000)])
writer.add_token_types([1] * 150_000)
writer.add_tensor("w", numpy.ones((64, 64), "f4"))
writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
"""
WRITE_MANY = """
import sys, torch, safetensors.torch
tensors = {f"model.layers.{number}.weight": torch.randn(8, 8) for number in range(100_000)}
safetensors.torch.save_file(tensors, sys.argv[1] + "/safetensors")
torch.save(tensors, sys.argv[1] + "/pytorch")
"""
# The shapes of flan-t5-base, saved with checksums and without.
WRITE_PYTORCH = """
import sys, torch
shapes = 2 * [(32128, 768)] + 144 * [(768, 768)] + 72 * [(2048, 768), (768,)]
tensors = {f"layers.{number}.weight": torch.empty(shape).uniform_(-1, 1) for number, shape in enumerate(shapes)}
torch.save(tensors, sys.argv[1])
torch.serialization.set_crc32_options(False)
torch.save(tensors, sys.argv[2])
"""
# Each writes one tensor `w` of 512 MiB to `path`.
WRITE_FORMATS = {
    "PyTorch": "import torch; torch.save({'w': torch.from_numpy(w).T}, path)",
    "distributed": "import torch, torch.distributed.checkpoint as d; "
    "d.save({'w': torch.from_numpy(w)}, checkpoint_id=path)",
    "GGUF Q8_0": "import gguf; q = gguf.GGMLQuantizationType.Q8_0; g = gguf.GGUFWriter(path, 'llama'); "
    "g.add_tensor('w', numpy.tile(gguf.quantize(w[:64], q), (480, 1)), raw_dtype=q); "
    "g.write_header_to_file(); g.write_kv_data_to_file(); g.write_tensors_to_file()",
    "ONNX": "import onnx; h = onnx.helper; "
    "onnx.save(h.make_model(h.make_graph([], 'g', [], [], [onnx.numpy_helper.from_array(w, 'w')])), path)",
    "pickle": "import pickle; pickle.dump(w, open(path, 'wb'))",
    "npz, deflated": "import zipfile; z = zipfile.ZipFile(path, 'w', zipfile.ZIP_DEFLATED, compresslevel=1); "
    "f = z.open('w.npy', 'w'); numpy.save(f, w); f.close(); z.close()",
    "HDF5, chunked": "import h5py; h5py.File(path, 'w').create_dataset('w', data=w, chunks=True)",
    "Orbax": "import orbax.checkpoint as o; o.PyTreeCheckpointer().save(path, {'w': w})",
}


def python(program, *arguments):
    return [sys.executable, "-W", "ignore", "-c", program, *arguments]


def measure(command, bytecode):
    """Return the seconds, the CPU seconds and the peak MiB. This process stays small, as a child inherits its peak."""
    # An installed package has its bytecode, which a checkout may not.
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(bytecode)}
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"{command} ended with status {process.returncode}")
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def compare(file, commands, folder, rounds):
    """Yield a row for each command. They take turns, after a round that warms the caches."""
    runs = [[measure(command, folder / "bytecode") for command in commands.values()] for _ in range(rounds + 1)][1:]
    for name, own in zip(commands, zip(*runs, strict=True), strict=True):
        seconds, cpu_seconds, peaks = zip(*own, strict=True)
        yield {
            "file": file,
            "command": name,
            "seconds": f"{statistics.median(seconds):.2f}",
            "CPU seconds": f"{statistics.median(cpu_seconds):.2f}",
            "resident MiB": f"{max(peaks):,.0f}",
        }


def dd(path):
    return ["dd", f"if={path}", "of=/dev/null", "bs=1M", "status=none"]


def model(folder, _):
    download = (
        "from huggingface_hub import hf_hub_download as get; print(get('google/flan-t5-base', 'model.safetensors'))"
    )
    path = subprocess.check_output(python(download), text=True).strip()
    commands = {
        OURS: [*SCAN, path],
        "safetensors + `np.isfinite`": python(WITH_NUMPY, path),
        "safetensors + `torch.isfinite`": python(WITH_TORCH, path),
        "`dd`": dd(path),
    }
    yield from compare("google/flan-t5-base, 990 MB", commands, folder, 7)


def checksums(folder, options):
    subprocess.run(python(WRITE_PYTORCH, path := folder / "with.pt", plain := folder / "without.pt"), check=True)
    os.sync()
    scan = [options.python, *SCAN[1:]]
    commands = {OURS: [*scan, path], "the same, if saved without checksums": [*scan, plain]}
    if options.baseline:
        commands["the baseline's scan"] = [options.baseline, *SCAN[1:], path]
    file = f"a PyTorch zip of {path.stat().st_size / 1e6:.0f} MB"
    yield from compare(file, {**commands, "`dd`": dd(path)}, folder, 21)
    path.unlink()
    plain.unlink()


def large(folder, options):
    # Finite bfloat16 values of either sign.
    block = os.urandom(1 << 22).translate(bytes(byte & 0xBF for byte in range(256)))
    size, count = 16 * len(block), round(options.gigabytes * 1e9 / 16 / len(block))
    entries = {
        f"layers.{number}": {
            "dtype": "BF16",
            "shape": [8192, 4096],
            "data_offsets": [number * size, (number + 1) * size],
        }
        for number in range(count)
    }
    with (path := folder / "large").open("wb") as file:
        file.write(struct.pack("<Q", len(header := json.dumps(entries).encode())) + header)
        file.writelines([block] * 16 * count)
        os.fsync(file.fileno())
    yield from compare(f"{options.gigabytes:g} GB of bfloat16", {OURS: [*SCAN, path], "`dd`": dd(path)}, folder, 5)
    path.unlink()


def many(folder, _):
    subprocess.run(python(WRITE_MANY, folder), check=True)
    for name, label in {"safetensors": "safetensors", "pytorch": "a PyTorch zip"}.items():
        command = [*SCAN, folder / name]
        commands = {OURS: command, "with `--json`": [*command, "--json", folder / "report.json"]}
        yield from compare(f"100,000 tensors of 8x8, {label}", commands, folder, 3)


def vocabulary(folder, _):
    subprocess.run(python(WRITE_GGUF, path := folder / "vocabulary"), check=True)
    yield from compare("a GGUF with 150,000 tokens and as many merges", {OURS: [*SCAN, path]}, folder, 5)
    measure(python(OPEN_GGUF, path), folder / "bytecode")


def formats(folder, _):
    start = "import sys, numpy; path = sys.argv[1]; w = numpy.random.default_rng(0).random((8192, 16384), 'f4'); "
    for name, program in WRITE_FORMATS.items():
        with tempfile.TemporaryDirectory(dir=folder) as inner:
            subprocess.run(python(start + program, path := f"{inner}/w"), check=True)
            (row,) = compare(name, {OURS: [*SCAN, path]}, folder, 1)
            yield {"format": name, "resident MiB": row["resident MiB"]}


def main():
    parts = {part.__name__: part for part in (model, checksums, large, many, vocabulary, formats)}
    parser = recording.argument_parser(__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=parts, default=["model", "checksums", "large", "many", "vocabulary"]
    )
    parser.add_argument("--gigabytes", type=float, default=10)
    parser.add_argument("--folder", help="where to write the files")
    parser.add_argument("--python", default=sys.executable, help="for `checksums`: the Python whose tensorsan is timed")
    parser.add_argument("--baseline", help="for `checksums`: a Python with another version of tensorsan")
    options = parser.parse_args()
    recorder = recording.Recorder(__file__, options.results, recording.cpu())
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        for name in options.only:
            table, keys = ("formats", 1) if name == "formats" else ("files", 2)
            for row in parts[name](Path(folder).absolute(), options):
                recorder.row(table, row, keys)


if __name__ == "__main__":
    main()
