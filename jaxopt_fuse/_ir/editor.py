"""How a pass changes a graph: make new values, name the old ones they replace, and finish."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any

from jax.sharding import PartitionSpec

from jaxopt_fuse._ir.builder import Builder
from jaxopt_fuse._ir.graph import Graph, Node, Origin, Value
from jaxopt_fuse._ir.trace import trace

_UNSHARDED = PartitionSpec()


class _Cycle(Exception):
    def __init__(self, edits: list[int]) -> None:
        self.edits = edits


class Editor:
    """Builds a changed copy of `graph`, which itself stays as it is.

    New values may read any old or new value; `finish` finds an order and drops what became dead.

    Attributes:
      needed: After `finish`, the old and new nodes that the result was copied from.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.needed: Container[Node] = graph.nodes
        self._new = Builder()
        self._edits: list[dict[Value, Value]] = []

    def call(
        self, fun: Callable[..., Any], *operands: Value, like: Node | None = None
    ) -> list[Value]:
        """Trace `fun` on `operands` and return the leaves of its result.

        The new nodes take the source line, scopes and settings of `like`.
        """
        avals = [operand.aval for operand in operands]
        if like is None:
            return self.inline(trace(fun, *avals), *operands)
        with like.origin.context.manager:
            graph = trace(fun, *avals)
        return self.inline(graph, *operands, like=like)

    def inline(self, graph: Graph, *operands: Value, like: Node | None = None) -> list[Value]:
        """Copy the nodes of `graph`, applied to `operands`."""
        copies = dict(zip(graph.inputs, operands, strict=True))

        def copy(value: Value) -> Value:
            return self._new.adopt(copies.get(value, value))

        for node in graph.nodes:
            origin = Origin(like.origin.source, node.origin.context) if like else None
            results = self._new.add(node.with_inputs(map(copy, node.inputs), origin))
            for old, new in zip(node.outputs, results, strict=True):
                copies.setdefault(old, new)
        return [copy(value) for value in graph.outputs]

    def replace(self, old: Iterable[Value], new: Iterable[Value]) -> int:
        """Have every reader of `old` read `new`, and return this edit's number.

        The two must be equal in value, because an edit that would make something depend on itself
        is left out whole: see `dropped`.
        """
        edit = {a: b for a, b in zip(old, new, strict=True) if a is not b}
        for a, b in edit.items():
            if _type(a) != _type(b):
                raise TypeError(f"cannot replace {a} with {b}")
            if a.node is not None and a.node.effects:
                raise ValueError(f"cannot replace a result of {a.node}, which has effects")
        self._edits.append(edit)
        return len(self._edits) - 1

    def dropped(self, edit: int) -> bool:
        """After `finish`: whether this edit changed nothing."""
        return not self._edits[edit]

    def finish(self, outputs: Sequence[Value] | None = None) -> Graph:
        """The edited graph, with other `outputs` if given; the original if nothing changed."""
        while outputs is not None or any(self._edits):
            try:
                graph, self.needed = _Rebuild(self.graph, self._edits).run(
                    self.graph.outputs if outputs is None else outputs
                )
                return graph
            except _Cycle as cycle:
                self._edits[max(cycle.edits)] = {}
        return self.graph


def _type(value: Value) -> tuple[Any, ...]:
    """The parts of a type that readers can see. An unsharded value may or may not name a mesh."""
    aval = value.aval
    spec = getattr(getattr(aval, "sharding", None), "spec", _UNSHARDED)
    return (
        value.shape,
        value.dtype,
        getattr(aval, "weak_type", False),
        getattr(aval, "manual_axis_type", None),
        {axis: name for axis, name in enumerate(spec.partitions) if name is not None},
        spec.reduced,
        spec.unreduced,
    )


class _Rebuild:
    """One attempt to order and copy a graph under a set of edits."""

    def __init__(self, graph: Graph, edits: Sequence[dict[Value, Value]]) -> None:
        self.graph = graph
        self.replacements = {
            old: (new, number) for number, edit in enumerate(edits) for old, new in edit.items()
        }
        self.effects = [node for node in graph.nodes if node.effects]
        self.previous_effect = dict(zip(self.effects[1:], self.effects, strict=False))

    def run(self, outputs: Sequence[Value]) -> tuple[Graph, set[Node]]:
        outputs = [self.resolve(value)[0] for value in outputs]
        roots = [*self.effects, *(value.node for value in outputs if value.node is not None)]
        live = set(self.order(roots))
        builder = Builder()
        copies: dict[Value, Value] = {}

        def copy(value: Value) -> Value:
            value = self.resolve(value)[0]
            return copies.get(value) or builder.adopt(value)

        # Starting from the old nodes in their old order keeps that order wherever it still works.
        for node in self.order([*(node for node in self.graph.nodes if node in live), *roots]):
            results = builder.add(node.with_inputs(map(copy, node.inputs)))
            copies.update(zip(node.outputs, results, strict=True))
        return builder.graph(self.graph.inputs, [copy(value) for value in outputs]), live

    def resolve(self, value: Value) -> tuple[Value, list[int]]:
        """What stands for `value` now, and the edits that led there."""
        edits: list[int] = []
        while value in self.replacements:
            value, edit = self.replacements[value]
            edits.append(edit)
            if len(edits) > len(self.replacements):
                raise _Cycle([edit])
        return value, edits

    def needs(self, node: Node) -> Iterator[tuple[Node, list[int]]]:
        for value in node.inputs:
            value, edits = self.resolve(value)
            if value.node is not None:
                yield value.node, edits
        if node in self.previous_effect:
            yield self.previous_effect[node], []

    def order(self, roots: Iterable[Node]) -> list[Node]:
        """`roots` and what they need, each after its operands."""
        done: dict[Node, None] = {}
        depth: dict[Node, int] = {}
        stack: list[tuple[Any, Iterator[tuple[Node, list[int]]], list[int]]]
        stack = [(None, ((root, []) for root in roots), [])]
        while stack:
            for needed, edits in stack[-1][1]:
                if needed in done:
                    continue
                if needed in depth:
                    path = stack[depth[needed] + 1 :]
                    raise _Cycle([*edits, *(edit for *_, taken in path for edit in taken)])
                depth[needed] = len(stack)
                stack.append((needed, self.needs(needed), edits))
                break
            else:
                done[stack.pop()[0]] = None
        return list(done)[:-1]
