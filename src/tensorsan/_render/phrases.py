"""The parts of a report, each put in a few words."""

import json
import math
import os
import re

from tensorsan._report import Finding, Frame, Ignored, Link, Note, Values
from tensorsan._report.headroom import Layer
from tensorsan._report.model import Run

_INSTALL_FOLDER = re.compile(r".*[/\\](?:site|dist)-packages[/\\]")
_FRAMEWORKS = ("torch/", "jax/", "keras/src/backend/", "keras/src/ops/")


def headline(finding: Finding) -> str:
    seen = place(finding.symptom.file, finding.symptom.line)
    return f"{harm(finding)}{f' ({seen})' if seen else ''}, {' '.join(birth(finding))}"


def harm(finding: Finding) -> str:
    return finding.symptom.what or ("A difference" if finding.difference else "A non-finite value")


def is_of_a_birth(finding: Finding) -> bool:
    """A difference and a spike are made of finite numbers."""
    return not finding.difference and finding.symptom.kind not in ("spike", "learning", "step")


def birth(finding: Finding) -> tuple[str, str]:
    """Such as "born as Inf in" or "starting at", and the name or place that follows."""
    origin, text = finding.origin, "born" if is_of_a_birth(finding) else "starting"
    if finding.symptom.kind == "spike" and origin.tensor:
        return "starting in", origin.tensor
    if finding.cause == "outside_model":
        return "born outside", "the model"
    if finding.symptom.kind == "stored":
        return "stored in", place(origin.file, None)
    if finding.symptom.kind in ("learning", "step") and origin.tensor:
        return "chiefly in", origin.tensor
    if held := kinds(finding.values):
        text += f" as {' and '.join(kind for kind in held if kind != '-Inf' or 'Inf' not in held)}"
    if name := module(origin.module) or origin.node or origin.tensor:
        return f"{text} in", name
    # Under a trainer, all happens on one line of the user's.
    at_symptom = (origin.file, origin.line) == (finding.symptom.file, finding.symptom.line)
    if at_symptom and (library := library_frame(finding)) and not is_frameworks(library):
        return f"{text} at", place(library.file, library.line)
    return f"{text} at", place(origin.file, origin.line) or "an unknown place"


def library_frame(finding: Finding) -> Frame | None:
    """The line that ran the op when it is not the origin's: a model's own code says more than the framework's."""
    last_of_user = max((index for index, frame in enumerate(finding.stack) if frame.user), default=-1)
    # Operators such as ** pass through a wrapper, whose line says nothing.
    inner = [frame for frame in finding.stack[last_of_user + 1 :] if short_path(frame.file) != "torch/_tensor.py"]
    if not inner:
        return None
    frame = next((frame for frame in reversed(inner) if not is_frameworks(frame)), inner[-1])
    return None if (frame.file, frame.line) == (finding.origin.file, finding.origin.line) else frame


def is_frameworks(frame: Frame) -> bool:
    return short_path(frame.file).startswith(_FRAMEWORKS)


def module(path: str | None) -> str | None:
    """A Sequential's children are named by bare numbers, which do not read as names."""
    return f"module {path}" if path and path[0].isdigit() else path


def owner(of: Link | Ignored) -> str | None:
    """A node's name says more than its module's, and mostly holds it."""
    return of.node or module(of.module)


def module_beside_name(layer: Layer) -> str | None:
    """One exporter names a node by its module's path, and another only `node_pow_25`."""
    return None if "/" in layer.name else module(layer.module)


def installed_path(file: str) -> str | None:
    """The path of an installed file, from its package's folder on."""
    folder = _INSTALL_FOLDER.match(file)
    return file[folder.end() :] if folder else None


def short_path(file: str) -> str:
    """An installed file from its package on, and a file below the working folder from there on."""
    if installed := installed_path(file):
        return installed
    try:
        return file.removeprefix(os.path.join(os.getcwd(), ""))
    except FileNotFoundError:
        return file


def place(file: str | None, line: int | None) -> str:
    if not file:
        return ""
    return short_path(file) if line is None else f"{short_path(file)}:{line}"


def warning(note: Note) -> str:
    where = join(note.tensor, place(note.file, note.line))
    return f"{note.what} ({where})" if where and note.what.endswith(".") else join(note.what, where)


def run_facts(run: Run) -> list[str]:
    return [fact for fact in (run.date, run.device, ", ".join(run.versions)) if fact]


def toml_string(text: str) -> str:
    quoted = json.dumps(text, ensure_ascii=False)
    return "".join(each if each.isprintable() else f"\\U{ord(each):08x}" for each in quoted)


def ignore_setting(entry: str) -> str:
    """A line to paste into pyproject.toml."""
    return f"ignore = [{toml_string(entry)}]"


def damage(values: Values) -> str:
    """Such as "3 of 1,024 float16 values are Inf, first at [0, 7]"; empty when all are finite."""
    held = kinds(values)
    if not held:
        return ""
    bad, size = sum(held.values()), math.prod(values.shape)
    what = join(*held) if len(held) == 1 else f"non-finite ({join(*_counts(values))})"
    if size == 1:
        return f"its one {values.dtype} value is {what}"
    text = f"{bad:,} of {size:,} {values.dtype} values {'is' if bad == 1 else 'are'} {what}"
    if values.first_bad is None or bad == size:
        return text
    return f"{text}, {'at' if bad == 1 else 'first at'} {list(values.first_bad)}"


def operand(values: Values) -> str:
    largest = None if values.max_abs is None else f"largest finite magnitude {values.max_abs:.6g}"
    return join(f"{values.dtype} {list(values.shape)}", *(_counts(values) or ["finite"]), largest)


def error(distance: float) -> str:
    """A relative distance: a small one as 3e-07, and a large one as 21%."""
    if not math.isfinite(distance):
        return "not finite"
    if 0.00095 <= distance < 100:
        return f"{distance * 100:.2g}%" if distance < 0.1 else f"{distance:,.0%}"
    return f"{distance * 100:.0e}%" if distance > 1 else f"{distance:.0e}" if distance else "0"


def distance(relative: float) -> str:
    """Such as "21% off"."""
    if not math.isfinite(relative):
        return "off by no finite amount"
    return f"{error(relative)} off" if relative else "equal"


def passed_on(ops: int) -> str:
    return "1 op passes it on" if ops == 1 else f"{ops:,} ops pass it on"


def count(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def size(number: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if number < 999.5:
            return f"{number:.3g} {unit}"
        number /= 1000
    return f"{number:,.2f} TB"


def join(*parts: str | None) -> str:
    return ", ".join(part for part in parts if part)


def _counts(values: Values) -> list[str]:
    return [f"{number:,} {kind}" for kind, number in kinds(values).items()]


def kinds(values: Values | None) -> dict[str, int]:
    """How many there are of each kind of non-finite value that is there at all."""
    counts = {"NaN": values.nan, "Inf": values.posinf, "-Inf": values.neginf} if values else {}
    return {kind: number for kind, number in counts.items() if number}
