"""Explains a spike: one bad batch, with its samples and layer, or weights that have gone astray."""

from __future__ import annotations

import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch.nn import Module

from tensorsan._analyses import spike_findings
from tensorsan._analyses.peaks import Peaks
from tensorsan._analyses.spike_findings import Diagnosis, blame_data
from tensorsan._analyses.spikes import Spike
from tensorsan._frontends.torch.external_inputs import own_rank
from tensorsan._guard.torch.excess import Pass, Runner, Size, batch_size, size_of, sizes
from tensorsan._guard.torch.model_calls import ModelCall
from tensorsan._report import Finding
from tensorsan._trace.places import Place, line_of
from tensorsan._trace.thresholds import LEAST_EXCESS, PULL_OF_A_TARGET, PULL_OF_AN_OUTPUT
from tensorsan._views.pytrees import Leaves

_MOST_ROWS_NAMED = 8


class Evidence(NamedTuple):
    step: int
    place: Place
    """The line of the update."""
    batch: Leaves
    """The step function's arguments, or the model's inputs in a plain loop."""
    calls: Sequence[ModelCall]
    earlier_calls: Sequence[ModelCall]
    """Those of the last healthy step."""
    models: Mapping[str, Module]
    """By the prefix of their parameters' names."""
    peaks: Peaks
    is_alone: bool
    """False if there are other ranks."""
    loss_scale: float = 1.0
    """What the calls' output gradients carry."""


class Explanation(NamedTuple):
    finding: Finding
    blames_batch: bool
    """Whether skipping the step would help."""


class _Excess(NamedTuple):
    """Something that is far larger for this batch than for the last healthy one."""

    name: str
    size: Size
    usual: float

    @property
    def times(self) -> float:
        return self.size.peak / self.usual

    def rows(self) -> list[int]:
        """Those that are nearer to the worst than to the usual, on a log scale."""
        cut = self.usual * math.sqrt(self.times)
        return [row for row, peak in enumerate(self.size.rows) if peak > cut]


class _Site(NamedTuple):
    """Where the excess begins."""

    sentence: str
    call: ModelCall | None = None
    rows: Sequence[int] = ()
    layer: str | None = None
    argument: str | None = None


def explain(spike: Spike, evidence: Evidence) -> Explanation:
    """Call it before the update. It runs only forward passes; the caller makes them eager, and restores the buffers."""
    try:
        finding = _Study(spike, evidence).finding()
    except Exception as error:  # a batch may hold anything, and a spike must never end the run
        finding = spike_findings.finding_from_history(spike, evidence.place, evidence.peaks)
        finding = dataclasses.replace(finding, uncertain=f"studying the batch raised {type(error).__name__}: {error}")
    finding = dataclasses.replace(finding, origin=dataclasses.replace(finding.origin, rank=own_rank()))
    growth = evidence.peaks.bad_batch() if finding.cause == "divergence" else None
    if growth and growth.curve[1][0] < spike.step:
        return Explanation(spike_findings.after_bad_batch(finding, growth), False)
    return Explanation(finding, finding.cause == "bad_batch")


class _Study:
    def __init__(self, spike: Spike, evidence: Evidence) -> None:
        self._spike, self._evidence = spike, evidence
        self._runner = Runner(evidence.models, is_alone=evidence.is_alone)
        # A squared loss grows with the square of what is wrong, and a norm between takes some more away.
        self._least = min(max(LEAST_EXCESS[0], spike.times**0.25), LEAST_EXCESS[1])
        self._earlier = {_key(call): call for call in evidence.earlier_calls}

    def finding(self) -> Finding:
        call = self._worst_call()
        site = (self._in_forward(call) or self._at_loss(call)) if call else None
        diagnosis, proven = self._diagnosis(call, site)
        if diagnosis.cause == "divergence":
            site = self._in_weights()
        site = site or self._in_backward(call)
        diagnosis = diagnosis._replace(why=f"{diagnosis.why} {site.sentence}".strip())
        finding = spike_findings.finding_of(self._spike, self._evidence.place, diagnosis)
        origin = dataclasses.replace(finding.origin, module=site.layer, tensor=site.argument)
        stack = finding.stack
        if site.call and (line := site.call.place.line):
            origin, stack = dataclasses.replace(origin, file=line.file, line=line.line), (line,)
        failure = None if proven else self._runner.failure
        return dataclasses.replace(
            finding,
            origin=origin,
            stack=stack,
            evidence=self._samples(site),
            uncertain=failure
            and f"the cause is judged from the history, since the model could not run again: {failure}",
        )

    def _diagnosis(self, call: ModelCall | None, site: _Site | None) -> tuple[Diagnosis, bool]:
        """Also whether an experiment or the batch itself shows it."""
        spike = self._spike
        if call and (tried := self._earlier_batch_today(call)):
            return tried, True
        history = spike_findings.diagnosis_from_history(spike, self._evidence.peaks)
        if site and site.argument:
            return blame_data(spike, "The batch is at fault."), True
        if call and (tried := self._output_or_target(call)):
            return tried, True
        return history if history.cause == "divergence" else (call and self._of_another_size(call)) or history, False

    def _earlier_batch_today(self, call: ModelCall) -> Diagnosis | None:
        """The experiment: if the weights are to blame, the last healthy batch now fails too."""
        spike, (now, before) = self._spike, self._passes(call)
        if spike.figure != "loss" or not (now and before) or now.loss is None or before.loss is None:
            return None
        # The model's own number may be a small part of the loss, or no loss at all.
        if not now.loss > spike.value / LEAST_EXCESS[0]:
            return None
        tried = f"On the same weights, the last healthy batch has a loss of {before.loss:.3g}"
        if before.loss < now.loss / math.sqrt(spike.times):
            # The last update has fitted that very batch, which may hide what it did to all others.
            if spike_findings.wild_update(spike, self._evidence.peaks) and not self._arguments(call):
                return None
            return self._of_another_size(call) or blame_data(spike, f"{tried}, so this batch is at fault.")
        return Diagnosis("divergence", f"{tried}, so the weights are at fault and not this batch.")

    def _output_or_target(self, call: ModelCall) -> Diagnosis | None:
        """The experiment for a loss that is computed outside the model, and that grows faster than the error."""
        spike, (now, before) = self._spike, self._passes(call)
        if spike.figure != "loss" or not (now and before and self._output_gradient(call)) or now.loss is not None:
            return None
        # With several models, the loss may be high for another one's output.
        if any(_key(each) != _key(call) for each in self._evidence.calls):
            return None
        pull = now.pull / self._evidence.loss_scale / spike.value
        if abs(pull) < PULL_OF_A_TARGET:
            why = "A smaller output would hardly lower the loss, so this batch is at fault and not the weights."
            return self._of_another_size(call) or blame_data(spike, why)
        if pull > PULL_OF_AN_OUTPUT and now.output.peak < before.output.peak * self._least:
            why = "The model's output is too large, and on these weights it is so for the last healthy batch too."
            return Diagnosis("divergence", why)
        return None

    def _of_another_size(self, call: ModelCall) -> Diagnosis | None:
        """A sum grows with its batch, and the mean of an epoch's last few samples is as rough as they are."""
        earlier = self._earlier.get(_key(call))
        now, before = batch_size(call), batch_size(earlier) if earlier else 0
        if now and before and self._spike.value <= self._spike.limit * max(now / before, before / now):
            return Diagnosis("changed_data", f"The batch's size, {now:,} after {before:,}, is enough to explain that.")
        return None

    def _worst_call(self) -> ModelCall | None:
        """Of the first model with a good part of the excess, since a later one may only have been handed it."""
        calls = self._evidence.calls
        if len(calls) < 2:
            return calls[0] if calls else None
        for measure in (self._arguments, self._output_gradient, self._own_loss, self._activations):
            times = {call: excess.times for call in calls if (excess := measure(call))}
            if times:
                first = next(call for call, each in times.items() if each >= math.sqrt(max(times.values())))
                return max((call for call in times if _key(call) == _key(first)), key=times.__getitem__)
        return None

    def _in_forward(self, call: ModelCall) -> _Site | None:
        argument, layer = self._arguments(call), self._activations(call)
        if argument:
            reach = f"It reaches the model's layers at {layer.name}." if layer else ""
            sentence = f"The excess begins in the model's argument {_sized(argument)}. {reach}".strip()
            rows = argument.rows() or (layer.rows() if layer else ())
            return _Site(sentence, call, rows, layer.name if layer else None, argument.name)
        if layer:
            return _Site(f"The excess begins in the output of {_sized(layer)}.", call, layer.rows(), layer.name)
        return None

    def _at_loss(self, call: ModelCall) -> _Site | None:
        if own := self._own_loss(call):
            losses = self._runner.losses_of_rows(call, own.usual * LEAST_EXCESS[0])
            excess: _Excess | None = own._replace(size=Size(max(losses, default=own.size.peak), losses))
        else:
            excess = self._output_gradient(call)
        if excess is None:
            return None
        if not all(self._passes(call)):
            return _Site("The excess is already in the gradient of the model's output.", call, excess.rows())
        sentence = "The model's activations are as usual, so the excess enters at the loss, as with a corrupt label."
        if label := self._label(call, excess.rows()):
            sentence += f" The step's argument {label.name} reaches {label.size.peak:.3g}."
        return _Site(sentence, call, excess.rows(), argument=label.name if label else None)

    def _in_backward(self, call: ModelCall | None) -> _Site:
        """Backward runs from the last layer to the first, so the excess begins at the last one that has it."""
        times = self._evidence.peaks.excess_of_gradients(self._spike.step)
        top = max(times.values(), default=0.0)
        names = [name for name, each in times.items() if top and each >= top / math.sqrt(self._spike.times)]
        if not names or (len(names) == len(times) > 1):
            return _Site("All gradients have the excess." if names else "", call)
        now = self._runner.measure(call) if call else None
        order = {layer: place for place, layer in enumerate(now.layers if now else ())}
        last = max(reversed(names), key=lambda name: order.get(_owner(name) or "", -1))
        return _Site(f"The last layer whose gradient has the excess is that of {last}.", call, layer=_owner(last))

    def _in_weights(self) -> _Site:
        times = self._evidence.peaks.excess_of_gradients(self._spike.step)
        if not times:
            return _Site("")
        name = max(times, key=times.__getitem__)
        return _Site(f"The gradient of {name} has grown most.", layer=_owner(name))

    def _passes(self, call: ModelCall) -> tuple[Pass | None, Pass | None]:
        """This call and its counterpart in the last healthy step, both on today's weights."""
        earlier = self._earlier.get(_key(call))
        return (self._runner.measure(call), self._runner.measure(earlier)) if earlier else (None, None)

    def _arguments(self, call: ModelCall) -> _Excess | None:
        earlier = [each.inputs for each in self._like(call) if not each.why_unreplayable()]
        # An activation that another model has computed is no part of the batch.
        data = [(path, leaf) for path, leaf in call.inputs if not getattr(leaf, "requires_grad", False)]
        return self._most(sizes(data, batch_size(call)), earlier)

    def _output_gradient(self, call: ModelCall) -> _Excess | None:
        earlier = [list(each.output_gradients.items()) for each in self._like(call)]
        return self._most(sizes(list(call.output_gradients.items()), batch_size(call)), earlier)

    def _activations(self, call: ModelCall) -> _Excess | None:
        now, before = self._passes(call)
        if not (now and before):
            return None
        pairs = ((name, size, before.layers.get(name)) for name, size in now.layers.items())
        found = [_Excess(name, size, usual.peak) for name, size, usual in pairs if usual and usual.peak]
        return next((each for each in found if each.times >= self._least), None)

    def _own_loss(self, call: ModelCall) -> _Excess | None:
        now, before = self._passes(call)
        if not (now and before and now.loss and before.loss and math.isfinite(now.loss + before.loss)):
            return None
        excess = _Excess("the loss", Size(abs(now.loss), ()), abs(before.loss))
        return excess if excess.times >= self._least else None

    def _label(self, call: ModelCall, rows: Sequence[int]) -> _Excess | None:
        """An argument that the model is not given has no earlier value. It is compared with the model's output."""
        now, count = self._runner.measure(call), batch_size(call)
        if not (now and now.output.peak and rows):
            return None
        shapes = {_sample_shape(each) for each in call.output_gradients.values()}
        found = []
        for path, leaf in self._evidence.batch:
            size = size_of(leaf, count)
            if size and size.peak >= LEAST_EXCESS[1] * now.output.peak:
                # Raw pixels are large too, but in every row, and they have another shape than the output.
                stands_out = size.rows and size.peak >= LEAST_EXCESS[1] * statistics.median(size.rows)
                if _sample_shape(leaf) in shapes or (stands_out and size.rows.index(size.peak) in rows):
                    found.append(_Excess(path, size, now.output.peak))
        return max(found, key=lambda each: each.times, default=None)

    def _most(self, now: Mapping[str, Size], earlier: Sequence[Leaves]) -> _Excess | None:
        """Without an earlier step, a tensor's rows are compared with each other."""
        before = [sizes(each, 0) for each in earlier]
        found = []
        for name, size in now.items():
            known = [each[name].peak for each in before if name in each]
            if usual := max(known) if known else LEAST_EXCESS[0] * statistics.median(size.rows or (0.0,)):
                found.append(_Excess(name, size, usual))
        return max((each for each in found if each.times >= self._least), key=lambda each: each.times, default=None)

    def _like(self, call: ModelCall) -> list[ModelCall]:
        return [each for each in self._evidence.earlier_calls if _key(each) == _key(call)]

    def _samples(self, site: _Site) -> str | None:
        """Such as "rows 3 and 17 of 64, in micro-batch 2 of 4". Both are counted from 0."""
        if site.call is None:
            return None
        rows, count, parts = site.rows, batch_size(site.call), []
        if len(rows) == count > 1:
            parts.append(f"all {count:,} rows")
        elif rows:
            more = f" and {len(rows) - _MOST_ROWS_NAMED:,} more" if len(rows) > _MOST_ROWS_NAMED else ""
            parts.append(
                f"row{'s' * (len(rows) > 1)} {', '.join(map(str, rows[:_MOST_ROWS_NAMED]))}{more} of {count:,}"
            )
        if site.call.peers.count > 1:
            parts.append(f"micro-batch {site.call.number} of {site.call.peers.count}")
        return ", in ".join(parts) or None


def _key(call: ModelCall) -> tuple[int, tuple[str | None, int | None]]:
    """The calls of one module on one line are a step's micro-batches."""
    return id(call.module), line_of(call.place)


def _owner(weight: str) -> str | None:
    return weight.rpartition(".")[0] or None


def _sized(excess: _Excess) -> str:
    return f"{excess.name}, which reaches {excess.size.peak:.3g} where {excess.usual:.3g} is usual"


def _sample_shape(array: object) -> tuple[int, ...]:
    return tuple(length for length in getattr(array, "shape", ())[1:] if length != 1)
