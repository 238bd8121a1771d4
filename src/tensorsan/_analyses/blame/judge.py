"""The symptoms: where a non-finite value does harm, and so becomes a finding."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Iterable, Sequence

from tensorsan._analyses.blame import absorption, causes, flags, wider
from tensorsan._analyses.blame.blame import Blame
from tensorsan._analyses.blame.handling import HandedToNumpy, Tests
from tensorsan._analyses.blame.ledger import Ledger
from tensorsan._analyses.blame.taints import Birth, ChainLink, Flag, Harm, Intent, Taint, most_suspect, origin_key
from tensorsan._trace.inspector import Array
from tensorsan._trace.ops import RECOUNT, VARIANCE, Role, rule_for
from tensorsan._trace.thresholds import (
    LEAST_LOSS_SCALE,
    LEAST_POWER_OF_TWO_LOSS_SCALE,
    SKIPS_OF_A_COLLAPSE,
    VARIANCE_OVERFLOW,
)
from tensorsan._trace.values import (
    DATA,
    NAN,
    NARROW,
    NEGINF,
    POSINF,
    UNCOUNTED,
    Event,
    Place,
    Value,
    When,
    derive_counts,
    kind_names,
)

_MOST_HELD = 100


class Judge:
    """Takes a run's events in their order, and collects the harms: one for each origin."""

    def __init__(self, ignore: Iterable[str] = ()) -> None:
        self.ledger = Ledger(ignore)
        self.harms: list[Harm] = []
        self.tests, self._handed = Tests(self._convict), HandedToNumpy(self._convict)
        self._blame = Blame(self.ledger, self._handed)
        self._origins: set[object] = set()
        self._absorbed: dict[object, Harm] = {}
        self._scaled: dict[object, Harm] = {}
        self._skipped: dict[object, Harm] = {}
        """Symptoms of scaled gradients: of this backward pass, and of earlier ones that led to no step."""
        self._overflowed: Taint | None = None
        self._skips: dict[object, int] = {}

    def event(self, event: Event) -> None:
        """Judge an op whose outputs have all been counted, or are copies."""
        rule = event.rule
        plain = True
        for value in event.inputs:
            if value.taints or value.flags:
                plain = False
        for value in event.outputs:
            if not value.counted:
                value.settle(derive_counts(value, event.inputs) if value.format else UNCOUNTED)
                value.source = None
            value.place = event.place
            if not value.finite:
                plain = False
                value.taints = self._blame.taints_of(event, value)
            if (rule.floors or rule.casts or rule.root) and value.format and value.format.name in NARROW:
                self._note_rounding(event, value)
            if (rule.symbol == "*" or rule is RECOUNT) and value.size == 1 and event.inputs:
                value.factor = _factor(event)
        if rule.takes_variance and may_overflow_variance(event.inputs[0]):
            self._check_variance(event)
        if plain:
            return
        if rule.role is Role.RECOUNT and event.inputs and event.inputs[0].size == event.outputs[0].size:
            event.outputs[0].used = event.inputs[0].used
            return
        for value in event.inputs:
            value.used = True
        if rule.role is not Role.RECOUNT:
            self._look_for_harm(event)

    def norm_divided(self, event: Event, reciprocals: Value) -> None:
        """A fused norm has multiplied its rows by these. A zero among them stands for a variance that overflowed."""
        if reciprocals.finite and (zeros := reciprocals.counts[3]):
            self._variance_overflowed(event, reciprocals, zeros)

    def _variance_overflowed(self, event: Event, result: Value, count: int) -> None:
        variance = Value(None, result.format, result.shape, result.size, DATA)
        variance.settle((0, count, 0, *UNCOUNTED[3:]))
        self.event(Event(event.op, VARIANCE, event.place, event.when, event.inputs[:1], [variance]))
        self.event(Event(event.op, rule_for("rsqrt"), event.place, event.when, [variance], [result]))

    def read(self, value: Value, how: str, place: Place, when: When, answer: bool | None = None) -> None:
        """A value leaves the framework. `answer` is what a single boolean says."""
        value.used = True
        if self.tests.open:
            self.tests.reached(place)
        if self._handed.open:
            self._handed.count_read()
        taint = self._accident_in(value, how, place)
        # To fill an array, NumPy asks each tensor of one element for its array, and then for its number.
        if taint and not (value.size == 1 and self._handed.holds(taint, place)):
            self._harm("read", f"{kind_names(taint.kinds)} {how}", place, when, taint)
        for flag in value.flags:
            if not flag.taint.reportable:
                continue
            if answer is not None and (flag.alarm is answer or (flag.alarm is None and flag.compared)):
                self._tested(flag, place, when)
            elif flag.alarm is None:
                self._decided(flag)
            elif answer is None:
                self._handled(flag.taint, "was counted or listed by the program")
        self.release_absorbed()

    def _accident_in(self, value: Value, how: str, place: Place) -> Taint | None:
        """The taint that may not leave the framework. Those that may, but are worth a look, get a warning."""
        for taint in value.taints:
            birth = taint.birth
            if taint.reportable and birth.missing:
                self._handled(taint, "is a statistic of values that are all missing")
            elif taint.reportable and birth.masklike and birth.log_of_zero and taint.kinds == NEGINF:
                self._handled(taint, "is a sum below the format's least number, as for a probability of 0")
            elif taint.reportable:
                return taint
        if any(_is_summed(each) and not (each.use and self.ledger.ignores(each.use.place)) for each in value.taints):
            self.ledger.warn(f"a sum over deliberate values gives {kind_names(value.kinds)} {how}", place)
        elif any(taint.looked_up and taint.birth.intent is Intent.SENTINEL for taint in value.taints):
            self.ledger.warn(f"an index picks a masked element, which gives {kind_names(value.kinds)} {how}", place)
        return None

    def export(
        self,
        value: Value,
        how: str,
        place: Place,
        when: When,
        *,
        may_return: bool = False,
        numbers: Array | None = None,
    ) -> None:
        """A tensor is saved or shared. With `may_return` it goes to NumPy, which can hand it back."""
        if value.taints and all(s.birth.cause == "unwritten_memory" and not s.computed for s in value.taints):
            self.ledger.warn(f"memory that was not yet written gives {kind_names(value.kinds)} {how}", place)
        elif not may_return or not value.taints or value.bad == value.size > 1:
            self.read(value, how, place, when)
        elif taint := self._accident_in(value, how, place):
            value.used = True
            harm = Harm("read", f"{kind_names(taint.kinds)} {how}", place, when, taint, time.time())
            if taint.birth.scaled or (taint.learned and taint.spread):
                self._harm(*harm[:5])
                return
            self._handled(taint, "was handed to NumPy")
            # Missing data that has stayed in its place is still only missing.
            if taint.birth.intent is not Intent.INPUT or taint.spread:
                self._handed.add(harm, value, numbers)

    def left_unused(self, value: Value, where: str, place: Place, when: When) -> None:
        """A tensor outlives the trace, and nothing has read it."""
        for taint in () if value.used else value.taints:
            birth = taint.birth
            unwritten = birth.cause == "unwritten_memory" and not taint.computed
            if taint.reportable and taint.kinds & NAN and not (birth.handled or birth.missing or unwritten):
                self._harm("unused", f"NaN {where}", place, when, taint)
                return

    def require_finite(self, value: Value, kind: str, where: str, place: Place, when: When) -> None:
        """A value must be finite here, deliberate or not."""
        if value.taints:
            self._harm(kind, f"{kind_names(value.kinds)} {where}", place, when, value.taints[0])

    def state(self, value: Value, kind: str, where: str, place: Place, when: When) -> None:
        """A value stays in the model: a weight, a buffer or a gradient. It may hold a mask."""
        for taint in value.taints:
            birth = taint.birth
            dormant = (
                birth.masklike
                or (birth.log_of_zero and taint.kinds == NEGINF and kind == "buffer")
                or (birth.cause == "unwritten_memory" and not taint.computed)
            )
            if (kind == "weight" and (taint.reportable or taint.kinds & NAN)) or (taint.reportable and not dormant):
                self._harm(kind, f"{kind_names(taint.kinds)} {where}", place, when, taint)
                return

    def refused(self, op: str, inputs: Sequence[Value], place: Place, when: When) -> None:
        """An op that takes no NaN is about to run, or has just raised an error."""
        for value in inputs:
            for flag in (flag for flag in value.flags if flag.taint.reportable):
                self._harm("test", f"{kind_names(flag.taint.kinds)} fails {op}", place, when, flag.taint)
        for taint in most_suspect(taint for value in inputs for taint in value.taints):
            if taint.kinds & NAN or (taint.reportable and taint.kinds & POSINF):
                self._harm("refusal", f"{kind_names(taint.kinds)} reaches {op}", place, when, taint)
                return

    def backward(self, root: Value, place: Place, when: When, *, scaled: bool, clock: int, trains: bool = True) -> None:
        """A backward pass starts from this value. `clock` counts steps, or passes where there are no steps."""
        # A loss scale written by hand is a large power of two; a term's weight is seldom one.
        is_power_of_two = math.frexp(root.factor)[0] == 0.5
        scaled |= root.factor >= (LEAST_POWER_OF_TWO_LOSS_SCALE if is_power_of_two else LEAST_LOSS_SCALE)
        self._handed.close()
        self.tests.began_backward()
        self.ledger.scaling = scaled
        self._skipped |= self._scaled
        self._scaled.clear()
        if root.finite:
            if root.size == 1 and not scaled:
                self.ledger.losses.add(clock, root.max_abs)
        elif scaled and (birth := root.taints[0].birth).cause == "overflow" and birth.rule.symbol == "*":
            birth.scaled |= not root.taints[0].passed
        if not trains:
            for taint in (taint for taint in root.taints[:1] if taint.reportable):
                self._handled(taint, "was differentiated")
        elif root.size == 1:
            self.require_finite(root, "loss", "in the loss", place, when)
        elif root.kinds & ~NEGINF:
            self.state(root, "loss", "in the output that backward starts from", place, when)
        self.release_absorbed()

    def stepped(self, largest_weight: float, when: When, optimizer: object = None, *, idle: bool = False) -> None:
        self.ledger.weights.add(when.step, largest_weight)
        self._convict_unchecked(self._scaled)
        self._skipped.clear()
        self._handed.close()
        self.tests.stepped(optimizer, idle=idle)
        self.release_absorbed()

    def scaler_stepped(self, optimizer: object, place: Place, when: When) -> None:
        """A loss scaler has taken this optimizer's step, or skipped it."""
        overflowed, self._overflowed = self._overflowed, None
        self._scaled.clear()
        skips = self._skips.pop(optimizer, 0) + 1
        if overflowed:
            self._skips[optimizer] = skips
            if skips == SKIPS_OF_A_COLLAPSE:
                what = f"{kind_names(overflowed.kinds)} in the gradients of {skips} steps in a row"
                self._harm("collapse", what, place, when, overflowed)

    def forget(self) -> None:
        """Start a new report."""
        for held in (self.harms, self._origins, self._absorbed, self._scaled, self._skipped):
            held.clear()
        self.tests.open.clear()
        self._handed.forget()
        self.ledger.forget()

    def release_absorbed(self, *, all: bool = False) -> None:
        """Report absorbed overflows. One that has also become NaN will soon show a plainer symptom."""
        for key, harm in list(self._absorbed.items()) if self._absorbed else ():
            if all or not harm.taint.birth.became_nan or harm.taint.birth.reported:
                del self._absorbed[key]
                self._convict(harm)

    def close(self, steps: int, *, failed: bool = False, has_optimizer: bool = False) -> None:
        """The program has ended, with an error if it has `failed`."""
        self._handed.close()
        self.tests.close(failed=failed, has_optimizer=has_optimizer)
        if not steps:
            self._convict_unchecked(self._skipped | self._scaled)
        if steps in self._skips.values() and not self._origins:
            self.ledger.warn(f"the loss scaler skipped every one of the {steps} steps, so nothing was learned")

    def _convict_unchecked(self, held: dict[object, Harm]) -> None:
        """The step was taken, or none ever was: unless a scaler had looked, the factor was no loss scale."""
        for harm in held.values():
            if not harm.taint.birth.seen_by_scaler:
                self._convict(harm)
        held.clear()

    def _look_for_harm(self, event: Event) -> None:
        rule, place, when = event.rule, event.place, event.when
        sources = [taint for value in event.inputs for taint in value.taints]
        for flag in flags.pass_on(event):
            self._decided(flag)
        if rule.role is Role.CHOOSE:
            self._choice(event, sources)
        elif rule.drops_nan is not None and not when.derivative and not event.outputs[0].counts[0]:
            for taint in event.inputs[rule.drops_nan].taints:
                if taint.reportable and taint.kinds & NAN:
                    self._harm("choice", f"NaN turned into a finite number by {event.op}", place, when, taint)
        elif rule.unscales:
            self._unscaled(event, sources)
        elif rule.keeps_state:
            for taint in (taint for value in event.outputs for taint in value.taints):
                if taint.reportable and not taint.passed and not event.outputs[0].taints:
                    self._hold(self._absorbed, "absorbed", "Inf in the optimizer's state", place, when, taint)
        if (absorbed := absorption.harmful(event)) is not None:
            absorbed = absorbed.onward(absorbed.kinds)
            absorbed.turn(_dropping(event)._replace(role="absorbed", what="makes a wrong finite number of it"))
            self._hold(self._absorbed, "absorbed", f"An overflow is absorbed by {event.op}", place, when, absorbed)
        elif rule.role is Role.MOVE and not when.derivative:
            self._check_scrubbing(event)
        elif (levelled := absorption.undecided(event)) is not None:
            doubt = "its true value is not known" if event.inspector else "--sync tells whether the result is right"
            self.ledger.handle(levelled.birth, f"is levelled off by {event.op}; {doubt}")
        if event.outputs and all(value.finite for value in event.outputs) and event.outputs[0].format:
            for taint in sources:
                if taint.birth.dropped is None and taint.birth.act.when.phase == when.phase:
                    taint.birth.dropped = _dropping(event)

    def _decided(self, flag: Flag) -> None:
        """A NaN has decided a comparison or a ranking, and the result is used.

        A comparison is also how a program turns a few NaNs away. It is harm if nothing but NaN was compared, or a
        model's output.
        """
        taint, act = flag.taint, flag.act
        born = taint.birth.act.sample
        # One bad element of a table may be broadcast over a whole tensor, and be only that element still.
        one_of_many = not taint.spread and sum(born.counts[:3]) < math.prod(born.shape)
        wiped_out = act.sample.counts[0] == math.prod(act.sample.shape) > 1 and not one_of_many
        if flag.compared and not wiped_out and not (taint.learned and taint.spread):
            self._handled(taint, f"was turned away by a comparison ({act.op})")
        else:
            self._harm("choice", f"{kind_names(taint.kinds)} decides {act.op}", act.place, act.when, taint)

    def _tested(self, flag: Flag, place: Place, when: When) -> None:
        """The program has read one boolean that a bad value decided, and will branch on it."""
        taint, birth = flag.taint, flag.taint.birth
        what = f"{kind_names(taint.kinds)} caught by the program's own test"
        birth.seen_by_scaler |= flag.alarm is not None
        if birth.scaled:
            self._harm("test", what, place, when, taint)
            return
        self._handled(taint, "was caught by the program's own test")
        in_training = taint.differentiated or taint.in_gradients
        harm = Harm("test", what, place, when, taint, time.time())
        self.tests.add(harm, guards_step=in_training and not birth.missing, compares=flag.alarm is None)

    def _handled(self, taint: Taint, how: str) -> None:
        if not taint.birth.scaled:
            self.ledger.handle(taint.birth, how)

    def _check_scrubbing(self, event: Event) -> None:
        """Replacing some bad values is how a program deals with them. Replacing all leaves nothing of the tensor."""
        tested = any(flag.alarm is not None for value in event.inputs for flag in value.flags)
        if not (event.rule.scrubs or tested) or not event.outputs or not event.outputs[0].finite:
            return
        for value in event.inputs:
            for taint in value.taints[:1] if value.bad == value.size == event.outputs[0].size else ():
                birth = taint.birth
                matters = value.size > 1 or taint.last.when.phase in ("backward", "optimizer")
                if not taint.reportable or birth.masklike or birth.missing or birth.log_of_zero:
                    continue
                if not matters:
                    self._handled(taint, f"was replaced by {event.op}")
                else:
                    what = f"{kind_names(value.kinds)} throughout a tensor that {event.op} then wipes out"
                    self._harm("scrubbed", what, event.place, event.when, taint)

    def _choice(self, event: Event, sources: list[Taint]) -> None:
        rule = event.rule
        for taint in sources:
            loses = {"argmax": NEGINF, "argmin": POSINF}.get(rule.name, 0)
            if event.inputs[0].bad == event.inputs[0].size:
                loses = 0
            orders = rule.name in ("bucketize", "searchsorted")
            if taint.kinds & NAN or (taint.reportable and taint.kinds & ~loses and not orders):
                how = "cast to an integer" if rule.casts else f"decides {event.op}"
                kind = "cast" if rule.casts else "choice"
                self._harm(kind, f"{kind_names(taint.kinds & ~loses)} {how}", event.place, event.when, taint)
                return

    def _unscaled(self, event: Event, sources: list[Taint]) -> None:
        for taint in sources:
            if taint.birth.scaled:
                taint.birth.seen_by_scaler = True
                self._overflowed = taint
            elif taint.reportable:
                what = f"{kind_names(taint.kinds)} in a gradient that no loss scale can mend"
                self._harm("gradient", what, event.place, event.when, taint)

    def _note_rounding(self, event: Event, output: Value) -> None:
        assert output.format is not None
        causes.note_epsilon(event, output)
        if event.rule.casts and output.finite and event.inputs and output.counts[5] > 0:
            source = event.inputs[0]
            if (source.format and source.max_abs > output.format.max * (1 + output.format.eps)) or source.bad:
                self.ledger.warn(f"a cast to {output.format.name} saturates at {output.format.max:g}", event.place)

    def _check_variance(self, event: Event) -> None:
        operand, output = event.inputs[0], event.outputs[0]
        assert operand.format is not None
        wrong = wider.differs(event, 0, operand.format) if output.finite else False
        if wrong:
            self._variance_overflowed(event, output, 1)
        elif wrong is None and operand.exact and operand.max_abs > VARIANCE_OVERFLOW:
            self.ledger.warn(f"the operand of {event.op} is so large that its variance overflows", event.place)

    def _hold(self, held: dict[object, Harm], kind: str, what: str, place: Place, when: When, taint: Taint) -> None:
        if len(held) < _MOST_HELD and not (taint.birth.scaled and held is self._absorbed):
            held.setdefault(origin_key(taint.birth), Harm(kind, what, place, when, taint, time.time()))

    def _harm(self, kind: str, what: str, place: Place, when: When, taint: Taint) -> None:
        if self.ledger.suppresses(taint.birth):
            return
        if taint.birth.scaled and kind not in ("weight", "collapse"):
            self._hold(self._scaled, kind, what, place, when, taint)
            return
        if taint.birth.intent >= Intent.SENTINEL:
            misuse = self._misuse(kind, place, when, taint)
            if misuse is None:
                return
            taint = misuse
        harm = Harm(kind, what, place, when, taint, time.time())
        # Findings go in the order of their symptoms, and an absorbed overflow came first.
        self._absorbed.pop(origin_key(taint.birth), None)
        self.release_absorbed()
        self._convict(harm)

    def _misuse(self, kind: str, place: Place, when: When, taint: Taint) -> Taint | None:
        """Blame a deliberate value on the op that summed over it, or the line that chose by it, or else its writer."""
        wrote = taint.birth
        if wrote.intent is Intent.IGNORED and kind not in ("loss", "weight"):
            return None
        act = taint.use or (
            wrote.act if kind in ("loss", "weight") else ChainLink(f"a {kind}", place, when, wrote.act.sample)
        )
        if self.ledger.ignores(act.place):
            return None
        wrote.reported = True
        related = wrote.act._replace(role="wrote", what=f"wrote the {kind_names(wrote.kinds)}")
        birth = Birth(act._replace(role="born"), wrote.rule, "misused_sentinel", Intent.ACCIDENT, taint.kinds)
        birth.related = () if act is wrote.act else (related,)
        return dataclasses.replace(taint, birth=birth, passed=0)

    def _convict(self, harm: Harm) -> None:
        birth = harm.taint.birth
        self.ledger.blame(birth)
        if (key := origin_key(birth)) not in self._origins:
            self._origins.add(key)
            self.harms.append(harm)


def may_overflow_variance(operand: Value) -> bool:
    """A kernel that merges partial variances may multiply a square by two counts."""
    narrow = operand.format is not None and operand.format.max < 1e300
    return narrow and operand.finite and operand.max_abs * operand.size > VARIANCE_OVERFLOW


def _is_summed(taint: Taint) -> bool:
    intent = taint.birth.intent
    summed = taint.use is not None if intent is Intent.SENTINEL else taint.spread and intent is Intent.POLE
    return summed and not taint.birth.reported


def _factor(event: Event) -> float:
    if event.rule is RECOUNT:
        return event.inputs[0].factor
    return max([1.0, *event.scalars, *(v.max_abs for v in event.inputs if v.basis != DATA and v.format)])


def _dropping(event: Event) -> ChainLink:
    selects = event.rule.role is Role.MOVE or event.rule.name in ("nansum", "nanmedian")
    role, what = ("discarded", "leaves it out of the forward result") if selects else ("absorbed", "absorbs it")
    return ChainLink(event.op, event.place, event.when, event.outputs[0].sample(), what, role)
