"""Run a program that was written for the CPU on another device: `python on_device.py cuda program.py`.

Random numbers are still drawn on the CPU, so that the program meets the same values and keeps its fault. Its lines
keep their numbers, and no op that could bear a NaN is called from this file, which would count as the user's code.
"""

import ast
import os
import sys
from pathlib import Path

import torch

DEVICE, PROGRAM = sys.argv[1], Path(sys.argv[2]).resolve()


class Relocate(ast.NodeTransformer):
    def visit_Constant(self, node):
        return ast.copy_location(ast.Constant(DEVICE), node) if node.value == "cpu" else node

    def visit_Call(self, node):
        self.generic_visit(node)
        method = getattr(node.func, "attr", None)
        if method == "numpy":
            node.func.value = moved(node.func.value, "cpu")
        return moved(node, DEVICE) if method == "from_numpy" else node


def moved(tensor, device):
    method = ast.copy_location(ast.Attribute(tensor, "to", ast.Load()), tensor)
    return ast.copy_location(ast.Call(method, [ast.Constant(device)], []), tensor)


def drawn_on_cpu(factory):
    return lambda *args, **kwargs: factory(*args, **{**kwargs, "device": "cpu"}).to(DEVICE)


def filled_on_cpu(fill):
    def fill_and_move(tensor, *args, **kwargs):
        if tensor.device.type == "cpu":
            return fill(tensor, *args, **kwargs)
        return tensor.copy_(fill(torch.zeros_like(tensor, device="cpu"), *args, **kwargs))

    return fill_and_move


# Without this, cuBLAS refuses to run in the programs that ask for deterministic algorithms.
os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
torch.set_default_device(DEVICE)
for name in ("rand", "randn", "randint", "randperm"):
    setattr(torch, name, drawn_on_cpu(getattr(torch, name)))
for name in ("uniform_", "normal_"):
    setattr(torch.Tensor, name, filled_on_cpu(getattr(torch.Tensor, name)))

tree = ast.fix_missing_locations(Relocate().visit(ast.parse(PROGRAM.read_text())))
exec(compile(tree, str(PROGRAM), "exec"), {"__name__": "__main__", "__file__": str(PROGRAM)})
