"""Prepares the step of an unrolled loop for XLA's GPU backend.

Left alone, XLA fuses a carry's elementwise history into every kernel that reads it, so each step
of an iteration repeats the ones before. Barriers make every step the same few small kernels, which
are also compiled only once.
"""

import collections
from collections.abc import Callable
from typing import Any

from jax import lax

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir import frontier
from jaxopt_fuse._ir.mobility import Kind, kind
from jaxopt_fuse._ir.primitives import ADDITIONS, MATMULS, REDUCTIONS

_CAST = "convert_element_type"
_FINISHING = (*ADDITIONS, _CAST)


def call_by_index(step: Callable[..., Any], xs: list[Any], carry: Any, number: list[Any]) -> Any:
    """`step` on one row of `xs`. With its number hidden, all steps compile to the same kernels."""
    index = lax.optimization_barrier(number[0])
    rows = [
        lax.dynamic_index_in_dim(x, index, keepdims=False, allow_negative_indices=False) for x in xs
    ]
    return step(carry, rows)


def emit_fenced(step: ir.Graph, num_consts: int, num_carry: int, *arguments: Any) -> list[Any]:
    """Run `step`, writing what it hands to a matmul, a stack or the next step to memory once."""
    inputs = set(step.inputs)
    matmuls = [node for node in step.nodes if node.op in MATMULS]
    operands = {value for node in matmuls for value in node.inputs}
    operands = (operands | _shared_by_reductions(step)) - inputs
    operands &= ir.descendants(step, step.inputs[num_consts:])
    settled = inputs | operands | {node.outputs[0] for node in matmuls}

    arrays = dict(zip(step.inputs, arguments, strict=True))
    for node in step.nodes:
        results = ir.bind(node, *(_look_up(arrays, value) for value in node.inputs))
        for value, array in zip(node.outputs, results, strict=True):
            arrays.setdefault(
                value, lax.optimization_barrier(array) if value in operands else array
            )

    # These barriers stand between steps only: inside one they would split its kernel in two.
    known = {value: arrays[value] for value in arrays if value in settled}
    for value in _handed_on(step, num_carry, settled):
        known[value] = lax.optimization_barrier(arrays[value])
    return ir.emit(ir.subgraph(step, known, step.outputs), *known.values())


def _look_up(arrays: dict[ir.Value, Any], value: ir.Value) -> Any:
    return value.data if isinstance(value, ir.Constant) else arrays[value]


def _shared_by_reductions(step: ir.Graph) -> set[ir.Value]:
    """Reductions that are ready at the same time become one kernel if they read the same array."""
    groups = collections.defaultdict(list)
    for node in step.nodes:
        if node.op in REDUCTIONS:
            (operand,) = node.inputs
            history = ir.ancestors([operand], stop=step.inputs)
            waits_for = frozenset(earlier for earlier in history if kind(earlier) is not Kind.CHEAP)
            groups[operand.shape, node.params["axes"], waits_for].append(history)
    shared = set()
    for (shape, *_), histories in groups.items():
        common = set.intersection(*histories) if len(histories) > 1 else set()
        values = [n.outputs[0] for n in step.nodes if n in common and n.op != _CAST]
        shared.update([value for value in values if value.shape == shape][-1:])
    return shared


def _handed_on(step: ir.Graph, num_carry: int, settled: set[ir.Value]) -> list[ir.Value]:
    wanted = list(step.outputs[num_carry:])
    for value in step.outputs[:num_carry]:
        # The next step's first kernel can finish a matmul, and add to it, at no cost.
        terms = frontier([value], lambda term: term in settled or term.op not in _FINISHING)
        wanted += terms if any(term.op in MATMULS for term in terms) else [value]
    # Joining and cutting are left to the kernel that stacks a whole iteration.
    pieces = frontier(wanted, lambda v: v in settled or v.op not in ("concatenate", "slice"))
    return [value for value in pieces if value not in settled and value.node is not None]
