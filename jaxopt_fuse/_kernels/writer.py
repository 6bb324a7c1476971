"""Writes the statements that compute a row's values, on a group of threads.

Element `i` of a value belongs to thread `i % threads`, which keeps it in a register. A value that
is a few `period`s long, as the gates of a cell are, is dealt out a period at a time. A value of one
element is computed by every thread. A value that some thread reads out of turn is also put in
shared memory, in one of two buffers that alternate from step to step, so a step needs no barrier at
its end.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Container, Iterator, Sequence

from jaxopt_fuse._ir import Node, Value, literal
from jaxopt_fuse._kernels.ops import rules, scalars
from jaxopt_fuse._kernels.ops.elements import At, Element, Fold, Reader, combiner
from jaxopt_fuse._kernels.ops.index import Index, flatten, unflatten
from jaxopt_fuse._kernels.rows import Rows
from jaxopt_fuse._target import WARP

_LONGEST_UNROLLED_FOLD = 64
_MOST_PERIODS = 8


class Writer:
    """Attributes:
    shared: The declarations of shared memory, for one row.
    wanted: The values that were read out of turn. A second writer needs them as `exposed`.
    instructions, waits: What one thread has issued, and how often it has waited for others.
    """

    def __init__(self, rows: Rows, threads: int, period: int, exposed: Container[str]) -> None:
        self.rows, self.threads, self._period, self._exposed = rows, threads, period, exposed
        self.readers: dict[Value, Reader] = {}
        self.lines: list[str] = []
        self.shared: list[tuple[scalars.Type, str, int]] = []
        self.wanted: set[str] = set()
        self.instructions = self.waits = 0
        self._depth = 1
        self._numbers = itertools.count()
        # The statement being written is for these of `_size` elements, in a loop over `k`.
        self._own, self._size, self.register, self._is_array = Index(), 1, Index(), False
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

    def when(self, conditions: list[str], statement: str) -> None:
        self.line(f"if ({' && '.join(conditions)}) {statement}" if conditions else statement)

    def synchronize(self, statement: str) -> None:
        """Write a statement that holds a barrier."""
        self.line(statement)
        self._unsynced.clear()

    def slots(self, value: Value) -> int:
        """How many elements of `value` one thread holds."""
        parts, size = self._parts(value)
        return parts * -(-size // self.threads)

    def declare(self, ctype: str, name: str, value: Value) -> None:
        """Declare a thread's part of `value`."""
        self.line(f"{ctype} {name}{f'[{self.slots(value)}]' * (self.slots(value) > 1)};")

    def slot(self, name: str) -> str:
        """The element of what was declared, in a statement of `each`."""
        return f"{name}[{self.register}]" if self._is_array else name

    def read(self, value: Value) -> Reader:
        if (number := literal(value)) is not None:
            return lambda _: scalars.constant(number, value.dtype)
        return self.readers[value]

    def each(self, value: Value) -> Iterator[At]:
        """Statements for each of the thread's elements of `value`, whose index it gives."""
        for position in self._each(*self._parts(value)):
            yield self._index(value, position)

    def is_real(self) -> list[str]:
        """In a statement of `each`, the conditions for the thread to have an element at all."""
        if self._size % self.threads == 0:
            return []
        return [f"{self._element(self._size)} < {self._size}"]

    def compute(self, node: Node) -> None:
        if rules.is_view(node):
            self.read_through(node)
            return
        operands = list(map(self.read, node.inputs))
        for result in node.outputs:
            cost = scalars.INSTRUCTIONS.get(node.op, 1) * scalars.type_of(result.dtype).words ** 2
            self.define(result, lambda at, x=result: rules.element(node, x, at, operands), cost)  # type: ignore[misc]

    def read_through(self, node: Node) -> None:
        """Have each reader of a result of `node` compute the element that it wants."""
        operands = list(map(self.read, node.inputs))
        for result in node.outputs:
            self.readers[result] = functools.partial(_element_of, node, result, operands)

    def define(self, value: Value, element: Callable[[At], Element], cost: int = 0) -> None:
        """Compute `value` into registers. A `cost` of 0 is for a copy, which needs no rounding."""
        ctype, size = scalars.type_of(value.dtype), self.rows.local_size(value)
        name = f"v{next(self._numbers)}"
        lanes = self._lanes_for_each(value, element)
        is_scattered = lanes > 1 and (size > 1 or lanes < self.threads)
        is_exposed = is_scattered or name in self._exposed
        if is_exposed:
            self.shared.append((ctype, name, size))
        is_one_line = self.slots(value) == lanes == 1
        if not is_scattered and not is_one_line:
            self.declare(ctype.name, name, value)
        for position in (
            self._each(*self._parts(value)) if lanes == 1 else self._each(1, size * lanes)
        ):
            own = position.digit(lanes, size)
            text = element(self._index(value, own))
            if isinstance(text, Fold):
                text = self._fold(text, ctype, f"{name}_sum", position.digit(1, lanes), lanes)
            text = ctype.rounded(text) if cost else text
            if not is_scattered:
                target = name if size == 1 else self.slot(name)
                self.line(f"{f'{ctype.name} ' * is_one_line}{target} = {text};")
                text = target
            if is_exposed:
                first = [f"lane % {lanes} == 0"] * (lanes > 1)
                self.when([*self.is_real(), *first], f"shared.{name}[group][side][{own}] = {text};")
            self.instructions += (cost + 2 * is_exposed) * -(-self._size // self.threads)
        if is_exposed:
            self._unsynced.add(name)
        self.readers[value] = lambda at: self._read(value, name, at, is_scattered)

    def is_total(self, node: Node) -> bool:
        """Whether `node` reduces all of a row's elements to one, on whole warps."""
        if self.threads < WARP or node.op not in rules.REDUCERS:
            return False
        (operand,), (result,) = node.inputs, node.outputs
        terms = operand.size // result.size
        return self.rows.local_size(result) == 1 < terms == self.rows.local_size(operand)

    def totals(self, nodes: Sequence[Node]) -> None:
        """Each warp totals its own elements, and then one barrier serves all of `nodes`."""
        for result, element in [(node.outputs[0], self._total_by_warp(node)) for node in nodes]:
            self.define(result, element, cost=self.threads // WARP)
        self.waits += 2 * bool(nodes)

    def _total_by_warp(self, node: Node) -> Callable[[At], str]:
        (operand,), ctype = node.inputs, scalars.type_of(node.outputs[0].dtype)
        first, merge = combiner(rules.REDUCERS[node.op], node.outputs[0].dtype)
        name, warps = f"v{next(self._numbers)}", self.threads // WARP
        self.line(f"{ctype.name} {name} = {first};")
        for at in self.each(operand):
            self.when(self.is_real(), f"{name} = {merge(name, self.read(operand)(at))};")
        self._merge_lanes(name, ctype, merge, WARP)
        self.instructions += self.slots(operand) + 2 * WARP.bit_length()
        if warps == 1:
            return lambda _: name
        self.shared.append((ctype, name, warps))
        self.line(f"if (lane % {WARP} == 0) shared.{name}[group][side][lane / {WARP}] = {name};")
        self._unsynced.add(name)
        shares = functools.partial(self._read_shared, name)
        return lambda _: functools.reduce(merge, map(shares, map(Index, range(warps))))

    def _parts(self, value: Value) -> tuple[int, int]:
        """In how many parts `value` is dealt out, and their size."""
        size = self.rows.local_size(value)
        is_periodic = self._period > 1 and size % self._period == 0
        if is_periodic and size <= _MOST_PERIODS * self._period:
            return size // self._period, self._period
        return 1, size

    def _read(self, value: Value, name: str, at: At, is_scattered: bool) -> str:
        axes = self.rows.local_axes(value)
        position = flatten([at[axis] for axis in axes], [value.shape[axis] for axis in axes])
        if not is_scattered:
            parts, size = self._parts(value)
            part, rest = divmod(position.constant, size)
            if size == 1:
                return name
            if self.threads == 1:
                return f"{name}[{position}]"
            is_own = position.terms == self._own.terms != () and not rest
            if is_own and 0 <= part < parts and self._size <= size:
                register = self._k(self._size) + part * -(-size // self.threads)
                return f"{name}[{register}]" if self.slots(value) > 1 else name
        return self._read_shared(name, position)

    def _read_shared(self, name: str, position: Index) -> str:
        self.wanted.add(name)
        self._must_sync |= name in self._unsynced
        return f"shared.{name}[group][side][{position}]"

    def _index(self, value: Value, position: Index) -> At:
        axes = self.rows.local_axes(value)
        local = dict(zip(axes, unflatten(position, [value.shape[x] for x in axes]), strict=True))
        rows = self.rows.axes.get(value, {})
        return [
            local[axis] if axis in local else Index.of(f"row{rows[axis]}", size)
            for axis, size in enumerate(value.shape)
        ]

    def _each(self, parts: int, size: int) -> Iterator[Index]:
        """Threads beyond the last element compute on anything, and store nothing."""
        start, self._must_sync, self._size = len(self.lines), False, size
        slots, own = -(-size // self.threads), self._element(size)
        own = f"minimum({own}, {size - 1})" if size % self.threads else own
        self._is_array = parts * slots > 1
        with contextlib.ExitStack() as stack:
            if slots > 1:
                stack.enter_context(self.block(f"UNROLL for (int k = 0; k < {slots}; ++k)"))
            if slots > 1 and self.threads > 1:
                self.line(f"const int i = {own};")
                own = "i"
            self._own = Index.of(own, size)
            for part in range(parts):
                self.register = self._k(size) + part * slots
                yield self._own + part * size
        if self._must_sync:
            barrier = "__syncwarp();" if self.threads <= WARP else "__syncthreads();"
            self.lines.insert(start, "  " * self._depth + barrier)
            self._unsynced.clear()
            self.waits += 1

    def _k(self, size: int) -> Index:
        """Which of the thread's elements a statement is for, when `size` are dealt out."""
        return Index.of("k", -(-size // self.threads))

    def _element(self, size: int) -> str:
        return "k" if self.threads == 1 else str(Index.of("lane", 2) + self._k(size) * self.threads)

    def _lanes_for_each(self, value: Value, element: Callable[[At], Element]) -> int:
        """Among how many threads to share out the terms of each element."""
        if value.node is None or value.op in scalars.ELEMENTWISE or self.threads == 1:
            return 1
        wanted = set(self.wanted)
        fold, self.wanted = element(self._index(value, Index())), wanted
        if not isinstance(fold, Fold) or fold.merge is None:
            return 1
        most = min(WARP, self.threads // self.rows.local_size(value), 2 * math.prod(fold.shape) - 1)
        return 1 << max(most, 1).bit_length() - 1

    def _fold(self, fold: Fold, ctype: scalars.Type, total: str, lane: Index, lanes: int) -> str:
        terms = math.prod(fold.shape)
        count = -(-terms // lanes)
        term = Index.of("j", count) * lanes + lane
        total += str(self.register.constant or "")
        update = f"{total} = {fold.step(total, unflatten(term.clamped(terms), fold.shape))};"
        self.line(f"{ctype.name} {total} = {fold.first};")
        unroll = "UNROLL " if count <= _LONGEST_UNROLLED_FOLD or self.threads == 1 else ""
        with self.block(f"{unroll}for (int j = 0; j < {count}; ++j)"):
            self.when(term.is_within(terms), update)
        if fold.merge is not None and lanes > 1:
            self._merge_lanes(total, ctype, fold.merge, lanes)
            self.waits += lanes.bit_length() // 2
        each = count * (1 if self.threads == 1 else 3) + lanes.bit_length()
        self.instructions += each * -(-self._size // self.threads)
        return total

    def _merge_lanes(
        self, total: str, ctype: scalars.Type, merge: Callable[[str, str], str], lanes: int
    ) -> None:
        with self.block(f"UNROLL for (int mask = {lanes // 2}; mask; mask /= 2)"):
            self.line(f"const {ctype.name} other = exchanged({total}, mask);")
            self.line(f"{total} = {merge(total, 'other')};")


def _element_of(node: Node, result: Value, operands: Sequence[Reader], at: At) -> str:
    text = str(rules.element(node, result, at, operands))
    return text if rules.is_view(node) else f"({scalars.type_of(result.dtype).rounded(text)})"
