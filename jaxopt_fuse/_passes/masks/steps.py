"""Runs the operations of one step for all the steps at once, with the same bits."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_fuse._ir import Editor, Node, Value, bind, is_partitioned, varying_like
from jaxopt_fuse._scan.refusal import Refusal
from jaxopt_fuse._scan.windows import Block, is_zeros, unmoved

# Each result is exact or rounded once, so it cannot depend on what it is fused with. All of these
# fuse, which also keeps heavy steps out: those are serial on purpose, to bound memory.
_ELEMENTWISE = frozenset(
    """
    abs add add_any and clamp convert_element_type copy eq ge gt is_finite le lt max min mul ne neg
    not or pvary select_n stop_gradient sub xor
    """.split()  # noqa: SIM905
)
_INTEGER_ONLY = frozenset({"div", "reduce_and", "reduce_or", "reduce_sum", "rem", "sign"})
_REARRANGING = frozenset(
    """
    broadcast_in_dim concatenate iota pad reshape rev slice squeeze stack tile transpose
    """.split()  # noqa: SIM905
)
MASKING = frozenset({"select_n", "mul"})
_SUMS = ("add", "add_any", "sub")


@dataclasses.dataclass(frozen=True)
class Stacked:
    """One value of every step, with the steps along axis `dim`.

    The axis stays where the user's array has it, so that the data is never transposed.
    """

    value: Value
    dim: int

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape that one step sees."""
        return self.value.shape[: self.dim] + self.value.shape[self.dim + 1 :]


# A plain value is the same in every step.
Lifted = Value | Stacked


def can_lift(node: Node) -> bool:
    """Whether `Steps.apply` takes this kind of node."""
    if node.op in _INTEGER_ONLY:
        return not is_inexact(node.inputs[0]) or _only_reshapes(node)
    return node.op in _ELEMENTWISE or node.op in _REARRANGING


def is_inexact(value: Value) -> bool:
    return jnp.issubdtype(value.dtype, jnp.inexact)


class Steps:
    """Builds the vectorised form of `count` steps, none of whose values exceeds `max_size`."""

    def __init__(self, editor: Editor, like: Node, count: int, max_size: int) -> None:
        self.editor = editor
        self.like = like
        self.count = count
        self.max_size = max_size
        self.rows: range | None = None  # which slice each step owns, once one has been touched

    def call(self, fun: Callable[..., Any], *operands: Value) -> Value:
        for operand in operands:
            if is_partitioned(operand):
                raise Refusal("partitioned", "an array is sharded over an Explicit mesh axis")
            if jnp.issubdtype(operand.dtype, jax.dtypes.extended):
                raise Refusal("not-masking", "the steps handle random keys")
        return self.editor.call(fun, *operands, like=self.like)[0]

    def apply(self, node: Node, operands: Sequence[Lifted]) -> Lifted:
        """The result of `node` in every step."""
        stacked = [operand for operand in operands if isinstance(operand, Stacked)]
        values = [item.value if isinstance(item, Stacked) else item for item in operands]
        if not stacked:
            return node.with_inputs(values).outputs[0]
        shape = node.outputs[0].shape
        if self.count * math.prod(shape) > max(self.max_size, *(value.size for value in values)):
            raise Refusal(
                "no-room", "a value of all the steps at once would be larger than the result"
            )
        if _only_reshapes(node):
            return self.reshape(stacked[0], shape)
        if node.op in _SUMS:
            _check_rounding(*values)
        dim = 0
        dims = [item.dim if isinstance(item, Stacked) else None for item in operands]
        if node.op in _ELEMENTWISE:
            dim = max(item.dim for item in stacked)  # masks have 0, and are cheap to transpose
            values = [self.expand(operand, shape, dim) for operand in operands]
            dims = [dim] * len(operands)
        mapped = jax.vmap(functools.partial(bind, node), tuple(dims), dim)
        return Stacked(self.call(mapped, *values), dim)

    def expand(self, item: Lifted, shape: tuple[int, ...], dim: int) -> Value:
        """`item` broadcast to `shape` in every step, with the steps along `dim`."""
        full = (*shape[:dim], self.count, *shape[dim:])

        def broadcast(x: jax.Array) -> jax.Array:
            if not isinstance(item, Stacked):
                x = jnp.expand_dims(x, dim) if x.ndim else x
            elif x.ndim == 1:
                return lax.broadcast_in_dim(x, full, (dim,))
            else:
                x = jnp.moveaxis(x, item.dim, dim)
            return jnp.broadcast_to(x, full)

        return self.call(broadcast, item.value if isinstance(item, Stacked) else item)

    def reshape(self, item: Stacked, shape: tuple[int, ...]) -> Stacked:
        """Reshape each step's value, if possible without moving any element."""
        leading = math.prod(item.shape[: item.dim])
        fits = [dim for dim in range(len(shape) + 1) if math.prod(shape[:dim]) == leading]
        dim = fits[0] if fits else 0
        value = item.value if fits else self.expand(item, item.shape, 0)
        full = (*shape[:dim], self.count, *shape[dim:])
        return Stacked(self.call(lambda x: lax.reshape(x, full), value), dim)

    def take(self, array: Value, block: Block) -> Stacked:
        """Each step's slice of `array`."""
        self._claim(block)
        limits = [start + size for start, size in zip(block.starts, block.sizes, strict=True)]
        value = self.call(lambda x: _in_order(lax.slice(x, block.starts, limits), block), array)
        return Stacked(value, block.axis)

    def combine(self, how: str, old: Stacked, update: Lifted) -> Stacked:
        """Slices `old` after `update` is set, added or multiplied into them."""
        if isinstance(update, Stacked):
            update = self.reshape(update, old.shape)
        else:
            update = self.call(lambda x: lax.reshape(x, old.shape), update)
        value = self.expand(update, old.shape, old.dim)
        if how == "add" and not is_zeros(old.value):
            _check_rounding(value)
        if how != "set":
            value = self.call({"add": lax.add, "mul": lax.mul}[how], old.value, value)
        return Stacked(value, old.dim)

    def put(self, array: Value, block: Block, slices: Stacked) -> Value:
        """`array` with each step's slice replaced; `slices` are shaped as `take` gives them."""

        def update(whole: jax.Array, part: jax.Array) -> jax.Array:
            part = _in_order(part, block)
            if part.shape == whole.shape:
                return part
            return lax.dynamic_update_slice(whole, part, block.starts)

        return self.call(update, array, slices.value)

    def plus_zero(self, value: Value) -> Value:
        """`value + 0.0`, which turns -0.0 into 0.0 as the additions of a backward step do.

        It is a select, because XLA drops an addition of a constant zero.
        """
        if not jnp.issubdtype(value.dtype, jnp.floating):
            return value
        return self.call(_plus_zero, value)

    def replace(self, old: Sequence[Value], new: Sequence[Value]) -> None:
        pairs = zip(old, new, strict=True)
        typed = [self.call(functools.partial(_typed_like, a.aval), b) for a, b in pairs]
        self.editor.replace(old, typed)

    def _claim(self, block: Block) -> None:
        if self.rows not in (None, block.rows):
            raise Refusal("steps-depend", "a step reads or writes another step's slice")
        self.rows = block.rows


@jax.custom_jvp
def _plus_zero(x: jax.Array) -> jax.Array:
    return jnp.where(x == 0, 0, x)


@_plus_zero.defjvp
def _keep_tangent(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """The select's own derivative would be 0 wherever `x` is."""
    return _plus_zero(*primals), tangents[0]


def _check_rounding(*terms: Value) -> None:
    """XLA may or may not merge a product and a sum into one operation, which rounds only once."""
    if any(is_inexact(term) and unmoved(term).op == "mul" for term in terms):
        raise Refusal(
            "rounding", "a step adds to a product, which a fused kernel may round differently"
        )


def _only_reshapes(node: Node) -> bool:
    if node.op == "reshape":
        return node.params["dimensions"] is None
    is_candidate = node.op in ("broadcast_in_dim", "reduce_sum", "squeeze")
    return is_candidate and node.inputs[0].size == node.outputs[0].size


def _in_order(x: jax.Array, block: Block) -> jax.Array:
    """Switch between the order of the slices and that of the steps."""
    return x if block.rows.step == 1 else lax.rev(x, (block.axis,))


def _typed_like(aval: Any, x: jax.Array) -> jax.Array:
    """Give `x` the weak type of `aval` and, inside `shard_map`, the axes that it varies over."""
    x = varying_like(x, aval)
    if jax.typeof(x).weak_type == aval.weak_type:
        return x
    # No function of `lax` makes a value weakly typed.
    convert = lax.convert_element_type_p
    return convert.bind(x, new_dtype=x.dtype, weak_type=aval.weak_type, sharding=None)
