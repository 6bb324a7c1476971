"""How freely an operation may be moved or repeated."""

import enum
from collections.abc import Container, Iterable

import jax

from jaxopt_fuse._ir import primitives
from jaxopt_fuse._ir.bodies import bodies
from jaxopt_fuse._ir.graph import Node


class Kind(enum.IntEnum):
    """Ordered from the easiest to move to the hardest."""

    CHEAP = 0  # fuses into its readers, so computing it again beats storing it
    COSTLY = 1  # needs a kernel of its own, and may run for all steps at once
    HEAVY = 2  # likewise, and doing so is worth an extra loop
    PINNED = 3  # runs once per step, inside a loop


def kind(node: Node) -> Kind:
    if node.op in primitives.RANDOM:
        if not _is_threefry(node):  # other generators give other bits under `vmap`
            return Kind.PINNED
        return Kind.HEAVY if node.op == "random_bits" else Kind.COSTLY
    if node.op in primitives.MATMULS:
        return Kind.HEAVY
    if node.op in primitives.CHEAP:
        return Kind.CHEAP
    if node.op in primitives.MOVABLE:
        return Kind.COSTLY
    if node.op == "custom_jvp_call":  # not `custom_vjp_call`: repeating one that clips would show
        inner = [kind(part) for body in bodies(node) for part in body.nodes]
        hardest = max(inner, default=Kind.CHEAP)
        return hardest if hardest < Kind.HEAVY else Kind.PINNED
    return Kind.PINNED


def first_outside(nodes: Iterable[Node], table: Container[str]) -> Node | None:
    """The first operation, at any depth, that is not in `table` or not a function of its operands.

    Calls and control flow count as what they hold.
    """
    for node in nodes:
        inside = (inner for body in bodies(node) for inner in body.nodes)
        if (found := first_outside(inside, table)) is not None:
            return found
        is_known = node.op in table or node.op in primitives.CALLS | primitives.CONTROL_FLOW
        if not is_known or node.effects or node.params.get("dropout_rate"):
            return node
    return None


def _is_threefry(node: Node) -> bool:
    return all(
        str(value.dtype) == "key<fry>"
        for value in (*node.inputs, *node.outputs)
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
    )
