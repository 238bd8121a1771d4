"""Views of JAX arrays, shard by shard."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import jax
import numpy as np

from tensorsan import formats
from tensorsan._views import dlpack
from tensorsan._views.foreign import Foreign, Library, Region
from tensorsan._views.numpy_arrays import adapt_array
from tensorsan._views.piece import Array, HasKernel, NoDataError, Part, Whole, placed
from tensorsan._views.replicas import Replica
from tensorsan.formats import Format


class _Jax(Library):
    def working_on(self, array: Any) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def patterns(self, array: Any, region: Region, format: Format) -> list[Any]:
        values = jax.lax.dynamic_slice(array, [s.start for s in region], [s.stop - s.start for s in region])
        if format.name == "bool":
            return [values.astype("int8")]
        parts = [values.real, values.imag] if format.is_complex else [values]
        return [jax.lax.bitcast_convert_type(part, getattr(jax.numpy, f"int{format._part_bits}")) for part in parts]

    def flatten(self, array: Any) -> Any:
        return array.reshape(-1)


_LIBRARY = _Jax(jax.numpy)
_format_of = functools.cache(formats.get)


def adapt(array: Any, has_kernel: HasKernel) -> Array:
    if isinstance(array, jax.core.Tracer):
        raise NoDataError("a JAX tracer holds no data; only ts.check takes one, so use that, or the function's result")
    if array.is_deleted():
        raise NoDataError("this JAX array holds no data: it was deleted or donated")
    if jax.numpy.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    if array.sharding.num_devices == 1:
        return _shard(array, has_kernel)
    # JAX shows the first replica of each shard, but shard_map with check_vma=False can make the others differ.
    parts: list[Part] = []
    starts = set()
    for shard in array.addressable_shards:
        start = tuple(axis.start or 0 for axis in shard.index)
        label = f" (replica on {shard.device})" if start in starts else ""
        starts.add(start)
        for part in placed(_shard(shard.data, has_kernel), origin=start):
            parts.append(Replica(part.piece, part.place, label, start))
    kind = "" if array.is_fully_replicated else "sharded" if array.is_fully_addressable else "this process's shards"
    return Whole(tuple(parts), array.shape, kind)


def _shard(data: Any, has_kernel: HasKernel) -> Array:
    format, (device,) = _format_of(data.dtype), data.devices()
    # JAX packs formats of under 8 bits on some devices and not on others, and does not say which.
    if format.bits >= 8:
        if device.platform == "cpu" and has_kernel("cpu"):
            return adapt_array(np.asarray(data))
        if device.platform == "gpu" and data.__dlpack_device__()[0] in dlpack.ON_CUDA and has_kernel("cuda"):
            return dlpack.adapt(data)
    return Foreign(data, _LIBRARY, format, data.shape, device.platform)
