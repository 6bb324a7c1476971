"""The CUDA C++ of a whole loop. It holds numbers and our own names, and no text of the user's."""

import dataclasses
import math
from collections.abc import Container, Sequence

from jaxopt_fuse._ir import Value
from jaxopt_fuse._kernels.ops import scalars
from jaxopt_fuse._kernels.ops.elements import At
from jaxopt_fuse._kernels.ops.index import Index, unflatten
from jaxopt_fuse._kernels.rows import Rows
from jaxopt_fuse._kernels.step import Step
from jaxopt_fuse._kernels.writer import Writer

NAME = "loop"  # of the function in the source


@dataclasses.dataclass(frozen=True)
class Mapping:
    """Attributes:
    threads: How many take a row: a power of two, or a multiple of a warp.
    groups: How many rows a block takes.
    ahead: How many steps' xs are loaded at once, while the steps before them run.
    """

    threads: int
    groups: int
    ahead: int


@dataclasses.dataclass(frozen=True, repr=False)
class Kernel:
    """It takes a pointer for each input of its step, and then for each result of its loop.

    Attributes:
      instructions, waits: As a `Writer` counts them, for one step.
    """

    source: str
    blocks: int
    block_size: int
    shared_bytes: int
    instructions: int
    waits: int

    def __repr__(self) -> str:
        return f"<{self.blocks} blocks of {self.block_size}>"


def write_kernel(step: Step, rows: Rows, mapping: Mapping) -> Kernel:
    first = _Source(step, rows, mapping, exposed=())
    return (_Source(step, rows, mapping, first.out.wanted) if first.out.wanted else first).kernel()


class _Source:
    def __init__(self, step: Step, rows: Rows, mapping: Mapping, exposed: Container[str]) -> None:
        self.step, self.rows, self.mapping = step, rows, mapping
        self.out = out = Writer(rows, mapping.threads, exposed)
        self._locate_row()
        for number, value in enumerate(step.consts):
            out.readers[value] = lambda at, n=number, x=value: self._load(f"const{n}", x, at)  # type: ignore[misc]
        for number, value in enumerate(step.carry_in):
            carry = out.declare(scalars.type_of(value.dtype).name, f"carry{number}", value)
            with out.each(value) as at:
                out.line(f"{carry} = {self._load(f'first{number}', value, at)};")
        if step.length is None:
            with out.block("for (int side = 0;; side ^= 1)"):
                self._take_step()
        else:
            self._scan(step.length)
        for number, value in enumerate(step.carry_in):
            with out.each(value) as at:
                place = f"last{number}[{_offset(at, value.shape)}]"
                self._store(place, value, out.slot(f"carry{number}", value))

    def kernel(self) -> Kernel:
        step, (threads, groups, _) = self.step, dataclasses.astuple(self.mapping)
        inputs = {"const": step.consts, "first": step.carry_in, "xs": step.xs}
        results = {"last": step.carry_in, "ys": step.ys}
        parameters = [
            f"    {prefix}{scalars.type_of(value.dtype).stored}* __restrict__ {name}{number}"
            f" /* {value.dtype}{list(value.shape)} */"
            for prefix, arrays in (("const ", inputs), ("", results))
            for name, values in arrays.items()
            for number, value in enumerate(values)
        ]
        shared = self.out.shared
        lines = [
            f"// {self.rows.count} rows, each on {threads} thread{'s' * (threads > 1)}.",
            '#include "prelude.cuh"',
            "",
            f'extern "C" __global__ void __launch_bounds__({threads * groups}) {NAME}(',
            ",\n".join(parameters) + ") {",
            *(f"  __shared__ {x.name} {name}[{groups}][2][{size}];" for x, name, size in shared),
            *self.out.lines,
            "}\n",
        ]
        nbytes = sum(2 * groups * size * 4 * ctype.words for ctype, _, size in shared)
        blocks, counts = -(-self.rows.count // groups), (self.out.instructions, self.out.waits)
        return Kernel("\n".join(lines), blocks, threads * groups, nbytes, *counts)

    def _locate_row(self) -> None:
        """Groups beyond the last row repeat it, so that every thread comes to every barrier."""
        out, threads, count = self.out, self.mapping.threads, self.rows.count
        out.line(f"const int group = threadIdx.x / {threads}, lane = threadIdx.x % {threads};")
        own = f"blockIdx.x * {self.mapping.groups} + group"
        out.line(f"const int row = minimum<int>({own}, {count - 1});")
        for number, index in enumerate(unflatten(Index.of("row", count), self.rows.shape)):
            out.line(f"const int row{number} = {index};")

    def _scan(self, length: int) -> None:
        out, ahead = self.out, self.mapping.ahead
        for number, value in enumerate(self.step.xs):
            ctype, slots = scalars.type_of(value.dtype).stored, out.slots(value)
            out.line(f"{ctype} now{number}[{ahead}][{slots}], next{number}[{ahead}][{slots}];")
        self._load_ahead("0", length)
        with out.block(f"for (int done = 0; done < {length}; done += {ahead})"):
            for number in range(len(self.step.xs)):
                out.line(f"memcpy(now{number}, next{number}, sizeof now{number});")
            self._load_ahead(f"done + {ahead}", length)
            with out.block(f"UNROLL for (int s = 0; s < {ahead}; ++s)"):
                if length % ahead:
                    out.line(f"if (done + s >= {length}) break;")
                out.line(f"const int t = {self._time('done + s', length)}, side = (done + s) & 1;")
                for number, value in enumerate(self.step.xs):
                    text = scalars.type_of(value.dtype).loaded(self._buffer(f"now{number}", value))
                    out.copy(value, text)
                self._take_step()

    def _load_ahead(self, start: str, length: int) -> None:
        out, step = self.out, self.step
        with out.block(f"UNROLL for (int s = 0; s < {self.mapping.ahead}; ++s)"):
            out.line(f"const int t = {self._time(f'minimum({start} + s, {length - 1})', length)};")
            for number, value in enumerate(step.xs):
                position = step.num_consts + step.num_carry + number
                with out.each(value) as at:
                    place = f"xs{number}[{self._in_stack(position, value, at)}]"
                    out.line(f"{self._buffer(f'next{number}', value)} = {place};")

    def _take_step(self) -> None:
        out, step = self.out, self.step
        for number, value in enumerate(step.carry_in):
            out.copy(value, out.slot(f"carry{number}", value))
        for node in step.body.nodes:
            out.compute(node)
        if step.test is not None:
            with out.each(step.test) as at:
                out.line(f"if (!{out.read(step.test)(at)}) break;")
        for number, (before, after) in enumerate(zip(step.carry_in, step.carry_out, strict=True)):
            with out.each(before) as at:
                out.line(f"{out.slot(f'carry{number}', before)} = {out.read(after)(at)};")
        for number, value in enumerate(step.ys):
            position = len(step.body.inputs) + step.num_carry + number
            with out.each(value) as at:
                place = f"ys{number}[{self._in_stack(position, value, at)}]"
                self._store(place, value, out.read(value)(at))
        out.instructions += 3 * sum(map(out.slots, [*step.xs, *step.ys]))

    def _time(self, done: str, length: int) -> str:
        return f"{length - 1} - ({done})" if self.step.reverse else done

    def _buffer(self, name: str, value: Value) -> str:
        return f"{name}[s][{'k' if self.rows.local_size(value) > 1 else 0}]"

    def _in_stack(self, position: int, value: Value, at: At) -> str:
        length = self.step.length or 0
        index, shape = [Index.of("t", length), *at], [length, *value.shape]
        order = self.step.layouts.get(position, range(len(shape)))
        return _offset([index[axis] for axis in order], [shape[axis] for axis in order])

    def _load(self, name: str, value: Value, at: At) -> str:
        return scalars.type_of(value.dtype).loaded(f"{name}[{_offset(at, value.shape)}]")

    def _store(self, place: str, value: Value, text: str) -> None:
        statement = f"{place} = {scalars.type_of(value.dtype).to_store(text)};"
        self.out.when(self.out.is_owner(value), statement)


def _offset(at: At, shape: Sequence[int]) -> str:
    """In 64 bits if the array is large enough to need them."""
    if math.prod(shape) < 2**31:
        return str(sum((i * math.prod(shape[n + 1 :]) for n, i in enumerate(at)), Index()))
    return " + ".join(f"{math.prod(shape[n + 1 :])}ll * {i.operand}" for n, i in enumerate(at))
