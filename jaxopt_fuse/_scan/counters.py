"""Carries that only count."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_fuse._ir import Value, literal


def stride_of(before: Value, after: Value) -> int | None:
    """The constant that each step adds to an integer carry, if that is all it does to it."""
    node = after.node
    if node is None or node.op not in ("add", "sub"):
        return None
    first, second = node.inputs
    if node.op == "add" and second is before:
        first, second = second, first
    is_counter = first is before and jnp.issubdtype(before.dtype, jnp.integer)
    stride = literal(second) if is_counter else None
    return stride if stride is None or node.op == "add" else -stride


def at_each_step(start: Any, stride: int, length: int, reverse: bool) -> Any:
    """What a counter holds when each step begins, laid out as a scan's xs. It may wrap around."""
    start = jnp.asarray(start)
    done = lax.broadcasted_iota(jnp.int32, (length, *start.shape), 0)
    done = length - 1 - done if reverse else done
    return start[None] + done.astype(start.dtype) * np.array(stride).astype(start.dtype)


def at_the_end(start: Any, stride: int, length: int) -> Any:
    return start + np.array(stride * length % 2**64, np.uint64).astype(start.dtype)
