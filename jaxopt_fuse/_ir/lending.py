"""Keeps dead graphs from holding on to the user's arrays.

A node and its results refer to each other, so a graph lasts until the garbage collector next runs,
and so would every array that the traced function closed over.
"""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from jaxopt_fuse._ir.graph import Constant, Graph, new_constants
from jaxopt_fuse._ir.versions import open_jaxpr


def closed_over(graph: Graph) -> list[Any]:
    """The arrays and numbers that emitting `graph` hands to JAX."""
    used = [*(value for node in graph.nodes for value in node.inputs), *graph.outputs]
    return [value.data for value in dict.fromkeys(used) if isinstance(value, Constant)]


def reads_all(graph: Graph, jaxpr: Any) -> bool:
    """Whether `graph`, which has no dead code, closes over each array that `jaxpr` does."""
    return set(map(id, open_jaxpr(jaxpr)[1])) <= set(map(id, closed_over(graph)))


@contextlib.contextmanager
def collecting_constants(into: list[Constant]) -> Iterator[None]:
    """List each constant that the block makes."""
    token = new_constants.set(into)
    try:
        yield
    finally:
        new_constants.reset(token)


def release(constants: Iterable[Constant], emitted: Graph) -> None:
    """Have `constants` hold weakly those arrays that the jaxpr of `emitted` now keeps alive."""
    kept = set(map(id, closed_over(emitted)))
    for constant in constants:
        if id(constant.data) in kept:
            constant.hold_weakly()
