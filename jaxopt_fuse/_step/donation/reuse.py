"""From the leaves that a function sees to the buffers that a call passes and gets back."""

import dataclasses
from collections.abc import Iterator

import jax
from jax.tree_util import PyTreeDef

from jaxopt_fuse._ir import Graph
from jaxopt_fuse._packing.packed import Packed
from jaxopt_fuse._packing.structure import ends, root
from jaxopt_fuse._step.call.signature import Arguments
from jaxopt_fuse._step.call.static import Static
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
    inputs = list(_buffers(jax.tree.structure(call.values())))
    outputs = list(_buffers(result))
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


def _buffers(structure: PyTreeDef) -> Iterator[tuple[int, bool]]:
    """For each buffer: the position of its first leaf once unpacked, and whether it is packed."""
    start = 0
    for part in ends(structure, Packed, Static):
        kind, layout = root(part)
        if kind is Packed:
            pairs = zip(layout.firsts, part.children(), strict=True)
            yield from ((start + first, True) for first, x in pairs if root(x)[0] is not Static)
        elif kind is not Static:
            yield start, False
        start += len(layout.shapes) if kind is Packed else 1
