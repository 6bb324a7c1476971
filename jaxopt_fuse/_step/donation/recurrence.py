"""Tells an RNN, whose carry is state, from a scan over layers, whose carry is the batch."""

from collections.abc import Mapping

import numpy as np

from jaxopt_fuse._ir import Graph, Scan, Value, bodies
from jaxopt_fuse._ir.primitives import CALLS, MATMULS

_CARRY, _INPUT = 1, 2


def is_recurrent(scan: Scan) -> bool:
    """Whether `scan` reads a sequence, and multiplies its carry by the same weights each step."""
    _, carry, xs = scan.split_inputs(scan.body.inputs)
    sources = dict.fromkeys(carry, _CARRY) | dict.fromkeys(xs, _INPUT)
    return any(map(_is_data, xs)) and _has_fixed_weights(scan.body, sources)


def _is_data(x: Value) -> bool:
    """Not a time or a random key, which a solver or a stack of tied layers scans over."""
    return x.size > 1 and isinstance(x.dtype, np.dtype) and x.dtype != np.uint32


def _has_fixed_weights(graph: Graph, given: Mapping[Value, int]) -> bool:
    sources = dict(given)
    for node in graph.nodes:
        operands = [sources.get(value, 0) for value in node.inputs]
        if node.op in MATMULS and min(operands) == 0 and max(operands) & _CARRY:
            return True
        if node.op in CALLS:
            inner = bodies(node)[0]
            if _has_fixed_weights(inner, dict(zip(inner.inputs, operands, strict=True))):
                return True
        merged = 0
        for operand in operands:
            merged |= operand
        sources.update(dict.fromkeys(node.outputs, merged))
    return False
