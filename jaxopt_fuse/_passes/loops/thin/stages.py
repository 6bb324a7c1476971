"""Divides a loop's body into small loops that hold only recurrences, and the work between them.

Each value gets a phase. In even phases work runs for all steps at once; odd phases are loops. A
matmul that is on no cycle waits for the next even phase, and a recurrence for the next odd one, so
a body of two layers becomes matmul, loop, matmul, loop.
"""

import dataclasses
from collections.abc import Sequence

from jaxopt_fuse import _ir as ir
from jaxopt_fuse._ir import frontier
from jaxopt_fuse._ir.mobility import Kind, kind
from jaxopt_fuse._ir.primitives import REDUCTIONS, VIEWS
from jaxopt_fuse._passes.loops.analyse.cut import cheapest_cut, storage_price
from jaxopt_fuse._passes.loops.analyse.sums import Sums, find_sums
from jaxopt_fuse._scan.counters import stride_of
from jaxopt_fuse._scan.loop import Loop

_SMALL = 32  # times smaller than a step's widest activation


@dataclasses.dataclass(frozen=True)
class Stage:
    """One of the small loops: the indices of its carries, what it reads, and what it stacks."""

    carries: Sequence[int]
    xs: Sequence[ir.Value]
    ys: Sequence[ir.Value]


@dataclasses.dataclass(frozen=True)
class Plan:
    """How to run `loop`.

    Attributes:
      counters: For the index of each carry that only counts, its stride.
      hoisted: The invariant values to compute once, before everything else.
    """

    loop: Loop
    stages: Sequence[Stage]
    sums: Sums
    counters: dict[int, int]
    hoisted: Sequence[ir.Value]

    @property
    def fixed(self) -> list[ir.Value]:
        """The values that are known before the first step, and stay the same."""
        return list(dict.fromkeys([*self.loop.step_consts, *self.hoisted, *self.sums.factors]))

    @property
    def wanted(self) -> list[ir.Value]:
        """The values to stack after the last stage."""
        return [*self.loop.step_ys, *self.sums.contracted, *self.sums.summed]

    @property
    def given(self) -> list[ir.Value]:
        """The values whose stacks are known before the first stage."""
        return [*self.loop.step_xs, *(self.loop.carry_in[index] for index in self.counters)]


def make_plan(loop: Loop, *, rows_apart: bool = False) -> Plan:
    """With `rows_apart`, a reduction that is on no cycle leaves too, as it may be over rows."""
    plan = Plan(loop, (), find_sums(loop), _find_counters(loop), _invariants(loop))
    settled = {*plan.sums.terms, *plan.counters}
    carries = [index for index in range(len(loop.init)) if index not in settled]
    planner = _Planner(loop, carries, _phases(loop, carries, rows_apart))
    planner.demand([*loop.step_ys, *plan.sums.contracted])
    planner.demand(plan.sums.summed, in_memory=False)
    last = max(planner.phases.values(), default=0)
    stages = [planner.stage(phase) for phase in reversed(range(1, last + 1, 2))]
    stages = [stage for stage in reversed(stages) if stage.carries or stage.ys]
    return dataclasses.replace(plan, stages=stages)


def _invariants(loop: Loop) -> list[ir.Value]:
    """What steps read that is the same in all, but for broadcasts, which are free where read."""
    steps = [node for node in loop.body.nodes if node.outputs[0] in loop.varying]
    read = [value for node in steps for value in node.inputs if value not in loop.varying]
    sources = frontier(read, lambda value: value.op not in ("broadcast_in_dim", "iota"))
    return [value for value in sources if value.node is not None]


def _find_counters(loop: Loop) -> dict[int, int]:
    strides = map(stride_of, loop.carry_in, loop.carry_out)
    return {index: stride for index, stride in enumerate(strides) if stride is not None}


def _phases(loop: Loop, carries: Sequence[int], rows_apart: bool) -> dict[ir.Value, int]:
    """The earliest phase of each varying value."""
    phases = dict.fromkeys(loop.varying, 0)
    nodes = [
        (node, Kind.HEAVY if rows_apart and node.op in REDUCTIONS else kind(node))
        for node in loop.body.nodes
        if node.outputs[0] in phases
    ]
    starts = dict.fromkeys(carries, 1)
    while True:
        phases.update({loop.carry_in[index]: phase for index, phase in starts.items()})
        for node, node_kind in nodes:
            phase = max(phases.get(value, 0) for value in node.inputs)
            if node_kind is Kind.PINNED:
                phase |= 1
            elif node_kind is Kind.HEAVY and not loop.is_recurrent(node):
                phase += phase % 2
            phases.update(dict.fromkeys(node.outputs, phase))
        ends = {index: phases.get(loop.carry_out[index], 0) | 1 for index in carries}
        if ends == starts:
            return phases
        starts = ends


class _Planner:
    """Works from the last phase to the first, collecting what each one must hand on."""

    def __init__(self, loop: Loop, carries: Sequence[int], phases: dict[ir.Value, int]) -> None:
        self.loop = loop
        self.carries = carries
        self.phases = phases
        self.demands: dict[int, list[ir.Value]] = {}
        self.in_memory: set[ir.Value] = set()  # needed as whole arrays, so not worth recomputing

    def demand(self, values: Sequence[ir.Value], *, in_memory: bool = True) -> None:
        """Ask the loops for whatever it takes to stack `values`."""

        def is_from_a_loop(value: ir.Value) -> bool:
            if value not in self.phases or self.phases[value] % 2:
                return True
            if value.node is not None and kind(value.node) is Kind.HEAVY:
                self.in_memory.update(map(_viewed, value.node.inputs))
            return False

        if in_memory:
            self.in_memory.update(map(_viewed, values))
        for value in frontier(values, is_from_a_loop):
            self.demands.setdefault(self.phases.get(value, 0), []).append(value)

    def stage(self, phase: int) -> Stage:
        loop = self.loop
        carries = [index for index in self.carries if self.phases[loop.carry_in[index]] == phase]
        state = [loop.carry_out[index] for index in carries]
        ys = self._choose_ys(phase, ir.ancestors(state))
        xs = self._choose_xs(phase, [*state, *ys])
        self.demand(xs)
        return Stage(carries, xs, ys)

    def _choose_ys(self, phase: int, recurrence: set[ir.Node]) -> list[ir.Value]:
        wanted = self.demands.get(phase, [])

        def price(value: ir.Value) -> int:
            is_free = value in self.in_memory or self.phases.get(value) != phase
            return 0 if is_free else storage_price(value)

        def can_recompute(value: ir.Value) -> bool:
            if value.node is None or value.node in recurrence:
                return self.loop.is_cheap(value)
            return kind(value.node) <= Kind.COSTLY and value not in self.loop.unrepeatable

        cut = cheapest_cut(wanted, can_recompute, price)
        self.demand([value for value in cut if self.phases.get(value) != phase], in_memory=False)
        return [value for value in cut if self.phases.get(value) == phase]

    def _choose_xs(self, phase: int, outputs: Sequence[ir.Value]) -> list[ir.Value]:
        wanted = frontier(outputs, lambda value: self.phases.get(value) != phase)
        earlier = [value for value in wanted if self.phases.get(value, phase) < phase]

        def is_small(value: ir.Value) -> bool:
            """Such as a statistic of each row, which would get a kernel to itself in the loop."""
            return value.size * _SMALL <= self.loop.width

        def price(value: ir.Value) -> int:
            return storage_price(value) if value.node is not None and value in self.phases else 0

        def can_recompute(value: ir.Value) -> bool:
            return self.loop.is_cheap(value) and self.phases[value] % 2 == 0 and not is_small(value)

        return [v for v in cheapest_cut(earlier, can_recompute, price) if v in self.phases]


def _viewed(value: ir.Value) -> ir.Value:
    """The value of which `value` is another arrangement."""
    while value.node is not None and value.op in VIEWS:
        value = value.node.inputs[0]
    return value
