"""What has been traced so far: the graph behind some arrays of a trace that is still running."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Literal

from jaxopt_fuse._ir import versions
from jaxopt_fuse._ir.graph import Constant, Graph, Node, Origin, Value


def history(arrays: Sequence[Any]) -> Graph:
    """The graph that computes `arrays`, for reading only. Its inputs are of unknown origin."""
    values: dict[int, Value] = {}
    inputs: list[Value] = []
    nodes: list[Node] = []

    def identity(array: Any) -> int:
        return id(array if versions.traced_atom(array) is None else versions.traced_atom(array))

    arrays = [versions.unbatched(array) for array in arrays]
    pending = list(arrays)
    while pending:
        array = pending.pop()
        if identity(array) in values:
            continue
        atom, equation = versions.traced_atom(array), versions.traced_equation(array)
        if isinstance(atom, Literal):
            values[id(atom)] = Constant(atom.aval, atom.val)
        elif equation is None:
            inputs.append(Value(jax.typeof(array)))
            values[identity(array)] = inputs[-1]
        elif missing := [x for x in equation.in_tracers if identity(x) not in values]:
            pending += [array, *missing]
        else:
            operands = [values[identity(x)] for x in equation.in_tracers]
            avals = [variable.aval for variable in equation.outvars]
            origin = Origin(equation.source_info, equation.ctx)
            nodes.append(Node(equation.primitive, operands, equation.params, avals, origin, False))
            values.update(zip(map(id, equation.outvars), nodes[-1].outputs, strict=True))
            values.setdefault(identity(array), nodes[-1].outputs[0])
    return Graph(inputs, nodes, [values[identity(array)] for array in arrays])
