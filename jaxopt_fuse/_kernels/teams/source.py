"""The part of a kernel's source that concerns its team."""

import collections
import math
from collections.abc import Sequence

from jaxopt_fuse._ir import Node, Value
from jaxopt_fuse._kernels.ops.elements import At
from jaxopt_fuse._kernels.ops.index import Index, flatten, unflatten
from jaxopt_fuse._kernels.rows import Rows
from jaxopt_fuse._kernels.step import Step
from jaxopt_fuse._kernels.teams.products import Axes
from jaxopt_fuse._kernels.teams.team import Team
from jaxopt_fuse._kernels.writer import Writer


def period(step: Step, rows: Rows) -> int:
    """The commonest size of a row's values, which is the width of a cell."""
    sizes = (rows.local_size(x) for node in step.body.nodes for x in node.outputs)
    counts = collections.Counter(size for size in sizes if size > 1)
    return max(counts, key=counts.__getitem__, default=1)


class TeamSource:
    def __init__(self, team: Team, out: Writer) -> None:
        self.team, self.products, self.out = team, team.products, out
        self._names = {weights: f"weights{n}" for n, weights in enumerate(team.tilings)}

    def types(self) -> list[str]:
        kinds = (f"using {x.title()} = {self.team.type_of(w)};" for w, x in self._names.items())
        return [f"using Team = {self.team.type_name};", *kinds]

    def buffers(self) -> list[str]:
        fields = [f"  {name.title()}::Buffers {name};" for name in self._names.values()]
        return fields + ["  u32 ticket;"] * self.team.members.is_scattered

    def locate_row(self) -> None:
        """A team takes rows that have the same weights. Groups beyond the last repeat it."""
        out, members, alike = self.out, self.team.members, self.products.rows_alike
        teams = -(-alike // members.rows)
        out.line("Team team(mail, shared.ticket);" if members.is_scattered else "Team team;")
        own = f"team.number % {teams} * {members.rows} + team.first_row() + group"
        out.line(f"const int row = minimum({own}, {alike - 1}), copy = team.number / {teams};")
        for name, are_apart in ("row", False), ("copy", True):
            axes = [
                n for n in range(len(out.rows.shape)) if (n in self.products.apart) == are_apart
            ]
            shape = [out.rows.shape[n] for n in axes]
            for n, index in zip(
                axes, unflatten(Index.of(name, math.prod(shape)), shape), strict=True
            ):
                out.line(f"const int row{n} = {index};")

    def load(self) -> None:
        out, mail = self.out, 0
        for weights, name in self._names.items():
            value, symbols = weights.value, map(Index.of, ("head", "k", "n"), weights.shape)
            at = _index(value, weights.axes, list(symbols))
            for axis, row in weights.rows:
                at[axis] = Index.of(f"row{row}", value.shape[axis])
            element = f"[&](int head, int k, int n) {{ return {out.read(value)(at)}; }}"
            out.line(f"{name.title()} {name}(team, shared.{name}, {mail}, {element});")
            mail += self.team.tilings[weights].mail_words
        out.line("team.meet();")

    def multiply(self, node: Node) -> None:
        out, (result,) = self.out, node.outputs
        weights, operand, operand_axes, result_axes = self.products.nodes[node]
        name = self._names[weights]
        for at in out.each(operand):
            head, k, _ = _positions(operand, operand_axes, at)
            out.when(out.is_real(), f"{name}.put(group, {head}, {k}, {out.read(operand)(at)});")
        out.instructions += 2 * out.slots(operand)
        out.synchronize(f"{name}.multiply();")

        def element(at: At) -> str:
            head, _, n = _positions(result, result_axes, at)
            return f"{name}.get(group, {head}, {n})"

        out.define(result, element, cost=3)


def _positions(value: Value, axes: Axes, at: At) -> list[Index]:
    return [flatten([at[i] for i in some], [value.shape[i] for i in some]) for some in axes]


def _index(value: Value, axes: Axes, positions: Sequence[Index]) -> list[Index]:
    at = [Index()] * value.ndim
    for some, position in zip(axes, positions, strict=True):
        for axis, index in zip(
            some, unflatten(position, [value.shape[i] for i in some]), strict=True
        ):
            at[axis] = index
    return at
