"""Estimates the scratch memory of the matmuls that leave a loop, on a GPU.

XLA cuts up the sum of a matmul that is too small to fill the device, and keeps a float32 result for
each piece. With a library's workspace that is tens of MiB at most, which counts only in a small
program.
"""

import collections
import math

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir.primitives import ADDITIONS
from jaxopt_fuse._passes.loops.thin.stages import Plan
from jaxopt_fuse._target import (
    LIBRARY_WORKSPACE,
    LONGEST_UNSPLIT_SUM,
    MATMUL_TILE,
    SHORTEST_SPLIT_MATMUL,
    Target,
)


def partial_bytes(plan: Plan, steps: int, target: Target) -> int:
    """The most that is held at one time, when the matmuls take `steps` steps at once."""
    loop = plan.loop
    matmuls = [
        node
        for node in loop.body.nodes
        if node.op == "dot_general"
        and node.outputs[0] in loop.varying
        and not loop.is_recurrent(node)
    ]
    totalled = set(plan.sums.nodes)
    sharers = collections.Counter(v for node in matmuls if node in totalled for v in node.inputs)
    held: collections.Counter[ir.Value] = collections.Counter()
    workspace = 0
    for node in matmuls:
        batch, rows, columns, summed = _sizes(node)
        if node in totalled:  # XLA joins those that share an operand
            left, right = (sharers[value] for value in node.inputs)
            rows, columns = (rows, columns * left) if left > right else (rows * right, columns)
            summed *= steps
        elif (side := loop.weight_side(node)) is None:
            batch *= steps
        else:
            rows, columns = (rows * steps, columns) if side else (rows, columns * steps)
        # One kernel adds up the pieces of all the products in a sum.
        pieces = _pieces_bytes(batch, rows, columns, summed, target)
        held[_whole_sum(node.outputs[0], loop.body)] += pieces
        if pieces and summed > LONGEST_UNSPLIT_SUM and node.inputs[0].dtype.itemsize >= 4:
            workspace = LIBRARY_WORKSPACE
    return workspace + max(held.values(), default=0)


def _sizes(node: ir.Node) -> tuple[int, int, int, int]:
    """The batch, rows, columns and summed size of a `dot_general`."""
    left, right = node.inputs
    summed, batch = (
        max(math.prod(left.shape[axis] for axis in axes[0]), 1)
        for axes in node.params["dimension_numbers"]
    )
    return batch, left.size // (batch * summed), right.size // (batch * summed), summed


def _pieces_bytes(batch: int, rows: int, columns: int, summed: int, target: Target) -> int:
    tiles = batch * max(rows / MATMUL_TILE, 1) * max(columns / MATMUL_TILE, 1)
    if summed < SHORTEST_SPLIT_MATMUL * tiles or 2 * tiles > target.processors:
        return 0
    pieces = min(math.sqrt(summed / tiles) / 2, target.processors / tiles)
    return 4 * batch * rows * columns * 2 ** round(math.log2(pieces))


def _whole_sum(value: ir.Value, body: ir.Graph) -> ir.Value:
    while len(users := body.users(value)) == 1 and users[0].op in ADDITIONS:
        value = users[0].outputs[0]
    return value
