"""Chooses what to store and what to compute again, as a minimum cut through a loop's body."""

import collections
import math
from collections.abc import Callable, Hashable, Iterable

from jaxopt_fuse import _ir as ir

_SOURCE, _SINK = "source", "sink"
_Capacities = dict[Hashable, dict[Hashable, float]]


def cheapest_cut(
    wanted: Iterable[ir.Value],
    can_recompute: Callable[[ir.Value], bool],
    price: Callable[[ir.Value], int],
) -> list[ir.Value]:
    """The values of least total `price` from which all of `wanted` can be computed.

    Of two equally cheap answers this gives the one that stores earlier values. Free values that
    the computation reads are part of the answer.
    """
    wanted = list(wanted)
    capacities = _network(wanted, can_recompute, price)
    while _SINK in (parents := _search(capacities)):
        _saturate(capacities, parents)

    def is_stored(value: ir.Value) -> bool:
        return (value, "made") in parents or not price(value)

    return ir.frontier(wanted, is_stored)


def _network(
    wanted: list[ir.Value],
    can_recompute: Callable[[ir.Value], bool],
    price: Callable[[ir.Value], int],
) -> _Capacities:
    """Each value is an edge from "made" to "read", and cutting that edge means storing it."""
    capacities: _Capacities = collections.defaultdict(dict)
    pending = list(dict.fromkeys(wanted))
    seen = set(pending)
    for value in pending:
        capacities[value, "read"][_SINK] = math.inf
    for value in pending:  # grows as we go
        capacities[value, "made"][value, "read"] = price(value)
        if value.node is None or not price(value) or not can_recompute(value):
            capacities[_SOURCE][value, "made"] = math.inf
            continue
        for operand in value.node.inputs:
            capacities[operand, "read"][value, "made"] = math.inf
            if operand not in seen:
                seen.add(operand)
                pending.append(operand)
    return capacities


def _search(capacities: _Capacities) -> dict[Hashable, Hashable]:
    """Each vertex that flow can still reach, and the one before it on a shortest path."""
    parents: dict[Hashable, Hashable] = {_SOURCE: _SOURCE}
    pending: list[Hashable] = [_SOURCE]
    for vertex in pending:
        for neighbour, room in capacities[vertex].items():
            if room > 0 and neighbour not in parents:
                parents[neighbour] = vertex
                pending.append(neighbour)
    return parents


def _saturate(capacities: _Capacities, parents: dict[Hashable, Hashable]) -> None:
    path = []
    vertex: Hashable = _SINK
    while vertex != _SOURCE:
        path.append((parents[vertex], vertex))
        vertex = parents[vertex]
    flow = min(capacities[start][end] for start, end in path)
    for start, end in path:
        capacities[start][end] -= flow
        capacities[end][start] = capacities[end].get(start, 0) + flow


def storage_price(value: ir.Value) -> int:
    """Bytes first; then the number of arrays, since each is written by a kernel of its own."""
    return 64 * value.nbytes + 1
