"""Keeps a rewrite out of any derivative that is taken around the rewritten program."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from jaxopt_fuse._ir.editor import Editor
from jaxopt_fuse._ir.emit import emit
from jaxopt_fuse._ir.graph import Constant, Graph, Value


def with_derivative_of(original: Callable[..., Any], function: Callable[..., Any]) -> Any:
    """`function`, with its result as a list. Differentiating it differentiates `original`."""

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}
        return jvp_by(original, primals, moving)

    wrapped = jax.custom_jvp(lambda *arrays: jax.tree.leaves(function(*arrays)))
    wrapped.defjvp(rule, symbolic_zeros=True)
    return wrapped


def differentiated_as(original: Graph, rewritten: Graph) -> Graph:
    """`rewritten`, with the derivative of `original`, unless that would have to replay effects."""
    if any(node.effects for node in original.nodes):
        return rewritten
    computed = [i for i, value in enumerate(rewritten.outputs) if value.node is not None]
    tracers = {id(x.data): x for graph in (original, rewritten) for x in _outer_tracers(graph)}

    def as_function(graph: Graph) -> Callable[..., Any]:
        """A rule cannot close over the tracers of an outer trace, so they become operands."""
        inputs = [Value(x.aval) for x in (*graph.inputs, *tracers.values())]
        own, given = len(graph.inputs), _outer_tracers(graph)
        lifted = dict(zip(tracers, inputs[own:], strict=True))
        opened = Graph([*graph.inputs, *given], graph.nodes, [graph.outputs[i] for i in computed])
        editor = Editor(Graph(inputs, (), ()))
        results = editor.inline(opened, *inputs[:own], *(lifted[id(x.data)] for x in given))
        return functools.partial(emit, editor.finish(results))

    editor = Editor(rewritten)
    function = with_derivative_of(as_function(original), as_function(rewritten))
    results = editor.call(function, *rewritten.inputs, *tracers.values())
    outputs = dict(enumerate(rewritten.outputs)) | dict(zip(computed, results, strict=True))
    return editor.finish(list(outputs.values()))


def _outer_tracers(graph: Graph) -> list[Constant]:
    used = dict.fromkeys([*(x for node in graph.nodes for x in node.inputs), *graph.outputs])
    return [x for x in used if isinstance(x, Constant) and isinstance(x.data, jax.core.Tracer)]


def jvp_by(function: Callable[..., Any], primals: Sequence[Any], moving: dict[int, Any]) -> Any:
    """`jax.jvp`, with tangents for only the arguments at the positions in `moving`."""

    def of_moving(moved: dict[int, Any]) -> list[Any]:
        return list(function(*(moved.get(i, x) for i, x in enumerate(primals))))

    return jax.jvp(of_moving, ({i: primals[i] for i in moving},), (moving,))
