"""What happened, where the finding knows more than its cause. The rows are read as those of `fixes.FIXES` are."""

from tensorsan._analyses.blame.advice import Rows

_ZERO = ("division_by_zero",)
_LOG = "The operand of the logarithm{within} is 0{where}"

EXPLANATIONS: Rows = (
    (_ZERO, "", "zero weight", "The divisor{within} is 0{where}. So is every value in {rows}."),
    (_ZERO, "", "zero number", "The divisor{within} is a Python number, and it is 0."),
    (_ZERO, "", "missing", "Every value that {op} takes is NaN, so it divides by a count of 0."),
    (_ZERO, "", "logarithm & log of softmax", _LOG + ": softmax rounded a small probability to 0 in {format}."),
    (_ZERO, "", "logarithm & log of sigmoid", _LOG + ": sigmoid rounded to 0 or 1 in {format}."),
    (_ZERO, "", "logarithm & log of exponentials", _LOG + ": each exp in the sum rounded to 0 in {format}."),
    (_ZERO, "", "logarithm", _LOG + "."),
    (
        (*_ZERO, "singular_derivative"),
        "",
        "log of 1 - exp",
        "x is so near 0{where} that exp(x) rounds to 1 in {format}. The logarithm of 1 - exp(x) is then -Inf, and its "
        "derivative is infinite.",
    ),
    (
        _ZERO,
        "pow rsqrt integer_pow Pow",
        "inverse",
        "The operand{within} is 0{where}, and it is raised to a negative power.",
    ),
    (_ZERO, "", "0 / 0", "The divisor{within} is 0{where}, and so is the numerator."),
    (_ZERO, "", "x / 0", "The divisor{within} is 0{where}, and the numerator is not."),
    (_ZERO, "", "divisor", "The divisor{within} is 0{where}."),
    (
        ("epsilon_underflow",),
        "",
        "lost epsilon & optimizer",
        "{op}'s eps ({lost}) is 0 in {format}{owner}, so it divides by zero.",
    ),
    (
        ("epsilon_underflow",),
        "",
        "lost epsilon & logarithm",
        _LOG + ", since its epsilon ({lost}) is 0 in {format}.",
    ),
    (
        ("epsilon_underflow",),
        "",
        "lost epsilon",
        "The divisor{within} is 0{where}, since its epsilon ({lost}) is 0 in {format}.",
    ),
    (("domain_error",), "", "outside", "The operand of {op} {is} {number}{where}, where it is not defined."),
    (
        ("singular_derivative",),
        "sqrt",
        "",
        "The operand of sqrt is 0{where}. The root is finite there, but its derivative is not.",
    ),
    (
        ("singular_derivative",),
        "pow",
        "where",
        "The base of the power is 0{where}. The power is finite there, but its derivative is not.",
    ),
    (_ZERO, "atanh erfinv erf_inv", "", "The operand of {op} is 1 or -1{where}, where the result is infinite."),
    (
        ("singular_derivative",),
        "acos asin",
        "",
        "The operand of {function} is 1 or -1{where}, or beyond. Its derivative is not finite there.",
    ),
    (("masked_row",), "_softmax _log_softmax", "where", "Every score given to {op} is masked{where}."),
    (
        ("misused_sentinel",),
        "",
        "starting value",
        "The operands of {op} come from an Inf that was written as a starting value, and no data has replaced it.",
    ),
    (("bad_weight",), "", "weight", "{weight} already held {value} before the traced code used it."),
)
