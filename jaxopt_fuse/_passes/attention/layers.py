"""Brings together the parts of an attention that a scan or a checkpoint keeps apart.

The masks are made outside, and move in. Differentiation stacks a scan's scores for the backward
loop, whose step now computes them again, as under `jax.checkpoint`.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Container, Sequence

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir.primitives import ARITHMETIC, CHEAP, REDUCTIONS, RELABELLING, VIEWS
from jaxopt_fuse._passes.attention.follow import Trail
from jaxopt_fuse._passes.attention.match import (
    match,
    products_of_softmaxes,
    sources_of_scores,
    sources_of_softmaxes,
)
from jaxopt_fuse._passes.attention.splitting import split_axes
from jaxopt_fuse._scan.loop import Loop
from jaxopt_fuse._scan.pairing import Pair, find_pairs
from jaxopt_fuse._scan.recompute import recompute, stack_of
from jaxopt_fuse._scan.refusal import Refusal

# What masks and scales are made with. They fuse into whatever reads them.
_SUNK = (
    ARITHMETIC | RELABELLING | VIEWS | {"broadcast_in_dim", "div", "iota", "rsqrt", "slice", "sqrt"}
)
_REMADE = CHEAP | REDUCTIONS | RELABELLING

LAYERS = ("remat2", "scan")

Fuse = Callable[[Sequence[ir.Graph]], Sequence[ir.Graph] | None]


def rewrite_layers(graph: ir.Graph, fuse: Fuse) -> ir.Graph:
    """`fuse` is given a body, or a scan's and its backward one's. It may return better ones."""
    editor = ir.Editor(graph)
    done: set[ir.Node] = set()

    @functools.cache
    def followed() -> set[ir.Value]:
        return {x for y in products_of_softmaxes(graph) for x in Trail(y, graph).meanings}

    def replace(loops: Sequence[Loop]) -> None:
        done.update(loop.node for loop in loops)
        loops = [_with_masks_inside(loop, graph) for loop in loops]
        if (bodies := fuse([loop.body for loop in loops])) is None:
            return
        new: dict[ir.Value, ir.Value] = {}
        for loop, body in zip(loops, bodies, strict=True):
            operands = (new.get(x, x) for x in loop.operands)
            results = editor.call(loop.with_body(body).as_scan().emit, *operands, like=loop.node)
            new.update(zip(loop.results, results, strict=True))
        old = [x for x in new if x.node is not None]
        editor.replace(old, map(new.__getitem__, old))

    for pair in find_pairs(graph):
        if loops := _without_stored_scores(pair, graph):
            replace(loops)
    for node in graph.nodes:
        if node.op not in LAYERS or node in done or node.effects:
            continue
        saved = _saved_scores(node, followed()) if node.op == "remat2" else set()
        if not saved and not _may_attend(node):
            continue
        if node.op == "scan":
            replace([Loop.of(node, graph, False)])
            continue
        inputs, body = _sink(node.inputs, ir.bodies(node)[0], graph, saved)
        for fused in fuse([body]) or ():
            editor.replace(node.outputs, ir.call_remat(editor, node, fused, inputs))
    return editor.finish()


def _may_attend(node: ir.Node) -> bool:
    return any(
        any(products_of_softmaxes(x)) or any(map(_may_attend, x.nodes)) for x in ir.bodies(node)
    )


def _saved_scores(checkpoint: ir.Node, followed: set[ir.Value]) -> set[ir.Value]:
    """Its operands that its policy saved and are scores or weights, and all that makes them."""
    ports = set(sources_of_softmaxes(body := ir.bodies(checkpoint)[0]))
    operands = set(checkpoint.inputs)
    found = _between(operands, lambda x: x not in followed)
    for x, port in zip(checkpoint.inputs, body.inputs, strict=True):
        sources = {*sources_of_scores([x], x.size)} if port in ports else set()
        if any(map(_is_batched_product, sources)):
            found.update(x for x in sources if x.op in _REMADE or _is_batched_product(x))
    return found | _made_again(found, operands)


def _is_batched_product(value: ir.Value) -> bool:
    node = value.node
    return bool(node and node.op == "dot_general" and node.params["dimension_numbers"][1][0])


def _made_again(scores: set[ir.Value], held: Container[ir.Value]) -> set[ir.Value]:
    """What makes the operands of the products among `scores` from the values `held`, if cheap.

    A checkpoint's backward pass remakes the queries and keys from these, and its scores have to
    be the product of the very same.
    """

    def stops(value: ir.Value) -> bool:
        return value in held or value.op not in _REMADE

    found: set[ir.Value] = set()
    for operand in {x for y in scores if y.node and _is_batched_product(y) for x in y.node.inputs}:
        if all(x in held or isinstance(x, ir.Constant) for x in ir.frontier([operand], stops)):
            found |= _between([operand], stops)
    return found


def _between(wanted: Collection[ir.Value], stops: Callable[[ir.Value], bool]) -> set[ir.Value]:
    """The values from `wanted` back to their frontier, which is left out."""
    return {x for node in ir.ancestors(wanted, {*ir.frontier(wanted, stops)}) for x in node.outputs}


def _without_stored_scores(pair: Pair, graph: ir.Graph) -> list[Loop]:
    """Both loops, with only what the scores are made from passed between them; or neither."""
    scans = (pair.forward, *pair.backwards)
    if len(scans) != 2 or any(scan.node.effects for scan in scans):
        return []
    forward, backward = (Loop.of(scan.node, graph, False) for scan in scans)
    if not _may_attend(forward.node):
        return []
    forward = _with_masks_inside(forward, graph)
    body = split_axes(forward.body)
    forward = dataclasses.replace(forward, body=body)
    followed = scores_and_weights(body)
    inside = dict(zip(forward.ys, forward.step_ys, strict=True))
    if not any(inside[y] in followed for y in pair.residuals):
        return []

    invariant = {x for node in body.nodes for x in node.inputs} - forward.varying
    held = {*inside.values(), *forward.step_xs, *invariant}
    followed |= _made_again(followed, held)

    def is_redone(value: ir.Value) -> bool:
        return value in followed or _is_made_from_less(value) or value not in forward.varying

    dropped = [y for y in pair.residuals if is_redone(inside[y])]
    wanted = [inside.pop(y) for y in dropped]
    kept = [x for x in ir.frontier(wanted, lambda x: not is_redone(x)) if x in forward.varying]
    stacks = {x: y for y, x in inside.items()} | dict(zip(forward.step_xs, forward.xs, strict=True))
    added = {x: stack_of(x, forward.length) for x in kept if x not in stacks}
    lean = dataclasses.replace(
        forward,
        body=ir.subgraph(body, body.inputs, [*forward.carry_out, *inside.values(), *added]),
        ys=[*inside, *added.values()],
    )
    recipe = ir.subgraph(body, [*forward.step_consts, *kept], wanted)
    sources = [(stacks | added)[x] for x in kept]
    return [lean, recompute(backward, dropped, recipe, list(forward.consts), sources)]


def scores_and_weights(body: ir.Graph) -> set[ir.Value]:
    """Of each attention in `body` that is held back by their being read."""
    followed: set[ir.Value] = set()
    for product in products_of_softmaxes(body):
        try:
            match(product, body)
        except Refusal as reason:
            if reason.code == "weights-read":
                followed.update(Trail(product, body).meanings)
    for node in body.nodes if followed else ():
        if node.op in CHEAP and not followed.isdisjoint(node.inputs):
            followed.update(node.outputs)
    return followed


def is_mask_of(value: ir.Value, given: Container[ir.Value]) -> bool:
    """Whether cheap operations make `value` from constants and smaller arrays among `given`."""
    sources = ir.frontier([value], lambda x: x.op not in _SUNK)
    is_given = all(x in given or isinstance(x, ir.Constant) for x in sources)
    return is_given and _is_made_from_less(value)


def _is_made_from_less(value: ir.Value) -> bool:
    """Whether cheap operations make `value` from booleans, integers and smaller arrays."""
    sources = ir.frontier(
        [value], lambda x: x.op not in _SUNK or (x.dtype == bool and x is not value)
    )
    return value.op in _SUNK and not any(
        ir.is_float(x) and x.size >= value.size > 1 for x in sources
    )


def _with_masks_inside(loop: Loop, graph: ir.Graph) -> Loop:
    consts, body = _sink(loop.consts, loop.body, graph)
    return dataclasses.replace(loop, body=body, consts=consts)


def _sink(
    operands: Sequence[ir.Value], body: ir.Graph, graph: ir.Graph, remade: Container[ir.Value] = ()
) -> tuple[list[ir.Value], ir.Graph]:
    """Others for the first `operands` of `body`, and a body that makes the masks and `remade`."""
    sunk = [x for x in operands if isinstance(x, ir.Constant) or _is_made_from_less(x)]
    reached = ir.frontier(sunk, lambda x: x.op not in _SUNK)
    scores = [x for x in operands if x in remade]
    reached += ir.frontier(scores, lambda x: x not in remade and not _is_made_from_less(x))
    sunk += scores
    outer = [*(x for x in operands if x not in sunk), *reached]
    ports = {x: ir.Value(x.aval) for x in outer if not isinstance(x, ir.Constant)}
    rest = body.inputs[len(operands) :]
    editor = ir.Editor(ir.Graph([*ports.values(), *rest], (), ()))
    made = editor.inline(ir.subgraph(graph, ports, operands), *ports.values())
    return list(ports), editor.finish(editor.inline(body, *made, *rest))
