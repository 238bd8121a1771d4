"""What is known about each op: whether it can produce a non-finite value, and what a birth in it means.

Ops go by their ATen names, without overload or trailing underscore; other sources map theirs onto these. An op that
is not listed computes, is counted, and may produce anything.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
from typing import Any

from tensorsan._trace.values import INF, NAN, NEGINF, POSINF


class Role(enum.Enum):
    COMPUTE = enum.auto()
    OPAQUE = enum.auto()
    """Code that the tracer cannot enter: compiled graphs, custom ops, hand-written kernels."""
    COPY = enum.auto()
    """Keeps every value of its inputs, so the census of its output is known without counting."""
    MOVE = enum.auto()
    """Picks among its inputs' values and its scalar arguments."""
    ZEROS = enum.auto()
    EMPTY = enum.auto()
    TEST = enum.auto()
    """Asks whether values are finite."""
    CHOOSE = enum.auto()
    """Turns values into integers: a cast, an index, a sample."""
    READ = enum.auto()
    """Hands a value to the host language."""
    RECOUNT = enum.auto()
    """No op of the program's: a census of memory whose contents the tape cannot vouch for."""


@dataclasses.dataclass(frozen=True, slots=True)
class Rule:
    name: str
    role: Role = Role.COMPUTE
    elementwise: bool = False
    keeps_sign: bool = False
    """An Inf that comes out went in with the same sign, or was born here."""
    exponential: bool = False
    """Grows exponentially, so its overflow stands for a number far beyond the format's limit."""
    domain: bool = False
    """Undefined for some finite operands."""
    divides: bool = False
    """By its last operand."""
    logarithm: bool = False
    power: bool = False
    root: bool = False
    """Its true result would be well within range although its operand overflowed."""
    clamps: bool = False
    floors: bool = False
    """Its scalar may be an epsilon, meant to keep the result away from zero."""
    casts: bool = False
    softmax: bool = False
    sums: bool = False
    averages: bool = False
    """A mean, a statistic or a loss: never a sound use of a sentinel."""
    counts_terms: bool = False
    """Divides by how many terms it took, which may be none although the operand has elements."""
    keeps_state: bool = False
    """An optimizer's whole update in one op."""
    unscales: bool = False
    """A loss scaler's look at the gradients."""
    ranks: bool = False
    """Also returns the indices that it chose."""
    random: bool = False
    overwrites: bool = False
    """Does not read the tensor that it writes or takes its shape from."""
    takes_variance: bool = False
    """Sums squares inside, where an overflow ends in a finite result."""
    remote: bool = False
    undefined: bool = False
    """Writes the NaN with which a composite op answers an operand outside its domain."""
    drops_nan: int | None = None
    """The operand of whose NaN it may make a finite number."""
    normalises: bool = False
    """Divides by a norm, with no epsilon."""
    negates: bool = False
    compares: bool = False
    scrubs: bool = False
    """Is there to replace non-finite values."""
    saturates: bool = False
    """Gives a finite result for an infinite operand."""
    looks_up: bool = False
    """Takes the element that an index names, as the score of a label is taken."""
    validates: bool = False
    """Refuses a NaN, on a GPU with an assertion that ends the process's use of the device."""
    factorises: bool = False
    """Its refusal is an ordinary error on every device, which programs catch to try another way."""
    passes_over: int = 0
    """For a choice: the kinds of infinity that are never chosen, as -Inf is not by `argmax`."""
    orders: bool = False
    """For a choice: it only asks where a value belongs, which an infinity does not obscure."""
    prefers: int = 0
    """For a ranking that keeps only its winners: the kind of infinity that wins."""
    tests_for: int = 0
    """The kinds of value for which it answers true."""
    skips_nan: bool = False
    results: int | None = None
    """How many of its outputs are results. The rest is scratch for the derivative, with padding and sentinels."""
    symbol: str | None = None


_RANDOM_FILLS = "normal uniform bernoulli random exponential geometric cauchy log_normal"
_RANDOM_LIKES = "rand_like randn_like randint_like"
_ATTENTION = """_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu
    _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention _flash_attention_forward
    _scaled_dot_product_fused_attention_overrideable _efficient_attention_forward _cudnn_attention_forward
    _scaled_dot_product_attention_math_for_mps"""
_ATTENTION_DERIVATIVES = """_scaled_dot_product_flash_attention_backward _flash_attention_backward
    _scaled_dot_product_flash_attention_for_cpu_backward _scaled_dot_product_efficient_attention_backward
    _scaled_dot_product_cudnn_attention_backward _scaled_dot_product_fused_attention_overrideable_backward
    _efficient_attention_backward _cudnn_attention_backward"""
_BATCH_NORMS = """native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training cudnn_batch_norm
    miopen_batch_norm _batch_norm_with_update _batch_norm_no_update"""
_FAKE_QUANTIZERS = """fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask
    _fake_quantize_per_tensor_affine_cachemask_tensor_qparams _fake_quantize_learnable_per_tensor_affine
    _fake_quantize_learnable_per_channel_affine _fused_moving_avg_obs_fq_helper"""
_CLAMPS = "clamp clamp_min clamp_max hardtanh nan_to_num maximum minimum fmax fmin"
_EXPONENTIALS = "exp exp2 expm1 sinh cosh"
_LOGARITHMS = "log log2 log10"
_DIVISIONS = "div reciprocal rsqrt addcdiv floor_divide"
_PARTIAL = "sqrt log1p acos asin acosh atanh logit erfinv lgamma digamma fmod remainder xlogy pow special_ndtri"

_TABLE: tuple[tuple[dict[str, Any], str], ...] = (
    ({"role": Role.COPY}, "clone _to_copy copy cat stack _pin_memory _reshape_copy lift_fresh_copy flip roll"),
    (
        {"role": Role.MOVE},
        f"""{_CLAMPS} where masked_fill masked_select masked_scatter index _unsafe_index index_select index_put
        _index_put_impl _unsafe_index_put index_fill index_copy gather scatter take put embedding tril triu repeat
        constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d
        replication_pad3d slice_scatter select_scatter diagonal_scatter diag_embed slice_backward select_backward
        diagonal_backward amax amin aminmax max min median nanmedian kthvalue mode sort topk cummax cummin relu
        threshold threshold_backward hardtanh_backward max_pool2d_with_indices max_pool3d_with_indices
        adaptive_max_pool2d adaptive_max_pool3d upsample_nearest1d upsample_nearest2d upsample_nearest3d im2col
        pixel_shuffle pixel_unshuffle _unique2 unique_dim unique_consecutive _pack_padded_sequence _to_sparse _to_dense
        _to_sparse_csr _chunk_cat split_with_sizes_copy narrow_copy to_padded_tensor _nested_tensor_from_mask
        _nested_tensor_from_tensor_list full full_like new_full fill scalar_tensor ones ones_like new_ones""",
    ),
    ({"role": Role.ZEROS}, "zeros zeros_like new_zeros zero"),
    ({"role": Role.EMPTY}, "empty empty_like empty_strided empty_permuted new_empty new_empty_strided"),
    ({"role": Role.TEST}, "isnan isinf isposinf isneginf eq ne"),
    ({"role": Role.CHOOSE}, "argmax argmin multinomial bucketize searchsorted"),
    ({"role": Role.CHOOSE}, "quantize_per_tensor quantize_per_channel quantize_per_tensor_dynamic"),
    ({"role": Role.READ}, "_local_scalar_dense allclose"),
    (
        {"elementwise": True},
        f"""{_CLAMPS} {_EXPONENTIALS} {_LOGARITHMS} {_DIVISIONS} {_PARTIAL} add sub rsub mul neg abs addcmul lerp sin
        cos tan atan atan2 asinh tanh sigmoid erf erfc gelu silu mish elu leaky_relu softplus relu round floor ceil
        trunc hypot logaddexp logaddexp2 copysign ldexp native_dropout native_dropout_backward tanh_backward
        sigmoid_backward gelu_backward silu_backward _to_copy copy""",
    ),
    (
        {"keeps_sign": True},
        f"{_LOGARITHMS} add exp exp2 expm1 sqrt log1p sum nansum mean cumsum logsumexp logaddexp _to_copy copy",
    ),
    ({"exponential": True}, f"{_EXPONENTIALS} logspace linalg_matrix_exp prod cumprod _linalg_det i0 ldexp"),
    (
        {"domain": True},
        f"""{_LOGARITHMS} {_PARTIAL} rsqrt _ctc_loss _cudnn_ctc_loss _ctc_loss_backward _linalg_slogdet polygamma
        linalg_cholesky_ex linalg_inv_ex _linalg_solve_ex linalg_solve_triangular triangular_solve cholesky_solve
        cholesky_inverse linalg_lu_solve linalg_lstsq special_xlog1py special_entr special_zeta igamma igammac
        logit_backward _dirichlet_grad _standard_gamma_grad
        mvlgamma""",
    ),
    ({"divides": True}, _DIVISIONS),
    ({"logarithm": True}, _LOGARITHMS),
    ({"power": True}, "pow"),
    ({"root": True}, "sqrt rsqrt linalg_vector_norm linalg_norm linalg_matrix_norm norm std std_mean"),
    ({"clamps": True}, _CLAMPS),
    ({"floors": True}, "add clamp clamp_min"),
    ({"casts": True}, "_to_copy copy"),
    (
        {"softmax": True},
        f"""{_ATTENTION} {_ATTENTION_DERIVATIVES} _softmax _log_softmax _safe_softmax _masked_softmax
        _native_multi_head_attention _transformer_encoder_layer_fwd""",
    ),
    ({"sums": True}, "sum nansum dot linalg_vector_norm"),
    (
        {"averages": True},
        """mean var std var_mean std_mean mse_loss smooth_l1_loss huber_loss soft_margin_loss nll_loss_forward
        nll_loss2d_forward binary_cross_entropy binary_cross_entropy_with_logits multi_margin_loss""",
    ),
    ({"counts_terms": True}, "var std var_mean std_mean nll_loss_forward nll_loss2d_forward nanmedian"),
    ({"keeps_state": True}, "_fused_adam _fused_adamw _fused_adagrad _fused_sgd"),
    ({"unscales": True}, "_amp_foreach_non_finite_check_and_unscale"),
    ({"ranks": True}, "max min sort topk kthvalue"),
    (
        {"random": True},
        f"{_RANDOM_FILLS} {_RANDOM_LIKES} rand randn randint poisson _standard_gamma native_dropout from_file",
    ),
    (
        {"overwrites": True},
        f"""{_RANDOM_FILLS} {_RANDOM_LIKES} copy fill zero full_like ones_like zeros_like empty_like new_full new_ones
        new_zeros new_empty new_empty_strided""",
    ),
    ({"drops_nan": 0}, f"{_ATTENTION} {_FAKE_QUANTIZERS} sign sgn heaviside"),
    ({"drops_nan": 1}, "grid_sampler_2d grid_sampler_3d cudnn_grid_sampler"),
    ({"normalises": True}, "_weight_norm_interface _weight_norm_interface_backward"),
    ({"takes_variance": True}, "native_layer_norm native_group_norm _fused_rms_norm"),
    ({"takes_variance": True}, "native_batch_norm _native_batch_norm_legit cudnn_batch_norm miopen_batch_norm"),
    ({"takes_variance": True}, "_weight_norm_interface renorm"),
    ({"compares": True}, "lt le gt ge eq ne allclose"),
    ({"passes_over": NEGINF}, "argmax"),
    ({"passes_over": POSINF}, "argmin"),
    ({"passes_over": INF, "orders": True}, "bucketize searchsorted"),
    ({"prefers": POSINF}, "topk max"),
    ({"prefers": NEGINF}, "min"),
    ({"tests_for": NAN}, "isnan"),
    ({"tests_for": INF}, "isinf"),
    ({"tests_for": POSINF}, "isposinf"),
    ({"tests_for": NEGINF}, "isneginf"),
    ({"skips_nan": True}, "nansum nanmedian"),
    ({"scrubs": True}, "nan_to_num"),
    ({"saturates": True}, "exp exp2 expm1 tanh sigmoid erf erfc atan"),
    ({"looks_up": True}, "gather take"),
    ({"negates": True}, "logical_not bitwise_not"),
    (
        {"validates": True},
        "multinomial binary_cross_entropy bernoulli normal poisson histc _linalg_svd _linalg_eigh linalg_cholesky_ex",
    ),
    ({"factorises": True}, "_linalg_svd _linalg_eigh linalg_cholesky_ex"),
    ({"results": 1}, f"{_ATTENTION} {_BATCH_NORMS} _ctc_loss nll_loss_forward nll_loss2d_forward log_sigmoid_forward"),
    ({"results": 1}, "native_layer_norm native_group_norm _fused_rms_norm"),
    ({"results": 2}, "_thnn_fused_lstm_cell"),
    ({"results": 3}, "mkldnn_rnn_layer"),
    ({"symbol": "+"}, "add"),
    ({"symbol": "-"}, "sub"),
    ({"symbol": "*"}, "mul"),
    ({"symbol": "/"}, "div"),
    ({"symbol": "**"}, "pow"),
)


@functools.cache
def rule_for(name: str) -> Rule:
    traits: dict[str, Any] = {}
    for row, names in _TABLE:
        if name in names.split():
            traits |= row
    return Rule(name, **traits)


def listed_names() -> set[str]:
    return {name for _, names in _TABLE for name in names.split()}


NORMALISE_ROWS = ("logsumexp", "logaddexp", "logcumsumexp")
"""Their derivative is a softmax, made of plainer ops."""

UNDEFINED_LOGDET = Rule("logdet", Role.MOVE, undefined=True)
"""The constant NaN with which `logdet` answers a negative determinant. It would pass for the program's own."""

OPAQUE = Rule("", Role.OPAQUE)
RECOUNT = Rule("", Role.RECOUNT)
CAST_TO_INTEGER = Rule("_to_copy", Role.CHOOSE, casts=True)
VARIANCE = Rule("variance")
"""The sum of squares inside a fused norm."""
COLLECTIVE = Rule("", Role.RECOUNT, remote=True)
