"""Ahead-of-time compilation of a call that `jax.jit` cannot take as it is."""

from collections.abc import Callable
from typing import Any

import jax
from jax.tree_util import PyTreeDef

from jaxopt_fuse._step.call.shardings import is_none

Adapter = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

_ABOUT_INPUTS = "args_info", "in_avals", "input_formats", "input_shardings"
_ABOUT_OUTPUTS = "out_info", "output_formats", "output_shardings"


class Stage:
    """Stands for a `jax.stages.Traced`, `Lowered` or `Compiled`.

    The compiled program takes and returns the user's own trees, by way of `adapt`. A program on
    bare leaves is also described in terms of `trees`, the structures of its arguments and result.
    """

    def __init__(
        self, stage: Any, adapt: Adapter, trees: tuple[PyTreeDef, PyTreeDef] | None = None
    ) -> None:
        self._stage = stage
        self._adapt = adapt
        self._trees = trees

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._stage.__class__

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return Stage, (self._stage, self._adapt, self._trees)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._stage, name)
        if self._trees is None:
            return found
        if name in ("in_tree", "out_tree"):
            return self._trees[name == "out_tree"]
        if name in _ABOUT_INPUTS or name in _ABOUT_OUTPUTS:
            return self._trees[name in _ABOUT_OUTPUTS].unflatten(jax.tree.leaves(found, is_none))
        return found

    def lower(self, *args: Any, **kwargs: Any) -> "Stage":
        return Stage(self._stage.lower(*args, **kwargs), self._adapt, self._trees)

    def compile(self, *args: Any, **kwargs: Any) -> "Stage":
        return Stage(self._stage.compile(*args, **kwargs), self._adapt, self._trees)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._adapt(self._stage, args, kwargs)
