"""Passes a residual that is the same in every step once, instead of stacked.

From 0.12.2 on, JAX's forward scan stacks whatever its step derives from the weights alone, such as
joined or cast matrices. The backward scan would then seem to have other weights in each step.
"""

import dataclasses
import functools
from typing import Any

import jax
from jax import lax

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir import conform, frontier, is_float, nbytes
from jaxopt_fuse._ir.bodies import call_shard_map, shard_map_operands, shard_map_settings
from jaxopt_fuse._ir.mobility import Kind, kind
from jaxopt_fuse._passes.record import Context
from jaxopt_fuse._scan.loop import Loop, holds_scan


def unstack(graph: ir.Graph, context: Context) -> ir.Graph:
    """`graph`, with one copy of each such residual. Without a gradient it has none."""
    if not any(node.is_backward for node in ir.walk(graph)):
        return graph
    lean = _unstack_results(graph, context)
    return graph if lean is graph else _unstack_operands(lean, context)


def _unstack_results(graph: ir.Graph, context: Context) -> ir.Graph:
    """Turn each scan's stacks of one value into broadcasts, from the innermost scan outwards."""
    if not holds_scan(graph):
        return graph
    inside = functools.partial(_unstack_results, context=context)
    graph = ir.rewrite_bodies(ir.open_calls(graph), inside)
    editor = ir.Editor(graph)
    for loop in _loops(graph, context):
        steps = dict(zip(loop.ys, loop.step_ys, strict=True))
        fixed = {y: steps.pop(y) for y in loop.ys if _can_leave(steps[y], loop)}
        if not fixed:
            continue
        recipe = ir.subgraph(loop.body, loop.step_consts, list(fixed.values()))
        for y, once in zip(fixed, editor.inline(recipe, *loop.consts), strict=True):
            editor.replace([y], editor.call(functools.partial(_repeat, y), once, like=loop.node))
        body = ir.subgraph(loop.body, loop.body.inputs, [*loop.carry_out, *steps.values()])
        _rerun(editor, dataclasses.replace(loop, body=body, ys=list(steps)))
        context.applied(
            loop.node,
            "unstacked",
            f"spared a scan {nbytes(fixed):,} bytes of results that no step changes",
        )
    return editor.finish()


def _unstack_operands(graph: ir.Graph, context: Context, in_backward: bool = False) -> ir.Graph:
    """Give scans their repeated xs as constants, from the outermost scan inwards."""
    graph = _unstack_between_shard_maps(graph)
    editor = ir.Editor(graph)
    for loop in _loops(graph, context):
        repeated = list(filter(_is_repetition, loop.xs))
        # A gradient that is yet to be taken would sum a constant's shares in its own precision.
        is_narrow = any(is_float(x) and x.dtype.itemsize < 4 for x in repeated)
        if repeated and (in_backward or loop.is_backward or not is_narrow):
            _rerun(editor, _with_constants(loop, graph))
    graph = editor.finish()
    backward = {body for node in graph.nodes if node.is_backward for body in ir.bodies(node)}
    return ir.rewrite_bodies(
        graph, lambda body: _unstack_operands(body, context, in_backward or body in backward)
    )


def _unstack_between_shard_maps(graph: ir.Graph) -> ir.Graph:
    """A gradient makes two `shard_map`s of one. The second now does the repeating."""
    maps = [node for node in graph.nodes if node.op == "shard_map" and not node.effects]
    recipes: dict[ir.Value, ir.Graph] = {}  # how a shard of each such result is made from one copy
    copies: dict[ir.Value, ir.Value] = {}  # what is passed in its place
    editor = ir.Editor(graph)
    for node in maps:
        (body,) = ir.bodies(node)
        sources = {}
        for y, value in zip(node.outputs, body.outputs, strict=True):
            if _is_repetition(value) and _is_handed_over(y, node, graph):
                (sources[y],) = frontier([value], lambda x: not _is_repetition(x))
                recipes[y] = ir.subgraph(body, [sources[y]], [value])
        if not sources and copies.keys().isdisjoint(node.inputs):
            continue
        outputs = map(sources.get, node.outputs, body.outputs)
        lean = ir.subgraph(body, body.inputs, outputs)
        shard = functools.partial(_run_shard, node, lean, recipes)
        operands = [(copies.get(x, x), spec) for x, spec in shard_map_operands(node)]
        results = call_shard_map(editor, node, shard, operands, node.params["out_specs"])
        copies |= {y: results[y.index] for y in sources}
        others = [y for y in node.outputs if y not in sources]
        editor.replace(others, (results[y.index] for y in others))
    return editor.finish()


def _is_handed_over(result: ir.Value, node: ir.Node, graph: ir.Graph) -> bool:
    """Whether shards are joined along their first axis only to be split in the same way again."""
    spec = node.params["out_specs"][result.index]
    return (
        spec == jax.P(*spec.partitions[:1])
        and result not in graph.returned
        and all(
            reader.op == "shard_map"
            and not reader.effects
            and shard_map_settings(reader) == shard_map_settings(node)
            and all(given == spec for x, given in shard_map_operands(reader) if x is result)
            for reader in graph.users(result)
        )
    )


def _run_shard(
    node: ir.Node, body: ir.Graph, recipes: dict[ir.Value, ir.Graph], *arrays: Any
) -> list[Any]:
    """One copy travels with a first axis of length one, along which shards can be joined."""
    operands = (
        conform(ir.emit(recipes[x], lax.squeeze(array, [0]))[0], port) if x in recipes else array
        for x, port, array in zip(node.inputs, body.inputs, arrays, strict=True)
    )
    results = zip(node.outputs, ir.emit(body, *operands), strict=True)
    return [lax.expand_dims(array, [0]) if y in recipes else array for y, array in results]


def _loops(graph: ir.Graph, context: Context) -> list[Loop]:
    scans = (node for node in graph.nodes if node.op == "scan" and not node.effects)
    loops = (Loop.of(node, graph, context.auto_sharded) for node in scans)
    return [loop for loop in loops if loop.length > 1]


def _can_leave(value: ir.Value, loop: Loop) -> bool:
    mesh = value.aval.sharding.mesh  # `auto_axes` leaves residuals on a mesh of its own
    return (
        value not in loop.varying
        and (mesh.empty or any(mesh == x.aval.sharding.mesh for x in loop.body.inputs))
        and all(kind(node) is not Kind.PINNED for node in ir.ancestors([value]))
    )


def _repeat(stack: ir.Value, array: Any) -> Any:
    return conform(lax.broadcast(array, stack.shape[:1]), stack)


def _is_repetition(value: ir.Value) -> bool:
    """Whether `value` is its operand, repeated along a new first axis and otherwise unchanged."""
    if value.node is None or value.op != "broadcast_in_dim" or not value.shape:
        return False
    source = value.node.inputs[0]
    spec = value.aval.sharding.spec
    return (
        tuple(value.node.params["broadcast_dimensions"]) == tuple(range(1, value.ndim))
        and value.shape[1:] == source.shape
        and spec.update(partitions=spec.partitions[1:]) == source.aval.sharding.spec
    )


def _with_constants(loop: Loop, graph: ir.Graph) -> Loop:
    """Further repetitions move into the body, where the scans that they are meant for see them."""
    ports = list(zip(loop.xs, loop.step_xs, strict=True))
    kept = [(x, port) for x, port in ports if not _is_repetition(x)]
    repeated = {port: x.node.inputs[0] for x, port in ports if x.node and _is_repetition(x)}
    sources = frontier(repeated.values(), lambda value: not _is_repetition(value))
    added = [ir.Value(source.aval) for source in sources]

    inputs = [*loop.step_consts, *added, *loop.carry_in, *(port for _, port in kept)]
    editor = ir.Editor(ir.Graph(inputs, (), ()))
    rows = editor.inline(ir.subgraph(graph, sources, repeated.values()), *added)
    given = dict(zip(repeated, rows, strict=True))
    outputs = editor.inline(loop.body, *(given.get(port, port) for port in loop.body.inputs))
    return dataclasses.replace(
        loop, body=editor.finish(outputs), consts=[*loop.consts, *sources], xs=[x for x, _ in kept]
    )


def _rerun(editor: ir.Editor, loop: Loop) -> None:
    editor.replace(loop.results, editor.call(loop.as_scan().emit, *loop.operands, like=loop.node))
