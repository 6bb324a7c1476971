"""Ahead-of-time compilation of a call that `jax.jit` cannot take as it is."""

from collections.abc import Callable
from typing import Any

from jaxopt_fuse._step.call.signature import Arguments

Adapter = Callable[[Arguments, Callable[..., Any]], Any]


class Stage:
    """Stands for a `jax.stages.Traced`, `Lowered` or `Compiled`.

    The compiled program takes and returns the user's own trees, by way of `adapt`.
    """

    def __init__(self, stage: Any, adapt: Adapter) -> None:
        self._stage = stage
        self._adapt = adapt

    def __getattr__(self, name: str) -> Any:
        if name == "_stage":  # on an instance that is still being copied or unpickled
            raise AttributeError(name)
        return getattr(self._stage, name)

    def lower(self, *args: Any, **kwargs: Any) -> "Stage":
        return Stage(self._stage.lower(*args, **kwargs), self._adapt)

    def compile(self, *args: Any, **kwargs: Any) -> "Stage":
        return Stage(self._stage.compile(*args, **kwargs), self._adapt)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._adapt(Arguments(args, kwargs), self._stage)
