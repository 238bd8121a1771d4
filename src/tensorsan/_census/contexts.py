"""Finds the CUDA context that owns memory or a stream, and gives it a number."""

from functools import cache
from typing import Any

from cuda.bindings import driver

from tensorsan._census.driver_calls import call, made_current

_Pointer = driver.CUpointer_attribute

# A GPU's number stands for its primary context. Any other context gets a number from here up.
_FIRST_OTHER_CONTEXT = 1 << 16
_other_contexts: dict[int, tuple[int, Any]] = {}
"""By number: the GPU and the context."""


def device_of(address: int) -> int | None:
    """Return the number of the context that owns the memory, or None if CUDA does not know the address."""
    status, index = driver.cuPointerGetAttribute(_Pointer.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address)
    if status:
        return None
    status, context = driver.cuPointerGetAttribute(_Pointer.CU_POINTER_ATTRIBUTE_CONTEXT, address)
    if status or not int(context):
        # Memory from a pool, or mapped by hand, belongs to no context. Its writers run in the current one.
        number = current()
        return number if number is not None and gpu_of(number) == index else int(index)
    return _number_of(int(index), context)


def current() -> int | None:
    context = call(driver.cuCtxGetCurrent)
    return _number_of(int(call(driver.cuCtxGetDevice)), context) if int(context) else None


def device_of_stream(stream: int) -> int:
    """Return the number of the context in which a stream was made."""
    context = call(driver.cuStreamGetCtx, stream)
    with made_current(context):
        index = int(call(driver.cuCtxGetDevice))
    return _number_of(index, context)


def is_shared(address: int) -> bool:
    """Whether the memory is pinned on the host or managed, and so as near to one GPU as to another."""
    kind = call(driver.cuPointerGetAttribute, _Pointer.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address)
    managed = call(driver.cuPointerGetAttribute, _Pointer.CU_POINTER_ATTRIBUTE_IS_MANAGED, address)
    return bool(managed) or int(kind) == int(driver.CUmemorytype.CU_MEMORYTYPE_HOST)


def can_read(number: int, address: int) -> bool:
    with made_current(gpu_and_context(number)[1]):
        return not driver.cuPointerGetAttribute(_Pointer.CU_POINTER_ATTRIBUTE_DEVICE_POINTER, address)[0]


def gpu_of(number: int) -> int:
    return _other_contexts[number][0] if number in _other_contexts else number


def _number_of(index: int, context: Any) -> int:
    if int(context) == int(primary_context(index)):
        return index
    # A new context may get the handle of a destroyed one, but never its id.
    number = _FIRST_OTHER_CONTEXT + int(call(driver.cuCtxGetId, context))
    _other_contexts.setdefault(number, (index, context))
    return number


def gpu_and_context(number: int) -> tuple[int, Any]:
    return _other_contexts.get(number) or (number, primary_context(number))


@cache
def primary_context(index: int) -> Any:
    call(driver.cuInit, 0)
    return call(driver.cuDevicePrimaryCtxRetain, index)
