"""Fit a `scan` into a budget in bytes, by compiling its gradient on its own.

What the gradient holds depends on which inputs are differentiated and on which outputs reach the
loss, and a call of `scan` knows neither. So the plan is chosen in a derivative rule, which sees the
first, and a budget in doubt is refused only in the backward pass, which sees the second.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxopt_fuse._passes.budget.estimate import count_bytes
from jaxopt_fuse._passes.budget.measure import can_measure, compiled_bytes
from jaxopt_fuse._passes.budget.plan import (
    Costs,
    Plan,
    choose_plan,
    leanest_plans,
    least_bytes,
    unmet_budget,
)
from jaxopt_fuse._passes.record import Context, platform_of
from jaxopt_fuse._sequence.scan_costs import sqrt_plan
from jaxopt_fuse._sequence.scan_watch import watch_cotangents

Positions = tuple[int, ...]


class Choice(NamedTuple):
    """One way to run the loop. `as_sqrt` asks for the very program that "sqrt" makes."""

    plan: Plan
    as_sqrt: bool = False


def scan_within(
    budget: int,
    costs: Costs,
    min_depth: int,
    run: Callable[..., Any],
    f: Callable[..., Any],
    arguments: tuple[Any, Any, Any],
) -> Any:
    """Return `run(f, choice, init, xs, lengths)` for a choice that meets `budget`, or raise."""
    planner = _Planner(budget, costs, min_depth)
    init, xs, _ = arguments
    x = jax.eval_shape(lambda: jax.tree.map(lambda leaf: leaf[0], xs))
    traced, shapes = jax.make_jaxpr(f, return_shape=True)(init, x)
    if not can_measure() or not all(_is_array(jax.typeof(const)) for const in traced.consts):
        return run(f, planner.by_estimate(), *arguments)

    # A derivative rule may not close over what is differentiated.
    is_outer = [isinstance(const, jax.core.Tracer) for const in traced.consts]
    outer = [position for position, flag in enumerate(is_outer) if flag]
    leaves, structure = jax.tree.flatten(([traced.consts[i] for i in outer], arguments))
    result = jax.tree.structure(shapes)

    def flat_run(choice: Choice, *leaves: Any) -> list[Any]:
        given, arguments = structure.unflatten(leaves)
        consts = _with(traced.consts, outer, given)

        def step(*inputs: Any) -> Any:
            flat = jax.core.eval_jaxpr(traced.jaxpr, consts, *jax.tree.leaves(inputs))
            return result.unflatten(flat)

        return jax.tree.leaves(run(step, choice, *arguments))

    loop = _MeasuredLoop(planner, flat_run, [jax.typeof(leaf) for leaf in leaves])
    within = jax.custom_jvp(loop.forward)
    within.defjvp(loop.jvp, symbolic_zeros=True)
    return result.unflatten(within(*leaves))


@dataclasses.dataclass(frozen=True)
class _Planner:
    """What the estimates have to say."""

    budget: int
    costs: Costs
    min_depth: int

    @functools.cached_property
    def proposal(self) -> Choice | None:
        plan = choose_plan(self.costs, self.budget, min_depth=self.min_depth)
        return None if plan is None else Choice(plan)

    @functools.cached_property
    def choices(self) -> list[Choice]:
        """The same for any budget, "sqrt" first and then ever more levels of blocks."""
        deeper = dict.fromkeys(leanest_plans(self.costs, min_depth=self.min_depth))
        return [Choice(sqrt_plan(self.costs, self.min_depth), True), *map(Choice, deeper)]

    def by_estimate(self) -> Choice:
        if self.proposal is None:
            raise self.refusal(least_bytes(self.costs, min_depth=self.min_depth))
        return self.proposal

    def refusal(self, least: int) -> ValueError:
        return ValueError(unmet_budget(self.budget, least, f"a scan of {self.costs.length} steps"))


class _Unmeasurable(Exception):
    """The loop cannot be compiled on its own, or has no reverse-mode derivative."""


class _MeasuredLoop:
    """A loop over flat arrays. `wanted` are inputs that get gradients, and `used` are outputs."""

    def __init__(self, planner: _Planner, run: Callable[..., list[Any]], avals: list[Any]) -> None:
        self.planner, self.run, self.avals = planner, run, avals
        self.context = Context(platform_of(()))
        self.measure = functools.cache(self._measure)

    @functools.cached_property
    def outputs(self) -> list[Any]:
        return jax.make_jaxpr(functools.partial(self.run, self.planner.choices[0]))(
            *self.avals
        ).out_avals

    def forward(self, *leaves: Any) -> list[Any]:
        """Without a derivative, all that has to fit is the loop itself."""
        planner = self.planner
        choice = planner.proposal or planner.choices[0]
        if planner.proposal is None:
            nbytes = compiled_bytes(functools.partial(self.run, choice), self.avals, self.context)
            if nbytes is None or nbytes > planner.budget:
                try:
                    wanted, used = _inexact(self.avals), _inexact(self.outputs)
                    least = self._least(self._leanest(wanted, used), wanted, used)
                except _Unmeasurable:
                    least = least_bytes(planner.costs, min_depth=planner.min_depth)
                if planner.budget < least:
                    raise planner.refusal(least)
        return self.run(choice, *leaves)

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        wanted = tuple(i for i in _inexact(self.avals) if not isinstance(tangents[i], SymbolicZero))
        try:
            choice, is_sure = self._choose(wanted)
        except _Unmeasurable:
            choice, is_sure = self.planner.by_estimate(), True
        outputs, derivatives = jax.jvp(
            lambda *chosen: self.run(choice, *_with(primals, wanted, chosen)),
            [primals[i] for i in wanted],
            [tangents[i] for i in wanted],
        )
        if is_sure:
            return outputs, derivatives
        floats = _inexact(self.outputs)

        def check(reached: Positions) -> None:
            least = self._least(choice, wanted, tuple(floats[i] for i in reached))
            if self.planner.budget < least:
                raise self.planner.refusal(least)

        watched = watch_cotangents([derivatives[i] for i in floats], check)
        return outputs, _with(derivatives, floats, watched)

    def _choose(self, wanted: Positions) -> tuple[Choice, bool]:
        """Return the first choice that fits whatever the loss is, or else the leanest."""
        planner, used = self.planner, _inexact(self.outputs)
        for choice in filter(None, [planner.proposal, *planner.choices]):
            if self.measure(choice, wanted, used) + self._margin(used) <= planner.budget:
                return choice, True
        return self._leanest(wanted, used), False

    def _leanest(self, wanted: Positions, used: Positions) -> Choice:
        return min(self.planner.choices, key=lambda choice: self.measure(choice, wanted, used))

    def _margin(self, used: Positions) -> int:
        """Room for a loss that keeps the outputs beside their gradient, and for a first carry."""
        return 2 * count_bytes(self.outputs[i] for i in used)

    def _least(self, choice: Choice, wanted: Positions, used: Positions) -> int:
        """Return the least budget: with the margin, as far as that stays well under "sqrt"."""
        lean = self.measure(choice, wanted, used)
        sqrt = self.measure(self.planner.choices[0], wanted, used)
        return lean + min(self._margin(used), max(0, sqrt - lean) // 2)

    def _measure(self, choice: Choice, wanted: Positions, used: Positions) -> int:
        def gradient(*leaves: Any) -> Any:
            def results(*chosen: Any) -> list[Any]:
                outputs = self.run(choice, *_with(leaves, wanted, chosen))
                return [outputs[i] for i in used]

            outputs, pullback = jax.vjp(results, *(leaves[i] for i in wanted))
            return pullback(outputs)

        nbytes = compiled_bytes(gradient, self.avals, self.context)
        if nbytes is None:
            raise _Unmeasurable
        return nbytes


def _with(items: Sequence[Any], positions: Sequence[int], new: Sequence[Any]) -> list[Any]:
    changes = dict(zip(positions, new, strict=True))
    return [changes.get(position, item) for position, item in enumerate(items)]


def _inexact(avals: Sequence[Any]) -> Positions:
    return tuple(i for i, aval in enumerate(avals) if jnp.issubdtype(aval.dtype, jnp.inexact))


def _is_array(aval: Any) -> bool:
    return isinstance(aval, jax.core.ShapedArray)
