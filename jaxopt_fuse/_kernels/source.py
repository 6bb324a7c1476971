"""The CUDA C++ of a whole loop. It holds numbers and our own names, and no text of the user's."""

import dataclasses
import math
from collections.abc import Container, Iterator, Sequence

from jaxopt_fuse._ir import Node, Value, nbytes
from jaxopt_fuse._kernels.kernel import NAME, Kernel
from jaxopt_fuse._kernels.ops import scalars
from jaxopt_fuse._kernels.ops.elements import At
from jaxopt_fuse._kernels.ops.index import Index, unflatten
from jaxopt_fuse._kernels.rows import Rows
from jaxopt_fuse._kernels.step import Step
from jaxopt_fuse._kernels.teams.source import TeamSource, period
from jaxopt_fuse._kernels.teams.team import VECTOR, Team
from jaxopt_fuse._kernels.writer import Writer

_NEGLIGIBLE_SHARE = 0.02  # of a loop's arrays; a copy of a smaller carry is not worth avoiding


@dataclasses.dataclass(frozen=True)
class Mapping:
    """Attributes:
    threads: How many take a row: a power of two, or a multiple of a warp.
    groups: How many rows a block takes.
    ahead: How many steps' xs are loaded at once.
    team: The blocks that keep the step's weights on the chip, if any do.
    prefetch: How many steps before their use xs are called into the cache, if they are.
    """

    threads: int
    groups: int
    ahead: int = 1
    team: Team | None = None
    prefetch: int = 0


def write_kernel(step: Step, rows: Rows, mapping: Mapping) -> Kernel:
    first = _Source(step, rows, mapping, exposed=())
    return (_Source(step, rows, mapping, first.out.wanted) if first.out.wanted else first).kernel()


class _Source:
    def __init__(self, step: Step, rows: Rows, mapping: Mapping, exposed: Container[str]) -> None:
        self.step, self.rows, self.mapping = step, rows, mapping
        self.out = out = Writer(
            rows, mapping.threads, period(step, rows) if mapping.team else 1, exposed
        )
        self._team = mapping.team and TeamSource(mapping.team, out)
        self._in_place = _carries_in_place(step, rows)
        self._locate_row()
        for number, value in enumerate(step.consts):
            out.readers[value] = lambda at, n=number, x=value: self._load(f"const{n}", x, at)  # type: ignore[misc]
        for node in step.body.nodes:
            if node.outputs[0] in step.in_memory:
                out.read_through(node)
        for number, value in enumerate(step.carry_in):
            out.declare(scalars.type_of(value.dtype).name, f"carry{number}", value)
            array = f"{'last' if number in self._in_place else 'first'}{number}"
            for at in out.each(value):
                out.line(f"{out.slot(f'carry{number}')} = {self._load(array, value, at)};")
        if self._team:
            self._team.load()
        elif self._in_place:
            out.line("__syncthreads();")
        if step.length is None:
            with out.block("for (int side = 0;; side ^= 1)"):
                self._take_step()
        else:
            self._scan(step.length)
        for number, value in enumerate(step.carry_in):
            for at in out.each(value):
                place = f"last{number}[{_offset(at, value.shape)}]"
                self._store(place, value, out.slot(f"carry{number}"))
        if self._team:
            out.line("team.part();")

    def kernel(self) -> Kernel:
        step, out, team = self.step, self.out, self.mapping.team
        threads, groups = self.mapping.threads, self.mapping.groups
        shared_bytes = sum(_rounded_up(2 * groups * n * 4 * x.words) for x, _, n in out.shared)
        fields = [
            f"  alignas({VECTOR}) {x.name} {name}[{groups}][2][{n}];" for x, name, n in out.shared
        ]
        head = [f"// {self.rows.count} rows, each on {threads} thread{'s' * (threads > 1)}."]
        head += ['#include "prelude.cuh"']
        kernel = Kernel(
            "",
            -(-self.rows.count // groups),
            threads * groups,
            shared_bytes,
            out.instructions,
            out.waits,
            aliases=tuple((step.num_consts + number, number) for number in self._in_place),
        )
        if team and self._team:
            kernel = team.launching(kernel)
            head += ['#include "weights.cuh"', "", *self._team.types()]
            fields += self._team.buffers()
        start = []
        if fields:
            check = f"static_assert(sizeof(Shared) <= {kernel.shared_bytes});"
            head += ["", "struct Shared {", *fields, "};", check]
            start = ["  Shared& shared = *(Shared*)shared_memory();"]
        bounds = f"__launch_bounds__({kernel.block_size}{', 1' * bool(team)})"
        bounds += f" __cluster_dims__({kernel.team}, 1, 1)" * kernel.is_cluster
        signature = f'extern "C" __global__ void {bounds} {NAME}(', self._parameters(kernel) + ") {"
        source = "\n".join([*head, "", *signature, *start, *out.lines, "}\n"])
        return dataclasses.replace(kernel, source=source)

    def _parameters(self, kernel: Kernel) -> str:
        def pointers(prefix: str, **arrays: Sequence[Value]) -> list[str]:
            return [
                f"{prefix}{scalars.type_of(value.dtype).stored}* __restrict__ {name}{number}"
                f" /* {value.dtype}{list(value.shape)} */"
                for name, values in arrays.items()
                for number, value in enumerate(values)
            ]

        step, has_mail = self.step, kernel.mailbox_bytes > 0
        inputs = pointers("const ", const=step.consts, first=step.carry_in, xs=step.xs)
        results = pointers("", last=step.carry_in, ys=step.ys)
        parameters = [*inputs, *["u64*"] * has_mail, *results, *["u64* mail"] * has_mail]
        return ",\n".join(f"    {parameter}" for parameter in parameters)

    def _locate_row(self) -> None:
        """Groups beyond the last row repeat it, so that every thread comes to every barrier."""
        out, threads, count = self.out, self.mapping.threads, self.rows.count
        out.line(f"const int group = threadIdx.x / {threads}, lane = threadIdx.x % {threads};")
        if self._team:
            self._team.locate_row()
            return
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
            if self.mapping.prefetch:
                for _, place in self._each_x(f"done + {self.mapping.prefetch}", length):
                    out.line(f"prefetch(&{place});")
            with out.block(f"UNROLL for (int s = 0; s < {ahead}; ++s)"):
                if length % ahead:
                    out.line(f"if (done + s >= {length}) break;")
                out.line(f"const int t = {self._time('done + s', length)}, side = (done + s) & 1;")
                for number, value in enumerate(self.step.xs):
                    loaded = scalars.type_of(value.dtype).loaded
                    out.define(value, lambda _: loaded(f"now{number}[s][{out.register}]"))  # noqa: B023
                self._take_step()

    def _load_ahead(self, start: str, length: int) -> None:
        for number, place in self._each_x(start, length):
            self.out.line(f"next{number}[s][{self.out.register}] = {place};")

    def _each_x(self, start: str, length: int) -> Iterator[tuple[int, str]]:
        """Opens the loops over a thread's elements of `ahead` steps. None lies past the end."""
        out, step, ahead = self.out, self.step, self.mapping.ahead
        done = f"minimum({start} + s, {length - 1})"
        if self.mapping.prefetch and length % ahead == 0:  # addresses then differ by constants
            done = f"minimum({start}, {length - ahead}) + s"
        with out.block(f"UNROLL for (int s = 0; s < {ahead}; ++s)"):
            out.line(f"const int t = {self._time(done, length)};")
            for number, value in enumerate(step.xs):
                position = step.num_consts + step.num_carry + number
                for at in out.each(value):
                    yield number, f"xs{number}[{self._in_stack(position, value, at)}]"

    def _take_step(self) -> None:
        out, step = self.out, self.step
        for number, value in enumerate(step.carry_in):
            out.define(value, lambda _: out.slot(f"carry{number}"))  # noqa: B023
        nodes = [node for node in step.body.nodes if node.outputs[0] not in step.in_memory]
        while nodes:
            nodes = self._compute_until_totals(nodes)
        if step.test is not None:
            for at in out.each(step.test):
                out.line(f"if (!{out.read(step.test)(at)}) break;")
        for number, (before, after) in enumerate(zip(step.carry_in, step.carry_out, strict=True)):
            for at in out.each(before):
                out.line(f"{out.slot(f'carry{number}')} = {out.read(after)(at)};")
        for number, value in enumerate(step.ys):
            position = len(step.body.inputs) + step.num_carry + number
            for at in out.each(value):
                place = f"ys{number}[{self._in_stack(position, value, at)}]"
                self._store(place, value, out.read(value)(at))
        out.instructions += 3 * sum(map(out.slots, [*step.xs, *step.ys]))

    def _compute_until_totals(self, nodes: Sequence[Node]) -> list[Node]:
        """Compute what waits for no total, and then those totals together. Returns the others."""
        totals, later, missing = list[Node](), list[Node](), set[Value]()
        for node in nodes:
            if (waits := not missing.isdisjoint(node.inputs)) or self.out.is_total(node):
                (later if waits else totals).append(node)
                missing.update(node.outputs)
            elif self._team and node in self._team.products.nodes:
                self._team.multiply(node)
            else:
                self.out.compute(node)
        self.out.totals(totals)
        return later

    def _time(self, done: str, length: int) -> str:
        return f"{length - 1} - ({done})" if self.step.reverse else done

    def _in_stack(self, position: int, value: Value, at: At) -> str:
        length = self.step.length or 0
        index, shape = [Index.of("t", length), *at], [length, *value.shape]
        order = self.step.layouts.get(position, range(len(shape)))
        return _offset([index[axis] for axis in order], [shape[axis] for axis in order])

    def _load(self, name: str, value: Value, at: At) -> str:
        return scalars.type_of(value.dtype).loaded(f"{name}[{_offset(at, value.shape)}]")

    def _store(self, place: str, value: Value, text: str) -> None:
        """What all rows have in common is stored by the first."""
        present, team = self.rows.axes.get(value, {}).values(), self.mapping.team
        conditions = [f"row{n} == 0" for n in range(len(self.rows.shape)) if n not in present]
        if team and team.members.owners < team.members.blocks:
            conditions.append("team.is_owner()")
        statement = f"{place} = {scalars.type_of(value.dtype).to_store(text)};"
        self.out.when([*self.out.is_real(), *conditions], statement)


def _carries_in_place(step: Step, rows: Rows) -> list[int]:
    """The large carries that no two rows share. The last is written over the first."""
    stacks = (step.length or 0) * nbytes([*step.xs, *step.ys])
    total = nbytes([*step.consts, *step.carry_in]) + stacks
    own = [n for n, x in enumerate(step.carry_in) if len(rows.axes[x]) == len(rows.shape)]
    return [n for n in own if step.carry_in[n].nbytes > _NEGLIGIBLE_SHARE * total]


def _rounded_up(size: int) -> int:
    return size + -size % VECTOR


def _offset(at: At, shape: Sequence[int]) -> str:
    """In 64 bits if the array is large enough to need them."""
    if math.prod(shape) < 2**31:
        return str(sum((i * math.prod(shape[n + 1 :]) for n, i in enumerate(at)), Index()))
    return " + ".join(f"{math.prod(shape[n + 1 :])}ll * {i.operand}" for n, i in enumerate(at))
