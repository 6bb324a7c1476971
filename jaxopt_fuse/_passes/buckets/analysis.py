"""One sweep over a graph that relates its per-leaf values to the buckets they come from or fill."""

import collections
from collections.abc import Hashable, Iterable
from typing import NamedTuple, TypeVar

from jaxopt_fuse._ir import Graph, Node, Value, contenders
from jaxopt_fuse._passes.buckets import views

_Item = TypeVar("_Item")


class Slot(NamedTuple):
    """A position in the bucket that `bucket` splits or joins."""

    bucket: Node
    position: int


def rows_by_slot(entries: Iterable[tuple[_Item, Slot, Hashable]]) -> list[list[_Item]]:
    """Rows of two or more items of one kind and bucket, with one item to a slot and in order."""
    repeats: collections.Counter[Hashable] = collections.Counter()
    rows: dict[Hashable, dict[int, _Item]] = {}
    for item, slot, kind in entries:
        repeats[slot, kind] += 1
        rows.setdefault((slot.bucket, kind, repeats[slot, kind]), {})[slot.position] = item
    return [[row[at] for at in sorted(row)] for row in rows.values() if len(row) > 1]


class Analysis:
    """What is known about each value, taken after `views.unwrap`.

    Attributes:
      joins: The members of each bucket that the graph builds.
      anchored: The values that elementwise operations compute from a piece of a bucket.
      slots: For a value in the elementwise chain of one leaf, that leaf's position in a bucket.
      form: A number that two values share if they are the same formula of different leaves. It is
        absent for what reaches an update from outside, as gradients do, however that was computed.
      sources: For an elementwise function of one array that is not anchored, that array.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.joins = views.find_joins(graph)
        self.anchored: set[Value] = set()
        self.slots: dict[Value, Slot] = {}
        self.form: dict[Value, int] = {}
        self.sources: dict[Value, Value | None] = {}
        self._arguments = frozenset(graph.inputs)
        self._forms: dict[Hashable, int] = {}
        single = contenders(graph)
        self._operations = {
            value: operation
            for node in graph.nodes
            for value in node.outputs[:1]
            if value not in single and (operation := views.operation(value)) is not None
        }
        for node in graph.nodes:
            self._follow_anchors(node)
        self._slot_ancestors()
        for node in graph.nodes:
            self._describe(node)

    def operation(self, value: Value) -> Hashable | None:
        return self._operations.get(value)

    def arrays(self, value: Value) -> list[Value]:
        """The operands of an elementwise result that are not broadcast scalars."""
        if value not in self._operations:
            return []
        return [operand for operand in views.operands(value) if operand.size == value.size]

    def ingredients(self, values: Iterable[Value]) -> set[Value]:
        """`values`, and the arrays from which elementwise operations compute them."""
        found: set[Value] = set()
        pending = list(map(views.unwrap, values))
        while pending:
            if (value := pending.pop()) not in found:
                found.add(value)
                pending += self.arrays(value)
        return found

    def touches_bucket(self, members: Iterable[Value]) -> bool:
        return any(views.unwrap(member) in self.anchored for member in members)

    def is_constant_fill(self, value: Value) -> bool:
        """Whether `value` is computed from broadcast scalars alone."""
        return self.sources.get(value, value) is None

    def _follow_anchors(self, node: Node) -> None:
        if views.is_flat(node, "split"):
            self.anchored.update(node.outputs)
            self.slots.update((value, Slot(node, value.index)) for value in node.outputs)
        elif node.outputs and (value := node.outputs[0]) in self._operations:
            arrays = self.arrays(value)
            if not self.anchored.isdisjoint(arrays):
                self.anchored.add(value)
                return
            sources = {self.sources.get(array, array) for array in arrays} - {None}
            if len(sources) <= 1:
                self.sources[value] = next(iter(sources), None)

    def _slot_ancestors(self) -> None:
        pending = [
            (views.unwrap(member), Slot(node, position))
            for node, members in self.joins.items()
            if self.touches_bucket(members) or _is_branch_result(members)
            for position, member in enumerate(members)
        ]
        for value, slot in pending:  # grows as it goes: breadth first, so the nearest bucket wins
            if value not in self.slots and not self.is_constant_fill(value):
                self.slots[value] = slot
                if value.size > 1:  # a scalar's operands may be shared by all leaves
                    pending += ((array, slot) for array in self.arrays(value))

    def _describe(self, node: Node) -> None:
        if views.is_flat(node, "split"):
            self.form.update(dict.fromkeys(node.outputs, self._number(node)))
        elif views.is_total(node) and views.unwrap(node.inputs[0]) in self.slots:
            self.anchored.add(node.outputs[0])  # a batch of these will be a bucket of scalars
        elif node.outputs and (value := node.outputs[0]) in self._operations:
            arrays = self.arrays(value)
            if not self.anchored.isdisjoint(arrays):
                self.anchored.add(value)
            if value in self.anchored or value not in self.slots:
                forms = tuple(self.form.get(array) for array in arrays)
                self.form[value] = self._number((self._operations[value], forms))
            slot = next((self.slots[array] for array in arrays if array in self.slots), None)
            if slot is not None and value.size > 1:
                # A plain parameter that meets its packed moment belongs to the same leaf.
                sources = (self.sources.get(array) or array for array in arrays)
                for related in value, *(source for source in sources if source in self._arguments):
                    self.slots.setdefault(related, slot)

    def _number(self, formula: Hashable) -> int:
        return self._forms.setdefault(formula, len(self._forms))


def _is_branch_result(members: Iterable[Value]) -> bool:
    return all(views.unwrap(member).op == "cond" for member in members)
