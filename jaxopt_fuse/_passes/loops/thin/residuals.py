"""Shrinks what a forward loop stores for its backward loop.

Differentiation stacks every factor that the backward step multiplies by: eleven arrays for an
LSTM. Most are a few elementwise operations away from the gates and the carry, so the forward loop
stores those, and the backward step computes the rest inside the kernels it runs anyway.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Collection, Container, Sequence

from jax import lax

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir import is_float, nbytes
from jaxopt_fuse._ir.mobility import Kind, first_outside, kind
from jaxopt_fuse._ir.primitives import ARITHMETIC, VIEWS
from jaxopt_fuse._ir.ties import jumps
from jaxopt_fuse._passes.loops.analyse.cut import cheapest_cut, storage_price
from jaxopt_fuse._passes.loops.analyse.network import may_hold_weights
from jaxopt_fuse._passes.loops.analyse.surroundings import Site
from jaxopt_fuse._scan.loop import Loop
from jaxopt_fuse._scan.pairing import Pair
from jaxopt_fuse._scan.recompute import recompute, stack_of

# An `exp` or a `concatenate` in a backward step costs more than reading its result: a selective
# scan took half as long again with the one, and a stencil a twentieth longer with the other.
_FREE = ARITHMETIC | VIEWS | {"broadcast_in_dim", "dynamic_slice", "iota", "slice", "split"}


def shrink_all(
    loops: Sequence[Loop], pairs: Sequence[Pair], networks: Container[ir.Node], site: Site
) -> list[Loop]:
    """`loops`, with fewer bytes passed within each of `pairs`."""
    current = {loop.node: loop for loop in loops}
    for pair in pairs:
        for scan in pair.backwards:
            forward, backward = current[pair.forward.node], current[scan.node]
            if forward.length < 2 or forward.node.effects or backward.node.effects:
                continue
            private = [y for y in pair.residuals if set(site.graph.users(y)) == {scan.node}]
            compared = forward.compared | _compared(backward)
            forward = current[forward.node] = dataclasses.replace(forward, compared=compared)
            private = [y for y in private if y not in compared]
            # A network's matmuls dwarf its functions, and thinning hoists what does not vary.
            is_network = forward.node in networks and backward.node in networks
            if not is_network:
                steps = dict(zip(forward.ys, forward.step_ys, strict=True))
                private = [y for y in private if steps[y] in forward.varying]
            is_cheap = forward.is_cheap if is_network else functools.partial(_is_free, forward)
            is_kernel = site.target.architecture is not None and "kernels" in site.context.passes
            alive = [x for x in forward.xs if _is_argument(x, is_kernel and not is_network)]
            if (lean := _shrink(forward, backward, private, is_cheap, alive)) is None:
                continue
            if not is_network and lean[0].freed < forward.length * site.target.least_recomputed:
                continue
            is_launched = site.target.launches_loops and not may_hold_weights(forward, site)
            if is_network and is_launched and not site.context.auto_sharded:
                lean = _join_all(*lean)
            current[forward.node], current[backward.node] = lean
            site.context.applied(
                forward.node,
                "recomputed",
                f"cut what a scan stores from {nbytes(forward.ys):,} to {nbytes(lean[0].ys):,} "
                "bytes, by recomputing elementwise values in its backward pass",
            )
    return list(current.values())


def _compared(backward: Loop) -> set[ir.Value]:
    """The stacks that a custom rule or a checkpoint may compare with one another."""
    stacks = dict(zip(backward.step_xs, backward.xs, strict=True))
    tested = [value for node in backward.body.nodes if jumps(node) for value in node.inputs]
    found = {stacks[x] for x in ir.frontier(tested, stacks.__contains__) if x in stacks}
    return found if len(found) > 1 else set()


def _is_argument(stack: ir.Value, in_any_order: bool) -> bool:
    """A kernel reads a transposed array where it is, unless its last axis has moved."""
    if (node := stack.node) is None:
        return True
    is_view = node.op == "transpose" and node.params["permutation"][-1] == stack.ndim - 1
    return in_any_order and is_view and node.inputs[0].node is None


def _is_free(loop: Loop, value: ir.Value) -> bool:
    """Whether a backward step that is not thinned can compute `value` again at no cost in time."""
    if not loop.is_cheap(value) or value.node is None:
        return False
    invariant = ir.ancestors(x for x in value.node.inputs if x not in loop.varying)
    return first_outside([value.node, *invariant], _FREE) is None


def _shrink(
    forward: Loop,
    backward: Loop,
    residuals: Collection[ir.Value],
    is_cheap: Callable[[ir.Value], bool],
    alive: Sequence[ir.Value],
) -> tuple[Loop, Loop] | None:
    """The two loops with fewer bytes passed between them, or None if there is nothing to gain."""
    inside = dict(zip(forward.results, forward.body.outputs, strict=True))
    wanted = [inside[y] for y in residuals]
    public = [y for y in forward.ys if y not in residuals]
    stacked = {inside[y]: y for y in public} | dict(zip(forward.step_xs, forward.xs, strict=True))
    # An array that the backward loop does not read yet would have to live longer.
    free = {value for value, outer in stacked.items() if outer in (*alive, *backward.xs)}
    free.update(inside[y] for y in public)

    def price(value: ir.Value) -> int:
        return 0 if value in free or value not in forward.varying else storage_price(value)

    kept = [value for value in cheapest_cut(wanted, is_cheap, price) if value in forward.varying]
    saved = nbytes(residuals) - forward.length * nbytes(v for v in kept if v not in free)
    if saved <= 0:
        return None

    added = [value for value in kept if value not in stacked]
    stacked.update({value: stack_of(value, forward.length) for value in added})
    outputs = [*forward.carry_out, *(inside[y] for y in public), *added]
    lean = dataclasses.replace(
        forward,
        body=ir.subgraph(forward.body, forward.body.inputs, outputs),
        ys=[*public, *(stacked[value] for value in added)],
        is_edited=True,
        freed=forward.freed + saved,
    )
    recipe = ir.subgraph(forward.body, [*forward.step_consts, *kept], wanted)
    sources = [stacked[value] for value in kept]
    rebuilt = recompute(backward, list(residuals), recipe, list(forward.consts), sources)
    return lean, dataclasses.replace(rebuilt, is_edited=True, freed=backward.freed + saved)


def _join_all(forward: Loop, backward: Loop) -> tuple[Loop, Loop]:
    """Store the residuals that `_shrink` chose side by side, so that one kernel writes them all."""
    # A matmul's operand is read whole later on, and might be had from another stack for free.
    apart = {v for node in forward.body.nodes if kind(node) is Kind.HEAVY for v in node.inputs}
    groups = collections.defaultdict(list)
    for y, value in zip(forward.ys, forward.step_ys, strict=True):
        if y.node is None and y in backward.xs and value not in apart and _can_join(value):
            groups[value.aval.update(shape=(*value.shape[:-1], 1))].append(y)
    for group in groups.values():
        if len(group) > 1:
            forward, backward = _join(forward, backward, group)
    return forward, backward


def _can_join(value: ir.Value) -> bool:
    return is_float(value) and value.ndim > 0 and value.aval.sharding.spec.partitions[-1] is None


def _join(forward: Loop, backward: Loop, residuals: list[ir.Value]) -> tuple[Loop, Loop]:
    inside = dict(zip(forward.ys, forward.step_ys, strict=True))
    pieces = [inside.pop(y) for y in residuals]
    axis, sizes = pieces[0].ndim - 1, [piece.shape[-1] for piece in pieces]
    editor = ir.Editor(forward.body)
    (whole,) = editor.call(lambda *arrays: lax.concatenate(arrays, axis), *pieces)
    body = editor.finish([*forward.carry_out, *inside.values(), whole])
    stack = stack_of(whole, forward.length)
    recipe = ir.trace(lambda array: lax.split(array, sizes, axis), whole.aval)
    return (
        dataclasses.replace(forward, body=body, ys=[*inside, stack]),
        recompute(backward, residuals, recipe, [], [stack]),
    )
