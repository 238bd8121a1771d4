"""Run a program that was written for the CPU on another device: `python on_device.py cuda program.py`.

Random numbers are still drawn on the CPU, so that the program meets the same values and keeps its fault. Its lines
keep their numbers, and no op that could produce a NaN is called from this file, which would count as the user's code.

With a last argument `compiled`, its functions and its marked statements also go through `torch.compile`.
"""

import ast
import importlib
import os
import re
import sys
from pathlib import Path

import torch

DEVICE, PROGRAM = sys.argv[1], Path(sys.argv[2]).resolve()
COMPILED = sys.argv[3:] == ["compiled"]
FACTORIES = {f"torch.{name}" for name in ("arange", "eye", "linspace", "ones", "zeros", "full", "tensor")}


class Relocate(ast.NodeTransformer):
    def visit_Constant(self, node):
        return ast.copy_location(ast.Constant(DEVICE), node) if node.value == "cpu" else node

    def visit_Call(self, node):
        self.generic_visit(node)
        method = getattr(node.func, "attr", None)
        # Dynamo in PyTorch 2.11 puts some new tensors on the CPU, whatever the default device is.
        if COMPILED and ast.unparse(node.func) in FACTORIES and "device" not in {each.arg for each in node.keywords}:
            node.keywords.append(ast.keyword("device", ast.Constant(DEVICE)))
        if method == "numpy":
            node.func.value = moved(node.func.value, "cpu")
        return moved(node, DEVICE) if method == "from_numpy" else node


class CompileStatements(ast.NodeTransformer):
    """Outside functions: the value of each assignment that is marked, or that names an infinity or a NaN.

    A compiled `torch.empty` would not be filled with NaN under deterministic algorithms.
    """

    def visit_FunctionDef(self, node):
        return node

    def visit_Assign(self, node):
        text = "\n".join(PROGRAM.read_text().splitlines()[node.lineno - 1 : node.end_lineno])
        if re.search(r"# (origin|related|decoy)|\b(inf|nan)", text) and "torch.empty" not in text:
            wrapped = ast.parse("_compile(lambda: 0)()", mode="eval").body
            for each in ast.walk(wrapped):
                ast.copy_location(each, node.value)
            wrapped.func.args[0].body, node.value = node.value, wrapped
        return node


def compile_functions(tree):
    """All but special methods, and those of an autograd function, which are compiled with their caller."""
    CompileStatements().visit(tree)
    classes = [each for each in tree.body if isinstance(each, ast.ClassDef)]
    methods = [each for kind in classes for each in kind.body if "Function" not in ast.unparse(kind.bases)]
    for function in (*tree.body, *methods):
        if isinstance(function, ast.FunctionDef) and not function.name.startswith("__"):
            decorator = ast.copy_location(ast.Name("_compile", ast.Load()), function)
            function.decorator_list.append(decorator)
    # Inductor would draw other random numbers.
    importlib.import_module("torch._inductor.config").fallback_random = True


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
if COMPILED:
    compile_functions(tree)
exec(compile(tree, str(PROGRAM), "exec"), {"__name__": "__main__", "__file__": str(PROGRAM), "_compile": torch.compile})
