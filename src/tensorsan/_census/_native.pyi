from collections.abc import Callable, Sequence
from typing import Any, ClassVar

from tensorsan._census.codes import Counts

def count(
    address: int,
    code: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    band: tuple[int, int] | None = None,
    offset: int = 0,
    indirect: bool = False,
) -> Counts: ...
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
    def put_many(self, requests: list[Any], stream: int, alarm: int = 0) -> int: ...
    def take(self) -> list[Counts]: ...
    def wait(self, seconds: float, /) -> bool: ...
    def outstanding(self) -> int: ...
    def restart(self) -> None: ...

class Watches:
    CAPACITY: ClassVar[int]
    DEVICE_BYTES: ClassVar[int]
    HOST_BYTES: ClassVar[int]
    def __init__(self, gpu: Gpu, device_memory: int, host_memory: int, /) -> None: ...
    def put_many(self, requests: list[Any], stream: int, subnormal_too: bool, /) -> int | None: ...
    def news(self) -> list[tuple[int, int, int, Counts]]: ...
