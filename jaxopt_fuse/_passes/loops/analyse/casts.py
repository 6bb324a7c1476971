"""Finds a step that casts its weights down, whose loop must keep its own derivative.

JAX casts each step's share of a weight's gradient back up, and sums in the wide type. Once the cast
has left the loop it would sum in the narrow one, which loses the later steps or overflows.
"""

from jaxopt_fuse._ir import is_float
from jaxopt_fuse._scan.loop import Loop


def narrows_weights(loop: Loop) -> bool:
    """Whether a step rounds something that is the same in all steps to a narrower float."""
    return any(
        result.dtype.itemsize < operand.dtype.itemsize
        for node in loop.body.nodes
        if node.outputs[0] not in loop.varying
        for operand in filter(is_float, node.inputs)
        for result in filter(is_float, node.outputs)
        if operand.shape or not operand.aval.weak_type
    )
