"""The symptoms: where a non-finite value does harm, and so becomes a finding."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Iterable, Sequence

from tensorsan._origin import absorption, causes, flags, wider
from tensorsan._origin.blame import Blame
from tensorsan._origin.handling import HandedToNumpy, Tests
from tensorsan._origin.ledger import Ledger
from tensorsan._origin.ops import RECOUNT, VARIANCE, Role, rule_for
from tensorsan._origin.strands import Act, Birth, Flag, Harm, Intent, Strand, most_suspect, origin_key
from tensorsan._origin.tape import (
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
from tensorsan._origin.thresholds import (
    LEAST_LOSS_SCALE,
    LEAST_POWER_OF_TWO_LOSS_SCALE,
    SKIPS_OF_A_COLLAPSE,
    VARIANCE_OVERFLOW,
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
        self._overflowed: Strand | None = None
        self._skips: dict[object, int] = {}

    def event(self, event: Event) -> None:
        """Judge an op whose outputs have all been counted, or are copies."""
        rule = event.rule
        plain = True
        for value in event.inputs:
            if value.strands or value.flags:
                plain = False
        for value in event.outputs:
            if not value.counted:
                value.settle(derive_counts(value, event.inputs) if value.format else UNCOUNTED)
                value.source = None
            value.place = event.place
            if not value.finite:
                plain = False
                value.strands = self._blame.strands_of(event, value)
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
        strand = self._accident_in(value, how, place)
        # To fill an array, NumPy asks each tensor of one element for its array, and then for its number.
        if strand and not (value.size == 1 and self._handed.holds(strand, place)):
            self._harm("read", f"{kind_names(strand.kinds)} {how}", place, when, strand)
        for flag in value.flags:
            if not flag.strand.armed:
                continue
            if answer is not None and (flag.alarm is answer or (flag.alarm is None and flag.compared)):
                self._tested(flag, place, when)
            elif flag.alarm is None:
                self._decided(flag)
            elif answer is None:
                self._handled(flag.strand, "was counted or listed by the program")
        self.release_absorbed()

    def _accident_in(self, value: Value, how: str, place: Place) -> Strand | None:
        """The strand that may not leave the framework. Those that may, but are worth a look, get a warning."""
        for strand in value.strands:
            birth = strand.birth
            if strand.armed and birth.missing:
                self._handled(
                    strand,
                    f"is a statistic of values that are all missing, and is {how.removeprefix('in a tensor that is ')}",
                )
            elif strand.armed and birth.masklike and birth.log_of_zero and strand.kinds == NEGINF:
                self._handled(strand, "is a sum below the format's least number, as for a probability of 0")
            elif strand.armed:
                return strand
        if any(_is_summed(each) and not (each.use and self.ledger.ignores(each.use.place)) for each in value.strands):
            self.ledger.warn(f"a sum over deliberate values gives {kind_names(value.kinds)} {how}", place)
        elif any(strand.looked_up and strand.birth.intent is Intent.SENTINEL for strand in value.strands):
            self.ledger.warn(f"an index picks a masked element, which gives {kind_names(value.kinds)} {how}", place)
        return None

    def export(self, value: Value, how: str, place: Place, when: When, *, may_return: bool = False) -> None:
        """A tensor is saved or shared. With `may_return` it goes to NumPy, which can hand it back."""
        if value.strands and all(s.birth.cause == "unwritten_memory" and not s.computed for s in value.strands):
            self.ledger.warn(f"memory that was not yet written gives {kind_names(value.kinds)} {how}", place)
        elif not may_return or not value.strands or value.bad == value.size > 1:
            self.read(value, how, place, when)
        elif strand := self._accident_in(value, how, place):
            value.used = True
            harm = Harm("read", f"{kind_names(strand.kinds)} {how}", place, when, strand, time.time())
            if strand.birth.scaled or (strand.learned and strand.spread):
                self._harm(*harm[:5])
                return
            self._handled(strand, "was handed to NumPy")
            # Missing data that has stayed in its place is still only missing.
            if strand.birth.intent is not Intent.INPUT or strand.spread:
                self._handed.add(harm)

    def left_unused(self, value: Value, where: str, place: Place, when: When) -> None:
        """A tensor outlives the trace, and nothing has read it."""
        for strand in () if value.used else value.strands:
            birth = strand.birth
            unwritten = birth.cause == "unwritten_memory" and not strand.computed
            if strand.armed and strand.kinds & NAN and not (birth.handled or birth.missing or unwritten):
                self._harm("unused", f"NaN {where}", place, when, strand)
                return

    def insist(self, value: Value, kind: str, where: str, place: Place, when: When) -> None:
        """A value must be finite here, deliberate or not."""
        if value.strands:
            self._harm(kind, f"{kind_names(value.kinds)} {where}", place, when, value.strands[0])

    def state(self, value: Value, kind: str, where: str, place: Place, when: When) -> None:
        """A value stays in the model: a weight, a buffer or a gradient. It may hold a mask."""
        for strand in value.strands:
            birth = strand.birth
            dormant = (
                birth.masklike
                or (birth.log_of_zero and strand.kinds == NEGINF and kind == "buffer")
                or (birth.cause == "unwritten_memory" and not strand.computed)
            )
            if (kind == "weight" and (strand.armed or strand.kinds & NAN)) or (strand.armed and not dormant):
                self._harm(kind, f"{kind_names(strand.kinds)} {where}", place, when, strand)
                return

    def refused(self, op: str, inputs: Sequence[Value], place: Place, when: When) -> None:
        """An op that takes no NaN is about to run, or has just raised an error."""
        for value in inputs:
            for flag in (flag for flag in value.flags if flag.strand.armed):
                self._harm("test", f"{kind_names(flag.strand.kinds)} fails {op}", place, when, flag.strand)
        for strand in most_suspect(strand for value in inputs for strand in value.strands):
            if strand.kinds & NAN or (strand.armed and strand.kinds & POSINF):
                self._harm("refusal", f"{kind_names(strand.kinds)} reaches {op}", place, when, strand)
                return

    def backward(self, root: Value, place: Place, when: When, *, scaled: bool, clock: int, trains: bool = True) -> None:
        """A backward pass starts from this value. `clock` counts steps, or passes where there are no steps."""
        # A loss scale written by hand is a large power of two; a term's weight is seldom one.
        is_power_of_two = math.frexp(root.factor)[0] == 0.5
        scaled |= root.factor >= (LEAST_POWER_OF_TWO_LOSS_SCALE if is_power_of_two else LEAST_LOSS_SCALE)
        self._handed.close()
        self.ledger.scaling = scaled
        self._skipped |= self._scaled
        self._scaled.clear()
        if root.finite:
            if root.size == 1 and not scaled:
                self.ledger.losses.add(clock, root.max_abs)
        elif scaled and (birth := root.strands[0].birth).cause == "overflow" and birth.rule.symbol == "*":
            birth.scaled |= not root.strands[0].passed
        if not trains:
            for strand in (strand for strand in root.strands[:1] if strand.armed):
                self._handled(strand, "was differentiated")
        elif root.size == 1:
            self.insist(root, "loss", "in the loss", place, when)
        elif root.kinds & ~NEGINF:
            self.state(root, "loss", "in the output that backward starts from", place, when)
        self.release_absorbed()

    def stepped(self, largest_weight: float, when: When) -> None:
        self.ledger.weights.add(when.step, largest_weight)
        self._convict_unchecked(self._scaled)
        self._skipped.clear()
        self._handed.close()
        self.tests.stepped()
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
        self._handed.take_back()
        self.ledger.forget()

    def release_absorbed(self, *, all: bool = False) -> None:
        """Report absorbed overflows. One that has also become NaN will soon show a plainer symptom."""
        for key, harm in list(self._absorbed.items()) if self._absorbed else ():
            if all or not harm.strand.birth.became_nan or harm.strand.birth.reported:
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
            if not harm.strand.birth.seen_by_scaler:
                self._convict(harm)
        held.clear()

    def _look_for_harm(self, event: Event) -> None:
        rule, place, when = event.rule, event.place, event.when
        sources = [strand for value in event.inputs for strand in value.strands]
        for flag in flags.pass_on(event):
            self._decided(flag)
        if rule.role is Role.CHOOSE:
            self._choice(event, sources)
        elif rule.swallows is not None and not when.derivative and not event.outputs[0].counts[0]:
            for strand in event.inputs[rule.swallows].strands:
                if strand.armed and strand.kinds & NAN:
                    self._harm("choice", f"NaN turned into a finite number by {event.op}", place, when, strand)
        elif rule.unscales:
            self._unscaled(event, sources)
        elif rule.keeps_state:
            for strand in (strand for value in event.outputs for strand in value.strands):
                if strand.armed and not strand.passed and not event.outputs[0].strands:
                    self._hold(self._absorbed, "absorbed", "Inf in the optimizer's state", place, when, strand)
        if (absorbed := absorption.harmful(event)) is not None:
            absorbed = absorbed.onward(absorbed.kinds)
            absorbed.turn(_dropping(event)._replace(role="absorbed", what="makes a wrong finite number of it"))
            self._hold(self._absorbed, "absorbed", f"An overflow is absorbed by {event.op}", place, when, absorbed)
        elif rule.role is Role.MOVE and not when.derivative:
            self._check_scrubbing(event)
        elif (levelled := absorption.undecided(event)) is not None:
            self.ledger.handle(
                levelled.birth, f"is levelled off by {event.op}; --sync tells whether the result is right"
            )
        if event.outputs and all(value.finite for value in event.outputs) and event.outputs[0].format:
            for strand in sources:
                if strand.birth.dropped is None and strand.birth.act.when.phase == when.phase:
                    strand.birth.dropped = _dropping(event)

    def _decided(self, flag: Flag) -> None:
        """A NaN has decided a comparison or a ranking, and the result is used.

        A comparison is also how a program turns a few NaNs away. It is harm if nothing but NaN was compared, or a
        model's output.
        """
        strand, act = flag.strand, flag.act
        born = strand.birth.act.sample
        # One bad element of a table may be broadcast over a whole tensor, and be only that element still.
        one_of_many = not strand.spread and sum(born.counts[:3]) < math.prod(born.shape)
        wiped_out = act.sample.counts[0] == math.prod(act.sample.shape) > 1 and not one_of_many
        if flag.compared and not wiped_out and not (strand.learned and strand.spread):
            self._handled(strand, f"was turned away by a comparison ({act.op})")
        else:
            self._harm("choice", f"{kind_names(strand.kinds)} decides {act.op}", act.place, act.when, strand)

    def _tested(self, flag: Flag, place: Place, when: When) -> None:
        """The program has read one boolean that a bad value decided, and will branch on it."""
        strand, birth = flag.strand, flag.strand.birth
        what = f"{kind_names(strand.kinds)} caught by the program's own test"
        birth.seen_by_scaler |= flag.alarm is not None
        if birth.scaled:
            self._harm("test", what, place, when, strand)
            return
        self._handled(strand, "was caught by the program's own test")
        in_training = strand.differentiated or strand.last.when.phase in ("backward", "optimizer")
        harm = Harm("test", what, place, when, strand, time.time())
        self.tests.add(harm, guards_step=in_training and flag.alarm is not None and not birth.missing)

    def _handled(self, strand: Strand, how: str) -> None:
        if not strand.birth.scaled:
            self.ledger.handle(strand.birth, how)

    def _check_scrubbing(self, event: Event) -> None:
        """Replacing some bad values is how a program deals with them. Replacing all leaves nothing of the tensor."""
        tested = any(flag.alarm is not None for value in event.inputs for flag in value.flags)
        if not (event.rule.scrubs or tested) or not event.outputs or not event.outputs[0].finite:
            return
        for value in event.inputs:
            for strand in value.strands[:1] if value.bad == value.size == event.outputs[0].size else ():
                birth = strand.birth
                matters = value.size > 1 or strand.last.when.phase in ("backward", "optimizer")
                if matters and strand.armed and not (birth.masklike or birth.missing or birth.log_of_zero):
                    what = f"{kind_names(value.kinds)} throughout a tensor that {event.op} then wipes out"
                    self._harm("scrubbed", what, event.place, event.when, strand)

    def _choice(self, event: Event, sources: list[Strand]) -> None:
        rule = event.rule
        for strand in sources:
            loses = {"argmax": NEGINF, "argmin": POSINF}.get(rule.name, 0)
            if event.inputs[0].bad == event.inputs[0].size:
                loses = 0
            orders = rule.name in ("bucketize", "searchsorted")
            if strand.kinds & NAN or (strand.armed and strand.kinds & ~loses and not orders):
                how = "cast to an integer" if rule.casts else f"decides {event.op}"
                kind = "cast" if rule.casts else "choice"
                self._harm(kind, f"{kind_names(strand.kinds & ~loses)} {how}", event.place, event.when, strand)
                return

    def _unscaled(self, event: Event, sources: list[Strand]) -> None:
        for strand in sources:
            if strand.birth.scaled:
                strand.birth.seen_by_scaler = True
                self._overflowed = strand
            elif strand.armed:
                what = f"{kind_names(strand.kinds)} in a gradient that no loss scale can mend"
                self._harm("gradient", what, event.place, event.when, strand)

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

    def _hold(self, held: dict[object, Harm], kind: str, what: str, place: Place, when: When, strand: Strand) -> None:
        if len(held) < _MOST_HELD and not (strand.birth.scaled and held is self._absorbed):
            held.setdefault(origin_key(strand.birth), Harm(kind, what, place, when, strand, time.time()))

    def _harm(self, kind: str, what: str, place: Place, when: When, strand: Strand) -> None:
        if self.ledger.suppresses(strand.birth):
            return
        if strand.birth.scaled and kind not in ("weight", "collapse"):
            self._hold(self._scaled, kind, what, place, when, strand)
            return
        if strand.birth.intent >= Intent.SENTINEL:
            misuse = self._misuse(kind, place, when, strand)
            if misuse is None:
                return
            strand = misuse
        harm = Harm(kind, what, place, when, strand, time.time())
        # Findings go in the order of their symptoms, and an absorbed overflow came first.
        self._absorbed.pop(origin_key(strand.birth), None)
        self.release_absorbed()
        self._convict(harm)

    def _misuse(self, kind: str, place: Place, when: When, strand: Strand) -> Strand | None:
        """Blame a deliberate value on the op that summed over it, or the line that chose by it, or else its writer."""
        wrote = strand.birth
        if wrote.intent is Intent.IGNORED and kind not in ("loss", "weight"):
            return None
        act = strand.use or (
            wrote.act if kind in ("loss", "weight") else Act(f"a {kind}", place, when, wrote.act.sample)
        )
        if self.ledger.ignores(act.place):
            return None
        wrote.reported = True
        related = wrote.act._replace(role="wrote", what=f"wrote the {kind_names(wrote.kinds)}")
        birth = Birth(act._replace(role="born"), wrote.rule, "misused_sentinel", Intent.ACCIDENT, strand.kinds)
        birth.related = () if act is wrote.act else (related,)
        return dataclasses.replace(strand, birth=birth, passed=0)

    def _convict(self, harm: Harm) -> None:
        birth = harm.strand.birth
        self.ledger.blame(birth)
        if (key := origin_key(birth)) not in self._origins:
            self._origins.add(key)
            self.harms.append(harm)


def may_overflow_variance(operand: Value) -> bool:
    """A kernel that merges partial variances may multiply a square by two counts."""
    narrow = operand.format is not None and operand.format.max < 1e300
    return narrow and operand.finite and operand.max_abs * operand.size > VARIANCE_OVERFLOW


def _is_summed(strand: Strand) -> bool:
    intent = strand.birth.intent
    summed = strand.use is not None if intent is Intent.SENTINEL else strand.spread and intent is Intent.POLE
    return summed and not strand.birth.reported


def _factor(event: Event) -> float:
    if event.rule is RECOUNT:
        return event.inputs[0].factor
    return max([1.0, *event.scalars, *(v.max_abs for v in event.inputs if v.basis != DATA and v.format)])


def _dropping(event: Event) -> Act:
    selects = event.rule.role is Role.MOVE or event.rule.name in ("nansum", "nanmedian")
    role, what = ("discarded", "leaves it out of the forward result") if selects else ("absorbed", "absorbs it")
    return Act(event.op, event.place, event.when, event.outputs[0].sample(), what, role)
