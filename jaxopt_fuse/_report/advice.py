"""What to try next. Each figure comes from laying out or compiling the change that is advised."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._packing.layout import DEFAULT_MAX_LEAF_SIZE, make_layout
from jaxopt_fuse._packing.packed import is_packed
from jaxopt_fuse._report.findings import Donation, Stall, format_bytes
from jaxopt_fuse._report.program import Program, with_donation, with_options
from jaxopt_fuse._step.objects.frozen import is_frozen
from jaxopt_fuse._step.plan import Plan

# Smaller gains are not worth a change to anyone's code.
_FEWEST_BUFFERS_SAVED = 8
_SMALLEST_SHARE_OF_MEMORY = 0.05


def advise(
    program: Program, plan: Plan, donation: Sequence[Donation], stalls: Sequence[Stall]
) -> list[str]:
    return [
        *_packing(program),
        *_automatic_donation(program, plan),
        *_wasted_donation(program, donation),
        *_memory_budget(program, plan),
        *_callbacks(stalls),
    ]


def _packing(program: Program) -> Iterator[str]:
    """Only state gains: an argument that is new on each call would have to be packed each time."""
    names, saved = [], 0
    for key, tree in program.call.items():
        if key in program.donated and not _holds_packed_or_objects(tree):
            leaves, treedef = jax.tree.flatten(tree)
            buckets = make_layout(treedef, leaves, DEFAULT_MAX_LEAF_SIZE).buckets
            saved += sum(len(bucket.members) - 1 for bucket in buckets)
            names += [program.step.signature.name(key)] if buckets else []
    if saved >= _FEWEST_BUFFERS_SAVED:
        count = len(program.buffers)
        yield (
            f"Packing {_listed(names)} takes {count} buffers per call down to {count - saved}. "
            f"Before the loop, write `{'; '.join(f'{x} = jf.pack({x})' for x in names)}`."
        )


def _holds_packed_or_objects(tree: Any) -> bool:
    def is_either(node: Any) -> bool:
        return is_packed(node) or is_frozen(node)

    return any(map(is_either, jax.tree.leaves(tree, is_leaf=is_either)))


def _automatic_donation(program: Program, plan: Plan) -> Iterator[str]:
    missed = [key for key, _ in program.call.items() if key in plan.donated - program.donated]
    if missed:
        automatic = Program(with_donation(program.jitted, None), program.call)
        if (gain := automatic.reused_bytes - program.reused_bytes) > 0:
            names = _listed([program.step.signature.name(key) for key in missed])
            yield (
                f"Leaving out `donate_argnums` and `donate_argnames` would donate {names} and "
                f"reuse {format_bytes(gain)} more, if you don't need the old value after the call."
            )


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


def _listed(names: Sequence[str]) -> str:
    *others, last = (f"`{name}`" for name in names)
    return f"{', '.join(others)} and {last}" if others else last
