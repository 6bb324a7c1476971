"""Writes the statements that compute a row's values, on a group of threads.

Element `i` of a value belongs to thread `i % threads`, which keeps it in a register. A value of one
element is computed by every thread. A value that some thread reads out of turn is also put in
shared memory, in one of two buffers that alternate from step to step, so a step needs no barrier at
its end.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Container, Iterator

from jaxopt_fuse._ir import Node, Value, literal
from jaxopt_fuse._kernels.ops import rules, scalars
from jaxopt_fuse._kernels.ops.elements import At, Element, Fold, Reader
from jaxopt_fuse._kernels.ops.index import Index, flatten, unflatten
from jaxopt_fuse._kernels.rows import Rows
from jaxopt_fuse._target import WARP

_LONGEST_UNROLLED_FOLD = 64


class Writer:
    """Attributes:
    shared: The declarations of shared memory, for one row.
    wanted: The values that were read out of turn. A second writer needs them as `exposed`.
    instructions, waits: What one thread has issued, and how often it has waited for others.
    """

    def __init__(self, rows: Rows, threads: int, exposed: Container[str]) -> None:
        self.rows, self.threads, self._exposed = rows, threads, exposed
        self.readers: dict[Value, Reader] = {}
        self.lines: list[str] = []
        self.shared: list[tuple[scalars.Type, str, int]] = []
        self.wanted: set[str] = set()
        self.instructions = self.waits = 0
        self._depth = 1
        self._numbers = itertools.count()
        self._own: Index | None = None  # the element that the statement being written is for
        self._unsynced: set[str] = set()
        self._must_sync = False

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    @contextlib.contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def slots(self, value: Value) -> int:
        """How many elements of `value` one thread holds."""
        return -(-self.rows.local_size(value) // self.threads)

    def declare(self, ctype: str, name: str, value: Value) -> str:
        """Declare a thread's part of `value`, and return its element in a statement of `each`."""
        is_scalar = self.rows.local_size(value) == 1
        self.line(f"{ctype} {name}{'' if is_scalar else f'[{self.slots(value)}]'};")
        return self.slot(name, value)

    def slot(self, name: str, value: Value) -> str:
        return name if self.rows.local_size(value) == 1 else f"{name}[k]"

    def read(self, value: Value) -> Reader:
        if (number := literal(value)) is not None:
            return lambda _: scalars.constant(number, value.dtype)
        return self.readers[value]

    @contextlib.contextmanager
    def each(self, value: Value) -> Iterator[At]:
        """Statements for each of the thread's elements of `value`, whose index it gives."""
        with self._each(self.rows.local_size(value)) as position:
            yield self._index(value, position)

    def is_owner(self, value: Value) -> list[str]:
        """The conditions for this thread to be the one that writes an element of `value` out."""
        present = self.rows.axes.get(value, {}).values()
        absent = [f"row{n} == 0" for n in range(len(self.rows.shape)) if n not in present]
        return [*self._is_real(self.rows.local_size(value)), *absent]

    def compute(self, node: Node) -> None:
        operands = list(map(self.read, node.inputs))
        for result in node.outputs:
            if rules.is_view(node):
                self.readers[result] = _view(node, result, operands[0])
                continue
            cost = scalars.INSTRUCTIONS.get(node.op, 1) * scalars.type_of(result.dtype).words ** 2
            self.define(result, lambda at, x=result: rules.element(node, x, at, operands), cost)  # type: ignore[misc]

    def copy(self, value: Value, slot: str) -> None:
        """Take `value` from the registers that `slot` names."""
        self.define(value, lambda _: slot)

    def define(self, value: Value, element: Callable[[At], Element], cost: int = 0) -> None:
        """Compute `value` into registers. A `cost` of 0 is for a copy, which needs no rounding."""
        ctype, size = scalars.type_of(value.dtype), self.rows.local_size(value)
        name = f"v{next(self._numbers)}"
        lanes = self._lanes_for_each(value)
        is_scattered = lanes > 1 and (size > 1 or lanes < self.threads)
        is_exposed = is_scattered or name in self._exposed
        if is_exposed:
            self.shared.append((ctype, f"{name}_all", size))
        target = f"{ctype.name} {name}" if size == 1 and lanes == 1 else name
        if not is_scattered and target == name:
            target = self.declare(ctype.name, name, value)
        with self._each(size * lanes) as position:
            own = position.digit(lanes, size)
            text = element(self._index(value, own))
            if isinstance(text, Fold):
                text = self._fold(text, ctype, f"{name}_sum", position.digit(1, lanes), lanes, size)
            text = ctype.rounded(text) if cost else text
            if not is_scattered:
                self.line(f"{target} = {text};")
                text = self.slot(name, value)
            if is_exposed:
                first = [f"i % {lanes} == 0"] * (lanes > 1)
                self.when(
                    [*self._is_real(size * lanes), *first],
                    f"{name}_all[group][side][{own}] = {text};",
                )
                self._unsynced.add(name)
        self.instructions += (cost + 2 * is_exposed) * -(-size * lanes // self.threads)
        self.readers[value] = lambda at: self._read(value, name, at, is_scattered)

    def when(self, conditions: list[str], statement: str) -> None:
        self.line(f"if ({' && '.join(conditions)}) {statement}" if conditions else statement)

    def _read(self, value: Value, name: str, at: At, is_scattered: bool) -> str:
        axes = self.rows.local_axes(value)
        position = flatten([at[axis] for axis in axes], [value.shape[axis] for axis in axes])
        if not is_scattered:
            if self.rows.local_size(value) == 1:
                return name
            if position == self._own or self.threads == 1:
                return f"{name}[{'k' if position == self._own else position}]"
        self.wanted.add(name)
        self._must_sync |= name in self._unsynced
        return f"{name}_all[group][side][{position}]"

    def _index(self, value: Value, position: Index) -> At:
        axes = self.rows.local_axes(value)
        local = dict(zip(axes, unflatten(position, [value.shape[x] for x in axes]), strict=True))
        rows = self.rows.axes.get(value, {})
        return [
            local[axis] if axis in local else Index.of(f"row{rows[axis]}", size)
            for axis, size in enumerate(value.shape)
        ]

    @contextlib.contextmanager
    def _each(self, size: int) -> Iterator[Index]:
        """Threads beyond the last element compute on anything, and store nothing."""
        start, earlier, self._must_sync = len(self.lines), set(self._unsynced), False
        if size == 1:
            self._own = None
            yield Index()
        else:
            self._own = Index.of("i" if self.threads > 1 else "k", size)
            with self.block(f"UNROLL for (int k = 0; k < {-(-size // self.threads)}; ++k)"):
                if self.threads > 1:
                    whole = f"lane + {self.threads} * k"
                    bounded = f"minimum({whole}, {size - 1})" if size % self.threads else whole
                    self.line(f"const int i = {bounded};")
                yield self._own
        if self._must_sync:
            barrier = "__syncwarp();" if self.threads <= WARP else "__syncthreads();"
            self.lines.insert(start, "  " * self._depth + barrier)
            self._unsynced -= earlier
            self.waits += 1

    def _is_real(self, size: int) -> list[str]:
        if size % self.threads == 0:
            return []
        return ["lane == 0" if size == 1 else f"lane + {self.threads} * k < {size}"]

    def _lanes_for_each(self, value: Value) -> int:
        """Among how many threads to share out the terms of each element."""
        if value.node is None or self.threads == 1:
            return 1
        silent = [lambda _: "x"] * len(value.node.inputs)
        fold = rules.element(value.node, value, self._index(value, Index()), silent)
        if not isinstance(fold, Fold) or fold.merge is None:
            return 1
        most = min(WARP, self.threads // self.rows.local_size(value), 2 * math.prod(fold.shape) - 1)
        return 1 << max(most, 1).bit_length() - 1

    def _fold(
        self, fold: Fold, ctype: scalars.Type, total: str, lane: Index, lanes: int, size: int
    ) -> str:
        terms = math.prod(fold.shape)
        count = -(-terms // lanes)
        term = Index.of("j", count) * lanes + lane
        update = f"{total} = {fold.step(total, unflatten(term.clamped(terms), fold.shape))};"
        self.line(f"{ctype.name} {total} = {fold.first};")
        unroll = "UNROLL " if count <= _LONGEST_UNROLLED_FOLD or self.threads == 1 else ""
        with self.block(f"{unroll}for (int j = 0; j < {count}; ++j)"):
            self.when(term.is_within(terms), update)
        if fold.merge is not None and lanes > 1:
            with self.block(f"UNROLL for (int mask = {lanes // 2}; mask; mask /= 2)"):
                self.line(f"const {ctype.name} other = exchanged({total}, mask);")
                self.line(f"{total} = {fold.merge(total, 'other')};")
            self.waits += lanes.bit_length() // 2
        self.instructions += (count * (1 if self.threads == 1 else 3) + lanes.bit_length()) * -(
            -size * lanes // self.threads
        )
        return total


def _view(node: Node, result: Value, operand: Reader) -> Reader:
    return lambda at: operand(rules.view_index(node, result, at) or ())
