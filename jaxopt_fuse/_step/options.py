"""The settings of `jit` and `rewrite`, checked."""

import dataclasses
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax

from jaxopt_fuse._packing.buffers import placement_of
from jaxopt_fuse._passes.budget.plan import check_budget
from jaxopt_fuse._passes.pipeline import check_passes
from jaxopt_fuse._passes.record import Context
from jaxopt_fuse._target import check_target, locate, named

_DONATION = "donate_argnums", "donate_argnames"
_STATICS = "static_argnums", "static_argnames"


@dataclasses.dataclass(frozen=True)
class Options:
    passes: tuple[str, ...]
    memory_budget: int | str | None
    debug: bool
    jax_options: Mapping[str, Any]
    target: str | None = None

    @classmethod
    def checked(
        cls,
        passes: Iterable[str],
        memory_budget: Any,
        debug: bool = False,
        target: Any = None,
        **jax_options: Any,
    ) -> "Options":
        for name in jax_options.keys() & {*_DONATION, *_STATICS}:
            jax_options[name] = _check_selection(name, jax_options[name])
        return cls(
            check_passes(passes),
            check_budget(memory_budget),
            bool(debug),
            jax_options,
            check_target(target),
        )

    @property
    def donates_automatically(self) -> bool:
        return not self.debug and all(self.jax_options.get(name) is None for name in _DONATION)

    @property
    def sets_shardings(self) -> bool:
        return any(name in self.jax_options for name in ("in_shardings", "out_shardings"))

    def without_statics(self) -> "Options":
        kept = {name: value for name, value in self.jax_options.items() if name not in _STATICS}
        return dataclasses.replace(self, jax_options=kept)

    def context(self, leaves: Iterable[Any] = ()) -> Context:
        """The setting for passes over a call with these leaves, where they are known."""
        shardings = tuple(map(placement_of, leaves))
        given = self.jax_options.get
        placed = *shardings, *jax.tree.leaves((given("in_shardings"), given("out_shardings")))
        chosen = given("device") or given("backend")
        target = named(self.target) if self.target else locate(placed, chosen)
        return Context(target, self.sets_shardings, self.memory_budget, shardings=shardings)


def _check_selection(name: str, given: Any) -> tuple[Any, ...] | None:
    """An option such as `static_argnums`, as a tuple."""
    if given is None:
        return None
    kind, what = (str, "a name") if name.endswith("names") else (numbers.Integral, "a position")
    is_several = isinstance(given, Iterable) and not isinstance(given, str)
    items = tuple(given) if is_several else (given,)
    if not all(isinstance(item, kind) for item in items):
        raise TypeError(f"{name} must be {what} or a sequence of them; got {given!r}.")
    return items if kind is str else tuple(map(int, items))


def require_callable(fun: Callable[..., Any], caller: str) -> None:
    if not callable(fun):
        raise TypeError(
            f"{caller} takes a function as its only positional argument; got {fun!r}. Pass "
            "settings by keyword."
        )
