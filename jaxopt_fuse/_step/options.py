"""The settings of `jit` and `rewrite`, checked."""

import contextlib
import dataclasses
import inspect
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import jax
from jax.tree_util import PyTreeDef

from jaxopt_fuse._host.arguments import as_flag, shown
from jaxopt_fuse._packing.buffers import placement_of
from jaxopt_fuse._passes.budget.plan import check_budget
from jaxopt_fuse._passes.pipeline import check_passes
from jaxopt_fuse._passes.record import Context
from jaxopt_fuse._step.call.shardings import is_none, sharding_of
from jaxopt_fuse._step.objects.modes import Mode, check_prefix, choose_mode
from jaxopt_fuse._step.objects.prefixes import as_rules
from jaxopt_fuse._target import check_target, locate, named

_DONATION = "donate_argnums", "donate_argnames"
_STATICS = "static_argnums", "static_argnames"
_SHARDINGS = "in_shardings", "out_shardings"
_DONATE = "all", "all-except-first", "warn", "warn-except-first", "none"


@dataclasses.dataclass(frozen=True)
class Options:
    """A field that older pickles lack needs a default."""

    passes: tuple[str, ...]
    memory_budget: int | str | None
    debug: bool
    jax_options: Mapping[str, Any]
    target: str | None = None
    donate: str | None = None
    mode: Mode | None = None

    @classmethod
    def checked(
        cls,
        passes: Iterable[str],
        memory_budget: Any,
        debug: bool = False,
        target: Any = None,
        donate: Any = None,
        graph: Any = None,
        graph_updates: Any = None,
        **jax_options: Any,
    ) -> "Options":
        jax.jit(**jax_options)  # which refuses a keyword that it doesn't know
        mode = choose_mode(graph, graph_updates)
        for name in jax_options.keys() & {*_DONATION, *_STATICS}:
            jax_options[name] = _check_selection(name, jax_options[name])
        for name in jax_options.keys() & _SHARDINGS:
            if mode is not None:
                check_prefix(jax_options[name], name, mode)
            jax_options[name] = as_rules(jax_options[name])
        return cls(
            check_passes(passes),
            check_budget(memory_budget),
            as_flag(debug, "debug"),
            jax_options,
            check_target(target),
            _check_donate(donate, jax_options),
            mode,
        )

    def key(self) -> Hashable:
        """Equal for equal options. Hashing it fails if one of them can't be hashed."""
        treedef: PyTreeDef
        leaves, treedef = jax.tree.flatten(dict(self.jax_options), is_none)
        own = (value for name, value in vars(self).items() if name != "jax_options")
        return *own, treedef, *leaves, *map(type, leaves)

    @property
    def donates_automatically(self) -> bool:
        by_hand = self.donate, *map(self.jax_options.get, _DONATION)
        return not self.debug and all(option is None for option in by_hand)

    @property
    def updates_graphs(self) -> bool:
        """Whether a change to the structure of an nnx object reaches the caller."""
        return self.mode in (None, Mode.GRAPH)

    @property
    def sets_shardings(self) -> bool:
        return any(self.jax_options.get(name) is not None for name in _SHARDINGS)

    def without_statics(self) -> "Options":
        kept = {name: value for name, value in self.jax_options.items() if name not in _STATICS}
        return dataclasses.replace(self, jax_options=kept)

    def context(self, leaves: Iterable[Any] = ()) -> Context:
        """The setting for passes over a call with these leaves, where they are known."""
        shardings = tuple(map(placement_of, leaves))
        given = self.jax_options.get
        asked = jax.tree.leaves(jax.tree.map(sharding_of, [given(name) for name in _SHARDINGS]))
        chosen = given("device") or given("backend")
        target = named(self.target) if self.target else locate((*shardings, *asked), chosen)
        return Context(target, bool(asked), self.memory_budget, shardings=shardings)


def _check_selection(name: str, given: Any) -> tuple[Any, ...] | None:
    """An option such as `static_argnums`, as a tuple."""
    if given is None:
        return None
    takes_names = name.endswith("names")
    is_one = isinstance(given, str) or getattr(given, "ndim", None) == 0
    items = tuple(given) if isinstance(given, Iterable) and not is_one else (given,)
    if takes_names and all(isinstance(x, str) for x in items):
        return items
    if not takes_names:
        with contextlib.suppress(TypeError):
            return tuple(map(operator.index, items))
    what = "a name" if takes_names else "a position"
    raise TypeError(f"{name} must be {what} or a sequence of them; got {shown(given)}.")


def _check_donate(donate: Any, jax_options: Mapping[str, Any]) -> str | None:
    if donate is None:
        return None
    if not isinstance(donate, str) or donate not in _DONATE:
        raise ValueError(
            f"donate must be one of {_DONATE}; got {donate!r}. To choose arguments, use "
            "donate_argnums or donate_argnames."
        )
    for name in _DONATION:
        if jax_options.get(name) is not None:
            raise ValueError(f"donate and {name} both say what to donate. Give only one of them.")
    return donate


def require_callable(fun: Callable[..., Any], caller: str) -> None:
    if not callable(fun):
        raise TypeError(
            f"Expected a callable value, got {shown(fun)}. {caller} takes a function, fun, as its "
            "only positional argument. Pass settings by keyword."
        )
    if inspect.isgeneratorfunction(fun):
        raise TypeError(
            f"Expected a function, got a generator function: {fun!r}. Return the values instead "
            f"of yielding them, or apply {caller} to a function that the generator calls."
        )
