"""Each operation, element by element: which elements of its operands make one of its result.

An axis that an operation leaves alone must be passed on as the very index that came in. That is all
that `rows` needs to know of it.
"""

import itertools
import math
from collections.abc import Iterator, Sequence

import jax

from jaxopt_fuse._ir import Node, Value
from jaxopt_fuse._ir.primitives import RELABELLING
from jaxopt_fuse._kernels.ops import indexed, scalars
from jaxopt_fuse._kernels.ops.elements import At, Element, Fold, Reader, Rule, choose, combiner
from jaxopt_fuse._kernels.ops.index import Index, flatten, unflatten
from jaxopt_fuse._scan.refusal import Refusal

_SAME = RELABELLING | {"copy", "name", "stop_gradient"}
REDUCERS = {
    "reduce_sum": "add",
    "reduce_prod": "mul",
    **{f"reduce_{op}": op for op in ("max", "min", "and", "or", "xor")},
}
_CUMULATIVE = {"cumsum": "add", "cumprod": "mul", "cummax": "max", "cummin": "min"}


def view_index(node: Node, result: Value, at: At) -> list[Index] | None:
    """Where the only operand has the element `at` of `result`, if `node` just rearranges it."""
    op, params, at = node.op, node.params, list(at)
    shape = node.inputs[0].shape if node.inputs else ()
    if op in _SAME:
        return at
    if op == "broadcast_in_dim":
        pairs = zip(params["broadcast_dimensions"], shape, strict=True)
        return [at[axis] if size > 1 else Index() for axis, size in pairs]
    if op == "transpose":
        return [at[params["permutation"].index(axis)] for axis in range(len(shape))]
    if op in ("squeeze", "reshape"):
        return list(_reshaped(at, result.shape, shape))
    if op == "slice":
        steps = zip(at, params["start_indices"], params["strides"] or [1] * len(at), strict=True)
        return [i * int(stride) + int(start) for i, start, stride in steps]
    if op == "split":
        at[params["axis"]] += int(sum(params["sizes"][: result.index]))
        return at
    if op == "unstack":
        return [*at[: params["axis"]], Index(result.index), *at[params["axis"] :]]
    if op == "rev":
        flipped = params["dimensions"]
        return [i * -1 + (shape[axis] - 1) if axis in flipped else i for axis, i in enumerate(at)]
    if op == "tile":
        return [i.digit(1, size) for i, size in zip(at, shape, strict=True)]
    return None


def is_view(node: Node) -> bool:
    result = node.outputs[0]
    return view_index(node, result, [Index()] * result.ndim) is not None


def element(node: Node, result: Value, at: At, operands: Sequence[Reader]) -> Element:
    """The element `at` of `result`, before any rounding to half precision."""
    if (source := view_index(node, result, at)) is not None:
        return operands[0](source)
    if node.op in scalars.ELEMENTWISE:
        pairs = zip(operands, node.inputs, strict=True)
        return scalars.elementwise(node, [read(_broadcast(at, x)) for read, x in pairs])
    if node.op not in RULES:
        raise Refusal("unknown-operation", f"a kernel has no {node.op}")
    return RULES[node.op](node, result, at, operands)


def _broadcast(at: At, operand: Value) -> list[Index]:
    return [i if size > 1 else Index() for i, size in zip(at, operand.shape, strict=False)]


def _reshaped(at: At, new: Sequence[int], old: Sequence[int]) -> Iterator[Index]:
    """Axes are regrouped in the shortest runs that hold the same elements."""
    pending = [(i, size) for i, size in zip(at, new, strict=True) if size > 1]
    taken: list[tuple[Index, int]] = []
    group: list[int] = []
    for size in old:
        group.append(size)
        while math.prod(n for _, n in taken) < math.prod(group):
            taken.append(pending.pop(0))
        if math.prod(n for _, n in taken) == math.prod(group):
            yield from unflatten(flatten([i for i, _ in taken], [n for _, n in taken]), group)
            taken, group = [], []


def _iota(node: Node, result: Value, at: At, _: Sequence[Reader]) -> str:
    return f"{scalars.type_of(result.dtype).name}({at[node.params['dimension']]})"


def _concatenate(node: Node, result: Value, at: At, operands: Sequence[Reader]) -> str:
    axis, text = node.params["dimension"], ""
    ends = itertools.accumulate(x.shape[axis] for x in node.inputs)
    for read, piece, end in zip(operands, node.inputs, ends, strict=True):
        size = piece.shape[axis]
        if not (within := at[axis] + (size - end)).is_outside(size):
            part = read([*at[:axis], within.clamped(size), *at[axis + 1 :]])
            text += part if at[axis].bounds[1] < end else f"{at[axis]} < {end} ? {part} : "
    return text


def _stack(node: Node, result: Value, at: At, operands: Sequence[Reader]) -> str:
    axis = node.params["axis"]
    low, high = at[axis].bounds
    *others, last = (read([*at[:axis], *at[axis + 1 :]]) for read in operands[low : high + 1])
    return "".join(f"{at[axis]} == {n} ? {part} : " for n, part in enumerate(others, low)) + last


def _pad(node: Node, result: Value, at: At, operands: Sequence[Reader]) -> str:
    source, inside = [], []
    configs = zip(at, node.inputs[0].shape, node.params["padding_config"], strict=True)
    for i, size, (low, _, gap) in configs:
        shifted, stride = i + -int(low), int(gap) + 1
        span = (size - 1) * stride + 1
        if shifted.is_outside(span):
            return operands[1](())
        inside += shifted.is_within(span) + [f"{shifted.operand} % {stride} == 0"] * (stride > 1)
        source.append(shifted.clamped(span).digit(stride, size))
    return choose(inside, operands[0](source), operands[1](()))


def _with_axes(at: At, axes: Sequence[int], others: At) -> list[Index]:
    """`at`, with `others` put in so that they are at `axes`."""
    given, rest = dict(zip(axes, others, strict=True)), iter(at)
    return [given[axis] if axis in given else next(rest) for axis in range(len(at) + len(axes))]


def _reduce(node: Node, result: Value, at: At, operands: Sequence[Reader]) -> Fold:
    axes = sorted(node.params["axes"])
    first, merge = combiner(REDUCERS[node.op], result.dtype)
    return Fold(
        [node.inputs[0].shape[axis] for axis in axes],
        first,
        lambda total, inner: merge(total, operands[0](_with_axes(at, axes, inner))),
        merge,
    )


def _cumulative(node: Node, result: Value, at: At, operands: Sequence[Reader]) -> Fold:
    axis, order = node.params["axis"], ">=" if node.params["reverse"] else "<="
    first, merge = combiner(_CUMULATIVE[node.op], result.dtype)

    def step(total: str, inner: At) -> str:
        term = operands[0]([*at[:axis], *inner, *at[axis + 1 :]])
        return choose([f"{inner[0]} {order} {at[axis]}"], merge(total, term), total)

    return Fold([result.shape[axis]], first, step)


def _dot(node: Node, result: Value, at: At, operands: Sequence[Reader]) -> Fold:
    """Products are summed in at least float32, which no `precision` asks more than."""
    summed, batch = node.params["dimension_numbers"]
    shared, rest = at[: len(batch[0])], at[len(batch[0]) :]
    count = node.inputs[0].ndim - len(batch[0]) - len(summed[0])
    first, merge = combiner("add", result.dtype)

    def step(total: str, inner: At) -> str:
        factors = []
        for side, free in enumerate([rest[:count], rest[count:]]):
            index = _with_axes(free, [*batch[side], *summed[side]], [*shared, *inner])
            factors.append(
                scalars.converted(operands[side](index), node.inputs[side].dtype, result.dtype)
            )
        return merge(total, scalars.formula("mul", result.dtype, *factors))

    return Fold([node.inputs[0].shape[axis] for axis in summed[0]], first, step, merge)


def _draw(node: Node, result: Value, at: At, operands: Sequence[Reader]) -> str:
    """Each element is a hash of its key and of its own position."""
    if not jax.config.jax_threefry_partitionable:  # type: ignore[attr-defined]
        raise Refusal("unknown-operation", "a kernel needs jax_threefry_partitionable to draw")
    keys = node.inputs[0].ndim
    key, position = operands[0](at[:keys]), flatten(at[keys:], result.shape[keys:])
    if node.op == "random_split":
        return f"threefry({key}, {position})"
    return f"random_bits<{scalars.type_of(result.dtype).name}>({key}, {position})"


def _fold_in(node: Node, result: Value, at: At, operands: Sequence[Reader]) -> str:
    key, data = (read(_broadcast(at, x)) for read, x in zip(operands, node.inputs, strict=True))
    return f"threefry({key}, u32({data}))"


def _seed(node: Node, result: Value, at: At, operands: Sequence[Reader]) -> str:
    return f"swapped_halves(zero_extended({operands[0](at)}))"


def _wrap(node: Node, result: Value, at: At, operands: Sequence[Reader]) -> str:
    return f"{operands[0]([*at, Index(0)])} | u64({operands[0]([*at, Index(1)])}) << 32"


def _unwrap(node: Node, result: Value, at: At, operands: Sequence[Reader]) -> str:
    return f"u32({operands[0](at[:-1])} >> 32 * {at[-1].operand})"


RULES: dict[str, Rule] = {
    **indexed.RULES,
    **dict.fromkeys(REDUCERS, _reduce),
    **dict.fromkeys(_CUMULATIVE, _cumulative),
    "concatenate": _concatenate,
    "dot_general": _dot,
    "iota": _iota,
    "pad": _pad,
    "random_bits": _draw,
    "random_fold_in": _fold_in,
    "random_seed": _seed,
    "random_split": _draw,
    "random_unwrap": _unwrap,
    "random_wrap": _wrap,
    "stack": _stack,
}
