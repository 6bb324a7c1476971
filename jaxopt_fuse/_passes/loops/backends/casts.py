"""Keeps a gradient taken around the rewritten program accurate, when a step casts its weights down.

JAX casts each step's share of such a gradient back up, and sums in the wide type. Once the cast has
left the loop it would sum in the narrow one, which loses the later steps or overflows.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from jaxopt_fuse._ir import is_float
from jaxopt_fuse._scan.loop import Loop


def narrows_weights(loop: Loop) -> bool:
    """Whether a step rounds something that is the same in all steps to a narrower float."""
    return any(
        result.dtype.itemsize < operand.dtype.itemsize
        for node in loop.body.nodes
        if node.outputs[0] not in loop.varying
        for operand in filter(is_float, node.inputs)
        for result in filter(is_float, node.outputs)
        if operand.shape or not operand.aval.weak_type
    )


def with_derivative_of(loop: Loop, function: Callable[..., list[Any]], *operands: Any) -> list[Any]:
    """`function(*operands)`, which is differentiated as `loop` itself would be."""

    def rule(primals: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
        moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}

        def as_written(moved: dict[int, Any]) -> list[Any]:
            return list(loop.as_scan().emit(*(moved.get(i, x) for i, x in enumerate(primals))))

        return jax.jvp(as_written, ({i: primals[i] for i in moving},), (moving,))

    wrapped = jax.custom_jvp(lambda *arrays: function(*arrays))
    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped(*operands)
