"""One `jax.jit` for each calling convention and each shape of the sharding options.

`jax.jit` has to be told what to donate before it traces, and we know only after. So a trace that
finds itself under the wrong one breaks off and hands its plan to the right one. The user's
function is still traced only once.
"""

import dataclasses
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import jax
from jax.tree_util import PyTreeDef

from jaxopt_fuse._host.arguments import is_concrete
from jaxopt_fuse._ir import Constant, closed_over, collecting_constants, release
from jaxopt_fuse._step.branches import advising_statics
from jaxopt_fuse._step.call.flat import Convention, for_each_leaf, make_convention
from jaxopt_fuse._step.call.shardings import Shardings, fit, without_rules
from jaxopt_fuse._step.call.signature import Arguments, Key
from jaxopt_fuse._step.capture import mimic
from jaxopt_fuse._step.donation.room import has_room, is_out_of_memory
from jaxopt_fuse._step.plan import Plan
from jaxopt_fuse._step.step import Step

T = TypeVar("T")

_MAX_ROUTES = 2048  # forgetting one costs at most a trace


class Unchecked(Exception):
    """A call that did not come through `dispatch` has a new signature."""


class _Variant(NamedTuple):
    """The options of `jax.jit` that depend on the call. Without a convention it takes the trees."""

    convention: Convention | None = None
    in_shardings: Shardings | None = None
    out_shardings: Shardings | None = None
    donated: tuple[Key, ...] = ()  # what `donate` comes to for the call


class _Redirect(Exception):
    """The plan needs other options than those of the `jax.jit` that traced it."""

    def __init__(self, variant: _Variant) -> None:
        self.variant = variant


@dataclasses.dataclass
class _Attempt:
    """What `dispatch` and the traces that it sets off tell each other."""

    call: Arguments
    plan: Plan | None = None
    variant: _Variant | None = None
    constants: list[Constant] = dataclasses.field(default_factory=list)


class Cache:
    """The `jax.jit`s of one step.

    Attributes:
      has_hidden_results: Whether some result has held a static leaf or a frozen object.
      closed_over: The arrays that the function last closed over, which must never be donated.
    """

    def __init__(self, step: Step, *, donate: bool) -> None:
        self._step = step
        self._is_outermost = donate
        self._donate = donate and step.options.donates_automatically
        self._local = threading.local()
        self._latest = _Variant()
        self._jitted = {self._latest: self._compile(self._latest)}  # which checks the options
        self._used: set[_Variant] = set()
        self._routes: dict[Hashable, _Variant] = {}
        self._could_donate = self._is_short_of_memory = False
        self.has_hidden_results = False
        self.closed_over: list[Any] = []

    def count(self) -> int:
        return sum(self._jitted[variant]._cache_size() for variant in list(self._used))

    def clear(self) -> None:
        for jitted in list(self._jitted.values()):
            jitted.clear_cache()
        self._routes.clear()
        self._used.clear()
        self.closed_over = []

    def would_fit_in_place(self, error: Exception) -> bool:
        """Whether a call ran out of memory and, now that we know, would donate if made again."""
        if not (self._could_donate and is_out_of_memory(error)) or self._is_short_of_memory:
            return False
        self._is_short_of_memory = True
        return True

    def dispatch(self, call: Arguments, action: Callable[[Any, Convention | None], T]) -> T:
        """Apply `action` to the right `jax.jit` for `call`, and to its convention."""
        route = self._route(call) if len(self._used) > 1 else None
        variant = self._routes.get(route) or self._first_guess(call)
        attempt = _Attempt(call)
        outer, self._local.attempt = getattr(self._local, "attempt", None), attempt
        try:
            while True:
                if variant not in self._jitted:
                    self._jitted.setdefault(variant, self._compile(variant))
                try:
                    result = action(self._jitted[variant], variant.convention)
                    break
                except _Redirect as redirect:
                    variant = redirect.variant
        finally:
            self._local.attempt = outer
            if attempt.plan is not None:
                release(attempt.constants, attempt.plan.graph)
        self._latest = variant
        self._used.add(variant)
        if route is not None or attempt.plan is not None:
            if len(self._routes) >= _MAX_ROUTES:
                self._routes.clear()
            self._routes[route or self._route(call)] = variant
        return result

    def _route(self, call: Arguments) -> Hashable:
        leaves, treedef = self._step.hide_static_arguments(call).flatten()
        return treedef, *map(jax.typeof, leaves)

    def _first_guess(self, call: Arguments) -> _Variant:
        guess = self._latest
        if (convention := guess.convention) is not None:
            hidden = self._step.hide_static_arguments(call)
            if convention.arguments != hidden.flatten()[1]:
                guess = guess._replace(convention=None)
        if self._step.options.donate is not None:
            by_hand = self._step.donated_by_hand(call)
            guess = guess._replace(donated=tuple(k for k, _ in call.items() if k in by_hand))
        given = self._step.options.jax_options.get("in_shardings")
        if given is None:
            return guess
        prefix = tuple(given) if isinstance(given, list) else given
        return guess._replace(in_shardings=fit(prefix, self._positional(call), "in_shardings"))

    def _positional(self, call: Arguments) -> PyTreeDef:
        """The structure that `in_shardings` describes."""
        return jax.tree.structure(self._step.without_static_arguments(call).args)

    def _compile(self, variant: _Variant) -> Any:
        step, cache = self._step, weakref.proxy(self)  # a cycle would outlast the function

        @mimic(step.fun)
        def traced(*args: Any, **kwargs: Any) -> Any:
            call = Arguments(args, kwargs)
            plan, needed = cache._plan_attempt(call, variant)
            if needed != variant:
                raise _Redirect(needed)
            cache.has_hidden_results |= plan.has_hidden_results
            run = plan.stage if cache._is_outermost else plan.run
            return run(step.hide_static_arguments(call))

        options = dict(step.options.jax_options)
        if variant.convention is not None:
            return variant.convention.jit(traced, step.name, options)
        for name in options.keys() & {"in_shardings", "out_shardings"}:
            fitted = getattr(variant, name)
            options[name] = without_rules(options[name]) if fitted is None else fitted.tree
        if variant.donated:
            options |= step.signature.donating(variant.donated)
        return jax.jit(traced, **options)

    def _plan_attempt(self, call: Arguments, tried: _Variant) -> tuple[Plan, _Variant]:
        attempt = getattr(self._local, "attempt", None)
        if attempt is None:
            raise Unchecked
        if attempt.plan is None:
            step = self._step
            context = step.context(attempt.call)
            with (
                collecting_constants(attempt.constants),
                advising_statics(attempt.call, step.signature),
            ):
                plan = attempt.plan = step.plan(call, context, donate=self._donate)
            self.closed_over = list(filter(is_concrete, closed_over(plan.graph)))
            given = step.options.jax_options.get("out_shardings")
            outs = None if given is None else fit(given, plan.result, "out_shardings")
            convention = self._convention(attempt, plan, tried.in_shardings, outs)
            attempt.variant = tried._replace(convention=convention, out_shardings=outs)
        return attempt.plan, attempt.variant

    def _convention(
        self, attempt: _Attempt, plan: Plan, ins: Shardings | None, outs: Shardings | None
    ) -> Convention | None:
        if plan.reuse is None:
            return None
        call = self._step.hide_static_arguments(attempt.call)
        state = plan.reuse.state
        if not state.is_train_step:
            self._could_donate |= bool(state.updated)
            leaves, _ = call.flatten()
            replaced = [leaves[index] for index in plan.reuse.successors]
            if not state.updated or (not self._is_short_of_memory and has_room(replaced)):
                return None
        try:
            each_in = for_each_leaf(ins, self._positional(attempt.call))
            each_out = for_each_leaf(outs, plan.result)
        except ValueError:
            return None  # for `jax.jit` to explain
        return make_convention(plan, call, each_in, each_out)
