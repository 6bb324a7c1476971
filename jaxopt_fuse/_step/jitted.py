"""The callable that `jit` returns.

A warm call goes straight to `jax.jit`, whose own cache recognises the signature: looking at a
thousand leaves in Python would cost more than a small step. Anything that needs such a look sends
the call down the checked path, and keeps later calls there if the need will last. A train step's
warm call goes through `InPlace`, which flattens the arguments so that `jax.jit` need not.
"""

import dataclasses
import functools
import importlib
import operator
import types
from collections.abc import Callable
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

import jax

from jaxopt_fuse._ir import Graph, emit, is_tracing
from jaxopt_fuse._packing.buffers import as_shape, require_alive
from jaxopt_fuse._step.branches import advising_statics
from jaxopt_fuse._step.call.cache import Cache, Unchecked
from jaxopt_fuse._step.call.flat import RUNS, Convention
from jaxopt_fuse._step.call.programs import Programs
from jaxopt_fuse._step.call.signature import Arguments
from jaxopt_fuse._step.call.stages import Adapter, FlatStage, Retargetable, Stage, Trees
from jaxopt_fuse._step.call.static import show_statics
from jaxopt_fuse._step.capture import mimic
from jaxopt_fuse._step.debug.eager import run_eagerly
from jaxopt_fuse._step.debug.interpreter import run_debug
from jaxopt_fuse._step.debug.placement import place_arguments, place_result
from jaxopt_fuse._step.donation.census import Census, take_census
from jaxopt_fuse._step.donation.compiled import CompiledCalls
from jaxopt_fuse._step.donation.copies import is_spread, separate
from jaxopt_fuse._step.donation.failure import FAILURES, headline, note_lost_state
from jaxopt_fuse._step.donation.in_place import InPlace, Owner
from jaxopt_fuse._step.objects.calls import call_with_objects, copy_objects, freeze, purify
from jaxopt_fuse._step.objects.freezing import holds_objects, reveal
from jaxopt_fuse._step.options import Options
from jaxopt_fuse._step.step import Step
from jaxopt_fuse._target import named

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")

# XLA logs an error before we can repair a call with duplicate buffers. A step that has been given
# some, and has no more leaves than this, is cheap enough to check on every call.
_FEW_LEAVES = 64
_MOST_WARM_STRUCTURES = 8
_REFUSALS = TypeError, ValueError, OverflowError, RuntimeError

_config: Any = jax.config
_reader = operator.attrgetter("reader")


class Jitted(Generic[P, R]):
    """A function compiled by `jit`."""

    __wrapped__: Callable[P, R]

    def __init__(
        self, fun: Callable[P, R], options: Options, programs: Programs | None = None
    ) -> None:
        attributes = getattr(fun, "__dict__", {}).items()
        vars(self).update((name, x) for name, x in attributes if name not in vars(Jitted))
        mimic(fun)(self)
        self._step = Step(fun, options)
        self._all_programs = self._programs = programs or Programs(self._step)
        self._is_placed = False
        self._owner = Owner(self._step.name)
        self._in_place: tuple[InPlace, ...] = ()

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        census = take_census(args, kwargs, map(_reader, self._in_place)) if self._in_place else None
        try:
            if self._is_placed and _may_donate():
                try:
                    if census is not None:
                        for in_place in self._in_place:
                            if in_place.accepts(census):
                                return in_place(census)
                    if (warm := self._programs.warm) is not None:
                        return warm(*args, **kwargs)
                except Unchecked:
                    pass
                except _REFUSALS as error:
                    if not self._checks_would_help(error, Arguments(args, kwargs)):
                        raise
            return self._checked_call(Arguments(args, kwargs), census)
        except FAILURES as error:
            note_lost_state(error, self._step, Arguments(args, kwargs))
            raise

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(
        self: "Jitted[Concatenate[Any, Q], R]", instance: object, owner: type | None = None
    ) -> Callable[Q, R]: ...
    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        is_unbound = instance is None or isinstance(self._step.fun, staticmethod)
        return self if is_unbound else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        """By name if it decorates a module's function, which pickle could not reach otherwise."""
        name = getattr(self, "__qualname__", "")
        found: Any = importlib.import_module(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (Jitted, (self._step.fun, self._step.options))

    def __repr__(self) -> str:
        try:
            return f"<jaxopt_fuse.jit of {self._step.fun!r}>"
        except Exception:  # as from an object that is not yet initialised
            return f"<jaxopt_fuse.jit of {self._step.name}>"

    def trace(self, /, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """Like `jax.jit(...).trace`: the rewritten program, donating what a call would."""
        given = Arguments(args, kwargs)
        if self._takes_objects(given):
            traced = freeze(self._step, given).apply(self._pure.trace)
            return Stage(traced, self._adapter(call_with_objects))  # type: ignore[return-value]
        call = self._step.hide_static_leaves(given)
        self._place(call)
        self._programs.warm = None  # the next call may find this trace, and has not been looked at

        def trace(jitted: Any, convention: Convention | None) -> Any:
            if convention is not None:
                return self._trace_flat(jitted, convention, call)
            traced = call.apply(jitted.trace)
            is_plain = call is given and not self._cache.has_hidden_results
            return traced if is_plain else Stage(traced, self._adapter(_call_with_statics))

        traced = self._cache.dispatch(call, trace)
        options, shapes = self._step.options, self._step.as_shapes(call)
        planned = self._step.context(call).target.platform

        def again(platform: str) -> Any:
            if options.target or named(platform).platform == planned:
                return traced
            static_keys = self._step.static_keys(shapes)
            retargeted = Jitted(self._step.fun, dataclasses.replace(options, target=platform))
            return shapes.map(lambda key, x: x if key in static_keys else show_statics(x)).apply(
                retargeted.trace
            )

        return Retargetable(traced, again, self._step)  # type: ignore[return-value]

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """Like `jax.jit(...).lower`."""
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        """The shapes and dtypes of the result, without running anything."""
        given = Arguments(args, kwargs)
        if self._takes_objects(given):
            copies = copy_objects(self._step, given)
            return call_with_objects(self._step, copies, self._pure.eval_shape)
        return reveal(self.trace(*args, **kwargs).out_info)

    def clear_cache(self) -> None:
        """Forget every trace and compiled program."""
        self._in_place, self._is_placed = (), False
        self._all_programs.clear()
        vars(self).pop("_pure", None)

    def _cache_size(self) -> int:
        """As that of `jax.jit`, by which tests count compilations."""
        return self._all_programs.count()

    @functools.cached_property
    def _pure(self) -> Any:
        """The `Jitted` for calls with nnx objects."""
        step = purify(self._step)
        return Jitted(step.fun, step.options, self._all_programs.for_objects)

    @property
    def _cache(self) -> Cache:
        return self._programs.outermost

    @property
    def _nested(self) -> Cache:
        return self._programs.nested

    def _place(self, call: Arguments) -> None:
        if not self._is_placed:
            self._programs, self._is_placed = self._all_programs.for_place_of(call), True

    def _adapter(self, call: Callable[..., Any]) -> Adapter:
        """A compiled program is called without the static arguments."""
        step = Step(self._step.fun, self._step.options.without_statics())
        return lambda compiled, args, kwargs: call(step, Arguments(args, kwargs), compiled)

    def _trace_flat(self, jitted: Any, convention: Convention, call: Arguments) -> Stage:
        leaves, arguments = self._step.without_static_arguments(call).flatten()
        traced = jitted.trace(*convention.split(leaves))
        step = Step(self._step.fun, self._step.options.without_statics())
        adapter = CompiledCalls(step, self._owner, convention, arguments)
        shapes = self._step.as_shapes(call)
        handed_back = {output: as_shape(leaves[index]) for index, output in convention.handed_back}

        def on_trees() -> Any:
            return self._nested.dispatch(shapes, lambda jitted, _: shapes.apply(jitted.trace))

        trees = Trees(arguments, convention.result, handed_back)
        return FlatStage(traced, adapter, trees, on_trees)

    def _takes_objects(self, call: Arguments) -> bool:
        return holds_objects(self._step.dynamic(call), self._step.options.mode)

    def _checked_call(self, given: Arguments, census: Census | None) -> Any:
        step = self._step
        if self._takes_objects(given):
            return call_with_objects(step, given, self._pure)
        call = step.hide_static_leaves(given)
        if _config.jax_disable_jit:
            return run_eagerly(step.fun, step.hide_static_arguments(call))
        if step.options.debug:
            return self._run_slowly(call)
        self._place(call)
        cache = self._cache
        if not _may_donate():
            result = self._nested.dispatch(call, lambda jitted, _: call.apply(step.quietly(jitted)))
            return reveal(result) if self._nested.has_hidden_results else result

        def execute(jitted: Any, convention: Convention | None) -> Any:
            if convention is None:
                return self._run_on_trees(jitted, call, has_statics=call is not given)
            seen = census or take_census(given.args, given.kwargs)
            return self._run_in_place(jitted, convention, call, seen)

        try:
            return cache.dispatch(call, execute)
        except _REFUSALS as error:
            self._explain_if_deleted(error, call)
            if RUNS in str(error):  # have JAX say it again, with the user's names
                self._nested.dispatch(call, lambda jitted, _: call.apply(jitted.lower))
            if not cache.would_fit_in_place(error):
                raise
        self._forget_traces()
        return cache.dispatch(call, execute)

    def _run_slowly(self, call: Arguments) -> Any:
        step = self._step
        self._require_alive(call)
        placed = place_arguments(step, step.hide_static_arguments(call))
        with advising_statics(call, step.signature):
            plan = step.plan(placed, step.options.context(), donate=False)
        return reveal(place_result(step, plan.run(placed, _evaluate_slowly)))

    def _run_on_trees(self, jitted: Any, call: Arguments, has_statics: bool) -> Any:
        step, cache, programs = self._step, self._cache, self._programs
        donated, run = step.donated_by_hand(call), step.quietly(jitted)
        safe = separate(call, donated, step.static_keys(call), cache.closed_over)
        result = safe.apply(run)
        if donated and not programs.always_check:
            leaves = jax.tree.leaves(step.dynamic(call))
            # Duplicates among sharded arrays can crash XLA, where others only fail the call.
            spread = any(map(is_spread, (*leaves, *jax.tree.leaves(result))))
            programs.always_check = spread or (safe is not call and len(leaves) <= _FEW_LEAVES)
        programs.always_check |= has_statics or cache.has_hidden_results
        programs.warm = None if programs.always_check else run
        return reveal(result) if cache.has_hidden_results else result

    def _run_in_place(
        self, jitted: Any, convention: Convention, call: Arguments, census: Census
    ) -> Any:
        known = [x for x in self._in_place if x.program is jitted and x.accepts(census)]
        hidden = self._step.hide_static_arguments(call)
        in_place = known[0] if known else InPlace(self._owner, convention, jitted, hidden, census)
        self._owner.closed_over = self._cache.closed_over
        result = in_place(census, careful=True)
        others = [x for x in self._in_place if x is not in_place]
        self._in_place = in_place, *others[: _MOST_WARM_STRUCTURES - 1]
        return result

    def _checks_would_help(self, error: Exception, call: Arguments) -> bool:
        """Whether a warm call failed, before it ran, for a reason that the checked path mends."""
        if self._takes_objects(call):
            return True
        self._explain_if_deleted(error, call)
        step, message = self._step, str(error)
        if isinstance(error, TypeError) and step.hide_static_leaves(call) is not call:
            return True
        if self._cache.would_fit_in_place(error):
            self._forget_traces()
            return True
        if "donate" not in headline(error):
            return RUNS in message
        donated = step.donated_by_hand(call)
        self._programs.always_check |= separate(call, donated, step.static_keys(call)) is not call
        return self._programs.always_check or not donated

    def _forget_traces(self) -> None:
        self._in_place = ()
        self._programs.clear()

    def _explain_if_deleted(self, error: Exception, call: Arguments) -> None:
        if "deleted" in headline(error):
            self._require_alive(call)

    def _require_alive(self, call: Arguments) -> None:
        for key, tree in call.items():
            require_alive(tree, self._step.signature.name(key))


def _call_with_statics(step: Step, call: Arguments, compiled: Callable[..., Any]) -> Any:
    return reveal(step.hide_static_leaves(call).apply(compiled))


def _may_donate() -> bool:
    """Not under a transformation, nor when JAX may run the call a second time to find a NaN."""
    return not (
        is_tracing() or _config.jax_debug_nans or _config.jax_debug_infs or _config.jax_disable_jit
    )


def _evaluate_slowly(graph: Graph, *arrays: Any) -> list[Any]:
    return run_debug(functools.partial(emit, graph), *arrays)
