"""Shrinks what a forward loop stores for its backward loop.

Differentiation stacks every factor that the backward step multiplies by: eleven arrays for an
LSTM. Most are a few elementwise operations away from the gates and the carry, so the forward loop
stores those, and the backward step computes the rest inside the kernels it runs anyway.
"""

import dataclasses
from collections.abc import Collection

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._passes.loops.cut import cheapest_cut, storage_price
from jaxopt_fuse._passes.loops.kinds import Kind, kind
from jaxopt_fuse._passes.loops.loop import Loop, nbytes


def private_ys(forward: Loop, backward: Loop, graph: ir.Graph) -> list[ir.Value]:
    """The stacked results of `forward` that only `backward` reads, a step at a time."""
    if backward.length != forward.length:
        return []
    return [
        y
        for y in forward.ys
        if y not in graph.returned
        and set(graph.users(y)) == {backward.node}
        and 0 < backward.xs.count(y) == backward.operands.count(y)
    ]


def shrink(
    forward: Loop, backward: Loop, residuals: Collection[ir.Value]
) -> tuple[Loop, Loop] | None:
    """The two loops with fewer bytes passed between them, or None if there is nothing to gain."""
    inside = dict(zip(forward.results, forward.body.outputs, strict=True))
    wanted = [inside[y] for y in residuals]
    public = [y for y in forward.ys if y not in residuals]
    stacked = {inside[y]: y for y in public} | dict(zip(forward.step_xs, forward.xs, strict=True))
    # An array that the backward loop does not read yet would have to live longer.
    free = {value for value, outer in stacked.items() if outer.node is None or outer in backward.xs}
    free.update(inside[y] for y in public)

    def price(value: ir.Value) -> int:
        return 0 if value in free or value not in forward.varying else storage_price(value)

    def can_recompute(value: ir.Value) -> bool:
        return value.node is not None and kind(value.node) is Kind.CHEAP

    kept = [
        value for value in cheapest_cut(wanted, can_recompute, price) if value in forward.varying
    ]
    saved = nbytes(residuals) - forward.length * nbytes(v for v in kept if v not in free)
    if saved <= 0:
        return None

    added = [value for value in kept if value not in stacked]
    stacked.update({value: _stand_in(value, forward.length) for value in added})
    outputs = [*forward.carry_out, *(inside[y] for y in public), *added]
    lean = dataclasses.replace(
        forward,
        body=ir.subgraph(forward.body, forward.body.inputs, outputs),
        ys=[*public, *(stacked[value] for value in added)],
        freed=forward.freed + saved,
    )
    recipe = ir.subgraph(forward.body, [*forward.step_consts, *kept], wanted)
    sources = [stacked[value] for value in kept]
    rebuilt = _recompute(backward, list(residuals), recipe, list(forward.consts), sources)
    return lean, dataclasses.replace(rebuilt, freed=backward.freed + saved)


def _stand_in(value: ir.Value, length: int) -> ir.Value:
    """A name for the stack of `value`, which no node computes until the new loop is traced."""
    return ir.Value(value.aval.update(shape=(length, *value.shape), sharding=None))


def _recompute(
    loop: Loop,
    residuals: list[ir.Value],
    recipe: ir.Graph,
    consts: list[ir.Value],
    sources: list[ir.Value],
) -> Loop:
    """`loop`, getting each step of `residuals` from `recipe` on `consts` and `sources`."""
    const_ports = dict(zip(loop.consts, loop.step_consts, strict=True))
    x_ports = {x: port for x, port in zip(loop.xs, loop.step_xs, strict=True) if x not in residuals}
    for index, (outer, inner) in enumerate(zip([*consts, *sources], recipe.inputs, strict=True)):
        (const_ports if index < len(consts) else x_ports).setdefault(outer, ir.Value(inner.aval))

    inputs = [*const_ports.values(), *loop.carry_in, *x_ports.values()]
    editor = ir.Editor(ir.Graph(inputs, (), ()))
    arguments = [*(const_ports[c] for c in consts), *(x_ports[x] for x in sources)]
    steps = x_ports | dict(zip(residuals, editor.inline(recipe, *arguments), strict=True))
    outputs = editor.inline(
        loop.body,
        *(const_ports[c] for c in loop.consts),
        *loop.carry_in,
        *(steps[x] for x in loop.xs),
    )
    body = editor.finish(outputs)

    const_ports = {outer: port for outer, port in const_ports.items() if body.use_count(port)}
    inputs = [*const_ports.values(), *loop.carry_in, *x_ports.values()]
    body = ir.Graph(inputs, body.nodes, body.outputs)
    return dataclasses.replace(loop, body=body, consts=list(const_ports), xs=list(x_ports))
