"""Meet a budget in bytes: try plans, those that recompute least first, until XLA says one fits."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jaxopt_fuse._ir import Graph, emit, nbytes
from jaxopt_fuse._passes.budget import allot
from jaxopt_fuse._passes.budget.allot import Plans
from jaxopt_fuse._passes.budget.loops import Loop
from jaxopt_fuse._passes.budget.measure import compiled_bytes
from jaxopt_fuse._passes.budget.nest import LoopNest
from jaxopt_fuse._passes.budget.plan import Plan, unmet_budget
from jaxopt_fuse._passes.record import Context, Decision, UserError

Finish = Callable[[Graph, Context], Graph]


class _Candidate(NamedTuple):
    cuts: frozenset[tuple[Loop, Plan]]
    finish: Finish
    as_sqrt: bool = False  # the later passes take more liberties under "sqrt"

    @classmethod
    def of(cls, plans: Plans, finish: Finish, as_sqrt: bool = False) -> "_Candidate":
        return cls(frozenset(item for item in plans.items() if item[1]), finish, as_sqrt)


class _Program(NamedTuple):
    graph: Graph
    decisions: list[Decision]
    nbytes: int | None  # None if it cannot be compiled on its own


def meet(graph: Graph, context: Context, *, finish: Finish, thrifty: Finish) -> Graph:
    """Return the finished program that fits `context.memory_budget`, or raise.

    Args:
      graph: The function before its loops are cut.
      context: Its `memory_budget` is an int.
      finish: Runs the later passes.
      thrifty: Runs those of them that spend no memory.
    """
    nest = LoopNest(graph)
    if not nest.loops and not nest.unpaired:
        return finish(nest.cut({}, context), context)
    program = _Search(nest, context, finish, thrifty).run()
    context.decisions.extend(program.decisions)
    return program.graph


class _Search:
    def __init__(self, nest: LoopNest, context: Context, finish: Finish, thrifty: Finish) -> None:
        assert isinstance(context.memory_budget, int)
        self.nest, self.context, self.budget = nest, context, context.memory_budget
        self.finish, self.thrifty = finish, thrifty
        self.build = functools.cache(self._build)
        self.shared = allot.shared_plans(nest, self.budget)

    def run(self) -> _Program:
        tried: dict[int, _Program] = {}
        for candidate in self._candidates():
            program = self.build(candidate)
            if program.nbytes is None:
                return self._by_estimate()
            if program.nbytes <= self.budget:
                faster = self.build(candidate._replace(finish=self.finish))
                return faster if self._fits(faster) else program
            tried.setdefault(program.nbytes, program)
        least = min(tried)
        if self._rest_is_to_blame(least):
            warnings.warn(
                f"memory_budget={self.budget} holds for this function's scans, but with the rest "
                f"of its work it takes {least} bytes of temporary memory. Raise the budget to "
                "that to have it bound the whole function.",
                RuntimeWarning,
                stacklevel=2,
            )
            return tried[least]
        raise self._refusal(least)

    def _candidates(self) -> Iterator[_Candidate]:
        """Only two depend on the budget, so the least that is reported can be met."""
        nest = self.nest
        residuals = sum(nbytes(loop.residuals) for loop in nest.loops)
        is_roomy = self.shared is not None and not any(self.shared.values())
        if is_roomy or residuals <= self.budget:
            yield _Candidate.of({}, self.finish if is_roomy else self.thrifty)
        cut = [] if self.shared is None else [_Candidate.of(self.shared, self.finish)]
        cut += [_Candidate.of(allot.sqrt_plans(nest), self.finish, as_sqrt=True)]
        cut += [_Candidate.of(plans, self.thrifty) for plans in allot.deepening_plans(nest)]
        # The estimates are upper ones, so fewer levels than they propose may well fit.
        yield from sorted(cut, key=lambda x: max((len(plan) for _, plan in x.cuts), default=0))
        yield _Candidate.of({}, self.thrifty)

    def _build(self, candidate: _Candidate) -> _Program:
        budget = "sqrt" if candidate.as_sqrt else self.budget
        context = dataclasses.replace(self.context, memory_budget=budget, decisions=[])
        graph = candidate.finish(self.nest.cut(dict(candidate.cuts), context), context)
        return _Program(graph, context.decisions, self._measure(graph))

    def _measure(self, graph: Graph) -> int | None:
        avals = [value.aval for value in graph.inputs]
        return compiled_bytes(functools.partial(emit, graph), avals, self.context)

    def _fits(self, program: _Program) -> bool:
        return program.nbytes is not None and program.nbytes <= self.budget

    def _by_estimate(self) -> _Program:
        if self.shared is None:
            raise self._refusal(allot.estimated_least(self.nest))
        return self.build(_Candidate.of(self.shared, self.finish))

    def _rest_is_to_blame(self, least: int) -> bool:
        """Whether the loops fit, both by their upper estimate and by what they add to the rest."""
        if self.shared is None:
            return False
        context = dataclasses.replace(self.context, decisions=[])
        rest = self._measure(self.thrifty(self.nest.without_loops(), context))
        return rest is not None and least - rest <= self.budget

    def _refusal(self, least: int) -> UserError:
        loops, unpaired = self.nest.loops, self.nest.unpaired
        count = len(loops) + len(unpaired)
        subject = "this function's scan" if count == 1 else f"these {count} scans together"
        notes = [f" One keeps every step, as {loop.obstacle}." for loop in loops if loop.obstacle]
        if unpaired:
            notes.append(
                " One keeps every step, as a cond, a call or a shard_map lies between its two "
                "passes or around them: use jaxopt_fuse.scan there."
            )
        return UserError(unmet_budget(self.budget, least, subject) + "".join(notes[:1]))
