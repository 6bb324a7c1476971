"""Attention over padded, masked and packed batches."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxopt_fuse._host.arguments import as_flag, as_jax_array
from jaxopt_fuse._sequence import cudnn
from jaxopt_fuse._sequence.indexing import valid_only
from jaxopt_fuse._sequence.lengths import Lengths, as_array, clamp_lengths
from jaxopt_fuse._sequence.padding import (
    PerStep,
    check_per_step,
    check_valid,
    clamp,
    fill_padding,
    is_mask,
    leading,
    positions,
    valid_steps,
)
from jaxopt_fuse._sequence.substitute import Arrays, substitute


def sequence_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    lengths: Lengths | None = None,
    *,
    key_lengths: Lengths | None = None,
    mask: PerStep | None = None,
    key_mask: PerStep | None = None,
    segment_ids: PerStep | None = None,
    is_causal: bool = False,
) -> jax.Array:
    """Compute `softmax(query @ key.T / sqrt(H)) @ value` over the valid steps of each row.

    Uses cuDNN's fused attention, which skips the padding, where it applies, and XLA elsewhere.
    Masks and segments always use XLA.

    Args:
        query: Shape `(B, T, N, H)`, or `(T, N, H)` for one sequence, with no `B` anywhere.
        key: Shape `(B, S, K, H)` or `(S, K, H)`, where `K` divides `N`.
        value: Like `key`.
        lengths: The number of valid queries in each row; `None` means `T`.
        key_lengths: The number of valid keys and values in each row. Without this or `key_mask`,
            the keys are valid where the queries are.
        mask: In place of `lengths`, `(B, T)` booleans that are true at the valid queries.
        key_mask: In place of `key_lengths`, `(B, S)` booleans.
        segment_ids: `(B, T)` integers, where `S` is `T`. A query sees only the keys with its id.
        is_causal: Whether query `t` sees only keys up to `t`.

    Returns:
        An array like `query`, zero at padded queries and at those that see no valid key.

    Raises:
        TypeError: If the three arrays don't share one floating dtype, lengths are boolean, a mask
            is not, or `segment_ids` are not integers.
        ValueError: If a shape doesn't fit, a length given on the host is out of range, or the
            queries or the keys have both lengths and a mask.

    Example:
        >>> x = jnp.array([2.0, jnp.nan]).reshape(1, 2, 1, 1)
        >>> jf.sequence_attention(x, x, x, [1]).ravel().tolist()
        [2.0, 0.0]
    """
    query, key, value = map(as_jax_array, (query, key, value), ("query", "key", "value"))
    is_causal = as_flag(is_causal, "is_causal")
    _check_operands(query, key, value)
    if query.ndim == 3:
        return sequence_attention(
            query[None],
            key[None],
            value[None],
            _as_one_row(lengths),
            key_lengths=_as_one_row(key_lengths),
            mask=_with_row_axis(mask, "mask"),
            key_mask=_with_row_axis(key_mask, "key_mask"),
            segment_ids=_with_row_axis(segment_ids, "segment_ids"),
            is_causal=is_causal,
        )[0]

    queries = check_valid(lengths, mask, query.shape, 1, suggest_axis=False)
    names = "key_lengths", "key_mask"
    if key_lengths is None and key_mask is None:
        if mask is not None:
            _check_same_steps(query, key, "mask", "Give the keys a key_mask or key_lengths.")
        key_lengths, key_mask, names = lengths, mask, ("key_lengths (by default lengths)", "mask")
    keys = check_valid(key_lengths, key_mask, key.shape, 1, names=names, suggest_axis=False)
    segments = None if segment_ids is None else _checked_segments(segment_ids, query, key)
    if is_mask(queries) or is_mask(keys) or segments is not None:
        return _masked_attention(query, key, value, queries, keys, segments, is_causal)
    return _attention(query, key, value, queries, keys, is_causal)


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


def _with_row_axis(given: PerStep | None, name: str) -> PerStep | None:
    if given is None:
        return None
    array = as_array(given, name, "one entry per step")
    return array[None] if array.ndim == 1 else array


def _check_same_steps(query: jax.Array, key: jax.Array, name: str, fix: str) -> None:
    if query.shape[1] != key.shape[1]:
        raise ValueError(
            f"{name} cannot describe both the {query.shape[1]} steps of query and the "
            f"{key.shape[1]} of key. {fix}"
        )


def _checked_segments(ids: PerStep, query: jax.Array, key: jax.Array) -> jax.Array | np.ndarray:
    array = as_array(ids, "segment_ids", "one integer per step and row")
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(
            f"segment_ids must be integers, got dtype {array.dtype}. Cast ids with .astype(int); "
            "if these flag the start of each segment, take their cumulative sum over time."
        )
    check_per_step(array, query.shape, 1, "segment_ids")
    _check_same_steps(query, key, "segment_ids", "Give each segment its own row, with a key_mask.")
    return array


@functools.partial(jax.jit, static_argnums=5)
def _attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    lengths: ArrayLike,
    key_lengths: ArrayLike,
    is_causal: bool,
) -> jax.Array:
    operands = query, key, value
    counts = clamp_lengths(lengths, query.shape[1]), clamp_lengths(key_lengths, key.shape[1])
    plain = functools.partial(_guarded, _xla_attention, _clear, is_causal)
    if not cudnn.applies(*operands, is_causal, *counts):
        return plain(operands, counts)
    fused = functools.partial(_guarded, cudnn.attention, _clear_unread, is_causal)
    return substitute(plain, fused, cudnn.PLATFORM, operands, counts)


def _guarded(
    attend: Callable[..., jax.Array],
    clear: Callable[[jax.Array, jax.Array], jax.Array],
    is_causal: bool,
    operands: Arrays,
    lengths: Arrays,
) -> jax.Array:
    """A zero weight stops no NaN, in XLA's matmuls or in cuDNN's tiles: clear the padding."""
    (query, key, value), (queries, keys) = operands, lengths
    cleared = clear(query, queries), clear(key, keys), clear(value, keys)
    # An empty row attends to one cleared step instead, which gives zeros and no empty softmax.
    output = attend(cleared, tuple(jnp.maximum(n, 1) for n in lengths), is_causal=is_causal)
    return clear(output, queries)


def _clear(x: jax.Array, lengths: jax.Array) -> jax.Array:
    return fill_padding(x, lengths, 1)


@jax.custom_vjp
def _clear_unread(x: jax.Array, lengths: jax.Array) -> jax.Array:
    return _clear(valid_only(x, lengths, 1), lengths)


_clear_unread.defvjp(
    lambda x, lengths: (_clear_unread(x, lengths), lengths),
    lambda lengths, cotangent: (_clear_unread(cotangent, lengths), None),
)


@functools.partial(jax.jit, static_argnums=6)
def _masked_attention(
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    queries: jax.Array,
    keys: jax.Array,
    segments: jax.Array | None,
    is_causal: bool,
) -> jax.Array:
    """Attend where any one query may be left without a key, and not only a whole row."""
    queries = valid_steps(clamp(queries, query.shape[1]), query.shape[:2], 1)
    keys = valid_steps(clamp(keys, key.shape[1]), key.shape[:2], 1)
    shape = len(query), 1, 1, query.shape[1], key.shape[1]

    def sees_any(keys: jax.Array) -> jax.Array:
        return _seen(shape, keys, is_causal, segments).any((1, 2, 4))

    queries &= sees_any(keys)
    blank = jnp.zeros((), query.dtype)
    if segments is not None:
        # A NaN would cross into other segments through their zero weights. So it is cleared like
        # padding, and the queries that would have read it are given 0 / 0.
        is_finite = _is_finite(key) & _is_finite(value)
        spoiled = queries & (sees_any(keys & ~is_finite) | ~_is_finite(query))
        queries, keys = queries & ~spoiled, keys & is_finite
        blank /= leading(~spoiled, 4).astype(query.dtype)
    operands = fill_padding(query, queries, 1), *(fill_padding(x, keys, 1) for x in (key, value))
    output = _attend(operands, lambda x: _hide_keys(x, keys, is_causal, segments, queries))
    return fill_padding(output, queries, 1, blank)


def _is_finite(x: jax.Array) -> jax.Array:
    return jnp.isfinite(x).all((2, 3))


def _xla_attention(operands: Arrays, lengths: Arrays, *, is_causal: bool) -> jax.Array:
    return _attend(operands, lambda scores: _hide_keys(scores, lengths[1], is_causal))


def _attend(operands: Arrays, hide: Callable[[jax.Array], jax.Array]) -> jax.Array:
    query, key, value = operands
    batch, steps, heads, size = query.shape
    key_heads = key.shape[2]
    grouped = query.reshape(batch, steps, key_heads, heads // key_heads, size)
    wide = jnp.float32 if query.dtype.itemsize < 4 else query.dtype
    scores = jnp.einsum("btkgh,bskh->bkgts", grouped, key, preferred_element_type=wide)
    weights = jax.nn.softmax(hide(scores / math.sqrt(size)), axis=-1).astype(value.dtype)
    return jnp.einsum("bkgts,bskh->btkgh", weights, value).reshape(query.shape)


@functools.partial(jax.checkpoint, static_argnums=2, prevent_cse=False)
def _hide_keys(
    scores: jax.Array,
    keys: jax.Array,
    is_causal: bool,
    segments: jax.Array | None = None,
    queries: jax.Array | None = None,
) -> jax.Array:
    """Set the scores of unseen keys to -inf, keeping no mask of their size for the backward pass.

    Nothing is hidden from a query outside the mask `queries`, so that its softmax is not empty.
    """
    seen = _seen(scores.shape, keys, is_causal, segments)
    if queries is not None:
        seen |= ~queries[:, None, None, :, None]
    return jnp.where(seen, scores, -jnp.inf)


def _seen(
    shape: tuple[int, ...], keys: jax.Array, is_causal: bool, segments: jax.Array | None
) -> jax.Array:
    """Return which keys each query sees, to broadcast against `(B, K, G, T, S)` scores."""
    seen = valid_steps(keys, (shape[0], shape[4]), 1)[:, None, None, None, :]
    if is_causal:
        seen &= positions(shape, 4) <= positions(shape, 3)
    if segments is not None:
        seen &= segments[:, None, None, :, None] == segments[:, None, None, None, :]
    return seen
