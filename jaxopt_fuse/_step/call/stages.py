"""Ahead-of-time compilation of a call that `jax.jit` cannot take as it is."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
from jax.experimental.layout import Format
from jax.tree_util import PyTreeDef

from jaxopt_fuse._step.call.shardings import is_none, replicated
from jaxopt_fuse._step.step import Step

Adapter = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

_ABOUT_INPUTS = "args_info", "in_avals", "input_formats", "input_shardings"
_ABOUT_OUTPUTS = "out_info", "output_formats", "output_shardings"


class Stage:
    """Stands for a `jax.stages.Traced`, `Lowered` or `Compiled`.

    The compiled program takes and returns the user's own trees, by way of `adapt`.
    """

    def __init__(self, stage: Any, adapt: Adapter) -> None:
        self._stage = stage
        self._adapt = adapt

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self._stage.__class__

    def __copy__(self) -> "Stage":
        return self

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stage, name)

    def lower(self, *args: Any, **kwargs: Any) -> "Stage":
        return self._next(operator.methodcaller("lower", *args, **kwargs))

    def compile(self, *args: Any, **kwargs: Any) -> "Stage":
        return self._next(operator.methodcaller("compile", *args, **kwargs))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._adapt(self._stage, args, kwargs)

    def _next(self, advance: Callable[[Any], Any]) -> "Stage":
        return Stage(advance(self._stage), self._adapt)


class Retargetable(Stage):
    """A `Traced` that is traced `again` for a platform, should it be lowered for one by name."""

    def __init__(self, stage: Any, again: Callable[[str], Any], step: Step) -> None:
        self._stage = stage
        self._again = again
        self._step = step

    def lower(self, *args: Any, **kwargs: Any) -> Any:
        platforms = kwargs.get("lowering_platforms")
        stage = self._again(platforms[0]) if platforms else self._stage
        return self._step.quietly(stage.lower)(*args, **kwargs)


class Trees(NamedTuple):
    """What a program on bare leaves stands for, and the results that it leaves out."""

    arguments: PyTreeDef
    result: PyTreeDef
    handed_back: Mapping[int, jax.ShapeDtypeStruct]


class FlatStage(Stage):
    """A stage of a program on bare leaves, described in terms of the user's trees.

    Exporting or serializing needs a program that returns the whole result. If this one doesn't,
    they get the same stage of the one that `on_trees` makes, which donates nothing.
    """

    def __init__(
        self, stage: Any, adapt: Adapter, trees: Trees, on_trees: Callable[[], Any]
    ) -> None:
        super().__init__(stage, adapt)
        self._trees = trees
        self._on_trees = functools.cache(on_trees)

    def __getattr__(self, name: str) -> Any:
        trees = self._trees
        if trees.handed_back and (name == "jaxpr" or name.startswith("_")):
            return getattr(self._on_trees(), name)
        found = getattr(self._stage, name)
        if name in ("in_tree", "out_tree"):
            return trees.arguments if name == "in_tree" else trees.result
        if name in _ABOUT_INPUTS:
            return trees.arguments.unflatten(jax.tree.leaves(found, is_none))
        if name not in _ABOUT_OUTPUTS:
            return found
        outputs = list(found)
        for position, shape in sorted(trees.handed_back.items()):
            outputs.insert(position, self._describe(shape, name))
        return trees.result.unflatten(outputs)

    def _describe(self, shape: jax.ShapeDtypeStruct, name: str) -> Any:
        if name == "out_info":
            return shape
        beside = [
            *self._stage.output_shardings,
            jax.sharding.make_single_device_sharding(jax.devices()[0]),
        ]
        sharding = shape.sharding or replicated(beside[0])
        return sharding if name == "output_shardings" else Format(None, sharding)

    def _next(self, advance: Callable[[Any], Any]) -> Stage:
        on_trees = self._on_trees
        return FlatStage(
            advance(self._stage), self._adapt, self._trees, lambda: advance(on_trees())
        )


def jax_stage(stage: Any) -> Any:
    """The stage of JAX's own that `stage` stands for."""
    while issubclass(type(stage), Stage):
        stage = stage._stage
    return stage
