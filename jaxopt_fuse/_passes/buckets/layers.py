"""Takes the gradients of many small, equal layers in one kernel.

Nothing in a backward pass waits for the gradient of a weight. Where the launch is most of what it
costs, the operands of a few layers are stacked for one batched product or sum.
"""

import collections
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxopt_fuse._ir import Constant, Editor, Graph, Node, ancestors, bind, emit, is_float, nbytes
from jaxopt_fuse._ir.primitives import ADDITIONS, CONTROL_FLOW, MATMULS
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
    backward = [node for node in graph.nodes if node.is_backward]
    operands = {x for node in backward if node.op in MATMULS | CONTROL_FLOW for x in node.inputs}
    awaited = ancestors(operands)
    saved = {x for x in operands if x.node is not None and not x.node.is_backward}
    layers = _find_layers(graph, awaited, context.target.launch_bytes // _COPIES)
    batches = _in_batches(layers, nbytes([*graph.inputs, *saved]) // _SHARE)
    for batch in batches:
        first = batch[0].nodes[0]
        inputs = [x for layer in batch for x in layer.inputs]
        results = editor.call(functools.partial(_at_once, batch[0]), *inputs, like=first)
        editor.replace([x for layer in batch for x in layer.outputs], results)
        context.applied(
            first, "batched-gradients", f"took the gradients of {len(batch)} layers at once"
        )
    # XLA would compute a residual stream's cotangent anew, from its start, for each of its readers.
    for value in dict.fromkeys(x for batch in batches for layer in batch for x in layer.inputs):
        if (node := value.node) in awaited and node.op in ADDITIONS and node.is_backward:
            fenced = functools.partial(_fenced, node)
            editor.replace([value], editor.call(fenced, *node.inputs, like=node))
    return editor.finish()


def _fenced(node: Node, *operands: Any) -> Any:
    return lax.optimization_barrier(bind(node, *operands))


def _find_layers(graph: Graph, awaited: set[Node], most_bytes: int) -> list[Graph]:
    """Those with a product, and then the sums that are left, such as those for a norm's scale."""
    free = (x for x in graph.nodes if x.is_backward and x not in awaited)
    small = [x for x in free if x.op in ("dot_general", "reduce_sum") and _is_small(x, most_bytes)]
    layers = [_layer(x, graph, awaited) for x in small if x.op == "dot_general"]
    taken = {node for layer in layers for node in layer.nodes}
    sums = [x for x in small if x not in taken and 1 < x.outputs[0].size < x.inputs[0].size]
    feeding = ancestors(node.inputs[0] for node in sums)
    for node in sums:
        if node not in feeding:
            chain = list(_finished(node, graph))
            layers.append(Graph(node.inputs, chain, chain[-1].outputs))
    return layers


def _in_batches(layers: Sequence[Graph], spare_bytes: int) -> list[list[Graph]]:
    groups: dict[Hashable, list[Graph]] = collections.defaultdict(list)
    for layer in layers:
        if _LAYERS * nbytes(layer.inputs) <= spare_bytes:
            groups[_form(layer)].append(layer)
    return [
        group[stop - _LAYERS : stop]
        for group in groups.values()
        for stop in range(_LAYERS, len(group) + 1, _LAYERS)
    ]


def _is_small(node: Node, most_bytes: int) -> bool:
    values = (*node.inputs, *node.outputs)
    return (
        all(views.is_ordinary(x) and is_float(x) and not x.aval.weak_type for x in values)
        and len({x for x in node.inputs if not isinstance(x, Constant)}) == len(node.inputs)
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
    count = len(layer.inputs)
    stacks = [jnp.stack(operands[n::count]) for n in range(count)]
    results = jax.vmap(functools.partial(emit, layer))(*stacks)
    return [x for of_layer in zip(*map(jnp.unstack, results), strict=True) for x in of_layer]
