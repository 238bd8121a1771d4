"""Tells whether a CUDA graph is being captured in a context, which waiting for that context would spoil.

The driver answers only for one stream at a time. An event in each graph would make the wait needless, but the body of
a conditional node, as of `torch.cond`, may not hold one.
"""

import sys
from collections.abc import Iterator
from typing import Any

from cuda.bindings import driver

from tensorsan._census.driver_calls import call


class Captures:
    """Of one context, which must be current."""

    def __init__(self, gpu: int) -> None:
        self._gpu = gpu
        self._followers: dict[int, Any] = {}
        """For a stream that was being captured: one of our own, which can be asked after that one is destroyed."""

    def follow(self, stream: int) -> None:
        """Fork a stream from this one and join it again. That adds no node, and it is captured until the end."""
        if stream in self._followers and _is_capturing(self._followers[stream]):
            return
        if ended := [key for key, follower in self._followers.items() if not _is_capturing(follower)]:
            follower = self._followers.pop(stream if stream in ended else ended[0])
        else:
            follower = call(driver.cuStreamCreate, driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        self._followers[stream] = follower
        for first, second in ((stream, follower), (follower, stream)):
            event = call(driver.cuEventCreate, driver.CUevent_flags.CU_EVENT_DISABLE_TIMING)
            call(driver.cuEventRecord, event, first)
            call(driver.cuStreamWaitEvent, second, event, 0)
            call(driver.cuEventDestroy, event)

    def any_under_way(self) -> bool:
        # The legacy stream answers for every stream that was not made non-blocking.
        streams = (driver.CU_STREAM_LEGACY, *self._followers.values(), *self._streams_of_libraries())
        return any(map(_is_capturing, streams))

    def _streams_of_libraries(self) -> Iterator[int]:
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            yield torch.cuda.current_stream(self._gpu).cuda_stream
            # Any thread's `torch.cuda.graph` uses this one, unless it is given another.
            usual = getattr(torch.cuda.graph, "default_capture_stream", None)
            if usual is not None and usual.device.index == self._gpu:
                yield usual.cuda_stream
        if cupy := sys.modules.get("cupy"):
            yield cupy.cuda.get_current_stream(self._gpu).ptr


def _is_capturing(stream: object) -> bool:
    status, capture = driver.cuStreamIsCapturing(stream)
    if status:  # any other error is left to the wait, which reports it
        return bool(status == driver.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)
    return bool(capture != driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE)
