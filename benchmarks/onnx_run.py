"""Time and peak memory of `tensorsan run model.onnx`, beside Polygraphy's --validate and a plain run.

pip install polygraphy; python benchmarks/onnx_run.py [--rounds 1] [--batch 16]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import recording

PREPARE = """import sys, numpy as np, onnx
from huggingface_hub import hf_hub_download
from onnxruntime.transformers.float16 import convert_float_to_float16
model = onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
onnx.save(model, "float32.onnx")
half = convert_float_to_float16(model, keep_io_types=True)
onnx.save(half, "float16.onnx")
for shape in sys.argv[1:]:
    ids = np.random.default_rng(0).integers(1000, 30000, tuple(map(int, shape.split("x"))))
    np.savez(f"{shape}.npz", input_ids=ids, attention_mask=np.ones_like(ids), token_type_ids=np.zeros_like(ids))
    with open(f"load_{shape}.py", "w") as file:
        file.write(f"import numpy\\ndef load_data():\\n    return [dict(numpy.load('{shape}.npz'))]\\n")
"""
PLAIN = (
    "import sys, numpy, onnxruntime as ort; ort.InferenceSession(sys.argv[1]).run(None, dict(numpy.load(sys.argv[2])))"
)


def commands(model, shape):
    programs = Path(sys.executable).parent
    polygraphy = [programs / "polygraphy", "run", model, "--onnxrt", "--onnx-outputs", "mark", "all", "--validate"]
    polygraphy += ["--data-loader-script", f"load_{shape}.py"]
    return {
        "tensorsan": [programs / "tensorsan", "run", model, "--inputs", f"{shape}.npz"],
        "Polygraphy": polygraphy,
        "ONNX Runtime, unchecked": [sys.executable, "-c", PLAIN, model, f"{shape}.npz"],
    }


def measure(command, folder):
    """Wall seconds and peak MiB of a whole process."""
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            sys.exit(f"{command} ended with {process.returncode}:\n{log.read()[-2000:]}")
    return seconds, usage.ru_maxrss / 1024


def main():
    parser = recording.argument_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--batch", type=int, default=16, help="rows of 128 tokens in the large batch")
    options = parser.parse_args()
    small, large = "1x16", f"{options.batch}x128"
    recorder = recording.Recorder(__file__, options.results, recording.cpu(), "onnxruntime", "polygraphy")
    with tempfile.TemporaryDirectory() as folder:
        # In a process of its own, since a child's peak starts from its parent's size.
        measure([sys.executable, "-c", PREPARE, small, large], folder)
        for format, shape in (("float32", small), ("float32", large), ("float16", large)):
            tools = commands(f"{format}.onnx", shape)
            rounds = [{tool: measure(each, folder) for tool, each in tools.items()} for _ in range(options.rounds)]
            row = {"format, batch x tokens": f"{format}, {shape}"}
            for tool in tools:
                wall, peak = map(statistics.median, zip(*(each[tool] for each in rounds), strict=True))
                row[tool] = f"{wall:.1f} s, {peak:,.0f} MiB"
            recorder.row("minilm", row)


if __name__ == "__main__":
    main()
