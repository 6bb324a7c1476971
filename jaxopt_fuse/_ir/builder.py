"""Collects nodes in order, merging those that compute the same thing."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from jaxopt_fuse._ir.analysis import ancestors
from jaxopt_fuse._ir.graph import Constant, Graph, Node, Value, literal
from jaxopt_fuse._ir.primitives import PURE


class Builder:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._constants: dict[Hashable, Constant] = {}
        self._computed: dict[Hashable, Node] = {}

    def constant(self, aval: Any, data: Any) -> Constant:
        """The one value that stands for `data`."""
        constant = Constant(aval, data)
        # Scalars go by their bytes, since -0.0 == 0.0 and NaN != NaN.
        identity = id(data) if literal(constant) is None else np.asarray(data, aval.dtype).tobytes()
        return self._constants.setdefault((aval, identity), constant)

    def adopt(self, value: Value) -> Value:
        """`value`, or this builder's copy of it if it is another graph's constant."""
        return self.constant(value.aval, value.data) if isinstance(value, Constant) else value

    def add(self, node: Node) -> Sequence[Value]:
        """Append `node` unless an identical pure one is here, and return the results."""
        if node.op in PURE:
            key = (node.primitive, node.inputs, node.origin.context, *node.params.items())
            try:
                twin = self._computed.setdefault(key, node)
            except TypeError:  # a parameter that cannot be hashed
                twin = node
            if twin is not node:
                return twin.outputs
        self.nodes.append(node)
        return node.outputs

    def graph(self, inputs: Iterable[Value], outputs: Sequence[Value]) -> Graph:
        """The nodes that `outputs` or an effect need."""
        effects = [node for node in self.nodes if node.effects]
        live = ancestors([*outputs, *(value for node in effects for value in node.inputs)])
        return Graph(inputs, (node for node in self.nodes if node.effects or node in live), outputs)
