"""A PyTorch model as the subject of `headroom`. Its parts are modules."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tensorsan._analyses.blame.advice import CAUSES
from tensorsan._analyses.ranges import LargeValue, Ranges
from tensorsan._frontends.torch.frontend import TorchFrontend
from tensorsan._frontends.torch.inspector import TensorInspector
from tensorsan._headroom.subject import Keep, Outputs, Run
from tensorsan._headroom.torch_conversion import require_float32
from tensorsan._headroom.torch_mixed import INPUTS, Mixed
from tensorsan._render import phrases
from tensorsan._report import Finding, Note, Origin, Report, Symptom, Unchecked
from tensorsan._trace.model_records import ModelOutput, ModelTensor
from tensorsan._trace.ops import RECOUNT
from tensorsan._trace.options import TraceOptions
from tensorsan._trace.patterns import Suppressions
from tensorsan._trace.places import Place, When
from tensorsan._trace.records import UseKind
from tensorsan._trace.session import Session
from tensorsan._views.results import Contents, contents_of
from tensorsan.formats import Format


class _NoMargin(BaseException):
    """Ends a run at a value near the limit. The model's own `except Exception` must not catch it."""


class TorchSubject:
    unit = "module"

    def __init__(
        self,
        model: nn.Module,
        batches: Sequence[Any],
        format: Format,
        conversion: str,
        locate: Callable[..., Report],
        compare: Callable[..., Report],
    ) -> None:
        require_float32(model, "headroom")
        self.conversion, self.batches = conversion, batches
        self._mixed, self._locate, self._compare = Mixed(model, format, conversion), locate, compare
        self.ranges = Ranges(format, lambda op: self._mixed.innermost)
        self._opaque: dict[str, str] = {}
        self._batches_with_new_layers: list[int] = []

    def measure(self, batch: int) -> Outputs:
        known = len(self.ranges.layers())
        result = self._run_with(self.ranges, batch)
        if len(self.ranges.layers()) > known:
            self._batches_with_new_layers.append(batch)
        return self._outputs(result)

    def run(self, batch: int, keep: Keep | None) -> Run:
        self._mixed.apply(keep)
        results = []

        def call() -> object:
            results.append(self._mixed(self.batches[batch]))
            return results[0]

        try:
            report = self._locate(call, ignore=Suppressions())
        except Exception as error:  # It ran in float32, and a model's own checks raise what they like.
            return Run(Report(findings=(self._refusal(error),)), None)
        findings = report.findings if keep is None else map(self._after_conversion, report.findings)
        report = dataclasses.replace(report, findings=tuple(map(_without_own_mode, findings)))
        return Run(report, self._outputs(results[0]) if results else None)

    def compare_with_float32(self, batch: int) -> Iterable[Finding]:
        self._mixed.apply(frozenset())
        report = self._compare(lambda: self._mixed(self.batches[batch]), against="float32", ignore=Suppressions())
        for finding in map(_without_own_mode, report.findings):
            origin = dataclasses.replace(finding.origin, module=finding.origin.module or INPUTS)
            yield dataclasses.replace(finding, origin=origin)

    def without_margin(self, batches: Sequence[int]) -> Keep:
        """Float32 magnitudes cannot tell, since a model may widen values itself. So look at the converted run."""
        unfit = {
            each.name for each in self.ranges.constants() if each.max_abs > self.ranges.format.max and not each.mask
        }
        keep = frozenset(module for module, name, _ in self._mixed.constants() if name in unfit)
        for batch in batches:
            while part := self._first_without_margin(batch, keep):
                keep |= {part}
        return keep - {INPUTS}

    def wide_layers(self) -> Collection[tuple[str, str]]:
        self._mixed.apply(frozenset())
        ranges = Ranges(self.ranges.format, lambda op: self._mixed.innermost, counts_flushed=False)
        for batch in self._batches_with_new_layers:
            with contextlib.suppress(Exception):  # `run` reports a model that refuses the format.
                self._run_with(ranges, batch)
        return ranges.wide_layers()

    def parts(self) -> dict[str, int]:
        return {name: len(list(module.modules())) for name, module in self._mixed.modules.items()}

    def listed(self, keep: Keep) -> tuple[str, ...]:
        order = dict.fromkeys((*(layer.name for layer in self.ranges.layers()), *self._mixed.modules))
        return tuple(name for name in order if name in keep and not self.is_kept(name, keep - {name}))

    def is_kept(self, name: str, keep: Keep) -> bool:
        return self._mixed.is_kept(name, keep)

    def origin_in(self, part: str) -> Origin:
        return Origin(module=part or None, phase="forward")

    def share_converted(self, keep: Keep) -> float | None:
        sizes = {name: sum(map(Tensor.numel, self._mixed.matrices(name).values())) for name in self._mixed.modules}
        whole = sum(sizes.values())
        return sum(size for name, size in sizes.items() if not self.is_kept(name, keep)) / whole if whole else None

    def notes(self) -> Sequence[Note]:
        return ()

    def unchecked(self) -> Sequence[Unchecked]:
        why = "its values cannot be reached, so they were not compared with float32; return them as tensors"
        return [Unchecked(f"the {name} at result{path}", why) for name, path in self._opaque.items()]

    def _contents(self, result: object) -> Contents:
        own = set(map(id, self._mixed.modules.values()))
        return contents_of(result, lambda each: id(each) in own)

    def _outputs(self, result: object) -> Outputs:
        contents = self._contents(result)
        outputs: list[np.ndarray[Any, Any]] = []
        for path, leaf in (*contents.arrays, *contents.details):
            try:
                outputs += _copies_in_numpy(leaf)
            except (TypeError, ValueError, RuntimeError):
                contents.opaque.setdefault(type(leaf).__name__, path)
        self._opaque = contents.opaque | self._opaque
        return outputs

    def _first_without_margin(self, batch: int, keep: Keep) -> str | None:
        """The first module with a value near the limit. Keeping it changes the values of all later modules."""
        self._mixed.apply(keep)
        format, mixed, refusing = self.ranges.format, self._mixed, []

        def settles_it(large: LargeValue) -> bool:
            may_be_mask = large.magnitude.candidates
            return large.result_format is format and not may_be_mask and not self.is_kept(large.part, keep)

        ranges = Ranges(format, lambda op: mixed.innermost, counts_flushed=False, stops_at=settles_it)
        try:
            with contextlib.suppress(_NoMargin):
                self._run_with(ranges, batch)
        except Exception:
            refusing = mixed.running[::-1]
        narrow = (each for each in ranges.large if each.result_format is format and not each.magnitude.is_mask)
        large = (part for each in narrow for part in (each.largest_term, each.part))
        return next((part for part in (*large, *refusing) if part and not self.is_kept(part, keep)), None)

    def _run_with(self, ranges: Ranges, batch: int) -> Any:
        """The model's result. Its weights, its ops and its outputs go to the analysis."""
        session = Session(ranges)
        session.deliver = _stop_the_run
        frontend = TorchFrontend(session, TraceOptions())
        frontend.start()
        try:
            for _, name, tensor in self._mixed.constants():
                inspector = TensorInspector(RECOUNT, (), [tensor], {})
                session.emit(ModelTensor(name, "weight", frontend.value_of(tensor), Place(), inspector))
            result = self._mixed(self.batches[batch])
            for _, leaf in self._contents(result).arrays:
                if isinstance(leaf, Tensor):
                    value = frontend.value_of(leaf)
                    session.emit(ModelOutput(UseKind.READ, [value], "in the result", Place(), When("forward", 0)))
        finally:
            frontend.stop()
        return result

    def _refusal(self, error: Exception) -> Finding:
        name = self.ranges.format.name
        return Finding(
            self.origin_in(self._mixed.innermost),
            "cast_overflow" if "overflow" in str(error) else "unknown",
            f"It runs in float32, but after the conversion it raises {type(error).__name__}: {error}",
            "Keep this module in float32, or take its constants and new tensors' dtype from its operands.",
            Symptom("refusal", f"The model does not run in {name}"),
        )

    def _after_conversion(self, finding: Finding) -> Finding:
        """The weights were finite in float32, so a bad weight means that its cast overflowed."""
        if finding.cause != "bad_weight":
            return finding
        format = self.ranges.format
        explanation = CAUSES["cast_overflow"].explanation.format(limit=f"{format.max:,g}", format=format.name)
        fix = "Keep this weight's module in float32."
        return dataclasses.replace(finding, cause="cast_overflow", explanation=explanation, fix=fix)


def _stop_the_run() -> None:
    raise _NoMargin


def _without_own_mode(finding: Finding) -> Finding:
    """The mode that repeats random draws calls each op from Python, which adds a frame that tells nothing."""
    stack = tuple(frame for frame in finding.stack if phrases.short_path(frame.file) != "torch/_ops.py")
    return dataclasses.replace(finding, stack=stack)


def _copies_in_numpy(leaf: Any) -> Outputs:
    """Copies, since the model may write to its own arrays in the next run."""
    if not isinstance(leaf, Tensor):
        return [np.array(leaf)]
    if leaf.is_nested:
        return [array for part in leaf.unbind() for array in _copies_in_numpy(part)]
    leaf = leaf.dequantize() if leaf.is_quantized else leaf.to_dense()
    wide = torch.complex64 if leaf.is_complex() else torch.float32 if leaf.is_floating_point() else leaf.dtype
    return [leaf.to(wide, copy=True).numpy(force=True)]
