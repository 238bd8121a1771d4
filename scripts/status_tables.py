"""Brings src/tensorsan/status/codes.tsv up to date with the vendors' bindings, headers and libraries.

    python scripts/status_tables.py [--check] [FOLDER...]

It reads the bindings that are installed, and the headers and shared libraries under the folders. What it does not find
stays as it is, and no code is ever dropped, since old versions live on in logs. docs/status.md lists the sources.
"""

import argparse
import ctypes
import importlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

TABLE = Path(__file__).parents[1] / "src" / "tensorsan" / "status" / "codes.tsv"
HEADING = "# Written by scripts/status_tables.py. A name after the first for its code is an alias.\n"


class Source(NamedTuple):
    enum: str = ""
    """The enum in the Python bindings, as module:name."""
    prefix: str = ""
    """What the bindings leave off each name."""
    header: str = ""
    success: str = ""
    """The first member of the header's enum."""
    shared: str = ""
    """The shared library, and its function that puts a code in words."""
    function: str = ""


SOURCES = {
    "cuda": Source("cuda.bindings.runtime:cudaError_t"),
    "cuda_driver": Source("cuda.bindings.driver:CUresult"),
    "nvrtc": Source("cuda.bindings.nvrtc:nvrtcResult"),
    "cublas": Source("nvmath.bindings.cublas:Status", "CUBLAS_STATUS_", "cublas_api.h", "CUBLAS_STATUS_SUCCESS",
                     "libcublas.so*", "cublasGetStatusString"),
    "cudnn": Source("", "", "cudnn_graph.h", "CUDNN_STATUS_SUCCESS"),
    "cudnn8": Source("", "", "cudnn_ops_infer.h", "CUDNN_STATUS_SUCCESS"),
    "cufft": Source("nvmath.bindings.cufft:Result", "CUFFT_", "cufft.h", "CUFFT_SUCCESS"),
    "curand": Source("nvmath.bindings.curand:Status", "CURAND_STATUS_", "curand.h", "CURAND_STATUS_SUCCESS"),
    "cusolver": Source("nvmath.bindings.cusolver:Status", "CUSOLVER_STATUS_", "cusolver_common.h",
                       "CUSOLVER_STATUS_SUCCESS"),
    "cusparse": Source("nvmath.bindings.cusparse:Status", "CUSPARSE_STATUS_", "cusparse.h", "CUSPARSE_STATUS_SUCCESS",
                       "libcusparse.so*", "cusparseGetErrorString"),
    "nccl": Source("", "", "nccl.h", "ncclSuccess", "libnccl.so*", "ncclGetErrorString"),
    "tensorrt": Source("tensorrt_dispatch_bindings:ErrorCodeTRT"),
    "plugin": Source("", "", "plugin.h", "STATUS_SUCCESS"),
    "hip": Source("rocm.bindings.hip:hipError_t", "", "", "", "libamdhip64.so*", "hipGetErrorString"),
    "rocblas": Source("", "", "rocblas-types.h", "rocblas_status_success"),
}  # fmt: skip
WORDS_FROM_BINDINGS = {
    "cuda": ("cuda.bindings.runtime", "cudaError_t", "cudaGetErrorString"),
    "cuda_driver": ("cuda.bindings.driver", "CUresult", "cuGetErrorString"),
}
NOT_CODES = {"ncclNumResults"}
NO_CODE = 123_456

Table = dict[str, dict[str, tuple[int, str]]]
"""Each library's names, with their codes and messages."""


def from_bindings(source: Source) -> Iterator[tuple[str, int]]:
    module, _, name = source.enum.partition(":")
    try:
        enum = getattr(importlib.import_module(module), name) if module else None
    except ImportError:
        return
    for member, value in enum.__members__.items() if enum else ():
        yield source.prefix + member, int(value)


def from_header(text: str, success: str) -> Iterator[tuple[str, int]]:
    text = re.sub(r"(?s)/\*.*?\*/|//[^\n]*", "", text)
    body = re.search(rf"enum[\w\s]*\{{\s*({success}\b[^}}]*)", text)
    codes: dict[str, int] = {}
    for name, value in re.findall(r"(\w+)[\w\s]*=\s*(\w+)", body[1] if body else ""):
        codes[name] = codes[value] if value in codes else int(value, 0)
        yield name, codes[name]


def words_from_bindings(library: str) -> dict[int, str]:
    module_name, enum, function = WORDS_FROM_BINDINGS[library]
    try:
        module = importlib.import_module(module_name)
        answers = {int(code): getattr(module, function)(code) for code in getattr(module, enum)}
    except (ImportError, RuntimeError):  # the driver's words need a driver
        return {}
    return {code: words.decode() for code, (_, words) in answers.items() if words and b"unrecognized" not in words}


def words_from_library(path: Path, function: str, codes: set[int]) -> dict[int, str]:
    describe = getattr(ctypes.CDLL(str(path)), function)
    describe.restype = ctypes.c_char_p
    return {code: describe(code).decode() for code in codes if describe(code) != describe(NO_CODE)}


def find(folders: list[Path], pattern: str) -> list[Path]:
    return [path for folder in folders for path in sorted(folder.rglob(pattern))] if pattern else []


def update(table: Table, folders: list[Path]) -> None:
    for library, source in SOURCES.items():
        rows = table.setdefault(library, {})
        found = list(from_bindings(source))
        for header in find(folders, source.header):
            found += from_header(header.read_text(errors="replace"), source.success)
        for name, code in found:
            if name not in NOT_CODES:
                rows[name] = code, rows.get(name, (code, ""))[1]
        words = words_from_bindings(library) if library in WORDS_FROM_BINDINGS else {}
        for shared in find(folders, source.shared)[:1]:
            words = words_from_library(shared, source.function, {code for code, _ in rows.values()})
        rows.update({name: (code, words.get(code) or message) for name, (code, message) in rows.items()})
        print(f"{library}: {len(rows)} names; read {len(dict(found))} names and {len(words)} messages", file=sys.stderr)


def read(text: str) -> Table:
    table: Table = {}
    for line in text.splitlines()[1:]:
        library, code, name, *message = line.split("\t")
        table.setdefault(library, {})[name] = int(code), "".join(message)
    return table


def write(table: Table) -> str:
    return HEADING + "".join(
        f"{library}\t{code}\t{name}\t{message}".rstrip() + "\n"
        for library, rows in table.items()
        for name, (code, message) in sorted(rows.items(), key=lambda row: row[1][0])
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="*", type=Path, metavar="FOLDER")
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if the table is out of date")
    options = parser.parse_args()
    before = TABLE.read_text() if TABLE.exists() else ""
    table = read(before)
    update(table, options.folders)
    if not options.check:
        TABLE.write_text(write(table))
    elif news := sorted(set(write(table).splitlines()) - set(before.splitlines())):
        sys.exit("\n".join(["The table lacks these rows:", *news]))


if __name__ == "__main__":
    main()
