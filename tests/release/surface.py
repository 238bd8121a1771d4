"""Lists all that is public, one line each: the names that the user docs show.

After an addition: python tests/release/surface.py > tests/release/public.txt
"""

import dataclasses
import enum
import inspect
import re
import typing
from importlib import import_module, metadata
from pathlib import Path

import typer

import tensorsan as ts
from tensorsan._analyses import spike_findings
from tensorsan._analyses.blame.advice import CAUSES
from tensorsan._analyses.compare import outcome
from tensorsan._cli.app import _COMMANDS
from tensorsan._pytest_plugin import _MARKER
from tensorsan.status._libraries import LIBRARIES
from tensorsan.tensorrt._listener import DebugListener
from tensorsan.tensorrt._recorder import ErrorRecorder

PACKAGE = Path(ts.__file__).parent
ROOT = Path(__file__).parents[2]
USER_DOCS = [ROOT / "README.md", *(page for page in ROOT.glob("docs/*.md") if page.name != "architecture.md")]
SHOWN = {word for page in USER_DOCS for word in re.findall(r"\w+", page.read_text())}
# Users are handed these, and never make one.
HANDED_OUT = {
    "ts.trace()": import_module("tensorsan._api.trace").Trace,
    "ts.guard()": import_module("tensorsan._api.guard").GuardHandle,
    "ts.tensorrt.debug_listener()": DebugListener,
    "ts.tensorrt.error_recorder()": ErrorRecorder,
}


def signature(function):
    whole = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in whole.parameters.values() if each.name != "self"]
    return str(inspect.Signature(parameters))


def of_module(module, path):
    for name in module.__all__:
        value, where = getattr(module, name), f"{path}.{name}"
        if inspect.ismodule(value):
            yield from of_module(value, where)
        elif inspect.isclass(value):
            yield from of_class(value, where)
        else:
            yield where + (signature(value) if callable(value) else "")


def of_class(kind, path):
    if issubclass(kind, enum.Enum):
        yield from (f"{path}.{name} = {member.value}" for name, member in kind.__members__.items())
        return
    # A dataclass's arguments are its fields, which follow in order.
    constructed = "__init__" in vars(kind) and not dataclasses.is_dataclass(kind)
    bases = [base.__name__ for base in kind.__mro__[1:] if base.__name__ not in ("object", "BaseException")]
    yield path + (signature(kind) if constructed else "") + (f" is {', '.join(bases)}" if bases else "")
    yield from members(kind, path)


def members(kind, path):
    if dataclasses.is_dataclass(kind):
        for name, hint in typing.get_type_hints(kind).items():
            if name in SHOWN and not name.startswith("_"):
                yield f"{path}.{name}: {spelled(hint)}"
                # A finding's fields stand under ts.Finding.
                for part in (each for each in leaves(hint) if dataclasses.is_dataclass(each) and not is_named(each)):
                    yield from members(part, f"{path}.{name}")
    fields = getattr(kind, "__dataclass_fields__", ())
    own = {*vars(kind), *re.findall(r"self\.(\w+)(?::.*)? = ", source_of(kind))}
    for name in sorted(name for name in own & SHOWN if not name.startswith("_") and name not in fields):
        value = getattr(kind, name, None)
        yield f"{path}.{name}" + (signature(value) if callable(value) else "")


def source_of(kind):
    written = () if dataclasses.is_dataclass(kind) else filter(inspect.isfunction, vars(kind).values())
    return "".join(map(inspect.getsource, written))


def is_named(kind):
    return kind in (ts.Finding, ts.Report, ts.status.Explanation)


def leaves(hint):
    return [leaf for each in typing.get_args(hint) for leaf in leaves(each)] or [hint]


def spelled(hint):
    """The names of a report's parts are private; only their fields are promised."""
    text = hint.__name__ if inspect.isclass(hint) and not typing.get_args(hint) else str(hint)
    for kind in filter(dataclasses.is_dataclass, leaves(hint)):
        text = re.sub(rf"[\w.]*\b{kind.__name__}\b", kind.__name__ if is_named(kind) else "object", text)
    return text


def commands():
    for name in _COMMANDS:
        app = typer.Typer(add_completion=False)
        app.command()(getattr(import_module(f"tensorsan._cli.{name}"), name))
        yield f"tensorsan {name}"
        for parameter in typer.main.get_command(app).params:
            if parameter.param_type_name == "argument":
                yield f"tensorsan {name} ARGUMENT" + "..." * (parameter.nargs != 1)
            else:
                value = "" if parameter.is_flag else " VALUE" + "..." * parameter.multiple
                yield from (f"tensorsan {name} {flag}{value}" for flag in parameter.opts + parameter.secondary_opts)


def surface():
    modules = (path.stem for path in PACKAGE.iterdir() if path.suffix == ".py" or (path / "__init__.py").exists())
    yield from (f"import tensorsan.{name}" for name in sorted(modules) if not name.startswith("_"))
    yield from of_module(ts, "ts")
    for path, kind in HANDED_OUT.items():
        yield from members(kind, path)
    yield from commands()
    yield f"pytest.mark.{_MARKER.partition(': ')[0]}"
    source = "".join(path.read_text() for path in PACKAGE.rglob("*.py"))
    yield from (f"variable {name}" for name in sorted(set(re.findall(r"\bTENSORSAN_[A-Z_]+", source))))
    yield from (f"cause {name}" for name in dict.fromkeys((*CAUSES, *spike_findings.CAUSES, *outcome.CAUSES)))
    yield from (f"extra {name}" for name in sorted(metadata.metadata("tensorsan").get_all("Provides-Extra")))
    yield from (f"format {format.name}" for format in ts.formats.FORMATS)
    yield from (f"library of formats {name}" for name in ts.formats.LIBRARIES)
    yield from (f"library of statuses {name}" for name in LIBRARIES)


if __name__ == "__main__":
    print(*surface(), sep="\n")
