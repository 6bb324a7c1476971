"""Keeps the step of a loop vectorized on a CPU when it cuts a row of its xs into gates.

XLA fuses the lookup of a row into the kernel that reads it. If that kernel reads the row at several
offsets, it loads the step's number again for each element, and runs about eight times slower.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax import lax

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir import is_float
from jaxopt_fuse._ir.primitives import ELEMENTWISE
from jaxopt_fuse._passes.loops.backends.staged.recurrence import Recurrence


def with_cut_rows_copied(
    step: Callable[..., Any], recurrence: Recurrence, carry: Any, rows: Sequence[Any]
) -> Any:
    """`step(carry, rows)`, once the rows that `recurrence` cuts up are in buffers of their own."""
    graph = recurrence.graph
    pairs = zip(rows, graph.inputs[len(graph.inputs) - len(rows) :], strict=True)
    return step(
        carry, [_copy(row) if is_float(x) and _is_cut(x, graph) else row for row, x in pairs]
    )


def _is_cut(row: ir.Value, step: ir.Graph) -> bool:
    reached, pieces = {row}, 0
    for node in step.nodes:
        if not reached.isdisjoint(node.inputs):
            if node.op in ELEMENTWISE:
                reached.update(node.outputs)
            elif node.op in ("split", "slice"):
                pieces += len(node.outputs)
    return pieces > 1


def _copy(row: Any) -> Any:
    """Nothing is fused across a `cond`. A barrier alone would not do: JAX 0.10.2 drops it first."""
    return lax.cond(lax.optimization_barrier(np.True_), lambda x: x, lax.neg, row)
