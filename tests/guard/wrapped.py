"""Run training programs with the body of each training loop under `ts.guard`, each in a fork of this process.

Their lines keep their numbers. Each program's report goes to its name with .json.
"""

import ast
import gc
import multiprocessing
import sys
from pathlib import Path

import torch
import torch._dynamo  # every optimizer imports it, which takes as long again

import tensorsan as ts


def calls_backward(node):
    return any(getattr(inner, "attr", None) == "backward" for inner in ast.walk(node))


def guard_of(names):
    modules = [item for item in names.values() if isinstance(item, torch.nn.Module)]
    inner = {id(child) for module in modules for child in list(module.modules())[1:]}
    optimizers = [item for item in names.values() if isinstance(item, torch.optim.Optimizer)]
    return ts.guard([module for module in modules if id(module) not in inner], optimizers)


class ContinueReturns(ast.NodeTransformer):
    def visit_For(self, inner_loop):
        return inner_loop

    def visit_Continue(self, node):
        return ast.copy_location(ast.Return(), node)


def wrap(loop):
    """`for x in data: BODY` becomes `@guard def guarded_step(x): BODY` and `for x in data: guarded_step(x)`."""
    given = [node.id for node in ast.walk(loop.target) if isinstance(node, ast.Name)]
    stored = {node.id for node in ast.walk(loop) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    shared = ", ".join(sorted(stored - set(given)) or ["_"])
    call = f"guarded_step({', '.join(given)})"
    function, caller = ast.parse(f"@guard_of(globals())\ndef {call}: global {shared}\n{call}").body
    for node in (*ast.walk(function), *ast.walk(caller)):
        ast.copy_location(node, loop)
    function.body += map(ContinueReturns().visit, loop.body)
    loop.body = [caller]
    return function, loop


def run(program):
    tree = ast.parse(program.read_text())
    is_training = [isinstance(node, ast.For) and calls_backward(node) for node in tree.body]
    tree.body = [
        new for node, trains in zip(tree.body, is_training, strict=True) for new in (wrap(node) if trains else [node])
    ]
    report = ts.Report()
    try:
        exec(compile(tree, str(program), "exec"), {"__name__": "__main__", "guard_of": guard_of})
    except ts.NumericsError as error:
        report = error.report
    report.save(f"{program.stem}.json")


if __name__ == "__main__":
    # One fault loads all that a replay needs, once for all forks. And writing up a finding walks the heap.
    ts.guard(on_fault="skip")(lambda x: x.log().backward(torch.ones(())))(torch.tensor(-1.0, requires_grad=True))
    gc.freeze()
    for name in sys.argv[1:]:
        process = multiprocessing.get_context("fork").Process(target=run, args=(Path(name),))
        process.start()
        process.join()
