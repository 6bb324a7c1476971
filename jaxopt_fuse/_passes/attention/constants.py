"""Evaluates the parts of attention that no argument affects: its scale, and many masks."""

import functools
from typing import NamedTuple

import jax
import numpy as np

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir.mobility import first_outside
from jaxopt_fuse._ir.primitives import PURE
from jaxopt_fuse._passes.attention.axes import (
    ON_NUMBERS,
    Named,
    computed,
    named,
    number_in,
    source_of,
)


class Constants:
    def __init__(self, graph: ir.Graph) -> None:
        values = (x for node in graph.nodes for x in node.inputs if isinstance(x, ir.Constant))
        traced = [x for x in values if isinstance(x.data, jax.core.Tracer)]
        self._graph, self._unknown = graph, ir.descendants(graph, [*graph.inputs, *traced])
        self.evaluate = functools.cache(self._evaluate)

    def _evaluate(self, value: ir.Value) -> np.ndarray | None:
        if value in self._unknown:
            return None
        if isinstance(value, ir.Constant):
            return np.asarray(value.data, value.dtype)
        recipe = ir.subgraph(self._graph, (), [value])
        if first_outside(recipe.nodes, PURE - {"pvary"}) is not None:
            return None
        with jax.core.eval_context():
            return np.asarray(jax.jit(functools.partial(ir.emit, recipe))()[0])


def as_choice(array: Named, depth: int = 8) -> tuple[Named, float, float] | None:
    """If `array` is one number where a boolean is false and another where it is true: all three."""
    array = source_of(array)
    if array.value.dtype == bool:
        return array, 0.0, 1.0
    if (node := array.value.node) is None or node.op not in ON_NUMBERS or not depth:
        return None
    numbers = [number_in(value) for value in node.inputs]
    if numbers.count(None) != 1:
        return None
    choice = as_choice(named(node.inputs[numbers.index(None)], array.names), depth - 1)
    if choice is None:
        return None

    def result(given: float) -> float:
        return computed(node, [given if x is None else x for x in numbers])

    return choice[0], result(choice[1]), result(choice[2])


class Band(NamedTuple):
    """A causal mask, under which a query sees `window` keys up to its own, or all of them."""

    window: int | None = None


def as_band(seen: np.ndarray) -> Band | None:
    """`seen` has queries and keys as its last axes."""
    steps = seen.shape[-1]
    window = int(seen.reshape(-1, steps)[-1].sum())
    ones = np.ones((steps, steps), bool)
    if seen.shape[-2] != steps or not window or (seen != np.tril(np.triu(ones, 1 - window))).any():
        return None
    return Band(window if window < steps else None)
