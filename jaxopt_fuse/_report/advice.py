"""What to try next. Each figure comes from laying out or compiling the change that is advised."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._packing.layout import DEFAULT_MAX_LEAF_SIZE, make_layout
from jaxopt_fuse._packing.packed import is_packed
from jaxopt_fuse._report.donation import advise_on_donation, state_arguments
from jaxopt_fuse._report.findings import Donation, Stall, format_bytes, listed
from jaxopt_fuse._report.program import Program, with_options
from jaxopt_fuse._step.call.signature import Key
from jaxopt_fuse._step.objects.frozen import is_frozen
from jaxopt_fuse._step.plan import Plan

# Smaller gains are not worth a change to anyone's code.
_FEWEST_BUFFERS_SAVED = 8
_SMALLEST_SHARE_OF_MEMORY = 0.05


def advise(
    program: Program, plan: Plan, donation: Sequence[Donation], stalls: Sequence[Stall]
) -> list[str]:
    assert plan.reuse is not None
    updated = state_arguments(program, plan.reuse) if plan.reuse.state.updated else []
    return [
        *advise_on_donation(program, plan, plan.reuse),
        *_wasted_donation(program, donation),
        *_packing(program, {*program.donated, *updated}),
        *_memory_budget(program, plan),
        *_callbacks(stalls),
    ]


def _packing(program: Program, state: set[Key]) -> Iterator[str]:
    """Only state gains: an argument that is new on each call would have to be packed each time."""
    names, saved = [], 0
    for key, tree in program.call.items():
        if key in state and not _holds_packed_or_objects(tree):
            leaves, treedef = jax.tree.flatten(tree)
            buckets = make_layout(treedef, leaves, DEFAULT_MAX_LEAF_SIZE).buckets
            saved += sum(len(bucket.members) - 1 for bucket in buckets)
            names += [program.step.signature.name(key)] if buckets else []
    if saved >= _FEWEST_BUFFERS_SAVED:
        count = len(program.buffers)
        yield (
            f"Packing {listed(names)} takes {count} buffers per call down to {count - saved}. "
            f"Before the loop, write `{'; '.join(f'{x} = jf.pack({x})' for x in names)}`."
        )


def _holds_packed_or_objects(tree: Any) -> bool:
    def is_either(node: Any) -> bool:
        return is_packed(node) or is_frozen(node)

    return any(map(is_either, jax.tree.leaves(tree, is_leaf=is_either)))


def _wasted_donation(program: Program, donation: Sequence[Donation]) -> Iterator[str]:
    if program.step.options.donates_automatically:
        return
    for x in donation:
        if x.offered_bytes and not x.reused_bytes:
            yield (
                f"Donating `{x.argument}` saves nothing: no result takes over any of its "
                f"{format_bytes(x.offered_bytes)}."
            )


def _memory_budget(program: Program, plan: Plan) -> Iterator[str]:
    if program.step.options.memory_budget is not None:
        return
    if any(x.op == "scan" and x.is_backward for x in ir.walk(plan.original)):
        budgeted = Program(with_options(program.jitted, memory_budget="sqrt"), program.call)
        saved = program.peak_bytes - budgeted.peak_bytes
        if saved >= _SMALLEST_SHARE_OF_MEMORY * program.peak_bytes:
            yield (
                f'`memory_budget="sqrt"` would save {format_bytes(saved)} of the '
                f"{format_bytes(program.peak_bytes)} peak, by running each scan's forward pass "
                "twice."
            )


def _callbacks(stalls: Sequence[Stall]) -> Iterator[str]:
    if any(stall.kind == "callback" for stall in stalls):
        yield (
            "If a callback only reports values, return them instead and add them to a "
            "`jf.MetricLog`, which doesn't hold the device up."
        )
