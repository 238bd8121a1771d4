"""The table of number formats, with their names and codes in other libraries."""

from __future__ import annotations

import enum
import math
import operator
from dataclasses import dataclass, field
from typing import Any

__all__ = ["FORMATS", "LIBRARIES", "Format", "get"]

LIBRARIES = ("numpy", "torch", "dlpack", "safetensors", "onnx", "tensorrt", "cuda", "cudnn", "rocblas")

Code = int | tuple[int, int]


class _Kind(enum.Enum):
    """Which bit patterns of a format are not finite numbers."""

    IEEE = 0
    """The highest exponent holds the infinities and the NaNs."""
    NAN_ONLY = 1
    """The highest magnitude is NaN, and there is no infinity."""
    NAN_FOR_NEGATIVE_ZERO = 2
    """The pattern of -0 is NaN, and there is no infinity."""
    FINITE = 3
    INTEGER = 4
    BOOLEAN = 5


@dataclass(frozen=True, eq=False, repr=False)
class Format:
    """A number format. For a complex one, `bits` counts both parts and the limits are those of one part."""

    name: str
    bits: int
    _kind: _Kind
    signed: bool = True
    mantissa_bits: int = 0
    _bias: int = 0
    is_complex: bool = False
    is_float: bool = field(init=False)
    """True for complex formats too."""
    has_nan: bool = field(init=False)
    has_inf: bool = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "is_float", self._kind.value <= _Kind.FINITE.value)
        object.__setattr__(self, "has_nan", self._kind.value < _Kind.FINITE.value)
        object.__setattr__(self, "has_inf", self._kind is _Kind.IEEE)

    @property
    def _part_bits(self) -> int:
        return self.bits // 2 if self.is_complex else self.bits

    @property
    def _has_zero(self) -> bool:
        return not self.is_float or self.mantissa_bits > 0

    @property
    def _max_pattern(self) -> int:
        """The bit pattern of `max`."""
        highest = (1 << self._part_bits - self.signed) - 1
        if self._kind is _Kind.IEEE:
            return highest - (1 << self.mantissa_bits)
        if self._kind is _Kind.NAN_ONLY:
            return highest - 1
        return 1 if self._kind is _Kind.BOOLEAN else highest

    @property
    def max(self) -> float:
        """The largest finite value."""
        return self._value(self._max_pattern)

    @property
    def eps(self) -> float:
        """The gap between 1 and the next value."""
        return math.ldexp(1.0, -self.mantissa_bits)

    @property
    def smallest_normal(self) -> float:
        return self._value(1 << self.mantissa_bits if self._has_zero else 0)

    @property
    def smallest_subnormal(self) -> float:
        """The smallest positive value."""
        return self._value(1 if self._has_zero else 0)

    def _value(self, pattern: int) -> float:
        """Return the number that a finite bit pattern without its sign stands for."""
        if not self.is_float:
            return float(bool(pattern) if self._kind is _Kind.BOOLEAN else pattern)
        exponent, fraction = divmod(pattern, 1 << self.mantissa_bits)
        if exponent == 0 and self._has_zero:
            return math.ldexp(fraction, 1 - self._bias - self.mantissa_bits)
        return math.ldexp(fraction + (1 << self.mantissa_bits), exponent - self._bias - self.mantissa_bits)

    def name_in(self, library: str) -> str:
        """Return what `library` calls this format, or raise ValueError if it has no counterpart."""
        return self._spelling(library)[0]

    def code_in(self, library: str) -> Code:
        """Return this format's number in `library`; for DLPack, the pair (type code, bits)."""
        name, code = self._spelling(library)
        if code is None:
            raise ValueError(f"{library} has no numbers for its formats; it names this one {name!r}")
        return code

    def _spelling(self, library: str) -> tuple[str, Code | None]:
        spelling = _SPELLINGS[_library(library)].get(self.name)
        if spelling is None:
            others = ", ".join(other for other in LIBRARIES if self.name in _SPELLINGS[other])
            raise ValueError(f"{self.name} has no counterpart in {library}; it has one in {others}")
        return spelling

    def __repr__(self) -> str:
        return f"Format({self.name})"

    def __str__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return get, (self.name,)


FORMATS = (
    Format("float64", 64, _Kind.IEEE, True, 52, 1023),
    Format("float32", 32, _Kind.IEEE, True, 23, 127),
    Format("float16", 16, _Kind.IEEE, True, 10, 15),
    Format("bfloat16", 16, _Kind.IEEE, True, 7, 127),
    Format("float8_e4m3fn", 8, _Kind.NAN_ONLY, True, 3, 7),
    Format("float8_e4m3fnuz", 8, _Kind.NAN_FOR_NEGATIVE_ZERO, True, 3, 8),
    Format("float8_e4m3b11fnuz", 8, _Kind.NAN_FOR_NEGATIVE_ZERO, True, 3, 11),
    Format("float8_e5m2", 8, _Kind.IEEE, True, 2, 15),
    Format("float8_e5m2fnuz", 8, _Kind.NAN_FOR_NEGATIVE_ZERO, True, 2, 16),
    Format("float8_e4m3", 8, _Kind.IEEE, True, 3, 7),
    Format("float8_e3m4", 8, _Kind.IEEE, True, 4, 3),
    Format("float8_e8m0fnu", 8, _Kind.NAN_ONLY, False, 0, 127),
    Format("float8_e5m3fnu", 8, _Kind.NAN_ONLY, False, 3, 15),
    Format("float6_e2m3fn", 6, _Kind.FINITE, True, 3, 1),
    Format("float6_e3m2fn", 6, _Kind.FINITE, True, 2, 3),
    Format("float4_e2m1fn", 4, _Kind.FINITE, True, 1, 1),
    Format("complex128", 128, _Kind.IEEE, True, 52, 1023, is_complex=True),
    Format("complex64", 64, _Kind.IEEE, True, 23, 127, is_complex=True),
    Format("complex32", 32, _Kind.IEEE, True, 10, 15, is_complex=True),
    Format("bcomplex32", 32, _Kind.IEEE, True, 7, 127, is_complex=True),
    *(Format(f"int{bits}", bits, _Kind.INTEGER) for bits in (64, 32, 16, 8, 4, 2, 1)),
    *(Format(f"uint{bits}", bits, _Kind.INTEGER, False) for bits in (64, 32, 16, 8, 4, 2, 1)),
    Format("bool", 8, _Kind.BOOLEAN, False),
)
_BY_NAME = {format.name: format for format in FORMATS}

# A cell is NAME or NAME=CODE, and "-" where the library lacks the format. NumPy, with ml_dtypes, uses our names.
_TABLES = (
    """
    format              torch             dlpack                safetensors  onnx
    float64             same              Float=2               F64          DOUBLE=11
    float32             same              Float=2               F32          FLOAT=1
    float16             same              Float=2               F16          FLOAT16=10
    bfloat16            same              Bfloat=4              BF16         BFLOAT16=16
    float8_e4m3fn       same              Float8_e4m3fn=10      F8_E4M3      FLOAT8E4M3FN=17
    float8_e4m3fnuz     same              Float8_e4m3fnuz=11    F8_E4M3FNUZ  FLOAT8E4M3FNUZ=18
    float8_e4m3b11fnuz  -                 Float8_e4m3b11fnuz=9  -            -
    float8_e5m2         same              Float8_e5m2=12        F8_E5M2      FLOAT8E5M2=19
    float8_e5m2fnuz     same              Float8_e5m2fnuz=13    F8_E5M2FNUZ  FLOAT8E5M2FNUZ=20
    float8_e4m3         -                 Float8_e4m3=8         -            -
    float8_e3m4         -                 Float8_e3m4=7         -            -
    float8_e8m0fnu      same              Float8_e8m0fnu=14     F8_E8M0      FLOAT8E8M0=24
    float6_e2m3fn       -                 Float6_e2m3fn=15      F6_E2M3      FLOAT6E2M3=27
    float6_e3m2fn       -                 Float6_e3m2fn=16      F6_E3M2      FLOAT6E3M2=28
    float4_e2m1fn       float4_e2m1fn_x2  Float4_e2m1fn=17      F4           FLOAT4E2M1=23
    complex128          same              Complex=5             -            COMPLEX128=15
    complex64           same              Complex=5             C64          COMPLEX64=14
    complex32           same              Complex=5             -            -
    bcomplex32          same              -                     -            -
    int64               same              Int=0                 I64          INT64=7
    int32               same              Int=0                 I32          INT32=6
    int16               same              Int=0                 I16          INT16=5
    int8                same              Int=0                 I8           INT8=3
    int4                same              Int=0                 -            INT4=22
    int2                same              Int=0                 -            INT2=26
    int1                same              Int=0                 -            -
    uint64              same              UInt=1                U64          UINT64=13
    uint32              same              UInt=1                U32          UINT32=12
    uint16              same              UInt=1                U16          UINT16=4
    uint8               same              UInt=1                U8           UINT8=2
    uint4               same              UInt=1                -            UINT4=21
    uint2               same              UInt=1                -            UINT2=25
    uint1               same              UInt=1                -            -
    bool                same              Bool=6                BOOL         BOOL=9
    """,
    """
    format           tensorrt  cuda           cudnn            rocblas
    float64          -         R_64F=1        DOUBLE=1         f64_r=152
    float32          FLOAT=0   R_32F=0        FLOAT=0          f32_r=151
    float16          HALF=1    R_16F=2        HALF=2           f16_r=150
    bfloat16         BF16=7    R_16BF=14      BFLOAT16=9       bf16_r=168
    float8_e4m3fn    FP8=6     R_8F_E4M3=28   FP8_E4M3=12      -
    float8_e4m3fnuz  -         -              -                f8_r=170
    float8_e5m2      -         R_8F_E5M2=29   FP8_E5M2=13      -
    float8_e5m2fnuz  -         -              -                bf8_r=171
    float8_e8m0fnu   E8M0=11   R_8F_UE8M0=30  FP8_E8M0=15      -
    float6_e2m3fn    -         R_6F_E2M3=31   -                -
    float6_e3m2fn    -         R_6F_E3M2=32   -                -
    float4_e2m1fn    FP4=10    R_4F_E2M1=33   FP4_E2M1=16      -
    complex128       -         C_64F=5        COMPLEX_FP64=21  f64_c=155
    complex64        -         C_32F=4        COMPLEX_FP32=20  f32_c=154
    complex32        -         C_16F=6        -                f16_c=153
    bcomplex32       -         C_16BF=15      -                bf16_c=169
    int64            INT64=8   R_64I=24       INT64=10         -
    int32            INT32=3   R_32I=10       INT32=4          i32_r=162
    int16            -         R_16I=20       -                -
    int8             INT8=2    R_8I=3         INT8=3           i8_r=160
    int4             INT4=9    R_4I=16        INT4=17          -
    uint64           -         R_64U=26       -                -
    uint32           -         R_32U=12       UINT32=19        u32_r=163
    uint16           -         R_16U=22       -                -
    uint8            UINT8=5   R_8U=8         UINT8=6          u8_r=161
    uint4            -         R_4U=18        UINT4=18         -
    bool             BOOL=4    -              BOOLEAN=11       -
    """,
)
_PREFIXES = {"dlpack": "kDL", "cuda": "CUDA_", "cudnn": "CUDNN_DATA_", "rocblas": "rocblas_datatype_"}

# Short names, which count only in this case: "f4" is float32 to NumPy, though safetensors' "F4" is FP4.
_ALIASES = {
    "numpy": "half=float16 single=float32 double=float64 float=float64 complex=complex128 int=int64 b1=bool "
    "f2=float16 f4=float32 f8=float64 c8=complex64 c16=complex128 "
    "i1=int8 i2=int16 i4=int32 i8=int64 u1=uint8 u2=uint16 u4=uint32 u8=uint64",
    "torch": "half=float16 float=float32 double=float64 chalf=complex32 cfloat=complex64 cdouble=complex128 "
    "short=int16 int=int32 long=int64",
}


def _read_tables() -> dict[str, dict[str, tuple[str, Code | None]]]:
    spellings: dict[str, dict[str, tuple[str, Code | None]]] = {library: {} for library in LIBRARIES}
    spellings["numpy"] = {name: (name, None) for name in _BY_NAME}
    for table in _TABLES:
        (_, *libraries), *rows = map(str.split, table.strip().splitlines())
        for ours, *cells in rows:
            for library, cell in zip(libraries, cells, strict=True):
                if cell != "-":
                    name, _, number = (ours if cell == "same" else cell).partition("=")
                    code = (
                        (int(number), _BY_NAME[ours].bits) if library == "dlpack" else int(number) if number else None
                    )
                    spellings[library][ours] = (_PREFIXES.get(library, "") + name, code)
    return spellings


def _index(library: str) -> dict[object, Format]:
    index: dict[object, Format] = {}
    for ours, (name, code) in _SPELLINGS[library].items():
        keys: list[object] = [] if code is None else [code]
        # DLPack's kDLFloat and its like are families: only the pair says which member.
        if library != "dlpack" or "_" in name:
            keys += [name.lower(), name.removeprefix(_PREFIXES.get(library, "")).lower()]
        if library == "tensorrt":
            keys.append(f"k{name.lower()}")
        index.update(dict.fromkeys(keys, _BY_NAME[ours]))
    return index


_SPELLINGS = _read_tables()
_INDEXES = {library: _index(library) for library in LIBRARIES}
_SHORT_NAMES = {library: dict(pair.split("=") for pair in pairs.split()) for library, pairs in _ALIASES.items()}


def _library(name: str) -> str:
    library = "torch" if str(name).lower() == "pytorch" else str(name).lower()
    if library not in LIBRARIES:
        raise ValueError(f"unknown library {name!r}; the choices are {', '.join(LIBRARIES)}")
    return library


def get(name_or_code: object, library: str | None = None) -> Format:
    """Find a format by its name, by a NumPy, JAX or PyTorch dtype, or by its name or code in `library`.

    A name needs no library unless libraries disagree on it. A code always does.
    """
    if isinstance(name_or_code, Format):
        return name_or_code
    if isinstance(name_or_code, str):
        if library is None and name_or_code in _BY_NAME:
            return _BY_NAME[name_or_code]
        if name_or_code.startswith("torch."):
            return _find(name_or_code.removeprefix("torch."), name_or_code, "torch")
        if name_or_code.startswith(("<", ">", "=", "|")):
            return _find(name_or_code[1:], name_or_code, library or "numpy")
        return _find(name_or_code, name_or_code, library)
    if type(name_or_code).__module__ == "torch":
        return _find(str(name_or_code).removeprefix("torch."), name_or_code, "torch")
    if isinstance(name_or_code, tuple):
        return _find(name_or_code, name_or_code, library or "dlpack")
    if not isinstance(name_or_code, type | bool) and hasattr(name_or_code, "__index__"):
        if library is None:
            raise ValueError(f"the code {name_or_code!r} means a different format in each library; pass library=")
        return _find(operator.index(name_or_code), name_or_code, library)

    import numpy as np

    if not isinstance(name_or_code, type | np.dtype):
        raise TypeError(f"a format is given by a name, a code or a dtype, not by {name_or_code!r}")
    return _find(np.dtype(name_or_code).name, name_or_code, "numpy")


def _lookup(key: object, library: str) -> Format | None:
    if isinstance(key, str):
        key = _SHORT_NAMES.get(library, {}).get(key, key).lower()
    return _INDEXES[library].get(key)


def _find(key: object, given: object, library: str | None) -> Format:
    libraries = LIBRARIES if library is None else (_library(library),)
    found = {format: each for each in libraries if (format := _lookup(key, each))}
    if len(found) > 1:
        meanings = ", ".join(f"{format} in {each}" for format, each in found.items())
        raise ValueError(f"{given!r} is {meanings}; pass library=")
    if not found:
        choices = _SPELLINGS[libraries[0]].values()
        known = ", ".join(name if code is None else f"{name} {code}" for name, code in choices)
        where = f" of {library}" if library else ""
        raise ValueError(f"{given!r} is not a format{where} that tensorsan knows; the choices are {known}")
    return next(iter(found))
