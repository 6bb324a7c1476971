"""The graph that passes read: an immutable, ordered view of a jaxpr.

Values and nodes compare by identity, so they serve as dictionary keys. Nothing here owns or edits
a jaxpr: JAX caches and shares those.
"""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import math
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.extend.source_info_util import SourceInfo

from jaxopt_fuse._ir.versions import is_transposed


class Value:
    """A graph's input (no `node`), a `Constant`, or result number `index` of `node`."""

    __slots__ = ("aval", "index", "node")

    def __init__(self, aval: Any, node: Node | None = None, index: int = 0) -> None:
        self.aval = aval
        self.node = node
        self.index = index

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())  # tokens have none

    @property
    def dtype(self) -> Any:
        """A NumPy dtype, or one of JAX's extended dtypes, which `np.dtype` rejects."""
        return getattr(self.aval, "dtype", None)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * getattr(self.dtype, "itemsize", 0)

    @property
    def op(self) -> str | None:
        """The name of the primitive that produced this value."""
        return None if self.node is None else self.node.op

    def __repr__(self) -> str:
        return f"<{self.op or 'input'}: {self.aval}>"


class Constant(Value):
    """A literal, or something the function closed over: an array or an outer trace's tracer."""

    __slots__ = ("_data",)

    def __init__(self, aval: Any, data: Any) -> None:
        super().__init__(aval)
        self._data = data
        if (listed := new_constants.get()) is not None:
            listed.append(self)

    @property
    def data(self) -> Any:
        return self._data() if type(self._data) is weakref.ref else self._data

    def hold_weakly(self) -> None:
        """For an array that something else keeps alive for as long as this could be read."""
        if self.shape:
            with contextlib.suppress(TypeError):
                self._data = weakref.ref(self.data)

    def __repr__(self) -> str:
        return f"<constant: {self.aval}>"


new_constants: contextvars.ContextVar[list[Constant] | None]
new_constants = contextvars.ContextVar("new_constants", default=None)


def keeps_precision(node: Node) -> bool:
    """Whether `node` rounds a value to its own dtype, as a checkpoint does to what it saves."""
    if node.op != "reduce_precision":
        return False
    info = jax.dtypes.finfo(node.outputs[0].dtype)
    return (node.params["exponent_bits"], node.params["mantissa_bits"]) == (info.nexp, info.nmant)


def nbytes(values: Iterable[Value]) -> int:
    return sum(value.nbytes for value in values)


def is_float(value: Value) -> bool:
    return value.dtype is not None and jax.dtypes.issubdtype(value.dtype, np.floating)


def literal(value: Value) -> Any | None:
    """The Python number that `value` holds, if it is a scalar known on the host."""
    if not isinstance(value, Constant) or value.shape or not isinstance(value.dtype, np.dtype):
        return None
    if isinstance(value.data, int | float | complex | np.generic | np.ndarray):
        return np.asarray(value.data, value.dtype).item()
    return None


@dataclasses.dataclass(frozen=True, slots=True)
class Origin:
    """Where a node came from: the user's stack and scopes, and JAX's settings at that point."""

    source: SourceInfo
    context: Any


class Node:
    """One application of a primitive. Nodes with `effects` are never dropped or reordered."""

    __slots__ = ("effects", "inputs", "op", "origin", "outputs", "params", "primitive")

    def __init__(
        self,
        primitive: Primitive,
        inputs: Iterable[Value],
        params: Mapping[str, Any],
        avals: Iterable[Any],
        origin: Origin,
        effects: bool,
    ) -> None:
        self.primitive = primitive
        self.op = primitive.name
        self.inputs = tuple(inputs)
        self.params = params
        self.outputs = tuple([Value(aval, self, index) for index, aval in enumerate(avals)])
        self.origin = origin
        self.effects = effects

    @property
    def is_backward(self) -> bool:
        return is_transposed(self.origin.source)

    def with_inputs(self, inputs: Iterable[Value], origin: Origin | None = None) -> Node:
        """The same operation on other values of the same types."""
        avals = [output.aval for output in self.outputs]
        return Node(self.primitive, inputs, self.params, avals, origin or self.origin, self.effects)

    def __repr__(self) -> str:
        return f"<{self.op} node: {', '.join(str(output.aval) for output in self.outputs)}>"


class Graph:
    """A function: `nodes` are in an order in which they can run."""

    def __init__(
        self, inputs: Iterable[Value], nodes: Iterable[Node], outputs: Iterable[Value]
    ) -> None:
        self.inputs = tuple(inputs)
        self.nodes = tuple(nodes)
        self.outputs = tuple(outputs)

    @functools.cached_property
    def _users(self) -> dict[Value, list[Node]]:
        users: dict[Value, list[Node]] = {}
        for node in self.nodes:
            for value in node.inputs:
                users.setdefault(value, []).append(node)
        return users

    @functools.cached_property
    def order(self) -> dict[Node, int]:
        """The position of each node."""
        return {node: position for position, node in enumerate(self.nodes)}

    @functools.cached_property
    def returned(self) -> frozenset[Value]:
        return frozenset(self.outputs)

    def users(self, value: Value) -> Sequence[Node]:
        """The nodes that read `value`, in order, once for each operand it fills."""
        return self._users.get(value, ())

    def use_count(self, value: Value) -> int:
        return len(self.users(value)) + (value in self.returned)

    def __str__(self) -> str:
        names: dict[Value, str] = {}

        def name(value: Value) -> str:
            number = literal(value)
            return names.setdefault(value, f"%{len(names)}") if number is None else repr(number)

        def declare(values: Iterable[Value]) -> str:
            return ", ".join(f"{name(value)}: {value.aval}" for value in values)

        lines = [f"graph({declare(self.inputs)}):"]
        lines += [
            f"  {declare(node.outputs)} = {node.op}({', '.join(map(name, node.inputs))})"
            for node in self.nodes
        ]
        return "\n".join([*lines, f"  return {', '.join(map(name, self.outputs))}"])
