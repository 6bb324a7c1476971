"""From the leaves that a function sees to the buffers that a call passes and gets back."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
from jax.tree_util import PyTreeDef

from jaxopt_fuse._ir import Graph
from jaxopt_fuse._packing.packed import is_packed
from jaxopt_fuse._step.call.signature import Arguments
from jaxopt_fuse._step.call.static import is_static
from jaxopt_fuse._step.donation.rule import State


@dataclasses.dataclass(frozen=True)
class Reuse:
    """What a call could save. Positions count the inputs and outputs of its graph.

    Attributes:
      successors: For each input of the state, the output that can take over its buffer.
      unchanged: For each input that is returned as it is, the output that it is.
      expendable: The inputs that are buffers of a `Packed` which the function updates.
    """

    state: State
    successors: dict[int, int]
    unchanged: dict[int, int]
    expendable: frozenset[int]


def find_reuse(state: State, call: Arguments, graph: Graph, result: PyTreeDef) -> Reuse:
    inputs = list(_buffers(call.values()))
    outputs = list(_buffers(result.unflatten(graph.outputs)))
    starting_at = {leaf: position for position, (leaf, _) in enumerate(outputs)}
    successors = {}
    for index, (leaf, _) in enumerate(inputs):
        position = starting_at.get(state.successors.get(leaf, -1))
        if position is not None:
            old, new = graph.inputs[index], graph.outputs[position]
            if (old.shape, old.dtype) == (new.shape, new.dtype):
                successors[index] = position
    indices = {value: index for index, value in enumerate(graph.inputs)}
    unchanged: dict[int, int] = {}
    for position, value in enumerate(graph.outputs):
        index = indices.get(value, -1)
        # A `Packed` may be consumed at any time, so it shares no buffer with a plain tree.
        if index < 0 or inputs[index][1] != outputs[position][1]:
            continue
        if index not in unchanged or successors.get(index) == position:
            unchanged[index] = position
    expendable = frozenset(i for i in successors if inputs[i][1] and inputs[i][0] in state.updated)
    return Reuse(state, successors, unchanged, expendable)


def _buffers(tree: Any) -> Iterator[tuple[int, bool]]:
    """For each buffer: the position of its first leaf once unpacked, and whether it is packed."""
    start = 0
    for node in jax.tree.leaves(tree, is_leaf=lambda x: is_packed(x) or is_static(x)):
        if is_packed(node):
            pairs = zip(node._layout.firsts, node._arrays, strict=True)
            yield from ((start + first, True) for first, array in pairs if not is_static(array))
        elif not is_static(node):
            yield start, False
        start += len(node._layout.shapes) if is_packed(node) else 1
