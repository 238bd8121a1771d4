"""Small real files for the names that the docs' examples use. Each imports its libraries only when it is wanted."""

import os
import re
import shutil
from pathlib import Path

import numpy as np

import tensorsan as ts
from docs.pages import ROOT

WIDTH = 16
PROGRAM = "import torch\n\nprint(torch.ones(3).softmax(0))\n"
BAD_TOKEN = """\
import torch

model = torch.nn.Sequential()
model.tokens, model.head = torch.nn.Embedding(10, 8), torch.nn.Linear(8, 8)
hidden = model.cuda()(torch.tensor([[1, 2, 3], [4, 12, 5]], device="cuda"))
print(hidden.sum().item())
"""


def features(seed=0):
    return np.random.default_rng(seed).standard_normal((2, 8, WIDTH), np.float32)


def encoder(path, dtype=np.float32):
    """Three blocks with RMS norms. As in T5, one channel grows until its square is beyond float16."""
    import onnx
    from onnx import helper, numpy_helper

    random, nodes, weights = np.random.default_rng(0), [], []

    def node(path, op, *operands, **attributes):
        name, inputs = f"/{path}/{op}", []
        for operand in operands:
            if not isinstance(operand, str):
                weights.append(numpy_helper.from_array(np.asarray(operand, dtype), f"{name}.weight"))
            inputs.append(operand if isinstance(operand, str) else weights[-1].name)
        nodes.append(helper.make_node(op, inputs, [f"{name}_output"], name, **attributes))
        return f"{name}_output"

    def norm(path, x):
        mean = node(path, "ReduceMean", node(path, "Pow", x, 2), axes=[-1])
        return node(path, "Div", x, node(path, "Sqrt", node(path, "Add", mean, 1e-3)))

    x = "features"
    for index in range(3):
        block = f"blocks.{index}"
        up, down = random.standard_normal((WIDTH, 32)) / 4, random.standard_normal((32, WIDTH)) / 4
        down[:, 5] += 30 * (index == 1)
        hidden = node(block, "Relu", node(f"{block}/up", "MatMul", norm(f"{block}/norm", x), up))
        x = node(block, "Add", x, node(f"{block}/down", "MatMul", hidden, down))
    nodes.append(helper.make_node("Identity", [norm("norm", x)], ["hidden"], "/Identity"))
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    ends = [
        [helper.make_tensor_value_info(name, element, ["batch", "length", WIDTH])] for name in ("features", "hidden")
    ]
    graph = helper.make_graph(nodes, "encoder", *ends, weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)


def batches(folder):
    folder.mkdir()
    for seed in range(8):
        np.savez(folder / f"{seed}.npz", features=features(seed))


def checkpoint(path, row=1):
    from safetensors.numpy import save_file

    tensors = {"embed.weight": np.ones((512, 64), np.float32), "layers.0.mlp.weight": np.ones((256, 64), np.float32)}
    tensors["layers.0.mlp.weight"][17] = row
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, path)


def runs(folder):
    """One went NaN at once, and was killed while it saved its last step. The other diverged first."""
    for name, rows in {"exp1": (1, 1, np.nan, 1), "exp2": (1, 2, 3e4, np.nan)}.items():
        for step, row in zip((500, 1000, 1500, 2000), rows, strict=True):
            checkpoint(folder / name / f"checkpoint-{step}/model.safetensors", row)
    last = folder / "exp1/checkpoint-2000/model.safetensors"
    os.truncate(last, last.stat().st_size - 4096)


def package(folder):
    folder.mkdir()
    (folder / "train.py").write_text(PROGRAM)


def report(path):
    import torch

    ts.locate(lambda x: x.log(), (torch.tensor([1.0, -1.0]),)).save(path)


FILES = {
    "batches": batches,
    "dumps/step-000001": lambda path: shutil.copytree(ROOT / "tests/jax_source/saved_dump", path),
    "examples": lambda path: shutil.copytree(ROOT / "examples", path),
    "feed.npz": lambda path: np.savez(path, features=features()),
    "feed16.npz": lambda path: np.savez(path, features=features().astype(np.float16)),
    "lookup.py": lambda path: path.write_text(BAD_TOKEN),
    "model.onnx": encoder,
    "model16.onnx": lambda path: encoder(path, np.float16),
    "package": package,
    "report.json": report,
    "runs": runs,
    "train.log": lambda path: shutil.copy(ROOT / "tests/status/logs/torch_embedding.log", path),
    "train.py": lambda path: path.write_text(PROGRAM),
}


def provide_files(example):
    """Write into the current folder those that the example names."""
    for name, write in FILES.items():
        if re.search(rf"(?<![\w/]){re.escape(name)}\b", example) and not Path(name).exists():
            write(Path(name))
