"""One `jax.jit` for each set of donated arguments.

`jax.jit` has to be told what to donate before it traces, and we know only after. So a trace that
finds itself under the wrong one breaks off and hands its plan to the right one. The user's
function is still traced only once.
"""

import dataclasses
import threading
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax

from jaxopt_fuse._ir import Constant
from jaxopt_fuse._packing.buffers import is_concrete
from jaxopt_fuse._step.capture import mimic
from jaxopt_fuse._step.plan import Plan
from jaxopt_fuse._step.signature import Arguments, Key
from jaxopt_fuse._step.step import Step

T = TypeVar("T")
Donated = frozenset[Key]


class Unchecked(Exception):
    """A call that did not come through `dispatch` has a new signature."""


class _Redirect(Exception):
    """The plan donates other arguments than the `jax.jit` that traced it."""


@dataclasses.dataclass
class _Attempt:
    """What `dispatch` and the traces that it sets off tell each other."""

    call: Arguments
    plan: Plan | None = None


class Variants:
    """Attributes:
    nested: The `jax.jit` for calls that must not donate automatically.
    has_static_results: Whether some result has had a leaf that is not an array.
    closed_over: The arrays that the function last closed over, which must never be donated.
    """

    def __init__(self, step: Step) -> None:
        self._step = step
        self._local = threading.local()
        self._jitted: dict[Donated, Any] = {}
        self._latest: Donated = frozenset()
        self._used: set[Donated] = set()
        self._routes: dict[Hashable, Donated] = {}
        self.has_static_results = False
        self.closed_over: list[Any] = []
        self.nested = self._compile(None)

    @property
    def needs_routing(self) -> bool:
        """Whether different signatures have donated different arguments."""
        return len(self._used) > 1

    def latest(self, call: Arguments) -> Donated:
        """What the `jax.jit` that was used last donates."""
        return self._latest | self._step.donated_by_hand(call)

    def clear(self) -> None:
        for jitted in self.nested, *self._jitted.values():
            jitted.clear_cache()
        self._routes.clear()

    def dispatch(self, call: Arguments, action: Callable[[Any, Donated], T]) -> T:
        """Apply `action` to the right `jax.jit` for `call` and to the arguments that it donates."""
        route = self._route(call) if self.needs_routing else None
        donated = self._routes.get(route, self._latest)
        attempt = _Attempt(call)
        outer, self._local.attempt = getattr(self._local, "attempt", None), attempt
        try:
            while True:
                if donated not in self._jitted:
                    self._jitted.setdefault(donated, self._compile(donated))
                try:
                    result = action(
                        self._jitted[donated], donated | self._step.donated_by_hand(call)
                    )
                    break
                except _Redirect:
                    assert attempt.plan is not None
                    donated = attempt.plan.donated
        finally:
            self._local.attempt = outer
        self._latest = donated
        self._used.add(donated)
        if route is not None:
            self._routes[route] = donated
        return result

    def _route(self, call: Arguments) -> Hashable:
        hidden = self._step.hide_static_arguments(call)
        leaves, treedef = jax.tree.flatten((hidden.args, hidden.kwargs))
        return treedef, *map(jax.typeof, leaves)

    def _compile(self, donated: Donated | None) -> Any:
        step = self._step

        @mimic(step.fun)
        def traced(*args: Any, **kwargs: Any) -> Any:
            call = Arguments(args, kwargs)
            if donated is None:
                plan = step.plan(call, step.options.context(), donate=False)
            else:
                plan = self._plan_for_attempt(call)
                if plan.donated != donated:
                    raise _Redirect
            self.has_static_results |= plan.has_static_results
            return plan.run(step.hide_static_arguments(call))

        options = dict(step.options.jax_options)
        if donated:
            options["donate_argnums"] = sorted(key for key in donated if isinstance(key, int))
            options["donate_argnames"] = sorted(key for key in donated if isinstance(key, str))
        return jax.jit(traced, **options)

    def _plan_for_attempt(self, call: Arguments) -> Plan:
        attempt = getattr(self._local, "attempt", None)
        if attempt is None:
            raise Unchecked
        if attempt.plan is None:
            step = self._step
            context = step.options.context(jax.tree.leaves(step.dynamic(attempt.call)))
            attempt.plan = step.plan(call, context, donate=step.options.donates_automatically)
            operands = (value for node in attempt.plan.graph.nodes for value in node.inputs)
            constants = {value: value.data for value in operands if isinstance(value, Constant)}
            self.closed_over = [data for data in constants.values() if is_concrete(data)]
        return attempt.plan
