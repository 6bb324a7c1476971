"""Index arithmetic, worked out in NumPy at compile time."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxopt_fuse._ir import Constant, Node, Value

_MAX_SIZE = 2**20


def _broadcast_in_dim(node: Node, x: np.ndarray) -> np.ndarray:
    shape = node.outputs[0].shape
    new_axes = set(range(len(shape))) - set(node.params["broadcast_dimensions"])
    return np.broadcast_to(np.expand_dims(x, tuple(new_axes)), shape)


def _iota(node: Node) -> np.ndarray:
    return np.indices(node.outputs[0].shape)[node.params["dimension"]]


def _reshape(node: Node, x: np.ndarray) -> np.ndarray:
    order = node.params.get("dimensions") if node.op == "reshape" else None
    return (x if order is None else x.transpose(order)).reshape(node.outputs[0].shape)


def _slice(node: Node, x: np.ndarray) -> np.ndarray:
    params = node.params
    strides = params["strides"] or (1,) * x.ndim
    return x[tuple(map(slice, params["start_indices"], params["limit_indices"], strides))]


def _elementwise(fun: Callable[..., Any], _: Node, *operands: np.ndarray) -> np.ndarray:
    return fun(*operands)


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "convert_element_type": np.asarray,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "neg": np.negative,
    "pvary": np.asarray,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases, mode="clip"),
    "sub": np.subtract,
}

_RULES: dict[str, Callable[..., np.ndarray]] = {
    **{op: functools.partial(_elementwise, fun) for op, fun in _ELEMENTWISE.items()},
    "broadcast_in_dim": _broadcast_in_dim,
    "concatenate": lambda node, *pieces: np.concatenate(pieces, node.params["dimension"]),
    "iota": _iota,
    "reshape": _reshape,
    "rev": lambda node, x: np.flip(x, node.params["dimensions"]),
    "slice": _slice,
    "squeeze": _reshape,
    "transpose": lambda node, x: x.transpose(node.params["permutation"]),
}


class HostValues:
    """The contents of the small integer values that depend on no input."""

    OPS = frozenset(_RULES)  # that it can follow

    def __init__(self, same_as: Mapping[Value, Value] | None = None) -> None:
        self._known: dict[Value, np.ndarray | None] = {}
        self._same_as = dict(same_as or {})

    def inside(self, inputs: Iterable[Value], operands: Iterable[Value]) -> "HostValues":
        """The view from a body whose `inputs` are always these `operands`."""
        inner = HostValues(self._same_as)
        inner.equate(inputs, operands)
        return inner

    def equate(self, old: Iterable[Value], new: Iterable[Value]) -> None:
        """Look `old` up as `new`: a backward loop takes its indices from the forward one."""
        self._same_as.update(zip(old, new, strict=True))

    def get(self, wanted: Value) -> np.ndarray | None:
        """What `wanted` holds, or `None` if that is known only at run time."""
        pending = [wanted]
        while pending:
            value = pending[-1]
            missing = [operand for operand in self._operands(value) if operand not in self._known]
            if missing:
                pending += missing
            elif pending.pop() not in self._known:
                self._known[value] = self._compute(value)
        return self._known[wanted]

    def one_step(self, value: Value) -> np.ndarray | None:
        """`value` as the indices of a single step: one row of numbers."""
        numbers = self.get(value)
        return None if numbers is None else numbers.reshape(1, value.size)

    def _operands(self, value: Value) -> tuple[Value, ...]:
        if value in self._same_as:
            return (self._same_as[value],)
        if value.node is None or value.op not in _RULES or not _is_index(value):
            return ()
        return value.node.inputs

    def _compute(self, value: Value) -> np.ndarray | None:
        operands = [self._known[operand] for operand in self._operands(value)]
        if not _is_index(value) or any(operand is None for operand in operands):
            return None
        if value in self._same_as:
            return operands[0]
        if isinstance(value, Constant):
            return np.asarray(value.data, value.dtype) if _is_readable(value.data) else None
        if value.node is None or value.node.op not in _RULES:
            return None
        with np.errstate(over="ignore"):
            return np.asarray(_RULES[value.node.op](value.node, *operands)).astype(value.dtype)


def _is_index(value: Value) -> bool:
    is_integer = isinstance(value.dtype, np.dtype) and value.dtype.kind in "biu"
    return is_integer and value.size <= _MAX_SIZE


def _is_readable(data: Any) -> bool:
    if isinstance(data, jax.core.Tracer):
        return False
    return not isinstance(data, jax.Array) or data.is_fully_addressable
