"""Takes the gradients of many small, equal layers in one kernel.

Nothing in a backward pass waits for the gradient of a weight. Where the launch is most of what it
costs, the operands of a few layers are stacked for one batched product.
"""

import collections
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxopt_fuse._ir import Constant, Editor, Graph, Node, ancestors, emit, is_float, nbytes
from jaxopt_fuse._ir.primitives import CONTROL_FLOW, MATMULS
from jaxopt_fuse._passes.buckets import views
from jaxopt_fuse._passes.record import Context

_LAYERS = 8  # more would save few further launches, and keep more cotangents
_SHARE = 16  # the stacks may take one part in so many of the memory that the step holds anyway
_COPIES = 8  # stacking a byte, an element at a time, costs as much as moving this many
_FINISHING = ("convert_element_type", "reshape", "transpose")


def batch_gradients(graph: Graph, context: Context) -> Graph:
    if not context.target.launches_loops or context.auto_sharded:
        return graph
    editor = Editor(graph)
    for batch in _find_batches(graph, context.target.launch_bytes // _COPIES):
        first = batch[0].nodes[0]
        operands = [x for layer in batch for x in layer.inputs]
        results = editor.call(functools.partial(_at_once, batch[0]), *operands, like=first)
        editor.replace([x for layer in batch for x in layer.outputs], results)
        context.applied(
            first, "batched-gradients", f"took the gradients of {len(batch)} layers at once"
        )
    return editor.finish()


def _find_batches(graph: Graph, most_bytes: int) -> list[list[Graph]]:
    backward = [node for node in graph.nodes if node.is_backward]
    operands = {x for node in backward if node.op in MATMULS | CONTROL_FLOW for x in node.inputs}
    awaited = ancestors(operands)
    saved = {x for x in operands if x.node is not None and not x.node.is_backward}
    spare = nbytes([*graph.inputs, *saved]) // _SHARE
    groups: dict[Hashable, list[Graph]] = collections.defaultdict(list)
    for node in backward:
        is_candidate = node not in awaited and _is_small_product(node, most_bytes)
        if is_candidate and _LAYERS * nbytes(node.inputs) <= spare:
            layer = _layer(node, graph, awaited)
            groups[_form(layer)].append(layer)
    return [
        group[stop - _LAYERS : stop]
        for group in groups.values()
        for stop in range(_LAYERS, len(group) + 1, _LAYERS)
    ]


def _is_small_product(node: Node, most_bytes: int) -> bool:
    values = (*node.inputs, *node.outputs)
    return (
        node.op == "dot_general"
        and all(views.is_ordinary(x) and is_float(x) and not x.aval.weak_type for x in values)
        and len({x for x in node.inputs if not isinstance(x, Constant)}) == 2
        and nbytes(values) <= most_bytes
    )


def _layer(product: Node, graph: Graph, awaited: set[Node]) -> Graph:
    """The gradient of a weight, with that of its bias: a sum over one of the same operands."""
    readers = (user for x in product.inputs for user in graph.users(x))
    sums = [x for x in readers if x.op == "reduce_sum" and x.is_backward and x not in awaited]
    chains = [list(_finished(node, graph)) for node in (product, *sums)]
    nodes = [node for chain in chains for node in chain]
    return Graph(product.inputs, nodes, [chain[-1].outputs[0] for chain in chains])


def _finished(node: Node, graph: Graph) -> Iterator[Node]:
    """`node`, and the casts and transposes that would each be left a kernel."""
    yield node
    (result,) = node.outputs
    users = graph.users(result)
    if graph.use_count(result) == len(users) == 1 and users[0].op in _FINISHING:
        yield from _finished(users[0], graph)


def _form(layer: Graph) -> Hashable:
    numbers = {x: n for n, x in enumerate([*layer.inputs, *(x.outputs[0] for x in layer.nodes)])}
    steps = (
        (x.op, *map(numbers.get, x.inputs), x.origin.context, *x.params.items())
        for x in layer.nodes
    )
    return *(x.aval for x in layer.inputs), *steps


def _at_once(layer: Graph, *operands: Any) -> Sequence[Any]:
    stacks = jnp.stack(operands[::2]), jnp.stack(operands[1::2])
    results = jax.vmap(functools.partial(emit, layer))(*stacks)
    return [x for of_layer in zip(*map(jnp.unstack, results), strict=True) for x in of_layer]
