"""Fit a `scan` into a budget in bytes, by compiling its gradient on its own.

What the gradient holds depends on which inputs are differentiated and on which outputs reach the
loss, and a call of `scan` knows neither. So the plan is chosen in a derivative rule, which sees the
first, and a budget in doubt is refused only in the backward pass, which sees the second.
"""

import dataclasses
import functools
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxopt_fuse._ir import history, result_types
from jaxopt_fuse._passes.budget.estimate import count_bytes
from jaxopt_fuse._passes.budget.measure import compiled_bytes
from jaxopt_fuse._passes.budget.plan import (
    Costs,
    Plan,
    choose_plan,
    leanest_plans,
    least_bytes,
    unmet_budget,
)
from jaxopt_fuse._passes.record import Context
from jaxopt_fuse._sequence.scan_costs import sqrt_plan
from jaxopt_fuse._sequence.scan_watch import when_reached
from jaxopt_fuse._target import locate

Positions = tuple[int, ...]
# Stands in for the loss: for each output that it reads, a function from that to its gradient.
Loss = tuple[tuple[int, Callable[[jax.Array], jax.Array]], ...]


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
    arguments: tuple[Any, ...],
) -> Any:
    """Return `run(f, choice, init, xs, *by_row)` for a choice that meets `budget`, or raise."""
    planner = _Planner(budget, costs, min_depth)
    init, xs, *by_row = arguments
    x = result_types(lambda: jax.tree.map(lambda leaf: leaf[0], xs))
    traced, shapes = jax.make_jaxpr(f, return_shape=True)(init, x)
    # Rows that differ over a `shard_map` change the types that `f` is called with.
    has_one_type = not jax.tree.leaves(by_row) or not jax.sharding.get_abstract_mesh().manual_axes
    if not has_one_type or not all(_is_array(jax.typeof(const)) for const in traced.consts):
        return run(f, planner.by_estimate(), *arguments)

    # A derivative rule may not close over what is differentiated.
    is_outer = [isinstance(const, jax.core.Tracer) for const in traced.consts]
    outer = [position for position, flag in enumerate(is_outer) if flag]
    leaves, structure = jax.tree.flatten(([traced.consts[i] for i in outer], arguments))
    result = jax.tree.structure(shapes)

    def flat_run(choice: Choice, *leaves: Any) -> list[Any]:
        given, arguments = jax.tree.unflatten(structure, leaves)
        consts = _with(traced.consts, outer, given)

        def step(*inputs: Any) -> Any:
            flat = jax.core.eval_jaxpr(traced.jaxpr, consts, *jax.tree.leaves(inputs))
            return jax.tree.unflatten(result, flat)

        return jax.tree.leaves(run(step, choice, *arguments))

    loop = _MeasuredLoop(planner, flat_run, [jax.typeof(leaf) for leaf in leaves])
    within = jax.custom_jvp(loop.forward)
    within.defjvp(loop.jvp, symbolic_zeros=True)
    return jax.tree.unflatten(result, within(*leaves))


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

    def fastest_first(self) -> list[Choice]:
        """The estimates are upper ones, so fewer levels than they propose may well fit."""
        sqrt, *others = self.choices
        return sorted(filter(None, [sqrt, self.proposal, *others]), key=lambda x: len(x.plan))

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
        self.context = Context(locate())
        self.measure = functools.cache(self._measure)

    @functools.cached_property
    def outputs(self) -> list[Any]:
        run = functools.partial(self.run, self.planner.choices[0])
        return jax.make_jaxpr(run)(*self.avals).out_avals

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

        def run(*chosen: Any) -> list[Any]:
            return self.run(choice, *_with(primals, wanted, chosen))

        points, directions = ([items[i] for i in wanted] for items in (primals, tangents))
        if is_sure:
            return jax.jvp(run, points, directions)
        is_summed: dict[int, bool] = {}

        def note(position: int, cotangent: Any) -> None:
            is_summed[position] = _is_one_constant(cotangent)

        def check(_: Any) -> None:
            used = tuple(sorted(is_summed))
            least = self._least(choice, wanted, used, [i for i in used if is_summed[i]])
            if self.planner.budget < least:
                raise self.planner.refusal(least)

        # The backward pass comes to all the outputs before it comes to an input.
        outputs, derivatives = jax.jvp(run, points, [when_reached(x, check) for x in directions])
        for i in _inexact(self.outputs):
            derivatives[i] = when_reached(derivatives[i], functools.partial(note, i))
        return outputs, derivatives

    def _choose(self, wanted: Positions) -> tuple[Choice, bool]:
        """Return the first choice that fits whatever the loss is, or else the leanest."""
        planner, used = self.planner, _inexact(self.outputs)
        for choice in planner.fastest_first():
            if self._at_most(choice, wanted, used) <= planner.budget:
                return choice, True
        proposal = planner.proposal  # its estimate has room for the outputs already
        if proposal and self.measure(proposal, wanted, _loss(used)) <= planner.budget:
            return proposal, True
        return self._leanest(wanted, used), False

    def _leanest(self, wanted: Positions, used: Positions) -> Choice:
        return min(self.planner.choices, key=lambda choice: self._at_most(choice, wanted, used))

    def _at_most(self, choice: Choice, wanted: Positions, used: Positions) -> int:
        """Return the bytes of the gradient, with room for a loss that keeps its operands."""
        margin = count_bytes(self.outputs[i] for i in used)
        return self.measure(choice, wanted, _loss(used)) + margin

    def _least(
        self, choice: Choice, wanted: Positions, used: Positions, summed: Container[int] = ()
    ) -> int:
        """Return the least budget, which must not exceed what "sqrt" takes under any such loss."""
        losses = (_loss(used, summed, gradient) for gradient in (jnp.square, jnp.asarray))
        sqrt = min(self.measure(self.planner.choices[0], wanted, loss) for loss in losses)
        return min(sqrt, self._at_most(choice, wanted, used))

    def _measure(self, choice: Choice, wanted: Positions, loss: Loss) -> int:
        def gradient(*leaves: Any) -> Any:
            def results(*chosen: Any) -> list[Any]:
                outputs = self.run(choice, *_with(leaves, wanted, chosen))
                return [outputs[position] for position, _ in loss]

            outputs, pullback = jax.vjp(results, *(leaves[i] for i in wanted))
            return pullback([slope(y) for (_, slope), y in zip(loss, outputs, strict=True)])

        nbytes = compiled_bytes(gradient, self.avals, self.context)
        if nbytes is None:
            raise _Unmeasurable
        return nbytes


def _loss(
    used: Positions, summed: Container[int] = (), gradient: Callable[..., Any] = jnp.square
) -> Loss:
    return tuple((i, jnp.ones_like if i in summed else gradient) for i in used)


def _with(items: Sequence[Any], positions: Sequence[int], new: Sequence[Any]) -> list[Any]:
    changes = dict(zip(positions, new, strict=True))
    return [changes.get(position, item) for position, item in enumerate(items)]


def _inexact(avals: Sequence[Any]) -> Positions:
    return tuple(i for i, aval in enumerate(avals) if jnp.issubdtype(aval.dtype, jnp.inexact))


def _is_one_constant(array: Any) -> bool:
    """Whether `array` repeats a constant, as the gradient of a sum does. XLA never stores that."""
    graph = history([array])
    node = graph.outputs[0].node
    is_repeated = node is not None and node.op == "broadcast_in_dim" and node.inputs[0].size == 1
    return is_repeated and not graph.inputs


def _is_array(aval: Any) -> bool:
    return isinstance(aval, jax.core.ShapedArray)
