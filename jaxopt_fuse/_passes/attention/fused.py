"""A match as a call of cuDNN, with what the user's code gave to queries that see no key."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_fuse._passes.attention.axes import FEATURES, Named, arrange
from jaxopt_fuse._passes.attention.constants import Band
from jaxopt_fuse._passes.attention.keys import seen_first
from jaxopt_fuse._passes.attention.layout import Layout
from jaxopt_fuse._passes.attention.match import Match, Role
from jaxopt_fuse._passes.attention.terms import Arrays, Blind, Terms, find_blind

IMPLEMENTATION: Any = "cudnn"


class Fused:
    """`layout` is that of one device's share.

    Attributes:
      operands: All that `compute` may read.
    """

    def __init__(self, found: Match, terms: Terms, layout: Layout) -> None:
        self._found, self._terms, self._layout = found, terms, layout
        self.operands: dict[Role, Named] = {**found.operands, **terms.operands}  # type: ignore[dict-item]
        if found.gate is not None:
            self.operands["gate"] = found.gate
        self._scale = math.prod(found.scales.values(), start=1.0)

    def compute(self, wanted: Sequence[tuple[Role, Named]], arrays: Arrays) -> list[Any]:
        """The output; or the gradients, if `arrays` has the cotangent.

        Where both are needed, both make the very same forward call, which XLA merges.
        """
        roles = ("query", "key", "value", *self._terms.learned)
        attend = lambda moving: self._gated({**arrays, **dict(zip(roles, moving, strict=True))})  # noqa: E731
        primals = [arrays[role] for role in roles]
        if all(role == "output" for role, _ in self._found.results):
            output = attend(primals)
        else:
            output, pull_back = jax.vjp(attend, primals)
        if "cotangent" not in arrays:
            return [self._layout.split(output, like) for _, like in wanted]
        cotangent = self._merged(arrays, "cotangent").astype(output.dtype)
        gradients = dict(zip(roles, *pull_back(cotangent), strict=True))
        for role, scale in self._found.scales.items():  # the user's nodes multiply by it again
            gradients[role] = gradients[role].astype(jnp.float32) / scale
        return [arrange(gradients[x], self.operands[x].names, like.names) for x, like in wanted]

    def _merged(self, arrays: Arrays, role: Role) -> Any:
        like, layout = self.operands[role], self._layout
        axes = layout.of_operand(like) if FEATURES in like.names else layout.of_scores
        return layout.merged(arrays[role], like, axes)

    def _gated(self, arrays: Arrays) -> Any:
        output = self._attend(arrays)
        if self._found.gate is None:
            return output
        gate = self._merged(arrays, "gate").swapaxes(1, 2).astype(jnp.float32)
        return (output * gate).astype(output.dtype)

    def _attend(self, arrays: Arrays) -> Any:
        query, key, value = (self._merged(arrays, role) for role in ("query", "key", "value"))
        terms = {n: self._merged(arrays, n) for n in self._terms.operands}
        scale, bias, seen = self._terms.combine(terms)
        scaled = query if isinstance(scale, float) else (query * scale).astype(query.dtype)
        factor = self._scale * (scale if isinstance(scale, float) else 1.0)
        call = functools.partial(_call, scaled, scale=factor, band=self._terms.band)
        if not self._terms.has_array:
            return call(key, value)
        is_blind, bias = find_blind(bias, seen)
        if self._terms.hides_only_keys:
            kept = jnp.broadcast_to((seen | is_blind)[:, 0, 0], key.shape[:2])
            output = call(*seen_first(kept, key, value))
        elif bias is None:
            output = call(key, value, seen=seen | is_blind)
        else:
            output = call(key, value, bias=bias.astype(key.dtype))
        if self._terms.blind is Blind.NEVER:
            return output
        is_blind = is_blind.swapaxes(1, 2)
        if self._terms.blind is Blind.EVENLY:
            weights = jnp.where(is_blind, self._terms.blind_weight, 0)
            return jnp.where(is_blind, self._evenly(weights, factor, scaled, key, value), output)

        @jax.checkpoint
        def if_any(*operands: Any) -> Any:
            skip = lambda query, *_: jnp.zeros_like(query)  # noqa: E731
            return lax.cond(is_blind.any(), self._as_written, skip, *operands)

        return jnp.where(is_blind, if_any(query, key, value, terms), output)

    def _evenly(self, weights: Any, scale: float, query: Any, key: Any, value: Any) -> Any:
        """The mean of the values.

        A mask that is added passes a gradient to the scores that it hides. Where weights are even,
        that is the gradient of `q @ (k.T @ (v - mean(v)))`, which has no scores.
        """
        if self._terms.blind_weight == 0:
            return jnp.zeros((), value.dtype)
        total = value.astype(jnp.float32).sum(1, keepdims=True)
        mean = weights * self._for_each_query_head(total)
        if any(change.is_added for change in self._terms.changes):
            # Sums over all the steps would overflow float16.
            dtype = jnp.float32 if value.dtype == jnp.float16 else value.dtype
            centred = lax.stop_gradient(value - total / value.shape[1]).astype(dtype)
            summary = jnp.einsum("bsnh,bsng->bhng", key.astype(dtype), centred)
            query = query.astype(dtype)
            linear = jnp.einsum("btnh,bhng->btng", query, self._for_each_query_head(summary))
            mean += _only_derivative(scale * weights * linear)
        return mean.astype(value.dtype)

    def _for_each_query_head(self, array: Any) -> Any:
        return jnp.repeat(array, self._layout.size(self._layout.groups), 2)

    def _as_written(self, query: Any, key: Any, value: Any, terms: Arrays) -> Any:
        """The user's arithmetic. A row at a time, to spare memory."""
        key, value = map(self._for_each_query_head, (key, value))

        @jax.checkpoint
        def row(number: Any) -> Any:
            dtype = self._found.scores.value.dtype
            scores = self._scale * jnp.einsum(
                "tnh,snh->nts", query[number], key[number], preferred_element_type=dtype
            )
            of_row = {n: term[number % len(term)] for n, term in terms.items()}
            weights = self._terms.weights_as_written(scores, of_row).astype(value.dtype)
            return jnp.einsum("nts,snh->tnh", weights, value[number])

        return lax.map(row, jnp.arange(len(query)))


@jax.custom_jvp
def _only_derivative(array: Any) -> Any:
    return jnp.zeros_like(array)


_only_derivative.defjvps(lambda tangent, *_: tangent)


def _call(
    query: Any,
    key: Any,
    value: Any,
    lengths: Any = None,
    *,
    scale: float,
    band: Band | None,
    bias: Any = None,
    seen: Any = None,
) -> Any:
    """JAX differentiates cuDNN's attention only over even numbers of steps.

    Unless it is given lengths, cuDNN's backward pass on sm_90 takes the keys that are missing from
    a half-filled tile of 128 for zeros. Beside scores under -88 their weights overflow, to NaN.
    """
    (rows, steps, *_), key_steps = query.shape, key.shape[1]
    if lengths is None and (key_steps % 2 or (key_steps % 128 == 64 and band is None)):
        lengths = jnp.full(rows, key_steps, jnp.int32)

    def even(array: Any, *axes: int) -> Any:
        return jnp.pad(array, [(0, n % 2 if i in axes else 0) for i, n in enumerate(array.shape)])

    def whole(term: Any) -> Any:
        if term is None:
            return None
        return even(jnp.broadcast_to(term, (*term.shape[:2], steps, key_steps)), 2, 3)

    return jax.nn.dot_product_attention(
        even(query, 1),
        even(key, 1),
        even(value, 1),
        bias=whole(bias),
        mask=None if seen is None else ~whole(~seen),
        scale=scale,
        is_causal=band is not None,
        key_value_seq_lengths=lengths,
        local_window_size=(band.window - 1, 0) if band is not None and band.window else None,
        implementation=IMPLEMENTATION,
    )[:, :steps]
