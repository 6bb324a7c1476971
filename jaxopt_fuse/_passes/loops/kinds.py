"""How freely each operation of a loop's body may be moved."""

import enum

import jax

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir import primitives

SHARD_SUMS = frozenset({"psum", "psum_invariant"})
RELABELLING = frozenset({"pvary", "reshard", "sharding_constraint"})

_FREE = {"bitcast_convert_type", "empty", "empty2", "name", "pvary"}
_CHEAP = primitives.ELEMENTWISE | primitives.REARRANGING | _FREE
_COSTLY = primitives.PURE | SHARD_SUMS | RELABELLING | {"scatter", "scatter-add", "sort", "top_k"}


class Kind(enum.IntEnum):
    """Ordered from the easiest to move to the hardest."""

    CHEAP = 0  # fuses into its readers, so computing it again beats storing it
    COSTLY = 1  # needs a kernel of its own, and may run for all steps at once
    HEAVY = 2  # likewise, and doing so is worth an extra loop
    PINNED = 3  # runs once per step, inside a loop


def kind(node: ir.Node) -> Kind:
    if node.op in primitives.RANDOM:
        if not _is_threefry(node):  # other generators give other bits under `vmap`
            return Kind.PINNED
        return Kind.HEAVY if node.op == "random_bits" else Kind.COSTLY
    if node.op in primitives.MATMULS:
        return Kind.HEAVY
    if node.op in _CHEAP:
        return Kind.CHEAP
    if node.op in _COSTLY:
        return Kind.COSTLY
    if node.op == "custom_jvp_call":  # not `custom_vjp_call`: repeating one that clips would show
        inner = [kind(part) for body in ir.bodies(node) for part in body.nodes]
        hardest = max(inner, default=Kind.CHEAP)
        return hardest if hardest < Kind.HEAVY else Kind.PINNED
    return Kind.PINNED


def is_movable(node: ir.Node) -> bool:
    """Whether `node` may run in another order, or in another loop."""
    if node.op in primitives.CALLS or node.op in ("cond", "scan", "while"):
        return all(is_movable(inner) for body in ir.bodies(node) for inner in body.nodes)
    return not node.effects and (node.op in _CHEAP or node.op in _COSTLY)


def is_float(value: ir.Value) -> bool:
    return value.dtype is not None and jax.dtypes.issubdtype(value.dtype, jax.numpy.floating)


def _is_threefry(node: ir.Node) -> bool:
    return all(
        str(value.dtype) == "key<fry>"
        for value in (*node.inputs, *node.outputs)
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
    )
