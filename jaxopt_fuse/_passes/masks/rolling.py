"""Rolls an unrolled Python loop back up: from one value of each step to one stacked value."""

import functools
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np

from jaxopt_fuse._ir import Constant, Node, Value
from jaxopt_fuse._passes.masks.fills import as_fill, fill_windows
from jaxopt_fuse._passes.masks.steps import Lifted, Stacked, Steps, can_lift, is_inexact
from jaxopt_fuse._scan.indices import HostValues
from jaxopt_fuse._scan.refusal import Refusal
from jaxopt_fuse._scan.windows import Block, Read, Window, as_read, as_write

_MAX_DEPTH = 64

Column = tuple[Value, ...]  # the same value of each step


class Roller:
    """Walks up from the steps' results together, for as long as they do the same thing.

    `sources` names the array that a read can use in place of a partly updated one.
    """

    def __init__(self, steps: Steps, host: HostValues, sources: Mapping[Node, Value]) -> None:
        self.steps, self.host, self.sources = steps, host, sources
        self.ops: set[str] = set()  # what the steps were seen to do, also if they are declined
        self._rolled: dict[Column, Lifted] = {}

    def roll(self, column: Column, depth: int = 0) -> Lifted:
        if depth > _MAX_DEPTH:
            raise Refusal("not-masking", "the steps are too long to be masking")
        if column not in self._rolled:
            self._rolled[column] = self._roll(column, depth + 1)
        return self._rolled[column]

    def _roll(self, column: Column, depth: int) -> Lifted:
        if len(set(column)) == 1:
            return column[0]
        if len({(value.shape, value.dtype) for value in column}) > 1:
            raise Refusal("steps-differ", "the steps work on different shapes")
        rolled = self._roll_reads(column) or self._roll_fills(column, depth)
        if rolled is not None:
            return rolled
        nodes = [value.node for value in column if value.node and can_lift(value.node)]
        if not nodes:
            return self._stack(column)
        if len(nodes) < len(column) or not all(_same_operation(nodes[0], node) for node in nodes):
            raise Refusal("steps-differ", "the steps differ, or one uses the result of another")
        self.ops.add(nodes[0].op)
        operands = zip(*(node.inputs for node in nodes), strict=True)
        return self.steps.apply(nodes[0], [self.roll(operand, depth) for operand in operands])

    def _roll_reads(self, column: Column) -> Stacked | None:
        """The steps' slices of one array."""
        arrays, reads = [], []
        for value in column:
            read = as_read(value, self.host.one_step)
            if read is None or value.node is None:
                return None
            arrays.append(self.sources.get(value.node, read.array))
            reads.append(read)
        if len(set(arrays)) == 1:
            array = arrays[0]
        elif all(map(self._differ_by_own_slice, reads, reads[1:])):
            array = reads[0].array
        else:
            return None
        slices = self.steps.take(array, Block.of([read.window for read in reads]))
        return self.steps.reshape(slices, column[0].shape)

    def _differ_by_own_slice(self, read: Read, following: Read) -> bool:
        """Whether the array changes only where it was just read, as a cotangent does."""
        write = as_write(following.array, self.host.one_step)
        return (
            write is not None
            and write.array is read.array
            and write.window.sizes == read.window.sizes
            and np.array_equal(write.window.starts, read.window.starts)
        )

    def _roll_fills(self, column: Column, depth: int) -> Stacked | None:
        """`row.at[n:].set(v)` with an `n` for each step. A full row has no such write at all."""
        fills = {step: fill for step, x in enumerate(column) if (fill := as_fill(x, self.host))}
        scalars = {scalar for _, _, scalar in fills.values()}
        if len(scalars) != 1:
            return None
        self.ops.add("select_n")
        before = tuple(fills[step][0] if step in fills else x for step, x in enumerate(column))
        rolled = self.roll(before, depth)
        dim = rolled.dim if isinstance(rolled, Stacked) else 0
        windows = [_in_step(window, step, dim) for step, (_, window, _) in fills.items()]
        rows = self.steps.expand(rolled, column[0].shape, dim)
        select = functools.partial(fill_windows, windows, dim)
        return Stacked(self.steps.call(select, rows, scalars.pop()), dim)

    def _stack(self, column: Column) -> Stacked:
        """Stack step numbers, lengths and masks. Stacking the data would gain nothing."""
        first = column[0]
        if all(map(_is_on_host, column)):
            table = np.array([np.asarray(getattr(x, "data", None)) for x in column], first.dtype)
            return Stacked(self.steps.call(lambda: jnp.asarray(table)), 0)
        if first.ndim and is_inexact(first):
            raise Refusal(
                "steps-differ",
                f"the steps start from separate arrays (made by {first.op or 'the caller'})",
            )
        return Stacked(self.steps.call(lambda *xs: jnp.stack(xs), *column), 0)


def _same_operation(a: Node, b: Node) -> bool:
    return a.primitive is b.primitive and a.params == b.params and len(a.inputs) == len(b.inputs)


def _is_on_host(value: Value) -> bool:
    return isinstance(value, Constant) and not isinstance(value.data, jnp.ndarray)


def _in_step(window: Window, step: int, dim: int) -> Window:
    """Where a window of one step's value lies in the stacked value."""
    sizes: Sequence[int] = window.sizes
    return Window(np.insert(window.starts, dim, step, axis=1), (*sizes[:dim], 1, *sizes[dim:]))
