"""Global norms and finite checks: a sum, `and` or `or` over per-leaf reductions."""

import dataclasses
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxopt_fuse._ir import Graph, Node, Value, bind
from jaxopt_fuse._packing.flat import MAX_OPERANDS
from jaxopt_fuse._passes.buckets import segments, views
from jaxopt_fuse._passes.buckets.analysis import Analysis
from jaxopt_fuse._passes.buckets.widen import Widener

_COMBINE = {"add": lax.add, "and": lax.bitwise_and, "or": lax.bitwise_or}

# Leaves in no bucket are copied into one only if they are this small, and this many.
_TINY_LEAF = 2**12
_FEWEST_TINY_LEAVES = 4


@dataclasses.dataclass(frozen=True)
class Term:
    """A reduction of one leaf, perhaps cast: half-precision leaves are summed in float32."""

    value: Value
    reduction: Node

    @property
    def leaf(self) -> Value:
        return self.reduction.inputs[0]


@dataclasses.dataclass(frozen=True)
class Total:
    """`node` combines `groups`, which take one reduction each, and the `rest`."""

    node: Node
    combiner: str
    groups: list[list[Term]]
    rest: list[Value]


def find_sums(graph: Graph) -> Iterator[list[Value]]:
    """The terms of each sum of scalars."""
    return (values for _, combiner, values, _ in _trees(graph) if combiner == "add")


def _trees(graph: Graph) -> Iterator[tuple[Node, str, list[Value], list[Node]]]:
    """Each largest tree that combines scalars: its top, how it combines, operands and nodes."""
    inner: set[Node] = set()
    for node in reversed(graph.nodes):
        if (combiner := _combiner(node)) is not None and node not in inner:
            values, tree = _collect(graph, node, combiner)
            inner.update(tree)
            yield node, combiner, values, tree


def find_totals(analysis: Analysis, pack_tiny: bool) -> Iterator[Total]:
    graph = analysis.graph
    for node, combiner, values, tree in _trees(graph):
        terms = [term for value in values if (term := _as_term(graph, value, combiner))]
        groups = _group(terms, analysis, pack_tiny)
        if groups:
            grouped = {term.value for group in groups for term in group}
            # A part of the tree with no term in it stays whole, since its own terms may cancel.
            opened = _above(graph, tree, grouped)
            operands = (_unwrap_private(graph, v) for part in opened for v in part.inputs)
            rest = [v for v in operands if v not in grouped and v.node not in opened]
            yield Total(node, combiner, groups, rest)


def _combiner(node: Node) -> str | None:
    """How `node` combines scalars, if that is what it does."""
    if node.op in _COMBINE and node.outputs[0].size == 1:
        return node.op if node.op == "add" or node.outputs[0].dtype.kind == "b" else None
    if views.is_total(node) and node.inputs[0].op in ("concatenate", "stack"):
        return views.COMBINERS[node.op]
    return None


def _collect(graph: Graph, top: Node, combiner: str) -> tuple[list[Value], list[Node]]:
    """The operands of the tree of `combiner` nodes under `top`, and its nodes from the top down."""
    values, tree, pending = [], [top], list(reversed(top.inputs))
    while pending:
        value = _unwrap_private(graph, pending.pop())
        node = value.node
        is_list = value.op in ("concatenate", "stack")
        if node and graph.use_count(value) == 1 and (is_list or _combiner(node) == combiner):
            tree.append(node)
            pending += reversed(node.inputs)
        else:
            values.append(value)
    return values, tree


def _above(graph: Graph, tree: Sequence[Node], values: set[Value]) -> dict[Node, None]:
    """The nodes of `tree` that one of `values` goes through, from the bottom up."""
    found: dict[Node, None] = {}
    for node in reversed(tree):
        operands = (_unwrap_private(graph, value) for value in node.inputs)
        if any(value in values or value.node in found for value in operands):
            found[node] = None
    return found


def _unwrap_private(graph: Graph, value: Value) -> Value:
    """Look through reshapes that nothing else reads."""
    while views.unwrap(value) is not value and graph.use_count(value) == 1:
        assert value.node is not None
        if value.node.inputs[0].size != value.size:
            break
        value = value.node.inputs[0]
    return value


def _as_term(graph: Graph, value: Value, combiner: str) -> Term | None:
    result = value
    if value.node is not None and value.op == "convert_element_type":
        result = value.node.inputs[0]
        if not all(jnp.issubdtype(x.dtype, jnp.floating) for x in (value, result)):
            return None
    node = result.node
    if node is None or not views.is_total(node) or views.COMBINERS[node.op] != combiner:
        return None
    return Term(value, node) if graph.use_count(value) == graph.use_count(result) == 1 else None


def _group(terms: Sequence[Term], analysis: Analysis, pack_tiny: bool) -> list[list[Term]]:
    slotted: dict[Hashable, list[tuple[int, Term]]] = {}
    tiny: dict[Hashable, list[Term]] = {}
    for term in terms:
        leaf = views.unwrap(term.leaf)
        kind = term.value.op, leaf.dtype, leaf.aval.manual_axis_type
        if slot := analysis.slots.get(leaf):
            key = kind, slot.bucket, analysis.form.get(leaf)
            slotted.setdefault(key, []).append((slot.position, term))
        elif pack_tiny and term.leaf.size <= _TINY_LEAF:
            tiny.setdefault(kind, []).append(term)
    groups = [
        [term for _, term in sorted(group, key=lambda pair: pair[0])]
        for group in slotted.values()
        if len(group) > 1
    ]
    for group in tiny.values():
        chunks = (group[at : at + MAX_OPERANDS] for at in range(0, len(group), MAX_OPERANDS))
        groups += (chunk for chunk in chunks if len(chunk) >= _FEWEST_TINY_LEAVES)
    return groups


def compute_total(total: Total, widener: Widener) -> Value:
    """The result of `total.node`, from one reduction per group."""
    flats = [widener.widen([term.leaf for term in group], total.node) for group in total.groups]
    op = total.groups[0][0].reduction.op
    reduce = segments.REDUCERS[op]

    def combine(*operands: Any) -> Any:
        parts = []
        for group, flat in zip(total.groups, operands, strict=False):
            cast = group[0].value.node
            assert cast is not None
            if cast.op == op:
                parts.append(reduce(flat, (0,)))
            elif group[0].value.dtype.itemsize > flat.dtype.itemsize:  # leaves are added wide
                parts.append(reduce(bind(cast, flat)[0], (0,)))
            else:
                parts.append(bind(cast, reduce(flat, (0,)))[0])
        for other in operands[len(flats) :]:
            parts.append(reduce(other, tuple(range(other.ndim))) if other.ndim else other)
        result = functools.reduce(_COMBINE[total.combiner], parts)
        return lax.reshape(result, total.node.outputs[0].shape)

    return widener.editor.call(combine, *flats, *total.rest, like=total.node)[0]
