"""The `attention` pass: masked attention as the user wrote it becomes cuDNN's, gradient included.

`follow` names the axes of a product and tracks what is done to it. `match` proves that this is a
softmax between two products and nothing else, and that the rest is its derivative. `terms` sorts
out the masks, and `fused` writes the call. The method is that of Dao et al., "FlashAttention"
(2022), which stores no scores.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._host.warn import warn_caller
from jaxopt_fuse._ir.primitives import VIEWS
from jaxopt_fuse._ir.stand_in import Opaque, StandIn
from jaxopt_fuse._ir.versions import is_for_devices, with_device_named
from jaxopt_fuse._passes.attention.axes import CAST, FEATURES, Named, moved_axes, named, source_of
from jaxopt_fuse._passes.attention.constants import Constants
from jaxopt_fuse._passes.attention.fused import Fused
from jaxopt_fuse._passes.attention.layers import LAYERS, rewrite_layers
from jaxopt_fuse._passes.attention.layout import Layout
from jaxopt_fuse._passes.attention.masks import shrink_masks
from jaxopt_fuse._passes.attention.match import Match, Role, match, products_of_softmaxes
from jaxopt_fuse._passes.attention.shard_maps import without_passed_scores
from jaxopt_fuse._passes.attention.shards import Placed, Shards, find_placed, find_shards
from jaxopt_fuse._passes.attention.splitting import split_axes
from jaxopt_fuse._passes.attention.terms import Blind, Terms
from jaxopt_fuse._passes.record import Context
from jaxopt_fuse._scan.refusal import Refusal
from jaxopt_fuse._target import LARGEST_HEAD, local_card

_FEWEST_STEPS = 128  # of queries and of keys
_FEWEST_SCORES = 2**21
# How many times as many it takes to pay for the kernels that find blind queries, or for the branch
# that computes them as written, at which the host waits for the device.
_COST_OF_BLIND = {Blind.NEVER: 1, Blind.EVENLY: 4, Blind.AS_WRITTEN: 32}


def run(graph: ir.Graph, context: Context) -> ir.Graph:
    if not context.target.has_mma or not any(node.op == "exp" for node in ir.walk(graph)):
        return graph
    return _rewrite(graph, context, find_placed(graph, context))


def _rewrite(graph: ir.Graph, context: Context, placed: Placed) -> ir.Graph:
    """Scores are computed again in a backward `shard_map` only if every attention is then fused."""
    if (lean := without_passed_scores(graph)) is not graph:
        attempt = dataclasses.replace(context, decisions=[])
        fused = _rewrite_all(lean, attempt, placed)
        if len({x.applied for x in attempt.decisions}) == 1:
            context.decisions.extend(attempt.decisions)
            return fused if attempt.decisions[0].applied else graph
    return _rewrite_all(graph, context, placed)


def _rewrite_all(graph: ir.Graph, context: Context, placed: Placed) -> ir.Graph:
    context = context.inside(graph)

    def fuse_all(bodies: Sequence[ir.Graph]) -> list[ir.Graph] | None:
        """A backward step that computes its scores again gains only if it is fused."""
        attempts = [dataclasses.replace(context, decisions=[]) for _ in bodies]
        fused = [_rewrite(x, attempt, placed) for x, attempt in zip(bodies, attempts, strict=True)]
        declined = [[x for x in attempt.decisions if not x.applied] for attempt in attempts]
        is_kept = all(new is not old for new, old in zip(fused, bodies, strict=True))
        is_kept &= len(bodies) == 1 or not any(declined)
        reasons = max(declined, key=len)
        context.decisions.extend(attempts[-1].decisions if is_kept else reasons)
        return fused if is_kept else None

    graph = rewrite_layers(graph, fuse_all)
    graph = ir.rewrite_bodies(graph, lambda body: _rewrite(body, context, placed), but=LAYERS)
    split = split_axes(shrink_masks(graph))
    fused = _fuse(split, context, placed)
    return graph if fused is split else fused


def _fuse(graph: ir.Graph, context: Context, placed: Placed) -> ir.Graph:
    editor = ir.Editor(graph)
    constants = functools.cache(functools.partial(Constants, graph))
    for product in products_of_softmaxes(graph):
        try:
            if (found := match(product, graph)) is None:
                continue
            _find_narrow_operands(found, constants)
            layout = Layout.of(found)
            _require_size(layout, 1)
            _require_kernel(found, graph)
            shards = find_shards(found, layout, placed, context)
            terms = Terms(found, layout, constants())
            layout = layout if shards is None else layout.of_shard(shards.counts)
            _require_size(layout, _COST_OF_BLIND[terms.blind])
        except Refusal as reason:
            context.declined(product, reason.code, f"left an attention as it is: {reason}")
            continue
        for is_forward in True, False:
            if wanted := [x for x in found.results if (x[0] == "output") == is_forward]:
                _replace(editor, Fused(found, terms, layout), wanted, shards, product)
        message = f"with {terms.description}, sparing {found.scores.value.size:,} scores"
        context.applied(product, "fused-attention", f"fused an attention {message}")
    return editor.finish()


def _require_size(layout: Layout, cost: int) -> None:
    steps = layout.sizes[layout.queries], layout.sizes[layout.keys]
    if min(steps) < _FEWEST_STEPS:
        raise Refusal("no-gain", f"at {steps[0]} queries by {steps[1]} keys it would be no faster")
    if (scores := math.prod(map(layout.size, layout.of_scores))) < _FEWEST_SCORES * cost:
        reason = f"it has {scores:,} scores on a device, and gains from {_FEWEST_SCORES * cost:,}"
        if cost == _COST_OF_BLIND[Blind.AS_WRITTEN]:
            reason += ", or from fewer if its only masks are `where`s that fill with one number"
        raise Refusal("no-gain", reason)


def _find_narrow_operands(found: Match, constants: Callable[[], Constants]) -> None:
    """Queries or keys that are widened and then scaled are as good as narrow, with that scale.

    cuDNN sums their products in float32, and scales those.
    """
    for role in "query", "key":
        array = found.operands[role]
        if (node := array.value.node) is None or node.op not in ("mul", "div"):
            continue
        pair = [named(value, array.names) for value in node.inputs]
        wide, by = pair if node.op == "div" or source_of(pair[0]).present else pair[::-1]
        narrow, number = source_of(wide, "up", whole=True), source_of(by)
        is_widened = narrow.value.dtype.itemsize < array.value.dtype.itemsize
        if is_widened and narrow.present == array.present and number.value.size == 1:
            known = constants().evaluate(number.value)
            if known is not None and 0 < (scale := float(known.item())) < math.inf:
                found.operands[role] = narrow
                found.scales[role] = scale if node.op == "mul" else 1 / scale


def _require_kernel(found: Match, graph: ir.Graph) -> None:
    query, key, value = (found.operands[role] for role in ("query", "key", "value"))
    dtype = query.value.dtype

    def is_only_rounded(output: ir.Value) -> bool:
        return output not in graph.returned and all(
            is_only_rounded(user.outputs[0])
            if user.op in VIEWS or moved_axes(user) is not None
            else user.op == CAST and user.outputs[0].dtype == dtype
            for user in graph.users(output)
        )

    is_rounded = all(is_only_rounded(x.value) for role, x in found.results if role == "output")
    is_half = dtype in (jnp.bfloat16, jnp.float16) and key.value.dtype == value.value.dtype == dtype
    if not is_half or not (found.weights_dtype in (dtype, None) or is_rounded):
        advice = (
            f"bfloat16 would spare {2 * found.scores.value.nbytes:,} bytes of scores and weights"
        )
        raise Refusal("full-precision", f"cuDNN takes only half precision, and {advice}")
    head = query.sizes.get(FEATURES, 1)
    if head % 8 or head > LARGEST_HEAD or value.sizes.get(FEATURES) != head:
        reason = f"cuDNN takes heads of one size, a multiple of 8 up to {LARGEST_HEAD}"
        raise Refusal("head-size", f"{reason}, and not {head} and {value.sizes.get(FEATURES)}")


def _replace(
    editor: ir.Editor,
    fused: Fused,
    wanted: Sequence[tuple[Role, Named]],
    shards: Shards | None,
    like: ir.Node,
) -> None:
    """With a stand-in, whose plain function is the user's own nodes."""
    is_forward = wanted[0][0] == "output"
    operands = {k: x for k, x in fused.operands.items() if k != "cotangent" or not is_forward}
    leaves, results = [x.value for x in operands.values()], [x.value for _, x in wanted]
    reached = ir.frontier(results, set(leaves).__contains__)
    inputs = list(dict.fromkeys(x for x in (*leaves, *reached) if ir.literal(x) is None))
    plain = functools.partial(ir.emit, ir.subgraph(editor.graph, inputs, results))
    literals = {x: jnp.dtype(x.dtype).type(ir.literal(x)) for x in leaves if x not in inputs}

    def local(*arrays: Any) -> list[Any]:
        return fused.compute(wanted, dict(zip(operands, arrays, strict=True)))

    whole = shards.map(local, [*operands.values()], [x for _, x in wanted]) if shards else local

    def fast(*arrays: Any) -> list[Any]:
        given = literals | dict(zip(inputs, arrays, strict=True))
        # In a `shard_map`, the gradient of an array that devices share would be summed over them.
        # The user's backward pass does that itself, afterwards.
        varying = (ir.varying_like(given[x], *(y.aval for y in results)) for x in leaves)
        return list(map(ir.conform, whole(*varying), results))

    bind = functools.partial(
        fused_attention.bind,
        fast=Opaque(fast),
        plain=Opaque(plain),
        avals=tuple(value.aval for value in results),
        devices=shards.mesh.size if shards else 1,
    )
    editor.replace(results, editor.call(bind, *inputs, like=like))


def lower_fast(context: Any, *operands: Any, fast: Opaque, **_: Any) -> Any:
    return mlir.lower_fun(fast.traced_once, multiple_results=True)(
        with_device_named(context), *operands
    )


def _lower_for_cuda(context: Any, *operands: Any, **params: Any) -> Any:
    card = local_card() if is_for_devices(context, params["devices"]) else None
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
