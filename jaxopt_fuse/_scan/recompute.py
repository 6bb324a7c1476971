"""Has a backward loop compute what it read from a stack."""

import dataclasses

import jax

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._scan.loop import Loop


def stack_of(value: ir.Value, length: int) -> ir.Value:
    """A name for the stack of `value`, which no node computes until the new loop is traced."""
    return ir.Value(jax.core.ShapedArray((length, *value.shape), value.dtype))


def recompute(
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
    recomputed = [ir.hide_flags(editor, x) for x in editor.inline(recipe, *arguments)]
    steps = x_ports | dict(zip(residuals, recomputed, strict=True))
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
