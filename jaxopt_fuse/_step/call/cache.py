"""One `jax.jit` for each set of donated arguments and each shape of the sharding options.

`jax.jit` has to be told what to donate before it traces, and we know only after. So a trace that
finds itself under the wrong one breaks off and hands its plan to the right one. The user's
function is still traced only once.
"""

import dataclasses
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import jax

from jaxopt_fuse._ir import Constant
from jaxopt_fuse._packing.buffers import is_concrete
from jaxopt_fuse._step.call.shardings import Shardings, fit, without_rules
from jaxopt_fuse._step.call.signature import Arguments, Key
from jaxopt_fuse._step.capture import mimic
from jaxopt_fuse._step.plan import Plan
from jaxopt_fuse._step.step import Step

T = TypeVar("T")
Donated = frozenset[Key]

_MAX_ROUTES = 2048  # forgetting one costs at most a trace


class Unchecked(Exception):
    """A call that did not come through `dispatch` has a new signature."""


class _Variant(NamedTuple):
    """The options of `jax.jit` that depend on the call."""

    donated: Donated = frozenset()
    in_shardings: Shardings | None = None
    out_shardings: Shardings | None = None


class _Redirect(Exception):
    """The plan needs other options than those of the `jax.jit` that traced it."""

    def __init__(self, variant: _Variant) -> None:
        self.variant = variant


@dataclasses.dataclass
class _Attempt:
    """What `dispatch` and the traces that it sets off tell each other."""

    call: Arguments
    plan: Plan | None = None


class Variants:
    """The `jax.jit`s of one step.

    Attributes:
      has_static_results: Whether some result has had a leaf that is not an array.
      closed_over: The arrays that the function last closed over, which must never be donated.
    """

    def __init__(self, step: Step, *, donate: bool) -> None:
        self._step = step
        self._donate = donate and step.options.donates_automatically
        self._local = threading.local()
        self._latest = _Variant()
        self._jitted = {self._latest: self._compile(self._latest)}  # which checks the options
        self._used: set[_Variant] = set()
        self._routes: dict[Hashable, _Variant] = {}
        self.has_static_results = False
        self.closed_over: list[Any] = []

    @property
    def needs_routing(self) -> bool:
        """Whether different signatures have needed different variants."""
        return len(self._used) > 1

    def latest(self, call: Arguments) -> Donated:
        """What the `jax.jit` that was used last donates."""
        return self._latest.donated | self._step.donated_by_hand(call)

    def clear(self) -> None:
        for jitted in list(self._jitted.values()):
            jitted.clear_cache()
        self._routes.clear()
        self._used.clear()
        self.closed_over = []

    def dispatch(self, call: Arguments, action: Callable[[Any, Donated], T]) -> T:
        """Apply `action` to the right `jax.jit` for `call` and to the arguments that it donates."""
        route = self._route(call) if self.needs_routing else None
        variant = self._routes.get(route) or self._first_guess(call)
        attempt = _Attempt(call)
        outer, self._local.attempt = getattr(self._local, "attempt", None), attempt
        try:
            while True:
                if variant not in self._jitted:
                    self._jitted.setdefault(variant, self._compile(variant))
                donated = variant.donated | self._step.donated_by_hand(call)
                try:
                    result = action(self._jitted[variant], donated)
                    break
                except _Redirect as redirect:
                    variant = redirect.variant
        finally:
            self._local.attempt = outer
        self._latest = variant
        self._used.add(variant)
        if route is not None or attempt.plan is not None:
            self._remember(route or self._route(call), variant)
        return result

    def _remember(self, route: Hashable, variant: _Variant) -> None:
        if len(self._routes) >= _MAX_ROUTES:
            self._routes.clear()
        self._routes[route] = variant

    def _route(self, call: Arguments) -> Hashable:
        hidden = self._step.hide_static_arguments(call)
        leaves, treedef = jax.tree.flatten((hidden.args, hidden.kwargs))
        return treedef, *map(jax.typeof, leaves)

    def _first_guess(self, call: Arguments) -> _Variant:
        given = self._step.options.jax_options.get("in_shardings")
        if given is None:
            return self._latest
        static_keys = self._step.static_keys(call)
        dynamic = tuple(tree for key, tree in enumerate(call.args) if key not in static_keys)
        prefix = tuple(given) if isinstance(given, list) else given
        fitted = fit(prefix, jax.tree.structure(dynamic), "in_shardings")
        return self._latest._replace(in_shardings=fitted)

    def _compile(self, variant: _Variant) -> Any:
        step = self._step

        @mimic(step.fun)
        def traced(*args: Any, **kwargs: Any) -> Any:
            call = Arguments(args, kwargs)
            plan = self._plan_for_attempt(call)
            given = step.options.jax_options.get("out_shardings")
            fitted = None if given is None else fit(given, plan.result, "out_shardings")
            if (needed := _Variant(plan.donated, variant.in_shardings, fitted)) != variant:
                raise _Redirect(needed)
            self.has_static_results |= plan.has_static_results
            return plan.run(step.hide_static_arguments(call))

        options = dict(step.options.jax_options)
        if variant.donated:
            options["donate_argnums"] = sorted(k for k in variant.donated if isinstance(k, int))
            options["donate_argnames"] = sorted(k for k in variant.donated if isinstance(k, str))
        for name in options.keys() & {"in_shardings", "out_shardings"}:
            fitted = getattr(variant, name)
            options[name] = without_rules(options[name]) if fitted is None else fitted.tree
        return jax.jit(traced, **options)

    def _plan_for_attempt(self, call: Arguments) -> Plan:
        attempt = getattr(self._local, "attempt", None)
        if attempt is None:
            raise Unchecked
        if attempt.plan is None:
            step = self._step
            context = step.options.context(jax.tree.leaves(step.dynamic(attempt.call)))
            attempt.plan = step.plan(call, context, donate=self._donate)
            operands = (value for node in attempt.plan.graph.nodes for value in node.inputs)
            constants = {value: value.data for value in operands if isinstance(value, Constant)}
            self.closed_over = [data for data in constants.values() if is_concrete(data)]
        return attempt.plan
