"""Computes a row of per-leaf values as one flat array, by walking up their producers together."""

import collections
import dataclasses
import functools
from collections.abc import Generator, Hashable, Sequence
from typing import Any

from jax import lax

from jaxopt_fuse._ir import Editor, Node, Value, bind
from jaxopt_fuse._passes.buckets import segments, views
from jaxopt_fuse._passes.buckets.analysis import Analysis
from jaxopt_fuse._passes.buckets.store import Span, Store

# May run on leaves that it was not meant for, with the result dropped: a zero cotangent passes
# through these as zero, where `sqrt` or a division could make a NaN of it.
_HARMLESS = frozenset({"add", "convert_element_type", "mul", "neg", "pvary", "sub"})
_MAX_EXTRA_STEPS = 3


@dataclasses.dataclass(frozen=True)
class Row:
    """One value per leaf. A scalar stands for itself repeated, and None for any value."""

    members: tuple[Value | None, ...]
    sizes: tuple[int, ...]

    @classmethod
    def of(cls, members: Sequence[Value]) -> "Row":
        return cls(tuple(map(views.unwrap, members)), tuple(member.size for member in members))

    @property
    def present(self) -> list[Value]:
        return [member for member in self.members if member is not None]

    def only(self, positions: Sequence[int]) -> "Row":
        members, sizes = zip(*((self.members[i], self.sizes[i]) for i in positions), strict=True)
        return Row(members, sizes)


# A rule yields the rows it needs and is sent their arrays, so long chains use no Python stack.
_Rule = Generator[Row, Value, Value]


class Widener:
    def __init__(self, editor: Editor, analysis: Analysis, store: Store) -> None:
        self.editor = editor
        self.analysis = analysis
        self.store = store
        self.operations = 0  # how many per-leaf operations have a wide twin so far
        self.twins: collections.Counter[Value] = collections.Counter()  # of each of their results
        self._done: dict[Row, Value] = {}

    def widen(self, members: Sequence[Value], like: Node, is_written: bool = False) -> Value:
        """The concatenation of `members`, flattened. If it `is_written`, no reader fuses it."""
        root = Row.of(members)
        stack = [(root, self._compute(root, like))]
        result: Any = None
        while stack:
            row, rule = stack[-1]
            try:
                needed = rule.send(result)
            except StopIteration as finished:
                result = self._done[row] = finished.value
                stack.pop()
                continue
            result = self._done.get(needed)
            if result is None:
                stack.append((needed, self._compute(needed, like)))
        if result.size not in (1, sum(root.sizes)):
            raise ValueError(f"a row of {sum(root.sizes)} elements came out as {result}")
        if is_written:
            (result,) = self.editor.call(lax.optimization_barrier, result, like=like)
            self._done[root] = result
        return self.store.concatenate([Span(result, 0, sum(root.sizes))], like)

    def _compute(self, row: Row, like: Node) -> _Rule:
        """An array of `sum(row.sizes)` elements, or a single element that stands for all."""
        present = row.present
        if all(member.size == 1 for member in present):
            if len(set(present)) == 1:
                return present[0]
            if max(row.sizes) > 1:
                scalars = yield Row(row.members, (1,) * len(row.sizes))
                expand = functools.partial(_expand, sizes=row.sizes)
                return self.editor.call(expand, scalars, like=like)[0]
        widest = max(row.sizes)
        kinds = [self._kind(*pair, widest) for pair in zip(row.members, row.sizes, strict=True)]
        distinct = set(kinds) - {None}
        if distinct == {"copy"}:
            return self.store.gather(row.members, row.sizes, like)
        if not any(member in self.analysis.anchored for member in present) and len(distinct) > 1:
            return self.store.gather(row.members, row.sizes, like)
        if extra := self._find_extra_step(row):
            return (yield from self._apply_to_some(row, *extra))
        if len(distinct) == 1 and (None not in kinds or present[0].op in _HARMLESS):
            return (yield from self._apply(row))
        return (yield from self._by_kind(row, kinds, like))

    def _kind(self, member: Value | None, size: int, widest: int) -> Hashable:
        """How to get a member: by its operation, as a "scalar", or as a "copy" of what is there."""
        if member is None:
            return None
        if member.size < size:
            return "scalar"
        # Going above a function of two outside arrays would need two concatenations for one.
        # A scalar leaf cannot tell its own operands from shared ones, so it follows the others.
        analysis = self.analysis
        worthwhile = member in analysis.anchored or member in analysis.sources or size == 1 < widest
        if member in self.store.held or not worthwhile:
            return "copy"
        return self.analysis.operation(member) or "copy"

    def _apply(self, row: Row, given: dict[int, Value] | None = None) -> _Rule:
        """Run the operation that all members share once. `given` fixes some of its operands."""
        node = row.present[0].node
        assert node is not None
        per_member = [member and views.operands(member) for member in row.members]
        operands = []
        for index in range(len(node.inputs)):
            column = Row(tuple(found[index] if found else None for found in per_member), row.sizes)
            operands.append(given[index] if given and index in given else (yield column))
        if node.op == "mul" and None in row.members:
            # Under an outer `grad`, a dropped element's zero cotangent must not meet an Inf.
            blank = functools.partial(_blank, [m is not None for m in row.members], row.sizes)
            operands = [self.editor.call(blank, operand, like=node)[0] for operand in operands]
        self.operations += len(row.present)
        self.twins.update(row.present)
        return self.editor.call(functools.partial(_bind_flat, node), *operands, like=node)[0]

    def _find_extra_step(self, row: Row) -> tuple[list[bool], int] | None:
        """Find leaves that go through one more step than the rest, as under a weight-decay mask.

        Returns which ones they are, and the operand through which they match the others.
        """
        if any(m is None or m.size < n for m, n in zip(row.members, row.sizes, strict=True)):
            return None
        forms = [self.analysis.form.get(member) for member in row.present]
        # A scalar leaf's form also describes the scalars that it shares, so it matches no other.
        array_forms = {form for form, size in zip(forms, row.sizes, strict=True) if size > 1}
        if len(array_forms) == 1 and len(set(map(self.analysis.operation, row.present))) == 1:
            return None
        examples = dict(zip(forms, row.present, strict=True))
        for form, example in examples.items():
            if form is None or example.op not in _HARMLESS or example in self.store.held:
                continue
            for index, operand in enumerate(views.operands(example)):
                if not self._leads_to(operand, example, set(examples) - {form}):
                    continue
                chosen = [other == form for other in forms]
                members = (m for m, flag in zip(row.present, chosen, strict=True) if flag)
                if all(self.analysis.operation(member) for member in members):
                    return chosen, index
        return None

    def _leads_to(self, operand: Value, result: Value, forms: set[int | None]) -> bool:
        if (operand.size, operand.dtype) != (result.size, result.dtype):
            return False
        frontier = [operand]
        for _ in range(_MAX_EXTRA_STEPS):
            if any(self.analysis.form.get(value) in forms for value in frontier):
                return True
            harmless = (value for value in frontier if value.op in _HARMLESS)
            frontier = [array for value in harmless for array in self.analysis.arrays(value)]
        return False

    def _apply_to_some(self, row: Row, chosen: Sequence[bool], index: int) -> _Rule:
        """Run the extra step on the whole row, and keep its result for the chosen leaves."""
        pairs = list(zip(row.present, chosen, strict=True))
        before = yield Row(
            tuple(views.operands(member)[index] if flag else member for member, flag in pairs),
            row.sizes,
        )
        some = Row(tuple(member if flag else None for member, flag in pairs), row.sizes)
        after = yield from self._apply(some, {index: before})

        def select(after: Any, before: Any) -> Any:
            return lax.select(*_flatten_alike(segments.selector(chosen, row.sizes), after, before))

        return self.editor.call(select, after, before, like=some.present[0].node)[0]

    def _by_kind(self, row: Row, kinds: Sequence[Hashable], like: Node) -> _Rule:
        """Compute each kind of member apart, and interleave the results."""
        groups: dict[Hashable, list[int]] = {}
        for position, kind in enumerate(kinds):
            groups.setdefault(kind, []).append(position)
        spans: dict[int, Span] = {}
        for kind, positions in groups.items():
            if kind in (None, "copy") or len(positions) == 1:
                spans.update((i, self.store.span(row.members[i], row.sizes[i])) for i in positions)
                continue
            array, start = (yield row.only(positions)), 0
            for position in positions:
                spans[position] = Span(array, start, start + row.sizes[position])
                start += row.sizes[position]
        return self.store.concatenate([spans[i] for i in range(len(kinds))], like)


def _flatten_alike(*operands: Any) -> list[Any]:
    size = max(operand.size for operand in operands)
    scalars = [x if x.size > 1 else lax.reshape(x, ()) for x in operands]
    if size == 1:
        return scalars
    return [lax.reshape(x, (size,)) if x.ndim else lax.broadcast(x, (size,)) for x in scalars]


def _bind_flat(node: Node, *operands: Any) -> Any:
    return bind(node, *_flatten_alike(*operands))[0]


def _expand(scalars: Any, sizes: Sequence[int]) -> Any:
    return scalars if scalars.size == 1 else segments.expand(scalars, sizes)


def _blank(kept: Sequence[bool], sizes: Sequence[int], array: Any) -> Any:
    if array.size == 1:
        return array
    flat = lax.reshape(array, (array.size,))
    return lax.select(segments.selector(kept, sizes), flat, lax.full_like(flat, 0))
