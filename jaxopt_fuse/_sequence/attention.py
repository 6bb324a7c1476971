"""Attention over padded batches."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxopt_fuse._sequence import cudnn
from jaxopt_fuse._sequence.lengths import (
    Lengths,
    check_lengths,
    clamp_lengths,
    fill_padding,
    positions,
    valid_steps,
)
from jaxopt_fuse._sequence.substitute import substitute


def sequence_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    lengths: Lengths | None = None,
    *,
    key_lengths: Lengths | None = None,
    is_causal: bool = False,
) -> jax.Array:
    """Compute `softmax(query @ key.T / sqrt(H)) @ value` over the valid steps of each row.

    Uses cuDNN's fused attention, which skips the padding, where it applies, and XLA elsewhere.

    Args:
        query: Shape `(B, T, N, H)`, or `(T, N, H)` for one sequence with scalar lengths.
        key: Shape `(B, S, K, H)` or `(S, K, H)`, where `K` divides `N`.
        value: Like `key`.
        lengths: The number of valid queries in each row; `None` means `T`.
        key_lengths: The number of valid keys and values in each row; `None` means `lengths`.
        is_causal: Whether query `t` sees only keys up to `t`.

    Returns:
        An array like `query`, zero at padded queries and in rows without a valid key.

    Raises:
        TypeError: If the three arrays don't share one floating dtype, or lengths are boolean.
        ValueError: If a shape doesn't fit, or a length given on the host is out of range.

    Example:
        >>> x = jnp.array([2.0, jnp.nan]).reshape(1, 2, 1, 1)
        >>> jf.sequence_attention(x, x, x, [1]).ravel().tolist()
        [2.0, 0.0]
    """
    query, key, value = jnp.asarray(query), jnp.asarray(key), jnp.asarray(value)
    _check_operands(query, key, value)
    if query.ndim == 3:
        lengths, key_lengths = _as_one_row(lengths), _as_one_row(key_lengths)
        batch = (query[None], key[None], value[None])
        return sequence_attention(*batch, lengths, key_lengths=key_lengths, is_causal=is_causal)[0]

    query_steps = _checked(lengths, query, "lengths")
    if key_lengths is None:
        key_steps = _checked(lengths, key, "key_lengths (by default lengths)")
    else:
        key_steps = _checked(key_lengths, key, "key_lengths")
    return _attention(query, key, value, query_steps, key_steps, bool(is_causal))


def _check_operands(query: jax.Array, key: jax.Array, value: jax.Array) -> None:
    if not (query.dtype == key.dtype == value.dtype and jnp.issubdtype(key.dtype, jnp.floating)):
        raise TypeError(
            "query, key and value must share one floating dtype, got "
            f"{query.dtype}, {key.dtype} and {value.dtype}."
        )
    fits = (
        query.ndim in (3, 4)
        and key.ndim == query.ndim
        and key.shape == value.shape
        and key.shape[:-3] == query.shape[:-3]
        and key.shape[-1] == query.shape[-1]
    )
    if not fits:
        raise ValueError(
            "query must be (B, T, N, H), and key and value both (B, S, K, H), got "
            f"{query.shape}, {key.shape} and {value.shape}."
        )
    if not key.shape[-2] or query.shape[-2] % key.shape[-2]:
        raise ValueError(
            f"The {query.shape[-2]} heads of query must be a multiple of the {key.shape[-2]} of "
            "key. The layout is (batch, time, heads, head size)."
        )


def _as_one_row(lengths: Lengths | None) -> Lengths | None:
    if lengths is None or isinstance(lengths, list | tuple):
        return lengths
    return lengths.ravel() if isinstance(lengths, jax.Array) else np.ravel(np.asarray(lengths))


def _checked(lengths: Lengths | None, x: jax.Array, name: str) -> jax.Array | np.ndarray:
    if lengths is None:
        lengths = np.full(x.shape[0], x.shape[1])
    return check_lengths(lengths, x.shape, 1, name=name, suggest_axis=False)


@functools.partial(jax.jit, static_argnums=5)
def _attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    lengths: ArrayLike,
    key_lengths: ArrayLike,
    is_causal: bool,
) -> jax.Array:
    lengths = clamp_lengths(lengths, query.shape[1])
    key_lengths = clamp_lengths(key_lengths, key.shape[1])
    # A zero weight does not stop a NaN, in XLA's matmuls or in cuDNN's tiles: clear the padding.
    query = fill_padding(query, lengths, 1)
    key, value = fill_padding(key, key_lengths, 1), fill_padding(value, key_lengths, 1)
    attend = functools.partial(_xla_attention, is_causal=is_causal)
    if cudnn.applies(query, key, value, is_causal):
        fused = functools.partial(cudnn.attention, is_causal=is_causal)
        attend = functools.partial(substitute, attend, fused, cudnn.PLATFORM)
    # An empty row attends to one cleared step instead, which gives zeros and no empty softmax.
    output = attend((query, key, value), (jnp.maximum(lengths, 1), jnp.maximum(key_lengths, 1)))
    return fill_padding(output, lengths, 1)


def _xla_attention(
    operands: tuple[jax.Array, ...], lengths: tuple[jax.Array, ...], *, is_causal: bool
) -> jax.Array:
    query, key, value = operands
    batch, steps, heads, size = query.shape
    key_heads = key.shape[2]
    grouped = query.reshape(batch, steps, key_heads, heads // key_heads, size)
    wide = jnp.float32 if query.dtype.itemsize < 4 else query.dtype
    scores = jnp.einsum("btkgh,bskh->bkgts", grouped, key, preferred_element_type=wide)
    scores = _hide_keys(scores / math.sqrt(size), lengths[1], is_causal)
    weights = jax.nn.softmax(scores, axis=-1).astype(value.dtype)
    return jnp.einsum("bkgts,bskh->btkgh", weights, value).reshape(query.shape)


@functools.partial(jax.checkpoint, static_argnums=2, prevent_cse=False)
def _hide_keys(scores: jax.Array, key_lengths: jax.Array, is_causal: bool) -> jax.Array:
    """Set the `(B, K, G, T, S)` scores of unseen keys to -inf, keeping no mask for the backward."""
    seen = valid_steps(key_lengths, (scores.shape[0], scores.shape[4]), 1)[:, None, None, None, :]
    if is_causal:
        seen &= positions(scores.shape, 4) <= positions(scores.shape, 3)
    return jnp.where(seen, scores, -jnp.inf)
