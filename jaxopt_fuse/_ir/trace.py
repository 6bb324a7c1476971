"""From Python functions and jaxprs to graphs."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Literal, get_opaque_trace_state

from jaxopt_fuse._ir import versions
from jaxopt_fuse._ir.builder import Builder
from jaxopt_fuse._ir.graph import Graph, Node, Origin, Value

_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep


with jax.core.eval_context():
    _UNTRACED = get_opaque_trace_state()


def is_tracing() -> bool:
    """Whether some JAX transformation is active, even one that no argument shows."""
    return get_opaque_trace_state() != _UNTRACED


def trace(fun: Callable[..., Any], *avals: Any) -> Graph:
    """The graph of `fun` on arguments of these types; its outputs are the result's leaves."""
    return read(jax.make_jaxpr(fun)(*avals))


def result_types(fun: Callable[..., Any], *args: Any) -> Any:
    """The result of `fun` as avals. `jax.eval_shape` drops a mesh that has any Auto axis."""
    traced, shapes = jax.make_jaxpr(fun, return_shape=True)(*args)
    return jax.tree.unflatten(jax.tree.structure(shapes), traced.out_avals)


def read(jaxpr: Any) -> Graph:
    """The graph of a jaxpr: plain nested `jit`s inlined, twins merged and dead code dropped."""
    builder = Builder()
    inputs = [Value(variable.aval) for variable in versions.open_jaxpr(jaxpr)[0].invars]
    return builder.graph(inputs, _inline(builder, jaxpr, inputs, None))


def _inline(
    builder: Builder, closed: Any, arguments: Sequence[Value], caller: Origin | None
) -> list[Value]:
    jaxpr, constants = versions.open_jaxpr(closed)
    values: dict[Any, Value] = dict(zip(jaxpr.invars, arguments, strict=True))
    for variable, data in zip(jaxpr.constvars, constants, strict=True):
        values[variable] = builder.constant(variable.aval, data)

    def look_up(atom: Any) -> Value:
        return builder.constant(atom.aval, atom.val) if isinstance(atom, Literal) else values[atom]

    # JAX traces its own helpers once, so their equations remember whoever called them first.
    is_helper = caller is not None and (jaxpr.debug_info.func_filename or "").startswith(
        _JAX_FOLDER
    )
    for equation in jaxpr.eqns:
        source = equation.source_info
        if caller is not None:
            source = source.replace(
                traceback=caller.source.traceback if is_helper else None,
                name_stack=caller.source.name_stack + source.name_stack,
            )
        origin = Origin(source, equation.ctx)
        inputs = [look_up(atom) for atom in equation.invars]
        results: Sequence[Value]
        if _can_inline(equation):
            results = _inline(builder, equation.params["jaxpr"], inputs, origin)
        else:
            avals = [variable.aval for variable in equation.outvars]
            effects = versions.has_effects(equation)
            node = Node(equation.primitive, inputs, equation.params, avals, origin, effects)
            results = builder.add(node)
        values.update(zip(equation.outvars, results, strict=True))
    return [look_up(atom) for atom in jaxpr.outvars]


def _can_inline(equation: Any) -> bool:
    return (
        equation.primitive.name == "jit"
        and versions.is_plain_jit(equation.params)
        and not equation.ctx.xla_metadata  # it is meant for the call as a whole
    )
