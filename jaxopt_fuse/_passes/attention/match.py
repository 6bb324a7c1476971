"""Proves that all that reads some scores is attention, or is the derivative of that attention."""

import dataclasses
from collections.abc import Hashable, Iterable, Iterator, Sequence

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir.primitives import ADDITIONS, RANDOM
from jaxopt_fuse._passes.attention.algebra import Polynomial, Symbol
from jaxopt_fuse._passes.attention.axes import (
    CAST,
    FEATURES,
    Named,
    moved_axes,
    named,
    names_of_operands,
    source_of,
)
from jaxopt_fuse._passes.attention.follow import MASKS, Change, Scores, Trail, factor, indicator
from jaxopt_fuse._scan.refusal import Refusal

_ON_THE_WAY = {*ADDITIONS, CAST, "div", "mul", "reshape", "select_n", "sub"}
_FARTHEST = 24  # nodes between a product and its `exp`
_ONE = Polynomial.of(1)

Role = str | int


@dataclasses.dataclass
class Match:
    """Attributes:
    operands: The "query", "key" and "value", and the "cotangent" of the output if it is known.
    results: Each is the "output", or the gradient of one of the first three operands, or of the
      operand of the change at some position.
    masks_weights: Whether the weights are set to zero where the scores were hidden.
    multiplies: Whether that may be by a product.
    gate: What the weights are multiplied by, if that is the same for all of a query's keys.
    scales: The numbers by which the "query" or "key" is multiplied on its way to the product.
    """

    product: ir.Node
    scores: Named
    keys: Hashable
    changes: Sequence[Change]
    operands: dict[str, Named]
    results: list[tuple[Role, Named]] = dataclasses.field(default_factory=list)
    weights_dtype: object = None
    masks_weights: bool | None = None
    multiplies: bool = False
    gate: Named | None = None
    scales: dict[Role, float] = dataclasses.field(default_factory=dict)

    def take(self, role: str, array: Named) -> bool:
        """Whether `array` is the operand of that role, or the first that could be."""
        source = source_of(array, "up", whole=True)
        return self.operands.setdefault(role, source) == source


def products_of_softmaxes(graph: ir.Graph) -> Iterator[ir.Node]:
    """The products that may be the scores of some `exp`."""
    found = {x.node for x in sources_of_softmaxes(graph) if x.op == "dot_general"}
    return (node for node in graph.nodes if node in found)


def sources_of_softmaxes(graph: ir.Graph) -> Iterator[ir.Value]:
    for exp in (node for node in graph.nodes if _is_exp(node) and node.outputs[0].ndim > 1):
        if size := exp.outputs[0].size:  # an empty axis would be taken for one of length one
            yield from sources_of_scores(exp.inputs, size)


def sources_of_scores(values: Iterable[ir.Value], size: int) -> Iterator[ir.Value]:
    """Those of `values` that have that `size`, and all that they may be with masks and scales."""
    for _ in range(_FARTHEST):
        level = {x for x in values if x.size == size}
        yield from level
        nodes = (x.node for x in level if x.node is not None)
        passed = (x for x in nodes if x.op in _ON_THE_WAY or moved_axes(x) is not None)
        values = [x for node in passed for x in node.inputs]


def _is_exp(node: ir.Node) -> bool:
    if node.op == "custom_jvp_call":
        return any(map(_is_exp, ir.bodies(node)[0].nodes))
    return node.op == "exp"


def match(product: ir.Node, graph: ir.Graph) -> Match | None:
    """None if `product` is no attention's. Raises a `Refusal` if it is, but cannot be replaced."""
    (summed, _), (batch, _) = product.params["dimension_numbers"]
    if len(summed) != 1 or not ir.is_float(product.outputs[0]):
        return None
    trail = Trail(product, graph)
    if trail.softmax is None or trail.keys in range(len(batch)):
        return None
    pair = names_of_operands(product, trail.product.names, [FEATURES])
    query, key = sorted(pair, key=lambda operand: trail.keys in operand.names)
    if key.present - query.present != {trail.keys} or query.present <= key.present:
        return None
    found = Match(product, trail.product, trail.keys, trail.softmax[0].changes, {})
    found.multiplies = trail.multiplies
    found.take("query", query)
    found.take("key", key)
    proof = _Proof(found, trail, trail.softmax[1])
    unproven = [node for node in sorted(trail.ends, key=proof.terms) if not proof.explains(node)]
    if "value" not in found.operands and not proof.altered:
        return None
    if any(node.op in RANDOM for node in ir.ancestors(proof.altered)):
        raise Refusal("dropout", "its weights have dropout, whose random stream would change")
    unproven = [node for node in unproven if not proof.explains_as_bias(node.inputs)]
    if unproven or not proof.explains_as_bias(graph.outputs):
        reader = f"a {unproven[0].op}" if unproven else "the caller"
        raise Refusal("weights-read", f"its scores or weights are also read by {reader}")
    if trail.sums_kept and not found.masks_weights:
        return None
    return found


class _Proof:
    """With weights P and their cotangent G, the softmax's is `P * (G - sum(P * G))`.

    Attributes:
      altered: What the weights were multiplied by on their way to the values.
    """

    def __init__(self, found: Match, trail: Trail, exp: Symbol) -> None:
        self.found, self.trail = found, trail
        total = Polynomial.of(exp).summed(trail.keys).power(-1)
        assert total is not None
        self.weights = Polynomial.of(exp) * total
        self.altered: list[ir.Value] = []
        self._gate: Polynomial | None = None  # until some reader shows it
        self._of_keys = found.operands["key"].present
        self._of_queries = found.operands["query"].present

    def terms(self, node: ir.Node) -> int:
        """Weights have one, and come first: they show the mask and gate that a gradient has."""
        meanings = map(self.trail.meanings.get, node.inputs)
        return sum(len(x.terms) for x in meanings if isinstance(x, Polynomial))

    def explains(self, node: ir.Node) -> bool:
        followed = [value for value in node.inputs if value in self.trail.meanings]
        meaning = self.trail.meanings[followed[0]]
        if len(followed) > 1 or not isinstance(meaning, Polynomial):
            return False
        array = Named(followed[0], self.trail.names[followed[0]])
        if array.present != self.found.scores.present:
            return False
        if node.op == "dot_general":
            return self._explains_product(node, array, meaning)
        return node.op == "reduce_sum" and self._explains_sum(node, array, meaning)

    def _explains_product(self, dot: ir.Node, array: Named, meaning: Polynomial) -> bool:
        other, result = _other_operand_and_result(dot, array)
        over_keys = self._of_keys == other.present and self._of_queries == result.present
        over_queries = self._of_queries == other.present and self._of_keys == result.present
        if not (over_keys or over_queries) or not all(map(_is_all_named, (other, result))):
            return False
        if self._are_weights(meaning):
            operand, role = ("value", "output") if over_keys else ("cotangent", "value")
            self.found.weights_dtype = array.value.dtype
        elif self._is_gradient(meaning, self.found.changes):
            operand, role = ("key", "query") if over_keys else ("query", "key")
        else:
            if over_keys and len(meaning.terms) == 1:
                self.altered += _values_in(meaning.symbols - self.weights.symbols)
            return False
        self.found.results.append((role, result))
        return self.found.take(operand, other)

    def _are_weights(self, meaning: Polynomial) -> bool:
        """They may be masked again after the softmax, and gated, if so for every reader."""
        mask, found = self.trail.mask, self.found
        others = (x for x in meaning.symbols if self.trail.keys not in x.axes)
        gates = {x.identity: Polynomial.of(x) for x in others if isinstance(x.identity, Named)}
        array, gate = next(iter(gates.items()), (None, _ONE))
        weights = self.weights * (self._gate or gate)
        is_masked = mask is not None and meaning.is_close(mask * weights)
        if not is_masked and not meaning.is_close(weights):
            return False
        self._gate, found.gate = gate, array
        found.masks_weights = is_masked if found.masks_weights is None else found.masks_weights
        return found.masks_weights == is_masked

    def _explains_sum(self, node: ir.Node, array: Named, meaning: Polynomial) -> bool:
        """The gradient of a bias that was broadcast."""
        names = [x for axis, x in enumerate(array.names) if axis not in node.params["axes"]]
        return self._take_as_bias(named(node.outputs[0], names), meaning)

    def explains_as_bias(self, values: Sequence[ir.Value]) -> bool:
        """Whether `values` follow from the scores only by the gradient of a bias of their shape."""
        meanings = self.trail.meanings

        def stops(value: ir.Value) -> bool:
            if not isinstance(meaning := meanings.get(value), Polynomial):
                return True
            array = Named(value, self.trail.names[value])
            return array.present == self.found.scores.present and self._take_as_bias(array, meaning)

        reached = ir.frontier((x for x in values if x in meanings), stops)
        return not any(isinstance(meanings.get(x), Scores) for x in reached)

    def _take_as_bias(self, result: Named, meaning: Polynomial) -> bool:
        changes = self.found.changes
        for position, (op, operand, sign, _) in enumerate(changes):
            is_bias = op == "add" and operand is not None and operand.present == result.present
            if is_bias and sign == 1 and self._is_gradient(meaning, changes[position + 1 :]):
                if (position, result) not in self.found.results:
                    self.found.results.append((position, result))
                return True
        return False

    def _is_gradient(self, meaning: Polynomial, changes: Sequence[Change]) -> bool:
        """Whether `meaning` is the cotangent of what `changes` were made to."""
        for symbol in meaning.symbols:
            if (operands := self._as_cotangent_of_weights(symbol)) is None:
                continue
            weighted = self.weights * Polynomial.of(symbol) * (self._gate or _ONE)
            expected: Polynomial | None = weighted + -self.weights * weighted.summed(
                self.trail.keys
            )
            for op, operand, *_ in changes:
                if expected is not None and operand is not None and op != "add":
                    by = indicator(operand, op == "keep") if op in MASKS else factor(operand)
                    inverse = by.power(-1) if op == "div" else by
                    expected = inverse and expected * inverse
            if expected is not None and self.found.masks_weights and self.trail.mask is not None:
                expected *= self.trail.mask
            if expected is not None and meaning.is_close(expected):
                return all(map(self.found.take, ("cotangent", "value"), operands))
        return False

    def _as_cotangent_of_weights(self, symbol: Symbol) -> list[Named] | None:
        """The output's cotangent and the values, if `symbol` could be their product."""
        array = symbol.identity
        if not isinstance(array, Named) or (dot := array.value.node) is None:
            return None
        if dot.op != "dot_general" or len(dot.params["dimension_numbers"][0][0]) != 1:
            return None
        pair = names_of_operands(dot, array.names, [FEATURES])
        pair.sort(key=lambda operand: self.trail.keys in operand.names)
        fits = [x.present for x in pair] == [self._of_queries, self._of_keys]
        return pair if fits and all(map(_is_all_named, pair)) else None


def _other_operand_and_result(dot: ir.Node, array: Named) -> tuple[Named, Named]:
    """Any axis that the other operand has to itself is taken for the features."""
    contracting, batch = dot.params["dimension_numbers"]
    side = dot.inputs.index(array.value)
    shared = [(*batch[n], *contracting[n]) for n in (side, 1 - side)]
    given = {theirs: array.names[ours] for ours, theirs in zip(*shared, strict=True)}
    value = dot.inputs[1 - side]
    other = named(value, [given.get(axis, FEATURES) for axis in range(value.ndim)])
    free = [
        [x for axis, x in enumerate(operand.names) if axis not in used]
        for operand, used in zip((array, other), shared, strict=True)
    ]
    names = [*(array.names[axis] for axis in batch[side]), *free[side], *free[1 - side]]
    return other, named(dot.outputs[0], names)


def _is_all_named(array: Named) -> bool:
    return len(array.present) == sum(size > 1 for size in array.value.shape)


def _values_in(symbols: set[Symbol]) -> Iterator[ir.Value]:
    for symbol in symbols:
        array = symbol.identity[0] if symbol.is_indicator else symbol.identity  # type: ignore[index]
        if isinstance(array, Named):
            yield array.value
