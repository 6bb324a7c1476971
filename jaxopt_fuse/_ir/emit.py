"""From graphs back to JAX: replay the nodes under whatever trace is active."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend import source_info_util

from jaxopt_fuse._ir.graph import Constant, Graph, Node, Value
from jaxopt_fuse._ir.versions import open_jaxpr


def bind(node: Node, *operands: Any) -> Sequence[Any]:
    """Apply the primitive of `node`, under its source line, scopes and settings."""
    primitive, source = node.primitive, node.origin.source
    scopes = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=scopes):  # noqa: SIM117
        with node.origin.context.manager:
            result = primitive.bind(*operands, **primitive.get_bind_params(node.params))
    return result if primitive.multiple_results else (result,)


def emit(graph: Graph, *arguments: Any) -> list[Any]:
    """Run `graph` on arrays or tracers."""
    arrays = dict(zip(graph.inputs, arguments, strict=True))

    def look_up(value: Value) -> Any:
        return value.data if isinstance(value, Constant) else arrays[value]

    for node in graph.nodes:
        results = bind(node, *map(look_up, node.inputs))
        for value, array in zip(node.outputs, results, strict=True):
            arrays.setdefault(value, array)  # a subgraph may be given one of a node's results
    return [look_up(value) for value in graph.outputs]


def replay(jaxpr: Any, *arguments: Any) -> list[Any]:
    """Run a jaxpr as it was traced, with its nested calls and its repeated operations."""
    return jax.core.eval_jaxpr(*open_jaxpr(jaxpr), *arguments)


def conform(array: Any, value: Value) -> Any:
    """`array` with the dtype and weak type of `value`. No function of `lax` sets the latter."""
    weak = value.aval.weak_type
    if isinstance(array, jax.Array) and (array.dtype, array.weak_type) == (value.dtype, weak):
        return array
    return lax.convert_element_type_p.bind(
        array, new_dtype=value.dtype, weak_type=weak, sharding=None
    )
