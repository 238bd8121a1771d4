"""The words for each cause: what happened, and what to change. Tables of `Rows` have better ones for some cases."""

from __future__ import annotations

from typing import NamedTuple


class Advice(NamedTuple):
    explanation: str
    fix: str


RESUME = (
    "Resume from before the growth began (`tensorsan scan` finds the checkpoint), and mind that a saved optimizer "
    "brings back its old rate."
)
# The fields are {op}, {value} (NaN or Inf), {format} and {limit}. A scan fills in those of its own causes.
CAUSES = {
    "overflow": Advice(
        "The result of {op} is too large for {format}, which ends at {limit}.",
        "Scale the operands down, or use a wider format.",
    ),
    "cast_overflow": Advice(
        "A value beyond {limit} was converted to {format}, which cannot hold it.",
        "Keep it in float32, or scale it to within {limit} before the cast. A clamp would change its value.",
    ),
    "division_by_zero": Advice(
        "{op} is infinite at some of its operand's values, as 1 / x and log(x) are at 0.",
        "Leave out the elements whose divisor is 0, or mend what makes it 0. For 0 / 0, divide by 1 instead.",
    ),
    "domain_error": Advice(
        "{op} is undefined for some of its operand's values.",
        "Clamp the operand to the op's domain, if only rounding took it outside; else mend what computes it.",
    ),
    "singular_derivative": Advice(
        "{op} is not finite at some of its operand's values, although the forward result may be.",
        "Keep the operand off that point: by {eps} if the point is 0, and by {margin} if it is 1.",
    ),
    "discarded_branch": Advice(
        "The forward pass made {value} here and discarded it, but the derivative still runs on those elements, "
        "and 0 * NaN is NaN.",
        "Make the operand safe as well as the result, as in {np}where(ok, f({np}where(ok, x, 1.0)), other).",
    ),
    "masked_row": Advice(
        "A row given to {function} is masked out entirely, so there is nothing to normalise over.",
        "Leave at least one position of each row unmasked, such as its diagonal, and zero those rows afterwards.",
    ),
    "empty_reduction": Advice(
        "{op} had too few elements to work on, and divided 0 by 0.",
        "Handle the empty case: divide the sum by a count clamped to at least 1, or skip the term.",
    ),
    "misused_sentinel": Advice(
        "A NaN or Inf that the program wrote on purpose was used as a number by {op}.",
        "Take those elements out before this op, with {select}.",
    ),
    "epsilon_underflow": Advice(
        "The epsilon that should keep {op} away from zero is itself 0 in {format}.",
        "Compute this step in float32, with {widened}, or raise the epsilon to {eps}.",
    ),
    "divergence": Advice(
        "Training diverged, until {op} went past {limit}, where {format} ends.",
        "Lower the learning rate. " + RESUME,
    ),
    "unwritten_memory": Advice(
        "Memory from {op} was read before anything had been written to it.",
        "Initialise it, or allocate it with zeros.",
    ),
    "bad_input": Advice(
        "A tensor or a Python number already held {value} when it came in.",
        "Clean or drop those samples where they are loaded, or mask them before the model computes with them.",
    ),
    "bad_setting": Advice(
        "The setting is {value}.",
        "Use an earlier checkpoint, or set the value anew after loading this one.",
    ),
    "zero_weight": Advice(
        "All {size:,} values are zero{sign}.",
        "Use an earlier checkpoint, and see that the weights are gathered and loaded when they are saved. "
        "If the zeros are meant, name the tensor with {allow}.",
    ),
    "bad_weight": Advice(
        "A weight already held {value} before the traced code used it.",
        "Load an earlier checkpoint, or mend how this one was saved or converted.",
    ),
    "absorbed_overflow": Advice(
        "The result of {op} is too large for {format}, which ends at {limit}. A later op turns the Inf back into a "
        "finite number, so the answer is wrong without any NaN.",
        "Compute this step in a wider format, or scale its operands down first.",
    ),
    "unseen_kernel": Advice(
        "{value} came out of code that the tracer cannot look into: {op}.",
        "Check that code for divisions, logarithms and exponentials, and that it writes all of its output.",
    ),
    "compiler_mismatch": Advice(
        "Only the compiled kernel fails: run eagerly on the same values, these ops give finite results. {kernel} "
        "{rounding}, and {op} then gives {value}.",
        "Keep these lines out of the compiler with torch.compiler.disable, and report the kernel to PyTorch.",
    ),
    "unknown": Advice(
        "{op} gave {value} from finite operands.",
        "Run the op by itself on these operands, in float64, to tell a limit of the format from a fault in the kernel.",
    ),
}

ROUNDINGS: dict[str | None, str] = {
    "fma": "uses a fused multiply-add, which leaves a product unrounded, so that equal products no longer cancel",
    "float32": "keeps an intermediate in float32, where eager PyTorch rounds it to the narrower format",
    "unknown": "computes them in another way",
}

Rows = tuple[tuple[tuple[str, ...], str, str, str], ...]
"""Of (causes, ops or "" for any, circumstances joined by " & ", text). The first that fits is used."""


def first_fit(rows: Rows, cause: str, op: str, circumstances: set[str]) -> str | None:
    for causes, ops, needed, text in rows:
        if (
            cause in causes
            and (not ops or op in ops.split())
            and circumstances >= set(filter(None, needed.split(" & ")))
        ):
            return text
    return None
