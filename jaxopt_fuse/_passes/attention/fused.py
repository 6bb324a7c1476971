"""A match as a call of cuDNN, which has a batch, heads, and one bias that holds every mask."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._passes.attention.axes import CAST, FEATURES, Named, arrange
from jaxopt_fuse._passes.attention.constants import Band, Constants, as_band
from jaxopt_fuse._passes.attention.match import Match
from jaxopt_fuse._scan.refusal import Refusal

IMPLEMENTATION: Any = "cudnn"

_HIDING = -1e4  # a score this low has no weight beside any other
_ABSORBING = 1e3  # beside a bias of this size, rounding leaves little of a score

Arrays = Mapping[ir.Value, Any]


@dataclasses.dataclass(frozen=True)
class Layout:
    """Which of the names of a match make the batch and the heads. Grouped queries share a key."""

    batch: Sequence[Hashable]
    heads: Sequence[Hashable]
    groups: Sequence[Hashable]
    queries: Hashable
    keys: Hashable
    sizes: Mapping[Hashable, int]

    @classmethod
    def of(cls, found: Match) -> "Layout":
        query, key = found.operands["query"], found.operands["key"]
        sizes = query.sizes | key.sizes
        order = [x for x in query.sizes if x != FEATURES]
        queries = max(reversed([x for x in order if x not in key.names]), key=sizes.__getitem__)
        shared = [x for x in order if x in key.names]
        heads = [x for x in shared if order.index(x) > order.index(queries)] or shared[1:][-1:]
        groups = [x for x in order if x not in (*shared, queries)]
        return cls([x for x in shared if x not in heads], heads, groups, queries, found.keys, sizes)

    def size(self, names: Sequence[Hashable]) -> int:
        return math.prod(self.sizes[x] for x in names)

    def of_operand(self, array: Named) -> list[Sequence[Hashable]]:
        """The names that make each axis of a query, key or value."""
        if self.keys in array.names:
            return [self.batch, [self.keys], self.heads, [FEATURES]]
        return [self.batch, [self.queries], [*self.heads, *self.groups], [FEATURES]]

    @property
    def of_scores(self) -> list[Sequence[Hashable]]:
        return [self.batch, [*self.heads, *self.groups], [self.queries], [self.keys]]

    def merged(self, array: Any, like: Named, axes: Sequence[Sequence[Hashable]]) -> Any:
        """An axis stays of length one if `like` has none of its names."""
        kept = [[self.sizes[x] if like.present & {*names} else 1 for x in names] for names in axes]
        array = arrange(array, like.names, [x for names in axes for x in names])
        array = jnp.broadcast_to(array, [size for sizes in kept for size in sizes])
        return array.reshape(tuple(map(math.prod, kept)))

    def split(self, array: Any, like: Named) -> Any:
        names = tuple(x for names in self.of_operand(like) for x in names)
        return arrange(array.reshape([self.sizes[x] for x in names]), names, like.names)


class Fused:
    """Raises a `Refusal` if cuDNN cannot do what `found` does.

    Attributes:
      leaves: The values whose arrays `forward` needs. `backward` needs the cotangent too.
    """

    def __init__(self, found: Match, constants: Constants) -> None:
        self.found, self.layout, self._constants = found, Layout.of(found), constants
        self._is_learned = {role for role, _ in found.results if isinstance(role, int)}
        self._fills = self._final_fills()
        if not all(fill <= _HIDING for fill in self._fills):
            raise Refusal("mask-too-weak", f"its mask leaves scores above {_HIDING:,.0f}")
        self._band, self._banded = self._find_band()
        rest = [x for n, x in enumerate(found.changes) if x.operand and n not in self._banded]
        if self._is_learned and any(x.operand.present & {*self.layout.batch} for x in rest):  # type: ignore[union-attr]
            raise Refusal("bias-per-row", "it learns a bias, and has a mask or bias for each row")
        operands = [found.operands[role] for role in ("query", "key", "value")]
        operands += [change.operand for change in found.changes if change.operand]
        self.leaves = list(dict.fromkeys(x.value for x in operands))

    def forward(self, arrays: Arrays) -> Any:
        """With a gradient, this makes the very call that `backward` does, which XLA merges."""
        if any(role != "output" for role, _ in self.found.results):
            return self._vjp(arrays)[0]
        return self._attend(arrays, self._primals(arrays))

    def backward(self, arrays: Arrays) -> Mapping[str | int, Any]:
        """The gradients, by their roles. That of a bias is shaped like it."""
        output, pull_back = self._vjp(arrays)
        (gradients,) = pull_back(self._operand(arrays, "cotangent").astype(output.dtype))
        return {int(x) if x.isdigit() else x: gradient for x, gradient in gradients.items()}

    def _operand(self, arrays: Arrays, role: str) -> Any:
        like = self.found.operands[role]
        return self.layout.merged(arrays[like.value], like, self.layout.of_operand(like))

    def _primals(self, arrays: Arrays) -> dict[str, Any]:
        biases = {str(n): arrays[self.found.changes[n].operand.value] for n in self._is_learned}  # type: ignore[union-attr]
        return {role: self._operand(arrays, role) for role in ("query", "key", "value")} | biases

    def _vjp(self, arrays: Arrays) -> Any:
        return jax.vjp(functools.partial(self._attend, arrays), self._primals(arrays))

    def _attend(self, arrays: Arrays, primals: Mapping[str, Any]) -> Any:
        query, key, value = primals["query"], primals["key"], primals["value"]
        terms = {
            n: self.layout.merged(primals.get(str(n), arrays[x.value]), x, self.layout.of_scores)
            for n, (_, x, _) in enumerate(self.found.changes)
            if x is not None
        }
        scale, bias, seen = self._combine(terms)
        scaled = query if isinstance(scale, float) else (query * scale).astype(query.dtype)
        call = functools.partial(
            _call, scaled, key, value, scale if isinstance(scale, float) else 1.0, self._band
        )
        if bias is None and seen is None:
            return call(None, None)
        if bias is None and len(set(self._fills)) == 1:
            return self._masked(call, value, seen)
        bias = jnp.zeros((), jnp.float32) if bias is None else bias
        bias = bias if seen is None else jnp.where(seen, bias, -jnp.inf)
        largest = lax.stop_gradient(bias).max(-1, keepdims=True)
        is_odd = ~(abs(largest) < _ABSORBING)
        shifted = jnp.maximum(jnp.where(is_odd, 0, bias - largest), 2 * _HIDING)

        @jax.checkpoint
        def odd_rows(*operands: Any) -> Any:
            skip = lambda query, *_: jnp.zeros_like(query)  # noqa: E731
            return lax.cond(is_odd.any(), self._as_written, skip, *operands)

        fused = call(shifted.astype(query.dtype), None)
        return jnp.where(is_odd.swapaxes(1, 2), odd_rows(query, key, value, terms), fused)

    def _masked(self, call: Callable[..., Any], value: Any, seen: Any) -> Any:
        """A query that sees no key has equal scores, so it gets the mean of the values, or NaN."""
        is_empty = ~seen.any(-1, keepdims=True)
        output, is_empty = call(None, seen | is_empty), is_empty.swapaxes(1, 2)
        weight = 1 / value.shape[1] if self._fills[0] > -math.inf else math.nan
        total = self._for_each_query_head(value.astype(jnp.float32).sum(1, keepdims=True))
        mean = jnp.where(is_empty, weight, 0) * total
        return jnp.where(is_empty, mean.astype(output.dtype), output)

    def _for_each_query_head(self, array: Any) -> Any:
        return jnp.repeat(array, self.layout.size(self.layout.groups), 2)

    def _combine(self, terms: Mapping[int, Any]) -> tuple[Any, Any, Any]:
        """One scale, which is a float if it is known; one bias in float32; and one mask."""
        scale: Any = 1.0
        bias = seen = None
        for n, (op, operand, detail) in enumerate(self.found.changes):
            if operand is None or n in self._banded:
                continue
            if op in ("keep", "drop"):
                kept = terms[n] if op == "keep" else ~terms[n]
                seen = kept if seen is None else seen & kept
            elif op == "add":
                bias = detail * terms[n].astype(jnp.float32) + (0 if bias is None else bias)
            else:
                known = self._constants.evaluate(operand.value)
                by = terms[n].astype(jnp.float32) if known is None else float(known.item())
                by = by if op == "mul" else 1 / by
                scale, bias = scale * by, None if bias is None else bias * by
        return scale, bias, seen

    def _as_written(self, query: Any, key: Any, value: Any, terms: Mapping[int, Any]) -> Any:
        """The user's arithmetic, for queries that see no key. A row at a time, to spare memory."""
        key, value = map(self._for_each_query_head, (key, value))

        @jax.checkpoint
        def row(number: Any) -> Any:
            dtype = self.found.scores.value.dtype
            scores = jnp.einsum(
                "tnh,snh->nts", query[number], key[number], preferred_element_type=dtype
            )
            for n, (op, _, detail) in enumerate(self.found.changes):
                term = terms[n][number % len(terms[n])] if n in terms else None
                scores = _changed(scores, op, term, detail)
            weights = jax.nn.softmax(scores).astype(value.dtype)
            return jnp.einsum("nts,snh->tnh", weights, value[number])

        return lax.map(row, jnp.arange(len(query)))

    def _final_fills(self) -> list[float]:
        """What each mask leaves of a score by the time of the softmax: NaN if that is unknown."""
        fills: list[Any] = []
        with np.errstate(all="ignore"):
            for op, operand, detail in self.found.changes:
                if op in ("keep", "drop"):
                    fills.append(detail)
                elif op == CAST:
                    fills = [float(np.asarray(x).astype(detail)) for x in fills]
                elif op != "add" and operand is not None:
                    known = self._constants.evaluate(operand.value)
                    by = math.nan if known is None else np.float64(known.item())
                    fills = [float(x * by if op == "mul" else x / by) for x in fills]
        return fills

    def _find_band(self) -> tuple[Band | None, set[int]]:
        """The band that all masks make together if they are known, and their positions."""
        masks: dict[int, np.ndarray] = {}
        for n, (op, operand, detail) in enumerate(self.found.changes):
            if op not in ("keep", "drop", "add") or operand is None:
                continue
            known = self._constants.evaluate(operand.value)
            if known is None or n in self._is_learned:
                return None, set()
            names = [x for x in operand.names if x is not None]
            if not {self.layout.queries, self.layout.keys} <= {*names}:
                return None, set()
            axes = names.index(self.layout.queries), names.index(self.layout.keys)
            known = np.moveaxis(known.squeeze(), axes, (-2, -1))
            if op == "add":
                known = detail * known.astype(np.float32)
                is_last = not any(x.op in ("mul", "div") for x in self.found.changes[n:])
                if not is_last or not ((known == 0) | (known <= _HIDING)).all():
                    return None, set()
                known = known == 0
            known = (~known if op == "drop" else known).reshape(-1, *known.shape[-2:])
            if (known != known[0]).any():
                return None, set()
            masks[n] = known[0]
        band = as_band(np.logical_and.reduce(list(masks.values()))) if masks else None
        return band, set(masks) if band is not None else set()

    @property
    def description(self) -> str:
        if self._band is not None:
            return (
                "a causal mask" if self._band.window is None else f"a window of {self._band.window}"
            )
        has_bias = any(x.op in ("keep", "drop", "add") for x in self.found.changes)
        return "its mask or bias as an array" if has_bias else "no mask"


def _changed(scores: Any, op: str, term: Any, detail: Any) -> Any:
    if op == CAST:
        return scores.astype(detail)
    if op in ("keep", "drop"):
        return jnp.where(term if op == "keep" else ~term, scores, jnp.asarray(detail, scores.dtype))
    return (
        scores + detail * term if op == "add" else scores * term if op == "mul" else scores / term
    )


def _call(
    query: Any, key: Any, value: Any, scale: float, band: Band | None, bias: Any, seen: Any
) -> Any:
    """JAX differentiates cuDNN's attention only over even numbers of steps."""
    (rows, steps, *_), key_steps = query.shape, key.shape[1]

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
        key_value_seq_lengths=jnp.full(rows, key_steps, jnp.int32) if key_steps % 2 else None,
        local_window_size=(band.window - 1, 0) if band is not None and band.window else None,
        implementation=IMPLEMENTATION,
    )[:, :steps]
