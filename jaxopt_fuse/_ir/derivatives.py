"""Keeps a rewrite out of any derivative that is taken around the rewritten program."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero


def with_derivative_of(original: Callable[..., Any], function: Callable[..., Any]) -> Any:
    """`function`, with its result as a list. Differentiating it differentiates `original`."""

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}
        return jvp_by(original, primals, moving)

    wrapped = jax.custom_jvp(lambda *arrays: jax.tree.leaves(function(*arrays)))
    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped


def jvp_by(function: Callable[..., Any], primals: Sequence[Any], moving: dict[int, Any]) -> Any:
    """`jax.jvp`, with tangents for only the arguments at the positions in `moving`."""

    def of_moving(moved: dict[int, Any]) -> list[Any]:
        return list(function(*(moved.get(i, x) for i, x in enumerate(primals))))

    return jax.jvp(of_moving, ({i: primals[i] for i in moving},), (moving,))
