"""Finds a step's rows: the axes along which it never mixes values, whoever batched it.

Each rule is run on symbols. An operand's axis that is read at just the symbol of one of the
result's axes is the same axis. One that is read anywhere else is mixed, and so is all that it is
the same as.
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence

from jaxopt_fuse._ir import Node, Value
from jaxopt_fuse._kernels.ops import rules, scalars
from jaxopt_fuse._kernels.ops.elements import At, Fold, Reader
from jaxopt_fuse._kernels.ops.index import Index
from jaxopt_fuse._kernels.step import Step
from jaxopt_fuse._scan.refusal import Refusal

_Axis = tuple[Value, int] | None  # None stands for all that are mixed


@dataclasses.dataclass(frozen=True)
class Rows:
    """Attributes:
    shape: The rows form an array of this shape.
    axes: For each value, which axis of that array each of its axes is, if any.
    """

    shape: Sequence[int]
    axes: Mapping[Value, Mapping[int, int]]

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    def local_axes(self, value: Value) -> list[int]:
        return [axis for axis in range(value.ndim) if axis not in self.axes.get(value, ())]

    def local_size(self, value: Value) -> int:
        """The elements of `value` that one row has."""
        return value.size // math.prod(self.shape[row] for row in self.axes.get(value, {}).values())


def find_rows(step: Step) -> list[Rows]:
    """The unmixed axes of the largest carry, and of the largest result if those are others.

    Raises a `Refusal` for what has no rule.
    """
    values = [*step.body.inputs, *(value for node in step.body.nodes for value in node.outputs)]
    for value in values:
        scalars.type_of(value.dtype)
    classes = _Classes(step)
    for node in step.body.nodes:
        for result in node.outputs:
            classes.follow(node, result)
    for before, after in zip(step.carry_in, step.carry_out, strict=True):
        for axis in range(before.ndim) if after not in step.consts else ():
            classes.join((before, axis), (after, axis))
    if step.test is not None:  # a batched test is of the leading axes of every carry
        for value, axis in itertools.product(step.carry_in, range(step.test.ndim)):
            classes.join((step.test, axis), (value, axis))
    for value in values:
        roots = [classes.root((value, axis)) for axis in range(value.ndim)]
        for root in {root for root in roots if roots.count(root) > 1}:
            classes.join(root, None)

    groups = [[step.test]] if step.test else [step.carry_in, [*step.carry_in, *step.ys]]
    widest = [max(group, key=lambda value: value.size) for group in groups if group]
    widest = [x for x in widest if x.size > 1] or [max(step.body.outputs, key=lambda x: x.size)]
    choices = {frozenset(sizes): sizes for sizes in map(classes.unmixed, widest)}
    found = [classes.as_rows(sizes, values) for sizes in choices.values()]
    if step.test is not None and found[0].local_size(step.test) > 1:
        raise Refusal("rows-depend", "its rows stop at different steps, and read one another")
    return found


class _Classes:
    """Union-find over the axes of all values."""

    def __init__(self, step: Step) -> None:
        self._parents: dict[_Axis, _Axis] = {}
        self._in_memory = step.in_memory

    def root(self, axis: _Axis) -> _Axis:
        path = []
        while axis in self._parents:
            path.append(axis)
            axis = self._parents[axis]
        self._parents.update(dict.fromkeys(path, axis))
        return axis

    def join(self, first: _Axis, second: _Axis) -> None:
        first, second = self.root(first), self.root(second)
        if first is None:
            first, second = second, first
        if first != second:
            self._parents[first] = second

    def unmixed(self, value: Value) -> dict[_Axis, int]:
        """The classes of the axes of `value` that can be rows, with their sizes."""
        sizes = {self.root((value, axis)): n for axis, n in enumerate(value.shape) if n > 1}
        sizes.pop(None, None)
        return sizes

    def as_rows(self, sizes: Mapping[_Axis, int], values: Sequence[Value]) -> Rows:
        numbers = {root: number for number, root in enumerate(sizes)}
        axes = {
            value: {
                i: numbers[x] for i in range(value.ndim) if (x := self.root((value, i))) in sizes
            }
            for value in values
        }
        return Rows(list(sizes.values()), axes)

    def follow(self, node: Node, result: Value) -> None:
        at = [Index.of(f"i{axis}", size) for axis, size in enumerate(result.shape)]

        def reader(operand: Value) -> Reader:
            def read(index: At) -> str:
                for axis, (i, size) in enumerate(zip(index, operand.shape, strict=True)):
                    if size > 1 and operand not in self._in_memory:
                        is_same = i.terms and i in at and result.shape[at.index(i)] == size
                        self.join((operand, axis), (result, at.index(i)) if is_same else None)
                return "x"

            return read

        element = rules.element(node, result, at, list(map(reader, node.inputs)))
        if isinstance(element, Fold):
            element.step("x", [Index.of(f"j{n}", size) for n, size in enumerate(element.shape)])
