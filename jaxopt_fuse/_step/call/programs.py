"""What all wrappers of one function with the same options share, for as long as it lives."""

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from jaxopt_fuse._step.call.cache import Cache
from jaxopt_fuse._step.call.signature import Arguments
from jaxopt_fuse._step.objects.calls import purify
from jaxopt_fuse._step.objects.freezing import holds_objects
from jaxopt_fuse._step.options import Options
from jaxopt_fuse._step.step import Step


class Programs:
    """The traces and compiled programs of a step.

    The record of what a function has returned is not here: to another wrapper those arrays are
    the caller's own.

    Attributes:
      outermost: For calls that may donate.
      nested: For calls under a transformation.
      warm: The `jax.jit` that a call may try without any checks.
      always_check: Whether some call has shown that none may.
    """

    def __init__(self, step: Step) -> None:
        self._step = step
        self.outermost = Cache(step, donate=True)
        self.nested = Cache(step, donate=False)
        self.warm: Callable[..., Any] | None = None
        self.always_check = step.options.sets_shardings
        self._placement: Hashable = None
        self._elsewhere: dict[Hashable, Programs] = {}

    def for_place_of(self, call: Arguments) -> "Programs":
        """Those for a wrapper whose first call this is, with its static leaves hidden.

        JAX reuses a trace on other devices, and a plan is made for one target and placement.
        """
        context = self._step.context(call)
        placement = context.target, context.shardings
        self._placement = self._placement or placement
        if placement == self._placement:
            return self
        if placement not in self._elsewhere:
            self._elsewhere.setdefault(placement, Programs(self._step))
        return self._elsewhere[placement]

    @functools.cached_property
    def for_objects(self) -> "Programs":
        """Those for calls with nnx objects.

        These never enter the warm path's cache, which cannot tell tied weights from untied ones.
        """
        return Programs(purify(self._step))

    def count(self) -> int:
        """How many signatures have been called."""
        others = sum(programs.count() for programs in self._others())
        return self.outermost.count() + self.nested.count() + others

    def clear(self) -> None:
        self.warm = None
        self.outermost.clear()
        self.nested.clear()
        for programs in self._others():
            programs.clear()

    def _others(self) -> list["Programs"]:
        for_objects = [self.for_objects] if "for_objects" in vars(self) else []
        return [*self._elsewhere.values(), *for_objects]


# By the function's identity: an equal function may outlive this one.
_shared: dict[int, tuple[weakref.ref[Any], dict[Hashable, Programs]]] = {}


def shared_programs(fun: Callable[..., Any], options: Options) -> Programs | None:
    """The programs of `fun`, which hold it weakly; or None if each wrapper needs its own.

    An nnx object does, as under `nnx.jit`: a trace holds the weights that it had then.
    """
    key = options.key()
    try:
        hash((fun, key))
        watch = weakref.ref(fun, functools.partial(_shared.pop, id(fun)))
    except TypeError:
        return None
    if holds_objects([fun]):
        return None
    _, by_options = _shared.setdefault(id(fun), (watch, {}))
    if key not in by_options:
        by_options.setdefault(key, Programs(Step(weakref.proxy(fun), options)))
    return by_options[key]
