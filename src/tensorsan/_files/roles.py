"""What the name of a stored tensor or number says of its role: a weight, a setting, a mask, a bound, or bookkeeping."""

from __future__ import annotations

import math
import re

from tensorsan._report import StoredTensor

# None is compiled here, since most scans need few of them and start-up is much of a scan's time.
_WEIGHT = r"(weight(_(orig|v|[ih]h(_l\d+\w*)?))?|kernel|embeddings?)([./]value|:0)?$"
# Haiku's and Keras 3's names, which a file of other data may well have too.
_MAYBE_WEIGHT = r"(^|[./])(w|vars[./]\d+)$"
_OF_AN_OPTIMIZER = r"(?<![a-z])(optim(izer)?s?|opt_state)(?![a-z])"
# These go by the names of their weights, and may be zero or huge in a healthy run.
_STATISTIC = r"(^|[./])(opt|exp_avg(_sq)?|mu|nu|momentum(_buffer)?|fisher|(\w+_)?grad(ient)?s?)[./]"
_STARTS_AT_ZERO = r"(?i)lora\w*[._](b|up)(?![a-z])|lora_embedding_a|adapter_up|oft_r|zero_conv|controlnet_\w*block"
_MODEL_OR_OPTIMIZER = r"(model|module|state_dict|params|ema|optim[a-z]*)(_states?|_state_dict|_dict)?[./]"
_BOOKKEEPING = (
    r"(?<![a-z])(best|kth|early_?stop\w*|hyper_parameters|hparams|lowest|highest"
    r"|(min|max|val|valid|eval|prev|last)_(\w+_)?(loss|score|error|acc))(?![a-z])"
    # These must end a part of the name, since a layer may be a history_encoder or a metric_head.
    r"|(?<![a-z])(callbacks?|loops|schedulers?|metrics?|history)(_states?|_state_dict)?(?![^./])"
)
_FINITE_SETTING = (
    r"((_last|base|initial|current|group)_)?(lrs?|learning_rates?)|betas|(adam_)?beta_?[12]|b[12]|momentum|dampening"
    r"|eps|\w*(adam|norm)_eps(ilon)?|(weight|lr|ema)_decay|((loss|cur|grad)_)?scale|(growth|backoff)_factor"
)
# Inf is how one turns these off.
_LIMIT_SETTING = (
    r"(min|max)_(lrs?|learning_rate)|max_(grad_)?norm|(grad(ient)?_)?clip(_\w+|ping)?|(\w+_)?eps(ilon)?"
    r"|gamma|temperature"
)
_SETTINGS_OWNER = r"(^|[./])(param_groups|(lr_)?schedulers?|(grad_|loss_)?scaler)(_states?|_state_dict)?[./]"
_RECORD = r"(?<![a-z])(best|worse|history|logs?|metrics?|loss(?!_scale)|score)(?![a-z])"
_LOWER_BOUND = r"(\w*_)?(lower(_\w+)?|low|lb|(clip|clamp)_min|min_(bound|limit)s?)"
_UPPER_BOUND = r"(\w*_)?(upper(_\w+)?|high|ub|(clip|clamp)_max|max_(bound|limit)s?)"
_MASK = r"\w*masks?|mask(ed)?_(bias|value|fill)|(attn|attention|causal)_bias|neg(ative)?_?inf\w*"
# What tracing and export make of `torch.tensor(-inf)` in a model's code.
_TRACED_CONSTANT = r"(^|\.)(constants\.\d+|lifted_tensor_\d+|_tensor_constant\d+)$"


def is_of_the_model(name: str) -> bool:
    return not (re.search(_OF_AN_OPTIMIZER, name) or re.search(_STATISTIC, name))


def is_weight(name: str, *, surely: bool = False) -> bool:
    named = re.search(_WEIGHT, name) or (not surely and re.search(_MAYBE_WEIGHT, name))
    return bool(named) and is_of_the_model(name)


def starts_at_zero(name: str) -> bool:
    """Such as LoRA's B, which is zero so that a new adapter changes nothing."""
    return bool(re.search(_STARTS_AT_ZERO, name))


def is_bookkeeping(name: str) -> bool:
    # Lightning keys these scores by the checkpoints' paths, which may hold any word.
    name = re.sub(r"(?<=best_k_models).*", "", name.lower())
    weights = re.search(rf"(^|[./])(best_)?{_MODEL_OR_OPTIMIZER}", name) or name.endswith((".weight", ".bias"))
    return not weights and bool(re.search(_BOOKKEEPING, name))


def is_bad_setting(name: str, number: complex) -> bool:
    """Whether a number that is not finite would spoil the run that resumes with it, as a learning rate would."""
    name = name.lower()
    leaf = _leaf(name)
    if re.search(_RECORD, name):
        return False
    if re.fullmatch(_FINITE_SETTING, leaf):
        return True
    is_nan = math.isnan(number.real) or math.isnan(number.imag)
    return is_nan and bool(re.fullmatch(_LIMIT_SETTING, leaf) or re.search(_SETTINGS_OWNER, name))


def meant_infinity(row: StoredTensor) -> str | None:
    """Say what a tensor with Inf and no NaN is, if its name and its values agree that the Inf was put there."""
    name = row.name.lower()
    leaf = _leaf(name)
    if not is_of_the_model(name) or is_weight(name, surely=True):
        return None
    lower, upper = not row.posinf, not row.neginf
    if (lower and re.fullmatch(_LOWER_BOUND, leaf)) or (upper and re.fullmatch(_UPPER_BOUND, leaf)):
        return "a bound"
    if re.fullmatch(r"(\w*_)?(bounds|limits)", leaf):
        return "a bound"
    # scikit-learn's trees split the missing values from all others so.
    if upper and re.search(r"nodes\.(num_)?threshold$", name):
        return "a bound"
    # An observer's minimum starts at Inf and its maximum at -Inf. The other signs mean that it saw an overflow.
    if {"min_val": row.posinf, "max_val": row.neginf}.get(leaf) == row.size:
        return "the range of an observer that has seen no data"
    if lower and (re.fullmatch(_MASK, leaf) or (row.size == 1 and re.search(_TRACED_CONSTANT, name))):
        return "a mask"
    # Whatever its name: an overflow does not leave a square of nothing but zeros and -Inf.
    is_square = len(row.shape) > 1 and row.shape[-1] == row.shape[-2]
    if is_square and row.zero and row.zero + row.neginf == row.size and 4 * row.neginf >= row.size:
        return "a mask"
    return None


def _leaf(name: str) -> str:
    """The last part that is no place in a list."""
    parts = re.split(r"[./@]", name)
    return next((part for part in reversed(parts) if not part.isdigit() and part != "value"), "")
