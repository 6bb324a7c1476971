"""What to try next. Each figure comes from laying out or compiling the change that is advised."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._packing.api import pack_tree
from jaxopt_fuse._packing.buffers import as_shape
from jaxopt_fuse._packing.packed import is_packed
from jaxopt_fuse._report.donation import advise_on_donation, state_arguments
from jaxopt_fuse._report.findings import format_bytes, listed, short
from jaxopt_fuse._report.program import Program, with_options
from jaxopt_fuse._report.stalls import find_reports
from jaxopt_fuse._step.call.signature import Key
from jaxopt_fuse._step.objects.frozen import is_frozen
from jaxopt_fuse._step.plan import Plan

# Smaller gains are not worth a change to anyone's code.
_FEWEST_BUFFERS_SAVED = 8
_SMALLEST_SHARE_OF_MEMORY = 0.05


def advise(program: Program, plan: Plan, flags: list[str]) -> list[str]:
    """`flags` are those of JAX's for debugging that the caller has on."""
    assert plan.reuse is not None
    updated = state_arguments(program, plan.reuse) if plan.reuse.state.updated else []
    return [
        *_debug_flags(program, flags),
        *advise_on_donation(program, plan),
        *_wasted_donation(program),
        *_packing(program, {*program.donated, *updated}),
        *_memory_budget(program, plan),
        *_callbacks(plan),
    ]


def _debug_flags(program: Program, flags: list[str]) -> Iterator[str]:
    if not program.step.options.donates_automatically:
        flags = [name for name in flags if name != "jax_debug_infs"]  # JAX still donates
    if flags and program.donated:
        yield f"Turn off {listed(flags)}. Until then a call reuses nothing, unlike the one shown."


def _packing(program: Program, state: set[Key]) -> Iterator[str]:
    """Only state gains: an argument that is new on each call would have to be packed each time."""
    packed: dict[Key, Any] = {}
    for key, tree in program.call.items():
        if key in state and not _holds_packed_or_objects(tree):
            shapes = pack_tree(jax.tree.map(_without_memory, tree))
            packed |= {key: shapes} if shapes._layout.buckets else {}
    saved = sum(len(x.members) - 1 for tree in packed.values() for x in tree._layout.buckets)
    names = list(map(program.step.signature.name, packed))
    if saved >= _FEWEST_BUFFERS_SAVED and _suits_the_shardings(program, packed):
        count = len(program.buffers)
        yield (
            f"Packing {listed(names)} takes {count} buffers per call down to {count - saved}. "
            f"Before the loop, write `{'; '.join(f'{x} = jf.pack({x})' for x in names)}`."
        )


def _without_memory(leaf: Any) -> Any:
    """A shape for whatever `pack` would copy. A 64-bit NumPy array stays out of the buckets."""
    is_array = isinstance(leaf, jax.Array | np.ndarray)
    is_canonical = is_array and jax.dtypes.canonicalize_dtype(leaf.dtype, True) == leaf.dtype
    return as_shape(leaf) if is_canonical else leaf


def _suits_the_shardings(program: Program, packed: dict[Key, Any]) -> bool:
    """`in_shardings` or `out_shardings` may partition a leaf that would be in a bucket."""
    if program.step.options.sets_shardings:
        try:
            program.call.map(packed.get).apply(with_options(program.jitted).trace)
        except ValueError:
            return False
    return True


def _holds_packed_or_objects(tree: Any) -> bool:
    def is_either(node: Any) -> bool:
        return is_packed(node) or is_frozen(node)

    return any(map(is_either, jax.tree.leaves(tree, is_leaf=is_either)))


def _wasted_donation(program: Program) -> Iterator[str]:
    if program.step.options.donates_automatically:
        return
    for key, _ in program.call.items():
        offered = [x for x in program.buffers if x.argument == key and x.offered]
        if (size := sum(x.nbytes for x in offered)) and not any(x.reused for x in offered):
            yield (
                f"Donating `{program.step.signature.name(key)}` saves nothing: no result takes "
                f"over any of its {format_bytes(size)}."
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


def _callbacks(plan: Plan) -> Iterator[str]:
    places = list(dict.fromkeys(short(ir.source_line(x)) for x in find_reports(plan.graph)))
    if places:
        yield (
            f"Return the values that are reported at {listed(places)}, and add them to a "
            "`jf.MetricLog`, which doesn't hold the device up."
        )
