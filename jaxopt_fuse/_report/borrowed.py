"""Finds the arrays on a CPU that share their memory with NumPy, which XLA will not write to.

JAX does not say which they are, so this looks for a NumPy array at the same address.
"""

import gc
import inspect
import sys
import traceback
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np

from jaxopt_fuse._host.arguments import is_concrete


def shared_with_numpy(leaves: Mapping[int, Any]) -> set[int]:
    """The keys of those `leaves` that lie inside a NumPy array which Python still refers to."""
    addresses = {
        key: [shard.data.unsafe_buffer_pointer() for shard in leaf.addressable_shards]
        for key, leaf in leaves.items()
        if is_concrete(leaf) and leaf.size and next(iter(leaf.devices())).platform == "cpu"
    }
    if not addresses:
        return set()
    bounds = [np.lib.array_utils.byte_bounds(array) for array in _numpy_arrays()]
    starts, stops = np.array(bounds, np.uint64).reshape(-1, 2).T
    return {
        key
        for key, places in addresses.items()
        if any(np.any((starts <= place) & (place < stops)) for place in places)
    }


def _numpy_arrays() -> Iterator[np.ndarray]:
    """The collector lists no array, nor a container of nothing else, nor a running frame's."""
    # A module's dict is listed by itself. Asking `_asyncio` for its referents frees objects twice
    # in early releases of Python 3.12 (CPython's gh-122695).
    holders = [x for x in gc.get_objects() if not issubclass(type(x), ModuleType)]
    found = [*gc.get_referents(*holders), *_local_variables()]
    seen: dict[int, Any] = {}  # shared tuples can have exponentially many paths
    while found:
        kinds = set(map(type, found))
        arrays = {kind for kind in kinds if issubclass(kind, np.ndarray)}
        wanted = arrays | {dict, tuple}
        new = {id(x): x for x in found if type(x) in wanted and id(x) not in seen}
        seen |= new
        yield from (np.asarray(x) for x in new.values() if type(x) in arrays)
        found = gc.get_referents(*(x for x in new.values() if not gc.is_tracked(x)))


def _local_variables() -> Iterator[Any]:
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            variables = frame.f_locals
            yield from list(variables.values())
            if sys.version_info < (3, 13):  # a copy, which would keep the caller's arrays alive
                variables.clear()
