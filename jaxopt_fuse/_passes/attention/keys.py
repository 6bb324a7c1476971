"""A mask over the keys alone, as lengths: cuDNN then reads no mask and skips what is hidden.

Attention does not depend on the order of its keys, so those that are seen can move to the front.
"""

from typing import Any

import jax
import jax.numpy as jnp

_MOST_COMPARED = 1024  # keys; up to here, one kernel that compares all pairs stands in for a sort


def seen_first(seen: Any, *arrays: Any) -> tuple[Any, ...]:
    """`arrays` with the keys that are seen first, and then how many each row has.

    `seen` is `(rows, keys)`, with a key in each row. The arrays have heads and features after that.
    """
    so_far = jnp.cumsum(seen, 1, dtype=jnp.int32)
    lengths = so_far[:, -1]
    # The places that are left over repeat the last key, which is then in the cache.
    places = jnp.minimum(jnp.arange(seen.shape[1], dtype=jnp.int32)[None], lengths[:, None] - 1)
    if seen.shape[1] <= _MOST_COMPARED:
        sources = (so_far[:, None] <= places[..., None]).sum(2, dtype=jnp.int32)
    else:
        sources = jnp.take_along_axis(jnp.argsort(~seen, 1), places, 1, mode="promise_in_bounds")
    return *(_moved(x, sources, jnp.maximum(so_far - 1, 0), seen) for x in arrays), lengths


@jax.custom_vjp
def _moved(array: Any, sources: Any, places: Any, seen: Any) -> Any:
    return _take(array, sources)


def _move_back(saved: tuple[Any, Any], cotangent: Any) -> tuple[Any, ...]:
    """With no scatter, and without reading what cuDNN has left beyond the lengths."""
    places, seen = saved
    return jnp.where(seen[..., None, None], _take(cotangent, places), 0), None, None, None


_moved.defvjp(lambda array, sources, *saved: (_take(array, sources), saved), _move_back)


def _take(array: Any, steps: Any) -> Any:
    return jnp.take_along_axis(array, steps[..., None, None], 1, mode="promise_in_bounds")
