from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from tensorsan._census.codes import Counts

COUNT_ADDRESS: int
"""Of a `CountOnCpu` function, as `native/api.h` declares it."""

def count(
    address: int,
    code: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    band: tuple[int, int] | None = None,
    offset: int = 0,
    indirect: bool = False,
) -> Counts: ...
def use_counts_type(kind: type[Counts], /) -> None: ...
def crc32(address: int, size: int, crc: int = 0, widest: int = 256) -> int: ...
def crc32_combine(first: int, second: int, second_size: int, /) -> int: ...
def instruction_sets() -> list[str]: ...
def use_instruction_set(name: str, /) -> None: ...
def limit_threads(count: int, /) -> None: ...
def thread_limit() -> int: ...

class Gpu:
    def __init__(
        self,
        functions: Sequence[int],
        context: int,
        multiprocessors: int,
        overlaps_launches: bool,
        load_kernel: Callable[[int, int], int],
        fail: Callable[[str, int], object],
        /,
    ) -> None: ...
    def is_capturing(self, stream: int, /) -> bool: ...

class Queue:
    CAPACITY: ClassVar[int]
    DEVICE_BYTES: ClassVar[int]
    HOST_BYTES: ClassVar[int]
    def __init__(self, gpu: Gpu, device_memory: int, host_memory: int, /) -> None: ...
    def put(
        self,
        address: int,
        code: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        stream: int,
        proof: tuple[int, int, float, float, float, float] | None = None,
    ) -> int: ...
    def put_many(self, requests: list[Any], stream: int, alarm: int = 0, limit: float = ...) -> int: ...
    def take(self) -> list[Counts]: ...
    def wait(self, seconds: float, /) -> bool: ...
    def addresses(self) -> tuple[int, int, int]:
        """Of the queue, and of its `PutInQueue` and `TakeFromQueue` functions."""
    def outstanding(self) -> int: ...
    def restart(self) -> None: ...

class Watches:
    CAPACITY: ClassVar[int]
    DEVICE_BYTES: ClassVar[int]
    HOST_BYTES: ClassVar[int]
    def __init__(self, gpu: Gpu, device_memory: int, host_memory: int, /) -> None: ...
    def put_many(self, requests: list[Any], stream: int, subnormal_too: bool, /) -> int | None: ...
    def news(self) -> list[tuple[int, int, int, Counts]]: ...

class GraphCensuses:
    SLOT_BYTES: ClassVar[int]
    RESULT_BYTES: ClassVar[int]
    def __init__(self, gpu: Gpu, /) -> None: ...
    def put_many(self, requests: list[Any], stream: int, slots: int, results: int, /) -> None: ...
    def counts(self, results: bytes, number: int, /) -> Counts: ...
    def signs(self, results: bytes, limit: float, /) -> bytes:
        """A byte for each census. Its bits: NaN, +Inf, -Inf, nothing finite, at the maximum, max_abs * size > limit."""

class SketchRing:
    CAPACITY: ClassVar[int]
    SLOT_BYTES: ClassVar[int]
    RESULT_BYTES: ClassVar[int]
    def __init__(
        self, gpu: Gpu, device_memory: int, host_memory: int, capacity: int, ensure_alive: Callable[[], None], /
    ) -> None: ...

class Sketches:
    def __init__(
        self, codes: Mapping[str, int], ring_of: Callable[[int], SketchRing], capturing_error: type[Exception], /
    ) -> None: ...
    def add_strided(
        self,
        address: int,
        dtype: str,
        shape: Sequence[int],
        strides: Sequence[int],
        device: int,
        stream: int,
        floor: float = ...,
    ) -> int: ...
    def _add_coded(
        self,
        address: int,
        code: int,
        shape: Sequence[int],
        strides: Sequence[int],
        offset: int,
        device: int,
        stream: int,
        floor: float,
        /,
    ) -> int: ...
    def _slots(self) -> int: ...
    def _read(self, first: int, count: int, address: int, /) -> None:
        """Copy sketches to an address, once they have arrived."""
