"""The callable that `jit` returns.

A warm call goes straight to `jax.jit`, whose own cache recognises the signature: looking at a
thousand leaves in Python would cost more than a small step. Anything that needs such a look sends
the call down the checked path, and keeps later calls there if the need will last.
"""

import functools
import importlib
import types
from collections.abc import Callable
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

import jax

from jaxopt_fuse._ir import Graph, emit, is_tracing
from jaxopt_fuse._packing.buffers import require_alive
from jaxopt_fuse._step.call.cache import Donated, Unchecked, Variants
from jaxopt_fuse._step.call.signature import Arguments
from jaxopt_fuse._step.call.stages import Stage
from jaxopt_fuse._step.call.static import show_statics
from jaxopt_fuse._step.capture import mimic
from jaxopt_fuse._step.debug.eager import run_eagerly
from jaxopt_fuse._step.debug.interpreter import run_debug
from jaxopt_fuse._step.donation.aliasing import is_spread, separate
from jaxopt_fuse._step.mutation import LostChange
from jaxopt_fuse._step.objects.calls import (
    call_with_objects,
    copy_objects,
    freeze,
    holds_objects,
    purify,
)
from jaxopt_fuse._step.options import Options
from jaxopt_fuse._step.step import Step

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")

# XLA logs an error before we can repair a call with duplicate buffers. A step that has been given
# some, and has no more leaves than this, is cheap enough to check on every call.
_FEW_LEAVES = 64

_config: Any = jax.config


class Jitted(Generic[P, R]):
    """A function compiled by `jit`."""

    __wrapped__: Callable[P, R]

    def __init__(self, fun: Callable[P, R], options: Options) -> None:
        mimic(fun)(self)
        self._step = Step(fun, options)
        self._variants = Variants(self._step, donate=True)
        self._nested = Variants(self._step, donate=False)
        self._warm: Callable[..., Any] | None = None
        self._always_check = options.sets_shardings
        self._changes_states = False

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        warm = self._warm
        if warm is not None and _may_donate():
            try:
                return warm(*args, **kwargs)
            except Unchecked:
                pass
            except (TypeError, ValueError, RuntimeError) as error:
                if not self._checks_would_help(error, Arguments(args, kwargs)):
                    raise
        return self._checked_call(Arguments(args, kwargs))

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Jitted[Concatenate[Any, Q], R]", instance: object, owner: type | None = None
    ) -> Callable[Q, R]: ...
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        """By name if it decorates a module's function, which pickle could not reach otherwise."""
        name = getattr(self, "__qualname__", "")
        found: Any = importlib.import_module(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (Jitted, (self._step.fun, self._step.options))

    def __repr__(self) -> str:
        return f"<jaxopt_fuse.jit of {self._step.fun!r}>"

    def trace(self, /, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """Like `jax.jit(...).trace`: the rewritten program, donating what a call would."""
        given = Arguments(args, kwargs)
        if self._takes_objects(given):
            traced = freeze(self._step, given).apply(self._pure.trace)
            return self._adapted(traced, call_with_objects)
        call = self._step.hide_static_leaves(given)
        self._warm = None  # the next call may find this trace, and has not been looked at
        traced = self._variants.dispatch(call, lambda jitted, _: call.apply(jitted.trace))
        is_plain = call is given and not self._variants.has_static_results
        return traced if is_plain else self._adapted(traced, _call_with_statics)

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """Like `jax.jit(...).lower`."""
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """The shapes and dtypes of the result, without running anything."""
        given = Arguments(args, kwargs)
        if self._takes_objects(given):
            copies = copy_objects(self._step, given)
            return call_with_objects(self._step, copies, self._pure.eval_shape)
        return show_statics(self.trace(*args, **kwargs).out_info)

    def clear_cache(self) -> None:
        """Forget every trace and compiled program."""
        self._warm = None
        self._variants.clear()
        self._nested.clear()
        if "_pure" in vars(self):
            self._pure.clear_cache()

    @functools.cached_property
    def _pure(self) -> Any:
        """The `Jitted` for calls with nnx objects.

        These never enter the warm path's cache, which cannot tell tied weights from untied ones.
        """
        step = purify(self._step)
        return Jitted(step.fun, step.options)

    def _adapted(self, traced: jax.stages.Traced, call: Callable[..., Any]) -> Any:
        """A compiled program is called without the static arguments."""
        step = Step(self._step.fun, self._step.options.without_statics())
        return Stage(traced, functools.partial(call, step))

    def _takes_objects(self, call: Arguments) -> bool:
        return holds_objects(self._step.dynamic(call), in_states=self._changes_states)

    def _checked_call(self, call: Arguments) -> Any:
        if not self._takes_objects(call):
            try:
                return self._plain_call(call)
            except LostChange:
                if not holds_objects(self._step.dynamic(call), in_states=True):
                    raise
                self._changes_states = True
        return call_with_objects(self._step, call, self._pure)

    def _plain_call(self, given: Arguments) -> Any:
        step, variants = self._step, self._variants
        call = step.hide_static_leaves(given)
        if _config.jax_disable_jit:
            return run_eagerly(step.fun, step.hide_static_arguments(call))
        if step.options.debug:
            self._require_alive(call)
            plan = step.plan(call, step.options.context(), donate=False)
            return show_statics(plan.run(step.hide_static_arguments(call), _evaluate_slowly))
        if _may_donate():
            self._always_check |= call is not given
            result = self._execute(call)
        else:
            variants = self._nested
            result = variants.dispatch(call, lambda jitted, _: call.apply(jitted))
        return show_statics(result) if variants.has_static_results else result

    def _execute(self, call: Arguments) -> Any:
        step, variants = self._step, self._variants

        def execute(jitted: Any, donated: Donated) -> tuple[Any, Any]:
            safe = separate(call, donated, step.static_keys(call), variants.closed_over)
            result = safe.apply(jitted)
            if donated and not self._always_check:
                leaves = jax.tree.leaves(step.dynamic(call))
                # Duplicates among sharded arrays can crash XLA, where others only fail the call.
                spread = any(map(is_spread, (*leaves, *jax.tree.leaves(result))))
                self._always_check = spread or (safe is not call and len(leaves) <= _FEW_LEAVES)
            return jitted, result

        try:
            jitted, result = variants.dispatch(call, execute)
        except (ValueError, RuntimeError) as error:
            self._explain_if_deleted(error, call)
            raise
        self._always_check |= variants.has_static_results or variants.needs_routing
        self._warm = None if self._always_check else jitted
        return result

    def _checks_would_help(self, error: Exception, call: Arguments) -> bool:
        """Whether a warm call failed, before it ran, for a reason that the checked path mends."""
        if self._takes_objects(call):
            return True
        self._explain_if_deleted(error, call)
        step = self._step
        if step.hide_static_leaves(call) is not call:
            return True
        donated = self._variants.latest(call)
        if "donate" in str(error) and separate(call, donated, step.static_keys(call)) is not call:
            self._always_check = True
            return True
        return False

    def _explain_if_deleted(self, error: Exception, call: Arguments) -> None:
        if "deleted" in str(error):
            self._require_alive(call)

    def _require_alive(self, call: Arguments) -> None:
        for key, tree in call.items():
            require_alive(tree, self._step.signature.name(key))


def _call_with_statics(step: Step, call: Arguments, compiled: Callable[..., Any]) -> Any:
    return show_statics(step.hide_static_leaves(call).apply(compiled))


def _may_donate() -> bool:
    """Not under a transformation, nor when JAX may run the call a second time to find a NaN."""
    return not (
        is_tracing() or _config.jax_debug_nans or _config.jax_debug_infs or _config.jax_disable_jit
    )


def _evaluate_slowly(graph: Graph, *arrays: Any) -> list[Any]:
    return run_debug(functools.partial(emit, graph), *arrays)
