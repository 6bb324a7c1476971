"""Follows a product through a graph for as long as it may be the scores of a softmax.

Up to the softmax, a value is the product with some `Change`s. From its `exp` on, a value is a
polynomial in that `exp`, and in whatever else is mixed in. The axes of the product have their
positions as names.
"""

import functools
import heapq
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from jaxopt_fuse._ir import Graph, Node, Value, bodies, is_float
from jaxopt_fuse._ir.primitives import ADDITIONS
from jaxopt_fuse._passes.attention.algebra import Polynomial, Symbol
from jaxopt_fuse._passes.attention.axes import (
    CAST,
    Named,
    Names,
    elementwise_operands,
    is_scaling,
    moved_axes,
    named,
    number_in,
    source_of,
)
from jaxopt_fuse._passes.attention.constants import as_choice

MASKS = ("keep", "drop")
NOTHING = "nothing"  # holds the position of a change that another one has taken over

_MOST_CHANGES = 12
_MOST_TERMS = 16


class Change(NamedTuple):
    """`op` is "mul", "div" or "add" with `operand`; a `CAST` to `detail`; or "keep" or "drop".

    The last two put the number `detail` where `operand` is false, or where it is true. If
    `is_added`, they add it there. NaN stands for a fill that is not known.
    """

    op: str
    operand: Named | None = None
    detail: Any = None
    is_added: bool = False


class Scores(NamedTuple):
    """`stage` is "changed", "largest" for their maximum over the keys, or "shifted" by that."""

    changes: tuple[Change, ...] = ()
    stage: str = "changed"

    @property
    def exact(self) -> list[Change]:
        return [change for change in self.changes if change.op != CAST]


Meaning = Scores | Polynomial


def factor(array: Named) -> Polynomial:
    """An array that does not follow from the scores."""
    if (number := number_in(array.value)) is not None:
        return Polynomial.of(number)
    if (mask := _as_zeroing(array)) is not None:
        return indicator(*mask)
    source = source_of(array, "all")
    if (node := source.value.node) is not None and (node.op == "mul" or is_scaling(node)):
        pair = elementwise_operands(node, source.names)
        if any(_as_zeroing(x) or source_of(x, "all").value.op == "dot_general" for x in pair):
            return factor(pair[0]) * factor(pair[1])
    if (node := source.value.node) is not None and node.op == "select_n" and len(node.inputs) == 3:
        condition, *cases = (named(value, source.names) for value in node.inputs)
        numbers = [number_in(case.value) for case in cases]
        if condition.value.dtype == bool and 0 in numbers:
            kept = numbers.index(0) == 0
            return indicator(condition, kept) * factor(cases[kept])
    source = source if source.value.op == "dot_general" else source_of(array)
    return Polynomial.of(Symbol(source, source.present))


def _as_zeroing(array: Named) -> tuple[Named, bool] | None:
    """If `array` is zeros and ones: a boolean, and what that is at the ones."""
    choice = as_choice(array)
    return (choice[0], choice[2] == 1) if choice and {*choice[1:]} == {0, 1} else None


def indicator(condition: Named, is_true: bool) -> Polynomial:
    source = source_of(condition)
    return Polynomial.of(Symbol((source, is_true), source.present, is_indicator=True))


class Trail:
    """Attributes:
    meanings, names: Of each value that was followed.
    ends: The nodes that read such a value, and were not followed.
    keys: The name of the softmax's axis.
    softmax: What its `exp` was taken of, and the symbol for that `exp`.
    mask: The indicator of the scores that are kept, if there is just one mask.
    sums_kept: Whether a sum over those alone was taken for one over all. The two are equal for a
      query that sees any key.
    multiplies: Whether a mask was applied after the `exp` by a product, which keeps a NaN.
    """

    def __init__(self, product: Node, graph: Graph) -> None:
        (result,) = product.outputs
        self.product = named(result, range(result.ndim))
        self.meanings: dict[Value, Meaning] = {result: Scores()}
        self.names: dict[Value, Names] = {result: self.product.names}
        self.ends: list[Node] = []
        self.keys: Hashable = None
        self.softmax: tuple[Scores, Symbol] | None = None
        self.mask: Polynomial | None = None
        self.sums_kept = self.multiplies = False
        pending, seen = [(graph.order[product], product)], {product}
        while pending:
            _, node = heapq.heappop(pending)
            if node is not product and not self._follow(node):
                self.ends.append(node)
                continue
            for user in set(graph.users(node.outputs[0])) - seen:
                seen.add(user)
                heapq.heappush(pending, (graph.order[user], user))

    def _follow(self, node: Node) -> bool:
        if node.op == "custom_jvp_call" and len(node.outputs) == 1:
            return self._follow_call(node)
        if len(node.outputs) != 1 or (names := self._names(node)) is None:
            return False
        meanings = [self.meanings.get(value) for value in node.inputs]
        operands = elementwise_operands(node, names)
        meaning: Meaning | None
        if moved_axes(node) is not None:
            meaning = meanings[0]
        elif any(isinstance(x, Scores) for x in meanings):
            meaning = self._before_softmax(node, meanings, operands)
        else:
            meaning = self._after_softmax(node, meanings, operands, names)
        if meaning is None or (
            isinstance(meaning, Polynomial) and len(meaning.terms) > _MOST_TERMS
        ):
            return False
        self.meanings[node.outputs[0]], self.names[node.outputs[0]] = meaning, names
        return True

    def _follow_call(self, call: Node) -> bool:
        """What it computes. Its own derivative, if one was taken, is elsewhere in the graph."""
        (body,) = bodies(call)
        # An `Editor` would copy a constant mask, which the derivative would then seem not to share.
        values = dict(zip(body.inputs, call.inputs, strict=True))
        for node in body.nodes:
            applied = node.with_inputs(values.get(x, x) for x in node.inputs)
            values.update(zip(node.outputs, applied.outputs, strict=True))
            if any(x in self.meanings for x in applied.inputs) and not self._follow(applied):
                return False
        if (result := values.get(body.outputs[0])) not in self.meanings:
            return False
        self.meanings[call.outputs[0]], self.names[call.outputs[0]] = (
            self.meanings[result],
            self.names[result],
        )
        return True

    def _names(self, node: Node) -> Names | None:
        """Those of the result, if `node` keeps the axes apart."""
        result, known = node.outputs[0], [self.names[x] for x in node.inputs if x in self.names]
        if (moved := moved_axes(node)) is not None:
            sources = {new: known[0][old] for old, new in moved.items()}
            return tuple(sources.get(axis) for axis in range(result.ndim))
        if node.op in ("reduce_max", "reduce_sum"):
            return tuple(x for axis, x in enumerate(known[0]) if axis not in node.params["axes"])
        if is_scaling(node) and len(known) == 1 and len(known[0]) == result.ndim:
            batch = node.params["dimension_numbers"][1][node.inputs[1] in self.names]
            order = [*batch, *(axis for axis in range(result.ndim) if axis not in batch)]
            return tuple(known[0][axis] for axis in order)
        if node.op not in _ELEMENTWISE:
            return None
        options = [{x[axis] for x in known if x} - {None} for axis in range(result.ndim)]
        names = [next(iter(option), None) for option in options]
        is_wide = [
            any(x.shape and x.shape[i] > 1 for x in node.inputs if x not in self.names)
            for i in range(result.ndim)
        ]
        unnamed = [axis for axis, x in enumerate(names) if x is None and is_wide[axis]]
        # A sum over the keys may meet an array that has them again.
        has_room = len(unnamed) == 1 and self.keys not in names
        if has_room and result.shape[unnamed[0]] == self.product.sizes.get(self.keys):
            names[unnamed.pop()] = self.keys
        is_clear = all(len(option) < 2 for option in options) and not unnamed
        distinct = [x for x in names if x is not None]
        return tuple(names) if is_clear and len(set(distinct)) == len(distinct) else None

    def _summed_names(self, node: Node) -> list[Hashable]:
        shape, names = node.inputs[0].shape, self.names[node.inputs[0]]
        return [names[axis] for axis in node.params["axes"] if shape[axis] > 1]

    def _before_softmax(
        self, node: Node, meanings: Sequence[Meaning | None], operands: Sequence[Named]
    ) -> Meaning | None:
        first, *others = (x for x in meanings if x is not None)
        if not isinstance(first, Scores):
            return None
        if others:
            is_maximum = isinstance(others[0], Scores) and others[0].stage == "largest"
            if node.op == "eq":  # the derivative of a maximum, which has to cancel
                return self._unknown(node, operands[0].present | operands[1].present)
            is_own = is_maximum and first.stage != "largest" and others[0].exact == first.exact  # type: ignore[union-attr]
            return first._replace(stage="shifted") if node.op == "sub" and is_own else None
        if node.op == CAST and is_float(node.outputs[0]):
            return first._replace(
                changes=(*first.changes, Change(CAST, None, node.outputs[0].dtype))
            )
        if first.stage == "largest":
            is_idle = node.op == "max" and -float("inf") in map(number_in, node.inputs)
            return first if is_idle else None
        if first.stage == "shifted" and node.op == "exp":
            if self.softmax is not None:
                return None
            self.softmax = first, Symbol("exp", self.product.present)
            masks = [x for x in first.changes if x.op in MASKS]
            if len(masks) == 1 and masks[0].operand is not None:
                self.mask = indicator(masks[0].operand, masks[0].op == "keep")
            return Polynomial.of(self.softmax[1])
        if node.op == "reduce_max" and len(summed := self._summed_names(node)) == 1:
            self.keys = summed[0] if self.keys is None else self.keys
            return first._replace(stage="largest") if summed[0] == self.keys is not None else None
        # A softmax ignores an earlier shift, unless that moves what a mask or bias has hidden.
        if first.stage == "shifted" and any(x.op not in ("mul", "div") for x in first.exact):
            return None
        change = _change(node, meanings.index(first), operands)
        is_short = len(first.changes) < _MOST_CHANGES
        return Scores((*first.changes, change)) if change and is_short else None

    def _after_softmax(
        self, node: Node, meanings: Sequence[Any], operands: Sequence[Named], names: Names
    ) -> Polynomial | None:
        if node.op == "reduce_sum":
            summed = self._summed_names(node)
            if summed == [self.keys]:
                return self._sum_over_keys(meanings[0])
            return None if summed else meanings[0]
        if node.op == "select_n" and len(meanings) == 3:
            if node.inputs[0].dtype != bool:
                return None
            if meanings[0] is None:
                cases = (x or factor(y) for x, y in zip(meanings[1:], operands[1:], strict=True))
                return functools.reduce(
                    Polynomial.__add__,
                    (indicator(operands[0], bool(n)) * x for n, x in enumerate(cases)),
                )
            if meanings[2] is not None and number_in(node.inputs[1]) == 0:
                return meanings[0] * meanings[2]  # as the derivative of a maximum picks its places
        arrays = node.outputs if is_scaling(node) else (*node.inputs, *node.outputs)
        if node.op == "select_n" or not all(map(is_float, arrays)):
            return self._unknown(node, frozenset(names) - {None})
        first, *rest = (x or factor(y) for x, y in zip(meanings, operands, strict=True))
        if node.op == "div":
            inverse = rest[0].power(-1)
            return inverse and first * inverse
        if node.op == "integer_pow":
            return first.power(node.params["y"])
        if node.op in ("sub", *ADDITIONS):
            return first + (-rest[0] if node.op == "sub" else rest[0])
        if node.op == "mul" or is_scaling(node):
            self.multiplies |= any(map(_as_zeroing, operands))
            return first * rest[0]
        return {"neg": -first, CAST: first}.get(node.op)

    def _sum_over_keys(self, terms: Polynomial) -> Polynomial:
        if self.mask is not None and self.softmax is not None:
            whole = terms.without(self.mask.symbols.pop(), beside=self.softmax[1])
            self.sums_kept |= whole != terms
            terms = whole
        return terms.summed(self.keys)

    def _unknown(self, node: Node, axes: frozenset[Hashable]) -> Polynomial:
        return Polynomial.of(Symbol(node, axes))


_ELEMENTWISE = {
    *ADDITIONS,
    CAST,
    "div",
    "eq",
    "exp",
    "integer_pow",
    "max",
    "mul",
    "neg",
    "select_n",
    "sub",
}


def _change(node: Node, position: int, operands: Sequence[Named]) -> Change | None:
    """What `node` does to the scores, which are its operand at `position`."""
    if node.op == "select_n" and len(operands) == 3 and operands[0].value.dtype == bool:
        fill = number_in(operands[3 - position].value)
        fill = math.nan if fill is None else fill
        return Change(("drop", "keep")[position - 1], source_of(operands[0]), fill)
    if len(operands) != 2 or (position and node.op in ("sub", "div")):
        return None
    other = source_of(operands[1 - position])
    if node.op == "mul" and (mask := _as_zeroing(other)) is not None:
        return Change("keep" if mask[1] else "drop", mask[0], 0.0)
    if node.op in ("mul", "div"):
        return None if other.present else Change(node.op, other)
    if node.op in ("sub", *ADDITIONS):
        return Change("add", other, -1 if node.op == "sub" else 1)
    return None
