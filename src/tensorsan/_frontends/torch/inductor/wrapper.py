"""Finds the kernel launches in the Python module that Inductor generates, and adds a report after each.

Only the code objects of that module's functions are swapped, in memory. No kernel, file or cache changes.
"""

from __future__ import annotations

import ast
import collections
import itertools
import re
import threading
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any, NamedTuple, Protocol

from tensorsan._frontends.torch.inductor import private
from tensorsan._frontends.torch.plans import Plan, Way, plan_for
from tensorsan._trace.ops import OPAQUE, Role, Rule, rule_for

_SELF = "_tensorsan"
_NOT_RUN = "get_args", "benchmark_compiled_module"
_BUFFER = re.compile(r"(\w+_)?buf\d+")
# The statistics that attention keeps for its derivative. They hold sentinels, or are not written at all.
_SCRATCH = re.compile(r"arg_(LSE|MAX|M|L)")


class Kernel(NamedTuple):
    name: str
    rule: Rule
    line: int
    """Of its launch in the wrapper."""
    nodes: frozenset[str] = frozenset()
    """The graph's nodes that it computes. Inductor lists them only for a Triton kernel."""
    results: int | None = None
    """How many of the tensors that it writes are results. The rest is scratch."""
    after: int = 0
    """The line of the launch before it."""
    namesakes: int = 0
    """How many launches before it have its name."""


class _Launch(NamedTuple):
    kernel: Kernel
    reads: list[ast.expr]
    writes: list[ast.expr]


class Listener(Protocol):
    wrappers: list[Wrapper]

    def launching(self, reads: Sequence[Any], overwritten: Sequence[Any]) -> None:
        """A kernel is about to write to buffers that have been written before."""

    def launched(self, kernel: Kernel, reads: Sequence[Any], writes: Sequence[Any]) -> None: ...

    def returning(self) -> None:
        """A function of the module is about to return, perhaps into a CUDA graph's capture."""


class _Thread(threading.local):
    listener: Any = None
    code: Any = None
    """What made the listener."""


running = _Thread()


class Wrapper:
    """The instrumented code calls it, and it passes each report to this thread's listener."""

    def __init__(self, source: str, names: dict[str, Any]) -> None:
        finder = _Finder(source, names)
        self.kernels = finder.kernels
        self.donated = {position for position, name in enumerate(finder.inputs) if name in finder.reused}
        """The inputs whose memory a buffer may take over."""
        code = compile(finder.tree, names["__file__"], "exec", dont_inherit=True)
        self._swaps = [(function, function.__code__, new) for function, new in _functions(code, names)]
        self.installed = False

    @classmethod
    def of(cls, source: str, names: dict[str, Any]) -> Wrapper:
        if _SELF not in names:
            names[_SELF] = cls(source, names)
        return names[_SELF]  # type: ignore[no-any-return]

    def set_installed(self, installed: bool) -> None:
        self.installed = installed
        for function, plain, instrumented in self._swaps:
            function.__code__ = instrumented if installed else plain

    def launching(self, reads: Sequence[Any], overwritten: Sequence[Any]) -> None:
        if listener := self._listener():
            listener.launching(reads, overwritten)

    def launched(self, number: int, reads: Sequence[Any], writes: Sequence[Any]) -> None:
        if listener := self._listener():
            listener.launched(self.kernels[number], reads, writes)

    def returning(self) -> None:
        if listener := self._listener():
            listener.returning()

    def _listener(self) -> Listener | None:
        listener = running.listener
        return listener if listener and self in listener.wrappers else None


def _functions(code: CodeType, names: Any) -> Iterator[tuple[FunctionType, CodeType]]:
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            found = names[inner.co_name]
            if isinstance(found, type):
                yield from _functions(inner, vars(found))
            elif isinstance(found, FunctionType):
                yield found, inner


class _Finder(ast.NodeTransformer):
    def __init__(self, source: str, names: dict[str, Any]) -> None:
        self.kernels: list[Kernel] = []
        self.inputs: list[str] = []
        self.reused: set[str] = set()
        """The names whose memory is taken over by a buffer."""
        self._names, self._lines = names, source.splitlines()
        self._definitions: dict[str, ast.Assign] = {}
        self._unwritten: set[str] = set()
        self._new: set[str] = set()
        """The buffers that are unwritten, and whose memory no other has had."""
        self._launches: collections.Counter[str] = collections.Counter()
        self._bases: dict[str, str] = {}
        self.tree = ast.parse(source)
        functions = []
        for statement in self.tree.body:
            match statement:
                case ast.Assign([ast.Name(name)], ast.Call(ast.Attribute(ast.Name("async_compile")))):
                    self._definitions[name] = statement
                case ast.ClassDef() | ast.FunctionDef() if statement.name not in _NOT_RUN:
                    functions.append(statement)
        self.tree.body = [self.visit(each) for each in functions]

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        for statement in node.body if node.name == "call" else ():
            match statement:
                case ast.Assign([ast.Tuple(targets)], ast.Name("args")):
                    self.inputs = list(map(ast.unparse, targets))
        return self.generic_visit(node)

    def visit_Return(self, node: ast.Return) -> Any:
        return [_report("returning", node), node]

    def visit_Expr(self, node: ast.Expr) -> Any:
        return self._reported(node, None)

    def visit_Assign(self, node: ast.Assign) -> Any:
        target = node.targets[0]
        if not (isinstance(target, ast.Name) and _BUFFER.fullmatch(target.id)):
            return node
        match node.value:
            case ast.Call(ast.Name(function)) if function.startswith("empty_strided"):
                self._unwritten.add(target.id)
                self._new.add(target.id)
            case ast.Name(old) | ast.Call(ast.Name("reinterpret_tensor" | "alloc_from_pool"), [ast.Name(old), *_]):
                self._unwritten.add(target.id)
                self.reused.add(old)
                self._bases[target.id] = old
                self._new |= {target.id} if old in self._new else set()
        return self._reported(node, ast.Name(target.id, ast.Load()))

    def _reported(self, node: ast.Expr | ast.Assign, result: ast.Name | None) -> list[ast.stmt]:
        launch = self._launch(node.value, result) if isinstance(node.value, ast.Call) else None
        if launch is None:
            return [node]
        overwritten = [each for each in launch.writes if each is not result and _name_of(each) not in self._new]
        # Which memory a kernel reads is enough, and a view would take time to make.
        names = [name for each in launch.reads if (name := _name_of(each)) and name not in self._new]
        reads = [ast.Name(name, ast.Load()) for name in names]
        before = [_report("launching", node, _tuple(reads), _tuple(overwritten))] if overwritten else []
        written = {name for each in launch.writes if (name := _name_of(each))}
        written |= {self._bases[name] for name in written if name in self._bases}
        self._unwritten -= written
        self._new -= written
        number = ast.Constant(len(self.kernels))
        after, name = self.kernels[-1].line if self.kernels else 0, launch.kernel.name
        self.kernels.append(launch.kernel._replace(after=after, namesakes=self._launches[name]))
        self._launches[name] += 1
        return [*before, node, _report("launched", node, number, _tuple(reads), _tuple(launch.writes))]

    def _launch(self, call: ast.Call, result: ast.Name | None) -> _Launch | None:
        match call.func:
            case ast.Attribute(ast.Name(name), "run") | ast.Name(name) if name in self._definitions:
                return self._generated(name, call)
            case ast.Attribute(ast.Name("extern_kernels"), name):
                return self._external(f"aten.{name}", rule_for(name), call, result)
            case ast.Attribute(ast.Name(buffer) | ast.Call(_, [ast.Name(buffer), *_]) as target, name) if (
                _BUFFER.fullmatch(buffer) or buffer in self.inputs
            ) and name.endswith("_"):
                kernel = Kernel(f"aten.{name}", rule_for(name.removesuffix("_")), call.lineno)
                return _Launch(kernel, call.args, [target])
            case ast.Attribute() if (path := ast.unparse(call.func)).startswith(("torch.ops.", "aten.")):
                return self._op(path, call, result)
            case ast.Attribute(ast.Name(name), "run"):
                return _Launch(Kernel(name, OPAQUE, call.lineno), call.args, _tensors(call.args))
        return None

    def _generated(self, name: str, call: ast.Call) -> _Launch:
        """A kernel's signature tells what it writes. Of other arguments, it writes those that are still unwritten."""
        definition = self._definitions[name]
        parameters = itertools.chain(_parameters(definition.value, name), itertools.repeat("in_out_ptr"))
        reads, writes, scratch = [], [], []
        for argument, parameter in zip(call.args, parameters, strict=False):
            if _name_of(argument) is None or parameter.startswith("ws_ptr"):
                continue
            unwritten = _name_of(argument) in self._unwritten and not parameter.startswith("in_")
            if unwritten and _SCRATCH.fullmatch(parameter):
                scratch.append(argument)
            elif unwritten or "out_ptr" in parameter:
                writes.append(argument)
            if not unwritten:
                reads.append(argument)
        kernel = Kernel(name, OPAQUE, call.lineno, self._nodes_above(definition), len(writes) if scratch else None)
        return _Launch(kernel, reads, writes + scratch)

    def _nodes_above(self, definition: ast.Assign) -> frozenset[str]:
        found, line = [], definition.lineno - 2
        while line >= 0 and self._lines[line].startswith("#"):
            found += re.findall(r"%(\w+) : .*= call_function", self._lines[line])
            line -= 1
        return frozenset(found)

    def _external(self, name: str, rule: Rule, call: ast.Call, result: ast.Name | None) -> _Launch:
        keywords = {each.arg: each.value for each in call.keywords}
        writes = [each for each in (result, keywords.pop("out", None)) if each]
        kernel = Kernel(name, rule, call.lineno, results=rule.results)
        return _Launch(kernel, _tensors([*call.args, *keywords.values()]), writes)

    def _op(self, path: str, call: ast.Call, result: ast.Name | None) -> _Launch | None:
        func = eval(path, self._names)
        if not private.is_overload(func):
            name = path.removeprefix("torch.ops.")
            stem = name.removeprefix("aten.").removesuffix("_")
            launch = self._external(name, rule_for(stem) if name.startswith("aten.") else OPAQUE, call, result)
            return launch._replace(writes=_tensors(call.args[:1])) if name.endswith("_") else launch
        plan = plan_for(func)
        if plan.way is Way.COLLECTIVE and "wait" in plan.name:
            # A collective has written its result only by now.
            return _Launch(Kernel(plan.name, OPAQUE, call.lineno), call.args, _tensors(call.args))
        if plan.way in (Way.PASS, Way.ADOPT, Way.COLLECTIVE) or plan.rule.role is Role.EMPTY:
            return None
        launch = self._external(plan.name, OPAQUE if plan.way is Way.FOREACH else plan.rule, call, result)
        writes = [*([result] if result and plan.results != () else []), *_written_arguments(plan, call)]
        return launch._replace(writes=writes)


def _parameters(definition: ast.expr, name: str) -> list[str]:
    """In Inductor's own names. There are none for a user's kernel, which may write to any argument."""
    texts = [each.value for each in ast.walk(definition) if isinstance(each, ast.Constant)]
    source = max((each for each in texts if isinstance(each, str)), key=len, default="")
    match definition:
        case ast.Call(_, [ast.List(types), *_]):
            signature = re.search(r"\bkernel\(([^)]*)\)", source)
            declared = signature[1].split(",") if signature else []
            return [
                "in_ptr" if "const " in ast.unparse(kind) else "in_out_ptr" if "in_out" in text else "out_ptr"
                for kind, text in zip(types, itertools.chain(declared, itertools.repeat("")), strict=False)
            ]
    signature = re.search(rf"^def (?:triton_\w*|{name})\((.*)\):$", source, re.MULTILINE)
    names = re.findall(r"(?:^|, )(\w+)", signature[1]) if signature and name.startswith("triton_") else []
    return names if any(re.match(r"(in_|out_|in_out_)ptr\d+$|arg_", each) for each in names) else []


def _written_arguments(plan: Plan, call: ast.Call) -> list[ast.expr]:
    keywords = {each.arg: each.value for each in call.keywords}
    given = [call.args[at] if at < len(call.args) else keywords.get(name) for at, name in plan.writes]
    return _tensors([each for each in given if each])


def _tensors(arguments: list[ast.expr]) -> list[ast.expr]:
    """The arguments that may be tensors, with lists laid flat."""
    flat = [item for each in arguments for item in (each.elts if isinstance(each, ast.List | ast.Tuple) else [each])]
    return [each for each in flat if _name_of(each)]


def _name_of(argument: ast.expr) -> str | None:
    match argument:
        case ast.Name(name) | ast.Call(ast.Name("reinterpret_tensor"), [ast.Name(name), *_]):
            return name
    return None


def _tuple(items: Any) -> ast.expr:
    return ast.Tuple(list(items), ast.Load())


def _report(method: str, at: ast.stmt, *arguments: ast.expr) -> ast.stmt:
    call = ast.Call(ast.Attribute(ast.Name(_SELF, ast.Load()), method, ast.Load()), list(arguments), [])
    return ast.fix_missing_locations(ast.copy_location(ast.Expr(call), at))
