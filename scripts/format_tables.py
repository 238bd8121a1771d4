"""Write the tables of docs/formats.md from `tensorsan.formats`.

python scripts/format_tables.py
"""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from tensorsan.formats import FORMATS, LIBRARIES, Format

PAGE = Path(__file__).resolve().parents[1] / "docs" / "formats.md"
_LIMITS = ("max", "smallest_normal", "smallest_subnormal", "eps")
_WITHOUT_NUMBERS = ("torch", "safetensors")


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def limits() -> str:
    def row(format: Format) -> list[str]:
        has = ["yes" if each else "no" for each in (format.has_nan, format.has_inf)]
        return [format.name, str(format.bits), *has, *(f"{getattr(format, limit):.6g}" for limit in _LIMITS)]

    return table(["format", "bits", "NaN", "Inf", *_LIMITS], (row(format) for format in FORMATS if format.is_float))


def spelling(format: Format, library: str) -> str:
    try:
        name = format.name_in(library)
    except ValueError:
        return "-"
    if library in _WITHOUT_NUMBERS:
        return name
    code = format.code_in(library)
    if isinstance(code, tuple):
        return "{}, {}".format(*code)
    return f"{re.sub('CUDA_|CUDNN_DATA_|rocblas_datatype_', '', name)} {code}"


def names() -> str:
    libraries = [library for library in LIBRARIES if library != "numpy"]
    rows = ([format.name, *(spelling(format, library) for library in libraries)] for format in FORMATS)
    return table(["format", *libraries], rows)


def regenerated(page: str) -> str:
    """The page, with its two tables made anew."""
    before, between, after = re.split(r"(?m)(?:^\|.*\n)+", page)
    return before + limits() + between + names() + after


if __name__ == "__main__":
    PAGE.write_text(regenerated(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
