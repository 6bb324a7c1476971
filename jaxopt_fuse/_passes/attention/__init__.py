"""The `attention` pass: masked attention as the user wrote it becomes cuDNN's, gradient included.

`follow` names the axes of a product and tracks what is done to it. `match` proves that this is a
softmax between two products and nothing else, and that the rest is its derivative. `fused` writes
the call. The method is that of Dao et al., "FlashAttention" (2022), which stores no scores.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._host.warn import warn_caller
from jaxopt_fuse._ir.stand_in import Opaque, StandIn
from jaxopt_fuse._ir.versions import is_for_one_device, with_device_named
from jaxopt_fuse._passes.attention.axes import CAST, FEATURES, Named, arrange
from jaxopt_fuse._passes.attention.constants import Constants
from jaxopt_fuse._passes.attention.fused import Fused, Layout
from jaxopt_fuse._passes.attention.match import Match, match, products_of_softmaxes
from jaxopt_fuse._passes.record import Context
from jaxopt_fuse._scan.refusal import Refusal
from jaxopt_fuse._target import LARGEST_HEAD, local_card

_FEWEST_STEPS = 128  # of queries and of keys
_FEWEST_SCORES = 2**21


def run(graph: ir.Graph, context: Context) -> ir.Graph:
    if not context.target.has_mma or not any(node.op == "exp" for node in ir.walk(graph)):
        return graph
    context = context.inside(graph)
    graph = ir.rewrite_bodies(graph, functools.partial(run, context=context))
    editor, order = ir.Editor(graph), {node: n for n, node in enumerate(graph.nodes)}
    constants = functools.cache(functools.partial(Constants, graph))
    for product in products_of_softmaxes(graph):
        try:
            if (found := match(product, graph, order)) is None:
                continue
            _require_gain(found, graph, context)
            fused = Fused(found, constants())
        except Refusal as reason:
            context.declined(product, reason.code, f"left an attention as it is: {reason}")
            continue
        _replace(editor, fused)
        spared = f"{found.scores.value.size:,} scores"
        context.applied(
            product,
            "fused-attention",
            f"fused an attention with {fused.description}, sparing {spared}",
        )
    return editor.finish()


def _require_gain(found: Match, graph: ir.Graph, context: Context) -> None:
    layout, scores = Layout.of(found), found.scores.value
    query, key, value = (found.operands[role] for role in ("query", "key", "value"))
    steps = layout.sizes[layout.queries], layout.sizes[layout.keys]
    if min(steps) < _FEWEST_STEPS or scores.size < _FEWEST_SCORES:
        raise Refusal("no-gain", f"at {steps[0]} queries by {steps[1]} keys it would be no faster")
    dtype = query.value.dtype
    outputs = (x.value for role, x in found.results if role == "output")
    is_rounded = all(
        user.op == CAST and user.outputs[0].dtype == dtype
        for x in outputs
        for user in graph.users(x)
    )
    is_half = dtype in (jnp.bfloat16, jnp.float16) and key.value.dtype == value.value.dtype == dtype
    if not is_half or not (found.weights_dtype in (dtype, None) or is_rounded):
        advice = f"bfloat16 would spare {2 * scores.nbytes:,} bytes of scores and weights"
        raise Refusal("full-precision", f"cuDNN takes only half precision, and {advice}")
    head = query.sizes.get(FEATURES, 1)
    if head % 8 or head > LARGEST_HEAD or value.sizes.get(FEATURES) != head:
        reason = f"cuDNN takes heads of one size, a multiple of 8 up to {LARGEST_HEAD}"
        raise Refusal("head-size", f"{reason}, and not {head} and {value.sizes.get(FEATURES)}")
    if context.auto_sharded or any(ir.is_partitioned(x.value) for x in found.operands.values()):
        raise Refusal("partitioned", "it is fused on sharded arrays only inside a shard_map")


def _replace(editor: ir.Editor, fused: Fused) -> None:
    found, layout = fused.found, fused.layout

    def forward(arrays: Any, wanted: Sequence[tuple[Any, Named]]) -> list[Any]:
        output = fused.forward(arrays)
        return [layout.split(output, like) for _, like in wanted]

    def backward(arrays: Any, wanted: Sequence[tuple[Any, Named]]) -> list[Any]:
        gradients = fused.backward(arrays)
        return [
            layout.split(gradients[role], like)
            if isinstance(role, str)
            else arrange(gradients[role], found.changes[role].operand.names, like.names)  # type: ignore[union-attr]
            for role, like in wanted
        ]

    for direction in forward, backward:
        if wanted := [x for x in found.results if (x[0] == "output") == (direction is forward)]:
            leaves = fused.leaves + (
                [found.operands["cotangent"].value] if direction is backward else []
            )
            function = functools.partial(direction, wanted=wanted)
            _stand_in(editor, leaves, [x.value for _, x in wanted], function, found.product)


def _stand_in(
    editor: ir.Editor,
    leaves: Sequence[ir.Value],
    results: Sequence[ir.Value],
    function: Callable[..., list[Any]],
    like: ir.Node,
) -> None:
    """The user's own nodes are the plain function."""
    reached = ir.frontier(results, set(leaves).__contains__)
    inputs = list(dict.fromkeys(x for x in (*leaves, *reached) if ir.literal(x) is None))
    plain = functools.partial(ir.emit, ir.subgraph(editor.graph, inputs, results))
    literals = {x: jnp.dtype(x.dtype).type(ir.literal(x)) for x in leaves if x not in inputs}

    def fast(*arrays: Any) -> list[Any]:
        return list(
            map(ir.conform, function(literals | dict(zip(inputs, arrays, strict=True))), results)
        )

    avals = tuple(value.aval for value in results)
    bind = functools.partial(
        fused_attention.bind, fast=Opaque(fast), plain=Opaque(plain), avals=avals
    )
    editor.replace(results, editor.call(bind, *inputs, like=like))


def lower_fast(context: Any, *operands: Any, fast: Opaque, **_: Any) -> Any:
    return mlir.lower_fun(fast.traced_once, multiple_results=True)(
        with_device_named(context), *operands
    )


def _lower_for_cuda(context: Any, *operands: Any, **params: Any) -> Any:
    card = local_card() if is_for_one_device(context) else None
    if card is None or not card.has_mma:
        return None
    try:
        jax.eval_shape(params["fast"].traced_once, *context.avals_in)
    except (NotImplementedError, RuntimeError) as error:  # as JAX refuses an old cuDNN
        advice = 'To silence this, leave "attention" out of `passes`.'
        warn_caller(f"jaxopt_fuse runs an attention as it was written: {error} {advice}")
        return None
    return lower_fast(context, *operands, **params)


fused_attention = StandIn("fused_attention", _lower_for_cuda)
