"""Splits the axes that a reshape merges, so that each axis of the scores has one meaning.

Code that multiplies `(B * H, T, D)` arrays and masks `(B, H, T, S)` scores becomes code that has
`B` and `H` throughout. Only the operands and results of the products are then reshaped.
"""

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax import lax

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir.derivatives import with_derivative_of
from jaxopt_fuse._ir.primitives import ELEMENTWISE, VIEWS
from jaxopt_fuse._passes.attention.axes import CAST, moved_axes
from jaxopt_fuse._passes.attention.match import products_of_softmaxes

_CALL = "custom_jvp_call"  # as a softmax may be
_IN_PLACE = ELEMENTWISE | {"name", "pvary"}
_REDUCTIONS = {"reduce_max", "reduce_sum"}
_BETWEEN_PRODUCTS = _IN_PLACE | _REDUCTIONS | VIEWS | {"broadcast_in_dim"}

Axis = tuple[ir.Value, int]
Cuts = dict[Axis, set[int]]  # an axis of 24 that is cut at 4 and 12 becomes (2, 3, 4)
Factors = list[list[int]]  # of each axis


def split_axes(graph: ir.Graph) -> ir.Graph:
    editor = ir.Editor(graph)
    for product in products_of_softmaxes(graph):
        has_batch = bool(product.params["dimension_numbers"][1][0])
        if not has_batch or not (region := _region(product, graph)):
            continue
        if (cuts := _find_cuts(region)) is not None:
            _split(editor, region, cuts)
    return editor.finish()


def _is_between_products(node: ir.Node) -> bool:
    if node.op == _CALL and len(node.outputs) == 1:
        return all(x.op != _CALL and _is_between_products(x) for x in _inner_nodes(node))
    return node.op in _BETWEEN_PRODUCTS and (node.op != "reshape" or not node.params["dimensions"])


def _inner_nodes(node: ir.Node) -> Sequence[ir.Node]:
    return ir.bodies(node)[0].nodes if node.op == _CALL else ()


def _region(product: ir.Node, graph: ir.Graph) -> list[ir.Node]:
    """The nodes from `product` to the next ones, and their masks; or none, if none reshapes."""
    size = product.outputs[0].size
    reached, pending = {product}, [product]
    while pending:
        users = set(graph.users(pending.pop().outputs[0])) - reached
        reached.update(x for x in users if _is_between_products(x) or x.op == "dot_general")
        pending.extend(filter(_is_between_products, users))
    large = [x for x in reached if x is not product and any(y.size == size for y in x.inputs)]
    if not any(x.op == "reshape" and moved_axes(x) is None for x in large):
        return []

    def is_inside(value: ir.Value) -> bool:
        if value.op == "dot_general":
            return value.size == size
        is_large = (
            value.size == size and value.node is not None and _is_between_products(value.node)
        )
        return is_large or value.node in reached or value.op in ("broadcast_in_dim", CAST)

    region, pending = set(large), [x for x in large if x.op != "dot_general"]
    while pending:
        sources = {x.node for x in pending.pop().inputs if x.node and is_inside(x)} - region
        region.update(sources)
        pending.extend(x for x in sources if x.op != "dot_general")
    region.update(x for x in reached if x.op != "dot_general" and x.outputs[0].size == size)
    values = (x for node in region for x in (*node.inputs, *node.outputs))
    is_whole = not any(map(ir.is_partitioned, values))
    return [x for x in graph.nodes if x in region] if is_whole else []


def _same_axes(node: ir.Node) -> Iterator[list[Axis]]:
    """Groups of axes that `node`, which is no reshape, runs over together."""
    first, (result,) = node.inputs[0], node.outputs
    if node.op in _IN_PLACE:
        for axis in range(result.ndim):
            yield [(x, axis) for x in (*node.inputs, result) if x.ndim]
    elif node.op == _CALL:
        (body,) = ir.bodies(node)
        for outer, inner in zip((*node.inputs, result), (*body.inputs, *body.outputs), strict=True):
            yield from ([(outer, axis), (inner, axis)] for axis in range(outer.ndim))
    elif node.op in _REDUCTIONS:
        kept = (axis for axis in range(first.ndim) if axis not in node.params["axes"])
        yield from ([(first, old), (result, new)] for new, old in enumerate(kept))
    elif node.op == "dot_general":
        summed, batch = (
            [[*zip(node.inputs, pair, strict=True)] for pair in zip(*axes, strict=True)]
            for axes in node.params["dimension_numbers"]
        )
        free = [
            [(x, axis)]
            for x, *used in zip(node.inputs, *node.params["dimension_numbers"], strict=True)
            for axis in range(x.ndim)
            if not any(axis in axes for axes in used)
        ]
        yield from summed
        yield from ([*group, (result, axis)] for axis, group in enumerate([*batch, *free]))
    else:
        yield from ([(first, old), (result, new)] for old, new in (moved_axes(node) or {}).items())


def _find_cuts(region: Sequence[ir.Node]) -> Cuts | None:
    """The fewest with which no reshape does anything. None for such as `(2, 3)` to `(3, 2)`."""
    cuts: Cuts = collections.defaultdict(set)
    region = [x for node in region for x in (node, *_inner_nodes(node))]
    groups = [x for node in region if node.op != "reshape" for x in _same_axes(node)]
    groups = [[(x, axis) for x, axis in group if x.shape[axis] > 1] for group in groups]
    count = -1
    while count != (count := sum(map(len, cuts.values()))):
        for node in (node for node in region if node.op == "reshape"):
            values = *node.inputs, *node.outputs
            strides = {(x, i): math.prod(x.shape[i + 1 :]) for x in values for i in range(x.ndim)}
            flat = sorted({n * cut for axis, n in strides.items() for cut in (1, *cuts[axis])})
            if any(outer % inner for inner, outer in itertools.pairwise(flat)):
                return None
            for (x, i), stride in strides.items():
                cuts[x, i].update(n // stride for n in flat if stride < n < stride * x.shape[i])
        for group in groups:
            shared = set().union(*(cuts[axis] for axis in group))
            cuts.update((axis, set(shared)) for axis in group)
    is_nested = all(
        outer % inner == 0
        for (x, i), at in cuts.items()
        for inner, outer in itertools.pairwise([*sorted(at), x.shape[i]])
    )
    return cuts if is_nested else None


def _split(editor: ir.Editor, region: Sequence[ir.Node], cuts: Cuts) -> None:
    def factors(value: ir.Value) -> Factors:
        ends = ([n, *sorted(cuts[value, i], reverse=True), 1] for i, n in enumerate(value.shape))
        return [[outer // inner for outer, inner in itertools.pairwise(x)] for x in ends]

    new: dict[ir.Value, ir.Value] = {}
    for node in region:
        (result,) = node.outputs
        apply = functools.partial(_apply, node, factors)
        (new[result],) = editor.call(apply, *(new.get(x, x) for x in node.inputs), like=node)
    merged = (
        editor.call(functools.partial(lax.reshape, new_sizes=old.shape), x, like=old.node)[0]
        for old, x in new.items()
    )
    editor.replace(new, merged)


def _apply(node: ir.Node, factors: Callable[[ir.Value], Factors], *arrays: Any) -> Any:
    """`node` on `arrays`, with each of its axes as several."""
    if node.op == _CALL:
        return _apply_call(node, factors, *arrays)
    given, result = [*map(factors, node.inputs)], factors(node.outputs[0])
    shape, params = _flat(result), dict(node.params)
    if node.op in ("reshape", "squeeze"):
        return lax.reshape(arrays[0], shape)
    if node.op in _IN_PLACE or node.op == "broadcast_in_dim":
        places = list(params.get("broadcast_dimensions", range(len(result))))
        given = [
            [x if x != [1] else [1] * len(result[i]) for x, i in zip(axes, places, strict=False)]
            for axes in given
        ]
    if node.op == "broadcast_in_dim":
        params |= {"shape": shape, "broadcast_dimensions": _positions(result, places)}
    for name in params.keys() & {"axes", "permutation"} if node.op != "pvary" else ():
        params[name] = _positions(given[0], params[name])
    if node.op == "dot_general":
        pairs = params["dimension_numbers"]
        params["dimension_numbers"] = tuple(tuple(map(_positions, given, x)) for x in pairs)
    params |= dict.fromkeys(params.keys() & {"sharding", "out_sharding"})
    operands = (lax.reshape(x, _flat(axes)) for x, axes in zip(arrays, given, strict=True))
    return node.primitive.bind(*operands, **params)


def _apply_call(call: ir.Node, factors: Callable[[ir.Value], Factors], *arrays: Any) -> Any:
    """It keeps its own derivative, which is taken in the shapes that it was written for."""
    (body,) = ir.bodies(call)

    def as_written(*arrays: Any) -> list[Any]:
        operands = (lax.reshape(x, old.shape) for x, old in zip(arrays, call.inputs, strict=True))
        return [lax.reshape(ir.bind(call, *operands)[0], _flat(factors(call.outputs[0])))]

    def split(*arrays: Any) -> Any:
        made = dict(zip(body.inputs, arrays, strict=True))

        def look_up(value: ir.Value) -> Any:
            return value.data if isinstance(value, ir.Constant) else made[value]

        for node in body.nodes:
            made[node.outputs[0]] = _apply(node, factors, *map(look_up, node.inputs))
        return look_up(body.outputs[0])

    operands = (
        lax.reshape(x, _flat(factors(old))) for x, old in zip(arrays, call.inputs, strict=True)
    )
    return with_derivative_of(as_written, split)(*operands)[0]


def _flat(factors: Factors) -> tuple[int, ...]:
    return tuple(itertools.chain.from_iterable(factors))


def _positions(factors: Factors, axes: Sequence[int]) -> tuple[int, ...]:
    starts = [0, *itertools.accumulate(map(len, factors))]
    return tuple(i for axis in axes for i in range(starts[axis], starts[axis + 1]))
