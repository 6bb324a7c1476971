"""Estimate a loop's memory from its types, before XLA has seen it. Estimates err upwards."""

import math
from collections.abc import Iterable
from typing import Any

from jax.extend import core

from jaxopt_fuse._ir import Scan
from jaxopt_fuse._ir.versions import open_jaxpr
from jaxopt_fuse._passes.budget.plan import Costs

# XLA aligns each buffer: to 64 bytes on a CPU and to 256 on a GPU.
_ALIGNMENT = 256
# Room beside the residuals for what the `loops` pass stacks when it moves matmuls out of a block.
_HEADROOM = 2
# Counters, tuples and scratch space.
_BOOKKEEPING = 16 * 1024


def count_bytes(values: Iterable[Any]) -> int:
    """Return the total size of arrays or their types. Tokens take no room."""
    return sum(
        math.prod(value.shape) * value.dtype.itemsize for value in values if hasattr(value, "dtype")
    )


def working_bytes(jaxpr: Any) -> int:
    """Return the size of all that `jaxpr` computes, as if nothing were fused or freed."""
    total = 0
    for eqn in jaxpr.eqns:
        inner = list(core.jaxprs_in_params(eqn.params))
        total += sum(working_bytes(body) for body in inner)
        total += sum(_aligned(count_bytes([var.aval])) for var in eqn.outvars)
    return total


def unpaired_bytes(backward: Scan) -> int:
    """Return the memory of a backward scan that is kept whole, with all that it reads."""
    node = backward.node
    stacked = count_bytes(backward.split_inputs(node.inputs)[2])
    working = working_bytes(open_jaxpr(node.params["jaxpr"])[0])
    return _HEADROOM * stacked + count_bytes(node.outputs) + working + _BOOKKEEPING


def loop_costs(
    length: int,
    *,
    residuals: int,
    carry: int,
    gradients: int,
    slices: int,
    stacked: int,
    working: int,
) -> Costs:
    """Turn the sizes of a loop's parts, in bytes, into the costs that the planner weighs.

    Args:
        length: The number of steps.
        residuals: What one step keeps for the backward pass.
        carry: The forward carry.
        gradients: The backward carry: the gradient of the carry, and the sums for the weights.
        slices: What one step reads from and writes to other stacked arrays, in either pass.
        stacked: The part of `slices` that is temporary memory for all steps at once.
        working: All that one step computes.
    """
    return Costs(
        length=length,
        residuals=_HEADROOM * residuals,
        carry=carry,
        slices=slices,
        level=2 * (carry + gradients),
        fixed=length * stacked + working + carry + gradients + _BOOKKEEPING,
    )


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
