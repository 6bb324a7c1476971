"""Whether the devices have room for a second copy of some arrays."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxopt_fuse._host.arguments import is_concrete

_NEGLIGIBLE_SHARE = 1 / 200  # of a device's memory


def has_room(arrays: Sequence[Any], scratch_bytes: Callable[[], int] = int) -> bool:
    """Whether copies of `arrays` fit beside a program's scratch memory. True where nobody knows."""
    first = next(filter(is_concrete, arrays), None)
    if first is None or memory_of(next(iter(first.sharding.addressable_devices))) is None:
        return True
    needs: collections.Counter[Any] = collections.Counter()
    for array in filter(is_concrete, arrays):
        sharding = array.sharding
        if sharding.memory_kind == "device":
            size = math.prod(sharding.shard_shape(array.shape)) * array.dtype.itemsize
            needs.update(dict.fromkeys(sharding.addressable_devices, size))

    def fit(scratch: int) -> bool:
        memories = ((need, memory_of(device)) for device, need in needs.items())
        return all(x is None or x[0] + need + scratch <= x[1] for need, x in memories)

    limits = ((need, memory_of(device)) for device, need in needs.items())
    if all(x is None or need <= _NEGLIGIBLE_SHARE * x[1] for need, x in limits):
        return True
    scratch = scratch_bytes()
    if fit(scratch):
        return True
    jax.block_until_ready(arrays)  # the call that made them may still hold its own scratch
    return fit(scratch)


def memory_of(device: Any) -> tuple[int, int] | None:
    """The bytes in use on `device`, and its limit. A CPU has none."""
    stats = device.memory_stats() or {}
    return (stats["bytes_in_use"], stats["bytes_limit"]) if stats.get("bytes_limit") else None


def is_out_of_memory(error: Exception) -> bool:
    return "RESOURCE_EXHAUSTED" in str(error)
